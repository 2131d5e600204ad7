"""Handles to test processes, and the server that `process_tree.py` reports to.

EOF on a process's connection proves that it has terminated; a reply to `ping` proves it is alive.
"""

import os
import selectors
import signal
import socket
import struct
import tempfile
import time
from contextlib import ExitStack, suppress

import psutil

from . import IN_PRIVATE_NAMESPACES, MACOS, TIMEOUT_SECONDS, build_program_command

_PEER_PID_OPTION = (
    (socket.SOL_SOCKET, socket.SO_PEERCRED) if psutil.LINUX else (0, 2)
)  # LOCAL_PEERPID


class _PidfdBackend:
    def __init__(self, pid):
        from leash_process.system.linux import kernel  # conda's Python has no pidfd functions

        self._fd, self._send_signal = kernel.open_pidfd(pid), kernel.send_pidfd_signal

    def send_signal(self, signal_number):
        with suppress(ProcessLookupError):
            self._send_signal(self._fd, signal_number)

    def wait_for_exit(self, timeout_seconds):
        return wait_until_readable(self._fd, timeout_seconds)

    def close(self):
        os.close(self._fd)


class _PsutilBackend:
    """For systems without pidfds. psutil checks the start time before sending each signal."""

    def __init__(self, pid):
        try:
            self._process = psutil.Process(pid)
        except psutil.NoSuchProcess:
            raise ProcessLookupError(pid) from None

    def send_signal(self, signal_number):
        with suppress(psutil.NoSuchProcess):
            self._process.send_signal(signal_number)

    def wait_for_exit(self, timeout_seconds):
        deadline = time.monotonic() + timeout_seconds
        with suppress(psutil.NoSuchProcess):
            while self._process.is_running() and not self._has_exited():
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.002)
        return True

    def close(self):
        pass

    def _has_exited(self):
        """On Linux, the main thread is already a zombie while other threads are exiting."""
        is_zombie = self._process.status() == psutil.STATUS_ZOMBIE
        return is_zombie and not (psutil.LINUX and self._process.num_threads() > 1)


class ProcessHandle:
    """A handle, safe against PID reuse, to a process that the test started.

    `close` kills the process; leaving a `with` block only releases the handle.
    """

    def __init__(self, pid):
        self.pid = pid
        self._backend = _PsutilBackend(pid) if MACOS else _PidfdBackend(pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._backend.close()

    def send_signal(self, signal_number):
        self._backend.send_signal(signal_number)

    def stop(self):
        self.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        assert self.wait_for_exit()

    def wait_for_exit(self, timeout_seconds=TIMEOUT_SECONDS):
        """Return whether the process exits within `timeout_seconds`."""
        return self._backend.wait_for_exit(timeout_seconds)

    def close(self):
        self.send_signal(signal.SIGKILL)
        self._backend.close()


class MonitoredProcess(ProcessHandle):
    """A `process_tree.py` process and its connection to the `ProcessMonitor`."""

    def __init__(self, connection):
        super().__init__(struct.unpack_from("i", connection.getsockopt(*_PEER_PID_OPTION, 12))[0])
        connection.settimeout(TIMEOUT_SECONDS)
        self._connection, self._buffer = connection, b""
        self.name = self.read_message()
        self.signals = []

    def read_message(self):
        """Return the next line that the process sent, or None at EOF."""
        while b"\n" not in self._buffer:
            try:
                chunk = self._connection.recv(4096)
            except ConnectionResetError:
                chunk = b""
            if not chunk:
                return None
            self._buffer += chunk
        message, _, self._buffer = self._buffer.partition(b"\n")
        return message.decode()

    def send_command(self, command):
        with suppress(ConnectionError):
            self._connection.send(command.encode())

    def is_unsignalled(self):
        """Return whether the process answers `ping` and has reported no signal."""
        self.send_command("ping")
        return self.read_message() == "pong" and not self.signals

    def wait_for_termination(self, timeout_seconds=TIMEOUT_SECONDS):
        """Return whether EOF arrives in time. Reported signals are appended to `signals`."""
        self._connection.settimeout(timeout_seconds or 1e-6)
        try:
            while message := self.read_message():
                self.signals.append(message)
        except TimeoutError:
            return False
        finally:
            self._connection.settimeout(TIMEOUT_SECONDS)
        return True

    def close(self):
        self._connection.close()
        super().close()


class ProcessMonitor(ExitStack):
    """Accepts connections from test processes, and kills those processes when it is closed."""

    def __init__(self):
        super().__init__()
        directory = self.enter_context(tempfile.TemporaryDirectory(prefix="monitor", dir="/tmp"))
        self.address = f"{directory}/socket"
        self._server = self.enter_context(socket.socket(socket.AF_UNIX))
        self._server.bind(self.address)
        self._server.listen(1024)
        self._server.settimeout(TIMEOUT_SECONDS)
        os.chmod(directory, 0o755)
        os.chmod(self.address, 0o777)

    def build_tree_command(self, *kinds):
        """Return the argv of a process tree; `process_tree.py` documents `kinds`."""
        return build_program_command("process_tree", self.address, *kinds)

    def accept_process(self):
        """Wait for the next process to connect, and return its `MonitoredProcess`."""
        process = MonitoredProcess(self._server.accept()[0])
        self.callback(process.close)
        return process

    def accept_tree(self, *kinds):
        """Accept every process of `build_tree_command(*kinds)`. The adapter is first."""
        processes = [self.accept_process() for kind in kinds for _ in kind.split("/")]
        return sorted(processes, key=lambda process: (process.name != "adapter", process.pid))

    def open_process(self, pid):
        """Return a `ProcessHandle` that is closed together with this monitor."""
        handle = ProcessHandle(pid)
        self.callback(handle.close)
        return handle


def wait_until_readable(fd, timeout_seconds=TIMEOUT_SECONDS):
    """Return whether `fd` becomes readable within `timeout_seconds`."""
    with selectors.DefaultSelector() as selector:
        selector.register(fd, selectors.EVENT_READ)
        return bool(selector.select(timeout_seconds))


def wait_until(predicate, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `predicate` and return its first true result, or raise TimeoutError.

    Use it only for state changes that no pipe or socket reports.
    """
    for _ in range(timeout_seconds * 500):
        if result := predicate():
            return result
        time.sleep(0.002)
    raise TimeoutError(f"{predicate} stayed false for {timeout_seconds} s")


def read_status_field(pid, field):
    """Return the value of `field` in /proc/<pid>/status."""
    with open(f"/proc/{pid}/status") as lines:
        return (
            next(line for line in lines if line.startswith(f"{field}:")).split(None, 1)[1].strip()
        )


def get_parent_pid(pid):
    return psutil.Process(pid).ppid()


def set_next_pid(pid):
    """Make the next fork reuse `pid`. Allowed only in a private PID namespace."""
    assert IN_PRIVATE_NAMESPACES, "set_next_pid requires the `private` marker"

    def reset_last_pid():
        with open("/proc/sys/kernel/ns_last_pid", "w") as last_pid_file:
            last_pid_file.write(str(pid - 1))

    def is_pid_available():  # /proc drops a PID before the kernel can reallocate it
        reset_last_pid()
        return os.waitpid(os.posix_spawnp("true", ["true"], {}), 0)[0] == pid

    wait_until(is_pid_available)
    reset_last_pid()


def list_pids():
    return set(psutil.pids())
