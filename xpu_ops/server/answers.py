"""Parts an answer's text, as it comes, into content, reasoning and tool calls."""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .arguments import gemma_as_json, json_values, typed
from .detokenizing import StopStrings
from .errors import RequestError
from .syntaxes import Syntax
from .templates import ChatTemplate

CONTENT, REASONING = "content", "reasoning_content"
_REASONING_FIELDS = ("thinking", "reasoning", REASONING)


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON."""


Part = tuple[str, str] | ToolCall
"""A tool call, or some more text of `CONTENT` or `REASONING`."""


class Expected(NamedTuple):
    """What to look for in an answer."""

    stops: Sequence[str] = ()
    tools: Mapping[str, Any] = {}
    """The schema of each one's parameters."""
    has_one_call: bool = False
    has_grammar: bool = False


class Answer:
    """Without a template, all is content. Text that looks like a call and is none comes as content too."""

    def __init__(self, expected: Expected, template: ChatTemplate | None = None, prompt: str = "") -> None:
        self._expected, self._stops = expected, StopStrings(expected.stops)
        self._parser: Any = template and _parser_for(template, prompt, expected)
        self._syntax = template.syntax if template else None
        self._template, self._thought = template, list[str]()
        self._parts: list[Part] = []
        self._body = ""  # of the call that is being written
        self._last = ""  # characters, which tell whether the end of the answer has closed that
        self._spaces = {CONTENT: "", REASONING: ""}  # held back, as a tag may follow
        self._strips = {CONTENT: False, REASONING: True}  # whether white space is dropped until some text comes
        self.calls, self.is_parsed = 0, self._parser is not None
        self.is_reasoning = bool(template and self.is_parsed and is_thinking(template, prompt))

    @property
    def is_over(self) -> bool:
        """Whether whatever the model goes on to write is unwanted."""
        return self._stops.has_stopped or (self._expected.has_one_call and self.calls > 0)

    def add(self, text: str) -> list[Part]:
        if self._parser is None:
            self._write(CONTENT, text)
        elif text:
            self._parse(text)
        parts, self._parts = self._parts, []
        return parts

    def end(self, is_cut: bool = False) -> list[Part]:
        if self._parser is not None and not self.is_over:
            never_closed = self.is_reasoning
            self._parse(None)
            if never_closed and not is_cut:
                self._call_from_thought()
        if rest := self._stops.flush():
            self._emit(CONTENT, rest)
        if self._spaces[CONTENT] and not self.calls:
            self._parts.append((CONTENT, self._spaces[CONTENT]))
        return self._parts

    def _call_from_thought(self) -> None:
        """A model may end its reasoning with calls, and forget the closing tag. Earlier ones are only musings."""
        syntax, text = self._syntax, ""
        if syntax and syntax.closes and self._expected.tools and not self._expected.has_grammar:
            for call in reversed("".join(self._thought).split(syntax.trigger)[1:]):
                if not call.rstrip().endswith(syntax.closes):
                    break
                text = syntax.trigger + call + text
        if text:
            rest = Answer(self._expected, self._template)
            self._parts += [part for part in (*rest.add(text), *rest.end()) if isinstance(part, ToolCall)]
            self.calls += rest.calls

    def _parse(self, text: str | None) -> None:
        self._last = (self._last + (text or ""))[-32:]
        try:
            events = self._parser.finalize()[1] if text is None else self._parser.feed(text)
        except (ValueError, RecursionError):  # a call that is not well formed, after which the parser is of no use
            self._parser = None
            return self._write(CONTENT, self._body + (text or ""))
        for event in events:
            field, kind = event["field"], event["type"]
            if self.is_over:
                return
            if field not in ("calls", "tool_calls"):
                if kind == "region_chunk":
                    self._write(REASONING if field in _REASONING_FIELDS else CONTENT, event["text"])
                if field in _REASONING_FIELDS:
                    self._strips[CONTENT], self.is_reasoning = True, kind != "region_close"
            elif kind == "region_chunk":
                self._body += event["text"]
            elif kind == "region_close":
                self._close_call(event["value"], field == "calls", text is not None)

    def _close_call(self, value: Any, is_ours: bool, is_closed: bool) -> None:
        text, self._body, syntax = self._body, "", self._syntax
        found, rest = value if isinstance(value, list) else [value], ""
        if is_ours and syntax:
            found, rest = self._read(syntax, value, text)
            opening = value["opening"] if syntax.follows_text else ""
            closing = "" if syntax.answer else syntax.closes or ""
            is_closed = is_closed or (self._last.endswith(closing) and not text.endswith(closing))
            text = opening + text + closing * is_closed
        calls = list(map(self._call_of, found))
        if not calls or not all(calls):
            return self._write(CONTENT, text)
        if held := self._stops.flush():
            self._emit(CONTENT, held)
        for call in filter(None, calls[: 1 if self._expected.has_one_call else None]):
            self._parts.append(call)
            self.calls += 1
        self._spaces[CONTENT], self._strips[CONTENT] = "", True
        self._write(CONTENT, rest)

    def _read(self, syntax: Syntax, value: dict[str, Any], text: str) -> tuple[list[Any], str]:
        """What may be calls, and any text after them."""
        name, body = value.get("name"), value["body"]
        if syntax.arguments == "xml":
            is_whole = "</function>" in text and (body or "<parameter=" not in text)
            arguments = typed(body, self._expected.tools.get(name or ""), self._expected.has_grammar)
            return [{"name": name, "arguments": arguments}] if is_whole else [], ""
        values, rest = json_values(gemma_as_json(body) if syntax.arguments == "gemma" else body)
        rest = rest.lstrip("}]; \t\n").removeprefix("</tool_call>").strip()
        if rest and (syntax.closes or '"' in rest or "}" in rest):  # a stray quote has ended the JSON early
            return [], ""
        return values if name is None else [{"name": name, "arguments": each} for each in values], rest

    def _call_of(self, found: Any) -> ToolCall | None:
        if isinstance(found, dict) and isinstance(found.get("function"), dict):
            found = found["function"]
        if not isinstance(found, dict) or not isinstance(name := found.get("name"), str):
            return None
        is_bare = self._syntax is not None and self._syntax.is_bare
        arguments = found.get("arguments", found.get("parameters", None if is_bare else {}))
        if isinstance(arguments, str):
            values, rest = json_values(arguments)
            arguments = values[0] if len(values) == 1 and not rest.strip() else None
        if not isinstance(arguments, dict) or (is_bare and name not in self._expected.tools):
            return None
        try:
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
        except ValueError:  # a number past a float's range
            return None
        return ToolCall(f"call_{secrets.token_hex(12)}", name, text)

    def _write(self, field: str, text: str) -> None:
        if field == REASONING:
            self._thought.append(text)
        if self._strips[field]:
            text = text.lstrip()
            self._strips[field] = not text
        self._emit(field, self._stops.add(text) if field == CONTENT else text)

    def _emit(self, field: str, text: str) -> None:
        if field == REASONING or self._expected.tools:
            whole = self._spaces[field] + text
            text = whole.rstrip()
            self._spaces[field] = whole[len(text) :]
        if text:
            self._parts.append((field, text))


def is_thinking(template: ChatTemplate, prompt: str) -> bool:
    """Whether the prompt has opened the reasoning."""
    return template.thinks and prompt.rstrip().endswith(template.syntax.thinking[0])


def _parser_for(template: ChatTemplate, prompt: str, expected: Expected) -> Any:
    tokenizer, syntax = template.tokenizer, template.syntax
    if not hasattr(tokenizer, "get_response_parser"):
        if expected.tools:
            raise RequestError("tools", "reading tool calls needs a newer transformers: pip install -U transformers")
        return None
    if getattr(tokenizer, "response_template", None) and not (template.is_known or expected.has_grammar):
        tools = [{"name": name, "parameters": schema} for name, schema in expected.tools.items()]
        return tokenizer.get_response_parser(prefix=prompt, tools=tools)
    if not (expected.tools or template.thinks):
        return None
    fields = syntax.response_template(bool(expected.tools), template.thinks)
    return tokenizer.get_response_parser(fields, prefix=syntax.thinking[0] if is_thinking(template, prompt) else "")
