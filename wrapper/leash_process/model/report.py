"""The report: the state of one launch, folded from its entries. docs/leases.md lists the keys."""

# ruff: noqa: RUF009 (`_store_as` calls `field`)

__lazy_modules__ = ["collections.abc", "leash_process.model.limits", "typing"]

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from .disposition import SIGNALLED_KINDS, Disposition, DispositionKind
from .entries import escape, format_entries, parse_boolean, parse_integer, split_entries, unescape
from .identity import NULL_IDENTITY, Identity
from .limits import LimitHit

type LimitHits = dict[int, LimitHit]
"""By sequence number. `dataclass` does not evaluate an alias, so the import stays lazy."""

_MAX_STORED_LIMIT_HITS = 100
_KIND_RANKS = {kind.value: rank for rank, kind in enumerate(DispositionKind)}
_PARSERS_BY_TYPE: dict[object, Callable[[str], object]] = {
    Identity: Identity.parse,
    bool: parse_boolean,
    int: parse_integer,
    int | None: parse_integer,
    str: str,
}


def _store_as[T](key: str, default: T) -> T:
    """Declare a field of `Report` whose value is that of the last entry with `key`."""
    return field(default=default, metadata={"key": key})


@dataclass(frozen=True, kw_only=True)
class Report:
    root: Identity = _store_as("root", NULL_IDENTITY)
    """The front."""
    keeper: Identity = _store_as("keeper", NULL_IDENTITY)
    adapter: Identity = _store_as("adapter", NULL_IDENTITY)
    owner: Identity = _store_as("owner", NULL_IDENTITY)
    adopter: Identity = _store_as("adopter", NULL_IDENTITY)
    """The process that inherits the keeper's children if the keeper dies."""
    has_subreaper: bool = _store_as("subreaper", False)
    """The keeper is a subreaper: while it lives, its descendants are exactly the tree."""
    tag: int = _store_as("tag", 0)
    """0 where the system has no tags."""
    at_terminal: bool = _store_as("terminal", False)
    """The adapter shares the front's terminal, session and process group."""
    stdin: str = _store_as("stdin", "")
    stdout: str = _store_as("stdout", "")
    stderr: str = _store_as("stderr", "")
    """Each standard stream's `OpenFile.target`, if it is a pipe or a socket."""
    inherited_variables: str = _store_as("inherited", "")
    """The SPARING_VARIABLES that the adapter was started with, as `NAME=VALUE` lines."""
    limit_enforcer: str = _store_as("bounds", "")
    """For the user, such as "a systemd scope"."""
    has_started: bool = _store_as("running", False)
    """The adapter's exec was attempted (see `error`), and the fields above are final."""
    close_boundary: Identity = _store_as("closing", NULL_IDENTITY)
    """A threshold, not a process: any that is newer started while the session was closing."""
    cause: str = _store_as("cause", "")
    error: str = _store_as("error", "")
    exit_status: int | None = _store_as("status", None)
    exit_signal: int = _store_as("signal", 0)
    teardown_start_ticks: int = _store_as("began", 0)
    only_spared_ticks: int = _store_as("settled", 0)
    """Since when only spared processes have been left."""
    has_spared_processes: bool = _store_as("staying", False)
    """Some process with a disposition in SPARED_KINDS is still running."""
    has_spared_permanently: bool = _store_as("lasting", False)
    """Some process has been SPARED, so whatever it starts later is too."""
    unspare_requested: bool = _store_as("unspare", False)
    """`close --spared` has asked to terminate the spared processes."""
    session_holds: str = _store_as("holds", "")
    """Why the controller keeps the session awake, as `KIND REASON` lines."""
    session_record: str = _store_as("record", "")
    """The path of the file in which the client records the session's state, if it has one."""
    session_open_marker: str = _store_as("marker", "")
    """The text that the start of `session_record` contains while the session is open."""
    session_retainer: Identity = _store_as("retainer", NULL_IDENTITY)
    """The process that keeps the session open: its controller, or the front of a later adapter."""
    retainer_seen_ticks: int = _store_as("retainer_seen", 0)
    """When the wrapper last saw an adapter of `session_record`: its own, or a later one."""
    is_retaining: bool = _store_as("retaining", False)
    """Some process is RETAINED, or will be. `dispositions` may omit it."""
    is_session_closed: bool = _store_as("released", False)
    """`close` has ended the retention, whatever the record and the retainer say."""
    finished_at_ms: int = _store_as("done", 0)
    """When the teardown finished. It is written last: a reader that has it has all the others."""
    dispositions: dict[Identity, Disposition] = field(default_factory=dict)
    descendants: dict[int, int] = field(default_factory=dict)
    """Start ticks by PID, as recorded by a keeper that is not a subreaper."""
    limit_hits: LimitHits = field(default_factory=dict)

    def select_identities(self, *kinds: DispositionKind) -> set[Identity]:
        return {identity for identity, d in self.dispositions.items() if d.kind in kinds}

    def apply_entries(self, text: str) -> Report:
        """Return the state after the entries in `text`. Unknown and invalid ones are skipped."""
        values = vars(self).copy()
        values.update({name: v.copy() for name, v in values.items() if isinstance(v, dict)})
        for key, value in split_entries(text):
            try:
                _apply_entry(values, key, value)
            except ValueError:
                continue
        return Report(**values)

    def encode(self) -> str:
        """Return entries that `Report().apply_entries` turns into this state."""
        defaults = vars(Report())
        return encode_fields({k: v for k, v in vars(self).items() if v != defaults[k]})


_FIELDS_BY_KEY = {each.metadata["key"]: each for each in fields(Report) if each.metadata}


def encode_fields(values: Mapping[str, Any], max_length: int = 2**62) -> str:
    """Format some fields of `Report`. Dispositions that exceed `max_length` are omitted."""
    hits = sorted(values.get("limit_hits", {}).items())[-_MAX_STORED_LIMIT_HITS:]
    text = "".join(f"limit {index} {hit}\n" for index, hit in hits)
    dispositions = values.get("dispositions", {}).items()
    ranked = sorted(dispositions, key=lambda item: _KIND_RANKS[item[1].kind])
    for encode_item in (_encode_disposition, _encode_details):
        for identity, disposition in ranked:
            if len(text) < max_length:
                text += encode_item(identity, disposition)
    text += "".join(f"descendant {p} {t}\n" for p, t in values.get("descendants", {}).items())
    return text + format_entries({key: values.get(f.name) for key, f in _FIELDS_BY_KEY.items()})


def _encode_disposition(identity: Identity, disposition: Disposition) -> str:
    name = _escape_word(disposition.process_name)
    return f"{disposition.kind} {identity} {name} {escape(disposition.reason)}\n"


def _encode_details(identity: Identity, disposition: Disposition) -> str:
    program, ports = _escape_word(disposition.program), ",".join(map(str, disposition.ports))
    return f"details {identity} {program} {ports} {escape(disposition.directory)}\n" * bool(program)


def _escape_word(text: str) -> str:
    return escape(text).replace(" ", "\\x20")


def _apply_entry(values: dict[str, Any], key: str, value: str) -> None:
    if key in _KIND_RANKS:
        pid, start_ticks, name, reason, *_ = *value.split(" ", 3), "", ""
        disposition = Disposition(DispositionKind(key), unescape(name), unescape(reason))
        identity = Identity.parse(f"{pid} {start_ticks}")
        # A keeper sees only the exit of a spared process that `kill` or the proxy has signalled.
        previous = values["dispositions"].get(identity)
        if not (key == DispositionKind.EXITED and previous and previous.kind in SIGNALLED_KINDS):
            values["dispositions"][identity] = disposition
    elif key == "details":  # after the disposition; `program` is a key of the lease itself
        pid, start_ticks, program, ports, directory = value.split(" ", 4)
        identity = Identity.parse(f"{pid} {start_ticks}")
        if disposition := values["dispositions"].get(identity):
            values["dispositions"][identity] = replace(
                disposition,
                program=unescape(program),
                ports=tuple(map(parse_integer, filter(None, ports.split(",")))),
                directory=unescape(directory),
            )
    elif key == "descendant":
        identity = Identity.parse(value)
        values["descendants"][identity.pid] = identity.start_ticks
        if not identity.start_ticks:  # it has exited
            del values["descendants"][identity.pid]
    elif key == "limit":
        index, _, hit = value.partition(" ")
        values["limit_hits"][parse_integer(index)] = LimitHit.parse(hit)
    elif key == "closing" and values["close_boundary"].start_ticks:
        pass  # the controller's exact boundary precedes the keeper's estimate
    elif key == "backend":  # format 1
        values["has_subreaper"] = value == "linux"
    elif stored_field := _FIELDS_BY_KEY.get(key):
        values[stored_field.name] = _PARSERS_BY_TYPE[stored_field.type](unescape(value))
