"""Ownership verification: a pure function from a lease and a process snapshot to a verdict."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from leash_launcher.lease import Lease
from leash_process.model import tag
from leash_process.model.criteria import TreeCriteria
from leash_process.model.identity import NULL_IDENTITY, Host
from leash_process.model.known_servers import get_multiplexer_name
from leash_process.model.membership import Probe, ProcessTree, select_tree
from leash_process.model.process import Process, ProcessSnapshot, get_identities
from leash_process.request import LAUNCHER_FLAG, hash_command
from leash_process.title import format_title_start


class Finding(StrEnum):
    RUNNING = "running"  # its owner and its wrapper are both alive
    STARTING = "starting"  # its launcher is alive, and the adapter has not started yet
    ORPHANED = "orphaned"  # it has proven processes, but its owner or its wrapper has died
    SPARING = "sparing"  # only spared processes are left
    GONE = "gone"  # no proven process is left
    FOREIGN = "foreign"  # it belongs to another instance, state directory or host
    UNPROVEN = "unproven"  # the evidence is unreadable, or contradicts the lease


PROVEN_FINDINGS = (Finding.RUNNING, Finding.ORPHANED, Finding.SPARING)


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool | None
    """None if it could not be checked."""
    detail: str


@dataclass(frozen=True)
class VerificationContext:
    """Everything besides the lease that a verdict depends on."""

    host: Host
    instance_id: str
    wrapper_root: str
    caller_pid: int
    snapshot: ProcessSnapshot | None
    snapshot_error: str = ""
    """Why `snapshot` is None."""
    probe: Probe | None = None


@dataclass
class Verdict:
    finding: Finding
    reason: str
    checks: list[Check]
    tree: ProcessTree = field(default_factory=ProcessTree)
    wrapper_processes: list[Process] = field(default_factory=list)
    """The front and the keeper, if they are alive."""
    criteria: TreeCriteria | None = None
    """Only a verdict that has criteria permits a signal."""
    proven_criteria: TreeCriteria | None = None
    """Set even if the caller is in the tree. They permit signals to a subset that excludes it."""

    @property
    def owned_processes(self) -> list[Process]:
        return self.wrapper_processes + self.tree.members


type VerifiedLease = tuple[Lease, Verdict]


def verify_lease(lease: Lease, context: VerificationContext) -> Verdict:
    checks, report, snapshot = _check_provenance(lease, context), lease.report, context.snapshot
    if failure := _find_failure(checks):
        return Verdict(Finding.FOREIGN, failure.detail, checks)
    if not lease.may_have_processes:
        return Verdict(Finding.GONE, f"the lease is {lease.state}", checks)
    if lease.host.boot_id != context.host.boot_id:
        return Verdict(Finding.GONE, "the lease is from an earlier boot", checks)
    if snapshot is None:
        reason = f"processes cannot be listed: {context.snapshot_error}"
        return Verdict(Finding.UNPROVEN, reason, checks)
    front, keeper = map(snapshot.find_live_process, (report.root, report.keeper))
    checks += _check_recorded_pids(lease, front)
    checks += [*_check_root(lease, snapshot), _check_keeper(lease, keeper)]
    if failure := _find_failure(checks):
        return Verdict(Finding.UNPROVEN, failure.detail, checks)

    wrappers = [process for process in (front, keeper) if process]
    if not report.has_started:
        candidates = find_wrapper_candidates(lease, snapshot)
        wrappers = [p for p in candidates if p in wrappers or _is_wrapper(lease, p)]
        front = next((p for p in wrappers if p.parent_pid == lease.owner_pid), None)
        has_adapter = any(p not in wrappers for p in snapshot.by_ids.get(lease.ids, ()))
        if (front and not has_adapter) or (lease.is_locked and not wrappers):
            reason = "its launcher is starting it"
            return Verdict(Finding.STARTING, reason, checks, wrapper_processes=wrappers)

    lineage = snapshot.get_lineage(context.caller_pid)
    criteria = _build_criteria(lease, lineage, wrappers, keeper)
    tree = select_tree(criteria, snapshot, [context.caller_pid])
    finding, reason = _classify_lease(lease, tree, wrappers, front, keeper)
    if _needs_probe(lease, finding, tree, lineage, keeper):
        probed = replace(criteria, in_grace_period=finding is Finding.RUNNING and bool(lease.cause))
        tree = select_tree(probed, snapshot, [context.caller_pid], context.probe)
        finding, reason = _classify_lease(lease, tree, wrappers, front, keeper)
    verdict = Verdict(finding, reason, checks, tree, wrappers)
    if finding in PROVEN_FINDINGS:
        verdict.proven_criteria = criteria
        # A wrapper is never asked to tear down a tree that contains the caller.
        is_below_front = any(p.pid in lineage for p in wrappers if p is not keeper)
        if (wrappers and tree.protected) or is_below_front:
            checks.append(Check("caller", False, "this command runs inside the session"))
        else:
            verdict.criteria = criteria
    return verdict


def find_wrapper_candidates(lease: Lease, snapshot: ProcessSnapshot) -> list[Process]:
    """Return the recorded front and keeper and, until they have reported, any similar process."""
    report = lease.report
    found = [snapshot.find_live_process(report.root), snapshot.find_live_process(report.keeper)]
    if not report.has_started:
        found += snapshot.by_ids.get(lease.ids, ())
        found += (p for p in snapshot.by_pid.values() if p.argv and _has_front_arguments(lease, p))
        found += (p for p in snapshot.by_pid.values() if _has_front_title(lease, p))
    return list(dict.fromkeys(filter(None, found)))


def _find_failure(checks: list[Check]) -> Check | None:
    return next((check for check in checks if check.passed is False), None)


def _build_check(name: str, passed: bool | None, if_passed: str, otherwise: str) -> Check:
    return Check(name, passed, if_passed if passed else otherwise)


def _check_provenance(lease: Lease, context: VerificationContext) -> list[Check]:
    return [
        _build_check(
            "instance",
            lease.gateway_instance_id == context.instance_id,
            "the lease is this instance's",
            f"the lease belongs to instance {lease.gateway_instance_id}",
        ),
        _build_check(
            "wrapper root",
            lease.wrapper_root == context.wrapper_root,
            "the lease was made in this state directory",
            f"the lease was made under {lease.wrapper_root}; this directory is a copy",
        ),
        _build_check(
            "host",
            context.host.can_verify(lease.host),
            "the lease is of this machine and PID namespace",
            "the lease is of another machine or PID namespace",
        ),
    ]


def _check_recorded_pids(lease: Lease, front: Process | None) -> list[Check]:
    """A live front may be PID 1 in a container. `_check_root` verifies it."""
    report = lease.report
    return [
        Check("PIDs", False, f"the lease holds the impossible PID {identity.pid}")
        for identity in (report.keeper, report.adapter, *([] if front else [report.root]))
        if identity.pid <= 1 and identity != NULL_IDENTITY
    ]


def _check_root(lease: Lease, snapshot: ProcessSnapshot) -> list[Check]:
    pid, front = lease.root_pid, snapshot.find_live_process(lease.report.root)
    if not pid:
        return [Check("root", None, "no root PID has been reported")]
    if front is None:
        is_reused = pid in snapshot.by_pid and not snapshot.find_process(lease.report.root)
        status = "is now another process" if is_reused else "has exited"
        return [Check("root", None, f"PID {pid} {status}")]
    root_check = Check("root", True, f"PID {pid} is running, and has the recorded start time")
    if not front.argv and pid > 1:
        return [root_check, Check("wrapper path", None, "the root is exiting")]
    adapter = snapshot.find_live_process(lease.report.adapter)
    leader = None if lease.report.at_terminal else adapter
    return [
        root_check,
        *_check_wrapper(lease, front),
        *([_check_adapter_ids(lease, adapter)] if lease.front_hash else []),
        _build_check(
            "process group",
            leader.group_id == lease.process_group_id if leader else None,
            f"the adapter leads group {lease.process_group_id}",
            "the adapter is in another group" if leader else "no adapter leads a group",
        ),
    ]


def _check_wrapper(lease: Lease, process: Process) -> list[Check]:
    """A front that created its own lease started before the ids existed, so it has the lease file
    as evidence instead. A retitled front has a digest of its wrapper path and its command."""
    argv, has_title = process.argv, _has_front_title(lease, process)
    if lease.front_hash:
        checks = [_check_lease_file("wrapper path", lease, process)]
        is_same_command = _has_front_arguments(lease, process)
    else:
        runs_wrapper = has_title or argv[2:4] == [lease.wrapper_path, LAUNCHER_FLAG]
        path_check = _build_check(
            "wrapper path",
            runs_wrapper and lease.wrapper_path.startswith(f"{lease.wrapper_root}/"),
            "the root runs the wrapper under this wrapper root",
            f"PID {process.pid} does not run this state directory's wrapper",
        )
        checks = [path_check, _check_ids("environment", lease, process)]
        command = argv[argv.index("--") + 1 :] if "--" in argv else []
        is_same_command = hash_command(command) == lease.command_hash
    details = "the root's command has the recorded hash", f"PID {process.pid} runs another command"
    return [*checks, _build_check("command", has_title or is_same_command, *details)]


def _is_wrapper(lease: Lease, process: Process) -> bool:
    return all(check.passed for check in _check_wrapper(lease, process))


def _has_front_title(lease: Lease, process: Process) -> bool:
    title = format_title_start(lease.lease_id, lease.wrapper_path, lease.command_hash)
    return any(argument.startswith(title) for argument in process.argv[:1])


def _has_front_arguments(lease: Lease, process: Process) -> bool:
    return hash_command(process.argv[1:]) == lease.front_hash


def _check_lease_file(name: str, lease: Lease, process: Process) -> Check:
    if not process.open_files or not lease.is_locked:  # an exiting process has closed its files
        return Check(name, None, f"PID {process.pid} shows no open files")
    suffix = f"/leases/{lease.lease_id}"  # macOS may report another path for the same directory
    passed = any(target.endswith(suffix) for target in process.file_targets)
    verb = "holds" if passed else "does not hold"
    return Check(name, passed, f"PID {process.pid} {verb} the lease's file")


def _check_adapter_ids(lease: Lease, adapter: Process | None) -> Check:
    """This check never fails, since an adapter may clear its environment."""
    passed = bool(adapter and adapter.ids == lease.ids) or None
    return _build_check("environment", passed, "the adapter has the two ids", "no ids can be seen")


def _check_ids(name: str, lease: Lease, process: Process) -> Check:
    if process.environment is None or not process.argv:
        return Check(name, None, f"the environment of PID {process.pid} cannot be read")
    verb = "has" if (passed := process.ids == lease.ids) else "does not have"
    return Check(name, passed, f"PID {process.pid} {verb} the lease's two ids")


def _check_keeper(lease: Lease, keeper: Process | None) -> Check:
    if keeper is None:
        return Check("keeper", None, "no keeper is running")
    return (_check_lease_file if lease.front_hash else _check_ids)("keeper", lease, keeper)


def _build_criteria(
    lease: Lease, lineage: dict[int, Process], wrappers: list[Process], keeper: Process | None
) -> TreeCriteria:
    """`lineage` is the caller and its ancestors, here and below."""
    report, ancestors = lease.report, lineage.values()
    marked = [p for p in ancestors if p.ids == lease.ids or 0 < tag.strip_role(p.tag) == report.tag]
    if marked and not report.tag:  # an ancestor with an unreadable environment may have the ids too
        marked += [p for p in ancestors if p.environment is None and p.start_ticks >= lease.since]
    may_have_orphans = report.has_spared_processes or not report.finished_at_ms
    return TreeCriteria(
        ids=lease.ids,
        min_start_ticks=lease.since,
        policy=lease.policy,
        report=report,
        wrapper_identities={report.root, report.keeper, *get_identities(wrappers)},
        searches_all_processes=may_have_orphans and not (keeper and report.has_subreaper),
        caller_start_ticks=min((process.start_ticks for process in marked), default=None),
    )


def _needs_probe(
    lease: Lease,
    finding: Finding,
    tree: ProcessTree,
    lineage: dict[int, Process],
    keeper: Process | None,
) -> bool:
    """A keeper probes during its own teardown. Before that, the snapshot nearly always suffices."""
    if finding is Finding.SPARING and keeper:
        return False
    is_ambiguous = any(p.pid in lineage or get_multiplexer_name(p) for p in tree.members)
    is_ending = finding is not Finding.RUNNING or bool(lease.cause)
    return is_ambiguous or (is_ending and bool(tree.members))


def _classify_lease(
    lease: Lease,
    tree: ProcessTree,
    wrappers: list[Process],
    front: Process | None,
    keeper: Process | None,
) -> tuple[Finding, str]:
    """Return the finding with its reason."""
    if lease.has_ended and (keeper or (tree.spared and not tree.targets)):
        return Finding.SPARING, "it has ended, and what it spared still runs"
    is_keeper_alive_or_pending = keeper or lease.report.keeper == NULL_IDENTITY
    if front and front.parent_pid == lease.owner_pid and is_keeper_alive_or_pending:
        return Finding.RUNNING, "its owner and its wrapper are both running"
    if front and keeper:
        return Finding.ORPHANED, "its owner has exited"
    if wrappers:
        return Finding.ORPHANED, "part of its wrapper has exited"
    if tree.targets:
        return Finding.ORPHANED, "its wrapper has exited, and left processes behind"
    if lease.is_locked and not lease.report.finished_at_ms:
        return Finding.UNPROVEN, "the lease file is locked, but no wrapper process is visible"
    if tree.protected:
        return Finding.UNPROVEN, "only this command's ancestors and their descendants are left"
    for process in tree.doubted:
        if process.environment is None and process.argv:
            return Finding.UNPROVEN, f"PID {process.pid} {tree.membership_reasons[process.pid]}"
    if tree.spared:
        return Finding.SPARING, "its wrapper has exited, and left only what is to be spared"
    return Finding.GONE, "no process of the lease is left"
