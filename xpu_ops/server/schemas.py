"""The requests' fields, and reading a body into them. A field that is not listed is passed over."""

import contextlib
import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from .errors import RequestError
from .templates import EFFORTS

MAX_CHOICES, MAX_MESSAGES, MAX_TOOLS, MAX_STOPS, MAX_STOP_LENGTH, MAX_LIKELIEST = 64, 4096, 512, 32, 256, 20
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
# Other servers' ways to ask for a grammar.
_GRAMMARS = ("grammar", "json_schema", "guided_json", "guided_regex", "guided_choice", "structured_outputs")


def joined_text(content: Any) -> Any:
    """Of a list of parts. Nothing that a part names, such as an image's URL, is ever fetched."""
    if not isinstance(content, list):
        return "" if content is None else content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in _TEXT_PARTS or not isinstance(text := part.get("text", part.get("refusal")), str):
            raise ValueError(f"expected parts of text, got {str(kind)[:40]}: this server takes text alone")
        texts.append(text)
    return "\n".join(texts)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, (str, int)) else value


def _json_object(value: Any) -> Any:
    return json.loads(value or "{}") if isinstance(value, str) else value


def _arguments(value: Any) -> Any:
    """A model may have written an earlier call badly, and templates need an object."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := _json_object(value), dict):
            json.dumps(parsed, ensure_ascii=False).encode()  # raises for half of a surrogate pair
            return parsed
    return {"invalid_json": value}


Content = Annotated[str, BeforeValidator(joined_text)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0, lt=1 << 30)]
Limit = Annotated[int, Field(ge=-1)]
Likeliest = Annotated[int, Field(ge=0, le=MAX_LIKELIEST)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS), BeforeValidator(_listed)
]
Effort = Literal[EFFORTS]  # type: ignore[valid-type]


class Fields(BaseModel):
    """A field that is null counts as left out."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class SamplingFields(Fields):
    """Those that a request shares with its `generation_config`."""

    temperature: Annotated[float, Field(ge=0, le=1e4)] | None = None
    top_k: Limit | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None


class GenerationFields(SamplingFields):
    model_config = ConfigDict(extra="allow")

    do_sample: bool | None = None
    max_new_tokens: Count | None = None
    max_length: Count | None = None
    min_new_tokens: Count | None = None
    min_length: Count | None = None
    eos_token_id: Annotated[list[Count], Field(max_length=256), BeforeValidator(_listed)] | None = None
    suppress_tokens: list[Count] = []
    stop_strings: Stops = []
    num_beams: Annotated[int, Field(ge=1, le=16)] | None = None


class StreamOptions(Fields):
    include_usage: bool = False


class JsonSchemaFormat(Fields):
    name: str | None = None
    schema_: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = False


class ResponseFormat(JsonSchemaFormat):
    """The Responses API has the schema here, and chats have it in `json_schema`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchemaFormat | None = None


class FunctionFields(Fields):
    name: Annotated[str, Field(pattern=r"^[\w.:\-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class ToolFields(Fields):
    type: Literal["function"] = "function"
    function: FunctionFields


class CalledFunction(Fields):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_arguments)] = {}


class CallFields(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class MessageFields(Fields):
    role: Annotated[str, Field(pattern=r"^[\w .\-]{1,64}$")]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[CallFields] | None = None
    tool_call_id: str | None = None


class CommonFields(SamplingFields):
    lacking: ClassVar[tuple[str, ...]] = _GRAMMARS
    """The fields that we lack, and without which the answer would be wrong."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Limit | None = None
    seed: int | None = None
    stop: Stops = []
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[Count, Annotated[float, Field(ge=-100, le=100)]] = {}
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    generation_config: Annotated[GenerationFields, BeforeValidator(_json_object)] | None = None


class ChatFields(CommonFields):
    lacking = (*_GRAMMARS, "audio", "functions", "function_call", "web_search_options")

    messages: Annotated[list[MessageFields], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Limit | None = None
    modalities: list[Literal["text"]] = []
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tools: Annotated[list[ToolFields], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class CompletionFields(CommonFields):
    prompt: Any
    suffix: str = ""
    echo: bool = False
    logprobs: Likeliest | None = None
    best_of: int | None = None


class ReasoningFields(Fields):
    effort: Effort | None = None


class TextFields(Fields):
    format: ResponseFormat = ResponseFormat()


class ResponseFields(CommonFields):
    lacking = (*_GRAMMARS, "previous_response_id", "conversation", "background", "prompt")

    input: Any
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    n: Literal[1] = 1
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningFields = ReasoningFields()
    text: TextFields = TextFields()
    include: list[str] = []
    top_logprobs: Likeliest = 0
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}


Some = TypeVar("Some", bound=Fields)
Whole = TypeVar("Whole", bound=CommonFields)


def read_body(kind: type[Whole], body: bytes) -> Whole:
    try:
        given = json.loads(body, parse_constant=int)  # `int` refuses NaN and Infinity
        if not isinstance(given, dict):
            raise RequestError(None, "expected a JSON object as the body")
        _check_text(given, ())
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise RequestError(None, f"expected JSON in UTF-8 as the body: {error}") from None
    for name in kind.lacking:
        if given.get(name):
            raise RequestError(name, "this server does not support it", code="unsupported_parameter")
    return validated(kind, given)


def validated(kind: type[Some], given: Any, *path: str | int) -> Some:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        raise RequestError(_field((*path, *first["loc"])), first["msg"].removeprefix("Value error, ")) from None


def _check_text(value: Any, path: tuple[str | int, ...]) -> None:
    """JSON can spell half of a surrogate pair, which is no text."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise RequestError(_field(path), "expected Unicode text, got half of a surrogate pair") from None
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, int) or not isinstance(key, int):
                _check_text(key, path)
                _check_text(item, (*path, key))


def _field(path: tuple[str | int, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path).removeprefix(".")
