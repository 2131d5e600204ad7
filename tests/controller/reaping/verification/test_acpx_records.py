"""An acpx record without a lease permits a signal only if its process matches in every respect."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leash_controller.reaping.legacy import find_refusal_reason
from leash_controller.reaping.records import (
    SCHEMA,
    AcpxRecord,
    RecordError,
    read_record,
    split_command,
)
from leash_process import TICKS_PER_SECOND
from leash_process.model.process import ProcessSnapshot
from support.process_tables import make_process
from support.strategies import json_values

BOOT_SECONDS = 1_000_000.0
CALLER_PID = 99
RECORD = AcpxRecord(Path("/gateway/sessions/k.json"), "s", ["agent", "a b"], 10, BOOT_SECONDS + 60)


def make_wrapper_options(gateway_directory):
    """Options in which both the record and the process name a generated wrapper."""
    argv = ["node", f"{gateway_directory}/acpx/codex-acp-wrapper.mjs"]
    return {"live_argv": argv, "argv": argv}


def get_refusal_reason(live_argv=RECORD.argv, age_seconds=0.5, caller_parent_pid=1, **changes):
    """`age_seconds` is the process's age at the recorded start time; `changes` apply to RECORD."""
    start_ticks = round((60 - age_seconds) * TICKS_PER_SECOND)
    processes = [
        make_process(1, 0, start_ticks, argv=live_argv),
        make_process(10, 1, start_ticks, argv=live_argv),
        make_process(CALLER_PID, caller_parent_pid, 9000),
    ]
    record = replace(RECORD, **changes)
    return find_refusal_reason(record, ProcessSnapshot(processes), BOOT_SECONDS, CALLER_PID)


MATCHES = {
    "same command": {},
    "script after its interpreter": {"live_argv": ["node", "/usr/bin/agent", "a b"]},
    "npm title": {"argv": ["npx", "-y", "agent"], "live_argv": ["npm exec agent"]},
    "this Gateway's wrapper": make_wrapper_options("/gateway"),
}


@pytest.mark.parametrize("case", MATCHES)
def test_matching_process_is_accepted(case):
    assert get_refusal_reason(**MATCHES[case]) == ""


MISMATCHES = {
    # id: (options of get_refusal_reason, substring of the expected reason)
    "PID 1": ({"pid": 1}, "impossible PID"),
    "caller's ancestor": ({"caller_parent_pid": 10}, "one of its ancestors"),
    "no start time": ({"started_at_seconds": None}, "a PID alone proves nothing"),
    "started later": ({"age_seconds": -1}, "off by +1.0 s"),
    "started earlier": ({"age_seconds": 30}, "off by -30.0 s"),
    "other command": ({"live_argv": ["agent", "a", "b"]}, "does not run the record's command"),
    "npm title of another package": (
        {"argv": ["npx", "-y", "agent"], "live_argv": ["npm exec other"]},
        "does not run the record's command",
    ),
    "other Gateway's wrapper": (
        make_wrapper_options("/another gateway"),
        "wrapper from outside /gateway/acpx/",
    ),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_mismatched_process_is_refused(case):
    options, expected = MISMATCHES[case]
    assert expected in get_refusal_reason(**options)


def test_arbitrary_record_is_rejected_or_refused(tmp_path):
    valid_record = {
        "schema": SCHEMA,
        "acp_session_id": "s",
        "agent_command": "a b",
        "pid": 50,
        "agent_started_at": "2027-01-01T00:00:00.000Z",
    }
    boot_seconds = 1798761600  # the same time, so that only the command differs
    snapshot = ProcessSnapshot([make_process(50, 1, 0, argv=["browser"])])
    keys = st.sampled_from([*valid_record, "agent_argv"])
    changes = st.dictionaries(keys, json_values, max_size=2)

    @settings(max_examples=400)
    @given(st.binary() | changes.map(lambda change: json.dumps(valid_record | change).encode()))
    def check_content(content):
        (path := tmp_path / "record.json").write_bytes(content)
        with suppress(RecordError):
            assert find_refusal_reason(read_record(path), snapshot, boot_seconds, CALLER_PID)

    check_content()


def test_command_is_split_by_acpx_quoting_rules():
    command = r"""a\ b 'c\ "d' "e\f\"" '' g"""
    assert split_command(command) == ["a b", 'c\\ "d', 'ef"', "", "g"]
