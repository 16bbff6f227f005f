"""Short prompts, and the new tokens of a later turn, go through the plan. Longer ones write their keys once."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import transformers

import xpu_ops
from tests.decode.compare import (
    assert_close,
    assert_planned,
    assert_same_cache,
    assert_same_output,
    cache_of,
    next_turn,
    padded,
    pair,
    prompts_through,
    replays,
    run,
)
from tests.decode.models import each_model, shared_twins
from tests.decode.test_lifecycle import CHANGES
from tests.hf.tiny import VOCABULARY, tokens
from tests.support import poisoned
from tests.weights.test_wrappers import tiny_wrapper, with_an_image
from xpu_ops.decode import prompts, state
from xpu_ops.decode.plan import Plan
from xpu_ops.decode.sampler import Sampler
from xpu_ops.hf.decoding import engine, mirror, program, seams
from xpu_ops.hf.decoding.snapshot import Snapshot


@pytest.fixture(scope="module")
def models(device):
    made = pair("llama", device)
    with prompts_through("plan"):
        for rows in 1, 2:  # their trials
            run(made[1], unpadded(device, rows, 3))
    return made


def unpadded(device, rows, length):
    ids = tokens(rows, length, device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@each_model
@pytest.mark.parametrize(("rows", "most"), [(1, 8), (3, 32)])
def test_turns_in_chunks_give_stocks_logits_and_cache(name, rows, most, device):
    """Chunks are longer than the windows and the rings, and the last ones have idle tokens."""
    stock, model = shared_twins(name, device)
    inputs, caches = unpadded(device, rows, 13), [{}, {}]
    for length in 13, 3, 1:
        expected = run(stock, inputs | caches[0], max_new_tokens=2)
        with prompts_through("plan", most=most) as read, poisoned():
            got = run(model, inputs | caches[1], max_new_tokens=2)
        assert read[-1] == (rows, length)
        assert_same_output(got, expected)
        caches = [{seams.cache_parameter(stock): cache_of(output)} for output in (expected, got)]
        inputs = next_turn(inputs, got, unpadded(device, rows, 2) if length == 13 else None)


def test_a_chunk_of_128_computes_one_row_of_logits_and_shares_the_trace(models, device, mapping):
    stock, model = models
    with prompts_through("plan") as read, replays() as taken, mock.patch.object(engine, "trace") as trace:
        assert_planned(stock, model, unpadded(device, 1, 140), max_new_tokens=1)
    assert read == [(1, 140)] and len(taken) == 2 and not trace.called
    lease = engine.lease(model, 1)
    assert lease.plans.with_runs(128, 1).logits.shape == (1, VOCABULARY)
    lease.give_back()


def test_a_turn_after_a_padded_one(models, device):
    stock, model = models
    inputs, name = padded(device, 2), seams.cache_parameter(stock)
    with prompts_through("plan") as read:
        firsts = assert_planned(stock, model, inputs)
        inputs = next_turn(inputs, firsts[0], unpadded(device, 2, 4))
        assert_same_output(*(run(m, inputs | {name: cache_of(x)}) for m, x in zip((model, stock), firsts, strict=True)))
    assert read == [(2, 5)]


def test_prompts_that_the_plan_would_read_otherwise_go_through_forward(models, device):
    stock, model = models
    ids, places = tokens(1, 6, device), torch.arange(6, device=device)[None]
    cases = [
        {"inputs_embeds": stock.get_input_embeddings()(ids).detach()},
        {"input_ids": ids, "position_ids": places * 2},
        {"input_ids": ids, "position_ids": places + 0.5},
        {"input_ids": ids, "logits_to_keep": places[0, :1]},
        {"input_ids": ids, "attention_mask": (places != 2).long()},
        {"input_ids": ids, "is_causal": False},
    ]
    for inputs in cases:
        with prompts_through("plan") as read, mock.patch.object(type(stock), "_validate_model_kwargs"):
            assert_same_output(run(model, inputs), run(stock, inputs))
        assert all(shape == (1, 3) for shape in read)  # a trial's


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_ids_of_another_dtype_raise(dtype, models, device):
    ids = tokens(1, 6, device).to(dtype)
    with prompts_through("plan"), warnings.catch_warnings(), pytest.raises(RuntimeError, match="Long, Int"):
        warnings.simplefilter("ignore")  # that the embedding is left to PyTorch
        models[1].generate(ids, max_new_tokens=1)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_wrapper_reads_text_on_the_plan_and_an_image_through_forward(family, device):
    stock = tiny_wrapper(family).to(device)
    xpu_ops.patch(model := copy.deepcopy(stock))
    options = {"max_new_tokens": 2, "suppress_tokens": [127], "eos_token_id": None}
    with prompts_through("plan") as read:
        assert_planned(stock, model, with_an_image(family, device), **options)
        assert not read
        assert_planned(stock, model, {"input_ids": tokens(1, 5, device)}, **options)
    assert read[-1] == (1, 5)


def test_frequencies_that_depend_on_the_length_keep_a_prompt_in_forward(device, caplog):
    settings = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 8}
    with prompts_through("plan") as read, caplog.at_level("INFO", "xpu_ops"):
        assert_planned(*pair("llama", device, **settings), unpadded(device, 1, 12))
    assert not read and "reads its prompt through forward: its RoPE frequencies depend" in caplog.text


def test_a_model_that_computes_its_prompt_otherwise_fails_the_trial(device, caplog):
    stock, model = pair("llama", device)
    layer = type(stock.model.layers[0])
    forward = layer.forward

    def looking_ahead(self, x, *args, **kwargs):
        return forward(self, x + x.flip(1) if x.shape[1] > 1 else x, *args, **kwargs)

    with mock.patch.object(layer, "forward", looking_ahead), prompts_through("plan"), caplog.at_level("INFO"):
        assert_planned(stock, model, unpadded(device, 1, 7))
    assert "reads its prompt through forward: a trial prompt's logits differ" in caplog.text


def test_a_forward_that_takes_no_second_turn_reads_its_first(device, caplog):
    stock, model = pair("llama", device)
    layer = type(stock.model.layers[0])
    forward = layer.forward

    def only_once(self, x, *args, **kwargs):
        own = next(value for value in kwargs.values() if isinstance(value, transformers.Cache))
        assert x.shape[1] == 1 or not own.get_seq_length(self.self_attn.layer_idx)
        return forward(self, x, *args, **kwargs)

    with mock.patch.object(layer, "forward", only_once), prompts_through("plan"), caplog.at_level("INFO"):
        assert_planned(stock, model, unpadded(device, 1, 7))
    assert "its forward takes no second turn (AssertionError)" in caplog.text


def test_an_interrupted_prompt_leaves_the_cache_as_it_was(device):
    model = shared_twins("qwen3_5", device)[1]
    with prompts_through("plan"):
        first = run(model, inputs := unpadded(device, 1, 5), max_new_tokens=2)
    cache, replay = cache_of(first), Plan.replay
    before = copy.deepcopy(cache)

    def interrupted(*arguments):
        replay(*arguments)
        raise KeyboardInterrupt

    inputs = next_turn(inputs, first, unpadded(device, 1, 5)) | {seams.cache_parameter(model): cache}
    with prompts_through("plan"), mock.patch.object(Plan, "replay", interrupted), pytest.raises(KeyboardInterrupt):
        run(model, inputs)
    assert_same_cache(cache, before)


def test_the_keys_of_a_long_prompt_are_written_once(models, device):
    stock, model = models
    run(model, unpadded(device, 2, 2))
    restore = mock.patch.object(state.KvState, "restore", side_effect=AssertionError)
    move = mock.patch.object(state.KvState, "_move", autospec=True, side_effect=state.KvState._move)
    with prompts_through("forward"), restore, move as moves:
        got, _ = assert_planned(stock, model, unpadded(device, 2, 40))
    assert [call.args[1] for call in moves.call_args_list] == [[0, 0]] * stock.config.num_hidden_layers
    assert "update" not in vars(cache_of(got))


def test_a_cache_that_nobody_gets_is_not_filled(models, device):
    stock, model = models
    if seams.may_be_callers(model, transformers.DynamicCache()):
        pytest.skip("this transformers does not tell whose cache it is")
    run(model, {"input_ids": (ids := tokens(1, 5, device))})
    with prompts_through("plan"), mock.patch.object(mirror.Mirror, "_hand_over", side_effect=AssertionError):
        assert torch.equal(model.generate(ids, max_new_tokens=9), stock.generate(ids, max_new_tokens=9))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_e4b"])
def test_short_calls_reuse_their_states_and_read_nothing_of_the_last(name, device):
    stock, model = shared_twins(name, device)
    if seams.may_be_callers(model, transformers.DynamicCache()):
        pytest.skip("this transformers does not tell whose cache it is")
    options, binds = {"do_sample": True, "pad_token_id": 0}, []
    shifted = {"position_ids": torch.arange(3, 8, device=device)[None]}
    kept = {"return_dict_in_generate": True}
    with prompts_through("plan"):
        run(model, unpadded(device, 1, 5))
        for length, new, more in (
            (8, 9, {}),
            (5, 7, {}),
            (5, 30, {}),
            (5, 3, shifted),
            (5, 3, {}),
            (5, 2, kept),
            (5, 2, {}),
        ):
            inputs = {"input_ids": (tokens(1, length, device) + new) % VOCABULARY, "max_new_tokens": new, **more}
            torch.manual_seed(0)
            expected = stock.generate(**inputs, **options)
            with mock.patch.object(Plan, "bind", autospec=True, side_effect=Plan.bind) as bind:
                torch.manual_seed(0)
                got = model.generate(**inputs, **options)
            binds.append(bind.call_count)
            assert torch.equal(got[0], expected[0])
    assert binds == [2, 0, 2, 2, 2, 0, 2]


@pytest.mark.parametrize("change", [*CHANGES, lambda model: model.model.norm.register_forward_hook(lambda *x: -x[2])])
def test_a_change_takes_effect_though_a_gpu_starts_on_the_prompt_first(change, device, monkeypatch):
    """The old weights stay alive, so that only the snapshot can tell."""
    monkeypatch.setattr(Sampler, "is_asynchronous", True)
    stock, model = models = pair("llama", device)
    inputs, name = unpadded(device, 1, 5), seams.cache_parameter(stock)
    with prompts_through("plan"):
        firsts = [run(each, inputs, max_new_tokens=2) for each in models]
        old = [x.untyped_storage() for x in model.state_dict().values()]
        for each in models:
            change(each)
        inputs = next_turn(inputs, firsts[0], unpadded(device, 1, 2))
        inputs["input_ids"][0, -1] = stock.get_input_embeddings().num_embeddings - 1
        expected, got = (
            run(m, inputs | {name: cache_of(x)}, max_new_tokens=2) for m, x in zip(models, firsts, strict=True)
        )
    assert old and torch.equal(got.sequences, expected.sequences)
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))
    xpu_ops.check_errors()


def test_an_interrupted_check_keeps_a_changed_models_keys_out_of_the_cache(device, monkeypatch):
    monkeypatch.setattr(Sampler, "is_asynchronous", True)
    model, inputs = pair("llama", device)[1], unpadded(device, 1, 5)
    with prompts_through("plan"):
        before = copy.deepcopy(cache := cache_of(first := run(model, inputs, max_new_tokens=2)))
        model.model.embed_tokens.register_forward_hook(lambda *x: -x[2])
        monkeypatch.setattr(Snapshot, "weights_if_unchanged", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            run(model, next_turn(inputs, first) | {seams.cache_parameter(model): cache})
    assert_same_cache(cache, before)


def test_no_prompt_starts_on_the_device_that_the_model_has_left(device, monkeypatch):
    """Its old weights stay alive, as a state dict would keep them."""
    monkeypatch.setattr(Sampler, "is_asynchronous", True)
    model = pair("llama", device)[1]
    run(model, unpadded(device, 1, 5), max_new_tokens=2)
    old = model.state_dict()
    model.to("meta")
    with mock.patch.object(engine._Engine, "lease") as confirmed:
        assert old and engine.lease(model, 1, is_in_haste=True) is confirmed.return_value


def test_a_gpu_reads_the_prompt_while_the_model_is_compared_with_its_snapshot(models, device, monkeypatch):
    monkeypatch.setattr(Sampler, "is_asynchronous", True)
    compare, queued = Snapshot.weights_if_unchanged, []
    with prompts_through("plan"):
        run(models[1], unpadded(device, 1, 5))
        with replays() as taken:
            monkeypatch.setattr(Snapshot, "weights_if_unchanged", lambda own: queued.append(len(taken)) or compare(own))
            assert_planned(*models, unpadded(device, 1, 5))
    assert queued == [1]


def test_the_rule_follows_the_device_and_the_past(device):
    fused = program.trace(xpu_ops.quantize(pair("llama", device)[1], 4)).fused
    gpu = torch.device("xpu")
    with mock.patch.object(prompts.matrix_units, "serve", return_value=True):
        rule = prompts.rule_for(fused, gpu)
    assert rule.most == 128 and rule.takes(384, 0) and rule.takes(64, 8000) and not rule.takes(384, 8000)
    with mock.patch.object(prompts.matrix_units, "serve", return_value=False):
        rule = prompts.rule_for(fused, gpu)
    assert rule.most == 8 and rule.takes(32, 0) and not rule.takes(128, 0)
    odd = program.trace(xpu_ops.quantize(pair("llama", device, intermediate_size=96)[1], 4, group_size=48)).fused
    with mock.patch.object(prompts.matrix_units, "serve", return_value=True):
        assert prompts.rule_for(odd, gpu).most == 8
    assert prompts.rule_for(fused, torch.device("cpu")).longest == 16


def test_32_sequences_stop_one_by_one_and_few_batch_sizes_are_kept(device, either_pace):
    stock, model = pair("llama", device)
    inputs = padded(device, 32)
    stops = run(stock, inputs, max_new_tokens=3).sequences[[0, 31], [10, 9]].tolist()
    got, _ = assert_planned(stock, model, inputs, eos_token_id=stops, max_new_tokens=4)
    assert got.sequences[31, -1] == 0
    for rows in 31, 2:
        run(model, padded(device, rows), max_new_tokens=1)
    assert list(engine._engines[model].traced.idle) == [31, 2]
