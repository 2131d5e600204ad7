"""An ssh control master's connection outlives the session that started it."""

import asyncio
import shlex
import subprocess

import pytest

from support import TIMEOUT_SECONDS
from support.ssh import run_with_ssh_server

pytestmark = pytest.mark.needs("ssh")


@pytest.mark.parametrize(
    "proxy_option",
    ["", "ProxyJump jump", "ProxyCommand sh -c 'ssh -F {config} -W %h:%p jump; exit'"],
    ids=["direct", "ProxyJump", "ProxyCommand"],
)
@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
async def test_control_master_is_spared_with_its_proxy(
    leash, process_monitor, tmp_path, proxy_option
):
    def run_scenario(port):
        (config := tmp_path / "config").write_text(
            f"Host target\nControlMaster auto\nControlPersist {TIMEOUT_SECONDS}\n"
            f"ControlPath {process_monitor.address}.ssh\n{proxy_option.format(config=config)}\n"
            f"Host *\nHostName 127.0.0.1\nPort {port}\nBatchMode yes\n"
            "IdentityFile none\nIdentityAgent none\nLogLevel ERROR\n"
            "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
        )
        return assert_master_survives_teardown(leash, ["ssh", "-F", str(config), "target"])

    tree = await run_with_ssh_server(run_scenario)
    assert await asyncio.to_thread(tree.keeper.wait_for_exit)  # a proxy exits on disconnection


def assert_master_survives_teardown(leash, ssh_command):
    """Returns the `RunningTree` that started the master, after asking the master to exit."""

    def run_ssh(*arguments):
        null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return subprocess.call([*ssh_command, *arguments], timeout=TIMEOUT_SECONDS, **null_streams)

    prefix = ["sh", "-c", f'{shlex.join(ssh_command)} -n true >/dev/null 2>&1; exec "$@"', "sh"]
    try:
        tree = leash.start_tree("ignore-term", "daemon", command_prefix=prefix)
        tree.owner.kill()
        assert tree.wait_for_teardown()
        # 7 is the test server's exit status, and a new connection would fail.
        assert run_ssh("-o", "ProxyCommand=false", "true") == 7
    finally:
        run_ssh("-O", "exit")
    return tree
