"""The patch of a model's own class, which hands `generate`'s loop to the plan, and makes saving all or nothing."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...decode import Unplannable
from ...runtime import devices, private
from ..forms import Form, Method
from ..probe.probing import in_isolation
from ..report import DecodeVerdict
from ..saving import safe_method
from ..swap import form_of
from . import engine, loop, seams
from .program import trace

_SHORT_PAST = 13  # tokens


@dataclass(frozen=True)
class Decoding(Form):
    op = "decode"

    def describe(self) -> str:
        return "on the plan"

    def methods(self, stock: type[nn.Module]) -> dict[str, Method]:
        def sample(
            self: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            synced_gpus: bool = False,
            streamer: Any = None,
            **model_kwargs: Any,
        ) -> Any:
            call = (input_ids, logits_processor, stopping_criteria, generation_config)
            try:
                _check_model(self)
                loop.check_call(self, input_ids, generation_config, synced_gpus, model_kwargs)
                lease = engine.lease(self, len(input_ids))
            except (Unplannable, devices.Forked) as reason:
                engine.note_call(self, reason)
            else:
                engine.note_call(self, None)
                try:
                    return loop.decode(self, lease, *call, streamer, model_kwargs)
                finally:
                    lease.give_back()
            return getattr(stock, seams.LOOP)(self, *call, synced_gpus=synced_gpus, streamer=streamer, **model_kwargs)

        sample.__name__ = seams.LOOP
        vars(sample)["stock"] = stock
        others = {name: _saying(stock, name, why) for name, why in seams.OTHER_LOOPS.items() if hasattr(stock, name)}
        if hasattr(stock, "save_pretrained"):
            others["save_pretrained"] = safe_method(stock)
        return {seams.LOOP: sample, **others}


def _saying(stock: type[nn.Module], name: str, reason: str) -> Method:
    @functools.wraps(getattr(stock, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        engine.note_call(self, reason)
        return getattr(stock, name)(self, *args, **kwargs)

    return method


def _stock(module: nn.Module) -> type:
    return getattr(getattr(type(module), seams.LOOP), "stock", type(module))


def takes_plan(module: nn.Module) -> bool:
    """Whether to patch its class. That does not wait for the verdict: hooks and adapters come and go."""
    if not seams.generates(module) or getattr(module.config, "is_encoder_decoder", False):
        return False
    try:
        seams.check(_stock(module))
    except Unplannable:
        return False
    return True


def _check_model(module: nn.Module) -> None:
    """What a snapshot of the model does not cover."""
    seams.check(_stock(module))
    seams.check_methods(module)
    if missing := private.missing_for_plan():
        raise Unplannable(f"this release of torch lacks a name that the plan needs for {missing}")
    if private.has_global_hooks():
        raise Unplannable("a hook is set on all modules")


def _check_defaults(config: Any) -> None:
    """Those of the model's own settings with which a plain `generate` does not reach the plan."""
    refusals = {
        "uses no cache": config.use_cache is False,
        f"asks for a {config.cache_implementation} cache": config.cache_implementation
        not in (None, "dynamic", "hybrid"),
        "searches with beams": (config.num_beams or 1) > 1,
    }
    for reason, holds in refusals.items():
        if holds:
            raise Unplannable(f"its generation_config {reason}")


def verdict_on(model: nn.Module) -> DecodeVerdict:
    """For the outermost module that generates. The trial step waits until someone reads the verdict."""
    module = next(filter(seams.generates, model.modules()), None)
    if module is None:
        return DecodeVerdict(False, "it has no transformers `generate`")
    try:
        _check_model(module)
        _check_defaults(module.generation_config)
        program = trace(module)
    except Unplannable as reason:
        return DecodeVerdict(False, str(reason))
    detail = f"at most {sum(step.launches for step in program.steps)} launches a token"
    untried, reference = DecodeVerdict(True, f"{detail}, not yet tried on its weights"), weakref.ref(module)

    def tried() -> DecodeVerdict:
        """It does not start the CPU device: the model may be bound for a GPU, or the process about to fork."""
        module: Any = reference()
        if module is None:
            return untried
        try:
            if not form_of(module):
                raise Unplannable("it is no longer patched")
            _check_model(module)
            if module.device.type in ("cpu", "meta") and not devices.is_open(module.device):
                if trace(module, _SHORT_PAST).outline != trace(module).outline:
                    raise Unplannable("its step depends on the length of the text")
                return untried
            in_isolation(engine.lease, module, 1).give_back()
        except (Unplannable, devices.Forked) as reason:
            return DecodeVerdict(False, str(reason))
        return DecodeVerdict(True, detail)

    return DecodeVerdict.deferred(tried)
