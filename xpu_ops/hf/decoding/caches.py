"""Where the layers of transformers' `DynamicCache` keep their states."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ...decode import Unplannable
from ...decode.graph import StateKey
from . import seams

_LAYERS = (
    "DummyLayer",  # for a layer that reads another's KV cache, or has no state
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
_RECURRENT = ("conv", "recurrent")
RECURRENT_STATES = tuple(f"{kind}_states" for kind in _RECURRENT)
COUNTER = "cumulative_length_linear"  # a tensor, in which some releases count a recurrent layer's tokens


def check_cache(cache: Any) -> None:
    from transformers import cache_utils

    if type(cache) is not cache_utils.DynamicCache:
        raise Unplannable("it has no cache" if cache is None else f"its cache is a {type(cache).__name__}")
    if cache.offloading:
        raise Unplannable("its cache is offloaded")
    if not seams.have_stock_updates([cache, *cache.layers]):
        raise Unplannable("its cache has had `update` replaced")
    check_layers(cache)


def check_layers(cache: Any) -> None:
    from transformers import cache_utils

    known = [getattr(cache_utils, name, None) for name in _LAYERS]
    for layer in cache.layers:
        are_numbered = isinstance(_table(layer, "conv"), dict) and isinstance(_table(layer, "recurrent"), dict)
        if type(layer) not in known or getattr(layer, "record_past", False) or not are_numbered:
            raise Unplannable(f"its cache has a {type(layer).__name__} that the plan cannot fill")


def length_of(cache: Any) -> int:
    """A recurrent layer may not know it."""
    layers = (layer for layer in cache.layers if hasattr(layer, "keys") and hasattr(layer, "get_seq_length"))
    return next((int(layer.get_seq_length()) for layer in layers), 0)


def window_of(cache: Any, key: StateKey) -> int:
    """Of which the layer keeps all but one token, or 0 if it keeps them all."""
    layer = cache.layers[key.layer] if key.layer < len(cache.layers) else None
    return layer.sliding_window if layer is not None and getattr(layer, "is_sliding", False) else 0


def recurrent_keys(cache: Any) -> Iterator[StateKey]:
    for number, layer in enumerate(cache.layers):
        for kind in _RECURRENT:
            yield from (StateKey(number, kind, n) for n, state in _table(layer, kind).items() if state is not None)


def read(cache: Any, key: StateKey) -> tuple[Any, ...]:
    """None stands for a tensor that the cache does not have."""
    layer = cache.layers[key.layer] if key.layer < len(cache.layers) else None
    if key.kind == "kv":
        return getattr(layer, "keys", None), getattr(layer, "values", None)
    return (_table(layer, key.kind).get(key.number),)


def is_blank(cache: Any, key: StateKey) -> bool:
    return all(x is None for x in read(cache, key))


def can_hold(cache: Any, key: StateKey) -> bool:
    """Whether it has a layer for this kind of state, or would add one."""
    if key.layer >= len(cache.layers):
        return key.kind == "kv" and cache.layer_class_to_replicate is not None
    layer = cache.layers[key.layer]
    return hasattr(layer, "keys") if key.kind == "kv" else key.number in _table(layer, key.kind)


def start(cache: Any, key: StateKey, tensors: Sequence[Tensor]) -> None:
    """Has a blank layer set itself up for such tensors, as it would for a prompt's."""
    if key.kind == "kv":
        type(cache).update(cache, *(x[:, :, :0] for x in tensors), key.layer)
    else:
        getattr(cache, f"update_{key.kind}_state")(*tensors, key.layer, key.number)


def write(cache: Any, key: StateKey, tensors: Sequence[Tensor]) -> None:
    layer = cache.layers[key.layer]
    if key.kind == "kv":
        layer.keys, layer.values = tensors
    else:
        (_table(layer, key.kind)[key.number],) = tensors


def hand_over(cache: Any, key: StateKey, tensors: Sequence[Tensor], length: int) -> None:
    """Gives a layer, blank or not, its state after `length` tokens."""
    if is_blank(cache, key):
        start(cache, key, tensors)
    write(cache, key, tensors)
    if key.kind == "kv" and window_of(cache, key):
        cache.layers[key.layer].cumulative_length = length


def states_of(layer: Any, name: str) -> list[Tensor]:
    """The tensors that a layer of any release has under one of RECURRENT_STATES."""
    states = getattr(layer, name, None)
    return [x for x in (states.values() if isinstance(states, dict) else [states]) if isinstance(x, Tensor)]


def _table(layer: Any, kind: str) -> Any:
    return getattr(layer, f"{kind}_states", {})
