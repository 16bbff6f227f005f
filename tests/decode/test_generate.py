"""What `generate` offers gives stock's results on the plan."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

import xpu_ops
from tests.commands.support import save_checkpoint
from tests.decode.compare import (
    STEPS,
    assert_planned,
    assert_same_output,
    cache_of,
    padded,
    pair,
    prompts_through,
    replays,
    run,
)
from tests.hf.tiny import VOCABULARY, tokens
from xpu_ops.decode import state
from xpu_ops.hf.decoding import processors, seams

pytestmark = pytest.mark.usefixtures("either_pace")


@pytest.fixture(scope="module")
def models(device):
    return pair("llama", device)


@pytest.fixture(scope="module")
def windowed(device):
    return pair("gemma3_text", device, sliding_window=4)


class Collector:
    def __init__(self, fails_at=None, error=None):
        self.got, self.fails_at, self.error = [], fails_at, error

    def put(self, value):
        if len(self.got) == self.fails_at:
            raise self.error
        self.got.append((value.dtype, value.device.type, value.tolist()))

    def end(self):
        self.got.append("end")


def random_state(device):
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


IN_THE_KERNEL = [
    {"top_k": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    {"top_k": 0, "top_p": 0.6, "min_p": 0.1, "repetition_penalty": 1.5},
    {"do_sample": False, "repetition_penalty": 2.0},
    {"eos_token_id": list(range(3, 60)), "min_new_tokens": 5, "min_length": 3},
]
IN_TORCH = [
    {"typical_p": 0.7, "temperature": 1.3},
    {"no_repeat_ngram_size": 1, "repetition_penalty": 1.2, "top_k": 9},
    {"do_sample": False, "bad_words_ids": [[7], [9, 4]], "suppress_tokens": [5, 6]},
    {"renormalize_logits": True, "top_p": 0.8},
]


@pytest.mark.parametrize("options", IN_THE_KERNEL + IN_TORCH, ids=str)
def test_a_seed_gives_stocks_tokens_and_random_state(options, models, device):
    stock, model = models
    is_native, options = options in IN_THE_KERNEL, {"do_sample": True, **options}
    split, in_torch = processors.split_processors, []
    with mock.patch.object(processors, "split_processors", lambda *a: in_torch.append(split(*a)) or in_torch[-1]):
        assert_planned(stock, model, padded(device), **options)
    assert (len(in_torch[0][0]) == 0) == is_native
    ours = random_state(device)
    plain = model.generate(**padded(device), max_new_tokens=1, pad_token_id=0)
    expected = run(stock, padded(device), **options)
    assert torch.equal(random_state(device), ours) and plain.shape[1] == 10
    torch.manual_seed(0)
    assert torch.equal(model.generate(**padded(device), max_new_tokens=STEPS, pad_token_id=0, **options), expected[0])


@pytest.mark.parametrize("rows", [1, 2, 5, 8])
def test_rows_stop_one_by_one_and_nothing_past_the_stop_shows(rows, models, device):
    stock, model = models
    inputs = padded(device, rows)
    free = run(stock, inputs).sequences
    stops = [free[row, 11 + row % 4].item() for row in range(rows)]
    streamers = Collector(), Collector()
    got, _ = assert_planned(stock, model, inputs, eos_token_id=stops)
    assert got.sequences.shape[1] < free.shape[1]
    for each, streamer in zip(models, streamers, strict=True):
        run(each, inputs, eos_token_id=stops, streamer=streamer)
    assert streamers[0].got == streamers[1].got


def test_criteria_and_processors_see_what_they_see_with_stock(models, device):
    def observe(model):
        seen, streamer = [], Collector()

        def processor(ids, scores):
            seen.append((ids.tolist(), scores.dtype, torch.rand((), device=device).item()))
            return scores.flip(-1)

        def criterion(ids, scores, **_):
            seen.append((ids.tolist(), len(scores), len(streamer.got)))
            return torch.arange(len(ids), device=device) < ids.shape[1] - 12

        lists = {
            "logits_processor": transformers.LogitsProcessorList([processor]),
            "stopping_criteria": transformers.StoppingCriteriaList([criterion]),
        }
        return run(model, padded(device), do_sample=True, streamer=streamer, **lists).sequences.tolist(), seen

    with replays() as taken:
        assert observe(models[1]) == observe(models[0])
    assert len(taken) >= 5


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("which", ["models", "windowed"])
def test_turns_of_a_padded_chat_on_one_cache(which, has_config, request, device):
    """The second turn's padding is in the middle. The cache grows several times in each."""
    stock, model = request.getfixturevalue(which)
    caches = [transformers.DynamicCache(config=stock.config if has_config else None) for _ in range(2)]
    name, inputs = seams.cache_parameter(stock), padded(device)
    for _ in range(2):
        expected = run(stock, {**inputs, name: caches[0]})
        with mock.patch.object(state, "_LEAST_GROWTH", 5), replays() as taken:
            got = run(model, {**inputs, name: caches[1]})
        assert cache_of(got) is caches[1] and len(taken) >= STEPS - 1
        assert_same_output(got, expected)
        more = padded(device, length=7)
        mask = [inputs["attention_mask"], torch.ones_like(got.sequences[:, -STEPS:]), more["attention_mask"]]
        inputs = {"input_ids": torch.cat([got.sequences, more["input_ids"]], 1), "attention_mask": torch.cat(mask, 1)}


def test_the_returned_cache_is_the_callers_own(models, device):
    stock, model = models
    inputs = {"input_ids": tokens(1, 6, device)}
    got, expected = assert_planned(stock, model, inputs)
    run(model, {"input_ids": tokens(1, 9, device)})
    assert_same_output(got, expected)
    for output in got, expected:
        cache_of(output).crop(-4)
    name, ids = seams.cache_parameter(stock), got.sequences[:, :-3]
    copies = [copy.deepcopy(cache_of(output)) for output in (got, expected)]
    assert_same_output(run(model, {"input_ids": ids, name: copies[0]}), run(stock, {"input_ids": ids, name: copies[1]}))


def test_other_kinds_of_prompt(models, device):
    stock, model = models
    ids = tokens(2, 8, device)
    assert_planned(stock, model, {"inputs_embeds": stock.get_input_embeddings()(ids).detach()})
    assert_planned(stock, model, {"input_ids": ids.int()})
    assert_planned(stock, model, {"input_ids": ids[:, :1]}, do_sample=True, num_return_sequences=3)
    assert_planned(stock, model, {"input_ids": ids}, max_new_tokens=1)
    assert_same_output(*(run(each, padded(device), prefill_chunk_size=4) for each in (model, stock)))
    positions = torch.arange(8, device=device).expand(2, -1) * 3
    assert_same_output(*(run(each, {"input_ids": ids, "position_ids": positions}) for each in (model, stock)))


def test_a_huge_limit_allocates_nothing_ahead_and_a_window_stays_small(windowed, device):
    model, sizes, move = windowed[1], [], state.KvState._move

    def noting(own, *arguments):
        move(own, *arguments)
        sizes.append(own.memory.shape[2])

    stop = transformers.StoppingCriteriaList(
        [lambda ids, _, **__: torch.full((1,), ids.shape[1] >= 600, device=device)]
    )
    run(model, {"input_ids": tokens(1, 6, device)})
    with mock.patch.object(state.KvState, "_move", noting), prompts_through("forward"):
        ids = model.generate(tokens(1, 6, device), max_new_tokens=10**9, stopping_criteria=stop, pad_token_id=0)
    assert ids.shape[1] == 600 and sorted(sizes) == [259, 259, 259, 262, 518, 774]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ValueError()], ids=repr)
def test_an_exception_in_a_streamer_leaves_the_model_and_the_cache_usable(error, models, device):
    name, caches = seams.cache_parameter(models[0]), []
    for each in models:
        caches.append(transformers.DynamicCache())
        with pytest.raises(type(error)):
            run(each, {**padded(device), name: caches[-1]}, streamer=Collector(4, error))
    torch.testing.assert_close(*([(x.keys, x.values) for x in own.layers] for own in caches), rtol=1e-3, atol=1e-4)
    assert_planned(*models, padded(device))


def test_running_out_of_memory_while_the_cache_grows(models, device):
    stock, model = models
    move, made, own = state.KvState._move, [], transformers.DynamicCache()
    run(model, padded(device))

    def failing(*arguments):
        if len(made) == 3:  # the second layer, the second time
            raise torch.OutOfMemoryError
        made.append(None)
        move(*arguments)

    with mock.patch.object(state, "_LEAST_GROWTH", 5), mock.patch.object(state.KvState, "_move", failing):  # noqa: SIM117
        with pytest.raises(torch.OutOfMemoryError):
            run(model, {**padded(device), seams.cache_parameter(model): own})
    assert [layer.get_seq_length() for layer in own.layers] == [14, 14]
    assert_planned(stock, model, padded(device))


def test_threads_share_a_model(device):
    stock, model = pair("llama", device)
    prompts = [(tokens(1, 4, device) + shift) % VOCABULARY for shift in range(8)]

    def generate(each, ids):
        return each.generate(ids, max_new_tokens=40, do_sample=False, pad_token_id=0).tolist()

    with replays() as taken, ThreadPoolExecutor(3) as pool:
        got = list(pool.map(generate, [model] * len(prompts), prompts))
    assert got == [generate(stock, ids) for ids in prompts] and len(taken) >= 39 * len(prompts)


def test_inference_mode_defaults_and_a_side_stream_leave_no_trace(device):
    stock, model = pair("llama", device)
    with torch.inference_mode():
        assert_planned(stock, model, padded(device), do_sample=True, repetition_penalty=1.1)
    assert_planned(stock, model, padded(device), do_sample=True, repetition_penalty=1.1)
    inputs = padded(device, rows=2)
    with torch.device(device):
        assert_planned(stock, model, inputs)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.synchronize()
        with module.stream(module.Stream(device)):
            assert_planned(stock, model, padded(device))
        assert_planned(stock, model, padded(device))


def test_a_pipeline_and_stop_strings(tmp_path, device):
    folder = save_checkpoint(tmp_path)
    writer = transformers.pipeline("text-generation", str(folder), device=device)
    options = {"max_new_tokens": 20, "do_sample": False, "return_full_text": False}
    free = writer("Hi", **options)[0]["generated_text"]
    stop = next(letter for letter in free[4:] if letter.isascii() and letter.isalnum() and letter not in free[:4])
    options |= {"stop_strings": [stop], "tokenizer": writer.tokenizer}
    expected = writer("Hi", **options)
    xpu_ops.patch(writer.model)
    with replays() as taken:
        assert writer("Hi", **options) == expected
    assert len(taken) >= 4 and len(expected[0]["generated_text"]) < len(free)
