"""What a graph means, in plain torch and float64 on the CPU, for one token of one sequence at a time."""

import functools

import torch
import torch.nn.functional as F

from xpu_ops.decode import graph as g
from xpu_ops.weights.form import unpack

_IN_TORCH = "add sub mul div eq ne lt le abs exp expm1 floor trunc log log1p rsqrt sqrt sigmoid tanh"
MAPS = {name: getattr(torch, name) for name in _IN_TORCH.split()} | {
    "copy": torch.clone,
    "max": torch.maximum,
    "min": torch.minimum,
    "where": lambda condition, x, other: torch.where(condition != 0, x, other),
    "silu": F.silu,
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "softplus": functools.partial(F.softplus, threshold=40),
}


def exact(x):
    return x.detach().cpu().double()


def activated(x, activation):
    return MAPS[activation](x) if activation else x


def capped(x, cap):
    return cap * torch.tanh(x / cap) if cap else x


def normalized(x, norm, centers=False, bias=None):
    x = x - x.mean(-1, keepdim=True) if centers else x
    y = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    y = y if norm.gain is None else y * (exact(norm.gain) + norm.shift)
    return y if bias is None else y + exact(bias)


def ranked(x, k):
    """NaN is the largest, and of equal numbers the first."""
    return x.sort(descending=True, stable=True).indices[..., :k]


def values_of(weights, rows=slice(None)):
    """`rows` indexes the first axis of each plane."""
    codes = exact(weights.weight[rows])
    if not weights.bits:
        return codes
    codes = unpack(codes.byte().reshape(-1, codes.shape[-1]), weights.bits).double().view(*codes.shape[:-1], -1)

    def spread(plane):
        return exact(plane[rows]).repeat_interleave(codes.shape[-1] // plane.shape[-1], -1)

    if weights.table is not None:
        return exact(weights.table)[codes.long()] * spread(weights.scales)
    if weights.offsets is not None:
        return codes * spread(weights.scales) + spread(weights.offsets)
    return (codes - (2 ** (weights.bits - 1) if weights.zeros is None else spread(weights.zeros))) * spread(
        weights.scales
    )


def linear(x, weights, rows=slice(None), is_transposed=False):
    matrix = values_of(weights, rows)
    return (matrix.T if is_transposed else matrix) @ x + (0 if weights.bias is None else exact(weights.bias[rows]))


def each_expert(xs, stack, index):
    pairs = zip(xs, index.flatten().long().tolist(), strict=True)
    return torch.stack([linear(x, stack.weights, expert, stack.is_transposed) for x, expert in pairs])


def gated(h, form):
    if not form.is_gated:
        return activated(h, form.activation)
    gate, up = (h[:, ::2], h[:, 1::2]) if form.is_interleaved else h.chunk(2, -1)
    gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit) + form.up_shift
    return up * (gate * torch.sigmoid(form.alpha * gate) if form.activation == "silu" else MAPS[form.activation](gate))


class Interpreter:
    """`angles(position)` gives the results of each call that an `Angles` may name."""

    def __init__(self, nodes, result, angles=None):
        self.nodes, self.result, self.angles = nodes, result, angles
        self.position, self.states, self.values = 0, {}, {}

    def step(self, token):
        self.token = token
        for node in self.nodes:
            self.values[node] = self.compute(node).double().flatten().clone(memory_format=torch.contiguous_format)
            assert len(self.values[node]) == node.width, type(node)
        self.position += 1
        return self.read(self.result).flatten()

    def read(self, x):
        if isinstance(x, g.View):
            return self.values[x.node].as_strided(x.shape, x.strides, x.offset)
        return torch.tensor(x, dtype=torch.float64)

    def vector(self, view):
        return self.read(view).flatten()

    def compute(self, node):
        read, vector = self.read, self.vector
        match node:
            case g.Token():
                return torch.tensor(self.token)
            case g.Position():
                return torch.tensor(self.position)
            case g.Weight():
                return exact(node.tensor)
            case g.Angles():
                return exact(self.angles(self.position)[node.call][node.result])
            case g.Light():
                return self.light(node)
            case g.Embed():
                return values_of(node.table, vector(node.ids).long())
            case g.Linear():
                y = linear(vector(node.x) if node.order is None else vector(node.x)[node.order.cpu()], node.matrix)
                return y + low.scale * exact(low.weight) @ vector(low.inputs) if (low := node.adapter) else y
            case g.ExpertsUp():
                return each_expert([vector(node.x)] * node.index.size, node.stack, read(node.index))
            case g.ExpertsDown():
                h = vector(node.h).view(node.index.size, -1)
                return vector(node.weights) @ each_expert(h, node.stack, read(node.index))
            case g.Experts():
                return self.experts(node)
            case g.Attend():
                return self.attend(node)
            case g.ShortConv():
                kept = self.states.get(node.state, torch.zeros(node.width, node.kept))
                window = torch.cat([kept, vector(node.x)[:, None]], 1)
                self.states[node.state] = window[:, 1:]
                y = (window[:, -node.weight.shape[1] :] * exact(node.weight)).sum(1)
                return activated(y if node.bias is None else y + exact(node.bias), node.activation)
            case g.DeltaRule():
                return self.delta_rule(node)
        raise TypeError(type(node))

    def light(self, node):
        read = self.read
        match node:
            case g.Map():
                y = MAPS[node.op](*map(read, node.operands))
                return y if y.dim() else y.expand(node.width)
            case g.Reduce():
                return read(node.x).sum(-1) if node.op == "sum" else read(node.x).amax(-1)
            case g.Softmax():
                return read(node.x).softmax(-1)
            case g.TopK():
                return ranked(read(node.x), node.k)
            case g.Gather():
                return read(node.x).gather(-1, read(node.index).long())
            case g.Scatter():
                return read(node.x).scatter(-1, read(node.index).long(), read(node.source).expand(node.index.shape))
            case g.Concat():
                return torch.cat([read(part) for part in node.parts], node.axis)
            case g.Scale():
                return capped(read(node.x) * node.scale, node.cap)
            case g.Normalize():
                return normalized(read(node.x), node.norm, node.centers, node.bias)
            case g.Gate():
                return MAPS[node.activation](read(node.gate)) * read(node.up)
            case g.Rotate():
                return self.rotate(read(node.x), node.tables)
        raise TypeError(type(node))

    def rotate(self, x, tables):
        cos, sin = self.vector(tables.cos), self.vector(tables.sin) * (-1 if tables.clockwise else 1)
        width = len(cos) * (1 if tables.full_width else 2)
        first, second = x[..., :width].chunk(2, -1) if tables.layout == "half" else (x[..., i:width:2] for i in (0, 1))

        def joined(a, b):
            return torch.stack([a, b], -1).flatten(-2) if tables.layout == "interleaved" else torch.cat([a, b], -1)

        cos, sin = (table if tables.full_width else joined(table, table) for table in (cos, sin))
        return torch.cat([joined(first, second) * cos + joined(-second, first) * sin, x[..., width:]], -1)

    def experts(self, node):
        x = self.vector(node.x)
        if isinstance(routing := node.choice, g.Routing):
            index = ranked(logits := self.vector(routing.logits), routing.k)
            weights = logits[index].softmax(0) if routing.renormalizes else logits.softmax(0)[index]
            weights = weights if routing.scales is None else weights * exact(routing.scales)[index]
        else:
            index, weights = map(self.vector, node.choice)
        y = weights @ each_expert(gated(each_expert([x] * len(index), node.up, index), node.gate), node.down, index)
        if shared := node.shared:
            h = MAPS[node.gate.activation](linear(x, shared.gate)) * linear(x, shared.up)
            y = y + linear(h, shared.down) * (self.vector(shared.weight).sigmoid() if shared.weight else 1)
        return y

    def attend(self, node):
        heads, past = node.heads, self.states.setdefault(node.state, [])
        q = self.vector(node.q).view(-1, heads.head_dim)
        if node.k:
            past.append(torch.stack([self.vector(x).view(heads.kv_heads, -1) for x in (node.k, node.v)]))
        k, v = torch.stack(past[-heads.window :], 2).repeat_interleave(len(q) // heads.kv_heads, 1)
        scores = capped(torch.einsum("hd,htd->ht", q, k) * heads.scale, heads.cap)
        scores = scores if node.sinks is None else torch.cat([scores, exact(node.sinks)[:, None]], 1)
        y = torch.einsum("ht,htd->hd", scores.softmax(1)[:, : v.shape[1]], v).flatten()
        return y * self.vector(node.gate).sigmoid() if node.gate else y

    def delta_rule(self, node):
        q, k, v = (self.vector(x).view(-1, x.shape[-1]) for x in (node.q, node.k, node.v))
        q, k = (x.repeat_interleave(len(v) // len(x), 0) for x in (q, k))
        if node.normalizes:
            q, k = (x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        decay, beta = self.vector(node.decay), self.vector(node.beta)
        if node.rate is not None:
            decay, beta = -exact(node.rate).exp() * MAPS["softplus"](decay + exact(node.bias)), beta.sigmoid()
        state = self.states.get(node.state, torch.zeros(len(v), k.shape[1], v.shape[1])) * decay.exp()[:, None, None]
        update = (v - torch.einsum("hk,hkv->hv", k, state)) * beta[:, None]
        self.states[node.state] = state = state + k[:, :, None] * update[:, None]
        return torch.einsum("hk,hkv->hv", q, state) * k.shape[1] ** -0.5
