"""Finding a model's matrices, and which of them can be low-bit."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor, nn

from ...ops.checks import FLOATS
from ...weights.experts import make_experts_low_bit
from ...weights.form import LowBitMatrix, LowBitStack
from ...weights.layers import UNQUANTIZED, accept_low_bit_state, is_transposed, make_low_bit
from ..experts import is_experts, is_stack, stack_obstacle
from ..facts import Facts
from ..fallback import is_ordinary
from ..forms import Unmatched
from ..patching import unpatch
from ..probe import embedding
from ..swap import form_of
from .routers import is_recurrent_gate, is_router

_ROUTES = "it routes tokens to experts"
_GATES = "it gates a recurrent state"
_IS_RESCALED = "the model's own code rescales it in place"
_RESCALED = ("attention.output", "feed_forward.value")  # in RWKV's blocks


@dataclass
class MatrixParameter:
    """One parameter. It holds the owners and not the tensor, whose memory is then free once they let go of it."""

    key: str
    owners: dict[str, nn.Module] = field(default_factory=dict)  # by name; several where it is tied
    is_table: bool = False
    """Whether it is the head or the embedding."""
    obstacle: str | None = None
    """Why its owners cannot be low-bit layers."""
    exemption: str | None = None
    """Why it is better left in floating point."""

    @property
    def owner(self) -> nn.Module:
        return next(iter(self.owners.values()))

    @property
    def parameter(self) -> Tensor:
        return self.owner.get_parameter(self.key)

    @property
    def is_stack(self) -> bool:
        """Whether it holds a matrix for each expert."""
        return is_stack(self.owner, self.key)

    def as_rows(self, weight: Tensor) -> Tensor:
        """Values for the parameter as [outputs, inputs], or a stack of such."""
        flips = self.owner.is_transposed if self.is_stack else is_transposed(type(self.owner))
        return weight.mT if flips else weight

    def replace(self, matrix: LowBitMatrix) -> None:
        for owner in dict.fromkeys(self.owners.values()):
            unpatch(owner)
            if isinstance(matrix, LowBitStack):
                make_experts_low_bit(owner, self.key, matrix)
            else:
                make_low_bit(owner, matrix)

    def leave(self, reason: str) -> None:
        for owner in self.owners.values():
            vars(owner)[UNQUANTIZED] = reason
            if reason in (_ROUTES, _GATES, _IS_RESCALED):  # which state dicts of format 2 may hold in low bits
                accept_low_bit_state(owner)


def find_matrices(model: nn.Module, skip: Iterable[str] = ()) -> list[MatrixParameter]:
    """Each parameter of two or more dimensions, once, but for the biases of experts."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in skip:
        if not any(_is_within(name, pattern) for name in modules):
            raise ValueError(f"quantize: expected skip to name modules of the model, got {pattern!r}")
    head, vocabulary = _head_and_vocabulary(modules.values())
    adapters = {
        f"{name}.{child}".lstrip(".")
        for name, module in modules.items()
        for child in getattr(type(module), "adapter_layer_names", ())
    }
    found: dict[int, MatrixParameter] = {}
    for name, module in modules.items():
        for key, parameter in module.named_parameters(recurse=False):
            if parameter.dim() < 2 or (is_experts(module) and key.endswith("_bias")):
                continue
            matrix = found.setdefault(id(parameter), MatrixParameter(key))
            matrix.owners[name] = module
            matrix.obstacle = matrix.obstacle or _obstacle(module, key, parameter)
            if is_transposed(type(module)) != is_transposed(type(matrix.owner)):
                matrix.obstacle = "it is tied to its transpose"
            is_embedding = isinstance(module, nn.Embedding)
            matrix.is_table |= is_embedding or module in head
            parts = name.split(".")
            if any(_is_within(name, pattern) for pattern in skip):
                matrix.exemption = "skip names it, or a layer that it is tied to"
            elif any(".".join(parts[:end]) in adapters for end in range(len(parts))):
                matrix.exemption = "it belongs to an adapter"
            elif is_embedding and vocabulary and parameter.shape[0] not in vocabulary:
                matrix.exemption = "it is no table of tokens"
            elif is_router(name, modules):
                matrix.exemption = _ROUTES
            elif is_recurrent_gate(name, modules):
                matrix.exemption = _GATES
            elif name.endswith(_RESCALED) and type(modules[".".join(parts[:-2])]).__name__ == "RwkvBlock":
                matrix.exemption = _IS_RESCALED
    return list(found.values())


def _is_within(name: str, pattern: str) -> bool:
    """Whether `pattern` is some whole, consecutive parts of the dotted name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _head_and_vocabulary(modules: Iterable[nn.Module]) -> tuple[set[nn.Module], set[int]]:
    """The modules of the head, and the sizes of the tables of tokens, as far as transformers' models name them."""
    head: set[nn.Module] = set()
    vocabulary: set[int] = set()
    for module in modules:
        if isinstance(layer := _ask(module, "get_output_embeddings"), nn.Module):
            head.update(layer.modules())
        if isinstance(layer := _ask(module, "get_input_embeddings"), nn.Module):
            vocabulary.update(table.num_embeddings for table in layer.modules() if isinstance(table, nn.Embedding))
    return head, vocabulary


def _ask(module: nn.Module, getter: str) -> object:
    try:
        return getattr(module, getter)()
    except (AttributeError, NotImplementedError):
        return None


def _obstacle(module: nn.Module, key: str, parameter: Tensor) -> str | None:
    is_linear = type(module) is nn.Linear or is_transposed(type(module))
    if is_stack(module, key):
        if reason := stack_obstacle(module):
            return reason
    elif key != "weight" or not (is_linear or isinstance(module, nn.Embedding)):
        return "it has code of its own" if isinstance(module, nn.Linear) else "it is no linear layer"
    if not is_ordinary(parameter):
        return f"its weight is a {type(parameter).__name__}"
    if parameter.dtype not in FLOATS:
        return f"its weight is {str(parameter.dtype).removeprefix('torch.')}"
    if parameter.numel() == 0:
        return "it is empty"
    if "forward" in vars(module):
        return "something else has replaced its forward"
    if isinstance(module, nn.Embedding) and not form_of(module):
        try:
            embedding.recognize(module, Facts())
        except Unmatched as reason:
            return str(reason)
    return None
