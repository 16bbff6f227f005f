"""`report.decode` says what `generate` then does."""

import copy
import dataclasses
import pickle
from unittest import mock

import pytest
import torch
import transformers

import xpu_ops
from tests.decode.compare import assert_planned, padded, pair, replays, run
from tests.hf.tiny import tiny_model
from tests.support import count_launches, name_of, run_python


def scaled_by_length(model, factor):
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
    with scaled_by_length(model, factor):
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


PRINT = """
import xpu_ops
from tests.hf.tiny import tiny_model
from xpu_ops.runtime import devices

model = tiny_model("llama")
print(xpu_ops.patch(model), len(devices._opened))
"""


def test_printing_a_report_does_not_start_the_cpu_device():
    assert run_python(PRINT).strip().endswith("launches a token, not yet tried on its weights 0")
