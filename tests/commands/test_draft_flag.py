"""`--draft`, of `chat` and `generate`."""

from unittest import mock

import pytest
import torch

from tests.commands.support import save_checkpoint
from tests.decode.compare import all_drafts
from tests.decode.models import stock_model
from tests.decode.test_draft_head import save_with_head
from tests.support import CPU
from xpu_ops.decode import Unplannable
from xpu_ops.hf.decoding import loop

_TURNS = b"abcabcabc\nabcabc again\n"


@pytest.mark.parametrize("name", ["chat", "generate"])
@pytest.mark.parametrize("way", [None, "lookup", "model", "head"])
def test_drafts_are_verified_and_leave_the_answers(name, way, command, checkpoint, tmp_path):
    if way == "head":
        save_checkpoint(checkpoint := tmp_path, model=(model := stock_model("qwen3_5", CPU)))
        save_with_head(model, checkpoint)
    flags = ["--max-new-tokens", 24, *["--quiet"] * (name == "generate")]
    with all_drafts() as steps:
        expected = command(name, checkpoint, *flags, "--draft", "none", stdin=_TURNS)[:2]
        assert expected[0] == 0 and not steps
        flags += ["--draft", checkpoint if way == "model" else way] if way else []
        assert command(name, checkpoint, *flags, stdin=_TURNS)[:2] == expected
    assert steps


@pytest.mark.parametrize("name", ["chat", "generate"])
def test_look_up_leaves_the_cache_and_a_call_off_the_plan_to_plain_search(name, command, checkpoint):
    """For its own drafts transformers samples other tokens, and version 4 makes a KV cache without windows."""
    flags, answers = ["--max-new-tokens", 24, "--temperature", 0.2, *["--quiet"] * (name == "generate")], []
    flags += ["--seed", 0] * (name == "chat")
    for drafts in ["--draft", "none"], []:
        torch.manual_seed(0)
        with mock.patch.object(loop, "check_call", side_effect=Unplannable("it is refused")):
            answers.append(command(name, checkpoint, *flags, *drafts, stdin=_TURNS)[:2])
    assert answers[0][0] == 0 and answers[1] == answers[0]


def test_mistakes(command, checkpoint, tmp_path):
    other = save_checkpoint(tmp_path / "other", vocab_size=140)
    unplanned = save_checkpoint(tmp_path / "mish", hidden_act="mish")
    for model, way, message in [
        (checkpoint, other, "--draft: expected a model with the vocabulary of"),
        (checkpoint, tmp_path / "missing", "does not exist: give --draft a checkpoint's folder"),
        (checkpoint, "head", "a head that drafts is read for Qwen3.5"),
        (unplanned, "lookup", "--draft needs the decode plan"),
    ]:
        status, _, error = command("generate", model, "--draft", way, "--quiet", "Hi")
        assert status == 1 and message in error
    assert command("generate", unplanned, "--quiet", "--max-new-tokens", 2, "Hi")[0] == 0
