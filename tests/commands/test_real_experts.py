"""A real model with experts."""

from unittest import mock

import pytest
import torch
import transformers

import xpu_ops
from tests.decode.compare import model_calls, replays
from tests.decode.models import is_plannable
from xpu_ops.hf.decoding import engine

NAME, STEPS = "ibm-granite/granite-3.1-1b-a400m-instruct", 64

pytestmark = [
    pytest.mark.slow,
    pytest.mark.hub,
    pytest.mark.skipif(not is_plannable("granitemoe"), reason="the plan cannot follow this transformers' experts"),
]


def test_chat_in_4_bits_answers_on_the_plan_in_a_third_of_the_bytes(command):
    with mock.patch.object(engine, "lease", wraps=engine.lease) as lease, replays() as taken:
        status, out, _ = command(
            "chat", NAME, "--bits", 4, "--max-new-tokens", 16, stdin=b"What is the capital of France?"
        )
    model = lease.call_args.args[0]
    assert status == 0 and "Paris" in out and engine.last_call(model) and len(taken) >= 3
    with torch.device("meta"):
        plain = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(NAME))
    storages = {x.data_ptr(): x.untyped_storage().nbytes() for x in (*model.parameters(), *model.buffers())}
    assert plain.num_parameters() / 2 < sum(storages.values()) < 2 * plain.num_parameters() / 3


def test_stocks_greedy_tokens_in_fp32(device):
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    options = {**inputs.to(device), "do_sample": False, "min_new_tokens": STEPS, "max_new_tokens": STEPS}
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
    expected = model.generate(**options)
    xpu_ops.patch(model)
    with model_calls(model) as calls:
        assert torch.equal(model.generate(**options), expected)
    assert len(calls) == 1
