"""This release reads the data and runs the executables that each released format wrote.

Each test runs the older release's own code, extracted from the repository's history.
"""

import compileall
import functools
import io
import shutil
import subprocess
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest

from support import (
    LEASH,
    REPOSITORY_ROOT,
    TIMEOUT_SECONDS,
    build_agent_command,
    build_program_command,
)
from support.escape_matrix import start_owner
from support.gateway import Gateway
from support.leash import Leash, RunningTree
from support.processes import wait_until
from support.skipping import skip_unavailable

COMMITS_BY_FORMAT = {1: "f5fdb3b", 2: "9aa428a"}
SOURCE_DIRECTORIES = ("controller", "launcher", "wrapper")
COMMON_OPTIONS = ("--grace", "2", "--spare", "x")
LIMIT_OPTIONS = ("--max-memory", "1G", "--max-processes", "500")  # since format 2
PARENT_KEY, SESSION_KEY, OTHER_SESSION_KEY = "agent:a:main", "agent:a:acp:1", "agent:a:acp:2"

only_format_2 = pytest.mark.parametrize("format_number", [2], ids=["format 2"])


class Release(Leash):
    """The command line of one installation. It reads leases only through that one's `ps`."""

    def __init__(self, executable, state_directory, process_monitor):
        super().__init__(state_directory, process_monitor)
        self.executable = str(executable)
        self.env["XDG_RUNTIME_DIR"] = str(state_directory)  # no systemd, so no cgroup

    def __call__(self, *arguments, **options):
        return super().__call__(*arguments, executable=self.executable, **options)

    def start_gateway(self):
        return Gateway(self.state_directory, executable=self.executable, env=self.env)

    def create_executable(self, *options):
        """Return a `wrap` executable that runs its arguments."""
        return self("wrap", "a", *options, "--", "env", check=True).stdout.strip()

    def build_prefix(self, *options):
        return [self.executable, *super().build_prefix(*options)[1:]]

    def start_session(self, prefix=None):
        """Start an adapter and a daemon that ignore SIGTERM. `prefix` defaults to `run`."""
        process_monitor, kinds = self.process_monitor, ("ignore-term", "daemon")
        command = [*(prefix or self.build_prefix()), *process_monitor.build_tree_command(*kinds)]
        owner, front = start_owner(process_monitor, command, env=self.env)
        members = process_monitor.accept_tree(*kinds)
        [row] = wait_until(
            lambda: [r for r in self.run_json("ps") if r["rootPid"] == front.pid and r["keeperPid"]]
        )
        keeper = process_monitor.open_process(row["keeperPid"])
        return RunningTree(owner, front, keeper, members, row["leaseId"])

    def get_rows_by_id(self):
        return {row["leaseId"]: row for row in self.run_json("ps", "--all")}

    def launch_and_get_row(self, *prefix):
        """Run a short command with the argv `prefix`, and return the row of its lease."""
        command = [*prefix, "printenv", "OPENCLAW_ACPX_LEASE_ID"]
        output = subprocess.check_output(command, env=self.env, text=True, timeout=TIMEOUT_SECONDS)
        return self.get_rows_by_id()[output.strip()]


@pytest.fixture(params=COMMITS_BY_FORMAT, ids="format {}".format)
def format_number(request):
    return request.param


@functools.cache
def extract_source(format_number, parent_directory):
    """Return a directory with the byte-compiled source of that format's release."""
    commit = COMMITS_BY_FORMAT[format_number]
    command = ["git", "-C", REPOSITORY_ROOT, "archive", commit, *SOURCE_DIRECTORIES]
    archive = shutil.which("git") and subprocess.run(command, capture_output=True).stdout
    if not archive:
        skip_unavailable(f"needs git, and a clone that has commit {commit}")
    directory = parent_directory / commit
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar_file:
        tar_file.extractall(directory)
    compileall.compile_dir(directory, quiet=1)
    return directory


def install_packages(environment, source_root):
    """As pip does: remove the installed packages, then write the new ones and their script."""
    [site_packages] = environment.glob("lib/*/site-packages")
    dependency_paths = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}
    (site_packages / "dependencies.pth").write_text("\n".join(dependency_paths))
    for package in site_packages.glob("leash_*"):
        shutil.rmtree(package)
    for name in SOURCE_DIRECTORIES:
        shutil.copytree(source_root / name, site_packages, dirs_exist_ok=True)
    script = environment / "bin/acp-leash"
    script.write_text(f"#!{environment}/bin/python\nfrom leash_controller.main import main\nmain()")
    script.chmod(0o755)


@pytest.fixture
def old(format_number, tmp_path, process_monitor):
    """The older release. It has its own environment, so its background reaps run old code too."""
    venv.create(environment := tmp_path / "venv", symlinks=True)
    install_packages(environment, extract_source(format_number, tmp_path.parent))
    return Release(environment / "bin/acp-leash", tmp_path / "state", process_monitor)


@pytest.fixture
def new(tmp_path, process_monitor):
    return Release(LEASH, tmp_path / "state", process_monitor)


@pytest.fixture
def custom_options(format_number):
    return COMMON_OPTIONS + (LIMIT_OPTIONS if format_number >= 2 else ())


def select_values(row, *keys):
    return tuple(row[key] for key in keys)


def read_log(release):
    return {entry["leaseId"]: entry for entry in release.run_json("log")}


def test_ended_leases_keep_every_field(old, new, custom_options):
    closed_tree, lost_tree = old.start_session(), old.start_session()
    old.run_json("close", closed_tree.lease_id)
    lost_tree.kill_owner_and_wrapper()
    for member in lost_tree.members:
        member.kill()
    old.run_json("reap")
    old("run", "--session", "k", *custom_options, "--", "sh", "-c", "exit 3")
    old("run", "true")  # its outcome is only in a file, not yet in leases.db
    old_rows = old.get_rows_by_id()
    assert [row["state"] for row in old_rows.values()] == ["closed", "lost", "closed", "closed"]

    latest_row = new.launch_and_get_row(LEASH, "run", "--")
    new.run_json("reap")
    new_rows = new.get_rows_by_id()
    assert list(new_rows) == [*old_rows, latest_row["leaseId"]]
    for lease_id, old_row in old_rows.items():
        keys = old_row.keys() - {"reason"}
        assert {key: new_rows[lease_id][key] for key in keys} == {key: old_row[key] for key in keys}
        assert old_row["gatewayInstanceId"] == latest_row["gatewayInstanceId"]


@only_format_2
@pytest.mark.parametrize("storage", ["lease files", "leases.db"])
@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_dispositions_limit_hits_and_policies_are_preserved(old, new, storage):
    tree = old.start_session(old.build_prefix("--spare", "none", "--spare", "x", *LIMIT_OPTIONS))
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()
    consumer = build_program_command("resource_consumer", "memory", 100)
    command = [*old.build_prefix("--max-memory", "50MB"), *consumer]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=old.env, **pipes) as front:
        assert front.wait(TIMEOUT_SECONDS) == 137
    if storage == "leases.db":
        wait_until(lambda: old("reap") and not any(old.state_directory.glob("leases/*")))
    else:
        assert len(list(old.state_directory.glob("leases/*"))) == 2
    old_log = read_log(old)
    killed_entry, limited_entry = old_log.values()
    assert [row["fate"] for row in killed_entry["fates"]] == ["killed", "killed"]
    assert (killed_entry["spare"], killed_entry["limits"]["maxProcesses"]) == (["x"], 500)
    assert len(limited_entry["hits"]) == 1

    for row in (row for entry in old_log.values() for row in entry["fates"]):
        row |= {"program": row["name"], "ports": [], "directory": None}  # format 2 lacks these
    assert read_log(new) == old_log
    new.run_json("reap")  # archives the lease files
    assert read_log(new) == old_log


@only_format_2
@pytest.mark.linux_only("needs a subreaper or the tag")
def test_spared_process_stays_spared_until_closed(old, new):
    tree = old.start_session()
    daemon = tree.members[1]
    old("spare", str(daemon.pid), check=True)
    tree.owner.kill()
    assert tree.front.wait_for_exit()
    tree.keeper.kill()
    new.run_json("reap")
    assert new.run_json("verify", tree.lease_id)["verdict"] == "sparing"
    assert daemon.is_unsignalled()
    new.run_json("close", "--spared", tree.lease_id)
    assert daemon.wait_for_termination()


def test_session_resumes_with_its_owner_and_history(old, new):
    with old.start_gateway() as gateway:
        handle = gateway.ensure_session(SESSION_KEY, build_agent_command(), spawnedBy=PARENT_KEY)
        gateway.run_turn(SESSION_KEY, "before")
        gateway.call("closeSession", sessionKey=SESSION_KEY)
        gateway.call("registerSession", row={"key": OTHER_SESSION_KEY, "spawnedBy": PARENT_KEY})
        old_rows = gateway.call("sessions.list", requesterSessionKey=PARENT_KEY)["sessions"]
    assert [row["key"] for row in old_rows] == [SESSION_KEY, OTHER_SESSION_KEY]

    with new.start_gateway() as gateway:
        new_rows = gateway.call("sessions.list", requesterSessionKey=PARENT_KEY)["sessions"]
        for old_row, new_row in zip(old_rows, new_rows, strict=True):
            assert old_row.items() <= new_row.items()
        resumed = gateway.ensure_session(SESSION_KEY, build_agent_command())
        assert select_values(resumed, "resumed", "acpSessionId") == (True, handle["acpSessionId"])
        gateway.run_turn(SESSION_KEY, "after")
        history = gateway.call(
            "sessions.history", sessionKey=SESSION_KEY, requesterSessionKey=SESSION_KEY
        )
    texts = [message["text"] for message in history["messages"]]
    assert texts == ["before", "before", "after", "after"]


@pytest.mark.parametrize("arguments", [["reap"], ["run", "true"]], ids=["reap", "run"])
def test_lease_left_open_by_killed_wrapper_is_reaped(old, new, arguments):
    running_tree, orphaned_tree = old.start_session(), old.start_session()
    orphaned_tree.kill_owner_and_wrapper()
    assert new.run_json("verify", orphaned_tree.lease_id)["verdict"] == "orphaned"
    new(*arguments, check=True)
    assert orphaned_tree.wait_for_keeper_exit()
    assert running_tree.is_unsignalled()
    wait_until(lambda: new.get_rows_by_id()[orphaned_tree.lease_id]["endedAt"])
    row = new.get_rows_by_id()[orphaned_tree.lease_id]
    assert select_values(row, "state", "cause") == ("closed", "reaped")


@pytest.mark.parametrize("trigger", ["close", "close with keeper stopped", "owner killed"])
@pytest.mark.parametrize("entry_point", ["run", pytest.param("wrap", marks=pytest.mark.slow)])
def test_open_lease_is_verified_and_closed(old, new, entry_point, trigger):
    prefix = [old.create_executable("--grace", "0.1")] if entry_point == "wrap" else None
    tree = old.start_session(prefix)
    assert [outcome["action"] for outcome in new.run_json("reap")] == ["skipped"]
    row = new.run_json("verify", tree.lease_id)
    assert row["verdict"] == "running"
    expected_pids = {process.pid for process in (tree.front, tree.keeper, *tree.members)}
    assert {process["pid"] for process in row["processes"]} == expected_pids
    assert tree.is_unsignalled()

    if trigger == "close with keeper stopped":
        tree.keeper.stop()
    if trigger == "owner killed":
        tree.owner.kill()
    else:
        assert new.run_json("close", tree.lease_id)[0]["action"] == "ended"
    assert tree.wait_for_keeper_exit()
    assert [member.signals for member in tree.members] == [["SIGTERM"], ["SIGTERM"]]
    assert new.get_rows_by_id()[tree.lease_id]["state"] == "closed"


def assert_same_runtime_and_policy(release, row, options):
    """Compare the lease in `row` with one that `release` creates for `run OPTIONS`."""
    expected_row = release.launch_and_get_row(release.executable, "run", *options, "--")
    keys = "wrapperPath", "state", "exitStatus", "grace", "spare"
    assert select_values(row, *keys) == select_values(expected_row, *keys)
    policy = release.get_lease(row["leaseId"]).policy
    assert policy == release.get_lease(expected_row["leaseId"]).policy


@pytest.mark.parametrize("has_options", [False, True], ids=["defaults", "options"])
def test_reap_rewrites_old_executable_with_same_options(old, new, custom_options, has_options):
    options = (*custom_options, "--session", "k") if has_options else ()
    executable = old.create_executable(*options)
    old_row = new.launch_and_get_row(executable)
    assert select_values(old_row, "state", "exitStatus") == ("closed", 0)
    new.run_json("reap")
    shutil.rmtree(Path(old.executable).parents[1])
    new_row = new.launch_and_get_row(executable)
    assert new_row["wrapperPath"] != old_row["wrapperPath"]
    assert (new_row["sessionKey"] == "k") == has_options
    assert_same_runtime_and_policy(new, new_row, options)


def test_old_executable_updates_itself_after_in_place_upgrade(old, custom_options):
    executable = old.create_executable(*custom_options)
    old_path = old.launch_and_get_row(executable)["wrapperPath"]
    tree = old.start_session()
    install_packages(Path(old.executable).parents[1], REPOSITORY_ROOT)
    upgraded = old

    # An executable of format 1 starts its update in the background.
    wait_until(lambda: upgraded.launch_and_get_row(executable)["wrapperPath"] != old_path)
    assert_same_runtime_and_policy(
        upgraded, upgraded.launch_and_get_row(executable), custom_options
    )
    upgraded.run_json("reap")
    assert tree.is_unsignalled()
    assert upgraded.run_json("close", tree.lease_id)[0]["action"] == "ended"
    assert tree.wait_for_keeper_exit()
    assert {row["state"] for row in upgraded.get_rows_by_id().values()} == {"closed"}
