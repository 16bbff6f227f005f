"""Runs a function of GPU tensors in ways that show a kernel on the wrong stream, or one that a graph misses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., list[Tensor]]


def graph_type(device: torch.device) -> Any:
    """torch's graph class for the device, or None if it has none that works there."""
    return None if why_no_graphs(device) else _graph_class(device)


@functools.cache
def why_no_graphs(device: torch.device) -> str:
    """Empty where torch can replay an op of its own. It may have the class, and a driver that cannot record."""
    if not _graph_class(device):
        return "this torch has no graphs here"
    x = torch.ones(8, device=device)
    try:
        is_right = torch.equal(replayed(lambda x: [x + x], [x])[0], x + x)
    except RuntimeError as error:
        return f"torch cannot record its own ops here: {error}"
    return "" if is_right else "torch replays its own ops wrongly here"


def _graph_class(device: torch.device) -> Any:
    return getattr(torch.get_device_module(device), f"{device.type.upper()}Graph", None)


def on_side_stream(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs arrive late on that stream, so a kernel on any other reads NaN."""
    device = inputs[0].device
    module = torch.get_device_module(device)
    late, delay = [torch.full_like(x, torch.nan) for x in inputs], torch.zeros(1 << 26, device=device)
    module.synchronize(device)
    with module.stream(module.Stream(device)):
        for _ in range(50):
            delay.add_(1)
        for target, x in zip(late, inputs, strict=True):
            target.copy_(x)
        outputs = function(*late)
    module.synchronize(device)
    return outputs


def replayed(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Captures the function on NaN, and replays it on the inputs."""
    device = inputs[0].device
    module, graph = torch.get_device_module(device), _graph_class(device)()
    static = [torch.full_like(x, torch.nan) for x in inputs]
    # torch leaves the capture's stream current when a capture fails, and that stream may still be recording.
    with module.device(device), module.stream(module.current_stream(device)):  # noqa: SIM117
        with module.graph(graph, stream=module.Stream(device)):
            outputs = function(*static)
    for target, x in zip(static, inputs, strict=True):
        target.copy_(x)
    graph.replay()
    return [y.clone() for y in outputs]
