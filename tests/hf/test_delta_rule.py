"""Recurrent layers in the patched forward."""

import copy
import functools
import pickle
import sys
import types

import pytest
import torch
import transformers
from torch.nn import functional

import xpu_ops
from tests.hf.compare import kernels_run, mismatches, observe, patched_copy, rms_error
from tests.hf.tiny import tiny_model, tokens
from tests.support import count_launches, same_bits

if "qwen3_5_text" not in transformers.CONFIG_MAPPING:
    pytest.skip("this transformers has no delta rule in a global function", allow_module_level=True)

FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
CHUNKED, RECURRENT, CONV = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule", "causal_conv1d_fn"


@torch.no_grad()
def hybrid(family, device, **settings):
    """One recurrent layer, whose state fades slowly enough to matter, and one with attention."""
    sizes = {"linear_num_value_heads": 4, "linear_value_head_dim": 24} | settings
    model = tiny_model(family, layer_types=["linear_attention", "full_attention"], **sizes)
    layer_of(model).A_log.uniform_(-4, 0)
    layer_of(model).dt_bias.normal_()
    layer_of(model).conv1d.weight.normal_(std=0.5)
    return model.to(device)


def layer_of(model):
    return model.model.layers[0].linear_attn


def file_of(model):
    return sys.modules[type(layer_of(model)).__module__]


def entries(found):
    return [entry.detail for entry in found if entry.op == "delta_rule"]


@pytest.fixture
def stock(device):
    return hybrid(FAMILIES[0], device)


@torch.no_grad()
def converse(model, ids, mask):
    """A prompt, a token, and a second turn on one cache."""
    seen, cache = {}, None
    for start, end in (0, 70), (70, 71), (71, 80):
        output = model(input_ids=ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache, use_cache=True)
        cache, seen[f"logits to {end}"] = output.past_key_values, output.logits[mask[:, start:end].bool()]
    return seen


def assert_as_stock(model, stock, ids):
    assert not mismatches(observe(model, ids, gradients=False), observe(stock, ids, gradients=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_two_padded_turns_give_stocks_logits(family, device):
    stock, ids = hybrid(family, device), tokens(2, 80, device)
    model, report = patched_copy(stock)
    assert entries(report.patched) == ["gated, with its convolution"] and "  delta_rule patched 1 x" in repr(report)
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    with count_launches() as launches:
        got = converse(model, ids, mask)
    assert (launches["delta_rule"], launches["causal_conv"]) == (3, 2)
    assert not mismatches(got, converse(stock, ids, mask))


@pytest.mark.parametrize("length", [1, 2])
def test_a_prompt_shorter_than_the_window(stock, device, length):
    assert_as_stock(patched_copy(stock)[0], stock, tokens(2, length, device))


@torch.no_grad()
def test_a_cache_that_records_its_past_passes_an_empty_sequence(stock, ids):
    def logits(model):
        cache = model(input_ids=ids, use_cache=True).past_key_values
        if not hasattr(cache, "get_recurrent_states_to_keep"):
            pytest.skip("this transformers keeps one recurrent state")
        cache.get_recurrent_states_to_keep = lambda layer: 3
        return {"logits": model(input_ids=ids[:, :3], past_key_values=cache).logits}

    model, _ = patched_copy(stock)
    with count_launches() as launches:
        assert not mismatches(logits(model), logits(stock))
    assert launches["delta_rule"] == 1 + 1 + 3


@pytest.mark.parametrize("autocasts", [False, True])
def test_in_16_bits_it_is_as_close_as_stock(stock, device, autocasts):
    ids = tokens(2, 40, device)
    exact = observe(stock, ids, gradients=False)["logits"]
    stock = stock if autocasts else stock.bfloat16()
    model, _ = patched_copy(stock, ops="delta_rule")
    with torch.autocast(device.type, torch.bfloat16, enabled=autocasts), count_launches() as launches:
        ours, theirs = (rms_error(observe(each, ids, gradients=False)["logits"], exact) for each in (model, stock))
    assert launches == {"delta_rule": 1, "causal_conv": 1} and ours < 1.5 * theirs


@pytest.mark.parametrize("is_training", [False, True])
def test_gradients_are_stocks(stock, ids, is_training):
    model, _ = patched_copy(stock.train(is_training), ops=["delta_rule"])
    with count_launches() as launches:
        got = observe(model, ids)
    assert not launches and not mismatches(got, observe(stock, ids), 1e-6)
    assert bool(kernels_run(model, ids)) != is_training


@torch.no_grad()
def test_it_compiles_whole(stock, device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    layer = torch.compile(layer_of(patched_copy(stock)[0]), backend=backend, fullgraph=True, dynamic=True)
    for length in 5, 70:
        x = torch.randn(2, length, 64, device=device)
        assert not mismatches({"y": layer(x)}, {"y": layer_of(stock)(x)})
    assert len(graphs) == 1 and "xpu_ops.delta_rule" in graphs[0] and "xpu_ops.causal_conv" in graphs[0]


def test_copies_are_patched_and_unpatch_undoes_it(stock, ids):
    model, _ = patched_copy(stock, ops="delta_rule")
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert kernels_run(other, ids) == {"delta_rule": 1, "causal_conv": 1}
        assert_as_stock(other, stock, ids)
    xpu_ops.unpatch(model)
    assert not kernels_run(model, ids) and not kernels_run(stock, ids)


def test_other_models_and_other_ops_do_not_mention_it(llama, stock):
    assert "delta_rule" not in repr(xpu_ops.patch(llama)) + repr(xpu_ops.patch(stock, ops=["rope", "glu"]))


@torch.no_grad()
def test_packed_sequences_warn_and_get_stocks_answer(stock, device):
    def answer(model):
        try:
            return layer_of(model)(x, cu_seq_lens_q=torch.tensor([0, 4, 9], device=device))
        except ValueError as error:  # newer releases need another package for this
            return torch.tensor(list(str(error).encode()))

    x = torch.randn(1, 9, 64, device=device)
    with pytest.warns(RuntimeWarning, match="packed sequences"), count_launches() as launches:
        got = answer(patched_copy(stock)[0])
    assert not launches["delta_rule"] and not mismatches({"y": got}, {"y": answer(stock)})


def test_heads_that_the_kernel_lacks_warn(device, ids):
    stock = hybrid(FAMILIES[0], device, linear_key_head_dim=8)
    with pytest.warns(RuntimeWarning, match="16 to 256"):
        assert_as_stock(patched_copy(stock)[0], stock, ids)


def other_norm(x, dim=-1, eps=1e-6):
    return functional.normalize(x, dim=dim, eps=eps)


def doubled(function):
    @functools.wraps(function)
    def wrapper(query, key, value, *args, **kwargs):
        return function(query, key, 2 * value, *args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("l2norm", lambda _: other_norm, "is not a delta rule that the kernel knows"),
        (CHUNKED, doubled, "is not a plain function"),
        (RECURRENT, doubled, "is not a plain function"),
    ],
)
def test_a_changed_function_is_run_and_not_patched_again(stock, ids, monkeypatch, name, change, reason):
    model, _ = patched_copy(stock, ops="delta_rule")
    monkeypatch.setattr(file_of(stock), name, change(getattr(file_of(stock), name)))
    with pytest.warns(RuntimeWarning, match="have changed"):
        assert same_bits(*(observe(each, ids, gradients=False)["logits"] for each in (model, stock)))
    [detail] = entries(xpu_ops.patch(model).skipped)
    assert reason in detail


def shifted_conv(hidden_states, weight, bias=None, activation=None, **kwargs):
    return functional.conv1d(functional.pad(hidden_states, (2, 1)), weight[:, None], bias, groups=len(weight))


@pytest.mark.parametrize("is_activation", [False, True])
def test_another_convolution_stays_stock_beside_the_rule(stock, ids, monkeypatch, is_activation):
    model, _ = patched_copy(stock, ops="delta_rule")
    if is_activation:
        monkeypatch.setitem(file_of(stock).ACT2FN, "swish", torch.nn.Tanh)
    else:
        monkeypatch.setattr(file_of(stock), CONV, shifted_conv)
    with pytest.warns(RuntimeWarning, match="have changed"):
        assert not kernels_run(model, ids)
    assert entries(xpu_ops.patch(model, ops="delta_rule").patched) == ["gated"]
    assert kernels_run(model, ids) == {"delta_rule": 1}
    assert_as_stock(model, stock, ids)


def test_another_helper_around_the_convolution_is_run_once_patched_again(stock, ids, monkeypatch):
    if not hasattr(file := file_of(stock), "causal_conv1d_forward"):
        pytest.skip("this transformers calls the convolution directly")

    def without_activation(conv1d, hidden_states, *args, **kwargs):
        return causal_conv1d_fn(hidden_states, conv1d.weight[:, 0])  # noqa: F821

    model, _ = patched_copy(stock, ops="delta_rule")
    assert_as_stock(model, stock, ids)
    monkeypatch.setattr(file, "causal_conv1d_forward", types.FunctionType(without_activation.__code__, vars(file)))
    xpu_ops.patch(model, ops="delta_rule")
    assert kernels_run(model, ids) == {"delta_rule": 1, "causal_conv": 1}
    assert_as_stock(model, stock, ids)
