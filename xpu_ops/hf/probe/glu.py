"""Recognising a gated MLP, by running it with stand-ins for its children."""

import itertools
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.checks import FLOATS
from ...runtime.private import EXPERTS_GATE, EXPERTS_IMPLEMENTATION, children_of
from ..facts import Facts
from ..forms import Method, Unmatched
from ..functions import names_used
from ..glu import ACTIVATIONS, Gated
from .probing import agree, takes_one_input, tolerance, wide_noise
from .proxies import Proxy, real
from .watcher import Child, CodeWatcher

# Only decides whether a module that does not match is worth a line in the report.
_LOOKS_LIKE_MLP = re.compile(r"(mlp|glu|experts?|feed_?forward|ffn|gated\w*dense)$", re.IGNORECASE)
_WIDTH, _CHILD_WIDTH = 40, 64


class _Case(NamedTuple):
    training: bool
    rows: tuple[int, ...]
    dtype: torch.dtype
    child_dtype: torch.dtype
    """What the children return, which under autocast is not what they get."""


_CASES = (
    _Case(False, (2, 9), torch.float32, torch.float32),
    _Case(True, (2, 3, 5), torch.float32, torch.float32),
    *(_Case(False, (2, 9), *pair) for pair in itertools.product(FLOATS, FLOATS) if set(pair) != {torch.float32}),
)


@dataclass
class _Trace:
    """One run of a method: its input, each call of a child as (name, input, output), and its result."""

    x: Tensor
    calls: list[tuple[str, Tensor, Tensor]] = field(default_factory=list)
    result: object = None


def recognize(module: nn.Module, facts: Facts) -> Gated | None:
    cls = type(module)
    if hasattr(cls, EXPERTS_GATE):
        return _probe_experts(module, CodeWatcher(facts))
    try:
        if not takes_one_input(cls.forward):
            raise Unmatched("it takes more than one input")
        if not children_of(module):
            raise Unmatched("its projections are not modules")
        return _probe(module, "forward", CodeWatcher(facts))
    except Unmatched:
        if _LOOKS_LIKE_MLP.search(cls.__name__):
            raise
        return None


def _probe_experts(module: nn.Module, watcher: CodeWatcher) -> Gated:
    """transformers 5 keeps all experts in one module, whose batched implementations share a method for the gate."""
    if watcher.read(module, "has_gate", "has_gate", (None, ())) is False:
        raise Unmatched("it has no gate")
    implementation = getattr(getattr(module, "config", None), EXPERTS_IMPLEMENTATION, None)
    if implementation in (None, "eager") and EXPERTS_GATE not in names_used(type(module).forward):
        raise Unmatched('its "eager" experts implementation gates inside its own loop')
    if not takes_one_input(getattr(type(module), EXPERTS_GATE)):
        raise Unmatched("its gate takes more than one input")
    return _probe(module, EXPERTS_GATE, watcher)


def _probe(module: nn.Module, method: str, watcher: CodeWatcher) -> Gated:
    activations = [name for name, child in module.named_children() if _is_activation(child)]
    if len(activations) > 1:
        raise Unmatched("it has several activations")
    child = next(((name, type(children_of(module)[name])) for name in activations), None)
    traces = [_trace(module, method, watcher, activations, case) for case in _CASES]
    names = tuple(name for name, _, _ in traces[0].calls)
    inputs = sum(torch.equal(x, traces[0].x) for _, x, _ in traces[0].calls)
    for activation, gate_first in itertools.product(ACTIVATIONS, (True, False)):
        form = Gated(method, activation, child, names[:inputs], gate_first, names[inputs:])
        if all(_explains(form, trace) for trace in traces):
            return form
    if inputs == 1 and all(x.shape[-1] == _CHILD_WIDTH for _, x, _ in traces[0].calls[1:]):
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
    """A first look. The parent's runs watch the child's code again, and keep its facts."""
    if children_of(child) or any(True for _ in itertools.chain(child.parameters(), child.buffers())):
        return False
    x, watcher = wide_noise(2, 9, _CHILD_WIDTH), CodeWatcher(Facts())
    try:
        y = watcher.run(_activate, Proxy(Child("it", _activation(child, "it", watcher))), x)
    except Unmatched:
        return False
    return type(child).__call__ is nn.Module.__call__ and any(
        agree(y, activation(x), tolerance(x.dtype)) for activation in ACTIVATIONS.values()
    )


def _activate(child: Any, x: Any) -> Any:
    return child(x)


def _activation(child: nn.Module, name: str, watcher: CodeWatcher) -> Method:
    def activate(x: Proxy) -> Any:
        watcher.read(type(child), "forward", name)
        return watcher.call(type(child).forward, watcher.module(child, {}, name), x)

    return activate


def _trace(module: nn.Module, method: str, watcher: CodeWatcher, activations: list[str], case: _Case) -> _Trace:
    narrow = torch.float16 in (case.dtype, case.child_dtype)
    trace = _Trace(wide_noise(*case.rows, _WIDTH, dtype=case.dtype, narrow=narrow))

    def answer(name: str, x: Proxy) -> Proxy:
        """Fresh noise, so that whatever the parent does between two children shows."""
        y = wide_noise(*case.rows, _CHILD_WIDTH, dtype=case.child_dtype, narrow=narrow)
        trace.calls.append((name, real(x).clone(), y))
        return watcher.tensor(y.clone())

    answers: dict[str, Any] = {
        name: Proxy(Child(name, _activation(child, name, watcher) if name in activations else partial(answer, name)))
        for name, child in children_of(module).items()
        if child is not None
    }
    this = watcher.module(module, answers | {"training": case.training})
    trace.result = watcher.run(getattr(type(module), method), this, trace.x)
    if not isinstance(trace.result, Tensor):
        raise Unmatched("it does more than call its projections")
    return trace
