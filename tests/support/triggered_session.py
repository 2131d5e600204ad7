"""The session of a work scenario: any agent, under any wrapper, closed by any trigger."""

import json
import os
import signal
import time
from contextlib import suppress

from . import LEASH, build_program_command
from .machine import Session, filter_alive, get_process_names

TRIGGERS = ("EOF", "SIGTERM", "SIGKILL", "owner's death")
EXIT_TIMEOUT_SECONDS = 120  # from the trigger; a teardown may take 60 s, after a job has finished
LINGER_EXPIRY_SECONDS = 13  # the default `--linger`, and more than one scan interval of the keeper
_MIN_PROCESS_AGE_SECONDS = 0.7  # a younger process could be spared merely as a hook
_NAMESPACE_EXIT_SECONDS = 0.5  # the kernel kills bubblewrap's namespace after bubblewrap's exit


class TriggeredSession(Session):
    """Runs `agent_command`, by default `shell_agent.py`, under `depth` copies of `prefix`.

    The session has its own UTS namespace. Every descendant inherits it, so it identifies the
    session's processes independently of acp-leash.
    """

    def __init__(self, machine, prefix, trigger, agent_command=None, depth=1, **popen_options):
        agent_command = agent_command or build_program_command("shell_agent")
        command = ["unshare", "--uts", *prefix * depth, *agent_command]
        super().__init__(machine, command, **popen_options)
        self._trigger, self._is_leashed = trigger, LEASH in prefix
        self._namespace = self._unlisted_names = self.trigger_time = None

    def call_agent(self, method, **params):
        """Send an ACP request, and return its result."""
        request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        response = self.send_command("call", request)
        assert "result" in response, json.dumps(response)
        return response["result"]

    def close(self):
        """Apply the trigger, and wait until the wrapper has finished its teardown."""
        print("set-up complete", flush=True)  # `run_cells` starts the next cell
        namespace_file = open(f"/proc/{self.front.pid}/ns/uts")  # noqa: SIM115
        self.machine.enter_context(namespace_file)  # prevents the reuse of its inode number
        self._namespace = os.fstat(namespace_file.fileno())
        time.sleep(_MIN_PROCESS_AGE_SECONDS)
        self.trigger_time = time.time()
        match self._trigger:
            case "EOF":
                self.send_command("close stdin")
            case "SIGTERM" | "SIGKILL":
                self.front.send_signal(signal.Signals[self._trigger])
            case "owner's death":
                self.owner.kill()
        assert self.front.wait_for_exit(EXIT_TIMEOUT_SECONDS), self.read_stderr()
        if self._is_leashed:
            self._unlisted_names = self._wait_until_empty(self._list_unspared_processes, 1)
        else:
            time.sleep(_NAMESPACE_EXIT_SECONDS)
        self.owner.kill()  # closes the stdin of an agent that has outlived tini

    def wait_for_linger_expiry(self):
        """Sleep until a process that is spared only for `--linger` would have been terminated."""
        time.sleep(max(0, self.trigger_time + LINGER_EXPIRY_SECONDS - time.time()))

    def wait_for_processes(self):
        """Wait for all of the session's processes to exit; return the names of any that remain."""
        return self._wait_until_empty(self._list_processes, 0.25)

    def stop_daemon(self, daemon):
        """Have `daemon` receive one SIGTERM, and wait for the session's processes to exit.

        acp-leash sends that signal itself. Otherwise the daemon leaks, until the user stops it.
        """
        if not self._is_leashed:
            daemon.send_signal(signal.SIGTERM)
        self.wait_for_processes()

    def describe_leaks(self):
        """Return what acp-leash has leaked, or "". The scenario must have ended its own use."""
        if self._unlisted_names:
            return f"running, but not listed as spared: {sorted(self._unlisted_names)}"
        if self._is_leashed and (names := self.wait_for_processes()):
            return f"running {EXIT_TIMEOUT_SECONDS} s after the trigger: {sorted(names)}"
        return ""

    def _wait_until_empty(self, list_processes, interval_seconds):
        deadline = self.trigger_time + EXIT_TIMEOUT_SECONDS
        while (processes := list_processes()) and time.time() < deadline:
            time.sleep(interval_seconds)
        return get_process_names(processes)

    def _list_processes(self):
        members = []
        for process in self.machine.list_processes():
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # it has exited
                if os.path.samestat(os.stat(f"/proc/{process.pid}/ns/uts"), self._namespace):
                    members.append(process)
        return members

    def _list_unspared_processes(self):
        """Return the session's processes that `ps` lists neither as spared nor as a keeper."""
        processes = self._list_processes()
        listed_pids = {
            process["pid"]
            for lease in self.machine.list_leases()
            for process in lease["processes"]
            if process["role"] in ("spared", "keeper")
        }
        return filter_alive(process for process in processes if process.pid not in listed_pids)
