"""The fields of GGUF's blocks. Each function takes some bytes of each block, as uint8 [blocks, bytes]."""

import torch
from torch import Tensor

Decoded = dict[str, Tensor]
"""Planes with a row for each block. The codes are `codes`, one in each byte, or `nibbles`, packed as in the form."""


def viewed(octets: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, since a block's fields are not aligned."""
    return octets.clone(memory_format=torch.contiguous_format).view(dtype)


def half_at(blocks: Tensor, at: int) -> Tensor:
    return viewed(blocks[:, at : at + 2], torch.float16)


def in_each_byte(value: int) -> int:
    """For int64, in which one operation takes eight bytes."""
    return value * 0x0101010101010101


def fields(octets: Tensor, width: int, run: int = 1) -> Tensor:
    """One field in each byte. Each `run` bytes give the lowest field of them all, then the next, and so on."""
    mask, runs = 2**width - 1, octets
    if run % 8 == 0:
        mask, runs, run = in_each_byte(mask), viewed(octets, torch.int64), run // 8
    shifts = torch.arange(0, 8, width, dtype=runs.dtype, device=runs.device)[:, None]
    return (runs.unflatten(1, (-1, 1, run)) >> shifts).bitwise_and_(mask).flatten(1).contiguous().view(torch.uint8)


def word_fields(words: Tensor, width: int) -> Tensor:
    """The lowest four fields of each of these wider integers."""
    shifts = torch.arange(0, 4 * width, width, dtype=words.dtype, device=words.device)
    return (words[..., None] >> shifts & 2**width - 1).flatten(1)
