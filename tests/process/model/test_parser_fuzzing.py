"""For any input, a parser returns a value or raises its documented error."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leash_process import LeashError
from leash_process.model.disposition import DispositionKind
from leash_process.model.identity import Identity
from leash_process.model.policy import Policy
from leash_process.model.report import Report
from leash_process.request import (
    INSTANCE_FLAG,
    LAUNCHER_FLAG,
    LEASE_FLAG,
    RUN_OPTIONS,
    LaunchRequest,
)
from leash_wrapper.arguments import CONFIGURED_FLAG, parse_wrapper_arguments

KEYS = ["root", "keeper", "adapter", "ended", "stuck", "status", "done", "error", "__class__"]
OPTIONS = [*RUN_OPTIONS, "--state-dir", LEASE_FLAG, INSTANCE_FLAG, CONFIGURED_FLAG, LAUNCHER_FLAG]

entries = st.lists(st.sampled_from(KEYS) | st.integers().map(str) | st.text()).map(" ".join)
known_arguments = st.sampled_from([*OPTIONS, "--", "--owner", "--report-fd=3", "1", "²"])
program_names = st.text(st.characters(codec="utf-8", exclude_characters="\0/"), min_size=1)


# A corrupt entry may contain an unknown escape such as `\8`, which Python keeps literally.
@pytest.mark.filterwarnings("ignore:.*invalid (octal )?escape sequence")
@given(st.lists(entries))
def test_arbitrary_entries_yield_only_integer_identities(lines):
    report = Report().apply_entries("\n".join(lines))
    identities = report.root, *report.select_identities(DispositionKind.ENDED)
    assert all(type(number) is int for identity in identities for number in identity)


@given(st.text(), st.integers(0, 20))
def test_escaped_text_and_truncated_entry_set_no_field(text, length):
    report = Report(error=f"{text}\nroot 5 5\n")
    truncated_entry = Report(root=Identity(1234567, 7654321)).encode()[:length]
    assert Report().apply_entries(report.encode() + truncated_entry) == report


@settings(max_examples=500)
@given(st.lists(known_arguments | st.text(max_size=5)), st.booleans())
def test_arbitrary_wrapper_arguments_yield_valid_request_or_error(arguments, is_from_launcher):
    with suppress(LeashError):
        request = parse_wrapper_arguments([LAUNCHER_FLAG] * is_from_launcher + arguments, [])
        assert request.command[0] and bool(request.lease_id) == bool(request.instance_id)


@given(
    st.lists(known_arguments | program_names, min_size=1),
    st.floats(0, 3600),
    st.lists(program_names),
)
def test_launch_request_round_trips_through_arguments(command, grace_seconds, spare):
    request = LaunchRequest(command, Policy(grace_seconds, spare))
    request.lease_id, request.instance_id = "L", "G"
    request.owner_pid, request.report_fds = 7, [3, 4]
    request.is_from_launcher = True
    parsed = parse_wrapper_arguments(request.format_arguments(request.report_fds), [])
    assert vars(parsed) == vars(request)
    assert Policy.parse(str(request.policy)) == request.policy
