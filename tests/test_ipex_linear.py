"""IPEX's linear fusions against their formulas, and against IPEX itself where that is installed."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import xpu_ops
from tests.support import assert_as_good, count_launches, in_float64
from xpu_ops import ipex

# By name: the number of layers, of further inputs, and the formula.
FUSIONS = {
    "LinearSilu": (1, 0, F.silu),
    "LinearGelu": (1, 0, F.gelu),
    "LinearNewGelu": (1, 0, lambda a: F.gelu(a, approximate="tanh")),
    "LinearRelu": (1, 0, F.relu),
    "LinearMul": (1, 1, torch.mul),
    "LinearSiluMul": (1, 1, lambda a, y: F.silu(a) * y),
    "LinearAdd": (1, 1, torch.add),
    "LinearAddAdd": (1, 2, lambda a, y, z: a + y + z),
    "Linear2SiluMul": (2, 0, lambda a, b: F.silu(a) * b),
}
each_fusion = pytest.mark.parametrize("name", FUSIONS)


def make(name, rows, device, dtype=torch.float32):
    count, others, _ = FUSIONS[name]
    layers = nn.ModuleList(nn.Linear(64, 96, bias=not index) for index in range(count)).to(device, dtype)
    return layers, [torch.randn(2, rows // 2, width).to(device, dtype) for width in (64, *[96] * others)]


def formula(name, layers, x, *others):
    return FUSIONS[name][2](*(layer(x) for layer in layers), *others)


@each_fusion
@pytest.mark.parametrize(("rows", "dtype"), [(2, torch.bfloat16), (8, torch.float32), (20, torch.float32)], ids=str)
def test_values_and_launches(name, rows, dtype, device):
    layers, inputs = make(name, rows, device, dtype)
    with torch.no_grad():
        with count_launches() as counts:
            result = getattr(ipex.llm.modules, name)(*layers)(*inputs)
        exact = formula(name, copy.deepcopy(layers).cpu().double(), *in_float64(inputs))
        assert_as_good(result, formula(name, layers, *inputs), exact)
    assert counts["matmul"] == (rows <= 8)


@each_fusion
def test_gradients(name, device):
    layers, inputs = make(name, 2, device)
    leaves, grad = [*(x.requires_grad_() for x in inputs), *layers.parameters()], torch.randn(2, 1, 96, device=device)
    results = getattr(ipex, name)(*layers)(*inputs), formula(name, layers, *inputs)
    torch.testing.assert_close(*(torch.autograd.grad(result, leaves, grad) for result in results))


@each_fusion
@pytest.mark.parametrize("case", ["hook", "low-bit", "autocast", "broadcast"])
def test_what_the_product_kernel_cannot_see(name, case, device):
    layers, (x, *others) = make(name, 2, device)
    if case == "low-bit":
        xpu_ops.quantize(layers)
    fusion = getattr(ipex, name)(*layers)
    if case == "hook":
        layers[-1].register_forward_hook(lambda module, inputs, output: output + 1)
    if case == "broadcast":
        others = [other[0, 0].half() for other in others]
    tolerance = {"rtol": 2e-2, "atol": 2e-2} if case == "autocast" else {}
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=case == "autocast"):
        torch.testing.assert_close(fusion(x, *others), formula(name, layers, x, *others), **tolerance)


def test_it_compiles_whole(device):
    layers, (x,) = make("Linear2SiluMul", 2, device)
    compiled = torch.compile(ipex.Linear2SiluMul(*layers), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), formula("Linear2SiluMul", layers, x))


def test_a_weight_is_no_layer():
    with pytest.raises(TypeError, match=r"ipex.LinearAdd: expected linear to be a module, got Tensor"):
        ipex.LinearAdd(torch.zeros(4, 4))


@each_fusion
@pytest.mark.parametrize(("rows", "dtype"), [(2, torch.bfloat16), (8, torch.float32), (20, torch.float32)], ids=str)
def test_against_ipex(name, rows, dtype):
    real = pytest.importorskip("intel_extension_for_pytorch").llm.modules
    layers, inputs = make(name, rows, "cpu", dtype)
    ours, theirs = getattr(ipex, name)(*layers), getattr(real, name)(*layers)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    with torch.no_grad():
        tolerance = {} if dtype == torch.float32 else {"rtol": 2e-2, "atol": 2e-2}
        torch.testing.assert_close(ours(*inputs), theirs(*inputs), **tolerance)
