"""Usage: teardown_load.py MODE COUNT

Prints "PID PORT" once it is ready. MODE is one of:

    clients   listens on the loopback PORT, and then accepts COUNT connections and prints a line
    sockets   holds COUNT Unix sockets
    handlers  forks a chain of COUNT processes, each of which exits 2 s after its SIGTERM
"""

import os
import signal
import socket
import sys
import time

MODE, COUNT = sys.argv[1], int(sys.argv[2])
ROOT_PID = os.getpid()


def exit_after_delay(*_):
    time.sleep(2)
    os._exit(0)


match MODE:
    case "clients":
        server = socket.create_server(("127.0.0.1", 0), backlog=COUNT)
        print(ROOT_PID, server.getsockname()[1], flush=True)
        connections = [server.accept() for _ in range(COUNT)]
        print(flush=True)
    case "sockets":
        socket_pairs = [socket.socketpair() for _ in range(COUNT // 2)]
        print(ROOT_PID, 0, flush=True)
    case "handlers":
        signal.signal(signal.SIGTERM, exit_after_delay)
        if not any(os.fork() for _ in range(COUNT - 1)):  # only the last child gets no PID
            print(ROOT_PID, 0, flush=True)
signal.pause()
