"""Runs a function of GPU tensors in ways that show a kernel on the wrong stream, or one that a graph misses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., list[Tensor]]


def graph_type(device: torch.device) -> Any:
    """torch's graph class for the device, or None."""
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
    module, graph = torch.get_device_module(device), graph_type(device)()
    static = [torch.full_like(x, torch.nan) for x in inputs]
    with module.device(device), module.graph(graph):
        outputs = function(*static)
    for target, x in zip(static, inputs, strict=True):
        target.copy_(x)
    graph.replay()
    return [y.clone() for y in outputs]
