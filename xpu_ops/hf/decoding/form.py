"""The patch of a model's own class, which hands `generate`'s loop to the plan, and makes saving all or nothing."""

import contextlib
import functools
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...decode import Unplannable
from ...runtime import devices
from ..forms import Form, Method
from ..probe.probing import in_isolation
from ..report import DecodeVerdict
from ..saving import safe_method
from ..swap import form_of
from . import drafting, engine, loop, seams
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
            call = loop.GenerateCall(
                input_ids, logits_processor, stopping_criteria, generation_config, streamer, model_kwargs
            )
            request = drafting.plain_request(self, input_ids)
            for is_in_haste in request is None, False:
                if not (lease := _lease(self, call, synced_gpus, is_in_haste)):
                    break
                with contextlib.suppress(engine.ModelChanged):
                    return _decode(self, lease, call._replace(arguments=dict(model_kwargs)), request)
            return getattr(stock, seams.LOOP)(
                self, *call[:4], synced_gpus=synced_gpus, streamer=streamer, **model_kwargs
            )

        sample.__name__ = seams.LOOP
        vars(sample)["stock"] = stock
        others = {name: _saying(stock, name, why) for name, why in seams.OTHER_LOOPS.items() if hasattr(stock, name)}
        if hasattr(stock, seams.ASSISTED_LOOP):
            others[seams.ASSISTED_LOOP] = _assisted(stock)
        if hasattr(stock, seams.MODE_CHECK):
            others[seams.MODE_CHECK] = _mode_check(stock)
        if hasattr(stock, "save_pretrained"):
            others["save_pretrained"] = safe_method(stock)
        return {seams.LOOP: sample, **others}


def _assisted(stock: type[nn.Module]) -> Method:
    @functools.wraps(getattr(stock, seams.ASSISTED_LOOP))
    def method(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **options: Any,
    ) -> Any:
        arguments = seams.without_assistant(options)
        synced_gpus, streamer = arguments.pop("synced_gpus", False), arguments.pop("streamer", None)
        call = loop.GenerateCall(input_ids, logits_processor, stopping_criteria, generation_config, streamer, arguments)
        try:
            seams.check_assisted(stock)
            assistant, has_own_tokenizer = options.get("assistant_model"), "assistant_tokenizer" in options
            request = drafting.assisted_request(self, input_ids, generation_config, assistant, has_own_tokenizer)
        except Unplannable as reason:
            engine.note_call(self, reason)
        else:
            if lease := _lease(self, call, synced_gpus):
                return _decode(self, lease, call, request)
        seams.check_assisted_mode(stock, self, generation_config, options)
        return getattr(stock, seams.ASSISTED_LOOP)(self, *call[:4], **options)

    return method


def _mode_check(stock: type[nn.Module]) -> Method:
    @functools.wraps(getattr(stock, seams.MODE_CHECK))
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        seams.check_mode(stock, self, *args, **kwargs)

    return method


def _lease(model: Any, call: loop.GenerateCall, synced_gpus: bool, is_in_haste: bool = False) -> engine.Lease | None:
    try:
        engine.check_model(model)
        loop.check_call(model, call.ids, call.config, synced_gpus, call.arguments)
        lease = engine.lease(model, len(call.ids), is_in_haste)
    except (Unplannable, devices.Forked) as reason:
        engine.note_call(model, reason)
        return None
    engine.note_call(model, None)
    return lease


def _decode(model: Any, lease: engine.Lease, call: loop.GenerateCall, request: drafting.DraftRequest | None) -> Any:
    try:
        with drafting.drafts_for(model, lease, call.ids, request) as drafts:
            return loop.decode(model, lease, call, drafts)
    finally:
        lease.give_back()


def _saying(stock: type[nn.Module], name: str, reason: str) -> Method:
    @functools.wraps(getattr(stock, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        engine.note_call(self, reason)
        return getattr(stock, name)(self, *args, **kwargs)

    return method


def takes_plan(module: nn.Module) -> bool:
    """Whether to patch its class. That does not wait for the verdict: hooks and adapters come and go."""
    if not seams.generates(module) or getattr(module.config, "is_encoder_decoder", False):
        return False
    try:
        seams.check(seams.stock_class(module))
    except Unplannable:
        return False
    return True


def check_defaults(config: Any) -> None:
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
        engine.check_model(module)
        check_defaults(module.generation_config)
        program = trace(module)
    except Unplannable as reason:
        return DecodeVerdict(False, str(reason))
    detail = f"at most {program.launches} launches a token"
    untried, reference = DecodeVerdict(True, f"{detail}, not yet tried on its weights"), weakref.ref(module)

    def tried() -> DecodeVerdict:
        """It does not start the CPU device: the model may be bound for a GPU, or the process about to fork."""
        module: Any = reference()
        if module is None:
            return untried
        try:
            if not form_of(module):
                raise Unplannable("it is no longer patched")
            engine.check_model(module)
            if module.device.type in ("cpu", "meta") and not devices.is_open(module.device):
                if trace(module, _SHORT_PAST).outline != trace(module).outline:
                    raise Unplannable("its step depends on the length of the text")
                return untried
            in_isolation(engine.lease, module, 1).give_back()
        except (Unplannable, devices.Forked) as reason:
            return DecodeVerdict(False, str(reason))
        return DecodeVerdict(True, detail)

    return DecodeVerdict.deferred(tried)
