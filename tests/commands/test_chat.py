import itertools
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
from tests.server.families import needs_parser
from tests.weights.test_quantize import stock_twin
from tests.weights.test_wrappers import tiny_wrapper
from xpu_ops.hf.decoding.caches import states_of
from xpu_ops.hf.serving.service import Service
from xpu_ops.runtime.recording import Recording
from xpu_ops.server.detokenizing import TextStream
from xpu_ops.tools.commands import prompts, terminal

# As reasoning models do, it shortens each earlier answer.
REWRITING = TEMPLATE.replace("m.content", "m.content[:3]")


def stock_chat(folder, device, messages, **options):
    texts = []
    for message in messages:
        texts += [message, stock_answer(folder, device, *texts, message, **options)]
    return texts[1::2]


@contextmanager
def unread_tokens():
    """At its end, for each turn, the tokens of the prompt that were not kept."""
    counts = []
    with mock.patch.object(Service, "submit", autospec=True, side_effect=Service.submit) as submit:
        yield counts
    counts += [len(call.args[1].prompt) - call.args[1].cached for call in submit.call_args_list]


def test_piped_it_keeps_the_history_and_the_cache(command, checkpoint, device):
    stdin = "Hi\r\n\r\nAnd é?\r\nBye".encode("utf-8-sig")
    with unread_tokens() as counts:
        status, out, err = command("chat", checkpoint, "--system", "Be brief", "--max-new-tokens", 6, stdin=stdin)
    assert status == 0
    assert out.splitlines() == stock_chat(checkpoint, device, ["Hi", "And é?", "Bye"], tokens=6, system="Be brief")
    # After the first turn: the answer's last token and its end, then the message with five tokens of the template.
    assert counts == [11 + 2 + 5, 2 + 6 + 5, 2 + 3 + 5]
    assert len(re.findall(r"\[6 tokens, [\d.]+ tokens/s, the most that --max-new-tokens allows\]", err)) == 3


@pytest.mark.parametrize("flags", [[], ["--bits=4", "--temperature=0.8", "--top-p=0.9", "--seed=0"]], ids=str)
def test_every_turn_decodes_on_the_plan(flags, command, tmp_path):
    save_checkpoint(tmp_path, template=REWRITING)
    with mock.patch.object(Recording, "replay", autospec=True, side_effect=Recording.replay) as replay:
        assert command("chat", tmp_path, "--max-new-tokens", 20, *flags, stdin=b"one\ntwo\nsix\n")[0] == 0
    assert replay.call_count >= 3 * 19


@pytest.mark.parametrize(
    ("model_type", "settings", "unread"),
    [
        ("llama", {}, [32, 9, 9]),
        ("mistral", {"sliding_window": 16}, [32, 20, 32]),  # from the state that was saved before the first answer
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, [32, 20, 32]),
        ("llama", {"hidden_act": "mish"}, [32, 9, 9]),  # off the plan, as the next is
        ("mistral", {"hidden_act": "mish", "sliding_window": 16}, [32, 44, 56]),
    ],
)
def test_a_cache_that_the_template_outdates(model_type, settings, unread, command, tmp_path, device):
    save_checkpoint(
        tmp_path, model_type, REWRITING.replace("m.content[:3]", "m.content[: 3 + 24 * loop.first]"), **settings
    )
    if is_off_plan := "hidden_act" in settings or (model_type == "lfm2" and transformers.__version__.startswith("4.")):
        unread = [32, 44, 56] if model_type == "lfm2" else unread
    with unread_tokens() as counts:
        _, out, err = command("chat", tmp_path, "--max-new-tokens", 6, stdin=b"one" * 9 + b"\ntwo\nsix\n")
    assert out.splitlines() == stock_chat(tmp_path, device, ["one" * 9, "two", "six"], tokens=6)
    assert counts == unread and err.count("through generate") == is_off_plan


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
    add, calls, handler = TextStream.add, itertools.count(1), signal.getsignal(signal.SIGINT)

    def interrupting(stream, token):
        if next(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return add(stream, token)

    with mock.patch.object(TextStream, "add", interrupting):
        status, out, err = command("chat", checkpoint, "--max-new-tokens", 12, stdin=b"Hi\nGo on\n")
    stopped, second = out.splitlines()
    assert stopped == stock_answer(checkpoint, device, "Hi", tokens=4)
    assert second == stock_answer(checkpoint, device, "Hi", stopped, "Go on", tokens=12)
    assert status == 0 and err.count("stopped]") == 1 and signal.getsignal(signal.SIGINT) is handler


def test_a_seed_top_k_and_the_context(command, checkpoint, device):
    def answer(*flags):
        return command("chat", checkpoint, "--max-new-tokens", 12, *flags, stdin=b"/bye\n")[1]

    first, again, other = (answer("--temperature", 2, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    greedy = stock_answer(checkpoint, device, "/bye", tokens=12)  # from a pipe it is a message like any other
    assert answer("--top-k", 1) == greedy + "\n" and answer("--context", 14) == greedy[:5] + "\n"
    status, _, err = command("chat", checkpoint, "--context", 2**17 + 1)
    assert status == 1 and "--context: expected 2 to 131072 tokens" in err


def test_the_switch_for_thinking(command, checkpoint, tmp_path, device):
    save_checkpoint(tmp_path, template=TEMPLATE + "{% if enable_thinking is false %}no{% endif %}")
    for flag, thinks in ("--think", True), ("--no-think", False):
        with unread_tokens() as counts:
            assert "no switch" not in command("chat", tmp_path, flag, "--max-new-tokens", 1, stdin=b"Hi\n")[2]
        assert counts == [7 if thinks else 9]
    assert "no switch for reasoning" in command("chat", checkpoint, "--think")[2]


@needs_parser
def test_on_a_terminal_the_reasoning_is_no_part_of_the_answer(command, tmp_path, device):
    save_checkpoint(tmp_path, template=TEMPLATE + "{% if enable_thinking %}<think>{% endif %}")
    with (
        mock.patch.object(prompts, "standard_input", return_value=mock.Mock(isatty=lambda: True)),
        mock.patch.object(terminal, "typed_messages", return_value=["/think on", "Hi", "/help", "/bye", "Hi"]),
    ):
        _, out, err = command("chat", tmp_path, "--max-new-tokens", 6)
    assert out == "\n" and re.search(r"\]\n.+\[6 tokens", err) and "/clear forgets" in err


@pytest.mark.installed
def test_on_a_terminal(device, tmp_path):
    checkpoint = save_checkpoint(tmp_path / "tiny", spaced=True, max_position_embeddings=2**17)
    messages = {  # Ctrl-A goes to the start of the line, Alt-Enter starts a new one, and the last is pasted
        b"there\x01Hi \r": "Hi there",
        b"one\x1b\rtwo\r": "one\ntwo",
        b"\x1b[200~/bye\r\n  six\x1b[201~\r": "/bye\n  six",
    }
    ours, theirs = pty.openpty()
    words = [*XPU_OPS, "chat", "--model", checkpoint, "--device", str(device), "--max-new-tokens", "100000"]
    variables = environment() | {"TERM": "xterm", "PYTHONUTF8": "1", "PROMPT_TOOLKIT_NO_CPR": "1"}
    chat = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs, env=variables, cwd=tmp_path)
    os.close(theirs)

    def wait_for(pattern):
        screen = b""
        while not re.search(pattern.encode(), screen, re.DOTALL):
            assert select.select([ours], [], [], 120)[0], screen
            screen += os.read(ours, 4096)

    try:
        wait_for("ends the chat.*>")
        for keys, message in messages.items():
            os.write(ours, keys)
            wait_for(re.escape(stock_answer(checkpoint, device, message, tokens=20)))
            chat.send_signal(signal.SIGINT)
            wait_for(r"tokens/s, stopped\].*>")
            os.write(ours, b"/clear\r")
            wait_for("forgotten.*>")
        os.write(ours, b"\x04")
        assert chat.wait(120) == 0
    finally:
        chat.kill()
        os.close(ours)
