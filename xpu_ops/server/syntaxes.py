"""How each model family writes tool calls and reasoning: data for transformers' response parser and for grammars."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

NAME, ARGUMENTS = "\1", "\2"  # in `Syntax.call`
GEMMA_QUOTE = '<|"|>'
_TOOL = r"(?P<name>[\w.:\-]+?)"
_TEXT: dict[str, Any] = {"content_args": {"strip": False}}
_JSON_CALL = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'


class Syntax(NamedTuple):
    signs: tuple[str, ...]
    """A chat template that has all of these speaks it."""
    trigger: str
    """Starts the calls. `lead`, the first `call`, and `between` and a further one follow, and then `closing`."""
    call: str
    opens: str
    """A pattern for the parser: what comes before a call's body. It may capture the tool's `name`."""
    closes: str | None
    """What comes after the body, if it does not run to the next trigger or to the end."""
    between: str | None = None
    """None if an answer has only one call."""
    lead: str = ""
    closing: str = ""
    body: Mapping[str, Any] = _TEXT
    arguments: str = "json"
    """Or "xml", with a tag for each, or "gemma", which is JSON with bare keys and other quotes."""
    other_forms: tuple[tuple[str, str], ...] = ()
    """Further triggers that its models write, each with its `call`."""
    preamble: str = ""
    """Comes before a text that announces a call, and that ends as reasoning does."""
    follows_text: bool = True
    """Whether calls may come after some text."""
    thinking: tuple[str, str] = ("<think>", "</think>")
    answer: str = ""
    """Comes before the text, where all of an answer is in channels."""
    other_fields: Mapping[str, Any] = {}
    ends: tuple[str, ...] = ()
    """Tokens that end an answer with calls."""
    tokens: tuple[str, ...] = ()
    """Any further special ones that the parser must see."""
    has_short_ids: bool = False
    """Whether a call's id must be nine letters or digits."""

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """For a template that leaves an earlier turn's calls out. Only those whose arguments are JSON do."""
        texts = [
            self.call.replace(NAME, name).replace(ARGUMENTS, json.dumps(arguments, ensure_ascii=False))
            for name, arguments in calls
        ]
        return self.trigger + self.lead + (self.between or f"\n{self.trigger}").join(texts) + self.closing

    @property
    def is_bare(self) -> bool:
        """Whether a call is JSON with no tag, as an ordinary answer may be too."""
        return self.trigger.startswith("{")

    def mentions(self, token: str) -> bool:
        parts = self.trigger, self.call, self.answer, *self.thinking, *self.tokens
        return any(token in part for part in parts)

    def response_template(self, reads_calls: bool, thinks: bool) -> dict[str, Any]:
        fields: dict[str, Any] = {} if self.answer else {"content": _TEXT}
        if thinks:  # only at the start: a later tag is part of the text, as in an answer about such tags
            start = "" if self.answer else r"\A\s*"
            opening, closing = start + re.escape(self.thinking[0]), "<|end|>" if self.answer else self.thinking[1]
            fields["thinking"] = _TEXT | {"open_pattern": opening, "close": closing}
        if reads_calls:
            end = {"close": self.closes} if self.closes else {}
            if self.closes and self.arguments == "json" and not self.answer:  # a string in the call may hold the tag
                tag = re.escape(self.closes)
                end = {"close_pattern": rf"(?<=[}}\]]\s*){tag}|{tag}(?=\s*{re.escape(self.trigger)})"}
            if not self.closes and self.between == self.trigger:
                end = {"close_pattern": f"(?={re.escape(self.trigger)})"}
            named = {"name": "{name}"} if "<name>" in self.opens else {}
            value = {"opening": "{opening}", "body": "{content}", **named}
            fields["calls"] = {"open_pattern": f"(?P<opening>{self.opens})", **end, **self.body, "transform": value}
        return {"start_anchor_pattern": r"\A", "fields": fields | {n: _TEXT | f for n, f in self.other_fields.items()}}


HERMES = Syntax(
    signs=(),
    trigger="<tool_call>",
    call=f"\n{_JSON_CALL}\n</tool_call>",
    between="\n<tool_call>",
    opens=r"<tool_call>(?=\s*[{\[])",
    closes="</tool_call>",
)
_LISTED = HERMES._replace(lead="[", call=_JSON_CALL, between=", ", closing="]", closes=None)
_MISTRAL = {"trigger": "[TOOL_CALLS]", "thinking": ("[THINK]", "[/THINK]"), "has_short_ids": True}
_CHANNEL, _MESSAGE = r"<\|channel\|>", r"(?: ?<\|constrain\|> ?\w+| json| code)?<\|message\|>"
_RECIPIENT = rf" to=(?:functions\.)?+{_TOOL}"
_LLAMA_CALL = f'{NAME}", "parameters": {ARGUMENTS}}}'
_LLAMA_STARTS = [
    tag + start for tag in ("", "<|python_tag|>") for start in ('{"name": "', '{"type": "function", "name": "')
]
BARE_CALL = r'\{\s*"(?:name|type)"\s*:'  # how one starts that has no tag
_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>|\Z))"

# The first whose signs a template has is its own.
_SYNTAXES = (
    Syntax(  # gpt-oss
        signs=("<|channel|>", "<|message|>"),
        trigger="<|channel|>commentary to=functions.",
        call=f"{NAME} <|constrain|>json<|message|>{ARGUMENTS}",
        other_forms=((" to=functions.", f"{NAME}<|channel|>commentary json<|message|>{ARGUMENTS}"),),
        preamble="<|channel|>commentary<|message|>",
        opens=rf"(?:{_RECIPIENT}{_CHANNEL}\w+|{_CHANNEL}\w+{_RECIPIENT}){_MESSAGE}",
        closes="<|end|>",
        follows_text=False,
        thinking=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer="<|channel|>final<|message|>",
        other_fields={"content": {"open_pattern": rf"{_CHANNEL}(?:final|commentary){_MESSAGE}", "close": "<|end|>"}},
        ends=("<|call|>", "<|return|>"),
    ),
    Syntax(  # Gemma 4
        signs=("<|tool_call>",),
        trigger="<|tool_call>",
        call=f"call:{NAME}{ARGUMENTS}<tool_call|>",
        between="<|tool_call>",
        opens=rf"<\|tool_call>call:{_TOOL}(?=\{{)",
        closes="<tool_call|>",
        arguments="gemma",
        thinking=("<|channel>thought", "<channel|>"),
        ends=("<|tool_response>",),
        tokens=(GEMMA_QUOTE,),
    ),
    HERMES._replace(  # Mistral, from Small 3.2 on
        **_MISTRAL,  # type: ignore[arg-type]
        signs=("[TOOL_CALLS]", "[ARGS]"),
        call=f"{NAME}[ARGS]{ARGUMENTS}",
        between="[TOOL_CALLS]",
        opens=rf"\[TOOL_CALLS\] ?{_TOOL}(?:\[CALL_ID\]\w*)?\[ARGS\]",
        closes=None,
        tokens=("[CALL_ID]",),
    ),
    _LISTED._replace(**_MISTRAL, signs=("[TOOL_CALLS]",), opens=r"\[TOOL_CALLS\]"),  # type: ignore[arg-type]
    HERMES._replace(  # Qwen3.5 and Qwen3-Coder
        signs=("<function=", "<parameter="),
        call=f"\n<function={NAME}>\n{ARGUMENTS}</function>\n</tool_call>",
        opens=rf"<tool_call>\s*<function={_TOOL}>",
        body={"content": "xml-inline", "content_args": {"tag_pattern": _PARAMETER}},
        arguments="xml",
    ),
    HERMES._replace(signs=("<tool_call>",)),  # Qwen2.5, Qwen3, Granite 4 and SmolLM3
    _LISTED._replace(  # Granite 3
        signs=("<|start_of_role|>",),
        trigger="<|tool_call|>",
        opens=r"<\|tool_call\|>|<tool_call>",
        other_forms=(("<tool_call>", _JSON_CALL),),
        other_fields={
            "response": {
                "open_pattern": r"(?:\A|(?<=</think>))\s*<response>",
                "close_pattern": r"</response>\s*(?=\Z|<\|?tool_call)",
            }
        },
    ),
    Syntax(  # Llama 3
        signs=("<|start_header_id|>", "ipython"),
        trigger=_LLAMA_STARTS[0],
        call=_LLAMA_CALL,
        other_forms=tuple((start, _LLAMA_CALL) for start in _LLAMA_STARTS[1:]),
        opens=rf"\A\s*(?:<\|python_tag\|>\s*)?(?={BARE_CALL})",
        closes=None,
        follows_text=False,
        ends=("<|eom_id|>",),
        tokens=("<|python_tag|>",),
    ),
)


def syntax_of(template: str) -> Syntax | None:
    return next((syntax for syntax in _SYNTAXES if all(sign in template for sign in syntax.signs)), None)
