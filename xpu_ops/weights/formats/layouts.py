"""The form that a stored matrix will have, and widening matrices of several forms to one."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops.low_bit import BLOCK, GROUP_STEP, row_step
from ..form import LowBitMatrix, LowBitStack, by_pieces, middle, pack, unpack


@dataclass(frozen=True)
class Layout:
    """What a file's header says of a `LowBitMatrix`. Whether it has zeros shows only once it is read."""

    bits: int
    group_size: int
    has_offsets: bool = False
    table: tuple[int, ...] | None = None
    scale_dtype: torch.dtype = torch.float16

    @property
    def bits_per_weight(self) -> float:
        return self.bits + 16 * (1 + self.has_offsets) / self.group_size

    @property
    def bits_without_table(self) -> int:
        return max(4, 1 + max(max(self.table), ~min(self.table)).bit_length()) if self.table else self.bits

    def fitted(self, columns: int) -> "Layout":
        """In 8 bits, where the kernels do not read its own in rows of this length."""
        fits = {4: True, 5: self.group_size % BLOCK == 0, 6: self.group_size == GROUP_STEP and not self.has_offsets}
        return self if fits.get(self.bits) and columns % row_step(self.bits) == 0 else dataclasses.replace(self, bits=8)

    def matrix(self, planes: dict[str, Tensor]) -> LowBitMatrix:
        """A stack, if the planes have an axis of experts."""
        if self.table:
            planes = {**planes, "table": planes["scales"].new_tensor(self.table)}
        return (LowBitStack if planes["codes"].dim() == 3 else LowBitMatrix)(self.bits, **planes)


def common_layout(layouts: Collection[Layout], columns: int) -> Layout:
    """One that holds the codes of all."""
    tables, dtypes = {layout.table for layout in layouts}, {layout.scale_dtype for layout in layouts}
    return Layout(
        max(layout.bits if len(tables) == 1 else layout.bits_without_table for layout in layouts),
        math.gcd(*(layout.group_size for layout in layouts)),
        any(layout.has_offsets for layout in layouts),
        tables.pop() if len(tables) == 1 else None,
        dtypes.pop() if len(dtypes) == 1 else torch.float16,  # it holds more of bfloat16's scales than the reverse
    ).fitted(columns)


def widened(matrix: LowBitMatrix, layout: Layout) -> LowBitMatrix:
    """With the same values, in a layout that `common_layout` gave for it. The scales keep their dtype."""
    table = None if layout.table else matrix.table
    makes_offsets = layout.has_offsets and matrix.offsets is None
    if (matrix.bits, matrix.group_size) == (layout.bits, layout.group_size) and table is None and not makes_offsets:
        return matrix
    planes = {name: plane for name in ("scales", "zeros", "offsets") if (plane := getattr(matrix, name)) is not None}
    # The zero that no plane holds, before and after. Offsets take the smallest, which cancels least in a kernel's sums.
    zero = 0 if len(planes) > 1 or table is not None else middle(matrix.bits)
    new_zero = zero if len(planes) > 1 or layout.table else middle(layout.bits)
    if makes_offsets:
        new_zero = zero if table is None else 1 << int(-table.min() - 1).bit_length()
        planes["offsets"] = -planes.pop("zeros", new_zero) * matrix.scales
    recoded = None if table is None else (table + new_zero).to(torch.uint8)

    def widen(rows: Tensor) -> dict[str, Tensor]:
        codes = unpack(rows, matrix.bits)
        return {"codes": pack(codes + (new_zero - zero) if recoded is None else recoded[codes.int()], layout.bits)}

    planes = {name: x.repeat_interleave(matrix.group_size // layout.group_size, -1) for name, x in planes.items()}
    codes = by_pieces(widen, matrix.codes.flatten(0, -2), matrix.codes.device)["codes"]
    return layout.matrix({**planes, "codes": codes.unflatten(0, matrix.shape[:-1])})
