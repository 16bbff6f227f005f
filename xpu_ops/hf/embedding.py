"""The embedding kernel under `nn.Embedding` and its subclasses."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from ..ops.embedding import embedding
from ..runtime.private import parameters_of
from .fallback import REFUSALS, is_ordinary, warn_refused, warn_stock
from .forms import Form, Method
from .sharded import is_dtensor, sharded_embedding


def _if_original(function: Method, home: str) -> Method | None:
    return function if getattr(function, "__globals__", {}).get("__name__") == home else None


_TORCH_FORWARD = _if_original(nn.Embedding.forward, nn.Embedding.__module__)
_TORCH_LOOKUP = _if_original(functional.embedding, functional.__name__)
REPLACED = "something has replaced torch's lookup"


def is_lookup_replaced() -> bool:
    return nn.Embedding.forward is not _TORCH_FORWARD or functional.embedding is not _TORCH_LOOKUP


class _KernelEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if is_lookup_replaced():
            warn_stock("embedding", type(self).__name__, REPLACED)
            return super().forward(input)
        weight = parameters_of(self).get("weight")
        if weight is None:
            weight = self.weight
        try:
            if self.max_norm is None and not self.sparse and not self.scale_grad_by_freq:
                if is_ordinary(weight):
                    return embedding(input, weight, self.padding_idx)
                if is_dtensor(weight) and (rows := sharded_embedding(input, weight, self.padding_idx)) is not None:
                    return rows
            warn_stock("embedding", type(self).__name__, "it does not take this kind of weight, or these options")
        except REFUSALS as refusal:
            warn_refused("embedding", type(self).__name__, refusal)
        return super().forward(input)


@dataclass(frozen=True)
class Lookup(Form):
    """The kernel's class goes in just above `nn.Embedding`, where a subclass's `super().forward` finds it.

    So whatever a subclass does around the lookup, such as Gemma's scaling, remains its own code.
    """

    op = "embedding"

    def describe(self) -> str:
        return "table lookup"

    def methods(self, stock: type[nn.Module]) -> dict[str, Method]:
        return {}

    def bases(self, stock: type[nn.Module]) -> tuple[type[nn.Module], ...]:
        return (_KernelEmbedding,) if stock is nn.Embedding else (stock, _KernelEmbedding)
