"""/v1/completions."""

import functools
from collections.abc import AsyncIterator
from typing import Any

from ..decode.picker import Odds
from .answers import Answer, Expected
from .choices import ChoicesWriter
from .detokenizing import TextStream
from .errors import RequestError
from .exchange import Exchange, Piece
from .lark import Allowed
from .orders import Options, Order, Served, orders_for, schema_of, stops_of
from .schemas import MAX_CHOICES, CompletionFields, read_body
from .templates import Prompt

MAX_ECHOED = 500_000
_KIND, _DEFAULT_LIMIT = "text_completion", 1024  # a base model may never end by itself
# For filling in the middle: the tokens before the prefix, the suffix and the middle, and those that end it.
_INFILLS = [[f"{a}fim_{part}{b}" for part in ("prefix", "suffix", "middle")] for a, b in (("<|", "|>"), ("<", ">"))]
_INFILL_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


class CompletionWriter(ChoicesWriter):
    def __init__(self, served: Served, body: bytes) -> None:
        fields = read_body(CompletionFields, body)
        if fields.best_of not in (None, 1, fields.n):
            raise RequestError("best_of", "this server does not support it", code="unsupported_parameter")
        added = served.tokenizer.get_added_vocab() if fields.suffix else {}
        infill = next(([added[x] for x in names] for names in _INFILLS if added.keys() >= set(names)), None)
        if infill and fields.echo:
            raise RequestError("echo", "it does not go with a suffix")
        schema = schema_of(fields.response_format)
        options = Options(
            "prompt",
            fields.max_tokens,
            fields.logprobs,
            schema and served.grammars.compile("response_format", Allowed(json=schema), None, "off"),
            _DEFAULT_LIMIT,
            scores_prompt=fields.echo and fields.logprobs is not None,
            stops=tuple(added[name] for name in _INFILL_ENDS if infill and name in added),
        )
        orders: list[Order] = []
        self._prompts: list[str | list[int]] = _prompts(fields)
        for given in self._prompts:
            ids = given if isinstance(given, list) else _encode(served, given, not infill) if given or infill else []
            if infill:
                ids = [infill[0], *ids, infill[1], *_encode(served, fields.suffix, False), infill[2]]

            def reader(ids: list[int] = ids) -> tuple[TextStream, Answer]:
                return TextStream(served.detokenizer, ids), Answer(Expected(stops_of(fields)))

            orders += orders_for(served, fields, Prompt(ids, ""), options, reader)
        count = sum(len(order.job.prompt) for order in orders) * (1 + (fields.logprobs or 0))
        if options.scores_prompt and count > MAX_ECHOED:
            raise RequestError("echo", f"expected at most {MAX_ECHOED} logprobs of prompts in all, got {count}")
        super().__init__(Exchange(served, orders, fields.n), fields, "cmpl")
        self._n, self._suffix = fields.n, "" if infill else fields.suffix
        self._echoes = [given if isinstance(given, str) else served.tokenizer.decode(given) for given in self._prompts]
        self._unechoed = set(range(len(orders)) if fields.echo else ())
        self._offsets = [0 if fields.echo else len(self._echoes[choice // fields.n]) for choice in range(len(orders))]

    async def whole(self) -> dict[str, Any]:
        pieces = await self._joined()
        return self._response(_KIND, await self.exchange.aside(lambda: list(map(self._choice, pieces))))

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        unfinished = set(range(len(self._offsets)))
        async for piece in self.exchange.pieces():
            if piece.finish or piece.parts or piece.scored:
                write = functools.partial(self._choice, piece)
                choice = await self.exchange.aside(write) if piece.choice in self._unechoed else write()
                yield self._last_chunk(_KIND, choice, unfinished) if piece.finish else self._chunk(_KIND, choice)
        if self._has_usage:
            yield self._response(_KIND, [])

    def _choice(self, piece: Piece) -> dict[str, Any]:
        job, text = self.exchange.orders[piece.choice].job, "".join(part[1] for part in piece.parts)
        scored: list[tuple[int, Odds | None]] = list(piece.scored)
        if piece.choice in self._unechoed:
            self._unechoed.remove(piece.choice)
            text = self._echoes[piece.choice // self._n] + text
            scored[:0] = zip(job.prompt, [None, *job.prompt_odds], strict=False)
        return {
            "index": piece.choice,
            "text": text + (self._suffix if piece.finish else ""),
            "logprobs": None if job.likeliest is None else self._logprobs(piece.choice, scored),
            "finish_reason": piece.finish or None,
        }

    def _logprobs(self, choice: int, scored: list[tuple[int, Odds | None]]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, odds in scored:
            own = self.exchange.logprob(token, odds.own if odds else 0)
            others = [self.exchange.logprob(*other) for other in odds.likeliest] if odds else []
            top = {_spelling(each): each["logprob"] for each in (*others, own)}
            row = _spelling(own), own["logprob"] if odds else None, top if odds else None, self._offsets[choice]
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            if token not in self.exchange.served.detokenizer.special:
                self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in own["bytes"])  # the characters it starts
        return columns


def _spelling(logprob: dict[str, Any]) -> str:
    """As OpenAI writes a token that is part of a character."""
    is_text = logprob["token"].encode() == bytes(logprob["bytes"])
    return str(logprob["token"]) if is_text else "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob["bytes"])


def _encode(served: Served, text: str, adds_special: bool) -> list[int]:
    served.template.encoder.check_length("prompt", [text], served.service.context)
    return served.template.encoder.plainly([text], adds_special)[0]


def _prompts(fields: CompletionFields) -> list[str | list[int]]:
    def are_ids(value: Any) -> bool:
        return isinstance(value, list) and set(map(type, value)) <= {int}

    given = fields.prompt
    prompts = [given] if isinstance(given, str) or are_ids(given) else given
    if not isinstance(prompts, list) or not all(isinstance(each, str) or are_ids(each) for each in prompts):
        raise RequestError("prompt", "expected a text, a list of token ids, or a list of either")
    if len(prompts) * fields.n > MAX_CHOICES:
        raise RequestError("prompt", f"expected at most {MAX_CHOICES} prompts times n, got {len(prompts) * fields.n}")
    return prompts
