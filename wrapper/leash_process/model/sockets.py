"""A socket that a process holds."""

from dataclasses import dataclass

type TcpEnd = tuple[object, int]
"""A host and a port. The remote port of a listener is 0."""
type TcpRow = tuple[str, TcpEnd, TcpEnd, str]
"""A socket's `OpenFile.target`, its local and remote ends, and its state as psutil names it."""


@dataclass(frozen=True, kw_only=True)
class Socket:
    address: str = ""
    """A Unix socket's name, or `tcp:PORT`. An accepted socket has the address of its listener."""
    is_listening: bool = False
    is_connected: bool = False
    peer: str = ""
    """The other end's `OpenFile.target`; empty if it is on another machine."""
    peer_address: str = ""
    closed_connections: frozenset[int] = frozenset()
    """For a TCP listener: the client's port of each connection that closed in the last minute."""


def describe_tcp_sockets(rows: list[TcpRow]) -> dict[str, Socket]:
    """By target. A local connection's ends are matched by port, in either address family."""
    closed = _index_closed_connections(rows)
    open_rows = [row for row in rows if row[3] != "TIME_WAIT"]
    targets_by_ports = {(local[1], remote[1]): target for target, local, remote, _ in open_rows}
    return {
        target: Socket(
            address=f"tcp:{local_port}",
            is_listening=state == "LISTEN",
            is_connected=state == "ESTABLISHED",
            peer=targets_by_ports.get((remote_port, local_port), ""),
            peer_address=f"tcp:{remote_port}",
            closed_connections=frozenset(() if remote_port else closed.get(local_port, ())),
        )
        for target, (_, local_port), (_, remote_port), state in open_rows
    }


def _index_closed_connections(rows: list[TcpRow]) -> dict[int, set[int]]:
    """Return `Socket.closed_connections` by port, from the two ends of each socket in TIME_WAIT.

    Only the end that closed first has such a socket, and that may be a client on this machine.
    """
    index: dict[int, set[int]] = {}
    for _, (local_host, local_port), (remote_host, remote_port), state in rows:
        if state == "TIME_WAIT":
            index.setdefault(local_port, set()).add(remote_port)
            if local_host == remote_host:
                index.setdefault(remote_port, set()).add(local_port)
    return index
