"""/v1/responses: a chat in another form. Nothing is stored, so each request brings the whole conversation."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from .answers import CONTENT, REASONING, Part, ToolCall
from .conversations import chat_exchange
from .errors import RequestError
from .orders import Served
from .schemas import (
    MAX_MESSAGES,
    MAX_TOOLS,
    CallFields,
    ChatFields,
    CommonFields,
    FunctionFields,
    MessageFields,
    ResponseFields,
    ToolFields,
    read_body,
    validated,
)

Event = dict[str, Any]
_PART_TYPES = {CONTENT: "output_text", REASONING: "reasoning_text"}


class ResponseWriter:
    def __init__(self, served: Served, body: bytes) -> None:
        fields = read_body(ResponseFields, body)
        functions = list(_functions(fields.tools, "tools"))
        if len({function.name for function, _ in functions}) < len({(x.name, space) for x, space in functions}):
            raise RequestError("tools", "expected functions whose names differ, also across namespaces")
        self._namespaces = {function.name: {"namespace": space} for function, space in functions if space}
        chat = _as_chat(fields, [function for function, _ in functions])
        self.exchange, self.streams = chat_exchange(served, chat, "input"), fields.stream
        self._output: list[dict[str, Any]] = []
        repeated = "instructions max_output_tokens metadata parallel_tool_calls temperature tool_choice tools top_p"
        self._response: dict[str, Any] = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "text": {"format": {"type": "text"} | fields.text.format.model_dump(by_alias=True, exclude_unset=True)},
            **fields.model_dump(include=set(repeated.split())),
        }
        self._numbers = itertools.count()
        self._field = ""  # of the text that is being written
        self._texts: list[str] = []
        self._logprobs: list[dict[str, Any]] = []
        self._sent_logprobs = 0

    async def whole(self) -> dict[str, Any]:
        async for _ in self.events():
            pass
        return self._response

    async def events(self) -> AsyncIterator[Event]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)
        async for piece in self.exchange.pieces():
            if not self.exchange.orders[0].answer.is_reasoning:
                self._logprobs += self.exchange.logprobs(piece.scored)
            for part in piece.parts:
                for event in self._add(part):
                    yield event
            status = "incomplete" if piece.finish == "length" else "completed"
        for event in itertools.chain(() if self._output else self._open(CONTENT), self._close(status)):
            yield event
        usage = self.exchange.usage()
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
        }
        yield self._event(status, response=self._response)

    def failure(self, error: RequestError) -> Event:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._response)

    def _add(self, part: Part) -> Iterator[Event]:
        if isinstance(part, ToolCall):
            yield from self._close("completed")
            names = {"call_id": part.id, "name": part.name, **self._namespaces.get(part.name, {})}
            yield self._begin("fc", type="function_call", **names, arguments="")
            yield self._item_event("function_call_arguments.delta", delta=part.arguments)
            yield self._item_event("function_call_arguments.done", name=part.name, arguments=part.arguments)
            yield self._finish("completed", arguments=part.arguments)
            return
        if part[0] != self._field:
            yield from self._close("completed")
            yield from self._open(part[0])
        self._texts.append(part[1])
        scored = {"logprobs": self._logprobs[self._sent_logprobs :]} if part[0] == CONTENT else {}
        self._sent_logprobs = len(self._logprobs)
        yield self._item_event(f"{_PART_TYPES[part[0]]}.delta", content_index=0, delta=part[1], **scored)

    def _open(self, field: str) -> Iterator[Event]:
        self._field, self._texts = field, []
        if field == CONTENT:
            yield self._begin("msg", type="message", role="assistant", content=[])
        else:
            yield self._begin("rs", type="reasoning", summary=[], content=[])
        yield self._item_event("content_part.added", content_index=0, part=self._part([]))

    def _close(self, status: str) -> Iterator[Event]:
        if self._field:
            part = self._part(self._logprobs)
            done = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **done)
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._finish(status, content=[part])
            if self._field == CONTENT:
                self._logprobs = []
            self._field, self._sent_logprobs = "", 0

    def _part(self, logprobs: list[Any]) -> dict[str, Any]:
        part = {"type": _PART_TYPES[self._field], "text": "".join(self._texts)}
        return part | {"annotations": [], "logprobs": logprobs} if self._field == CONTENT else part

    def _begin(self, prefix: str, **item: Any) -> Event:
        self._output.append({"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **item})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _finish(self, status: str, **changes: Any) -> Event:
        self._output[-1] = self._output[-1] | {"status": status, **changes}
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _item_event(self, kind: str, **values: Any) -> Event:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **values)

    def _event(self, kind: str, **values: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **values}


def _functions(tools: Any, *path: str | int, namespace: str = "") -> Iterator[tuple[FunctionFields, str]]:
    """Each with its namespace. A tool such as a web search would be the server's to run, and is left out."""
    for number, tool in enumerate(tools if isinstance(tools, list) else [tools]):
        kind = tool.get("type", "function") if isinstance(tool, dict) else None
        if kind == "namespace" and not namespace:
            yield from _functions(tool.get("tools", []), *path, number, namespace=str(tool.get("name")))
        elif kind == "custom":
            raise RequestError("tools", "this server does not support custom tools: give them as functions")
        elif kind in ("function", None):
            yield validated(FunctionFields, tool.get("function", tool) if kind else tool, *path, number), namespace


def _as_chat(fields: ResponseFields, functions: list[FunctionFields]) -> ChatFields:
    if len(functions) > MAX_TOOLS:
        raise RequestError("tools", f"expected at most {MAX_TOOLS} functions, got {len(functions)}")
    shared = {*CommonFields.model_fields, "tool_choice", "parallel_tool_calls", "top_logprobs", "chat_template_kwargs"}
    values: dict[str, Any] = {name: getattr(fields, name) for name in shared} | {
        "messages": _messages(fields),
        "tools": [ToolFields(function=function) for function in functions],
        "max_completion_tokens": fields.max_output_tokens,
        "logprobs": "message.output_text.logprobs" in fields.include,
        "reasoning_effort": fields.reasoning.effort,
    }
    if fields.text.format.type != "text":
        values["response_format"] = fields.text.format
    return ChatFields.model_construct(**values)


def _messages(fields: ResponseFields) -> list[MessageFields]:
    """The reasoning, the text and the calls of one turn are items of their own here, and one message in a chat."""
    items = fields.input
    is_list = isinstance(items, list) and 0 < len(items) <= MAX_MESSAGES and all(isinstance(x, dict) for x in items)
    if isinstance(items, str) or (is_list and all(x.get("type") in ("input_text", "text") for x in items)):
        items = [{"role": "user", "content": items}]
    elif not is_list:
        raise RequestError("input", f"expected a text, or a list of 1 to {MAX_MESSAGES} items")
    messages = [MessageFields(role="system", content=fields.instructions)] if fields.instructions else []
    for number, item in enumerate(items):
        kind, given = item.get("type", "message"), item
        if kind == "function_call_output":
            given = {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
        elif kind in ("reasoning", "function_call"):
            given = {"role": "assistant", "content": item.get("content") or item.get("summary")}
        elif kind != "message":
            raise RequestError(f"input[{number}].type", f"this server does not support {str(kind)[:40]}")
        message = validated(MessageFields, given, "input", number)
        if kind == "reasoning":
            message = MessageFields(role="assistant", reasoning_content=message.content)
        if kind == "function_call":
            message.tool_calls = [validated(CallFields, {"id": item.get("call_id"), "function": item}, "input", number)]
        last = messages[-1] if messages and messages[-1].role == message.role == "assistant" else None
        if last and kind != "reasoning" and not (last.content and message.content):
            last.content += message.content
            last.tool_calls = [*(last.tool_calls or ()), *(message.tool_calls or ())]
        else:
            messages.append(message)
    return messages
