"""Every kind of descendant is terminated, whatever triggers the teardown."""

import os
import shlex
import signal

import psutil
import pytest

from support import MACOS
from support.escape_matrix import DESCENDANT_KINDS, TEARDOWN_TRIGGERS, run_escape_case

# Without a subreaper, a daemon that has no ids is tracked only if its parent lives for 0.5 s.
# A keeper without kqueue needs another 0.5 s to detect it.
PARENT_LIFETIME_SECONDS = 0.5 if MACOS else 1
TRACKABLE_KINDS = [
    f"{kind}+{PARENT_LIFETIME_SECONDS}" if kind in ("daemon-no-env", "daemon-retitled") else kind
    for kind in DESCENDANT_KINDS
]


@pytest.mark.parametrize("trigger", TEARDOWN_TRIGGERS)
@pytest.mark.parametrize("kind", DESCENDANT_KINDS)
@pytest.mark.linux_only("needs a subreaper or the tag")
def test_linux_backend_terminates_descendant(leash, kind, trigger):
    assert run_escape_case(leash.build_prefix(), kind, trigger, env=leash.env)


@pytest.mark.parametrize("trigger", TEARDOWN_TRIGGERS)
@pytest.mark.parametrize("kind", TRACKABLE_KINDS)
def test_portable_backend_terminates_descendant(leash, kind, trigger):
    env = leash.env | {"ACP_LEASH_BACKEND": "portable"}
    assert run_escape_case(leash.build_prefix(), kind, trigger, env=env)


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_portable_backend_does_not_signal_daemon_without_evidence(leash, process_monitor, tmp_path):
    leash.env["ACP_LEASH_BACKEND"] = "portable"
    os.mkfifo(fifo := tmp_path / "fifo")
    command = shlex.join(process_monitor.build_tree_command("daemon-no-env:ignore-term"))
    script = f'(read x < {fifo}; setsid env -i {command} &) & exec "$@"'
    tree = leash.start_tree("exit-on-term", command_prefix=["sh", "-c", script, "sh"])
    [subshell] = psutil.Process(tree.adapter.pid).children()
    subshell = process_monitor.open_process(subshell.pid)
    tree.keeper.stop()  # so that no scan can see the daemon before it is orphaned
    fifo.write_text("\n")
    daemon = process_monitor.accept_process()
    assert subshell.wait_for_exit()
    tree.front.send_signal(signal.SIGTERM)
    assert tree.wait_for_keeper_exit()
    assert daemon.is_unsignalled()
