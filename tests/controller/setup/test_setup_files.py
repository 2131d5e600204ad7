"""`setup` changes only its entries in settings as people keep them, and `--undo` restores them."""

import json
import os
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leash_controller.setup.document import Document
from leash_controller.setup.instructions import INSTRUCTION
from support import LEASH, TIMEOUT_SECONDS
from support.client_home import CLAUDE_PACKAGE, SETTINGS_PATHS

SECRET = "sk-do-not-print"
BEFORE = """\
// Zed settings
{
  "theme": "Café", /* "agent_servers": {} */
  "agent_servers": { // agents
    "claude-acp": {
      "type": "registry", // from the registry
      "default_mode": "plan",
    },
    "mine": {
      "command": "./my agent",
      "args": [
        "--acp", // required
      ],
      "env": {"KEY": "SECRET"},
    },
  },
}
""".replace("SECRET", SECRET)
AFTER = """\
// Zed settings
{
  "theme": "Café", /* "agent_servers": {} */
  "agent_servers": { // agents
    "claude-acp": {
      "env": {
        "ANTHROPIC_API_KEY": ""
      },
      "command": "LEASH",
      "args": ["proxy", "--", "npx", "-y", "@agentclientprotocol/claude-agent-acp@1.2.3"],
      "type": "custom", // from the registry
      "default_mode": "plan",
    },
    "mine": {
      "command": "LEASH",
      "args": [
        "proxy", "--", "./my agent",
        "--acp", // required
      ],
      "env": {"KEY": "SECRET"},
    },
  },
}
""".replace("SECRET", SECRET).replace("LEASH", LEASH)
STYLES = {
    "spaces": lambda text: text,
    "tabs": lambda text: text.replace("  ", "\t"),
    "four spaces": lambda text: text.replace("  ", "    "),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte order mark": lambda text: f"\ufeff{text}",
    "no final newline": str.rstrip,
}
JETBRAINS_SETTINGS = {"agent_servers": {"a": {"command": "agent", "env": {"KEY": SECRET}}}}


@pytest.mark.parametrize("style", STYLES)
def test_only_entries_change_once_and_undo_restores_the_bytes(home, style):
    home.write_file("zed", STYLES[style](BEFORE))
    output = home.run_setup("--yes")
    assert home.read_text("zed") == STYLES[style](AFTER)
    files = home.read_files()
    assert "Nothing to change" in home.run_setup("--yes")
    assert home.read_files() == files
    output += home.run_setup("--undo", "--yes")
    assert home.read_text("zed") == STYLES[style](BEFORE)
    assert SECRET not in output
    assert "Nothing to undo" in home.run_setup("--undo", "--yes")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\ufeff",
        "// nothing",
        "{}\n",
        "{ }",
        "{\r\n}",
        "{plugins: null}",
        "{plugins:{allow:[]}}",
    ],
)
def test_missing_parents_are_created_and_removed(home, text):
    home.write_file("openclaw", text)
    home.run_setup("--yes")
    path = ("plugins", "entries", "acpx", "config", "agents")
    expected = {"claude": {"command": f"{LEASH} run -- npx -y {CLAUDE_PACKAGE}@0.9.0"}}
    assert Document(home.read_text("openclaw")).get_value(path) == expected
    home.run_setup("--undo", "--yes")
    assert home.read_text("openclaw") == text


def test_editor_without_a_settings_file_gets_none(home):
    (home.path / ".jetbrains").mkdir()
    files = home.read_files()
    assert "no agents" in home.run_setup("--yes")
    assert home.read_files() == files


def test_undo_keeps_later_edits_beside_and_inside_entries(home):
    def edit(text):
        text = text.replace("Café", "Dark").replace('"plan",', '"auto", // mine')
        return text.replace(SECRET, "rotated").replace(' "mine"', ' "new": {}, // x\n    "mine"')

    home.write_file("zed", BEFORE)
    home.run_setup("--yes")
    home.write_file("zed", edit(AFTER))
    assert "Nothing to change" in home.run_setup("--yes")
    home.run_setup("--undo", "--yes")
    assert home.read_text("zed") == edit(BEFORE)


def test_undo_removes_only_the_prefix_of_an_edited_command(home):
    home.write_file("zed", BEFORE)
    home.run_setup("--yes")
    edited = AFTER.replace('"--", "/opt', '"--linger", "5", "--", "/opt').replace("--acp", "-v")
    home.write_file("zed", edited)
    assert "Nothing to change" in home.run_setup("--yes")
    home.run_setup("--undo", "--yes")
    assert home.read_text("zed") == BEFORE.replace("--acp", "-v")


def test_undo_after_reformatting_restores_the_values(home):
    home.write_file("openclaw", {"gateway": {}})
    home.write_file("zed", BEFORE)
    home.run_setup("--yes")
    for client in ("openclaw", "zed"):
        home.write_file(client, json.dumps(Document(home.read_text(client)).get_value(), indent=3))
    assert "Nothing to change" in home.run_setup("--yes")
    home.run_setup("--undo", "--yes")
    assert json.loads(home.read_text("openclaw")) == {"gateway": {}}
    assert json.loads(home.read_text("zed")) == Document(BEFORE).get_value()


def test_write_replaces_the_target_of_a_link_and_keeps_its_mode(home):
    target = home.write_file("dot files/zed.json", BEFORE)
    target.chmod(0o664)
    (link := home.path / SETTINGS_PATHS["zed"]).parent.mkdir(parents=True)
    link.symlink_to("../../dot files/zed.json")
    with target.open() as earlier_reader:
        home.run_setup("--yes")
        assert earlier_reader.read() == BEFORE  # it was renamed over, not rewritten
    assert link.is_symlink() and target.read_text() == AFTER
    assert (target.stat().st_mode & 0o777, os.listdir(target.parent)) == (0o664, ["zed.json"])


@pytest.mark.parametrize(
    ("client", "text", "expected"),
    [
        ("zed", '{\r\n"a": 1\r\n"b": 2}', "line 3: Expected comma"),
        ("zed", '{"a": 1,\n"a": 2}', "line 2: Duplicate key"),
        ("openclaw", "{\n/* open", "line 2: Unterminated block comment"),
        ("openclaw", "[]", "not an object"),
        ("zed", '{"agent_servers": ["a"]}', "agent_servers is not an object"),
        ("acpx", "{\n// a comment\n}", "line 2: .*acpx takes no comment"),
        ("acpx", "\ufeff{}", "line 1: .*byte order mark"),
    ],
)
def test_invalid_file_is_named_and_nothing_is_written(home, client, text, expected):
    home.write_file("jetbrains", JETBRAINS_SETTINGS)
    path, files = home.write_file(client, text), home.read_files()
    assert re.search(f"{re.escape(str(path))}.*{expected}", home.run_setup("--yes", status=125))
    assert home.read_files() == files


def test_diff_has_no_secret_from_the_same_line_or_an_argument(home):
    entry = {"command": "env", "args": [f"TOKEN={SECRET}", "a"], "env": {"KEY": SECRET}}
    home.write_file("jetbrains", {"agent_servers": {"\x1b[31m": entry}})
    home.write_file("acpx", {"agents": {"a": {"command": f"env TOKEN='a {SECRET}' a"}}})
    output = home.run_setup("--yes") + home.run_setup("--undo", "--yes")
    assert '"TOKEN=…", "a"]' in output and SECRET not in output and "\x1b" not in output


@pytest.mark.parametrize(
    ("arguments", "answer", "status"),
    [(["--dry-run", "--yes"], "", 0), ([], "n\n", 1), ([], "", 1)],
)
def test_nothing_is_written_without_consent(home, arguments, answer, status):
    home.write_file("acpx", {"agents": {"gemini": {"argv": ["gemini", "--acp"]}}})
    home.write_file(".claude/CLAUDE.md", "")
    files = home.read_files()
    assert "+ argv" in home.run_setup(*arguments, input=answer, status=status)
    assert home.read_files() == files


def test_edit_made_during_the_question_is_not_overwritten(home):
    home.write_file("zed", BEFORE)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([LEASH, "setup"], env=home.env, text=True, **pipes) as setup:
        assert "zed" in setup.stdout.readline()
        home.write_file("zed", "{}")
        assert "has changed since" in setup.communicate("y\n", TIMEOUT_SECONDS)[1]
    assert (setup.returncode, home.read_text("zed")) == (125, "{}")


@pytest.mark.parametrize("text", [None, "", "# Mine\n", "# Mine", "# Mine\r\n"])
def test_instruction_is_added_once_to_a_shared_file_and_removed(home, text):
    path = home.write_file(".claude/CLAUDE.md", text or "")
    home.write_file(".codex/config.toml", "").with_name("AGENTS.md").symlink_to(path)
    if text is None:
        path.unlink()
    home.run_setup("--yes")
    home.run_setup("--yes")
    assert path.read_text().splitlines() == [*(["# Mine", ""] if text else []), INSTRUCTION]
    home.run_setup("--undo", "--yes")
    assert (path.read_bytes().decode() if path.exists() else None) == text


def test_instruction_is_a_separate_question(home):
    home.write_file("zed", BEFORE)
    path = home.write_file(".claude/CLAUDE.md", "# Mine\n")
    home.run_setup(input="y\nn\n")
    assert (home.read_text("zed"), path.read_text()) == (AFTER, "# Mine\n")


KEYS = st.sampled_from(["a", "b", "c", "//", "é\n"])
OBJECTS = st.dictionaries(
    KEYS,
    st.recursive(
        st.none() | KEYS, lambda x: st.lists(x, max_size=3) | st.dictionaries(KEYS, x), max_leaves=6
    ),
)


@given(OBJECTS, OBJECTS, st.sampled_from(["", " ", "\n", " // c\n", " /* c */ "]), st.booleans())
def test_any_edit_yields_the_value_and_keeps_strict_json_strict(old, new, gap, is_indented):
    text = json.dumps({"x": old}, indent=1 if is_indented else None)
    document = Document(re.sub(r"[\[{,]", lambda match: match[0] + gap, text))
    edited = document.set_value(("x",), new)
    assert (json.loads(edited.text) if "/" not in gap else edited.get_value()) == {"x": new}
