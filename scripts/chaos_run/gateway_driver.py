"""Drives one Gateway and its state directory through rounds of random requests and faults."""

import itertools
import json
import shlex
import signal
import subprocess
import time
from contextlib import suppress

import psutil

from leash_launcher import State
from support import LEASH, MACOS, build_agent_command
from support.gateway import Gateway, RpcError
from support.processes import ProcessHandle, read_status_field, wait_until

from .oracle import read_lease_id
from .spared_workload import SPARED_PROGRAM, SparedWorkload

SESSIONS_PER_ROUND = 8
TRACKING_DELAY_SECONDS = 0.5  # the age from which macOS tracks a descendant
CONTROL_KEY, WORKLOAD_KEY = "agent:a:control", "agent:a:workload"
SERVE_OPTIONS = [
    *("--grace", "0.05", "--close-timeout", "0.2", "--cancel-timeout", "0.2"),
    *("--spare", SPARED_PROGRAM),
]
AGENT_FLAGS = ["ignore-term", "ignore-cancel", "close", "resume"]
# The oracle tells these apart by the argument of `sleep`.
DESCENDANT_COMMANDS = [
    "sleep 1d &",
    "(trap '' TERM; exec sleep 1d) &",
    "(trap '' TERM; exec setsid sh -c 'sleep 1d & wait') &",
    "(trap '' TERM; setsid sleep 4d &);",
    "(trap '' TERM; setsid env -i sleep 2d &);",  # only its tag links it to the lease
]
FAULT_TARGET_MARKERS = ("acp-leash-wrapper", "keeper", "mock_agent")


class GatewayDriver:
    def __init__(self, directory, oracle, rng, counters, may_kill_gateway):
        self.sessions_directory = directory / "sessions"
        self.sessions_directory.mkdir(parents=True)
        self.early_fault_directories = set()
        """Of the sessions whose wrapper may be signalled within TRACKING_DELAY_SECONDS."""
        self._oracle, self._rng, self._counters = oracle, rng, counters
        self._may_kill_gateway = may_kill_gateway
        self._state_directory = directory / "state"
        self._store = State(self._state_directory).store
        self._sequence = itertools.count()
        self._finished_turns = {}  # prompt texts, by session key
        self._keys_by_directory = {}
        self._pending_requests = {}  # (session key, prompt text or None), by request id
        self._gateway = self._start_gateway()

    def run_round(self):
        """Start sessions, and interleave requests and faults. Then close or crash, and reap."""
        rng = self._rng
        keys = [f"agent:a:acp:{rng.randrange(40)}" for _ in range(SESSIONS_PER_ROUND)]
        keys = list(dict.fromkeys(keys))
        workload = self._start_workload()
        self._oracle.force_pid_reuse()
        older_directories = set(self._keys_by_directory)
        run_owners = [self._start_run_session() for _ in range(rng.randrange(3))]
        for key in keys:
            self._send_request("ensureSession", key, **self._build_session_params(key))
        if MACOS and rng.random() < 0.5:
            self._wait_until_tracked(len(run_owners))
        else:
            self.early_fault_directories = self._keys_by_directory.keys() - older_directories
        keys.append(WORKLOAD_KEY)
        reapers = self._perform_random_actions(keys)
        self._end_sessions(keys, run_owners)
        for reaper in reapers:
            reaper.wait()
        self._reap_leases(run_owners, workload)
        self._check_history(keys)
        with workload:
            workload.check_spared(self._counters)
            # By key, since each adapter that resumed the session has started the workload too.
            close_command = self._build_command("close", "--spared", WORKLOAD_KEY)
            subprocess.run(close_command, stdout=subprocess.DEVNULL, check=True)

    def open_control_session(self):
        """Open a session that gets no faults. Any signal to its child stays pending."""
        params = self._build_session_params(CONTROL_KEY, ["env --block-signal sleep 3d &"])
        handle = self._gateway.call("ensureSession", sessionKey=CONTROL_KEY, **params)
        [child] = psutil.Process(handle["processGroupId"]).children()
        wait_until(lambda: child.name() == "sleep")
        self._control_pids = handle["processGroupId"], child.pid

    def close_control_session(self):
        adapter_pid, child_pid = self._control_pids
        assert self._gateway.run_turn(CONTROL_KEY, "pid") == str(adapter_pid)
        assert read_status_field(child_pid, "State")[0] == "S"
        assert int(read_status_field(child_pid, "ShdPnd"), 16) == 0
        result = self._gateway.call(
            "closeSession", sessionKey=CONTROL_KEY, discardPersistentState=True
        )
        assert (result["state"], result["endedPids"]) == ("closed", [child_pid]), result

    def measure_gateway(self):
        """Return the descriptor count of `serve`, and its RSS in MB."""
        process = psutil.Process(self._gateway.process.pid)
        return process.num_fds(), process.memory_info().rss / 1e6

    def shut_down(self):
        """Check every session's history, stop the Gateway, and check its databases."""
        keys = set(self._keys_by_directory.values()) - {CONTROL_KEY}
        self._check_history(keys)
        prompt_count = sum(len(self._read_received_prompts(key)) for key in keys)
        self._counters["prompts that an agent received"] += prompt_count
        self._gateway.process.communicate()
        database = self._store.database
        for name in ("leases.db", "sessions.db"):
            database.query("ATTACH ? AS checked", str(self._state_directory / name))
            assert database.query("PRAGMA checked.integrity_check")[0][0] == "ok"
            database.query("DETACH checked")

    def owns_keeper(self, command):
        return str(self._state_directory) in command or self._store.get_lease(command.split()[2])

    def describe_lease(self, directory):
        lease = self._store.get_latest_lease(self._keys_by_directory.get(directory, ""))
        return lease and f"{lease.state}: {lease.encode()!r}"

    def _start_gateway(self):
        gateway = Gateway(self._state_directory, *SERVE_OPTIONS)
        gateway.call("cancelTurn", sessionKey="readiness probe")
        return gateway

    def _start_workload(self):
        workload = SparedWorkload(directory := self._create_directory())
        params = self._build_session_params(WORKLOAD_KEY, workload.shell_commands, directory)
        self._gateway.call("ensureSession", sessionKey=WORKLOAD_KEY, **params)
        workload.start_using()
        if MACOS:
            time.sleep(TRACKING_DELAY_SECONDS)
        return workload

    def _start_run_session(self):
        """Start a session through `acp-leash run`, and return its owner, which is a shell."""
        params = self._build_session_params(key := f"run:{next(self._sequence)}")
        options = ["--grace", "0.05", "--session", key]
        command = self._build_command("run", *options, "--", *params["command"])
        return subprocess.Popen(
            ["sh", "-c", '"$@"; exit', "sh", *command],
            cwd=params["cwd"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def _build_command(self, subcommand, *arguments):
        return [LEASH, subcommand, "--state-dir", self._state_directory, *arguments]

    def _create_directory(self):
        (directory := self.sessions_directory / str(next(self._sequence))).mkdir()
        return directory

    def _build_session_params(self, key, shell_commands=None, directory=None):
        """Without `shell_commands`, the descendants and the agent's flags are random."""
        rng, directory = self._rng, directory or self._create_directory()
        self._keys_by_directory[str(directory)] = key
        self._counters["session lifetimes"] += 1
        flags = rng.sample(AGENT_FLAGS, rng.randrange(3))
        adapter = build_agent_command() if shell_commands else build_agent_command(*flags)
        shell_commands = shell_commands or rng.sample(DESCENDANT_COMMANDS, rng.randrange(4))
        return {
            "agentId": "a",
            "command": ["sh", "-c", f"{' '.join(shell_commands)} exec {shlex.join(adapter)}"],
            "cwd": str(directory),
            "env": {"TRAFFIC": str(self._get_message_log_path(key))},
        }

    def _get_message_log_path(self, key):
        """The agents of session `key` append each message that they receive to this file."""
        return self._state_directory.with_name(f"{key}.log")

    def _send_request(self, method, key, **params):
        request_id = self._gateway.send(method, sessionKey=key, **params)
        self._pending_requests[request_id] = key, params.get("text")

    def _read_responses(self):
        for request_id, (key, text) in self._pending_requests.items():
            try:
                result = self._gateway.read_response(request_id)
            except EOFError:  # the Gateway has been killed
                continue
            except RpcError as error:
                assert error.kind in ("agent_exited", "not_running", "spawn_failed"), error
                continue
            if text and result["stopReason"] == "end_turn":
                self._finished_turns.setdefault(key, []).append(text)
                self._counters["finished turns"] += 1
        self._pending_requests.clear()
        self._gateway.notifications.clear()

    def _wait_until_tracked(self, run_count):
        """Wait until this round's descendants have run for TRACKING_DELAY_SECONDS."""

        def is_active_run(lease):
            is_run = lease.session_key.startswith("run:")
            return is_run and lease.report.has_started and not lease.has_ended

        self._read_responses()
        wait_until(lambda: sum(map(is_active_run, self._store.list_current_leases())) == run_count)
        time.sleep(TRACKING_DELAY_SECONDS)

    def _perform_random_actions(self, keys):
        """Returns the `reap` processes that it started."""
        rng, reapers = self._rng, []
        for _ in range(rng.randrange(10, 40)):
            time.sleep(rng.expovariate(1 / 0.012))
            key, sample = rng.choice(keys), rng.random()
            if sample < 0.35:
                text = rng.choice([f"t{next(self._sequence)}"] * 3 + ["hold"])
                self._send_request("runTurn", key, text=text)
            elif sample < 0.5:
                self._send_request(rng.choice(["cancelTurn", "cancelTurn", "closeSession"]), key)
            elif sample < 0.53:
                command = self._build_command("reap")
                reapers.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            elif sample < 0.55 and reapers:
                reapers[-1].kill()
            else:
                self._inject_fault()
        return reapers

    def _inject_fault(self):
        """Send SIGKILL or SIGSTOP to a random subset of one session's front, keeper and adapter."""
        rng, pids_by_lease = self._rng, {}
        for pid, _, command in self._list_processes():
            with suppress(psutil.Error):
                is_target = any(marker in command for marker in FAULT_TARGET_MARKERS)
                if is_target and (lease_id := read_lease_id(pid)):
                    pids_by_lease.setdefault(lease_id, []).append(pid)
        if not pids_by_lease:
            return
        pids = pids_by_lease[lease_id := rng.choice(sorted(pids_by_lease))]
        for pid in rng.sample(pids, rng.randint(1, len(pids))):
            signal_number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
            with suppress(OSError, psutil.Error), ProcessHandle(pid) as handle:
                if read_lease_id(pid) == lease_id:
                    handle.send_signal(signal_number)
                    self._counters[f"{signal_number.name} to a front, keeper or adapter"] += 1

    def _end_sessions(self, keys, run_owners):
        """Kill `run_owners`. Then either close the sessions, or kill and restart the Gateway."""
        rng = self._rng
        for owner in run_owners:
            owner.kill()
            owner.wait()
        if self._may_kill_gateway and rng.random() < 0.4:
            self._gateway.process.send_signal(rng.choice([signal.SIGSTOP, signal.SIGCONT]))
            time.sleep(rng.expovariate(1 / 0.02))
            self._gateway.process.kill()
            self._counters["SIGKILL to a Gateway"] += 1
            self._read_responses()
            self._gateway.__exit__()
            self._reuse_recorded_pids()
            self._gateway = self._start_gateway()
        else:
            for key in keys:
                self._send_request("closeSession", key)
            self._read_responses()
            self._reuse_recorded_pids()

    def _reuse_recorded_pids(self):
        reports = [lease.report for lease in self._store.list_current_leases()]
        pids = [identity.pid for r in reports for identity in (r.root, r.keeper, r.adapter)]
        self._oracle.start_unrelated_processes(pids)

    def _reap_leases(self, run_owners, workload):
        def is_owned_by_init(lease):
            return lease.owner_pid == 1 and lease.is_locked

        # A `run` outlives its killed shell until it detects that its stdout has no reader.
        for owner in run_owners:
            owner.stdin.close()
            owner.stdout.close()
        wait_until(lambda: not any(map(self._is_starting_or_reaping, self._list_processes())))
        # If the shell died first, init is the owner. That session must end without a reap.
        wait_until(lambda: not any(map(is_owned_by_init, self._store.list_current_leases())))
        reap_command = self._build_command("reap", "--json")
        result = subprocess.run(reap_command, stdout=subprocess.PIPE)
        if MACOS and result.returncode:  # a lease stays open while it has an unproven member
            self._oracle.kill_known_escapes(self, excluded_directory=workload.directory)
            result = subprocess.run(reap_command, stdout=subprocess.PIPE)
        assert result.returncode == 0, result.stdout
        for outcome in json.loads(result.stdout):
            self._counters[f"reaped: {outcome['action']}, {outcome['state']}"] += 1
        assert all(lease.has_ended for lease in self._store.list_current_leases()), result.stdout

    def _list_processes(self):
        return self._oracle.list_processes(self)

    def _is_starting_or_reaping(self, process):
        """Whether it is a `reap`, or a `run` that is not stopped and has no adapter yet."""
        pid, _, command = process
        with suppress(psutil.Error, OSError):
            if " run --state" in command and read_status_field(pid, "State")[0] != "T":
                lease = self._store.get_lease(read_lease_id(pid) or "")
                return not (lease and lease.report.has_started)
        return " reap --state" in command

    def _read_received_prompts(self, key):
        path = self._get_message_log_path(key)
        entries = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        prompts = (message for method, message in entries if method == "session/prompt")
        return [message["params"]["prompt"][0]["text"] for message in prompts]

    def _check_history(self, keys):
        """The history has, in order, each prompt that an agent received and each finished turn."""
        for key in filter(self._read_received_prompts, keys):
            page = self._gateway.call("sessions.history", sessionKey=key, requesterSessionKey=key)
            prompts = (m["text"] for m in page["messages"] if m["role"] == "user")
            replies = (m["text"] for m in page["messages"] if m["role"] == "agent")
            expected_prompts = self._read_received_prompts(key)
            expected_replies = self._finished_turns.get(key, ())
            assert all(text in prompts for text in expected_prompts), f"{key} lost a prompt"
            assert all(text in replies for text in expected_replies), f"{key} lost a turn"
