"""Recognising a gated MLP, by running it with stand-ins for its children."""

import itertools
import re
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .forms import Unmatched
from .functions import names_used
from .glu import ACTIVATIONS, Gated
from .probing import agree, attempt, takes_one_input, tolerance, twin, wide_noise

# Only decides whether a module that does not match is worth a line in the report.
_LOOKS_LIKE_MLP = re.compile(r"(mlp|glu|experts?|feed_?forward|ffn)$", re.IGNORECASE)
_EXPERTS_GATE = "_apply_gate"
_SHAPE = (2, 9, 64)
# (training, dtype)
_CASES = ((False, torch.float32), (True, torch.float32), (False, torch.bfloat16))


@dataclass
class _Trace:
    """One run of a method: its input, each call of a child as (name, input, output), and its result."""

    x: Tensor
    calls: list[tuple[str, Tensor, Tensor]] = field(default_factory=list)
    result: object = None


class _StandIn(nn.Module):
    """Answers with fresh noise, so that whatever the parent does between two children shows."""

    def __init__(self, name: str, trace: _Trace) -> None:
        super().__init__()
        self.name, self.trace = name, trace

    def forward(self, x: Tensor) -> Tensor:
        y = wide_noise(*_SHAPE).to(x.dtype)
        self.trace.calls.append((self.name, x, y))
        return y.clone()


def recognise(module: nn.Module) -> Gated | None:
    cls = type(module)
    if hasattr(cls, _EXPERTS_GATE):
        return _probe_experts(module)
    try:
        if not takes_one_input(cls.forward):
            raise Unmatched("it takes more than one input")
        if not module._modules:
            raise Unmatched("its projections are not modules")
        return _probe(module, "forward")
    except Unmatched:
        if _LOOKS_LIKE_MLP.search(cls.__name__):
            raise
        return None


def _probe_experts(module: nn.Module) -> Gated:
    """transformers 5 keeps all experts in one module, whose batched implementations share a method for the gate."""
    if not getattr(module, "has_gate", True):
        raise Unmatched("it has no gate")
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if implementation in (None, "eager") and _EXPERTS_GATE not in names_used(type(module).forward):
        raise Unmatched('its "eager" experts implementation gates inside its own loop')
    if not takes_one_input(getattr(type(module), _EXPERTS_GATE)):
        raise Unmatched("its gate takes more than one input")
    return _probe(module, _EXPERTS_GATE)


def _probe(module: nn.Module, method: str) -> Gated:
    activations = {name: child for name, child in module.named_children() if _is_activation(child)}
    if len(activations) > 1:
        raise Unmatched("it has several activations")
    traces = [_trace(module, method, activations, training, dtype) for training, dtype in _CASES]
    names = tuple(name for name, _, _ in traces[0].calls)
    inputs = sum(torch.equal(x, traces[0].x) for _, x, _ in traces[0].calls)
    child = next(((name, type(child)) for name, child in activations.items()), None)
    for activation, gate_first in itertools.product(ACTIVATIONS, (True, False)):
        form = Gated(method, activation, child, names[:inputs], gate_first, names[inputs:])
        if all(_explains(form, trace) for trace in traces):
            return form
    if inputs == 1 and all(x.shape == _SHAPE for _, x, _ in traces[0].calls):
        raise Unmatched("it has no gate")
    raise Unmatched("not a plain silu, gelu or gelu_tanh gate")


def _explains(form: Gated, trace: _Trace) -> bool:
    """Whether every child, and the caller, got what `form` would have given it."""
    count = len(form.inputs)
    if count > 2 or tuple(name for name, _, _ in trace.calls) != form.inputs + form.outputs:
        return False
    projected = [y for _, _, y in trace.calls[:count]] or [trace.x]
    halves = projected if count == 2 else projected[0].chunk(2, -1)
    gate, up = halves if form.gate_first else halves[::-1]
    product = ACTIVATIONS[form.activation](gate) * up
    expected = [*[trace.x] * count, product, *(y for _, _, y in trace.calls[count:])]
    got = [*(x for _, x, _ in trace.calls), trace.result]
    return all(agree(a, b, tolerance(b.dtype)) for a, b in zip(got, expected, strict=True))


def _is_activation(child: nn.Module) -> bool:
    if child._modules or any(True for _ in itertools.chain(child.parameters(), child.buffers())):
        return False
    x = wide_noise(*_SHAPE)
    y = attempt(twin(child).forward, x.clone())
    return any(agree(y, activation(x), tolerance(x.dtype)) for activation in ACTIVATIONS.values())


def _trace(
    module: nn.Module, method: str, activations: dict[str, nn.Module], training: bool, dtype: torch.dtype
) -> _Trace:
    trace = _Trace(wide_noise(*_SHAPE).to(dtype))
    copy = twin(module, training=training)
    for name, _ in module.named_children():
        copy._modules[name] = twin(activations[name]) if name in activations else _StandIn(name, trace)
    trace.result = attempt(getattr(type(module), method), copy, trace.x.clone())
    if not isinstance(trace.result, Tensor):
        raise Unmatched("it does more than call its projections")
    return trace
