"""An isolated environment in which agents and a simulated user start real programs.

It requires private PID, mount and network namespaces. Every visible process therefore belongs to
the test, all ports and displays are free, and no process outlives the test.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from operator import itemgetter
from pathlib import Path

import pexpect
import psutil

from . import LEASH, TIMEOUT_SECONDS, build_program_command
from .escape_matrix import kill_owner_and_wrapper
from .mock_model import bring_up_loopback, build_clean_environment
from .processes import ProcessHandle, wait_until, wait_until_readable

RUN_PREFIX = (LEASH, "run", "--")
TEARDOWN_TRIGGERS = ("closed", "owner killed", "acp-leash close", "keeper killed", "reaped")
_HOOK_WINDOW_SECONDS = 0.6  # a process younger than this at close may be classified as a hook
_OWNER_DEATH_HOOK_WINDOW_SECONDS = 0.2
_IDLE_SECONDS = 1


class Machine(ExitStack):
    def __init__(self, directory):
        super().__init__()
        bring_up_loopback()
        self.home = _mount_home(directory / "home")
        self.env = build_clean_environment(self.home) | {"TERM": "xterm", "PS1": "ready> "}
        self.env["PATH"] = f"{self.home}/bin:{Path(LEASH).parent}:{self.env['PATH']}"
        for name in ("TMPDIR", "TMUX_TMPDIR", "SCREENDIR", "XDG_RUNTIME_DIR"):
            self.env[name] = tempfile.mkdtemp(dir="/run")
        (self.home / "bin").mkdir()
        self._initial_pids = set(psutil.pids())

    def run_unchecked(self, command):
        """Run a shell command as the user, and return its exit status and output."""
        with tempfile.TemporaryFile("w+") as output:  # a daemon would hold a pipe open
            status = self.start(command, stdout=output, stderr=output).wait(TIMEOUT_SECONDS * 2)
            output.seek(0)
            return status, output.read().strip()

    def run(self, command):
        status, output = self.run_unchecked(command)
        assert status == 0, output
        return output

    def start(self, command, **options):
        null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        defaults = {"env": self.env, "cwd": self.home, "shell": isinstance(command, str)}
        return subprocess.Popen(
            command, start_new_session=True, **null_streams | defaults | options
        )

    def open_terminal(self, command):
        """Run `command` as the user on a pseudoterminal, and return the pexpect child."""
        options = {"env": self.env, "cwd": self.home, "timeout": TIMEOUT_SECONDS}
        terminal = pexpect.spawn(command, encoding="utf-8", codec_errors="replace", **options)
        self.callback(terminal.close, force=True)
        return terminal

    def start_session(self, *options, hooks=(), **popen_options):
        """Start `shell_agent.py` under `acp-leash run OPTIONS`. It runs `hooks` at EOF."""
        prefix = [LEASH, "run", *options, "--"]
        return LeasedSession(
            self, [*prefix, *build_program_command("shell_agent", *hooks)], **popen_options
        )

    def build_sleep_command(self, name):
        """Return a shell command that sleeps with process name `name` and no signal handlers."""
        with suppress(FileExistsError):
            (self.home / "bin" / name).symlink_to(shutil.which("sleep"))
        return f"{self.home}/bin/{name} 1000"

    def list_processes(self):
        """Return the live processes that started after this machine was created."""
        return filter_alive(p for p in psutil.process_iter() if p.pid not in self._initial_pids)

    def has_process_with_argument(self, argument):
        return any(argument in (p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"]))

    def wait_for_process(self, name):
        """Wait for a process called `name`, and return a handle to the oldest one."""
        found = wait_until(
            lambda: [p for p in self.list_processes() if name in get_process_names([p])]
        )
        return self.open_process(found[0].pid)

    def wait_until_idle(self):
        """Wait until every thread sleeps, and has used no CPU time for `_IDLE_SECONDS`."""

        def read_thread_states():
            pids = (process.pid for process in self.list_processes())
            paths = [path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/stat")]
            # The state, and the user and system CPU time.
            return [itemgetter(0, 11, 12)(x.read_text().rpartition(")")[2].split()) for x in paths]

        def is_idle():
            with suppress(FileNotFoundError, ProcessLookupError):  # a thread has exited
                states = read_thread_states()
                time.sleep(_IDLE_SECONDS)
                return states == read_thread_states() and all(x[0] == "S" for x in states)

        wait_until(is_idle)

    def open_process(self, pid):
        return self.enter_context(ProcessHandle(pid))

    def list_leases(self, command="ps"):
        return json.loads(self.run(f"acp-leash {command} --json"))


class Session:
    """An `interactive_owner.py` process and its child: `shell_agent.py` under any wrapper."""

    def __init__(self, machine, command, **popen_options):
        self.machine = machine
        self._stderr = machine.enter_context(tempfile.NamedTemporaryFile("r"))  # noqa: SIM115
        with open(self._stderr.name, "a") as stderr:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
            owner = build_program_command("interactive_owner", *command)
            self.owner = machine.start(owner, text=True, **pipes | popen_options)
        machine.callback(self.owner.wait)
        machine.callback(self.owner.kill)
        self.front = machine.open_process(self._read_response())

    def send_command(self, *words):
        """Send a command to `interactive_owner.py`, and return its response."""
        print(json.dumps(words), file=self.owner.stdin, flush=True)
        return self._read_response()

    def _read_response(self):
        assert wait_until_readable(self.owner.stdout, TIMEOUT_SECONDS * 2), (
            f"owner PID {self.owner.pid} did not respond"
        )
        return json.loads(self.owner.stdout.readline())

    def run_unchecked(self, command):
        """Run a shell command as the agent, and return its exit status and output."""
        status, output = self.send_command("relay", command)
        return status, output.strip()

    def run(self, command):
        status, output = self.run_unchecked(command)
        assert status == 0, output
        return output

    def close(self):
        """Close the agent's stdin, once no existing process can be classified as a hook."""
        time.sleep(_HOOK_WINDOW_SECONDS)  # a process may start long after its command has returned
        self.send_command("close stdin")
        assert self.send_command("wait") == 0, self.read_stderr()

    def read_stderr(self):
        return Path(self._stderr.name).read_text()


class LeasedSession(Session):
    def __init__(self, machine, command, **popen_options):
        super().__init__(machine, command, **popen_options)
        lease = wait_until(self._find_running_lease)
        self.lease_id, self.keeper = lease["leaseId"], machine.open_process(lease["keeperPid"])
        self._tree = []

    def _find_running_lease(self):
        leases = self.machine.list_leases()
        return next((x for x in leases if x["rootPid"] == self.front.pid and x["keeperPid"]), None)

    def snapshot_tree(self):
        """Record the keeper's current descendants for `get_survivor_names`."""
        self._tree = psutil.Process(self.keeper.pid).children(recursive=True)
        assert self._tree

    def close(self):
        self.snapshot_tree()
        super().close()

    def trigger_teardown(self, trigger="owner killed"):
        """Apply `trigger`, one of TEARDOWN_TRIGGERS, and wait for the front to exit."""
        time.sleep(_OWNER_DEATH_HOOK_WINDOW_SECONDS)
        self.snapshot_tree()
        match trigger:
            case "closed":
                self.close()
            case "owner killed":
                self.owner.kill()
            case "acp-leash close":
                self.machine.run(f"acp-leash close {self.lease_id}")
            case "keeper killed":
                self.keeper.kill()
            case "reaped":
                kill_owner_and_wrapper(self.owner, self.front, self.keeper)
                self.machine.run("acp-leash reap")
        assert self.front.wait_for_exit()

    def get_survivor_names(self):
        """Return the names of the processes in the last snapshot that are still alive."""
        return get_process_names(filter_alive(self._tree))

    def wait_for_cleanup(self):
        """Assert that the keeper and the tree exit; return whether `ps` omits the lease."""
        assert self.keeper.wait_for_exit(), (
            f"keeper still running; survivors: {self.get_survivor_names()}"
        )
        assert self.get_survivor_names() == set()
        return self.get_ps_entry() is None

    def get_ps_entry(self):
        return next((x for x in self.machine.list_leases() if x["leaseId"] == self.lease_id), None)

    def get_log_entry(self):
        [lease] = self.machine.list_leases(f"log {self.lease_id}")
        return lease

    def get_disposition(self, name):
        """Return the last disposition that `acp-leash log` has for process `name`."""
        return [x["fate"] for x in self.get_log_entry()["fates"] if x["name"] == name][-1]


def filter_alive(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def get_process_names(processes):
    found = set()
    for process in processes:
        with suppress(FileNotFoundError, ProcessLookupError):
            found.add(Path(f"/proc/{process.pid}/comm").read_text().strip())
    return found


def _mount_home(directory):
    """Mount tmpfs on the shared runtime directories, and `directory` on the returned path.

    That path is short enough for Unix sockets, and accessible to all users.
    """
    os.makedirs("/tmp/.X11-unix", exist_ok=True)
    for mount_point in ("/run", "/dev/shm", "/tmp/.X11-unix"):
        subprocess.run(["mount", "-n", "-t", "tmpfs", "none", mount_point], check=True)
    home = Path("/run/home")
    for path in (directory, home):
        path.mkdir()
        path.chmod(0o755)
    subprocess.run(["mount", "-n", "--bind", directory, home], check=True)
    return home
