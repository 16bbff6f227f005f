"""What watched code gets in place of tensors and sizes.

Agreement on a few random inputs proves a formula only if the code treats all inputs alike. So a tensor's values,
sizes, device and flags never reach Python, where they could decide a branch, and the only ops are smooth ones and
rearrangements, which have no threshold to hide.
"""

import operator
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..forms import Unmatched

_SMOOTH = "add sub mul div neg pow square sqrt rsqrt reciprocal addcmul mean sum norm exp erf tanh sigmoid"
_LAYERS = "silu gelu rms_norm dropout"
_CASTS = "to type type_as float double half bfloat16 promote_types contiguous clone copy empty_like zeros_like"
_SHAPES = "view view_as reshape reshape_as flatten unflatten unsqueeze expand expand_as transpose permute"
_PIECES = "chunk split unbind cat concat concatenate stack repeat repeat_interleave tile flip roll"
_COMPLEX = "complex view_as_complex view_as_real conj"
OPS = frozenset(f"{_SMOOTH} {_LAYERS} {_CASTS} {_SHAPES} {_PIECES} {_COMPLEX}".split())

_BINARY = {f"{side}{name}" for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r", "i")}
_OTHER_BINARY = "floordiv mod divmod matmul and or xor lshift rshift"
_OTHERS = (
    "neg pos abs invert round trunc floor ceil lt le gt ge eq ne hash bool int float complex index str repr format"
)
_CONTAINERS = "len iter reversed contains getitem setitem delitem setattr delattr"


def refuse(what: str) -> NoReturn:
    raise Unmatched(f"its code {what}")


class Watched:
    """Answers for one value. Whatever a subclass does not answer, the code may not do."""

    def __init__(self, value: Any, label: str) -> None:
        self.value, self.label = value, label

    def attribute(self, name: str) -> Any:
        refuse(f"reads {self.label}.{name}")

    def call(self, *args: Any, **kwargs: Any) -> Any:
        refuse(f"calls {self.label}")

    def operate(self, name: str, *args: Any) -> Any:
        refuse(f"{'changes' if name.startswith(('set', 'del')) else 'depends on'} {self.label}")


class Proxy:
    """Has no attribute of its own that the code could see. Test for one with `type(x) is Proxy`."""

    def __init__(self, watched: Watched) -> None:
        object.__setattr__(self, "watched", watched)

    def __getattribute__(self, name: str) -> Any:
        return behind(self).attribute(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return behind(self).call(*args, **kwargs)


def _forward_operator(name: str) -> None:
    setattr(Proxy, f"__{name}__", lambda self, *args: behind(self).operate(name, *args))


for _name in (*_BINARY, *f"{_OTHERS} {_CONTAINERS}".split()):
    _forward_operator(_name)
for _name in _OTHER_BINARY.split():
    _forward_operator(_name)
    _forward_operator(f"r{_name}")


def behind(x: Any) -> Any:
    """The `Watched` behind a proxy, or else None."""
    return object.__getattribute__(x, "watched") if type(x) is Proxy else None


def real(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(real, x))
    if type(x) is slice:
        return slice(real(x.start), real(x.stop), real(x.step))
    if type(x) is not Proxy:
        return x
    watched = behind(x)
    return watched.value if isinstance(watched, (Values, Number, DeviceOfTensor)) else watched.operate("use")


class Number(Watched):
    """A size, or a setting that is read on each call. It may enter arithmetic, and decides nothing."""

    def __init__(self, value: float, label: str, is_width: bool = False) -> None:
        super().__init__(value, label)
        self.is_width = is_width

    def operate(self, name: str, *args: Any) -> Any:
        if name in _BINARY and isinstance(behind(args[0]), Values):
            return behind(args[0]).operate(f"r{name.lstrip('i')}", self.value)
        if name in _BINARY or name == "neg" or (name == "floordiv" and self.is_width and real(args[0]) == 2):
            operands = (self.value, *real(args))[:: -1 if name.startswith("r") else 1]
            is_width = self.is_width and all(type(x) is not Proxy or getattr(behind(x), "is_width", 0) for x in args)
            return Proxy(Number(getattr(operator, name.lstrip("ri"))(*operands), self.label, is_width))
        return super().operate(name, *args)


class DeviceOfTensor(Watched):
    """A tensor's device, which the code may move another tensor to."""


class _Shape(Watched):
    """Of a tensor whose rank is free: only the last size has a meaning."""

    def operate(self, name: str, *args: Any) -> Any:
        if name == "getitem" and type(args[0]) is int and args[0] == -1:
            return Proxy(Number(self.value[-1], self.label, is_width=True))
        return super().operate(name, *args)


class Values(Watched):
    """A tensor. With `has_rank`, the kernel serves only the ranks that were probed, so the code may know the rank."""

    def __init__(self, value: Tensor, has_rank: bool, is_weight: bool = False) -> None:
        super().__init__(value, "a tensor's values")
        self.has_rank, self.is_weight = has_rank, is_weight  # a weight is always a vector

    def attribute(self, name: str) -> Any:
        x = self.value
        if name in ("dtype", "real", "imag"):
            return _result(name, getattr(x, name), self.has_rank)
        if name == "device":
            return Proxy(DeviceOfTensor(x.device, "a tensor's device"))
        if name == "shape":
            return self._shape()
        if name == "size":
            return lambda dim=None: self._shape() if dim is None else self._shape()[dim]
        if name in ("ndim", "dim") and self.has_rank:
            return x.ndim if name == "ndim" else lambda: x.ndim
        if name.removesuffix("_") in OPS:
            return lambda *args, **kwargs: run_op(name, getattr(x, name), self.has_rank, args, kwargs)
        refuse(f"uses a tensor's {name}")

    def operate(self, name: str, *args: Any) -> Any:
        if name in ("getitem", "setitem"):
            for index in args[0] if type(args[0]) is tuple else args[:1]:
                if type(index) is slice:
                    _check_sizes((index.start, index.stop))
        elif name not in _BINARY and name != "neg":
            return super().operate(name, *args)
        return _result(name, getattr(self.value, f"__{name}__")(*real(args)), self.has_rank)

    def _shape(self) -> Any:
        shape, label = self.value.shape, "a tensor's shape"
        if not (self.has_rank or self.is_weight):
            return Proxy(_Shape(shape, label))
        return tuple(Proxy(Number(size, label, axis == len(shape) - 1)) for axis, size in enumerate(shape))


def run_op(name: str, op: Callable[..., Any], has_rank: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = (*args, *kwargs.values())
    if name == "split":
        for sizes in given:
            _check_sizes(sizes if type(sizes) in (tuple, list) else [sizes])
    if any(type(x) is torch.device or (name in ("to", "type") and type(x) is str) for x in given):
        refuse("names a device")
    if name == "dropout":
        return _no_dropout(*args, **kwargs)
    arguments, options = real(args), {key: real(value) for key, value in kwargs.items()}
    if name == "rms_norm":
        with warnings.catch_warnings():  # torch remarks on a weight of another dtype
            warnings.filterwarnings("ignore", "Mismatch dtype")
            return _result(name, op(*arguments, **options), has_rank)
    return _result(name, op(*arguments, **options), has_rank)


def _no_dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> Any:
    if p != 0 and training and train:
        refuse("has dropout that is no child module")
    return input


def _check_sizes(sizes: Any) -> None:
    if any(type(size) is int and abs(size) > 1 for size in sizes):
        refuse("cuts a tensor at a fixed size")  # which the probe's small tensors may not reach


def _result(name: str, y: Any, has_rank: bool) -> Any:
    if type(y) in (tuple, list):
        return tuple(_result(name, each, has_rank) for each in y)
    if isinstance(y, Tensor):
        return Proxy(Values(y, has_rank))
    if y is None or y is NotImplemented or isinstance(y, torch.dtype):
        return y
    refuse(f"uses a tensor's {name}")
