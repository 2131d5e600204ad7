"""Usage: remote_agent.py SOCKET

Passes its stdin and stdout to the test at SOCKET, which then acts as the agent. It exits with the
status that the test sends, or with 0 when the test disconnects.
"""

import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(sys.argv[1])
    socket.send_fds(connection, [b"%d" % os.getpid()], [0, 1])
    os._exit(int(connection.recv(8) or 0))
