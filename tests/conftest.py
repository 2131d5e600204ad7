"""Markers, platform selection, and the fixtures that all directories share."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from support import (
    IN_PRIVATE_NAMESPACES,
    MACOS,
    NAMESPACE_VARIABLE,
    REPOSITORY_ROOT,
    TIMEOUT_SECONDS,
    WINDOWS,
)
from support.hypothesis_profile import load_deterministic_profile
from support.leash import Leash
from support.namespaces import INIT_COMMAND, UNSHARE_COMMAND, can_create_namespaces
from support.processes import ProcessMonitor
from support.skipping import skip_unavailable

if not WINDOWS:
    from support.machine import Machine
    from support.run_lock import hold_run_lock

TESTS_DIRECTORY = Path(__file__).parent
WINDOWS_ONLY_DIRECTORY = TESTS_DIRECTORY / "process/system/windows"
# Windows collects only the modules directly in these directories; others import POSIX-only modules.
WINDOWS_DIRECTORIES = {
    TESTS_DIRECTORY,
    TESTS_DIRECTORY / "controller",
    TESTS_DIRECTORY / "controller/acp",
    TESTS_DIRECTORY / "controller/proxy/portable",
    TESTS_DIRECTORY / "controller/reaping/verification",
    TESTS_DIRECTORY / "controller/serve",
    TESTS_DIRECTORY / "controller/sessions",
    TESTS_DIRECTORY / "controller/storage",
    TESTS_DIRECTORY / "process/model",
    WINDOWS_ONLY_DIRECTORY,
}
TOOL_DIRECTORIES = [f"{REPOSITORY_ROOT}/.tools/{x}" for x in ("node/bin", "node_modules/.bin")]


def pytest_configure():
    if not IN_PRIVATE_NAMESPACES:
        os.environ["PATH"] = os.pathsep.join((*TOOL_DIRECTORIES, os.environ["PATH"]))
        load_deterministic_profile()


def pytest_ignore_collect(collection_path):
    if not WINDOWS:
        return collection_path == WINDOWS_ONLY_DIRECTORY or None
    if collection_path.is_dir():
        return not any(each.is_relative_to(collection_path) for each in WINDOWS_DIRECTORIES) or None
    return collection_path.parent not in WINDOWS_DIRECTORIES or None


@pytest.hookimpl(tryfirst=True)  # `slow` must be set before `-m` is evaluated.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("needs") or "machine" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if reason := get_platform_skip_reason(item):
            item.add_marker(pytest.mark.skip(reason=reason))


def get_platform_skip_reason(item):
    """Return why `item` cannot run on this platform, or None if it can."""
    if WINDOWS and (marker := item.get_closest_marker("posix_only")):
        return marker.args[0]
    if not MACOS:
        return None
    is_model = sys.platform == "linux"
    for marker in item.iter_markers("linux_only"):
        if not (is_model and marker.kwargs.get("runs_on_model")):
            return marker.args[0]
    if "machine" in item.fixturenames:
        return "starts daemons that only a subreaper can track"
    if item.get_closest_marker("private") and not is_model:
        return "needs Linux namespaces"
    return None


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, so the test's timeout excludes the wait
def pytest_runtest_protocol(item):
    if WINDOWS or not hasattr(item.config, "workerinput"):  # only xdist workers run concurrently
        return (yield)
    run_directory = Path(item.config.option.basetemp).parent
    with hold_run_lock(run_directory, is_exclusive=bool(item.get_closest_marker("exclusive"))):
        return (yield)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for executable in marker.args:
            if not shutil.which(executable):
                skip_unavailable(f"{executable} is not on PATH; scripts/tools installs it")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if IN_PRIVATE_NAMESPACES or not pyfuncitem.get_closest_marker("private"):
        return None
    if not can_create_namespaces():
        skip_unavailable("creating PID, mount and network namespaces requires root")
    run_in_private_namespaces(pyfuncitem)
    return True


def run_in_private_namespaces(item):
    """Run `item` in a second pytest process in new namespaces, and propagate its outcome."""
    # A short name keeps Unix socket paths below tmp_path within the 108-byte limit.
    directory = item.funcargs["tmp_path_factory"].mktemp("ns")
    pytest_command = [
        *(sys.executable, "-m", "pytest", "-q", item.nodeid),
        *("--disable-plugin-autoload", "-p", "asyncio", "-p", "timeout", "-p", "no:cacheprovider"),
        *("--color=no", f"--basetemp={directory}/t"),
    ]
    env_command = ["env", "--default-signal", "--unset=PYTEST_ADDOPTS", f"{NAMESPACE_VARIABLE}=1"]
    marker = item.get_closest_marker("timeout")
    result = subprocess.run(
        [*UNSHARE_COMMAND, *INIT_COMMAND, *env_command, *pytest_command],
        cwd=item.config.rootpath,
        capture_output=True,
        text=True,
        timeout=marker.args[0] if marker else TIMEOUT_SECONDS * 5,
    )
    # The outcome comes from stdout: a test may mount over any directory that could hold a report.
    if skipped := re.search(r"^SKIPPED \[1\] \S+ (.*)", result.stdout, re.MULTILINE):
        pytest.skip(skipped[1])
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr


@pytest.fixture(autouse=True)
def _isolate_user_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("ACP_LEASH_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in ("CLAUDE_CODE_SESSION_ID", "CODEX_THREAD_ID"):  # if an agent runs the tests
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def process_monitor():
    with ProcessMonitor() as process_monitor:
        yield process_monitor


@pytest.fixture
def machine(tmp_path):
    """A `Machine`, for `private` tests. None in the outer pytest process, which does not use it."""
    with Machine(tmp_path) if IN_PRIVATE_NAMESPACES else nullcontext() as machine:
        yield machine


@pytest.fixture
def leash(tmp_path, process_monitor):
    return Leash(tmp_path / "state", process_monitor)


@pytest.fixture(params=["portable"] if MACOS else ["linux", "portable"])
def leash_per_backend(request, tmp_path, process_monitor):
    """Like `leash`, but parametrized over the available backends."""
    return Leash(tmp_path / "state", process_monitor, request.param)
