"""The sampling kernels, against transformers' processors and torch.multinomial."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import each_float
from xpu_ops.decode.picker import Pick, Picker, Steering
from xpu_ops.decode.sampler import Progress, Rules, Sampler

transformers = pytest.importorskip("transformers")


def sampler_for(batch_size, vocabulary, device):
    tokens = torch.full((batch_size,), -7, device=device)
    return Sampler(tokens, tokens.int(), vocabulary)


def choose(logits, rules, prompt=None, length=0, finished=0, pad=0):
    sampler = sampler_for(*logits.shape, logits.device)
    sampler.begin(rules, prompt)
    scores = torch.full(logits.shape, torch.nan, device=logits.device)
    sampler.choose(logits, length, Progress(7, finished, pad), scores)
    tokens = sampler.read()
    assert (sampler.tokens.tolist(), sampler.positions.tolist()) == (tokens, [7] * len(tokens))
    return tokens, scores


def stock_scores(logits, rules, prompt):
    t, scores = transformers, logits.float()
    for is_on, make, value in (
        (rules.penalty != 1, t.RepetitionPenaltyLogitsProcessor, rules.penalty),
        (rules.temperature != 1, t.TemperatureLogitsWarper, rules.temperature),
        (rules.top_k, t.TopKLogitsWarper, rules.top_k),
        (rules.top_p < 1, t.TopPLogitsWarper, rules.top_p),
        (rules.min_p, t.MinPLogitsWarper, rules.min_p),
    ):
        scores = make(value)(prompt, scores) if is_on else scores
    return scores


def check(logits, rules):
    prompt = torch.randint(logits.shape[1], (len(logits), 40), device=logits.device)
    expected = stock_scores(logits, rules, prompt)
    torch.manual_seed(3)
    tokens, scores = choose(logits, rules, prompt)
    # Which of equal scores top-p drops is up to torch's sort.
    torch.testing.assert_close(scores.sort().values, expected.sort().values, rtol=2e-7, atol=0)
    if rules.top_p == 1 or logits.dtype == torch.float32:
        torch.testing.assert_close(scores, expected, rtol=2e-7, atol=0)
    torch.manual_seed(3)
    assert tokens == torch.multinomial(scores.softmax(-1), 1).flatten().tolist()


@given(
    shape=st.tuples(st.integers(1, 8), st.sampled_from([1, 2, 31, 33, 1000, 5003])),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    spread=st.sampled_from([0.1, 3.0, 30.0]),
    penalty=st.sampled_from([1.0, 1.3]),
    temperature=st.sampled_from([1.0, 0.7, 2.0]),
    top_k=st.sampled_from([0, 1, 5, 50, 700]),
    top_p=st.sampled_from([1.0, 0.9, 0.3, 0.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_any_rules(device, mapping, shape, dtype, spread, penalty, temperature, top_k, top_p, min_p):
    torch.manual_seed(shape[1])
    check(
        (torch.randn(shape) * spread).to(device, dtype),
        Rules(penalty, (), 0, temperature, top_k, top_p, min_p, draws=True),
    )


@pytest.mark.parametrize("filters", [{}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.6}], ids=str)
def test_a_real_vocabulary(filters, device, mapping):
    check((torch.randn(2, 128256) * 3).to(device, torch.bfloat16), Rules(temperature=0.7, **filters, draws=True))


def test_top_k_keeps_ties_and_top_p_the_later_of_them(device, mapping):
    logits = torch.tensor([[1.0, 0.0, -0.0, 0.0, -1.0] * 100], device=device)
    assert choose(logits, Rules(top_k=101, draws=True))[1].isfinite().sum() == 400
    kept = choose(logits, Rules(top_k=3, top_p=0.095, draws=True))[1].isfinite().nonzero()[:, 1]
    assert kept.tolist() == list(range(450, 500, 5))


@each_float
def test_greedy_takes_the_first_of_the_highest(dtype, device, mapping):
    logits = torch.randint(-9, 9, (4, 4099)).to(device, dtype)
    logits[1], logits[2, 3000], logits[3] = -torch.inf, torch.nan, -logits[3].abs()
    assert choose(logits, Rules())[0] == logits.cpu().float().argmax(-1).tolist()


@pytest.mark.parametrize("noise", [0.0, 1e-45, 3e38])
def test_an_impossible_token_is_never_chosen(noise, device, mapping):
    logits = torch.full((1, 200), -torch.inf, device=device)
    logits[0, 77] = -5
    with mock.patch.object(torch.Tensor, "exponential_", lambda x: x.fill_(noise)):
        assert choose(logits, Rules(draws=True))[0] == [77]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_no_distribution_raises(bad, device):
    with pytest.raises(RuntimeError, match="sample: expected scores to draw a token from"):
        choose(torch.tensor([[1.0, 2.0], [bad, -torch.inf]], device=device), Rules(draws=True))


def test_stop_tokens_wait_and_finished_rows_get_the_pad(device):
    logits, rules = torch.arange(6.0, device=device).expand(2, -1), Rules(stops=(5, 4, 99), least_length=3)
    assert choose(logits, rules, length=2)[0] == [3, 3]
    assert choose(logits, rules, length=3, finished=0b10, pad=1)[0] == [5, 1]


def test_scores_of_another_vocabulary_are_refused(device):
    with pytest.raises(ValueError, match=r"sample: expected scores of shape \[1, 4\], got \[1, 5\]"):
        sampler_for(1, 4, device).choose(torch.zeros(1, 5, device=device), 0, Progress(0), None)


def picked(logits, picks, picker=None):
    picker = picker or Picker(len(logits), 0, logits.shape[1], logits.device)
    picker.pick(logits, picks)
    return picker.read()[0][: len(picks)]


@each_float
@pytest.mark.parametrize("vocabulary", [1, 33, 4099])
def test_rows_with_rules_of_their_own_choose_as_each_does_alone(dtype, vocabulary, device, mapping):
    logits = (3 * torch.randn(6, vocabulary)).to(device, dtype)
    prompt = torch.randint(vocabulary, (1, 40), device=device)
    own = [{"top_k": 5}, {"top_p": 0.7, "penalty": 1.5}, {"min_p": 0.2, "temperature": 2.0}, {}]
    rules = [*(Rules(**each, draws=True, seed=3 << 31 + n) for n, each in enumerate(own)), Rules(penalty=2.0)]
    picker = Picker(6, 0, vocabulary, device)
    for row, each in enumerate(rules):
        picker.begin(5 - row, each, Steering(), prompt[0].tolist(), 40)
    tokens = picked(logits, [*(Pick(5 - row, each, 7) for row, each in enumerate(rules)), None], picker)[:5]
    assert tokens == [choose(logits[row, None], each, prompt)[0][0] for row, each in enumerate(rules)]
    assert picker.tokens[:6].tolist() == [0, *reversed(tokens)]


def test_a_mask_leaves_its_tokens_alone_and_none_is_an_error(device, mapping):
    logits, allowed = torch.randn(4, 1000, device=device), [[0, 999], [31, 32, 33], list(range(7, 900, 9)), []]
    masks = [sum(1 << token for token in tokens).to_bytes(128, "little") for tokens in allowed]
    expected = [max(tokens, key=row.__getitem__, default=-1) for row, tokens in zip(logits, allowed, strict=True)]
    assert picked(logits, [Pick(row, Rules(), 0, mask=mask) for row, mask in enumerate(masks)]) == expected


@pytest.mark.parametrize("count", [1, 7, 60])
@pytest.mark.parametrize("rules", [Rules(top_k=50, draws=True), Rules(top_k=50, top_p=0.8, draws=True)], ids=str)
def test_filters_where_few_tokens_are_not_banned(count, rules, device, mapping):
    logits = torch.full((3, 4099), -torch.inf)
    logits[:, torch.randperm(4099)[:count]] = torch.randn(3, count)
    check(logits.to(device), rules)


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_seeded_draws_follow_the_distribution(varying, device):
    chances, counts = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.04, 0.01]), torch.zeros(6)
    logits, picker = chances.log().repeat(32, 1).to(device), Picker(32, 0, 6, device)
    for numbers in torch.arange(6400).view(-1, 32).tolist():
        keys = [(n, 5) if varying == "seed" else (5, n) for n in numbers]
        picks = [Pick(row, Rules(draws=True, seed=seed), place) for row, (seed, place) in enumerate(keys)]
        counts += torch.tensor(picked(logits, picks, picker)).bincount(minlength=6)
    assert ((counts - 6400 * chances) ** 2 / (6400 * chances)).sum() < 20.5  # chi-squared, at one in a thousand
