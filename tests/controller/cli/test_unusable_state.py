"""The subcommands with a state directory that is read-only, or has a corrupt database."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from leash_launcher import State
from support import LEASH, TIMEOUT_SECONDS
from support.leash import Leash, add_ended_leases, has_error_line

# Without this capability, root obeys permission bits as any owner does.
DROP_DAC_OVERRIDE = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
MOUNT_READ_ONLY = 'mount --bind -o ro "$ACP_LEASH_STATE_DIR" "$ACP_LEASH_STATE_DIR" && exec "$@"'


@pytest.fixture(params=["permissions", pytest.param("mount", marks=pytest.mark.private)])
def make_read_only(request, leash):
    """Return a function that makes the state read-only, and returns a runner of subcommands."""

    def change_modes(mode):
        subprocess.run(["chmod", "-R", mode, leash.state_directory], check=True)

    def make_read_only():
        if request.param == "mount":
            prefix = ["unshare", "--mount", "sh", "-c", MOUNT_READ_ONLY, "sh"]
        else:
            prefix = DROP_DAC_OVERRIDE if os.geteuid() == 0 else []
            change_modes("a-w")
            request.addfinalizer(lambda: change_modes("u+w"))
        options = {"env": leash.env, "capture_output": True, "timeout": TIMEOUT_SECONDS}
        assert subprocess.run([*prefix, "touch", leash.state_directory / "x"], **options).returncode

        def run_json(*arguments):
            result = subprocess.run([*prefix, LEASH, *arguments, "--json"], **options)
            assert (result.returncode, result.stderr) == (0, b"")
            return json.loads(result.stdout)

        return run_json

    return make_read_only


@pytest.mark.parametrize("is_database_open", [False, True])
def test_subcommands_work_with_a_read_only_state_directory(leash, make_read_only, is_database_open):
    running = leash.start_tree("adapter:exit-on-term", options=("--session", "running"))
    orphaned = leash.start_tree("adapter:ignore-term")
    orphaned.kill_owner_and_wrapper()
    with ExitStack() as stack:
        if is_database_open:  # as by a controller, so the rows are only in the write-ahead log
            stack.enter_context(State(leash.state_directory))
        [archived_id] = add_ended_leases(leash.state_directory, 1)
        run_json = make_read_only()

        verdicts = {lease["leaseId"]: lease["verdict"] for lease in run_json("ps")}
        assert verdicts == {running.lease_id: "running", orphaned.lease_id: "orphaned"}
        assert len(run_json("ps", "--all")) == 3
        assert [entry["leaseId"] for entry in run_json("log")] == [archived_id]
        assert run_json("verify", "running")["verdict"] == "running"

        actions = {outcome["leaseId"]: outcome["action"] for outcome in run_json("reap")}
        assert actions == {running.lease_id: "skipped", orphaned.lease_id: "ended"}
        assert orphaned.wait_for_teardown() and running.is_unsignalled()

        [outcome] = run_json("close", "running")
        assert (outcome["action"], outcome["state"]) == ("ended", "closed")
        assert running.wait_for_keeper_exit()
        assert {outcome["action"] for outcome in run_json("reap")} == {"none"}


def test_reap_succeeds_when_a_read_only_runtime_is_stale(leash, make_read_only):
    leash("run", "true", check=True)
    (leash.state_directory / "wrappers/acp-leash-wrapper").unlink()
    assert [outcome["action"] for outcome in make_read_only()("reap")] == ["none"]


@pytest.mark.parametrize("directory_name", ["unlocked", "database is locked", "disk I/O error"])
@pytest.mark.parametrize("subcommand", ["ps", "log", "reap"])
def test_corrupt_database_is_reported_whatever_its_path(
    tmp_path, process_monitor, directory_name, subcommand
):
    leash = Leash(tmp_path / directory_name, process_monitor)
    leash("ps", check=True)
    (leash.state_directory / "leases.db").write_bytes(b"not a database" * 1000)
    assert has_error_line(leash(subcommand), 125, "leases.db", "it is corrupt")
