"""Greedy search and sampling on a plan.

The device gets a token's choice and then that token's step, before the host has seen the token. So the streamer and
the criteria run while the step does. A step past the stop writes only the plan's memory and unused room in the cache,
and the next choice, with its random numbers, waits for the criteria.
"""

from typing import Any

import torch
from torch import Tensor

from ...decode import Unplannable
from ...ops.matmul import MAX_TOKENS
from ...ops.operator import is_plain
from ...runtime import private
from . import seams
from .engine import Lease
from .rules import Criteria, split_processors
from .session import check_cache
from .stepper import Stepper

_UNLIMITED = 1 << 30


def check_call(model: Any, ids: Tensor, config: Any, synced_gpus: bool, arguments: dict[str, Any]) -> None:
    """Raises `Unplannable` for a call that is none of the plan's business."""
    mask = arguments.get("attention_mask")
    refusals = {
        f"its batch size is {len(ids)}, and the plan takes 1 to {MAX_TOKENS}": not 1 <= len(ids) <= MAX_TOKENS,
        "it is in step with other processes": synced_gpus,
        "it is an assistant": getattr(config, "is_assistant", False),
        "attentions or hidden states are wanted": config.output_attentions or config.output_hidden_states,
        "it uses no cache": not arguments.get("use_cache", True),
        "its mask is not one for each token": mask is not None and (not isinstance(mask, Tensor) or mask.dim() != 2),
        "it was given positions that do not advance": seams.fixes_positions(model, arguments),
        "it runs under autocast": ids.device.type != "meta" and torch.is_autocast_enabled(ids.device.type),
        "it is traced, or under a dispatch mode": not is_plain(ids),
        "a hook is set on all modules": private.has_global_hooks(),
        "its ids are not on the model's device": ids.device != model.device,
    }
    for reason, holds in refusals.items():
        if holds:
            raise Unplannable(reason)
    check_cache(arguments.get(seams.cache_name(arguments)))


def decode(
    model: Any,
    lease: Lease,
    ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    config: Any,
    streamer: Any,
    arguments: dict[str, Any],
) -> Any:
    sampler, batch_size, length = lease.plan.sampler, len(ids), ids.shape[1]
    processors, rules = split_processors(logits_processor, ids, bool(config.do_sample))
    criteria = Criteria(stopping_criteria)
    pad = seams.pad_token(config) if criteria.pads_finished_rows else None
    max_length = criteria.max_length or _UNLIMITED
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    streams_first = seams.streams_before_criteria()
    finished, whole_batch = 0, (1 << batch_size) - 1
    unjoined: list[list[int]] = []  # tokens that `ids` lack

    sampler.begin(rules, ids)
    stepper = Stepper(model, lease, ids, config, arguments)
    try:
        while True:
            logits = stepper.logits
            if processors or raw_logits is not None:
                logits = logits.to(torch.float32, copy=True)
                raw_logits = None if raw_logits is None else (*raw_logits, logits)
                logits = processors(ids, logits).float()
            if scores is not None:
                scores += (torch.empty(logits.shape, dtype=torch.float32, device=logits.device),)
            padded = (0, 0) if pad is None else (finished, pad)
            sampler.choose(logits, length, stepper.cached, *padded, scores[-1] if scores else None)
            length += 1

            is_joined = bool(processors) or criteria.needs_ids or stepper.needs_ids
            if is_joined:
                ids = torch.cat([ids, sampler.tokens[:, None]], -1)
            runs_ahead = not ids.is_cpu and length < max_length
            if runs_ahead:
                stepper.queue(ids, max_length - length)
            tokens = sampler.read()
            if not is_joined:
                unjoined.append(tokens)

            if streamer is not None and streams_first:
                streamer.put(torch.tensor(tokens, device="cpu"))
            finished |= criteria.stopped(tokens, length, ids, scores)
            if streamer is not None and not streams_first:
                streamer.put(torch.tensor(tokens, device="cpu"))
            if finished == whole_batch:
                break
            if not runs_ahead:
                stepper.queue(ids, max_length - length)
            stepper.commit()
    finally:
        stepper.close()

    if streamer is not None:
        streamer.end()
    if unjoined:
        ids = torch.cat([ids, torch.tensor(unjoined, device=ids.device).T], -1)
    return seams.result(ids, scores, raw_logits, stepper.cache) if config.return_dict_in_generate else ids
