"""Modules that no family list knows: known maths is patched whatever its name, and near misses stay stock."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.t5 import modeling_t5

import xpu_ops
from tests.hf.compare import patched_copy
from tests.hf.modules import (
    NORMS,
    WIDTH,
    SomeMLP,
    SomeNorm,
    assert_patched,
    assert_skipped,
    plain,
    unit,
    with_optional_shift,
    with_scale,
)
from tests.support import count_launches, needs_torchscript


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


def unless_decoding(q, k, cos, sin):
    return (q, k) if q.shape[2] == 1 else backwards(q, k, sin, cos)


def without_a_gradient(q, k, cos, sin):
    return backwards(q, k.detach(), sin, cos)


def unless_fp16(q, k, cos, sin):
    return (q, k) if q.dtype == torch.float16 else backwards(q, k, sin, cos)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (on_the_tail, "not a rotation that the kernel knows"),
        (queries_only, "not a rotation that the kernel knows"),
        (unless_fp16, "not a rotation that the kernel knows"),
        (scaled, "takes arguments that the kernel has no place for"),
        (clamped, "rotation uses a tensor's clamp"),
        (without_a_gradient, "rotation uses a tensor's detach"),
        (unless_decoding, "rotation depends on a tensor's shape"),
    ],
)
def test_an_unknown_rotation(function, reason, monkeypatch):
    monkeypatch.setitem(globals(), "rotation", function)
    assert_skipped(Attention(), "rope", reason)


def apply_rotary(q, k, cos, sin):
    return q * cos, k * sin


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_rotation_is_reported(monkeypatch):
    class Scripted(nn.Module):
        def forward(self, *inputs):
            return apply_rotary(*inputs)

    monkeypatch.setitem(globals(), "apply_rotary", torch.jit.script(apply_rotary))
    assert_skipped(Scripted(), "rope", "apply_rotary is a ScriptFunction, whose code cannot be watched")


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


NOT_NORMS = {
    "fixed epsilon": lambda m, x: m.gain * unit(x, 1e-6).to(x.dtype),
    "centred": lambda m, x: m.gain * unit(x - x.mean(-1, keepdim=True), m.norm_eps).to(x.dtype),
    "rounds twice": lambda m, x: NORMS["llama"](m, x).to(x.dtype),
    "stays fp32": lambda m, x: m.gain * unit(x, m.norm_eps),
}


@pytest.mark.parametrize("form", NORMS)
def test_a_new_norm_with_known_maths(form, device):
    assert_patched(SomeNorm(NORMS[form]).to(device), "rms_norm", f"{form} form", torch.randn(3, WIDTH, device=device))


@pytest.mark.parametrize("formula", NOT_NORMS)
def test_an_unknown_norm(formula):
    assert_skipped(SomeNorm(NOT_NORMS[formula]), "rms_norm", "not one of the three forms")


def counting(m, x):
    m.calls = 1
    return NORMS["llama"](m, x)


def importing(m, x):
    import os

    return NORMS["llama"](m, x) * len(os.sep)


def catching(m, x):
    try:
        return x.view(4096, -1)
    except RuntimeError:
        return NORMS["llama"](m, x)


# Each equals the llama form on any small input. The keys are the reasons.
HIDDEN = {
    "uses a tensor's clamp": lambda m, x: NORMS["llama"](m, x.clamp(-1e9, 1e9)),
    "has dropout that is no child": lambda m, x: functional.dropout(NORMS["llama"](m, x), 1e-9, m.training),
    "depends on a tensor's shape": lambda m, x: x if x.shape[-1] > 4096 else NORMS["llama"](m, x),
    "depends on a tensor's values": lambda m, x: NORMS["llama"](m, x) if x.sum() != 0 else x,
    "depends on norm_eps": lambda m, x: m.gain * unit(x, max(m.norm_eps, 1e-7)).to(x.dtype),
    "uses a tensor's is_cuda": lambda m, x: x if x.is_cuda else NORMS["llama"](m, x),
    "uses a tensor's ndim": lambda m, x: x if x.ndim == 2 else NORMS["llama"](m, x),
    "names a device": lambda m, x: NORMS["llama"](m, x).to("cpu"),
    "cuts a tensor at a fixed size": lambda m, x: NORMS["llama"](m, x[:4096]),
    "calls torch.is_autocast_enabled": lambda m, x: x if torch.is_autocast_enabled() else NORMS["llama"](m, x),
    "changes an input": lambda m, x: NORMS["llama"](m, x.mul_(-1).neg()),
    "changes self": counting,
    "imports": importing,
    "has a `try`": catching,
}


@pytest.mark.parametrize("reason", HIDDEN)
def test_what_a_probe_cannot_see_keeps_a_module_stock(reason):
    assert_skipped(SomeNorm(HIDDEN[reason]), "rms_norm", f"its code {reason}")


def test_an_optional_buffer(device):
    stock, x = nn.Sequential(*[SomeNorm(with_optional_shift) for _ in range(2)]), torch.randn(3, WIDTH, device=device)
    stock[1].register_buffer("shift", torch.randn(WIDTH))
    model, report = patched_copy(stock.to(device))
    assert [entry.name for entry in report.patched] == ["0"]
    assert [entry.detail for entry in report.skipped] == ["its code reads the tensor shift"]
    torch.testing.assert_close(model(x), stock(x))


def test_a_subclass_that_calls_its_base(device):
    class SubNorm(SomeNorm):
        def forward(self, rows):
            return super().forward(rows)

    assert_patched(SubNorm(NORMS["olmo"]).to(device), "rms_norm", "olmo form", torch.randn(3, WIDTH, device=device))


def test_torchs_own_norm(device):
    assert_patched(nn.RMSNorm(WIDTH, 1e-6).to(device), "rms_norm", "olmo form", torch.randn(3, WIDTH, device=device))
    assert_skipped(nn.RMSNorm(WIDTH), "rms_norm", "its eps is None")


def test_a_norm_that_differs_in_some_dtypes_runs_its_own_code_in_those(device):
    stock = modeling_t5.T5LayerNorm(WIDTH).to(device, torch.float16)
    model, x = patched_copy(stock)[0], torch.randn(3, WIDTH, device=device)
    with count_launches() as launches:
        torch.testing.assert_close(model(x.half()), stock(x.half()))
    assert launches == {"rms_norm": 1}
    with pytest.warns(RuntimeWarning, match="rounds otherwise in these dtypes"):
        torch.testing.assert_close(model(x), stock(x), rtol=0, atol=0)


def test_a_norm_reads_its_settings_on_each_call_and_keeps_its_keyword(device):
    stock, x = SomeNorm(NORMS["llama"]).to(device), torch.randn(3, WIDTH, device=device)
    model, _ = patched_copy(stock)
    stock.norm_eps = model.norm_eps = 0.5
    stock.gain = model.gain = nn.Parameter(torch.randn(WIDTH, device=device))
    torch.testing.assert_close(model(rows=x), stock(rows=x))


def packed_up_first(m, x):
    up, gate = m.both(x).chunk(2, -1)
    return m.out(up * m.act(gate))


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


NOT_PLAIN = "not a plain silu, gelu or gelu_tanh gate"
NOT_GATES = {
    "clamped": (lambda m, x: m.out(m.act(m.a(x).clamp(max=1e4)) * m.b(x)), "uses a tensor's clamp"),
    "dropout": (lambda m, x: functional.dropout(plain(m, x), 0.05, m.training), "has dropout that is no child"),
    "residual": (lambda m, x: x + plain(m, x), "it does more than call its projections"),
    "scaled input": (lambda m, x: plain(m, x * 1.01), NOT_PLAIN),
    "shifted": (lambda m, x: m.out(m.act(m.a(x)) * (m.b(x) + 1)), NOT_PLAIN),
    "quick gelu": (lambda m, x: m.out((gate := m.a(x)) * torch.sigmoid(1.702 * gate) * m.b(x)), NOT_PLAIN),
    "fp32 product": (lambda m, x: m.out(m.act(m.a(x)).float() * m.b(x)), NOT_PLAIN),
    "undoes autocast": (lambda m, x: plain(m, x).to(x.dtype), NOT_PLAIN),
    "reads a weight": (lambda m, x: m.out(m.act(x @ m.a.weight.T) * m.b(x)), "reads a.weight"),
    "decodes otherwise": (lambda m, x: x if x.shape[1] == 1 else plain(m, x), "depends on a tensor's shape"),
}


@pytest.mark.parametrize(("formula", "reason"), NOT_GATES.values(), ids=NOT_GATES)
def test_an_unknown_mlp(formula, reason):
    assert_skipped(SomeMLP(formula), "glu", reason)


def test_two_mlps_that_differ_in_a_private_setting(device):
    stock, x = nn.Sequential(SomeMLP(with_scale), SomeMLP(with_scale)), torch.randn(3, WIDTH, device=device)
    stock[0]._scale, stock[1]._scale = 1.0, 2.0
    model, report = patched_copy(stock.to(device))
    assert [entry.name for entry in report.patched] == ["0"]
    torch.testing.assert_close(model(x), stock(x))


def test_t5s_gated_mlp_is_reported():
    config = transformers.T5Config(d_model=8, d_ff=8, feed_forward_proj="gated-gelu")
    assert_skipped(modeling_t5.T5DenseGatedActDense(config), "glu", "its code reads wo.weight")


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


class Quantized(torch.Tensor):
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


def test_a_quantized_embedding_is_never_bypassed(device):
    stock, ids = nn.Embedding(9, WIDTH).to(device), torch.tensor([0, 6], device=device)
    model, _ = patched_copy(stock)
    stock.weight = model.weight = nn.Parameter(stock.weight.detach().as_subclass(Quantized))
    with pytest.warns(RuntimeWarning, match="Embedding runs PyTorch"):
        assert torch.equal(model(ids), stock(ids))
    assert_skipped(stock, "embedding", "its weight is a Quantized")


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


def test_lazy_modules_are_passed_over():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d(), nn.Embedding(2, 2))
    assert [entry.name for entry in xpu_ops.patch(model).patched] == ["2"]


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_modules_are_passed_over():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.SiLU(), nn.RMSNorm(2, 1e-6)))
    assert [entry.name for entry in xpu_ops.patch(nn.Sequential(scripted, nn.Embedding(2, 2))).patched] == ["1"]
