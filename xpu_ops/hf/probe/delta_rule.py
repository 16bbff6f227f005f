"""Recognising the gated delta rule in a recurrent layer, and the convolution before it.

These functions loop over sizes, which the code watcher forbids. So each is run as it is, and the facts are its code and
every global that it names.
"""

import dis
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops.checks import FLOATS
from ..delta_rule import CONV_ACTIVATIONS, GlobalFunction, Recurrence
from ..facts import Facts, Missing, Shared
from ..forms import Method, Unmatched
from ..functions import as_attributes, globals_used, names_used, namespace_of, under_hub
from ..glu import ACTIVATIONS
from .probing import agree, noise, tolerance
from .rope import methods_of

_RULE, _CONV = "gated_delta_rule", "causal_conv1d_fn"
_REQUIRED = inspect.Parameter.empty
# The parameters that a function may have, with their defaults. No chunk size changes the result.
_RULE_PARAMETERS = {
    **dict.fromkeys(("query", "key", "value", "g", "beta"), _REQUIRED),
    "chunk_size": Any,
    "initial_state": None,
    "output_final_state": False,
    "use_qk_l2norm_in_kernel": False,
}
_CONV_PARAMETERS = {"hidden_states": _REQUIRED, "weight": _REQUIRED, "bias": None, "activation": None, "dilation": 1}
# All sizes differ, and the longer sequence is more than one chunk.
_BATCH, _LENGTHS, _HEADS, _K_DIM, _V_DIM = 2, (1, 67), 6, 16, 20


def recognize(module: nn.Module, facts: Facts) -> Recurrence | None:
    cls = type(module)
    callers = [(name, method) for name, method in methods_of(cls) if name != "__init__" and _rules(names_used(method))]
    if not callers:
        return None
    name, method = callers[0]
    if len(callers) > 1 or getattr(cls, name) is not method:
        raise Unmatched("it runs the delta rule in several methods, or in an overridden or static one")
    if not (names := _rules(globals_used(method))):
        raise Unmatched("its delta rule is an attribute, not a global function")
    rules = []
    for rule in names:
        function = _read(facts, method, rule)
        rules.append(GlobalFunction(rule, _parameters(rule, function, _RULE_PARAMETERS)))
        if not _is_delta_rule(function):
            raise Unmatched(f"{rule} is not a delta rule that the kernel knows")
    return Recurrence(name, tuple(rules), _find_conv(facts, method))


def _rules(names: set[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(_RULE))


def _find_conv(facts: Facts, method: Method) -> GlobalFunction | None:
    namespace = namespace_of(inspect.unwrap(method))
    helpers = {name: under_hub(getattr(namespace, name, None)) for name in sorted(globals_used(method))}
    for helper, caller in (None, method), *helpers.items():
        if inspect.isfunction(caller) and _CONV in globals_used(caller):
            try:
                if helper and globals_used(_read(facts, method, helper, is_run=True), by="STORE_GLOBAL"):
                    return None
                function = _read(facts, caller, _CONV)
                parameters = _parameters(_CONV, function, _CONV_PARAMETERS)
            except Unmatched:
                return None
            return GlobalFunction(_CONV, parameters, helper) if _is_conv(function) else None
    return None


def _read(facts: Facts, caller: Method, name: str, is_run: bool = False) -> Method:
    """The plain function behind a global of `caller`. Unless a copy of it `is_run`, what it names are facts too."""
    namespace = namespace_of(inspect.unwrap(caller))
    function = under_hub(_note(facts, namespace, name))
    if not inspect.isfunction(function) or function.__closure__ or hasattr(function, "__wrapped__"):
        raise Unmatched(f"{name} is not a plain function")
    _note(facts, function, "__code__")
    _note(facts, function, "__defaults__")
    namespace = namespace_of(function)
    for used in () if is_run else sorted(globals_used(function) & function.__globals__.keys()):
        if (id(namespace), used) in facts.shared:
            continue
        value = _note(facts, namespace, used)
        if isinstance(value, Tensor):
            del facts.shared[id(namespace), used]  # a guard cannot compare it
            raise Unmatched(f"{name} reads the tensor {used}")
        if inspect.isfunction(value) and value.__globals__ is function.__globals__:
            _read(facts, function, used)
        elif isinstance(value, dict):  # transformers' table of activations
            for key in filter(None, CONV_ACTIVATIONS):
                _note(facts, as_attributes(value), key)
    return function


def _note(facts: Facts, owner: object, name: str) -> Any:
    facts.add(Shared(owner, name, value := getattr(owner, name, Missing)))
    return value


def _parameters(name: str, function: Method, known: dict[str, Any]) -> tuple[str, ...]:
    """The named ones. It may take other keywords too, if it ignores them."""
    names = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.POSITIONAL_OR_KEYWORD and p.name in known and known[p.name] in (Any, p.default):
            names.append(p.name)
        elif p.kind is not p.VAR_KEYWORD or p.name in _operands(function):
            raise Unmatched(f"{name} takes arguments that the kernel has no place for")
    return tuple(names)


def _operands(function: Method) -> Iterator[object]:
    for step in dis.get_instructions(function):
        yield from step.argval if isinstance(step.argval, tuple) else [step.argval]


def _gives(function: Method, arguments: dict[str, Any], expected: list[Tensor | None], room: float) -> bool | None:
    """Whether a call gives `expected` and changes no input. None if it raises."""
    lent = {name: x.clone() if isinstance(x, Tensor) else x for name, x in arguments.items()}
    try:
        got = function(**lent)
    except Exception:
        return None
    results = got if isinstance(got, tuple) else (got,)
    return (
        all(torch.equal(lent[name], x) for name, x in arguments.items() if isinstance(x, Tensor))
        and len(results) == len(expected)
        and all(
            a is None if b is None else getattr(a, "shape", None) == b.shape and agree(a.flatten(), b.flatten(), room)
            for a, b in zip(results, expected, strict=True)
        )
    )


def _is_delta_rule(function: Method) -> bool:
    fp32, (short, long) = torch.float32, _LENGTHS
    return (
        all(_recurs(function, fp32, short, *flags) for flags in itertools.product((False, True), repeat=3))
        and all(_recurs(function, dtype, long, True, True, True) for dtype in FLOATS)
        # A function need not take fewer key heads. If it does, it must share them as the kernel does.
        and _recurs(function, fp32, short, True, True, True, k_heads=_HEADS // 2) is not False
    )


def _recurs(
    function: Method,
    dtype: torch.dtype,
    length: int,
    has_state: bool,
    returns_state: bool,
    normalizes: bool,
    k_heads: int = _HEADS,
) -> bool | None:
    # The norm's epsilon shows only in short vectors.
    sizes = torch.logspace(-4, 1, k_heads, dtype=torch.float32)[:, None] if normalizes else 0.25
    q, k = ((sizes * noise(_BATCH, length, k_heads, _K_DIM)).to(dtype) for _ in range(2))
    v, beta = noise(_BATCH, length, _HEADS, _V_DIM).to(dtype), (2 * noise(_BATCH, length, _HEADS).sigmoid()).to(dtype)
    decay, state = -(noise(_BATCH, length, _HEADS) ** 4), noise(_BATCH, _HEADS, _K_DIM, _V_DIM)
    y, after = _rule_formula(q, k, v, decay, beta, state * has_state, normalizes)
    tensors = {
        "query": q,
        "key": k,
        "value": v,
        "g": decay,
        "beta": beta,
        "initial_state": state if has_state else None,
    }
    flags = {"output_final_state": returns_state, "use_qk_l2norm_in_kernel": normalizes}
    return _gives(function, {**tensors, **flags}, [y, after if returns_state else None], max(tolerance(dtype), 1e-4))


def _rule_formula(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor, normalizes: bool
) -> tuple[Tensor, Tensor]:
    """The kernel's result, in plain PyTorch."""
    q, k = (x.float().repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
    if normalizes:
        q, k = (x * (x.square().sum(-2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    y = torch.empty_like(v)
    for t in range(v.shape[1]):
        state = state * decay[:, t, :, None, None].exp()
        state = state + k[:, t] * (beta[:, t, :, None] * (v[:, t] - (k[:, t] * state).sum(-2)))[:, :, None]
        y[:, t] = (q[:, t] * state).sum(-2) * _K_DIM**-0.5
    return y, state


def _is_conv(function: Method) -> bool:
    cases = [(torch.float32, activation) for activation in CONV_ACTIVATIONS] + [(dtype, "silu") for dtype in FLOATS]
    for (dtype, activation), (length, width, has_bias) in itertools.product(cases, [(2, 4, False), (9, 3, True)]):
        x, weight, bias = (noise(*shape).to(dtype) for shape in [(_BATCH, _HEADS, length), (_HEADS, width), (_HEADS,)])
        windows = functional.pad(x.float(), (width - 1, 0)).unfold(2, width, 1)
        y = (windows * weight[:, None]).sum(-1) + bias[:, None] * has_bias
        y = ACTIVATIONS[CONV_ACTIVATIONS[activation]](y) if activation else y
        arguments = {"hidden_states": x, "weight": weight, "bias": bias if has_bias else None, "activation": activation}
        if not _gives(function, arguments, [y.to(dtype)], tolerance(dtype)):
            return False
    return True
