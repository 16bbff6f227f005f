"""A step takes a flat batch of tokens, and the slots' states can be committed, taken back, saved and restored."""

import functools
import random

import pytest
import torch

from tests.decode.batch import Batch
from tests.decode.compare import assert_close
from tests.decode.models import shared_twins
from tests.hf.tiny import VOCABULARY
from tests.support import poisoned, same_bits
from xpu_ops.decode.graph import Heads, StateKey
from xpu_ops.decode.state import KvState, RingState, Slots
from xpu_ops.hf.decoding import program

KV, RING = StateKey(0, "kv"), StateKey(1, "recurrent")


def one(slot):
    return slice(slot, slot + 1)


class Texts:
    """Keeps the text of each of three slots, and compares each step's logits with the model's own for it."""

    def __init__(self, name, device, ahead=None):
        self.stock, model = shared_twins(name, device)
        traced = traced_once(model)
        self.batch = Batch(traced.fused, traced.angle_calls, device, 8, 3, ahead)
        self.slots, self.texts, self.random = self.batch.slots, [[], [], []], random.Random(0)

    @torch.no_grad()
    def step(self, counts, commits=True):
        runs = {slot: [self.random.randrange(VOCABULARY) for _ in range(count)] for slot, count in counts.items()}
        with poisoned():
            logits = self.batch.step(runs, commits)
        for slot in (slot for slot in runs if slot >= 0):
            text = self.texts[slot] + runs[slot]
            expected = self.stock(torch.tensor([text], device=self.stock.device), use_cache=False).logits
            assert_close(logits[slot], expected[0, -counts[slot] :])
            self.texts[slot] = text if commits else self.texts[slot]
        assert self.slots.lengths == list(map(len, self.texts))

    def take_back(self, slot, count):
        self.slots.take_back(slot, count)
        del self.texts[slot][-count:]


traced_once = functools.cache(program.trace)
each_kind = pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "gemma4_e4b", "lfm2"])


@each_kind
def test_slots_of_different_lengths_with_runs_and_idle_tokens(name, device):
    """Runs are longer than the window, and the caches move in nearly every step."""
    texts = Texts(name, device)
    for counts in {1: 8}, {2: 1, -1: 2, 0: 3}, {0: 1, 1: 1, 2: 1}, {-1: 1, 1: 4, 0: 3}, {-1: 8}, {2: 7, 1: 1}, {0: 1}:
        texts.step(counts)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss"])
def test_runs_with_a_gpus_kernels(name, device, mapping):
    texts = Texts(name, device)
    for counts in {1: 6, 0: 1}, {1: 2, -1: 2, 0: 3}:
        texts.step(counts)


@each_kind
def test_tokens_that_are_not_committed_or_are_taken_back_leave_no_trace(name, device):
    texts = Texts(name, device, ahead=4)
    texts.step({0: 4, 1: 3})
    texts.step({0: 4, 1: 4}, commits=False)
    texts.step({0: 4, 1: 1})
    texts.take_back(0, 3)
    texts.step({1: 4, 0: 2})
    texts.take_back(1, 4)
    texts.step({0: 1, 1: 1})


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss"])
def test_taking_back_is_right_as_far_as_it_is_allowed(name, device):
    texts = Texts(name, device, ahead=4)
    for _ in range(4):
        texts.step({0: 3, 1: 4})
    with pytest.raises(ValueError, match="expected to take back at most 0 tokens, got 1"):
        while True:
            texts.take_back(1, 1)
    assert 0 < len(texts.texts[1]) <= 12
    texts.step({0: 1, 1: 2})


@each_kind
def test_a_slot_is_given_to_another_sequence(name, device):
    texts = Texts(name, device)
    texts.step({0: 7, 1: 1})
    saved, text = texts.slots.save(one(0)), list(texts.texts[0])
    texts.step({0: 2, 1: 3, 2: 3})
    texts.slots.restore(one(1), len(text), saved.get, 20)
    texts.batch.clear(2)
    texts.texts[1:] = text, []
    with pytest.raises(ValueError, match="at most 0 tokens"):
        texts.slots.take_back(1, 1)
    texts.step({0: 1, 1: 1, 2: 1})
    texts.step({2: 2, 1: 6})


def test_idle_tokens_change_no_state(device):
    texts = Texts("qwen3_5_moe", device)
    texts.step({0: 3, 1: 2, 2: 3})
    texts.slots.reserve(8)
    before = [state.memory.clone() for state in texts.slots.states.values()]
    texts.step({-1: 8})
    assert all(map(same_bits, before, (state.memory for state in texts.slots.states.values())))


def numbered_slots(window, device):
    kv = KvState(Heads(2, 4, window, 1.0, 0.0), 2, window, torch.float32, device)
    return Slots({KV: kv, RING: RingState((3,), 2, 2, torch.float32, device)}, 2)


def append(slots, slot):
    """Writes a token as the kernels would: its key, and the state after it, hold the length that it leads to."""
    position, (kv, ring) = slots.lengths[slot], slots.states.values()
    kv.memory[:, :, kv.starts[slot] + position] = ring.memory[slot, (position + 1) % 3] = 100 * slot + position + 1
    slots.run(one(slot))
    slots.commit(one(slot))


@pytest.mark.parametrize("window", [0, 4])
def test_growth_keeps_each_slot_and_a_window_stays_small(window, device):
    slots, moves = numbered_slots(window, device), []
    for number in range(30):
        slots.reserve(1) if number % 4 else slots.reserve(5, moves.append)
        for slot in range(1 + number % 2):
            append(slots, slot)
            length = slots.lengths[slot]
            expected = [100 * slot + n for n in range(1, length + 1)][1 - window if window else 0 :]
            assert all(x[0, 1, :, 3].tolist() == expected for x in slots.held(one(slot), KV))
            assert slots.held(one(slot), RING)[0].tolist() == [[expected[-1]] * 3]
    assert moves == [KV] * 8
    assert slots.states[KV].memory.shape[2] == 2 * (5 + (window - 1 if window else 28))


def test_a_step_that_was_not_committed_shortens_the_reach(device):
    slots = numbered_slots(0, device)
    slots.reserve(9)
    for _ in range(5):
        append(slots, 0)
    slots.run(one(0))
    with pytest.raises(ValueError, match="at most 1 tokens, got 2"):
        slots.take_back(0, 2)
    with pytest.raises(ValueError, match="got -1"):
        slots.take_back(0, -1)
    slots.take_back(0, 1)
    assert slots.lengths == [4, 0] and slots.held(one(0), RING)[0].tolist() == [[4] * 3]
