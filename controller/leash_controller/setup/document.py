"""Edits of JSON5 text that keep every byte outside the changed members."""

import json
import re
from typing import Any, Self

from json5_document import Node, TokenKind, parse, tokenize

type KeyPath = tuple[str, ...]


class Document:
    """An immutable text. Each edit returns a new one. Raises JSONDecodeError for invalid text."""

    def __init__(self, text: str) -> None:
        self.text, self._root = text, parse(source=text).root

    def get_value(self, path: KeyPath = ()) -> Any:
        return node.value if (node := self._find_node(path)) else None

    def get_source(self, path: KeyPath) -> str | None:
        return self.text[node.start : node.end] if (node := self._find_node(path)) else None

    def set_source(self, path: KeyPath, source: str | None) -> Self:
        """Replace the value at `path`, which must exist. None removes its member."""
        node = self._find_node(path)
        assert node
        if source is not None:
            return self._splice(node.start, node.end, source)
        parent = self._find_node(path[:-1])
        assert parent
        index, text = parent.children.index(node), self.text
        before, after = text[: parent.keys[index].start], text[node.end :]
        if index < len(parent.commas):
            after = text[node.end : parent.commas[index].start] + text[parent.commas[index].end :]
        elif index:
            before = before[: parent.commas[-1].start] + before[parent.commas[-1].end :]
        if after.startswith(("\r", "\n")):
            return type(self)(before.rstrip() + after)
        return type(self)(before + after.lstrip(" "))

    def set_value(self, path: KeyPath, value: Any) -> Self:
        """Make the fewest edits with which `path` has `value`, creating its ancestors."""
        if not (node := self._find_node(path)):
            parent = self._find_node(path[:-1])
            if not (parent and isinstance(parent.value, dict)):
                return self.set_value(path[:-1], {}).set_value(path, value)
            is_inline = parent.children and "\n" not in self.text[parent.start : parent.end]
            placeholder = value if is_inline or not isinstance(value, dict) else {}
            member = f"{encode_json(path[-1])}: {encode_json(placeholder)}"
            return self._prepend(parent, member).set_value(path, value)
        old, document = node.value, self
        if old == value:
            return self
        if isinstance(old, dict) and isinstance(value, dict):
            for key in reversed(value):
                document = document.set_value((*path, key), value[key])
            for key in old.keys() - value.keys():
                document = document.set_source((*path, key), None)
            return document
        if isinstance(old, list) and isinstance(value, list):  # a common suffix keeps its comments
            if not old:
                return self._splice(node.start + 1, node.start + 1, encode_json(value)[1:-1])
            if value[-len(old) :] == old:
                return self._prepend(node, encode_json(value[: -len(old)])[1:-1])
            if value and old[-len(value) :] == value:
                end = node.commas[len(old) - len(value) - 1].end
                end += len(self.text[end:]) - len(self.text[end:].lstrip())
                return self._splice(node.children[0].start, end, "")
        return self.set_source(path, encode_json(value))

    def _find_node(self, path: KeyPath) -> Node | None:
        node = self._root
        for name in path:
            names = [key.value for key in node.keys]
            if name not in names:
                return None
            node = node.children[names.index(name)]
        return node

    def _prepend(self, parent: Node, source: str) -> Self:
        """Insert `source` as the first child, so that no existing line needs a comma."""
        line_break = "\r\n" if "\r\n" in self.text else "\n"
        if parent.children:
            start = (parent.keys or parent.children)[0].start
            if "\n" not in self.text[parent.start : start]:
                return self._splice(start, start, f"{source}, ")
            source = f"{line_break}{self._get_indent(start)}{source},"
        else:
            outer = line_break + self._get_indent(parent.start)
            unit = self._get_indent(self._root.keys[0].start) if self._root.keys else ""
            source = f"{outer}{unit or '  '}{source}"
            if "\n" not in self.text[parent.start : parent.end]:
                source += outer
        comment = re.match(r"[ \t]*//[^\r\n]*", self.text[parent.start + 1 :])
        start = parent.start + 1 + (comment.end() if comment else 0)
        return self._splice(start, start, source)

    def _get_indent(self, offset: int) -> str:
        line = self.text[:offset].rpartition("\n")[2]
        return line.removesuffix(line.lstrip(" \t"))

    def _splice(self, start: int, end: int, source: str) -> Self:
        return type(self)(self.text[:start] + source + self.text[end:])


def is_blank(text: str) -> bool:
    return all(x.kind in (TokenKind.WHITESPACE, TokenKind.COMMENT) for x in tokenize(source=text))


def encode_json(value: Any) -> str:
    """An unpaired surrogate stays an escape, since UTF-8 cannot encode it."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
