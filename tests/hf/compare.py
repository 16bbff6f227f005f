"""Running a stock model and a patched one side by side."""

import contextlib
import copy
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import xpu_ops
from tests.hf.tiny import LAYERS
from tests.support import count_launches
from xpu_ops.hf import PatchReport, fallback

# In fp32, as a share of a tensor's largest value. A wrong RoPE layout misses it by a factor of a hundred or more.
TOLERANCE = 1e-4
# The launches in one forward pass of a tiny Llama.
ALL_KERNELS = Counter(rope=LAYERS, rms_norm=2 * LAYERS + 1, glu=LAYERS, embedding=1)


def kernels_run(model: nn.Module, ids: Tensor) -> Counter[str]:
    with torch.no_grad(), count_launches() as launches:
        model(input_ids=ids)
    return launches


def patched_copy(stock: nn.Module, **options: Any) -> tuple[Any, PatchReport]:
    model = copy.deepcopy(stock)
    return model, xpu_ops.patch(model, **options)


@contextlib.contextmanager
def kernels_only() -> Iterator[None]:
    """Make it an error for a patched module to run PyTorch in place of its kernel."""
    fallback._warned.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="xpu_ops")
        yield


def observe(model: Any, ids: Tensor, modules: Iterable[str] = (), *, gradients: bool = True) -> dict[str, Tensor]:
    """The logits, the outputs of the named modules, and every parameter's gradient."""
    seen: dict[str, Tensor] = {}

    def recorder(name: str) -> Any:
        def record(module: nn.Module, args: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple) else output
            seen[f"output of {name}"] = first.detach().clone()

        return record

    hooks = [model.get_submodule(name).register_forward_hook(recorder(name)) for name in modules]
    model.zero_grad()
    with torch.set_grad_enabled(gradients):
        logits = model(input_ids=ids, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    seen["logits"] = logits.detach()
    if gradients:
        nn.functional.cross_entropy(logits.float().flatten(0, 1), ids.roll(-1, 1).flatten()).backward()
        seen |= {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return seen


def mismatches(got: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float = TOLERANCE) -> list[str]:
    """What differs between two observations. NaN differs from everything."""
    found = [f"{name}: only on one side" for name in got.keys() ^ expected.keys()]
    for name in got.keys() & expected.keys():
        a, b = got[name].cpu(), expected[name].cpu()
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            found.append(f"{name}: {a.dtype} {tuple(a.shape)} for {b.dtype} {tuple(b.shape)}")
        elif a.numel():
            error, size = (a.double() - b.double()).abs().max().item(), b.double().abs().max().item()
            # The floor is for gradients that are zero but for rounding, such as that of a key's bias.
            if not error <= tolerance * max(size, 1e-3):
                found.append(f"{name}: off by {error:.2g} in {size:.2g}")
    return sorted(found)


def rms_error(got: Tensor, exact: Tensor) -> float:
    return (got.float() - exact).square().mean().sqrt().item()
