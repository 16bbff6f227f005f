"""A draft model, as a reader of the text: on its own plan if it is patched, and else through its own forward."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from ...decode import Unplannable
from ...decode.sampler import Sampler
from . import seams
from .engine import Lease
from .mirror import Mirror
from .session import Session


class ForwardReader:
    """It works with any kind of cache: steps ahead of the text run on a copy."""

    def __init__(self, model: Any, sampler: Sampler) -> None:
        self.sampler, self._model, self._name = sampler, model, seams.cache_parameter(model)
        self.longest: float = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._options = seams.last_logits_only(model)
        self._takes_positions = seams.takes_positions(model)
        self._may_draw = any(module.training for module in model.modules())  # as dropout does
        self._cache = self._ahead = None
        self._length = self._length_ahead = 0

    def read(self, text: list[int]) -> Tensor:
        logits, self._cache = self._forward(self._unread(text), self._cache, self._length)
        self._length, self._length_ahead, self._ahead = len(text), len(text), None
        return logits

    def step(self) -> Tensor:
        cache = copy_of(self._cache) if self._ahead is None else self._ahead
        logits, self._ahead = self._forward(self.sampler.tokens[None], cache, self._length_ahead)
        self._length_ahead += 1
        return logits

    def _unread(self, text: list[int]) -> Tensor:
        return torch.tensor([text[self._length :]], device=self.sampler.tokens.device)

    def _forward(self, ids: Tensor, cache: Any, start: int) -> tuple[Tensor, Any]:
        device, options = ids.device, {self._name: cache, **self._options}
        if self._takes_positions:  # or an M-RoPE model would shift them as in its last call of `generate`
            options["position_ids"] = torch.arange(start, start + ids.shape[1], device=device)[None]
        with torch.random.fork_rng([] if ids.is_cpu else [device], self._may_draw, device_type=device.type):
            outputs = self._model(input_ids=ids, use_cache=True, return_dict=True, **options)
        return outputs.logits[:, -1], outputs[self._name]


class PlanReader(ForwardReader):
    """Only a long stretch of text goes through `forward`. Up to `ahead` steps may follow each `read`."""

    def __init__(self, model: Any, lease: Lease, ahead: int) -> None:
        """Raises `Unplannable`."""
        from transformers import DynamicCache

        super().__init__(model, lease.plan.sampler)
        lease.plan.sampler.join_stream()
        lease.check_runs(model)
        self._lease, self._most_steps = lease, ahead
        self._cache = DynamicCache(config=model.config)
        self._mirror = Mirror(lease.plan, self._cache, ahead=ahead)
        self._session: Session | None = None

    def read(self, text: list[int]) -> Tensor:
        ids, rule = self._unread(text), self._lease.traced.prompt_rule
        if ids.shape[1] <= self._most_steps + 1 or rule.takes(ids.shape[1], self._length):
            session = self._open()
            session.reserve(ids.shape[1] + self._most_steps)
            logits, self._length = session.read(ids, rule.least, rule.most), len(text)
        else:
            self._mirror.close(is_wanted=True)
            self._session = None
            logits = super().read(text)
            self._open().reserve(self._most_steps)
        return logits

    def step(self) -> Tensor:
        """The sampler has written the token's position."""
        return self._open().step()

    def _open(self) -> Session:
        if self._session is None:
            positions = torch.full((1, 1), self._length, device=self.sampler.tokens.device)
            self._session = self._lease.session(self._mirror, positions, None, 0)
        return self._session


def check_assistant(model: Any, assistant: Any) -> None:
    """Raises `Unplannable` for one whose drafts are transformers' business."""
    vocabularies = {each.config.get_text_config().vocab_size for each in (model, assistant)}
    refusals = {
        "its draft model has another vocabulary": len(vocabularies) > 1,
        "its draft model is on another device": assistant.device != model.device,
        "its draft model is no language model of its own": seams.needs_target(assistant),
    }
    for reason, holds in refusals.items():
        if holds:
            raise Unplannable(reason)


def copy_of(cache: Any) -> Any:
    """It shares keys and values where those are only ever replaced. Recurrent states are written in place."""
    layers = [layer for layer in getattr(cache, "layers", ()) if type(layer).__name__.startswith("Dynamic")]
    shared = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    return copy.deepcopy(cache, {id(x): x for x in shared if x is not None})
