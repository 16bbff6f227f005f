"""Models with experts, recurrent layers, shared KV caches, LayerNorms and vision towers decode on the plan."""

import copy
from unittest import mock

import pytest
import torch
import transformers

import xpu_ops
from tests.decode.compare import (
    assert_planned,
    assert_same_cache,
    assert_same_output,
    cache_of,
    logits_along,
    model_calls,
    next_turn,
    padded,
    run,
)
from tests.decode.models import driven, each_model, shared_twins, stock_model, twins
from tests.decode.test_callers_code import as_option, assert_as_stock, own_cache
from tests.decode.test_generate import Collector
from tests.hf.tiny import tokens
from tests.support import name_of, poisoned
from tests.weights.support import low_bit_layers
from tests.weights.test_quantize import stock_twin
from tests.weights.test_wrappers import tiny_wrapper, with_an_image
from xpu_ops.decode import state
from xpu_ops.hf.decoding import engine, program, seams
from xpu_ops.hf.decoding.loop import MAX_BATCH

STEPS = 7


def assert_turn_planned(models, inputs, caches, **options):
    """Goes on from a cache for each model."""
    name, options = seams.cache_parameter(models[0]), {"max_new_tokens": STEPS, **options}
    expected = run(models[0], {**inputs, name: caches[0]}, **options)
    with model_calls(models[1]) as calls:
        got = run(models[1], {**inputs, name: caches[1]}, **options)
    assert_same_output(got, expected)
    assert len(calls) == 1 and cache_of(got) is caches[1]
    return got


def new_caches(models):
    return [transformers.DynamicCache(config=model.config) for model in models]


@each_model
def test_turns_of_a_padded_chat(name, device, either_pace):
    """The second has padding in the middle, and the third adds only the last token. The states move in each."""
    models, inputs = shared_twins(name, device), padded(device)
    caches = new_caches(models)
    with mock.patch.object(state, "_LEAST_GROWTH", 3):
        for more in padded(device, length=7), None, None:
            inputs = next_turn(inputs, assert_turn_planned(models, inputs, caches), more)


@each_model
def test_a_prompt_of_one_token_reads_nothing_of_the_last_call(name, device):
    models = shared_twins(name, device)
    run(models[1], padded(device), max_new_tokens=3)
    with poisoned():
        assert_planned(*models, {"input_ids": tokens(3, 1, device)}, max_new_tokens=STEPS)


@each_model
@pytest.mark.parametrize("stop", [1, 2], ids=["odd", "even"])
def test_a_stop_in_mid_run_leaves_the_state_at_the_last_token(name, stop, device, either_pace):
    models, inputs = shared_twins(name, device), padded(device)
    caches = new_caches(models)
    criterion = transformers.MaxLengthCriteria(10 + stop)
    options = {"stopping_criteria": [lambda ids, scores, **_: criterion(ids, scores)]}
    if stop == 2:  # which the host tells from the tokens alone
        options = {"do_sample": True, "temperature": 9.0}
        options["eos_token_id"] = run(models[0], inputs, max_new_tokens=3, **options).sequences[:, -1].tolist()
    got = assert_turn_planned(models, inputs, caches, **options)
    assert got.sequences.shape[1] == 10 + stop
    assert_turn_planned(models, next_turn(inputs, got), caches, max_new_tokens=2)


@each_model
def test_an_exception_in_a_streamer_leaves_the_cache_as_stock_does(name, device, either_pace):
    models = shared_twins(name, device)
    caches = new_caches(models)
    for model, cache in zip(models, caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            run(
                model, {**padded(device), seams.cache_parameter(model): cache}, streamer=Collector(4, KeyboardInterrupt)
            )
    assert engine.last_call(models[1])
    assert_same_cache(*caches[::-1])


@pytest.mark.parametrize("role", ["processor", "criterion", "streamer"])
def test_the_callers_code_sees_the_recurrent_state_of_each_token(role, device, either_pace):
    models = shared_twins("qwen3_5", device)
    seen = {model: [] for model in models}

    def options(model):
        (cache,) = (given := own_cache(model)).values()
        return given | as_option(role, lambda: cache.get_seq_length() and seen[model].append(copy.deepcopy(cache)))

    assert_as_stock(models, padded(device), options)
    for theirs, ours in zip(*seen.values(), strict=True):
        assert_same_cache(ours, theirs)


@pytest.mark.parametrize(
    ("role", "is_in_place"), [("processor", True), ("criterion", True), ("streamer", False), ("streamer", True)]
)
@pytest.mark.parametrize("kind", ["conv_states", "recurrent_states"])
def test_a_change_to_a_recurrent_state_takes_effect(kind, role, is_in_place, device, either_pace):
    def options(model):
        (cache,) = (given := own_cache(model)).values()

        def change():
            if cache.get_seq_length() in (11, 14):
                states = getattr(cache.layers[0], kind)
                states[0] = states[0].mul_(-1) if is_in_place else -states[0]

        return given | as_option(role, change)

    assert_as_stock(shared_twins("qwen3_5", device), padded(device), options)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "gemma4_26b", "gemma4_e4b", "lfm2"])
def test_with_a_gpus_kernels(name, device, mapping):
    assert_planned(*twins(name, device), padded(device, 2), max_new_tokens=3)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_e4b", "ungated"])
def test_eager_attention(name, device):
    models = twins(name, device)
    for model in models:
        model.set_attn_implementation("eager")
    assert_planned(*models, padded(device), max_new_tokens=STEPS)


def test_gpt_oss_reaches_its_clamps(device):
    experts = stock_model("gpt_oss", device).model.layers[0].mlp.experts
    for bias in experts.gate_up_proj_bias[:, ::2], experts.gate_up_proj_bias[:, 1::2]:
        assert bias.min() < -experts.limit and bias.max() > experts.limit


def median_error(model, exact, text):
    """Of the tokens' errors. Rounding may change a token's choice of experts, which would rule a mean."""
    return torch.linalg.vector_norm(logits_along(model, text, 4).float() - exact, dim=-1).median()


@each_model
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_16_bits_are_as_close_to_fp32_as_stock(name, dtype, device):
    stock, text = stock_model(name, device, dtype), tokens(4, 16, device)
    with torch.no_grad():
        exact = copy.deepcopy(stock).float()(text).logits[:, 3:-1].transpose(0, 1)
    xpu_ops.patch(model := copy.deepcopy(stock))
    with model_calls(model) as calls:
        error = median_error(model, exact, text)
    assert len(calls) == 1, engine.last_call(model)
    assert error <= 1.2 * median_error(stock, exact, text)


@each_model
@pytest.mark.parametrize("bits", [4, 8])
def test_low_bit_weights(name, bits, device):
    model = xpu_ops.quantize(stock_model(name, device), bits)
    assert low_bit_layers(model) and not any("experts" in key and x.dim() == 3 for key, x in model.named_parameters())
    assert_planned(stock_twin(model), model, padded(device, 1 if bits == 4 else 3), max_new_tokens=STEPS)


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_moe", "gpt_oss"])
def test_a_layer_takes_at_most_nine_launches_and_no_row_program(name, bits, device):
    model = stock_model(name, device, torch.bfloat16)
    xpu_ops.patch(model if bits == 16 else xpu_ops.quantize(model, bits))
    traced = program.trace(model)
    assert "row_program" not in [step.entry for step in traced.fused.steps]
    assert engine.lease(model, 1).plan.launches <= traced.launches <= 9 * model.config.num_hidden_layers + 2


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "mistral3"])
def test_a_wrapper_after_a_prompt_with_images(family, device, either_pace):
    """In Qwen an image takes fewer positions than tokens. The second sequence is padded, so the shifts differ."""
    stock = driven(tiny_wrapper(family)).to(device)
    stock.generation_config.eos_token_id = None
    xpu_ops.patch(model := copy.deepcopy(stock))
    first, second = (with_an_image(family, device) for _ in range(2))
    inputs = {name: torch.cat([x, second[name]]) for name, x in first.items()}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    inputs["attention_mask"][1, 0] = inputs["input_ids"][1, 0] = 0
    options = {"suppress_tokens": [127]}
    caches = new_caches([stock, model])
    got = assert_turn_planned((stock, model), inputs, caches, **options)
    assert_turn_planned((stock, model), next_turn(inputs, got, padded(device, 2, 4)), caches, **options)
    assert_planned(stock, model, padded(device, 2), max_new_tokens=3, **options)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_wrappers_calls_do_not_count_as_changes(family, device):
    """Qwen keeps each prompt's shift of the positions in an attribute."""
    stock = tiny_wrapper(family).to(device)
    xpu_ops.patch(model := copy.deepcopy(stock))
    options = {"max_new_tokens": 3, "suppress_tokens": [127], "eos_token_id": None}
    image, text = with_an_image(family, device), {"input_ids": tokens(1, 5, device)}
    assert_planned(stock, model, image, **options, **as_option("criterion", lambda: None))
    with mock.patch.object(engine, "trace", side_effect=AssertionError):
        for inputs in text, image, image:
            assert_planned(stock, model, inputs, **options)


@each_model
def test_the_largest_batch_and_the_same_plan_again(name, device):
    models = shared_twins(name, device)
    assert_planned(*models, padded(device, MAX_BATCH), max_new_tokens=3)
    with mock.patch.object(engine, "trace", side_effect=AssertionError):
        assert_planned(*models, padded(device, MAX_BATCH), max_new_tokens=3, do_sample=True)
