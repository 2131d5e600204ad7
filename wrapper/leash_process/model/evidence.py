"""What a teardown finds out beyond the snapshot: sockets, activity and multiplexer use."""

# Each dataclass would delay the first SIGTERM by 1 ms, and many trees need none of these.
__lazy_modules__ = [
    "collections.abc",
    "leash_process.model.activity",
    "leash_process.model.sockets",
]

from collections.abc import Iterable
from dataclasses import dataclass, field

from .activity import Activity
from .process import Process
from .report import Report
from .sockets import Socket

_X11_BASE_PORT = 6000

type Endpoint = tuple[str, bool]
"""One end of a pipe or socket: its `OpenFile.target`, and whether it is writable."""
type Sockets = dict[str, Socket]
"""By `OpenFile.target`."""
type Job = tuple[list[Process], Activity]
"""A group of detached processes. `dataclass` does not evaluate an alias."""


@dataclass(frozen=True, kw_only=True)
class MultiplexerUsage:
    """What a tmux, screen or zellij server reports. The defaults are the cautious assumption."""

    name: str = ""
    was_attached: bool = True
    session_count: int = 1


@dataclass(frozen=True, kw_only=True)
class ActivityCounters:
    """The defaults are for a system that does not show the value."""

    is_runnable: bool = False
    """One of its threads is running, or waits for a processor or a disk."""
    written_bytes: int = 0
    """To any descriptor."""
    stored_bytes: int = 0
    """To files on a disk."""


@dataclass(frozen=True)
class Evidence:
    now_ticks: int = 0
    """0 if nothing was probed. Then no timeout expires."""
    sockets: Sockets = field(default_factory=dict)
    ignored_peers: set[str] = field(default_factory=set)
    """Client sockets that keep no server running: the owner's, and those of ended sessions."""
    multiplexer_usage: dict[int, MultiplexerUsage] = field(default_factory=dict)
    """By the server's PID."""
    last_connection_ticks: dict[str, int] = field(default_factory=dict)
    """By listening address: when a scan last found a new entry in its `closed_connections`."""
    unreachable_pids: set[int] = field(default_factory=set)
    """Of each ssh-agent whose socket file has been removed or replaced."""
    jobs: list[Job] = field(default_factory=list)
    is_session_open: bool = False
    """The session is only suspended, and may be resumed under another lease."""


class ConnectionGraph:
    """The pipes and sockets between the members of one tree, and from them to the outside."""

    def __init__(self, members: Iterable[Process], report: Report, sockets: Sockets) -> None:
        self._sockets = sockets
        self.standard_streams = {report.stdin, report.stdout, report.stderr}
        self._member_targets = {target for process in members for target in process.file_targets}
        self._listening_addresses = self._get_listening_addresses(self._member_targets)

    def get_endpoints(self, processes: Iterable[Process]) -> set[Endpoint]:
        """Return their open files, except the session's standard streams."""
        files = (file for process in processes for file in (process.open_files or {}).values())
        return {(f.target, f.is_writable) for f in files if f.target not in self.standard_streams}

    def get_peer_endpoints(self, process: Process, *fds: int) -> set[Endpoint]:
        """Return the other ends of its pipes and socket pairs; with `fds`, of those only."""
        endpoints = set()
        for fd, file in (process.open_files or {}).items():
            if fds and fd not in fds:
                continue
            socket = self._sockets.get(file.target)
            if file.target.startswith("pipe:"):
                endpoints.add((file.target, not file.is_writable))
            elif socket and not (socket.address or socket.peer_address):
                endpoints.add((socket.peer, True))
        return endpoints

    def index_by_peer(
        self, processes: Iterable[Process], *fds: int
    ) -> dict[Endpoint, list[Process]]:
        """Return `processes` by each of their `get_peer_endpoints`."""
        index: dict[Endpoint, list[Process]] = {}
        for process in processes:
            for endpoint in self.get_peer_endpoints(process, *fds):
                index.setdefault(endpoint, []).append(process)
        return index

    def get_connected_peers(self, processes: Iterable[Process]) -> set[str]:
        sockets = self._get_sockets({t for process in processes for t in process.file_targets})
        return {socket.peer for socket in sockets if socket.is_connected}

    def may_hold_streams(self, process: Process) -> bool:
        return process.open_files is None or bool(process.file_targets & self.standard_streams)

    def get_listening_ports(self, process: Process) -> tuple[int, ...]:
        addresses = (each.partition(":") for each in self.get_listening_addresses(process))
        return tuple(sorted(int(n) for kind, _, n in addresses if kind == "tcp" and n.isdecimal()))

    def get_listening_addresses(self, process: Process) -> set[str]:
        return self._get_listening_addresses(process.file_targets)

    def get_client_connections(self, process: Process) -> list[Socket]:
        """Return the connections that it has accepted from outside the tree."""
        connections = self._get_external_connections(process)
        return [socket for socket in connections if socket.address in self._listening_addresses]

    def has_display(self, process: Process) -> bool:
        """Whether it is connected to an X11 or Wayland server outside the tree."""
        variable = (process.environment or {}).get("DISPLAY", "")
        number = variable.rpartition(":")[2].partition(".")[0]
        forwarded = f"tcp:{_X11_BASE_PORT + int(number[:3])}" if number.isdecimal() else None
        for socket in self._get_external_connections(process):
            directory, _, name = socket.peer_address.rpartition("/")
            is_x11 = directory.endswith("/.X11-unix") or socket.peer_address == forwarded
            if is_x11 or name.startswith(("wayland-", "org.xquartz:")):
                return True
        return False

    def _get_listening_addresses(self, targets: set[str]) -> set[str]:
        return {socket.address for socket in self._get_sockets(targets) if socket.is_listening}

    def _get_external_connections(self, process: Process) -> list[Socket]:
        sockets = self._get_sockets(process.file_targets - self.standard_streams)
        return [s for s in sockets if s.is_connected and s.peer not in self._member_targets]

    def _get_sockets(self, targets: set[str]) -> list[Socket]:
        return [self._sockets[target] for target in targets if target in self._sockets]
