"""Runs jobs one after another through `generate`: for a model that is off the plan, or settings that only it has."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ...decode.picker import Odds, Tally, odds_of
from ...engine.jobs import Job, Update
from ...runtime import devices
from ..decoding.criteria import HostCriterion
from ..decoding.loop import HostStreamer
from .kept_cache import KeptCache

_SCORED_AT_ONCE = 128  # tokens


class InTurn:
    def __init__(self, model: Any, keeps_cache: bool) -> None:
        self._model, self._kept = model, KeptCache(model) if keeps_cache else None
        self._waiting: list[Job] = []
        self._is_busy = self.is_lost = False

    def __len__(self) -> int:
        return self._is_busy + sum(not job.is_cancelled for job in self._waiting)

    def add(self, job: Job) -> None:
        self._waiting = [*(other for other in self._waiting if not other.is_cancelled), job]

    def tick(self) -> None:
        if self._waiting:
            self._is_busy, job, self._waiting = True, self._waiting[0], self._waiting[1:]
            try:
                last = Update(finish="" if job.is_cancelled else self._run(job))
            except Exception as error:
                last, self.is_lost = Update(error=error), devices.is_lost(self._model.device)
            self._is_busy = False
            if not job.is_cancelled:
                job.listener(last)

    def _run(self, job: Job) -> str:
        """Returns why it has ended."""
        import transformers as t

        model, rules, follower = self._model, job.rules, _Follower(job)
        ids = torch.tensor([job.prompt], device=model.device)
        if job.scores_prompt and len(job.prompt) > 1:
            logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0].split(_SCORED_AT_ONCE)
            for part, tokens in zip(logits, ids[0, 1:].split(_SCORED_AT_ONCE), strict=True):
                job.prompt_odds += odds_of(part, tokens.tolist(), job.likeliest or 0)
        if not job.limit:
            return "length"

        has_beams = job.settings.get("num_beams", 1) > 1
        processors = t.LogitsProcessorList([] if job.likeliest is None else [follower.note_logits])
        if rules.penalty != 1:
            processors.append(t.RepetitionPenaltyLogitsProcessor(float(rules.penalty)))
        if job.steering.is_active or job.constraint or rules.least_length:
            processors.append(_Steerer(job).apply)
        options: dict[str, Any] = {"do_sample": rules.draws, "num_beams": 1, **job.settings}
        if not rules.stops:
            options["exponential_decay_length_penalty"] = None  # which favours them
        if rules.draws:
            options |= {"temperature": float(rules.temperature), "top_k": rules.top_k, "top_p": float(rules.top_p)}
            options["min_p"] = rules.min_p or None
            torch.manual_seed(rules.seed)
        kept = None if has_beams or job.scores_prompt else self._kept
        cache, job.cached = kept.take(job.prompt) if kept else (None, 0)
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=job.limit,
            eos_token_id=list(rules.stops) or None,
            pad_token_id=next(iter(rules.stops), 0),
            repetition_penalty=1.0,  # the job's rules hold these three, and apply after its odds are taken
            min_new_tokens=None,
            suppress_tokens=None,
            num_return_sequences=1,
            logits_processor=processors,
            streamer=None if has_beams else follower,
            stopping_criteria=t.StoppingCriteriaList([follower]),
            return_dict_in_generate=True,
            **options,
            **({kept.name: cache} if kept and cache is not None else {}),
        )
        tokens = output.sequences[0].tolist()
        for token in tokens[len(job.prompt) :] if has_beams else ():
            job.listener(Update(token))
        if kept:
            kept.keep(output.cache if hasattr(output, "cache") else output.past_key_values, tokens)
        return "stop" if tokens[-1] in rules.stops else "length"


class _Follower(HostStreamer, HostCriterion):
    """Hands on each token, and ends the call when the job is cancelled."""

    def __init__(self, job: Job) -> None:
        self._job, self._has_prompt = job, False
        self._logits: deque[Tensor] = deque()

    def note_logits(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._logits.append(scores.clone())
        return scores

    def put(self, value: Tensor) -> None:
        for token in value.flatten().tolist() if self._has_prompt else ():
            odds: Odds | None = None
            if self._logits:
                (odds,) = odds_of(self._logits.popleft(), [token], self._job.likeliest or 0)
            self._job.listener(Update(token, odds))
        self._has_prompt = True

    def end(self) -> None:
        """`tick` tells the job."""

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        return torch.full(input_ids.shape[:1], self._job.is_cancelled, device=input_ids.device)


class _Steerer:
    """What the sampling kernel does with a job's steering, least length and constraint, in torch."""

    def __init__(self, job: Job) -> None:
        self._job, self._tally, self._length = job, Tally(job.rules, job.steering, ()), len(job.prompt)

    def apply(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        constraint, vocabulary = self._job.constraint, scores.shape[1]
        for token in input_ids[0, self._length :].tolist():
            self._tally.counts[token] += 1
            if constraint and token not in self._job.rules.stops:
                constraint.add(token)
        self._length = input_ids.shape[1]
        shifts = {token: shift for token, shift in self._tally.shifts(self._length).items() if token < vocabulary}
        added = torch.zeros(vocabulary, device="cpu")
        added[list(shifts)] = torch.tensor(list(shifts.values()), device="cpu")
        if constraint:
            words = torch.frombuffer(bytearray(constraint.masks(())[0]), dtype=torch.uint8)
            bits = words[:, None] >> torch.arange(8, dtype=torch.uint8, device="cpu") & 1
            added[bits.flatten()[:vocabulary] == 0] = -math.inf
        return scores + added.to(scores.device)
