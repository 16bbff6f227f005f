"""Tool calls and reasoning in each family's syntax. What a family's own template writes is what its model does."""

import json
import random
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.server.families import FAMILIES, byte_tokenizer, needs_parser, tokenizer_of
from tests.server.hosts import NAME, Scripted, allowed_by, hosted
from xpu_ops.server.answers import CONTENT, REASONING, Answer, Expected, ToolCall
from xpu_ops.server.arguments import typed
from xpu_ops.server.chats import chat_exchange
from xpu_ops.server.orders import Served
from xpu_ops.server.schemas import ChatFields
from xpu_ops.server.templates import ChatTemplate

pytestmark = needs_parser


class Place(pydantic.BaseModel, extra="forbid"):
    floor: int = pydantic.Field(ge=0, le=99)


class Edit(pydantic.BaseModel, extra="forbid"):
    """The fields are in the order of the alphabet, as Gemma's template writes them."""

    count: int = pydantic.Field(ge=-9, le=999)
    force: bool
    mode: Literal["a", "bc"]
    note: str | None = pydantic.Field(None, pattern="^[a-c]{2}$")
    number: str = pydantic.Field(min_length=1, max_length=5)
    place: Place
    text: str
    words: list[str] = []


_EDIT = {"count": 3, "force": False, "mode": "bc", "number": "42", "place": {"floor": 2}}
_EDIT["text"] = ' if a < b:\n    say("é, {x: 1} <b>")\n'
_EDIT["words"] = ["a", "b"]
TOOLS = [
    {"type": "function", "function": {"name": "edit", "description": "Edits.", "parameters": Edit.model_json_schema()}},
    {"type": "function", "function": {"name": "look-around"}},
]
SCHEMAS = {"edit": Edit.model_json_schema(), "look-around": {}}
USER = {"role": "user", "content": "Mend it."}
_THOUGHT = "I should <b>edit</b>.\n\nYes."
_THINKING = ("qwen3", "qwen3.5", "qwen3.8", "mistral", "gemma4", "gpt-oss")
_VARIABLES = {"enable_thinking": True}
# As the templates that show no earlier call ask for one.
_ASKED = {"granite3": ("<|tool_call|>[{}]", ", "), "smollm3": ("<tool_call>\n{}\n</tool_call>", None)}
_ASKED["smollm3-gguf"] = _ASKED["smollm3"]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def server(family):
    with hosted(Scripted(tokenizer_of(family)), tokenizer_of(family)) as running:
        yield running


def calls_for(family):
    return [("edit", _EDIT), ("look-around", {})][: 1 if family in ("llama3", "gpt-oss") else 2]


def written(family, calls=(), content=""):
    """The prompt, and the answer as the family's template writes it, without the token that ends it."""
    tokenizer, reply = tokenizer_of(family), {"role": "assistant", "content": content}
    if family in _THINKING:
        reply |= {"thinking" if family == "gpt-oss" else "reasoning_content": _THOUGHT}
    if calls:
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        reply["tool_calls"] = [{"id": "a" * 9, "type": "function", "function": each} for each in functions]
    options = {"tools": TOOLS[:1], "tokenize": False, **_VARIABLES}
    prompt = tokenizer.apply_chat_template([USER], add_generation_prompt=True, **options)
    if calls and family in _ASKED:
        (form, comma), texts = _ASKED[family], [json.dumps(each, ensure_ascii=False) for each in functions]
        return prompt, form.format(comma.join(texts)) if comma else "\n".join(map(form.format, texts))
    whole = tokenizer.apply_chat_template([USER, reply], **options)
    answer = whole[whole.rindex(prompt[-20:]) + 20 :] if family.startswith("mistral") else whole.removeprefix(prompt)
    assert len(answer) < 1000
    for end in tokenizer.eos_token, "<|call|>", "<|tool_response>":
        answer = answer.partition(end)[0]
    return prompt, answer


def parsed(template, prompt, chunks, expected=None):
    answer = Answer(expected or Expected(tools=SCHEMAS), template, prompt)
    parts = [*(part for chunk in chunks for part in answer.add(chunk)), *answer.end()]
    calls = [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, ToolCall)]
    return *("".join(part[1] for part in parts if part[0] == field) for field in (REASONING, CONTENT)), calls


@pytest.mark.parametrize("has_calls", [True, False])
def test_an_answer_split_at_every_position(family, has_calls):
    calls, content = (calls_for(family), "") if has_calls else ([], 'Use <think> or {"name": "x"}.')
    template, (prompt, text) = ChatTemplate(tokenizer_of(family)), written(family, calls, content)
    thought = _THOUGHT if _THOUGHT in text else ""
    assert thought or family not in _THINKING or not has_calls
    for chunks in list(text), *([text[:cut], text[cut:]] for cut in range(len(text))):
        assert parsed(template, prompt, chunks) == (thought, content, calls)


def test_a_call_that_is_cut_short_is_no_call(family):
    template, (prompt, text) = ChatTemplate(tokenizer_of(family)), written(family, calls_for(family)[:1])
    for cut in range(text.index("count"), text.index("<b>", text.index("count"))):
        _, content, calls = parsed(template, prompt, [text[:cut]])
        assert not calls and content.endswith(
            text[text.index("count") : cut].rstrip() + content[len(content.rstrip()) :]
        )


def ask(server, **options):
    options = {"messages": [USER], "tools": TOOLS, "extra_body": {"chat_template_kwargs": _VARIABLES}} | options
    whole = server.client.chat.completions.create(model=NAME, **options).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(model=NAME, stream=True, **options):
        state.handle_chunk(chunk)
    results = [
        (
            getattr(choice.message, REASONING, ""),
            choice.message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()],
            choice.finish_reason,
        )
        for choice in (whole, state.current_completion_snapshot.choices[0])
    ]
    assert results[0] == results[1]
    return results[0], whole.message


def test_a_round_trip_through_the_client(family, server):
    calls = calls_for(family)
    server.service.text = written(family, calls)[1]
    result, message = ask(server)
    assert result == (_THOUGHT * (family in _THINKING), "", calls, "tool_calls")
    assert ask(server, parallel_tool_calls=False)[0][2] == calls[:1]

    server.service.text = written(family, content="Done.")[1]
    outputs = [{"role": "tool", "tool_call_id": call.id, "content": "All is well"} for call in message.tool_calls]
    developer = {"role": "developer", "content": "Be brief"}
    assert ask(server, messages=[developer, developer, USER, message, *outputs])[0][1:] == ("Done.", [], "stop")
    prompt = server.tokenizer.decode(server.service.jobs[-1].prompt)
    assert prompt.index("Edits.") < prompt.index("if a < b") < prompt.index("All is well")
    assert "Be brief" in prompt or family == "mistral-nemo"  # whose template has it only before a last user message


def test_the_responses_api(family, server):
    server.service.text, tools = (
        written(family, calls_for(family))[1],
        [x["function"] | {"type": "function"} for x in TOOLS],
    )
    options = {"model": NAME, "tools": tools, "extra_body": {"chat_template_kwargs": _VARIABLES}}
    with server.client.responses.stream(input=USER["content"], **options) as stream:
        for event in stream:
            type(event).model_validate(event.to_dict())
        items = stream.get_final_response().output
    thoughts = [item.content[0].text for item in items if item.type == "reasoning"]
    calls = [item for item in items if item.type == "function_call"]
    assert thoughts == [_THOUGHT] * (family in _THINKING)
    assert [(call.name, json.loads(call.arguments)) for call in calls] == calls_for(family)

    server.service.text = written(family, content="Done.")[1]
    outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": "All is well"} for call in calls]
    assert server.client.responses.create(input=[USER, *items, *outputs], **options).output_text == "Done."
    prompt = server.tokenizer.decode(server.service.jobs[-1].prompt)
    assert prompt.index("if a < b") < prompt.index("All is well") and (_THOUGHT in prompt) == (family in _THINKING)


def test_the_grammar_lets_a_model_write_what_it_has_learnt(family, server):
    # Without the ids and Python's spellings that some templates put in for earlier turns.
    server.service.text = re.sub(r'\[CALL_ID\]a+|, "id": "a+"', "", written(family, calls_for(family))[1])
    server.service.text = server.service.text.replace("False", "false")
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    for options in {"tool_choice": "required"}, {"tools": strict}:
        assert ask(server, **options)[0][2] == calls_for(family) and server.service.jobs[-1].constraint
    with pytest.raises(openai.InternalServerError, match="banned"):
        ask(server, tool_choice="none")
    server.service.text = written(family, content="Done.")[1]
    assert ask(server, tools=strict)[0][1] == ask(server, tool_choice="none")[0][1] == "Done."
    with pytest.raises(openai.InternalServerError, match="banned"):
        ask(server, tool_choice="required")


def wander(family, seed, **fields):
    """The answer of a model that takes any token which the grammar allows, and likes those that end things."""
    tokenizer, chance = tokenizer_of(family), random.Random(seed)
    served = Served(NAME, Scripted(tokenizer), tokenizer)
    ((job, stream, answer),) = chat_exchange(served, ChatFields(messages=[USER], **fields)).orders
    ends, plan, parts = ["\n</parameter>\n", "</think>", '"', *tokenizer.get_added_vocab()], [], []
    ends += ["<tool_call>", '{"type": "', '{"name":"', '[{"name": "rm"}]', '{"name": "rm"}']
    for _ in range(5000):
        allowed = allowed_by(job.constraint)
        if not plan or plan[0] not in allowed:
            plan = tokenizer.encode(chance.choice(sorted(ends)), add_special_tokens=False) * (chance.random() < 0.5)
        is_planned = plan and plan[0] in allowed
        token = plan.pop(0) if is_planned else chance.choice([x for x in allowed if x < 94] or allowed)
        if token in job.rules.stops:
            return [*parts, *answer.end()]
        job.constraint.add(token)
        parts += answer.add(stream.add(token))
    raise AssertionError(parts)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
def test_unions_in_a_strict_tool(family):
    unit = {"type": ["string", "null"], "enum": ["C", "F"]}
    day = {"anyOf": [{"type": "string", "pattern": "^[0-9]$"}, {"type": "string", "enum": ["now"]}]}
    schema = {"properties": {"day": day, "unit": unit}, "anyOf": [{"required": ["day"]}, {"required": ["unit"]}]}
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    parts = [part for seed in range(12) for part in wander(family, seed, tools=tools, tool_choice="required")]
    calls = [json.loads(part.arguments) for part in parts if isinstance(part, ToolCall)]
    assert all(call and set(call.values()) <= {*"CF0123456789", "now"} for call in calls)
    assert any("day" not in call for call in calls)


@pytest.mark.parametrize("family", ["llama3"], scope="module")
def test_json_that_names_no_tool_is_text_under_a_grammar(family, server):
    server.service.text = '{"type": "object"}'
    assert ask(server, tool_choice="none")[0][1] == server.service.text


@pytest.mark.parametrize("seed", range(3))
def test_whatever_the_grammar_allows_is_what_was_asked_for(family, seed):
    named = {"type": "function", "function": {"name": "edit"}}
    (call,) = (part for part in wander(family, seed, tools=TOOLS, tool_choice=named) if isinstance(part, ToolCall))
    assert call.name == "edit" and Edit.model_validate_json(call.arguments, strict=True)
    strict = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
    for part in (part for n in range(4) for part in wander(family, 4 * seed + n, tools=strict)):
        assert not isinstance(part, ToolCall) or Edit.model_validate_json(part.arguments, strict=True)
    parts = wander(family, seed, tools=TOOLS, tool_choice="none")
    assert "<tool_call>" not in "".join(part[1] for part in parts if part[0] == CONTENT) or "<tool_call>" not in str(
        ChatTemplate(tokenizer_of(family)).syntax
    )
    schema = {"type": "json_schema", "json_schema": {"schema": Edit.model_json_schema(), "strict": True}}
    parts = wander(family, seed, response_format=schema)
    assert Edit.model_validate_json("".join(part[1] for part in parts if part[0] == CONTENT), strict=True)


@pytest.mark.parametrize(
    ("family", "text", "content"),
    [
        ("llama3", '<|python_tag|>{"type": "function", "name": "look-around", "parameters": {}}', ""),
        ("gpt-oss", "<|channel|>commentary to=functions.look-around <|constrain|>json<|message|>{}", ""),
        ("qwen3", 'Let me see.\n\n<tool_call>\n{"name": "look-around"}\n</tool_call>\n', "Let me see."),
        ("qwen3", '<tool_call>{"name": "look-around", "arguments": "{}", "x": "</tool_call>"}</tool_call>', ""),
        ("qwen3.5", "<think>So.\n<tool_call>\n<function=look-around>\n</function>\n</tool_call>", ""),
        (
            "qwen3",
            'I use <tool_call></tool_call>.<tool_call>{"name": "look-around"}</tool_call>',
            "I use <tool_call></tool_call>.",
        ),
        (
            "qwen3",
            '<tool_call>{"a</tool_call><tool_call>{"name": "look-around"}</tool_call>',
            '<tool_call>{"a</tool_call>',
        ),
        (
            "qwen3.5",
            "<think><tool_call><function=edit></function></tool_call> No.</think>"
            "<tool_call><function=look-around></function></tool_call>",
            "",
        ),
        ("mistral-nemo", '[TOOL_CALLS][{"name": "look-around", "arguments": {}}] Wait.', "Wait."),
        ("granite3", '<think>So.</think><response>Yes.</response><|tool_call|>[{"name": "look-around"}]', "Yes."),
    ],
)
def test_other_ways_in_which_models_call(family, text, content):
    assert parsed(ChatTemplate(tokenizer_of(family)), "", text)[1:] == (content, [("look-around", {})])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("qwen3", 'So <tool_call>\n{"name": "edit", "arguments": {]\n</tool_call> it is. '),
        ("qwen3", "<tool_call>[1]</tool_call>"),
        ("qwen3", '<tool_call>{"name": "edit", "arguments": {"text": "x = {"}} y"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "edit"}, "arguments": {"count": 1}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "edit", "arguments": {"count": 1e999}}</tool_call>'),
        ("mistral", '[TOOL_CALLS]edit[ARGS]{"text": "x = {"} y"}'),
        ("granite3", "Use <response>ok</response> as the body."),
        ("qwen3.5", "<tool_call>\n<function=edit>\n<parameter=text\n</function>\n</tool_call>"),
    ],
)
def test_what_only_looks_like_a_call_stays_text(family, text):
    assert parsed(ChatTemplate(tokenizer_of(family)), "", text) == ("", text, [])


@pytest.mark.parametrize(
    ("family", "text", "calls"),
    [
        (
            "gemma4",
            '<|tool_call>call:f{-i:true,a-b:[<|"|>{x:"<|"|>]}<tool_call|>',
            [("f", {"-i": True, "a-b": ['{x:"']})],
        ),
        ("llama3", '{"name": "edit", "parameters": {}}; {"name": "edit", "parameters": {}}', [("edit", {})] * 2),
        ("gpt-oss", "<|channel|>analysis to=container.exec code<|message|>{}", [("container.exec", {})]),
    ],
)
def test_unusual_calls(family, text, calls):
    assert parsed(ChatTemplate(tokenizer_of(family)), "", text) == ("", "", calls)


def test_histories_that_strict_templates_refuse(family, server):
    def said(role, text, **more):
        return {"role": role, "content": text, **more}

    functions = [{"name": "edit", "arguments": '{"text": "one"}'}, {"name": "edit", "arguments": '{"text": two'}]
    calls = [{"id": f"call_{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    results = [said("tool", f"result {n}", tool_call_id=f"call_{n}") for n in (1, 0)]
    messages = [said("assistant", "greeting"), said("user", "first"), said("user", "second")]
    messages += [said("assistant", None, tool_calls=calls), *results, said("user", "third"), said("assistant", "")]
    server.service.text = written(family, content="Done.")[1]
    ask(server, messages=[*messages, said("developer", "fourth"), USER])
    prompt = server.tokenizer.decode(server.service.jobs[-1].prompt)
    places = [
        prompt.rindex(word) for word in ("greeting", "first", "second", "result 1", "result 0", "third", "fourth")
    ]
    assert (
        places == sorted(places) and places[2] < prompt.rindex("one") and places[2] < prompt.rindex("two") < places[3]
    )


@pytest.mark.parametrize("family", ["qwen3"], scope="module")
def test_a_namespace_of_tools(family, server):
    server.service.text = written(family, calls_for(family)[:1])[1]
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "files", "tools": [TOOLS[0]["function"]]}]
    call = server.client.responses.create(model=NAME, input="Hi", tools=tools).output[-1]
    assert (call.name, call.namespace) == ("edit", "files")


def test_a_stop_string_counts_in_the_content_alone():
    text, expected = "<think>\n3, 4\n</think>\n\n1, 2, 3, 4, 5", Expected(stops=["4"])
    assert parsed(ChatTemplate(tokenizer_of("qwen3")), "", text, expected) == ("3, 4", "1, 2, 3, ", [])


def test_a_tokenizer_with_a_response_template_of_its_own():
    tokenizer = byte_tokenizer("{{ messages[0].content }}<bot>", "</s> <bot>")
    calls = {"open": "<do>", "close": "</do>", "content": "json", "repeats": True}
    fields = {"content": {}, "thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls}
    tokenizer.response_template = {"start_anchor": "<bot>", "fields": fields}
    template, text = ChatTemplate(tokenizer), '<hm>So.</hm>Yes.<do>{"name": "edit", "arguments": {"count": 1}}</do>'
    assert parsed(template, "Hi<bot>", text) == ("So.", "Yes.", [("edit", {"count": 1})])
    assert parsed(template, "Hi<bot>", "<do>{]</do> No.")[1].startswith("{]")


@pytest.mark.parametrize(
    ("family", "effort", "shown"),
    [
        ("gpt-oss", "high", "Reasoning: high"),
        ("gpt-oss", "none", "Reasoning: low"),
        ("mistral", "minimal", '"reasoning_effort": "low"'),
        ("qwen3", "none", "<think>\n\n</think>"),
        ("qwen3.8", "high", "xhigh"),
        ("gemma4", "low", "<|think|>"),
        ("granite3", "high", "<think></think>"),
    ],
)
def test_reasoning_effort(family, effort, shown):
    template = ChatTemplate(tokenizer_of(family))
    assert template.has_switch and shown in template.prompt([USER], (), template.variables_for(effort)).text


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, '"1"', '"1"'),
        ({"type": "string", "pattern": "1"}, "1", "1"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", "true"),
        ({"type": "string", "minLength": 1}, '"use strict"', '"use strict"'),
        ({"type": "string", "enum": ["C"]}, '"C"', "C"),
        ({"enum": ["42", "43"]}, "42", "42"),
        ({"allOf": [{"type": "string"}]}, "42", "42"),
        ({"anyOf": [{"$ref": "#/properties/x"}] * 2000}, "1", 1),
        ({"type": "number"}, "NaN", "NaN"),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
    ],
)
def test_an_argument_without_quotes_has_its_schemas_type(schema, text, value):
    assert typed({"x": text}, {"properties": {"x": schema}}) == {"x": value}
