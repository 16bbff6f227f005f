"""Turns a chat's messages, tools and format into an exchange with the engine."""

from typing import Any

from .answers import REASONING, Answer, Expected, is_thinking
from .detokenizing import TextStream
from .errors import RequestError
from .exchange import Exchange
from .histories import Message
from .lark import Allowed, Schema
from .orders import Options, Served, orders_for, schema_of, stops_of
from .schemas import ChatFields, MessageFields


def chat_exchange(served: Served, fields: ChatFields, field: str = "messages") -> Exchange:
    """`field` is what the request calls its messages."""
    template = served.template
    variables = template.variables_for(fields.reasoning_effort) | fields.chat_template_kwargs
    variables |= fields.model_dump(include={"continue_final_message", "add_generation_prompt"}, exclude_defaults=True)
    tools = [tool.model_dump(exclude={"function": {"strict"}}) for tool in fields.tools]
    prompt = template.prompt(list(map(_message, fields.messages)), tools, variables, served.service.context)

    allowed, grammar = _allowed(fields), None
    is_strict = any(schema.is_strict for schema in allowed.tools.values())
    if allowed.json or not allowed.text or is_strict or len(allowed.tools) < len(allowed.offered):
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
    mode, has_one_call, offered = fields.tool_choice, not fields.parallel_tool_calls, tuple(tools)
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
    return Allowed(mode != "required", schema, {} if mode == "none" else tools, has_one_call, offered)


def _name_in(choice: Any) -> str:
    """Chats have it inside `function`, and the Responses API beside `type`."""
    function = choice.get("function", choice) if isinstance(choice, dict) else None
    return str(function.get("name", "")) if isinstance(function, dict) else ""
