"""The model's values reject unknown fields, compare by value, and round-trip through entries."""

from dataclasses import FrozenInstanceError, replace
from typing import get_type_hints

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leash_launcher.lease import Lease, LeaseState
from leash_process.model import events
from leash_process.model.criteria import TreeCriteria
from leash_process.model.disposition import Disposition, DispositionKind
from leash_process.model.evidence import Evidence, MultiplexerUsage
from leash_process.model.identity import Host, Identity
from leash_process.model.limits import LimitHit, Resource
from leash_process.model.membership import select_tree
from leash_process.model.policy import Policy
from leash_process.model.process import ProcessSnapshot
from leash_process.model.report import LimitHits, Report
from leash_process.teardown import probes
from support.process_tables import make_process

DISPOSITIONS = {Identity(20, 200): Disposition(DispositionKind.SPARED, "vite", "a reason")}
EVENTS = [
    events.LimitReached({1: LimitHit(5, Resource.MEMORY, "killed node")}),
    events.DescendantsRecorded({20: 200}),
    events.CloseStarted(Identity(20, 200)),
    events.SessionSuspended(Identity(20, 200)),
    events.HoldsChanged("turn a turn is running\nterminal t1 is not released"),
    events.RetainerExited(200),
    events.TeardownRequested("closed", unspare_requested=True),
    events.DispositionsAssigned(DISPOSITIONS),
    events.TeardownFinished(DISPOSITIONS, has_spared_processes=True, finished_at_ms=5),
]
VALUES = [Report(exit_status=3), Lease(lease_id="L", policy=Policy(2, ["vite"])), *EVENTS]


def get_type_name(value):
    return type(value).__name__


@pytest.mark.parametrize("value", VALUES, ids=get_type_name)
def test_misspelt_field_is_an_error(value):
    with pytest.raises(TypeError, match="stauts"):
        type(value)(**vars(value), stauts=3)
    with pytest.raises(FrozenInstanceError):
        value.stauts = 3


@pytest.mark.parametrize("value", VALUES, ids=get_type_name)
def test_equality_and_repr_cover_every_field(value):
    assert type(value)(**vars(value)) == value
    assert repr(value).startswith(f"{get_type_name(value)}(")
    for name, field_value in vars(value).items():
        assert replace(value, **{name: object()}) != value
        assert f"{name}={field_value!r}" in repr(value)


def test_policy_has_equality_and_repr():
    policy = Policy(2, ["vite"], max_memory="1G")
    assert policy == Policy("2", ["vite"], 2**30) != Policy(2, ["vite"])
    assert repr(policy) == "Policy.parse('--grace=2.0/--spare=vite/--max-memory=1073741824')"


def test_every_event_type_is_tested():
    assert {type(event) for event in EVENTS} == set(events.Event.__subclasses__())


@pytest.mark.parametrize("event", EVENTS, ids=get_type_name)
def test_event_sets_only_the_report_fields_of_the_same_name(event):
    changes = {name: value for name, value in vars(event).items() if value is not None}
    assert Report().apply_entries(event.encode()) == Report(**changes)


# The hypothesis profile in conftest.py fixes the seed.
integers = st.integers(-(2**62) + 1, 2**62 - 1)
texts = st.text(st.characters() | st.sampled_from("\n \\\udc80"), max_size=8)
identities = st.builds(Identity, integers, integers)
host_parts = st.text(st.characters(exclude_characters="\n"), max_size=8)
STRATEGIES = {
    bool: st.booleans(),
    int: integers,
    int | None: st.none() | integers,
    str: texts,
    Identity: identities,
    dict[Identity, Disposition]: st.dictionaries(
        identities, st.builds(Disposition, st.sampled_from(DispositionKind), texts, texts)
    ),
    dict[int, int]: st.dictionaries(integers, integers.filter(bool)),  # 0 removes the PID
    LimitHits: st.dictionaries(
        integers, st.builds(LimitHit, integers, st.sampled_from(Resource), texts), max_size=100
    ),
    Host: st.builds(Host, host_parts, host_parts, host_parts),
    LeaseState: st.sampled_from(LeaseState),
    Policy: st.builds(
        Policy,
        grace=st.none() | st.floats(0, 3600),
        spare=st.lists(st.sampled_from(["none", "vite", "a b", "a=b", "a\nb"])),
        max_memory=st.none() | st.integers(10**6, 2**50),
        max_processes=st.none() | st.integers(1, 2**22),
        max_cpus=st.none() | st.floats(0.01, 10_000),
    ),
}


def build_strategy(value_type, **overrides):
    """Generate every field of `value_type`, so that a new one must be stored too."""
    hints = get_type_hints(value_type).items()
    strategies = {name: STRATEGIES[hint] for name, hint in hints if name not in overrides}
    return st.builds(value_type, **strategies, **overrides)


@given(build_strategy(Report))
def test_report_round_trips_through_entries(report):
    assert Report().apply_entries(report.encode()) == report


@given(build_strategy(Lease, report=build_strategy(Report), is_locked=st.just(False)))
def test_lease_round_trips_through_entries(lease):
    assert Lease().apply_entries(lease.encode()) == lease


@pytest.mark.parametrize("value_type", [Evidence, Report])
def test_instances_share_no_mutable_default(value_type):
    first, second = value_type(), value_type()
    names = [name for name, value in vars(first).items() if isinstance(value, dict | set | list)]
    assert names and all(getattr(first, name) is not getattr(second, name) for name in names)


def test_multiplexer_usage_does_not_outlive_its_process(monkeypatch):
    """A private tmux is probed and exits. A tmux in use then reuses its PID."""
    keeper = make_process(11, 1, 101)
    criteria = TreeCriteria(
        ids=("L", "G"),
        min_start_ticks=100,
        policy=Policy(),
        report=Report(keeper=keeper.identity),
        wrapper_identities={keeper.identity},
        searches_all_processes=False,
    )
    usage_by_start_ticks = {
        200: MultiplexerUsage(name="private", was_attached=False),
        300: MultiplexerUsage(name="default"),
    }
    monkeypatch.setitem(
        probes._USAGE_QUERIES, "tmux", lambda server, *_: usage_by_start_ticks[server.start_ticks]
    )
    monkeypatch.setattr(probes.system.processes, "read_open_files", lambda pid: {})

    def is_spared(start_ticks, probe):
        server = make_process(20, 11, start_ticks, name="tmux: server")
        tree = select_tree(criteria, ProcessSnapshot([keeper, server]), [], probe)
        return tree.spared == [server]

    collector = probes.EvidenceCollector()
    assert not is_spared(200, collector.collect_evidence)
    assert Evidence().multiplexer_usage == {}
    assert is_spared(300, probe=None)
    assert is_spared(300, probes.EvidenceCollector().collect_evidence)
    assert is_spared(300, collector.collect_evidence)
