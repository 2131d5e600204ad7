"""Usage: process_tree.py SOCKET [NAME:]ACTION [KIND...]

An adapter with one descendant for each KIND. Each process connects to the `ProcessMonitor` at
SOCKET, sends its name once its handlers are installed, reports each signal, and exits at EOF.

ACTION is the response to SIGTERM: exit-on-term, ignore-term or fork-on-term. A KIND is an ACTION,
or one of these, which all ignore SIGTERM:

    group            calls setpgid
    setsid           calls setsid
    daemon           calls setsid, and its parent exits
    daemon-no-env    a daemon with an empty environment
    daemon-retitled  a daemon that overwrites its argv and environment
    no-env           has an empty environment
    orphan-no-env    has an empty environment, and its parent exits
    thread           is forked by a thread other than the main thread
"""

import _socket
import _thread
import os
import signal
import sys
import time

MONITOR_ADDRESS = sys.argv[1]
connection = None


def run_member(name, sigterm_action):
    """Connect to the monitor as `name`, and serve its commands until EOF."""
    global connection
    if connection:
        connection.close()
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(MONITOR_ADDRESS)

    def handle_sigterm(*_):
        send_message("SIGTERM")
        if sigterm_action == "exit-on-term":
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        elif sigterm_action == "fork-on-term" and os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.setsid()
            serve_commands()  # shares the parent's connection, so EOF needs both to exit

    signal.signal(signal.SIGTERM, handle_sigterm)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: send_message(signal.Signals(number).name))
    signal.signal(signal.SIGWINCH, lambda *_: send_message("SIGWINCH"))
    send_message(name)
    serve_commands()


def send_message(message):
    connection.send(f"{message}\n".encode())


def serve_commands():
    try:
        while command := connection.recv(100).decode().split():
            match command:
                case ["exit", status]:
                    os._exit(int(status))
                case ["killpg"]:
                    os.killpg(0, signal.SIGKILL)
                case ["retitle"]:
                    exec_member("retitled:ignore-term", {})
                case _:
                    send_message("pong")
    finally:
        os._exit(0)


def exec_member(kind, environment):
    os.execve(sys.executable, [sys.executable, "-IS", __file__, MONITOR_ADDRESS, kind], environment)


def spawn_descendant(kind):
    """Fork a descendant of `kind`.

    `a/b` is a child of kind a with a child of kind b. `a+0.5` is of kind a, but its parent exits
    only after 0.5 s.
    """
    kind, _, delay_seconds = kind.partition("+")
    kind, _, child_kind = kind.partition("/")
    if kind == "thread":
        _thread.start_new_thread(
            lambda: os.fork() or exec_member("thread:ignore-term", os.environ), ()
        )
        return
    if os.fork():
        return
    if kind == "group":
        os.setpgid(0, 0)
    if kind in ("setsid", "daemon", "daemon-no-env", "daemon-retitled"):
        os.setsid()
    if kind in ("daemon", "daemon-no-env", "orphan-no-env", "daemon-retitled"):
        orphan_self(float(delay_seconds or 0))
    if kind in ("daemon-no-env", "no-env", "orphan-no-env"):
        exec_member(f"{kind}:ignore-term", {})
    if kind == "daemon-retitled":
        overwrite_arguments_and_environment()
    if child_kind:
        spawn_descendant(child_kind)
    run_member(kind, kind if kind in ("exit-on-term", "fork-on-term") else "ignore-term")


def overwrite_arguments_and_environment():
    """Set the process title in place, as Redis and nginx do."""
    import ctypes

    if sys.platform == "darwin":  # locate argv without /proc
        libc = ctypes.CDLL(None)
        libc._NSGetArgv.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
        start = libc._NSGetArgv()[0][0]
        ctypes.memset(
            start, 0, sum(len(os.fsencode(argument)) + 1 for argument in sys.orig_argv) + 1
        )
        ctypes.memmove(start, b"daemon", 6)
        return
    with open("/proc/self/stat") as stat:
        start, _, _, end = map(int, stat.read().rpartition(") ")[2].split()[45:49])
    ctypes.memmove(start, b"daemon: idle".ljust(end - start, b"\0"), end - start)


def orphan_self(delay_seconds):
    parent = os.getpid()
    if os.fork():
        time.sleep(delay_seconds)
        os._exit(0)
    time.sleep(delay_seconds)
    while os.getppid() == parent:
        os.sched_yield()


own_name, _, own_kind = sys.argv[2].rpartition(":")
for descendant in sys.argv[3:]:
    spawn_descendant(descendant)
run_member(own_name or "adapter", own_kind)
