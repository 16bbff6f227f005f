"""What transformers and oneDNN would get wrong on an Intel GPU, with this device in its place."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import xpu_ops
from tests.decode.compare import assert_same_output, cache_of, padded, run
from tests.hf.compare import mismatches, observe
from tests.hf.tiny import tiny_model, tokens
from tests.support import run_python
from xpu_ops.hf import workarounds
from xpu_ops.hf.decoding import seams

SECOND_TURN = """
import copy, torch, transformers, xpu_ops
from tests.hf.tiny import tiny_model, tokens
from xpu_ops.hf.decoding import seams

model, ids = tiny_model("llama"), tokens(1, 12)
expected = model(ids).logits[:, 7:]
transformers.masking_utils._is_torch_xpu_available = True
xpu_ops.patch(model)
kept = {seams.cache_parameter(model): transformers.DynamicCache()}
model(ids[:, :7], **kept)
torch.testing.assert_close(model(ids[:, 7:], **kept).logits, expected, rtol=1e-4, atol=1e-4)
"""


def test_a_second_turn_keeps_its_causal_mask_where_an_xpu_is_present(runtime):
    run_python(SECOND_TURN)


@pytest.fixture
def on_xpu(monkeypatch):
    """Gives a function that makes attention act as on an Intel GPU, and returns the list of its calls' shapes."""

    def start(has_matrix_units=True, has_unsafe_masks=True):
        calls, attend = [], torch.nn.functional.scaled_dot_product_attention

        def noting(query, key, value, attn_mask=None, **options):
            calls.append((query.shape, key.shape[2], 0 if attn_mask is None else attn_mask.dim()))
            return attend(query, key, value, attn_mask, **options)

        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
        monkeypatch.setattr(torch.version, "xpu", "20250100")
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", ALL_ATTENTION_FUNCTIONS["sdpa"])
        monkeypatch.setattr(workarounds, "_is_on_xpu", lambda _: True)
        monkeypatch.setattr(workarounds, "_has_matrix_units", lambda _: has_matrix_units)
        monkeypatch.setattr(workarounds, "_HAS_UNSAFE_MASKS", has_unsafe_masks)
        return calls

    return start


def two_turns(model, batch_size):
    first = run(model, inputs := padded(model.device, batch_size, 140), max_new_tokens=3, eos_token_id=None)
    ids = torch.cat([first.sequences, tokens(batch_size, 30, model.device)], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 33), value=1)
    inputs = {"input_ids": ids, "attention_mask": mask, seams.cache_parameter(model): cache_of(first)}
    return run(model, inputs, max_new_tokens=3, eos_token_id=None)


def loses_the_device(call):
    (_, _, queries, head_dim), keys, mask_rank = call
    return head_dim == 64 and queries >= 17 and keys >= 129 and mask_rank == 4


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("is_mended", [False, True])
def test_no_mask_of_rank_4_meets_heads_of_64_before_torch_2_15(is_mended, batch_size, on_xpu, device):
    model = tiny_model("llama", head_dim=64).to(device)
    expected, calls = two_turns(model, batch_size), on_xpu(has_unsafe_masks=not is_mended)
    assert xpu_ops.patch(model).decode
    assert_same_output(two_turns(model, batch_size), expected)
    assert any(map(loses_the_device, calls)) == is_mended


def test_a_mask_for_each_head(on_xpu, device):
    model, ids = tiny_model("llama", head_dim=64).to(device), tokens(2, 140, device)
    mask = torch.randn(2, 4, 140, 140, device=device)
    expected, calls = model(ids, attention_mask=mask).logits, on_xpu()
    xpu_ops.patch(model)
    torch.testing.assert_close(model(ids, attention_mask=mask).logits, expected, rtol=1e-4, atol=1e-4)
    assert calls and not any(map(loses_the_device, calls))


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_without_matrix_units_a_long_prompt_is_read_in_chunks(family, batch_size, on_xpu, device):
    stock = tiny_model(family, head_dim=64, **({"sliding_window": 50} if family == "mistral" else {})).to(device)
    ids, model = tokens(batch_size, 140, device), copy.deepcopy(stock)
    expected, observed = two_turns(stock, batch_size), observe(stock, ids)
    calls, most = on_xpu(has_matrix_units=False), 4 * 140 * 139
    xpu_ops.patch(model)
    with mock.patch.object(workarounds, "_MOST_SCORES", most):
        assert_same_output(two_turns(model, batch_size), expected)
        assert mismatches(observe(model, ids), observed) == []
    assert max(shape[:3].numel() * keys for shape, keys, _ in calls) <= most and not any(map(loses_the_device, calls))


@pytest.mark.skipif(torch.version.xpu is not None, reason="needs a torch without XPU")
def test_other_builds_of_torch_keep_transformers_own_attention(device):
    xpu_ops.patch(tiny_model("llama").to(device))
    assert ALL_ATTENTION_FUNCTIONS["sdpa"] is transformers.integrations.sdpa_attention.sdpa_attention_forward
