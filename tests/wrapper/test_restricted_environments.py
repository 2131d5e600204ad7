"""The guarantees hold without privileges, as PID 1, at resource limits and for large trees."""

import ctypes
import os
import re
import resource
import shutil
import subprocess
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

from leash_process import system
from support import LEASH, PYTHON, TIMEOUT_SECONDS
from support.escape_matrix import start_owner
from support.leash import has_error_line
from support.processes import get_parent_pid, list_pids, wait_until, wait_until_readable
from support.skipping import skip_unavailable
from support.users import (
    UNPRIVILEGED_UID,
    mount_tmpfs,
    set_up_unprivileged_user,
)

PTRACE_SEIZE = 0x4206


@pytest.mark.private
@pytest.mark.parametrize("trigger", ["owner killed", "owner and wrapper killed"])
def test_unprivileged_user_terminates_only_own_tree(leash, process_monitor, tmp_path, trigger):
    as_user, kinds = set_up_unprivileged_user(tmp_path), ("ignore-term", "daemon", "no-env")
    unrelated_process = leash.start_unrelated_process(**as_user)
    command = [*leash.build_prefix(), *process_monitor.build_tree_command(*kinds)]
    owner, front = start_owner(process_monitor, command, **as_user)
    members = process_monitor.accept_tree(*kinds)
    keeper = process_monitor.open_process(get_parent_pid(members[0].pid))
    wait_until(lambda: "running" in leash("ps", **as_user).stdout)
    if trigger == "owner and wrapper killed":
        front.stop()
        keeper.kill()
        front.kill()
    owner.kill()
    owner.wait()
    assert leash("reap", **as_user).returncode == 0
    assert all(member.wait_for_termination() for member in members)
    assert unrelated_process.is_unsignalled()
    assert "closed" in leash("ps", "--all", **as_user).stdout


@pytest.mark.private
def test_descendant_of_another_user_is_reported_after_timeout(leash, tmp_path):
    as_user = set_up_unprivileged_user(tmp_path)
    mount_tmpfs(tmp_path / "bin", "suid")
    setpriv = shutil.copy(shutil.which("setpriv"), tmp_path / "bin")
    os.chmod(setpriv, 0o4755)
    script = f"{setpriv} --reuid 0 sh -c 'echo; exec sleep 100 >&- 2>&-' & exec cat"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    front = subprocess.Popen([*leash.build_prefix(), "sh", "-c", script], **pipes, **as_user)
    front.stdout.readline()
    assert b"could not kill sleep (PID" in front.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert "sleep" in leash("ps", **as_user).stdout  # the lease stays open


@pytest.mark.private
@pytest.mark.parametrize(
    ("limit", "values"),
    [(resource.RLIMIT_NPROC, range(1, 8)), (resource.RLIMIT_NOFILE, range(5, 24))],
    ids=["RLIMIT_NPROC", "RLIMIT_NOFILE"],
)
@pytest.mark.linux_only("tests Linux-specific behaviour")
def test_launch_at_resource_limit_succeeds_or_fails_cleanly(leash, tmp_path, limit, values):
    as_user, initial_pids, statuses = set_up_unprivileged_user(tmp_path), list_pids(), set()
    assert leash("run", "--", "true", **as_user).returncode == 0
    for value in values:
        wait_until(lambda: list_pids() <= initial_pids)
        set_limit = partial(resource.setrlimit, limit, (value, value))
        result = leash("run", "--", "echo", "ran", preexec_fn=set_limit, **as_user)
        if result.returncode:
            assert result.stderr.startswith("acp-leash: "), (value, result.stderr)
            assert result.stderr.count("\n") == 1, (value, result.stderr)
        statuses.add(result.returncode)
    assert statuses == {0, 125}
    assert leash("reap", **as_user).returncode == 0
    assert leash("ps", **as_user).stdout.startswith("No open leases.\n")


@pytest.mark.private
@pytest.mark.parametrize("owner", [[], ["sh", "-c", '"$@"; exit', "sh"]], ids=["front", "owner"])
@pytest.mark.linux_only("tests Linux-specific behaviour")
def test_teardown_completes_when_front_or_owner_is_pid_1(leash, process_monitor, owner):
    kinds = "exit-on-term", "daemon-no-env"
    command = [*owner, *leash.build_prefix(), *process_monitor.build_tree_command(*kinds)]
    with subprocess.Popen(["unshare", "-pf", "--mount-proc", *command]) as container:
        adapter, daemon = process_monitor.accept_tree(*kinds)
        keeper_parent_pid = get_parent_pid(get_parent_pid(adapter.pid))
        assert get_parent_pid(keeper_parent_pid) == container.pid  # the container's PID 1
        adapter.send_command("exit 9")
        assert container.wait(TIMEOUT_SECONDS) == 9
        assert daemon.wait_for_termination()
        assert daemon.signals == ["SIGTERM"]
    assert [lease.state for lease in leash.list_leases()] == ["closed"]


@pytest.mark.private
@pytest.mark.linux_only("tests Linux-specific behaviour")
def test_proc_of_another_pid_namespace_is_rejected():
    command = ["unshare", "-pf", LEASH, "run", "true"]
    assert has_error_line(subprocess.run(command, capture_output=True, text=True), 125, "/proc")


FORK_AND_EXIT_LOOP = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.write(2, b".")
for _ in range(300_000):
    if os.fork():
        os._exit(0)
    if sys.argv[1] == "setsid":
        os.setsid()
os.write(2, b"escaped")
"""
SPAWN_LOOP = "for i in $(seq {count}); do setsid sleep 100 & done"
TREE_SCRIPTS = {
    "2000 descendants": f"trap '' TERM; {SPAWN_LOOP.format(count=2000)}; echo -n . >&2; wait",
    "forks during teardown": f"trap '' TERM; echo -n . >&2; {SPAWN_LOOP.format(count=4000)}; wait",
    "changes PID": '"$0" -c "$1" group & cat',
    "changes PID and session": '"$0" -c "$1" setsid & cat',
}


@pytest.mark.private
@pytest.mark.slow
@pytest.mark.exclusive  # the scheduler gives each of these POSIX sessions a share of its own
@pytest.mark.parametrize("script", TREE_SCRIPTS.values(), ids=TREE_SCRIPTS)
@pytest.mark.linux_only("needs a subreaper or the tag")
def test_large_or_forking_tree_is_killed(leash, process_monitor, script):
    command = [*leash.build_prefix(), "sh", "-c", script, PYTHON, FORK_AND_EXIT_LOOP]
    owner, _ = start_owner(process_monitor, command, stderr=subprocess.PIPE, bufsize=0)
    assert owner.stderr.read(1) == b"."
    owner.kill()
    assert wait_until_readable(owner.stderr, 60)  # 4,000 processes take 5 s on an idle machine
    stderr = owner.stderr.read()
    assert all(re.match(rb"acp-leash: (killed|ended) ", x) for x in stderr.splitlines()), stderr


@pytest.mark.linux_only("reads /proc")
def test_open_files_of_an_exiting_process_are_unknown():
    """If they counted as none, it would pass for a hook, and so would its children."""
    with subprocess.Popen(["true"]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert system.processes.read_open_files(process.pid) is None


@pytest.mark.private
@pytest.mark.parametrize("trigger", ["owner killed", "owner and wrapper killed"])
def test_teardown_completes_on_full_disk(leash, trigger):
    mount_tmpfs(leash.state_directory, "size=8m,mode=700")
    tree = leash.start_tree("ignore-term", "daemon")
    filler = leash.state_directory / "filler"
    subprocess.run(["cp", "--sparse=never", "/dev/zero", filler], capture_output=True)
    assert has_error_line(leash("run", "--", "echo", "ran"), 125, "free space")
    if trigger == "owner killed":
        tree.owner.kill()
    else:
        tree.kill_owner_and_wrapper()
        assert [outcome["action"] for outcome in leash.run_json("reap")] == ["ended"]
    assert tree.wait_for_keeper_exit()
    filler.unlink()
    leash.run_json("reap")
    assert leash.run_json("ps") == []


def patch_interpreter(leash, source):
    """Make each later command of `leash` execute `source` at start-up."""
    (directory := leash.state_directory.with_name("site")).mkdir()
    (directory / "sitecustomize.py").write_text(f"import posix, _signal, sys\n{source}")
    leash.env["PYTHONPATH"] = str(directory)


@pytest.mark.parametrize(("present", "absent"), [("_prctl", "_ctypes"), ("_ctypes", "_prctl")])
@pytest.mark.linux_only("tests Linux-specific behaviour")
def test_keeper_becomes_subreaper_with_either_module(leash, present, absent):
    if not find_spec(present):
        skip_unavailable(f"{present} is not installed; .ci/run installs python-prctl")
    if absent == "_ctypes" and not hasattr(os, "pidfd_open"):
        pytest.skip("this interpreter needs ctypes for pidfds")
    patch_interpreter(leash, f"sys.modules['{absent}'] = None")
    tree = leash.start_tree("exit-on-term", "daemon-no-env")
    assert present in Path(f"/proc/{tree.keeper.pid}/maps").read_text()
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()


@pytest.mark.parametrize(
    "patch",
    [
        "vars(posix).pop('pidfd_open', 0), vars(_signal).pop('pidfd_send_signal', 0)",
        "def raise_enosys(pid): raise OSError(38, '')\nposix.pidfd_open = raise_enosys",
    ],
    ids=["interpreter", "kernel"],
)
@pytest.mark.linux_only("tests Linux-specific behaviour")
def test_subreaper_works_without_pidfd_support(leash, patch):
    patch_interpreter(leash, patch)
    tree = leash.start_tree("exit-on-term", "daemon-no-env")
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()


@pytest.mark.linux_only("tests Linux-specific behaviour")
def test_daemon_is_terminated_without_subreaper(leash):
    patch_interpreter(leash, "sys.modules.update(_prctl=None, _ctypes=None)")
    tree = leash.start_tree("exit-on-term", "daemon")
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()
    assert leash.get_lease(tree.lease_id).report.has_subreaper is False


@pytest.mark.private
@pytest.mark.needs("ssh-agent")
@pytest.mark.linux_only("tests Linux-specific behaviour")
def test_hidepid_allows_teardown_and_makes_reap_refuse(leash, process_monitor, tmp_path):
    as_user, initial_pids = set_up_unprivileged_user(tmp_path), list_pids()
    subprocess.run(["mount", "-o", "remount,hidepid=2", "/proc"], check=True)
    assert "Agent pid" in leash("run", "ssh-agent", **as_user).stdout
    assert wait_until(lambda: list_pids() <= initial_pids)

    command = [*leash.build_prefix(), *process_monitor.build_tree_command("exit-on-term")]
    start_owner(process_monitor, command, **as_user)
    adapter = process_monitor.accept_process()
    wait_until(lambda: "running" in leash("ps", **as_user).stdout)
    result = leash("reap", **as_user | {"group": UNPRIVILEGED_UID + 1})
    assert result.returncode == 1
    assert "no wrapper process is visible" in result.stdout
    assert adapter.is_unsignalled()


@pytest.mark.private
@pytest.mark.needs("ssh-agent", "tmux")
def test_ssh_agent_started_by_user_in_spared_tmux_survives(leash, process_monitor, tmp_path):
    as_user = set_up_unprivileged_user(tmp_path)
    command = [*leash.build_prefix(), "sh", "-c", "tmux new-session -d cat; echo >&2; exec cat"]
    owner, front = start_owner(process_monitor, command, stderr=subprocess.PIPE, **as_user)
    owner.stderr.readline()
    wait_until(lambda: "tmux" in leash("ps", **as_user).stdout)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["tmux", "-C", "attach"], **pipes, **as_user) as client:
        assert any(line.startswith(b"%session-changed") for line in client.stdout)
        client.communicate(b"detach\n")
    subprocess.check_call(["tmux", "run-shell", "ssh-agent -s > $HOME/output"], **as_user)
    output = Path(as_user["env"]["HOME"], "output").read_text()
    ssh_agent = process_monitor.open_process(int(output.split()[-1].rstrip(";")))
    owner.kill()
    assert front.wait_for_exit()
    assert not ssh_agent.wait_for_exit(0)


@pytest.mark.private
def test_traced_zombie_adapter_does_not_block_teardown(leash):
    tree = leash.start_tree("ignore-term")
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, tree.adapter.pid, 0, 0) == 0
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()
