"""Holds an answer to a JSON schema, or to calls of tools in the model's own syntax, with llguidance."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llguidance import LLMatcher, hf

from .arguments import alternatives, is_free_text, properties_of
from .errors import RequestError
from .syntaxes import ARGUMENTS, GEMMA_QUOTE, NAME, Syntax

MAX_SCHEMA_BYTES = 256 << 10
# One line. A small model that may write any white space can go on doing so for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}
_TAG = re.compile(r"(<\|[^<>]*>|<[^<>]*\|>|</?\w+>|\[/?[A-Z_]+\])")


class Schema(NamedTuple):
    value: Any
    is_strict: bool
    """Otherwise keywords that cannot be enforced are passed over."""


class Allowed(NamedTuple):
    """What an answer may be, after any reasoning."""

    text: bool = True
    json: Schema | None = None
    tools: Mapping[str, Schema] = {}
    has_one_call: bool = False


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
        return bytes(self._tokens.decode_bytes([token]))

    def compile(self, field: str, allowed: Allowed, syntax: Syntax | None, thinking: str) -> Grammar:
        """Reasoning is "open" already, "optional" or "off". An error names `field`."""
        self.check(field)
        schemas = [schema.value for schema in (allowed.json, *allowed.tools.values()) if schema]
        if (size := len(json.dumps(schemas))) > MAX_SCHEMA_BYTES:
            raise RequestError(field, f"expected schemas of at most {MAX_SCHEMA_BYTES} bytes, got {size}")
        lark = _Lark(self._special)
        start = lark.json(allowed.json) if syntax is None else lark.answer(allowed, syntax, thinking)
        matcher = LLMatcher(self._tokens, LLMatcher.grammar_from_lark(lark.text(start)), log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(field, f"the schema cannot be enforced: {_cause(matcher)}")
        return Grammar(matcher)


def _cause(matcher: LLMatcher) -> str:
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])[:500]


class _Lark:
    """Writes a grammar in llguidance's dialect of Lark. The methods give expressions."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special, self._rules, self._size = special, ["TEXT: /(?s:.*)/"], 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def answer(self, allowed: Allowed, syntax: Syntax, thinking: str) -> str:
        space, choices = "/[ \\n]{1,2}/?" if thinking != "off" and not syntax.answer else "", []
        trigger = self._literal(syntax.trigger)
        if allowed.json:
            kind = f"({self._literal('<|channel|>final <|constrain|>json<|message|>')}) | " if syntax.answer else ""
            choices.append(f"{space} ({kind}{self._literal(syntax.answer)}) {self.json(allowed.json)}")
        elif allowed.text:
            before = "(?s:.*)" if syntax.follows_text else r"\s*"
            banned = f"/{before}{_pattern(syntax.trigger)}(?s:.*)/"
            plain = "TEXT" if self._starts_special(syntax.trigger) else self._rule(f"TEXT & ~{banned}", "PLAIN")
            choices.append(f"{self._literal(syntax.answer)} {plain}")
        if allowed.tools:
            call = self._rule(" | ".join(self._call(syntax, *tool) for tool in allowed.tools.items()))
            more = "" if allowed.has_one_call or not syntax.between else f"({self._literal(syntax.between)} {call})*"
            is_late = allowed.text and not allowed.json and syntax.follows_text
            lead = f'" "? {self._literal(syntax.lead)}' if syntax.lead else ""
            opening = self._up_to(syntax.trigger) if is_late else f"{space} {trigger}"
            choices.append(f"{opening} {lead} {call} {more} {self._literal(syntax.closing)}")
        body, (opening, closing) = self._rule(" | ".join(choices)), syntax.thinking
        if thinking == "off" or (allowed.text and not allowed.json and not self._starts_special(closing)):
            return body
        reasoning = self._up_to(closing)
        return f"{reasoning} {body}" if thinking == "open" else f"({self._literal(opening)} {reasoning})? {body}"

    def json(self, schema: Any, root: Any = None) -> str:
        """References in a part of a schema lead into its `root`."""
        value = schema.value if isinstance(schema.value, dict) else {"allOf": [schema.value]}
        if root and '"$ref"' in json.dumps(value):
            value = {name: root[name] for name in ("$defs", "definitions") if name in root} | value
        options = _JSON_OPTIONS | {"lenient": not schema.is_strict}
        return self._rule(f"%json {json.dumps(value | {'x-guidance': options})}")

    def _call(self, syntax: Syntax, name: str, schema: Schema) -> str:
        before, after = syntax.call.replace(NAME, name).split(ARGUMENTS)
        root = {"type": "object"} | schema.value
        if not schema.is_strict and properties_of(root):  # or a model could add any number of arguments of its own
            root = {"additionalProperties": False} | root
        if syntax.arguments == "json" or (syntax.arguments == "gemma" and not properties_of(root)):
            arguments = self.json(schema._replace(value=root))
        else:
            arguments = self._arguments(schema._replace(value=root), syntax.arguments == "xml")
        return f"{self._literal(before)} {arguments} {self._literal(after)}"

    def _arguments(self, schema: Schema, is_xml: bool) -> str:
        """In the order in which the template shows them. `first` has none before it, and `rest` has some."""
        root, first, rest = schema.value, self._rule('""'), self._rule('""')
        required = alternatives(root, root)[0].get("required")
        properties = list(properties_of(root).items())
        for name, own in reversed(properties if is_xml else sorted(properties, key=lambda item: item[0].lower())):
            if is_xml:
                key, quote, end, comma = f"<parameter={name}>\n", "", "\n</parameter>\n", ""
            else:
                key, quote, end, comma = f"{name if name.isidentifier() else json.dumps(name)}:", GEMMA_QUOTE, "", '","'
            values = " | ".join(
                self._value(schema._replace(value=x), root, quote, end) for x in alternatives(own, root)
            )
            item, is_needed = self._rule(f"{self._literal(key)} ({values})"), name in (required or ())
            first = self._rule(f"{item} {rest}" + ("" if is_needed else f" | {first}"))
            rest = self._rule(f"({comma} {item}){'' if is_needed else '?'} {rest}")
        return first if is_xml else f'"{{" {first} "}}"'

    def _value(self, schema: Schema, root: Any, quote: str, end: str) -> str:
        """Strings are written as the syntax has them, unless their schema restricts them. All else is JSON."""
        choices = schema.value.get("enum", [schema.value.get("const")])
        if is_free_text(schema.value):
            return f"{self._literal(quote)} {self._up_to(quote + end)}"
        if schema.value.get("type") == "string" and choices and all(isinstance(x, str) for x in choices):
            return " | ".join(self._literal(quote + choice + quote + end) for choice in choices)
        return f"{self.json(schema, root)} {self._literal(end)}"

    def _up_to(self, end: str) -> str:
        """Any text, and then `end`."""
        if self._starts_special(end):
            return f"TEXT {self._literal(end)}"
        return self._rule(f"TEXT {json.dumps(end)}", options="[lazy]")

    def _starts_special(self, text: str) -> bool:
        return self._literal(text).startswith("<[")

    def _literal(self, text: str) -> str:
        """llguidance matches a special token by its number, and never as text."""
        parts = (part for part in _TAG.split(text) if part)
        terms = [f"<[{self._special[x]}]>" if x in self._special else json.dumps(x, ensure_ascii=False) for x in parts]
        return " ".join(terms) or '""'

    def _rule(self, body: str, name: str = "rule", options: str = "") -> str:
        self._size += len(body)
        if self._size > 16 * MAX_SCHEMA_BYTES:
            raise RequestError("tools", "the schemas refer to one another too often")
        name += f"_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _pattern(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
