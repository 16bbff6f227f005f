"""The traced graph, the simplified one and the fused steps each compute what the traced code does."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import xpu_ops
from tests.decode.batch import Batch, angles_of
from tests.decode.compare import assert_close, assert_planned, padded, pair
from tests.decode.interpreter import Interpreter
from tests.decode.models import driven, each_model, is_plannable, shared_twins, stock_model
from tests.hf.tiny import tokens
from tests.support import poisoned
from tests.weights.test_quantize import stock_twin
from xpu_ops.decode import Unplannable
from xpu_ops.decode.fuse import fuse
from xpu_ops.decode.graph import needed_by
from xpu_ops.decode.plan import Plan
from xpu_ops.decode.simplify import simplify
from xpu_ops.decode.steps import Context
from xpu_ops.decode.trace.masks import Masks
from xpu_ops.decode.trace.tracer import Tracer
from xpu_ops.hf.decoding import program


@torch.no_grad()
def assert_stages_agree(stock, model, device):
    ids, graph = tokens(1, 7, device), program.graph_of(model)
    expected, text = stock(ids).logits[0].cpu().double(), ids[0].tolist()

    def interpreted(nodes, result):
        def angles(position):
            return angles_of(graph.angle_calls, torch.tensor([[position]], device=device))

        return torch.stack(list(map(Interpreter(nodes, result, angles).step, text)))

    traced = interpreted(graph.nodes, graph.logits)
    assert_close(traced, expected)
    simple = simplify(graph.nodes, graph.logits, graph.dtype)
    torch.testing.assert_close(interpreted(*simple), traced, rtol=0, atol=1e-9)
    batch = Batch(fuse(*simple, graph.dtype), graph.angle_calls, device, len(text), 1)
    assert_close(batch.step({0: text})[0].cpu().double(), traced)


@each_model
def test_a_model(name, device):
    assert_stages_agree(*shared_twins(name, device), device)


@pytest.mark.parametrize(("name", "bits"), [("qwen3_5_moe", 4), ("gpt_oss", 8)])
def test_a_low_bit_model(name, bits, device):
    model = xpu_ops.quantize(stock_model(name, device), bits)
    assert_stages_agree(stock_twin(model), model, device)


@pytest.mark.parametrize("name", ["gemma4_26b", "gpt_oss", "layer_norm"])
def test_a_model_whose_modules_are_not_patched(name, device):
    assert_stages_agree(*[stock_model(name, device)] * 2, device)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"hidden_act": "relu2"}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 96}),
        ("glm4_moe", {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}),
        ("mixtral", {}),
        ("gpt_neox", {}),
        ("cohere", {"use_qk_norm": True}),
        ("ministral3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.5}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_families_of_the_same_parts(family, settings, device):
    if not is_plannable("qwen3_moe"):
        pytest.skip("the plan cannot follow this transformers' experts")
    if family == "ministral3":
        settings = {"rope_parameters": settings["rope_parameters"] | {"original_max_position_embeddings": 3}}
    stock, model = (driven(each).to(device) for each in pair(family, "cpu", **settings))
    assert_planned(stock, model, padded(device), max_new_tokens=6)


WIDTH, IDS = 32, [3, 0, 7, 5, 2]
POSITIONS = [0, 41, 47, 82, 123]


def weights():
    generator = torch.Generator().manual_seed(0)
    shapes = {"table": (8, WIDTH), "a": (WIDTH, WIDTH), "b": (WIDTH, WIDTH), "c": (WIDTH, WIDTH), "gain": (WIDTH,)}
    shapes |= {"bias": (WIDTH,), "head": (8,), "one": (), "low": (4, WIDTH), "high": (WIDTH, 4), "places": (128, WIDTH)}
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: x / 4 if name in ("a", "b", "c", "low") else x for name, x in drawn.items()}


def heads(x):
    return x.unflatten(-1, (4, 8))


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)


def a(x, w):
    return F.linear(x, w.a, w.bias)


def b(x, w):
    return F.linear(x, w.b)


def c(x, w):
    return x @ w.c.T


def low_rank(x, w):
    return F.linear(F.linear(x, w.low), w.high)


def in_place(x, w):
    before, y = x.clone(), x * 2
    view = heads(y)
    y += w.bias
    y.clamp_(min=-1).mul_(before)
    return view.flatten(-2) + before


def chosen(x, w):
    values, index = x.topk(3)
    return torch.zeros_like(x).scatter(-1, index, values.softmax(-1) * w.gain[index])


def used_twice(inner, outer):
    return lambda x, w: outer(y := inner(x, w), w) + y.abs()


# Each takes the embedded tokens, [batch, 1, WIDTH], and the weights, with the positions among them.
FUNCTIONS = {
    "nothing": lambda x, w: x,
    "a part": lambda x, w: a(x, w)[..., 3:20:2],
    "arithmetic": lambda x, w: (1 - x) / (2 + x.abs()) - (-x).exp() * w.one + 3 / (x.square() + 1),
    "powers": lambda x, w: x**3 + (y := x**2 + 1) ** -0.5 + y**0.5 + y**-1 + y.reciprocal() + y.log() + x.expm1(),
    "logic": lambda x, w: torch.where((x > 0) & (x <= 1) | ~(x >= -1), x, w.bias).masked_fill(x < -2, 5.0),
    "a count": lambda x, w: x * (x > 0).sum(-1, keepdim=True) + x.long() + x.floor().bool(),
    "a sum of masks": lambda x, w: x * ((x > 0) + (x > -1)),
    "clamps": lambda x, w: x.clamp(-0.5, 1) + torch.maximum(x, w.bias) + x.relu() + x.clamp(max=w.gain),
    "softplus": lambda x, w: F.softplus(x * 20) + F.softplus(x, beta=3),
    "in place": in_place,
    "top-k": chosen,
    "maxima": lambda x, w: heads(x).max(-2).values + heads(x).amax(-1).sum(-1, keepdim=True) + heads(x).max(2).indices,
    "softmax across heads": lambda x, w: heads(x).softmax(-2).flatten(-2),
    "vector norms": lambda x, w: F.normalize(x, dim=-1) + x / x.norm(p=1, dim=-1, keepdim=True),
    "joins": lambda x, w: torch.stack([torch.cat([x[..., 5:], -x[..., :5]], -1), x], -1).flatten(-2),
    "repeats": lambda x, w: heads(x).repeat_interleave(2, 2) * heads(x).repeat(1, 1, 2, 1),
    "a transposition": lambda x, w: a(heads(x).transpose(-1, -2).flatten(-2), w),
    "the position": lambda x, w: x * (1 + w.positions[..., None].float()).log(),
    "a quotient of the position": lambda x, w: x + (w.positions // 41)[..., None],
    "the floor of a quotient": lambda x, w: x + torch.floor(w.positions / 47)[..., None],
    "a table of positions": lambda x, w: x + F.embedding(w.positions + 2, w.places),
    "a norm of the result": lambda x, w: rms(a(x, w)) * w.gain,
    "a norm before matmuls": lambda x, w: a(y := (1 + w.gain) * rms(x), w) * b(y, w),
    "a norm with two gains": lambda x, w: b(rms(x) * w.gain * w.bias, w),
    "a norm with a bias before its gain": lambda x, w: b((rms(x) + w.bias) * w.gain, w),
    "a norm of heads": lambda x, w: b((rms(heads(x)) * w.head).flatten(-2), w),
    "a norm of heads with a whole gain": lambda x, w: b(rms(heads(x)).flatten(-2) * w.gain, w),
    "a norm across heads": lambda x, w: rms(heads(x).transpose(-1, -2)),
    "a gated norm": lambda x, w: x + (rms(heads(a(x, w))) * w.head * F.silu(heads(b(x, w)))).flatten(-2),
    "a norm that gates itself": lambda x, w: F.silu(y := rms(x)) * y,
    "LayerNorm": lambda x, w: b(F.layer_norm(x, [WIDTH], w.gain, w.bias), w),
    "LayerNorm spelled out": lambda x, w: rms(x - x.mean(-1, keepdim=True)) * w.gain + w.bias,
    "a scaled sum": lambda x, w: (x + 0.5 * rms(a(x, w))) * -3,
    "a sum with itself": lambda x, w: (y := a(x, w)) + y,
    "a sum with a weight": lambda x, w: b(x, w) + w.gain,
    "a sum with a broadcast": lambda x, w: b(x, w) + F.linear(x, w.low)[..., :1],
    "caps": lambda x, w: torch.tanh(a(x, w) / 3) * 3 + torch.tanh(torch.tanh(b(x, w)) * -2),
    "a scale of one": lambda x, w: (y := a(x, w)) * 1.0 + F.silu(y * 1.0),
    "a scale of zero": lambda x, w: x + a(x, w) * 0.0 + torch.tanh(b(x, w)) * 0.0,
    "an MLP": lambda x, w: x + c(F.gelu(a(x, w)) * b(x, w), w) / 3,
    "a fused MLP": lambda x, w: F.silu((y := a(x, w))[..., 16:]) * y[..., :16],
    "an interleaved MLP": lambda x, w: F.silu((y := a(x, w))[..., ::2]) * y[..., 1::2],
    "two activations": lambda x, w: F.silu(a(x, w)) * F.gelu(b(x, w)),
    "two gates": lambda x, w: F.silu(a(x, w)) * (F.silu(b(x, w)) * c(x, w)),
    "a gate of its own input": lambda x, w: F.silu(y := a(x, w)) * y,
    "a gate of different inputs": lambda x, w: F.silu(a(x, w)) * b(-x, w),
    "an activation with a residual": lambda x, w: x + F.gelu(a(x, w), approximate="tanh") * 2,
    "four siblings": lambda x, w: a(x, w) * b(x, w) * c(x, w) * b(x, w),
    "an adapter": lambda x, w: x + (a(x, w) + 0.5 * low_rank(x, w)),
    "two adapters": lambda x, w: F.silu(a(x, w) + low_rank(x, w) + 2 * low_rank(x, w)) * b(x, w),
    "an adapter of another input": lambda x, w: a(x, w) + low_rank(x.abs(), w),
    "a matmul that is used twice": used_twice(a, lambda y, w: F.silu(y)),
    "a norm that is used twice": used_twice(lambda x, w: rms(x), b),
    "an adapter whose base is used twice": lambda x, w: (y := a(x, w)) + low_rank(x, w) + y.abs(),
    "small ops around a matmul": used_twice(lambda x, w: x.exp(), lambda y, w: b(y.sqrt(), w).abs() * y),
    "a result that feeds nothing else": lambda x, w: [x.sigmoid(), x.abs()][1],
}


def traced(function, tensors):
    tracer = Tracer(Masks(1000))
    with torch.inference_mode():
        w = SimpleNamespace(positions=tracer.positions, **{k: tracer.values.stand_in(x) for k, x in tensors.items()})
        with tracer:
            y = function(F.embedding(tracer.ids, w.table), w)
        if tracer.refusal():
            raise Unplannable(tracer.refusal())
        result = tracer.values.view(y)
    return needed_by(result.node, tracer.values.nodes), result


def interpreted(nodes, result):
    interpreter, rows = Interpreter(nodes, result), []
    for token, interpreter.position in zip(IDS, POSITIONS, strict=True):
        rows.append(interpreter.step(token))
    return torch.stack(rows)


def planned(fused, device):
    with poisoned():
        plan = Plan(fused, len(IDS), device)
    zeros = torch.zeros(len(IDS), dtype=torch.int32, device=device)
    plan.ids.copy_(torch.tensor(IDS))
    plan.tokens.positions.copy_(torch.tensor(POSITIONS))
    plan.bind(Context({}, None, {}, zeros, zeros[:, None]))
    plan.replay(as_graph=False)
    return plan.logits.cpu().double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name, dtype, device):
    function, tensors = FUNCTIONS[name], {key: x.to(device, dtype) for key, x in weights().items()}
    w = SimpleNamespace(positions=torch.tensor(POSITIONS)[:, None], **{k: x.cpu().double() for k, x in tensors.items()})
    expected = function(w.table[IDS][:, None], w).flatten(1).double()
    graph = traced(function, tensors)
    assert_close(interpreted(*graph), expected)
    simple = simplify(*graph, dtype)
    assert_close(interpreted(*simple), expected)
    tolerance = 8 * torch.finfo(dtype).eps * expected.abs().max()
    torch.testing.assert_close(planned(fuse(*simple, dtype), device), expected, rtol=0, atol=tolerance)


def writes_a_part(x, w):
    x[..., :4] = 0
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: x.sin() + x.cumsum(-1), "the plan does not know its ops aten::sin, aten::cumsum"),
        (lambda x, w: x - x.mean(0), "over the tokens"),
        (lambda x, w: x + x[:1], "different tokens"),
        (lambda x, w: x.transpose(0, 2).reshape(x.shape), "different tokens"),
        (lambda x, w: x * torch.arange(2.0)[:, None, None], "different tokens"),
        (lambda x, w: x + torch.randn(WIDTH), "cannot follow"),
        (lambda x, w: x + w.bias.add_(1), "changes a weight"),
        (lambda x, w: F.linear(x, w.a * 2), "computes a weight"),
        (lambda x, w: F.linear(x, w.a.T), "computes a weight"),
        (lambda x, w: F.linear(heads(x), w.a.view(-1, 8)), "to each head"),
        (lambda x, w: x.view(torch.int32), "bits"),
        (writes_a_part, "a part of an activation|aten::fill_"),
    ],
)
def test_what_a_graph_cannot_say_is_refused(function, reason):
    with pytest.raises(Unplannable, match=reason):
        traced(function, weights())
