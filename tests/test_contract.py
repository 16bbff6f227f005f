"""What every op promises."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import xpu_ops
from tests.cases import OPS, check, each_changing, each_op, make
from tests.support import (
    count_launches,
    each_float,
    same_bits,
)
from xpu_ops.tools.formulas import as_list, with_gradients


def sliced(x, start, padding):
    """The same values, `start` elements into longer rows."""
    if x.dim() == 0:
        return x
    view = x.new_full((*x.shape[:-1], x.shape[-1] + padding), float("nan"))[..., start : start + x.shape[-1]]
    return view.copy_(x)


def permuted(x, order):
    """The same values, with the axes stored in `order`."""
    order = [axis for axis in order if axis < x.dim()]
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


LAYOUTS = {
    "packed": lambda x: sliced(x, 16, 32),
    "misaligned": lambda x: sliced(x, 1, 8),
    "odd-stride": lambda x: sliced(x, 0, 3),
    "transposed": lambda x: permuted(x, (2, 0, 1, 3)),
    "column-major": lambda x: permuted(x, (3, 2, 1, 0)),
}


@each_op
@each_float
@pytest.mark.parametrize("n", [64, 37, 2400])
def test_values_and_gradients(case, dtype, n, device, mapping):
    check(case, *make(case, device, dtype, n=n))


@each_op
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_strides(case, layout, device, mapping):
    inputs, grads = make(case, device)
    check(case, [layout(x) for x in inputs], [layout(g) for g in grads])


@each_op
def test_broadcast_gradient(case, device, mapping):
    inputs, grads = make(case, device)
    check(case, inputs, [g.flatten()[0].expand(g.shape) for g in grads])


@each_op
@given(lead=st.tuples(*[st.integers(1, 6)] * 3), n=st.integers(8, 300), scale=st.sampled_from([1, 8]))
def test_any_shape(case, device, mapping, lead, n, scale):
    torch.manual_seed(n)
    check(case, *make(case, device, torch.bfloat16, lead, n * scale))


@each_op
@pytest.mark.parametrize(("lead", "n"), [((0, 3, 2), 16), ((2, 0, 2), 16), ((2, 3, 0), 16), ((2, 3, 2), 0)])
def test_empty(case, lead, n, device, mapping):
    check(case, *make(case, device, lead=lead, n=n))


@each_op
def test_results_repeat(case, device, mapping):
    inputs, grads = make(case, device, torch.float32, (4, 9, 11), 1024)
    first = with_gradients(case.ours, inputs, grads)
    for _ in range(4):
        assert all(map(same_bits, with_gradients(case.ours, inputs, grads), first))


@each_op
def test_launches_with_no_copy(case, device):
    inputs, grads = make(case, device)
    inputs = [permuted(sliced(x, 16, 32), (1, 0, 2, 3) if x.dim() == 4 else (0, 1)) for x in inputs]
    with_gradients(case.ours, inputs, grads)
    with count_launches() as counts, torch.profiler.profile(record_shapes=True) as profile:
        with_gradients(case.ours, inputs, grads)
    assert counts == Counter(case.launches)
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert list(inputs[0].shape) not in copied


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "xpu_ops":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@each_op
def test_opcheck(case, device):
    inputs, grads = make(case, device, torch.float32, (2, 3, 2), 16)
    with Recorder() as recorder:
        with_gradients(case.ours, [sliced(x, 16, 32) for x in inputs], grads)
    operators = case.operators or case.launches
    assert {op.overloadpacket.__name__ for op, _ in recorder.calls} <= {"tvd", *operators}
    assert len(recorder.calls) >= len(operators)
    for op, args in [recorder.calls[0], *dict(recorder.calls[1:]).items()]:
        is_forward = args is recorder.calls[0][1]
        args = [x.detach().requires_grad_(is_forward and x.requires_grad) if torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(op, tuple(args))


@each_op
def test_compiles_whole_with_dynamic_shapes(case, device):
    torch.compiler.reset()
    compiled = torch.compile(case.ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for lead in (2, 5, 3), (3, 4, 7):
        inputs, grads = make(case, device, lead=lead)
        assert all(map(same_bits, with_gradients(compiled, inputs, grads), with_gradients(case.ours, inputs, grads)))


def test_inductor_sees_the_real_strides(device):
    """One graph of every op, on slices. Inductor asserts that each result has its fake's sizes and strides."""
    made = [make(case, device) for case in OPS.values()]
    inputs = [sliced(x, 16, 32) for own, _ in made for x in own]
    grads = [g for _, own in made for g in own]

    def everything(*tensors):
        outputs, rest = [], list(tensors)
        for case, (own, _) in zip(OPS.values(), made, strict=True):
            outputs += as_list(case.ours(*[rest.pop(0) for _ in own]))
        return tuple(outputs)

    compiled = with_gradients(torch.compile(everything, fullgraph=True), inputs, grads)
    assert all(map(same_bits, compiled, with_gradients(everything, inputs, grads)))


@each_op
def test_exports(case, device):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return case.ours(*inputs)

    inputs, _ = make(case, device)
    program = torch.export.export(Model(), tuple(inputs))
    assert "xpu_ops" in str(program.graph)
    torch.testing.assert_close(program.module()(*inputs), case.ours(*inputs), rtol=0, atol=0)


@each_op
def test_meta_tensors_give_shapes(case):
    inputs, grads = make(case, "cpu")
    found = with_gradients(case.ours, [x.to("meta") for x in inputs], grads)
    assert [(y.shape, y.dtype) for y in found] == [
        (y.shape, y.dtype) for y in with_gradients(case.formula, inputs, grads)
    ]


@each_op
def test_other_dtypes_raise(case, device):
    inputs, _ = make(case, device)
    with pytest.raises(TypeError, match=r"expected .* got torch\.int8"):
        case.ours(*[x.to(torch.int8) for x in inputs])


@each_changing
@pytest.mark.parametrize("layout", [torch.clone, *LAYOUTS.values()], ids=["dense", *LAYOUTS])
def test_a_change_reaches_any_strides_and_autograd_hears_of_it(case, layout, device):
    inputs, _ = make(case, device)
    expected = as_list(case.ours(*[x.clone().requires_grad_() for x in inputs]))
    inputs = [layout(x) for x in inputs]
    products = [x * torch.ones_like(x, requires_grad=True) for x in inputs]
    found = as_list(case.ours(*inputs))
    assert all(map(same_bits, found, expected))
    changed = [product for x, product in zip(inputs, products, strict=True) if any(x is y for y in found)]
    assert changed
    for product in changed:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


@each_changing
def test_a_change_is_one_op_in_a_trace(case, device):
    inputs, _ = make(case, device, torch.float32, (2, 3, 2), 16)
    expected = as_list(case.ours(*[x.clone() for x in inputs]))
    with Recorder() as recorder:
        case.ours(*[x.clone() for x in inputs])
    [(op, args)] = recorder.calls
    assert op._schema.is_mutable
    torch.library.opcheck(op, args)
    torch.compiler.reset()
    assert all(
        map(same_bits, as_list(torch.compile(case.ours, fullgraph=True, backend="aot_eager")(*inputs)), expected)
    )


def test_too_many_rows_are_refused(device):
    p = torch.zeros(1, device=device).expand(2**30 + 1, 1)
    with pytest.raises(ValueError, match=r"tvd: expected at most 2\^30 rows, got 1073741825"):
        xpu_ops.tvd_loss(p, p)
