"""GGUF files of the families with experts or recurrent layers."""

import copy
import functools

import numpy as np
import pytest
import torch

import xpu_ops
from tests.decode.compare import assert_planned
from tests.decode.models import MODELS, driven, is_plannable
from tests.hf.tiny import tiny_model, tokens
from tests.weights.gguf_writer import Kind, assert_computes_as, write
from tests.weights.support import assert_same_state, bits_of, stock_twin
from xpu_ops.weights.form import LowBitStack
from xpu_ops.weights.formats.gguf_file import read_header

needs_5 = pytest.mark.skipif(not is_plannable("qwen3_5"), reason="transformers 4 lacks these families, or their form")


def experts(total, used, width=None):
    return {"expert_count": total, "expert_used_count": used, "expert_feed_forward_length": width}


DELTA = {
    "full_attention_interval": 2,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 128,
}
GEMMA = {
    "attention.key_length": 32,
    "attention.key_length_swa": 16,
    "attention.sliding_window": 5,
    "attention.sliding_window_pattern": [True, False],
    "final_logit_softcapping": 2.0,
    "rope.freq_base": 1e6,
}
K_AS_V = GEMMA | {"attention.head_count_kv": [2, 1]}
E4B = {
    "attention.sliding_window_pattern": [True, False] * 2,
    "attention.shared_kv_layers": 2,
    "embedding_length_per_layer_input": 32,
    "feed_forward_length": [96, 96, 192, 192],
}
OSS = {"rope.freq_base": 15e4, "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "attention.sliding_window": 5}
GRANITE = {"residual_scale": 0.4, "embedding_scale": 3.0, "logit_scale": 2.0, "attention.scale": 1.0} | experts(4, 2)
LFM2 = {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3, "rope.freq_base": 1e6}
FILES = {
    "qwen3_5": ("qwen35", DELTA),
    "qwen3_5_moe": ("qwen35moe", DELTA | experts(8, 3, 32) | {"expert_shared_feed_forward_length": 32}),
    "qwen3_moe": ("qwen3moe", experts(8, 3, 32) | {"expert_gating_func": 1}),
    "gpt_oss": ("gpt-oss", OSS | experts(8, 3, 96) | {"rope.scaling.original_context_length": 4096}),
    "gemma4_12b": ("gemma4", K_AS_V),
    "gemma4_26b": ("gemma4", K_AS_V | experts(4, 2, 32)),
    "gemma4_e4b": ("gemma4", GEMMA | E4B),
    "lfm2": ("lfm2", LFM2 | {"feed_forward_length": 64}),
    "lfm2_moe": ("lfm2moe", LFM2 | experts(4, 2, 32) | {"leading_dense_block_count": 1, "expert_gating_func": 2}),
    "granitemoe": ("granitemoe", GRANITE),
    "granitemoeshared": ("granitemoe", GRANITE | {"expert_shared_feed_forward_length": 96}),
}
TINY = MODELS | {"lfm2_moe": ("lfm2_moe", {}), "granitemoeshared": ("granitemoeshared", MODELS["granitemoe"][1])}


@functools.cache
def built(name, **options):
    model = driven(tiny_model(TINY[name][0], **TINY[name][1] | options))
    model.generation_config.eos_token_id = None
    return model


def written(folder, name, kind=Kind.Q4_0, settings=None, tensors=None, options=None, **others):
    """Returns the file, and the model that it means."""
    meant, (architecture, own) = copy.deepcopy(built(name, **options or {})), FILES[name]
    if architecture == "gemma4":
        tensors = {"rope_freqs.weight": [1] * 4 + [1e30] * 12} | (tensors or {})
    return write(folder / "m.gguf", meant, architecture, kind, own | (settings or {}), tensors, **others), meant


def loaded(file, device):
    model = xpu_ops.load(file, device=device, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return model


def assert_decodes_as(model, meant):
    assert_planned(meant.to(model.device), model, {"input_ids": tokens(1, 9, model.device)}, max_new_tokens=4)


def stacks_of(model):
    return [module for module in model.modules() if isinstance(module, LowBitStack)]


@needs_5
@pytest.mark.parametrize("name", FILES)
def test_a_family_decodes_on_the_plan_as_before_conversion(device, tmp_path, name):
    file, meant = written(tmp_path, name)
    model = loaded(file, device)
    assert set(bits_of(model).values()) == {4}
    assert len(stacks_of(model)) == sum(x.dim() == 3 for key, x in meant.named_parameters() if "experts" in key)
    assert_computes_as(model, meant)
    assert_decodes_as(model, meant)


@needs_5
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "gemma4_e4b", "granitemoe", "lfm2"])
def test_merged_projections(device, tmp_path, name):
    file, meant = written(tmp_path, name, merges=True)
    assert any("attn_qkv" in tensor for tensor in read_header(file).tensors)
    assert_computes_as(loaded(file, device), meant)


@needs_5
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss"])
def test_a_plain_file_loads_and_is_quantised(device, tmp_path, name):
    file, meant = written(tmp_path, name, Kind.F32)
    assert_computes_as(xpu_ops.load(file, device=device), meant)
    model = xpu_ops.load(file, bits=4, device=device)
    assert len(stacks_of(model)) == 4
    assert_computes_as(model, stock_twin(xpu_ops.quantize(meant.to(device))).cpu())


@needs_5
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "gemma4_26b", "granitemoe"])
def test_it_is_saved_as_any_model_is(device, tmp_path, name):
    model = loaded(written(tmp_path, name)[0], device)
    model.save_pretrained(tmp_path / "again")
    assert_same_state(xpu_ops.load(tmp_path / "again", device=device), model)


@needs_5
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "granitemoeshared"])
def test_each_projection_may_have_a_type_of_its_own(device, tmp_path, name):
    kinds = {
        "ffn_up_exps": Kind.Q8_0,
        "ffn_down_exps": Kind.Q5_1,
        "ffn_up_shexp": Kind.Q5_0,
        "ffn_down_shexp": Kind.F16,
    }
    file, meant = written(tmp_path, name, kinds=kinds | {"ffn_gate_inp": Kind.Q8_0, "ssm_alpha": Kind.F32})
    model = loaded(file, device)
    assert len(stacks_of(model)) == 4
    assert_decodes_as(model, meant)


@needs_5
def test_gpt_oss_keeps_its_experts_in_mxfp4(device, tmp_path):
    kinds = {f"ffn_{part}_exps": Kind.MXFP4 for part in ("gate", "up", "down")}
    file, meant = written(tmp_path, "gpt_oss", Kind.Q8_0, kinds=kinds)
    model = loaded(file, device)
    assert [(stack.bits, stack.table is not None) for stack in stacks_of(model)] == [(4, True)] * 4
    assert_decodes_as(model, meant)


@needs_5
@pytest.mark.parametrize(("kind", "size"), [(Kind.Q5_1, 32), (Kind.Q8_0, 64), (Kind.Q4_0, 16)])
def test_value_heads_are_put_in_order_once_unless_they_share_scales(device, tmp_path, kind, size):
    options, settings = {"linear_value_head_dim": size}, {"ssm.inner_size": 4 * size}
    file, meant = written(tmp_path, "qwen3_5", kind, settings, options=options)
    model = loaded(file, device)
    assert (model.model.layers[0].linear_attn.out_proj.matrix.order is None) == (size >= 32)
    assert_decodes_as(model, meant)


@needs_5
def test_the_blocks_that_predict_further_tokens_are_left(device, tmp_path):
    settings = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]}
    tensors = {"blk.2.nextn.enorm.weight": np.ones(64), "blk.2.attn_q.weight": np.ones((256, 64))}
    file, meant = written(tmp_path, "qwen3_5", Kind.Q4_0, settings | {"full_attention_interval": 4}, tensors)
    assert_computes_as(loaded(file, device), meant)


@needs_5
def test_gemma_4_with_unused_keys_and_without_a_layers_scale(device, tmp_path):
    unused = {"blk.2.attn_k.weight": np.ones((32, 64)), "blk.2.attn_k_norm.weight": np.ones(16)}
    file, meant = written(tmp_path, "gemma4_e4b", tensors=unused | {"blk.1.layer_output_scale.weight": None})
    meant.model.layers[1].layer_scalar.fill_(1)
    assert_computes_as(loaded(file, device), meant)


@needs_5
def test_a_factor_for_each_matrix_applies(device, tmp_path):
    factors = 2.0 ** torch.arange(-4, 4)
    tensors = {"blk.0.ffn_up_exps.scale": factors, "blk.1.attn_v.scale": [0.5], "blk.1.attn_v.input_scale": [7]}
    file, meant = written(tmp_path, "qwen3_moe", Kind.Q4_1, tensors=tensors)
    meant.model.layers[0].mlp.experts.gate_up_proj.data[:, 32:] *= factors[:, None, None]
    meant.model.layers[1].self_attn.v_proj.weight.data *= 0.5
    assert_computes_as(loaded(file, device), meant)


@needs_5
@pytest.mark.parametrize(
    ("name", "settings", "tensors", "cause"),
    [
        ("qwen3_moe", {"expert_used_count": 9}, {}, r"qwen3moe\.expert_used_count: expected at most 8"),
        ("qwen3_moe", {"expert_group_count": 2}, {}, r"qwen3moe\.expert_group_count: 2 would change the results"),
        ("qwen3_moe", {"expert_weights_scale": 2.5}, {}, r"expert_weights_scale: 2\.5 would change the results"),
        ("qwen3_moe", {}, {"blk.1.ffn_up_exps.weight": None}, r"blk\.1\.ffn_up_exps\.weight: .* lacks this tensor"),
        ("qwen3_moe", {}, {"blk.1.ffn_up_exps.weight": np.ones((32, 64))}, "expected a stack of matrices"),
        ("qwen3_moe", {}, {"blk.1.ffn_gate_up_exps.weight": np.ones((8, 64, 64))}, "both it and its parts"),
        ("qwen3_moe", {"expert_count": 16}, {}, r"the shape \[16, "),
        ("qwen3_moe", {"expert_gating_func": 2}, {}, r"expert_gating_func: 2 would change the results"),
        ("qwen3_moe", {}, {"blk.1.attn_v.scale": [1e9]}, r"attn_v\.scale: .* not finite in torch\.float16"),
        ("qwen3_moe", {}, {"blk.1.ffn_up_exps.scale": [1, 2]}, r"up_exps\.scale: expected a factor for each matrix"),
        ("qwen3_5", {"ssm.time_step_rank": 3}, {}, r"ssm\.time_step_rank: expected a multiple"),
        ("qwen3_5", {}, {"blk.0.ssm_a": np.ones(4)}, r"ssm_a: expected negative numbers"),
        ("qwen3_5", {}, {"blk.0.ssm_beta_alpha.weight": np.ones((7, 64))}, r"ssm_beta_alpha\.weight: its 7 rows"),
        ("gemma4_12b", {}, {"rope_freqs.weight": [1, 2] * 8}, r"rope_freqs\.weight: expected ones"),
        ("gemma4_12b", {"attention.sliding_window_pattern": [True]}, {}, "a count for each of 2 layers"),
        ("gemma4_e4b", {"attention.shared_kv_layers": 3}, {}, r"shared_kv_layers: it leaves no layer"),
        ("lfm2", {"attention.sliding_window": 8}, {}, r"lfm2\.attention\.sliding_window: .* not supported"),
        ("lfm2_moe", {"expert_gating_func": 1}, {}, r"expert_gating_func: only 2 is supported"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, name, settings, tensors, cause):
    with pytest.raises(ValueError, match=f"^load: .*{cause}"):
        xpu_ops.load(written(tmp_path, name, Kind.Q4_0, settings, tensors)[0])


def test_lfm2_loads_on_any_transformers(device, tmp_path):
    file, meant = written(tmp_path, "lfm2")
    assert_computes_as(loaded(file, device), meant)


def test_experts_need_transformers_5(tmp_path, monkeypatch):
    file = write(tmp_path / "m.gguf", tiny_model("granite"), "granite", settings=experts(4, 2) | OSS)
    file.write_bytes(file.read_bytes().replace(b"granite", b"gpt-oss"))
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(ValueError, match=r"gpt-oss needs a later transformers than 4\.57\.1"):
        xpu_ops.load(file)
