"""The matmul with few outputs, against float64 on the same rounded inputs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.decode.test_matmul import matrix
from tests.support import FLOATS, name_of
from xpu_ops.ops.matmul import FusedNorm
from xpu_ops.runtime import devices
from xpu_ops.tools import formulas

BF16, FP32 = torch.bfloat16, torch.float32
PAIRS = [(x, weights) for x in FLOATS for weights in FLOATS if x == weights or FP32 in (x, weights)]


def check(tokens, outputs, length, dtypes, device, norm=None, gap=8):
    x = torch.randn(tokens, length + gap).to(device, dtypes[0])[:, :length]
    made = [matrix(rows, length, dtypes[1], device, bias=rows % 2) for rows in outputs]
    memory = torch.full((tokens + 1, sum(outputs) + 3), torch.nan, dtype=dtypes[2], device=device)
    y = memory[:-1, :-3]
    devices.launch("thin_matmul", x, y, tuple(m for m, _ in made), norm)

    n = x.cpu().double()
    if norm:
        gain = torch.zeros(length) if norm.gain is None else norm.gain.cpu().double() + norm.shift - 1
        n = formulas.rms_norm(n, gain.double(), norm.eps, "gemma")
    exact = torch.cat([n @ w.T + (0 if m.bias is None else m.bias.cpu().double()) for m, w in made], 1)
    terms = torch.cat([n.abs() @ w.abs().T for _, w in made], 1)
    assert ((y.cpu().double() - exact).abs() <= torch.finfo(y.dtype).eps * exact.abs() + 2**-22 * terms + 1e-7).all()
    assert memory[-1].isnan().all() and memory[:, -3:].isnan().all()


@pytest.mark.parametrize("dtypes", PAIRS, ids=lambda pair: "-".join(map(name_of, pair)))
def test_each_kernel(dtypes, device, mapping):
    for result in FLOATS:
        norm = FusedNorm(torch.randn(2400).to(device, dtypes[0]), 1e-5, 1.0)
        check(2, (5, 16, 1, 2), 2400, (*dtypes, result), device, norm)
    check(1, (3,), 14336 + 4096, (*dtypes, FP32), device)


@given(
    tokens=st.sampled_from([1, 3, 128]),
    outputs=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    length=st.integers(1, 300),
    stretch=st.sampled_from([1, 8]),
    gap=st.sampled_from([0, 1]),
    eps=st.sampled_from([None, 1e-6, 2.0]),
)
def test_any_shape(device, mapping, tokens, outputs, length, stretch, gap, eps):
    torch.manual_seed(length)
    check(tokens, outputs, length * stretch, (BF16, FP32, FP32), device, eps and FusedNorm(None, eps), gap)


def test_what_does_not_fit_is_refused(device):
    x = torch.ones(2, 32, dtype=BF16, device=device)
    dense, half, codes = (
        matrix(32, 32, *form)[0] for form in ((BF16, device), (torch.half, device), (BF16, device, 4))
    )
    faults = {
        r"expected y to be bfloat16 \[2, 64\], got bfloat16 \[2, 32\]": (dense, dense),
        "expected the weights to be bfloat16": (dense, half),
        "there is no kernel for this use of float16": (half,),
        "expected dense and contiguous weights": (codes,),
        "expected a matrix": (),
    }
    for message, matrices in faults.items():
        with pytest.raises(ValueError, match=f"thin_matmul: {message}"):
            devices.launch("thin_matmul", x, torch.empty_like(x), matrices, None)
