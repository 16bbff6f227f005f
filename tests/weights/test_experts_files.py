"""Loading and saving models with experts."""

import copy
import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import xpu_ops
from tests.hf.tiny import tiny_model, tokens
from tests.weights.support import assert_same_state
from tests.weights.test_experts import experts_in, needs_fused_experts, random_stack
from tests.weights.writers import edit_tensors
from xpu_ops.hf.checkpoint import assembly
from xpu_ops.weights.experts import make_experts_low_bit

pytestmark = needs_fused_experts
# The name of one expert's layer in a file of low bits.
LAYERS = {
    "qwen3_moe": "mlp.experts.3.up_proj",
    "mixtral": "block_sparse_moe.experts.3.w3",
    "gpt_oss": "mlp.experts.3.gate_up_proj",
    "granitemoe": "block_sparse_moe.experts.3.gate_up_proj",  # whose stacks transformers renames
}


def names_in(folder):
    return load_file(folder / "model.safetensors").keys()


@pytest.mark.parametrize("family", LAYERS)
def test_it_quantises_while_it_loads_and_saves_the_same_bits(device, tmp_path, family):
    source = tiny_model(family).bfloat16()
    source.save_pretrained(tmp_path / "plain")
    with mock.patch.object(assembly, "_peek", wraps=assembly._peek) as read_at_once:
        model = xpu_ops.load(tmp_path / "plain", bits=4, device=device)
    assert max(call.args[0].size for call in read_at_once.call_args_list) < 32 * 64  # one expert's smallest layer
    plain = xpu_ops.load(tmp_path / "plain", device=device)
    assert_same_state(plain, source)
    plain.save_pretrained(tmp_path / "again")
    assert names_in(tmp_path / "again") == names_in(tmp_path / "plain")
    assert_same_state(model, xpu_ops.quantize(plain))

    model.save_pretrained(tmp_path / "low")
    assert f"model.layers.1.{LAYERS[family]}.weight_packed" in names_in(tmp_path / "low")
    loaded, ids = xpu_ops.load(tmp_path / "low", device=device), tokens(device=device)
    assert_same_state(loaded, model)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    loaded.save_pretrained(tmp_path / "twice", state_dict=model.state_dict())
    assert_same_state(xpu_ops.load(tmp_path / "twice", device=device), model)


def test_zeros_and_a_plain_layer_are_saved(device, tmp_path):
    model = xpu_ops.quantize(tiny_model("qwen3_moe"), skip="layers.1.mlp.experts")
    stack = random_stack(4, 64, 32, 4, "zeros")[0].float()
    stack.zeros[0] = 8  # as if this expert had none
    del experts_in(model)[0].down_stack
    make_experts_low_bit(experts_in(model)[0], "down_proj", stack)
    model.save_pretrained(tmp_path)
    assert_same_state(xpu_ops.load(tmp_path, device=device), model)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "qwen3_vl_moe"])
def test_transformers_reads_the_same_experts_or_refuses(tmp_path, family):
    pytest.importorskip("compressed_tensors")
    model = xpu_ops.quantize(tiny_model(family).bfloat16())
    model.save_pretrained(tmp_path)
    assert_same_state(xpu_ops.load(tmp_path, device="cpu"), model)
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"]
    assert sum(target.startswith("re:") for group in groups.values() for target in group["targets"]) == 2
    stock_class = getattr(transformers, type(model).__name__)
    if family in ("gpt_oss", "qwen3_vl_moe"):  # it has no names for their layers
        with pytest.raises((RuntimeError, IndexError), match=r"mismatched|dimension|shape|size"):
            stock_class.from_pretrained(tmp_path)(tokens())  # some releases notice only in the forward
        return
    for ours, theirs in zip(experts_in(model), experts_in(stock_class.from_pretrained(tmp_path)), strict=True):
        assert torch.equal(ours.gate_up_proj, theirs.gate_up_proj) and torch.equal(ours.down_proj, theirs.down_proj)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "the checkpoint lacks this tensor"),
        (lambda x: x[:16].clone(), r"the model's configuration gives it the shape \[32, 64\], but it has \[16, 64\]"),
        (lambda x: x.int(), "expected floating-point weights"),
    ],
)
def test_a_damaged_expert_is_named(device, tmp_path, change, message):
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    edit_tensors(tmp_path, {name: change})
    with pytest.raises(ValueError, match=f"{name}: {message}"):
        xpu_ops.load(tmp_path, bits=4, device=device)


def test_experts_follow_a_state_dict_into_floating_point_and_back(device):
    plain, ids = xpu_ops.quantize(tiny_model("gpt_oss").to(device), skip="experts"), tokens(device=device)
    low_bit = xpu_ops.quantize(copy.deepcopy(plain))
    model = copy.deepcopy(low_bit)
    for other in (plain, low_bit):
        model.load_state_dict(other.state_dict())
        assert_same_state(model, other)
        assert torch.equal(model(ids).logits, other(ids).logits)


def test_an_adapter_of_all_linear_layers_trains_and_loads(device, tmp_path):
    """For this family PEFT counts the experts among them."""
    peft = pytest.importorskip("peft")
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "base")
    model, ids = xpu_ops.load(tmp_path / "base", bits=4, device=device), tokens(device=device)
    model = peft.prepare_model_for_kbit_training(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear")).train()
    optimizer, losses = torch.optim.SGD([x for x in adapted.parameters() if x.requires_grad], lr=0.1), []
    for _ in range(2):
        (loss := adapted(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[1] < losses[0] and model.model.layers[0].mlp.experts.lora_B["default"].weight.any()
    adapted.eval().save_pretrained(tmp_path / "adapter")
    loaded = xpu_ops.load(tmp_path / "adapter", bits=4, device=device)
    torch.testing.assert_close(loaded(ids).logits, adapted(ids).logits)
    assert all(len(experts.stacks()) == 2 for experts in experts_in(loaded))
