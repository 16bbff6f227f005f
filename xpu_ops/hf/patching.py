"""`patch` and `unpatch`: make every change, or none."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..weights.experts import LowBitExperts
from ..weights.layers import UNQUANTIZED, LowBitLayer
from . import workarounds
from .decoding.engine import forget
from .decoding.form import Decoding, takes_plan, verdict_on
from .facts import Facts, Guard, guard_of
from .fallback import warn_stock
from .forms import Form, Unmatched
from .forwards import is_bare
from .glu import Gated
from .probe import delta_rule, embedding, glu, rms_norm, rope
from .probe.probing import in_isolation, outline
from .report import Entry, PatchReport
from .swap import Swap, form_of, is_stale, on_stale_load, plan_patch, plan_unpatch

# A recogniser returns a form, or None for a module that has nothing to do with its op, or raises `Unmatched`.
# It adds what its answer rests on to the facts.
_RECOGNIZERS: dict[str, Callable[[nn.Module, Facts], Form | None]] = {
    "rope": rope.recognize,
    "rms_norm": rms_norm.recognize,
    "glu": glu.recognize,
    "embedding": embedding.recognize,
    "delta_rule": delta_rule.recognize,
}
# The one form that a module has, or else each op's reason for leaving it.
Outcome = dict[str, Form | str]


def patch(model: nn.Module, *, ops: Iterable[str] | str | None = None) -> PatchReport:
    """Make `model` run the kernels, in place. Other models are not affected, and it is safe to repeat.

    Each module is probed on small CPU tensors, and is patched only if it computes exactly what a kernel does.

    Args:
        model: A transformers model, a wrapper around one, or any part of one.
        ops: Some of "rope", "rms_norm", "glu", "embedding", "delta_rule" and "decode". The default is all. What an
            earlier call patched stays patched, unless its code or settings have changed: it is then probed again.

    Returns:
        A printable report of what is patched, and of what stays stock and why.
    """
    require_module("patch", model)
    return _patch(model, _choose(ops), has_verdict=True)


def patch_unreported(model: nn.Module) -> None:
    """Without the trace of a decode step, which only the report needs."""
    _patch(model, _choose(None), has_verdict=False)


def _patch(model: nn.Module, chosen: tuple[str, ...], has_verdict: bool) -> PatchReport:
    workarounds.install()
    patched, skipped = [], []
    known: dict[object, list[tuple[Guard, Outcome]]] = {}
    with _all_or_nothing() as apply:
        for name, module in model.named_modules():
            if reason := vars(module).get(UNQUANTIZED):
                skipped.append(Entry("weights", name, type(module).__name__, reason))
            if isinstance(module, LowBitExperts) and module.stacks():
                patched.append(Entry("weights", name, type(module).__name__, module.describe_stacks()))
            if isinstance(module, LowBitLayer):
                patched.append(Entry("weights", name, type(module).__name__, module.matrix.extra_repr()))
                if isinstance(module, nn.Embedding) and "embedding" in chosen:
                    patched.append(Entry("embedding", name, type(module).__name__, "its table is low-bit"))
                continue
            if Decoding.op in chosen and not form_of(module) and takes_plan(module):
                apply(plan_patch(module, Decoding()))
            if isinstance(form_of(module), Decoding):  # it has a field of its own in the report
                continue
            for op, verdict in _patch_one(module, chosen, known, apply).items():
                if isinstance(verdict, str):
                    skipped.append(Entry(op, name, type(module).__name__, verdict))
                else:
                    patched.append(Entry(op, name, type(module).__name__, verdict.describe()))
        decode = verdict_on(model) if has_verdict and Decoding.op in chosen else None
    return PatchReport(chosen, tuple(patched), tuple(skipped), decode)


def unpatch(model: nn.Module) -> None:
    """Make `model` stock again, in place. It is safe to repeat, and on a model that was never patched."""
    require_module("unpatch", model)
    with _all_or_nothing() as apply:
        for module in model.modules():
            forget(module)
            if form_of(module):
                apply(plan_unpatch(module))


def _renew(module: nn.Module) -> None:
    """Probes a stale module again. It keeps its kernel if it still has a form."""
    if form := form_of(module):
        with _all_or_nothing() as apply:
            verdict = _patch_one(module, (form.op,), {}, apply).get(form.op, "it has none of the known forms")
        if isinstance(verdict, str):
            warn_stock(form.op, type(module).__name__, verdict)


on_stale_load.append(_renew)


def _patch_one(
    module: nn.Module,
    ops: tuple[str, ...],
    known: dict[object, list[tuple[Guard, Outcome]]],
    apply: Callable[[Swap], None],
) -> Outcome:
    """Each kind of module is probed once, however many layers repeat it: `known` keeps the outcomes."""
    if form := form_of(module):
        if form.op not in ops:
            return {}
        if not is_stale(module):
            return {form.op: form}
        apply(plan_unpatch(module))
    alike = known.setdefault(outline(module), [])
    outcome = next((outcome for guard, outcome in alike if guard.holds(module)), None)
    if outcome is None:
        outcome, facts = in_isolation(_probe, module, ops)
        alike.append((Guard(facts), outcome))
    for op, verdict in outcome.items():
        if isinstance(verdict, Form):
            try:
                _check_instance(module, verdict)
                apply(plan_patch(module, verdict))
            except Unmatched as reason:
                return {op: str(reason)}
    return outcome


def _probe(module: nn.Module, ops: tuple[str, ...]) -> tuple[Outcome, Facts]:
    reasons: Outcome = {}
    all_facts = Facts()
    for op in () if isinstance(module, torch.jit.ScriptModule) else ops:
        facts = Facts()
        try:
            if op in _RECOGNIZERS and (form := _RECOGNIZERS[op](module, facts)):
                if form.is_guarded:
                    guard_of(type(module), form).add(facts)
                return {op: form}, facts
        except Unmatched as reason:
            reasons[op] = str(reason)
        all_facts.update(facts)
    return reasons, all_facts


def _check_instance(module: nn.Module, form: Form) -> None:
    """What probes cannot see, since they run without weights or hooks."""
    if form.op != "embedding" and any(parameter.dtype == torch.float64 for parameter in module.parameters()):
        raise Unmatched("its weights are float64")
    if isinstance(form, Gated) and form.activation_child and not is_bare(getattr(module, form.activation_child[0])):
        raise Unmatched("its activation is hooked")


@contextmanager
def _all_or_nothing() -> Iterator[Callable[[Swap], None]]:
    """Gives a function that applies a swap. An exception undoes them all."""
    undo: list[Swap] = []

    def apply(swap: Swap) -> None:
        undo.append(swap.inverse())
        swap.apply()

    try:
        yield apply
    except BaseException:
        for swap in reversed(undo):
            swap.apply()
        raise


def require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = " (pass its .model)" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(f"{function}: expected a torch.nn.Module, got {type(model).__name__}{hint}")


def _choose(ops: Iterable[str] | str | None) -> tuple[str, ...]:
    known = (*_RECOGNIZERS, Decoding.op)
    if ops is None:
        return known
    if not isinstance(ops, Iterable):
        raise TypeError(f"patch: expected ops to be a list of names from {known}, got {type(ops).__name__}")
    wanted = [ops] if isinstance(ops, str) else list(ops)
    if unknown := [op for op in wanted if op not in known]:
        raise ValueError(f"patch: expected ops from {known}, got {', '.join(map(repr, unknown))}")
    return tuple(op for op in known if op in wanted)
