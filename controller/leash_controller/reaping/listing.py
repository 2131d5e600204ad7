"""The JSON form of a lease with its verdict and its tree, for `ps`, `log` and the controller."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TypedDict

from leash_launcher import Lease
from leash_process.model.disposition import SPARED_KINDS, DispositionKind
from leash_process.model.limits import LimitHit, Limits
from leash_process.model.membership import find_members
from leash_process.model.process import Process, ProcessSnapshot
from leash_process.model.programs import describe_program

from .attribution import Owners, find_owners
from .proxy_status import ProxyStatus, SessionStatus
from .unmanaged import Kind, UnmanagedTree
from .usage import ResourceUsage, sum_cpu_seconds
from .verify import Verdict


class Role(StrEnum):
    FRONT = "front"
    KEEPER = "keeper"
    ADAPTER = "adapter"
    DESCENDANT = "descendant"
    SPARED = "spared"
    HELD = "held"
    DOUBTED = "doubted"


type RoleRow = tuple[Process, Role, str]


class HitJson(TypedDict):
    at: int
    limit: str
    message: str


class DispositionJson(TypedDict):
    pid: int
    name: str
    fate: str
    reason: str
    program: str
    ports: list[int]
    directory: str | None


@dataclass(frozen=True)
class ProxySessions:
    """The sessions of a proxy that are listed under one of its leases."""

    sessions: list[SessionStatus] = field(default_factory=list)
    owners: Owners[str] = field(default_factory=dict)


def find_sessions(
    lease: Lease, verdict: Verdict, snapshot: ProcessSnapshot | None, statuses: list[ProxyStatus]
) -> ProxySessions:
    """A proxy's latest lease has its open sessions. Any lease has those that own its processes."""
    for status in statuses:
        is_latest, sessions = status.lease_id == lease.lease_id, status.sessions
        starts = {s.session_id: t for s in sessions if (t := s.starts.get(lease.lease_id))}
        if not (is_latest or starts):
            continue
        owners: Owners[str] = {}
        if snapshot and (criteria := verdict.proven_criteria):
            ids = {agent_id: s.session_id for s in sessions for agent_id in s.agent_session_ids}
            members, _ = find_members(criteria, snapshot)
            owners = find_owners(criteria, snapshot, members, ids, starts)
        listed_ids = {s.session_id for s in sessions if is_latest and s.state != "closed"}
        listed_ids.update(*owners.values())
        return ProxySessions([s for s in sessions if s.session_id in listed_ids], owners)
    return ProxySessions()


def serialize_sessions(proxy: ProxySessions) -> list[dict[str, object]]:
    return [
        {"sessionId": s.session_id, "title": s.title, "cwd": s.cwd, "state": s.state}
        | {"idleSince": s.idle_since_ms, "holds": s.holds}
        | {"pids": [pid for pid, owner_ids in proxy.owners.items() if s.session_id in owner_ids]}
        for s in proxy.sessions
    ]


def list_roles(lease: Lease, verdict: Verdict) -> list[RoleRow]:
    """Return each process of `verdict`, with its role and the reason that it is listed."""
    tree, reasons = verdict.tree, verdict.tree.membership_reasons
    roles = {lease.report.keeper: Role.KEEPER, lease.report.adapter: Role.ADAPTER}
    # The children that a front or keeper has reaped were the session's.
    wrappers = (replace(p, cpu_ticks=p.own_cpu_ticks) for p in verdict.wrapper_processes)
    return [
        *((p, roles.get(p.identity, Role.FRONT), "is the wrapper") for p in wrappers),
        *((p, roles.get(p.identity, Role.DESCENDANT), reasons[p.pid]) for p in tree.targets),
        *((p, Role.SPARED, tree.spared_dispositions[p.pid].reason) for p in tree.spared),
        *((p, Role.HELD, reasons[p.pid]) for p in tree.protected),
        *((p, Role.DOUBTED, reasons[p.pid]) for p in tree.doubted),
    ]


def serialize_lease(
    lease: Lease, verdict: Verdict, usage: ResourceUsage | None = None
) -> dict[str, object]:
    """`usage` is measured if it is not given. No argv is included, since it can contain secrets."""
    usage = usage or ResourceUsage([(lease, verdict)])
    processes = [
        _serialize_process(process, usage) | {"role": role, "evidence": reason}
        for process, role, reason in list_roles(lease, verdict)
    ]
    return {
        **lease.as_json(),
        "verdict": verdict.finding,
        "reason": verdict.reason,
        "ownerProgram": usage.get_owner_program(lease, verdict),
        **_serialize_usage(verdict.owned_processes, usage),
        "chargedBytes": usage.sum_charged_bytes(verdict.tree.members),
        **_serialize_limits(lease),
        "holds": serialize_holds(lease),
        "processes": processes,
    }


def serialize_unmanaged(tree: UnmanagedTree, usage: ResourceUsage) -> dict[str, object]:
    origin = tree.origin
    return {
        "kind": origin.kind,
        "evidence": origin.evidence,
        "sessionId": origin.key if origin.kind is Kind.LEFTOVER else None,
        "ageSeconds": tree.age_seconds,
        "directory": tree.directory,
        **_serialize_usage(tree.processes, usage),
        "processes": [_serialize_process(process, usage) for process in tree.processes],
    }


def serialize_log_entry(lease: Lease) -> dict[str, object]:
    return lease.as_json() | _serialize_limits(lease) | {"fates": serialize_dispositions(lease)}


def serialize_dispositions(lease: Lease) -> list[DispositionJson]:
    return [
        DispositionJson(
            pid=identity.pid,
            name=disposition.process_name,
            fate=DispositionKind.SPARED if disposition.kind in SPARED_KINDS else disposition.kind,
            reason=disposition.reason,
            program=disposition.program or disposition.process_name,
            ports=list(disposition.ports),
            directory=disposition.directory or None,
        )
        for identity, disposition in sorted(lease.report.dispositions.items())
        if disposition.kind is not DispositionKind.PROVEN
    ]


def serialize_holds(lease: Lease) -> list[dict[str, str]]:
    is_awake = lease.is_active and not (lease.cause or lease.report.close_boundary.start_ticks)
    lines = lease.report.session_holds.splitlines() if is_awake else []
    return [
        {"kind": kind, "reason": reason} for kind, _, reason in (x.partition(" ") for x in lines)
    ]


def serialize_hit(lease: Lease, hit: LimitHit) -> HitJson:
    message = hit.format_message(lease.policy.limits or Limits())
    return HitJson(at=hit.at_ms, limit=hit.resource, message=message)


def serialize_hits(lease: Lease) -> list[HitJson]:
    return [serialize_hit(lease, hit) for _, hit in sorted(lease.report.limit_hits.items())]


def _serialize_process(p: Process, usage: ResourceUsage) -> dict[str, object]:
    names = {"pid": p.pid, "ppid": p.parent_pid, "name": p.name, "program": describe_program(p)}
    return names | {"state": p.state, "rssBytes": p.resident_bytes} | _serialize_usage([p], usage)


def _serialize_usage(processes: list[Process], usage: ResourceUsage) -> dict[str, object]:
    return {
        "pssBytes": usage.sum_memory_bytes(processes),
        "cpuSeconds": sum_cpu_seconds(processes),
        "ports": usage.list_ports(processes),
    }


def _serialize_limits(lease: Lease) -> dict[str, object]:
    limits = lease.policy.limits or Limits()
    values = {
        "maxMemory": limits.memory or None,
        "maxProcesses": limits.processes or None,
        "maxCpus": limits.cpus or None,
        "heldBy": lease.report.limit_enforcer or None,
    }
    return {"limits": values, "hits": serialize_hits(lease)}
