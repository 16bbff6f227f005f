"""Reads a call's arguments, in the syntaxes that are not JSON, and tells what a tool's schema says about them."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from .syntaxes import GEMMA_QUOTE

ANNOTATIONS = {"type", "title", "description", "default", "examples", "nullable", "deprecated", "$comment"}
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_TYPES[str] = "string"
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as some templates write them
_MOST_ALTERNATIVES, _DEEPEST = 32, 8  # references and unions may form a circle
_QUOTE = re.escape(GEMMA_QUOTE)
_GEMMA_PARTS = re.compile(
    rf'{_QUOTE}(?P<text>.*?){_QUOTE}|"(?:\\.|[^"\\])*"|(?<=[{{,])\s*(?P<key>[^\s{{}}\[\],:"<][^{{}}\[\],:"<]*):',
    re.DOTALL,
)


def alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schemas of which a value must match one, each with a single type or none."""
    found = list(itertools.islice(_alternatives(schema, root, 0), _MOST_ALTERNATIVES + 1))
    return found if 0 < len(found) <= _MOST_ALTERNATIVES else [schema]


def _alternatives(schema: Any, root: Any, depth: int) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict) or depth > _DEEPEST:
        yield schema if isinstance(schema, dict) else {}
        return
    parts = schema.get("anyOf", schema.get("oneOf"))
    if isinstance(reference := schema.get("$ref"), str):
        parts = [root]
        for step in reference.split("/")[1:]:
            parts = [parts[0].get(step) if isinstance(parts[0], dict) else None]
    elif isinstance(whole := schema.get("allOf"), list) and len(whole) == 1:
        parts = whole
    types, values = schema.get("type"), [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and not isinstance(types, str):
        listed = dict.fromkeys(_TYPES[type(value)] for value in values)
        types = [
            x for x in listed if not isinstance(types, list) or x in types or (x == "integer" and "number" in types)
        ]
    if isinstance(parts, list) and parts:
        own = {name: value for name, value in schema.items() if name not in ("anyOf", "oneOf", "allOf", "$ref")}
        for part in parts:
            yield from (own | each for each in _alternatives(part, root, depth + 1))
    elif isinstance(types, list) and types:
        yield from (schema | {"type": each} for each in types)
    else:
        yield schema


def strings_of(schema: dict[str, Any]) -> list[str]:
    """Those that it lists."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return (
        [x for x in values if isinstance(x, str)] if schema.get("type") == "string" and isinstance(values, list) else []
    )


def needs_quotes(schema: dict[str, Any]) -> bool:
    """Whether a grammar has a string of this schema written as JSON, as it does where there is a pattern."""
    is_simple = schema.keys() <= {*ANNOTATIONS, "minLength", "maxLength"}
    return schema.get("type") != "string" or not (is_simple or strings_of(schema))


def properties_of(schema: Any, root: Any = None) -> dict[str, Any]:
    properties = alternatives(schema, root or schema)[0].get("properties")
    return properties if isinstance(properties, dict) else {}


def typed(texts: dict[str, str], schema: Any, has_grammar: bool = False) -> dict[str, Any]:
    """The values that these texts stand for. A text that is no value of its parameter's type stays a string."""
    properties = properties_of(schema)
    return {name: _value(text, alternatives(properties.get(name), schema), has_grammar) for name, text in texts.items()}


def _value(text: str, schemas: list[dict[str, Any]], has_grammar: bool) -> Any:
    types = [schema.get("type") for schema in schemas]
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(_PYTHONS.get(text.strip(), text), parse_constant=int)  # `int` refuses NaN and Infinity
        if isinstance(value, str):
            return text if any(_takes_as_written(text, schema, has_grammar) for schema in schemas) else value
        kind = _TYPES[type(value)]
        if "string" not in types or kind in types or (kind == "integer" and "number" in types):
            return value
    return text


def _takes_as_written(text: str, schema: dict[str, Any], has_grammar: bool) -> bool:
    if strings := strings_of(schema):
        return text in strings
    return schema.get("type", "string") == "string" and not (has_grammar and needs_quotes(schema))


def gemma_as_json(text: str) -> str:
    def quoted(part: re.Match[str]) -> str:
        if part["key"]:
            return json.dumps(part["key"].strip()) + ":"
        return part[0] if part["text"] is None else json.dumps(part["text"])

    return _GEMMA_PARTS.sub(quoted, text)


def json_values(text: str) -> tuple[list[Any], str]:
    """Those that it starts with, one after another or in lists, and the rest of the text."""
    values, decoder = list[Any](), json.JSONDecoder(parse_constant=int, strict=False)
    with contextlib.suppress(ValueError, RecursionError):
        while (start := text.lstrip(" \n\t;," if values else None))[:1] in ("{", "["):
            value, end = decoder.raw_decode(start)
            values, text = values + (value if isinstance(value, list) else [value]), start[end:]
    return values, text
