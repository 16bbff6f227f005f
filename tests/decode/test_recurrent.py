"""The kernels of recurrent layers, for a decode step and for a prompt, beside their formulas in float64."""

import math

import pytest
import torch
from torch.nn import functional

from tests.support import as_gpu, assert_as_good, assert_rounded, each_float, poisoned, same_bits
from xpu_ops.hf.glu import ACTIVATIONS
from xpu_ops.ops.recurrent import MAX_DELTA_DIM, MIN_DELTA_DIM, DeltaInputs, Filter, causal_conv, delta_rule
from xpu_ops.ops.tokens import Tokens
from xpu_ops.runtime.devices import launch
from xpu_ops.runtime.recording import Recording

SLOTS = 4
# Each token's slot and position. They start a sequence, wrap around the ring, and have a slot that the ring lacks.
SINGLE = [(2, 0), (-1, 7), (0, 11), (3, 1), (SLOTS, 3)]
RUNS = [(-1, 0), (-1, 0), (1, 0), (1, 1), (1, 2), (3, 5), (-1, 6), *((0, p) for p in range(8, 27))]
each_step = pytest.mark.parametrize(("places", "copies"), [(SINGLE, 2), (RUNS, 20)], ids=["single", "runs"])


def tokens_at(places, device):
    slots, positions = (torch.tensor(each, dtype=torch.int32, device=device) for each in zip(*places, strict=True))
    return Tokens(slots, positions, len(places) > len(SINGLE))


def spaced(x, device, gap=4):
    """The same values on the device, in rows with NaN between them."""
    return functional.pad(x, (0, gap), value=math.nan).to(device)[..., : x.shape[-1]]


def ring_for(places, copies, shape, dtype):
    """NaN, but for the states that the step must read."""
    states = torch.full((SLOTS, copies, *shape), math.nan, dtype=dtype)
    for slot, position in dict(reversed(places)).items():
        if 0 <= slot < SLOTS and position:
            states[slot, position % copies].normal_()
    return states


def walk(places, states, advance, y):
    """Fills y, and returns the ring after the step. `advance(token, state)` gives the output and the next state."""
    states, copies = states.clone(), states.shape[1]
    for token, (slot, position) in enumerate(places):
        if 0 <= slot < SLOTS:
            before = states[slot, position % copies] if position else torch.zeros_like(states[0, 0])
            y[token], states[slot, (position + 1) % copies] = advance(token, before)
    return states


def activated(x, activation):
    return ACTIVATIONS[activation](x) if activation else x


def check_conv_step(device, places, copies, dtype, width=4, kept=4, activation="silu", has_bias=False, channels=300):
    x, weight = (3 * torch.randn(len(places), channels)).to(dtype), torch.randn(channels, width).to(dtype)
    bias = torch.randn(channels).to(dtype) if has_bias else None
    states = ring_for(places, copies, (channels, kept), dtype)

    def advance(token, state):
        window = torch.cat([state, x[token, :, None]], -1)
        terms = window[:, -width:].double() * weight.double()
        y = activated(terms.sum(-1) + (bias.double() if has_bias else 0), activation)
        return torch.stack([y, terms.abs().sum(-1) + 1]), window[:, -kept:]

    exact = torch.zeros(len(places), 2, channels, dtype=torch.float64)
    expected = walk(places, states, advance, exact)
    y, ring = spaced(torch.full_like(x, math.nan), device, 3), states.to(device)
    taps = Filter(weight.to(device), bias.to(device) if has_bias else None, activation)
    launch("short_conv", spaced(x, device, 5), y, tokens_at(places, device), taps, ring)
    assert_rounded(y, exact[:, 0], 2 * exact[:, 1])
    assert same_bits(ring, expected)


@each_float
@each_step
def test_conv_step(device, mapping, places, copies, dtype):
    check_conv_step(device, places, copies, dtype)


@pytest.mark.parametrize(
    ("width", "kept", "activation"), [(2, 1, ""), (2, 2, "gelu"), (3, 2, ""), (8, 7, "gelu_tanh"), (8, 8, "silu")]
)
def test_conv_step_of_other_filters(device, width, kept, activation):
    check_conv_step(device, RUNS, 20, torch.float32, width, kept, activation, has_bias=True, channels=37)


@pytest.mark.parametrize("channels", [129, 300])
def test_a_run_may_go_round_the_ring(channels, device, mapping):
    check_conv_step(device, RUNS, 5, torch.float32, 4, 4, "silu", has_bias=True, channels=channels)


@each_float
@pytest.mark.parametrize(("length", "width"), [(1, 4), (2, 8), (139, 4), (65, 8)])
def test_conv_of_a_prompt(device, mapping, dtype, length, width):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(2, length, 270), (270, width), (270,)])
    terms = functional.pad(x.double(), (0, 0, width - 1, 0)).unfold(1, width, 1) * weight.double()
    with poisoned():
        y = causal_conv(spaced(x, device), weight.to(device), bias.to(device), "silu")
    assert_rounded(y, functional.silu(terms.sum(-1) + bias.double()), 2 * terms.abs().sum(-1) + 2)


def test_conv_forgets_an_infinite_input_after_its_width(device):
    x = torch.ones(1, 9, 5, device=device)
    x[0, 1] = math.inf
    y = causal_conv(x, x.new_ones(5, 3), None, "")
    assert y[0, :, 0].tolist() == [1, math.inf, math.inf, math.inf, 3, 3, 3, 3, 3]


def delta_token(q, k, v, decay, beta, state, normalizes):
    """One token, in the state's dtype."""
    q, k, v, decay, beta = (x.to(state.dtype) for x in (q, k, v, decay, beta))
    if normalizes:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[-2] // x.shape[-2], -2)[..., None] for x in (q, k))
    state = state * decay.exp()[..., None, None]
    state = state + k * (beta[..., None] * (v - (k * state).sum(-2)))[..., None, :]
    return (q * state).sum(-2) / math.sqrt(q.shape[-2]), state


def assert_near(actual, eager, exact):
    """A whole head shares the error of one rsqrt, two units on a GPU, and by luck eager's may be far less."""
    if actual.dtype == torch.float32:
        eager = max(eager, (exact * (1 + torch.finfo(torch.float32).eps)).float(), key=lambda x: (x - exact).norm())
    assert_as_good(actual, eager, exact)


def delta_inputs(leading, dtype, k_heads, v_heads, k_dim, v_dim, normalizes=True):
    """With `normalizes`, some keys are so short that the norm's epsilon counts."""
    sizes = 10 ** torch.empty(*leading, k_heads, 1).uniform_(-4.5, 2) if normalizes else 0.7 / math.sqrt(k_dim)
    q, k = ((sizes * torch.randn(*leading, k_heads, k_dim)).to(dtype) for _ in range(2))
    v = torch.randn(*leading, v_heads, v_dim).to(dtype)
    return [q, k, v, -(torch.rand(*leading, v_heads) ** 4), (2 * torch.rand(*leading, v_heads)).to(dtype)]


def check_delta_step(device, places, copies, inputs, normalizes=True, rate=None, bias=None, gap=4):
    q, k, v, decay, beta = inputs
    states = ring_for(places, copies, (v.shape[1], k.shape[2], v.shape[2]), torch.float32)

    def formula(dtype):
        gates = decay, beta
        if rate is not None:
            gates = -rate.to(dtype).exp() * functional.softplus(decay.to(dtype) + bias), beta.to(dtype).sigmoid()
        y, given = torch.zeros(v.shape, dtype=dtype), (q, k, v, *gates)
        ring = walk(
            places, states.to(dtype), lambda t, state: delta_token(*(x[t] for x in given), state, normalizes), y
        )
        return y.flatten(1), ring

    (exact, exact_ring), (eager, eager_ring) = formula(torch.float64), formula(torch.float32)
    y, ring = spaced(torch.full_like(v, math.nan).flatten(1), device, gap), states.to(device, copy=True)
    q, *rest = (spaced(x, device, gap) for x in inputs)
    record = DeltaInputs(*rest, normalizes, *(x.to(device) for x in (rate, bias) if x is not None))
    launch("delta_rule_step", q, y, tokens_at(places, device), record, ring)
    assert_near(y, eager.to(v.dtype), exact)
    assert not y[[not 0 <= slot < SLOTS for slot, _ in places]].any()
    assert torch.equal(ring.isnan().cpu(), exact_ring.isnan())
    assert_near(ring.nan_to_num(), eager_ring.nan_to_num(), exact_ring.nan_to_num())


@each_float
@each_step
def test_delta_step(device, mapping, places, copies, dtype):
    check_delta_step(device, places, copies, delta_inputs([len(places)], dtype, 2, 4, 128, 64))


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(
    ("k_dim", "v_dim", "gap"),
    [(MIN_DELTA_DIM, MIN_DELTA_DIM, 4), (96, 44, 4), (19, 37, 4), (32, 32, 1), (MAX_DELTA_DIM, MAX_DELTA_DIM, 4)],
)
def test_delta_step_of_other_heads(device, mapping, k_dim, v_dim, gap, normalizes):
    places, copies = (RUNS, 20) if k_dim < MAX_DELTA_DIM else (SINGLE, 2)
    inputs = delta_inputs([len(places)], torch.float32, 1, 3, k_dim, v_dim, normalizes)
    check_delta_step(device, places, copies, inputs, normalizes, gap=gap)


@pytest.mark.parametrize("in_fp32", range(4))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_delta_step_computes_its_gates_to_their_ends(device, mapping, dtype, in_fp32):
    decay, beta = 3 * torch.randn(2, len(RUNS), 8)
    decay[:, 0], decay[:, 1], decay[:, 2], beta[::3, 3], beta[1::3, 3] = -12, 200, -200, 200, -200
    rate = torch.tensor([11.0, -6, 14, *torch.randn(5)])  # exp(14) overflows fp16
    decay, beta, rate, bias = (x if i == in_fp32 else x.to(dtype) for i, x in enumerate([decay, beta, rate, beta[2]]))
    inputs = [*delta_inputs([len(RUNS)], dtype, 2, 8, 16, 16)[:3], decay, beta]
    check_delta_step(device, RUNS, 20, inputs, rate=rate, bias=torch.randn_like(bias))


def check_prompt(device, inputs, state):
    def formula(dtype):
        q, _, v = inputs[:3]
        y = torch.empty(v.shape, dtype=dtype)
        now = torch.zeros(len(v), v.shape[2], q.shape[3], v.shape[3], dtype=dtype) if state is None else state.to(dtype)
        for token in range(v.shape[1]):
            y[:, token], now = delta_token(*(x[:, token] for x in inputs), now, True)
        return y, now

    given = [*(spaced(x, device) for x in inputs), None if state is None else state.to(device, copy=True)]
    with poisoned():
        y, after = delta_rule(*given, True)
    (exact, exact_state), (eager, eager_state) = formula(torch.float64), formula(torch.float32)
    assert_near(y, eager.to(inputs[0].dtype), exact)
    assert_near(after, eager_state, exact_state)
    assert all(x is None or same_bits(x, was) for x, was in zip(given, [*inputs, state], strict=True))
    assert all(map(same_bits, (y, after), delta_rule(*given, True)))


@each_float
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("length", [0, 1, 75])
def test_delta_rule_of_a_prompt(device, mapping, dtype, length, has_state):
    state = torch.randn(2, 4, 40, 128).transpose(2, 3).to(dtype) if has_state else None
    check_prompt(device, delta_inputs([2, length], dtype, 2, 4, 128, 40), state)


@each_float
def test_a_sequence_has_the_same_bits_alone_and_in_a_batch_that_fills_the_device(device, mapping, dtype):
    inputs = delta_inputs([1, 37], dtype, 1, 1, 112, 52)
    check_prompt(device, inputs, None)
    alone, among = (
        delta_rule(*(x.to(device).expand(batch, *x.shape[1:]) for x in inputs), None, True)
        for batch in (1, 8 if device.type == "cpu" else 1024)
    )
    assert all(same_bits(a[0], b[-1]) for a, b in zip(alone, among, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("sub_group", [4, 16, 32])
@pytest.mark.parametrize("dim", [19, 64])
def test_delta_rule_with_other_sub_groups(runtime, device, sub_group, dim):
    with as_gpu(sub_group):
        check_prompt(device, delta_inputs([2, 21], torch.float32, 1, 2, dim, dim), None)


def test_replayed_steps_that_are_taken_back_give_the_prompts_bits(device, mapping):
    inputs = [x.to(device) for x in delta_inputs([9], torch.bfloat16, 1, 1, 32, 32)]
    expected, last = delta_rule(*(x[None] for x in inputs), None, True)
    q, *rest = step = [x[:3].clone() for x in inputs]
    tokens = tokens_at([(0, 0)] * 3, device)._replace(has_runs=True)
    y, ring = q.new_empty(3, 32), torch.full((1, 4, 1, 32, 32), math.nan, device=device)
    recording = Recording(device)
    recording.add("delta_rule_step", q, y, tokens, DeltaInputs(*rest, True), ring)
    for start, kept in (0, 1), (1, 0), (1, 3), (4, 2), (6, 3):
        tokens.positions.copy_(torch.arange(start, start + 3))
        for own, x in zip(step, inputs, strict=True):
            own.copy_(x[start : start + 3])[kept:] = math.nan
        recording.replay()
        assert same_bits(y[:kept], expected[0, start : start + kept].flatten(1))
    assert same_bits(ring[:, 9 % 4], last)


def test_the_ops_pass_opcheck(device):
    inputs = [x.to(device) for x in delta_inputs([2, 3], torch.float32, 1, 2, 16, 20)]
    x, state = inputs[0][:, :, 0], torch.randn(2, 2, 16, 20, device=device)
    for op, arguments in [
        (torch.ops.xpu_ops.delta_rule, (*inputs, state, True)),
        (torch.ops.xpu_ops.causal_conv, (x, torch.randn(16, 4, device=device), None, "silu")),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_a_step_refuses_what_it_would_misread(device):
    tokens = tokens_at(SINGLE, device)
    q, k, v, decay, beta = (x.to(device) for x in delta_inputs([5], torch.float32, 2, 4, 16, 16))
    record, y, ring = DeltaInputs(k, v, decay, beta, True), v.flatten(1).clone(), q.new_zeros(4, 2, 4, 16, 16)
    taps, windows = Filter(q.new_ones(64, 4)), q.new_zeros(4, 2, 64, 4)
    for entry, first, given, states, message in [
        ("delta_rule_step", q, record._replace(k=k[:, :1]), ring, "k of q's shape"),
        ("delta_rule_step", q, record._replace(beta=beta.half()), ring, "gates in fp32"),
        ("delta_rule_step", q, record._replace(decay=decay[:4]), ring, "a decay and a beta"),
        ("delta_rule_step", q, record._replace(rate=decay[0]), ring, "a rate and a bias"),
        ("delta_rule_step", q[..., :8], record._replace(k=k[..., :8]), ring, "heads of 16 to 256"),
        ("delta_rule_step", q, record, ring.half(), "fp32 states"),
        ("delta_rule_step", q, record, ring[:, :1], "contiguous states"),
        ("short_conv", y, taps, windows[..., :2].contiguous(), "states of shape"),
        ("short_conv", y, Filter(q.new_ones(64, 9)), q.new_zeros(4, 2, 64, 9), "a width of 2 to 8"),
        ("short_conv", y, taps._replace(bias=decay[0]), windows, "a bias of shape"),
        ("short_conv", y, taps._replace(activation="relu"), windows, "activation relu"),
    ]:
        with pytest.raises(ValueError, match=f"{entry}: .*{message}"):
            launch(entry, first, y, tokens, given, states)
