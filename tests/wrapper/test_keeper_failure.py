"""If the keeper fails during a teardown, the front completes it under the same policy."""

import resource
import shlex

from support import LEASH, PYTHON
from support.escape_matrix import start_owner


def test_keeper_without_descriptors_kills_no_spared_process(leash, process_monitor, tmp_path):
    (server_path := tmp_path / "devserver").symlink_to(PYTHON)
    server = [str(server_path), *process_monitor.build_tree_command("server:ignore-term")[1:]]
    adapter = process_monitor.build_tree_command("ignore-term", "daemon")
    script = f"{shlex.join(server)} </dev/null >/dev/null 2>&1 & exec {shlex.join(adapter)}"
    command = [LEASH, "run", "--spare", "devserver", "--", "sh", "-c", script]
    owner, front = start_owner(process_monitor, command, env=leash.env)
    names = "adapter", "daemon", "server"
    members = {member.name: member for member in process_monitor.accept_tree(*names)}
    keeper = leash.wait_until_running(owner, front, []).keeper
    resource.prlimit(keeper.pid, resource.RLIMIT_NOFILE, (0, 0))
    owner.kill()
    assert front.wait_for_exit()
    assert members.pop("server").is_unsignalled()
    for member in members.values():
        assert member.wait_for_termination()
        assert member.signals == ["SIGTERM"]
