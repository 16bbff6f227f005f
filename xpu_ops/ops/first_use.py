"""Compares the kernels for matrix units with the vector kernels, on small random inputs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import devices
from ..runtime.library import kernels
from .expert_matmul import Choice, ExpertGate, Router, Stack
from .matmul import FusedNorm, Weights, matmul

# Ragged for every mapping, with tokens for one tile, two, and several blocks.
_OUTPUTS, _LENGTH, _TOKENS = 44, 640, (5, 13, 37)
_EXPERTS, _CHOSEN = 3, 2
_MOST_ERROR = 0.05  # of the results' root mean square. Rounding stays under 0.03.

Product = Callable[[bool], Tensor]  # takes `on_units`


class Kind(NamedTuple):
    """What picks the kernels."""

    dtype: torch.dtype
    bits: int = 0
    has_table: bool = False
    is_stack: bool = False


def fault_of(where: torch.device, kind: Kind) -> str:
    """What went wrong, if anything did. It waits for the device, and leaves torch's random state alone."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(max(_TOKENS), _LENGTH, generator=generator, device="cpu").to(where, kind.dtype)
    for product in _products(x, kind, generator):
        expected = product(False).cpu().float()
        try:
            found = product(True).cpu().float()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"their kernel does not run: {error}"
        if not (found - expected).abs().max() <= _MOST_ERROR * expected.square().mean().sqrt():
            return f"their results differ from the vector kernel's, for {kind.dtype} and {kind.bits or 16}-bit weights"
    return ""


def random_matrices(rows: tuple[int, ...], like: Tensor, kind: Kind, generator: torch.Generator) -> Iterator[Weights]:
    """For inputs like this: one for each way in which a kernel of this kind reads scales."""
    bits, length = kind.bits, like.shape[-1]

    def numbers(*shape: int, size: float) -> Tensor:
        return (size * torch.randn(shape, generator=generator, device="cpu")).to(like)

    if not bits:
        yield Weights(numbers(*rows, length, size=0.1))
        return
    codes = torch.randint(256, (*rows, length * bits // 8), generator=generator, dtype=torch.uint8, device="cpu")
    table = numbers(kernels.TABLE_SIZE, size=4) if kind.has_table else None
    plain = Weights(codes.to(like.device), bits=bits, table=table)
    if bits != 6:
        yield plain._replace(scales=numbers(*rows, length // 32, size=2**-bits))
    groups = length // (32 if bits == 5 else 16)
    offsets = None if kind.has_table or bits == 6 else numbers(*rows, groups, size=0.5)
    yield plain._replace(scales=numbers(*rows, groups, size=2**-bits), offsets=offsets)


def _products(x: Tensor, kind: Kind, generator: torch.Generator) -> Iterator[Product]:
    if not kind.is_stack:
        for weights in random_matrices((_OUTPUTS,), x, kind, generator):
            yield from (partial(_linear, x[:tokens], weights) for tokens in _TOKENS)
        return
    for weights in random_matrices((_EXPERTS, 2 * _OUTPUTS), x, kind, generator):
        stacks = [Stack(weights)] + ([] if kind.bits else [Stack(Weights(weights.weight.mT.contiguous()), True)])
        yield from (partial(_experts, x, stack) for stack in stacks)


def _launch(entry: str, first: Tensor, *arguments: object) -> None:
    """Not `devices.launch`, which a caller may have put a recording in the place of."""
    device = devices.open_device(first.device)
    getattr(kernels, entry)(device.address, device.stream(), first, *arguments)


def _linear(x: Tensor, weights: Weights, on_units: bool) -> Tensor:
    y = x.new_full((len(x), _OUTPUTS), torch.nan)
    matmul(_launch, x, [weights], y, FusedNorm(None, 1e-6), on_units=on_units)
    return y


def _experts(x: Tensor, stack: Stack, on_units: bool) -> Tensor:
    """Both ways, with the same stack."""
    tokens, ungated = len(x), ExpertGate("", is_gated=False)
    choice = Choice(*(x.new_zeros(tokens, _CHOSEN, dtype=dtype) for dtype in (torch.int32, torch.float32)))
    h, y = x.new_full((tokens, _CHOSEN, stack.outputs), torch.nan), x.new_full((tokens, stack.outputs), torch.nan)
    _launch("experts_up", x, h, stack, choice, Router(x[:, :_EXPERTS]), ungated, None, (), on_units)
    _launch("experts_down", torch.stack((x, x.flip(1)), 1), y, stack, choice, None, 1.0, None, on_units)
    return torch.cat((h.flatten(1), y), 1)
