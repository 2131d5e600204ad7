"""What `setup` makes of each kind of entry, and what `doctor` reports about it."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from leash_controller.setup.clients import CLIENTS
from leash_controller.setup.instructions import INSTRUCTION, INSTRUCTION_FILES
from support import LEASH, REPOSITORY_ROOT
from support.client_home import CLAUDE_PACKAGE, ZED_REGISTRY

RUN, NPX = [LEASH, "run", "--"], ["npx", "-y"]
GATEWAY_CLAUDE = f"{LEASH} run -- npx -y {CLAUDE_PACKAGE}@0.9.0"


def nest_entries(client, entries):
    for key in reversed(CLIENTS[client].agents_path):
        entries = {key: entries}
    return entries


def read_entries(home, client):
    settings = json.loads(home.read_text(client))
    for key in CLIENTS[client].agents_path:
        settings = settings[key]
    return settings


@pytest.mark.parametrize(
    ("client", "entry", "expected"),
    [
        ("acpx", {"argv": ["a b"], "envBlock": []}, {"argv": [*RUN, "a b"], "envBlock": []}),
        ("acpx", {"command": "'a b' \"-c\""}, {"argv": [*RUN, "a b", "-c"]}),
        ("acpx", {"command": "a", "args": ["b c"]}, {"argv": [*RUN, "a", "b c"]}),
        ("jetbrains", {"command": "a b"}, {"command": LEASH, "args": ["proxy", "--", "a b"]}),
        ("jetbrains", {"command": "\ud83d"}, {"command": LEASH, "args": ["proxy", "--", "\ud83d"]}),
        ("jetbrains", {"command": "grok"}, {"command": LEASH, "args": ["proxy", "--", "grok"]}),
        ("openclaw", {"command": "a 'b c'"}, {"command": f"{LEASH} run -- a 'b c'"}),
        ("openclaw", {"command": "a", "args": []}, {"command": LEASH, "args": [*RUN[1:], "a"]}),
        # The Gateway runs its own copy for these.
        ("openclaw", {"command": "claude-agent-acp -v"}, {"command": f"{GATEWAY_CLAUDE} -v"}),
        ("openclaw", {"command": f"npx -y {CLAUDE_PACKAGE}@5"}, {"command": GATEWAY_CLAUDE}),
    ],
)
def test_entry_gets_the_prefix_and_undo_removes_it(home, client, entry, expected):
    text = home.write_file(client, nest_entries(client, {"claude": entry})).read_text()
    home.run_setup(client, "--yes")
    assert read_entries(home, client) == {"claude": expected}
    home.run_setup(client, "--undo", "--yes")
    assert home.read_text(client) == text


@pytest.mark.parametrize(
    ("client", "name", "entry", "reason"),
    [
        ("zed", "other", {"type": "registry"}, "not in Zed's cached registry"),
        ("zed", "native", {"type": "registry"}, "binary"),
        ("zed", "claude-acp", {"type": "registry", "env": {"ANTHROPIC_API_KEY": "k"}}, "override"),
        ("zed", "a", {"type": "extension"}, "no command"),
        ("zed", "a", "text", "no command"),
        ("zed", "a", {"command": "a", "args": "--acp"}, "not an array of strings"),
        ("zed", "a", {"command": "uvx", "args": ["acp-leash", "proxy", "a"]}, "already starts"),
        ("acpx", "a", {"command": r'a "\b"'}, "backslash"),
        ("zed", "a", {"command": "a --acp"}, "shell line"),
        ("jetbrains", "a", {"command": "acp-leash", "args": ["proxy"]}, "already starts"),
        ("acpx", "a", {"command": "a 'b"}, "unterminated quote"),
        ("openclaw", "claude", {"command": "a ${FLAGS}"}, "variable"),
        ("openclaw", "$include", "agents.json5", "$include"),
        ("zed", "a", {"command": "acp-leash", "args": ["run", "--", "a"]}, "a: protected"),
    ],
)
def test_entry_is_left_with_a_reason(home, client, name, entry, reason):
    npx = {"npx": {"package": "a@1"}}
    home.write_zed_registry({"claude-acp": npx, "native": npx | {"binary": {}}})
    home.write_file(client, nest_entries(client, {name: entry}))
    files = home.read_files()
    assert reason in home.run_setup("--yes")
    assert home.read_files() == files


def test_registry_entry_keeps_the_arguments_and_environment_of_its_distribution(home):
    npx = {"package": "a@1.0.0", "args": ["--acp"], "env": {"A": "registry", "B": "registry"}}
    home.write_zed_registry({"a": {"npx": npx}})
    (prefix := home.path / ZED_REGISTRY / "npx/a").mkdir(parents=True)
    home.write_file("zed", {"agent_servers": {"a": {"type": "registry", "env": {"B": "user"}}}})
    home.run_setup("--yes")
    assert read_entries(home, "zed")["a"] == {
        "type": "custom",
        "command": LEASH,
        "args": ["proxy", "--", *NPX, "--prefix", str(prefix), "a@1.0.0", "--acp"],
        "env": {"A": "registry", "B": "user"},
    }


def test_wrapper_runs_the_program_and_is_not_taken_from_another(home):
    home.install_program("gemini", 'echo "$@ ${OPENCLAW_ACPX_LEASE_ID:+leased}"')
    entries = {"a": {"argv": ["gemini", "--acp"]}, "b": {"argv": ["/opt/gemini", "--acp"]}}
    home.write_file("acpx", {"agents": entries})
    assert "b: not protected: it needs the wrapper" in home.run_setup("--yes")
    wrapper = home.path / ".local/state/acp-leash/wrappers/bin/gemini"
    assert read_entries(home, "acpx") == entries | {"a": {"argv": [str(wrapper), "--acp"]}}
    wrapper.unlink()
    assert f"stale: {wrapper} does not exist" in home.run_setup("--yes")
    assert home.run(wrapper, "--acp") == "--acp leased\n"


def test_doctor_reports_each_state_and_setup_repairs_what_is_stale(home):
    old_leash = home.path / "old/acp-leash"
    old_leash.parent.mkdir()
    shutil.copy(LEASH, old_leash)
    home.write_file("jetbrains", {"agent_servers": {"moved": {"command": "a"}}})
    home.run(old_leash, "setup", "--yes")
    old_leash.unlink()
    home.write_file("zed", zed_text := '{"agent_servers": {"claude-acp": {"type": "registry"}}}')
    home.run_setup("zed", "--yes")
    home.write_zed_registry({"claude-acp": {"npx": {"package": f"{CLAUDE_PACKAGE}@2.0.0"}}})
    home.write_file("acpx", {"agents": {"claude": {"argv": ["a"]}, "codex": {"argv": [*RUN, "a"]}}})
    gateway_text = home.write_file("openclaw", "{acp: {backend: 'acp-leash'}}").read_text()

    home.install_program("acpx", "exit 1")  # hides any that is installed system-wide
    home.env["PATH"] += ":/usr/bin:/bin"
    report = json.loads(home.run(LEASH, "doctor", "--json", status=1))
    pins = f"it pins {CLAUDE_PACKAGE}@1.2.3, and the client now pins 2.0.0"
    assert [tuple(check.values()) for check in report["clients"]] == [
        ("acpx: claude", None, "not protected; run acp-leash setup"),
        ("acpx: codex", True, "protected"),
        ("zed: claude-acp", False, f"stale: {pins}; run acp-leash setup"),
        ("jetbrains: moved", False, f"stale: {old_leash} does not exist; run acp-leash setup"),
        ("openclaw: all agents", True, "protected: acp.backend is acp-leash"),
    ]
    home.run_setup("--yes")
    assert read_entries(home, "jetbrains")["moved"]["command"] == LEASH
    assert read_entries(home, "zed")["claude-acp"]["args"][-1] == f"{CLAUDE_PACKAGE}@2.0.0"
    assert home.read_text("openclaw") == gateway_text
    assert "codex: left as it is" in home.run_setup("--undo", "--yes")
    assert home.read_text("zed") == zed_text


def test_pin_that_the_user_wrote_is_reported_and_kept(home):
    entry = {"command": GATEWAY_CLAUDE.replace("0.9.0", "0.1.0")}
    home.write_file("openclaw", nest_entries("openclaw", {"claude": entry}))
    assert "@0.1.0, and the client now pins 0.9.0" in home.run_setup("--yes")
    assert read_entries(home, "openclaw") == {"claude": entry}


@pytest.mark.parametrize(("name", "message"), [("vim", "unknown client"), ("zed", "not installed")])
def test_named_client_must_exist(home, name, message):
    assert message in home.run_setup(name, status=125)


def test_other_commands_do_not_import_the_parser():
    command = [sys.executable, "-X", "importtime", LEASH, "ps"]
    assert "json5" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_manual_and_help_agree_with_the_table(home):
    page = (REPOSITORY_ROOT / "docs/clients.md").read_text()
    for name in CLIENTS:
        home.write_file(name, "{}")
    paths = dict(
        re.findall(f"(?m)^(\\w+): {re.escape(str(home.path))}(.*)", home.run_setup("--dry-run"))
    )
    rows = [(name, f"~{paths[name]}", client.subcommand) for name, client in CLIENTS.items()]
    assert re.findall(r"(?m)^\| `(\w+)` \| `(.*?)` \| `(\w+)` \|", page) == rows
    table = page.partition("| Program |")[2].partition("\n\n")[0]
    programs = re.findall(r"`(.*?)`", "".join(re.findall(r"(?m)^\|.*?\|", table)))
    assert sorted(programs) == sorted(CLIENTS["acpx"].wrapped_programs)
    assert f"> {INSTRUCTION}\n" in page
    assert all(f"`{directory}/{name}`" in page for _, directory, name in INSTRUCTION_FILES)
    assert CLIENTS.keys() <= set(re.findall(r"\w+", home.run_setup("--help")))
