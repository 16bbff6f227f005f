"""A real model with experts."""

import shutil
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers

import xpu_ops
from tests.decode.compare import model_calls, replays
from tests.decode.models import is_plannable
from tests.weights import llama_cpp
from tests.weights.greedy import assert_says_as_llama_cpp
from xpu_ops.hf.decoding import engine

NAME, STEPS = "ibm-granite/granite-3.1-1b-a400m-instruct", 64

pytestmark = [
    pytest.mark.slow,
    pytest.mark.hub,
    pytest.mark.skipif(not is_plannable("granitemoe"), reason="the plan cannot follow this transformers' experts"),
]


@pytest.fixture(scope="module")
def q4_k_m(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    original = huggingface_hub.snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"])
    plain = llama_cpp.convert(original, folder / "bf16.gguf", "--outtype", "bf16")
    yield llama_cpp.quantize(plain, folder / "q4_k_m.gguf", "Q4_K_M")
    shutil.rmtree(folder)


def after_a_chat_on_the_plan(command, *arguments):
    """Returns the model that has answered."""
    with mock.patch.object(engine, "lease", wraps=engine.lease) as lease, replays() as taken:
        status, out, _ = command("chat", *arguments, "--max-new-tokens", 16, stdin=b"What is the capital of France?")
    model = lease.call_args.args[0]
    assert status == 0 and "Paris" in out and engine.last_call(model) and len(taken) >= 3
    return model


def bytes_of(model):
    return sum({x.data_ptr(): x.untyped_storage().nbytes() for x in (*model.parameters(), *model.buffers())}.values())


def test_chat_in_4_bits_answers_on_the_plan_in_a_third_of_the_bytes(command):
    model = after_a_chat_on_the_plan(command, NAME, "--bits", 4)
    with torch.device("meta"):
        plain = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(NAME))
    assert plain.num_parameters() / 2 < bytes_of(model) < 2 * plain.num_parameters() / 3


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


def test_a_q4_k_m_file_chats_on_the_plan_near_its_own_size(command, q4_k_m):
    assert bytes_of(after_a_chat_on_the_plan(command, q4_k_m)) < 1.15 * q4_k_m.stat().st_size


def test_llama_cpps_ids_and_greedy_tokens(device, q4_k_m):
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = xpu_ops.load_tokenizer(q4_k_m).apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert_says_as_llama_cpp(q4_k_m, prompt, STEPS, device, ties=1)
