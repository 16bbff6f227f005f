"""Sets up continuous batching on a model's plan."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ...decode import Unplannable
from ...decode.arena import Arena, Forms, KvForm
from ...decode.fuse.stateful import StateForm
from ...decode.graph import Heads, StateKey
from ...decode.picker import Picker
from ...decode.sampler import Rules
from ...decode.steps import Context
from ...engine.drafter import Drafter
from ...engine.runner import Observer, Runner
from ...engine.scheduler import Scheduler
from ...engine.sizing import Wishes, sizes_for
from ...engine.solo import DraftSource
from ..decoding import caches, drafting, engine, seams
from ..decoding.engine import Lease
from ..decoding.form import check_defaults
from ..decoding.inputs import NewTokens
from ..swap import form_of
from .prefill import Prefill

_ANGLES_AT_ONCE = 1 << 15  # positions


def scheduler_for(model: Any, wishes: Wishes, drafts: drafting.DraftRequest | None) -> Scheduler:
    """Raises `Unplannable`. The model must not change while the scheduler lives."""
    if not seams.generates(model) or not form_of(model):
        raise Unplannable("it has no generation loop that xpu_ops knows")
    engine.check_model(model)
    check_defaults(model.generation_config)
    lease = engine.lease(model, 1)
    try:
        lease.check_runs(model)
        _check_inputs(model, lease)
        drafts = drafts if drafts and drafting.can_verify(model, lease, drafts) else None
        forms = _forms(model, lease, wishes.context or wishes.longest)
        position_bytes = sum(table.nbytes for table in _angles(lease, 1).values())
        sizes = sizes_for(wishes, forms, position_bytes, drafts is not None)
        angles, like = _angles(lease, sizes.context), lease.plan.logits
        arena = Arena(forms, sizes.slots, sizes.pool, max(sizes.drafts + 1, 2), like.device)
        zeros = torch.zeros(sizes.slots, dtype=torch.int32, device=like.device)
        context, traced = Context(arena.layers, None, angles, zeros, zeros[:, None]), lease.traced
        runner = Runner(traced.step, context, arena, traced.prompt_rule, Prefill(model, arena), lease.as_graph)
        source = drafts and _draft_source(model, lease, drafts._replace(most=sizes.drafts))
        return Scheduler(runner, Picker(sizes.slots, sizes.drafts, like.shape[1], like.device), sizes, source)
    finally:
        lease.give_back()


def _check_inputs(model: Any, lease: Lease) -> None:
    """`generate` lets a model decide what its forward gets, and the engine gives it ids and positions alone."""
    from transformers import DynamicCache

    if not seams.has_own_inputs(model):
        return
    ids, cache = torch.arange(3, device=model.device)[None], DynamicCache(config=model.config)
    given = {"attention_mask": torch.ones_like(ids), "position_ids": ids.clone(), "cache_position": ids[0].clone()}
    try:
        inputs = model.prepare_inputs_for_generation(ids, **given, **{seams.cache_parameter(model): cache})
    except Exception as error:  # foreign code, outside `generate`
        raise Unplannable(f"it prepares its inputs in a way of its own ({type(error).__name__})") from error
    new = NewTokens.of_prompt(model, inputs, cache, 0, 1)
    if not torch.equal(new.ids, ids) or int(new.first_positions(lease.plan.needs.reads_ids)):
        raise Unplannable("it prepares its inputs in a way of its own")


def _forms(model: Any, lease: Lease, context: int) -> Forms:
    """A window that holds the whole context is none."""
    from transformers import DynamicCache

    cache, forms = DynamicCache(config=model.config), dict[StateKey, KvForm | StateForm]()
    for key, form in lease.plan.needs.states.items():
        window = caches.window_of(cache, key)
        if not caches.can_hold(cache, key) or (isinstance(form, Heads) and window not in (0, form.window)):
            raise Unplannable("its cache does not have the model's layers or windows")
        if isinstance(form, Heads):
            forms[key] = KvForm(form.kv_heads, form.head_dim, window * (window <= context), lease.plan.logits.dtype)
        else:
            forms[key] = form
    return forms


def _angles(lease: Lease, count: int) -> dict[tuple[int, int], Tensor]:
    """The model's own, for the first positions."""
    like, tables = lease.plan.logits, {}
    for first in range(0, count, _ANGLES_AT_ONCE):
        positions = torch.arange(first, min(first + _ANGLES_AT_ONCE, count), device=like.device)[None]
        hidden = like.new_empty((*positions.shape, 0))
        results = [call(hidden, positions) for call in lease.traced.program.angle_calls]
        for key in lease.plan.needs.angles:
            rows = results[key[0]][key[1]].flatten(0, 1)
            if key not in tables:
                tables[key] = rows.new_empty((count, *rows.shape[1:]), dtype=torch.float32)
            tables[key][first : first + len(rows)] = rows
    return tables


def _draft_source(model: Any, lease: Lease, request: drafting.DraftRequest) -> DraftSource:
    leader, costs = lease.plan.sampler.another(), dict[int, float]()

    def open_drafter(tokens: list[int], rules: Rules, stack: contextlib.ExitStack) -> tuple[Drafter, Observer | None]:
        if not request.look_up:
            leader.begin(rules, torch.tensor([tokens], device=leader.tokens.device))
        return drafting.drafter_for(model, request, tokens, leader, stack)

    return DraftSource(open_drafter, lambda: request.pacer(costs), not request.look_up and request.assistant is None)
