"""The stops and the defaults for sampling that a GGUF file gives."""

from types import SimpleNamespace

import numpy as np
import pytest
import transformers

from tests.weights.vocabularies import CONTROL, NORMAL, bpe, sentencepiece
from xpu_ops.hf.checkpoint.gguf_generation import generation_settings
from xpu_ops.weights.formats.gguf_file import Header


def generation(settings, rows=None):
    table = SimpleNamespace(shape=(rows or len(settings["tokenizer.ggml.tokens"]), 32))
    return generation_settings(Header(settings, {"token_embd.weight": table}))


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|im_end|>", "<|fim_pad|>", "<|endoftext|>"], ["<|im_start|>", "<|fim_prefix|>"]),
        (["<|endoftext|>", "<|end|>"], ["<|user|>"]),
        (["<|return|>", "<|endoftext|>", "<|call|>"], ["<|end|>", "<|start|>"]),
        (["<eos>", "<turn|>", "<|tool_response>"], ["</s>", "<|turn>"]),
    ],
    ids=["qwen", "phi3", "gpt-oss", "gemma4"],
)
def test_every_token_that_ends_an_answer_stops_it(ends, others):
    settings = bpe(more=dict.fromkeys([*others, *ends], CONTROL), eos=ends[0])
    assert [settings["tokenizer.ggml.tokens"][number] for number in generation(settings)["eos_token_id"]] == ends


def test_no_id_passes_the_table():
    settings = bpe(more={"<|im_end|>": NORMAL, "<|endoftext|>": CONTROL}, eos="<|endoftext|>", suppress_tokens=[5, 257])
    found = generation(settings | {"tokenizer.ggml.padding_token_id": 2**32 - 1}, rows=257)
    assert (found["eos_token_id"], found["pad_token_id"], found["suppress_tokens"]) == (256, None, [5])


def test_the_default_eos_is_never_a_comma():
    assert generation(sentencepiece())["eos_token_id"] == 2 and generation(bpe())["eos_token_id"] is None


def sampling(**settings):
    found = generation(bpe() | {f"general.sampling.{key}": value for key, value in settings.items()})
    transformers.GenerationConfig(**found).validate(strict=True)
    return {key: value for key, value in found.items() if not key.endswith("_token_id")}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        (
            {"temp": float(np.float32(0.6)), "top_k": 20, "top_p": 0.95, "min_p": 0.05},
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05},
        ),
        ({"top_k": -1, "top_p": 2.0}, {"do_sample": True, "top_k": 0, "top_p": 1.0}),
        ({"temp": 0.0, "top_k": 20, "penalty_repeat": 1.1}, {"repetition_penalty": 1.1}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0, "temp": float("nan"), "top_p": "high", "mirostat": 0}, {}),
    ],
)
def test_the_defaults_for_sampling(settings, expected):
    assert sampling(**settings) == expected


def test_a_sampler_that_transformers_lacks_is_named():
    with pytest.warns(UserWarning, match=r"general\.sampling\.mirostat is ignored"):
        assert sampling(mirostat=2) == {}
