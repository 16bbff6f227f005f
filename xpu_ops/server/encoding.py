"""Turns a chat's text into tokens. An agent sends the same long text again and again, so its parts are remembered."""

import copy
import functools
import re
import threading
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any

from .errors import too_long

# A noncharacter. Inside the name of a special token it keeps the tokenizer from seeing one, and is then dropped.
_BREAK = "\ufdd0"
_MOST_REMEMBERED = 8 << 20  # characters
_ENTRY_COST = 256  # what an entry takes beside its text, in characters
_SLICE, _CHARACTERS_A_TOKEN, _TOKENS_OF_A_CUT = 1 << 16, 4, 64  # a cut adds far fewer


class Encoder:
    """Any thread may call it."""

    def __init__(self, tokenizer: Any, sample: str) -> None:
        """Texts are cut before the added tokens that `sample` has, where the tokenizer would cut them too."""
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._known: OrderedDict[str, array[int]] = OrderedDict()
        self._size = 0
        added = list(tokenizer.added_tokens_decoder.values()) if tokenizer.is_fast else []
        cuts = [
            token.content
            for token in added
            if token.special and token.content in sample
            if not (token.lstrip or token.single_word or token.normalized)
            if not any(token.content in other.content[1:] for other in added)
        ]
        self._cut = re.compile(f"(?={'|'.join(map(re.escape, cuts))})") if cuts else None
        self._special = defaultdict(list)  # by their first characters
        for token in added:
            if token.special and len(token.content) > 1:
                self._special[token.content[:2]].append(token.content)

    def as_text(self, text: str) -> str:
        """With the names of special tokens marked, so that `encode` spells them out."""
        for start, names in self._special.items():
            for name in names if start in text else ():
                text = text.replace(name, name[0] + _BREAK + name[1:])
        return text

    def check_length(self, field: str, texts: Sequence[str], context: int) -> None:
        """Refuses texts that are far too long without tokenizing them whole, which takes 200 times their size."""
        if sum(map(len, texts)) > max(_SLICE, _CHARACTERS_A_TOKEN * context):
            text, count = "".join(texts), 0
            for first in range(0, len(text), _SLICE):
                count += len(self.plainly([text[first : first + _SLICE]])[0]) - _TOKENS_OF_A_CUT
                if count > context:
                    raise too_long(field, context, "more")

    def plainly(self, texts: list[str], adds_special: bool = False) -> list[list[int]]:
        """As the tokenizer does, which lets other threads run meanwhile only if it gets a list."""
        encoded = self._tokenizer(texts, add_special_tokens=adds_special, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])

    def encode(self, text: str, offset: int = 0, context: int | None = None) -> tuple[list[int], int]:
        """The tokens, and how many of them come before the part that holds the character at `offset`."""
        parts = [part for part in self._cut.split(text) if part] if self._cut else [text]
        with self._lock:
            tokens = {part: self._known[part] for part in parts if part in self._known}
        new = [part for part in dict.fromkeys(parts) if part not in tokens]
        if context:
            self.check_length("messages", new, context)
        if plain := [part for part in new if _BREAK not in part or not self._special]:
            tokens |= {part: array("i", ids) for part, ids in zip(plain, self.plainly(plain), strict=True)}
        if marked := [part for part in new if part not in tokens]:
            encodings = self._spelling.encode_batch_fast(marked, add_special_tokens=False)
            tokens |= {part: array("i", encoding.ids) for part, encoding in zip(marked, encodings, strict=True)}
        self._remember(tokens)
        ids, before = array("i"), 0
        for part in parts:
            ids += tokens[part]
            if (offset := offset - len(part)) >= 0:
                before = len(ids)
        return ids.tolist(), before

    @functools.cached_property
    def _spelling(self) -> Any:
        """Special tokens are found before the normalizer runs, and the rest of the text is split after it."""
        from tokenizers import normalizers

        backend = copy.copy(self._tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        return backend

    def _remember(self, tokens: dict[str, "array[int]"]) -> None:
        with self._lock:
            for part, ids in tokens.items():
                self._size += 0 if self._known.pop(part, None) is not None else len(part) + _ENTRY_COST
                self._known[part] = ids
            while self._size > _MOST_REMEMBERED:
                self._size -= len(self._known.popitem(last=False)[0]) + _ENTRY_COST
