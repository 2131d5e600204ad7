"""`serve` imports all that it needs at start-up, and nothing that it does not."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from support import build_agent_command
from support.gateway import Gateway, RpcError
from support.sessions import SESSION_KEY

ACCESS = {"requesterSessionKey": SESSION_KEY}
SELF_QUERY = ACCESS | {"sessionKey": SESSION_KEY}
OWN_PACKAGES = "leash_controller", "leash_launcher", "leash_process", "leash_wrapper"
PACKAGES = *OWN_PACKAGES, "acp", "pydantic", "psutil"


@pytest.mark.posix_only("Windows cannot delete a loaded extension module")
def test_serve_works_after_its_packages_are_removed(leash, tmp_path):
    site_directory = tmp_path / "site"
    for name in PACKAGES:
        shutil.copytree(find_spec(name).submodule_search_locations[0], site_directory / name)
    env = os.environ | {"PYTHONPATH": str(site_directory)}
    with Gateway(leash.state_directory, env=env) as gateway:
        with pytest.raises(RpcError, match="unknown method"):  # start-up is complete
            gateway.call("ping")
        shutil.rmtree(site_directory)

        handle = gateway.ensure_session(
            SESSION_KEY, build_agent_command(), env={"PYTHONPATH": None}
        )
        assert gateway.run_turn(SESSION_KEY, "pid") == str(handle["processGroupId"])
        assert len(gateway.call("sessions.history", **SELF_QUERY)["messages"]) == 2
        assert gateway.call("sessions.status", **SELF_QUERY)["key"] == SESSION_KEY
        assert gateway.call("canSeeSessionRow", row={"key": SESSION_KEY}, **ACCESS)["allowed"]
        with pytest.raises(RpcError, match=r"^text: "):
            gateway.call("runTurn", sessionKey=SESSION_KEY, text=1)
        processes = gateway.call("verifyOwnedTree", leaseId=handle["leaseId"])["processes"]
        assert handle["rootPid"] in [process["pid"] for process in processes]
        assert gateway.call("closeSession", sessionKey=SESSION_KEY)["state"] == "closed"


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are eager before Python 3.15")
def test_sdk_schema_is_imported_only_when_the_program_uses_it():
    program = """
import sys
import leash_controller
assert [name for name in sys.modules if name.startswith("leash_")] == ["leash_controller"]
import leash_controller.serve.server
assert "acp.connection" in sys.modules and "acp.schema" not in sys.modules
assert (sys.get_lazy_imports(), sys.get_lazy_imports_filter()) == ("normal", None)
import acp
assert acp.schema.PromptRequest is acp.PromptRequest
assert acp.RequestError is leash_controller.acp.sdk.RequestError
"""
    subprocess.run([sys.executable, "-c", program], check=True)
