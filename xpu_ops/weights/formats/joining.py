"""Stored matrices that a model keeps as one, such as the experts' gate and up projections. Nothing is read here."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.devices import find_device
from ..form import LowBitMatrix, middle
from .layouts import Layout, common_layout, widened
from .stored import CPU, Stored, low_bit, refusal


def joined_rows(name: str, parts: Sequence[Stored], interleaves: bool = False) -> Stored:
    """Of matrices [N, K] or stacks [E, N, K]. Their rows follow each other, or alternate. `name` is for errors.

    Parts of different types are widened to a layout that holds them all, or to floats if one is in floats.
    """
    outlines = {part.shape if interleaves else (*part.shape[:-2], part.shape[-1]) for part in parts}
    if len(outlines) > 1 or any(len(part.shape) < 2 for part in parts):
        raise refusal(name, f"its parts do not fit together: {', '.join(str(list(part.shape)) for part in parts)}")
    heights = [part.shape[-2] for part in parts]
    shape = (*parts[0].shape[:-2], sum(heights), parts[0].shape[-1])

    def place(whole: Tensor, number: int) -> Tensor:
        return whole[..., number :: len(parts), :] if interleaves else whole.split(heights, -2)[number]

    if (layout := joined_layout(parts)) is None:
        dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts if not part.bits))

        def read_floats(device: torch.device) -> Tensor:
            whole = torch.empty(shape, dtype=dtype, device=device)
            for number, part in enumerate(parts):
                place(whole, number).copy_(dequantized(part, dtype).read(device))
            return whole

        return Stored(shape, dtype, read_floats)

    def read_codes(device: torch.device) -> LowBitMatrix:
        planes: dict[str, Tensor] = {}
        for number, part in enumerate(parts):
            for key, piece in _planes(name, widened(part.read(device), layout), layout.scale_dtype).items():
                if key not in planes:  # only zeros may be missing from some parts
                    planes[key] = piece.new_full((*shape[:-1], piece.shape[-1]), middle(layout.bits))
                place(planes[key], number).copy_(piece)
        return layout.matrix(planes)

    return low_bit(shape, parts[0].dtype, read_codes, layout)


def joined_layout(parts: Sequence[Stored]) -> Layout | None:
    """The one in which they are joined. None for floats."""
    layouts = {part.layout for part in parts}
    return None if None in layouts else common_layout([x for x in layouts if x], parts[0].shape[-1])


def _planes(name: str, matrix: LowBitMatrix, dtype: torch.dtype) -> dict[str, Tensor]:
    if matrix.order is not None:
        raise refusal(name, "its parts cannot be joined, as their columns are in an order of their own")
    planes = {key: plane for key, plane in matrix.named_buffers() if key != "table"}
    if matrix.scales.dtype != dtype:
        planes |= {key: plane.to(dtype) for key, plane in planes.items() if key != "codes"}
        if not all(plane.isfinite().all() for key, plane in planes.items() if key != "codes"):
            raise refusal(name, f"its parts are of different types, and the scales of one are too large for {dtype}")
    return planes


def dequantized(stored: Stored, dtype: torch.dtype = torch.float32) -> Stored:
    def read(device: torch.device) -> Tensor:
        # A machine with a GPU may have no kernels for its CPU.
        return stored.read(find_device(None) if device == CPU else device).dequantize(dtype).to(device)

    return Stored(stored.shape, dtype, read) if stored.bits else stored


def transposed(stack: Stored) -> Stored:
    """[E, N, K], for experts whose parameter is [E, K, N], as gpt-oss's are. A `LowBitStack` is the same for both."""
    experts, rows, columns = stack.shape
    read = stack.read if stack.bits else lambda device: stack.read(device).mT.contiguous()
    return dataclasses.replace(stack, shape=(experts, columns, rows), read=read, mapped=None)
