"""Look-up's drafts, and how many drafts a step takes, on a clock that the tests set."""

import itertools
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from xpu_ops.decode.plans import size_for
from xpu_ops.decode.sampler import Sampler
from xpu_ops.engine import speculation
from xpu_ops.engine.lookup import LookupDrafter
from xpu_ops.engine.pacing import Pacer
from xpu_ops.engine.reading import ModelDrafter

FLAT, STEEP = 0.03, 1.0  # what each further token adds to a step: on matrix units, and where nothing is shared


class Simulation:
    """Follows a text, and counts time in plain steps."""

    def __init__(self, slope):
        self.slope, self.now, self.sizes, self.waits = slope, 0.0, [], 0

    def step(self):
        self.now += 1
        self.sizes.append(1)

    def verify(self, tokens):
        self.sizes.append(size := size_for(len(tokens)))
        self.now += 1 + self.slope * (size - 1)
        return SimpleNamespace(ids=range(size), logits=torch.empty(size, 1))

    def time_for(self, text, drafter, costs=None):
        sampler = SimpleNamespace(vocabulary=1 << 20)
        own = speculation.Speculation(drafter, 15, sampler, Pacer({} if costs is None else costs), 0)
        with mock.patch.object(speculation, "perf_counter", lambda: self.now):
            for token in text:
                self.waits += (waits := own.waits)
                own.add(token)
                own.next_logits(self, 15) if waits else self.step()
        return self.now / len(text)


def noise(count, vocabulary=1000, seed=0):
    return random.Random(seed).choices(range(vocabulary), k=count)


def edited(text):
    return [token + (number % 25 == 0) for number, token in enumerate(text)]


@given(st.lists(st.integers(0, 3), max_size=12), st.lists(st.integers(0, 3), min_size=1, max_size=12))
def test_a_draft_is_what_followed_a_longest_earlier_match(prompt, new):
    drafter = LookupDrafter(prompt)
    for count, token in enumerate(new, 1):
        drafter.add(token)
        text = prompt + new[:count]

        def matched(end, text=text):
            return next((n for n in range(min(end, 4), 0, -1) if text[end - n : end] == text[-n:]), 0)

        best = max(map(matched, range(len(text))))
        assert bool(drafter.chances(3)) == bool(best)
        if best:
            ends = [end for end in range(len(text)) if matched(end) == best]
            assert drafter.propose(3) in [(text[end:] * 3)[:3] for end in ends]


def test_look_up_pays_on_an_edit_where_a_step_is_shared():
    simulation = Simulation(FLAT)
    assert simulation.time_for(edited(noise(300)), LookupDrafter(noise(300))) < 0.35 and 16 in simulation.sizes


@pytest.mark.parametrize("slope", [FLAT, STEEP])
def test_look_up_that_is_seldom_right_costs_little_and_leaves_the_loop_running_ahead(slope):
    simulation = Simulation(slope)
    assert simulation.time_for(noise(400, 40, seed=1), LookupDrafter(noise(400, 40))) < 1.02
    assert simulation.waits < 40


def test_right_drafts_are_cut_back_where_a_step_shares_nothing_and_that_is_remembered():
    costs, first, second = {}, Simulation(1.2), Simulation(1.2)
    for simulation in first, second:
        assert simulation.time_for(noise(300), LookupDrafter(noise(300)), costs) < 1.02
    assert 0 < sum(size > 1 for size in first.sizes) <= 4 and set(second.sizes) == {1}


def test_a_cost_that_was_measured_badly_fades():
    costs = {2: 5.0}
    times = [Simulation(FLAT).time_for(noise(60), LookupDrafter(noise(60)), costs) for _ in range(20)]
    assert times[0] == 1 and times[-1] < 0.4


@pytest.mark.parametrize(
    ("right_from", "cost", "slow_starts", "low", "high"),
    [(0, 0.1, 0, 0, 0.3), (0, 1.5, 0, 1, 1.05), (999, 0.1, 0, 1, 1.06), (50, 0.1, 0, 0, 0.6), (0, 0.1, 2, 0, 0.4)],
)
def test_a_draft_model_is_used_while_it_is_right_and_cheap(right_from, cost, slow_starts, low, high, device):
    simulation, text = Simulation(FLAT), noise(400, 50)
    ahead, delays = itertools.count(), [8] * slow_starts

    def logits(place):
        simulation.now += cost
        token = text[place % len(text)] + (place < right_from)
        return torch.nn.functional.one_hot(torch.tensor([token], device=device), 51).float()

    def read(known):
        nonlocal ahead
        simulation.now += delays.pop() if delays else 0
        ahead = itertools.count(len(known) + 1)
        return logits(len(known))

    tokens = torch.zeros(1, dtype=torch.int64, device=device)
    leader = Sampler(tokens, tokens.int(), 51)
    leader.join_stream()
    reader = SimpleNamespace(sampler=leader.another(), longest=1e9, read=read, step=lambda: logits(next(ahead)))
    assert low <= simulation.time_for(text, ModelDrafter(reader, [], leader)) < high
