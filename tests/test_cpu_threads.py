"""The CPU device runs a kernel on the calling thread, and shares a large one among torch's threads."""

import os
from unittest import mock

import pytest
import torch

import xpu_ops
from tests.cases import each_case, make
from tests.support import CPU, poisoned, queued_cpu, run_python, same_bits
from xpu_ops.runtime import devices
from xpu_ops.tools.formulas import with_gradients

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_runtime_offers_it():
    assert devices.open_device(CPU).is_inline


@each_case
def test_any_number_of_threads_gives_the_bits_of_a_sycl_queue(case, set_threads):
    inputs, grads = make(case, CPU, torch.float32, lead=(3, 5, 37), n=330)
    with mock.patch.dict(devices._opened, {CPU: queued_cpu()}):
        expected = with_gradients(case.ours, inputs, grads)
    for count in (1, 2, 3, 7):
        set_threads(count)
        with poisoned():
            assert all(map(same_bits, with_gradients(case.ours, inputs, grads), expected)), count


def test_a_large_call_uses_as_many_threads_as_torch():
    code = """
import os, torch, xpu_ops

def ticks():
    fields = (open(f"/proc/self/task/{task}/stat").read().split() for task in os.listdir("/proc/self/task"))
    return {field[0]: int(field[13]) for field in fields}

x = torch.zeros(256, 4096)
for count in (1, 3):
    torch.set_num_threads(count)
    xpu_ops.glu(x, x)
    before, spent = ticks(), [0]
    while sum(spent) < 60:
        xpu_ops.glu(x, x)
        spent = [now - before.get(task, 0) for task, now in ticks().items()]
    print(sum(share > 3 for share in spent))
"""
    assert run_python(code, env={**os.environ, "OMP_WAIT_POLICY": "passive"}).split() == ["1", "3"]


def test_errors_in_a_shared_launch_reach_the_caller(set_threads, tmp_path):
    set_threads(3)
    ids, weight = torch.zeros(3000, dtype=torch.int64), torch.ones(4, 64)
    ids[-1] = 4
    with pytest.raises(IndexError, match="got 4"):
        xpu_ops.embedding(ids, weight)
    with (
        mock.patch.object(devices, "IMAGES", tmp_path),
        mock.patch.dict(devices._opened, clear=True),
        pytest.raises(RuntimeError, match="cannot read the kernel image"),
    ):
        xpu_ops.embedding(ids, weight)
    assert bool(xpu_ops.embedding(ids[:-1], weight).all())


@pytest.mark.parametrize("flushes", [False, True])
def test_the_floating_point_mode_stays(flushes):
    x = torch.ones(1, 64)
    torch.set_flush_denormal(flushes)
    try:
        xpu_ops.glu(x, x)
        assert bool(torch.tensor(2.0**-126) / 4 == 0) == flushes
    finally:
        torch.set_flush_denormal(False)


def test_short_lived_threads_with_small_stacks_leak_nothing():
    code = """
import threading, torch, xpu_ops
x = torch.randn(4, 4096)
expected, results = xpu_ops.tvd_loss(x, -x, from_logits=True), set()

def call():
    results.add(bool(xpu_ops.tvd_loss(x, -x, from_logits=True) == expected))

def resident_after(rounds):
    for _ in range(rounds):
        thread = threading.Thread(target=call)
        thread.start(), thread.join()
    return int(open("/proc/self/statm").read().split()[1]) * 4096

threading.stack_size(256 * 1024)
before = resident_after(300)
print(resident_after(3000) - before, *results)
"""
    memory, *results = run_python(code).split()
    assert int(memory) < 2**20 and results == ["True"]
