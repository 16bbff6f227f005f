"""Divides a device's free memory between the slots, the pool of tokens and the checkpoints."""

from typing import NamedTuple

from ..decode import arena
from ..decode.fuse.stateful import StateForm
from .speculation import MAX_DRAFTS, MAX_RECURRENT_DRAFTS

DEFAULT_SLOTS = 16
_SLOTS_SHARE, _DRAFTS_SHARE, _CHECKPOINTS_SHARE = 0.4, 0.25, 0.2  # of the memory, at most
_LONGEST_CONTEXT = 1 << 20  # for a model that states none


class Wishes(NamedTuple):
    """None stands for what fits."""

    memory: int
    """Bytes."""
    longest: int
    """The model's own context."""
    context: int | None = None
    slots: int | None = None
    prefixes: int = 64
    """How many finished sequences to keep."""


class Sizes(NamedTuple):
    context: int
    slots: int
    pool: int
    """Tokens, of all sequences together."""
    prefixes: int
    checkpoint_bytes: int
    drafts: int


def sizes_for(wishes: Wishes, forms: arena.Forms, position_bytes: int, drafts: bool) -> Sizes:
    """Each position of the context takes `position_bytes`, once. Raises `ValueError` for wishes that do not fit."""
    memory = wishes.memory
    fitting = int(_SLOTS_SHARE * memory) // max(arena.slot_bytes(forms, 2), 1)
    slots = wishes.slots or min(max(fitting, 1), DEFAULT_SLOTS)
    most = MAX_DRAFTS * drafts
    if any(isinstance(form, StateForm) for form in forms.values()):
        most = min(most, MAX_RECURRENT_DRAFTS)
        while most > 1 and slots * arena.slot_bytes(forms, most + 1) > _DRAFTS_SHARE * memory:
            most //= 2
    left = memory - slots * arena.slot_bytes(forms, max(most + 1, 2))
    checkpoint, token = arena.slot_bytes(forms, 1, 0), arena.token_bytes(forms)
    share = _CHECKPOINTS_SHARE if token else 3 * _CHECKPOINTS_SHARE
    needed = (wishes.context or 0) * (token + position_bytes)
    checkpoints = max(min(int(share * memory), 4 * (slots + wishes.prefixes) * checkpoint, left - needed), 0)
    left -= checkpoints
    longest = max(left, 0) // max(token + position_bytes, 1)
    context = wishes.context or min(wishes.longest, longest, _LONGEST_CONTEXT)
    if not 2 <= context <= longest:
        raise ValueError(
            f"with {slots} slot{'s' * (slots > 1)}, a context of {longest} tokens fits in the {memory / 1e9:.1f} GB "
            "that are free for it: try a smaller --context, fewer --slots or a smaller model"
        )
    pool = context * (slots + min(wishes.prefixes - 1, slots))
    if token:
        pool = min(pool, (left - context * position_bytes) // token)
    return Sizes(context, slots, pool, wishes.prefixes, checkpoints, most)
