"""Work that completes without the wrapper completes with it, under default settings."""

import pytest

from support.differential import CELL_TIMEOUT_SECONDS, Cell, run_cells
from support.machine import RUN_PREFIX
from support.namespaces import can_create_namespaces
from support.skipping import skip_unavailable
from support.triggered_session import TRIGGERS
from support.work_scenarios import SCENARIOS

pytestmark = [
    pytest.mark.linux_only("starts daemons that only a subreaper can track"),
    pytest.mark.timeout(CELL_TIMEOUT_SECONDS * 2),
]
SCENARIO_PARAMETERS = [
    pytest.param(name, marks=pytest.mark.needs("unshare", *scenario.required_programs))
    for name, scenario in SCENARIOS.items()
]


@pytest.mark.parametrize("scenario", SCENARIO_PARAMETERS)
def test_work_that_completes_bare_completes_wrapped_without_leaks(scenario, tmp_path):
    if not can_create_namespaces():
        skip_unavailable("creating PID, mount and network namespaces requires root")
    results = run_cells([Cell(scenario, trigger, RUN_PREFIX) for trigger in TRIGGERS], tmp_path)
    # A bare cell decides the outcome only if the wrapped one has not completed the work.
    incomplete = {cell: result for cell, result in results.items() if not result.is_complete}
    results |= run_cells([cell._replace(prefix=()) for cell in incomplete], tmp_path)
    failures = [f"{cell}: {result.error}" for cell, result in results.items() if result.error]
    for cell, wrapped in incomplete.items():
        if results[cell._replace(prefix=())].is_complete:
            failures.append(f"{cell}: the work completes only bare; stderr:\n{wrapped.stderr}")
    assert not failures, "\n".join(failures)
    assert len(incomplete) < len(TRIGGERS), "the work completes under no trigger"
