"""Holds an answer to a JSON schema, or to calls of tools in the model's own syntax, with llguidance."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, hf

from .errors import RequestError
from .lark import Allowed, Lark
from .syntaxes import Syntax

MAX_SCHEMA_BYTES = 256 << 10


class Grammar:
    """One answer's way through it."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        masks = [self._matcher.compute_bitmask()]
        if self._matcher.is_error():
            raise RequestError(None, f"the schema cannot be followed any further: {_cause(self._matcher)}")
        ahead = self._matcher.deep_copy() if drafts else self._matcher
        for draft in drafts:
            if not masks[-1][draft >> 3] >> (draft & 7) & 1 or not ahead.consume_token(draft):
                break
            mask = ahead.compute_bitmask()
            if ahead.is_error():
                break
            masks.append(mask)
        return masks


class Grammars:
    """For one tokenizer, whose answers end at `stops`."""

    def __init__(self, tokenizer: Any, vocabulary: int, stops: Sequence[int]) -> None:
        self._tokens: Any = None
        self._bytes: dict[int, bytes] = {}
        try:
            self._tokens = hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), list(stops) or None)
        except ValueError as error:
            self._refusal = f"llguidance cannot read the model's tokenizer: {str(error).splitlines()[0][:200]}"
            return
        added = tokenizer.added_tokens_decoder.items()
        self._special = {token.content: number for number, token in added if self._tokens.is_special_token(number)}

    def check(self, field: str) -> None:
        if self._tokens is None:
            raise RequestError(field, self._refusal)

    def bytes_of(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = bytes(self._tokens.decode_bytes([token]))
        return self._bytes[token]

    def compile(self, field: str, allowed: Allowed, syntax: Syntax | None, thinking: str) -> Grammar:
        """Reasoning is "open" already, "optional" or "off". An error names `field`."""
        self.check(field)
        schemas = [schema.value for schema in (allowed.json, *allowed.tools.values()) if schema]
        if (size := len(json.dumps(schemas))) > MAX_SCHEMA_BYTES:
            raise RequestError(field, f"expected schemas of at most {MAX_SCHEMA_BYTES} bytes, got {size}")
        lark = Lark(self._special)
        start = lark.json(allowed.json) if syntax is None else lark.answer(allowed, syntax, thinking)
        matcher = LLMatcher(self._tokens, LLMatcher.grammar_from_lark(lark.text(start)), log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(field, f"the schema cannot be enforced: {_cause(matcher)}")
        return Grammar(matcher)


def _cause(matcher: LLMatcher) -> str:
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])[:500]
