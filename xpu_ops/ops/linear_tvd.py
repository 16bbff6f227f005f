"""The TVD loss of two heads' logits, a chunk of tokens at a time, on torch's matmul and the kernels of `tvd_loss`.

A loss that is one number forms its gradients in the forward, while each chunk's logits are at hand, and the backward
only scales them. Two kinds compute the logits again in the backward instead: a loss for each token, whose weights come
only then, and one in fp16, whose gradients would underflow without the loss scaler's factor.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.library import kernels
from .checks import check_storage
from .heads import HEAD_TENSORS, OutputHead, add_product, row_slices
from .matrix_units import is_capturing
from .operator import Launch, define, no_launch

CHUNK_BYTES = 550_000_000
_TOKEN_STEP = 128  # whole tiles for torch's matmul
_TENSORS = 3 + 2 * len(HEAD_TENSORS)  # that lead the operators' arguments

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of the student's hidden states, weight and bias


class LossSettings(NamedTuple):
    reduction: str
    ignore_index: int
    temperature: float
    chunk_bytes: int  # 0 for the default


class LossProblem(NamedTuple):
    student_hidden: Tensor
    teacher_hidden: Tensor
    labels: Tensor | None
    student: OutputHead
    teacher: OutputHead
    settings: LossSettings
    loss_dtype: torch.dtype

    def flat(self) -> tuple[Any, ...]:
        """As the operators take it: the tensors first."""
        split = len(HEAD_TENSORS)
        student, teacher = tuple(self.student), tuple(self.teacher)
        tensors = (self.student_hidden, self.teacher_hidden, self.labels, *student[:split], *teacher[:split])
        return *tensors, *student[split:], *teacher[split:], *self.settings, self.loss_dtype

    @classmethod
    def of(cls, flat: tuple[Any, ...]) -> "LossProblem":
        tensors, scalars, split = iter(flat[3:_TENSORS]), iter(flat[_TENSORS:]), len(HEAD_TENSORS)
        student, teacher = (
            OutputHead._make(next(tensors if at < split else scalars) for at in range(len(OutputHead._fields)))
            for _ in range(2)
        )
        settings = LossSettings._make(next(scalars) for _ in LossSettings._fields)
        return cls(flat[0], flat[1], flat[2], student, teacher, settings, next(scalars))

    @property
    def trained(self) -> Gradients:
        return self.student_hidden, self.student.weight, self.student.bias

    def token_bytes(self) -> int:
        """The student's gradient overwrites the teacher's logits, if they are of one dtype."""
        own, theirs = self.student.dtype, self.teacher.dtype
        return self.student.weight.shape[0] * (own.itemsize * (1 if own == theirs else 2) + theirs.itemsize)


def linear_tvd(problem: LossProblem, wanted: tuple[bool, bool, bool]) -> Tensor:
    is_early = problem.settings.reduction != "row" and problem.student.dtype != torch.float16
    return _linear_tvd(*problem.flat(), *[is_early and each for each in wanted])[0]


def _forward(launch: Launch, *arguments: Any) -> tuple[Tensor | None, ...]:
    """Returns the loss, and the wanted gradients in fp32, for an incoming gradient of 1."""
    problem = LossProblem.of(arguments)
    hidden, is_by_row = problem.student_hidden, problem.settings.reduction == "row"
    loss = hidden.new_empty(hidden.shape[:-1] if is_by_row else (), dtype=problem.loss_dtype)
    sums = _like(problem.trained, arguments[-3:], torch.float32)
    if launch is not no_launch:
        check_storage("linear_tvd_loss", *arguments[:_TENSORS])
        with torch.autocast(hidden.device.type, enabled=False):
            loss.copy_(_run(launch, problem, None, sums).view(loss.shape))
    return loss, *sums


def _gradients(launch: Launch, grad: Tensor, *arguments: Any) -> Gradients:
    """The arguments are the forward's sums, the problem, and which gradients are wanted."""
    sums, problem, wanted = arguments[:3], LossProblem.of(arguments[3:]), arguments[-3:]
    if launch is no_launch:
        return _like(problem.trained, wanted)
    check_storage("linear_tvd_loss", grad, *sums)
    is_formed = all(total is not None for is_wanted, total in zip(wanted, sums, strict=True) if is_wanted)
    if not is_formed:
        check_storage("linear_tvd_loss", *arguments[3 : 3 + _TENSORS])
        sums = _like(problem.trained, wanted, torch.float32)
        with torch.autocast(grad.device.type, enabled=False):
            _run(launch, problem, grad, sums)
    results = _like(problem.trained, wanted)  # only now, when the chunk's memory is free
    for total, result in zip(sums, results, strict=True):
        if result is not None:
            _scale_into(result, total, grad.float() if is_formed else 1.0)
    return results


def _scale_into(result: Tensor, total: Tensor, factor: Tensor | float) -> None:
    """On the CPU some rows at a time, since torch casts there through a temporary tensor."""
    source, target = (x.reshape(x.shape[:-1].numel(), x.shape[-1]) for x in (total, result))
    for part in row_slices(source, source.element_size()) if source.is_cpu else [slice(None)]:
        torch.mul(source[part], factor, out=target[part])


def _like(tensors: Gradients, wanted: tuple[bool, ...], dtype: torch.dtype | None = None) -> Any:
    return tuple(
        x.new_empty(x.shape, dtype=dtype) if is_wanted and x is not None else None
        for x, is_wanted in zip(tensors, wanted, strict=True)
    )


def _run(launch: Launch, problem: LossProblem, grad: Tensor | None, sums: Gradients) -> Tensor:
    """Returns the loss in fp32, and fills `sums` with its gradients for `grad`, which is 1 by default."""
    hidden, student, teacher = problem.student_hidden, problem.student, problem.teacher
    hidden_sum, weight_sum, bias_sum = sums
    reduction, ignore_index, temperature, _ = problem.settings
    is_by_row, vocabulary = reduction == "row", len(student.weight)
    ids, all_labels = _tokens(problem)
    loss = hidden.new_zeros(hidden.shape[:-1].numel() if is_by_row else (), dtype=torch.float32)
    is_empty, is_trained = not (len(ids) and vocabulary), any(total is not None for total in sums)
    for total in sums:
        if total is not None and (is_empty or total is not weight_sum):  # whose first product overwrites it
            total.zero_()
    if is_empty:
        return loss

    kernel_dtype = torch.promote_types(student.dtype, teacher.dtype)
    divisor = _divisor(problem, ids, all_labels)
    grad, grad_divisor = _narrowed(hidden.new_ones((), dtype=kernel_dtype) if grad is None else grad, kernel_dtype)
    grad_divisor = grad_divisor * divisor
    step, all_places = _chunk_tokens(problem, weight_sum is not None), _places(ids, hidden.shape[:-1])
    shape = (min(len(ids), step), vocabulary)
    own_logits, their_logits = (hidden.new_empty(shape, dtype=head.dtype) for head in (student, teacher))
    # The backward's kernel may write over its input: a work-item stores only the elements that it has loaded.
    logit_grads = torch.empty_like(own_logits) if is_trained and student.dtype != teacher.dtype else their_logits
    for first in range(0, len(ids), step):
        chunk = slice(first, first + step)
        count, places = len(ids[chunk]), tuple(place[chunk] for place in all_places)
        labels = None if all_labels is None else all_labels[chunk]
        x = hidden[None][places].to(student.dtype).contiguous()
        if labels is not None:  # a NaN in an ignored token would reach the head's gradient
            x.masked_fill_((labels == ignore_index)[:, None], 0)
        their_x = problem.teacher_hidden[None][places].to(teacher.dtype).contiguous()
        p, q = student.logits(launch, x, own_logits[:count]), teacher.logits(launch, their_x, their_logits[:count])
        part = p.new_empty(count, dtype=kernel_dtype) if is_by_row else torch.empty_like(loss)
        stats = loss.new_empty((count, kernels.TVD_ROW_STATS))
        launch("tvd_logits", p, q, labels, part, stats, None, "row" if is_by_row else "sum", ignore_index, temperature)
        if is_by_row:
            loss.index_copy_(0, ids[chunk], part.float())
        else:
            loss += part
        if not is_trained:
            continue
        incoming, p_grad = grad[None][places][:, None] if grad.dim() else grad, logit_grads[:count]
        tensors = (incoming, p, q, labels, stats, grad_divisor, p_grad, None)
        launch("tvd_logits_backward", *tensors, True, ignore_index, temperature)
        student.through_softcap(p_grad, p)
        if hidden_sum is not None:
            rows = hidden_sum.view(hidden.shape[:-1].numel(), x.shape[1])
            rows.index_copy_(0, ids[chunk], student.input_gradient(launch, p_grad))
        if weight_sum is not None:
            add_product(weight_sum, p_grad.T, x, is_first=first == 0)
        if bias_sum is not None:
            bias_sum += p_grad.sum(0)
    return loss / divisor


def _tokens(problem: LossProblem) -> tuple[Tensor, Tensor | None]:
    """The numbers of the tokens to compute, and their labels if some may be ignored. Only the host can drop those."""
    hidden, labels = problem.student_hidden, problem.labels
    if labels is None or not labels.is_cpu:
        ids = torch.arange(hidden.shape[:-1].numel(), device=hidden.device)
        return ids, None if labels is None else labels.flatten().long()
    if is_capturing(hidden.device):  # every replay would keep these tokens
        raise ValueError(f"linear_tvd_loss: expected shift_labels on {hidden.device} in a graph, got them on the CPU")
    ids = (labels.flatten().long() != problem.settings.ignore_index).nonzero().flatten()
    return ids if hidden.is_cpu else ids.pin_memory().to(hidden.device, non_blocking=True), None


def _divisor(problem: LossProblem, ids: Tensor, labels: Tensor | None) -> Tensor:
    per_token = {"batchmean": 1, "mean": len(problem.student.weight)}.get(problem.settings.reduction, 0)
    count = ids.new_full((), len(ids)) if labels is None else (labels != problem.settings.ignore_index).sum()
    return count.mul_(per_token).clamp_(min=1).float()


def _narrowed(grad: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | float]:
    """`grad` as a tensor in `dtype`, and a divisor. A loss scaler's factor may be past fp16's range."""
    if grad.dtype == dtype:
        return grad, 1.0
    divisor = grad.abs().nan_to_num_(0, 0).amax().clamp_(min=1).reciprocal_()
    return (grad * divisor).to(dtype), divisor


def _places(ids: Tensor, shape: torch.Size) -> list[Tensor]:
    """The tokens' indices in a tensor of shape [1, *shape]. `torch.unravel_index` would wait for the device."""
    return [torch.zeros_like(ids), *(ids // shape[axis + 1 :].numel() % size for axis, size in enumerate(shape))]


def _chunk_tokens(problem: LossProblem, trains_head: bool) -> int:
    """Each chunk costs a pass over a trained head's sum. So it also takes the room of that head's later gradient."""
    room = problem.settings.chunk_bytes or CHUNK_BYTES + trains_head * problem.student.weight.nbytes
    tokens = max(1, room // problem.token_bytes())
    return tokens // _TOKEN_STEP * _TOKEN_STEP or tokens


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
    ctx.scalars = inputs[_TENSORS:-3]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[total for total in output[1:] if total is not None])
    ctx.save_for_backward(*output[1:], *inputs[:_TENSORS])


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return ()
    wanted = ctx.needs_input_grad[0], *ctx.needs_input_grad[3:5]
    hidden, weight, bias = _linear_tvd_backward(grad, *ctx.saved_tensors, *ctx.scalars, *wanted)
    return hidden, None, None, weight, bias


_SIDES = ("student", "teacher")
_SCHEMA = ", ".join(
    [
        "Tensor student_hidden, Tensor teacher_hidden, Tensor? labels",
        *(f"Tensor{'?' * (name != 'weight')} {side}_{name}" for side in _SIDES for name in HEAD_TENSORS),
        *(f"ScalarType {side}_dtype, int {side}_bits, float {side}_softcap" for side in _SIDES),
        "str reduction, int ignore_index, float temperature, int chunk_bytes, ScalarType loss_dtype",
        "bool for_hidden, bool for_weight, bool for_bias",
    ]
)
_linear_tvd = define(
    f"linear_tvd({_SCHEMA}) -> (Tensor, Tensor?, Tensor?, Tensor?)", _forward, save=_save, backward=_backward
)
_linear_tvd_backward = define(
    f"linear_tvd_backward(Tensor grad, Tensor? hidden_sum, Tensor? weight_sum, Tensor? bias_sum, {_SCHEMA}) "
    "-> (Tensor?, Tensor?, Tensor?)",
    _gradients,
)
