"""/v1/chat/completions."""

import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from .answers import CONTENT, REASONING, Answer, Expected, ToolCall, is_thinking
from .detokenizing import TextStream
from .errors import RequestError
from .exchange import Exchange, Piece
from .grammars import Allowed, Schema
from .orders import Options, Served, orders_for, schema_of, stops_of
from .schemas import ChatFields, CommonFields, MessageFields, read_body
from .templates import Message


def chat_exchange(served: Served, fields: ChatFields, field: str = "messages") -> Exchange:
    """`field` is what the request calls its messages."""
    template = served.template
    variables = template.variables_for(fields.reasoning_effort) | fields.chat_template_kwargs
    variables |= fields.model_dump(include={"continue_final_message", "add_generation_prompt"}, exclude_defaults=True)
    tools = [tool.model_dump(exclude={"function": {"strict"}}) for tool in fields.tools]
    prompt = template.prompt(list(map(_message, fields.messages)), tools, variables)

    allowed, grammar = _allowed(fields), None
    is_strict = any(schema.is_strict for schema in allowed.tools.values())
    if (
        allowed.json
        or not allowed.text
        or is_strict
        or len(allowed.tools) < len({x.function.name for x in fields.tools})
    ):
        has_thought = prompt.text.rstrip().endswith(template.syntax.thinking[1]) and not template.syntax.answer
        may_think = template.thinks and not has_thought and hasattr(served.tokenizer, "get_response_parser")
        thinking = "open" if is_thinking(template, prompt.text) else "optional" if may_think else "off"
        subject = "tools" if allowed.tools or not allowed.json else "response_format"
        grammar = served.grammars.compile(subject, allowed, template.syntax, thinking)
    schemas = {name: schema.value for name, schema in allowed.tools.items()}
    expected = Expected(stops_of(fields), schemas, allowed.has_one_call, grammar is not None)

    def reader() -> tuple[TextStream, Answer]:
        answer = Answer(expected, template, prompt.text)
        before = prompt.ids if variables.get("continue_final_message") else ()
        return TextStream(served.detokenizer, before, served.shown if answer.is_parsed else ()), answer

    limit = fields.max_tokens if fields.max_completion_tokens is None else fields.max_completion_tokens
    options = Options(field, limit, fields.top_logprobs if fields.logprobs or fields.top_logprobs else None, grammar)
    return Exchange(served, orders_for(served, fields, prompt, options, reader), fields.n)


def _message(fields: MessageFields) -> Message:
    message = fields.model_dump(exclude={"reasoning", "tool_calls"}, exclude_none=True)
    if fields.reasoning is not None:
        message.setdefault(REASONING, fields.reasoning)
    return message | ({"tool_calls": [call.model_dump() for call in fields.tool_calls]} if fields.tool_calls else {})


def _allowed(fields: ChatFields) -> Allowed:
    tools = {tool.function.name: Schema(tool.function.parameters, tool.function.strict) for tool in fields.tools}
    mode, has_one_call = fields.tool_choice, not fields.parallel_tool_calls
    if isinstance(mode, dict):
        subset = mode.get("allowed_tools", mode) if mode.get("type") == "allowed_tools" else None
        has_one_call |= subset is None
        chosen = [mode] if subset is None else subset.get("tools") if isinstance(subset, dict) else None
        names = list(map(_name_in, chosen)) if isinstance(chosen, list) else [""]
        if unknown := [name for name in names if name not in tools]:
            raise RequestError("tool_choice", f"expected the name of a function in tools, got {unknown[0][:128]!r}")
        mode, tools = "required" if subset is None else subset.get("mode", "auto"), {n: tools[n] for n in names}
    if mode not in ("none", "auto", "required"):
        raise RequestError("tool_choice", 'expected "none", "auto", "required" or a function')
    if mode == "required" and not tools:
        raise RequestError("tool_choice", "a call is required, and there are no tools")
    schema = None if mode == "required" else schema_of(fields.response_format)
    return Allowed(mode != "required", schema, {} if mode == "none" else tools, has_one_call)


def _name_in(choice: Any) -> str:
    """Chats have it inside `function`, and the Responses API beside `type`."""
    function = choice.get("function", choice) if isinstance(choice, dict) else None
    return str(function.get("name", "")) if isinstance(function, dict) else ""


class ChoicesWriter:
    """What chats and completions have in common."""

    def __init__(self, exchange: Exchange, fields: CommonFields, prefix: str) -> None:
        self.exchange, self.streams, self._has_usage = exchange, fields.stream, fields.stream_options.include_usage
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = exchange.served.name

    def failure(self, error: RequestError) -> dict[str, Any]:
        return error.body()

    def _response(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {**self._head, "object": kind, "choices": choices, "usage": self.exchange.usage()}

    def _chunk(self, kind: str, choice: dict[str, Any]) -> dict[str, Any]:
        return {**self._head, "object": kind, "choices": [choice], **({"usage": None} if self._has_usage else {})}

    def _last_chunk(self, kind: str, choice: dict[str, Any], unfinished: set[int]) -> dict[str, Any]:
        """Of a choice. Unless the usage gets a chunk of its own, the last choice's has it."""
        unfinished.remove(choice["index"])
        return self._chunk(kind, choice) if unfinished or self._has_usage else self._response(kind, [choice])

    async def _joined(self) -> list[Piece]:
        """One piece for each choice."""
        joined = [Piece(choice, [], [], "") for choice in range(len(self.exchange.orders))]
        async for choice, parts, scored, finish in self.exchange.pieces():
            joined[choice].parts.extend(parts)
            joined[choice].scored.extend(scored)
            joined[choice] = joined[choice]._replace(finish=finish)
        return joined


class ChatWriter(ChoicesWriter):
    def __init__(self, served: Served, body: bytes) -> None:
        fields = read_body(ChatFields, body)
        super().__init__(chat_exchange(served, fields), fields, "chatcmpl")
        self._calls = [0] * fields.n

    async def whole(self) -> dict[str, Any]:
        choices = []
        for piece in await self._joined():
            message = self._delta(piece)
            message = {"role": "assistant", CONTENT: None if "tool_calls" in message else "", **message}
            choices.append(self._choice(piece, "message", message, piece.finish))
        return self._response("chat.completion", choices)

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        kind, unfinished = "chat.completion.chunk", set(range(len(self._calls)))
        for choice in unfinished:
            yield self._chunk(kind, {"index": choice, "delta": {"role": "assistant"}, "finish_reason": None})
        async for piece in self.exchange.pieces():
            if piece.parts or piece.scored:
                yield self._chunk(kind, self._choice(piece, "delta", self._delta(piece), None))
            if piece.finish:
                last = {"index": piece.choice, "delta": {}, "finish_reason": piece.finish}
                yield self._last_chunk(kind, last, unfinished)
        if self._has_usage:
            yield self._response(kind, [])

    def _delta(self, piece: Piece) -> dict[str, Any]:
        texts, calls = defaultdict(list), []
        for part in piece.parts:
            if isinstance(part, ToolCall):
                call = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}
                calls.append(call | {"index": self._calls[piece.choice]} if self.streams else call)
                self._calls[piece.choice] += 1
            else:
                texts[part[0]].append(part[1])
        return {field: "".join(own) for field, own in texts.items()} | ({"tool_calls": calls} if calls else {})

    def _choice(self, piece: Piece, name: str, message: dict[str, Any], finish: str | None) -> dict[str, Any]:
        is_scored = self.exchange.orders[0].job.likeliest is not None
        logprobs = {"content": self.exchange.logprobs(piece.scored), "refusal": None} if is_scored else None
        return {"index": piece.choice, name: message, "logprobs": logprobs, "finish_reason": finish}
