"""Each op as a function of floating-point tensors, beside its plain PyTorch formula. test_contract.py runs them all."""

import math
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

import xpu_ops
from tests.support import assert_as_good, in_float64, poisoned, same_bits
from xpu_ops import ipex
from xpu_ops.runtime import devices
from xpu_ops.tools import formulas
from xpu_ops.tools.formulas import with_gradients


@dataclass(frozen=True)
class Case:
    ours: Callable
    formula: Callable
    shapes: Callable  # of the inputs, from the leading dimensions (three) and the length of a row
    launches: tuple  # the entry points of a forward and a backward
    operators: tuple = ()  # the registered ops of those, where the entry points have other names


def _tables(x):
    """[seq, dim // 2], from integers alone: the same on every device, and when compiled."""
    seq, pairs = x.shape[-2], x.shape[-1] // 2
    steps = torch.arange(seq * pairs, device=x.device).reshape(seq, pairs)
    return (steps * 37 % 129 - 64) / 64, (steps * 53 % 129 - 64) / 64


def _ids(weight):
    count = 46 if weight.shape[0] else 0
    return (torch.arange(count, device=weight.device) ** 2 % max(1, weight.shape[0])).reshape(2, count // 2)


def _labels(p):
    return (torch.arange(p.shape[:-1].numel(), device=p.device) % 3).reshape(p.shape[:-1])


def _rope(layout):
    return Case(
        lambda q, k: xpu_ops.rope(q, k, *_tables(q), layout=layout),
        lambda q, k: tuple(formulas.rope(x, *_tables(q), layout) for x in (q, k)),
        lambda lead, n: [(*lead, n), (lead[0], 2, lead[2], n)],
        ("rope", "rope", "rope"),  # q and k each have a backward of their own
    )


def _rms_norm(form):
    return Case(
        lambda x, weight: xpu_ops.rms_norm(x, weight, 1e-5, form=form),
        lambda x, weight: formulas.rms_norm(x, weight, 1e-5, form),
        lambda lead, n: [(*lead, n), (n,)],
        ("rms_norm", "rms_norm_backward"),
    )


def _glu(activation):
    return Case(
        lambda gate, up: xpu_ops.glu(gate, up, activation),
        lambda gate, up: formulas.glu(gate, up, activation),
        lambda lead, n: [(*lead, n)] * 2,
        ("glu", "glu_backward"),
    )


def _tvd(reduction, from_logits):
    options = {"reduction": reduction, "ignore_index": 1, "from_logits": from_logits}
    return Case(
        lambda p, q: xpu_ops.tvd_loss(p, q, _labels(p), **options),
        lambda p, q: formulas.tvd(p, q, _labels(p), **options),
        lambda lead, n: [(*lead, n)] * 2,
        ("tvd_logits", "tvd_logits_backward") if from_logits else ("tvd", "tvd_backward", "tvd_backward"),
    )


CASES = {
    "rope-half": _rope("half"),
    "rope-interleaved": _rope("interleaved"),
    "rms_norm-llama": _rms_norm("llama"),
    "rms_norm-gemma": _rms_norm("gemma"),
    "add_rms_norm": Case(
        lambda x, residual, weight: xpu_ops.add_rms_norm(x, residual, weight, 1e-5, form="olmo"),
        lambda x, residual, weight: formulas.add_rms_norm(x, residual, weight, 1e-5, "olmo"),
        lambda lead, n: [(*lead, n), (*lead, n), (n,)],
        ("rms_norm", "rms_norm_backward"),
    ),
    "glu": _glu("silu"),
    "embedding": Case(
        lambda weight: xpu_ops.embedding(_ids(weight), weight),
        lambda weight: weight[_ids(weight)],
        lambda lead, n: [(lead[0] * lead[1] * lead[2], n)],
        ("embedding", "embedding_backward"),
    ),
    "tvd": _tvd("batchmean", False),
    "tvd-none": _tvd("none", False),
    "tvd-logits": _tvd("batchmean", True),
    "tvd-logits-none": _tvd("none", True),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def _teacher(hidden, weight):
    """Its hidden states and head, of another width, in values that every dtype holds."""

    def pattern(shape, factor):
        steps = torch.arange(math.prod(shape), device=hidden.device).reshape(shape)
        return ((steps * factor % 129 - 64) / 64).to(hidden.dtype)

    return pattern((*hidden.shape[:-1], 24), 37), pattern((weight.shape[0], 24), 53)


def _linear_tvd(reduction, launches):
    def using(function):
        options = {"reduction": reduction, "ignore_index": 1, "temperature": 2.0}
        return lambda x, weight, bias: function(
            x, weight, *_teacher(x, weight), _labels(x), student_bias=bias, **options
        )

    return Case(
        using(xpu_ops.linear_tvd_loss),
        using(formulas.linear_tvd),
        lambda lead, n: [(*lead, 16), (n, 16), (n,)],
        launches,
        ("linear_tvd", "linear_tvd_backward"),
    )


# Ops that run torch's matmul between their launches, and so are more than a list of launches.
WITH_MATMULS = {
    "linear_tvd": _linear_tvd("batchmean", ("tvd_logits", "tvd_logits_backward")),
    "linear_tvd-row": _linear_tvd("row", ("tvd_logits", "tvd_logits", "tvd_logits_backward")),
}
OPS = CASES | WITH_MATMULS
each_op = pytest.mark.parametrize("case", OPS.values(), ids=OPS)


def _own(x):
    """Autograd lets no op change a leaf."""
    return x.clone() if x.requires_grad else x


def _add_back(x, residual, weight):
    residual = _own(residual)
    return ipex.add_rms_norm(residual, x, weight, None, 1e-5, add_back=True), residual


def _positions(x):
    return torch.arange(x.shape[-2], device=x.device)


def _computed_rope(q, k):
    tables = xpu_ops.rope_tables(q.shape[-2], q.shape[-1], device=q.device)
    return tuple(formulas.rope(x, *tables) for x in (q, k))


# Calls that overwrite inputs, and return them.
CHANGING = {
    "rope-in-place": replace(
        CASES["rope-half"], ours=lambda q, k: xpu_ops.rope(_own(q), _own(k), *_tables(q), inplace=True)
    ),
    "add_rms_norm-add-back": replace(CASES["add_rms_norm"], ours=_add_back),
    "glu-out": Case(
        lambda out, gate, up: ipex.silu_mul(gate, up, _own(out)),
        lambda out, gate, up: formulas.glu(gate, up, "silu") + 0 * out,
        lambda lead, n: [(*lead, n)] * 3,
        CASES["glu"].launches,
    ),
}
# One case for each registered op that a public call reaches.
ENTRIES = {
    **{case.launches[0]: case for case in reversed(CASES.values())},
    "add_rms_norm": CASES["add_rms_norm"],
    "rope_computed": Case(
        lambda q, k: xpu_ops.apply_fast_rope_embedding(q, k, _positions(q)),
        _computed_rope,
        CASES["rope-half"].shapes,
        ("rope_computed",) * 3,
    ),
    "linear_tvd": WITH_MATMULS["linear_tvd"],
    **CHANGING,
}
each_changing = pytest.mark.parametrize("case", CHANGING.values(), ids=CHANGING)
each_entry = pytest.mark.parametrize("case", ENTRIES.values(), ids=ENTRIES)


def make(case, device, dtype=torch.bfloat16, lead=(2, 5, 3), n=64):
    """Inputs, and a gradient for each output."""
    inputs = [torch.randn(shape).to(device, dtype) for shape in case.shapes(lead, n)]
    outputs = case.formula(*inputs)
    return inputs, [torch.randn_like(y) for y in formulas.as_list(outputs)]


@contextmanager
def launched():
    """The arguments of each launch. They hold the outputs even of a call that raises."""
    found, launch = [], devices.launch
    with mock.patch.object(devices, "launch", lambda entry, *given: found.append(given) or launch(entry, *given)):
        yield found


def check(case, inputs, grads):
    before = [x.clone() for x in (*inputs, *grads)]
    with poisoned():
        ours = with_gradients(case.ours, inputs, grads)
    eager = with_gradients(case.formula, inputs, grads)
    exact = with_gradients(case.formula, in_float64(inputs), grads)
    for results in zip(ours, eager, exact, strict=True):
        assert_as_good(*results)
    assert all(map(same_bits, (*inputs, *grads), before))
