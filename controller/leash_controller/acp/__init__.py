"""The Agent Client Protocol, independent of sessions, leases and storage.

`transport` frames JSON-RPC messages, and `json_rpc` validates them. `agent` sends requests to the
agent; `client` handles the agent's requests and notifications.
"""
