"""The one form of a low-bit matrix, which every format is turned into and every kernel reads."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.experts import check_stack
from ..ops.low_bit import BLOCK, GROUP_STEP, Coding, Planes, check_planes, low_bit_embedding

# Weights that are converted at once. The CPU's stay in its cache; a GPU's hide the cost of each launch.
_CPU_PIECE, _GPU_PIECE = 1 << 18, 1 << 24


class LowBitMatrix(nn.Module):
    """A matrix [N, K], as contiguous planes. K is a multiple of 32; the group size g is one of 16, and divides K.

    - `codes`, uint8 [N, K * bits / 8], are unsigned. At 4 bits, byte j of each block of 32 weights holds weight j in
      its low half and weight j + 16 in its high one.
    - At 5 and 6 bits, a row starts with the low four bits of its codes in that layout. The high bits follow, in 4 or 8
      bytes for each block: byte j of each four has those of weights j, j + 4 and so on, from its low end. 5 bits need
      K to be a multiple of 128, and g of 32. 6 bits need K to be a multiple of 64, g = 16, and no zeros or offsets.
    - `scales` [N, K / g] are signed, in float16 or bfloat16.
    - At most one of `zeros` and `offsets`, which are like the scales. A weight is `(code - zero) * scale`, or
      `code * scale + offset`. With neither, the zero is 2^(bits - 1).
    - In their place, 4-bit codes may have a `table` [16] of the scales' dtype. A weight is then `table[code] * scale`,
      and g is 16 or a multiple of 32.
    - `order`, int32 [K], is optional: stored column j is the matrix's column `order[j]`.

    It is a module so that tied layers, which share one, stay tied on any device. A cast changes only `dtype`, the type
    that the weights are dequantised to.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    offsets: Tensor | None
    order: Tensor | None
    table: Tensor | None

    def __init__(
        self,
        bits: int,
        codes: Tensor,
        scales: Tensor,
        *,
        zeros: Tensor | None = None,
        offsets: Tensor | None = None,
        order: Tensor | None = None,
        table: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.shape = torch.Size(self._checked_shape((codes, scales, zeros, offsets), order, Coding(bits, table)))
        self.bits, self.dtype = bits, scales.dtype
        if zeros is not None and bool((zeros == middle(bits)).all()):
            zeros = None
        if order is not None and bool((order.diff() == 1).all()):
            order = None
        planes = {"codes": codes, "scales": scales, "zeros": zeros, "offsets": offsets, "order": order, "table": table}
        for name, plane in planes.items():
            self.register_buffer(name, plane if plane is None else plane.contiguous())
        if self.scales.storage_offset() % 2 and self.group_size == GROUP_STEP:  # kernels may read two at a time
            self.scales = self.scales.clone()

    @staticmethod
    def _checked_shape(planes: Planes, order: Tensor | None, coding: Coding) -> tuple[int, ...]:
        return check_planes("LowBitMatrix", planes, order, coding)

    @property
    def planes(self) -> Planes:
        return self.codes, self.scales, self.zeros, self.offsets

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def rows(self, ids: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        y = low_bit_embedding(ids, *self.planes, self.bits, dtype or self.dtype, self.table)
        return y if self.order is None else y.index_select(-1, self.order.argsort())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.rows(torch.arange(self.shape[0], device=self.codes.device), dtype)

    def sliced(self, rows: slice) -> "LowBitMatrix":
        """Consecutive rows, in the same memory. Unlike the constructor, it reads no values, and so never waits."""
        part, shared = copy.copy(self), ("order", "table")
        part._buffers = {name: x if x is None or name in shared else x[rows] for name, x in self._buffers.items()}
        part.shape = torch.Size((len(part.codes), *self.shape[1:]))
        return part

    def add_marker(self) -> None:
        """Gives it an empty parameter. transformers reads a model's device and dtype from its first one."""
        self.marker = nn.Parameter(self.codes.new_empty(0, dtype=self.dtype), requires_grad=False)

    def extra_repr(self) -> str:
        extras = [f"with {name}" for name in ("zeros", "offsets", "order") if getattr(self, name) is not None]
        extras += ["with a table"] * (self.table is not None)
        return ", ".join([f"{self.bits} bits in groups of {self.group_size}", *extras])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "table"):  # a pickle of format 2
            self.register_buffer("table", None)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if (key := f"{prefix}codes") in state_dict:
            if (f"{prefix}table" in state_dict) != (self.table is not None):
                *_, errors = others  # which raise without `strict` too
                errors.append(f"{key} index a table in only one of the model and the state dict")
                return
            state_dict[key] = self.narrowed(state_dict[key])
        super()._load_from_state_dict(state_dict, prefix, *others)

    def narrowed(self, codes: Tensor) -> Tensor:
        """A state dict of format 2 has codes of 5 and 6 bits in 8. Any other codes are returned as they are."""
        if self.bits not in (5, 6) or (codes.dtype, codes.shape) != (torch.uint8, self.shape) or not codes.numel():
            return codes
        least = self.raised_in_bytes
        if int(codes.min()) < least or int(codes.max()) >= least + (1 << self.bits):
            return codes
        planes = by_pieces(lambda rows: {"codes": pack(rows - least, self.bits)}, codes.flatten(0, -2), codes.device)
        return planes["codes"].view(self.codes.shape)

    @property
    def raised_in_bytes(self) -> int:
        """What its codes gain as 8-bit ones, beside the same scales and zeros or offsets."""
        return middle(8) - middle(self.bits) if self.zeros is None and self.offsets is None else 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def move(plane: Tensor) -> Tensor:
            if isinstance(plane, nn.Parameter):
                return fn(plane)
            bits = plane.view(torch.int16) if plane.is_floating_point() else plane
            moved = fn(bits)
            if moved is bits:
                return plane
            # `Module.type` casts integers too.
            return moved.view(plane.dtype) if moved.dtype == bits.dtype else plane.to(moved.device)

        self.dtype = fn(self.codes.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(move, recurse)


class LowBitStack(LowBitMatrix):
    """The matrices of a layer's experts, [E, N, K]. Each plane has a leading axis of experts. There is no `order`.

    They all share one `table`.
    """

    @staticmethod
    def _checked_shape(planes: Planes, order: Tensor | None, coding: Coding) -> tuple[int, ...]:
        if order is not None:
            raise ValueError("LowBitStack: expected columns in their own order")
        return check_stack("LowBitStack", planes, coding)

    @classmethod
    def of(cls, parts: Iterable[LowBitMatrix], experts: int, rows: int) -> "LowBitStack":
        """Of matrices that are stored alike, and whose rows, in turn, are the stack's. It holds one at a time."""
        planes: dict[str, Tensor] = {}
        tables: set[tuple[float, ...] | None] = set()
        first = 0
        for part in parts:
            tables.add(None if part.table is None else tuple(part.table.tolist()))
            if len(tables) > 1:
                raise ValueError("LowBitStack: expected matrices that all have the same table, or none")
            for name, piece in part.named_buffers():
                if name == "table":
                    continue
                if name not in planes:  # only zeros may be missing from some parts
                    planes[name] = piece.new_full((experts * rows, piece.shape[1]), middle(part.bits))
                planes[name][first : first + len(piece)] = piece
            first += part.shape[0]
        planes = {name: plane.unflatten(0, (experts, rows)) for name, plane in planes.items()}
        return cls(part.bits, **planes, table=part.table)

    def part(self, expert: int, rows: slice = slice(None)) -> LowBitMatrix:
        """Shares the stack's memory."""
        part = LowBitMatrix(self.bits, self.codes[expert, rows], self.scales[expert, rows])
        for name, plane in self.named_buffers():  # with its zeros, even if they are all the implied one
            setattr(part, name, plane if name == "table" else plane[expert, rows])
        return part

    def rows(self, ids: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Rows are numbered through all experts."""
        planes = (x if x is None else x.flatten(0, 1) for x in self.planes)
        return low_bit_embedding(ids, *planes, self.bits, dtype or self.dtype, self.table)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        experts, rows, _ = self.shape
        return self.rows(torch.arange(experts * rows, device=self.codes.device).view(experts, rows), dtype)


def middle(bits: int) -> int:
    """The zero of a matrix that stores none."""
    return 1 << bits - 1


def misfit(columns: int, group_size: int) -> str | None:
    """Why rows of this length, in groups of this size, have no low-bit form."""
    if columns <= 0 or columns % BLOCK:
        return f"its rows of {columns} weights are no multiple of {BLOCK}"
    if group_size <= 0 or group_size % GROUP_STEP:
        return f"its groups of {group_size} weights are no multiple of {GROUP_STEP}"
    if columns % group_size:
        return f"groups of {group_size} do not divide its rows of {columns} weights"
    return None


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 [N, K], with a code in each byte, as the plane."""
    if bits == 8:
        return codes
    halves = (codes if bits == 4 else codes & 15).unflatten(1, (-1, 2, BLOCK // 2))
    nibbles = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
    if bits == 4:
        return nibbles
    shifts = range(0, 8, bits - 4)
    quads = (codes >> 4).flatten().view(torch.int32).unflatten(0, (-1, len(shifts)))  # four codes to an operation
    highs = functools.reduce(torch.bitwise_or, (quads[:, number] << shift for number, shift in enumerate(shifts)))
    return torch.cat((nibbles, highs.view(torch.uint8).view(len(codes), codes.shape[1] // len(shifts))), 1)


def unpack(plane: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return plane
    end = plane.shape[1] * 4 // bits
    blocks = plane[:, :end].unflatten(1, (-1, BLOCK // 2))
    codes = torch.cat((blocks & 15, blocks >> 4), 2).flatten(1)
    if bits == 4:
        return codes
    shifts = torch.arange(0, 8, bits - 4, dtype=torch.uint8, device=plane.device)[:, None]
    highs = plane[:, end:].unflatten(1, (-1, 1, 4)) >> shifts
    return codes | (highs.flatten(1) & (1 << bits - 4) - 1) << 4


def row_pieces(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    step = max(1, (_CPU_PIECE if device.type == "cpu" else _GPU_PIECE) // columns)
    return (slice(first, first + step) for first in range(0, rows, step))


def by_pieces(
    convert: Callable[[Tensor], dict[str, Tensor]], source: Tensor, device: torch.device
) -> dict[str, Tensor]:
    """The planes that `convert` makes of `source`'s rows, on `device`, with little memory beside them."""
    planes: dict[str, Tensor] = {}
    for part in row_pieces(source.shape[0], source.shape[1], device):
        for name, piece in convert(source[part].to(device)).items():
            if name not in planes:
                planes[name] = piece.new_empty((source.shape[0], piece.shape[1]))
            planes[name][part] = piece
    return planes
