"""Turns a chat's text into tokens. An agent sends the same long text again and again, so its parts are remembered."""

import copy
import functools
import re
import threading
from array import array
from collections import OrderedDict, defaultdict
from typing import Any

# A noncharacter. Inside the name of a special token it keeps the tokenizer from seeing one, and is then dropped.
_BREAK = "\ufdd0"
_MOST_REMEMBERED = 8 << 20  # characters
_ENTRY_COST = 256  # what an entry takes beside its text, in characters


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

    def encode(self, text: str, offset: int = 0) -> tuple[list[int], int]:
        """The tokens, and how many of them come before the part that holds the character at `offset`."""
        parts = [part for part in self._cut.split(text) if part] if self._cut else [text]
        with self._lock:
            tokens = {part: self._known[part] for part in parts if part in self._known}
        new = [part for part in dict.fromkeys(parts) if part not in tokens]
        if plain := [part for part in new if _BREAK not in part or not self._special]:
            encoded = self._tokenizer(plain, add_special_tokens=False, return_attention_mask=False, verbose=False)
            tokens |= {part: array("i", ids) for part, ids in zip(plain, encoded["input_ids"], strict=True)}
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
