"""An editor whose proxy runs `threads_agent.py`, with helpers that work on each system."""

import shlex
import subprocess
import time
from operator import itemgetter

from . import TIMEOUT_SECONDS, WINDOWS, build_program_command
from .editor import Editor, build_proxy_command
from .processes import wait_until


class ProxyEditor(Editor):
    def __init__(self, leash, directory, *options):
        (directory := directory / "agent").mkdir()
        command = build_proxy_command(build_program_command("threads_agent", directory), *options)
        super().__init__(command, env=leash.env)
        self._leash, self._monitor = leash, leash.process_monitor
        self._monitor.enter_context(self)
        self.initialize()

    def start_background_command(self, session_id, command, suffix=""):
        """Return the first line that it, or the shell command `suffix`, prints."""
        prefix = f'start "" /b {subprocess.list2cmdline(command)}' if WINDOWS else ""
        return self.run_prompt(session_id, f"sh {prefix or shlex.join(command)} & {suffix}")

    def start_detached_process(self, session_id, prefix=()):
        """Return its `MonitoredProcess`."""
        command = self._monitor.build_tree_command(*[] if WINDOWS else ["job:exit-on-term"])
        self.start_background_command(session_id, [*prefix, *command], "echo started")
        return self._monitor.accept_process()

    def list_sessions(self):
        """Return the `sessions` of each lease in `ps --json`."""
        return [each for lease in self._leash.run_json("ps") for each in lease["sessions"]]

    def wait_for_states(self, *states):
        """Return the sessions once they have these states. The status file is written late."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while [*states] != [*map(itemgetter("state"), sessions := self.list_sessions())]:
            assert time.monotonic() < deadline, self._leash("ps", "--all").stdout
        return sessions

    def wait_for_stopped_adapter(self):
        wait_until(lambda: all(lease.has_ended for lease in self._leash.list_leases()))
