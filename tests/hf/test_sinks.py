"""A long prompt's attention with sinks, in chunks."""

from unittest import mock

import pytest
import torch
import transformers
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama

import xpu_ops
from tests.hf.tiny import tiny_model, tokens
from xpu_ops.hf import sinks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_is_eager_attention(device, dtype):
    query, (key, value), scores = (
        torch.randn(2, 4, 21, 12),
        torch.randn(2, 2, 2, 24, 12),
        torch.tensor([-9, 0, 2.7, 30]),
    )
    mask = torch.where(torch.rand(2, 1, 21, 24) < 0.5, torch.finfo(dtype).min, 0)
    mask[0, 0, 3] = torch.finfo(dtype).min  # a padded token sees only the sink
    *inputs, scores = (x.to(dtype) for x in (query, key, value, mask, scores))
    module = mock.Mock(sinks=scores.double(), num_key_value_groups=2, training=False)
    expected = modeling_gpt_oss.eager_attention_forward(module, *(x.double() for x in inputs), scaling=0.3)[0]
    with mock.patch.object(sinks, "_MOST_SCORES", 1000):
        got = sinks._attend(*(x.to(device) for x in (*inputs, scores)), 0.3)
    torch.testing.assert_close(got.cpu().double(), expected, rtol=0, atol=2e-5 if dtype == torch.float32 else 2e-2)


def test_it_serves_only_long_prompts_whose_scores_nobody_reads(device):
    model, ids = tiny_model("gpt_oss", sliding_window=4).to(device), tokens(device=device)
    expected, own = model(ids).logits, mock.Mock(eager_attention_forward=modeling_gpt_oss.eager_attention_forward)
    with (
        mock.patch.multiple(modeling_gpt_oss, **sinks.sink_replacements(own)),
        mock.patch.object(sinks, "_MOST_SCORES", 100),
        mock.patch.object(sinks, "_attend", wraps=sinks._attend) as attend,
    ):
        assert torch.equal(model(ids).logits, expected)  # with gradients
        with torch.no_grad():
            model(ids[:1, :2])
            assert not attend.called
            torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-4)
            assert len(model(ids, output_attentions=True).attentions) == attend.call_count == 2


def test_other_attention_is_left():
    def capped(module, query, *others, **options):
        return modeling_gpt_oss.eager_attention_forward(module, query.clamp(max=20), *others, **options)[
            0
        ], module.sinks

    assert not sinks.sink_replacements(modeling_llama)
    assert not sinks.sink_replacements(mock.Mock(eager_attention_forward=capped))


@pytest.mark.parametrize(
    ("family", "settings", "calls"),
    [("gpt_oss", {}, 2), ("mimo_v2_flash", {}, 1), ("mimo_v2_flash", {"v_head_dim": 8}, 0)],
)
@torch.no_grad()
def test_a_patched_model_takes_it_where_a_layer_has_sinks_and_equal_widths(family, settings, calls, device):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    model, ids = tiny_model(family, sliding_window=4, **settings).to(device), tokens(device=device)
    expected = model(ids).logits
    xpu_ops.patch(model)
    with (
        mock.patch.object(sinks, "_MOST_SCORES", 100),
        mock.patch.object(sinks, "_attend", wraps=sinks._attend) as attend,
    ):
        torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-4)
    assert attend.call_count == calls
