"""The experts' two launches, against float64 on the same rounded inputs and the dequantised weights."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decode.test_matmul import launching, matrix, operand_error
from tests.support import as_gpu, each_float, same_bits
from tests.weights.support import each_other_form
from xpu_ops.ops.expert_matmul import Choice, ExpertGate, Router, SharedExpert, Stack
from xpu_ops.ops.matmul import FusedNorm, Weights
from xpu_ops.runtime import devices
from xpu_ops.runtime.recording import Recording
from xpu_ops.tools import formulas

SILU = ExpertGate("silu")
CLAMPED = ExpertGate("silu", is_interleaved=True, limit=0.7, alpha=1.702, up_shift=1.0)
BF16 = torch.bfloat16


def exactly(tensor):
    return tensor.cpu().double()


def stacked(experts, rows, length, dtype, device, is_transposed=False, on_units=False, **form):
    """A random stack, and its weights [E, N, K] and biases [E, N] in float64."""
    flat, exact = matrix(experts * rows, length, dtype, device, **form)
    planes = [None if plane is None else plane.unflatten(0, (experts, rows)) for plane in flat[:5]]
    if is_transposed:
        planes[0] = planes[0].mT.contiguous()
    weights = Weights(*planes, flat.bits, table=flat.table)
    biases = torch.zeros(experts, rows) if flat.bias is None else weights.bias
    return Stack(weights, is_transposed), exact.view(experts, rows, length), exactly(biases)


def linear(x, weights, exact):
    return x @ exact.T + (0 if weights.bias is None else exactly(weights.bias))


def blank_choice(tokens, chosen, device):
    shape = tokens, chosen
    return Choice(torch.full(shape, -7, dtype=torch.int32, device=device), torch.full(shape, torch.nan, device=device))


def random_choice(tokens, chosen, experts, device):
    indices = torch.randint(experts, (tokens, chosen), dtype=torch.int32)
    return Choice(indices.to(device), torch.rand(tokens, chosen).to(device))


def strided(tokens, columns, dtype, device, gap=8):
    return torch.randn(tokens, columns + gap).to(device, dtype)[:, :columns]


def assert_close(got, exact, terms, bits, rounding=0):
    """One rounding of the result, and fp32's error on the terms: with 16 bits of it where codes keep their excess."""
    precision = 2**-17 if bits and got.dtype != torch.float32 else 2**-22
    assert got.shape == exact.shape
    allowed = torch.finfo(got.dtype).eps * exact.abs() + precision * terms + rounding + 1e-7
    assert ((exactly(got) - exact).abs() <= allowed).all()


def gated(gate, g, u):
    g = g.clamp(max=gate.limit) if gate.is_gated else g
    if gate.activation == "silu":
        g = g * torch.sigmoid(gate.alpha * g)
    elif gate.activation:
        g = formulas.glu(g, torch.ones_like(g), gate.activation)
    return g * (u.clamp(-gate.limit, gate.limit) + gate.up_shift) if gate.is_gated else g


def check_up(
    sizes,
    dtype,
    device,
    gate=SILU,
    choice=None,
    *,
    shared=False,
    normed=False,
    is_transposed=False,
    on_units=False,
    **form,
):
    """Without a choice, the launch has a router."""
    tokens, chosen, experts, inner, length = sizes
    stack, weights, biases = stacked(experts, inner * (1 + gate.is_gated), length, dtype, device, is_transposed, **form)
    extra = [matrix(inner, length, dtype, device, **form) for _ in range(shared * (1 + gate.is_gated))]
    x, router = (
        strided(tokens, length, dtype, device),
        None if choice else Router(strided(tokens, experts, dtype, device)),
    )
    choice = choice or blank_choice(tokens, chosen, device)
    norm = FusedNorm(torch.randn(length).to(device, dtype), 1e-5, 1.0) if normed else None
    memory = torch.full((tokens + 2, chosen + shared, inner), torch.nan, dtype=dtype, device=device)
    launch = launching(on_units * (3 + bool(router)))
    launch("experts_up", x, memory[1:-1], stack, choice, router, gate, norm, tuple(m for m, _ in extra), on_units)
    if router:
        assert_chosen(router, choice)

    n = formulas.rms_norm(exactly(x), exactly(norm.gain), norm.eps, "gemma") if normed else exactly(x)
    indices = choice.indices.cpu().long()
    exists = (indices >= 0) & (indices < experts)
    rows = torch.einsum("tk,tjnk->tjn", n, weights[indices * exists]) + biases[indices * exists]
    halves = (rows[..., ::2], rows[..., 1::2]) if gate.is_interleaved else (rows[..., :inner], rows[..., inner:])
    exact = gated(gate, *(halves if gate.is_gated else (rows, None))) * exists[..., None]
    if shared:
        exact = torch.cat([exact, gated(gate, linear(n, *extra[0]), linear(n, *extra[-1]))[:, None]], 1)
    terms = (n.abs() @ weights.abs().mT).max() + biases.abs().max() + 1
    rounding = operand_error(n, weights, x, normed, stack.weights.bits) * on_units * (rows.abs().max() + 2)
    assert_close(memory[1:-1], exact, terms**2, stack.weights.bits, rounding)
    assert memory[0].isnan().all() and memory[-1].isnan().all()
    return memory[1:-1]


def check_down(
    sizes, dtype, device, choice=None, *, shared=False, normed=False, is_transposed=False, on_units=False, **form
):
    """`normed` stands for the rest of what is optional: the residual, the scale and the shared expert's gate."""
    tokens, chosen, experts, outputs, length = sizes
    stack, weights, biases = stacked(experts, outputs, length, dtype, device, is_transposed, **form)
    choice = choice or random_choice(tokens, chosen, experts, device)
    h = torch.randn(tokens, chosen + shared, length).to(device, dtype)
    extra = matrix(outputs, length, dtype, device, **form)
    expert = SharedExpert(extra[0], strided(tokens, 1, dtype, device, 2) if normed else None) if shared else None
    residual, scale = (strided(tokens, outputs, dtype, device, 1), 0.22) if normed else (None, 1.0)
    memory = torch.full((tokens + 1, outputs + 3), torch.nan, dtype=dtype, device=device)
    launching(3 * on_units)("experts_down", h, memory[:-1, :-3], stack, choice, expert, scale, residual, on_units)

    indices, inputs = choice.indices.cpu().long(), exactly(h)
    exists = (indices >= 0) & (indices < experts)
    rows = torch.einsum("tjk,tjnk->tjn", inputs[:, :chosen], weights[indices * exists]) + biases[indices * exists]
    exact = (rows * exactly(choice.weights).where(exists, 0)[..., None]).sum(1)
    if shared:
        exact += linear(inputs[:, -1], *extra) * (exactly(expert.gate).sigmoid() if normed else 1)
    exact = scale * exact + (exactly(residual) if normed else 0)
    terms = (inputs.abs().sum(1) @ weights.abs().mT).max() + biases.abs().max() * chosen
    rounding = operand_error(inputs.norm(dim=1), weights, h, False, stack.weights.bits) * on_units
    assert_close(memory[:-1, :-3], exact, terms, stack.weights.bits, rounding)
    assert memory[-1].isnan().all() and memory[:, -3:].isnan().all()
    return memory[:-1, :-3]


def assert_chosen(router, choice):
    logits = exactly(router.logits)
    indices = logits.argsort(dim=1, descending=True, stable=True)[:, : choice.indices.shape[1]]
    assert torch.equal(choice.indices.cpu().long(), indices)
    weights = logits.gather(1, indices).softmax(1) if router.renormalizes else logits.softmax(1).gather(1, indices)
    weights = weights if router.scales is None else weights * exactly(router.scales)[indices]
    torch.testing.assert_close(exactly(choice.weights), weights, rtol=4e-6, atol=1e-30, equal_nan=True)


def route(router, chosen, device):
    """Checks the choice, and that h is of the same experts: each gives its own number."""
    tokens, experts = router.logits.shape
    numbers = torch.stack([torch.arange(experts) // 32, torch.arange(experts) % 32] * 2, 1).to(device, BF16)
    stack = Stack(Weights(torch.zeros(experts, 4, 8, dtype=BF16, device=device), bias=numbers))
    x, choice = torch.ones(tokens, 8, dtype=BF16, device=device), blank_choice(tokens, chosen, device)
    h = torch.full((tokens, chosen, 4), torch.nan, dtype=BF16, device=device)
    devices.launch("experts_up", x, h, stack, choice, router, ExpertGate("", is_gated=False), None, (), False)
    assert_chosen(router, choice)
    assert torch.equal(h, numbers[choice.indices.long()])


@each_float
@pytest.mark.parametrize("form", [{}, {"bits": 4}, {"bits": 8}, {"is_transposed": True}], ids=str)
def test_each_kernel(form, dtype, device, mapping):
    shared = "is_transposed" not in form
    check_up((2, 3, 5, 40, 2400), dtype, device, shared=shared, normed=True, **form)
    check_up((1, 2, 3, 24, 32), dtype, device, CLAMPED, bias=True, **form)
    check_down((2, 3, 5, 40, 704), dtype, device, shared=shared, normed=True, bias=True, **form)
    check_down((1, 2, 3, 32, 32), dtype, device, **form)


@each_float
@each_other_form
def test_high_bits_and_tables(form, dtype, device, mapping):
    check_up((2, 3, 5, 40, 2432), dtype, device, shared=True, normed=True, **form)
    check_up((1, 2, 3, 24, 128), dtype, device, CLAMPED, bias=True, **form)
    check_down((2, 3, 5, 40, 640), dtype, device, shared=True, normed=True, bias=True, **form)
    check_down((1, 1, 3, 32, 128), dtype, device, **form)


@settings(max_examples=60)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(6, 9), st.integers(1, 50), st.integers(1, 50)),
    stretch=st.sampled_from([(1, 1), (1, 8), (8, 8)]),
    gate=st.sampled_from(
        [SILU, CLAMPED, ExpertGate("gelu_tanh"), ExpertGate(""), ExpertGate("gelu", False), ExpertGate("", False)]
    ),
    options=st.fixed_dictionaries(dict.fromkeys(["shared", "normed", "is_transposed", "bias"], st.booleans())),
)
def test_any_dense_shape(device, mapping, sizes, stretch, gate, options):
    sizes = (*sizes[:3], sizes[3] * stretch[0], sizes[4] * stretch[1])
    torch.manual_seed(sum(sizes))
    check_up(sizes, BF16, device, gate, **options)
    check_down(sizes, BF16, device, **options)


@given(
    blocks=st.integers(1, 4),
    gate=st.sampled_from([SILU, CLAMPED]),
    form=st.fixed_dictionaries(
        {
            "bits": st.sampled_from([4, 8]),
            "group": st.sampled_from([16, 32, 48, 96]),
            "shift": st.sampled_from([None, "zeros", "offsets"]),
            "scale_dtype": st.sampled_from([torch.float16, BF16]),
            **dict.fromkeys(["shared", "normed", "bias"], st.booleans()),
        }
    ),
)
def test_any_low_bit_form(device, mapping, blocks, gate, form):
    torch.manual_seed(blocks)
    sizes = 2, 3, 4, 19 * blocks, 96 * blocks
    check_up(sizes, BF16, device, gate, **form)
    check_down(sizes, BF16, device, **form)


@pytest.mark.parametrize("form", [{"bits": 4}, {"is_transposed": True}], ids=str)
def test_an_index_out_of_range_counts_for_nothing(form, device, mapping):
    indices = torch.tensor([[-1, 2, 3], [2**31 - 1, -(2**31), 0]], dtype=torch.int32)
    choice = Choice(indices.to(device), torch.tensor([[math.nan, 0.5, 9], [math.inf, 1, 2]], device=device))
    h = check_up((2, 3, 3, 32, 64), BF16, device, CLAMPED, choice, bias=True, **form)
    assert not h[1, :2].any() and torch.equal(choice.indices.cpu(), indices)
    check_down((2, 3, 3, 32, 64), BF16, device, choice, bias=True, **form)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize(("chosen", "experts"), [(1, 1), (4, 4), (8, 129), (16, 1024)])
def test_routers(chosen, experts, dtype, device, mapping):
    logits, scales = strided(3, experts, dtype, device, 3), torch.randn(experts).to(device, BF16)
    route(Router(logits), chosen, device)
    route(Router(logits * 8, renormalizes=False, scales=scales), chosen, device)
    route(Router(logits.round()), chosen, device)  # with many equal ones, and zeros of both signs


def test_logits_that_are_not_finite_still_choose_distinct_experts(device, mapping):
    logits = torch.randn(7, 70)
    logits[:3] = torch.tensor([math.nan, math.inf, -math.inf])[:, None]
    logits[3, ::30], logits[4, 5::30], logits[5, 3:], logits[6, 9] = -math.nan, math.inf, -math.inf, 3e38
    route(Router(logits.to(device)), 8, device)


def test_the_most_tokens_and_experts(device, mapping):
    check_up((128, 16, 16, 4, 32), BF16, device, shared=True, bits=4)
    check_down((128, 16, 16, 4, 32), BF16, device, shared=True, bits=4, bias=True)


@pytest.mark.parametrize("sub_group", [16, pytest.param(32, marks=pytest.mark.slow)])
def test_other_sub_groups_and_work_group_limits(sub_group, runtime):
    with as_gpu(sub_group, 448):
        check_up((1, 2, 40, 70, 2880), BF16, "cpu", normed=True, bits=4)
        check_down((1, 4, 4, 70, 2880), BF16, "cpu", bits=4)


def test_results_repeat(device, mapping):
    def run():
        torch.manual_seed(0)
        return check_down((2, 8, 9, 100, 768), BF16, device, bits=4)

    assert same_bits(run(), run())


def test_a_replay_follows_the_logits(device):
    up, down = (stacked(6, rows, 32, BF16, device, bits=4)[0] for rows in (64, 32))
    x, logits, choice = strided(1, 32, BF16, device), strided(1, 6, BF16, device), blank_choice(1, 2, device)
    h, y = x.new_empty(1, 2, 32), x.new_empty(1, 32)
    calls = [
        ("experts_up", x, h, up, choice, Router(logits), SILU, None, (), False),
        ("experts_down", h, y, down, choice, None, 1.0, x, False),
    ]
    recording = Recording(device)
    for call in calls:
        recording.add(*call)
    logits.neg_()
    recording.replay()
    assert_chosen(Router(logits), choice)
    replayed = y.clone()
    for call in calls:
        devices.launch(*call)
    assert recording.launches == 2 and same_bits(replayed, y)


def test_what_does_not_fit_is_refused(device):
    stack, other = stacked(3, 64, 32, BF16, device, bits=4)[0], matrix(32, 32, BF16, device, bits=8)[0]
    x, choice = strided(2, 32, BF16, device), random_choice(2, 2, 3, device)
    good = {"x": x, "h": x.new_empty(2, 2, 32), "stack": stack, "choice": choice, "router": None, "gate": SILU}
    good |= {"norm": None, "shared": ()}
    faults = {
        r"h to be bfloat16 \[2, 2, 32\], got bfloat16 \[2, 2, 64\]": {"h": x.new_empty(2, 2, 64)},
        r"the codes to be uint8 \[3, 64, 32\]": {"x": x.new_empty(2, 64)},
        "the choice's indices to be int32": {"choice": choice._replace(indices=choice.indices.long())},
        "a contiguous choice": {"choice": choice._replace(indices=choice.indices.T)},
        r"the logits to be bfloat16 \[2, 3\]": {"router": Router(x)},
        "a shared expert that is stored as": {"h": x.new_empty(2, 3, 32), "shared": (other, other)},
        "at most 128 tokens, got 129": {"x": x.new_empty(129, 32)},
    }
    for message, change in faults.items():
        with pytest.raises(ValueError, match=f"experts_up: expected {message}"):
            devices.launch("experts_up", *(good | change).values(), False)
    with pytest.raises(ValueError, match=r"experts_down: expected y to be bfloat16 \[2, 64\]"):
        devices.launch("experts_down", good["h"], x, stack, choice, None, 1.0, None, False)
