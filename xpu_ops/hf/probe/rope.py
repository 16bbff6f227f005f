"""Recognising the rotation in an attention module. One function name stands for many formulas, so each is run."""

import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.checks import FLOATS
from ..facts import Facts
from ..forms import Method, Unmatched
from ..functions import captured, globals_used, names_used, namespace_of
from ..rope import TABLES, Call, Rotary, Rotation
from .probing import agree, indices, noise, tolerance, wide_noise
from .proxies import Number, Proxy
from .watcher import CodeWatcher

_LOOKS_ROTARY = re.compile(r"apply_\w*(rotary|rope)")
_INDEXES = ("position_ids", "mrope_section")
# All sizes differ, so that no two dimensions can be taken for each other.
_BATCH, _SEQ, _Q_HEADS, _K_HEADS, _DIM = 2, 5, 4, 3, 24
# (order, rank of the tables)
_ORDERS = (("bhsd", 3), ("bshd", 3), ("thd", 2), ("bhsd", 2), ("bshd", 2))
# (unsqueeze_dim, order, rank of the tables). The first is how nearly every model calls.
_UNSQUEEZED_ORDERS = ((1, "bhsd", 3), (2, "bshd", 3), (0, "bhsd", 2), (1, "thd", 2), (-2, "thd", 2))


def recognize(module: nn.Module, facts: Facts) -> Rotary | None:
    cls, watcher = type(module), CodeWatcher(facts, has_rank=True)
    callers = []
    for name, method in methods_of(cls):
        functions = _rotary_functions(method)
        if functions and getattr(cls, name) is method:
            for function_name, _ in functions:
                watcher.read(namespace_of(inspect.unwrap(method)), function_name, function_name)
            callers.append((name, tuple(_probe(watcher, *each) for each in functions)))
    if callers:
        return Rotary(tuple(callers))
    if any(_rotary_functions(method) for _, method in methods_of(cls)):
        raise Unmatched("it rotates in an overridden or static method")
    if any(_LOOKS_ROTARY.search(name) for name, _ in methods_of(cls)):
        raise Unmatched("its rotation is a method, not a function")
    if any(name.startswith("apply_rotary") for _, method in methods_of(cls) for name in names_used(method)):
        raise Unmatched("its rotation is an attribute, not a global function")
    return None


def methods_of(cls: type) -> Iterator[tuple[str, Any]]:
    for owner in cls.__mro__:
        if owner not in nn.Module.__mro__:
            for name, method in vars(owner).items():
                if inspect.isfunction(method) or isinstance(method, staticmethod):
                    yield name, method


def _rotary_functions(method: Any) -> list[tuple[str, Method]]:
    """The global functions that a method names and that may rotate."""
    namespace = getattr(inspect.unwrap(method), "__globals__", {})
    found: list[tuple[str, Method]] = []
    for name in sorted(names_used(method) & namespace.keys()):
        function = namespace[name]
        if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):
            # The Hub's wrapper, which may have been given a GPU kernel for the function that it holds.
            function = next(filter(inspect.isfunction, captured(type(function).forward)), function)
        takes_tables = inspect.isfunction(function) and {"cos", "sin"} <= inspect.signature(function).parameters.keys()
        if (takes_tables or (callable(function) and _LOOKS_ROTARY.search(name))) and name in globals_used(method):
            found.append((name, function))
    return found


def _probe(watcher: CodeWatcher, name: str, function: Any) -> Rotation:
    if not inspect.isfunction(function):
        raise Unmatched(f"{name} is a {type(function).__name__}, whose code cannot be watched")
    try:
        return _search(functools.partial(watcher.run, function), name, _read_signature(name, function))
    except Unmatched as reason:
        raise Unmatched(str(reason).replace("its code", name)) from None


def _search(function: Method, name: str, call: Call) -> Rotation:
    if call.cos == call.sin:
        tables = ["complex"]
    elif call.index is not None and call.names[call.index] == "mrope_section":
        tables = ["by section"]
    else:
        tables = ["per token", "by position"] if call.index is not None else ["per token"]
    orders: tuple[tuple[int | None, str, int], ...] = _UNSQUEEZED_ORDERS
    if call.unsqueeze_dim is None:
        orders = tuple((None, *order) for order in _ORDERS)
    for order, kind, clockwise, layout, width in itertools.product(
        orders, tables, (False, True), ("half", "interleaved", "deinterleave"), ("full", "half", "padded")
    ):
        guess = Rotation(name, call, kind, (order,), layout, width, clockwise, promotes=True)
        if not _computes(function, guess, torch.float32, torch.float32):
            continue
        for rotation in (guess, replace(guess, promotes=False)):
            if known := tuple(each for each in orders if _always_computes(function, replace(rotation, orders=(each,)))):
                return replace(rotation, orders=known)
    raise Unmatched(f"{name} is not a rotation that the kernel knows")


def _read_signature(name: str, function: Method) -> Call:
    parameters = inspect.signature(function).parameters
    names = tuple(parameters)
    at = {parameter: position for position, parameter in enumerate(names)}
    index = [at[parameter] for parameter in _INDEXES if parameter in at]
    tensors = [at[parameter] for parameter in names if parameter not in ("cos", "sin", "unsqueeze_dim", *_INDEXES)]
    if "cos" in at and "sin" in at:
        cos, sin = at["cos"], at["sin"]
    else:
        cos = sin = tensors.pop() if tensors else -1
    plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters.values())
    defaults = tuple(None if p.default is p.empty else p.default for p in parameters.values())
    if not (plain and len(tensors) in (1, 2) and len(index) <= 1 and all(isinstance(d, int | None) for d in defaults)):
        raise Unmatched(f"{name} takes arguments that the kernel has no place for")
    k = tensors[1] if len(tensors) == 2 else None
    return Call(names, defaults, tensors[0], k, cos, sin, at.get("unsqueeze_dim"), index[0] if index else None)


def _always_computes(function: Method, rotation: Rotation) -> bool:
    fp32 = torch.float32
    dtypes = itertools.product(FLOATS, [fp32] if rotation.tables == "complex" else FLOATS)
    # A function need not accept these calls. If it does, it must compute the same rotation.
    variants: list[dict[str, Any]] = [{"rotary_dim": _DIM // 2}, {"omit": rotation.call.k}]
    if rotation.tables == "per token":
        variants.append({"omit": rotation.call.index})
    return all(_computes(function, rotation, *pair) for pair in dtypes) and all(
        _computes(function, rotation, fp32, fp32, **variant) is not False for variant in variants
    )


def _computes(
    function: Method,
    rotation: Rotation,
    dtype: torch.dtype,
    table_dtype: torch.dtype,
    rotary_dim: int = _DIM,
    omit: int | None = None,
) -> bool | None:
    """Whether one call of `function` gives what `rotation` says. None if the function raises."""
    call = rotation.call
    [(unsqueeze_dim, order, rank)] = rotation.orders
    narrow = table_dtype == torch.float16
    batch = () if order == "thd" else (_BATCH,)
    q, k = (wide_noise(*batch, _SEQ, heads, _DIM, dtype=dtype, narrow=narrow) for heads in (_Q_HEADS, _K_HEADS))
    if order == "bhsd":
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    width = rotary_dim // 2 if rotation.width == "half" else rotary_dim
    cos, sin, index = _table_arguments(rotation.tables, (_BATCH, _SEQ, width)[-rank:], table_dtype)
    roles = {call.q: q, call.k: k, call.cos: cos, call.sin: sin, call.unsqueeze_dim: unsqueeze_dim, call.index: index}
    if isinstance(index, list):  # sizes, which no call shares with the probe
        roles[call.index] = [Proxy(Number(size, "mrope_section")) for size in index]
    roles[omit] = None
    inputs = [q] if call.k is None or omit == call.k else [q, k]
    cos, sin = TABLES[rotation.tables](cos, sin, index)
    expected = [_formula(rotation, x, cos, sin, order) for x in inputs]

    got = function(*(roles[position] for position in range(len(call.names))))
    if got is None:
        return None
    results = [got] if len(inputs) == 1 else got
    return (
        isinstance(results, tuple | list)
        and len(results) == len(expected)
        and all(
            agree(a, b, max(tolerance(dtype), tolerance(table_dtype))) for a, b in zip(results, expected, strict=True)
        )
    )


def _table_arguments(kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor, Any]:
    """Tables of noise: in real ones the two halves are equal, which hides which half a function reads."""
    if kind == "complex":
        table = torch.complex(noise(*shape), noise(*shape))
        return table, table, None
    index: Any = indices(_SEQ, shape[:-1])
    if kind == "by position":
        shape = (_SEQ, shape[-1])
    elif kind == "by section":
        shape, index = (3, *shape), [1, 2, shape[-1] // 2 - 3]
    return noise(*shape).to(dtype), noise(*shape).to(dtype), index


def _formula(rotation: Rotation, x: Tensor, cos: Tensor, sin: Tensor, order: str) -> Tensor:
    """The kernel's result, in plain PyTorch."""
    pairs = cos.shape[-1] // (1 if rotation.width == "half" else 2)
    halves, alternate = (slice(pairs), slice(pairs, 2 * pairs)), (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    read = halves if rotation.layout == "half" else alternate
    write = alternate if rotation.layout == "interleaved" else halves
    columns = write if rotation.width == "full" else (halves[0], halves[0])
    dtype = torch.promote_types(x.dtype, cos.dtype) if rotation.promotes else x.dtype
    cos, sin = (table.float().unsqueeze(-3 if order == "bhsd" else -2) for table in (cos, sin))
    sin = -sin if rotation.clockwise else sin
    y = x.to(torch.float32, copy=True)
    a, b = (x[..., part].float() for part in read)
    y[..., write[0]] = a * cos[..., columns[0]] - b * sin[..., columns[0]]
    y[..., write[1]] = b * cos[..., columns[1]] + a * sin[..., columns[1]]
    return y.to(dtype)
