"""The output of `ps`, `verify`, `close`, `doctor` and `demo`, as text and as JSON."""

import json
import shutil

import pexpect
import pytest

from support import LEASH, TIMEOUT_SECONDS

DOCTOR_TIMEOUT_SECONDS = TIMEOUT_SECONDS * 3  # it launches many trees


def test_ps_lists_open_leases_with_their_processes(leash_per_backend):
    leash = leash_per_backend
    assert leash("ps").stdout.startswith("No open leases.\n") and leash.run_json("ps") == []
    leash("run", "true")
    tree = leash.start_tree("exit-on-term", "daemon/exit-on-term", options=["--session", "my key"])
    [row] = leash.run_json("ps")
    pids_by_role = {
        role: {process["pid"] for process in row["processes"] if process["role"] == role}
        for role in ("front", "keeper")
    }
    assert pids_by_role == {"front": {tree.front.pid}, "keeper": {tree.keeper.pid}}
    assert {p["pid"] for p in row["processes"]} > {member.pid for member in tree.members}
    assert all(process["rssBytes"] > 0 for process in row["processes"])
    text = leash("ps").stdout
    assert "my key" in text and f"─ {tree.adapter.pid} " in text and "\x1b" not in text
    assert [row["state"] for row in leash.run_json("ps", "--all")] == ["closed", "open"]


def test_ps_uses_colour_on_a_terminal_unless_no_color_is_set(leash):
    leash.start_tree("exit-on-term")
    assert b"\x1b[32mrunning" in pexpect.run(f"{LEASH} ps", env=leash.env | {"NO_COLOR": ""})
    assert b"\x1b" not in pexpect.run(f"{LEASH} ps", env=leash.env | {"NO_COLOR": "1"})


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_control_characters_in_process_name_are_escaped(leash):
    script = f"printf '\\033[2J' > /proc/$$/comm; until {LEASH} verify k; do :; done"
    output = leash("run", "--session=k", "--", "sh", "-c", script).stdout
    assert "\\x1b[2J" in output and "\x1b" not in output


def test_verify_reports_checks_and_verdict(leash_per_backend):
    leash = leash_per_backend
    tree = leash.start_tree("exit-on-term")
    checks = leash.run_json("verify", tree.lease_id[:8])["evidence"]
    expected_names = {"root", "wrapper path", "process group", "environment", "command"}
    assert expected_names <= {check["name"] for check in checks if check["passed"]}
    assert "Verdict: running" in leash("verify", tree.lease_id).stdout
    leash.run_json("close", tree.lease_id)
    assert leash.run_json("verify", tree.lease_id, status=1)["verdict"] == "gone"


def test_close_with_ambiguous_prefix_signals_nothing(leash):
    trees = [leash.start_tree("exit-on-term") for _ in range(2)]
    for index, tree in enumerate(trees):
        leash.edit_lease(tree.lease_id, lease_id=f"same{index}")
    result = leash("close", "same")
    assert result.returncode == 3 and "several" in result.stderr
    assert all(tree.is_unsignalled() for tree in trees)


def test_doctor_passes_every_check_that_the_backend_supports(leash_per_backend):
    backend = leash_per_backend.backend
    result = leash_per_backend.run_doctor()
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    checks = json.loads(result.stdout)["checks"]
    assert checks[0]["name"] == "versions" and f"{backend} back end" in checks[0]["detail"]
    passed_details = " ".join(check["detail"] for check in checks if check["passed"])
    for expected in ("of sh ", "of bash ", "sleep", "server that is in use"):
        assert expected in passed_details
    assert ("Node" in passed_details) == bool(shutil.which("node"))
    other_details = [c["detail"] for c in checks if not c["passed"] and c["name"] != "CPU limit"]
    limitations = ("cannot be pinned", "no subreaper") if backend == "portable" else ()
    assert all(detail.endswith(limitations) for detail in other_details)


def test_demo_terminates_all_its_processes(leash):
    result = leash("demo")
    assert result.returncode == 0 and result.stdout.count("has gone") == 6
    assert "Still running: nothing. The lease is closed" in result.stdout


@pytest.mark.parametrize(
    "command", ["ps", "reap", "doctor", "verify x", "close x", "close --record x", "run true"]
)
def test_command_does_not_import_acp_sdk(leash, command):
    environment = leash.env | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = leash(*command.split(), env=environment, timeout=DOCTOR_TIMEOUT_SECONDS).stderr
    assert "leash_launcher" in imports and " acp" not in imports.replace(" acp-leash", "")
