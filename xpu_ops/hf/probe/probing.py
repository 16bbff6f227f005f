"""Running a module's own code on small CPU tensors, to learn what it computes. No kernel runs and no weight is read."""

import inspect
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...runtime.private import EXPERTS_IMPLEMENTATION, children_of
from ..forms import Method

# Powers of ten. An epsilon shows only at the low end. Products must fit fp16.
_RANGE, _FP16_RANGE = (-3, 5), (-1, 1)

_own = threading.local()


def in_isolation(probe: Callable[..., Any], *args: Any) -> Any:
    """Runs `probe` on a new thread, which has none of the caller's autocast, default device, modes or transforms."""

    def run() -> Any:
        _own.generator = torch.Generator().manual_seed(0)
        return probe(*args)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, generator=_own.generator)


def indices(limit: int, shape: tuple[int, ...]) -> Tensor:
    return torch.randint(limit, shape, generator=_own.generator)


def wide_noise(*shape: int, dtype: torch.dtype = torch.float32, narrow: bool = False) -> Tensor:
    """Random rows, whose sizes run from tiny to huge. `narrow` is for results that may be fp16."""
    x = noise(*shape)
    low, high = _FP16_RANGE if narrow or dtype == torch.float16 else _RANGE
    sizes = torch.logspace(low, high, x.numel() // shape[-1], dtype=torch.float32)
    return (x * sizes.view(*shape[:-1], 1)).to(dtype)


def agree(got: object, expected: Tensor, tolerance: float) -> bool:
    """Whether `got` has the dtype, shape and values of `expected`, within `tolerance` of each row's largest."""
    if not isinstance(got, Tensor) or (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    error = (got.float() - expected.float()).abs()
    return bool((error <= tolerance * expected.float().abs().amax(-1, keepdim=True)).all())


def tolerance(dtype: torch.dtype) -> float:
    """Room for the few roundings by which two spellings of one formula differ."""
    return 1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps


def takes_one_input(method: Method) -> bool:
    """Whether an unbound method takes exactly one argument besides `self`."""
    if not inspect.isfunction(method):
        return False
    parameters = inspect.signature(method).parameters.values()
    return len(parameters) == 2 and all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def outline(module: nn.Module) -> tuple[Any, ...]:
    """What recognisers read without watching. With that and a probe's facts alike, two modules get one verdict."""
    config = vars(module).get("config")
    return (
        type(module),
        tuple((name, type(value)) for name, value in vars(module).items()),
        tuple((name, type(x), None if is_lazy(x) else x.shape) for name, x in module.named_parameters(recurse=False)),
        tuple((name, type(child)) for name, child in children_of(module).items()),
        getattr(config, EXPERTS_IMPLEMENTATION, None),
    )
