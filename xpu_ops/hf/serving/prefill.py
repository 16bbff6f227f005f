"""Reads a long chunk of a prompt into the arena through the model's own forward."""

from typing import Any

import torch
from torch import Tensor

from ...decode.arena import Arena, KvForm
from ...decode.graph import StateKey
from ...engine.runner import Observer
from ..decoding import caches, seams


class Prefill:
    def __init__(self, model: Any, arena: Arena) -> None:
        self._model, self._arena = model, arena
        self._cache_name, self._last_only = seams.cache_parameter(model), seams.last_logits_only(model)
        self._pooled = {key for key, form in arena.forms.items() if isinstance(form, KvForm) and not form.window}

    def __call__(self, slot: int, tokens: list[int], past: int, scores_all: bool, observer: Observer | None) -> Tensor:
        arena, device, length = self._arena, self._model.device, past + len(tokens)
        cache = self._cache(slot, past)

        def update(key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            key, new = StateKey(layer_idx, "kv"), (key_states, value_states)
            if key not in self._pooled:
                return type(cache).update(cache, *new, layer_idx, *args, **kwargs)
            views = arena.held(slot, key, length)
            for view, states in zip(views, new, strict=True):
                view[:, :, past:].copy_(states)
            caches.hand_over(cache, key, views, length)
            return views

        inputs = {
            "input_ids": torch.tensor([tokens], device="cpu").to(device, non_blocking=True),
            "position_ids": torch.arange(past, length, device=device)[None],
            "use_cache": True,
            self._cache_name: cache,
            **({} if scores_all else self._last_only),
        }
        cache.update = update
        try:
            outputs = observer.forward(inputs) if observer else self._model(**inputs, return_dict=True)
        finally:
            del cache.update  # a cycle would keep the cache's tensors until the next collection
        arena.restore(slot, length)
        for key in arena.forms.keys() - self._pooled:
            for view, states in zip(arena.held(slot, key, length), caches.read(cache, key), strict=True):
                view.copy_(states)
        return outputs.logits[0] if scores_all else outputs.logits[0, -1:]

    def _cache(self, slot: int, past: int) -> Any:
        from transformers import DynamicCache

        cache = DynamicCache(config=self._model.config)
        for key in self._arena.forms if past else ():
            tensors = self._arena.held(slot, key, past)
            if key.kind != "kv":  # the model writes these in place
                tensors = [x.clone() for x in tensors]
            caches.hand_over(cache, key, tensors, past)
            if key.kind != "kv" and hasattr(layer := cache.layers[key.layer], caches.COUNTER):
                setattr(layer, caches.COUNTER, torch.full((), past, device=tensors[0].device))
        return cache
