"""A plan is a cache: it notices each change to its model, and other calls pass it by."""

import copy
import gc
import io
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import xpu_ops
from tests.decode.compare import assert_planned, assert_same_output, padded, pair, replays, run
from tests.hf.tiny import tiny_model, tokens
from xpu_ops.hf.decoding import engine


@pytest.fixture
def models(device):
    """The patched one has a plan already."""
    stock, model = pair("llama", device)
    run(model, padded(device))
    return stock, model


def assert_passes_by(stock, model, inputs, reason, caplog, trials=0, **options):
    with caplog.at_level("INFO", "xpu_ops"), replays() as taken:
        got, expected = (run(each, inputs, **options) for each in (model, stock))
    assert torch.equal(got.sequences, expected.sequences) and len(taken) == trials
    torch.testing.assert_close(got.logits, expected.logits, rtol=0.05, atol=0.05)
    assert f"LlamaForCausalLM decodes without the plan: {reason}" in caplog.text


def test_the_report_and_the_choice_of_ops(device):
    model = tiny_model("llama").to(device)
    stock_class = type(model)
    assert xpu_ops.patch(model, ops=["rope"]).decode is None and type(model) is stock_class
    stock = tiny_model("llama").to(device)
    assert xpu_ops.patch(model, ops="decode").decode
    assert_planned(stock, model, padded(device))
    report = xpu_ops.patch(model)
    assert report.decode and "  decode     on the plan: at most 14 launches a token" in str(report)
    assert "decode" in report.ops and "decode" not in {entry.op for entry in report.patched + report.skipped}
    assert "no transformers `generate`" in xpu_ops.patch(model.model).decode.detail
    run(model, padded(device))
    xpu_ops.unpatch(model)
    with replays() as taken:
        run(model, padded(device))
    assert type(model) is stock_class and not taken and model not in engine._engines


def scale_in_place(model):
    model.model.layers[0].mlp.down_proj.weight.data.mul_(2)


def move_a_weight(model):
    weight = model.model.layers[1].self_attn.o_proj.weight
    weight.data = weight.data * 2


def replace_a_parameter(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.flip(0))


def add_a_bias(model):
    model.lm_head.bias = nn.Parameter(torch.arange(128.0, device=model.device) / 30)


def change_a_setting(model):
    model.model.layers[0].self_attn.scaling = 1.5
    model.model.norm.variance_epsilon = 0.5


def change_the_frequencies(model):
    model.model.rotary_emb.inv_freq.mul_(0.3)


def drop_a_layer(model):
    model.config.num_hidden_layers = 1


def swap_layers(model):
    layers = model.model.layers
    layers[0].mlp, layers[1].mlp = layers[1].mlp, layers[0].mlp


def through_another_dtype(model):
    model.bfloat16().float()


def grow_the_vocabulary(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(150, mean_resizing=False)


def ask_for_hidden_states_once(model):
    model(tokens(device=model.device), output_hidden_states=True)


CHANGES = [
    *(scale_in_place, move_a_weight, replace_a_parameter, add_a_bias, change_a_setting, change_the_frequencies),
    *(drop_a_layer, swap_layers, through_another_dtype, grow_the_vocabulary, ask_for_hidden_states_once),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_on_the_plan(change, models, device):
    for each in models:
        change(each)
    assert_planned(*models, padded(device))


def test_a_scale_that_the_plan_holds_by_value(device):
    stock, model = pair("gemma3_text", device)
    run(model, padded(device))
    for change in lambda scale: scale.fill_(0.5), lambda scale: scale.data.mul_(2):
        for each in stock, model:
            change(each.model.embed_tokens.embed_scale)
        assert_planned(stock, model, padded(device))


def test_a_scale_that_is_one_of_several_or_no_buffer(device):
    stock, model = pair("llama", device)
    layer = type(stock.model.layers[0])
    forward = layer.forward

    def scaled(self, x, *args, **kwargs):
        return forward(self, x * self.several[1] * float(self.plain), *args, **kwargs)

    layers = [*stock.model.layers, *model.model.layers]
    for each in layers:
        each.several, each.plain = nn.Buffer(torch.ones(3, device=device)), torch.ones((), device=device)
    with mock.patch.object(layer, "forward", scaled):
        for name in "several", "plain", "several":
            for each in layers:
                getattr(each, name).data.mul_(1.5)
            assert_planned(stock, model, padded(device))


@pytest.mark.parametrize("bits", [4, 8])
def test_quantize_and_dequantize_after_generate_stay_on_the_plan(bits, models, device):
    model = xpu_ops.quantize(models[1], bits, skip="lm_head")
    stock = xpu_ops.dequantize(copy.deepcopy(model))
    xpu_ops.unpatch(stock)
    assert_planned(stock, model, padded(device))
    assert_planned(stock, xpu_ops.dequantize(model), padded(device))
    xpu_ops.unpatch(model.model.norm)
    assert_same_output(run(model, padded(device)), run(stock, padded(device)))


def test_an_unchanged_model_is_traced_once(models, device):
    with mock.patch.object(engine, "trace", side_effect=AssertionError):
        assert_planned(*models, padded(device), do_sample=True)


def test_a_hook_runs_for_every_token_until_it_is_removed(models, device, caplog):
    hooks = [each.model.layers[1].register_forward_pre_hook(lambda _, args: (args[0] * 2,)) for each in models]
    assert_passes_by(*models, padded(device), "model.layers.1 has a hook", caplog)
    for hook in hooks:
        hook.remove()
    with nn.modules.module.register_module_forward_hook(lambda *_: None), pytest.warns(match="glu"):
        assert_passes_by(*models, padded(device), "a hook is set on all modules", caplog)
    assert_planned(*models, padded(device))


def test_code_that_is_replaced_later(models, device, caplog):
    stock, model = models
    layer = type(stock.model.layers[0])
    forward = layer.forward
    with mock.patch.object(layer, "forward", lambda self, x, *args, **kwargs: forward(self, x * 0.5, *args, **kwargs)):
        assert_planned(stock, model, padded(device))
    with mock.patch.object(layer, "forward", lambda self, x, *args, **kwargs: forward(self, x.sin(), *args, **kwargs)):
        assert_passes_by(stock, model, padded(device), "the plan does not know its op aten::sin", caplog)
    for each in models:
        each.model.norm.forward = torch.tanh
    assert_passes_by(stock, model, padded(device), "model.norm has had its forward replaced", caplog)


def test_what_a_trace_cannot_see_fails_the_trial_step(models, device, caplog):
    stock, model = models
    layer = type(stock.model.layers[0])
    forward = layer.forward

    def by_stealth(self, x, *args, **kwargs):
        return forward(self, x * (1.0 if x.any() else 3.0), *args, **kwargs)

    def by_length(self, x, *args, **kwargs):
        own = next(value for value in kwargs.values() if isinstance(value, transformers.Cache))
        return forward(self, x * (1.0 if own.get_seq_length() < 100 else 3.0), *args, **kwargs)

    for code, reason in (by_stealth, "does not know its ops aten::any"), (by_length, "a trial step's logits"):
        with mock.patch.object(layer, "forward", code), caplog.at_level("INFO", "xpu_ops"):
            assert_same_output(run(model, padded(device)), run(stock, padded(device)))
        assert reason in caplog.text


def test_an_adapter_that_is_added_later_applies(models, device):
    peft = pytest.importorskip("peft")
    wrapped = []
    for each in models:
        torch.manual_seed(0)
        wrapped.append(peft.get_peft_model(each, peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")))
    assert_planned(*wrapped, padded(device))
    assert_planned(*(each.merge_and_unload() for each in wrapped), padded(device))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "it searches with beams"),
        ({"assistant_early_exit": 1, "eos_token_id": 2}, "it drafts with assistant_early_exit"),
        ({"do_sample": True, "num_return_sequences": 11}, "its batch size is 33, and the plan takes 1 to 32"),
        ({"cache_implementation": "static", "disable_compile": True}, "its cache is a StaticCache"),
        ({"use_cache": False}, "it uses no cache"),
        ({"output_hidden_states": True}, "attentions or hidden states are wanted"),
    ],
    ids=str,
)
def test_other_calls_work_as_before(options, reason, models, device, caplog):
    assert_passes_by(*models, padded(device, rows=1 if "assistant" in reason else 3), reason, caplog, **options)


def test_autocast_and_an_assistant(models, device, caplog):
    stock, model = models
    inputs = {"input_ids": tokens(1, 5, device)}
    with torch.autocast(device.type, torch.bfloat16):
        assert_passes_by(stock, model, inputs, "it runs under autocast", caplog, max_new_tokens=2)
    with replays() as taken:
        got = stock.generate(**inputs, assistant_model=model, max_new_tokens=9)
    assert torch.equal(got, stock.generate(**inputs, max_new_tokens=9)) and not taken


def test_a_forward_that_gets_more_inputs_runs_itself(models, device, caplog):
    inputs = padded(device) | {"is_causal": True}
    with mock.patch.object(type(models[0]), "_validate_model_kwargs"):
        assert_passes_by(*models, inputs, "its forward gets is_causal", caplog, trials=1)


def test_copies_and_pickles_make_their_own_plans(models, device):
    stock, model = models
    file = io.BytesIO()
    torch.save(model, file)
    assert b"engine" not in file.getvalue() and b"Recording" not in file.getvalue()
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    scale_in_place(model)
    for each in copies:
        assert_planned(stock, each, padded(device))


def test_a_plan_keeps_neither_its_model_nor_a_matrix_alive(device):
    model = pair("qwen3", device)[1]
    run(model, padded(device))
    storage = weakref.ref(model.lm_head.weight.untyped_storage())
    model.lm_head = None
    gc.collect()
    assert storage() is None
    alive, plan = weakref.ref(model), weakref.ref(engine._engines[model].traced.idle[3][0].single)
    del model
    gc.collect()
    assert alive() is None and plan() is None


def test_a_release_of_transformers_with_another_loop(device):
    model = tiny_model("llama").to(device)
    mixin = sys.modules["transformers.generation.utils"].GenerationMixin

    def other(self, input_ids, **options):
        raise AssertionError

    other = types.FunctionType(other.__code__, vars(sys.modules[mixin.__module__]))
    with mock.patch.object(mixin, "_sample", other):
        assert "a generation loop that xpu_ops does not know" in xpu_ops.patch(model).decode.detail
    assert type(model) is transformers.LlamaForCausalLM
