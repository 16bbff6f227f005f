"""`linear_tvd_loss`: its checks, and the heads that it takes. ops/linear_tvd.py computes it."""

import math

import torch
from torch import Tensor, nn

from ..ops.checks import INDICES, check_choice, check_integer, check_number, check_rows, check_tensor, shape_error
from ..ops.heads import OutputHead
from ..ops.linear_tvd import LossProblem, LossSettings, linear_tvd
from ..ops.operator import needs_grad
from ..ops.tvd import checked_temperature
from .form import LowBitMatrix
from .layers import LowBitLinear
from .read_only import ReadOnlyWeight

_OP = "linear_tvd_loss"
_REDUCTIONS = ("batchmean", "mean", "sum", "row")


def linear_tvd_loss(
    student_hidden: Tensor,
    student_weight: Tensor | nn.Linear,
    teacher_hidden: Tensor,
    teacher_weight: Tensor | nn.Linear,
    shift_labels: Tensor | None = None,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    temperature: float = 1.0,
    chunk_bytes: int | None = None,
) -> Tensor:
    """`tvd_loss` of two heads' logits, of which it holds only a chunk at a time. The teacher gets no gradient.

    Args:
        student_hidden, teacher_hidden: [..., H], where the two H may differ.
        student_weight, teacher_weight: [V, H], in floats or low bits; or the linear layer, which brings its bias.
        shift_labels: [...]. If they are on the CPU, ignored tokens are left out of the matmuls too.
        student_softcap, teacher_softcap: With a cap c, the logits are `c * tanh(logits / c)`.
        reduction: "batchmean", "mean", "sum" or "row", as for `tvd_loss`.
        chunk_bytes: The most that the logits take. The default is 550 MB, plus the size of a head that trains.
    """
    settings = _settings(_OP, reduction, ignore_index, temperature, chunk_bytes)
    student = _head("student", student_hidden, student_weight, student_bias, student_softcap)
    teacher = _head("teacher", teacher_hidden, teacher_weight, teacher_bias, teacher_softcap)
    tokens, device = student_hidden.shape[:-1], student_hidden.device
    if teacher_hidden.shape[:-1] != tokens:
        raise shape_error(_OP, "teacher_hidden", f"{[*tokens]} + [H], as the student's", teacher_hidden)
    if teacher_hidden.device != device:
        raise ValueError(f"{_OP}: expected teacher_hidden on {device}, got it on {teacher_hidden.device}")
    if student.weight.shape[0] != teacher.weight.shape[0]:
        raise ValueError(
            f"{_OP}: expected one vocabulary, but the student's head has {student.weight.shape[0]} tokens and the "
            f"teacher's {teacher.weight.shape[0]}. The models must share a tokenizer. If one head is only padded "
            "further, pass both weights' first rows, as in weight[: len(tokenizer)]"
        )
    if shift_labels is not None:
        check_tensor(_OP, "shift_labels", shift_labels, INDICES)
        if shift_labels.shape != tokens:
            raise shape_error(_OP, "shift_labels", str(list(tokens)), shift_labels)
        if shift_labels.device != device and shift_labels.device.type != "cpu":
            raise ValueError(f"{_OP}: expected shift_labels on {device} or the CPU, got them on {shift_labels.device}")
    dtype = torch.float32 if _is_autocast(device) or student.dtype != teacher.dtype else student.dtype
    problem = LossProblem(student_hidden, teacher_hidden.detach(), shift_labels, student, teacher, settings, dtype)
    if settings.chunk_bytes and settings.chunk_bytes < (least := problem.token_bytes()):
        raise ValueError(f"{_OP}: expected chunk_bytes of at least {least}, for one token's logits, got {chunk_bytes}")
    return linear_tvd(problem, (needs_grad(student_hidden), needs_grad(student.weight), needs_grad(student.bias)))


class LinearTVDLoss(nn.Module):
    """`linear_tvd_loss` as a module."""

    def __init__(
        self,
        reduction: str = "batchmean",
        ignore_index: int = -100,
        *,
        temperature: float = 1.0,
        student_softcap: float | None = None,
        teacher_softcap: float | None = None,
        chunk_bytes: int | None = None,
    ) -> None:
        super().__init__()
        _settings("LinearTVDLoss", reduction, ignore_index, temperature, chunk_bytes)
        _softcap("LinearTVDLoss", "student", student_softcap)
        _softcap("LinearTVDLoss", "teacher", teacher_softcap)
        self.reduction, self.ignore_index, self.temperature = reduction, ignore_index, temperature
        self.student_softcap, self.teacher_softcap, self.chunk_bytes = student_softcap, teacher_softcap, chunk_bytes

    def forward(
        self,
        student_hidden: Tensor,
        student_weight: Tensor | nn.Linear,
        teacher_hidden: Tensor,
        teacher_weight: Tensor | nn.Linear,
        shift_labels: Tensor | None = None,
        *,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor:
        return linear_tvd_loss(
            student_hidden,
            student_weight,
            teacher_hidden,
            teacher_weight,
            shift_labels,
            student_bias=student_bias,
            teacher_bias=teacher_bias,
            student_softcap=self.student_softcap,
            teacher_softcap=self.teacher_softcap,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            temperature=self.temperature,
            chunk_bytes=self.chunk_bytes,
        )

    def extra_repr(self) -> str:
        names = ("reduction", "ignore_index", "temperature", "student_softcap", "teacher_softcap", "chunk_bytes")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names if getattr(self, name) is not None)


def _settings(op: str, reduction: str, ignore_index: int, temperature: float, chunk_bytes: int | None) -> LossSettings:
    check_choice(op, "reduction", reduction, _REDUCTIONS)
    if chunk_bytes is not None and (chunk_bytes := check_integer(op, "chunk_bytes", chunk_bytes)) <= 0:
        raise ValueError(f"{op}: expected a positive chunk_bytes, got {chunk_bytes}")
    ignore_index = check_integer(op, "ignore_index", ignore_index)
    return LossSettings(reduction, ignore_index, checked_temperature(op, temperature, True), chunk_bytes or 0)


def _softcap(op: str, side: str, cap: float | None) -> float:
    if cap is None:
        return 0.0
    check_number(op, f"{side}_softcap", cap)
    if not 0 < cap < math.inf:
        raise ValueError(f"{op}: expected a positive, finite {side}_softcap, or None, got {cap}")
    return float(cap)


def _is_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def _head(side: str, hidden: Tensor, weight: Tensor | nn.Linear, bias: Tensor | None, cap: float | None) -> OutputHead:
    check_rows(_OP, f"{side}_hidden", hidden)
    matrix, bias = _matrix_and_bias(side, weight, bias)
    if side == "teacher":
        matrix = matrix.detach() if isinstance(matrix, Tensor) else matrix
        bias = bias.detach() if isinstance(bias, Tensor) else bias
    softcap, is_autocast = _softcap(_OP, side, cap), _is_autocast(hidden.device)
    dtype = torch.get_autocast_dtype(hidden.device.type) if is_autocast else hidden.dtype
    if isinstance(matrix, LowBitMatrix):
        planes = matrix.scales, matrix.zeros, matrix.offsets, matrix.order, matrix.table
        head = OutputHead(matrix.codes, bias, *planes, dtype, matrix.bits, softcap)
    else:
        check_tensor(_OP, f"{side}_weight", matrix)
        if matrix.dtype != dtype and not is_autocast:
            raise TypeError(f"{_OP}: expected {side}_weight in {dtype}, as {side}_hidden is, got {matrix.dtype}")
        head = OutputHead(matrix, bias, None, None, None, None, None, dtype, 0, softcap)
    if len(matrix.shape) != 2 or matrix.shape[1] != hidden.shape[-1]:
        raise ValueError(f"{_OP}: expected {side}_weight of shape [V, {hidden.shape[-1]}], got {list(matrix.shape)}")
    if bias is not None:
        check_tensor(_OP, f"{side}_bias", bias)
        if bias.shape != matrix.shape[:1]:
            raise shape_error(_OP, f"{side}_bias", f"[{matrix.shape[0]}]", bias)
    for name, tensor in ("weight", head.weight), ("bias", bias):
        if tensor is not None and tensor.device != hidden.device:
            raise ValueError(f"{_OP}: expected {side}_{name} on {hidden.device}, got it on {tensor.device}")
    return head


def _matrix_and_bias(
    side: str, weight: Tensor | nn.Linear, bias: Tensor | None
) -> tuple[Tensor | LowBitMatrix, Tensor | None]:
    if isinstance(weight, nn.Module):
        if type(weight) is not nn.Linear and type(weight) is not LowBitLinear:  # such as an adapter around one
            kind = f"{type(weight).__module__}.{type(weight).__name__}"
            raise TypeError(f"{_OP}: expected {side}_weight to be a tensor or a plain nn.Linear, got a {kind}")
        if bias is not None and weight.bias is not None:
            raise ValueError(f"{_OP}: expected no {side}_bias beside a layer that has its own")
        bias = weight.bias if bias is None else bias
        return weight.matrix if isinstance(weight, LowBitLinear) else weight.weight, bias
    if isinstance(weight, ReadOnlyWeight):  # any view but a slice of rows holds floats
        return weight.matrix or weight.read(), bias
    return weight, bias
