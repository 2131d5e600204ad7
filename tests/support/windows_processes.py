"""The Windows implementation of `support.processes`."""

import _winapi
import ctypes
import socket
import time
from contextlib import ExitStack, suppress

import psutil

from leash_process import system

from . import TIMEOUT_SECONDS, build_program_command

WINE = hasattr(ctypes.windll.ntdll, "wine_get_version")


class ProcessHandle:
    """A handle to a process that the test started. While it is open, the PID is not reused."""

    def __init__(self, pid):
        self.pid = pid
        self._handle = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, pid)

    def kill(self):
        with suppress(PermissionError):  # the process has already exited
            _winapi.TerminateProcess(self._handle, 1)
        assert self.wait_for_exit()

    def wait_for_exit(self, timeout_seconds=TIMEOUT_SECONDS):
        """Return whether the process exits within `timeout_seconds`."""
        return _winapi.WaitForSingleObject(self._handle, int(timeout_seconds * 1000)) == 0

    def close(self):
        self.kill()
        _winapi.CloseHandle(self._handle)


class MonitoredProcess(ProcessHandle):
    def __init__(self, connection):
        connection.settimeout(TIMEOUT_SECONDS)
        self._connection, self._lines = connection, connection.makefile()
        self.name, pid = self.read_message().split()
        super().__init__(int(pid))

    def read_message(self):
        """Return the next line that the process sent, or an empty string at EOF."""
        with suppress(ConnectionError):
            return self._lines.readline().strip()
        return ""

    def send_command(self, command):
        with suppress(ConnectionError):
            self._connection.sendall(f"{command}\n".encode())

    def wait_for_termination(self, timeout_seconds=TIMEOUT_SECONDS):
        return self.wait_for_exit(timeout_seconds)

    def is_unsignalled(self):
        self.send_command("ping")
        return self.read_message() == "pong"

    def close(self):
        super().close()
        self._lines.close()
        self._connection.close()


class ProcessMonitor(ExitStack):
    """Accepts connections from test processes, and kills those processes when it is closed."""

    def __init__(self):
        super().__init__()
        self._server = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._server.settimeout(TIMEOUT_SECONDS)

    def build_tree_command(self, *kinds, name="adapter"):
        port = str(self._server.getsockname()[1])
        return build_program_command("windows_process_tree", port, name, *kinds)

    def accept_process(self):
        """Wait for the next process to connect, and return its `MonitoredProcess`."""
        process = MonitoredProcess(self._server.accept()[0])
        self.callback(process.close)
        return process

    def accept_tree(self, *kinds):
        """Accept every process of `build_tree_command(*kinds)`, and return them by name."""
        return {
            process.name: process
            for process in (self.accept_process() for _ in ("adapter", *kinds))
        }

    def open_process(self, pid):
        handle = ProcessHandle(pid)
        self.callback(handle.close)
        return handle


def wait_until_readable(fd, timeout_seconds=TIMEOUT_SECONDS):
    """Return whether `fd` becomes readable within `timeout_seconds`."""
    return system.wait_until_readable(fd if isinstance(fd, int) else fd.fileno(), timeout_seconds)


def read_status_field(pid, field):
    raise NotImplementedError("Windows has no /proc; mark the test `posix_only`")


def get_parent_pid(pid):
    return psutil.Process(pid).ppid()


def wait_until(predicate):
    """Poll `predicate` and return its first true result, or raise TimeoutError.

    Use it only for state changes that no pipe or socket reports.
    """
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{predicate} stayed false for {TIMEOUT_SECONDS} s")
        time.sleep(0.01)
    return result
