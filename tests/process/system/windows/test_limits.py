"""The job object's limits. Wine enforces none, so enforcement is tested only on Windows."""

import pytest

from support import PYTHON
from support.leash import has_error_line
from support.windows_processes import WINE

LIMIT_OPTIONS = ["--max-memory", "200M", "--max-processes", "20"]
SCRIPTS_BY_EXCEEDED_LIMIT = {
    "memory": "bytearray(2**30)",
    "processes": "import subprocess as s, sys; [s.Popen([sys.executable, '-ISc', 'input()'], "
    "stdin=s.PIPE, stderr=s.DEVNULL) for _ in range(40)]",
}


def test_session_with_limits_is_torn_down_and_spares_a_window(leash, start_session):
    session = start_session("window", "orphan", options=LIMIT_OPTIONS)
    assert leash.get_lease(session.lease_id).report.limit_enforcer == "a job object"
    leash.run_json("close", "k")
    assert session.members["orphan"].wait_for_exit() and session.members["window"].is_unsignalled()
    session.keeper.kill()
    assert session.get_survivor_names() == []


def test_cpu_limit_is_accepted_or_refused_with_the_option_name(leash):
    result = leash("run", "--max-cpus", "0.5", "--", PYTHON, "-ISc", "")
    if WINE:
        assert has_error_line(result, 125, "--max-cpus cannot be enforced")
    else:
        assert result.returncode == 0


@pytest.mark.skipif(WINE, reason="Wine enforces no job limits")
@pytest.mark.parametrize("limit", SCRIPTS_BY_EXCEEDED_LIMIT)
def test_request_beyond_a_limit_is_refused(leash, limit):
    result = leash("run", *LIMIT_OPTIONS, "--", PYTHON, "-ISc", SCRIPTS_BY_EXCEEDED_LIMIT[limit])
    assert result.returncode == 1 and f"--max-{limit}" in result.stderr
