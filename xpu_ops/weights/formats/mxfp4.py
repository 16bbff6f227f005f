"""gpt-oss's experts in MXFP4: uint8 `_blocks` [E, N, K / 32, 16] and `_scales` [E, N, K / 32].

A byte holds two neighbouring weights, each a float of 4 bits. A scale is an exponent of two, plus 127.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..form import LowBitMatrix, by_pieces, pack
from .joining import transposed
from .layouts import Layout
from .stored import CPU, Checkpoint, Stored, fields_of, low_bit, short_scales, take

# The table has twice the floats, which are integers then.
LAYOUT = Layout(4, 32, table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), scale_dtype=torch.bfloat16)


def scales_of(exponents: Tensor) -> Tensor:
    """For LAYOUT's table. The lowest two are subnormal, and the highest stands for NaN."""
    wide = exponents.short()
    scales = torch.where(wide < 2, wide + 1 << 5, wide - 1 << 7).view(torch.bfloat16)
    return scales.masked_fill_(exponents == 255, math.nan)


def convert(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    for name in [name.removesuffix("_blocks") for name in checkpoint if name.endswith("_blocks")]:
        checkpoint[name] = transposed(_stack(checkpoint, name))


def _stack(checkpoint: Checkpoint, name: str) -> Stored:
    blocks = take(checkpoint, f"{name}_blocks", (torch.uint8,), (None, None, None, 16))
    exponents = take(checkpoint, f"{name}_scales", (torch.uint8,), blocks.shape[:3])
    experts, rows, groups, _ = blocks.shape

    def repack(octets: Tensor) -> dict[str, Tensor]:
        return {"codes": pack(fields_of(octets, 4), 4)}

    def read(device: torch.device) -> LowBitMatrix:
        planes = by_pieces(repack, blocks.read(CPU).view(experts * rows, -1), device)
        planes |= by_pieces(
            lambda part: {"scales": short_scales(f"{name}_scales", scales_of(part))},
            exponents.read(CPU).flatten(0, 1),
            device,
        )
        return LAYOUT.matrix({key: plane.unflatten(0, (experts, rows)) for key, plane in planes.items()})

    return low_bit((experts, rows, groups * 32), torch.bfloat16, read, LAYOUT)
