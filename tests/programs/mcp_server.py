"""Usage: mcp_server.py READY_FILE

A stdio MCP server with no tools. It creates READY_FILE after the handshake and, like many real
servers, does not exit at EOF.
"""

import json
import signal
import sys


def build_response(method, params):
    if method == "tools/list":
        return {"result": {"tools": []}}
    if method != "initialize":
        return {"error": {"code": -32601, "message": "Method not found"}}
    server = {"capabilities": {"tools": {}}, "serverInfo": {"name": "idle", "version": "1"}}
    return {"result": server | {"protocolVersion": params["protocolVersion"]}}


for message in map(json.loads, sys.stdin):
    if message["method"] == "notifications/initialized":
        open(sys.argv[1], "w").close()
    elif "id" in message:
        response = build_response(message["method"], message.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **response}), flush=True)
signal.pause()
