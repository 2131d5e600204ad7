"""An in-process SSH server on loopback."""

import asyncio
from contextlib import ExitStack

import asyncssh


class _UnauthenticatedServer(asyncssh.SSHServer):
    """Accepts any user, executes nothing, and forwards only to its own address."""

    def __init__(self, connections):
        self._connections = connections

    def connection_made(self, connection):
        self._connections.callback(connection.abort)
        self._address = connection.get_extra_info("sockname")

    def begin_auth(self, username):
        return False

    def connection_requested(self, host, port, *_):
        return (host, port) == self._address


async def run_with_ssh_server(scenario):
    """Call `scenario(port)` in a thread, then disconnect. Remote commands exit with status 7."""
    connections = ExitStack()  # aborted first, because closing the server waits for them
    async with asyncssh.listen(
        "127.0.0.1",
        0,
        server_factory=lambda: _UnauthenticatedServer(connections),
        server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
        process_factory=lambda process: process.exit(7),
    ) as server:
        with connections:
            return await asyncio.to_thread(scenario, server.get_port())
