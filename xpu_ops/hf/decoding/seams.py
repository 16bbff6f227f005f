"""Where the loop meets the insides of transformers' `generate`, which differ from 4.57 to 5.x.

They have no public counterpart: a `custom_generate` callable never gets the streamer. Where a release lacks one of
these names, `check` says so, and the model decodes as stock does.
"""

import dataclasses
import functools
import inspect
from typing import Any

from torch import Tensor, nn

from ...decode import Unplannable

LOOP = "_sample"  # greedy search and sampling. `generate` looks it up on the model's class.
ASSISTED_LOOP, MODE_CHECK = "_assisted_decoding", "_validate_generation_mode"
OTHER_LOOPS = {"_beam_search": "it searches with beams"}
_ASSISTED = ("inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer")
_PARAMETERS = ("self", "input_ids", "logits_processor", "stopping_criteria", "generation_config", "synced_gpus")
_GENERATION = "transformers.generation.utils"
_INPUTS = "prepare_inputs_for_generation"
# What the loop calls on the model, as far as a release has it.
_LOOP_METHODS = (
    _INPUTS,
    "_prefill",
    "_prefill_chunking",
    "_get_initial_cache_position",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
    "_valid_auto_compile_criteria",
)
# Where M-RoPE models keep how far the last prompt's images shift its positions. It counts only in a step without
# `position_ids`.
SHIFT_OF_CALL = "rope_deltas"
_IS_CALLERS = "_is_user_defined"
_UPDATES = {"update", "update_conv_state", "update_recurrent_state"}
_CACHE_NAMES = ("cache", "past_key_values")


def generates(module: nn.Module) -> bool:
    return hasattr(type(module), LOOP) and hasattr(module, "config")


def stock_class(module: nn.Module) -> type:
    return getattr(getattr(type(module), LOOP), "stock", type(module))


def check(stock: type) -> None:
    loop = getattr(stock, LOOP)
    if _home_of(loop) != _GENERATION:
        raise Unplannable("it has a generation loop of its own")
    has_prefill = hasattr(stock, "_prefill") or hasattr(stock, "_get_initial_cache_position")
    is_known = _parameters_of(loop) == (*_PARAMETERS, "streamer", "model_kwargs")
    if not (is_known and has_prefill and hasattr(stock, "_update_model_kwargs_for_generation")):
        raise Unplannable("this release of transformers has a generation loop that xpu_ops does not know")


def check_assisted(stock: type) -> None:
    loop = getattr(stock, ASSISTED_LOOP)
    if _home_of(loop) != _GENERATION or _parameters_of(loop) != (*_PARAMETERS, "streamer", *_ASSISTED, "model_kwargs"):
        raise Unplannable("its loop for drafts is not one that xpu_ops knows")


def without_assistant(options: dict[str, Any]) -> dict[str, Any]:
    """The plain loop's arguments, out of the assisted one's."""
    return {name: value for name, value in options.items() if name not in _ASSISTED}


def check_mode(stock: type, model: Any, *args: Any, **kwargs: Any) -> None:
    """Older releases refuse drafts for a model with recurrent states, which only their own loop cannot take back."""
    check = getattr(stock, MODE_CHECK)
    if _home_of(check) == _GENERATION:
        model = _Uncalled(model)
        vars(model)["_is_stateful"] = False
    check(model, *args, **kwargs)


def check_assisted_mode(stock: type, model: Any, config: Any, options: dict[str, Any]) -> None:
    """What `check_mode` has let pass, for a call that goes to their loop after all."""
    given = {name: value for name, value in options.items() if name in _ASSISTED and value is not None}
    if hasattr(model, MODE_CHECK):
        getattr(stock, MODE_CHECK)(model, config.get_generation_mode(given.get("assistant_model")), config, given)


def needs_target(assistant: Any) -> bool:
    """Whether a draft model reads more than tokens. transformers tells Gemma 4's by their names too."""
    is_gemmas = type(assistant).__name__.startswith(("Gemma4Assistant", "Gemma4UnifiedAssistant"))
    takes_cache = not set(_CACHE_NAMES).isdisjoint(inspect.signature(assistant.forward).parameters)
    return is_gemmas or not takes_cache or assistant.config.is_encoder_decoder


def without_adapter_wrapper(model: Any) -> Any:
    """PEFT's wrapper hides what `forward` takes. The model inside it holds the adapted layers."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def takes_positions(model: nn.Module) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def last_logits_only(model: nn.Module) -> dict[str, int]:
    return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}


@functools.lru_cache(16)
def _parameters_of(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def check_methods(model: nn.Module) -> None:
    """The plan does not call these for each token. Some of transformers' own models decide their inputs, and do."""
    for name in _LOOP_METHODS:
        home = _home_of(getattr(model, name)) if hasattr(model, name) else _GENERATION
        if home != _GENERATION and not (name == _INPUTS and home.startswith("transformers.models.")):
            raise Unplannable(f"it overrides {name}")


def is_unchanged(processor: object, *classes: type) -> bool:
    """Whether a processor or a criterion is of one of these classes exactly, and runs transformers' own code."""
    return type(processor) in classes and _home_of(type(processor).__call__).startswith("transformers.generation.")


def have_stock_updates(cache_and_layers: list[Any]) -> bool:
    owners = [*set(map(type, cache_and_layers)), *(x for x in cache_and_layers if not _UPDATES.isdisjoint(vars(x)))]
    methods = (getattr(owner, name, None) for owner in owners for name in _UPDATES)
    return all(_home_of(method) == "transformers.cache_utils" for method in methods if method)


def _home_of(function: Any) -> str:
    """The module that holds its code, under transformers' own decorators. `functools.wraps` would copy `__module__`."""
    while True:
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if not (home.startswith("transformers.") and hasattr(function, "__wrapped__")):
            return home
        function = function.__wrapped__


def cache_name(names: Any) -> str:
    """Which of the names is the cache's."""
    return next((name for name in _CACHE_NAMES if name in names), _CACHE_NAMES[-1])


def cache_parameter(model: nn.Module) -> str:
    return cache_name(inspect.signature(model.forward).parameters)


def fixes_positions(model: Any, arguments: dict[str, Any]) -> bool:
    """transformers 4 takes positions that the caller gave as they are, and does not count on from them."""
    is_given = any(arguments.get(name) is not None for name in ("position_ids", "cache_position"))
    return is_given and not hasattr(model, "_prefill")


class _Uncalled:
    """Stands for a model in one of its methods. Calling it gives the inputs."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *, return_dict: bool, **inputs: Any) -> dict[str, Any]:
        return inputs


def prompt_inputs(model: Any, ids: Tensor, config: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What `forward` gets for a prompt that it reads at once, and the arguments that led to that."""
    if hasattr(model, "_prefill"):
        return type(model)._prefill(_Uncalled(model), ids, config, arguments), arguments
    arguments = model._get_initial_cache_position(ids.shape[1], ids.device, arguments)
    return next_inputs(model, ids, arguments), arguments


def prefill_in_chunks(model: Any, ids: Tensor, config: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The outputs for the prompt under `prefill_chunk_size`, and the arguments that led to them."""
    if hasattr(model, "_prefill"):
        return model._prefill(ids, config, arguments), arguments
    arguments = model._get_initial_cache_position(ids.shape[1], ids.device, arguments)
    arguments = model._prefill_chunking(ids, config, **arguments)
    return model(**next_inputs(model, ids, arguments), return_dict=True), arguments


def may_be_callers(model: Any, cache: Any) -> bool:
    """False only where `generate` has made the cache itself. Older releases do not tell."""
    prepare = inspect.unwrap(getattr(type(model), "_prepare_cache_for_generation", may_be_callers))
    return _IS_CALLERS not in prepare.__code__.co_names or getattr(cache, _IS_CALLERS, False)


def advance(model: Any, outputs: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments for one more token."""
    return model._update_model_kwargs_for_generation(outputs, arguments, is_encoder_decoder=False)


def next_inputs(model: Any, ids: Tensor, arguments: dict[str, Any]) -> dict[str, Any]:
    if hasattr(model, "_prefill"):
        arguments = {**arguments, "next_sequence_length": 1}
    return model.prepare_inputs_for_generation(ids, **arguments)


def has_own_inputs(model: Any) -> bool:
    """Whether it may decide anew at each token what `forward` gets, as Phi-3 does when its frequencies change."""
    return _home_of(getattr(model, _INPUTS)) != _GENERATION


def pad_token(config: Any) -> int | None:
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def streams_before_criteria() -> bool:
    """A criterion may look at what the streamer has got."""
    from transformers.generation import utils

    return not hasattr(utils, "StopCheck")


def attention_functions(config: Any) -> list[Any]:
    """What the registries hold under the name of the model's attention."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = getattr(config, "_attn_implementation", None)
    return [registry.get(name) for registry in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)]


def is_output_recorder(hook: Any) -> bool:
    """transformers 5 leaves these hooks on a model. They do nothing unless hidden states or attentions are wanted."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def result(sequences: Tensor, scores: Any, logits: Any, cache: Any) -> Any:
    from transformers.generation import GenerateDecoderOnlyOutput

    name = cache_name([field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)])
    return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits, **{name: cache})
