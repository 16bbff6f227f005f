"""Checkpoints that other tools write, against the weights that their own libraries decode; and the reverse.

The extra `test` brings the libraries. An export takes ten seconds, so some variants are `slow`.
"""

import copy
import functools
import shutil

import pytest
import torch
from torch import nn

import xpu_ops
from tests.hf.tiny import tiny_model, tokens
from tests.support import run_python
from tests.weights.support import assert_generates, assert_holds_gguf, low_bit_layers
from tests.weights.test_experts import experts_in, needs_fused_experts

transformers = pytest.importorskip("transformers")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 32}
EXPORT = """
import sys
from auto_round import AutoRound

source, target, scheme, is_symmetric, kind = sys.argv[1:]
options = {} if "GGUF" in scheme else {"sym": is_symmetric == "True"}
AutoRound(source, scheme=scheme, iters=0, disable_opt_rtn=True, **options).quantize_and_save(target, format=kind)
"""


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """llama.cpp's converter takes only tokenizers that it knows."""
    pytest.importorskip("auto_round")
    folder = tmp_path_factory.mktemp("plain")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    tiny_model("llama", **SIZES, vocab_size=len(tokenizer), tie_word_embeddings=True).bfloat16().save_pretrained(folder)
    yield folder
    shutil.rmtree(folder)


def by_its_library(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_same_layers(ours, theirs, tolerance=0.0):
    """A layer's weights are its answer to the identity."""
    layers = low_bit_layers(ours)
    assert len(layers) >= 14
    theirs(tokens())  # compressed-tensors unpacks on the first call
    for name, layer in layers.items():
        other = theirs.get_submodule(name)
        if isinstance(layer, nn.Embedding):
            expected = other(torch.arange(layer.num_embeddings))
        else:
            expected = other(torch.eye(layer.in_features, dtype=theirs.dtype)).T
        got = layer.matrix.dequantize(expected.dtype).cpu()
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=0, msg=lambda text, name=name: f"{name}: {text}")


def assert_holds_awq(model, folder):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from safetensors.torch import load_file

    tensors, layers = load_file(folder / "model.safetensors"), low_bit_layers(model)
    assert len(layers) == 14
    for name, layer in layers.items():
        expected = dequantize_gemm(*(tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales")), 4, 128)
        assert torch.equal(layer.matrix.dequantize(expected.dtype).cpu(), expected.T), name


@pytest.mark.hub
@pytest.mark.parametrize(
    ("kind", "scheme", "is_symmetric"),
    [
        ("auto_gptq", "W4A16", True),
        slow("auto_gptq", "W8A16", True),
        ("auto_awq", "W4A16", False),
        slow("auto_round", "W4A16", True),
        ("auto_round", "W4A16", False),
        slow("llm_compressor", "W4A16", True),
    ],
)
def test_what_auto_round_writes(device, plain, tmp_path, kind, scheme, is_symmetric):
    run_python(EXPORT, plain, tmp_path, scheme, is_symmetric, kind)
    (folder,) = (path.parent for path in tmp_path.rglob("config.json"))
    model = xpu_ops.load(folder, device=device)
    assert_generates(model)
    if kind == "auto_awq":  # auto-round has no layer for it on a CPU
        assert_holds_awq(model, folder)
        return
    if kind == "llm_compressor":
        pytest.importorskip("compressed_tensors")
        theirs = by_its_library(folder)
    else:
        theirs = by_its_library(folder, quantization_config=transformers.AutoRoundConfig(backend="torch"))
    assert_same_layers(model, theirs, torch.finfo(torch.bfloat16).eps)  # it rounds to fp16 first


@pytest.mark.slow
@pytest.mark.hub
@needs_fused_experts
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("qwen3_moe", kind) for kind in ("auto_gptq", "auto_awq", "auto_round", "llm_compressor")),
        ("qwen3_5_moe_text", "auto_round"),
        ("gpt_oss", "auto_awq"),
        ("granitemoe", "auto_gptq"),
    ],
)
def test_experts_that_auto_round_writes(device, plain, tmp_path, family, kind):
    """Rounding to 4 bits moves a matrix by a tenth. A row in the wrong place would move it by far more."""
    source = tiny_model(family).bfloat16()
    source.save_pretrained(tmp_path / "plain")
    transformers.AutoTokenizer.from_pretrained(plain).save_pretrained(tmp_path / "plain")
    script = EXPORT.replace("iters=0", "iters=0, group_size=32")
    run_python(script, tmp_path / "plain", tmp_path / "low", "W4A16", kind != "auto_awq", kind)
    (folder,) = (path.parent for path in (tmp_path / "low").rglob("config.json"))
    model = xpu_ops.load(folder, device=device, dtype="float32")
    assert xpu_ops.patch(model).decode
    for ours, theirs in zip(experts_in(model), experts_in(source), strict=True):
        assert len(ours.stacks()) == 2
        for key, expected in theirs.named_parameters():
            assert (getattr(ours, key).cpu() - expected).norm() <= 0.1 * expected.norm(), key
    assert_generates(model)


@pytest.mark.hub
@pytest.mark.parametrize("kind", [slow("Q4_0"), "Q4_K_M", slow("Q5_K_M")])
def test_gguf_that_auto_round_writes(device, plain, tmp_path, kind):
    run_python(EXPORT, plain, tmp_path, f"GGUF:{kind}", True, f"gguf:{kind.lower()}")
    (file,) = tmp_path.rglob("*.gguf")
    model = xpu_ops.load(file, device=device, dtype=torch.float32)
    assert_holds_gguf(model, by_its_library(file.parent, gguf_file=file.name, dtype=torch.float32))
    assert_generates(model)


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": False},
        {"num_bits": 8, "strategy": "channel", "symmetric": False},
        {"num_bits": 8, "strategy": "group", "group_size": 32, "symmetric": True},
    ],
)
def test_what_compressed_tensors_writes(device, tmp_path, weights):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    source = tiny_model("llama", **SIZES).bfloat16()
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    library.apply_quantization_config(source, library.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in source.modules():
        if hasattr(layer, "weight_scale"):
            grouped = layer.weight.data.unflatten(1, (layer.weight_scale.shape[1], -1))
            scale, zero = calculate_qparams(grouped.amin(2), grouped.amax(2), layer.quantization_scheme.weights)
            layer.weight_scale.data.copy_(scale)
            layer.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(source, quantization_format="pack-quantized")
    compressor.compress_model(source)
    source.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    model = xpu_ops.load(tmp_path, device=device)
    assert_same_layers(model, by_its_library(tmp_path))
    assert_generates(model)
    model.save_pretrained(tmp_path / "again")
    assert_same_layers(model, by_its_library(tmp_path / "again"))


@pytest.mark.parametrize(
    ("family", "is_tied", "bits", "dtype"),
    [("llama", False, 4, torch.bfloat16), ("llama", True, 8, torch.float16), ("gemma2", True, 4, torch.float32)],
)
def test_compressed_tensors_reads_what_we_save(tmp_path, family, is_tied, bits, dtype):
    pytest.importorskip("compressed_tensors")
    tiny_model(family, tie_word_embeddings=is_tied).save_pretrained(tmp_path / "plain")
    model = xpu_ops.load(tmp_path / "plain", bits=bits, device="cpu", dtype=dtype)
    model.save_pretrained(tmp_path)
    theirs, twin = by_its_library(tmp_path, dtype=dtype), xpu_ops.dequantize(copy.deepcopy(model))
    xpu_ops.unpatch(twin)
    assert torch.equal(theirs(tokens()).logits, twin(tokens()).logits)
    for name, layer in low_bit_layers(model).items():
        assert torch.equal(theirs.get_submodule(name).weight, layer.matrix.dequantize()), name
