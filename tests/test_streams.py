"""The part of the contract that needs a GPU. test_xpu_path.py covers the same on a SYCL queue."""

import pytest
import torch

import xpu_ops
from tests.cases import each_op, make
from tests.support import run_python, same_bits
from xpu_ops.runtime.recording import Recording
from xpu_ops.tools.check.streams import graph_type, on_side_stream, replayed
from xpu_ops.tools.formulas import with_gradients


@pytest.fixture(autouse=True)
def gpu(device):
    if device.type == "cpu":
        pytest.skip("the CPU device has no streams")
    return torch.get_device_module(device)


@each_op
@pytest.mark.parametrize("elsewhere", [on_side_stream, replayed])
def test_same_bits_elsewhere(case, elsewhere, device):
    if elsewhere is replayed and not graph_type(device):
        pytest.skip("this torch has no graphs on the device")
    inputs, grads = make(case, device)
    expected = with_gradients(case.ours, inputs, grads)
    assert all(map(same_bits, elsewhere(lambda *xs: with_gradients(case.ours, xs, grads), inputs), expected))


@each_op
def test_no_op_waits(case, device, gpu):
    inputs, grads = make(case, device)
    delay, done = torch.zeros(1 << 28, device=device), gpu.Event()
    with_gradients(case.ours, inputs, grads)
    for _ in range(200):
        delay.add_(1)
    done.record()
    with_gradients(case.ours, inputs, grads)
    assert not done.query()


@pytest.mark.parametrize("elsewhere", [on_side_stream, replayed])
def test_a_recording_replays_on_the_current_stream(elsewhere, device):
    if elsewhere is replayed and not graph_type(device):
        pytest.skip("this torch has no graphs on the device")
    p, q, loss = *torch.rand(2, 9, 64, device=device), torch.zeros((), device=device)
    recording = Recording(device)
    recording.add("tvd", p, q, None, loss, None, None, "sum", -100)

    def run(x):
        p.copy_(x)
        recording.replay()
        return [loss.clone()]

    x = torch.rand_like(p)
    assert same_bits(elsewhere(run, [x])[0], xpu_ops.tvd_loss(x, q, reduction="sum"))


def test_first_call_inside_a_capture(device):
    if not graph_type(device):
        pytest.skip("this torch has no graphs on the device")
    code = """
import sys, torch, xpu_ops
from xpu_ops.tools.check.streams import replayed
x = torch.randn(4, 64, device=sys.argv[1])
print(torch.equal(replayed(lambda x: [xpu_ops.glu(x, x)], [x])[0], xpu_ops.glu(x, x)))
"""
    assert run_python(code, device).strip() == "True"


def test_a_later_call_raises_a_bad_index(device, gpu):
    weight = torch.randn(4, 8, device=device)
    xpu_ops.embedding(torch.tensor([7], device=device), weight)
    gpu.synchronize(device)
    with pytest.raises(IndexError, match="got 7, in an earlier call"):
        xpu_ops.glu(weight, weight)
    assert xpu_ops.glu(weight, weight).isfinite().all()


def test_tensors_on_two_devices_raise(device):
    x = torch.zeros(2, 8, device=device)
    with pytest.raises(ValueError, match=f"rms_norm: expected all tensors on {device}, got one on cpu"):
        xpu_ops.rms_norm(x, torch.ones(8), 1e-6)


@each_op
def test_tensors_on_a_device_that_is_not_current(case, device, gpu):
    if gpu.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs, grads = make(case, device)
    other = torch.device(device.type, (device.index + 1) % gpu.device_count())
    with gpu.device(device):
        found = with_gradients(case.ours, [x.to(other) for x in inputs], grads)
    assert all(map(same_bits, found, with_gradients(case.ours, inputs, grads)))
