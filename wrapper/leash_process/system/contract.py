"""The interfaces that each operating system implements, as modules or classes.

Only annotations refer to these, so a wrapper never loads this module. The plain functions of
the contract are in `system.__all__`.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from subprocess import Popen
from typing import Any, NoReturn, Protocol, TypedDict, Unpack

from ..model.events import Event
from ..model.evidence import ActivityCounters
from ..model.identity import Identity
from ..model.keeper_event import KeeperEvent
from ..model.limits import Limits
from ..model.process import OpenFile, Process, ProcessSnapshot
from ..model.sockets import Socket
from ..model.usage import ProportionalMemory, UsageEstimate
from .kernel_limits import KernelLimits


class Processes(Protocol):
    """`system.processes`. A process's details are its argv, environment and tag."""

    def read_process(self, pid: int, min_start_ticks: int | None = None) -> Process | None:
        """With details if it started at `min_start_ticks` or later. None if it does not exist."""

    def take_snapshot(
        self,
        min_start_ticks: int,
        root_pids: Collection[int] = (),
        extra_pids: Collection[int] = (),
    ) -> ProcessSnapshot:
        """Read every process; with `root_pids`, at least their subtrees and `extra_pids`."""

    def read_open_files(self, pid: int) -> dict[int, OpenFile] | None:
        """By descriptor, as far as the system shows them. None if they are hidden."""

    def read_sockets(self, targets: set[str]) -> dict[str, Socket]:
        """Describe those of `targets`, values of `OpenFile.target`, that are known sockets."""

    def read_environment(self, pid: int) -> dict[str, str]:
        """Return all its variables, or none if they are unreadable."""

    def read_counters(self, pid: int) -> ActivityCounters: ...

    def read_directory(self, pid: int) -> str:
        """Return its working directory, or "" if that is unknown."""

    def read_executable_path(self, pid: int) -> str:
        """Return "" if it is unknown."""


class Meter(Protocol):
    """`system.meter`: resource use. A method returns None for a process that has exited."""

    def list_candidate_pids(self, keeper_pid: int) -> list[int]:
        """Quickly list a superset of the keeper's tree, which may be every process."""

    def estimate_usage(self, pid: int) -> UsageEstimate | None: ...

    def read_proportional_memory(self, pid: int) -> ProportionalMemory | None:
        """The cost is proportional to the process's memory."""

    def read_listening_ports(self, pids: list[int]) -> dict[int, list[int]]:
        """Return the sorted TCP ports of each process that has any."""


class Launching(Protocol):
    """`system.launching`: starting a wrapper from Python, and making a script executable."""

    def find_interpreter(self) -> str:
        """Return this Python's path outside any virtual environment, which survives a reinstall."""

    def build_shebang(self) -> str:
        """Return the first line of a script for that interpreter."""

    def build_executable_files(self, path: str, script: bytes) -> dict[str, bytes]:
        """Return, by path, the files that make `script` executable. The last is the one to run."""

    def open_inherited_directory(self, path: str) -> None:
        """Create the directory, and open it so that all descendants inherit it, as a marker."""

    def create_pipe(self) -> tuple[int, int]:
        """Its buffer must hold a whole report."""

    def spawn_wrapper(
        self,
        build_command: Callable[[list[int]], list[str]],
        fds: list[int],
        environment: dict[bytes, bytes],
        **popen_options: Any,
    ) -> Popen[bytes]:
        """Detached from the terminal. `build_command` gets the child's numbers for `fds`."""


class WatchedStream(Protocol):
    def start_watching(self, callback: Callable[[], object]) -> None:
        """Have the event loop call `callback` for as long as the descriptor is ready."""

    def stop_watching(self) -> None:
        """Call it before the descriptor is closed."""


class Reader(WatchedStream, Protocol):
    def read(self, size: int) -> bytes:
        """Raises BlockingIOError if no data has arrived."""


class Writer(WatchedStream, Protocol):
    def write(self, data: bytes | bytearray) -> int:
        """After a BlockingIOError, the next call's `data` must start with this call's."""

    def is_peer_closed(self) -> bool: ...


class Streams(Protocol):
    """`system.streams`: non-blocking descriptors in the running asyncio loop."""

    @property
    def open_reader(self) -> Callable[[int], Reader]: ...

    @property
    def open_writer(self) -> Callable[[int], Writer]: ...

    def serve_stdio(self, on_termination: Callable[[], object]) -> AbstractContextManager[None]:
        """For a server on stdin and stdout: call `on_termination` on SIGTERM and the like."""

    def watch_owner(self, pid: int, on_exit: Callable[[], object]) -> None:
        """Call `on_exit` once when `pid`, this process's parent, has exited. It does not poll."""

    def build_holder_command(self, command: list[str] | str) -> list[str]:
        """A holder runs an argv or a shell line, writes the exit status to its own stdin, and
        then waits for EOF there. It keeps the lease open after the command has exited."""

    def create_holder_channel(self) -> tuple[int, int]:
        """Return the caller's end, and the holder's stdin."""


class Samples(Protocol):
    """`system.samples`: real processes that try to escape, for the toy agent and `doctor`."""

    def build_daemon_commands(self) -> list[list[str]]:
        """Return three commands. Each starts a daemon for ten minutes, and prints its PID."""

    def build_escape_commands(self) -> dict[str, list[str]]:
        """Return adapter commands, by a description of the descendant that each starts.

        The descendant holds stdout, so EOF proves that it is dead. A dot is written once it runs.
        One that survives needs no signal: it exits at EOF on stdin, or within ten seconds.
        """


class WrapperEntries(TypedDict, total=False):
    """The entries that the wrapper writes without loading the model, by stored key.

    Each is documented by the field of `Report` that is stored under it.
    """

    root: Identity
    keeper: Identity
    adapter: Identity
    owner: Identity
    adopter: Identity
    subreaper: bool
    tag: int
    terminal: bool
    stdin: str
    stdout: str
    stderr: str
    inherited: str
    bounds: str
    running: bool
    closing: Identity
    cause: str
    error: str
    status: int
    signal: int
    done: int


class ReportSink(Protocol):
    """The part of `Reporter` that a system's keeper uses."""

    def send_entries(self, **entries: Unpack[WrapperEntries]) -> None: ...

    def send_event(self, event: Event) -> None: ...


class KeeperProcess(Protocol):
    """The system-specific half of the keeper. It holds the tree, and waits for events."""

    report_fds: list[int]

    def create_kernel_limits(self, limits: Limits) -> KernelLimits:
        """Have the system enforce as many of `limits` as it can. Call it before `start_adapter`."""

    def start_adapter(self, reporter: ReportSink) -> None:
        """Report the identities and the streams now, and the exit status when there is one."""

    def wait_for_events(self, timeout_seconds: float | None) -> set[KeeperEvent]:
        """Return at the next event, or at any exit in the tree. Each event is returned once."""

    def is_tree_empty(self) -> bool:
        """True only if the system itself proves that no process of the tree exists."""

    def begin_teardown(self) -> None:
        """Stop forwarding signals, and show other keepers that this session has ended."""

    def release_front(self) -> None:
        """Close the session's streams, and let the front exit at EOF on its report pipe."""

    def wait_for_spared(self, timeout_seconds: float | None) -> None:
        """Return at the timeout, at a termination request, or when the tree is proven empty."""


class FrontProcess(Protocol):
    """The system-specific half of the front.

    `system.Front(request, run_keeper)` starts a keeper process, which calls `run_keeper`.
    """

    def read_report(self, keeper: Identity, timeout_seconds: float | None = None) -> bytes | None:
        """Relay signals until the keeper writes. Returns b"" at the timeout, and None at EOF.

        `keeper` is NULL_IDENTITY until it has been reported.
        """

    def kill_stopped_keeper(self, keeper: Identity) -> bool:
        """Kill the keeper if it is stopped, and return whether it was."""

    def release_inherited_files(self) -> None:
        """Close what only the adapter should hold, such as stdin."""

    def exit_like_adapter(self, status: int, signal_number: int, wait_for_keeper: bool) -> NoReturn:
        """`signal_number` is the signal that killed the adapter, or 0."""
