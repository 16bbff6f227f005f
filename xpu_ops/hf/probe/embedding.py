"""Recognising an embedding whose lookup is torch's own."""

from torch import nn

from ..embedding import REPLACED, Lookup, is_lookup_replaced
from ..facts import Facts, Setting
from ..fallback import is_ordinary
from ..forms import Unmatched
from ..functions import names_used
from ..sharded import is_dtensor


def recognize(module: nn.Module, facts: Facts) -> Lookup | None:
    if not isinstance(module, nn.Embedding):
        return None
    if is_lookup_replaced():
        raise Unmatched(REPLACED)
    classes = type(module).__mro__
    for cls in classes[: classes.index(nn.Embedding)]:
        if "forward" in vars(cls) and not {"super", "forward"} <= names_used(vars(cls)["forward"]):
            raise Unmatched("it has a lookup of its own")
    for option in "max_norm", "sparse", "scale_grad_by_freq":
        facts.add(Setting(None, (option,), getattr(module, option)))
    if module.max_norm is not None or module.sparse or module.scale_grad_by_freq:
        raise Unmatched("it uses max_norm, sparse or scale_grad_by_freq")
    if not (is_ordinary(module.weight) or is_dtensor(module.weight)):
        raise Unmatched(f"its weight is a {type(module.weight).__name__}")
    return Lookup()
