"""GGUF's types of tensor. Each function turns blocks, uint8 [count, bytes], into the planes of their weights.

Codes of 5 and 6 bits widen to 8. The K types' scales are products, which are rounded to float16.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..form import LowBitMatrix, LowBitStack, by_pieces, pack, unpack
from .stored import CPU, Stored, read_bytes, refusal

_Planes = dict[str, Tensor]


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].flatten().clone().view(torch.float16)[:, None]


def _fields(octets: Tensor, width: int, axis: int) -> Tensor:
    """The fields of each byte, from its low end, along a new axis."""
    return torch.stack([octets >> shift & 2**width - 1 for shift in range(0, 8, width)], axis)


def _five_bits(blocks: Tensor) -> Tensor:
    """A block ends with the fifth bit of each weight, and then the lower four."""
    return unpack(blocks[:, -16:], 4) | _fields(blocks[:, -20:-16], 1, 2).flatten(1) << 4


def _q4_0(blocks: Tensor) -> _Planes:
    return {"codes": blocks[:, 2:], "scales": _half(blocks, 0)}


def _q4_1(blocks: Tensor) -> _Planes:
    return {"codes": blocks[:, 4:], "scales": _half(blocks, 0), "offsets": _half(blocks, 2)}


def _q5_0(blocks: Tensor) -> _Planes:
    return {"codes": _five_bits(blocks) + (128 - 16), "scales": _half(blocks, 0)}


def _q5_1(blocks: Tensor) -> _Planes:
    return {"codes": _five_bits(blocks), "scales": _half(blocks, 0), "offsets": _half(blocks, 2)}


def _q8_0(blocks: Tensor) -> _Planes:
    return {"codes": blocks[:, 2:] ^ 128, "scales": _half(blocks, 0)}


def _k_groups(blocks: Tensor) -> _Planes:
    """Eight 6-bit scales and eight minima in 12 bytes. The last four of each borrow two bits from the first four."""
    first, second, rest = blocks[:, 4:16].split(4, 1)
    scales = torch.cat((first & 63, rest & 15 | first >> 6 << 4), 1)
    minima = torch.cat((second & 63, rest >> 4 | second >> 6 << 4), 1)
    return {"scales": _half(blocks, 0) * scales, "offsets": -_half(blocks, 2) * minima}


def _k_nibbles(blocks: Tensor) -> Tensor:
    """Each 32 of a block's last 128 bytes hold two groups."""
    return _fields(blocks[:, -128:].unflatten(1, (4, 32)), 4, 2).flatten(1)


def _q4_k(blocks: Tensor) -> _Planes:
    return {"codes": pack(_k_nibbles(blocks), 4), **_k_groups(blocks)}


def _q5_k(blocks: Tensor) -> _Planes:
    return {"codes": _k_nibbles(blocks) | _fields(blocks[:, 16:48], 1, 1).flatten(1) << 4, **_k_groups(blocks)}


def _q6_k(blocks: Tensor) -> _Planes:
    low = _fields(blocks[:, :128].unflatten(1, (2, 64)), 4, 2).flatten(1)
    high = _fields(blocks[:, 128:192].unflatten(1, (2, 32)), 2, 2).flatten(1)
    scales = _half(blocks, 208) * blocks[:, 192:208].view(torch.int8)
    return {"codes": (low | high << 4) + (128 - 32), "scales": scales}


@dataclass(frozen=True)
class _Type:
    name: str
    block_weights: int
    block_bytes: int
    dtype: torch.dtype = torch.bfloat16  # for low bits, the activations' default: Gemma's overflow float16
    bits: int = 0
    planes: Callable[[Tensor], _Planes] | None = None


_TYPES = {
    0: _Type("F32", 1, 4, torch.float32),
    1: _Type("F16", 1, 2, torch.float16),
    30: _Type("BF16", 1, 2),
    2: _Type("Q4_0", 32, 18, bits=4, planes=_q4_0),
    3: _Type("Q4_1", 32, 20, bits=4, planes=_q4_1),
    6: _Type("Q5_0", 32, 22, bits=8, planes=_q5_0),
    7: _Type("Q5_1", 32, 24, bits=8, planes=_q5_1),
    8: _Type("Q8_0", 32, 34, bits=8, planes=_q8_0),
    12: _Type("Q4_K", 256, 144, bits=4, planes=_q4_k),
    13: _Type("Q5_K", 256, 176, bits=8, planes=_q5_k),
    14: _Type("Q6_K", 256, 210, bits=8, planes=_q6_k),
}
_OTHER_TYPES = {
    9: "Q8_1",
    10: "Q2_K",
    11: "Q3_K",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
}


@dataclass(frozen=True)
class GgufTensor:
    """A tensor in a file."""

    name: str
    path: Path
    start: int
    shape: tuple[int, ...]
    type: _Type

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) // self.type.block_weights * self.type.block_bytes

    def stored(self, arrange: Callable[[Tensor], Tensor] = lambda rows: rows) -> Stored:
        """`arrange` takes a floating-point tensor whole, and a low-bit one as the bytes of its rows: [..., N, bytes].

        It keeps the shape. A low-bit tensor of three dimensions is read as a stack.
        """
        kind = self.type

        def read(device: torch.device) -> Tensor | LowBitMatrix:
            content, planes_of = read_bytes(self.path, self.start, self.bytes), kind.planes
            if planes_of is None:
                return arrange(content.view(kind.dtype).view(self.shape)).to(device)

            def convert(rows: Tensor) -> _Planes:
                planes = planes_of(rows.view(-1, kind.block_bytes))
                return {name: plane.reshape(len(rows), -1) for name, plane in planes.items()}

            planes = by_pieces(convert, arrange(content.view(*self.shape[:-1], -1)).flatten(0, -2), device)
            if not all(plane.isfinite().all() for name, plane in planes.items() if name != "codes"):
                raise refusal(self.name, "its scales hold NaN or infinity")
            planes = {name: plane.unflatten(0, self.shape[:-1]) for name, plane in planes.items()}
            return (LowBitStack if len(self.shape) == 3 else LowBitMatrix)(kind.bits, **planes)

        block = kind.planes(torch.zeros(1, kind.block_bytes, dtype=torch.uint8, device=CPU)) if kind.planes else {}
        in_memory = self.bytes // kind.block_bytes * sum(plane.nbytes for plane in block.values())
        return Stored(self.shape, kind.dtype, read, kind.bits, low_bit_bytes=in_memory)


def describe(name: str, path: Path, start: int, shape: tuple[int, ...], number: int) -> GgufTensor:
    if number not in _TYPES:
        known = ", ".join(kind.name for kind in _TYPES.values())
        raise refusal(name, f"its type {_OTHER_TYPES.get(number, number)} is not supported; these are: {known}")
    kind = _TYPES[number]
    if not shape or 0 in shape or shape[-1] % kind.block_weights:
        raise refusal(name, f"the shape {list(shape)} holds no whole blocks of {kind.name}")
    return GgufTensor(name, path, start, shape, kind)
