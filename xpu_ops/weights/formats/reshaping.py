"""Stored tensors that a model keeps in another arrangement than their file does. Nothing is read here."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from ..form import LowBitMatrix, pack, row_pieces, unpack
from .gguf_blocks import GgufTensor
from .stored import Stored, refusal


def cut_rows(whole: GgufTensor, counts: dict[str, int]) -> dict[str, GgufTensor]:
    """The parts, of so many rows each, that follow each other in a merged projection."""
    if sum(counts.values()) != whole.shape[0] or min(counts.values()) <= 0:
        raise refusal(whole.name, f"its {whole.shape[0]} rows are not those of {' and '.join(counts)} in this model")
    parts, start = {}, whole.start
    for name, count in counts.items():
        parts[name] = dataclasses.replace(whole, start=start, shape=(count, *whole.shape[1:]))
        start += parts[name].bytes
    return parts


def with_columns(stored: Stored, sources: Callable[[], Tensor]) -> Stored:
    """A matrix whose column j is the stored column `sources()[j]`."""

    def read(device: torch.device) -> Tensor | LowBitMatrix:
        matrix, columns = stored.read(device), sources().to(device)
        if not stored.bits:
            return matrix[:, columns]
        runs = columns.view(-1, matrix.group_size)
        groups = runs[:, 0] // matrix.group_size
        if not (runs // matrix.group_size == groups[:, None]).all():  # the kernels then reorder each input
            matrix.order = columns.argsort().int()
            return matrix
        for rows in row_pieces(len(matrix.codes), len(columns), device):
            matrix.codes[rows] = pack(unpack(matrix.codes[rows], matrix.bits)[:, columns], matrix.bits)
        for plane in matrix.scales, matrix.zeros, matrix.offsets:
            if plane is not None:
                plane.copy_(plane[:, groups])
        return matrix

    return dataclasses.replace(stored, read=read, mapped=None)


def scaled(name: str, stored: Stored, factors: Stored) -> Stored:
    """A matrix times one factor, or a stack times one for each expert. `name` is that of the factors.

    A low-bit matrix takes them into its scales, which are rounded to their 16 bits again.
    """
    if len(stored.shape) < 2 or factors.bits or factors.shape != (stored.shape[:-2] or (1,)):
        raise refusal(name, f"expected a factor for each matrix, got the shape {list(factors.shape)}")

    def read(device: torch.device) -> Tensor | LowBitMatrix:
        matrix, factor = stored.read(device), factors.read(device).float().view(*stored.shape[:-2], 1, 1)
        if not stored.bits:
            return (matrix * factor).to(matrix.dtype)
        for plane in matrix.scales, matrix.offsets:
            if plane is not None and not plane.copy_(plane * factor).isfinite().all():
                raise refusal(name, f"times this factor, the matrix's scales are not finite in {plane.dtype}")
        return matrix

    return dataclasses.replace(stored, read=read, mapped=None)
