"""The settings, the oddities and the damage of GGUF headers. llama.cpp runs each file that loads here."""

import copy
import math
import re
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xpu_ops
from tests.hf.tiny import tiny_model, tokens
from tests.weights.gguf_writer import Kind, assert_computes_as, finish, gguf, write
from tests.weights.support import assert_same_state
from xpu_ops.hf.checkpoint import assembly
from xpu_ops.hf.checkpoint.matrices import find_matrices
from xpu_ops.weights.formats import gguf_blocks
from xpu_ops.weights.formats.gguf_file import read_header

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 4}
GRANITE_4 = {
    "attention.head_count_kv": [2, 2],
    "attention.scale": 1.0,
    "rope.scaling.finetuned": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 96,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 256,
}
IDLE = {
    "vocab_size": 7,
    "attention.causal": True,
    "attention.clamp_kqv": 0.0,
    "attention.sliding_window": 4,
    "attention.layer_norm_epsilon": 0.1,
    "expert_weights_scale": 1.0,
    "feed_forward_length": [96, 96],
    "rope.scaling.type": "none",
    "rope.scaling.factor": 8.0,
    "vision.block_count": 3,
    "/qwen2.attention.causal": False,
    "/tokenizer.ggml.bos_token_id": 10**6,
    "/tokenizer.ggml.padding_token_id": -1,
}
SLIDING_FIRST = ["sliding_attention", "full_attention"]
CASES = {
    "yarn_attn_factor": (
        "qwen3",
        "qwen3",
        {"rope_scaling": YARN},
        YARN_KEYS | {"rope.scaling.yarn_attn_factor": 0.878},
    ),
    "attn_factor": (
        "qwen3",
        "qwen3",
        {"rope_scaling": YARN | {"attention_factor": 0.5 * (1 + 0.1 * math.log(4))}},
        YARN_KEYS | {"rope.scaling.attn_factor": 0.5},
    ),
    "yarn_truncate": (
        "qwen3",
        "qwen3",
        {"rope_scaling": YARN | {"truncate": False}},
        YARN_KEYS | {"rope.scaling.yarn_truncate": False},
    ),
    "granite_4": ("granite", "granite", {}, GRANITE_4),
    "olmo3": (
        "olmo3",
        "olmo2",
        {"sliding_window": 4, "layer_types": SLIDING_FIRST, "rope_scaling": YARN, "rope_theta": 5e5},
        YARN_KEYS
        | {"attention.sliding_window": 4, "attention.sliding_window_pattern": [True, False], "rope.freq_base": 5e5},
    ),
    "gemma2_without_caps": ("gemma2", "gemma2", GEMMA, {"attention.sliding_window": 4}),
    "gemma3_with_a_period_and_a_cap": (
        "gemma3_text",
        "gemma3",
        GEMMA | {"layer_types": SLIDING_FIRST},
        {"attention.sliding_window": 4, "attention.sliding_window_pattern": 2, "attn_logit_softcapping": 0.5},
    ),
    "gemma3_with_ollamas_names": (
        "gemma3_text",
        "gemma3",
        GEMMA | {"layer_types": SLIDING_FIRST, "rope_theta": 3e2, "rope_local_base_freq": 2e1},
        {"attention.sliding_window": 4, "attention.sliding_window_pattern": 2, "rope.freq_base": 0.0}
        | {"rope.global.freq_base": 3e2, "rope.local.freq_base": 2e1},
    ),
    "smollm3_with_a_pattern": (
        "smollm3",
        "smollm3",
        {"no_rope_layers": [0, 1], "rope_theta": 1e4},
        {"attention.rope_pattern": [False, True]},
    ),
    "idle_settings": ("llama", "llama", {}, IDLE),
}


def load(file, device):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "xpu_ops.load")
        return xpu_ops.load(file, device=device, dtype=torch.float32)


@pytest.mark.parametrize("case", CASES)
def test_settings(device, tmp_path, case):
    family, architecture, options, settings = CASES[case]
    meant = tiny_model(family, **copy.deepcopy(options))  # a configuration writes into its dicts
    assert_computes_as(load(write(tmp_path / "m.gguf", meant, architecture, Kind.Q8_0, settings), device), meant)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_merged_queries_keys_and_values(device, tmp_path, family):
    meant = tiny_model(family, **{"attention_bias": True} if family == "llama" else {})
    meant.model.layers[0].self_attn.k_proj.bias.data.normal_()
    file = write(tmp_path / "m.gguf", meant, family, Kind.Q4_0, merges=True)
    assert {"blk.0.attn_qkv.weight", "blk.0.attn_qkv.bias"} < read_header(file).tensors.keys()
    assert_computes_as(load(file, device), meant)


def test_phi3_with_split_queries_keys_and_values(device, tmp_path):
    meant, tensors = tiny_model("phi3"), {}
    for number, layer in enumerate(meant.model.layers):
        parts = layer.self_attn.qkv_proj.weight.data.split([64, 32, 32])
        tensors |= {f"blk.{number}.attn_{name}.weight": part for name, part in zip("qkv", parts, strict=True)}
        tensors[f"blk.{number}.attn_qkv.weight"] = None
    assert_computes_as(load(write(tmp_path / "m.gguf", meant, "phi3", tensors=tensors), device), meant)


def test_some_biases_and_a_norm_with_two_axes(device, tmp_path):
    meant = tiny_model("llama", attention_bias=True)
    meant.model.layers[1].self_attn.v_proj.bias.data.normal_()
    tensors = {f"blk.{layer}.attn_{name}.bias": None for layer in (0, 1) for name in ("q", "k", "output")}
    tensors |= {"blk.0.attn_v.bias": None, "output_norm.weight": meant.model.norm.weight.data[None]}
    assert_computes_as(load(write(tmp_path / "m.gguf", meant, "llama", tensors=tensors), device), meant)


def test_linear_scaling_beside_divisors(device, tmp_path):
    meant = tiny_model("llama", rope_scaling={"rope_type": "linear", "factor": 6.0})
    file = write(
        tmp_path / "m.gguf", meant, "llama", Kind.F32, {"rope.scaling.factor": 3.0}, {"rope_freqs.weight": [2] * 8}
    )
    assert_computes_as(load(file, device), meant)


def test_a_float16_gemma_whose_residual_passes_float16(device, tmp_path):
    meant = tiny_model("gemma3_text", **GEMMA, layer_types=SLIDING_FIRST)
    meant.model.layers[0].post_feedforward_layernorm.weight.data.fill_(5e4)
    settings = {"attention.sliding_window": 4, "attention.sliding_window_pattern": 2}
    file, ids = write(tmp_path / "m.gguf", meant, "gemma3", Kind.F16, settings), tokens(1, 9)
    got = xpu_ops.load(file, device=device)(ids.to(device)).logits
    torch.testing.assert_close(got.float().cpu(), meant(ids).logits, atol=0.15, rtol=0)
    assert not xpu_ops.load(file, device=device, dtype=torch.float16)(ids.to(device)).logits.isfinite().all()


@pytest.fixture(scope="module")
def llama():
    return tiny_model("llama")


def assert_refused(file, cause):
    """In one line, and before the model is built or a tensor is read."""
    with (
        mock.patch.object(gguf_blocks.GgufTensor, "stored", unreadable(gguf_blocks.GgufTensor.stored)),
        mock.patch.object(assembly, "_placeholders", side_effect=AssertionError),
        pytest.raises(ValueError, match=f"^load: .*{cause}") as caught,
    ):
        xpu_ops.load(file)
    assert len(str(caught.value).splitlines()) == 1


def unreadable(stored):
    def instead(*arguments):
        own = stored(*arguments)
        return type(own)(own.shape, own.dtype, mock.Mock(side_effect=AssertionError), own.bits)

    return instead


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.causal", False),
        ("attention.clamp_kqv", 8.0),
        ("attention.max_alibi_bias", 8.0),
        ("attention.value_length", 8),
        ("attention.head_count_kv", [2, 1]),
        ("attention.head_count_kv", 3),
        ("attention.rope_pattern", [True, False]),
        ("attention.from_next_year", 2),
        ("rope.scaling.type", "dynamic"),
        ("rope.scaling.attn_factor", 2.0),
        ("rope.dimension_count", 8),
        ("rope.freq_base", math.nan),
        ("final_logit_softcapping", 30.0),
        ("hidden_activation", "gelu"),
        ("expert_count", 8),
        ("nextn_predict_layers", 2),
        ("/prism.hadamard.version", 1),
    ],
)
def test_a_setting_that_would_change_the_results_is_refused_by_name(llama, tmp_path, key, value):
    name = key[1:] if key.startswith("/") else f"llama.{key}"
    assert_refused(write(tmp_path / "m.gguf", llama, "llama", settings={key: value}), f"{re.escape(name)}: ")


def test_a_setting_of_no_known_kind_is_named_in_a_warning(llama, device, tmp_path):
    with pytest.warns(UserWarning, match=r"ignored: \['llama\.mood'\]"):
        model = xpu_ops.load(write(tmp_path / "m.gguf", llama, "llama", settings={"mood": 3}), device=device)
    assert_computes_as(model, llama)


@pytest.mark.parametrize(
    ("architecture", "kind", "cause"),
    [
        ("clip", None, "a vision or audio projector"),
        ("clip", "mmproj", "projector"),
        ("llama", "adapter", "an adapter"),
    ],
)
def test_a_file_that_goes_beside_a_model_says_so(tmp_path, architecture, kind, cause):
    writer = gguf.GGUFWriter(tmp_path / "mmproj.gguf", architecture)
    if kind:
        writer.add_type(kind)
    writer.add_tensor("v.patch_embd.weight", np.ones((4, 3, 2, 2), np.float32))
    finish(writer)
    assert_refused(tmp_path / "mmproj.gguf", f"mmproj.gguf: it is .*{cause}.*pass the GGUF file of the model")


def test_shards(llama, device, tmp_path):
    write(tmp_path / "m.gguf", llama, "llama", split_max_tensors=12, small_first_shard=True)
    first, second, third = sorted(tmp_path.iterdir())
    assert_same_state(xpu_ops.load(third, device=device), llama)
    sound = third.read_bytes()
    third.write_bytes(sound[:-100])
    assert_refused(first, r"00003-of-00003\.gguf is truncated")
    third.write_bytes(second.read_bytes())
    assert_refused(first, r"00003-of-00003\.gguf: expected split\.no to be 2, got 1")
    third.write_bytes(sound.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"))
    assert_refused(first, r"blk\.0\.ffn_up\.weight: .* both hold it")
    write(
        tmp_path / "n.gguf",
        llama,
        "llama",
        tensors={"output.weight": None},
        split_max_tensors=12,
        small_first_shard=True,
    )
    (tmp_path / "n-00003-of-00003.gguf").replace(third)
    assert_refused(first, "expected 21 tensors, but the shards hold 20")
    assert_refused(first.rename(tmp_path / "renamed.gguf"), "it is one of 3 shards")


def test_a_whole_file_with_a_shards_name(llama, device, tmp_path):
    file = write(tmp_path / "m-00001-of-00002.gguf", llama, "llama", settings={"/split.count": 0})
    assert_same_state(xpu_ops.load(file, device=device), llama)


def test_a_missing_tensor(llama, tmp_path):
    file = write(tmp_path / "m.gguf", llama, "llama", tensors={"blk.1.ffn_norm.weight": None})
    assert_refused(file, r"layers\.1\.post_attention_layernorm\.weight: the checkpoint lacks this tensor")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "m.gguf", tiny_model("llama"), "llama", Kind.Q4_0).read_bytes()


def test_a_name_with_a_line_break(sound, tmp_path):
    (tmp_path / "m.gguf").write_bytes(sound.replace(b"blk.1.ffn_up", b"blk.1\nffn_up"))
    assert_refused(tmp_path / "m.gguf", r"blk\.1\\nffn_up")


@given(st.floats(0, 0.999), st.booleans())
def test_a_file_that_is_cut_anywhere(sound, tmp_path, share, is_in_header):
    (tmp_path / "m.gguf").write_bytes(sound[: 4 + int(share * (2500 if is_in_header else len(sound)))])
    assert_refused(tmp_path / "m.gguf", "is truncated")


def test_a_type_that_became_a_smaller_one_is_refused(tmp_path):
    path, name = write(tmp_path / "m.gguf", tiny_model("llama"), "llama", Kind.Q8_0, {}), b"blk.0.attn_norm.weight"
    content = bytearray(path.read_bytes())
    content[content.index(name) + len(name) + 12] = Kind.F16  # after its rank and its one dimension
    path.write_bytes(content)
    with pytest.raises(ValueError, match="leaves a gap after the tensor before it"):
        xpu_ops.load(path)


def test_floats_go_to_the_device_without_a_whole_copy_on_the_host(tmp_path):
    path = write(tmp_path / "m.gguf", tiny_model("llama"), "llama", Kind.F16, {})
    stored = read_header(path).tensors["token_embd.weight"].stored()
    matrix = find_matrices(tiny_model("llama").bfloat16())[0]
    with mock.patch.object(gguf_blocks, "read_whole", return_value=torch.zeros(2 * stored.size).byte()) as streamed:
        assembly.fill(matrix, stored, None, torch.device("meta"))
    streamed.assert_called_once()
