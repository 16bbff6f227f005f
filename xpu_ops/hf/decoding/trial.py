"""Compares one step of a new plan with the model's own forward.

The trace is what makes a plan right. This catches a model whose step depends on something that a trace cannot see.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from ...decode import Unplannable
from ...decode.plans import Plans
from ...ops.matmul import MAX_TOKENS
from ...runtime.private import TorchDispatchMode, schema_of
from . import seams
from .angles import angles_kept
from .mirror import Mirror
from .program import Program
from .session import Session

# Of the logits' size. The two sides round in different places. An error below the first is no more than that, and one
# past the second is refused. In between it counts how much this model amplifies rounding, which depth and outliers set.
_ERRORS = {torch.float32: (1e-4, 1e-3), torch.float16: (1e-3, 0.03), torch.bfloat16: (8e-3, 0.2)}
_TIMES_THE_NOISE = 2  # a right plan's error is 0.2 to 0.7 times the noise, on tiny models and on SmolLM2
_DRAWS = 4  # of the noise, which varies fourfold where a few outliers dominate it
_TOKENS = 6
_LEAST_RUN = 8  # the size of a plan that short prompts need too
_TEXTS_WITH_CHOICES = 3  # a near tie in a router may fall either way, and move one text's logits far


class NotFinite(Unplannable):
    pass


def check_plans(model: Any, program: Program, plans: Plans, has_runs: bool = False) -> None:
    """Raises `Unplannable`. With `has_runs` it tries a prompt and a second turn, and otherwise one token."""
    with torch.inference_mode(False), torch.no_grad(), angles_kept(program.angle_calls):
        for text in range(_TEXTS_WITH_CHOICES if program.has_choices else 1):
            error, allowed = _compare(model, program, plans, text, has_runs)
            if error <= allowed:
                return
    subject = "a trial prompt" if has_runs else "a trial step"
    raise Unplannable(f"{subject}'s logits differ from its own by {error:.2g} of their size")


def _compare(model: Any, program: Program, plans: Plans, text: int, has_runs: bool) -> tuple[float, float]:
    """The error on the text of this number, and how large it may be."""
    from transformers import DynamicCache

    plan, cut = plans.single, _TOKENS // 2 if has_runs else _TOKENS - 1
    numbers = torch.arange(len(plan.ids) * _TOKENS, device=program.device).view(-1, _TOKENS)
    ids = (numbers * 37 + 11 + 5 * text) % model.get_input_embeddings().num_embeddings
    positions, cache = numbers[:1].expand_as(ids), DynamicCache(config=model.config)

    def forward(past: Any, part: slice) -> Tensor:
        arguments = {"input_ids": ids[:, part], "position_ids": positions[:, part], seams.cache_parameter(model): past}
        return model(**arguments, use_cache=True).logits[:, -1].float()

    def own_logits(past: Any) -> Tensor:
        if not has_runs:
            return forward(past, slice(cut, None))
        forward(past, slice(cut))
        try:
            return forward(past, slice(cut, None))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # foreign code, in a call that its user has not made
            raise Unplannable(f"its forward takes no second turn ({type(error).__name__})") from error

    if not has_runs:
        forward(cache, slice(cut))
    first = 0 if has_runs else cut
    mirror = Mirror(plan, copy.deepcopy(cache))
    session = Session(plans, program.angle_calls, mirror, positions[:, first, None], None, _TOKENS - first)
    if has_runs:
        session.read(ids[:, :cut], _LEAST_RUN, MAX_TOKENS)
        logits = session.read(ids[:, cut:], _LEAST_RUN, MAX_TOKENS)
    else:
        plan.sampler.set(ids[:, cut], cut)
        logits = session.step()
    expected = own_logits(copy.deepcopy(cache))
    if not expected.isfinite().all():
        raise NotFinite("its own logits are not finite")
    error = _distance(logits, expected)

    is_coarse = program.dtype == torch.float32 and _has_coarse_matmuls(program.device)
    precision = torch.bfloat16 if is_coarse else program.dtype
    allowed, most = _ERRORS[precision]
    jitter = _Jitter(program, torch.finfo(precision).eps)
    for _ in range(_DRAWS):
        if allowed < error <= most:
            past = copy.deepcopy(cache)
            with jitter:
                moved = own_logits(past)
            allowed = max(allowed, _TIMES_THE_NOISE * _distance(moved, expected))
    return error, min(allowed, most)


def _distance(logits: Tensor, expected: Tensor) -> float:
    return float(torch.linalg.vector_norm(logits - expected) / torch.linalg.vector_norm(expected).clamp(min=1e-30))


class _Jitter(TorchDispatchMode):
    """Moves each activation by about as much as its rounding does."""

    def __init__(self, program: Program, eps: float) -> None:
        super().__init__()
        self.dtype, self.eps = program.dtype, eps
        self.generator = torch.Generator(program.device).manual_seed(0)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.is_view or schema_of(op).is_mutable or op is torch.ops.aten.cat.default:
            return result
        return tuple(map(self._moved, result)) if isinstance(result, tuple) else self._moved(result)

    def _moved(self, y: Any) -> Any:
        if not isinstance(y, Tensor) or (y.dtype, y.device.type) != (self.dtype, self.generator.device.type):
            return y
        noise = torch.rand(y.shape, dtype=torch.float32, device=y.device, generator=self.generator)
        return torch.empty_like(y).copy_(y * (1 + self.eps * (noise - 0.5)))


def _has_coarse_matmuls(device: torch.device) -> bool:
    """Whether torch has been allowed to round the operands of fp32 matmuls."""
    x = torch.full((64, 64), 1 + 2**-15, dtype=torch.float32, device=device)
    return bool((x @ torch.eye(64, dtype=torch.float32, device=device) != x).any())
