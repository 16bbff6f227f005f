"""A GGUF file's header. Each count and size is checked against the file before it is used.

The `gguf` package trusts them, and takes seconds over a vocabulary.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import gguf_blocks
from .stored import check_extent, check_has_content, refusal

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_RANK = 4
_MAX_ENTRIES, _MAX_ITEMS = 1 << 16, 1 << 22  # of settings or tensors; of an array. Gemma has 2^18 tokens.
_MAX_TEXT, _MAX_NAME = 1 << 26, 1 << 10  # bytes of a value; of a setting's or a tensor's name
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Header:
    settings: dict[str, Any]
    tensors: dict[str, gguf_blocks.GgufTensor]


class _Cursor:
    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self.path, self.content, self.at = path, content, 4
        self.subject = "its start"

    def advance(self, count: int) -> int:
        if count > len(self.content) - self.at:
            raise refusal(self.path, f"it is truncated or damaged: the header runs past its end, in {self.subject}")
        self.at += count
        return self.at - count

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{count}{code}", self.content, self.advance(count * struct.calcsize(code)))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, code: str, limit: int, what: str) -> int:
        if (count := self.number(code)) > limit:
            raise refusal(self.path, f"it is damaged: expected at most {limit} {what} in {self.subject}, got {count}")
        return count

    def text(self, limit: int = _MAX_TEXT, what: str = "text") -> str:
        start = self.advance(self.count("Q", limit, f"bytes of {what}"))
        return self.content[start : self.at].decode(errors="replace")

    def name(self) -> str:
        """It becomes the subject of errors, so it is escaped to stay on one line."""
        self.subject = f"the entry after {self.subject}"
        name = self.text(_MAX_NAME, "name")
        self.subject = name if name.isprintable() else repr(name)
        return self.subject

    def value(self, kind: int, is_item: bool = False) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or is_item:
            raise refusal(self.path, f"it is damaged: {self.subject} has a value of the type {kind}")
        kind, count = self.number("I"), self.count("Q", _MAX_ITEMS, "items")
        if kind in _SCALARS:
            return list(self.numbers(_SCALARS[kind], count))
        return self.texts(count) if kind == _STRING else [self.value(kind, is_item=True) for _ in range(count)]

    def texts(self, count: int) -> list[str]:
        """`text` in a loop of its own, since a vocabulary and its merges may be a million strings."""
        content, at, length_at, texts = self.content, self.at, _LENGTH.unpack_from, []
        size = len(content)
        for _ in range(count):
            start = at + _LENGTH.size
            if start > size or (length := length_at(content, at)[0]) > _MAX_TEXT or start + length > size:
                break
            at = start + length
            texts.append(content[start:at].decode("utf-8", "replace"))
        self.at = at
        return texts + [self.text() for _ in range(count - len(texts))]  # which names the damage


def read_header(path: Path) -> Header:
    check_has_content(path)
    with path.open("rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            raise refusal(path, f"it is no GGUF file: it begins with {magic!r}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _parse(_Cursor(path, content))


def _parse(cursor: _Cursor) -> Header:
    path = cursor.path
    if (version := cursor.number("I")) not in (2, 3):
        raise refusal(path, f"expected little-endian GGUF of version 2 or 3, got version {version}")
    tensor_count, setting_count = (cursor.count("Q", _MAX_ENTRIES, what) for what in ("tensors", "settings"))
    settings = {}
    for _ in range(setting_count):
        key = cursor.name()
        settings[key] = cursor.value(cursor.number("I"))
    entries = {}
    for _ in range(tensor_count):
        name = cursor.name()
        if name in entries:
            raise refusal(name, f"{path} holds it twice")
        shape = cursor.numbers("Q", cursor.count("I", _MAX_RANK, "dimensions"))[::-1]
        entries[name] = (shape, cursor.number("I"), cursor.number("Q"))
    alignment = settings.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0:
        raise refusal(path, f"expected a positive general.alignment, got {alignment!r:.40}")
    reached = data = cursor.at + -cursor.at % alignment
    tensors = {}
    for name, (shape, kind, offset) in sorted(entries.items(), key=lambda entry: entry[1][2]):
        tensor = tensors[name] = gguf_blocks.describe(name, path, data + offset, shape, kind)
        check_extent(path, name, tensor.start + tensor.bytes, len(cursor.content))
        if tensor.start != reached:
            fault = "overlaps" if tensor.start < reached else "leaves a gap after"
            raise refusal(name, f"in {path} it {fault} the tensor before it, whose shape or type must be wrong")
        reached += tensor.bytes + -tensor.bytes % alignment
    return Header(settings, tensors)
