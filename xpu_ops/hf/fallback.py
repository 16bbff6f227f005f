"""What a patched module does with a call that its kernel cannot take: warn once, then compute it as stock does."""

import warnings

import torch
from torch import Tensor, nn

# What an op raises when it turns its arguments down, and what a tensor subclass raises for an op that it does not know.
# A missing runtime or a bad index is none of these, and propagates.
REFUSALS = (TypeError, ValueError, NotImplementedError)

_warned: set[tuple[str, str]] = set()


def warn_stock(op: str, subject: str, reason: str) -> None:
    if (op, subject) not in _warned:
        warnings.warn(f"xpu_ops: {subject} runs PyTorch in place of the {op} kernel: {reason}", RuntimeWarning, 2)
        _warned.add((op, subject))


# Dynamo then warns while it traces, with no graph break. `torch.compiler.assume_constant_result` sets this attribute,
# but importing Dynamo for it takes seconds.
vars(warn_stock)["_dynamo_marked_constant"] = True


def warn_refused(op: str, subject: str, refusal: Exception) -> None:
    # Dynamo cannot turn a message with symbolic sizes into a constant.
    warn_stock(op, subject, "it does not take these tensors" if torch.compiler.is_compiling() else str(refusal))


def is_ordinary(weight: object) -> bool:
    """Whether a weight holds its values in the ordinary way: it is not quantised, sharded or otherwise wrapped."""
    if type(weight) is nn.Parameter or type(weight) is Tensor:
        return True
    # The stand-ins that `torch.export` and `make_fx` trace with.
    return type(weight).__name__ in ("FakeTensor", "FunctionalTensor")
