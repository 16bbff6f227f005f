"""Attention on the RoPE kernel: its own code, with another function under the name of the one that rotates."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.rope import rotate
from .facts import Guard, guard_of
from .fallback import CHANGED, REFUSALS, warn_refused, warn_stock
from .forms import Form, Method
from .functions import namespace_of, with_globals
from .sinks import sink_replacements


@dataclass(frozen=True)
class Call:
    """How a rotary function is called: its parameters, and the position of each role among them."""

    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    q: int
    k: int | None
    cos: int
    sin: int
    """The same as `cos` for one complex table."""
    unsqueeze_dim: int | None
    index: int | None
    """`position_ids` or `mrope_section`."""


@dataclass(frozen=True)
class Rotation:
    """What one rotary function computes."""

    name: str
    call: Call
    tables: str
    """A key of `TABLES`."""
    orders: tuple[tuple[int | None, str, int], ...]
    """The calls that were probed, as (`unsqueeze_dim`, order of q's dimensions, rank of the per-token tables)."""
    layout: str
    width: str
    """Of the tables: "full" has a column for each feature, "half" for each pair; "padded" is full, but half is read."""
    clockwise: bool
    promotes: bool
    """Whether fp32 tables make the result of 16-bit inputs fp32."""


def _merge_sections(table: Tensor, sections: list[int]) -> Tensor:
    """[axes, batch, seq, width] to [batch, seq, width]: within each half, a section of columns comes from each axis."""
    pieces, start = [], 0
    for number, size in enumerate([*sections, *sections]):
        pieces.append(table[number % len(table), ..., start : start + size])
        start += size
    return torch.cat(pieces, -1)


# From a function's table arguments and its `Call.index` argument to per-token cos and sin.
TABLES: dict[str, Method] = {
    "per token": lambda cos, sin, _: (cos, sin),
    "complex": lambda table, _, __: (table.real, table.imag),
    "by position": lambda cos, sin, positions: (cos[positions], sin[positions]),
    "by section": lambda cos, sin, sections: (_merge_sections(cos, sections), _merge_sections(sin, sections)),
}


@dataclass(frozen=True)
class Rotary(Form):
    op = "rope"
    is_guarded = True
    callers: tuple[tuple[str, tuple[Rotation, ...]], ...]
    """Each method that rotates, with the functions that it calls for that."""

    def describe(self) -> str:
        found = (r.layout + ", clockwise" * r.clockwise for _, rotations in self.callers for r in rotations)
        return " or ".join(dict.fromkeys(found))

    def methods(self, stock: type[nn.Module]) -> dict[str, Method]:
        guard = guard_of(stock, self)
        return {name: _with_kernels(stock, name, rotations, guard) for name, rotations in self.callers}


def _with_kernels(stock: type[nn.Module], name: str, rotations: tuple[Rotation, ...], guard: Guard) -> Method:
    stock_method, subject, holds = getattr(stock, name), stock.__name__, guard.holds
    namespace = namespace_of(inspect.unwrap(stock_method))
    replacements = {r.name: on_kernel(r, namespace, subject) for r in rotations}
    copy, refresh_globals = with_globals(stock_method, replacements | sink_replacements(namespace))

    @functools.wraps(stock_method)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(stock, name) is not stock_method or not holds(self):
            warn_stock("rope", subject, CHANGED)
            return getattr(stock, name)(self, *args, **kwargs)
        refresh_globals()
        return copy(self, *args, **kwargs)

    return method


def on_kernel(rotation: Rotation, namespace: object, subject: str) -> Method:
    """A function that is called as the one in `namespace` is, and computes the same with the kernel."""
    call, function_name = rotation.call, rotation.name
    # A role that the function lacks reads the None that follows its arguments.
    names, defaults = (*call.names, ""), (*call.defaults, None)
    at_q, at_k, at_cos, at_sin, at_dim, at_index = (
        -1 if position is None else position
        for position in (call.q, call.k, call.cos, call.sin, call.unsqueeze_dim, call.index)
    )
    per_token = None if rotation.tables == "per token" else TABLES[rotation.tables]
    needs_index, table_ranks = rotation.tables != "complex", (2,) if rotation.tables == "by position" else (3, 4)
    orders = {(dim, len(order), rank): order for dim, order, rank in rotation.orders}
    layout, clockwise, promotes = rotation.layout, rotation.clockwise, rotation.promotes
    full_width, padded = rotation.width == "full", rotation.width == "padded"

    def apply_rotary(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            values = args + tuple([kwargs.get(names[i], defaults[i]) for i in range(len(args), len(names))])
        else:
            values = args + defaults[len(args) :]
        q, k, cos, sin = values[at_q], values[at_k], values[at_cos], values[at_sin]
        try:
            if per_token is not None:
                if needs_index and (values[at_index] is None or cos.ndim not in table_ranks):
                    raise ValueError("its tables are indexed in a way that was not probed")
                cos, sin = per_token(cos, sin, values[at_index])
            if padded:
                pairs = cos.shape[-1] // 2
                cos, sin = cos[..., :pairs], sin[..., :pairs]
            order = orders.get((values[at_dim], q.ndim, cos.ndim))
            if order is None:
                raise ValueError("its tables broadcast in a way that was not probed")
            dtype = torch.float32 if promotes and cos.dtype != q.dtype else None
            rotated = rotate(
                q, k, cos, sin, order=order, layout=layout, full_width=full_width, clockwise=clockwise, dtype=dtype
            )
        except REFUSALS as refusal:
            warn_refused("rope", subject, refusal)
            return getattr(namespace, function_name)(*args, **kwargs)
        return rotated[0] if k is None else rotated

    return apply_rotary
