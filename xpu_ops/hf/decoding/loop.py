"""Greedy search and sampling on a plan.

The device gets a token's choice, the criteria's ops and then that token's step, before the host has seen the token. So
the streamer runs while the step does. A step past the stop writes only the plan's memory and unused room in the KV
cache, and the next choice, with its random numbers, waits for the criteria's verdict. While drafts are on offer
the step waits for the token, which they follow.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...decode import Unplannable
from ...decode.sampler import Progress
from ...ops.operator import is_plain
from . import seams
from .caches import check_cache
from .criteria import Criteria, HostCriterion
from .drafting import Drafts
from .engine import Lease
from .processors import Chooser, is_callers
from .stepper import Stepper
from .text import Text

MAX_BATCH = 32  # the sampling kernel has a bit for each sequence
_UNLIMITED = 1 << 30


class GenerateCall(NamedTuple):
    """What `generate` hands to its loop."""

    ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    arguments: dict[str, Any]


class HostStreamer:
    """A base for our own streamers that look at nothing but their tokens."""


def check_call(model: Any, ids: Tensor, config: Any, synced_gpus: bool, arguments: dict[str, Any]) -> None:
    """Raises `Unplannable` for a call that is none of the plan's business."""
    mask = arguments.get("attention_mask")
    refusals = {
        f"its batch size is {len(ids)}, and the plan takes 1 to {MAX_BATCH}": not 1 <= len(ids) <= MAX_BATCH,
        "it is in step with other processes": synced_gpus,
        "it is an assistant": getattr(config, "is_assistant", False),
        "attentions or hidden states are wanted": config.output_attentions or config.output_hidden_states,
        "it uses no cache": not arguments.get("use_cache", True),
        "its mask is not one for each token": mask is not None and (not isinstance(mask, Tensor) or mask.dim() != 2),
        "it was given positions that do not advance": seams.fixes_positions(model, arguments),
        "it runs under autocast": ids.device.type != "meta" and torch.is_autocast_enabled(ids.device.type),
        "it is traced, or under a dispatch mode": not is_plain(ids),
        "its ids are not on the model's device": ids.device != model.device,
    }
    for reason, holds in refusals.items():
        if holds:
            raise Unplannable(reason)
    check_cache(arguments.get(seams.cache_name(arguments)))


def _is_plain_streamer(streamer: Any) -> bool:
    """Whether it runs none of the caller's code."""
    import transformers as t

    if streamer is None or isinstance(streamer, HostStreamer):
        return True
    is_known = type(streamer) in (t.TextStreamer, t.TextIteratorStreamer)
    return is_known and not any(map(inspect.isroutine, vars(streamer).values()))


def decode(model: Any, lease: Lease, call: GenerateCall, drafts: Drafts | None) -> Any:
    ids, logits_processor, stopping_criteria, config, streamer, arguments = call
    sampler, batch_size, text = lease.plan.sampler, len(ids), Text(ids)
    own_criteria = [criterion for criterion in stopping_criteria if not isinstance(criterion, HostCriterion)]
    has_callers_code = any(map(is_callers, [*logits_processor, *own_criteria]))
    criteria = Criteria(stopping_criteria, batch_size, ids.device, has_callers_code)
    chooser = Chooser(logits_processor, sampler, ids, bool(config.do_sample), has_callers_code)
    pad = seams.pad_token(config) if criteria.pads_finished and batch_size > 1 else None
    is_pad_unknown = pad is not None and not 0 <= pad < model.get_input_embeddings().num_embeddings
    max_length = criteria.max_length or _UNLIMITED
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    streams_first = streamer is not None and seams.streams_before_criteria()
    finished, whole_batch = 0, (1 << batch_size) - 1
    tokens: list[int] = []

    def stream() -> None:
        streamer.put(torch.tensor(sampler.read(), device="cpu"))

    is_watched = chooser.uses_torch or criteria.run_in_torch or not _is_plain_streamer(streamer)
    stepper = Stepper(model, lease, arguments, is_watched, bool(config.return_dict_in_generate), drafts)
    speculation = drafts.speculation if drafts else None
    if speculation:
        speculation.foresees = sampler.is_asynchronous and not is_watched and scores is None
    try:
        stepper.prefill(ids, config, max_length - text.length - 1)
        while True:
            stepper.publish()
            logits = stepper.logits
            if chooser.uses_torch or raw_logits is not None:
                logits = logits.to(torch.float32, copy=True)
                raw_logits = None if raw_logits is None else (*raw_logits, logits)
            progress = Progress(stepper.cached) if pad is None else Progress(stepper.cached, finished, pad)
            pads_badly = is_pad_unknown and finished != 0
            if speculation and speculation.choose(progress.cached):
                kept, is_known = None, True
            else:
                kept, is_known = chooser.choose(
                    text, logits, progress, keeps_scores=scores is not None, avoids_kernel=pads_badly
                )
            scores = None if scores is None else (*scores, kept)
            text.add(sampler.tokens, tokens)

            if criteria.run_in_torch:
                if streams_first:
                    stream()
                criteria.queue(text.ids, scores, sampler.stream)
                sampler.tokens.copy_(text.ids[:, -1])  # which a criterion may have changed
            if has_callers_code:
                stepper.check_model()
            runs_ahead = sampler.is_asynchronous and is_known and text.length < min(max_length, stepper.longest_ahead)
            if runs_ahead := runs_ahead and not (speculation and speculation.waits):
                stepper.queue(text, max_length - text.length, is_ahead=True)
            tokens = sampler.read()
            if speculation:
                speculation.add(int(sampler.tokens) if has_callers_code and not runs_ahead else tokens[0])

            if streams_first and not criteria.run_in_torch:
                stream()
            finished |= criteria.stopped(tokens, text.length, scores)
            if streamer is not None and not streams_first:
                stream()
            if finished == whole_batch:
                break
            if pads_badly:
                raise IndexError(
                    f"generate: expected pad_token_id to be a token of the model, which reads it, got {pad}"
                )
            if not (runs_ahead and stepper.is_cache_intact):
                stepper.queue(text, max_length - text.length)
            stepper.commit()
    finally:
        stepper.finish()

    if streamer is not None:
        streamer.end()
    return seams.result(text.ids, scores, raw_logits, stepper.cache) if config.return_dict_in_generate else text.ids
