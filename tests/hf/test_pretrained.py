"""Real checkpoints, patched, beside stock."""

import pytest
import torch
import transformers

from tests.decode.compare import cache_of, logits_along, replays
from tests.hf.compare import patched_copy, rms_error
from xpu_ops.hf.decoding import seams

pytestmark = pytest.mark.hub

PROMPTS = ["The capital of France is", "To brew a good cup of green tea, you should first let the water"]
PASSAGE = (
    "A lighthouse stands on the northern cape, where two currents meet. Its keeper climbs the stairs each evening, "
    "trims the lamp and writes the weather in a book. Ships that pass in the night count the flashes: three long, "
    "then a pause of 12 seconds. In winter the supply boat comes only once a month, and brings flour, oil and letters."
)
STEPS = 64


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"])
def pretrained(request, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return transformers.AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32).to(device), tokenizer


@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS], ids=["one prompt", "left-padded batch"])
def test_greedy_tokens_in_fp32_over_two_turns(prompts, pretrained, device):
    stock, tokenizer = pretrained
    model, report = patched_copy(stock)
    assert report.decode

    def encode(texts):
        return dict(tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False).to(device))

    inputs, caches = encode(prompts), [{}, {}]
    for steps in STEPS, STEPS // 4:
        options = {
            "do_sample": False,
            "min_new_tokens": steps,
            "max_new_tokens": steps,
            "return_dict_in_generate": True,
        }
        with replays() as taken:
            got = model.generate(**inputs, **caches[0], **options)
        assert len(taken) >= steps - 1
        expected = stock.generate(**inputs, **caches[1], **options)
        assert torch.equal(got.sequences, expected.sequences)
        more, caches = encode(prompts[::-1]), [{seams.cache_parameter(stock): cache_of(x)} for x in (got, expected)]
        mask = [inputs["attention_mask"], torch.ones_like(got.sequences[:, -steps:]), more["attention_mask"]]
        inputs = {"input_ids": torch.cat([got.sequences, more["input_ids"]], 1), "attention_mask": torch.cat(mask, 1)}


@torch.no_grad()
def test_bfloat16_is_as_close_to_fp32_as_stock(pretrained, device):
    exact_model, tokenizer = pretrained
    ids = tokenizer(PASSAGE, return_tensors="pt").input_ids.to(device)
    stock = transformers.AutoModelForCausalLM.from_pretrained(exact_model.name_or_path, dtype=torch.bfloat16).to(device)
    exact = exact_model(ids).logits
    got, expected = (rms_error(model(ids).logits, exact) for model in (patched_copy(stock)[0], stock))
    assert got <= 1.1 * expected
    exact, text = exact[:, 3:35].transpose(0, 1), ids[:, :36]
    with replays() as taken:
        got, expected = (rms_error(logits_along(model, text, 4), exact) for model in (patched_copy(stock)[0], stock))
    # Pythia loses most in the roundings that both sides make, so the errors are about equal.
    assert len(taken) >= 31 and got <= expected * (1 if stock.config.model_type == "llama" else 1.1)
