"""Stored matrices that a model keeps as one, such as the experts' gate and up projections. Nothing is read here."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from ..form import LowBitMatrix
from .stored import Stored, refusal


def joined_rows(name: str, parts: Sequence[Stored], interleaves: bool = False) -> Stored:
    """Of matrices [N, K] or stacks [E, N, K]. Their rows follow each other, or alternate. `name` is for errors."""
    first = parts[0]
    outlines = {part.shape if interleaves else (*part.shape[:-2], part.shape[-1]) for part in parts}
    if len(outlines) > 1 or any(len(part.shape) < 2 for part in parts):
        raise refusal(name, f"its parts do not fit together: {', '.join(str(list(part.shape)) for part in parts)}")
    if any(part.bits != first.bits for part in parts):
        raise refusal(name, "its parts are of different types")

    def join(planes: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(planes), -2).flatten(-3, -2) if interleaves else torch.cat(list(planes), -2)

    def read(device: torch.device) -> Tensor | LowBitMatrix:
        values = [part.read(device) for part in parts]
        if not first.bits:
            return join(values)
        if len({value.extra_repr() for value in values}) > 1:
            raise refusal(name, "its parts are of different types")
        planes = {key: join([getattr(value, key) for value in values]) for key, _ in values[0].named_buffers()}
        return type(values[0])(first.bits, **planes)

    shape = (*first.shape[:-2], sum(part.shape[-2] for part in parts), first.shape[-1])
    return Stored(shape, first.dtype, read, first.bits, low_bit_bytes=sum(part.low_bit_bytes for part in parts))


def transposed(stack: Stored) -> Stored:
    """[E, N, K], for experts whose parameter is [E, K, N], as gpt-oss's are. A `LowBitStack` is the same for both."""
    experts, rows, columns = stack.shape
    read = stack.read if stack.bits else lambda device: stack.read(device).mT.contiguous()
    return dataclasses.replace(stack, shape=(experts, columns, rows), read=read, mapped=None)
