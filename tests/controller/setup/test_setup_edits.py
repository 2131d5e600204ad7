"""`setup` and `--undo` on settings that the user has edited since, or keeps in unusual ways."""

import json
import os
import shutil

import pytest

from support import LEASH


def write_entry(home, source, client="jetbrains", name="a"):
    return home.write_file(client, f'{{"agent_servers": {{"{name}": {source}}}}}')


def edit_settings(home, client, old, new):
    text = home.read_text(client)
    assert old in text
    home.write_file(client, text.replace(old, new))


def test_diff_masks_secrets_in_arguments(home):
    args = ["--api-key", "SEC1", "--token=SEC2", "-c", "x.api_key=SEC3", "--auth", "SEC4", "-v"]
    write_entry(home, json.dumps({"command": "a", "args": args, "env": {"K": "SEC4"}}))
    output = home.run_setup("--dry-run")
    assert "SEC" not in output and '"-v"' in output


@pytest.mark.parametrize("arguments", ['[\n// "--yolo",\n]', '[\n// note\n"x"]'])
def test_comment_in_the_arguments_survives_an_edit_and_an_undo(home, arguments):
    comment = arguments.splitlines()[1]
    write_entry(home, f'{{"command": "a", "args": {arguments}}}')
    home.run_setup("--yes")
    edit_settings(home, "jetbrains", '"x"]' if '"x"' in arguments else "\n]", "\n" + '"y"]')
    if '"x"' not in arguments:
        edit_settings(home, "jetbrains", '"--", "a"', '"--", "a",')
    home.run_setup("--undo", "--yes")
    text = home.read_text("jetbrains")
    assert comment in text and '"y"' in text and "proxy" not in text


def test_undo_keeps_only_the_users_variables(home):
    write_entry(home, '{"type": "registry"}', "zed", "claude-acp")
    home.run_setup("--yes")
    edit_settings(home, "zed", '"ANTHROPIC_API_KEY"', '"NAME": "value", "ANTHROPIC_API_KEY"')
    home.run_setup("--undo", "--yes")
    entry = json.loads(home.read_text("zed"))["agent_servers"]["claude-acp"]
    assert entry == {"type": "registry", "env": {"NAME": "value"}}


def test_moved_executable_is_repaired_in_an_edited_entry(home):
    write_entry(home, '{"command": "/moved/acp-leash", "args": ["proxy", "--", "a", "-v"]}')
    home.run_setup("--yes")
    entry = json.loads(home.read_text("jetbrains"))["agent_servers"]["a"]
    assert entry == {"command": LEASH, "args": ["proxy", "--", "a", "-v"]}


def test_entry_that_stays_stale_fails_the_command(home):
    home.write_file("acpx", {"agents": {"a": {"argv": ["/opt/gemini", "--acp"]}}})
    home.run_setup("--yes")
    shutil.rmtree(home.path / ".local/state/acp-leash")
    assert "acp-leash wrap" in home.run_setup("--yes", status=1)


def test_file_with_a_hard_link_is_refused(home):
    path = write_entry(home, '{"command": "a"}')
    (home.path / "dotfile").hardlink_to(path)
    assert "hard link" in home.run_setup("--yes", status=125)
    assert "proxy" not in path.read_text()


@pytest.mark.skipif(os.geteuid() != 0, reason="changing a file's owner requires root")
def test_file_keeps_its_owner(home):
    os.chown(path := write_entry(home, '{"command": "a"}'), 1234, 1234)
    home.run_setup("--yes")
    assert "proxy" in path.read_text() and path.stat().st_uid == 1234
