"""The `weight` of a low-bit layer, for code that looks at it: models read its dtype, and PEFT its device."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..runtime import private
from .form import LowBitMatrix


def refuse_change() -> NoReturn:
    raise RuntimeError(
        "xpu_ops: the weight of a low-bit layer cannot be changed. Call xpu_ops.dequantize(model) first. "
        "But to merge an adapter, call xpu_ops.load(adapter, bits=4, merge=True): rounding again would erase it."
    )


def _mapped(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """An op's arguments or results, with `function` applied to each of this kind."""
    if isinstance(value, dict):
        return {key: _mapped(kind, function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(kind, function, item) for item in value)
    return function(value) if isinstance(value, kind) else value


class ReadOnlyWeight(Tensor):
    """Holds no memory. An op that reads it gets the dequantised values; one that writes to it, or to a view, raises.

    With a plain dequantised copy, a write such as PEFT's merge of an adapter would be lost without a word.
    """

    read: Callable[[], Tensor]
    matrix: LowBitMatrix | None = None  # set on the whole weight and on a slice of its rows, and on no other view

    @staticmethod
    def __new__(cls: Any, read: Callable[[], Tensor], shape: torch.Size, **layout: Any) -> Any:
        weight = private.wrapper_tensor(cls, shape, **layout)
        weight.read = read
        return weight

    @classmethod
    def of(cls, matrix: LowBitMatrix, is_transposed: bool = False) -> "ReadOnlyWeight":
        *leading, rows, columns = matrix.shape
        shape = torch.Size((*leading, columns, rows)) if is_transposed else matrix.shape
        read = (lambda: matrix.dequantize().mT.contiguous()) if is_transposed else matrix.dequantize
        weight = cls(read, shape, dtype=matrix.dtype, device=matrix.codes.device)
        weight.matrix = matrix
        vars(weight)[private.IS_PARAMETER] = True
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.aten.set_.source_Tensor and args[0] is args[1]:  # as a parametrization begins
            return args[0]
        for index, argument in enumerate(private.schema_of(func).arguments):
            if argument.alias_info and argument.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs.get(argument.name)
                _mapped(cls, lambda _: refuse_change(), written)
        if func is torch.ops.aten.slice.Tensor and (rows := cls._rows(*args, **kwargs)) is not None:
            return rows
        args, kwargs = _mapped(cls, lambda weight: weight.read(), (args, kwargs))
        result = func(*args, **kwargs)
        return _mapped(Tensor, cls._view, result) if func.is_view else result

    @classmethod
    def _rows(
        cls, weight: "ReadOnlyWeight", dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
    ) -> "ReadOnlyWeight | None":
        """Still in low bits, since a chunked loss such as TRL's takes a head some rows at a time."""
        if weight.matrix is None or (weight.dim(), dim, step) != (2, 0, 1):
            return None
        matrix = weight.matrix.sliced(slice(start, end))
        rows = cls(matrix.dequantize, matrix.shape, dtype=weight.dtype, device=weight.device)
        rows.matrix = matrix
        return rows

    @classmethod
    def _view(cls, x: Tensor) -> "ReadOnlyWeight":
        return cls(lambda: x, x.shape, strides=x.stride(), dtype=x.dtype, device=x.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            refuse_change()
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self

    def data_ptr(self) -> int:
        """Equal for tied layers, as those who compare it expect."""
        return self.matrix.codes.data_ptr() if self.matrix else 0

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.read(), False)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.read().clone()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"ReadOnlyWeight({self.read()})"
