"""GGUF files that the gguf package writes, with tensors named by its own table."""

import math
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xpu_ops
from tests.hf.tiny import tiny_model
from tests.weights.gguf_writer import Kind, assert_computes_as, write
from tests.weights.support import assert_generates, assert_same_state, bits_of
from xpu_ops.weights.formats.gguf_file import read_header

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG = {"type": "longrope", "short_factor": [1.0 + n for n in range(6)], "long_factor": [2.0 + n for n in range(6)]}
NINE_HEADS = {"hidden_size": 288, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 32}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 4}


@pytest.mark.parametrize(
    ("family", "options", "settings"),
    [
        ("llama", NINE_HEADS | {"attention_bias": True}, {}),
        ("llama", {"tie_word_embeddings": True, "rope_theta": 5e5}, {"rope.freq_base": 5e5}),
        ("smollm3", {"num_hidden_layers": 4, "rope_theta": 1e4, "layer_types": None}, {}),
        (
            "granite",
            {
                "attention_multiplier": 0.1,
                "embedding_multiplier": 3.0,
                "residual_multiplier": 0.5,
                "logits_scaling": 2.0,
            },
            {"attention.scale": 0.1, "embedding_scale": 3.0, "residual_scale": 0.5, "logit_scale": 2.0},
        ),
        ("qwen2", {}, {}),
        (
            "qwen3",
            {"rope_scaling": YARN},
            {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64},
        ),
        ("olmo2", {}, {}),
        ("gemma", {}, {}),
        (
            "gemma2",
            GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
            {"attention.sliding_window": 4, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
        ),
        (
            "gemma3_text",
            GEMMA
            | {"num_hidden_layers": 6, "layer_types": None, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            {"attention.sliding_window": 4, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
        ),
        (
            "phi3",
            {"rope_scaling": LONG, "original_max_position_embeddings": 64, "partial_rotary_factor": 0.75},
            {"rope.dimension_count": 12, "rope.scaling.original_context_length": 64},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_architecture_computes_as_before_conversion(device, tmp_path, family, options, settings):
    meant = tiny_model(family, **options)
    tensors = {f"rope_factors_{kind}.weight": LONG[f"{kind}_factor"] for kind in ("long", "short") if family == "phi3"}
    file = write(tmp_path / "model.gguf", meant, family.removesuffix("_text"), Kind.Q4_0, settings, tensors)
    model = xpu_ops.load(file, device=device, dtype=torch.float32)
    assert set(bits_of(model).values()) == {4} and model.config.model_type == family
    assert (model.lm_head.matrix is model.model.embed_tokens.matrix) == meant.config.tie_word_embeddings
    assert_computes_as(model, meant)
    model.save_pretrained(tmp_path / "again")
    assert_same_state(again := xpu_ops.load(tmp_path / "again", device=device), model)
    assert_computes_as(again, meant)


@pytest.mark.parametrize(("length", "kind"), [(8192, "llama3"), (32, "longrope")])
def test_the_divisors_of_the_frequencies_apply(device, tmp_path, length, kind):
    scaling = LLAMA3 | {"rope_type": "llama3", "original_max_position_embeddings": length}
    meant = tiny_model("llama", rope_scaling=scaling, max_position_embeddings=2**17)
    divisors = 1e4 ** -(torch.arange(8) / 8) / meant.model.rotary_emb.inv_freq
    model = xpu_ops.load(
        write(tmp_path / "m.gguf", meant, "llama", tensors={"rope_freqs.weight": divisors}), device=device
    )
    assert model.model.rotary_emb.rope_type == kind
    torch.testing.assert_close(
        model.model.rotary_emb.inv_freq.cpu(), meant.model.rotary_emb.inv_freq, atol=0, rtol=1e-5
    )
    assert_computes_as(model, meant)


@pytest.mark.parametrize(("kind", "dtype"), [(Kind.F16, torch.float16), (Kind.BF16, torch.bfloat16)])
def test_a_plain_file_in_shards(device, tmp_path, kind, dtype):
    meant = tiny_model("llama")
    write(tmp_path / "m.gguf", meant, "llama", kind, split_max_tensors=8)
    model = xpu_ops.load(tmp_path, gguf_file="m-00001-of-00003.gguf", device=device)
    assert_same_state(model, meant.to(dtype))
    assert model.generation_config.eos_token_id == [2, 100]
    model = xpu_ops.load(tmp_path / "m-00002-of-00003.gguf", bits=4, device=device)
    assert_same_state(model, xpu_ops.quantize(meant.to(device)))
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no file m-00003-of-00003\.gguf"):
        xpu_ops.load(tmp_path / "m-00001-of-00003.gguf")
    with pytest.raises(FileNotFoundError, match="pass gguf_file, of m-00001"):
        xpu_ops.load(tmp_path)


def test_offsets_cannot_be_saved(device, tmp_path):
    model = xpu_ops.load(write(tmp_path / "m.gguf", tiny_model("llama"), "llama", Kind.Q4_1), device=device)
    assert model.dtype == torch.bfloat16
    assert_generates(model.float())
    with pytest.raises(ValueError, match=r"cannot hold model\.embed_tokens exactly: its groups have offsets"):
        model.save_pretrained(tmp_path / "again")
    assert not (tmp_path / "again").exists()


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "m.gguf", tiny_model("llama"), "llama", Kind.Q4_0).read_bytes()


def overwritten(content, after, skip, code, *values):
    at = content.index(after) + len(after) + skip
    return content[:at] + struct.pack(f"<{code}", *values) + content[at + struct.calcsize(f"<{code}") :]


UP = b"blk.1.ffn_up.weight"  # followed by its rank, two sizes, its type and its offset


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda x: x[:-40], r"output\.weight: .* is truncated"),
        (lambda x: x[:500], "the header runs past its end"),
        (lambda x: b"", "it is empty"),
        (lambda x: b"PK" + x[2:], "no GGUF file"),
        (lambda x: overwritten(x, b"GGUF", 0, "I", 1), "got version 1"),
        (lambda x: overwritten(x, b"GGUF", 4, "Q", 2**60), "at most 65536 tensors"),
        (lambda x: overwritten(x, b"ggml.tokens", 8, "Q", 2**40), "items in tokenizer.ggml.tokens"),
        (lambda x: overwritten(x, UP, 4, "QQ", 2**40, 2**40), r"ffn_up\.weight: .* is truncated"),
        (lambda x: overwritten(x, UP, 4, "QQ", 96, 64), r"up_proj\.weight: .* \[96, 64\], but it has \[64, 96\]"),
        (lambda x: overwritten(x, UP, 4, "Q", 48), r"ffn_up\.weight: .* no whole blocks of Q4_0"),
        (lambda x: overwritten(x, UP, 20, "I", 99), r"ffn_up\.weight: its type 99 is not supported"),
        (lambda x: overwritten(x, UP, 20, "I", 8), "overlaps the tensor before it"),
        (lambda x: x[:-18] + struct.pack("<e", math.nan) + x[-16:], r"output\.weight: its scales hold NaN"),
        (lambda x: x.replace(UP, b"blk.1.ssm_in.weight"), r"ssm_in\.weight: a llama model has no such tensor"),
        (lambda x: x.replace(UP, b"blk.7.ffn_up.weight"), r"layers\.7\.mlp\.up_proj\.weight: .* no such tensor"),
        (lambda x: x.replace(b"llama", b"mamba"), r"general\.architecture: expected one of .* got 'mamba'"),
        (lambda x: x.replace(b"block_count", b"block_kount"), r"llama\.block_count: expected a positive int, got None"),
        (lambda x: overwritten(x, b"block_count", 4, "I", 10**9), "1000000000 layers"),
    ],
)
def test_damage_is_named(sound, tmp_path, damage, cause):
    (tmp_path / "m.gguf").write_bytes(damage(sound))
    with pytest.raises(ValueError, match=f"load: .*{cause}"):
        xpu_ops.load(tmp_path / "m.gguf")


@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_header_is_refused_or_stays_inside_its_file(sound, tmp_path, changes):
    content = bytearray(sound)
    for at, value in changes:
        content[at] = value
    (tmp_path / "m.gguf").write_bytes(content)
    try:
        header = read_header(tmp_path / "m.gguf")
    except ValueError as error:
        assert str(error).startswith("load: ")
    else:
        assert all(place.start + place.bytes <= len(content) for place in header.tensors.values())
