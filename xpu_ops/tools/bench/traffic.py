"""The bytes that a decode step must move."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...hf.decoding.caches import RECURRENT_STATES, states_of
from ...hf.experts import is_experts
from ...weights.experts import projections_of


def weight_bytes(model: nn.Module) -> int:
    return sum(_tensors(model).values())


def step_bytes(model: Any, batch_size: int, length: int) -> int:
    """The weights that a step reads, the KV cache at this length, and recurrent state, which it also writes."""
    with _counting_choices(model) as choices, torch.no_grad():
        outputs = model(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=model.device), use_cache=True)
    is_wrapper = model.config.get_text_config() is not model.config
    head = _tensors(model.get_output_embeddings())
    read: dict[int, float] = {**_tensors(model.get_decoder() if is_wrapper else model), **head}
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            share = min(1.0, batch_size / module.num_embeddings)
        elif module in choices:  # that at least one of the tokens chooses, if they choose evenly
            share = 1 - (1 - choices[module] / getattr(module, projections_of(module)[1]).shape[0]) ** batch_size
        else:
            continue
        read |= {key: size * share for key, size in _tensors(module).items() if key in read and key not in head}
    cache = next(value for value in outputs.values() if hasattr(value, "layers"))
    return round(sum(read.values())) + batch_size * sum(_state_bytes(layer, length) for layer in cache.layers)


def _tensors(module: nn.Module) -> dict[int, int]:
    return {id(x): x.nbytes for x in (*module.parameters(), *module.buffers())}


@contextlib.contextmanager
def _counting_choices(model: nn.Module) -> Iterator[dict[nn.Module, int]]:
    """For each module of experts that runs, how many of them a token chooses."""
    choices: dict[nn.Module, int] = {}

    def count(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        choices[module] = (*args, *kwargs.values())[-1].shape[-1]

    with contextlib.ExitStack() as hooks:
        for module in filter(is_experts, model.modules()):
            hooks.enter_context(module.register_forward_pre_hook(count, with_kwargs=True))
        yield choices


def _state_bytes(layer: Any, length: int) -> int:
    """`layer` is the cache's, after one token."""
    total = 0
    if getattr(layer, "keys", None) is not None:
        total = (layer.keys.nbytes + layer.values.nbytes) * min(length, getattr(layer, "sliding_window", length))
    return total + 2 * sum(state.nbytes for name in RECURRENT_STATES for state in states_of(layer, name))
