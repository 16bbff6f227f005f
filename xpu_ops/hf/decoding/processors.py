"""A call's logits processors and its choice of a token: in the sampling kernel as far as that gives stock's result."""

import inspect
import math
import operator
from typing import Any

import torch
from torch import Tensor

from ...decode.sampler import Progress, Rules, Sampler
from . import seams
from .text import Text

_FIRST_WARPER = 2  # of the kernel's stages. Those before it read tensors once, which the caller's code may edit later.


def is_callers(processor: Any) -> bool:
    """Whether a processor or a criterion runs code that is not transformers' own."""
    return not seams.is_unchanged(processor, type(processor)) or any(map(inspect.isroutine, vars(processor).values()))


class Chooser:
    """`has_callers_code` says whether a processor or a criterion does."""

    def __init__(self, processors: Any, sampler: Sampler, prompt: Tensor, draws: bool, has_callers_code: bool) -> None:
        self._sampler, self._draws = sampler, draws
        self._in_torch, rules = split_processors(processors, prompt, draws, has_callers_code)
        self._in_kernel = type(processors)(processors[len(self._in_torch) :])
        self._settings = self._read_settings()
        sampler.begin(rules, prompt)

    @property
    def uses_torch(self) -> bool:
        return bool(self._in_torch)

    def choose(
        self, text: Text, logits: Tensor, progress: Progress, *, keeps_scores: bool, avoids_kernel: bool
    ) -> tuple[Tensor | None, bool]:
        """Queues the sampler's next tokens. Processors may change `logits`, which are fp32 if there are any in torch.

        Returns the scores if they are to be kept, and whether the tokens are sure to be in the vocabulary.
        """
        scores = self._in_torch(text.ids, logits) if self._in_torch else logits
        is_usual = (scores.shape, scores.dtype, scores.device) == (logits.shape, logits.dtype, logits.device)
        avoids_kernel |= not is_usual
        if self._in_kernel and (avoids_kernel or self._have_changed()):
            scores = self._in_kernel(text.ids, scores if self._in_torch else scores.to(torch.float32, copy=True))
            self._in_torch, self._in_kernel = type(self._in_torch)([*self._in_torch, *self._in_kernel]), []
            self._sampler.begin(Rules(draws=self._draws), text.ids)
        if avoids_kernel:
            self._sampler.set(self._chosen_by_torch(scores, progress), progress.cached)
            return scores if self._in_torch else scores.to(torch.float32, copy=True), False
        if not keeps_scores or (self._in_torch and not self._in_kernel):
            self._sampler.choose(scores, text.length, progress, None)
            return scores, True
        kept = torch.empty(scores.shape, dtype=torch.float32, device=scores.device)
        self._sampler.choose(scores, text.length, progress, kept)
        return kept, True

    def _read_settings(self) -> list[Any]:
        return [value for processor in self._in_kernel for value in vars(processor).values()]

    def _have_changed(self) -> bool:
        """A processor, a criterion or a streamer may set a warper's temperature, say."""
        return not all(map(operator.is_, self._read_settings(), self._settings))

    def _chosen_by_torch(self, scores: Tensor, progress: Progress) -> Tensor:
        scores = scores if self._in_torch else scores.float()
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._draws else scores.argmax(-1)
        tokens = tokens.expand_as(self._sampler.tokens)
        is_padded = [bool(progress.finished >> index & 1) for index in range(len(tokens))]
        return tokens.masked_fill(torch.tensor(is_padded, device=tokens.device), progress.pad)


def split_processors(processors: Any, prompt: Tensor, draws: bool, has_callers_code: bool) -> tuple[Any, Rules]:
    """The processors to run first, and the kernel's rules for the rest: as many from the end as are in its order."""
    rules: dict[str, Any] = {}
    rest, latest = list(processors), math.inf
    while rest and (known := _as_rule(rest[-1], prompt, draws)):
        stage, rule = known
        if stage < _FIRST_WARPER and has_callers_code:
            break
        if "stops" in rule and rules.get("stops") == rule["stops"] and stage == latest:  # min_length and min_new_tokens
            rule["least_length"] = max(rule["least_length"], rules["least_length"])
        elif stage >= latest:
            break
        rules, latest = rules | rule, stage
        rest.pop()
    return type(processors)(rest), Rules(**rules, draws=draws)


def _as_rule(processor: Any, prompt: Tensor, draws: bool) -> tuple[int, dict[str, Any]] | None:
    import transformers as t

    kind = type(processor)
    if not seams.is_unchanged(processor, kind):
        return None
    if kind is t.RepetitionPenaltyLogitsProcessor:
        given = processor.prompt_ignore_length
        spared = token_ids(given) if isinstance(given, Tensor) else (given or 0,)
        if len(spared) == (len(prompt) if isinstance(given, Tensor) else 1) and max(spared) <= prompt.shape[1]:
            return 0, {"penalty": float(processor.penalty), "spared": spared}
    if kind is t.MinLengthLogitsProcessor:
        return 1, {"stops": token_ids(processor.eos_token_id), "least_length": processor.min_length}
    if kind is t.MinNewTokensLengthLogitsProcessor:
        least = processor.prompt_length_to_skip + processor.min_new_tokens
        return 1, {"stops": token_ids(processor.eos_token_id), "least_length": least}
    if kind is t.TemperatureLogitsWarper:
        return 2, {"temperature": float(processor.temperature)}
    filters = {t.TopKLogitsWarper: (3, "top_k"), t.TopPLogitsWarper: (4, "top_p"), t.MinPLogitsWarper: (5, "min_p")}
    if draws and kind in filters and processor.filter_value == -math.inf:
        stage, name = filters[kind]
        if getattr(processor, "min_tokens_to_keep", 1) == 1:
            return stage, {name: (int if name == "top_k" else float)(getattr(processor, name))}
    return None


def token_ids(tokens: Tensor) -> tuple[int, ...]:
    return tuple(tokens.flatten().tolist())
