"""What is `linear_tvd_loss`'s own. test_contract.py has what it shares with every op."""

import pickle

import pytest
import torch
from torch import nn

import xpu_ops
from tests.cases import Case, check, launched
from tests.support import count_launches, each_float, in_float64, poisoned, same_bits
from tests.weights.support import OTHER_FORMS, random_matrix
from xpu_ops.ops import linear_tvd, low_bit
from xpu_ops.tools import formulas
from xpu_ops.tools.bench import ops as bench
from xpu_ops.tools.bench import timer
from xpu_ops.tools.bench.workloads import WORKLOADS
from xpu_ops.tools.formulas import relative_error, with_gradients
from xpu_ops.weights.layers import make_low_bit

V = 300
each_reduction = pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "row"])


def heads(device, dtype=torch.float32, tokens=(3, 11), vocabulary=V):
    """Hidden states, weight and bias of the student, and of a wider teacher.

    Their logits are about 1 apart, so that no rounding turns a sign, and a bound on the gradients can be tight.
    """
    x, weight, bias = torch.randn(*tokens, 48), torch.randn(vocabulary, 48) / 8, torch.randn(vocabulary) / 4
    weight[:, 32:] /= 16
    theirs = x, weight, bias + torch.arange(vocabulary) % 2 * 2 - 1
    return [[t.to(device, dtype).contiguous() for t in side] for side in ((x[..., :32], weight[:, :32], bias), theirs)]


def labels_for(x):
    return torch.where(torch.rand(x.shape[:-1]) < 0.3, -100, 7).to(x.device)


def room(tokens, dtype=torch.float32, vocabulary=V):
    return 2 * tokens * vocabulary * dtype.itemsize


def case_of(teacher, labels=None, chunk_bytes=None, **options):
    """Of the student's three tensors. The teacher follows them to float64."""

    def call(function, x, weight, bias, labels, **more):
        *theirs, their_bias = in_float64(teacher) if x.dtype == torch.float64 else teacher
        return function(x, weight, *theirs, labels, student_bias=bias, teacher_bias=their_bias, **options, **more)

    return Case(
        lambda *own: call(xpu_ops.linear_tvd_loss, *own, labels, chunk_bytes=chunk_bytes),
        lambda *own: call(formulas.linear_tvd, *own, None if labels is None else labels.to(own[0].device)),
        None,
        (),
    )


def check_against_float64(case, student):
    """With a loss scaler's factor, and another weight for each token."""
    check(case, student, [(torch.rand_like(case.formula(*student)) + 0.5) * 512])


@pytest.fixture
def small_pieces(monkeypatch):
    for name in "_PIECE_BYTES", "_CPU_PIECE_BYTES":
        monkeypatch.setattr(low_bit, name, 1)


@each_float
@each_reduction
@pytest.mark.parametrize("chunk", [1, 7])
def test_chunks_that_do_not_divide_the_tokens(dtype, reduction, chunk, device, mapping):
    student, teacher = heads(device, dtype)
    case = case_of(teacher, labels_for(student[0]), room(chunk, dtype), reduction=reduction, temperature=1.5)
    check_against_float64(case, student)


@each_float
@pytest.mark.parametrize("reduction", ["batchmean", "row"])
def test_soft_caps(dtype, reduction, device):
    student, teacher = heads(device, dtype)
    case = case_of(teacher, None, room(7, dtype), reduction=reduction, student_softcap=3.0, teacher_softcap=5.0)
    check_against_float64(case, student)


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16), (torch.float16, torch.bfloat16)]
)
def test_the_models_may_differ_in_dtype(dtypes, device):
    student, teacher = ([x.to(dtype) for x in side] for side, dtype in zip(heads(device), dtypes, strict=True))
    case = case_of(teacher, labels_for(student[0]), room(7), reduction="row")
    check_against_float64(case, student)


@pytest.mark.parametrize("reduction", ["batchmean", "row"])
def test_one_token_without_leading_dimensions(reduction, device):
    student, teacher = heads(device, tokens=())
    found = with_gradients(case_of(teacher, reduction=reduction).ours, student, [torch.tensor(3.0)])
    expected = with_gradients(case_of(teacher, reduction=reduction).formula, student, [torch.tensor(3.0)])
    torch.testing.assert_close(found, expected)


@each_reduction
@pytest.mark.parametrize("labels_on_host", [False, True])
def test_every_label_ignored(reduction, labels_on_host, device):
    student, teacher = heads(device, torch.bfloat16)
    labels = torch.full((3, 11), -100, device="cpu" if labels_on_host else device)
    case = case_of(teacher, labels, room(7, torch.bfloat16), reduction=reduction)
    with poisoned():
        found = with_gradients(case.ours, student, [torch.ones((3, 11) if reduction == "row" else ())])
    assert [x.shape for x in found[1:]] == [x.shape for x in student] and not any(x.any() for x in found)


@pytest.fixture(params=["dropped", "masked"])
def either_way(request, monkeypatch):
    """The CPU device drops ignored tokens. This makes it mask them too, as a GPU does whose labels are on it."""

    def keep_all(problem):
        return torch.arange(problem.labels.numel(), device=problem.labels.device), problem.labels.flatten().long()

    if request.param == "masked":
        monkeypatch.setattr(linear_tvd, "_tokens", keep_all)


@each_reduction
@pytest.mark.parametrize("share", [0.3, 1])
def test_nan_in_ignored_tokens_leaves_no_trace(reduction, share, device, either_way):
    student, teacher = heads(device)
    labels = torch.where(torch.rand(3, 11) < share, 5, 7).to(device, torch.int32)
    case = case_of(teacher, labels, room(7), reduction=reduction, ignore_index=5, student_softcap=4.0)
    grads = [torch.randn_like(case.formula(*student))]
    expected = with_gradients(case.formula, student, grads)
    student[0][labels == 5] = teacher[0][labels == 5] = torch.nan
    torch.testing.assert_close(with_gradients(case.ours, student, grads), expected)


def test_labels_on_the_host_keep_ignored_tokens_out_of_the_matmuls(device):
    student, teacher = heads(device)
    labels = labels_for(student[0]).cpu()
    with launched() as launches:
        case_of(teacher, labels, room(7)).ours(*student)
    assert sum(len(arguments[0]) for arguments in launches) == (labels != -100).sum() < labels.numel()
    check_against_float64(case_of(teacher, labels, room(7), reduction="row"), student)


def test_labels_on_the_host_need_no_wait(device):
    if device.type != "cuda":
        pytest.skip("only cuda reports a wait")
    student, teacher = heads(device, torch.bfloat16)
    case, grads = case_of(teacher, labels_for(student[0]).cpu(), room(7)), [student[0].new_ones(())]
    expected = with_gradients(case.ours, student, grads)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = with_gradients(case.ours, student, grads)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(same_bits, found, expected))


def test_labels_on_the_host_are_not_frozen_into_a_graph(device, monkeypatch):
    student, teacher = heads(device)
    case = case_of(teacher, labels_for(student[0]).cpu())
    monkeypatch.setattr(torch.get_device_module(device), "is_current_stream_capturing", lambda: True, raising=False)
    with pytest.raises(ValueError, match=r"expected shift_labels on .* in a graph"):
        case.ours(*student)


def test_the_heads_gradient_is_summed_in_fp32(device):
    """In bf16, a sum of 400 equal parts would stop growing at 256 of them."""
    student, teacher = heads(device, torch.bfloat16, (1,))
    student[0], teacher[0] = student[0].expand(400, -1), teacher[0].expand(400, -1)
    check_against_float64(case_of(teacher, None, room(1, torch.bfloat16), reduction="sum"), student)


@pytest.mark.parametrize("reduction", ["batchmean", "row"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_it_holds_only_a_chunk_of_logits(reduction, is_frozen, device):
    vocabulary, chunk_bytes = 8000, room(16, vocabulary=8000)
    (x, weight, _), (*teacher, _) = heads(device, tokens=(400,), vocabulary=vocabulary)
    leaves = [x.requires_grad_(), *[weight.requires_grad_(not is_frozen)] * (not is_frozen)]

    def step():
        loss = xpu_ops.linear_tvd_loss(x, weight, *teacher, reduction=reduction, chunk_bytes=chunk_bytes)
        torch.autograd.grad(loss.sum(), leaves)

    step()
    sums = sum(leaf.nbytes for leaf in leaves)
    assert chunk_bytes <= timer.peak_bytes(step, device) <= sums + max(chunk_bytes, sums) + 64_000


def test_the_default_chunk_is_bounded_in_bytes(device, monkeypatch):
    monkeypatch.setattr(linear_tvd, "CHUNK_BYTES", room(10))
    (x, weight, _), (*teacher, _) = heads(device)
    for requires_grad, tokens in (False, 10), (True, 10 + weight.nbytes // room(1)):
        with launched() as launches:
            xpu_ops.linear_tvd_loss(x, weight.requires_grad_(requires_grad), *teacher)
        assert len(launches[0][0]) == tokens


@pytest.mark.parametrize(("trained", "products"), [((), 0), ((0,), 1), ((1,), 1), ((0, 1), 2)])
def test_no_matmul_for_what_is_frozen(trained, products, device):
    student, teacher = ([x, weight] for x, weight, _ in heads(device))
    for x in *teacher, *(student[at] for at in trained):
        x.requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss = xpu_ops.linear_tvd_loss(*student, *teacher)
        if loss.requires_grad:
            loss.backward()
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == 2 + products
    assert [x.grad is not None for x in student + teacher] == [at in trained for at in range(4)]


def test_no_gradient_is_formed_under_no_grad(device):
    student, teacher = heads(device)
    with torch.no_grad(), count_launches() as counts:
        case_of(teacher).ours(*[x.requires_grad_() for x in student])
    assert counts == {"tvd_logits": 1}


def test_a_second_backward_gives_the_same(device):
    student, teacher = heads(device)
    loss = 3 * case_of(teacher).ours(*[x.requires_grad_() for x in student])
    first = torch.autograd.grad(loss, student, retain_graph=True)
    assert all(map(same_bits, first, torch.autograd.grad(loss, student)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reduction", ["mean", "row"])
def test_autocast_with_a_loss_scaler(dtype, reduction, device, small_pieces):
    """Unscaled, most of these gradients are zero in fp16. The scale itself is past its range."""
    student, teacher = heads(device)
    case = case_of(teacher, labels_for(student[0]), room(7, dtype), reduction=reduction)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**22 if reduction == "mean" else 2.0**17)
    optimizer = torch.optim.SGD([x.requires_grad_() for x in student], lr=0)
    with torch.autocast(device.type, dtype):
        loss = case.ours(*student)
    scaler.scale(loss.mean()).backward()
    scaler.unscale_(optimizer)
    exact = with_gradients(lambda *own: case.formula(*own).mean(), in_float64(student), [torch.ones(())])
    assert loss.dtype == student[1].grad.dtype == torch.float32
    assert relative_error([loss.detach().mean(), *(x.grad for x in student)], exact) < 2 * torch.finfo(dtype).eps


def test_an_overflow_reaches_the_loss_scaler(device):
    student, teacher = heads(device)
    with torch.autocast(device.type, torch.float16):
        found = with_gradients(case_of(teacher).ours, student, [torch.tensor(2.0**40)])
    assert found[0].isfinite() and not any(x.isfinite().all() for x in found[1:])


def low_bit_head(device, columns, **form):
    """The layer, and its weight in float64."""
    matrix, values = random_matrix(V, columns, **form)
    layer = nn.Linear(columns, V).requires_grad_(False)
    make_low_bit(layer, matrix)
    return layer.to(device), values


@pytest.mark.parametrize(
    "form",
    [{"bits": 8}, {"bits": 4, "shift": "zeros", "is_ordered": True}, *OTHER_FORMS[1:4]],
    ids=lambda form: "-".join(map(str, form.values())),
)
@pytest.mark.parametrize("chunk", [1, 20])
def test_low_bit_heads(form, chunk, device, small_pieces):
    (own, own_values), (theirs, their_values) = low_bit_head(device, 128, **form), low_bit_head(device, 256, bits=4)
    x, their_x = (torch.randn(33, columns, device=device) / 4 for columns in (128, 256))
    own.bias.requires_grad_()
    loss = xpu_ops.linear_tvd_loss(x.requires_grad_(), own, their_x, theirs, chunk_bytes=room(chunk))
    found = [loss.detach(), *torch.autograd.grad(loss, (x, own.bias))]

    def formula(x, bias):
        weight, *teacher, their_bias = (t.to(x) for t in (own_values, their_x, their_values, theirs.bias))
        return formulas.linear_tvd(x, weight, *teacher, student_bias=bias, teacher_bias=their_bias)

    exact = with_gradients(formula, in_float64([x, own.bias]), [torch.ones(())])
    assert relative_error(found, exact) < 1e-5
    biases = {"student_bias": own.bias, "teacher_bias": theirs.bias, "chunk_bytes": room(chunk)}
    assert same_bits(xpu_ops.linear_tvd_loss(x, own.weight, their_x, theirs.weight, **biases), loss)


def test_a_low_bit_head_is_never_whole_in_floats(device, small_pieces):
    layer = xpu_ops.quantize(nn.Sequential(nn.Linear(128, 4096, bias=False, device=device)))[0]
    x = torch.randn(12, 128, device=device, requires_grad=True)

    def step():
        xpu_ops.linear_tvd_loss(x, layer.weight, x.flip(0), layer).backward()
        xpu_ops.linear_tvd_loss(x, layer.weight[:4001], x.flip(0), layer.weight[95:]).backward()

    step()
    assert timer.peak_bytes(step, device) < layer.weight.numel() * 4 / 3


@pytest.mark.parametrize("form", [{"bits": 4, "shift": "zeros", "is_ordered": True}, *OTHER_FORMS[2:]])
@pytest.mark.parametrize("rows", [slice(None, 251), slice(3, -7), slice(290, 999), slice(5, 5), slice(None, None, 2)])
def test_some_rows_of_a_low_bit_head(form, rows, device):
    layer, _ = low_bit_head(device, 128, **form)
    floats, (x, their_x) = layer.float().weight.clone()[rows], torch.randn(2, 3, 128, device=device) / 4
    assert torch.equal(layer.weight[rows], floats) and layer.weight.shape == (V, 128)
    found, expected = (xpu_ops.linear_tvd_loss(x, weight, their_x, floats) for weight in (layer.weight[rows], floats))
    torch.testing.assert_close(found, expected)
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight[rows].zero_()


def test_low_bit_heads_compile(device):
    (own, _), (theirs, _) = low_bit_head(device, 128, bits=8), low_bit_head(device, 128, bits=4)
    x, their_x = torch.randn(2, 12, 128, device=device, dtype=torch.bfloat16)

    def loss(x):
        return xpu_ops.linear_tvd_loss(x, own, their_x, theirs)

    torch.compiler.reset()
    compiled, grads = torch.compile(loss, fullgraph=True, backend="aot_eager"), [torch.ones(())]
    assert all(map(same_bits, with_gradients(compiled, [x], grads), with_gradients(loss, [x], grads)))


def test_the_module(device):
    (x, weight, bias), (*teacher, their_bias) = heads(device)
    options = {"temperature": 2.0, "student_softcap": 3.0, "teacher_softcap": 4.0, "chunk_bytes": room(7)}
    module, labels = pickle.loads(pickle.dumps(xpu_ops.LinearTVDLoss("row", 7, **options))), labels_for(x)
    biases = {"student_bias": bias, "teacher_bias": their_bias}
    expected = xpu_ops.linear_tvd_loss(
        x, weight, *teacher, labels, reduction="row", ignore_index=7, **biases, **options
    )
    assert same_bits(module(x, weight, *teacher, labels, **biases), expected) and "temperature=2.0" in repr(module)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    assert same_bits(compiled(x, weight, *teacher, labels, **biases), expected)
    with pytest.raises(ValueError, match=r"LinearTVDLoss: .*reduction"):
        xpu_ops.LinearTVDLoss("none")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"teacher_weight": torch.ones(12, 6)}, ValueError, "one vocabulary.* has 10 tokens .* 12.*share a tokenizer"),
        ({"teacher_hidden": torch.ones(4, 6)}, ValueError, r"teacher_hidden.*\[3\] \+ \[H\]"),
        ({"student_weight": torch.ones(10, 5)}, ValueError, r"student_weight of shape \[V, 4\], got \[10, 5\]"),
        ({"student_weight": torch.ones(10, 4).half()}, TypeError, "student_weight in torch.float32"),
        ({"student_weight": nn.Sequential()}, TypeError, "a tensor or a plain nn.Linear"),
        ({"student_weight": nn.Linear(4, 10), "student_bias": torch.ones(10)}, ValueError, "has its own"),
        ({"teacher_bias": torch.ones(9)}, ValueError, r"teacher_bias.*\[10\]"),
        ({"teacher_weight": torch.ones(10, 6, device="meta")}, ValueError, "teacher_weight on cpu"),
        ({"shift_labels": torch.ones(4, dtype=torch.long)}, ValueError, r"shift_labels.*\[3\]"),
        ({"shift_labels": torch.ones(3)}, TypeError, "shift_labels"),
        ({"reduction": "none"}, ValueError, "reduction"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"student_softcap": -1.0}, ValueError, "student_softcap"),
        ({"chunk_bytes": 0}, ValueError, "positive chunk_bytes"),
        ({"chunk_bytes": 79}, ValueError, "at least 80, for one token"),
    ],
)
def test_errors_name_the_cause(change, error, message):
    shapes = {"student_hidden": (3, 4), "student_weight": (10, 4), "teacher_hidden": (3, 6), "teacher_weight": (10, 6)}
    with pytest.raises(error, match=f"^linear_tvd_loss: .*{message}"):
        xpu_ops.linear_tvd_loss(**{name: torch.ones(shape) for name, shape in shapes.items()} | change)


def test_bench_puts_the_whole_products_beside_it(device, monkeypatch):
    monkeypatch.setattr(timer, "_FLUSH_BYTES", 1 << 20)
    workload = next(workload for workload in WORKLOADS if workload.op == "linear_tvd")
    result = bench.measure(workload, device, peers=("unfused",), rows=4)
    assert result.figures.keys() == {"xpu_ops", "unfused", "copy"} and not result.notes
