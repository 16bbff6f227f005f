"""Finding the linear layers that choose experts or gate a recurrent state, which are small and do not bear rounding."""

import re
from collections.abc import Iterator

from torch import nn

from ...weights.form import LowBitStack

_NAMES = ("gate", "router", "shared_expert_gate")
_CLASS = re.compile(r"(Router|Gating)$")


def is_router(name: str, modules: dict[str, nn.Module]) -> bool:
    """By its name, by the module that it is part of, or by having an output for each expert."""
    layer, parts = modules[name], name.split(".")
    outputs, inputs = getattr(layer, "out_features", 0), getattr(layer, "in_features", 0)
    if (parts[-1] in _NAMES or "router" in parts[-1].split("_")) and outputs < inputs:
        return True
    above = [".".join(parts[:end]) for end in reversed(range(len(parts)))] if name else []
    for path in above[:-1]:
        is_named = path.rpartition(".")[2] in _NAMES or _CLASS.search(type(modules[path]).__name__)
        if is_named and not any(_expert_counts(modules[path])):
            return True
    if not (above and outputs):
        return False
    # Beside the experts, or alone in a module that is.
    is_alone = sum(isinstance(child, nn.Linear) for child in modules[above[0]].children()) == 1
    return any(outputs in _expert_counts(modules[path]) for path in above[: 1 + is_alone])


def _expert_counts(block: nn.Module) -> Iterator[int]:
    for name, child in block.named_children():
        if "expert" in (name + type(child).__name__).lower():
            if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
                yield len(child)
            yield from (len(stack) for stack in child.parameters(recurse=False) if stack.dim() == 3)
            yield from (stack.shape[0] for stack in child.children() if isinstance(stack, LowBitStack))


def is_recurrent_gate(name: str, modules: dict[str, nn.Module]) -> bool:
    """Beside a short convolution, with an output or two for each head. A state's decay compounds its error."""
    layer, block = modules[name], modules[name.rpartition(".")[0]]
    outputs, inputs = getattr(layer, "out_features", 0), getattr(layer, "in_features", 0)
    if not (0 < outputs < inputs and any(isinstance(child, nn.Conv1d) for child in block.children())):
        return False
    return any(outputs in (each.numel(), 2 * each.numel()) for each in block.parameters(recurse=False))
