"""Argument checks that the ops share. An error names the op, what it expected and what it got."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int64, torch.int32)
INTEGERS = (int, torch.SymInt)
NUMBERS = (float, int, torch.SymFloat, torch.SymInt)


def check_tensor(op: str, name: str, value: object, dtypes: Collection[torch.dtype] = FLOATS) -> None:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        expected = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{op}: expected {name} to be a tensor of {expected}, got {got}")


def check_choice(op: str, name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{op}: expected {name} to be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_integer(op: str, name: str, value: Any) -> int:
    """Returns the value as Python's int, if it is one of NumPy's."""
    if not isinstance(value, INTEGERS):
        if not isinstance(value, Integral):
            raise TypeError(f"{op}: expected {name} to be an int, got {type(value).__name__}")
        value = int(value)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"{op}: expected {name} to fit in 64 bits, got {value}")
    return value


def check_number(op: str, name: str, value: object) -> None:
    if not isinstance(value, NUMBERS) and not isinstance(value, Real):
        raise TypeError(f"{op}: expected {name} to be a number, got {type(value).__name__}")


def shape_error(op: str, name: str, expected: str, got: Tensor) -> ValueError:
    return ValueError(f"{op}: expected {name} of shape {expected}, got {list(got.shape)}")


def check_rows(op: str, name: str, value: Tensor) -> None:
    """Checks for a floating-point tensor of shape [..., n]."""
    check_tensor(op, name, value)
    if value.dim() == 0:
        raise shape_error(op, name, "[..., n]", value)


def check_same_shape(op: str, name: str, value: Tensor, like: Tensor) -> None:
    if value.shape != like.shape:
        raise shape_error(op, name, str(list(like.shape)), value)


def check_storage(op: str, *tensors: Tensor | None) -> None:
    """For tensors that go to torch's own kernels, which would read past a storage that was freed, as FSDP does."""
    for x in tensors:
        if x is not None and x.numel():
            last = x.storage_offset() + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
            needed, storage = (last + 1) * x.element_size(), x.untyped_storage()
            if (held := storage.nbytes() if storage.data_ptr() else 0) < needed:
                raise ValueError(
                    f"{op}: expected a tensor with storage of at least {needed} bytes, got {held}: "
                    "it was freed or resized"
                )
