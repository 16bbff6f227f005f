"""A low-bit GGUF file on the plan, beside llama.cpp."""

import tempfile
from pathlib import Path

import torch

import xpu_ops
from tests.decode.compare import logits_along, model_calls
from tests.weights import llama_cpp
from tests.weights.support import bits_of


def assert_says_as_llama_cpp(file, text, steps, device, ties=0):
    """llama.cpp rounds the activations of a low-bit matmul to 8 bits, so it runs its own decoding of the weights.

    At up to `ties` steps, its token may be our close second. That is for the types whose scales we round to float16.
    """
    with tempfile.TemporaryDirectory() as folder:
        decoded = llama_cpp.quantize(file, Path(folder, "f32.gguf"), "F32", "--allow-requantize")
        prompt, expected = llama_cpp.greedy(decoded, text, steps)
    assert xpu_ops.load_tokenizer(file)(text).input_ids == prompt
    model = xpu_ops.load(file, device=device, dtype=torch.float32)
    assert bits_of(model)
    ids = torch.tensor([prompt + expected], device=device)
    mask = torch.ones_like(ids[:, : len(prompt)])  # or else token 0 is taken for padding
    with model_calls(model) as calls:
        logits = logits_along(model, ids, len(prompt), attention_mask=mask)[:, 0].cpu()
    assert len(calls) == 1, "the plan takes each step after the prefill"
    logits[:, model.generation_config.eos_token_id] = logits.min()  # llama.cpp was told not to stop
    best, own = logits.topk(2).values.T, logits[range(steps), expected]
    assert (own == best[0]).sum() >= steps - ties
    assert (own >= best[1]).all() and (best[0] - own).max() < 0.05 * logits.std()
    assert len(set(expected)) >= 4, "a model that repeats itself would hide an error"
