"""Turns messages and tools into a prompt, with the model's chat template, and makes up for what that leaves out."""

import functools
import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .encoding import Encoder
from .errors import RequestError
from .histories import Message, alternating, one_call_a_turn
from .syntaxes import HERMES, syntax_of

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_OPEN_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}  # of `apply_chat_template`
_USER: Message = {"role": "user", "content": "Hi"}
_NO_PARAMETERS = {"type": "object", "properties": {}}
_PROBE = {"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": _NO_PARAMETERS}}
_TOOLS = "You can call these tools:\n{}\n\nTo call one, write:\n{}\n\n"


class Prompt(NamedTuple):
    ids: list[int]
    text: str
    mark: int = 0
    """The tokens before the last user message."""


class ChatTemplate:
    """Messages are in transformers' form: text as `content`, and a call's `arguments` as an object."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, own = tokenizer, tokenizer.chat_template or ""
        self._source = "".join(own.values()) if isinstance(own, dict) else own
        known = syntax_of(self._source)
        self.is_known, self.syntax = known is not None, known or HERMES
        self.thinks = any(tag in self._source for tag in (self.syntax.thinking[0], "</think>"))
        self.has_switch = any(name in self._source for name in ("enable_thinking", "reasoning_effort", "if thinking"))
        self.encoder = Encoder(tokenizer, self._try([_USER, {"role": "assistant", "content": "Hi"}, _USER]))
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "messages", "conversations"} - _OPEN_ARGUMENTS

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] = (),
        variables: Mapping[str, Any] | None = None,
        context: int | None = None,
    ) -> Prompt:
        """`variables` go to the template. Raises `RequestError`, also for a text far longer than `context`."""
        if not self._source:
            raise RequestError("messages", "the model has no chat template: use /v1/completions")
        variables = dict(variables or {})
        if reserved := self._reserved & variables.keys():
            raise RequestError("chat_template_kwargs", f"{min(reserved)} is no variable of a template")
        variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
        adapted = self._adapted(messages, tools)
        if any(len(message.get("tool_calls", ())) > 1 for message in adapted) and self._calls_shown == 1:
            adapted = one_call_a_turn(adapted)
        shown = tools if tools and self._shows_tools else ()
        try:
            text = self._render(adapted, shown, **variables)
        except Exception as error:  # the template's own code
            try:
                text = self._render(adapted := alternating(adapted), shown, **variables)
            except Exception:
                raise RequestError("messages", f"the model's chat template refuses these messages: {error}") from None
        last = next((message["content"] for message in reversed(adapted) if message["role"] == "user"), "")
        ids, mark = self.encoder.encode(text, text.rfind(last.strip()[:64]), context)
        return Prompt(ids, text, mark)

    def variables_for(self, effort: str | None, thinks: bool | None = None) -> dict[str, Any]:
        """Those that set the reasoning, as nearly as the template can. `thinks` switches it on or off."""
        if effort is None and thinks is None:
            return {}
        thinks = effort != "none" if thinks is None else thinks
        variables: dict[str, Any] = {"enable_thinking": thinks, "thinking": thinks}
        if self._efforts and (effort or not thinks or "none" in self._efforts):
            wanted = EFFORTS.index(effort or ("high" if thinks else "none"))
            usable = [own for own in self._efforts if own != "none" or not thinks]
            variables["reasoning_effort"] = min(reversed(usable), key=lambda own: abs(EFFORTS.index(own) - wanted))
        return variables

    def tokens_to_parse(self) -> list[int]:
        """The special ones that a parser of answers must see."""
        own = str(getattr(self.tokenizer, "response_template", "")).replace("\\", "")
        added = self.tokenizer.added_tokens_decoder.items()
        return [number for number, token in added if self.syntax.mentions(token.content) or token.content in own]

    def _adapted(self, messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
        adapted: list[Message] = []
        names: dict[str, str] = {}
        for message in map(dict, messages):
            role = message["role"] = "system" if message["role"] == "developer" else message["role"]
            if role in ("user", "tool"):
                message["content"] = self.encoder.as_text(message["content"])
            if role == "system" and [x["role"] for x in adapted] == ["system"]:
                adapted[0]["content"] += "\n\n" + message["content"]
                continue
            if role == "system" and adapted and not self._takes_late_system:
                message["role"] = "user"
            if self.syntax.answer and "reasoning_content" in message and not message["content"]:
                message["thinking"] = message["reasoning_content"]
            if calls := message.pop("tool_calls", None):
                names |= {call["id"]: call["function"]["name"] for call in calls}
                self._add_calls(message, calls)
            if role == "tool":
                number = message.get("tool_call_id", "")
                message = {"name": names.get(number, "")} | message | {"tool_call_id": self._id(number)}
                if not self._shows_tools:
                    message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
                    if adapted and adapted[-1]["role"] == "user":  # some templates want the roles to alternate
                        message["content"] = f"{adapted.pop()['content']}\n{message['content']}"
            adapted.append(message)
        if tools and not self._shows_tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            example = self.syntax.write([("tool_name", {"parameter": "value"})])
            adapted[0]["content"] = _TOOLS.format(listed, example) + adapted[0]["content"]
        return adapted

    def _add_calls(self, message: Message, calls: list[Any]) -> None:
        if self._calls_shown:
            message["tool_calls"] = [call | {"id": self._id(call["id"])} for call in calls]
        else:
            written = self.syntax.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            message["content"] = f"{message['content']}\n{written}" if message["content"] else written

    def _id(self, given: str) -> str:
        is_fit = not self.syntax.has_short_ids or (len(given) == 9 and given.isalnum())
        return given if is_fit else hashlib.sha256(given.encode()).hexdigest()[:9]

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return "probe_tool" in self._try([_USER], [_PROBE])

    @functools.cached_property
    def _calls_shown(self) -> int:
        """Of an earlier turn: none, one, or two and so any number."""
        for count in (2, 1) if self._shows_tools else ():
            functions = [{"name": f"probe_call_{n}", "arguments": {}} for n in range(count)]
            calls = [{"id": str(n) * 9, "type": "function", "function": each} for n, each in enumerate(functions)]
            results = [{"role": "tool", "tool_call_id": call["id"], "content": "0"} for call in calls]
            text = self._try([_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results], [_PROBE])
            if f"probe_call_{count - 1}" in text:
                return count
        return 0

    @functools.cached_property
    def _takes_late_system(self) -> bool:
        late = {"role": "system", "content": "probe_system"}
        return "probe_system" in self._try([_USER, {"role": "assistant", "content": "Hi"}, late, _USER])

    @functools.cached_property
    def _efforts(self) -> list[str]:
        """Those that the template takes. One that takes any word gets the three that OpenAI's models know."""
        if "reasoning_effort" not in self._source:
            return []
        if self._try([_USER], reasoning_effort="probe"):
            return ["low", "medium", "high"]
        return [effort for effort in EFFORTS if self._try([_USER], reasoning_effort=effort)]

    def _render(self, messages: list[Message], tools: Sequence[Any], /, **variables: Any) -> str:
        return str(self.tokenizer.apply_chat_template(messages, tools=list(tools) or None, tokenize=False, **variables))

    def _try(self, messages: list[Message], tools: Sequence[Any] = (), **variables: Any) -> str:
        """Empty if the template refuses them."""
        try:
            return self._render(messages, tools, add_generation_prompt=True, **variables)
        except Exception:
            return ""
