"""Gated MLPs and experts on the kernel. The projections remain the module's own children, and are called as such."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ..ops.glu import glu
from .fallback import REFUSALS, warn_refused, warn_stock
from .forms import Form, Method
from .functions import named_like

ACTIVATIONS: dict[str, Method] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Gated(Form):
    """`outputs(activation(gate) * up)`, where gate and up come from `inputs`."""

    op = "glu"
    method: str
    activation: str
    activation_child: tuple[str, type[nn.Module]] | None
    """The name and class of the child that the kernel stands in for."""
    inputs: tuple[str, ...]
    """The children that take x, in the order of their calls: two, or one packed. With none, x itself is packed."""
    gate_first: bool
    outputs: tuple[str, ...]

    def describe(self) -> str:
        return self.activation if len(self.inputs) == 2 else f"packed {self.activation}"

    def methods(self, stock: type[nn.Module]) -> dict[str, Method]:
        activation, gate_first, outputs = self.activation, self.gate_first, self.outputs
        first, second = (*self.inputs, None, None)[:2]
        child_name, child_type = self.activation_child or (None, None)
        subject, stock_method = stock.__name__, getattr(stock, self.method)

        def method(self: nn.Module, x: Tensor) -> Tensor:
            # `self.gate_proj` would cost a failed look-up and then `Module.__getattr__`.
            children: dict[str, Any] = self._modules
            if child_name:
                child = children.get(child_name)
                if child is None or type(child) is not child_type or child._forward_hooks or child._forward_pre_hooks:
                    warn_stock("glu", subject, "its activation has been hooked or replaced")
                    return stock_method(self, x)
            left = children[first](x) if first else x
            left, right = (left, children[second](x)) if second else left.chunk(2, -1)
            gate, up = (left, right) if gate_first else (right, left)
            try:
                y = glu(gate, up, activation)
            except REFUSALS as refusal:
                warn_refused("glu", subject, refusal)
                y = ACTIVATIONS[activation](gate) * up
            del left, right, gate, up  # as in stock, their memory is free for the next projection
            for name in outputs:
                y = children[name](y)
            return y

        method.__name__ = self.method  # a pickle stores a bound method by name
        return {self.method: named_like(method, stock_method)}
