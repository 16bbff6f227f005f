"""`report.decode` says what `generate` then does."""

import copy
import dataclasses
import pickle
from unittest import mock

import pytest
import torch
import transformers

import xpu_ops
from tests.decode.compare import assert_planned, assert_same_output, padded, pair, prompts_through, replays, run
from tests.hf.tiny import tiny_model, tokens
from tests.support import count_launches, name_of, run_python
from xpu_ops.hf.decoding import engine, seams
from xpu_ops.hf.decoding.program import trace


@pytest.fixture(autouse=True)
def _open_device(device):
    assert xpu_ops.is_available(device)


def scaled_by_length(factor):
    """The trace sees a long past, and so another scale than a short text gets."""
    layer = type(tiny_model("llama").model.layers[0])
    forward = layer.forward

    def by_length(self, x, *args, **kwargs):
        own = next(value for value in kwargs.values() if isinstance(value, transformers.Cache))
        return forward(self, x * (1.0 if own.get_seq_length() < 100 else factor), *args, **kwargs)

    return mock.patch.object(layer, "forward", by_length)


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.001), (torch.float16, 1.02), (torch.bfloat16, 1.15)], ids=name_of
)
def test_a_model_that_the_trial_step_refuses(dtype, factor, device):
    """Each factor moves the logits by a few times what rounding does."""
    model = tiny_model("llama").to(device, dtype)
    with scaled_by_length(factor):
        report = xpu_ops.patch(model)
        assert not report.decode and "decode     not on the plan: a trial step's logits differ" in str(report)
        with replays() as taken:
            run(model, padded(device, 1))
    assert not taken and xpu_ops.patch(model).decode


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_a_deep_model_that_amplifies_rounding_passes_the_trial_step(dtype, device):
    model = tiny_model("llama", num_hidden_layers=24).to(device, dtype)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert xpu_ops.patch(model).decode
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)


def test_gemma_3s_wrapper_with_its_image_token_in_the_vocabulary(device):
    stock, model = pair("gemma3", device, image_token_index=127, text_config={"sliding_window": 4})
    assert xpu_ops.patch(model).decode
    assert_planned(stock, model, padded(device))


@pytest.mark.parametrize("family", ["lfm2", "mllama"])
def test_models_with_other_kinds_of_layer(family, device):
    if family == "mllama" and transformers.__version__.startswith("4."):
        pytest.skip("its tiny model does not build with transformers 4")
    model = tiny_model(family).to(device)
    assert any(name.endswith(("conv", "cross_attn")) for name, _ in model.named_modules())
    verdict = bool(xpu_ops.patch(model).decode)
    with replays() as taken:
        run(model, padded(device))
    assert verdict == bool(taken)


def test_the_trial_waits_until_the_verdict_is_read(device):
    model = tiny_model("llama").to(device)
    with count_launches() as launches:
        report = xpu_ops.patch(model)
        assert not launches
        assert dataclasses.asdict(report)["decode"] == {"is_planned": True, "detail": "at most 14 launches a token"}
        assert launches
    assert pickle.loads(pickle.dumps(xpu_ops.patch(model).decode)) == report.decode
    assert xpu_ops.patch(model.to("meta")).decode.detail.endswith("not yet tried on its weights")


def test_logits_that_were_not_finite_do_not_keep_a_mended_model_off_the_plan(device):
    stock, model = pair("llama", device)
    model.lm_head.weight.data.fill_(torch.nan)
    assert xpu_ops.patch(model).decode.detail == "its own logits are not finite"
    model.load_state_dict(stock.state_dict())
    assert_planned(stock, model, padded(device, 1))


@pytest.mark.parametrize(
    "setting", [{"use_cache": False}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str
)
def test_the_models_own_settings_count(setting, device):
    model = tiny_model("llama").to(device)
    vars(model.generation_config).update(setting)
    assert xpu_ops.patch(model).decode.detail.startswith("its generation_config")


def test_a_verdict_that_is_first_read_after_unpatch(device):
    report = xpu_ops.patch(model := tiny_model("llama").to(device))
    xpu_ops.unpatch(model)
    assert report.decode.detail == "it is no longer patched"


UNOPENED = """
import xpu_ops
from tests.decode.test_verdict import scaled_by_length, tiny_model
from xpu_ops.runtime import devices

model = tiny_model("llama")
print(xpu_ops.patch(model).decode)
with scaled_by_length(1.001):
    print(xpu_ops.patch(model).decode, len(devices._opened))
"""


def test_a_verdict_does_not_start_the_cpu_device():
    assert run_python(UNOPENED).splitlines() == [
        "on the plan: at most 14 launches a token, not yet tried on its weights",
        "not on the plan: its step depends on the length of the text 0",
    ]


def test_a_forward_that_shifts_the_positions_itself_stays_off_the_plan(device):
    """As Qwen3-VL's does in transformers 4, whose steps get no `position_ids`."""
    stock, model = pair("llama", device)
    model.model.rope_deltas = None
    next_inputs = seams.next_inputs
    without = mock.patch.object(seams, "next_inputs", lambda *given: next_inputs(*given) | {"position_ids": None})
    with without, prompts_through("forward"):
        got = run(model, {"input_ids": tokens(1, 5, device)})
    assert engine.last_call(model).detail == "its forward shifts the positions itself"
    assert_same_output(got, run(stock, {"input_ids": tokens(1, 5, device)}))


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="the plan cannot follow its experts")
def test_a_router_that_computes_in_fp32_keeps_its_logits_so(device):
    steps = trace(pair("glm4_moe", device)[1].bfloat16()).fused.steps
    assert [step.arguments[1].buffer.dtype for step in steps if step.entry == "thin_matmul"] == [torch.float32]


def test_a_buffer_that_each_step_changes_keeps_the_model_off_the_plan(device):
    class Fading(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def forward(self, x):
            return x * self.scale.mul_(0.99999)

    model = pair("llama", device)[1]
    model.model.norm = torch.nn.Sequential(model.model.norm, Fading().to(device))
    assert xpu_ops.patch(model).decode.detail == "it changes a weight or a buffer in each step"


def test_a_window_past_the_limit_is_not_traced(device):
    model = pair("mistral", device, sliding_window=(1 << 21) + 1)[1]
    assert xpu_ops.patch(model).decode.detail == "its window is past 2097152 tokens"
