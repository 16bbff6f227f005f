"""The row program's instructions, and `rowwise`, against torch in float64."""

import itertools
import math

import pytest
import torch

from tests.decode.interpreter import MAPS, Interpreter, capped, exact, normalized
from tests.support import assert_rounded, each_float, poisoned
from xpu_ops.decode import Unplannable
from xpu_ops.decode import graph as g
from xpu_ops.decode.fuse import Fused
from xpu_ops.decode.fuse.records import Afterwards, RowNorm
from xpu_ops.decode.plan import Plan
from xpu_ops.decode.row_program import row_program
from xpu_ops.decode.steps import Context, Place
from xpu_ops.ops.matmul import FusedNorm
from xpu_ops.runtime.devices import launch
from xpu_ops.runtime.library import kernels

F32, TOKENS = torch.float32, 3
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.5,
    -2.5,
    1e-6,
    -1e-6,
    19.0,
    -19.0,
    100.0,
    -100.0,
    6e4,
    math.inf,
    -math.inf,
    math.nan,
]
ARITY = dict.fromkeys(["add", "sub", "mul", "div", "max", "min", "eq", "ne", "lt", "le"], 2) | {"where": 3}


class Program:
    """Inputs are [TOKENS, ...]. Token i is of the slot 2 - i, at the position i + 4."""

    def __init__(self, device):
        self.device, self.inputs, self.tables = device, {}, {}

    def input(self, x):
        self.inputs[node := g.Node(x[0].numel(), x.dtype)] = x.flatten(1)
        return g.View.of(node, x.shape[1:])

    def table(self, width):
        self.tables[0, len(self.tables)] = torch.randn(20, width)
        return g.View.of(g.Angles(width, F32, 0, len(self.tables) - 1))

    def run(self, *nodes, dtype=F32):
        """The last node's numbers."""
        places = {node: Place.new(node.dtype, node.width) for node in self.inputs}
        result = Place.new(dtype, nodes[-1].width)
        self.steps = row_program(nodes, {g.View.of(nodes[-1]): result}, places.get)
        # No step runs this one. It makes the inputs' buffers, and keeps them from being used again.
        holder = self.steps[0]._replace(arguments=tuple(places.values()))
        with poisoned():
            plan = Plan(Fused([holder, *self.steps, holder], result.buffer, None), TOKENS, self.device)
        plan._unrecorded = plan._unrecorded[1:-1]
        for node, place in places.items():
            plan._memory[place.buffer].copy_(self.inputs[node])
        plan.tokens.slots.copy_(torch.tensor([2, 1, 0]))
        plan.tokens.positions.copy_(torch.tensor([4, 5, 6]))
        starts = torch.tensor([-6, 0, 10], dtype=torch.int32, device=self.device)
        tables = {key: x.to(self.device) for key, x in self.tables.items()}
        plan.bind(context := Context({}, None, tables, starts, starts[:, None] * 100))
        plan.replay(as_graph=False)
        assert context
        return plan.logits.cpu()

    def expected(self, *nodes):
        sources = {view.node for node in nodes for view in node.inputs()} - {*nodes, *self.inputs}
        rows = []
        for token, row in enumerate((14, 5, 0)):
            angles = [[table[row] for table in self.tables.values()]]
            interpreter = Interpreter([*sources, *nodes], g.View.of(nodes[-1]), lambda _, own=angles: own)
            interpreter.values = {node: exact(x[token]).clone() for node, x in self.inputs.items()}
            rows.append(interpreter.step(0))
        return torch.stack(rows)

    def check(self, *nodes, rtol=1e-6, atol=0.0):
        expected = self.expected(*nodes).float()
        torch.testing.assert_close(self.run(*nodes), expected, rtol=rtol, atol=atol, equal_nan=True)


@pytest.fixture
def program(device, mapping):
    return Program(device)


def test_the_oracle_has_each_elementwise_instruction():
    names = {name.removeprefix("ROW_OP_") for name in vars(kernels) if name.startswith("ROW_OP_")}
    assert names - MAPS.keys() == {"load", "store", "sum", "largest", "top_k", "gather", "scatter"}


@pytest.mark.parametrize("op", MAPS)
def test_each_map(op, program):
    arity = ARITY.get(op, 1)
    special = torch.tensor(list(itertools.product(SPECIAL, repeat=min(arity, 2)))).T
    inputs = [torch.cat([special[i % 2].expand(TOKENS, -1), torch.randn(TOKENS, 70) * 3], 1) for i in range(arity)]
    views = tuple(map(program.input, inputs))
    # An activation's tail is exact only beside its input, and tanh beside 1.
    atol = 1e-6 if op.startswith("gelu") else 2e-7 if op == "tanh" else 1e-37
    program.check(g.Map(views[0].size, F32, op, views), rtol=3e-6, atol=atol)
    for place in range(arity) if arity > 1 else ():
        program.check(g.Map(views[0].size, F32, op, (*views[:place], -2.5, *views[place + 1 :])))


def test_a_quotient_of_integers_is_exact(program):
    divisors, quotients = torch.arange(1.0, 301).expand(TOKENS, -1), torch.randint(5000, (TOKENS, 300)).float()
    node = g.Map(300, F32, "div", (program.input(divisors * quotients), program.input(divisors)))
    assert torch.equal(program.run(node), quotients)


@pytest.mark.parametrize("dtype", [F32, torch.float16, torch.bfloat16, torch.int32, torch.int64], ids=str)
def test_loads_and_stores_of_each_dtype(dtype, program):
    x = (torch.randn(TOKENS, 37) * 1000).to(dtype)
    weight = g.View.of(g.Weight(37, dtype, x[0].to(program.device)))
    program.check(g.Map(37, F32, "add", (program.input(x), weight)))
    source = x.float() if not dtype.is_floating_point else torch.randn(TOKENS, 37)
    assert torch.equal(program.run(g.Map(37, F32, "copy", (program.input(source),)), dtype=dtype), source.to(dtype))


def test_strided_views_on_five_axes(program):
    x, y = (program.input(torch.randn(TOKENS, 400)).node for _ in range(2))
    shape = (2, 3, 2, 4, 5)
    views = g.View(x, 7, shape, (1, 130, 2, 30, 5)), g.View(y, 3, shape, (50, 0, 7, 1, 0))
    product = g.Map(240, F32, "mul", views)
    program.check(product)
    program.check(product, g.Reduce(48, F32, "max", g.View(product, 0, shape, (1, 2, 6, 12, 48))))
    program.check(g.TopK(96, torch.int64, views[0], 2))


def test_an_op_on_too_many_axes_is_refused(device):
    x = (program := Program(device)).input(torch.randn(TOKENS, 400)).node
    with pytest.raises(Unplannable, match="too many axes"):
        program.run(g.Map(3**7, F32, "abs", (g.View(x, 0, (3,) * 7, (1, 5, 2, 7, 3, 11, 13)),)))


@pytest.mark.parametrize(("lines", "length"), [(1, 1), (5, 7), (70, 33), (1, 4096), (3, 2080), (2, 5003)])
def test_sums_and_maxima(lines, length, program):
    x = torch.randn(TOKENS, lines, length) - 5
    x[1, 0, -1], x[2, -1, 0], x[2, 0] = math.nan, math.inf, -math.inf
    view = program.input(x)
    program.check(g.Reduce(lines, F32, "sum", view), rtol=2e-6)
    program.check(g.Reduce(lines, F32, "max", view), rtol=0)


def test_softmax(program):
    x = torch.randn(TOKENS, 4, 50) * torch.tensor([1, 10, 1000, 1])[:, None]
    x[0, 3, ::2], x[1, 3], x[2, 3, 5] = -math.inf, -math.inf, math.nan
    program.check(g.Softmax(200, F32, program.input(x)), rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize(("length", "k"), [(1, 1), (8, 8), (300, 9)])
def test_top_k_of_ties_and_nans_takes_no_index_twice(length, k, program):
    x = torch.randint(-3, 3, (TOKENS, 4, length)).float()
    x[:, 1], x[:, 2], x[:, 3, ::3], x[0, 0, -1] = math.nan, -math.inf, math.nan, math.inf
    program.check(g.TopK(4 * k, torch.int64, program.input(x), k), rtol=0)


def test_gather_and_scatter(program):
    x, source = program.input(torch.randn(TOKENS, 2, 9)), program.input(torch.randn(TOKENS, 2, 4))
    index = program.input(torch.rand(TOKENS, 2, 9).argsort()[..., :4].int())
    program.check(g.Gather(8, F32, x, index))
    program.check(g.Gather(8, F32, x._replace(strides=(1, 2)), index))
    for values in source, -math.inf:
        program.check(g.Scatter(18, F32, x, index, values))


def test_an_index_out_of_range_stays_in_its_line(program):
    x = torch.randn(TOKENS, 2, 9)
    view, index = program.input(x), program.input(torch.tensor([-1, 9, 1e30, math.nan]).expand(TOKENS, 2, -1))
    assert torch.equal(program.run(g.Gather(8, F32, view, index)), x[..., [0, 8, 8, 0]].flatten(1))
    assert torch.equal(
        program.run(g.Scatter(18, F32, view, index, 7.0)), x.index_fill(2, torch.tensor([0, 8]), 7).flatten(1)
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_more_tensors_than_one_launch_takes(axis, program):
    parts = tuple(program.input(torch.randn(TOKENS, 2, 3)) for _ in range(2 * kernels.ROW_TENSORS + 1))
    joined = g.Concat(6 * len(parts), F32, (*parts[1:], parts[0]._replace(strides=(1, 2))), axis)
    program.check(joined)
    assert len(program.steps) == 3


def test_scales_gates_and_norms(program):
    x, other = (program.input(torch.randn(TOKENS, 3, 40) * 3 + 1) for _ in range(2))
    gain, bias = torch.randn(2, 40, device=program.device)
    nodes = [g.Scale(120, F32, x, -0.3), g.Scale(120, F32, x, 4.0, 2.5)]
    nodes += [g.Gate(120, F32, x, other, activation) for activation in ("silu", "gelu", "gelu_tanh")]
    nodes += [g.Normalize(120, F32, x, FusedNorm(None, 0.5)), g.Normalize(120, F32, x, FusedNorm(gain, 1e-6, 1.0))]
    for node in *nodes, g.Normalize(120, F32, x, FusedNorm(gain, 1e-5), True, bias):
        program.check(node, atol=5e-6)


@pytest.mark.parametrize("layout", ["half", "interleaved", "deinterleave"])
def test_a_rotation_takes_its_slots_row_of_the_tables(layout, program):
    x = program.input(torch.randn(TOKENS, 3, 16))
    for width, full_width, clockwise in (16, True, False), (8, True, True), (8, False, True), (3, False, False):
        tables = g.RopeTables(program.table(width), program.table(width), layout, full_width, clockwise)
        program.check(g.Rotate(48, F32, x, tables), atol=1e-6)


def test_positions_and_constants(program):
    place, position_id = (g.View.of(g.Position(1, torch.int64, is_id)) for is_id in (False, True))
    constant = g.View.of(g.Weight(2, F32, torch.tensor([0.5, -7]), True))
    got = program.run(g.Concat(4, F32, (place, position_id, constant), 0))
    assert got.tolist() == [[4, 1004, 0.5, -7], [5, 5, 0.5, -7], [6, -594, 0.5, -7]]


def spaced(x, device):
    """With gaps of NaN between its rows and between its tokens."""
    room = torch.full((len(x), x.shape[1] + 1, x.shape[2] + 3), math.nan, dtype=x.dtype, device=device)
    return room[:, 1:, 1:-2].copy_(x)


@each_float
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 16), (2, 1, 75), (8, 33, 128), (2, 2, 9001)], ids=str)
@pytest.mark.parametrize("parts", ["", "norm", "norm gain gate", "norm centers gain bias order", "all"])
def test_rowwise(parts, shape, dtype, device, mapping):
    def given(name, value, otherwise=None):
        return value if parts == "all" or name in parts else otherwise

    x, gate, residual = (spaced((torch.randn(shape) * 3 + 2).to(dtype), device) for _ in range(3))
    gain, bias = torch.randn(2, shape[2]).to(device, dtype)
    norm = RowNorm(
        given("norm", FusedNorm(given("gain", gain), 0.01, 1.0)), given("centers", True, False), given("bias", bias)
    )
    order = given("order", torch.randperm(shape[2]).int().to(device))
    after = Afterwards(order, given("gate", gate), *given("ends", (0.5, 2.0, residual, -1.5), ()))
    y = spaced(torch.full(shape, math.nan, dtype=dtype), device)
    launch("rowwise", x, y, norm, after)

    expected = normalized(exact(x), *norm) if norm.norm else exact(x)
    terms = expected.abs() + (exact(gain).abs() + 1) * 4 * norm.centers
    if order is not None:
        expected, terms = expected[..., order.cpu()], terms[..., order.cpu()]
    factor = 1 if after.gate is None else MAPS["silu"](exact(gate))
    addend = 0 if after.residual is None else exact(residual)
    expected = after.outer * (capped(expected * factor * after.scale, after.cap) + addend)
    assert_rounded(y, expected, 4 * (terms * abs(factor) + abs(addend) + after.cap))
    assert y._base.isnan().sum() == y._base.numel() - y.numel()


def test_rowwise_refuses_what_it_would_misread(device):
    x, y = torch.ones(2, 2, 3, 8, device=device)
    for norm, after, message in [
        (RowNorm(FusedNorm(x[0, 0, :4], 0.1)), Afterwards(), "rows of one length and one dtype"),
        (RowNorm(None), Afterwards(residual=x.half()), "rows of one length and one dtype"),
        (RowNorm(None), Afterwards(torch.arange(8, device=device)), "a contiguous int32 order"),
    ]:
        with pytest.raises(ValueError, match=f"rowwise: expected {message}"):
            launch("rowwise", x, y, norm, after)
