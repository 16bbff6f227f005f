"""Drafts run on the plan and never change the text: the oracle is stock's plain call, without drafts."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import xpu_ops
from tests.decode.compare import (
    all_drafts,
    assert_same_cache,
    assert_same_output,
    cache_of,
    model_calls,
    next_turn,
    pair,
    prompts_through,
    replays,
    run,
)
from tests.decode.models import each_model, shared_twins
from tests.decode.test_callers_code import as_option, each_role, own_cache
from tests.decode.test_generate import IN_THE_KERNEL, IN_TORCH, Collector
from tests.hf.tiny import VOCABULARY, tiny_model, tokens
from tests.weights.test_wrappers import tiny_wrapper
from xpu_ops.decode import state
from xpu_ops.decode.sampler import Sampler, random_state
from xpu_ops.engine.foresight import Foresight
from xpu_ops.hf.decoding import drafting, engine, seams
from xpu_ops.hf.decoding.assistant import ForwardReader
from xpu_ops.hf.swap import form_of

PROMPT, NEW = 7, 20
LOOK_UP = {"prompt_lookup_num_tokens": 5}


@pytest.fixture(scope="module")
def models(device):
    return pair("llama", device)


def prompt(device):
    ids = tokens(1, PROMPT, device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@contextlib.contextmanager
def drafts_from(text, wrong=(4, 11, 12)):
    """Look-up proposes what `text` goes on with, but for the new tokens of these numbers."""

    class Oracle:
        def __init__(self, start):
            self.length = first = len(start)
            self.text = [(x + (i - first in wrong)) % VOCABULARY for i, x in enumerate(text[0].tolist())] + [1] * 40

        def add(self, _):
            self.length += 1

        def chances(self, count):
            return [1.0] * count

        def propose(self, count):
            return self.text[self.length : self.length + count]

    with mock.patch.object(drafting, "LookupDrafter", Oracle), all_drafts() as steps:
        yield steps


def generate(model, inputs, **options):
    """Without scores, a GPU chooses the tokens of a whole step at once."""
    torch.manual_seed(0)
    ids = model.generate(**inputs, **{"max_new_tokens": NEW, "pad_token_id": 0, "do_sample": False, **options})
    return ids.tolist(), random_state(model.device).tolist()


def assert_unchanged(models, inputs, make_options=lambda _: {}):
    stock, model = models
    expected = run(stock, copy.deepcopy(inputs), max_new_tokens=NEW, **make_options(stock))
    with drafts_from(expected.sequences) as steps, model_calls(model) as calls:
        got = run(model, copy.deepcopy(inputs), max_new_tokens=NEW, **make_options(model), **LOOK_UP)
    assert_same_output(got, expected)
    assert steps and len(calls) == 1
    return got


@each_model
def test_windows_and_recurrent_layers_over_two_turns(name, device, either_pace):
    models, inputs = shared_twins(name, device), prompt(device)
    with mock.patch.object(state, "_LEAST_GROWTH", 5):
        got = assert_unchanged(models, inputs, own_cache)  # for drafts, transformers 4 would make one with no window
        assert engine.tokens_a_step(models[1]) > 2
        assert_unchanged(models, next_turn(inputs, got) | {seams.cache_parameter(models[0]): cache_of(got)})


@pytest.mark.parametrize("options", IN_THE_KERNEL + IN_TORCH, ids=str)
def test_a_seed_gives_plain_samplings_tokens_and_random_state(options, models, device, either_pace):
    options = {"do_sample": True, **options}
    expected = generate(models[0], prompt(device), **options)
    with drafts_from(torch.tensor(expected[0])):
        assert generate(models[1], prompt(device), **options, **LOOK_UP) == expected
    assert engine.tokens_a_step(models[1]) > 1


@given(
    wrong=st.sets(st.integers(0, NEW), max_size=6),
    most=st.integers(1, 17),
    limit=st.integers(1, NEW),
    stop=st.integers(0, NEW - 1),
    least=st.integers(0, NEW),
    draws=st.booleans(),
    runs_ahead=st.booleans(),
)
def test_a_stop_or_a_limit_anywhere_in_a_draft(models, device, wrong, most, limit, stop, least, draws, runs_ahead):
    inputs, options = prompt(device), {"do_sample": draws, "repetition_penalty": 1.3}
    options["eos_token_id"] = generate(models[0], inputs, **options)[0][0][PROMPT + stop]
    options["min_new_tokens"] = min(least, limit)
    whole = generate(models[0], inputs, **options | {"max_new_tokens": NEW})[0]
    streamers = [transformers.TextIteratorStreamer(mock.Mock(decode=lambda ids, **_: f"{ids}\n")) for _ in models]
    expected = generate(models[0], inputs, **options, max_new_tokens=limit, streamer=streamers[0])
    pace = mock.patch.object(Sampler, "is_asynchronous", True) if runs_ahead else contextlib.nullcontext()
    with drafts_from(torch.tensor(whole), wrong), pace:
        options |= {"max_new_tokens": limit, "streamer": streamers[1], "prompt_lookup_num_tokens": most}
        assert generate(models[1], inputs, **options) == expected
    assert list(streamers[0]) == list(streamers[1])


def test_a_gpu_waits_once_for_a_whole_step_unless_another_has_drawn(models, device):
    options = {"do_sample": True, "repetition_penalty": 1.4, "top_k": 9}
    expected = generate(models[0], prompt(device), **options)
    launch = mock.patch.object(Sampler, "launch", autospec=True, side_effect=Sampler.launch)
    with drafts_from(torch.tensor(expected[0])), mock.patch.object(Sampler, "is_asynchronous", True):
        with launch as launches:
            assert generate(models[1], prompt(device), **options, **LOOK_UP) == expected
        assert launches.call_count == round(NEW / engine.tokens_a_step(models[1])) < NEW // 2
        choose, verdicts = Foresight.choose, []

        def after_a_draw(*arguments):
            torch.rand(1, device=device)
            return verdicts.append(choose(*arguments)) or verdicts[-1]

        with mock.patch.object(Foresight, "choose", after_a_draw):
            generate(models[1], prompt(device), **options, **LOOK_UP)
    assert verdicts and not any(verdicts)


@pytest.mark.parametrize("name", ["qwen3_5", "ungated"])
def test_the_callers_code_sees_only_kept_tokens_and_their_cache(name, device, either_pace):
    models = shared_twins(name, device)
    seen, streamers = {model: [] for model in models}, {model: Collector() for model in models}

    def options(model):
        (cache,) = (own := own_cache(model)).values()

        def criterion(ids, scores, **_):
            seen[model].append(copy.deepcopy(cache))
            return torch.full((1,), ids.shape[1] == PROMPT + 9, device=device)

        return own | {"stopping_criteria": [criterion], "streamer": streamers[model]}

    assert_unchanged(models, prompt(device), options)
    assert streamers[models[0]].got == streamers[models[1]].got
    for theirs, ours in zip(*seen.values(), strict=True):
        assert_same_cache(ours, theirs)


@each_role
def test_a_change_to_the_cache_inside_a_draft_takes_effect(role, models, device, either_pace):
    def options(model):
        (cache,) = (own := own_cache(model)).values()

        def change():
            if cache.get_seq_length() in (PROMPT + 2, PROMPT + 8):
                cache.layers[0].values = -cache.layers[0].values

        return own | as_option(role, change)

    assert_unchanged(models, prompt(device), options)


def test_a_criterion_that_edits_a_token_inside_a_draft(models, device, either_pace):
    stock, model = models

    def edit(ids, scores, **_):
        ids[:, -1] = (ids[:, -1] + (ids.shape[1] == PROMPT + 3)) % VOCABULARY
        return torch.zeros(1, dtype=torch.bool, device=device)

    with drafts_from(run(stock, prompt(device)).sequences, wrong=()):
        got = run(model, prompt(device), stopping_criteria=[edit], **LOOK_UP)
    assert_same_output(got, run(stock, prompt(device), stopping_criteria=[edit]))


def test_the_real_look_up_follows_a_text_that_repeats(models, device, either_pace):
    inputs, options = prompt(device), {"repetition_penalty": 0.2, "max_new_tokens": 40}
    with all_drafts():
        assert generate(models[1], inputs, **options, **LOOK_UP) == generate(models[0], inputs, **options)
    assert engine.tokens_a_step(models[1]) > 2
    assert generate(models[1], inputs, **options, **LOOK_UP) == generate(models[0], inputs, **options)


@pytest.mark.parametrize("route", ["plan", "forward"])
@pytest.mark.parametrize("is_patched", [True, False])
@pytest.mark.parametrize("name", ["qwen3_5", "ungated"])
def test_a_draft_model_that_shares_the_noise_and_the_rules_is_always_right(name, is_patched, route, device):
    """It is the model itself, so its states have to be taken back as exactly."""
    stock, model = shared_twins(name, device)
    assistant, options = model if is_patched else stock, {"do_sample": True, "repetition_penalty": 1.5, "top_k": 30}
    inputs, forward = {"input_ids": tokens(1, 20, device)}, type(stock).forward
    expected = generate(stock, inputs, **options)
    with all_drafts() as steps, prompts_through(route):
        generate(model, inputs, **options, assistant_model=assistant)  # which makes the plans
        with mock.patch.object(
            ForwardReader, "_forward", autospec=True, side_effect=ForwardReader._forward
        ) as forwards:
            assert generate(model, inputs, **options, assistant_model=assistant) == expected
    assert engine.tokens_a_step(model) >= 4 and not form_of(stock) and type(stock).forward is forward and steps
    assert forwards.call_count == (route == "forward") if is_patched else forwards.call_count > NEW // 2


@pytest.mark.parametrize("is_patched", [True, False])
def test_a_draft_model_that_is_often_wrong(is_patched, device, either_pace):
    stock, model = shared_twins("ungated", device)
    assistant = copy.deepcopy(stock)
    assistant.model.layers[1].mlp.c_proj.weight.data.neg_()
    options = {"max_new_tokens": NEW, "do_sample": True, "repetition_penalty": 3.0, "temperature": 0.3}
    assistant.generation_config.num_assistant_tokens = 3
    if is_patched:
        xpu_ops.patch(assistant)
    with all_drafts() as steps:
        got = run(model, prompt(device), **options, **own_cache(model), assistant_model=assistant)
    assert_same_output(got, run(stock, prompt(device), **options))
    assert max(map(len, steps)) == 4 and 1 < engine.tokens_a_step(model) < 3


def test_a_draft_models_dropout_leaves_the_random_numbers(models, device):
    assistant = tiny_model("llama", attention_dropout=0.3).to(device).train()
    with all_drafts() as steps:
        got = generate(models[1], prompt(device), do_sample=True, assistant_model=assistant)
    assert steps and assistant.training and got == generate(models[0], prompt(device), do_sample=True)


def test_a_draft_model_with_an_adapter_drafts_for_the_plan(models, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    assistant = peft.get_peft_model(copy.deepcopy(models[0]), config).eval()
    with all_drafts():
        got = generate(models[1], prompt(device), do_sample=True, assistant_model=assistant)
    assert got == generate(models[0], prompt(device), do_sample=True) and engine.tokens_a_step(models[1]) >= 4


def test_a_draft_model_forgets_the_positions_of_its_last_call(device):
    stock, options = tiny_wrapper("qwen3_5").to(device), {"suppress_tokens": [127], "eos_token_id": None}
    xpu_ops.patch(model := copy.deepcopy(stock))
    expected = generate(stock, prompt(device), **options)
    generate(stock, {"input_ids": tokens(2, 5, device)}, **options, max_new_tokens=2)
    with all_drafts() as steps:
        assert generate(model, prompt(device), **options, assistant_model=stock) == expected
    assert steps


def test_a_draft_model_with_another_vocabulary_goes_through_transformers(models, device, caplog):
    assistant = tiny_model("llama", vocab_size=VOCABULARY + 8).to(device)
    tokenizers = {"tokenizer": mock.Mock(), "assistant_tokenizer": mock.Mock()}
    theirs = mock.patch.object(type(models[0]), "_get_candidate_generator", side_effect=InterruptedError)
    with theirs, caplog.at_level("INFO", "xpu_ops"), pytest.raises(InterruptedError):
        run(models[1], prompt(device), assistant_model=assistant, **tokenizers)
    assert "decodes without the plan: its draft model has another vocabulary" in caplog.text


def test_bad_calls_get_transformers_errors(models, device):
    with pytest.raises(ValueError, match="batch_size = 1"):
        run(models[1], {"input_ids": tokens(2, 5, device)}, **LOOK_UP, eos_token_id=2)
    with pytest.raises(ValueError, match="num_output_tokens"):
        run(models[1], prompt(device), prompt_lookup_num_tokens=0, eos_token_id=2)


def test_frequencies_that_depend_on_the_length_decode_without_drafts(device, caplog):
    stock, model = pair(
        "llama", device, rope_scaling={"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=9
    )
    with all_drafts() as steps, replays() as taken, caplog.at_level("INFO", "xpu_ops"):
        got = run(model, prompt(device), **LOOK_UP, do_sample=True)
    assert_same_output(got, run(stock, prompt(device), do_sample=True))
    assert taken and not steps and "decodes without drafts: its RoPE frequencies" in caplog.text


def test_drafts_stay_within_a_table_of_positions(device, either_pace):
    stock, model = pair("gpt_bigcode", device, max_position_embeddings=PROMPT + 8)
    if not xpu_ops.patch(model).decode:
        pytest.skip("the plan cannot follow it in this transformers")
    text = run(stock, prompt(device), max_new_tokens=8).sequences
    stop = transformers.MaxLengthCriteria(PROMPT + 8)
    options = {"stopping_criteria": [lambda ids, scores, **_: stop(ids, scores)], "max_new_tokens": NEW}
    with drafts_from(text, wrong=()) as steps:
        assert torch.equal(run(model, prompt(device), **options, **LOOK_UP).sequences, text)
    xpu_ops.check_errors()
    assert steps
