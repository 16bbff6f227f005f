"""Turns a request's fields into jobs for the engine, each with what reads its answer."""

import dataclasses
import math
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from ..decode.picker import Steering
from ..decode.sampler import Rules
from ..engine.jobs import Job
from ..hf.serving.service import Service
from ..hf.serving.settings import generate_only
from .answers import Answer
from .detokenizing import Detokenizer, TextStream
from .errors import RequestError, too_long
from .grammars import Grammar, Grammars
from .lark import Schema
from .schemas import CommonFields, GenerationFields, ResponseFormat
from .templates import ChatTemplate, Prompt

_COLDEST = 1e-5  # a lower temperature can overflow the logits, and takes the likeliest token
_SEED_STEP = 0x9E3779B97F4A7C15  # between the answers to one request


class Served:
    """The model, and what turns its text into tokens and back."""

    def __init__(self, name: str, service: Service, tokenizer: Any) -> None:
        self.name, self.service, self.tokenizer = name, service, tokenizer
        self.template, self.detokenizer = ChatTemplate(tokenizer), Detokenizer(tokenizer)
        special, syntax = self.detokenizer.special.items(), self.template.syntax
        self.stops = tuple(dict.fromkeys([*service.defaults.rules.stops, *(n for n, x in special if x in syntax.ends)]))
        self.shown = self.template.tokens_to_parse()
        self.grammars = Grammars(tokenizer, service.vocabulary, self.stops)

    def check_name(self, name: str | None) -> None:
        if name and name.removesuffix("@main") != self.name:
            problem = f"this server is pinned to {self.name!r}, got {name[:200]!r}"
            raise RequestError("model", problem, code="model_not_found")


class Order(NamedTuple):
    """One choice of a response."""

    job: Job
    stream: TextStream
    answer: Answer


class Options(NamedTuple):
    """What each API has a field of its own for."""

    field: str
    """The prompt's."""
    limit: int | None
    """Of the answer's tokens. -1 stands for none, and None for `default_limit`."""
    likeliest: int | None
    grammar: Grammar | None = None
    default_limit: int = -1
    scores_prompt: bool = False
    stops: tuple[int, ...] = ()


def orders_for(
    served: Served,
    fields: CommonFields,
    prompt: Prompt,
    options: Options,
    reader: Callable[[], tuple[TextStream, Answer]],
) -> list[Order]:
    service, length = served.service, len(prompt.ids)
    served.check_name(fields.model)
    if not length:
        raise RequestError(options.field, "expected at least one token, got none")
    config = fields.generation_config or GenerationFields()
    limits = options.limit, config.max_new_tokens, config.max_length and max(config.max_length - length, 0)
    limit = next((limit for limit in limits if limit is not None), options.default_limit)
    if length + (limit != 0) > service.context:
        raise too_long(options.field, service.context, str(length))
    for name, ids in (options.field, prompt.ids), ("logit_bias", fields.logit_bias):
        if ids and not 0 <= min(ids) <= max(ids) < (count := service.ids):
            odd = next(token for token in ids if not 0 <= token < count)
            raise RequestError(name, f"expected token ids from 0 to {service.ids - 1}, got {odd}")
    if options.likeliest is not None:
        served.grammars.check("logprobs")

    rules, settings = _rules(served, fields, config, options, length), _settings(served, config)
    bias = {**fields.logit_bias, **service.defaults.bias, **dict.fromkeys(config.suppress_tokens, -math.inf)}
    steering = Steering(bias, fields.frequency_penalty, fields.presence_penalty)
    if "num_beams" in settings and (options.grammar or options.likeliest is not None or any(steering[1:])):
        raise RequestError("generation_config", "beam search takes no schema, forced tool, logprobs or penalty")
    limit = service.context - length if limit < 0 else min(limit, service.context - length)
    seed, orders = secrets.randbits(63) if fields.seed is None or fields.seed == -1 else fields.seed, []
    for number in range(fields.n):
        job = Job(
            prompt.ids,
            limit,
            dataclasses.replace(rules, seed=(seed + number * _SEED_STEP) % (1 << 63)),
            steering=steering,
            constraint=options.grammar and options.grammar.copy(),
            likeliest=options.likeliest,
            scores_prompt=options.scores_prompt,
            mark=prompt.mark,
            settings=settings,
        )
        orders.append(Order(job, *reader()))
    return orders


def stops_of(fields: CommonFields) -> list[str]:
    return list(filter(None, fields.stop or (fields.generation_config or GenerationFields()).stop_strings))


def schema_of(given: ResponseFormat) -> Schema | None:
    """A schema that is not strict may have keywords that llguidance lacks."""
    if given.type == "text":
        return None
    own = given.json_schema or given
    if given.type == "json_schema" and "schema_" not in own.model_fields_set:
        raise RequestError("response_format", "expected a schema in json_schema")
    return Schema(own.schema_ or ({"type": "object"} if given.type == "json_object" else {}), own.strict)


def _rules(served: Served, fields: CommonFields, config: GenerationFields, options: Options, length: int) -> Rules:
    """A request's own field comes first, then its `generation_config`, and then the model's."""
    defaults = served.service.defaults

    def given(name: str, default: Any) -> Any:
        return next((value for x in (fields, config) if (value := getattr(x, name, None)) is not None), default)

    own = defaults.rules
    temperature, top_p = given("temperature", own.temperature), given("top_p", own.top_p)
    draws = given("do_sample", own.draws or not fields.generation_config or fields.temperature is not None)
    draws = draws and temperature >= _COLDEST and top_p > 0
    stops = (*served.stops, *options.stops)
    if not options.grammar:
        stops = () if fields.ignore_eos else tuple(given("eos_token_id", stops))
    least = given("min_new_tokens", defaults.least_tokens)
    return Rules(
        penalty=given("repetition_penalty", own.penalty),
        stops=tuple(stop for stop in stops if stop < served.service.ids),
        least_length=0 if options.grammar else max(least and length + least, given("min_length", own.least_length)),
        temperature=temperature if draws else 1.0,
        top_k=min(max(given("top_k", own.top_k), 0), served.service.vocabulary),
        top_p=top_p,
        min_p=given("min_p", own.min_p),
        draws=draws,
    )


def _settings(served: Served, config: GenerationFields) -> dict[str, Any]:
    given = dict(config)
    for name in "custom_generate", "trust_remote_code", "watermarking_config":
        if given.get(name):
            raise RequestError("generation_config", f"this server runs no {name}")
    settings = generate_only({**served.service.defaults.settings, **{n: x for n, x in given.items() if x is not None}})
    # `generate` would index the logits with these on the device, where a bad one spoils every other request.
    for name in "forced_bos_token_id", "forced_eos_token_id":
        ids = value if isinstance(value := settings.get(name, []), list) else [value]
        if not all(isinstance(token, int) and 0 <= token < served.service.ids for token in ids):
            raise RequestError("generation_config", f"expected token ids of the model as {name}")
    return settings
