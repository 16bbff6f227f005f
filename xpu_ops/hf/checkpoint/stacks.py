"""Checkpoints that store each expert as linear layers of its own, which become one stack as they are read.

transformers would join them too, but only floats, and with the whole model in memory.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...runtime.private import WEIGHT_CONVERSIONS
from ...weights.form import LowBitMatrix, LowBitStack
from ...weights.formats.joining import dequantized, joined_layout
from ...weights.formats.layouts import Layout, widened
from ...weights.formats.stored import CPU, Checkpoint, Stored, lack_of, low_bit, refusal
from ..expert_names import ExpertNames
from .matrices import MatrixParameter, find_matrices

_LAYER_OF_EXPERT = re.compile(r"(.+)\.(?:\d+\.\w+|\w+_projs\.\d+)\.weight")
# What quantisers call an expert's layers, where transformers stores whole stacks and so has no names for them.
_OTHER_LAYERS = {
    "gate_up_proj": [["{}.gate_proj", "{}.up_proj"], ["gate_up_projs.{}"], ["{}.input_linear"]],
    "down_proj": [["{}.down_proj"], ["down_projs.{}"], ["{}.output_linear"]],
    "up_proj": [["{}.up_proj"]],
}


def join_experts(skeleton: Any, checkpoint: Checkpoint, key_mapping: Any) -> list[Any]:
    """Puts one tensor in the place of each stack's layers. Returns the conversions of transformers' that this does."""
    matrices = {f"{name}.{matrix.key}": matrix for matrix in find_matrices(skeleton) for name in matrix.owners}
    stacks = {name: matrix for name, matrix in matrices.items() if matrix.is_stack}
    if not stacks:
        return []
    names = ExpertNames(skeleton, key_mapping)
    conversions = []
    for module in dict.fromkeys(found[1] for found in map(_LAYER_OF_EXPERT.fullmatch, checkpoint) if found):
        for key in sorted({matrix.key for matrix in stacks.values()}):
            if (matrix := stacks.get(names.in_model(joined := f"{module}.{key}"))) is None:
                continue
            own, conversion = names.layers_of(module, key)
            for patterns in ([f"{{}}.{layer}" for layer in own], *_OTHER_LAYERS[key]):
                layers = [f"{module}.{each.format(e)}" for e in range(len(matrix.parameter)) for each in patterns]
                if any(f"{layer}.weight" in checkpoint for layer in layers):
                    break
            else:
                continue
            for tripwire in [n for n in checkpoint if checkpoint[n].size == 1]:  # see hf/saving_experts.py
                if names.in_model(tripwire) == names.in_model(joined):
                    del checkpoint[tripwire]
            _join(checkpoint, joined, layers, matrix)
            conversions += [conversion] if conversion and conversion not in conversions else []
    counts = {len(stack.parameter) for stack in stacks.values()}
    for name, stored in checkpoint.items():
        # A router is a linear layer to quantisers, and a bare parameter to transformers 5.
        if stored.bits and len(stored.shape) == 2 and stored.shape[0] in counts:
            router = matrices.get(names.in_model(name))
            checkpoint[name] = dequantized(stored) if router and router.obstacle else stored
    return conversions


def remember_conversions(model: Any, conversions: list[Any]) -> None:
    """So that `save_pretrained` splits the experts again, as it would after `from_pretrained`."""
    if conversions and (used := getattr(model, WEIGHT_CONVERSIONS, None)) is not None:
        known = [each.source_patterns for each in used]
        used += [each for each in conversions if each.source_patterns not in known]


def _join(checkpoint: Checkpoint, name: str, layers: list[str], matrix: MatrixParameter) -> None:
    """`layers` are each expert's, in turn."""
    experts, rows, columns = matrix.as_rows(matrix.parameter).shape
    height = experts * rows // len(layers)
    # gpt-oss's rows of the gate and of the up projection alternate. Before that flag, only its biases tell it apart.
    period = 1 if getattr(matrix.owner, "is_concatenated", not matrix.owner.has_bias) else rows // height
    parts = _take(checkpoint, [f"{layer}.weight" for layer in layers], (height, columns))
    shape, dtype = tuple(matrix.parameter.shape), next(iter(parts.values())).dtype
    if layout := joined_layout(list(parts.values())):
        checkpoint[name] = low_bit(
            shape, dtype, lambda device: _stack(_alike(parts, layout, device), experts, rows, period), layout
        )
    else:

        def read(device: torch.device) -> Tensor:
            _fill(matrix.as_rows(weight := torch.empty(shape, dtype=dtype, device=device)), parts, period)
            return weight

        checkpoint[name] = Stored(shape, dtype, read)
    if matrix.owner.has_bias and any(f"{layer}.bias" in checkpoint for layer in layers):
        biases = _take(checkpoint, [f"{layer}.bias" for layer in layers], (height,))

        def read_bias(device: torch.device) -> Tensor:
            _fill(bias := torch.empty(experts, rows, device=device), biases, period)
            return bias

        checkpoint[f"{name}_bias"] = Stored((experts, rows), torch.float32, read_bias)


def _take(checkpoint: Checkpoint, names: list[str], shape: tuple[int, ...]) -> Checkpoint:
    parts = {}
    for name in names:
        if name not in checkpoint:
            raise lack_of([name])
        part = parts[name] = checkpoint.pop(name)
        if part.shape != shape:
            shapes = f"{list(shape)}, but it has {list(part.shape)}"
            raise refusal(name, f"the model's configuration gives it the shape {shapes}")
        if not part.dtype.is_floating_point:
            raise refusal(name, f"expected floating-point weights, got {part.dtype}")
    return parts


def _fill(stack: Tensor, parts: Checkpoint, period: int) -> None:
    height = next(iter(parts.values())).shape[0]
    places = (place for expert in stack for first in range(period) for place in expert[first::period].split(height))
    for place, part in zip(places, parts.values(), strict=True):
        place.copy_(dequantized(part).read(CPU))


def _stack(parts: Iterator[LowBitMatrix], experts: int, rows: int, period: int) -> LowBitStack:
    stack = LowBitStack.of(parts, experts, rows)
    if period > 1:
        for expert in (expert for plane in stack.buffers() for expert in plane):
            expert.copy_(expert.unflatten(0, (period, -1)).transpose(0, 1).flatten(0, 1).clone())
    return stack


def _alike(parts: Checkpoint, layout: Layout, device: torch.device) -> Iterator[LowBitMatrix]:
    common = None
    for name, stored in parts.items():
        part = stored.read(device)
        if part.order is not None:
            cause = "experts whose columns are in an order of their own (desc_act) are not supported"
            raise refusal(name, f"{cause}: take a checkpoint without desc_act, or with static groups")
        own, common = part.scales, common or part.scales.dtype
        if own.dtype != common and not torch.equal(own.to(common).to(own.dtype), own):
            raise refusal(name, f"expected scales that {common} holds, as in the rest of its stack")
        yield widened(part, layout)
