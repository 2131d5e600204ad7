"""The sentence that tells an agent about `acp-leash spare`."""

from .files import FileChange, get_environment_path

INSTRUCTION = (
    "If I ask for a process to keep running after this session, "
    "start it with `acp-leash spare --detach -- COMMAND`, outside any sandbox."
)
INSTRUCTION_FILES = (  # the variable that moves the directory, its default, and the file
    ("CLAUDE_CONFIG_DIR", "~/.claude", "CLAUDE.md"),
    ("CODEX_HOME", "~/.codex", "AGENTS.md"),
)


def plan_instructions(state_path: str, undo: bool) -> list[FileChange]:
    """Return a change for each agent that has its directory. One file may be linked from both."""
    paths = [get_environment_path(*directory) / name for *directory, name in INSTRUCTION_FILES]
    unique_paths = dict.fromkeys(path.resolve() for path in paths if path.parent.is_dir())
    changes = [FileChange(path, state_path) for path in unique_paths]
    for change in changes:
        (_remove_instruction if undo else _add_instruction)(change)
    return [change for change in changes if change.diff]


def _add_instruction(change: FileChange) -> None:
    text = change.old_text or ""
    if "acp-leash spare" in text:
        return
    line_break = "\r\n" if "\r\n" in text else "\n"
    if text and not text.endswith("\n"):
        addition = line_break * 2 + INSTRUCTION  # its removal then joins no two lines
    else:
        addition = line_break * bool(text) + INSTRUCTION + line_break
    change.record = {"addition": addition, "is_created": change.old_text is None}
    change.new_text, change.diff = text + addition, [f"+ {INSTRUCTION}"]


def _remove_instruction(change: FileChange) -> None:
    if change.record and change.old_text and INSTRUCTION in change.old_text:
        text = change.old_text.replace(change.record["addition"], "").replace(INSTRUCTION, "")
        change.new_text = None if change.record["is_created"] and not text else text
        change.record, change.diff = {}, [f"- {INSTRUCTION}"]
