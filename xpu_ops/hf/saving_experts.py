"""Low-bit experts as compressed-tensors stores them: each one as linear layers of its own."""

import re
from typing import Any

import torch
from torch import Tensor

from ..weights.experts import STACKS, projections_of
from ..weights.form import LowBitMatrix, LowBitStack
from ..weights.formats import compressed_tensors
from .expert_names import ExpertNames
from .experts import is_experts

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def split_experts(model: Any, state: dict[str, Tensor]) -> dict[str, LowBitMatrix]:
    """Puts the layers in the place of each stack's planes. Returns the stacks, by the patterns of those layers."""
    alike: dict[tuple[Any, ...], dict[str, LowBitMatrix]] = {}
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if is_experts(module)}
    if not modules:
        return {}
    names = ExpertNames(model)
    for name, experts in modules.items():
        for key in projections_of(experts):
            if (stack := _take_stack(state, name, experts, key)) is None:
                continue
            layers, conversion = names.layers_of(name, key)
            height = stack.shape[1] // len(layers)
            for expert in range(stack.shape[0]):
                for number, layer in enumerate(layers):
                    part = stack.part(expert, slice(number * height, (number + 1) * height))
                    tensors = compressed_tensors.tensors_of(part, is_packed=True)
                    state |= {f"{name}.{expert}.{layer}.{suffix}": tensor for suffix, tensor in tensors.items()}
            if not conversion and not names.is_split(f"{name}.{key}"):
                # transformers cannot join these. It refuses a wrong shape, but would draw missing experts at random.
                state[f"{name}.{key}"] = torch.zeros(1, 1, 1, dtype=stack.dtype, device="cpu")
            form = compressed_tensors.saved_bits(stack), stack.group_size, stack.zeros is None
            alike.setdefault((_NUMBER.sub("", name, 1), tuple(layers), form), {})[name] = stack
    return {_pattern(list(stacks), layers): next(iter(stacks.values())) for (_, layers, _), stacks in alike.items()}


def _pattern(modules: list[str], layers: tuple[str, ...]) -> str:
    """For modules whose names differ only in their first number."""
    numbers = "|".join(found[0] for name in modules if (found := _NUMBER.search(name)))
    around = map(re.escape, _NUMBER.split(modules[0], 1))
    return rf"re:^{f'({numbers})'.join(around)}\.\d+\.({'|'.join(layers)})$"


def _take_stack(state: dict[str, Tensor], name: str, experts: Any, key: str) -> LowBitStack | None:
    """None if the state dict has this projection in floating point."""
    prefix, shape = f"{name}.{STACKS[key]}.", getattr(experts, key).shape
    planes = {
        plane: state.pop(prefix + plane, None) for plane in ("codes", "scales", "zeros", "offsets", "table", "marker")
    }
    codes, scales = planes["codes"], planes["scales"]
    if codes is None or scales is None:
        if f"{name}.{key}" in state and state[f"{name}.{key}"].shape == shape:
            return None
        raise ValueError(f"save_pretrained: expected the state_dict to have the weights of {name}.{key}")
    bits = codes.shape[-1] * 8 // shape[1 if experts.is_transposed else 2]
    stack = LowBitStack(bits, codes, scales, zeros=planes["zeros"], offsets=planes["offsets"], table=planes["table"])
    wrapped = "an adapter wraps it; PEFT's own save_pretrained writes the adapter" * name.endswith(".base_layer")
    if reason := wrapped or compressed_tensors.obstacle(stack):
        raise ValueError(
            f"save_pretrained: compressed-tensors cannot hold {name} exactly: {reason}. "
            "Keep the checkpoint that it came from, or call xpu_ops.dequantize(model) first."
        )
    state.pop(f"{name}.{key}", None)
    return stack
