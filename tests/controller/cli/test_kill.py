"""`acp-leash kill`. `test_portable_proxy.py` has the cases that also run on Windows."""

import json
import shlex
import subprocess

import pytest

from support import LEASH, TIMEOUT_SECONDS, build_program_command
from support.leash import has_error_line
from support.processes import get_parent_pid, wait_until


class ShellAgent:
    """`shell_agent.py` under a lease. `prefix` goes between the wrapper and the agent."""

    def __init__(self, leash, *prefix):
        command = [LEASH, "run", "--linger", "60", "--", *prefix]
        command += build_program_command("shell_agent")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._monitor = leash.process_monitor
        self.front = subprocess.Popen(command, env=leash.env, text=True, **pipes)
        self._monitor.enter_context(self.front)
        self._monitor.callback(self.front.terminate)
        pid = self.front.pid
        wait_until(
            lambda: any(x.root_pid == pid and x.report.has_started for x in leash.list_leases())
        )

    def run_command(self, command):
        print(json.dumps(command), file=self.front.stdin, flush=True)
        return tuple(json.loads(self.front.stdout.readline()))

    def start_tree(self, *kinds, prefix=()):
        """Return its processes, the root first."""
        command = [*prefix, *self._monitor.build_tree_command(*kinds)]
        self.run_command(f"{shlex.join(command)} &")
        return self._monitor.accept_tree(*kinds)


def test_subtree_ends_with_its_orphans_and_is_logged(leash_per_backend):
    leash = leash_per_backend
    agent = ShellAgent(leash)
    [sibling] = agent.start_tree("exit-on-term")
    root, *others = agent.start_tree("exit-on-term", "setsid/exit-on-term")
    [child] = (process for process in others if process.name == "setsid")
    with subprocess.Popen(
        [LEASH, "kill", str(root.pid)], env=leash.env, stdout=subprocess.PIPE
    ) as command:
        assert root.wait_for_termination() and child.read_message() == "SIGTERM"
        assert "waiting for" in command.stdout.readline().decode()  # after the 1 s of grace
        child.send_command("exit 0")
        output = command.communicate(timeout=TIMEOUT_SECONDS)[0].decode()
    assert command.returncode == 0 and output.startswith("ended ") and str(child.pid) in output
    assert all(process.wait_for_termination() for process in others) and not child.signals
    assert sibling.is_unsignalled() and agent.run_command("echo alive") == (0, "alive\n")
    [entry] = leash.run_json("log")
    expected = {process.pid: "ended" for process in (root, *others)}
    assert (entry["state"], {x["pid"]: x["fate"] for x in entry["fates"]}) == ("open", expected)


def test_port_ends_its_listeners_in_each_lease_but_not_their_parent(leash, tmp_path):
    first, second, path = ShellAgent(leash), ShellAgent(leash), tmp_path / "port"
    prefix = ["sh", "-c", f'"$@" >{path}; exec sleep 600', "sh"]
    prefix += build_program_command("port_server", "127.0.0.1", 0)
    servers = first.start_tree("exit-on-term", "exit-on-term", prefix=prefix)
    parent = leash.process_monitor.open_process(get_parent_pid(servers[0].pid))
    port = path.read_text().split()[1]
    prefix = build_program_command("port_server", "127.0.0.1", 0)
    [other_port] = second.start_tree("exit-on-term", prefix=prefix)
    prefix = build_program_command("port_server", "::1", port)
    servers += second.start_tree("exit-on-term", prefix=prefix)

    outcomes = leash.run_json("kill", f":{port}")
    ended_pids = [pid for outcome in outcomes for pid in outcome["endedPids"]]
    assert len(outcomes) == 2 and sorted(ended_pids) == sorted(each.pid for each in servers)
    assert all(each.wait_for_termination() and each.signals == ["SIGTERM"] for each in servers)
    assert not parent.wait_for_exit(0) and other_port.is_unsignalled()
    assert has_error_line(leash("kill", f":{port}"), 1, f"no listener on TCP port {port}")


def test_unproven_process_wrapper_and_adapters_are_refused(leash):
    agent = ShellAgent(leash, "sh", "-c", '"$@"; exit', "sh")
    real_adapter_pid = int(agent.run_command("echo $PPID")[1])
    unrelated, [lease] = leash.start_unrelated_process(), leash.list_leases()
    for pid, reason in (
        (unrelated.pid, "is not proven"),
        (lease.root_pid, "is the wrapper"),
        (lease.keeper_pid, "is the wrapper"),
        (lease.report.adapter.pid, "is the adapter"),
        (real_adapter_pid, f"acp-leash close {lease.lease_id[:8]}"),
    ):
        assert has_error_line(leash("kill", str(pid)), 1, f"PID {pid} ", reason)
    assert has_error_line(leash("kill", "vite"), 125, "'vite' is not a PID")
    assert unrelated.is_unsignalled() and agent.run_command("true") == (0, "")


def test_agents_tool_can_kill_a_sibling_but_not_its_ancestor(leash_per_backend):
    agent = ShellAgent(leash_per_backend)
    [job] = agent.start_tree("exit-on-term")
    status, output = agent.run_command(f"{LEASH} kill $$; exit")
    assert status == 1 and "is an ancestor of this command" in output
    status, output = agent.run_command(f"{LEASH} kill {job.pid}; exit")
    assert status == 0 and f"(PID {job.pid})" in output
    assert job.wait_for_termination() and job.signals == ["SIGTERM"]


def test_spared_process_of_an_ended_lease_ends_alone(leash):
    agent = ShellAgent(leash)
    jobs = [agent.start_tree("exit-on-term", prefix=[LEASH, "spare", "--"])[0] for _ in range(2)]
    agent.front.stdin.close()
    agent.front.wait(TIMEOUT_SECONDS)
    assert leash.run_json("kill", str(jobs[0].pid))[0]["endedPids"] == [jobs[0].pid]
    assert jobs[0].wait_for_termination() and jobs[1].is_unsignalled()
    jobs[1].send_command("exit 0")
    wait_until(lambda: leash.list_leases()[0].is_archivable)
    fates = {each["pid"]: each["fate"] for each in leash.run_json("log")[0]["fates"]}
    assert fates == {jobs[0].pid: "ended", jobs[1].pid: "exited"}


@pytest.mark.parametrize("target", ["job", "parent of the inner wrapper"])
def test_process_of_nested_leases_gets_one_sigterm(leash, target):
    prefix = ["sh", "-c", '"$@"; exit', "sh", *leash.build_prefix("--grace", "3")]
    adapter, job = ShellAgent(leash).start_tree("ignore-term", "setsid", prefix=prefix)
    inner = wait_until(lambda: [x for x in leash.list_leases()[1:] if x.report.has_started])[0]
    for pid in inner.root_pid, adapter.pid:
        assert has_error_line(leash("kill", str(pid)), 1, f"close {inner.lease_id[:8]}")
    pid = job.pid if target == "job" else get_parent_pid(inner.root_pid)
    [outcome] = leash.run_json("kill", str(pid))
    assert job.wait_for_termination() and job.signals == ["SIGTERM"]
    assert (outcome["leaseId"] == inner.lease_id) == adapter.is_unsignalled() == (target == "job")
