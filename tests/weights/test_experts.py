"""Low-bit experts: the op, the module, and what a model with them can do."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from torch.nn import functional
from torch.nn.utils import parametrize

import xpu_ops
from tests.hf.tiny import tiny_model, tokens
from tests.weights.support import assert_same_state, each_other_form, random_matrix
from tests.weights.test_quantize import GREEDY, assert_close, left_out, stock_twin
from xpu_ops.hf.experts import is_experts, stacks_of
from xpu_ops.ops import experts as ops
from xpu_ops.runtime import devices
from xpu_ops.weights.form import LowBitStack

needs_fused_experts = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its experts are MLPs")
FAMILIES = {
    "qwen3_moe": {},
    "gpt_oss": {},  # transposed, interleaved and biased
    "mixtral": {},  # its routing weights are fp32
    "gemma4_text": {"enable_moe_block": True},
    "nemotron_h": {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 32},  # no gate
}


def random_stack(experts, rows, columns, bits, shift=None, **form):
    matrices, values = zip(
        *(random_matrix(rows, columns, bits, shift=shift, **form) for _ in range(experts)), strict=True
    )
    return LowBitStack.of(matrices, experts, rows), torch.stack(values)


def experts_in(model):
    return [module for module in model.modules() if is_experts(module)]


@pytest.fixture(params=["loop", "grouped"])
def path(request, device):
    """Bands are one tile high. torch's grouped matmul runs on every device, though on most it waits."""
    if request.param == "grouped" and not hasattr(functional, "grouped_mm"):
        pytest.skip("this torch has no grouped matmul")
    limits = {"_BAND_BYTES": 1, "piece_bytes": lambda _: 120_000}  # two small experts, and no large one
    with mock.patch.multiple(ops, _has_grouped_matmul=lambda *_: request.param == "grouped", **limits):
        yield request.param


@pytest.mark.parametrize(
    ("dtype", "bits", "shift", "rows", "has_bias"),
    [
        (torch.float32, 4, None, 296, True),
        (torch.bfloat16, 4, "zeros", 296, False),
        (torch.bfloat16, 8, None, 40, False),
        (torch.float16, 8, "offsets", 37, True),
    ],
)
def test_the_op_and_its_gradients(device, path, mapping, dtype, bits, shift, rows, has_bias):
    stack, values = random_stack(6, rows, 704, bits, shift)
    experts = torch.tensor([1] * 40 + [2] + [4] * 35 + [5] * 33)
    inputs = [torch.randn(109, 704).to(dtype), torch.randn(6, rows).to(dtype) * has_bias]
    grad, exact = torch.randn(109, rows).to(dtype), [x.double().requires_grad_() for x in inputs]
    expected = ((exact[0] @ values.mT) + exact[1][:, None])[experts, torch.arange(109)]
    x, bias = leaves = [x.to(device).requires_grad_() for x in inputs]
    y = ops.low_bit_experts(x, experts.to(device), *stack.to(device).planes, bias if has_bias else None, bits)
    ours = [y, *torch.autograd.grad(y, leaves[: 1 + has_bias], grad.to(device))]
    for got, want in zip(ours, [expected, *torch.autograd.grad(expected, exact, grad.double())], strict=False):
        assert got.dtype == dtype
        assert (got.cpu() - want).abs().max() <= 8 * torch.finfo(dtype).eps * want.abs().mean() + 1e-4


@each_other_form
def test_high_bits_and_tables(device, path, mapping, form):
    stack, values = random_stack(4, 136, 128, **form)
    experts, x = torch.tensor([0] * 12 + [2] + [3] * 9), torch.randn(22, 128, device=device, requires_grad=True)
    y = ops.low_bit_experts(x, experts.to(device), *stack.to(device).planes, None, stack.bits, stack.table)
    y.backward(y.detach())
    expected = values[experts] @ x.detach().cpu().double()[..., None]
    assert_close(y.cpu(), expected[..., 0].float())
    assert_close(x.grad.cpu(), (values[experts].mT @ expected)[..., 0].float())
    assert torch.equal(stack.part(2, slice(3, 9)).dequantize(torch.float32).cpu(), values[2, 3:9].float())


def test_only_chosen_experts_are_dequantised(device, mapping):
    stack, values = random_stack(4, 9, 96, 4)
    experts, band = torch.tensor([1, 1, 3], device=device), torch.full((4, 5, 96), 7.0, device=device)
    devices.launch("dequantize_experts", *stack.to(device).planes, experts, ops._starts(experts, 4), band, 4, None, 2)
    assert torch.equal(band[1::2].cpu(), values[1::2, 2:7].float()) and (band[::2] == 7).all()


@pytest.mark.parametrize("experts", [[-1, 0], [0, 3]])
def test_an_expert_out_of_range(device, path, experts):
    planes, x = random_stack(3, 8, 32, 4)[0].to(device).planes, torch.ones(2, 32, device=device).bfloat16()
    with pytest.raises(IndexError, match=rf"in \[0, 3\), got {sum(experts)}"):
        ops.low_bit_experts(x, torch.tensor(experts, device=device), *planes, None, 4).cpu()
        xpu_ops.embedding(torch.tensor([0], device=device), x)  # a GPU reports it at the next call
    assert ops.low_bit_experts(x, torch.tensor([0, 2], device=device), *planes, None, 4).isfinite().all()


def test_the_op_is_registered_and_checks_its_arguments(device):
    planes, experts = random_stack(3, 8, 32, 4)[0].to(device).planes, torch.tensor([0, 2], device=device)
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 32), (3, 8)))
    torch.library.opcheck(torch.ops.xpu_ops.low_bit_experts, (x, experts, *planes, bias, 4))
    assert ops.low_bit_experts(x[:0], experts[:0], *planes, bias, 4).shape == (0, 8)
    for name, arguments in {
        "x": (x[:, :16], experts, *planes, bias),
        "experts": (x, experts[:1], *planes, bias),
        "scales": (x, experts, planes[0], planes[1][:2], None, None, bias),
        "bias": (x, experts, *planes, bias[0]),
    }.items():
        with pytest.raises(ValueError, match=f"low_bit_experts: expected {name} of shape"):
            ops.low_bit_experts(*arguments, 4)


@needs_fused_experts
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_computes_and_trains_as_its_dequantized_weights_do(device, family):
    original, ids = tiny_model(family, **FAMILIES[family]).to(device), tokens(device=device)
    model = xpu_ops.quantize(copy.deepcopy(original), 8)
    twin = stock_twin(model)
    assert [type(module) for module in twin.modules()] == [type(module) for module in original.modules()]
    for (name, ours), (other, theirs) in zip(twin.named_parameters(), original.named_parameters(), strict=True):
        assert name == other and ours.is_contiguous() and (ours - theirs).norm() <= 0.01 * theirs.norm()
    for experts, stock in zip(experts_in(model), experts_in(twin), strict=True):
        assert type(experts).__name__ == type(stock).__name__ and len(experts.stacks()) == 2
        assert torch.equal(experts.down_proj, stock.down_proj)
        for low_bit, dense in zip(stacks_of(experts), stacks_of(stock), strict=True):
            weight = dense.weights.weight.mT if dense.is_transposed else dense.weights.weight
            assert (low_bit.weights.bits, low_bit.is_transposed, dense.weights.bits) == (8, False, 0)
            assert low_bit.weights.weight.shape == weight.shape and dense.is_transposed == (family == "gpt_oss")
            assert (low_bit.weights.bias is not None) == (dense.weights.bias is not None) == (family == "gpt_oss")
    outputs = [each(ids, labels=ids) for each in (model, twin)]
    assert_close(*(output.logits for output in outputs))
    for output in outputs:
        output.loss.backward()
    trained = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.numel()}
    assert_close(trained, {name: twin.get_parameter(name).grad for name in trained})
    assert torch.equal(model.generate(ids, **GREEDY), twin.generate(ids, **GREEDY))


@needs_fused_experts
def test_what_a_kernel_cannot_follow_has_no_stacks():
    def changed(change):
        experts = copy.deepcopy(block.experts)
        change(experts)
        return stacks_of(experts)

    block = tiny_model("qwen3_moe").model.layers[0].mlp
    assert stacks_of(block.experts)[1].weights.weight is block.experts.down_proj and stacks_of(block) is None
    own = type("Own", (type(block.experts),), {"forward": lambda self, x, *_: x})
    for change in (
        lambda experts: setattr(experts, "has_post_expert_norm", True),
        lambda experts: setattr(experts, "_is_expert_parallel", True),
        lambda experts: setattr(experts, "__class__", own),
        lambda experts: setattr(experts.down_proj, "data", experts.down_proj.mT.contiguous().mT),
        lambda experts: parametrize.register_parametrization(experts, "down_proj", torch.nn.Tanh()),
    ):
        assert changed(change) is None


@needs_fused_experts
def test_copies_casts_and_state(device):
    model, ids = xpu_ops.quantize(tiny_model("qwen3_moe").to(device)), tokens(device=device)
    assert "weights    patched 2 x Qwen3MoeExperts: 4 bits in groups of 32" in (report := str(xpu_ops.patch(model)))
    assert "patched 2 x Qwen3MoeExperts: packed silu" in report and all("gate" in name for name in left_out(model))
    other = tiny_model("qwen3_moe").to(device)
    other.model.layers[0].mlp.experts.down_proj.data.mul_(3)
    xpu_ops.quantize(other).load_state_dict(model.state_dict())
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).float()):
        assert_same_state(twin, model)
        assert torch.equal(twin(ids).logits, model(ids).logits)
    xpu_ops.unpatch(other)
    assert_close(pickle.loads(pickle.dumps(other))(ids).logits, model(ids).logits)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(ids).logits, model(ids).logits)
    assert "patched 2 x Qwen3MoeExperts: packed silu" in str(xpu_ops.patch(xpu_ops.dequantize(model), ops="glu"))
    experts = experts_in(other.bfloat16())[0]
    assert other(ids).logits.dtype == experts.down_proj.dtype == torch.bfloat16
    for change in (lambda: experts.down_proj.data.zero_(), lambda: setattr(experts, "down_proj", model.lm_head.weight)):
        with pytest.raises(RuntimeError, match=r"xpu_ops\.dequantize"):
            change()


@needs_fused_experts
def test_the_backward_keeps_no_weights_and_autocast_applies(device):
    experts = experts_in(xpu_ops.quantize(tiny_model("gpt_oss").to(device)))[0]
    x, chosen = torch.randn(3, 64, device=device, requires_grad=True), torch.tensor([[0, 1]] * 3, device=device)
    weights, kept = torch.rand(3, 2, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved) or saved, lambda saved: saved):
        y = experts(x, routing_weights=weights, router_indices=chosen)
    assert max(saved.numel() for saved in kept if saved.is_floating_point()) < 64 * 96
    with torch.autocast(device.type, torch.bfloat16):
        narrow = experts(x, chosen, weights)
    assert narrow.dtype == y.dtype and 0 < (narrow - y).norm() < 0.03 * y.norm()


@needs_fused_experts
def test_one_projection_may_stay_in_floating_point(device):
    model, ids = xpu_ops.quantize(tiny_model("gpt_oss", intermediate_size=48).to(device)), tokens(device=device)
    assert left_out(model)["model.layers.0.mlp.experts"] == "its rows of 48 weights are no multiple of 32"
    assert [stack.weights.bits for stack in stacks_of(experts_in(model)[0])] == [4, 0]
    assert_close(model(ids).logits, stock_twin(model)(ids).logits)


@needs_fused_experts
@pytest.mark.parametrize(
    ("family", "is_adapted_first"), [("qwen3_moe", False), ("qwen3_moe", True), ("gpt_oss", False)]
)
def test_lora_on_the_experts(device, family, is_adapted_first):
    peft = pytest.importorskip("peft")
    model, ids = tiny_model(family).to(device), tokens(device=device)
    targets = ["gate_up_proj", "down_proj"] if family == "qwen3_moe" else ["down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    adapted = xpu_ops.quantize(peft.get_peft_model(model if is_adapted_first else xpu_ops.quantize(model), config))
    twin, before = stock_twin(adapted), copy.deepcopy(adapted)
    for each in (adapted, twin):
        each(ids, labels=ids).loss.backward()
    ours, theirs = ([p.grad for p in each.parameters() if p.requires_grad] for each in (adapted, twin))
    assert len(ours) == 4 + 4 * len(targets) and all(grad.any() for grad in ours)
    assert_close(ours, theirs)
    assert torch.equal(adapted.generate(input_ids=ids, **GREEDY), twin.generate(input_ids=ids, **GREEDY))
    with adapted.disable_adapter(), twin.disable_adapter():
        assert_close(adapted(ids).logits, twin(ids).logits)
    assert_same_state(adapted, before)
    assert all(len(experts.stacks()) == 2 for experts in experts_in(adapted))
    with pytest.raises(RuntimeError, match=r"xpu_ops\.dequantize"):
        adapted.base_model.model.model.layers[0].mlp.experts.merge()
    assert_close(xpu_ops.dequantize(adapted).merge_and_unload()(ids).logits, twin(ids).logits)


@pytest.mark.parametrize(
    ("family", "gates"), [("qwen3_5_moe_text", {"in_proj_a", "in_proj_b"}), ("qwen3_next", {"in_proj_ba"})]
)
def test_a_recurrent_layers_gates_stay_in_floating_point(family, gates):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    reasons = left_out(xpu_ops.quantize(tiny_model(family)))
    assert {name.rpartition(".")[2] for name in reasons} == {*gates, "conv1d", "gate", "shared_expert_gate"}


def test_gemma_4s_second_table_is_low_bit():
    if "gemma4_text" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no gemma4_text")
    assert xpu_ops.quantize(tiny_model("gemma4_text")).model.embed_tokens_per_layer.matrix.bits == 8
