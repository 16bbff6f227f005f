"""What the formats share: a tensor that is still in its file, and the checks on it."""

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...ops.low_bit import BITS, SCALES
from ..form import misfit
from .layouts import Layout

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Stored:
    """A tensor whose size has been checked against its file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[torch.device], Any]
    """Returns a Tensor, or with `bits` a LowBitMatrix, on the device."""
    bits: int = 0
    mapped: Callable[[], Tensor] | None = None
    """Returns it on the CPU, in memory that the system can take back."""
    layout: Layout | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def low_bit_bytes(self) -> int:
        """What it takes in memory, by its layout. 0 for floats."""
        return round(self.size * self.layout.bits_per_weight / 8) if self.layout else 0


Checkpoint = dict[str, Stored]


def low_bit(shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[torch.device], Any], layout: Layout) -> Stored:
    return Stored(shape, dtype, read, layout.bits, layout=layout)


class LoadError(Exception):
    """A checkpoint does not load. `cause` is one line that says why."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"load: {self.cause}"


class BadCheckpoint(LoadError, ValueError):
    pass


class MissingFile(LoadError, FileNotFoundError):
    pass


def refusal(subject: object, cause: str) -> BadCheckpoint:
    return BadCheckpoint(f"{subject}: {cause}")


def lack_of(names: list[str]) -> BadCheckpoint:
    return refusal(names[0], "the checkpoint lacks this tensor" + f" and {len(names) - 1} more" * (len(names) > 1))


def check_has_content(path: Path) -> None:
    """What a download or a clone leaves behind where it failed."""
    with path.open("rb") as file:
        lead = file.read(8)
    if lead == b"version ":
        raise refusal(path, "it is a Git LFS pointer, and not the file itself: run `git lfs pull`")
    if not lead:
        raise refusal(path, "it is empty")


def check_extent(path: Path, name: str, end: int, file_size: int) -> None:
    if end > file_size:
        raise refusal(name, f"{path} is truncated: the tensor ends at byte {end}, and the file has {file_size}")


def read_bytes(path: Path, start: int, count: int) -> Tensor:
    """Reads rather than maps, as the pages of a map would stay in the process until the whole file was done."""
    values = torch.empty(count, dtype=torch.uint8, device=CPU)
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(values.numpy().data) != count:
            raise refusal(path, "the file shrank while it was read")
    return values


def grouped(shape: tuple[int, int], scales: Stored, read: Callable[[torch.device], Any], bits: int) -> Stored:
    """A matrix of integers, with these scales."""
    dtype = scales.dtype if scales.dtype in SCALES else torch.float16
    return low_bit(shape, scales.dtype, read, Layout(bits, math.prod(shape) // scales.size, scale_dtype=dtype))


def layers_with(checkpoint: Checkpoint, key: str) -> Iterator[str]:
    return iter([name.removesuffix(f".{key}") for name in checkpoint if name.endswith(f".{key}")])


def take(checkpoint: Checkpoint, name: str, dtypes: Collection[torch.dtype], shape: Sequence[int | None]) -> Stored:
    """Removes a tensor, which must have one of these types and this shape. None stands for any size but 0."""
    if name not in checkpoint:
        raise lack_of([name])
    stored = checkpoint.pop(name)
    if stored.dtype not in dtypes:
        raise refusal(name, f"expected {' or '.join(map(str, dtypes))}, got {stored.dtype}")
    if len(stored.shape) != len(shape) or any(
        got != (size or max(got, 1)) for got, size in zip(stored.shape, shape, strict=True)
    ):
        expected = ", ".join(str(size or "any") for size in shape)
        raise refusal(name, f"expected the shape [{expected}], got {list(stored.shape)}")
    return stored


def check_form(name: str, bits: object, columns: int, groups: int) -> None:
    if bits not in BITS:
        raise refusal(name, f"expected 4 or 8 bits, got {bits}")
    if columns % groups:
        raise refusal(name, f"{groups} groups do not divide its rows of {columns} weights")
    if reason := misfit(columns, columns // groups):
        raise refusal(name, reason)


def short_scales(name: str, scales: Tensor) -> Tensor:
    """The scales in 16 bits: exactly, unless they need more."""
    if not scales.isfinite().all():
        raise refusal(name, "its scales hold NaN or infinity")
    if scales.dtype in SCALES:
        return scales
    for dtype in SCALES:
        if torch.equal(scales.to(dtype).to(scales.dtype), scales):
            return scales.to(dtype)
    warnings.warn("xpu_ops.load: the checkpoint's float32 scales are rounded to 16 bits", stacklevel=1)
    return scales.half() if scales.half().isfinite().all() else scales.bfloat16()


def fields_of(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, n] as uint8 [rows, n * 32 / bits], from each word's low end."""
    octets = words.flatten().contiguous().view(torch.uint8).view(words.shape[0], -1)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), 2).flatten(1)


def words_of(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `fields_of`."""
    octets = fields if bits == 8 else fields[:, 0::2] | fields[:, 1::2] << 4
    return octets.flatten().contiguous().view(torch.int32).view(fields.shape[0], -1)


def order_of(name: str, groups_of_columns: Tensor, groups: int) -> Tensor | None:
    """The order that sorts columns by their group, or None if they are sorted."""
    ranked, order = groups_of_columns.sort(stable=True)
    expected = torch.arange(len(ranked), device=ranked.device) // (len(ranked) // groups)
    if not torch.equal(ranked.long(), expected):
        raise refusal(name, f"expected each of the groups 0 to {groups - 1} to have as many columns as the others")
    return None if torch.equal(ranked, groups_of_columns) else order.int()
