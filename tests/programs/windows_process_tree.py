"""Usage: windows_process_tree.py PORT NAME [KIND...]

Starts one descendant for each KIND. Each process connects to the `ProcessMonitor` at PORT, answers
`ping`, and exits on `exit` or at EOF.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
import threading

port, name, *kinds = sys.argv[1:]
NULL_STREAMS = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
CREATION_FLAGS = {
    "detached": subprocess.DETACHED_PROCESS,
    "new-group": subprocess.CREATE_NEW_PROCESS_GROUP,
    "new-console": subprocess.CREATE_NEW_CONSOLE,
    "breakaway": subprocess.CREATE_BREAKAWAY_FROM_JOB,
}
ORPHAN_SCRIPT = "import subprocess, sys; subprocess.Popen(sys.argv[1:])"
NODE_SCRIPT = "child_process.spawn(%s, %s, {detached: true, stdio: 'ignore'}).unref()"


def spawn_descendant(kind):
    command = [sys.executable, "-IS", __file__, port, kind]
    if kind == "orphan":
        command = [sys.executable, "-ISc", ORPHAN_SCRIPT, *command]
    elif kind == "cmd-start":
        command = ["cmd", "/c", "start", "", "/b", *command]
    elif kind == "node-detached":
        command = ["node", "-e", NODE_SCRIPT % (json.dumps(command[0]), json.dumps(command[1:]))]
    elif kind == "spare-command":
        command = [os.environ["LEASH"], "spare", "--", *command]
    elif kind == "automated-window":
        command.append("--enable-automation")
    subprocess.Popen(command, creationflags=CREATION_FLAGS.get(kind, 0), **NULL_STREAMS)


def show_window(shown):
    """Create a window and set the event `shown`. On WM_CLOSE, send `closed` and exit."""
    user32, handle = ctypes.windll.user32, ctypes.c_void_p
    style = 0x00CF0000 | (0 if name == "hidden-window" else 0x10000000)
    geometry = 10, 10, 300, 200
    window = user32.CreateWindowExW(0, "STATIC", name, style, *geometry, None, None, None, None)
    assert window
    shown.set()
    message = (handle * 8)()
    while user32.GetMessageW(message, None, 0, 0) and (message[1] or 0) & 0xFFFF != 0x10:
        user32.DispatchMessageW(message)
    connection.sendall(b"closed\n")
    connection.shutdown(socket.SHUT_WR)
    connection.recv(1)
    os._exit(0)


def accept_client():
    listener = socket.create_server(("127.0.0.1", 0))
    connection.sendall(b"%d\n" % listener.getsockname()[1])
    client = listener.accept()[0]
    connection.sendall(b"accepted\n")
    return listener, client


for kind in kinds:
    if kind not in ("--enable-automation", "exit-on-term", "ignore-term"):  # SIGTERM actions
        spawn_descendant(kind)
if name.endswith("window"):
    threading.Thread(target=show_window, args=[shown := threading.Event()], daemon=True).start()
    shown.wait()
connection = socket.create_connection(("127.0.0.1", int(port)))
connection.sendall(f"{name} {os.getpid()}\n".encode())
for line in connection.makefile():
    match line.split():
        case ["ping"]:
            connection.sendall(b"pong\n")
        case ["serve"]:
            open_sockets = accept_client()
        case ["start", kind]:
            spawn_descendant(kind)
        case ["exit", status]:
            os._exit(int(status))
