"""Usage: port_server.py ADDRESS PORT [COMMAND...]

Listens on a TCP port, prints its PID and the port, and executes COMMAND with the socket or sleeps.
"""

import os
import socket
import sys
import time

address, port, *command = sys.argv[1:]
server = socket.create_server(
    (address, int(port)), family=socket.AF_INET6 if ":" in address else socket.AF_INET
)
print(os.getpid(), server.getsockname()[1], flush=True)
if command:
    server.set_inheritable(True)
    os.execv(command[0], command)
time.sleep(600)
