"""What a tool's schema says about its arguments, for the syntaxes that write strings without JSON's quotes."""

import contextlib
import json
from typing import Any

_ANNOTATIONS = {"type", "title", "description", "default", "examples", "nullable", "deprecated", "$comment"}
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as some templates write them
_DEEPEST = 8  # references and unions, which may form a circle


def alternatives(schema: Any, root: Any, depth: int = 0) -> list[dict[str, Any]]:
    """The schemas of which a value must match one, each with a single type or none."""
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return [{}]
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return alternatives(target, root, depth + 1)
    if isinstance(union := schema.get("anyOf", schema.get("oneOf")), list) and union:
        # A reference inside a union counts double, so that a circle of wide unions ends soon.
        return [one for part in union for one in alternatives(part, root, 2 * depth + 2)]
    types = schema.get("type")
    return [schema | {"type": each} for each in types] if isinstance(types, list) else [schema]


def is_free_text(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "string" and schema.keys() <= _ANNOTATIONS


def properties_of(schema: Any) -> dict[str, Any]:
    properties = alternatives(schema, schema)[0].get("properties")
    return properties if isinstance(properties, dict) else {}


def typed(texts: dict[str, str], schema: Any) -> dict[str, Any]:
    """The values that these texts stand for. A text that is no value of its parameter's type stays a string."""
    properties = properties_of(schema)
    return {name: _value(text, alternatives(properties.get(name), schema)) for name, text in texts.items()}


def _value(text: str, schemas: list[dict[str, Any]]) -> Any:
    types = [schema.get("type") for schema in schemas]
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(_PYTHONS.get(text.strip(), text), parse_constant=int)  # `int` refuses NaN and Infinity
        if isinstance(value, str):
            return text if any(map(is_free_text, schemas)) else value
        kind = _TYPES[type(value)]
        if "string" not in types or kind in types or (kind == "integer" and "number" in types):
            return value
    return text
