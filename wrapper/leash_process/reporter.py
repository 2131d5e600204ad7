"""Writing and reading a lease's report, and printing messages for the user."""

__lazy_modules__ = [
    "leash_process.model.events",
    "leash_process.model.report",
    "leash_process.system.contract",
    "typing",
]

from typing import NoReturn, Unpack

from . import EXIT_FAILED, LeashError, escape_unprintable, system
from .model.entries import format_entries, split_entries
from .model.events import Event
from .model.report import Report
from .system.contract import WrapperEntries

_MAX_UNPARSED_CHARACTERS = 65_536


class ReportBuffer:
    """Accumulates the entries of one report. The model is not loaded before `get_report`."""

    def __init__(self) -> None:
        self.latest: dict[str, str] = {}
        """The last value of each key, still escaped."""
        self._report: Report | None = None
        self._unparsed = ""
        self._partial_line = b""

    def feed(self, chunk: bytes) -> None:
        """Add bytes read from a report pipe. `chunk` may end in the middle of a line."""
        lines, newline, self._partial_line = (self._partial_line + chunk).rpartition(b"\n")
        text = (lines + newline).decode(errors="replace")
        self.latest.update(split_entries(text))
        self._unparsed += text
        if len(self._unparsed) > _MAX_UNPARSED_CHARACTERS:
            self.get_report()

    def get_report(self) -> Report:
        if self._report is None or self._unparsed:
            self._report = (self._report or Report()).apply_entries(self._unparsed)
            self._unparsed = ""
        return self._report


class Reporter(ReportBuffer):
    """Writes a report to `fds`, a lease file and pipes, and keeps a copy. It never blocks."""

    def __init__(self, fds: list[int]) -> None:
        super().__init__()
        self._fds = fds

    def send_event(self, event: Event) -> None:
        self._write(event.encode())

    def send_entries(self, **entries: Unpack[WrapperEntries]) -> None:
        """For a wrapper that has not loaded the model, and so has no event classes."""
        self._write(format_entries(entries))

    def read_lease_file(self) -> str:
        """Return the file, with what other processes have appended; "" if there is none."""
        return b"".join(map(system.read_if_file, self._fds)).decode(errors="replace")

    def close_pipes(self) -> None:
        """Their readers get EOF. Later entries are written only to the lease file."""
        pipe_fds = [fd for fd in self._fds if not system.is_regular_file(fd)]
        self._fds = [fd for fd in self._fds if fd not in pipe_fds]
        for fd in pipe_fds:
            system.syscalls.close(fd)

    def _write(self, text: str) -> None:
        self.feed(data := text.encode())
        for fd in self._fds:
            system.write_if_possible(fd, data)


def print_warnings(*messages: str) -> None:
    """Write to stderr, unless it stays full for 0.1 s: a message must not delay a teardown."""
    if text := "".join(f"acp-leash: {escape_unprintable(m)[:2000]}\n" for m in messages):
        system.write_with_timeout(2, text.encode()[:4000], 0.1)


def exit_with_error(error: Exception) -> NoReturn:
    print_warnings(str(error))
    system.exit_now(error.status if isinstance(error, LeashError) else EXIT_FAILED)
