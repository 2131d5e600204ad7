"""Receiving signals as bytes on a pipe, in the front and in the keeper."""

import posix

from ...native import signal

STOP_SIGNALS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_HANDLED_SIGNALS = {
    *(signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGWINCH, signal.SIGCONT, signal.SIGTERM, signal.SIGCHLD, *STOP_SIGNALS),
}


class SignalPipe:
    """Blocks the handled signals from its creation until `open`, so that a fork loses none."""

    def __init__(self) -> None:
        self._caller_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
        # If SIGCHLD stayed ignored, no exit status could be collected.
        self._caller_sigchld = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def open(self, still_blocked: tuple[int, ...] = ()) -> int:
        """Return the end from which each signal's number can be read as one byte."""
        for signal_number in _HANDLED_SIGNALS:
            signal.signal(signal_number, lambda *_: None)  # without a handler, no byte is written
        self.fds = read_fd, write_fd = posix.pipe()
        posix.set_blocking(write_fd, False)
        signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED_SIGNALS.difference(still_blocked))
        return read_fd

    def restore_caller_state(self) -> None:
        """For the adapter's process, which never calls `open`."""
        signal.signal(signal.SIGCHLD, self._caller_sigchld)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._caller_mask)
