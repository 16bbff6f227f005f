"""Generating with a stock model and a patched one, side by side."""

import contextlib
import copy
from unittest import mock

import torch
import transformers

import xpu_ops
from tests.hf.compare import TOLERANCE
from tests.hf.tiny import tiny_model, tokens
from xpu_ops.decode.plan import Plan
from xpu_ops.decode.prompts import PromptRule
from xpu_ops.engine.pacing import Pacer
from xpu_ops.engine.runner import Runner
from xpu_ops.hf.decoding import seams
from xpu_ops.hf.decoding.session import Session
from xpu_ops.hf.decoding.stepper import Stepper

STEPS = 12


def pair(model_type, device, **settings):
    """A stock model, and its patched copy."""
    stock = tiny_model(model_type, **settings).to(device)
    stock.generation_config.eos_token_id = None
    model = copy.deepcopy(stock)
    xpu_ops.patch(model)
    return stock, model


def padded(device, rows=3, length=9):
    ids = tokens(rows, length, device)
    mask = (torch.arange(length) >= torch.arange(rows)[:, None] * 3 % length).long().to(device)
    return {"input_ids": ids * mask, "attention_mask": mask}


def next_turn(inputs, output, more=None):
    """The text so far, and then that of `more`."""
    ids, mask = output.sequences, inputs["attention_mask"]
    mask = torch.cat([mask, torch.ones_like(ids[:, mask.shape[1] :])], 1)
    whole = {"input_ids": ids, "attention_mask": mask}
    return {name: torch.cat([x, more[name]], 1) for name, x in whole.items()} if more else whole


@contextlib.contextmanager
def replays():
    """A list that gets an entry for each step that a plan takes."""
    taken, replay = [], Plan.replay
    with mock.patch.object(Plan, "replay", lambda *arguments: taken.append(replay(*arguments))):
        yield taken


def cache_of(output):
    return output[seams.cache_name(output)]


def run(model, inputs, seed=0, **options):
    options = {"max_new_tokens": STEPS, "pad_token_id": 0, "do_sample": False, **options}
    torch.manual_seed(seed)
    return model.generate(**inputs, return_dict_in_generate=True, output_logits=True, output_scores=True, **options)


def logits_along(model, text, prompt, **options):
    """The logits before each token of `text` after the first `prompt`, from a `generate` that has to follow it."""

    def follow(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter_(1, text[:, ids.shape[1], None], 0)

    options["max_new_tokens"] = text.shape[1] - prompt
    options["logits_processor"] = transformers.LogitsProcessorList([follow])
    return torch.stack(run(model, {"input_ids": text[:, :prompt]}, eos_token_id=None, **options).logits)


def assert_close(got, expected):
    size = expected.nan_to_num(neginf=0).abs().max().item()
    torch.testing.assert_close(got, expected, rtol=0, atol=TOLERANCE * size)


def assert_same_output(got, expected):
    assert torch.equal(got.sequences, expected.sequences)
    for name in "logits", "scores":
        assert_close(torch.stack(got[name]), torch.stack(expected[name]))
    assert_same_cache(cache_of(got), cache_of(expected))


def assert_same_cache(ours, theirs):
    assert type(ours) is type(theirs) and int(ours.get_seq_length()) == int(theirs.get_seq_length())
    for a, b in zip(ours.layers, theirs.layers, strict=True):
        assert type(a) is type(b) and states_of(a).keys() == states_of(b).keys()
        assert not hasattr(a, "get_seq_length") or int(a.get_seq_length()) == int(b.get_seq_length())
        for name, state in states_of(a).items():
            assert_close(state, states_of(b)[name])


def states_of(layer):
    states = {name: getattr(layer, name, None) for name in ("keys", "values")}
    for name in "conv_states", "recurrent_states":
        states |= {(name, number): x for number, x in getattr(layer, name, {}).items()}
    return {name: x for name, x in states.items() if x is not None}


def assert_planned(stock, model, inputs, **options):
    """The same output as stock's, where the plan takes each step after the prefill."""
    expected = run(stock, inputs, **options)
    with model_calls(model) as calls:
        got = run(model, inputs, **options)
    assert_same_output(got, expected)
    assert len(calls) == 1
    return got, expected


@contextlib.contextmanager
def model_calls(model):
    """A list that gets an entry for each prefill of the plan's loop, and for each later step through `forward`."""
    calls, prefill, forward = [], Stepper.prefill, Stepper._forward
    with (
        mock.patch.object(Stepper, "prefill", lambda *arguments: calls.append(prefill(*arguments))),
        mock.patch.object(Stepper, "_forward", lambda *arguments: calls.append(forward(*arguments))),
    ):
        yield calls


@contextlib.contextmanager
def all_drafts():
    """Every draft on offer is verified, whatever that costs. Gives the tokens of each step that has drafts."""
    steps, verify, served = [], Session.verify, Runner.verify
    with (
        mock.patch.object(Pacer, "best_count", lambda _, chances: len(chances)),
        mock.patch.object(Session, "verify", lambda own, tokens: steps.append(tokens) or verify(own, tokens)),
        mock.patch.object(Runner, "verify", lambda own, *given: steps.append(given[1]) or served(own, *given)),
    ):
        yield steps


@contextlib.contextmanager
def prompts_through(route, least=8, most=128):
    """Has "plan" or "forward" read every prompt that it can, whichever is faster. Gives the shapes that plans read."""
    shapes, read = [], Session.read

    def noting(session, ids, *_):
        shapes.append(tuple(ids.shape))
        return read(session, ids, least, most)

    with (
        mock.patch.object(PromptRule, "takes", lambda *_: route == "plan"),
        mock.patch.object(Session, "read", noting),
    ):
        yield shapes
