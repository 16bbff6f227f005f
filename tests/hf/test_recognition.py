"""Modules that no family list knows: known maths is patched whatever its name, and near misses stay stock."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import xpu_ops
from tests.hf.compare import kernels_only, mismatches, patched_copy
from tests.support import count_launches

WIDTH = 16


def assert_patched(stock, op, detail, *inputs):
    model, report = patched_copy(stock)
    assert [(entry.op, entry.detail) for entry in report.patched] == [(op, detail)], report
    with count_launches() as launches:
        got = model(*inputs)
    assert launches == {op: 1}
    assert mismatches({"output": got}, {"output": stock(*inputs)}) == []


def assert_skipped(module, op, reason):
    cls, report = type(module), xpu_ops.patch(module, ops=op)
    assert type(module) is cls
    assert [reason in entry.detail for entry in report.skipped] == [True], report


def turn(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None]


def backwards(first, second, sin, cos):
    return turn(first, cos, -sin), turn(second, cos, -sin)


def on_the_tail(q, k, cos, sin):
    split = q.shape[-1] - cos.shape[-1]
    return tuple(torch.cat([x[..., :split], turn(x[..., split:], cos, sin)], -1) for x in (q, k))


def clamped(q, k, cos, sin):
    return tuple(turn(x, cos, sin).clamp(-1000, 1000) for x in (q, k))


def queries_only(q, k, cos, sin):
    return turn(q, cos, sin), k


def scaled(q, k, cos, sin, scale=1.0):
    return turn(q, cos, sin) * scale, turn(k, cos, sin)


rotation = backwards


class Attention(nn.Module):
    def forward(self, q, k, cos, sin):
        return torch.cat(rotation(q, k, cos=cos, sin=sin), 1)


def rope_inputs(device, table_shape=(2, 3, WIDTH)):
    return [torch.randn(shape, device=device) for shape in ((2, 3, 3, WIDTH),) * 2 + (table_shape,) * 2]


def test_a_new_rotation_with_known_maths(device):
    assert_patched(Attention(), "rope", "half, clockwise", *rope_inputs(device))


@pytest.mark.parametrize("function", [on_the_tail, clamped, queries_only, scaled])
def test_an_unknown_rotation(function, monkeypatch):
    monkeypatch.setitem(globals(), "rotation", function)
    assert_skipped(Attention(), "rope", "the kernel")


def test_a_rotation_out_of_reach_is_reported():
    class Overriding(Attention):
        def forward(self, *inputs):
            return super().forward(*inputs)

    class ByMethod(nn.Module):
        def apply_rope(self, x):
            return x

    assert_skipped(Overriding(), "rope", "overridden")
    assert_skipped(ByMethod(), "rope", "is a method")


@pytest.mark.parametrize("oddity", ["tables of another rank", "tables that learn"])
def test_a_rotation_that_the_kernel_cannot_take_warns(oddity, device):
    inputs = rope_inputs(device, (1, 1, 3, WIDTH) if "rank" in oddity else (2, 3, WIDTH))
    inputs[-1].requires_grad_("learn" in oddity)
    with pytest.warns(RuntimeWarning, match="Attention runs PyTorch in place of the rope kernel"):
        got = patched_copy(Attention())[0](*inputs)
    assert torch.equal(got, Attention()(*inputs))


class SomeNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.gain, self.norm_eps, self.formula = nn.Parameter(torch.randn(WIDTH)), 1e-6, formula

    def forward(self, rows):
        return self.formula(self, rows)


def unit(x, eps):
    return x.float() / (x.float().square().mean(-1, keepdim=True) + eps).sqrt()


NORMS = {
    "llama": lambda m, x: m.gain * unit(x, m.norm_eps).to(x.dtype),
    "olmo": lambda m, x: (m.gain * unit(x, m.norm_eps)).to(x.dtype),
    "gemma": lambda m, x: (unit(x, m.norm_eps) * (1 + m.gain.float())).to(x.dtype),
}
NOT_NORMS = {
    "fixed epsilon": lambda m, x: m.gain * unit(x, 1e-6).to(x.dtype),
    "centred": lambda m, x: m.gain * unit(x - x.mean(-1, keepdim=True), m.norm_eps).to(x.dtype),
    "clamped": lambda m, x: m.gain * unit(x.clamp(-1e4, 1e4), m.norm_eps).to(x.dtype),
    "dropout": lambda m, x: functional.dropout(NORMS["llama"](m, x), 0.1, m.training),
    "rounds twice": lambda m, x: NORMS["llama"](m, x).to(x.dtype),
    "stays fp32": lambda m, x: m.gain * unit(x, m.norm_eps),
}


@pytest.mark.parametrize("form", NORMS)
def test_a_new_norm_with_known_maths(form, device):
    assert_patched(SomeNorm(NORMS[form]).to(device), "rms_norm", f"{form} form", torch.randn(3, WIDTH, device=device))


@pytest.mark.parametrize("formula", NOT_NORMS)
def test_an_unknown_norm(formula):
    assert_skipped(SomeNorm(NOT_NORMS[formula]), "rms_norm", "not one of the three forms")


def test_a_norm_reads_its_settings_on_each_call_and_keeps_its_keyword(device):
    stock, x = SomeNorm(NORMS["llama"]).to(device), torch.randn(3, WIDTH, device=device)
    model, _ = patched_copy(stock)
    stock.norm_eps = model.norm_eps = 0.5
    stock.gain = model.gain = nn.Parameter(torch.randn(WIDTH, device=device))
    torch.testing.assert_close(model(rows=x), stock(rows=x))


class SomeMLP(nn.Module):
    def __init__(self, formula, act=None):
        super().__init__()
        self.a, self.b, self.both = nn.Linear(WIDTH, 8), nn.Linear(WIDTH, 8), nn.Linear(WIDTH, 16)
        self.act, self.between, self.out = act or nn.SiLU(), nn.Tanh(), nn.Linear(8, WIDTH)
        self.formula = formula

    def forward(self, x):
        return self.formula(self, x)


def packed_up_first(m, x):
    up, gate = m.both(x).chunk(2, -1)
    return m.out(up * m.act(gate))


def plain(m, x):
    return m.out(m.act(m.a(x)) * m.b(x))


@pytest.mark.parametrize(
    ("formula", "act", "detail"),
    [
        (plain, nn.GELU(), "gelu"),
        (plain, nn.GELU("tanh"), "gelu_tanh"),
        (packed_up_first, nn.SiLU(), "packed silu"),
        (lambda m, x: m.out(m.between(m.a(x) * functional.silu(m.b(x)))), nn.Identity(), "silu"),
    ],
)
def test_a_new_mlp_with_known_maths(formula, act, detail, device):
    assert_patched(SomeMLP(formula, act).to(device), "glu", detail, torch.randn(3, WIDTH, device=device))


NOT_GATES = {
    "clamped": lambda m, x: m.out(m.act(m.a(x).clamp(max=1e4)) * m.b(x)),
    "dropout": lambda m, x: functional.dropout(plain(m, x), 0.05, m.training),
    "residual": lambda m, x: x + plain(m, x),
    "scaled input": lambda m, x: plain(m, x * 1.01),
    "shifted": lambda m, x: m.out(m.act(m.a(x)) * (m.b(x) + 1)),
    "quick gelu": lambda m, x: m.out((gate := m.a(x)) * torch.sigmoid(1.702 * gate) * m.b(x)),
    "fp32 product": lambda m, x: m.out(m.act(m.a(x)).float() * m.b(x)),
    "reads a weight": lambda m, x: m.out(m.act(x @ m.a.weight.T) * m.b(x)),
}


@pytest.mark.parametrize("formula", NOT_GATES)
def test_an_unknown_mlp(formula):
    assert_skipped(SomeMLP(NOT_GATES[formula]), "glu", "")


def test_a_hooked_or_replaced_activation_is_never_bypassed(device):
    x = torch.randn(3, WIDTH, device=device)
    for change in (
        lambda m: m.act.register_forward_hook(lambda module, args, y: 2 * y),
        lambda m: setattr(m, "act", nn.ReLU()),
    ):
        stock = SomeMLP(plain).to(device)
        model, _ = patched_copy(stock)
        change(stock), change(model)
        with kernels_only(), pytest.warns(RuntimeWarning, match="activation has been hooked or replaced"):
            assert torch.equal(model(x), stock(x))
        assert_skipped(stock, "glu", "")


def test_a_replaced_forward_is_never_bypassed():
    norm = SomeNorm(NORMS["llama"])
    norm.forward = lambda x: x
    assert_skipped(norm, "rms_norm", "replaced this module's forward")


def test_a_wrapped_forward_keeps_its_wrapper(device):
    norm, x = SomeNorm(NORMS["llama"]).to(device), torch.randn(3, WIDTH, device=device)
    inner = norm.forward
    norm.forward = lambda x: 2 * inner(x)
    expected = norm(x)
    for action, count in ((xpu_ops.patch, 1), (xpu_ops.unpatch, 0)):
        action(norm)
        with count_launches() as launches:
            torch.testing.assert_close(norm(x), expected)
        assert launches["rms_norm"] == count


class Quantised(torch.Tensor):
    """A weight whose stored values are not the ones that it stands for."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) * 3 if function is functional.embedding else result


class OwnLookup(nn.Embedding):
    def forward(self, ids):
        return self.weight[ids] * 3


class Shifted(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + 2) * 3


def test_an_embedding_keeps_what_its_subclass_adds(device):
    assert_patched(Shifted(9, WIDTH).to(device), "embedding", "table lookup", torch.tensor([0, 6], device=device))


def test_embeddings_that_stay_stock():
    assert_skipped(OwnLookup(9, WIDTH), "embedding", "a lookup of its own")
    for option in ({"max_norm": 1.0}, {"sparse": True}, {"scale_grad_by_freq": True}):
        assert_skipped(nn.Embedding(9, WIDTH, **option), "embedding", next(iter(option)))
    assert_skipped(nn.utils.parametrizations.weight_norm(nn.Embedding(9, WIDTH)), "embedding", "parametrized")


def test_a_quantised_embedding_is_never_bypassed(device):
    stock, ids = nn.Embedding(9, WIDTH).to(device), torch.tensor([0, 6], device=device)
    model, _ = patched_copy(stock)
    stock.weight = model.weight = nn.Parameter(stock.weight.detach().as_subclass(Quantised))
    with pytest.warns(RuntimeWarning, match="Embedding runs PyTorch"):
        assert torch.equal(model(ids), stock(ids))
    assert_skipped(stock, "embedding", "its weight is a Quantised")


def test_a_parametrization_added_later_is_used_and_survives_unpatch(device):
    stock, x = SomeNorm(NORMS["llama"]).to(device), torch.randn(3, WIDTH, device=device)
    model, _ = patched_copy(stock)
    for each in (stock, model):
        nn.utils.parametrize.register_parametrization(each, "gain", nn.Tanh())
    for count in (1, 0):
        with count_launches() as launches:
            torch.testing.assert_close(model(x), stock(x))
        assert launches["rms_norm"] == count
        xpu_ops.unpatch(model)
