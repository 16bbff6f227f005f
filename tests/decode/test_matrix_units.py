"""The matmuls on matrix units, against float64, and their guards. The CPU device emulates Intel's two mappings."""

import itertools
import re
import warnings
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decode.test_expert_matmul import CLAMPED, check_down, check_up, random_choice
from tests.decode.test_matmul import adapted, assert_independent, check, launching, matrix
from tests.matrix_units import emulated, open_with_units
from tests.support import CPU, count_launches, name_of, poisoned, same_bits
from xpu_ops.ops import matrix_units
from xpu_ops.ops.expert_matmul import ExpertGate
from xpu_ops.ops.fused_linear import fused_linear
from xpu_ops.ops.low_bit import low_bit_linear
from xpu_ops.ops.matmul import matmul
from xpu_ops.runtime import devices
from xpu_ops.runtime.library import IMAGES, kernels
from xpu_ops.runtime.recording import Recording
from xpu_ops.tools.bench import timer
from xpu_ops.tools.check import matmuls
from xpu_ops.tools.formulas import Mismatch

BF16 = torch.bfloat16
FORMS = {
    "dense": [{}],
    "4": [{"bits": 4}, {"bits": 4, "shift": "offsets"}, {"bits": 4, "group": 16, "shift": "zeros"}],
    "5": [{"bits": 5, "group": 64}, {"bits": 5, "shift": "offsets"}],
    "6": [{"bits": 6, "group": 16}],
    "8": [{"bits": 8, "group": 128, "scale_dtype": BF16}, {"bits": 8, "group": 16, "shift": "zeros"}],
    "table": [{"bits": 4, "has_table": True}, {"bits": 4, "group": 16, "has_table": True}],
}


def pytest_generate_tests(metafunc):
    if "units" in metafunc.fixturenames:
        from tests.conftest import DEVICE

        is_cpu = metafunc.config.stash[DEVICE].type == "cpu"
        metafunc.parametrize("units", [8, 16] if is_cpu else ["own"], indirect=True)


@pytest.fixture
def units(request, device):
    """New memory holds NaN, as a block's unused tokens then do."""
    if request.param != "own":
        with emulated(request.param), poisoned():
            yield
    elif reason := matrix_units.why_unused(device):
        pytest.skip(f"no matrix units serve: {reason}")
    else:
        with poisoned():
            yield


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(matrix_units, "_verdicts", weakref.WeakKeyDictionary())


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=name_of)
@pytest.mark.parametrize("name", FORMS)
def test_each_kernel(name, dtype, device, units):
    for form in FORMS[name]:
        qkv = [matrix(n, 1152, dtype, device, bias=True, **form) for n in (40, 17, 3)]
        check(qkv, 2, dtype, device, normed=True, on_units=True)
        check([matrix(21, 384, dtype, device, **form)], 13, dtype, device, scale=0.3, residual=True, on_units=True)
        halves = [matrix(19, 256, dtype, device, bias=True, **form) for _ in range(2)]
        check(halves, 41, dtype, device, activation="silu", on_units=True)


@settings(max_examples=20)
@given(
    rows=st.integers(2, 128),
    outputs=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    bits=st.sampled_from([0, 4, 8]),
    steps=st.integers(1, 20),
    normed=st.booleans(),
    cap=st.sampled_from([0.0, 0.5]),
)
def test_any_shape(device, units, rows, outputs, bits, steps, normed, cap):
    torch.manual_seed(rows)
    made = [matrix(n, steps * (32 if bits else 24), BF16, device, bits, bias=n % 2) for n in outputs]
    check(made, rows, BF16, device, normed=normed, cap=cap, residual=steps % 2, on_units=True)


def test_rows_longer_than_a_work_groups_reach(device, units):
    check([matrix(5, 16384 + 96, BF16, device, 4)], 3, BF16, device, normed=True, on_units=True)


def test_adapters(device, units):
    q, k, gate, up = (matrix(n, 320, BF16, device, 4) for n in (40, 9, 19, 19))
    check([adapted(q, 35, 16, torch.float32), k], 35, BF16, device, on_units=True)
    check([gate, adapted(up, 35, 8, BF16)], 35, BF16, device, activation="silu", on_units=True)


def test_a_large_fp16_input_is_normed_before_it_rounds(device, units):
    x = (torch.randn(3, 64).sign() * 60000).to(device, torch.float16)
    made = [matrix(8, 64, torch.float16, device, 4)]
    assert check(made, 3, torch.float16, device, x=x, normed=True, on_units=True).isfinite().all()


def test_a_token_depends_on_no_other_and_repeats(device, units):
    assert_independent(7, matrix(50, 1024, BF16, device, 4)[0], on_units=True)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=name_of)
def test_an_outlier_beside_a_weight_of_zero_costs_little(dtype, device, units):
    weights, exact = matrix(64, 256, dtype, device, 4, scale_dtype=dtype)
    weights.weight[:, 0], exact[:, [0, 16]] = 0x88, 0
    x = (0.05 * torch.randn(2, 256)).index_fill(1, torch.tensor(0), 8000).to(dtype)
    y, exact = torch.empty(2, 64, dtype=dtype, device=device), x.double() @ exact.T
    matmul(devices.launch, x.to(device), [weights], y, on_units=True)
    assert (y.cpu() - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm()


def test_what_does_not_suit_them_takes_the_vector_kernel(device, units):
    for weights, length in (matrix(4, 96, BF16, device, 4, 48)[0], 96), (matrix(4, 20, BF16, device)[0], 20):
        x, recording = torch.randn(3, length).to(device, BF16), Recording(device)
        matmul(recording.add, x, [weights], x.new_empty(3, 4), on_units=True)
        assert recording.launches == 1


@pytest.mark.parametrize("name", FORMS)
def test_experts(name, device, units):
    options = {"shared": True, "normed": True, "bias": True, "on_units": True, **FORMS[name][-1]}
    check_up((21, 2, 3, 20, 128), BF16, device, **options)
    check_down((21, 2, 3, 37, 128), BF16, device, **options)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=name_of)
@pytest.mark.parametrize("form", [{"is_transposed": True}, {"bits": 4}], ids=str)
def test_interleaved_ungated_and_transposed_experts(form, dtype, device, units):
    options = {"bias": True, "on_units": True, **form}
    check_up((9, 2, 5, 24, 96), dtype, device, CLAMPED, **options)
    check_up((9, 2, 5, 40, 96), dtype, device, ExpertGate("gelu", is_gated=False), **options)
    check_down((9, 2, 5, 40, 96), dtype, device, **options)


@pytest.mark.parametrize("spread", [1, 3, 300])
def test_any_spread_of_tokens_over_experts(spread, device, units):
    """Some indices are out of range, and a token may name an expert twice."""
    choice = random_choice(128, 4, spread, device)
    choice.indices[::5, 1], choice.indices[::7, 2] = -1, 300
    check_up((128, 4, 300, 4, 32), BF16, device, choice=choice, shared=True, bits=4, on_units=True)
    check_down((128, 4, 300, 4, 32), BF16, device, choice, bits=4, on_units=True)


def test_a_recordings_matmuls_share_their_scratch(device, units):
    weights, x, recording = matrix(64, 64, BF16, device, 4)[0], torch.randn(9, 64).to(device, BF16), Recording(device)
    chain, expected = [x, *x.new_empty(5, 9, 64)], x
    for before, after in itertools.pairwise(chain):
        matmul(recording.add, before, [weights], after, on_units=True)
        matmul(devices.launch, expected, [weights], expected := torch.empty_like(x), on_units=True)
    recording.replay()
    assert same_bits(chain[-1], expected)
    assert len({scratch.data_ptr() for scratch in kernels.recorded_scratch(recording._recorder)}) <= 2


def linear(device, tokens=20, group=32):
    """A low-bit layer's launches, once its result is checked."""
    weights, exact = matrix(24, 96, BF16, device, 4, group)
    x = torch.randn(tokens, 96).to(device, BF16)
    with count_launches() as launches:
        y = low_bit_linear(x, *weights[:4], None, None, 4)
    torch.testing.assert_close(y.cpu().double(), x.cpu().double() @ exact.T, rtol=0.02, atol=0.05)
    return set(launches)


@pytest.mark.parametrize("name", FORMS)
def test_they_pass_their_first_use_and_leave_the_random_state(name, device, units, untried):
    form, state = FORMS[name][0], torch.get_rng_state()
    assert matrix_units.serve(device, BF16, form.get("bits", 0), form.get("has_table", False), is_stack=True)
    assert torch.equal(state, torch.get_rng_state()) and not matrix_units.serve(device, torch.float32)


def test_a_low_bit_layer_takes_them_up_to_128_tokens(device, units):
    assert (linear(device, 128), linear(device, 129)) == ({"matmul"}, {"dequantize"})
    assert linear(device, 128, group=48) == {"dequantize"}


def test_fused_linear_takes_them(device, units):
    x, weight = torch.randn(3, 64).to(device, BF16), torch.randn(8, 64).to(device, BF16)
    with mock.patch.object(devices, "launch", launching(2)):
        y = fused_linear(x, weight)
    torch.testing.assert_close(y.cpu().double(), x.cpu().double() @ weight.cpu().double().T, rtol=0.01, atol=1e-4)


def test_the_environment_turns_them_off(device, units, monkeypatch):
    monkeypatch.setenv("XPU_OPS_NO_MATRIX_UNITS", "1")
    assert linear(device) == {"dequantize"} and matrix_units.why_unused(device) == "XPU_OPS_NO_MATRIX_UNITS is set"


def assert_taken_over(device, cause):
    with pytest.warns(RuntimeWarning, match=f"vector kernels serve in place of the matrix units .* {cause}") as caught:
        assert linear(device, 5) == {"matmul"}
    assert len(caught) == 1 and cause in matrix_units.fault(device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert linear(device) == {"dequantize"} and not matrix_units.serve(device, torch.float16)


@pytest.mark.parametrize("spoil", [lambda y: y.copy_(y.roll(1, 1)), lambda y: y[-1, -1:].fill_(torch.nan)])
def test_after_wrong_results_the_vector_kernel_takes_over(spoil, device, units, untried):
    def spoilt(address, stream, x, y, *rest):
        real(address, stream, x, y, *rest)
        if rest[-1]:
            spoil(y)

    real = kernels.matmul
    with mock.patch.object(kernels, "matmul", spoilt):
        assert_taken_over(device, "differ")


@pytest.mark.parametrize("entry", ["experts_up", "experts_down"])
def test_experts_have_a_first_use_of_their_own_which_check_reports(entry, device, units, untried):
    def spoilt(address, stream, x, y, stack, *rest):
        real(address, stream, x, y, stack, *rest)
        if rest[-1] and stack.is_transposed:
            y[-1].zero_()

    real = getattr(kernels, entry)
    with mock.patch.object(kernels, entry, spoilt), pytest.warns(RuntimeWarning, match="differ"):
        assert matrix_units.serve(device, BF16) and not matrix_units.serve(device, BF16, is_stack=True)
    assert not matrix_units.serve(device, BF16)
    with pytest.raises(Mismatch, match="vector kernels serve in their place, because their results differ"):
        matmuls.which_serve(device)


def test_after_a_failed_build_the_vector_kernel_takes_over(runtime):
    """The CPU's driver does not know the instruction."""
    with mock.patch.dict(devices._opened, {CPU: open_with_units(16, IMAGES)}):
        assert_taken_over(CPU, "does not run")


def test_check_says_which_kernels_serve_and_times_both(device, units, monkeypatch):
    monkeypatch.setattr(matmuls, "_CPU_SHAPE", (32, 128))
    monkeypatch.setattr(timer, "_FLUSH_BYTES", 1 << 20)
    times = r" take \d+, \d+, \d+ us"
    assert re.fullmatch(f"ok: they serve. .*matrix units{times} and vector kernels{times}", matmuls.which_serve(device))
    monkeypatch.setenv("XPU_OPS_NO_MATRIX_UNITS", "1")
    assert re.fullmatch(f"vector kernels serve, because XPU_OPS.*], vector kernels{times}", matmuls.which_serve(device))


def test_a_capture_does_not_wait_for_their_first_use(device, units, untried, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.get_device_module(device), "is_current_stream_capturing", lambda: True, raising=False)
        assert not matrix_units.serve(device, BF16, 4)
    assert matrix_units.serve(device, BF16, 4)
