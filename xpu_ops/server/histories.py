"""Rewrites a conversation that OpenAI's API takes, for a chat template that is stricter."""

from typing import Any

Message = dict[str, Any]
_FILLERS = {"user": "Hello.", "assistant": "OK."}


def alternating(messages: list[Message]) -> list[Message]:
    """The user speaks first, and the two take turns. A tool's result is part of the assistant's turn."""
    result: list[Message] = []
    for message in messages:
        role, last = message["role"], result[-1] if result else {"role": "system"}
        if role == "assistant" and not (message["content"] or message.get("tool_calls")):
            continue
        if role == last["role"] and role in _FILLERS and "tool_calls" not in last:
            result[-1] = message | {"content": "\n\n".join(filter(None, (last["content"], message["content"])))}
            continue
        if missing := {("system", "assistant"): "user", ("tool", "user"): "assistant"}.get((last["role"], role)):
            result.append({"role": missing, "content": _FILLERS[missing]})
        result.append(message)
    return result


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """A turn's further calls each get a turn of their own, just before their results."""
    result: list[Message] = []
    later: list[Any] = []  # calls that have no turn yet
    is_answered = True
    for message in messages:
        if message["role"] == "tool" and later and is_answered:
            call = next((call for call in later if call["id"] == message["tool_call_id"]), later[0])
            later.remove(call)
            result.append({"role": "assistant", "content": "", "tool_calls": [call]})
        elif message["role"] == "tool" and later:  # the first result may be that of any call
            call = next((call for call in later if call["id"] == message["tool_call_id"]), None)
            if call and call["id"] != result[-1]["tool_calls"][0]["id"]:
                later[later.index(call)], result[-1]["tool_calls"] = result[-1]["tool_calls"][0], [call]
        elif message["role"] != "tool":
            later = list(message.get("tool_calls", ())[1:])
            message = message | {"tool_calls": message["tool_calls"][:1]} if later else message
        is_answered = message["role"] == "tool"
        result.append(message)
    return result
