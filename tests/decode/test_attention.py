"""Decode attention, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import as_gpu, each_float, same_bits
from xpu_ops.ops.attention import KvCache, Projections, Rope, Scoring, partials_shape
from xpu_ops.ops.matmul import FusedNorm
from xpu_ops.ops.tokens import Tokens
from xpu_ops.runtime import devices
from xpu_ops.runtime.library import kernels
from xpu_ops.runtime.recording import Recording
from xpu_ops.tools import formulas

IDLE = (-1, 12345678)
GUARD = 3  # rows of NaN on each side of the cache, and of cos and sin


def rotated(x, cos, sin, layout, is_full_width):
    """x is [tokens, heads, features], and the tables [tokens, width]."""
    pairs = cos.shape[-1] // (2 if is_full_width else 1)
    head, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    first, second = head.chunk(2, -1) if layout == "half" else (head[..., ::2], head[..., 1::2])

    def joined(a, b):
        return torch.stack([a, b], -1).flatten(-2) if layout == "interleaved" else torch.cat([a, b], -1)

    cos, sin = (t[:, None] if is_full_width else joined(t, t)[:, None] for t in (cos, sin))
    return torch.cat([joined(first, second) * cos + joined(-second, first) * sin, rest], -1)


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def lay_out(tokens, window):
    """Each slot's start in a pool that holds the last slot first, and little more than a window shows; and its size."""
    starts, pool = [], 0
    for slot in reversed(range(max(slot for slot, _ in tokens) + 2)):
        positions = [position for own, position in tokens if own == slot] or [0]
        first = max(0, min(positions) - window - 1) if window else 0
        starts.insert(0, pool - first)
        pool += max(positions) + 2 - first
    return starts, pool


def check(
    device,
    dtype=torch.bfloat16,
    *,
    tokens=((0, 70), (1, 41)),
    kv_heads=2,
    group=3,
    features=64,
    pairs=None,
    layout="half",
    is_full_width=True,
    is_clockwise=False,
    is_one_row=False,
    normed="",
    k_as_v=False,
    only_reads=False,
    gate=0.0,
    sinks=None,
    window=0,
    cap=0.0,
    mask=None,
    scale=None,
    splits=None,
    pool=None,
):
    """`tokens` are pairs of a slot and a position. Whatever the kernel must not read is NaN.

    `normed` names those of q, k and v that have a norm, with a capital for a gain. `gate` is the size of its logits.
    """
    count, heads, pairs = len(tokens), kv_heads * group, features // 2 if pairs is None else pairs
    scale, (starts, pool) = scale or features**-0.5, pool or lay_out(tokens, window)
    active = [
        (number, slot, position)
        for number, (slot, position) in enumerate(tokens)
        if 0 <= slot < len(starts) and 0 <= position < 2**30
    ]
    packed = torch.full((count, heads + kv_heads, 2, features), torch.nan, dtype=dtype)
    for number, _, _ in active:
        packed[number].normal_()
    packed[:, :heads, 1] *= gate

    def parts(x):
        return x[:, :heads, 0], x[:, heads:, 0], x[:, heads:, 0 if k_as_v else 1], x[:, :heads, 1]

    seen, written = {}, {}
    for number, slot, position in active:
        first = max(0, position + 1 - window if window else 0, -starts[slot])
        visible = torch.arange(first, max(first, min(position + 1, pool - starts[slot])))
        if mask is not None:
            visible = visible[torch.cat([mask[slot], torch.tensor([True])])[visible.clamp(max=mask.shape[1])]]
        seen[number] = visible + starts[slot]
        if 0 <= starts[slot] + position < pool and not only_reads:
            written[number] = starts[slot] + position
    guarded = torch.full((2 * kv_heads * pool + 2 * GUARD, features), torch.nan, dtype=dtype)

    def cache_in(x):
        return x[GUARD:-GUARD].view(2, kv_heads, pool, features)

    past = sorted({index for each in seen.values() for index in each.tolist()} - {*written.values()})
    cache_in(guarded)[:, :, past] = torch.randn(2, kv_heads, len(past), features).to(dtype)

    # The slots' rows are unlike their positions, and some are past an end of the tables.
    tables = torch.full((2, 7 + 2 * GUARD, pairs * (2 if is_full_width else 1)), torch.nan)
    tables[:, GUARD:-GUARD].uniform_(-1, 1)
    rope_starts = [0] * len(starts)
    for _, slot, position in reversed(active):
        rope_starts[slot] = (2, -1, 5)[slot % 3] - position
    rows = torch.zeros(count, dtype=torch.int64)
    for number, slot, position in active:
        rows[number] = 0 if is_one_row else min(max(rope_starts[slot] + position, 0), 6)

    gains = dict(zip("QKV", torch.randn(3, features).mul(0.3).to(dtype), strict=True))
    q, k, v, logits = parts(packed.double())
    q, k, v = (
        formulas.rms_norm(x, gains[name].double() * (name in normed), 1e-5, "gemma") if name in normed.upper() else x
        for name, x in zip("QKV", (q, k, v), strict=True)
    )
    if pairs:
        cos, sin = tables[:, GUARD + rows].double()
        q, k = (rotated(x, cos, -sin if is_clockwise else sin, layout, is_full_width) for x in (q, k))

    def there(x):
        return None if x is None else x.to(device, copy=True)

    own, y = there(guarded), torch.full((count, heads * features), torch.nan, dtype=dtype, device=device)
    new_q, new_k, new_v, new_gate = parts(there(packed))
    norms = [
        FusedNorm(there(gains[name]) if name in normed else None, 1e-5, 1.0) if name in normed.upper() else None
        for name in "QKV"
    ]
    own_tables = there(tables)[:, GUARD:-GUARD]
    own_tables = own_tables[:, :1].expand_as(own_tables) if is_one_row else own_tables
    room = (count, splits, heads * (features + kernels.KV_SPLIT_STATISTICS)) if splits else None
    has_runs = len({slot for _, slot, _ in active}) < len(active)
    devices.launch(
        "attention",
        new_q,
        y,
        Tokens(*(ints(each, device) for each in zip(*tokens, strict=True)), has_runs),
        Projections(*((None, None) if only_reads else (new_k, new_v)), *norms, new_gate if gate else None),
        KvCache(cache_in(own), ints(starts, device), None if mask is None else there(mask.to(torch.uint8))),
        Rope(*own_tables, ints(rope_starts, device), layout, is_full_width, is_clockwise) if pairs else None,
        Scoring(scale, window, cap, there(sinks)),
        torch.full(room or partials_shape(count, heads, features), torch.nan, device=device),
    )

    eps, own = torch.finfo(dtype).eps, own.cpu()
    for number, index in written.items():
        new = cache_in(guarded)[:, :, index] = cache_in(own)[:, :, index]
        torch.testing.assert_close(new.double(), torch.stack([k[number], v[number]]), rtol=eps, atol=1e-5)
        assert "V" in normed.upper() or same_bits(new[1], v[number].to(dtype))
    assert same_bits(own, guarded)

    exact = torch.zeros(count, heads, features, dtype=torch.float64)
    for number, indices in seen.items():
        keys, values = cache_in(own)[:, :, indices].double()
        scores = q[number].view(kv_heads, group, features) @ keys.mT * scale
        scores = cap * torch.tanh(scores / cap) if cap else scores
        last = torch.full((heads,), -torch.inf) if sinks is None else sinks
        weights = torch.cat([scores, last.double().view(kv_heads, group, 1)], -1).softmax(-1)[..., :-1]
        exact[number] = (weights @ values).flatten(0, 1) * (logits[number].sigmoid() if gate else 1)
    torch.testing.assert_close(y.cpu().double(), exact.flatten(1), rtol=eps, atol=1e-5 * max(1, scale))
    return y


@each_float
@pytest.mark.parametrize(("features", "group"), [(16, 9), (20, 3), (80, 2), (128, 4), (256, 8), (510, 1), (512, 5)])
def test_head_sizes(features, group, dtype, device, mapping):
    check(device, dtype, features=features, group=group, kv_heads=1, normed="QKv", tokens=[(0, 150)])


@st.composite
def batches(draw):
    tokens = []
    for slot in draw(st.permutations(range(3)))[: draw(st.integers(1, 3))]:
        first = draw(st.integers(0, 300))
        tokens += [(slot, first + i) for i in range(draw(st.sampled_from([1, 1, 3])))] + [IDLE] * draw(st.booleans())
    return tokens


@given(
    tokens=batches(),
    shape=st.tuples(st.integers(1, 2), st.integers(1, 9), st.sampled_from([16, 24, 50, 64, 136])),
    rotary=st.sampled_from([0, 3, 8, None]),
    layout=st.sampled_from(["half", "interleaved", "deinterleave"]),
    flags=st.tuples(*[st.booleans()] * 8),
    normed=st.sampled_from(["", "QK", "qV", "k", "QKv"]),
    window=st.sampled_from([0, 0, 2, 33]),
    cap=st.sampled_from([0.0, 1.5, 50.0]),
)
def test_any_form(device, mapping, tokens, shape, rotary, layout, flags, normed, window, cap):
    torch.manual_seed(tokens[0][1])
    kv_heads, group, features = shape
    is_full_width, is_clockwise, is_one_row, k_as_v, only_reads, is_gated, has_sinks, is_masked = flags
    check(
        device,
        tokens=tokens,
        kv_heads=kv_heads,
        group=group,
        features=features,
        pairs=rotary,
        layout=layout,
        is_full_width=is_full_width,
        is_clockwise=is_clockwise,
        is_one_row=is_one_row,
        normed=normed,
        k_as_v=k_as_v,
        only_reads=only_reads,
        gate=float(is_gated),
        sinks=torch.randn(kv_heads * group) * 3 if has_sinks else None,
        window=window,
        cap=cap,
        mask=torch.rand(max(tokens)[0] + 2, tokens[0][1] // 2) < 0.6 if is_masked else None,
    )


@pytest.mark.parametrize("splits", [1, 2, 64])
@pytest.mark.parametrize("sinks", [None, torch.bfloat16, torch.float32], ids=str)
def test_a_sink_counts_once_also_where_splits_are_all_padding(sinks, splits, device, mapping):
    mask = torch.arange(1500).expand(2, -1) >= 1200
    sinks = sinks and torch.tensor([6.0, -torch.inf, 200.0, -3.0, 5.0], dtype=sinks)
    check(device, tokens=[(0, 1500)], kv_heads=1, group=5, mask=mask, sinks=sinks, cap=2.0, splits=splits)


@pytest.mark.parametrize(("group", "splits"), [(2, 1), (8, 1), (8, 2)])
def test_a_split_of_several_tiles(group, splits, device, mapping):
    mask, sinks = torch.rand(2, 1300) < 0.8, torch.randn(group) + 7
    options = {"mask": mask, "sinks": sinks, "gate": 1.0, "splits": splits}
    check(device, tokens=[(0, 2100)], kv_heads=1, group=group, features=136, **options)


def test_more_splits_than_are_merged_at_once(device, mapping, monkeypatch):
    monkeypatch.setattr(devices.open_device(device), "resident_items", 256 * 160)
    check(device, tokens=[(0, 5100)], kv_heads=1, group=1, features=16, splits=160)


def test_a_token_alone_and_in_a_run_writes_the_same_cache(device, mapping):
    q, k, v = torch.randn(3, 2, 2, 136).to(device, torch.bfloat16)
    norm, starts, positions = FusedNorm(None, 1e-6), ints([0], device), ints([0, 1], device)
    rope = Rope(*torch.randn(2, 2, 68).to(device), starts, "half", False, False)
    partials = torch.empty(partials_shape(2, 2, 136), device=device)

    def written(*steps):
        memory = torch.full((2, 2, 2, 136), torch.nan, dtype=q.dtype, device=device)
        for at in steps:
            tokens = Tokens(torch.zeros_like(positions)[at], positions[at], len(steps) == 1)
            new, y = Projections(k[at], v[at], norm, norm, norm), torch.empty_like(q[at]).flatten(1)
            devices.launch("attention", q[at], y, tokens, new, KvCache(memory, starts), rope, Scoring(1.0), partials)
        return memory

    together = written(slice(2))
    assert together.isfinite().all() and same_bits(together, written(slice(1), slice(1, 2)))


@pytest.mark.parametrize("splits", [1, 4])
def test_scores_and_gates_at_their_ends(splits, device, mapping):
    check(device, tokens=[(0, 200)], kv_heads=1, scale=30.0, gate=100.0, splits=splits)


def test_a_prompt_of_128_tokens_sees_only_its_past(device, mapping):
    mask = torch.arange(5).expand(2, -1) >= 3  # its first three tokens see nothing, not even themselves
    y = check(device, tokens=[(0, i) for i in range(128)], kv_heads=1, features=16, mask=mask, window=100)
    assert not y[:3].any() and y[3:].any(1).all()


@pytest.mark.parametrize("splits", [1, 4])
def test_idle_tokens_get_zeros_and_write_nothing(splits, device, mapping):
    for idle in IDLE, (-7, -7), (2, 5), (1, -1), (1, 2**31 - 1):
        options = {"kv_heads": 1, "sinks": torch.zeros(3), "gate": 1.0, "splits": splits, "pool": ([0, 50], 90)}
        assert not check(device, tokens=[idle, (0, 40)], **options)[0].any()


@pytest.mark.parametrize("start", [-(2**31), -101, -60, 30, 80, 2**31 - 1])
def test_positions_outside_the_pool_are_neither_read_nor_written(start, device, mapping):
    for tokens in [(0, 100)], [(0, 99), (0, 100)]:
        check(device, tokens=tokens, kv_heads=1, pool=([start], 80))


@pytest.mark.parametrize(
    "options", [(16, 1024), (8, 64), pytest.param((32, 1024), marks=pytest.mark.slow)], ids=["16", "small", "32"]
)
def test_other_sub_groups_and_work_groups(options, runtime):
    with as_gpu(*options):
        for features, group in (16, 2), (50, 2), (256, 8), (512, 2):
            check("cpu", features=features, group=group, kv_heads=1, normed="QKV", tokens=[(0, 300)])


def test_results_repeat(device, mapping):
    def run():
        torch.manual_seed(1)
        return check(device, tokens=[(0, 3000)])

    assert same_bits(run(), run())


def arguments(device, **changes):
    def ones(*shape):
        return torch.ones(shape, device=device)

    starts = ints([0], device)
    every = {
        "q": ones(1, 2, 16),
        "y": ones(1, 32),
        "tokens": Tokens(starts, starts),
        "projections": Projections(ones(1, 1, 16), ones(1, 1, 16)),
        "kv": KvCache(ones(2, 1, 4, 16), starts),
        "rope": Rope(ones(4, 8), ones(4, 8), starts, "half", False, False),
        "scoring": Scoring(1.0),
        "partials": ones(*partials_shape(1, 2, 16)),
    }
    for name, value in changes.items():
        value = value.to(device) if isinstance(value, torch.Tensor) else value
        record, _, field = name.partition("__")
        every[record] = every[record]._replace(**{field: value}) if field else value
    return every.values()


def test_runs_cost_one_more_launch_and_only_where_keys_are_written(device):
    def launches(**changes):
        recording = Recording(device)
        recording.add("attention", *arguments(device, **changes))
        return recording.launches

    plain = launches()
    assert plain <= 2 and launches(tokens__has_runs=True) == plain + 1
    assert launches(tokens__has_runs=True, projections=Projections()) == plain


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("q", torch.ones(1, 2, 8), "heads of 16 to 512 features, got 8"),
        ("q", torch.ones(1, 2, 520), "heads of 16 to 512 features, got 520"),
        ("q", torch.ones(1, 32), "q of"),
        ("y", torch.ones(1, 16), "y of"),
        ("tokens__positions", ints([0, 1]), "a contiguous int32 slot and position"),
        ("projections__v", None, "both or neither of k and v"),
        ("projections__gate", torch.ones(1, 32), "a gate"),
        ("kv__memory", torch.ones(2, 1, 4, 16).half(), "a contiguous cache"),
        ("kv__memory", torch.ones(2, 3, 4, 16), "the same number of query heads"),
        ("kv__starts", torch.zeros(1, dtype=torch.int64), "a contiguous int32 start in the cache"),
        ("kv__mask", torch.ones(2, 3, dtype=torch.uint8), "a uint8 mask"),
        ("rope__sin", torch.ones(3, 8), "cos and sin of"),
        ("rope__starts", ints([0, 0]), "a contiguous int32 start in cos and sin"),
        ("rope__layout", "halves", "the layout"),
        ("scoring__sinks", torch.ones(2).half(), "a sink for each head"),
        ("partials", torch.ones(35), "contiguous fp32 partials"),
    ],
)
def test_what_the_kernels_cannot_take_is_refused(name, value, message, device):
    with pytest.raises(ValueError, match=f"attention: expected {message}"):
        devices.launch("attention", *arguments(device, **{name: value}))
