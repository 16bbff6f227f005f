import os
import pty
import re
import select
import signal
import subprocess
from contextlib import contextmanager
from unittest import mock

import pytest
import transformers

import xpu_ops
from tests.commands.support import TEMPLATE, XPU_OPS, environment, save_checkpoint, stock_answer
from tests.decode.models import stock_model
from tests.weights.test_quantize import stock_twin
from tests.weights.test_wrappers import tiny_wrapper
from xpu_ops.runtime.recording import Recording
from xpu_ops.tools.memory import states_of

# As reasoning models do, it shortens each earlier answer.
REWRITING = TEMPLATE.replace("m.content", "m.content[:3]")


def stock_chat(folder, device, messages, **options):
    texts = []
    for message in messages:
        texts += [message, stock_answer(folder, device, *texts, message, **options)]
    return texts[1::2]


@contextmanager
def unread_tokens():
    """For each call of `generate`, the tokens of its prompt that its cache lacks."""
    counts, generate = [], transformers.GenerationMixin.generate

    def counting(model, **options):
        cache = options.get("cache", options.get("past_key_values"))
        counts.append(options["input_ids"].shape[1] - (0 if cache is None else cache.get_seq_length()))
        return generate(model, **options)

    with mock.patch.object(transformers.GenerationMixin, "generate", counting):
        yield counts


def test_piped_it_keeps_the_history_and_the_cache(command, checkpoint, device):
    stdin = "Hi\r\n\r\nAnd é?\r\nBye".encode("utf-8-sig")
    with unread_tokens() as counts:
        status, out, err = command("chat", checkpoint, "--system", "Be brief", "--max-new-tokens", 6, stdin=stdin)
    assert status == 0
    assert out.splitlines() == stock_chat(checkpoint, device, ["Hi", "And é?", "Bye"], tokens=6, system="Be brief")
    # After the first turn: the answer's last token and its end, then the message with five tokens of the template.
    assert counts == [11 + 2 + 5, 2 + 6 + 5, 2 + 3 + 5]
    assert len(re.findall(r"\[6 tokens, [\d.]+ tokens/s, the most that --max-new-tokens allows\]", err)) == 3


@pytest.mark.parametrize("flags", [[], ["--bits=4", "--temperature=0.8", "--top-p=0.9"]], ids=str)
def test_every_turn_decodes_on_the_plan(flags, command, tmp_path):
    save_checkpoint(tmp_path, template=REWRITING)
    with mock.patch.object(Recording, "replay", autospec=True, side_effect=Recording.replay) as replay:
        assert command("chat", tmp_path, "--max-new-tokens", 20, *flags, stdin=b"one\ntwo\nsix\n")[0] == 0
    assert replay.call_count >= 3 * 19


@pytest.mark.parametrize(
    ("model_type", "settings", "unread"),
    [
        ("llama", {}, [8, 9, 9]),
        ("mistral", {"sliding_window": 16}, [8, 9, 32]),  # the window has moved on by the third turn
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, [8, 20, 32]),
    ],
)
def test_a_cache_that_the_template_outdates(model_type, settings, unread, command, tmp_path, device):
    save_checkpoint(tmp_path, model_type, REWRITING, **settings)
    with unread_tokens() as counts:
        out = command("chat", tmp_path, "--max-new-tokens", 6, stdin=b"one\ntwo\nsix\n")[1]
    assert out.splitlines() == stock_chat(tmp_path, device, ["one", "two", "six"], tokens=6)
    assert counts == unread


@pytest.mark.parametrize(("model_type", "forgets"), [("qwen3_5_text", False), ("lfm2", False), ("qwen3_5_text", True)])
def test_a_recurrent_state_goes_on_where_the_prompt_extends_it(model_type, forgets, command, tmp_path, device):
    if transformers.__version__.startswith("4."):
        pytest.skip("each of its recurrent models has a cache of its own")
    save_checkpoint(tmp_path, model_type)
    expected, layer = (
        stock_chat(tmp_path, device, ["one", "two", "six"], tokens=6),
        transformers.cache_utils.LinearAttentionLayer,
    )
    update = layer.update_conv_state

    def forgetting(self, states, *arguments, **options):
        for state in states_of(self, "conv_states") if forgets and states.shape[-1] > 1 else ():
            state.zero_()
        return update(self, states, *arguments, **options)

    with unread_tokens() as counts, mock.patch.object(layer, "update_conv_state", forgetting):
        out = command("chat", tmp_path, "--max-new-tokens", 6, stdin=b"one\ntwo\nsix\n")[1]
    assert out.splitlines() == expected and counts == ([8, 23, 38] if forgets else [8, 10, 10])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gemma4_unified", "gemma3", "ministral3"])
def test_a_wrapper_chats(family, command, tmp_path, device):
    save_checkpoint(tmp_path, model=tiny_wrapper(family))
    status, out, _ = command("chat", tmp_path, "--bits", 8, "--max-new-tokens", 4, stdin=b"one\ntwo\n")
    twin = stock_twin(xpu_ops.load(tmp_path, bits=8, device=device))
    assert status == 0 and out.splitlines() == stock_chat(tmp_path, device, ["one", "two"], tokens=4, model=twin)


def test_layers_that_share_a_kv_cache(command, tmp_path, device):
    save_checkpoint(tmp_path, model=stock_model("gemma4_e4b", "cpu"))
    status, out, _ = command("chat", tmp_path, "--max-new-tokens", 4, stdin=b"one\ntwo\n")
    assert status == 0 and out.splitlines() == stock_chat(tmp_path, device, ["one", "two"], tokens=4)


def test_a_full_context(command, tmp_path, device):
    save_checkpoint(tmp_path, max_position_embeddings=48)
    lines = ["one", "two", "six", "x" * 40, "y" * 43, "never read"]
    status, out, err = command("chat", tmp_path, "--max-new-tokens", 8, stdin="\n".join(lines).encode())
    first, second, third, cut = out.splitlines()
    assert [first, second] == stock_chat(tmp_path, device, lines[:2], tokens=8)
    assert third == stock_answer(tmp_path, device, "two", second, "six", tokens=8)
    assert cut == stock_answer(tmp_path, device, lines[3], tokens=3)
    said = re.findall(r"context of 48 tokens is full(.*)\]", err)
    assert said == [": forgetting the oldest turn", ": forgetting the oldest 2 turns", ""]
    assert status == 1 and err.endswith("have 48 tokens, and the model's context holds 48: shorten them\n")


def test_a_template_that_takes_no_system_prompt(command, tmp_path):
    save_checkpoint(tmp_path, template="{{ raise_exception('No system role') }}")
    status, _, err = command("chat", tmp_path, "--system", "Be brief")
    assert status == 1 and err.endswith("refuses these messages: No system role; try without --system\n")


def test_the_chat_goes_on_from_where_ctrl_c_stopped_it(command, checkpoint, device):
    put, calls, handler = transformers.TextStreamer.put, [], signal.getsignal(signal.SIGINT)

    def interrupting(streamer, tokens):
        calls.append(put(streamer, tokens))
        if len(calls) == 5:
            signal.raise_signal(signal.SIGINT)

    with mock.patch.object(transformers.TextStreamer, "put", interrupting):
        status, out, err = command("chat", checkpoint, "--max-new-tokens", 12, stdin=b"Hi\nGo on\n")
    stopped, second = out.splitlines()
    assert len(stopped) in (4, 5) and stopped == stock_answer(checkpoint, device, "Hi", tokens=len(stopped))
    assert second == stock_answer(checkpoint, device, "Hi", stopped, "Go on", tokens=12)
    assert status == 0 and err.count("stopped]") == 1 and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.installed
def test_on_a_terminal(device, tmp_path):
    pytest.importorskip("readline")
    checkpoint = save_checkpoint(tmp_path / "tiny", spaced=True, max_position_embeddings=2**17)
    opening = stock_answer(checkpoint, device, "Hi there", tokens=20)
    ours, theirs = pty.openpty()
    words = [*XPU_OPS, "chat", "--model", checkpoint, "--device", str(device), "--max-new-tokens", "100000"]
    variables = environment() | {"TERM": "dumb", "PYTHONUTF8": "1", "INPUTRC": os.devnull}
    chat = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs, env=variables, cwd=tmp_path)
    os.close(theirs)

    def wait_for(pattern):
        screen = b""
        while not re.search(pattern.encode(), screen, re.DOTALL):
            assert select.select([ours], [], [], 120)[0], screen
            screen += os.read(ours, 4096)

    try:
        wait_for("ends the chat.*> ")
        os.write(ours, b"there\x01Hi \n")  # Ctrl-A goes to the start of the line
        wait_for(re.escape(opening))
        chat.send_signal(signal.SIGINT)
        wait_for(r"tokens/s, stopped\].*> ")
        os.write(ours, b"\x04")
        assert chat.wait(120) == 0
    finally:
        chat.kill()
        os.close(ours)
