"""Drives one `acp-leash proxy` through random requests and faults, as an editor with many threads.

A process belongs to the thread whose directory is its working directory.
"""

import itertools
import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from leash_controller.acp.transport import ErrorCode
from leash_launcher import State
from leash_process import LEASE_VARIABLE
from support import LEASH, build_program_command
from support.editor import Editor, build_proxy_command
from support.gateway import RpcError
from support.processes import ProcessHandle, read_status_field, wait_until

from .oracle import assert_unsignalled, read_lease_id
from .spared_workload import BLOCK_SIGNALS, NO_STDIO

ID_VARIABLE = "AGENT_THREAD_ID"  # set by threads_agent.py
PROXY_OPTIONS = ["--idle-timeout", "0.1", "--grace", "0.05", "--linger", "0.3"]
ACTIONS_PER_PROXY = 60
MAX_FAULTS_PER_PROXY = 2  # three consecutive adapter deaths end the proxy
# The oracle recognises a cleared environment by `sleep 2d`.
CLEARED_COMMAND = f"setsid env -i {BLOCK_SIGNALS} sleep 2d"
DETACHED_COMMANDS = [
    "sleep 1d",
    f"{BLOCK_SIGNALS} sleep 1d",
    f"setsid {BLOCK_SIGNALS} --ignore-signal=TERM sleep 1d",
    CLEARED_COMMAND,
]


@dataclass(eq=False)
class Thread:
    session_id: str
    directory: Path
    is_open: bool = True
    has_turn: bool = False
    protected: list[ProcessHandle] = field(default_factory=list)
    """The processes that it has started since it was last opened. Empty while it is closed."""
    jobs: list[tuple[ProcessHandle, Path]] = field(default_factory=list)
    """Those of `protected` that start a child when their FIFO is opened, with that FIFO."""


class ProxyDriver(ExitStack):
    def __init__(self, directory, oracle, rng, counters):
        super().__init__()
        self.sessions_directory = directory / "sessions"
        (adapter_directory := self.sessions_directory / "adapter").mkdir(parents=True)
        self._oracle, self._rng, self._counters = oracle, rng, counters
        self._directory, self._state_directory = directory, directory / "state"
        self._store = self.enter_context(State(self._state_directory)).store
        self._sequence = itertools.count()
        self._threads, self._known_pids, self._action_log = [], set(), []
        self._faulted_lease_ids = set()
        self._fault_count, self._was_keeper_killed = 0, False
        self._adapter_command = build_program_command("threads_agent", directory)
        options = "--state-dir", self._state_directory, *PROXY_OPTIONS
        editor = Editor(
            build_proxy_command(self._adapter_command, *options),
            cwd=adapter_directory,
            stderr=self.enter_context((directory / "stderr").open("w")),
            start_new_session=True,
        )
        self._editor = self.enter_context(editor)

    def run_lifetime(self):
        """Perform random actions, end the proxy, and check that no process survives it."""
        try:
            self._editor.initialize()
            self._perform_random_actions()
            self._end_proxy()
            self._count_lifecycle_events()
        except Exception as error:
            error.add_note("\n".join(["Actions:", *self._action_log]))
            error.add_note(f"The proxy's stderr:\n{(self._directory / 'stderr').read_text()}")
            raise

    def owns_keeper(self, command):
        return str(self._state_directory) in command or self._store.get_lease(command.split()[2])

    def describe_lease(self, _directory):
        return [f"{lease.state}: {lease.encode()!r}" for lease in self._store.list_current_leases()]

    def _perform_random_actions(self):
        rng = self._rng
        for _ in range(ACTIONS_PER_PROXY):
            time.sleep(rng.expovariate(1 / 0.01))
            open_threads = [thread for thread in self._threads if thread.is_open]
            resumable = [t for t in self._threads if t.has_turn and not t.is_open]
            choices = [  # (weight, action, the threads to which it applies)
                (6, self._open_thread, [None]),
                (12, self._start_process, open_threads),
                (4, self._start_job, open_threads),
                (4, self._start_late_child, [thread for thread in open_threads if thread.jobs]),
                (3, self._run_turn, open_threads),
                (5, self._close_thread, open_threads),
                (2, self._reopen_thread, resumable),
                (2, self._start_decoys, self._threads),
                (0.5, self._wait_for_adapter_stop, [None]),
                (1, self._inject_fault, [None] * (self._fault_count < MAX_FAULTS_PER_PROXY)),
            ]
            choices = [choice for choice in choices if choice[2]]
            [(_, action, threads)] = rng.choices(choices, [choice[0] for choice in choices])
            thread = rng.choice(threads)
            self._action_log.append(f"{action.__name__} {thread.directory.name if thread else ''}")
            action(*filter(None, [thread]))
            self._check_open_threads()
        self._wait_for_closed_threads(self._threads)
        self._check_open_threads()

    def _open_thread(self):
        (directory := self.sessions_directory / str(len(self._threads))).mkdir()
        session_id = self._retry_after_fault(self._editor.create_session, directory)
        self._threads.append(Thread(session_id, directory))
        self._counters["proxy: threads"] += 1

    def _run_turn(self, thread, text="hello"):
        reply = self._retry_after_fault(self._editor.run_prompt, thread.session_id, text)
        thread.has_turn = True
        return reply

    def _start_process(self, thread):
        self._start_orphan(thread, self._rng.choice(DETACHED_COMMANDS), "sleep")

    def _start_job(self, thread):
        os.mkfifo(fifo := thread.directory / f"job{next(self._sequence)}")
        child_command = self._rng.choice([CLEARED_COMMAND, *DETACHED_COMMANDS])
        script = f"exec 3>{fifo.name}; echo $({child_command} {NO_STDIO} 3>&- & echo $!) >&3"
        prefix = self._rng.choice(["", "setsid"])
        if job := self._start_orphan(thread, f"{prefix} sh -c '{script}'"):
            thread.jobs.append((job, fifo))

    def _start_late_child(self, thread):
        """The job exits, so that nothing links a child with a cleared environment to `thread`."""
        job, fifo = thread.jobs.pop(0)
        thread.protected.remove(job)
        with open(fifo, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as reader:
            self._protect_process(thread, int(wait_until(reader.readline)), "sleep")
        self._counters["proxy: orphans that a job started later"] += 1

    def _start_orphan(self, thread, command, expected_name=None):
        """Return None if an earlier attempt started `command`, or a dying adapter did.

        That one's teardown may have found `command` while it was still attached.
        """
        marker = f"started{next(self._sequence)}"
        start = f"mkdir {marker} 2>/dev/null && echo $({command} {NO_STDIO} & echo $!)"
        start += f" ${LEASE_VARIABLE}"
        pid, _, lease_id = self._run_turn(thread, f"sh cd {thread.directory}; {start}").partition(
            " "
        )
        if pid and lease_id not in self._faulted_lease_ids:
            return self._protect_process(thread, int(pid), expected_name)
        return None

    def _protect_process(self, thread, pid, expected_name):
        thread.protected.append(handle := self.enter_context(ProcessHandle(pid)))
        wait_until(lambda: expected_name in (None, read_status_field(pid, "Name")))
        self._known_pids.add(pid)
        self._counters["proxy: processes of open threads"] += 1
        return handle

    def _close_thread(self, thread):
        self._check_open_threads()
        thread.is_open, thread.protected, thread.jobs = False, [], []
        self._counters["proxy: processes with a closed thread's id"] += len(
            self._list_named_processes([thread])
        )
        try:
            self._editor.close_session(thread.session_id)
        except RpcError as error:  # a close that the adapter's death interrupts counts too
            self._assert_caused_by_fault(error)
        if self._rng.random() < 0.3:  # before a later close can hide a missed teardown
            self._wait_for_closed_threads([thread])

    def _reopen_thread(self, thread):
        """Its earlier processes may be in a teardown, and so stay unprotected."""
        method = self._rng.choice(["session/load", "session/resume"])
        params = {"sessionId": thread.session_id, "cwd": str(thread.directory), "mcpServers": []}
        self._retry_after_fault(lambda: self._editor.call(method, **params))
        thread.is_open = True
        self._counters["proxy: reopened threads"] += 1

    def _start_decoys(self, thread):
        """They have the id of `thread`, and the PIDs of processes that have exited."""
        # A real PID counter cannot return to nearly the same value in the tick of a thread's start.
        time.sleep(1 / os.sysconf("SC_CLK_TCK"))
        pids = self._rng.sample(sorted(self._known_pids), min(6, len(self._known_pids)))
        self._oracle.start_unrelated_processes(pids, {ID_VARIABLE: thread.session_id})
        self._oracle.force_pid_reuse()

    def _wait_for_adapter_stop(self):
        for thread in self._threads:
            if thread.is_open and not thread.has_turn:  # it would never be suspended
                self._run_turn(thread)
        wait_until(lambda: "adapter" not in dict(self._list_fault_targets()).values())
        self._counters["proxy: waits for the adapter to stop"] += 1

    def _inject_fault(self):
        """Send SIGKILL to a random subset of one lease's front, keeper and adapter."""
        rng, targets_by_lease = self._rng, {}
        for pid, role in self._list_fault_targets():
            with suppress(psutil.Error):
                targets_by_lease.setdefault(read_lease_id(pid), []).append((pid, role))
        targets_by_lease.pop(None, None)
        if not targets_by_lease:
            return
        self._fault_count += 1
        targets = targets_by_lease[lease_id := rng.choice(sorted(targets_by_lease))]
        self._faulted_lease_ids.add(lease_id)
        for pid, role in rng.sample(targets, min(len(targets), rng.choice([1, 1, 2, 3]))):
            with suppress(OSError, psutil.Error), ProcessHandle(pid) as handle:
                if read_lease_id(pid) == lease_id:
                    handle.send_signal(signal.SIGKILL)
                    self._known_pids.add(pid)
                    self._was_keeper_killed |= role == "keeper"
                    self._action_log.append(f"    SIGKILL to {role} {pid} of lease {lease_id}")
                    self._counters[f"proxy: SIGKILL to the {role}"] += 1

    def _end_proxy(self):
        rng, process = self._rng, self._editor.process
        if rng.random() < 0.3:
            self._action_log.append("close every thread")
            for thread in [thread for thread in self._threads if thread.is_open]:
                self._close_thread(thread)
            self._wait_for_exit(lambda: self._list_thread_processes(self._threads))
        endings = {
            "EOF": process.stdin.close,
            "SIGTERM": process.terminate,
            "SIGKILL": process.kill,
            "SIGKILL to its group": lambda: os.killpg(process.pid, signal.SIGKILL),
        }
        [ending] = rng.choices([*endings], [1, 1, 2, 2])
        self._action_log.append(ending)
        endings[ending]()
        wait_until(lambda: process.poll() is not None)
        self._counters[f"proxy: ended by {ending}"] += 1
        needs_reap = self._was_keeper_killed and ending.startswith("SIGKILL")
        if needs_reap:  # that lease has no process left to notice the proxy's death
            command = [LEASH, "reap", "--state-dir", self._state_directory]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        self._wait_for_exit(lambda: list(self._oracle.list_processes(self)))
        self._oracle.check_invariants(self)

    def _retry_after_fault(self, send_request, *arguments):
        for _ in range(self._fault_count):
            try:
                return send_request(*arguments)
            except RpcError as error:
                self._assert_caused_by_fault(error)
        return send_request(*arguments)

    def _assert_caused_by_fault(self, error):
        """INTERNAL_ERROR is the proxy's code. threads_agent.py never uses it."""
        assert self._fault_count and error.code == ErrorCode.INTERNAL_ERROR, error

    def _check_open_threads(self):
        for thread in self._threads:
            description = f"open thread {thread.directory.name}: process"
            for handle in thread.protected:
                assert not handle.wait_for_exit(0), f"{description} {handle.pid} was killed"
                assert_unsignalled(handle.pid, description)

    def _wait_for_closed_threads(self, threads):
        closed_threads = [thread for thread in threads if not thread.is_open]
        self._wait_for_exit(lambda: self._list_named_processes(closed_threads))

    def _wait_for_exit(self, list_processes):
        def list_survivors():
            return [p for p in list_processes() if not self._oracle.kill_if_known_escape(self, p)]

        with suppress(TimeoutError):
            wait_until(lambda: not list_survivors())
            return
        raise AssertionError(f"{list_survivors()} survive; {self.describe_lease(None)}")

    def _list_thread_processes(self, threads):
        directories = {str(thread.directory) for thread in threads}
        return [p for p in self._oracle.list_processes(self) if p.directory in directories]

    def _list_named_processes(self, threads):
        """Return the processes of `threads` whose environment has the thread's id."""
        named = []
        for process in self._list_thread_processes(threads):
            with suppress(psutil.Error):
                if ID_VARIABLE in psutil.Process(process.pid).environ():
                    named.append(process)
        return named

    def _list_fault_targets(self):
        """Yield the PID and the role of each front, keeper and adapter."""
        for pid, directory, command in self._oracle.list_processes(self):
            if command.split() == self._adapter_command:
                yield pid, "adapter"
            elif command.startswith("acp-leash keeper") or "acp-leash-wrapper" in command:
                yield pid, "keeper" if directory == "/" else "front"

    def _count_lifecycle_events(self):
        """Count the requests that the proxy itself sent, which have string ids."""
        names = {
            "initialize": "adapter restarts",
            "session/close": "suspensions",
            "session/resume": "wakes",
        }
        for message in map(json.loads, (self._directory / "traffic").read_text().splitlines()):
            if isinstance(message.get("id"), str) and message["method"] in names:
                self._counters[f"proxy: {names[message['method']]}"] += 1
