"""Gives the loop the logits after each token: from the plan, or from `forward` for a step that asks for more."""

import contextlib
import math
from typing import Any

from torch import Tensor

from ...decode import Unplannable
from ...runtime import private
from . import caches, seams
from .drafting import Drafts
from .engine import Lease, note, note_call
from .inputs import NewTokens
from .mirror import Mirror
from .session import Session, room_for
from .text import Text


class Stepper:
    """After `prefill`, `queue` may start a token's step before the loop knows that it is wanted.

    `is_watched` says whether code runs for each token that may look at the cache, if it can get hold of it.
    """

    logits: Tensor
    _next_logits: Tensor

    def __init__(
        self,
        model: Any,
        lease: Lease,
        arguments: dict[str, Any],
        is_watched: bool,
        returns: bool,
        drafts: Drafts | None,
    ) -> None:
        self._model, self._lease, self._arguments = model, lease, arguments
        self._speculation, self._head = drafts.speculation if drafts else None, drafts.head if drafts else None
        mask = arguments.get("attention_mask")
        self._is_padded = mask is not None and not bool(mask.all())  # while nothing is queued
        self._asks_each_time = seams.has_own_inputs(model)
        is_callers = seams.may_be_callers(model, self.cache)
        self._is_cache_wanted = is_callers or returns
        self._mirror = Mirror(
            lease.plan, self.cache, is_watched and is_callers, 1 + (drafts.speculation.most if drafts else 0)
        )
        self._session: Session | None = None
        self._inputs: dict[str, Any] = {}  # of a step that the plan does not take
        self._steps_behind = 0  # of `_arguments`, which the plan does not need
        self._has_said_why = self._has_changed = False
        # A step past the stop must not raise for a position that the model has no embedding of.
        self.longest_ahead: float = math.inf
        if lease.plan.needs.looks_up_positions:
            self.longest_ahead = getattr(model.config.get_text_config(), "max_position_embeddings", 0)

    @property
    def cache(self) -> Any:
        return self._arguments.get(seams.cache_name(self._arguments))

    @property
    def cached(self) -> int:
        return self._session.length if self._session else caches.length_of(self.cache)

    @property
    def is_cache_intact(self) -> bool:
        """False once the caller's code has edited the cache's tensors, or put others there, as `crop` does."""
        return self._mirror.is_intact()

    def prefill(self, ids: Tensor, config: Any, most_steps: int) -> None:
        """At most so many steps will follow it. It confirms the lease before anything has changed for the caller."""
        if config.prefill_chunk_size is not None:
            self._lease.confirm()
            outputs, self._arguments = seams.prefill_in_chunks(self._model, ids, config, self._arguments)
            return self._take(outputs)
        inputs, self._arguments = seams.prompt_inputs(self._model, ids, config, self._arguments)
        if self._read_on_plan(inputs, most_steps):
            return None
        self._lease.confirm()
        length = max(self.cached, ids.shape[1])  # roughly
        room = room_for(length, 1, length + most_steps)
        with self._mirror.taking_keys(room) if most_steps > 0 else contextlib.nullcontext():
            outputs = self._call(inputs)
        return self._take(outputs)

    def publish(self) -> None:
        """Brings the cache up to date, for code that may look at it."""
        if self._mirror.is_watched:
            self._mirror.publish()

    def check_model(self) -> None:
        """Leaves the plan for the rest of the call if the caller's code has changed the model."""
        if not self._has_changed and (
            private.has_global_hooks() or self._lease.snapshot.weights_if_unchanged() is None
        ):
            self._has_changed = True
            self._leave_plan()

    def queue(self, text: Text, most_steps: int, is_ahead: bool = False) -> None:
        """Starts the step of the sampler's tokens, which end the text, if the plan takes it.

        Unless it `is_ahead` of the host's reading them, drafts may go with it, or may have spared it.
        """
        if not self.is_cache_intact:
            self._leave_plan()
        session = self._session
        if session:
            if self._speculation and not is_ahead:
                most_drafts = int(min(most_steps - 1, self.longest_ahead - text.length))
                self._next_logits = self._speculation.next_logits(session, most_drafts)
            else:
                self._next_logits = session.step()
            if not self._asks_each_time:
                return
            self._mirror.publish()
        for _ in range(self._steps_behind):
            self._arguments = seams.advance(self._model, {}, self._arguments)
        self._steps_behind, ids = 0, text.ids
        inputs = seams.next_inputs(self._model, ids, self._arguments)
        try:
            if self._has_changed:
                raise Unplannable("it has changed during the call")
            new = NewTokens.of(self._model, inputs, self.cache, self.cached, (len(ids), 1))
            if not session:
                self._next_logits = self._enter_plan(new, most_steps).step()
        except Unplannable as reason:
            self._leave_plan()
            self._inputs = inputs
            if not self._has_said_why:
                self._has_said_why = True
                note_call(self._model, reason)

    def commit(self) -> None:
        """The step is wanted. `logits` are now its own."""
        if self._session is None:
            self._forward()
            return
        self._session.commit()
        self.logits = self._next_logits
        self._steps_behind += 1

    def finish(self) -> None:
        """What an unconfirmed lease has read stays out of the cache."""
        self._leave_plan(self._is_cache_wanted and self._lease.is_confirmed)

    def _read_on_plan(self, inputs: dict[str, Any], most_steps: int) -> bool:
        """A prompt with padding is left to `forward`, as is what a model computes for such tokens."""
        ids, rule, cached = inputs.get("input_ids"), self._lease.traced.prompt_rule, self.cached
        if ids is None or not ids.numel() or not rule.takes(ids.numel(), cached):
            return False
        try:
            new = NewTokens.of_prompt(self._model, inputs, self.cache, cached, len(self._lease.plan.ids))
            if self._is_padded and (new.mask is None or not bool(new.mask[:, cached:].all())):
                return False
            self._lease.check_runs(self._model)
            if not self._lease.is_confirmed and self._may_look_outside(ids):
                self._lease.confirm()
            self.logits = self._enter_plan(new, ids.shape[1] + most_steps).read(ids, rule.least, rule.most)
            self._lease.confirm()
        except Unplannable as reason:
            note(self._model, "reads its prompt through forward", reason)
            self._leave_plan()
            return False
        self._steps_behind = 1
        return True

    def _may_look_outside(self, ids: Tensor) -> bool:
        """Of a table that the model has since replaced with a larger one, which would raise."""
        plan = self._lease.plan
        return plan.needs.looks_up_positions or max(map(max, ids.tolist())) >= plan.logits.shape[1]

    def _enter_plan(self, new: NewTokens, most_steps: int) -> Session:
        positions = new.first_positions(self._lease.plan.needs.reads_ids)
        self._mirror.cache = self.cache  # a model may have put another in its place
        self._session = self._lease.session(self._mirror, positions, new.mask if self._is_padded else None, most_steps)
        self._session.observer = self._head.observe if self._head else None
        return self._session

    def _leave_plan(self, is_cache_wanted: bool = True) -> None:
        session, self._session = self._session, None
        if session:
            session.close(is_cache_wanted)
        if self._speculation:
            self._speculation.forget()
        self._mirror.close(is_cache_wanted)

    def _forward(self) -> None:
        self._take(self._call(self._inputs))

    def _call(self, inputs: dict[str, Any]) -> Any:
        return self._head.forward(inputs) if self._head else self._model(**inputs, return_dict=True)

    def _take(self, outputs: Any) -> None:
        self._arguments = seams.advance(self._model, outputs, self._arguments)
        self.logits = outputs.logits[:, -1].clone()  # a view would keep the whole prompt's
        self._inputs = {}
