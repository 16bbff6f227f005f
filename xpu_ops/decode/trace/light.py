"""Records torch's small ops as light nodes.

A handler takes the values, what the op gave on the stand-ins, and the op's arguments by name. It returns stand-ins.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ops.matmul import FusedNorm
from .. import Unplannable
from ..graph import Concat, Gather, Normalize, Reduce, Scatter, Softmax, TopK
from .values import StandIns, lead_axis, width_of, zeros

Handler = Callable[..., Any]
HANDLERS: dict[str, Handler] = {}
_INTEGERS = (torch.int32, torch.int64)
_MOST_RANKED = 4096  # numbers in a top-k, whose time grows as their square


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys((name if "::" in name else f"aten::{name}" for name in names), handler))
        return handler

    return register


def _unary(op: str, *numbers: float) -> Handler:
    return lambda values, y, x, **_: values.map(op, y, x, *numbers)


def _binary(op: str, is_reversed: bool = False) -> Handler:
    def handler(values: StandIns, y: Tensor, x: Any, other: Any, alpha: float = 1, rounding_mode: Any = None) -> Tensor:
        if alpha != 1 or rounding_mode not in (None, "floor"):
            raise Unplannable("it adds with a factor, or truncates a quotient")
        if op in ("and", "or") and y.dtype != torch.bool:
            raise Unplannable("it combines the bits of integers")
        are_integers = all(isinstance(z, int) or (isinstance(z, Tensor) and z.dtype in _INTEGERS) for z in (x, other))
        if op == "mul" and are_integers:  # a row program has only 24 bits for the product
            raise Unplannable("it multiplies integers")
        if is_reversed:
            x, other = other, x
        if rounding_mode:
            return values.map("floor", y, values.map(op, y.float(), x, other))
        on_masks = {"and": "min", "or": "max", "add": "max"}
        return values.map(on_masks.get(op, op) if y.dtype == torch.bool else op, y, x, other)

    return handler


for _name in "abs", "exp", "expm1", "floor", "log", "log1p", "rsqrt", "sigmoid", "silu", "sqrt", "tanh":
    handles(_name)(_unary(_name))
for _name in "add", "sub", "mul", "div", "eq", "ne", "lt", "le":
    handles(_name)(_binary(_name))
handles("neg")(_unary("mul", -1))
handles("relu")(_unary("max", 0))
handles("logical_not")(_unary("eq", 0))
handles("rsub")(_binary("sub", is_reversed=True))
handles("gt")(_binary("lt", is_reversed=True))
handles("ge")(_binary("le", is_reversed=True))
handles("multiply")(_binary("mul"))
handles("maximum")(_binary("max"))
handles("minimum")(_binary("min"))
handles("__and__", "bitwise_and")(_binary("and"))
handles("__or__", "bitwise_or")(_binary("or"))
handles("reciprocal")(lambda values, y, x: values.map("div", y, 1, x))
handles("square")(lambda values, y, x: values.map("mul", y, x, x))
handles("floor_divide")(lambda values, y, x, other: _binary("div")(values, y, x, other, rounding_mode="floor"))
handles("where")(lambda values, y, condition, x, other: values.map("where", y, condition, x, other))
handles("masked_fill")(lambda values, y, x, mask, value: values.map("where", y, mask, value, x))
handles("gelu")(lambda values, y, x, approximate: values.map("gelu_tanh" if approximate == "tanh" else "gelu", y, x))


@handles("bitwise_not")
def _not(values: StandIns, y: Tensor, x: Tensor) -> Tensor:
    return values.map("eq", y, x, 0) if y.dtype == torch.bool else values.map("sub", y, -1, x)


@handles("pow")
def _pow(values: StandIns, y: Tensor, x: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or exponent not in (-1, -0.5, 0.5, 2, 3):
        raise Unplannable("it raises an activation to an unusual power")
    if exponent in (2, 3):
        square = values.map("mul", y, x, x)
        return square if exponent == 2 else values.map("mul", y, square, x)
    return values.map("div", y, 1, x) if exponent == -1 else values.map("sqrt" if exponent > 0 else "rsqrt", y, x)


@handles("clamp", "clip", "clamp_min", "clamp_max")
def _clamp(values: StandIns, y: Tensor, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else values.map("max", y, x, min)
    return x if max is None else values.map("min", y, x, max)


@handles("softplus")
def _softplus(values: StandIns, y: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    if threshold < 17:  # past which the kernel's formula is x, within fp32's precision
        raise Unplannable("its softplus has a low threshold")
    if beta == 1:
        return values.map("softplus", y, x)
    return values.map("div", y, values.map("softplus", y, values.map("mul", y, x, beta)), beta)


def _with_last(values: StandIns, x: Tensor, dim: Any) -> Tensor:
    """`x` with this one axis last. It must not be the tokens'."""
    axes = dim if isinstance(dim, (list, tuple)) else [dim]
    if len(axes) != 1 or axes[0] is None or (values.is_batched(x) and axes[0] % x.dim() == lead_axis(x.shape)):
        raise Unplannable("it reduces over several axes, or over the tokens")
    return x.movedim(axes[0], -1)


def _reduced(values: StandIns, op: str, y: Tensor, x: Tensor, dim: Any) -> Tensor:
    is_batched = values.is_batched(x)
    view = values.view(_with_last(values, x, dim), is_batched)
    return values.result(Reduce(width_of(y.shape, is_batched), y.dtype, op, view), y.shape, is_batched)


handles("sum")(lambda values, y, x, dim=None, **_: _reduced(values, "sum", y, x, dim))
handles("amax")(lambda values, y, x, dim, **_: _reduced(values, "max", y, x, dim))


@handles("mean")
def _mean(values: StandIns, y: Tensor, x: Tensor, dim: Any = None, **_: Any) -> Tensor:
    return values.map("mul", y, _reduced(values, "sum", y, x, dim), y.numel() / x.numel())


@handles("linalg_vector_norm", "norm")
def _norm(values: StandIns, y: Tensor, x: Tensor, dim: Any = None, ord: Any = None, p: Any = None, **_: Any) -> Tensor:
    if (order := p if ord is None else ord) not in (1, 2):
        raise Unplannable("it takes an unusual vector norm")
    if order == 1:
        return _reduced(values, "sum", y, values.map("abs", x, x), dim)
    return values.map("sqrt", y, _reduced(values, "sum", y, values.map("mul", x.float(), x, x), dim))


@handles("softmax", "_softmax")
def _softmax(values: StandIns, y: Tensor, x: Tensor, dim: int, **_: Any) -> Tensor:
    x, is_batched = _with_last(values, x, dim), values.is_batched(x)
    node = Softmax(width_of(x.shape, is_batched), y.dtype, values.view(x, is_batched))
    return values.result(node, x.shape, is_batched).movedim(-1, dim)


@handles("topk")
def _topk(values: StandIns, y: Any, x: Tensor, k: int, dim: int, largest: bool, **_: Any) -> tuple[Tensor, Tensor]:
    x = _with_last(values, x, dim)
    if not largest or x.shape[-1] > _MOST_RANKED:
        raise Unplannable(f"it takes the smallest of an activation, or the largest of more than {_MOST_RANKED}")
    shape = (*x.shape[:-1], k)
    index = values.result(TopK(width_of(shape), torch.int64, values.view(x), k), shape)
    return _gather(values, zeros(shape, x.dtype), x, -1, index).movedim(-1, dim), index.movedim(-1, dim)


@handles("max")
def _max(values: StandIns, y: Any, x: Tensor, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
    if other is not None:
        return values.map("max", y, x, other)
    largest, index = _topk(values, y, x, 1, dim, True)
    return (largest, index) if keepdim else (largest.squeeze(dim), index.squeeze(dim))


@handles("min")
def _min(values: StandIns, y: Any, x: Tensor, other: Any = None, **_: Any) -> Tensor:
    if other is None:
        raise Unplannable("the plan does not know its op aten::min, along an axis")
    return values.map("min", y, x, other)


@handles("gather")
def _gather(values: StandIns, y: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    index, x = _with_last(values, index, dim) if index.shape[dim] > 1 else index.movedim(dim, -1), x.movedim(dim, -1)
    if x.shape[:-1] != index.shape[:-1]:
        raise Unplannable("it gathers from a part of an activation")
    node = Gather(width_of(index.shape), y.dtype, values.view(x), values.view(index))
    return values.result(node, index.shape).movedim(-1, dim)


@handles("index")
def _index(values: StandIns, y: Tensor, x: Tensor, indices: list[Any]) -> Tensor:
    """A vector of weights, at each token's indices."""
    if len(indices) != 1 or x.dim() != 1 or indices[0].dim() < 2 or indices[0].dtype == torch.bool:
        raise Unplannable("the plan does not know its op aten::index, except on a vector")
    return _gather(values, y, x.expand(*indices[0].shape[:-1], -1), -1, indices[0])


@handles("index_put")
def _index_put(values: StandIns, y: Tensor, x: Tensor, indices: list[Any], accumulate: bool, **given: Any) -> Tensor:
    mask, number = indices[0], given["source"]
    if accumulate or len(indices) != 1 or (mask.dtype, mask.shape) != (torch.bool, x.shape) or number.numel() != 1:
        raise Unplannable("the plan does not know its op aten::index_put, except with a mask and a number")
    return values.map("where", y, mask, number, x)


@handles("scatter")
def _scatter(values: StandIns, y: Tensor, x: Tensor, dim: int, index: Tensor, **given: Any) -> Tensor:
    source = given.pop("src", given.pop("value", None))
    if given or dim % x.dim() != x.dim() - 1 or x.shape[:-1] != index.shape[:-1]:
        raise Unplannable("it scatters with a reduction, or along another axis than the last")
    places, source = values.view(index), values.operand(source, index.shape, True)
    if not (isinstance(source, float) or isinstance(places.node, TopK)):
        raise Unplannable("it scatters to indices that may repeat")
    return values.result(Scatter(width_of(y.shape), y.dtype, values.view(x), places, source), y.shape)


@handles("cat", "concat", "concatenate")
def _cat(values: StandIns, y: Tensor, tensors: list[Tensor], dim: int) -> Tensor:
    is_batched = values.is_batched(*tensors)
    if is_batched and dim % y.dim() <= lead_axis(y.shape):
        raise Unplannable("it mixes the numbers of different tokens")
    parts = tuple(values.view(x, is_batched) for x in tensors if x.numel())
    return values.result(Concat(width_of(y.shape, is_batched), y.dtype, parts, dim % y.dim()), y.shape, is_batched)


@handles("stack")
def _stack(values: StandIns, y: Tensor, tensors: list[Tensor], dim: int) -> Tensor:
    return _cat(values, y, [x.unsqueeze(dim) for x in tensors], dim)


@handles("repeat_interleave")
def _repeat_interleave(values: StandIns, y: Tensor, x: Tensor, repeats: Any, dim: Any, **_: Any) -> Tensor:
    if not isinstance(repeats, int) or dim is None:
        raise Unplannable("it repeats elements unevenly")
    axis = dim % x.dim() + 1
    spread = x.unsqueeze(axis).expand(*x.shape[:axis], repeats, *x.shape[axis:])
    return values.map("copy", spread, spread).view(y.shape)


@handles("repeat")
def _repeat(values: StandIns, y: Tensor, x: Tensor, repeats: list[int]) -> Tensor:
    sizes = [1] * (len(repeats) - x.dim()) + list(x.shape)
    spread = x.view(sizes)[(None, slice(None)) * len(sizes)]
    spread = spread.expand([size for pair in zip(repeats, sizes, strict=True) for size in pair])
    return values.map("copy", spread, spread).view(y.shape)


def _normalized(values: StandIns, y: Tensor, x: Tensor, shape: list[int], norm: FusedNorm, **layer_norm: Any) -> Tensor:
    if len(shape) != 1 or not norm.eps >= 0:
        raise Unplannable("it normalises over several axes, or with a negative epsilon")
    view = values.view(_with_last(values, x, -1))
    return values.result(Normalize(view.size, y.dtype, view, norm, **layer_norm), y.shape)


@handles("layer_norm")
def _layer_norm(values: StandIns, y: Tensor, input: Tensor, normalized_shape: list[int], **given: Any) -> Tensor:
    """The rules give the norm its gain and its bias, if they are the model's own."""
    result = _normalized(values, y, input, normalized_shape, FusedNorm(None, float(given["eps"])), centers=True)
    for op, operand in ("mul", given["weight"]), ("add", given["bias"]):
        result = result if operand is None else values.map(op, y, result, operand)
    return result


@handles("rms_norm")
def _rms_norm(values: StandIns, y: Tensor, input: Tensor, normalized_shape: list[int], weight: Any, eps: Any) -> Tensor:
    norm = FusedNorm(values.weight(weight), math.nan if eps is None else float(eps))
    return _normalized(values, y, input, normalized_shape, norm)


@handles("xpu_ops::rms_norm")
def _our_rms_norm(values: StandIns, _: None, x: Tensor, residual: Any, weight: Any, **given: Any) -> Any:
    if residual is not None:
        raise Unplannable("its norm has a residual")
    norm = FusedNorm(values.weight(weight), float(given["eps"]), float(given["form"] == "gemma"))
    promotes = weight is not None and given["form"] == "llama"
    return _normalized(values, x.to(torch.result_type(x, weight)) if promotes else x, x, [0], norm), None
