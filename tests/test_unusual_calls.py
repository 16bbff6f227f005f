"""The contract's second half: transforms, tangents, and tensors whose memory is not their value.

Every entry point gives PyTorch's result, or an error that names the op and the limit.
"""

import warnings

import pytest
import torch
from torch.autograd import forward_ad

import xpu_ops
from tests.cases import CASES, each_entry, make
from tests.support import needs_torchscript, run_python, same_bits
from xpu_ops.tools.formulas import as_list, with_gradients

NAMED = r"^\w+: "


def small(case, device):
    return make(case, device, torch.float32, (2, 3, 2), 16)


def copies(tensors):
    return [x.clone() for x in tensors]


def first_result(case, others):
    return lambda x: as_list(case.ours(x.clone(), *copies(others)))[0]


def negated_view(x):
    return torch._neg_view(-x)


def lazy_zeros(x):
    """A view into what autograd passes on for a gradient that it knows to be zero."""
    return torch._efficientzerotensor((2, *x.shape), dtype=x.dtype, device=x.device)[1]


def assert_same(found, expected):
    assert all(same_bits(a.resolve_neg(), b) for a, b in zip(as_list(found), as_list(expected), strict=True))


@each_entry
def test_negated_views(case, device):
    inputs, grads = small(case, device)
    for at in range(len(inputs)):
        lazy = [negated_view(x) if i == at else x.clone() for i, x in enumerate(inputs)]
        assert_same(case.ours(*lazy), case.ours(*copies(inputs)))
    found = with_gradients(case.ours, [*map(negated_view, inputs)], [*map(negated_view, grads)])
    torch.testing.assert_close(found, with_gradients(case.ours, inputs, grads), rtol=0, atol=0)


@each_entry
def test_gradients_that_are_lazy_zeros(case, device):
    inputs, grads = small(case, device)
    found = with_gradients(case.ours, inputs, [*map(lazy_zeros, grads)])[len(grads) :]
    assert [x.shape for x in found] == [x.shape for x in inputs]
    assert not any(x.any() for x in found)


def test_the_zero_gradient_of_sgn(device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    xpu_ops.glu(x, x).sgn().sum().backward()
    assert not x.grad.any()


@each_entry
@pytest.mark.parametrize("kept", [0, 8])
def test_freed_or_shrunk_storage_raises(case, kept, device):
    inputs, _ = small(case, device)
    for at, x in enumerate(inputs):
        flat = x.new_zeros(x.numel() + 1)
        freed = flat[1:].view(x.shape)
        flat.untyped_storage().resize_(kept)
        with pytest.raises(ValueError, match=NAMED + ".*storage"):
            case.ours(*copies(inputs[:at]), freed, *copies(inputs[at + 1 :]))


def test_a_tensor_that_escaped_from_a_transform(device):
    x, escaped = torch.randn(3, 8, device=device), []
    torch.func.grad(lambda x: escaped.append(x * 2) or x.sum())(x)
    assert same_bits(xpu_ops.glu(escaped[0], x), xpu_ops.glu(x * 2, x))


@each_entry
def test_saved_tensors_may_come_back_with_other_strides(case, device):
    def column_major(x):
        return torch.empty_permuted(x.shape, [*reversed(range(x.dim()))], dtype=x.dtype, device=x.device).copy_(x)

    inputs, grads = small(case, device)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, column_major):
        found = with_gradients(case.ours, inputs, grads)
    assert_same(tuple(found), tuple(with_gradients(case.ours, inputs, grads)))


@each_entry
def test_tangents_are_not_dropped(case, device):
    inputs, _ = small(case, device)
    message = NAMED + "this op has no forward-mode derivative"
    with forward_ad.dual_level(), torch.no_grad():
        assert_same(case.ours(*copies(inputs)), case.ours(*copies(inputs)))  # no tangent, no error
        for x in inputs[-2:]:
            duals = [forward_ad.make_dual(y.clone(), y) if y is x else y.clone() for y in inputs]
            with pytest.raises(NotImplementedError, match=message):
                case.ours(*duals)
    with pytest.raises(NotImplementedError, match=message):
        torch.func.jvp(lambda *xs: case.ours(*copies(xs)), tuple(inputs), tuple(inputs))


def test_tangents_are_not_dropped_by_a_traced_graph(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return xpu_ops.glu(x, x)

    x = torch.randn(3, 8, device=device)
    with pytest.raises(NotImplementedError, match="glu: this op has no forward-mode derivative"):
        torch.func.jvp(torch.export.export(Model(), (x,)).module(), (x,), (x,))
    torch.compiler.reset()
    with pytest.raises(Exception, match="glu: this op has no forward-mode derivative"):
        torch.compile(lambda x: torch.func.jvp(Model(), (x,), (x,)), backend="aot_eager")(x)


@each_entry
def test_func_grad_names_the_limit(case, device):
    inputs, _ = small(case, device)
    with pytest.raises(NotImplementedError, match=NAMED + r"torch\.func cannot differentiate"):
        torch.func.grad(lambda x: first_result(case, inputs[1:])(x).sum())(inputs[0])


@each_entry
def test_vmap(case, device):
    batch = [small(case, device) for _ in range(2)]
    inputs, grads = ([*map(torch.stack, zip(*side, strict=True))] for side in zip(*batch, strict=True))
    found = with_gradients(torch.vmap(lambda *xs: case.ours(*copies(xs))), inputs, grads)
    each = [with_gradients(case.ours, *element) for element in batch]
    torch.testing.assert_close(found, [*map(torch.stack, zip(*each, strict=True))])


@each_entry
def test_batched_gradients_name_the_limit(case, device):
    inputs, _ = small(case, device)

    def total(x):
        return sum(y.sum() for y in as_list(case.ours(*copies(inputs[:-1]), x.clone())))

    with pytest.raises(NotImplementedError, match=NAMED + "this op takes no batched gradients"):
        torch.autograd.functional.jacobian(total, inputs[-1], vectorize=True)


@needs_torchscript
@each_entry
def test_jit_trace_works_or_names_the_limit(case, device):
    (inputs, _), (others, _) = small(case, device), small(case, device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if case.launches[0] in ("glu", "embedding"):
            traced = torch.jit.trace(lambda *xs: case.ours(*copies(xs)), tuple(inputs))
            assert_same(traced(*others), case.ours(*copies(others)))
        else:
            with pytest.raises(NotImplementedError, match=NAMED + r"torch\.jit\.trace cannot record"):
                torch.jit.trace(case.ours, tuple(inputs))


@each_entry
def test_a_second_derivative_is_right_or_names_the_limit(case, device):
    def second(function):
        leaves = [x.clone().requires_grad_() for x in inputs]
        loss = sum(y.square().sum() for y in as_list(function(*leaves)))
        return torch.autograd.grad(
            torch.autograd.grad(loss, leaves[-1], create_graph=True)[0].square().sum(), leaves[-1]
        )

    inputs, _ = small(case, device)
    if case.launches[0] in ("rope", "rope_computed", "embedding"):
        torch.testing.assert_close(second(case.ours), second(case.formula))
    else:
        with pytest.raises(NotImplementedError, match=r"^\w+_backward: this op has no second derivative"):
            second(case.ours)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", ["rope-half", "add_rms_norm"])
def test_each_result_has_a_backward_of_its_own(name, order, device):
    def gradients(function):
        leaves = [x.clone().requires_grad_() for x in inputs]
        # What lies behind both results cannot run twice, in eager PyTorch either.
        results = function(*[x.sin() if name == "rope-half" else x for x in leaves])
        for y, grad in [*zip(results, grads, strict=True)][::order]:
            y.backward(grad)
        return [x.grad for x in leaves]

    inputs, grads = small(CASES[name], device)
    torch.testing.assert_close(gradients(CASES[name].ours), gradients(CASES[name].formula))


@each_entry
def test_the_profiler_sees_each_op(case, device):
    inputs, grads = small(case, device)
    on_host = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=on_host) as without_grad, torch.no_grad():
        case.ours(*copies(inputs))
    with torch.profiler.profile(activities=on_host) as with_grad:
        with_gradients(case.ours, inputs, grads)
    for profile, count in (without_grad, 1), (with_grad, len(case.launches)):
        assert sum(event.name.startswith("xpu_ops::") for event in profile.events()) == count


def test_importing_again(device):
    run_python(
        "import sys, torch, xpu_ops\n"
        "x = torch.randn(3, 8, device=sys.argv[1], requires_grad=True)\n"
        "first = xpu_ops.glu(x, x)\n"
        "for name in [name for name in sys.modules if name.startswith('xpu_ops')]: del sys.modules[name]\n"
        "import gc, xpu_ops\n"
        "gc.collect()\n"
        "for glu in xpu_ops.glu, torch.vmap(xpu_ops.glu):\n"
        "    assert torch.equal(glu(x, x), first)\n"
        "    glu(x, x).sum().backward()\n",
        device,
    )


def test_a_storage_that_is_one_byte_short(device):
    flat = torch.ones(9, device=device)
    tail = flat[1:]
    assert xpu_ops.embedding(torch.tensor([0], device=device), tail.view(1, 8)).sum() == 8
    flat.untyped_storage().resize_(35)
    with pytest.raises(ValueError, match="storage of at least 36 bytes, got 35"):
        xpu_ops.glu(tail, tail)
