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
from ...weights.formats.stored import CPU, Checkpoint, Stored, refusal
from ..expert_names import ExpertNames
from .matrices import MatrixParameter, find_matrices

_LAYER_OF_EXPERT = re.compile(r"(.+)\.\d+\.\w+\.weight")


def join_experts(skeleton: Any, checkpoint: Checkpoint, key_mapping: Any) -> list[Any]:
    """Puts one tensor in the place of each stack's layers. Returns the conversions of transformers' that this does."""
    stacks = {f"{name}.{m.key}": m for m in find_matrices(skeleton) if m.is_stack for name in m.owners}
    if not stacks:
        return []
    names = ExpertNames(skeleton, key_mapping)
    conversions = []
    for module in dict.fromkeys(found[1] for found in map(_LAYER_OF_EXPERT.fullmatch, checkpoint) if found):
        for key in sorted({matrix.key for matrix in stacks.values()}):
            if (matrix := stacks.get(names.in_model(joined := f"{module}.{key}"))) is None:
                continue
            layers, conversion = names.layers_of(module, key)
            parts = [f"{module}.{e}.{layer}.weight" for e in range(len(matrix.parameter)) for layer in layers]
            if not any(part in checkpoint for part in parts):
                continue
            for tripwire in [n for n in checkpoint if checkpoint[n].size == 1]:  # see hf/saving_experts.py
                if names.in_model(tripwire) == names.in_model(joined):
                    del checkpoint[tripwire]
            checkpoint[joined] = _joined(matrix, _take(checkpoint, parts, matrix, len(layers)))
            conversions += [conversion] if conversion and conversion not in conversions else []
    return conversions


def remember_conversions(model: Any, conversions: list[Any]) -> None:
    """So that `save_pretrained` splits the experts again, as it would after `from_pretrained`."""
    if conversions and (used := getattr(model, WEIGHT_CONVERSIONS, None)) is not None:
        known = [each.source_patterns for each in used]
        used += [each for each in conversions if each.source_patterns not in known]


def _take(checkpoint: Checkpoint, names: list[str], matrix: MatrixParameter, layers: int) -> Checkpoint:
    _, rows, columns = matrix.as_rows(matrix.parameter).shape
    shape, parts = (rows // layers, columns), {}
    for name in names:
        if name not in checkpoint:
            raise refusal(name, "the checkpoint lacks this tensor")
        part = parts[name] = checkpoint.pop(name)
        if part.shape != shape:
            shapes = f"{list(shape)}, but it has {list(part.shape)}"
            raise refusal(name, f"the model's configuration gives it the shape {shapes}")
        if not part.dtype.is_floating_point:
            raise refusal(name, f"expected floating-point weights, got {part.dtype}")
        if part.bits != parts[names[0]].bits:
            raise refusal(name, f"expected as many bits as {names[0]} has, with which it is stacked")
    return parts


def _joined(matrix: MatrixParameter, parts: Checkpoint) -> Stored:
    first, shape = next(iter(parts.values())), tuple(matrix.parameter.shape)
    experts, rows, _ = matrix.as_rows(matrix.parameter).shape

    def read_floats(device: torch.device) -> Tensor:
        weight = torch.empty(shape, dtype=first.dtype, device=device)
        places = (place for expert in matrix.as_rows(weight) for place in expert.split(first.shape[0]))
        for place, part in zip(places, parts.values(), strict=True):
            place.copy_(part.read(CPU))
        return weight

    def read_codes(device: torch.device) -> LowBitStack:
        return LowBitStack.of(_alike(parts, device), experts, rows)

    return Stored(shape, first.dtype, read_codes if first.bits else read_floats, first.bits)


def _alike(parts: Checkpoint, device: torch.device) -> Iterator[LowBitMatrix]:
    first = None
    for name, stored in parts.items():
        part = stored.read(device)
        first = first or part
        if part.order is not None:
            raise refusal(name, "experts whose columns are in an order of their own (desc_act) are not supported")
        if part.group_size != first.group_size:
            raise refusal(name, f"expected groups of {first.group_size}, as in the rest of its stack")
        own, common = part.scales, first.scales.dtype
        if own.dtype != common and not torch.equal(own.to(common).to(own.dtype), own):
            raise refusal(name, f"expected scales that {common} holds, as in the rest of its stack")
        yield part
