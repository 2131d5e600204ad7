"""The ACP handshake, over the text pipes of an adapter's subprocess.Popen."""

import json


def create_session(adapter, cwd):
    """Send `initialize` and `session/new`, and assert that both succeed."""
    for method, params, expected_key in (
        ("initialize", {"protocolVersion": 1}, "agentCapabilities"),
        ("session/new", {"cwd": str(cwd), "mcpServers": []}, "sessionId"),
    ):
        request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        print(json.dumps(request), file=adapter.stdin, flush=True)
        response = next(x for x in map(json.loads, adapter.stdout) if x.get("id") == method)
        assert expected_key in response.get("result", {}), response
