"""Traces one decode step of a transformers model, on a copy of its modules that holds stand-ins."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...decode import Unplannable
from ...decode.fuse import fuse
from ...decode.graph import Attend
from ...decode.masks import Masks
from ...decode.sampler import MAX_VOCABULARY
from ...decode.steps import Step
from ...decode.trace import BATCH_SIZE, Tracer
from ...ops.checks import FLOATS
from ...runtime import private
from .. import fallback
from ..probe.probing import in_isolation
from . import seams

_POSITIONS, _HIDDEN = object(), object()
_LONGEST_TRACE = 1 << 17  # tokens, for a model that states no window


class AngleCall(NamedTuple):
    """A call of the module that turns positions into cos and sin. The plan takes the real module's results."""

    module: nn.Module
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    is_per_token: bool
    """Whether one position's angles may depend on the others', as under dynamic scaling and LongRoPE."""

    def __call__(self, hidden: Tensor, positions: Tensor) -> Any:
        def real(value: Any) -> Any:
            return positions if value is _POSITIONS else hidden if value is _HIDDEN else value

        return self.module(*map(real, self.arguments), **{name: real(x) for name, x in self.options.items()})


class Program(NamedTuple):
    steps: list[Step]
    angle_calls: list[AngleCall]
    dtype: torch.dtype
    device: torch.device
    outline: list[Any]
    """Each node's kind and numbers."""


def trace(model: Any, length: int | None = None) -> Program:
    """Raises `Unplannable`. It reads no weight, starts no kernel and leaves the model as it is.

    The step follows `length` tokens: by default more than any window holds.
    """
    return in_isolation(_trace, model, length)


def _trace(model: Any, length: int | None) -> Program:
    fallback.trial.refusal = Unplannable
    dtype, device = _check_modules(model)
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or 0
    longest = min(getattr(config, "max_position_embeddings", None) or 0, _LONGEST_TRACE)
    tracer = Tracer(dtype, Masks(length or max(longest, window) + 11))
    calls: list[AngleCall] = []
    try:
        with torch.inference_mode():
            positions = torch.full((BATCH_SIZE, 1), 5, dtype=torch.int64, device="cpu")
            twin, cache = _twin(model, tracer, _angle_recorder(tracer, positions, calls)), _cache(tracer)
            inputs = {"attention_mask": tracer.masks.padding.long(), "position_ids": positions, "use_cache": True}
            with tracer:
                logits = twin(input_ids=tracer.ids, **inputs, **{seams.cache_parameter(model): cache}).logits
            steps = fuse(tracer.nodes, tracer.slice(logits))
        outline = [(type(x), [n for n in vars(x).values() if isinstance(n, float)]) for x in tracer.nodes]
        layers = [node.heads for node in tracer.nodes if isinstance(node, Attend)]
    except Unplannable:
        raise
    except Exception as error:  # foreign code, on stand-ins
        raise Unplannable(f"its step could not be traced ({type(error).__name__})") from error
    finally:
        tracer.close()

    if not layers or [heads.layer for heads in layers] != cache.updated or cache.updated != [*range(len(layers))]:
        raise Unplannable("its layers do not each attend once to a cache of their own")
    if any(heads.window not in (0, window) or heads.window == 1 for heads in layers):
        raise Unplannable("its attention has a window that its configuration does not state")
    if steps[-1].width > MAX_VOCABULARY:
        raise Unplannable(f"its vocabulary is past {MAX_VOCABULARY}")
    return Program(steps, calls, dtype, device, outline)


@contextmanager
def angles_kept(calls: list[AngleCall]) -> Iterator[None]:
    """Undoes what calls of these modules do to them. Dynamic scaling remembers the longest sequence."""
    undo = remember_angles(calls)
    try:
        yield
    finally:
        undo()


def remember_angles(calls: list[AngleCall]) -> Callable[[], None]:
    tables = [
        table for call in calls if call.is_per_token for table in (vars(call.module), private.buffers_of(call.module))
    ]
    kept = [dict(table) for table in tables]

    def undo() -> None:
        for table, entries in zip(tables, kept, strict=True):
            table.update(entries)
            for name in table.keys() - entries.keys():
                del table[name]

    return undo


def _check_modules(model: Any) -> tuple[torch.dtype, torch.device]:
    if getattr(model.config, "is_encoder_decoder", False):
        raise Unplannable("it is an encoder-decoder")
    for name, module in model.named_modules():
        subject = name or "the model"
        if hasattr(type(module), "active_adapters") and hasattr(module, "base_layer"):
            raise Unplannable(f"{subject} has an adapter")
        if private.ACCELERATE_HOOK in vars(module):
            raise Unplannable(f"{subject} is offloaded or dispatched by Accelerate")
        if not all(seams.is_output_recorder(x) for hooks in private.forward_hooks_of(module) for x in hooks.values()):
            raise Unplannable(f"{subject} has a hook")
        if _has_other_forward(module):
            raise Unplannable(f"{subject} has had its forward replaced or compiled")
    weights = [*model.parameters(), *(buffer for buffer in model.buffers() if buffer.dim() > 1)]
    if odd := next((type(x).__name__ for x in weights if type(x) not in (Tensor, nn.Parameter)), None):
        raise Unplannable(f"it has a weight that is a {odd}")
    places = {weight.device for weight in weights}
    if len(places) != 1 or (device := min(places, key=str)).type not in ("xpu", "cuda", "cpu", "meta"):
        raise Unplannable(f"its weights are on {' and '.join(sorted(map(str, places))) or 'no device'}")
    if model.dtype not in FLOATS:
        raise Unplannable(f"its weights are {model.dtype}")
    return model.dtype, device


def _has_other_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    is_own = forward is None or forward == MethodType(type(module).forward, module)  # as transformers 4 leaves it
    return not is_own or private.is_compiled(module)


def _twin(model: nn.Module, tracer: Tracer, watch: Callable[[nn.Module, nn.Module], None]) -> Any:
    blank = vars(nn.Module())
    containers = [name for name, value in blank.items() if isinstance(value, dict)]
    made: dict[int, Any] = {}

    def of_tensor(real: Tensor | None) -> Tensor | None:
        if real is None:
            return None
        if isinstance(real, nn.Parameter):
            return nn.Parameter(tracer.stand_in(real), requires_grad=False)
        if real.dim() <= 1 and real.is_floating_point():  # frequencies and scales
            values = torch.ones_like(real, device="cpu") if real.is_meta else real.detach().to("cpu", copy=True)
            return tracer.constant(values)
        return tracer.stand_in(real)

    def of_module(module: nn.Module | None) -> Any:
        if module is not None and id(module) not in made:
            twin = made[id(module)] = object.__new__(type(module))
            vars(twin).update(vars(module), **{name: type(blank[name])() for name in containers})
            vars(twin).pop("forward", None)
            for read, convert in (
                (private.parameters_of, of_tensor),
                (private.buffers_of, of_tensor),
                (private.children_of, of_module),
            ):
                read(twin).update({name: convert(value) for name, value in read(module).items()})
            if private.buffers_of(module) and not private.parameters_of(module) and not private.children_of(module):
                watch(module, twin)
        return None if module is None else made[id(module)]

    return of_module(model)


def _angle_recorder(tracer: Tracer, positions: Tensor, calls: list[AngleCall]) -> Callable[[Any, Any], None]:
    def symbol(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value is positions:
            return _POSITIONS
        tracer.slice(value)  # an activation, of which the module may use the dtype and the device
        return _HIDDEN

    def watch(real: nn.Module, twin: nn.Module) -> None:
        def before(*_: Any) -> None:
            tracer.mixes_positions = False

        def after(_: Any, arguments: Any, options: Any, results: Any) -> None:
            if any(value is positions for value in (*arguments, *options.values())) and isinstance(results, tuple):
                for number, result in enumerate(results):
                    tracer.angles(len(calls), number, result)
                options = {name: symbol(value) for name, value in options.items()}
                calls.append(AngleCall(real, tuple(map(symbol, arguments)), options, tracer.mixes_positions))

        twin.register_forward_pre_hook(before)
        twin.register_forward_hook(after, with_kwargs=True)

    return watch


def _cache(tracer: Tracer) -> Any:
    """It gives masks the whole length, and attention a single key."""
    from transformers import DynamicCache

    length = tracer.masks.length

    class TracedCache(DynamicCache):
        def __init__(self) -> None:
            super().__init__()
            self.updated: list[int] = []

        def get_seq_length(self, *_: Any, **__: Any) -> int:
            return length - 1

        def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
            return length, 0

        def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
            self.updated.append(layer_idx)
            return tracer.cache(layer_idx, key_states, value_states)

    return TracedCache()
