"""Rewrites a step so that its head reads only some of the tokens. Of a prompt, only the last one's logits count."""

from collections.abc import Sequence

from ..ops.matmul import FusedNorm
from .fuse import Fused
from .graph import found_in, mapped
from .steps import IDS, PICKS, Buffer, Given, Place, Step


def _head_at(steps: Sequence[Step]) -> int:
    """The number of the last matmul."""
    return max((n for n, step in enumerate(steps) if step.entry in ("matmul", "thin_matmul")), default=len(steps))


def hidden_of(steps: Sequence[Step]) -> Place | None:
    """What the model's last norm takes, if the head computes that norm."""
    heads = [step for step in steps[_head_at(steps) :] if step.entry == "matmul"]
    return heads[0].arguments[0] if heads and any(found_in(heads[0].arguments, FusedNorm)) else None


def with_picks(fused: Fused, count: int) -> Fused:
    """Its logits are those of the tokens, out of `count`, whose numbers are in `PICKS`."""
    steps, cut = fused.steps, _head_at(fused.steps)
    handed = _handed_over(fused, cut)
    if any(found_in(tuple(steps[cut:]), Given)) or not all(buffer.dtype.is_floating_point for buffer in handed):
        cut, handed = len(steps), [fused.logits]
    picked = {buffer: Buffer(buffer.width, buffer.dtype, True) for buffer in (*buffers_of(steps[cut:]), fused.logits)}
    gathers = [Step("embedding", (_whole(x), _whole(PICKS), _whole(picked[x]), 0, count, 1.0)) for x in handed]
    head = [mapped(step, Place, lambda place: place._replace(buffer=picked[place.buffer])) for step in steps[cut:]]
    return fused._replace(steps=[*steps[:cut], *gathers, *head], logits=picked[fused.logits])


def buffers_of(steps: Sequence[Step]) -> list[Buffer]:
    return list(dict.fromkeys(place.buffer for place in found_in(tuple(steps), Place)))


def _handed_over(fused: Fused, cut: int) -> list[Buffer]:
    written = {IDS, *buffers_of(fused.steps[:cut])}
    return [buffer for buffer in dict.fromkeys((*buffers_of(fused.steps[cut:]), fused.logits)) if buffer in written]


def _whole(buffer: Buffer) -> Place:
    return Place(buffer, 0, (buffer.width,), (1,))
