"""Gives the loop the logits after each token: from the plan, or from `forward` for a step that asks for more."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...decode import Unplannable
from ...runtime import private
from . import caches, seams
from .engine import Lease, note_call
from .session import Session
from .text import Text

# What a step's inputs may hold beside those that the plan reads: each has no bearing on one new token's logits.
_HARMLESS = {"use_cache", "logits_to_keep", "cache_position", "return_dict", "tokenizer"}
# Older releases keep passing the shapes of the prompt's images, without their pixels.
_HARMLESS |= {"image_sizes", "image_grid_thw", "video_grid_thw", "image_position_ids", "video_position_ids"}
_MODALITIES = "mm_token_type_ids"  # 0 for text, as each new token is


class Stepper:
    """It runs the prefill. Then `queue` may start a token's step before the loop knows that it is wanted."""

    logits: Tensor
    _arguments: dict[str, Any]

    def __init__(self, model: Any, lease: Lease, ids: Tensor, config: Any, arguments: dict[str, Any]) -> None:
        self._model, self._lease = model, lease
        mask = arguments.get("attention_mask")
        self._is_padded = mask is not None and not bool(mask.all())  # while nothing is queued
        self._asks_each_time = seams.has_own_inputs(model)
        self._session: Session | None = None
        self._inputs: dict[str, Any] = {}  # of a step that the plan does not take
        self._steps_behind = 0  # of `_arguments`, which the plan does not need
        self._has_said_why = self._has_changed = False
        # A step past the stop must not raise for a position that the model has no embedding of.
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
        self.longest_ahead: float = limit if lease.plan.needs.looks_up_positions else math.inf
        self._take(*seams.prefill(model, ids, config, arguments))

    @property
    def cache(self) -> Any:
        return self._arguments.get(seams.cache_name(self._arguments))

    @property
    def cached(self) -> int:
        return self._session.length if self._session else caches.length_of(self.cache)

    @property
    def is_cache_intact(self) -> bool:
        """False once the caller's code has edited the cache's tensors, or put others there, as `crop` does."""
        return self._session is None or self._session.is_intact()

    def publish(self) -> None:
        """Brings the cache up to date, for code that may look at it."""
        if self._session:
            self._session.publish()

    def check_model(self) -> None:
        """Leaves the plan for the rest of the call if the caller's code has changed the model."""
        if not self._has_changed and (
            private.has_global_hooks() or self._lease.snapshot.weights_if_unchanged() is None
        ):
            self._has_changed = True
            self.close()

    def queue(self, text: Text, most_steps: int) -> None:
        """Starts the step of the sampler's tokens, which end the text, if the plan takes it."""
        if not self.is_cache_intact:
            self.close()
        session = self._session
        if session:
            session.step(self._lease.as_graph)
            if not self._asks_each_time:
                return
            session.publish()
        for _ in range(self._steps_behind):
            self._arguments = seams.advance(self._model, {}, self._arguments)
        self._steps_behind, ids = 0, text.ids
        inputs = seams.next_inputs(self._model, ids, self._arguments)
        try:
            if self._has_changed:
                raise Unplannable("it has changed during the call")
            positions, mask = self._read(inputs, len(ids))
            if not session:
                positions = self._text_positions(positions, inputs.get(_MODALITIES)).expand(len(ids), 1)
                self._session = Session(
                    self._lease.plan, self._lease.angle_calls, self.cache, positions, mask, most_steps
                )
                self._session.step(self._lease.as_graph)
        except Unplannable as reason:
            self.close()
            self._inputs = inputs
            if not self._has_said_why:
                self._has_said_why = True
                note_call(self._model, reason)

    def commit(self) -> None:
        """The step is wanted. `logits` are now its own."""
        if self._session is None:
            self._take(self._model(**self._inputs, return_dict=True), self._arguments)
            return
        self._session.commit()
        self.logits = self._lease.plan.logits
        self._steps_behind += 1

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None

    def _take(self, outputs: Any, arguments: dict[str, Any]) -> None:
        self._arguments = seams.advance(self._model, outputs, arguments)
        self.logits = outputs.logits[:, -1].clone()  # a view would keep the whole prompt's
        self._inputs = {}

    def _read(self, inputs: dict[str, Any], batch_size: int) -> tuple[Tensor, Tensor | None]:
        """The positions, and the mask if it hides anything."""
        inputs = {name: value for name, value in inputs.items() if value is not None and value is not False}
        ids, positions, mask = (inputs.pop(name, None) for name in ("input_ids", "position_ids", "attention_mask"))
        if inputs.pop(seams.cache_name(inputs), None) is not self.cache or ids is None or ids.shape != (batch_size, 1):
            raise Unplannable("for one step, it drops its cache or takes more than one token")
        if unknown := inputs.keys() - _HARMLESS - {_MODALITIES}:
            raise Unplannable(f"its forward gets {', '.join(sorted(unknown))}")
        if positions is None:
            if self._shifts_positions:
                raise Unplannable("its forward shifts the positions itself")
            positions = torch.full_like(ids, self.cached)
        if positions.shape[-2:] not in ((batch_size, 1), (1, 1)) or (
            mask is not None and mask.shape != (batch_size, self.cached + 1)
        ):
            raise Unplannable("its positions or its mask are not one for each token")
        return positions, mask if self._is_padded else None

    @functools.cached_property
    def _shifts_positions(self) -> bool:
        return any(seams.SHIFT_OF_CALL in vars(module) for module in (self._model, *self._model.children()))

    def _text_positions(self, positions: Tensor, modalities: Tensor | None) -> Tensor:
        """M-RoPE's last three axes are time, height and width. For text they are equal, and an image shifts them."""
        if modalities is not None and bool(modalities[:, -1].any()):
            raise Unplannable("its next token is no text")
        if positions.dim() == 2:
            return positions
        if (
            positions.dim() != 3
            or self._lease.plan.needs.reads_ids
            or not bool((positions[-3:] == positions[-1]).all())
        ):
            raise Unplannable("its positions have several axes that differ")
        return positions[-1]
