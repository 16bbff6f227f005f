"""Continuous batching, kept prefixes and drafts, against stock transformers."""

import contextlib
import itertools
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu_ops
from tests.decode.models import each_model, stock_model
from tests.decode.test_draft_head import save_with_head
from tests.server.engines import job_of, run, scheduler_of, stock_tokens, text, tokens_of, twins_of
from tests.support import CPU
from xpu_ops.decode import arena, picker
from xpu_ops.decode.fuse.stateful import StateForm
from xpu_ops.decode.graph import StateKey
from xpu_ops.decode.picker import Steering
from xpu_ops.decode.prompts import PromptRule
from xpu_ops.decode.sampler import Rules
from xpu_ops.engine import scheduler as scheduling
from xpu_ops.engine.lookup import LookupDrafter
from xpu_ops.engine.pacing import Pacer
from xpu_ops.engine.prefixes import shared_length
from xpu_ops.engine.runner import Runner
from xpu_ops.engine.sizing import Wishes, sizes_for
from xpu_ops.hf.decoding.drafting import DraftRequest
from xpu_ops.hf.serving.in_turn import InTurn
from xpu_ops.hf.serving.prefill import Prefill
from xpu_ops.hf.serving.settings import defaults_of

# Attention alone, a sliding window, and recurrent layers.
each_kind = pytest.mark.parametrize("name", ["llama", "ungated", "qwen3_5"])


class Eager(Pacer):
    def best_count(self, chances):
        return len(chances)


LOOK_UP = DraftRequest(3, look_up=LookupDrafter, pacer=Eager)


@contextlib.contextmanager
def cramped():
    """Sequences outgrow their stretches, windows move back, and prompts come in several chunks, by either route."""
    with (
        mock.patch.object(scheduling, "room_after", lambda _: 3),
        mock.patch.multiple(scheduling, _CHUNK_IN_COMPANY=13, _WORTH_SAVING=2),
        mock.patch.multiple(arena, _SLACK=9, _LONGEST_MOVE=5),
        mock.patch.object(PromptRule, "takes", lambda _, tokens, past: tokens <= 8),
    ):
        yield


def assert_tidy(scheduler):
    passages = sorted(scheduler.prefixes.passages, key=lambda passage: passage.start)
    assert all(a.start + a.capacity <= b.start for a, b in itertools.pairwise(passages))
    assert all(0 <= x.start <= scheduler.sizes.pool - x.capacity for x in passages)
    assert scheduler.prefixes._checkpoint_bytes() <= scheduler.sizes.checkpoint_bytes


_ARRIVALS = st.tuples(
    st.integers(0, 6),  # ticks before it
    st.integers(0, 7),  # which earlier text it starts as
    st.sampled_from([0, 0.5, 0.9, 1, 1]),  # how much of that
    st.integers(1, 30),  # new tokens
    st.integers(1, 24),  # its limit
    st.sampled_from([None, None, None, 0, 2, 7]),  # ticks until it is cancelled
    st.sampled_from([1.0, 1.0, 1.4]),
)


@pytest.mark.parametrize(
    ("name", "drafts"), [("llama", "look-up"), ("ungated", "model"), ("qwen3_5", "look-up"), ("qwen3_5", "head")]
)
def test_jobs_that_join_leave_share_prefixes_and_get_evicted(name, drafts, device, tmp_path, caplog):
    stock, ours = twins_of(name, device)
    request = LOOK_UP if drafts == "look-up" else DraftRequest(3, stock if drafts == "model" else None, pacer=Eager)
    if drafts == "head":
        save_with_head(stock_model(name, CPU), tmp_path)
        ours = xpu_ops.load(tmp_path, device=device, draft_head=True)
    stops, seen = (5, 9, 60), {"cached": 0, "preempted": 0, "compacted": 0}
    with cramped():
        scheduler = scheduler_of(ours, request, context=72, slots=3, pool=76, prefixes=3, checkpoint_bytes=60_000)

    @settings(max_examples=14)
    @given(st.lists(_ARRIVALS, min_size=5, max_size=8))
    def check(arrivals):
        jobs, leaving, ticks = [], {}, itertools.count()

        def tick():
            now, before = next(ticks), list(scheduler._running)
            for job in leaving.pop(now, ()):
                job.is_cancelled = True
            scheduler.tick()
            seen["preempted"] += any(run in scheduler._waiting for run in before)
            assert_tidy(scheduler)
            if solo := scheduler._solo:
                assert solo._drafter._text == solo.tokens[: solo._known]
            return now

        for wait, parent, share, count, limit, leaves, penalty in arrivals:
            now = max(tick() for _ in range(wait + 1))
            earlier = jobs[parent % len(jobs)] if jobs else job_of([], 0)
            start = earlier.prompt + tokens_of(earlier)
            prompt = (start[: int(share * len(start))] + text(count, len(jobs) % 3))[: 72 - limit]
            jobs.append(job_of(prompt, limit, Rules(penalty, stops), mark=len(prompt) // 2))
            scheduler.add(jobs[-1])
            if leaves is not None:
                leaving.setdefault(now + 1 + leaves, []).append(jobs[-1])
        while len(scheduler):
            tick()
        assert all(passage.slot is None for passage in scheduler.prefixes.passages)
        for job in jobs:
            expected = stock_tokens(stock, job.prompt, job.limit, stops, repetition_penalty=job.rules.penalty)
            assert not any(update.error for update in job.updates)
            assert tokens_of(job) == (expected[: len(tokens_of(job))] if job.is_cancelled else expected)
            assert job.is_cancelled or job.updates[-1].finish == ("stop" if expected[-1] in stops else "length")
            seen["cached"] += job.cached > 0

    compact = scheduler.prefixes._compact
    with cramped(), torch.no_grad(), mock.patch.object(scheduler.prefixes, "_compact", side_effect=compact) as counted:
        check()
    seen["compacted"] = counted.call_count
    assert all(seen.values()) and "without drafts" not in caplog.text, seen


@each_model
def test_a_second_turn_and_a_rewritten_one(name, device):
    stock, ours = twins_of(name, device)
    scheduler = scheduler_of(ours)
    first = job_of(text(70), 6, mark=30)
    (answer,) = run(scheduler, first)
    prompts = [first.prompt + answer + text(3, 1), first.prompt[:-3] + text(40, 2), first.prompt[:35] + text(9, 3)]
    later = [job_of(prompt, 5) for prompt in prompts]
    assert [answer, *run(scheduler, *later)] == [stock_tokens(stock, job.prompt, job.limit) for job in (first, *later)]
    is_cuttable = not scheduler.runner.arena.checkpoint_bytes
    assert [job.cached for job in (first, *later)] == ([0, 75, 67, 35] if is_cuttable else [0, 75, 62, 30])


def test_the_state_at_the_last_user_message_outlasts_many_turns_with_tools(device):
    scheduler, prompt = scheduler_of(twins_of("qwen3_5", device)[1]), text(20)
    for turn, mark in enumerate([20, 62, 62, 62, 62]):
        job = job_of(prompt + text(40 if turn < 2 else 25, turn), 2, mark=mark)
        prompt = job.prompt + run(scheduler, job)[0]
    rewritten = job_of(prompt[:70] + text(5, 9), 1)
    run(scheduler, rewritten)
    assert rewritten.cached == 61


def test_a_window_that_holds_the_whole_context(device):
    stock, ours = twins_of("ungated", device)
    scheduler = scheduler_of(ours, context=4)
    with mock.patch.object(PromptRule, "takes", lambda *_: False):
        for prompt in text(2), text(3):
            job = job_of(prompt, 4 - len(prompt))
            assert run(scheduler, job) == [stock_tokens(stock, prompt, job.limit)]
    assert job.cached == 2 and not scheduler.runner.arena.checkpoint_bytes


def mixed_jobs():
    rules = [
        (Rules(temperature=0.8, top_k=20, draws=True, seed=1), Steering()),
        (Rules(temperature=0.8, top_k=20, draws=True, seed=1 + (1 << 40)), Steering()),
        (Rules(1.3, top_p=0.8, draws=True, seed=2), Steering({7: 2.0}, 0.5, -0.3)),
        (Rules(temperature=0.3, min_p=0.1, draws=True, seed=3), Steering(presence=1.0)),
        (Rules(stops=tuple(range(64)), least_length=40), Steering(frequency=-0.5)),
        (Rules(), Steering()),
    ]
    return [job_of(text(8) * 3, 24, own, steering=steering, likeliest=2) for own, steering in rules]


@each_kind
@pytest.mark.parametrize("drafts", ["look-up", "model"])
def test_neither_neighbours_nor_drafts_change_a_job(name, drafts, device):
    stock, ours = twins_of(name, device)
    together = run(scheduler_of(ours, slots=6), *(jobs := mixed_jobs()))
    drafting = scheduler_of(ours, LOOK_UP if drafts == "look-up" else DraftRequest(3, stock, pacer=Eager))
    with mock.patch.object(Runner, "verify", autospec=True, side_effect=Runner.verify) as verify:
        for job, other, expected in zip(mixed_jobs(), jobs, together, strict=True):
            assert run(drafting, job) == [expected]
            own, theirs = ([update.odds.own for update in x.updates] for x in (job, other))
            assert own == pytest.approx(theirs, abs=1e-3)
            if job.rules.seed == 1 and drafts == "model":  # it draws with the same noise, so every draft is right
                assert verify.call_count <= 7
    assert verify.call_count and len(set(map(tuple, together))) == 6


@pytest.mark.parametrize("backend", ["batched", "in turn"])
@pytest.mark.parametrize(
    ("rules", "steering"),
    [
        (Rules(), Steering({3: 1.5, 90: -100.0}, frequency=0.4)),
        (Rules(1.2), Steering(presence=-0.7, frequency=0.2)),
        (Rules(stops=tuple(range(100)), least_length=18), Steering()),
    ],
)
def test_the_rules_and_the_odds_follow_their_definitions(backend, rules, steering, device):
    stock, ours = twins_of("llama", device)
    job = job_of(text(12), 20, rules, steering=steering, likeliest=3, scores_prompt=True)
    with mock.patch.object(scheduling, "_CHUNK_SCORED", 5):
        (answer,) = run(scheduler_of(ours) if backend == "batched" else InTurn(stock, True), job)
    tokens = job.prompt + answer
    logits = stock(torch.tensor([tokens], device=device)).logits[0].detach().double().cpu()
    for place, token in enumerate(answer):
        scores, seen = logits[11 + place].clone(), tokens[: 12 + place]
        scores[seen] = torch.where(scores < 0, scores * rules.penalty, scores / rules.penalty)[seen]
        counts = torch.tensor(answer[:place], dtype=torch.int64).bincount(minlength=128)
        scores -= steering.frequency * counts + steering.presence * (counts > 0)
        scores[list(steering.bias)] += torch.tensor(list(steering.bias.values()))
        if len(seen) < rules.least_length:
            scores[list(rules.stops)] = -math.inf
        assert token == scores.argmax()
    odds = job.prompt_odds + [update.odds for update in job.updates if update.odds]
    for each, token, logs in zip(odds, tokens[1:], logits[:-1].log_softmax(-1), strict=True):
        assert each.own == pytest.approx(logs[token].item(), abs=1e-3)
        assert [other for other, _ in each.likeliest] == logs.topk(3).indices.tolist()


class Evens:
    """Allows even tokens, and raises after `most` of them."""

    def __init__(self, most=math.inf):
        self.tokens, self.most = [], most

    def add(self, token):
        self.tokens.append(token)

    def masks(self, drafts):
        if len(self.tokens) >= self.most:
            raise ValueError("too complex")
        return [b"\x55" * 16] * (1 + len(list(itertools.takewhile(lambda token: token % 2 == 0, drafts))))


def test_a_constraint_holds_with_drafts_and_in_turn(device):
    stock, ours = twins_of("llama", device)
    expected = stock_tokens(stock, text(8) * 3, 30, suppress_tokens=list(range(1, 128, 2)))
    for backend in scheduler_of(ours), scheduler_of(ours, LOOK_UP), InTurn(stock, False):
        job = job_of(text(8) * 3, 30, constraint=Evens())
        assert run(backend, job) == [expected] and job.constraint.tokens[:29] == expected[:29]


@each_kind
@torch.no_grad()
def test_a_job_that_fails_or_runs_out_of_memory_harms_no_other(name, device):
    stock, ours = twins_of(name, device)
    scheduler, read = scheduler_of(ours, slots=5), Prefill.__call__

    def scarce(prefill, slot, tokens, *rest):
        if len(tokens) > 20 or 0 in tokens:
            raise torch.OutOfMemoryError("no memory")
        return read(prefill, slot, tokens, *rest)

    good = [job_of(text(length, length), 12) for length in (5, 90)]
    banned = Steering(dict.fromkeys(range(128), -math.inf))
    bad = [job_of(text(6), 9, constraint=Evens(3)), job_of(text(7), 9, steering=banned), job_of([*text(30), 0], 9)]
    with mock.patch.object(Prefill, "__call__", scarce), mock.patch.object(PromptRule, "takes", lambda *_: False):
        for job in bad:
            scheduler.add(job)
        assert run(scheduler, *good) == [stock_tokens(stock, job.prompt, 12) for job in good]
    assert [str(job.updates[-1].error)[:9] for job in bad] == ["too compl", "no token ", "no memory"]
    assert all(passage.slot is None for passage in scheduler.prefixes.passages)


@torch.no_grad()
def test_neither_a_jobs_odds_nor_a_drafter_that_fails_harms_a_text(device, caplog):
    stock, ours = twins_of("llama", device)
    scheduler, scored = scheduler_of(ours, LOOK_UP), job_of(text(4), 9, likeliest=1)
    with (
        mock.patch.object(picker, "queue_odds", side_effect=torch.OutOfMemoryError()),
        mock.patch.object(LookupDrafter, "propose", side_effect=torch.OutOfMemoryError()),
    ):
        scheduler.add(other := job_of(text(8) * 3, 40))
        scheduler.tick()
        scheduler.add(scored)
        run(scheduler)
    assert tokens_of(other) == stock_tokens(stock, other.prompt, 40) and caplog.text.count("without drafts") == 1
    assert isinstance(scored.updates[-1].error, torch.OutOfMemoryError)


def test_whole_numbers_in_a_generation_config_serve_a_draft_model(device, caplog):
    stock, ours = twins_of("llama", device)
    rules = defaults_of(mock.Mock(spec=[], top_p=1, temperature=2, repetition_penalty=1, min_p=0)).rules
    scheduler = scheduler_of(ours, DraftRequest(3, stock, pacer=Eager))
    assert run(scheduler, job_of(text(5), 9, rules)) == [stock_tokens(stock, text(5), 9)]
    assert "without drafts" not in caplog.text


@torch.no_grad()
def test_after_a_step_fails_the_engine_goes_on(device):
    stock, ours = twins_of("llama", device)
    scheduler, lost = scheduler_of(ours), job_of(text(5), 9)
    with mock.patch.object(Runner, "step", side_effect=RuntimeError("lost")), pytest.raises(RuntimeError, match="lost"):
        run(scheduler, lost)
    assert run(scheduler, job_of(text(5), 9)) == [stock_tokens(stock, text(5), 9)]


@torch.no_grad()
def test_a_long_prompt_is_read_between_the_others_tokens_and_once_for_all_who_share_it(device):
    scheduler, stream = scheduler_of(twins_of("llama", device)[1]), job_of(text(3), 60)
    scheduler.add(stream)
    scheduler.tick()
    long = [job_of(text(150, 1), 1) for _ in range(3)]
    with mock.patch.object(scheduling, "_CHUNK_IN_COMPANY", 10):
        for job in long:
            scheduler.add(job)
        while not long[0].updates:
            scheduler.tick()
    assert len(stream.updates) >= 15
    run(scheduler)
    assert [job.cached for job in long] == [0, 149, 149]


def test_the_least_recently_used_conversation_goes_first(device):
    scheduler = scheduler_of(twins_of("llama", device)[1], context=60, pool=130)
    jobs = [job_of(text(40, seed), 1) for seed in (1, 2, 3, 1, 4, 1, 3, 2)]
    for job in jobs:
        run(scheduler, job)
    assert [job.cached for job in jobs] == [0, 0, 0, 39, 0, 39, 39, 0]


@given(st.lists(st.integers(0, 1), max_size=90), st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_shared_length(start, one, other):
    one, other = start + one, start + other
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    assert shared_length(one, other) == len(list(pairs))


def forms_of(full, sliding=0, recurrent=0):
    forms = [arena.KvForm(8, 128, 0, torch.bfloat16)] * full + [arena.KvForm(8, 256, 1024, torch.bfloat16)] * sliding
    forms += [StateForm((32, 128, 128), torch.float32)] * recurrent
    return {StateKey(layer, "kv"): form for layer, form in enumerate(forms)}


@pytest.mark.parametrize(
    ("forms", "gigabytes", "slots"),
    [(forms_of(32), 1.5, 16), (forms_of(8, 0, 24), 5, 16), (forms_of(8, 0, 24), 1, 3), (forms_of(4, 40), 3.5, 3)],
)
def test_the_defaults_fill_the_memory_and_no_more(forms, gigabytes, slots):
    wishes = Wishes(int(gigabytes * 1e9), 1 << 18)
    sizes = sizes_for(wishes, forms, 1024, drafts=True)
    used = sizes.slots * arena.slot_bytes(forms, sizes.drafts + 1) + sizes.checkpoint_bytes
    used += sizes.pool * arena.token_bytes(forms) + sizes.context * 1024
    assert 0.99 * wishes.memory < used <= wishes.memory
    assert sizes.slots == slots and 8000 < sizes.context <= sizes.pool and sizes.drafts
    assert sizes.checkpoint_bytes >= arena.slot_bytes(forms, 1, 0)
    with pytest.raises(ValueError, match=r"a context of \d+ tokens fits .* smaller --context"):
        sizes_for(wishes._replace(context=1 << 18), forms, 1024, drafts=True)
