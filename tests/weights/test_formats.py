"""GPTQ, AWQ, AutoRound and compressed-tensors checkpoints, good and bad, and saving."""

import json

import pytest
import torch

import xpu_ops
from tests.hf.tiny import tiny_model, tokens
from tests.weights import writers
from tests.weights.support import assert_generates, assert_same_state, bits_of, low_bit_layers
from tests.weights.writers import compressed_settings, edit_config, edit_tensors, write_packed

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}


def gptqmodel(*arguments):
    """It takes a one from each field of a word in one subtraction."""
    tensors, ones = writers.gptq_v2(*arguments), {4: 0x11111111, 8: 0x01010101}[arguments[-1]]
    return tensors | {"qzeros": tensors["qzeros"] - ones}


BY_GPTQMODEL = GPTQ | {"meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}, "rotation": None}
FORMATS = {
    "gptq": (writers.gptq, GPTQ, {}),
    "gptq symmetric": (writers.gptq, GPTQ | {"sym": True}, {"is_symmetric": True}),
    "gptq desc_act": (writers.gptq, GPTQ | {"desc_act": True}, {"is_ordered": True}),
    "gptq 8 bits by channel": (writers.gptq, GPTQ | {"bits": 8, "group_size": -1}, {"bits": 8, "group": None}),
    "gptq v2": (writers.gptq_v2, GPTQ | {"checkpoint_format": "gptq_v2"}, {}),
    "gptqmodel": (gptqmodel, BY_GPTQMODEL, {}),
    "gptqmodel 8 bits": (gptqmodel, BY_GPTQMODEL | {"bits": 8}, {"bits": 8}),
    "awq": (writers.awq, AWQ, {}),
    "auto-round": (writers.gptq_v2, AUTO_ROUND | {"packing_format": "auto_round"}, {}),
    "auto-round gptq": (writers.gptq, AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, {}),
    "auto-round awq": (writers.awq, AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, {}),
    "compressed": (writers.compressed, compressed_settings(4), {"is_symmetric": True}),
    "compressed zeros": (writers.compressed, compressed_settings(8, symmetric=False), {"bits": 8}),
    "compressed ordered": (writers.compressed, compressed_settings(4, actorder="group"), {"is_ordered": True}),
}
UP = "model.layers.1.mlp.up_proj"


def write(folder, name, family="qwen2"):
    layout, settings, options = FORMATS[name]
    model = tiny_model(family)
    write_packed(folder, model, layout, settings, **options)
    return model


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_loads_exactly_and_saves_exactly_or_not_at_all(device, tmp_path, name):
    meant, options = write(tmp_path, name).to(device), FORMATS[name][2]
    model = xpu_ops.load(tmp_path, device=device, dtype=torch.float32)
    assert list(bits_of(model).values()) == [options.get("bits", 4)] * 14
    for key, layer in low_bit_layers(model).items():
        assert torch.equal(layer.matrix.dequantize(), meant.get_submodule(key).weight), key
        assert (layer.matrix.zeros is None) == options.get("is_symmetric", False)
        assert (layer.matrix.order is not None) == options.get("is_ordered", False)
    ids = tokens(device=device)
    torch.testing.assert_close(model(ids).logits, meant(ids).logits, atol=1e-4, rtol=1e-4)
    assert_generates(model)
    if options.get("is_ordered"):
        with pytest.raises(ValueError, match=r"cannot hold model\.layers\.0\.self_attn\.q_proj exactly"):
            model.save_pretrained(tmp_path / "again")
        assert not (tmp_path / "again").exists()
    else:
        model.save_pretrained(tmp_path / "again")
        assert_same_state(xpu_ops.load(tmp_path / "again", device=device), model)


@pytest.mark.parametrize(("family", "is_tied", "bits"), [("llama", False, 8), ("gemma2", True, 4), ("gemma3", True, 4)])
def test_what_we_quantize_comes_back_bit_for_bit(device, tmp_path, family, is_tied, bits):
    model = xpu_ops.quantize(tiny_model(family, tie_word_embeddings=is_tied).to(device), bits, skip="k_proj")
    model.generation_config.max_new_tokens = 7
    xpu_ops.unpatch(model)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert settings["quant_method"] == "compressed-tensors" and not hasattr(model.config, "quantization_config")
    again = xpu_ops.load(tmp_path, device=device, bits=bits)
    assert_same_state(again, model)
    assert (again.lm_head.matrix is again.get_input_embeddings().matrix) == is_tied
    assert again.generation_config.max_new_tokens == 7
    with pytest.raises(ValueError, match=f"has {bits} bits already"):
        xpu_ops.load(tmp_path, bits=12 - bits)
    xpu_ops.dequantize(again).save_pretrained(tmp_path / "plain")
    assert_same_state(type(model).from_pretrained(tmp_path / "plain"), again)


def test_settings_in_a_file_of_their_own(device, tmp_path):
    meant = write(tmp_path, "awq")
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(ValueError, match=r"qweight: it is packed, but config\.json has no quantization_config"):
        xpu_ops.load(tmp_path)
    (tmp_path / "quant_config.json").write_text('\ufeff{"w_bit": 4,\r\n"q_group_size": 32}', encoding="utf-8")
    model = xpu_ops.load(tmp_path, device=device, dtype=torch.float32)
    assert torch.equal(model.get_submodule(UP).matrix.dequantize().cpu(), meant.get_submodule(UP).weight)


def test_v1_with_the_zeros_of_v2_is_refused(tmp_path):
    write_packed(tmp_path, tiny_model("llama"), writers.gptq_v2, GPTQ | {"sym": True}, is_symmetric=True)
    with pytest.raises(ValueError, match=r"qzeros: .* as 7, but these are 8.*gptq_v2"):
        xpu_ops.load(tmp_path)


def test_float32_scales_are_rounded_with_a_warning(device, tmp_path):
    meant = write(tmp_path, "compressed")
    edit_tensors(tmp_path, {f"{UP}.weight_scale": lambda scales: scales.float() * 1.0001})
    with pytest.warns(UserWarning, match="float32 scales are rounded"):
        model = xpu_ops.load(tmp_path, device=device, dtype=torch.float32)
    weight = model.get_submodule(UP).matrix.dequantize().cpu()
    torch.testing.assert_close(weight, meant.get_submodule(UP).weight * 1.0001, atol=0, rtol=2**-11)


@pytest.mark.parametrize(
    ("name", "key", "change", "cause"),
    [
        ("gptq", "scales", None, "lacks this tensor"),
        ("gptq", "scales", lambda x: x[:, :-1], r"expected the shape \[any, 96\], got \[2, 95\]"),
        ("gptq", "scales", lambda x: x / 0, "NaN or infinity"),
        ("gptq", "qzeros", lambda x: x[:, :-1], r"expected the shape \[2, 12\]"),
        ("gptq", "qweight", lambda x: x.float(), "expected torch.int32, got torch.float32"),
        ("gptq", "g_idx", lambda x: x * 5, "each of the groups 0 to 1"),
        ("gptq desc_act", "g_idx", None, "lacks this tensor"),
        ("awq", "qzeros", lambda x: x[:1], r"expected the shape \[2, 12\]"),
        ("compressed", "weight_packed", lambda x: x[:, :-1], "fits no scheme"),
        ("compressed", "weight_shape", lambda x: -x, "positive sizes"),
        ("compressed", "weight_scale", lambda x: x[:, :1], "fit no scheme's group_size"),
        ("compressed zeros", "weight_zero_point", None, "lacks this tensor"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, key, change, cause):
    write(tmp_path, name)
    edit_tensors(tmp_path, {f"{UP}.{key}": change})
    with pytest.raises(ValueError, match=f"load: {UP}.{key}: .*{cause}"):
        xpu_ops.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (GPTQ | {"bits": 3}, "expected 4 or 8 bits, got 3"),
        (GPTQ | {"group_size": 48}, "groups of 48 do not make up"),
        (GPTQ | {"checkpoint_format": "marlin"}, "got 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "the rotation 'hadamard' is not supported"),
        (AWQ | {"rotation": "random"}, "the rotation 'random' is not supported"),
        (AWQ | {"version": "gemv"}, "got 'gemv'"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "got 'mx_fp'"),
        (AUTO_ROUND | {"act_bits": 8}, "activations of 8 bits"),
        (compressed_settings(4, type="float"), "got 'float'"),
        (compressed_settings(4) | {"transform_config": {"a": 1}}, "transform_config is not supported"),
        ({"quant_method": "bitsandbytes"}, "got 'bitsandbytes'"),
    ],
)
def test_a_variant_that_we_lack_is_named(tmp_path, settings, cause):
    write_packed(tmp_path, tiny_model("llama"), writers.gptq, settings)
    with pytest.raises(ValueError, match=cause):
        xpu_ops.load(tmp_path)


def test_a_layer_with_code_of_its_own_is_refused(tmp_path):
    write_packed(tmp_path, tiny_model("falcon", tie_word_embeddings=False), writers.gptq, GPTQ)
    with pytest.raises(ValueError, match="it is low-bit, but a falcon model has no linear layer for it"):
        xpu_ops.load(tmp_path)
