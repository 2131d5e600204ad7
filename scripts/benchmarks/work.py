"""The differential test's scenarios and triggers, under each wrapper."""

import os

from support.differential import Cell, run_cells
from support.machine import RUN_PREFIX
from support.namespaces import can_create_namespaces
from support.triggered_session import TRIGGERS
from support.work_scenarios import SCENARIOS

from .measure import check_installed, print_table
from .wrappers import PEERS

WRAPPER_PREFIXES = {
    "acp-leash": RUN_PREFIX,
    "no wrapper": (),
    "tini -sg": tuple(PEERS["tini -sg"]),
    "bubblewrap": (*PEERS["bubblewrap"], "--proc", "/proc"),  # Chromium needs a matching /proc
}
TRIGGER_LETTERS = dict(zip(TRIGGERS, "ETKO", strict=True))


def report_preserved_work(scratch_directory):
    if not can_create_namespaces():
        print("(`work` is skipped: creating private namespaces requires root)")
        return
    scenarios = [name for name, x in SCENARIOS.items() if check_installed(x.required_programs)]
    prefixes = {name: x for name, x in WRAPPER_PREFIXES.items() if check_installed(x[:1])}
    # The scenario varies fastest, so that the CPU-bound jobs do not all run at the same time.
    cells = [
        Cell(scenario, trigger, prefix)
        for prefix in prefixes.values()
        for trigger in TRIGGERS
        for scenario in scenarios
    ]
    results = run_cells(cells, scratch_directory, max_concurrent_setups=os.cpu_count())
    rows = [
        [scenario, *(format_results(results, scenario, prefix) for prefix in prefixes.values())]
        for scenario in scenarios
    ]
    totals = [
        sum(result.is_complete for cell, result in results.items() if cell.prefix == prefix)
        for prefix in prefixes.values()
    ]
    rows.append([f"of {len(scenarios) * len(TRIGGERS)}", *totals])
    print_table("Work kept", ["", *prefixes], rows)
    legend = ", ".join(f"{letter} {trigger}" for trigger, letter in TRIGGER_LETTERS.items())
    print(f"\nKept after: {legend}. - lost, ! error.")
    for cell, result in results.items():
        if result.error:
            print(f"\n{cell}: {result.error}")


def format_results(results, scenario, prefix):
    """Return one character for each trigger."""
    characters = ""
    for trigger, letter in TRIGGER_LETTERS.items():
        result = results[scenario, trigger, prefix]
        characters += "!" if result.error else letter if result.is_complete else "-"
    return characters
