"""`setup` and the manual's recipes, with the real acpx and adapters, change only the prefix."""

import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pexpect
import pytest

from support import (
    IN_PRIVATE_NAMESPACES,
    LEASH,
    REPOSITORY_ROOT,
    TIMEOUT_SECONDS,
    build_agent_command,
)
from support.acp_client import create_session
from support.client_home import CLAUDE_PACKAGE, ZED_REGISTRY, ClientHome
from support.leash import Leash
from support.mock_model import CLAUDE, CODEX, build_prompt, serve_mock_model
from support.processes import list_pids, wait_until
from support.skipping import skip_unavailable

pytestmark = pytest.mark.private

CLIENTS_PAGE = REPOSITORY_ROOT / "docs/clients.md"
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
LATEST_MODULES = REPOSITORY_ROOT / ".tools/node_modules"
PINNED_MODULES = REPOSITORY_ROOT / ".tools/acpx-pinned/node_modules"
ACPX_LIMIT_OPTIONS = ["--allowed-tools", "read,grep", "--max-turns", "5"]


@pytest.fixture
def home(tmp_path):
    """npx searches the `node_modules` of this working directory before the registry."""
    path = tmp_path / "my home"
    return ClientHome(path, path / "node_modules/.bin", os.path.dirname(LEASH), os.environ["PATH"])


@pytest.fixture
def leash(home, process_monitor):
    return Leash(home.path / ".local/state/acp-leash", process_monitor)


@pytest.fixture
def mock_model(home):
    """Both agents keep their default permissions."""
    with ExitStack() as stack:
        if IN_PRIVATE_NAMESPACES:
            env = stack.enter_context(serve_mock_model(home.path, {"permissions": {}}))
            del env["ACP_LEASH_STATE_DIR"], env["INITIAL_AGENT_MODE"]
            home.env = env | home.env
        yield


def read_version(modules, package=CLAUDE_PACKAGE):
    if not (manifest := modules / package / "package.json").exists():
        skip_unavailable(f"{manifest} is missing; scripts/tools installs it")
    return json.loads(manifest.read_text())["version"]


def list_leased_programs(leash):
    return [entry["program"] for entry in leash.run_json("ps", "--all")]


def run_write_under_deny_all(home, agent, *agent_arguments):
    """Have the real `agent` write a file under `acpx --deny-all`, and return what happened."""
    target = home.path / "written.txt"
    target.unlink(missing_ok=True)
    escalation = {"sandbox_permissions": "require_escalated", "justification": "a test"}
    call = CODEX.build_shell_call(f"touch '{target}'", **escalation)
    if agent is CLAUDE:
        call = {"name": "Write", "input": {"file_path": str(target), "content": "text"}}
    options = ["--deny-all", "--format", "json", *agent_arguments]
    output = home.run("acpx", *options, "exec", build_prompt(call), status=None)
    messages = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    results = {key: value for x in messages for key, value in (x.get("result") or {}).items()}
    assert "stopReason" in results, output
    methods = [message.get("method") for message in messages]
    return {
        "version": results["agentInfo"]["version"],
        "mode": results["modes"]["currentModeId"],
        "session_params": messages[methods.index("session/new")]["params"],
        "request_count": methods.count("session/request_permission"),
        "is_written": target.exists(),
    }


@pytest.mark.needs("acpx")
@pytest.mark.usefixtures("mock_model")
@pytest.mark.parametrize(
    ("name", "agent"), [("claude", CLAUDE), ("codex", CODEX)], ids=["claude", "codex"]
)
def test_plain_acpx_is_leased_and_otherwise_unchanged_after_setup(leash, home, name, agent):
    """acpx runs the adapters beside it. Those on PATH include a later Claude."""
    pinned_version = read_version(PINNED_MODULES)
    (home.path / "bin/acpx").symlink_to(PINNED_MODULES / ".bin/acpx")
    before = run_write_under_deny_all(home, agent, name)
    assert not before["is_written"]
    if agent is CLAUDE:  # by default, Codex has its model review a request
        assert (before["version"], before["request_count"]) == (pinned_version, 1)
    assert list_leased_programs(leash) == []
    home.run_setup("--yes")
    assert run_write_under_deny_all(home, agent, name) == before
    assert list_leased_programs(leash) == ["node"]
    home.run_setup("--undo", "--yes")
    assert not (home.path / ".acpx/config.json").exists()


@pytest.mark.needs("acpx", "npx")
@pytest.mark.usefixtures("mock_model")
def test_setup_and_the_manual_keep_the_pins_of_an_acpx_without_adapters(leash, home):
    directory = home.path / "global/node_modules"
    directory.mkdir(parents=True)
    for path in PINNED_MODULES.iterdir():
        if path.name not in ("acpx", "@agentclientprotocol"):
            (directory / path.name).symlink_to(path)
    (PINNED_MODULES / "acpx").copy_into(directory, preserve_metadata=True)
    (sdk := directory / "@agentclientprotocol/sdk").parent.mkdir()
    sdk.symlink_to(PINNED_MODULES / "@agentclientprotocol/sdk")
    (home.path / "bin/acpx").symlink_to(directory / "acpx/dist/cli.js")
    pattern = r"(?m)^agent: (.*)"
    pins = {x: re.findall(pattern, home.run("acpx", x, "status"))[0] for x in ("claude", "codex")}

    home.run_setup("--yes")
    entries = json.loads(home.read_text("acpx"))["agents"]
    for name, command in pins.items():
        assert entries[name] == {"argv": [LEASH, "run", "--", *command.split()]}
    text = "".join(page.read_text() for page in PAGES)
    recipes = set(re.findall(r'acpx --agent "(.*?@agentclientprotocol/.*?)"', text))
    assert recipes and recipes <= {f"acp-leash run -- {command}" for command in pins.values()}

    (home.path / "project").mkdir()
    (home.path / "project/node_modules").symlink_to(PINNED_MODULES)
    result = run_write_under_deny_all(home, CLAUDE, "--cwd", home.path / "project", "claude")
    assert result["version"] == read_version(PINNED_MODULES)
    assert (result["request_count"], result["is_written"]) == (1, False)
    claude_options = result["session_params"]["_meta"]["claudeCode"]["options"]
    assert claude_options["settingSources"] == ["project", "local"]  # acpx recognised Claude
    assert list_leased_programs(leash) == ["npx"]


@pytest.mark.needs("acpx", "npx")
@pytest.mark.usefixtures("mock_model")
def test_deny_all_does_not_block_a_write_by_the_unpinned_adapter(home):
    """The control for the tests above, and the reason that the manual gives for the pin."""
    (home.path / "node_modules").symlink_to(LATEST_MODULES)
    command = f"acp-leash run -- npx -y {CLAUDE_PACKAGE}"
    result = run_write_under_deny_all(home, CLAUDE, "--agent", command)
    assert (result["request_count"], result["is_written"]) == (0, True)


def test_no_recipe_runs_an_adapter_package_without_a_version():
    pattern = r"npx.*@agentclientprotocol/[\w-]++(?!@).*"
    assert [line for page in PAGES for line in re.findall(pattern, page.read_text())] == []


@pytest.mark.needs("acpx")
def test_qoder_receives_its_limit_options_after_setup_but_not_behind_a_prefix(leash, home):
    script = f'echo "$@" > ~/arguments; exec {shlex.join(build_agent_command())}'
    home.install_program("qodercli", script)
    home.run_setup("--yes")
    assert "hello" in home.run("acpx", *ACPX_LIMIT_OPTIONS, "qoder", "exec", "hello")
    expected = "--acp --max-turns=5 --allowed-tools=READ,GREP\n"
    assert (home.path / "arguments").read_text() == expected
    assert list_leased_programs(leash) == ["qodercli"]
    command = "acp-leash run -- qodercli --acp"
    home.run("acpx", "--agent", command, *ACPX_LIMIT_OPTIONS, "exec", "hello")
    assert (home.path / "arguments").read_text() == "--acp\n"


def start_adapter(home, command, env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=env, cwd=home.path, text=True, **pipes)


@pytest.mark.needs("npx", "claude-agent-acp")
@pytest.mark.usefixtures("mock_model")
@pytest.mark.parametrize("editor", ["zed", "jetbrains"])
def test_editor_entry_starts_the_real_claude(leash, home, editor):
    """Zed starts it through a shell, and has a copy of its own. acp-leash is not on PATH."""
    package = f"{CLAUDE_PACKAGE}@{read_version(LATEST_MODULES)}"
    home.write_zed_registry({"claude-acp": {"npx": {"package": package}}})
    manifest = home.write_file(f"{ZED_REGISTRY}/npx/claude-acp/package.json", {})
    manifest.with_name("node_modules").symlink_to(LATEST_MODULES)
    entry = {"type": "registry"} if editor == "zed" else {"command": CLAUDE.program}
    home.write_file(editor, {"agent_servers": {"claude-acp": entry}})
    home.run_setup(editor, "--yes")

    entry = json.loads(home.read_text(editor))["agent_servers"]["claude-acp"]
    path = ":".join(x for x in home.env["PATH"].split(":") if x != os.path.dirname(LEASH))
    env = home.env | {"PATH": path, "ANTHROPIC_API_KEY": "exported"} | entry.get("env", {})
    command, baseline_pids = [entry["command"], *entry["args"]], list_pids()
    if editor == "zed":
        command = ["sh", "-c", f"exec {shlex.join(command)}"]
    with start_adapter(home, command, env) as proxy:
        create_session(proxy, home.path)
        [lease] = leash.run_json("ps")
        claude_pid = min(x["pid"] for x in lease["processes"] if x["name"] == "claude")
        environment = Path(f"/proc/{claude_pid}/environ").read_bytes()
        assert (b"ANTHROPIC_API_KEY=exported" in environment) == (editor == "jetbrains")
        proxy.kill()
    assert wait_until(lambda: list_pids() <= baseline_pids)


@pytest.mark.needs(CLAUDE.program, CODEX.program)
@pytest.mark.usefixtures("mock_model")
def test_commands_of_the_other_editors_start_the_real_adapters(leash, home):
    lines = re.findall(r'"acp-leash".*', CLIENTS_PAGE.read_text())
    commands = sorted({tuple(re.findall(r'"(.*?)"', line)) for line in lines})
    assert (len(lines), len(commands)) == (4, 2)
    for command in commands:
        with start_adapter(home, command, home.env) as proxy:
            create_session(proxy, home.path)
    assert sorted(list_leased_programs(leash)) == [CLAUDE.program, CODEX.program]


@pytest.mark.needs("codex")
@pytest.mark.usefixtures("mock_model")
@pytest.mark.parametrize(
    ("agent", "command"),
    [
        (CLAUDE, "claude --allowedTools=Bash -p"),
        (CODEX, "codex exec --skip-git-repo-check --sandbox danger-full-access"),
    ],
    ids=["claude", "codex"],
)
def test_alias_in_a_terminal_terminates_what_the_agent_leaves(leash, home, agent, command):
    [claude] = LATEST_MODULES.glob("@anthropic-ai/claude-agent-sdk-*/claude")
    (home.path / "bin/claude").symlink_to(claude)
    aliases = re.findall(r"(?m)^alias .*", CLIENTS_PAGE.read_text())
    prompt = build_prompt(agent.build_shell_call("setsid -f sleep 1000 >/dev/null 2>&1"))
    script = "\n".join(["shopt -s expand_aliases", *aliases, f"{command} {shlex.quote(prompt)}"])
    options = {"env": home.env, "cwd": home.path, "timeout": TIMEOUT_SECONDS * 3}
    baseline_pids = list_pids()
    with pexpect.spawn("bash", ["-c", script], **options) as terminal:
        assert b"DONE" in terminal.read()
    assert wait_until(lambda: list_pids() <= baseline_pids)
    [lease] = leash.run_json("log")
    assert [x["fate"] for x in lease["fates"] if x["name"] == "sleep"] == ["ended"]
