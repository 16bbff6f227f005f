"""Which drafts a call of `generate` asks for."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ...decode import Unplannable
from ...decode.graph import Heads
from ...decode.sampler import Sampler
from ...engine.drafter import Drafter
from ...engine.lookup import LookupDrafter
from ...engine.pacing import Pacer
from ...engine.reading import ModelDrafter, Reader
from ...engine.speculation import MAX_DRAFTS, MAX_RECURRENT_DRAFTS, Speculation
from ...runtime import devices
from ..swap import form_of
from . import engine, seams
from .assistant import ForwardReader, PlanReader, check_assistant
from .engine import Lease
from .head import HeadReader, head_of

# Settings with which transformers drafts in a way of its own, or changes the text on purpose.
_NOT_OURS = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type")


class DraftRequest(NamedTuple):
    """With neither a model nor `look_up`, the model's own head drafts."""

    most: int
    assistant: Any = None
    look_up: Callable[[list[int]], Drafter] | None = None
    pacer: type[Pacer] = Pacer


class Drafts(NamedTuple):
    speculation: Speculation
    head: HeadReader | None


_standing: weakref.WeakKeyDictionary[Any, DraftRequest] = weakref.WeakKeyDictionary()


def set_standing_request(model: Any, request: DraftRequest) -> None:
    """Calls that name no drafts get these. One that the plan refuses runs transformers' plain loop, with none."""
    _standing[model] = request


@contextlib.contextmanager
def standing_request(model: Any, request: DraftRequest) -> Iterator[None]:
    """For a while. A benchmark so times drafts of its own making."""
    set_standing_request(model, request)
    try:
        yield
    finally:
        del _standing[model]


def plain_request(model: Any, ids: Tensor) -> DraftRequest | None:
    """Of a call that names no drafts."""
    own = None if head_of(model) is None else DraftRequest(MAX_DRAFTS)
    return _standing.get(model, own) if len(ids) == 1 else None


def assisted_request(model: Any, ids: Tensor, config: Any, assistant: Any, has_own_tokenizer: bool) -> DraftRequest:
    """Raises `Unplannable` for a call that is left to transformers' loop, which also has the errors for bad ones."""
    if len(ids) != 1:
        raise Unplannable("drafts take a batch size of 1")
    if given := next((name for name in _NOT_OURS if getattr(config, name, None) is not None), None):
        raise Unplannable(f"it drafts with {given}")
    if (count := config.prompt_lookup_num_tokens) is not None:
        if not isinstance(count, int) or count < 1:
            raise Unplannable("its prompt_lookup_num_tokens is no positive number")
        return DraftRequest(count, look_up=LookupDrafter)
    if getattr(config, "use_mtp", False):
        if head_of(model) is None:
            raise Unplannable("it drafts with use_mtp")
        return DraftRequest(MAX_DRAFTS)
    if has_own_tokenizer:
        raise Unplannable("its draft model has another vocabulary")
    assistant = seams.without_adapter_wrapper(assistant)
    check_assistant(model, assistant)
    return DraftRequest(assistant.generation_config.num_assistant_tokens or MAX_DRAFTS, assistant)


@contextlib.contextmanager
def drafts_for(model: Any, lease: Lease, ids: Tensor, request: DraftRequest | None) -> Iterator[Drafts | None]:
    """None, too, for a model whose plan takes only one token at a time."""
    if request is None or not can_verify(model, lease, request):
        yield None
        return
    is_recurrent = not all(isinstance(form, Heads) for form in lease.plan.needs.states.values())
    most = min(int(request.most), MAX_RECURRENT_DRAFTS if is_recurrent else MAX_DRAFTS)
    sampler, prompt = lease.plan.sampler, ids[0].tolist()
    with contextlib.ExitStack() as stack:
        drafter, head = drafter_for(model, request._replace(most=most), prompt, sampler, stack)
        speculation = Speculation(drafter, most, sampler, request.pacer(lease.traced.step_costs), len(prompt))
        yield Drafts(speculation, head)
        engine.note_drafts(model, speculation.tokens, speculation.tokens - speculation.kept)


def drafter_for(
    model: Any, request: DraftRequest, prompt: list[int], leader: Sampler, stack: contextlib.ExitStack
) -> tuple[Drafter, HeadReader | None]:
    """`leader` has the rules of the real tokens, and `stack` gets what must be given back."""
    if request.look_up:
        return request.look_up(prompt), None
    if request.assistant is not None:
        return ModelDrafter(_reader_of(request.assistant, leader, request.most, stack), prompt, leader), None
    head = HeadReader(model, leader.another())
    return ModelDrafter(head, prompt, leader), head


def can_verify(model: Any, lease: Lease, request: DraftRequest) -> bool:
    try:
        lease.plan.sampler.join_stream()
        lease.check_runs(model)
        if request.assistant is None and not request.look_up and lease.plan.hidden is None:
            raise Unplannable("its plan does not keep the hidden state that its head needs")
    except Unplannable as reason:
        engine.note(model, "decodes without drafts", reason)
        return False
    return True


def _reader_of(assistant: Any, leader: Sampler, most: int, stack: contextlib.ExitStack) -> Reader:
    if seams.generates(assistant) and form_of(assistant):
        try:
            engine.check_model(assistant)
            lease = engine.lease(assistant, 1)
            stack.callback(lease.give_back)
            reader = PlanReader(assistant, lease, most)
        except (Unplannable, devices.Forked) as reason:
            engine.note_call(assistant, reason)
        else:
            engine.note_call(assistant, None)
            return reader
    return ForwardReader(assistant, leader.another())
