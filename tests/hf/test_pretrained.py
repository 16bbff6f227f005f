"""Real checkpoints, patched, beside stock."""

import pytest
import torch
import transformers

from tests.hf.compare import patched_copy, rms_error
from tests.support import count_launches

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
def test_greedy_tokens_in_fp32(prompts, pretrained, device):
    stock, tokenizer = pretrained
    inputs = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False).to(device)
    options = {"do_sample": False, "min_new_tokens": STEPS, "max_new_tokens": STEPS}
    with count_launches() as launches:
        got = patched_copy(stock)[0].generate(**inputs, **options)
    assert launches["rope"] == STEPS * stock.config.num_hidden_layers
    assert torch.equal(got, stock.generate(**inputs, **options))


@torch.no_grad()
def test_bfloat16_is_as_close_to_fp32_as_stock(pretrained, device):
    exact_model, tokenizer = pretrained
    ids = tokenizer(PASSAGE, return_tensors="pt").input_ids.to(device)
    stock = transformers.AutoModelForCausalLM.from_pretrained(exact_model.name_or_path, dtype=torch.bfloat16).to(device)
    exact = exact_model(ids).logits
    got, expected = (rms_error(model(ids).logits, exact) for model in (patched_copy(stock)[0], stock))
    assert got <= 1.1 * expected
