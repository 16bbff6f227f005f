"""Writes what an answer may be as a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .arguments import ANNOTATIONS, alternatives, needs_quotes, properties_of, strings_of
from .errors import RequestError
from .syntaxes import ARGUMENTS, BARE_CALL, GEMMA_QUOTE, NAME, Syntax

_LONGEST = 4 << 20  # characters of a grammar
# One line. A small model that may write any white space can go on doing so for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}
_BARE_KEY, _DEEPEST_NATIVE = re.compile(r"[\w.$@-]+"), 3  # of Gemma's arguments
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
    offered: tuple[str, ...] = ()
    """The names of all the tools that the model has been shown."""


class Lark:
    """The methods give expressions, and add the rules that those need."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special, self._rules, self._size = special, ["TEXT: /(?s:.*)/"], 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def answer(self, allowed: Allowed, syntax: Syntax, thinking: str) -> str:
        space, choices = "/[ \\n]{1,2}/?" if thinking != "off" and not syntax.answer else "", []
        forms, (opening, closing) = [(syntax.trigger, syntax.call), *syntax.other_forms], syntax.thinking
        if allowed.json:
            kind = f"({self._literal('<|channel|>final <|constrain|>json<|message|>')}) | " if syntax.answer else ""
            choices.append(f"{space} ({kind}{self._literal(syntax.answer)}) {self.json(allowed.json)}")
        elif allowed.text:
            spelt = [f"(?s:.*){_pattern(trigger)}" for trigger, _ in forms if not self._starts_special(trigger)]
            bare = [rf'\s*{BARE_CALL}(?s:.*)"{_pattern(name)}"' for name in allowed.offered]
            # llguidance's lexer is greedy, and would take a call for text as long as it could be text.
            bare += [_pattern(trigger) for trigger, _ in forms if allowed.tools]
            banned = [] if syntax.answer else bare if syntax.is_bare else spelt
            plain = self._rule(f"TEXT & ~/(?:{'|'.join(banned)})(?s:.*)/", "PLAIN") if banned else "TEXT"
            choices.append(f"{self._literal(syntax.answer)} {plain}")
        arguments = {name: self._arguments(syntax, schema) for name, schema in allowed.tools.items()}
        for trigger, form in forms if arguments else ():
            calls = ((*form.replace(NAME, name).split(ARGUMENTS), own) for name, own in arguments.items())
            call = self._rule(" | ".join(f"{self._literal(a)} {own} {self._literal(b)}" for a, b, own in calls))
            more = "" if allowed.has_one_call or not syntax.between else f"({self._literal(syntax.between)} {call})*"
            is_late = allowed.text and not allowed.json and syntax.follows_text
            start = self._up_to(trigger) if is_late else f"{space} {self._literal(trigger)}"
            preamble = f"({self._literal(syntax.preamble)} {self._up_to(closing)})?" if syntax.preamble else ""
            lead = f'" "? {self._literal(syntax.lead)}' if syntax.lead else ""
            choices.append(f"{preamble} {start} {lead} {call} {more} {self._literal(syntax.closing)}")
        body = self._rule(" | ".join(choices))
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

    def _arguments(self, syntax: Syntax, schema: Schema) -> str:
        root = {"type": "object"} | schema.value
        if not schema.is_strict and properties_of(root):  # or a model could add any number of arguments of its own
            root = {"additionalProperties": False} | root
        if syntax.arguments == "json" or (syntax.arguments == "gemma" and not properties_of(root)):
            return self.json(schema._replace(value=root))
        forms = (schema._replace(value=form) for form in alternatives(root, root))
        return self._rule(" | ".join(self._members(form, root, syntax.arguments == "xml", 0) for form in forms))

    def _members(self, schema: Schema, root: Any, is_xml: bool, depth: int) -> str:
        """In the order in which the template shows them. `first` has none before it, and `rest` has some."""
        first = rest = self._rule('""')
        properties, required = list(properties_of(schema.value, root).items()), schema.value.get("required")
        for name, own in reversed(properties if is_xml else sorted(properties, key=lambda item: item[0].lower())):
            key = f"<parameter={name}>\n" if is_xml else f"{name if _BARE_KEY.fullmatch(name) else json.dumps(name)}:"
            item = self._rule(f"{self._literal(key)} {self._values(schema._replace(value=own), root, is_xml, depth)}")
            is_needed, comma = isinstance(required, list) and name in required, "" if is_xml else '","'
            first = self._rule(f"{item} {rest}" + ("" if is_needed else f" | {first}"))
            rest = self._rule(f"({comma} {item}){'' if is_needed else '?'} {rest}")
        return first if is_xml else f'"{{" {first} "}}"'

    def _values(self, schema: Schema, root: Any, is_xml: bool, depth: int) -> str:
        each = (self._value(schema._replace(value=x), root, is_xml, depth) for x in alternatives(schema.value, root))
        return self._rule(" | ".join(each))

    def _value(self, schema: Schema, root: Any, is_xml: bool, depth: int) -> str:
        """As the syntax has it, where the schema is simple. All else is JSON, which its parser reads too."""
        quote, end = ("", "\n</parameter>\n") if is_xml else (GEMMA_QUOTE, "")
        own, is_native = schema.value, not is_xml and depth < _DEEPEST_NATIVE
        if strings := strings_of(own):
            return " | ".join(self._literal(quote + string + quote + end) for string in strings)
        if not needs_quotes(own):
            least, most = own.get("minLength", 0), own.get("maxLength", "")
            if not all(isinstance(x, int) and x >= 0 for x in (least, most or 0)):
                raise RequestError("tools", "expected whole numbers as minLength and maxLength")
            bounded = f"/(?s:.{{{least},{most}}})/ & ~/(?s:.*){_pattern((quote + end).strip())}(?s:.*)/"
            text = "TEXT" if (least, most) == (0, "") else self._rule(bounded, "BOUNDED")
            return f"{self._literal(quote)} {self._up_to(quote + end, text)}"
        if is_native and own.get("type") == "array" and own.keys() <= {*ANNOTATIONS, "items"} and "items" in own:
            item = self._values(schema._replace(value=own["items"]), root, False, depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        is_record = own.keys() <= {*ANNOTATIONS, "properties", "required", "additionalProperties"}
        if is_native and own.get("type") == "object" and is_record and properties_of(own, root):
            return self._members(schema, root, False, depth + 1)
        return f"{self.json(schema, root)} {self._literal(end)}"

    def _up_to(self, end: str, text: str = "TEXT") -> str:
        """Any text, and then `end`."""
        if self._starts_special(end):
            return f"{text} {self._literal(end)}"
        return self._rule(f"{text} {json.dumps(end)}", options="[lazy]")

    def _starts_special(self, text: str) -> bool:
        return self._literal(text).startswith("<[")

    def _literal(self, text: str) -> str:
        """llguidance matches a special token by its number, and never as text."""
        parts = (part for part in _TAG.split(text) if part)
        terms = [f"<[{self._special[x]}]>" if x in self._special else json.dumps(x, ensure_ascii=False) for x in parts]
        return " ".join(terms) or '""'

    def _rule(self, body: str, name: str = "rule", options: str = "") -> str:
        self._size += len(body)
        if self._size > _LONGEST:
            raise RequestError("tools", "the schemas refer to one another too often")
        name += f"_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _pattern(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
