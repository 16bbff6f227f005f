"""A tensor of a GGUF file. Its blocks go to the device as they are, and become planes there."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..form import LowBitMatrix, middle, pack, row_pieces
from .gguf_fields import Decoded
from .gguf_types import OTHER_TYPES, TYPES, GgufType
from .layouts import Layout
from .stored import Stored, low_bit, read_bytes, refusal
from .streaming import read_rows, read_whole

_Arrange = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class GgufTensor:
    """A tensor in a file."""

    name: str
    path: Path
    start: int
    shape: tuple[int, ...]
    type: GgufType

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) // self.type.block_weights * self.type.block_bytes

    def stored(self, arrange: _Arrange | None = None) -> Stored:
        """`arrange` takes a floating-point tensor whole, and a low-bit one as the bytes of its rows: [..., N, bytes].

        It keeps the shape. Those bytes are on the device. A low-bit tensor of three dimensions is read as a stack.
        """
        kind, decode = self.type, self.type.decode
        if decode is None or kind.layout is None:
            return Stored(self.shape, kind.dtype, lambda device: self._floats(arrange, device))
        layout = kind.layout.fitted(self.shape[-1])
        return low_bit(self.shape, kind.dtype, lambda to: self._matrix(decode, layout, self._rows(arrange, to)), layout)

    def _floats(self, arrange: _Arrange | None, device: torch.device) -> Tensor:
        if arrange is None and device.type != "cpu":
            return read_whole(self.path, self.start, self.bytes, device).view(self.type.dtype).view(self.shape)
        values = read_bytes(self.path, self.start, self.bytes).view(self.type.dtype).view(self.shape)
        return (arrange(values) if arrange else values).to(device)

    def _rows(self, arrange: _Arrange | None, device: torch.device) -> Iterable[Tensor]:
        rows = math.prod(self.shape[:-1])
        if arrange is None:
            return read_rows(self.path, self.start, rows, self.bytes // rows, device)
        whole = arrange(read_whole(self.path, self.start, self.bytes, device).view(*self.shape[:-1], -1)).flatten(0, -2)
        return (whole[part].contiguous() for part in row_pieces(rows, whole.shape[1], device))

    def _matrix(self, decode: Callable[[Tensor], Decoded], layout: Layout, pieces: Iterable[Tensor]) -> LowBitMatrix:
        planes: dict[str, Tensor] = {}
        first, shift = 0, 0 if layout.has_offsets else middle(layout.bits) - middle(self.type.bits)
        for rows in pieces:
            for name, piece in decode(rows.view(-1, self.type.block_bytes)).items():
                if name == "codes":
                    piece = pack((piece + shift if shift else piece).reshape(len(rows), -1), layout.bits)
                key = "codes" if name == "nibbles" else name
                if key not in planes:
                    planes[key] = piece.new_empty((*self.shape[:-1], piece.numel() // len(rows)))
                planes[key].flatten(0, -2)[first : first + len(rows)].view(piece.shape).copy_(piece)
            first += len(rows)
        extremes = [x for name, plane in planes.items() if name != "codes" for x in plane.aminmax()]
        if not torch.stack(extremes).isfinite().all():
            raise refusal(self.name, "its scales hold NaN or infinity")
        return layout.matrix(planes)


def describe(name: str, path: Path, start: int, shape: tuple[int, ...], number: int) -> GgufTensor:
    if number not in TYPES:
        known = ", ".join(kind.name for kind in TYPES.values())
        raise refusal(name, f"its type {OTHER_TYPES.get(number, number)} is not supported; these are: {known}")
    kind = TYPES[number]
    if not shape or 0 in shape or shape[-1] % kind.block_weights:
        raise refusal(name, f"the shape {list(shape)} holds no whole blocks of {kind.name}")
    return GgufTensor(name, path, start, shape, kind)
