"""The `...ForConditionalGeneration` classes that many language models ship as."""

import copy

import pytest
import torch
import transformers

import xpu_ops
from tests.hf.tiny import _randomize, tiny_config, tiny_model, tokens
from tests.weights.support import assert_generates, assert_same_state, low_bit_layers
from tests.weights.test_quantize import assert_close, stock_twin

IMAGE = 127  # the token
_POSITIONS = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
_QWEN = (
    {"image_token_id": IMAGE, "vision_config": {"out_hidden_size": 64, "patch_size": 4, "num_position_embeddings": 16}},
    {"pixel_values": (16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])},
)
_PIXTRAL = {"image_token_index": IMAGE, "vision_config": {"patch_size": 4, "image_size": 16}}
_PICTURE = {"pixel_values": (1, 3, 16, 16), "image_sizes": torch.tensor([[16, 16]])}
# The settings, and the inputs for an image that takes four tokens. A tuple is the shape of random values.
WRAPPERS = {
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "gemma4": (
        {
            "image_token_id": IMAGE,
            "text_config": {"enable_moe_block": True},
            "vision_config": {"patch_size": 8, "pooling_kernel_size": 2, "position_embedding_size": 8, "head_dim": 16}
            | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
            | {"num_attention_heads": 4, "num_key_value_heads": 4},
        },
        {"pixel_values": (1, 16, 192), "image_position_ids": _POSITIONS},
    ),
    "gemma4_unified": (
        {
            "image_token_id": IMAGE,
            "vision_config": {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 64, "output_proj_dims": 64},
        },
        {"pixel_values": (1, 4, 192), "image_position_ids": _POSITIONS[:, :4]},
    ),
    "gemma3": (
        {"image_token_index": IMAGE, "mm_tokens_per_image": 4, "vision_config": {"patch_size": 4, "image_size": 16}},
        {"pixel_values": (1, 3, 16, 16)},
    ),
    "mistral3": (_PIXTRAL, _PICTURE),
    "ministral3": (_PIXTRAL, _PICTURE),
}


def tiny_wrapper(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    config = tiny_config("mistral3" if family == "ministral3" else family, **WRAPPERS[family][0])
    if family == "ministral3":
        config.text_config = tiny_config(family)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    _randomize(model)
    return model


def with_an_image(family, device):
    ids = tokens(1)
    ids[0, 2:6] = IMAGE
    inputs = {name: torch.rand(x) if isinstance(x, tuple) else x for name, x in WRAPPERS[family][1].items()}
    inputs |= {"input_ids": ids} | ({"mm_token_type_ids": (ids == IMAGE).int()} if "qwen" in family else {})
    return {name: x.to(device) for name, x in inputs.items()}


@pytest.mark.parametrize("family", WRAPPERS)
@torch.no_grad()
def test_a_wrapper_quantises_loads_and_still_sees(device, tmp_path, family):
    source, inputs, ids = tiny_wrapper(family).to(device), with_an_image(family, device), tokens(device=device)
    source.save_pretrained(tmp_path / "plain")
    quantized = xpu_ops.quantize(copy.deepcopy(source), 8)
    logits, stock = quantized(**inputs).logits, source(**inputs).logits
    assert_close(logits, stock_twin(quantized)(**inputs).logits)
    assert (logits - stock).norm() < 0.2 * stock.norm()
    assert not torch.allclose(logits, quantized(**with_an_image(family, device)).logits, atol=1e-4)
    assert_generates(quantized)

    seeing = xpu_ops.load(tmp_path / "plain", bits=8, device=device, vision=True)
    assert_same_state(seeing, quantized)
    seeing.save_pretrained(tmp_path / "low")
    for vision in (False, True):
        assert torch.equal(xpu_ops.load(tmp_path / "low", device=device, vision=vision)(**inputs).logits, logits)

    default = xpu_ops.load(tmp_path / "plain", bits=8, device=device)
    assert type(default).__name__.endswith("ForCausalLM" if "qwen" in family else "ForConditionalGeneration")
    assert len(low_bit_layers(default)) > 10
    assert_close(default(ids).logits, quantized(ids).logits)


def test_a_model_without_a_tower_has_no_vision(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="a llama model has no vision tower: drop vision"):
        xpu_ops.load(tmp_path, vision=True)
