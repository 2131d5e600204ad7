"""Planning the change to one client's settings file.

The change's record has all that `undo` needs:

- `entries`: by agent, the source of its entry before (null if it had none) and after;
- `parents`: by depth, the source of each enclosing object that was missing (null) or empty;
- `blank`: the text of a file that had no JSON value, or null if it did not exist.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from leash_process import LeashError

from ..acp.fields import get_object
from ..reaping.verify import Check
from ..results import Json
from .clients import Client, UnknownCommandError
from .document import Document, encode_json, is_blank
from .files import FileChange
from .prefix import Prefixer, find_executable

_COMMAND_KEYS = ("argv", "command", "args")
_SECRET_ARGUMENT = re.compile(  # NAME=VALUE, as for `env`; or an option such as --api-key
    r"""(?ix)( [\s"'] \w[\w.]*= | -(?:key|token|secret|password) (?:=|",\s"|\s) ) (\\.|[^"])+"""
)
_PINNED_PACKAGE = re.compile(r"([\w@/.-]+)@([\^~]?\d\S*)")


class SettingsPlan:
    def __init__(self, client: Client, prefixer: Prefixer) -> None:
        self.client, self._prefixer = client, prefixer
        self.change = FileChange(client.get_settings_path(), prefixer.state_path)
        self.changed_names: set[str] = set()
        self._record = self.change.record
        self._sources = self._record.setdefault("entries", {})
        self._document = self._parse_settings()

    def protect_agents(self) -> list[Check]:
        """Return each agent's state before the change: protected, stale (False) or not (None)."""
        client, settings = self.client, self._document.get_value()
        if client.has_leash_backend(settings):
            return [Check("all agents", True, "protected: acp.backend is acp-leash")]
        for depth in range(len(client.agents_path) + 1):
            path = client.agents_path[:depth]
            if not (parent := self._document.get_value(path)):
                sources = self._record.setdefault("parents", {})
                sources.setdefault(str(depth), self._document.get_source(path))
            elif not isinstance(parent, dict):
                raise LeashError(f"{self.change.path}: {'.'.join(path)} is not an object")
            elif "$include" in parent:
                return [Check("all agents", None, "unknown: the settings have an $include")]
        names = list(get_object(settings, *client.agents_path))
        normalized_names = {name.strip().lower() for name in names}
        names += [x for x in client.list_default_agents(settings) if x not in normalized_names]
        checks = [Check(name, *self._protect_agent(name)) for name in names]
        return checks or [Check("no agents", None, "add one in the client, then run setup")]

    def undo(self) -> list[Check]:
        """Return a check for each entry that has a prefix which `setup` has no record of."""
        for name in self._sources:
            if reverted := self._revert_entry(name):
                self._accept(name, reverted)
            elif adapter := self._read_adapter(name):
                self._set_entry(name, self.client.write_command(self._get_entry(name), adapter))
        for depth, source in sorted(self._record.get("parents", {}).items(), reverse=True):
            path = self.client.agents_path[: int(depth)]
            if re.fullmatch(r"\{\s*\}", self._document.get_source(path) or ""):
                self._document = self._document.set_source(path, source)
        self.change.new_text = text = self._document.text
        if "blank" in self._record and text == _append_root(self._record["blank"]):
            self.change.new_text = self._record["blank"]
        self._record.clear()
        names = get_object(self._document.get_value(self.client.agents_path))
        detail = "left as it is: setup has no record of adding its prefix"
        return [Check(name, True, detail) for name in names if self._read_adapter(name)]

    def _parse_settings(self) -> Document:
        text, path, advice = self.change.old_text, self.change.path, ""
        try:
            if text is None or is_blank(text):
                self._record["blank"], text = text, _append_root(text)
            document = Document(text)
            if self.client.is_strict_json:
                advice = f"; {self.client.name} takes no comment, trailing comma or byte order mark"
                json.JSONDecoder().decode(text)
        except json.JSONDecodeError as error:
            raise LeashError(f"{path}, line {error.lineno}: {error.msg}{advice}") from None
        if not isinstance(document.get_value(), dict):
            raise LeashError(f"{path}: the top-level value is not an object")
        return document

    def _protect_agent(self, name: str) -> tuple[bool | None, str]:
        if adapter := self._read_adapter(name):
            return self._refresh_agent(name, adapter)
        try:
            self._add_prefix(name, self._document)
        except UnknownCommandError as error:
            return None, f"not protected: {error}"
        return None, "not protected"

    def _refresh_agent(self, name: str, adapter: list[str]) -> tuple[bool, str]:
        """Derive `setup`'s entry again from the user's, so that it follows the client's pin."""
        client = self.client
        command = client.read_command(self._get_entry(name))
        if original := self._revert_entry(name):
            with suppress(UnknownCommandError):  # the entry still works
                self._add_prefix(name, original)
        for program in (command[0], adapter[0]):
            if os.path.isabs(program) and not os.path.exists(program):
                if Path(program).stem == "acp-leash" and name not in self.changed_names:
                    entry = self._get_entry(name)
                    self._set_entry(
                        name, client.write_command(entry, [find_executable(), *command[1:]])
                    )
                return False, f"stale: {program} does not exist"
        if name in self.changed_names:
            difference = _compare_pins(command, client.read_command(self._get_entry(name)))
            return False, f"stale: {difference or 'a path or an argument has changed'}"
        with suppress(UnknownCommandError):  # the user's own pin may be deliberate
            default_command = client.read_command(client.resolve_entry(name, client.default_entry))
            if difference := _compare_pins(command, default_command):
                return True, f"protected, but {difference}"
        return True, "protected"

    def _add_prefix(self, name: str, original: Document) -> None:
        client, path = self.client, self._locate(name)
        entry = client.resolve_entry(name, get_object(original.get_value(path)))
        command = self._prefixer.add_prefix(client, client.read_command(entry))
        document = original.set_value(path, client.write_command(entry, command))
        if self._accept(name, document):
            self._sources[name] = [original.get_source(path), document.get_source(path)]

    def _read_adapter(self, name: str) -> list[str] | None:
        """Return the command after the prefix, or None if the agent's entry has no prefix."""
        with suppress(UnknownCommandError):
            return self._prefixer.remove_prefix(self.client.read_command(self._get_entry(name)))
        return None

    def _revert_entry(self, name: str) -> Document | None:
        """Return None if `setup` did not write the entry, or the user's edits need its command."""
        if name not in self._sources:
            return None
        path, entry, sources = self._locate(name), self._get_entry(name), self._sources[name]
        before, after = (Document(source or "{}").get_value() for source in sources)
        if self._document.get_source(path) == sources[1] or (not before and entry == after):
            return self._document.set_source(path, sources[0])
        if not before or any(entry.get(key) != after.get(key) for key in _COMMAND_KEYS):
            return None
        return self._document.set_value(path, _revert_members(entry, before, after))

    def _set_entry(self, name: str, entry: Json) -> None:
        self._accept(name, self._document.set_value(self._locate(name), entry))

    def _accept(self, name: str, document: Document) -> bool:
        """Adopt `document` if the agent's entry differs in it, and return whether it does."""
        entry = get_object(document.get_value(self._locate(name)))
        if lines := [f"  {line}" for line in _format_diff(self._get_entry(name), entry)]:
            self.changed_names.add(name)
            self.change.diff += [name, *lines]
            self._document, self.change.new_text = document, document.text
        return bool(lines)

    def _locate(self, name: str) -> tuple[str, ...]:
        return (*self.client.agents_path, name)

    def _get_entry(self, name: str) -> Json:
        return get_object(self._document.get_value(self._locate(name)))


def _revert_members(current: Json, before: Json, after: Json) -> Json:
    """Undo the change from `before` to `after`, except in the members that the user has edited."""
    reverted = {key: value for key, value in before.items() if key in current or key not in after}
    for key, value in current.items():
        if (key, value) not in after.items():
            old_values = get_object(before, key), get_object(after, key)
            reverted[key] = (
                _revert_members(value, *old_values) if isinstance(value, dict) else value
            )
    return reverted


def _append_root(blank_text: str | None) -> str:
    return f"{blank_text}\n{{}}\n" if blank_text else "{}\n"


def _compare_pins(command: list[str], default_command: list[str]) -> str:
    default_versions = dict(_PINNED_PACKAGE.findall(" ".join(default_command)))
    for package, version in _PINNED_PACKAGE.findall(" ".join(command)):
        if (default := default_versions.get(package, version)) != version:
            return f"it pins {package}@{version}, and the client now pins {default}"
    return ""


def _format_diff(old: Json, new: Json, prefix: str = "") -> Iterator[str]:
    """Yield only the changed members, since a line of context could have a secret."""
    for key in old | new:
        if key == "env":
            yield from _format_diff(get_object(old, key), get_object(new, key), "env.")
        elif old.get(key) != new.get(key):
            for sign, entry in (("-", old), ("+", new)):
                if key in entry:
                    value = _SECRET_ARGUMENT.sub(r"\1…", encode_json(entry[key]))
                    for secret in get_object(old, "env").values():
                        value = value.replace(f'"{secret}"', '"…"') if secret else value
                    yield f"{sign} {prefix}{key}: {value}"
