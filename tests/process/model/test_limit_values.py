"""Parsing and formatting limits, and selecting the processes that a limit kills."""

import pytest

from leash_process import LeashError
from leash_process.limits.victims import (
    ViolationCounter,
    exclude_vfork_children,
    select_process_victims,
)
from leash_process.model.limits import LimitHit, Limits, Resource
from leash_process.model.policy import Policy, parse_policy
from leash_process.model.report import Report
from support.process_tables import make_process

PROCESSES = [make_process(pid, 1, start_ticks=pid) for pid in range(10, 20)]
OLDEST, *NEWER = PROCESSES


@pytest.mark.parametrize(
    ("text", "size_bytes", "formatted"),
    [
        ("2G", 2 * 2**30, "2 GiB"),
        ("2GB", 2 * 10**9, "2 GB"),
        ("1.5g", 3 * 2**29, "1.5 GiB"),
        ("512MiB", 2**29, "512 MiB"),
        ("512 Mi", 2**29, "512 MiB"),
        ("100mb", 10**8, "100 MB"),
        ("0.1G", 107374182, "107.4 MB"),
        ("2000000", 2 * 10**6, "2 MB"),
    ],
)
def test_memory_size_is_parsed_formatted_and_stored(text, size_bytes, formatted):
    policy = Policy(max_memory=text, max_processes=20, max_cpus=0.25)
    expected = Limits(memory=size_bytes, processes=20, cpus=0.25)
    assert policy.limits == Policy.parse(str(policy)).limits == expected
    assert policy.limits.format_limit(Resource.MEMORY) == formatted


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("--max-memory", ["512", "0", "-1G", "G", "2X", "2GG", "1e9", "nan", "50%", "9" * 400]),
        ("--max-processes", ["0", "-1", "1.5", "many", "9" * 5000, "True"]),
        ("--max-cpus", ["0", "0.001", "-1", "inf", "nan", "50%", "1.2.3", "."]),
    ],
)
def test_invalid_limit_raises_error_that_names_the_option(option, values):
    for value in values:
        with pytest.raises(LeashError, match=f"^{option} takes "):
            parse_policy([(option, value)])


def test_limit_hit_round_trips_and_malformed_one_is_skipped():
    limit_hits = {7: LimitHit(5, Resource.MEMORY, "killed a\nb\\ (PID 3)")}
    text = Report(limit_hits=limit_hits).encode() + "limit 8 truncated\n"
    assert Report().apply_entries(text).limit_hits == limit_hits


def test_process_limit_kills_newest_and_only_the_excess():
    thread_counts = dict.fromkeys(PROCESSES, 1)
    assert select_process_victims(thread_counts, {10: 1}, 7) == PROCESSES[:-4:-1]
    assert select_process_victims(thread_counts, {10: 1}, 10) == []


def test_oldest_process_is_killed_only_if_it_created_most_new_threads():
    def select_victims(oldest_threads, newer_threads, previous_counts, limit):
        thread_counts = {OLDEST: oldest_threads} | dict.fromkeys(NEWER, newer_threads)
        return select_process_victims(thread_counts, previous_counts, limit)

    assert select_victims(500, 1, {10: 11}, 100) == [OLDEST]
    at_limit = {10: 11} | {process.pid: 20 for process in NEWER}
    assert OLDEST not in select_victims(15, 20, at_limit, sum(at_limit.values()))
    assert OLDEST not in select_victims(13, 1, {10: 11}, 15)


def test_violations_expire_after_one_second():
    counter = ViolationCounter()
    results = [counter.record_violations([OLDEST], now) for now in (0, 2, 4, 4.1, 4.2)]
    assert results == [[], [], [], [], [OLDEST]]


def test_vfork_child_is_excluded_from_memory_accounting():
    parent = make_process(10, 1, 10, resident_bytes=900)
    vfork_child = make_process(11, 10, 11, resident_bytes=900)
    fork_child = make_process(12, 10, 12, resident_bytes=880)
    assert exclude_vfork_children([parent, vfork_child, fork_child]) == [parent, fork_child]
