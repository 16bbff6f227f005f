"""Every private name of torch and its neighbours that the package uses.

Each comes with the reason for it, and with a public way that gives the same results more slowly. That way is taken
where an installed release lacks the name. tests/test_private.py checks both.
"""

import functools
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
import torch.utils._python_dispatch
from torch import nn
from torch.autograd import forward_ad

Function = Callable[..., Any]

# By the name here: the way through the private name, or None if this torch lacks it, and the public way.
WAYS: dict[str, tuple[Function | None, Function]] = {}


def _choose(name: str, needs: str, public: Function, private: Function | None = None, root: object = torch) -> Function:
    """`private` if `root` has the attribute path `needs`. By default `private` is what that path leads to."""
    try:
        found = functools.reduce(getattr, needs.split("."), root)
        private = private or found  # type: ignore[assignment]
    except AttributeError:
        private = None
    WAYS[name] = private, public
    return private or public


def _raises(function: Callable[[], object]) -> bool:
    try:
        function()
    except RuntimeError:
        return True
    return False


class _Canary(torch.autograd.Function):
    """torch.func refuses a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _open_a_dual_level() -> None:
    with forward_ad.dual_level():  # levels do not nest
        pass


def _func_differentiates() -> bool:
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key().name in ("Grad", "Jvp") for level in stack)


# What watches a call. The dispatcher knows all of these, but passing through it doubles a small op's host time.
# To answer "yes" is always safe.
has_dispatch_mode = _choose("has_dispatch_mode", "_C._len_torch_dispatch_stack", lambda: True)
is_profiling = _choose("is_profiling", "autograd._profiler_enabled", lambda: True)
is_jit_tracing = _choose("is_jit_tracing", "_C._is_tracing", torch.jit.is_tracing)
is_transformed = _choose("is_transformed", "_C._are_functorch_transforms_active", lambda: _raises(_Canary.apply))

# A registered op drops tangents without a word, and fails under torch.func.grad with a message about torch's insides.
func_differentiates = _choose(
    "func_differentiates", "_C._functorch.get_interpreter_stack", WAYS["is_transformed"][1], _func_differentiates
)
has_dual_level = _choose(
    "has_dual_level",
    "autograd.forward_ad._current_level",
    lambda: _raises(_open_a_dual_level),
    lambda: forward_ad._current_level >= 0,
)

# Autograd's zeros have no memory. A view of them has an address all the same, so the public way misses it, and the
# binding refuses it.
is_lazy_zero = _choose("is_lazy_zero", "Tensor._is_zerotensor", lambda x: x.numel() > 0 and not x.data_ptr())

# `is_grads_batched` wraps gradients in an older vmap, which takes no rules. Otherwise torch refuses them.
is_autograd_batch = _choose("is_autograd_batch", "_C._functorch.is_legacy_batchedtensor", lambda x: False)

# To refuse an in-place call on a view of a leaf before its other argument has changed. Otherwise torch refuses it.
base_of = _choose("base_of", "Tensor._base", lambda x: None, lambda x: x._base)

# Dynamo traces this, and not `storage_offset`. "Yes" is safe: it costs a compiled in-place call a copy.
is_view = _choose("is_view", "Tensor._base", lambda x: True, lambda x: x._base is not None)

# To notice a change to a tensor that is kept outside `save_for_backward`. Without it, each counts as changed.
version_of = _choose("version_of", "Tensor._version", lambda x: object(), lambda x: x._version)

# Takes a tuple of tensors. The public way checks its argument first, which triples the time.
increment_version = _choose("increment_version", "_C._increment_version", torch.autograd.graph.increment_version)

# `Function.apply` spends a fifth of a small op's host time on torch.func, which the caller has ruled out.
plain_apply = _choose(
    "plain_apply",
    "_C._FunctionBase.apply",
    lambda function: function.apply,
    lambda function: super(torch.autograd.Function, function).apply,
)

# Dynamo calls such a function while it traces, with no graph break. The public way imports Dynamo, which takes seconds.
run_while_tracing = _choose(
    "run_while_tracing",
    "_C._dynamo",
    torch.compiler.assume_constant_result,
    lambda function: function.__dict__.update(_dynamo_marked_constant=True) or function,
)

# Whether torch was built for Intel GPUs, even if it sees none.
has_xpu_build = _choose("has_xpu_build", "xpu._is_compiled", lambda: "xpu" in torch.__version__)


def raw_stream(kind: str, index: int) -> Callable[[], int]:
    """Fetches the device's current sycl::queue* or CUstream. The public way makes a Stream object on each call."""
    if private := getattr(torch._C, f"_{kind}_getCurrentRawStream", None):
        return functools.partial(private, index)
    module, handle = torch.get_device_module(kind), "sycl_queue" if kind == "xpu" else "cuda_stream"
    return lambda: getattr(module.current_stream(index), handle)


def int4_matmul(kind: str) -> tuple[Function, Function]:
    """torch's 4-bit matmul, after what packs uint8 codes [N, K] for it. Only a benchmark's peer needs them."""
    if kind == "xpu":
        return lambda codes: (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32), torch._weight_int4pack_mm
    if kind == "cpu":
        return lambda codes: torch._convert_weight_to_int4pack_for_cpu(
            codes.int(), 1
        ), torch._weight_int4pack_mm_for_cpu
    return lambda codes: torch._convert_weight_to_int4pack(
        codes[:, ::2] << 4 | codes[:, 1::2], 8
    ), torch._weight_int4pack_mm


_groups: MutableMapping[str, Any] = weakref.WeakValueDictionary()


def name_of_group(group: Any) -> str:
    _groups[group.group_name] = group
    return group.group_name


# A module that holds its group by name can be pickled. The public way knows only the groups that were named here.
process_group = _choose("process_group", "distributed.distributed_c10d._resolve_process_group", _groups.__getitem__)

# `module.name` costs a failed look-up and then `Module.__getattr__`, a tenth of a small op's host time.
_module = nn.Module()
children_of = _choose(
    "children_of",
    "_modules",
    lambda module: {name: child for name, child in module.named_modules(remove_duplicate=False) if name.isidentifier()},
    lambda module: module._modules,
    _module,
)
parameters_of = _choose(
    "parameters_of",
    "_parameters",
    lambda module: dict(module.named_parameters(recurse=False, remove_duplicate=False)),
    lambda module: module._parameters,
    _module,
)

buffers_of = _choose(
    "buffers_of",
    "_buffers",
    lambda module: dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    lambda module: module._buffers,
    _module,
)

_hooks = torch.nn.modules.module


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
    )


# Whether calling a module runs more than its `forward`. Nothing public says so, and "yes" is safe.
has_hooks = _choose("has_hooks", "_global_backward_pre_hooks", lambda module: True, _has_hooks, _hooks)


def _no_wrappers(*arguments: object, **options: object) -> Any:
    raise NotImplementedError("xpu_ops: with this torch, a low-bit layer has no `weight`")


# A low-bit layer's `weight` is a tensor with no memory, which refuses writes. Nothing public makes one or says what an
# op writes to, and a plain copy would lose a write without a word.
wrapper_tensor = _choose("wrapper_tensor", "Tensor._make_wrapper_subclass", _no_wrappers)
schema_of = _choose("schema_of", "ops.aten.add.Tensor._schema", _no_wrappers, lambda op: op._schema)
IS_PARAMETER = "_is_param"  # how nn.Parameter marks a subclass, so that `get_parameter` finds it

# The decode plan runs no module, so it must know of whatever a call of one would run besides. The public answers are
# "something unknown". They keep a model off the plan.
forward_hooks_of = _choose(
    "forward_hooks_of",
    "_forward_pre_hooks",
    lambda module: ({0: object},),
    lambda module: (module._forward_pre_hooks, module._forward_hooks),
    _module,
)
has_global_hooks = _choose(
    "has_global_hooks",
    "_global_forward_pre_hooks",
    lambda: True,
    lambda: bool(_hooks._global_forward_pre_hooks or _hooks._global_forward_hooks),
    _hooks,
)
is_compiled = _choose(
    "is_compiled", "_compiled_call_impl", lambda module: True, lambda module: bool(module._compiled_call_impl), _module
)
# How often torch has written to a tensor's memory. An inference tensor keeps no count.
writes_to = _choose("writes_to", "Tensor._version", lambda x: 0, lambda x: 0 if x.is_inference() else x._version)


def missing_for_plan() -> str:
    """The plan watches and fills a module's live dictionaries, where the public ways give copies."""
    needed = (
        "children_of",
        "parameters_of",
        "buffers_of",
        "forward_hooks_of",
        "has_global_hooks",
        "is_compiled",
        "schema_of",
        "writes_to",
    )
    return ", ".join(name for name in needed if WAYS[name][0] is None)


# For the plan's trace. torch documents this class under this path alone.
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode

# Attributes that other libraries put on modules. Where one is missing, the module counts as one whose forward is
# unknown, or as no module of experts, and stays stock.
ACCELERATE_HOOK = "_hf_hook"
ACCELERATE_FORWARD = "_old_forward"  # what its hook calls, looked up each time
HUB_KERNEL = "_kernel_repo"  # marks the instance's `forward` as a kernel that stands for the class's
EXPERTS_GATE = "_apply_gate"  # the method that transformers 5's batched experts share
EXPERTS_IMPLEMENTATION = "_experts_implementation"  # on the config
HAS_ADAPTER = "_hf_peft_config_loaded"  # on a model whose `save_pretrained` writes only its adapter
COMPILES_ANYWHERE = "_compile_all_devices"  # on transformers' CompileConfig
EXPERTS_NORM = "_apply_post_expert_norm"  # the method of experts that have `has_post_expert_norm`
IS_EXPERT_PARALLEL = "_is_expert_parallel"  # on experts of which each process holds some
WEIGHT_CONVERSIONS = "_weight_conversions"  # on a model: those that loaded it, which `save_pretrained` undoes
