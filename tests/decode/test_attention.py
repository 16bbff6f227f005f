"""Decode attention and the row kernel, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import as_gpu, each_float, same_bits
from xpu_ops.ops.attention import KvCache, Projections, Rope, Scoring
from xpu_ops.ops.matmul import FusedNorm
from xpu_ops.runtime import devices
from xpu_ops.tools import formulas


def rotated(x, cos, sin, layout, is_full_width):
    """x is [rows, heads, features], and the tables [rows, width]."""
    pairs = cos.shape[-1] // (2 if is_full_width else 1)
    head, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    first, second = head.chunk(2, -1) if layout == "half" else (head[..., ::2], head[..., 1::2])

    def joined(a, b):
        return torch.stack([a, b], -1).flatten(-2) if layout == "interleaved" else torch.cat([a, b], -1)

    cos, sin = (t[:, None] if is_full_width else joined(t, t)[:, None] for t in (cos, sin))
    return torch.cat([joined(first, second) * cos + joined(-second, first) * sin, rest], -1)


def check(
    device,
    dtype=torch.bfloat16,
    *,
    rows=2,
    kv_heads=2,
    group=3,
    features=64,
    length=70,
    pairs=None,
    layout="half",
    is_full_width=True,
    is_clockwise=False,
    normed=False,
    window=0,
    cap=0.0,
    mask=None,
    first_token=0,
    splits=64,
):
    """`length` tokens are in the cache. Whatever the kernel must not read is NaN."""
    heads, scale, pairs = kv_heads * group, features**-0.5, features // 2 if pairs is None else pairs
    packed = torch.randn(rows, (heads + 2 * kv_heads) * features).to(dtype)
    widths = [heads * features, kv_heads * features, kv_heads * features]
    seen = torch.ones(rows, length + 1, dtype=torch.bool)
    if mask is not None:
        seen[:, : mask.shape[1]] = mask
    if window:
        seen[:, :-window] = False
    seen = seen[:, first_token:]
    cache = torch.full((2, rows, kv_heads, seen.shape[1] + 2, features), torch.nan, dtype=dtype)
    past = cache[:, :, :, : seen.shape[1] - 1]
    past.copy_(torch.randn(past.shape).masked_fill(~seen[None, :, None, :-1, None], torch.nan))
    tables = torch.full((2, rows, 3, pairs * (2 if is_full_width else 1)), torch.nan)
    tables[:, :, 1] = torch.rand(tables[:, :, 1].shape) * 2 - 1
    gains = torch.randn(2, features).mul(0.3).to(dtype)

    q, k, v = (x.double().view(rows, -1, features) for x in packed.split(widths, 1))
    if normed:
        q, k = (formulas.rms_norm(x, gain.double(), 1e-5, "gemma") for x, gain in zip((q, k), gains, strict=True))
    if pairs:
        cos, sin = tables[:, :, 1].double()
        q, k = (rotated(x, cos, -sin if is_clockwise else sin, layout, is_full_width) for x in (q, k))

    def there(x):
        return x.to(device, copy=True)

    own, y = there(cache), torch.full((rows, widths[0]), torch.nan, dtype=dtype, device=device)
    new_q, new_k, new_v = there(packed).split(widths, 1)
    norms = [FusedNorm(gain, 1e-5, 1.0) for gain in there(gains) if normed]
    position = torch.tensor([length], dtype=torch.int32, device=device)
    kv = KvCache(own, first_token, position, None if mask is None else there(mask.to(torch.uint8)))
    rope = Rope(*there(tables), length - 1, layout, is_full_width, is_clockwise) if pairs else None
    partials = torch.full((rows, splits, heads * (features + 2)), torch.nan, device=device)
    devices.launch(
        "attention", new_q, y, Projections(new_k, new_v, *norms), kv, rope, Scoring(scale, window, cap), partials
    )

    eps, own, newest = torch.finfo(dtype).eps, own.cpu(), length - first_token
    torch.testing.assert_close(own[0, :, :, newest].double(), k, rtol=eps, atol=1e-5)
    assert same_bits(own[1, :, :, newest], v.to(dtype))
    cache[:, :, :, newest] = own[:, :, :, newest]
    assert same_bits(own, cache)
    keys, values = own[:, :, :, : newest + 1].double().nan_to_num().repeat_interleave(group, 2)
    scores = torch.einsum("bhd,bhtd->bht", q, keys) * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    exact = torch.einsum("bht,bhtd->bhd", scores.masked_fill(~seen[:, None], -torch.inf).softmax(-1), values)
    torch.testing.assert_close(y.cpu().double(), exact.flatten(1), rtol=eps, atol=1e-5)
    return y


@each_float
@pytest.mark.parametrize("features", [16, 20, 80, 128, 256])
def test_head_sizes(features, dtype, device, mapping):
    check(device, dtype, features=features, normed=True, length=150, rows=1)


@given(
    shape=st.tuples(st.integers(1, 8), st.integers(1, 3), st.integers(1, 9)),
    features=st.sampled_from([16, 24, 50, 64, 96]),
    length=st.integers(0, 300),
    rotary=st.sampled_from([0, 3, 8, None]),
    layout=st.sampled_from(["half", "interleaved", "deinterleave"]),
    flags=st.tuples(*[st.booleans()] * 4),
    window=st.sampled_from([0, 0, 2, 33]),
    cap=st.sampled_from([0.0, 1.5, 50.0]),
)
def test_any_form(device, mapping, shape, features, length, rotary, layout, flags, window, cap):
    torch.manual_seed(length)
    rows, kv_heads, group = shape
    is_full_width, is_clockwise, normed, is_masked = flags
    check(
        device,
        rows=rows,
        kv_heads=kv_heads,
        group=group,
        features=features,
        length=length,
        pairs=rotary,
        layout=layout,
        is_full_width=is_full_width,
        is_clockwise=is_clockwise,
        normed=normed,
        window=window,
        cap=cap,
        mask=torch.rand(rows, length // 2) < 0.6 if is_masked else None,
        first_token=max(0, length - window - 3) if window else 0,
    )


def test_rows_of_one_and_three_tokens_in_memory_full_of_nan(device, mapping):
    assert check(device, length=2, mask=torch.tensor([[0, 0], [1, 1]], dtype=torch.bool)).isfinite().all()


@pytest.mark.parametrize("splits", [1, 2, 64])
def test_splits_that_are_all_padding(splits, device, mapping):
    mask = torch.arange(1500).expand(1, -1) >= 1200
    check(device, rows=1, kv_heads=1, length=1500, mask=mask, splits=splits)


@pytest.mark.parametrize("sub_group", [16, pytest.param(32, marks=pytest.mark.slow)])
def test_other_sub_groups(sub_group, runtime):
    with as_gpu(sub_group):
        for features in 16, 50, 256:
            check("cpu", features=features, normed=True)


def test_results_repeat(device, mapping):
    def run():
        torch.manual_seed(1)
        return check(device, length=3000, rows=1)

    assert same_bits(run(), run())


@pytest.mark.parametrize("features", [8, 264])
def test_other_head_sizes_are_refused(features, device):
    with pytest.raises(ValueError, match=f"attention: expected heads of 16 to 256 features, got {features}"):
        check(device, features=features)


@each_float
@pytest.mark.parametrize("n", [5, 4100])
def test_rowwise(n, dtype, device, mapping):
    x, residual, gain = (torch.randn(shape).to(device, dtype) for shape in ((3, n + 1), (3, n), (n,)))
    x, order, y = x[:, 1:], torch.randperm(n, device=device).int(), torch.full_like(residual, torch.nan)
    close = {"rtol": torch.finfo(dtype).eps, "atol": 2e-6}
    devices.launch("rowwise", x, y, FusedNorm(gain, 1e-5, 1.0), order, 0.7, 2.0, residual)
    normed = formulas.rms_norm(x.cpu().double(), gain.cpu().double(), 1e-5, "gemma")[:, order.cpu()]
    torch.testing.assert_close(y.cpu().double(), residual.cpu() + 2 * torch.tanh(0.35 * normed), **close)
    devices.launch("rowwise", x, y, None, None, 3.0, 0.0, None)
    torch.testing.assert_close(y.cpu().double(), 3 * x.cpu().double(), **close)
