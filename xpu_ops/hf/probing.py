"""Running a module's own code on small CPU tensors, to learn what it computes. No kernel runs and no weight is read."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .forms import Method

# A clamp or an epsilon shows only at one end of this range.
_SMALLEST, _LARGEST = -3, 5


@contextlib.contextmanager
def sandbox() -> Iterator[None]:
    """Shield the probes from the caller's default device and autocast, and the caller's random state from them."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def wide_noise(*shape: int) -> Tensor:
    """Random rows, whose sizes run from tiny to huge."""
    x = noise(*shape)
    sizes = torch.logspace(_SMALLEST, _LARGEST, x.numel() // shape[-1], dtype=torch.float32)
    return x * sizes.view(*shape[:-1], 1)


def agree(got: object, expected: Tensor, tolerance: float) -> bool:
    """Whether `got` has the dtype, shape and values of `expected`, within `tolerance` of each row's largest."""
    if not isinstance(got, Tensor) or (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    error = (got.float() - expected.float()).abs()
    return bool((error <= tolerance * expected.float().abs().amax(-1, keepdim=True)).all())


def tolerance(dtype: torch.dtype) -> float:
    """Room for the few roundings by which two spellings of one formula differ."""
    return 1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps


def attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result of foreign code, or None if it does not take these arguments."""
    try:
        return function(*args, **kwargs)
    except Exception:
        return None


def twin(module: nn.Module, *, training: bool = False) -> nn.Module:
    """A module of the same class and settings, with no parameters, buffers, children, hooks or instance forward."""
    copy = object.__new__(type(module))
    vars(copy).update({**vars(module), **vars(nn.Module()), "training": training})
    vars(copy).pop("forward", None)
    return copy


def takes_one_input(method: Method) -> bool:
    """Whether an unbound method takes exactly one argument besides `self`."""
    if not inspect.isfunction(method):
        return False
    parameters = inspect.signature(method).parameters.values()
    return len(parameters) == 2 and all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def fingerprint(module: nn.Module) -> Hashable:
    """Equal for two modules that every probe finds alike: the same class, settings, shapes and kinds of children."""

    def settings(module: nn.Module) -> tuple[object, ...]:
        return type(module), tuple(
            (name, value if isinstance(value, (bool, int, float, str, torch.Size)) else id(value))
            for name, value in vars(module).items()
            if not name.startswith("_") and name != "forward"
        )

    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return (
        settings(module),
        tuple((name, type(tensor), tensor.shape) for name, tensor in tensors),
        tuple((name, settings(child)) for name, child in module.named_children()),
    )
