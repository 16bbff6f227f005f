"""Keeps the cache of the last call of `generate` for the next, where that is sure to be right."""

import copy
from typing import Any

import torch

from ...engine.prefixes import shared_length
from ..decoding import caches, seams
from ..decoding.caches import RECURRENT_STATES


class KeptCache:
    def __init__(self, model: Any) -> None:
        self._model, self.name = model, seams.cache_parameter(model)
        self._cache: Any = None
        self._tokens: list[int] = []
        self._can_extend: bool | None = None  # a cache, by several tokens at once

    def keep(self, cache: Any, tokens: list[int]) -> None:
        """If it is sure to take several tokens more."""
        from transformers import DynamicCache

        if self._model.generation_config.cache_implementation or not isinstance(cache, DynamicCache):
            return
        layers = getattr(cache, "layers", ())
        lengths = {layer.get_seq_length() for layer in layers if getattr(layer, "keys", None) is not None}
        if hasattr(cache, "conv_states") or lengths != {len(tokens) - 1}:
            return
        if self._can_extend is None:
            self._can_extend = not _is_recurrent(cache) or self._continues_its_state(tokens[-3:])
        if self._can_extend:
            self._cache, self._tokens = cache, tokens[:-1]

    def take(self, ids: list[int]) -> tuple[Any, int]:
        """The cache, cut back to what it shares with `ids`, or None, and its length.

        A template may rewrite earlier turns, and an answer's text may come back as other tokens.
        """
        cache, cached = self._cache, self._tokens
        self._cache, self._tokens = None, []
        shared = shared_length(cached, ids[:-1])  # the last token is read anew, for its logits
        if not shared or (shared < len(cached) and _is_recurrent(cache)):  # such a state cannot go back
            return None, 0
        if shared < len(cached):
            try:
                cache.crop(shared - len(cached))
            except (RuntimeError, ValueError):  # a sliding window that has moved on cannot go back
                return None, 0
        return cache, shared

    def _continues_its_state(self, tokens: list[int]) -> bool:
        """Some releases of transformers start a recurrent layer afresh whenever it gets more than one token."""
        ids = torch.tensor([tokens], device=self._model.device)
        cache = self._model(input_ids=ids, use_cache=True)[self.name]

        def logits(changed: str = "") -> torch.Tensor:
            own = copy.deepcopy(cache)
            for state in _states(own, changed):
                state += 1
            return self._model(input_ids=ids, use_cache=True, **{self.name: own}).logits

        unchanged = logits()
        return not any(torch.equal(logits(name), unchanged) for name in RECURRENT_STATES if _states(cache, name))


def _is_recurrent(cache: Any) -> bool:
    return any(_states(cache, name) for name in RECURRENT_STATES)


def _states(cache: Any, name: str) -> list[torch.Tensor]:
    return [state for layer in cache.layers for state in caches.states_of(layer, name)]
