"""Spawns its arguments with pipes, prints the PID, then executes JSON commands from stdin."""

import json
import socket
import subprocess
import sys


def send_message(message):
    print(json.dumps(message), file=child.stdin, flush=True)


def call_agent(request):
    """Return the response to `request`, and meanwhile grant every permission request."""
    send_message(request)
    for message in map(json.loads, child.stdout):
        if message.get("method") == "session/request_permission":
            option = next(x for x in message["params"]["options"] if x["kind"] == "allow_once")
            outcome = {"outcome": "selected", "optionId": option["optionId"]}
            send_message({"jsonrpc": "2.0", "id": message["id"], "result": {"outcome": outcome}})
        elif message.get("id") == request["id"]:
            return message
    raise EOFError(f"the agent closed stdout before it responded to {request['method']}")


child = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
print(child.pid, flush=True)
for line in sys.stdin:
    response = None
    match json.loads(line):
        case ["relay", message]:
            send_message(message)
            response = json.loads(child.stdout.readline())
        case ["call", request]:
            response = call_agent(request)
        case ["connect", port, request]:
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(request.encode())
            response = connection.recv(100).decode()
        case ["close stdin"]:
            child.stdin.close()
        case ["read stdout"]:
            response = child.stdout.read()
        case ["wait"]:
            response = child.wait()
    print(json.dumps(response), flush=True)
