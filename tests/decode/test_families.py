"""Each family, attention implementation and RoPE scaling decodes on the plan as stock does."""

import copy
import re

import pytest
import torch

import xpu_ops
from tests.decode.compare import (
    STEPS,
    assert_planned,
    assert_same_output,
    logits_along,
    model_calls,
    padded,
    pair,
    prompts_through,
    replays,
    run,
)
from tests.decode.models import is_plannable
from tests.hf.compare import rms_error
from tests.hf.tiny import LAYERS, tiny_model, tokens
from tests.support import name_of
from xpu_ops.hf.decoding import engine

needs_common_states = pytest.mark.skipif(not is_plannable("lfm2"), reason="its recurrent models have their own caches")
WINDOW = {"sliding_window": 5}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW,
    "qwen2": {**WINDOW, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {},
    "gemma": {},
    "gemma2": {**WINDOW, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOW,
    "phi3": {"partial_rotary_factor": 0.5},
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.0,
    },
    "olmo2": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "glm4": {},
}
LIMIT = {"original_max_position_embeddings": 14}
SCALINGS = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 3.0},
    "yarn": {"factor": 4.0, **LIMIT},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LIMIT},
    "longrope": {"factor": 4.0, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, **LIMIT},
}


@pytest.mark.parametrize("attention", ["default", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, attention, device):
    settings = FAMILIES[family] | ({"attn_implementation": "eager"} if attention == "eager" else {})
    stock, model = pair(family, device, **settings)
    assert xpu_ops.patch(model).decode
    assert_planned(stock, model, padded(device))
    assert_planned(stock, model, {"input_ids": tokens(1, 3, device)})


@pytest.mark.parametrize("activation", ["relu", "relu2", "gelu_new", "quick_gelu"])
def test_an_activation_that_no_matmul_knows(activation, device):
    assert_planned(*pair("llama", device, hidden_act=activation), padded(device))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "phi3"])
def test_with_a_gpus_kernels(family, device, mapping):
    assert_planned(*pair(family, device, **FAMILIES[family], attn_implementation="eager"), padded(device))


@pytest.mark.parametrize("kind", SCALINGS)
def test_rope_scaling(kind, device):
    """The sequence crosses the length at which the frequencies change. Twice, as dynamic scaling has a memory."""
    scaling = {"rope_type": kind, "rope_theta": 1e4, **SCALINGS[kind]}
    longest = 14 if kind == "dynamic" else 56
    stock, model = pair("llama", device, rope_scaling=scaling, max_position_embeddings=longest)
    got, _ = assert_planned(stock, model, padded(device))
    stop = got.sequences[0, -4].item()
    assert_planned(stock, model, {"input_ids": got.sequences[:1, :9]}, eos_token_id=stop)
    assert_planned(stock, model, {"input_ids": tokens(1, 15, device)})


@torch.inference_mode()
def test_longrope_in_a_model_that_was_made_in_inference_mode(device):
    test_rope_scaling("longrope", device)


def test_the_trial_step_leaves_no_trace_in_frequencies_that_are_written_in_place(device):
    stock, model = pair("llama", device)

    class Drifting(type(stock.model.rotary_emb)):
        def forward(self, x, position_ids):
            self.inv_freq.mul_(0.9)
            return super().forward(x, position_ids)

    for each in stock, model:
        each.model.rotary_emb = Drifting(each.config).to(device)
    assert_same_output(run(model, padded(device)), run(stock, padded(device)))
    assert "trial step" in xpu_ops.patch(model).decode.detail
    assert torch.equal(model.model.rotary_emb.inv_freq, stock.model.rotary_emb.inv_freq)


def test_phi3_drops_its_cache_where_its_frequencies_change(device):
    scaling = {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    stock, model = pair("phi3", device, rope_scaling=scaling, max_position_embeddings=56, **LIMIT)
    expected = run(stock, padded(device))
    with model_calls(model) as calls:
        got = run(model, padded(device))
    assert 2 <= len(calls) <= STEPS - 5  # some releases go on dropping it
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-3, atol=1e-3)


def test_odd_sizes(device, mapping):
    sizes = {"hidden_size": 75, "intermediate_size": 101, "num_attention_heads": 5, "num_key_value_heads": 1}
    assert_planned(*pair("llama", device, **sizes, head_dim=22, vocab_size=131), padded(device, rows=8))


def test_a_llama_layer_takes_at_most_six_launches_and_no_torch_op(device):
    _, model = pair("llama", device)
    inputs = {"input_ids": tokens(1, 5, device)}
    run(model, inputs)
    assert engine.lease(model, 1).plan.launches <= 6 * LAYERS + 2
    run(model, inputs)

    def heavy_ops(steps):
        with torch.profiler.profile() as profile:
            model.generate(**inputs, max_new_tokens=steps, do_sample=False)
        return sorted(event.name for event in profile.events() if re.match("aten::.*(linear|mm|attention)", event.name))

    with replays() as taken, prompts_through("forward"):
        assert heavy_ops(STEPS) == heavy_ops(2) != []
    assert len(taken) == STEPS
    with prompts_through("plan"):
        assert heavy_ops(STEPS) in ([], ["aten::bmm"])  # with which some releases make RoPE's angles


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "olmo2"])
def test_16_bits_are_as_close_to_fp32_as_stock(family, dtype, device):
    stock = tiny_model(family).to(device, dtype)
    exact, model = copy.deepcopy(stock).float(), copy.deepcopy(stock)
    xpu_ops.patch(model)
    text = tokens(4, 30, device)

    with replays() as taken:
        got, expected = (rms_error(logits_along(m, text, 4), logits_along(exact, text, 4)) for m in (model, stock))
    assert len(taken) >= 25 and got <= 1.05 * expected


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3"])
def test_low_bit_weights(family, bits, device):
    model = xpu_ops.quantize(pair(family, device, tie_word_embeddings=True)[1], bits)
    stock = xpu_ops.dequantize(copy.deepcopy(model))
    xpu_ops.unpatch(stock)
    for inputs in padded(device), {"input_ids": tokens(1, 3, device)}, padded(device):
        assert_planned(stock, model, inputs)


def test_matrices_of_different_forms_and_orders(device):
    """As in a Q4_K_M file, and a GPTQ one with `desc_act`."""
    model = pair("llama", device)[1]
    xpu_ops.quantize(model, 4, skip=["v_proj", "layers.0.mlp.up_proj", "layers.1.self_attn.k_proj"])
    for layer in model.model.layers:
        for linear in layer.self_attn.q_proj, layer.mlp.down_proj, layer.mlp.gate_proj:
            linear.matrix.order = torch.randperm(linear.in_features, device=device).int()
    stock = xpu_ops.dequantize(copy.deepcopy(model))
    xpu_ops.unpatch(stock)
    assert_planned(stock, model, padded(device))


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bloom", {}, "it adds a bias|the plan does not know its op"),
        pytest.param("bamba", {}, ".*(recurrent state|does not know its op)", marks=needs_common_states),
        ("llama", {"head_dim": 8}, "its heads have 8 features, outside 16 to 512"),
        ("llama", {"hidden_act": "mish"}, "the plan does not know its op aten::mish"),
    ],
)
def test_other_models_say_why_and_generate_as_before(family, settings, reason, device, caplog):
    stock, model = pair(family, device, **settings)
    report = xpu_ops.patch(model)
    assert not report.decode and f"decode     not on the plan: {report.decode.detail}" in str(report)
    assert re.match(reason, report.decode.detail)
    with caplog.at_level("INFO", "xpu_ops"), replays() as taken:
        assert torch.equal(run(model, padded(device)).sequences, run(stock, padded(device)).sequences)
    assert not taken and report.decode.detail in caplog.text
