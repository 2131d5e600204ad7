"""The real Claude and Codex adapters, with no network and no credentials."""

import subprocess

import pytest

from support import LEASH
from support.acp_client import create_session
from support.gateway import Gateway, RpcError
from support.processes import list_pids, wait_until

pytestmark = [pytest.mark.needs("claude-agent-acp", "codex-acp"), pytest.mark.private]


@pytest.fixture
def env(leash, tmp_path):
    return {"PATH": leash.env["PATH"], "HOME": str(tmp_path)}


def test_claude_creates_a_session_through_the_wrapper(env, tmp_path):
    baseline_pids, pipes = list_pids(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([LEASH, "run", "claude-agent-acp"], env=env, text=True, **pipes) as front:
        create_session(front, tmp_path)
        front.kill()
    assert wait_until(lambda: list_pids() <= baseline_pids)


def test_claude_session_closes_and_codex_requires_authentication(leash, env, tmp_path):
    with Gateway(leash.state_directory, env=env, cwd=tmp_path) as gateway:
        baseline_pids = list_pids()
        handle = gateway.ensure_session("agent:a:claude", ["claude-agent-acp"])
        assert len(gateway.call("verifyOwnedTree", leaseId=handle["leaseId"])["processes"]) >= 4
        assert gateway.call("closeSession", sessionKey="agent:a:claude")["state"] == "closed"
        with pytest.raises(RpcError, match=r"(?i)authentication") as caught:
            gateway.ensure_session("agent:a:codex", ["codex-acp"])
        assert caught.value.code == -32000 and wait_until(lambda: list_pids() <= baseline_pids)
    assert [lease.state for lease in leash.list_leases()] == ["closed"] * 2
