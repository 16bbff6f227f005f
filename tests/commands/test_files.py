"""The commands on the files that people have: their names, their tokenizers, and where their answers end."""

import argparse
import shutil
from unittest import mock

import pytest
import torch
import transformers

import xpu_ops
from tests.commands.support import save_checkpoint, save_gguf, stock_answer
from tests.commands.test_generate import assert_refused
from tests.commands.test_serve import needs_server
from tests.weights.vocabularies import sentencepiece
from xpu_ops.hf.checkpoint.gguf_tokenizer import build_tokenizer
from xpu_ops.tools.commands import services
from xpu_ops.tools.commands.streamer import AnswerStreamer
from xpu_ops.tools.models import ModelChoice

FLAGS = ("--dtype=float32", "--max-new-tokens", 8)
SCALES = {f"granite.{key}": 1.0 for key in ("attention.scale", "embedding_scale", "residual_scale", "logit_scale")}


def greedy_answer(path, pieces, device):
    """To "Hi"."""
    ids = torch.tensor([[pieces.index(piece) for piece in ("<s>", "u", "H", "i", "</s>", "<s>", "a")]], device=device)
    output = xpu_ops.load(path, device=device, dtype=torch.float32).generate(ids, max_new_tokens=8, do_sample=False)
    return "".join(pieces[token] for token in output[0, 7:] if token > 2) + "\n"


@pytest.mark.parametrize("architecture", ["gemma", "granite", "olmo2", "smollm3"])
def test_each_architecture_chats(architecture, command, device, tmp_path):
    path, pieces = save_gguf(tmp_path / "m.gguf", architecture, SCALES)
    expected = greedy_answer(path, pieces, device)
    assert len(expected) > 4 and command("chat", path, *FLAGS, stdin=b"Hi")[:2] == (0, expected)


def test_ollamas_blob(command, device, tmp_path):
    path, pieces = save_gguf(tmp_path / "sha256-0f3a")
    assert command("generate", path, *FLAGS, "--quiet", "Hi")[:2] == (0, greedy_answer(path, pieces, device))


def test_a_type_after_a_name(command, device, tmp_path):
    path, pieces = save_gguf(tmp_path / "m-Q8_0.gguf")
    expected = greedy_answer(path, pieces, device)
    assert command("chat", f"{tmp_path}:Q8_0", *FLAGS, stdin=b"Hi")[:2] == (0, expected)
    with (
        mock.patch("huggingface_hub.list_repo_files", return_value=["m-Q4_K_M.gguf", path.name]) as listing,
        mock.patch("transformers.utils.cached_file", side_effect=lambda _, file, **__: tmp_path / file),
    ):
        assert command("chat", "some/model:Q8_0", *FLAGS, stdin=b"Hi")[:2] == (0, expected)
        listing.assert_called_once()
        assert_refused(command("chat", "some/model:Q6_K"), "no GGUF file of the type Q6_K: it has m-Q4_K_M.gguf, m-Q8")


def test_chat_samples_as_the_file_says_and_generate_does_not(command, device, tmp_path):
    path, pieces = save_gguf(tmp_path / "m.gguf", settings={"general.sampling.temp": 100.0})
    greedy = greedy_answer(path, pieces, device)
    status, out, _ = command("chat", path, *FLAGS, stdin=b"Hi")
    assert status == 0 and out != greedy
    assert command("chat", path, *FLAGS, "--temperature=0", stdin=b"Hi")[:2] == (0, greedy)
    assert command("generate", path, *FLAGS, "--quiet", "Hi")[:2] == (0, greedy)


@pytest.fixture(params=["tokenizer", "configuration"])
def two_ends(request, checkpoint, device, tmp_path):
    """A folder whose tokenizer and configuration name different ends, and its answer up to the earlier of them."""
    folder = shutil.copytree(checkpoint, tmp_path / "tuned")
    answer = stock_answer(folder, device, "Hi", tokens=8)
    end = next(character for character in answer[1:-1] if character not in answer[0] + "uHia")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if request.param == "tokenizer":
        tokenizer.eos_token = end
        tokenizer.save_pretrained(folder)
    else:
        transformers.GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(end)).save_pretrained(folder)
    return folder, answer[: answer.index(end)], end


def test_an_answer_stops_at_both_ends(two_ends, command):
    folder, start, end = two_ends
    for result in command("chat", folder, *FLAGS, stdin=b"Hi"), command("generate", folder, *FLAGS, "--quiet", "Hi"):
        assert result[0] == 0 and result[1].removesuffix("\n").removesuffix(end) == start


@needs_server
def test_the_servers_model_stops_at_both_ends(two_ends, device):
    from tests.server.hosts import NAME, hosted

    (folder, start, _), flags = two_ends, argparse.Namespace(draft=None, context=64)
    source = ModelChoice(str(folder), None, None, device, False)
    with (
        services.running(source, source.tokenizer(), flags, 64) as service,
        hosted(service, source.tokenizer()) as server,
    ):
        choice = server.client.completions.create(model=NAME, prompt="<s>uHi</s><s>a", temperature=0).choices[0]
    assert (choice.text, choice.finish_reason) == (start, "stop")


def test_a_streamed_answer_keeps_its_indentation(capsys):
    tokenizer, text = build_tokenizer(sentencepiece("▁a")), "a\n  a\n\n é\n b"
    ids, streamer = tokenizer.encode(text, add_special_tokens=False), AnswerStreamer(tokenizer)
    streamer.put(torch.tensor([[1, 2]]))
    for token in [*ids[:2], 0, *ids[2:]]:  # with a hidden token at the start of a line
        streamer.put(torch.tensor([token]))
    streamer.end()
    assert capsys.readouterr().out == text + "\n"


def test_an_adapter_finds_the_file_that_it_was_trained_on(command, device, tmp_path):
    peft = pytest.importorskip("peft")
    save_checkpoint(tmp_path)  # other weights, in the same folder
    path, pieces = save_gguf(tmp_path / "m.gguf")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(xpu_ops.load(path, device=device, dtype=torch.float32), config)
    model.save_pretrained(adapter := tmp_path / "adapter")
    ids = torch.arange(8, device=device)[None]
    torch.testing.assert_close(xpu_ops.load(adapter, device=device, dtype=torch.float32)(ids).logits, model(ids).logits)
    assert command("chat", adapter, *FLAGS, stdin=b"Hi")[:2] == (0, greedy_answer(adapter, pieces, device))
