"""GGUF's types of tensor. Each function turns blocks, uint8 [count, bytes], into the planes of their weights.

Where a group's scale is a product with its block's factor, it is rounded to float16.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import gguf_grids as grids
from . import mxfp4
from .gguf_fields import Decoded, fields, half_at, in_each_byte, viewed
from .layouts import Layout


def _five_bits(blocks: Tensor) -> Tensor:
    """A block ends with the fifth bit of each weight, and then the lower four."""
    return fields(blocks[:, -16:], 4, 16) | fields(blocks[:, -20:-16], 1) << 4


def _q4_0(blocks: Tensor) -> Decoded:
    return {"nibbles": blocks[:, 2:], "scales": half_at(blocks, 0)}


def _q4_1(blocks: Tensor) -> Decoded:
    return {"nibbles": blocks[:, 4:], "scales": half_at(blocks, 0), "offsets": half_at(blocks, 2)}


def _q5_0(blocks: Tensor) -> Decoded:
    return {"codes": _five_bits(blocks), "scales": half_at(blocks, 0)}


def _q5_1(blocks: Tensor) -> Decoded:
    return {"codes": _five_bits(blocks), "scales": half_at(blocks, 0), "offsets": half_at(blocks, 2)}


def _q8_0(blocks: Tensor) -> Decoded:
    return {"codes": blocks[:, 2:] ^ 128, "scales": half_at(blocks, 0)}


def _q2_k(blocks: Tensor) -> Decoded:
    scales, offsets = half_at(blocks, 80) * (blocks[:, :16] & 15), -half_at(blocks, 82) * (blocks[:, :16] >> 4)
    return {"codes": fields(blocks[:, 16:80], 2, 32), "scales": scales, "offsets": offsets}


def _six_bit_scales(factor: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return factor * ((low | high << 4).view(torch.int8) - 32)


def _q3_k(blocks: Tensor) -> Decoded:
    scales = _six_bit_scales(half_at(blocks, 108), fields(blocks[:, 96:104], 4, 8), fields(blocks[:, 104:108], 2, 4))
    return {"codes": fields(blocks[:, 32:96], 2, 32) | fields(blocks[:, :32], 1, 32) << 2, "scales": scales}


def _k_groups(blocks: Tensor) -> Decoded:
    """Eight 6-bit scales and eight minima in 12 bytes. The last four of each borrow two bits from the first four."""
    first, second, rest = blocks[:, 4:16].split(4, 1)
    scales = torch.cat((first & 63, rest & 15 | first >> 6 << 4), 1)
    minima = torch.cat((second & 63, rest >> 4 | second >> 6 << 4), 1)
    return {"scales": half_at(blocks, 0) * scales, "offsets": -half_at(blocks, 2) * minima}


def _q4_k(blocks: Tensor) -> Decoded:
    """Each 32 bytes hold one group in their low halves, and the next in their high ones."""
    early, late = blocks.view(torch.int64)[:, 2:].unflatten(1, (4, 2, 2)).unbind(2)
    swapped = (early >> 4 ^ late) & in_each_byte(15)
    nibbles = torch.stack((early ^ swapped << 4, late ^ swapped), 2).flatten(1).view(torch.uint8)
    return {"nibbles": nibbles, **_k_groups(blocks)}


def _q5_k(blocks: Tensor) -> Decoded:
    return {"codes": fields(blocks[:, 48:], 4, 32) | fields(blocks[:, 16:48], 1, 32) << 4, **_k_groups(blocks)}


def _q6_k(blocks: Tensor) -> Decoded:
    codes = fields(blocks[:, :128], 4, 64) | fields(blocks[:, 128:192], 2, 32) << 4
    return {"codes": codes, "scales": half_at(blocks, 208) * blocks[:, 192:208].view(torch.int8)}


def _iq4_xs(blocks: Tensor) -> Decoded:
    scales = _six_bit_scales(half_at(blocks, 0), fields(blocks[:, 4:8], 4), fields(blocks[:, 2:4], 2))
    return {"nibbles": blocks[:, 8:], "scales": scales}


def _tq1_0(blocks: Tensor) -> Decoded:
    """A byte is a fraction of 256, whose digits in base 3 are the weights, plus 1."""
    runs = ((blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4))
    fractions = torch.cat([run * 3**digit for run, digits in runs for digit in range(digits)], 1)
    return {"codes": (fractions.short() * 3 >> 8).to(torch.uint8) + 7, "scales": half_at(blocks, 52)}


def _tq2_0(blocks: Tensor) -> Decoded:
    return {"codes": fields(blocks[:, :64], 2, 32) + 7, "scales": half_at(blocks, 64)}


def _mxfp4(blocks: Tensor) -> Decoded:
    return {"nibbles": blocks[:, 1:], "scales": mxfp4.scales_of(blocks[:, :1])}


def _nvfp4(blocks: Tensor) -> Decoded:
    """A scale has 4 bits of exponent and 3 of mantissa, which are moved to float16's. The highest stands for 0."""
    stored = blocks[:, :4]
    scales = viewed((stored & 127).short() << 7, torch.float16).masked_fill_(stored == 127, 0) * 128
    return {"codes": fields(blocks[:, 4:], 4, 8), "scales": scales}


@dataclass(frozen=True)
class GgufType:
    name: str
    block_weights: int
    block_bytes: int
    decode: Callable[[Tensor], Decoded] | None = None
    layout: Layout | None = None
    """In rows of a length that suits it."""
    dtype: torch.dtype = torch.bfloat16  # for low bits, the activations' default: Gemma's overflow float16

    @property
    def bits(self) -> int:
        return self.layout.bits if self.layout else 0


_IQ4 = Layout(4, 32, table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
TYPES = {
    0: GgufType("F32", 1, 4, dtype=torch.float32),
    1: GgufType("F16", 1, 2, dtype=torch.float16),
    30: GgufType("BF16", 1, 2),
    2: GgufType("Q4_0", 32, 18, _q4_0, Layout(4, 32)),
    3: GgufType("Q4_1", 32, 20, _q4_1, Layout(4, 32, has_offsets=True)),
    6: GgufType("Q5_0", 32, 22, _q5_0, Layout(5, 32)),
    7: GgufType("Q5_1", 32, 24, _q5_1, Layout(5, 32, has_offsets=True)),
    8: GgufType("Q8_0", 32, 34, _q8_0, Layout(8, 32)),
    10: GgufType("Q2_K", 256, 84, _q2_k, Layout(4, 16, has_offsets=True)),
    # With a table, since the kernels' fast path for groups of 16 has one.
    11: GgufType("Q3_K", 256, 110, _q3_k, Layout(4, 16, table=(*range(-4, 4), *[0] * 8))),
    12: GgufType("Q4_K", 256, 144, _q4_k, Layout(4, 32, has_offsets=True)),
    13: GgufType("Q5_K", 256, 176, _q5_k, Layout(5, 32, has_offsets=True)),
    14: GgufType("Q6_K", 256, 210, _q6_k, Layout(6, 16)),
    19: GgufType("IQ1_S", 256, 50, grids.iq1_s, Layout(4, 32, table=grids.IQ1_TABLE)),
    29: GgufType("IQ1_M", 256, 56, grids.iq1_m, Layout(4, 16, table=grids.IQ1_TABLE)),
    16: GgufType("IQ2_XXS", 256, 66, grids.iq2_xxs, Layout(4, 32, table=grids.IQ2_TABLE)),
    17: GgufType("IQ2_XS", 256, 74, grids.iq2_xs, Layout(4, 16, table=grids.IQ2_TABLE)),
    22: GgufType("IQ2_S", 256, 82, grids.iq2_s, Layout(4, 16, table=grids.IQ2_TABLE)),
    18: GgufType("IQ3_XXS", 256, 98, grids.iq3_xxs, Layout(4, 32, table=grids.IQ3_XXS_TABLE)),
    21: GgufType("IQ3_S", 256, 110, grids.iq3_s, Layout(4, 32, table=grids.IQ3_S_TABLE)),
    20: GgufType("IQ4_NL", 32, 18, _q4_0, _IQ4),
    23: GgufType("IQ4_XS", 256, 136, _iq4_xs, _IQ4),
    34: GgufType("TQ1_0", 256, 54, _tq1_0, Layout(4, 256)),
    35: GgufType("TQ2_0", 256, 66, _tq2_0, Layout(4, 256)),
    39: GgufType("MXFP4", 32, 17, _mxfp4, mxfp4.LAYOUT),
    40: GgufType("NVFP4", 64, 36, _nvfp4, Layout(4, 16, table=mxfp4.LAYOUT.table)),
}
OTHER_TYPES = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 41: "Q1_0"}
