"""The calls of a model's module that turns positions into cos and sin. The plan takes the real module's results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...decode.trace.tracer import Tracer
from ...decode.trace.values import address
from ...runtime import private

_HIDDEN = object()


class _Positions(NamedTuple):
    axes: tuple[int, ...]
    """Before the batch's. M-RoPE has one, for time, height and width, which are equal for text."""


class AngleCall(NamedTuple):
    module: nn.Module
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    is_per_token: bool
    """Whether one position's angles may depend on the others', as under dynamic scaling and LongRoPE."""
    writes_buffers: bool

    def __call__(self, hidden: Tensor, positions: Tensor) -> Any:
        def real(value: Any) -> Any:
            if isinstance(value, _Positions):
                return positions.expand(*value.axes, *positions.shape)
            return hidden if value is _HIDDEN else value

        return self.module(*map(real, self.arguments), **{name: real(x) for name, x in self.options.items()})


def watch(real: nn.Module, twin: nn.Module, tracer: Tracer, calls: list[AngleCall]) -> None:
    """Adds each call of `twin` that takes the positions and gives a tuple to `calls`."""

    def is_positions(value: Any) -> bool:
        own = tracer.positions
        if not isinstance(value, Tensor) or address(value) != address(own):
            return False
        return (
            value.shape[-2:] == own.shape
            and value.stride(-2) == 1
            and all(step == 0 or size == 1 for size, step in zip(value.shape[:-2], value.stride(), strict=False))
        )

    def symbol(value: Any) -> Any:
        if is_positions(value):
            return _Positions(value.shape[:-2])
        if isinstance(value, Tensor):
            tracer.values.view(value)  # an activation, of which the module may use the dtype and the device
            return _HIDDEN
        return value

    def before(*_: Any) -> None:
        tracer.mixes_positions = False

    def after(_: Any, arguments: Any, options: Any, results: Any) -> None:
        if any(map(is_positions, (*arguments, *options.values()))) and isinstance(results, tuple):
            for number, result in enumerate(results):
                tracer.angles(len(calls), number, result)
            options = {name: symbol(value) for name, value in options.items()}
            written = tracer.written & set(map(address, twin.buffers()))
            tracer.written -= written  # the real module then runs for each token, and writes its own
            is_per_token = tracer.mixes_positions or bool(written)
            calls.append(AngleCall(real, tuple(map(symbol, arguments)), options, is_per_token, bool(written)))

    twin.register_forward_pre_hook(before)
    twin.register_forward_hook(after, with_kwargs=True)


@contextmanager
def angles_kept(calls: list[AngleCall]) -> Iterator[None]:
    """Undoes what calls of these modules do to them. Dynamic scaling remembers the longest sequence."""
    undo = remember_angles(calls)
    try:
        for table in (private.buffers_of(call.module) for call in calls if call.writes_buffers):
            # One that was made in inference mode could not be written outside it.
            table.update({name: x.clone() for name, x in table.items() if x is not None})
        yield
    finally:
        undo()


def remember_angles(calls: list[AngleCall]) -> Callable[[], None]:
    tables = [
        table for call in calls if call.is_per_token for table in (vars(call.module), private.buffers_of(call.module))
    ]
    kept = [dict(table) for table in tables]
    values = [(x, x.clone()) for call in calls if call.writes_buffers for x in call.module.buffers()]

    def undo() -> None:
        with torch.inference_mode():
            for buffer, before in values:
                buffer.copy_(before)
        for table, entries in zip(tables, kept, strict=True):
            table.update(entries)
            for name in table.keys() - entries.keys():
                del table[name]

    return undo
