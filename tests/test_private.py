"""Each private name exists in this torch, and its public way gives the same answer or the safe one."""

import contextlib
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import xpu_ops
from tests.decode.compare import assert_same_output, padded, pair, replays, run
from tests.support import ROOT, needs_torchscript
from xpu_ops.runtime import private

X = torch.ones(2)


def within(manager):
    def answer(ask):
        with manager():
            return ask()

    return answer


def through(transform):
    def answer(ask):
        answers = []
        transform(lambda x: answers.append(ask()) or x.sum())
        return answers[0]

    return answer


# Each question about the caller, with a place where the answer is yes.
QUESTIONS = {
    "has_dispatch_mode": within(lambda: FlopCounterMode(display=False)),
    "is_profiling": within(torch.profiler.profile),
    "is_jit_tracing": through(lambda function: torch.jit.trace(function, X)),
    "is_transformed": through(lambda function: torch.vmap(function)(X)),
    "func_differentiates": through(lambda function: torch.func.grad(function)(X)),
    "has_dual_level": within(forward_ad.dual_level),
}
ALWAYS_YES = ("has_dispatch_mode", "is_profiling")


def test_this_torch_has_every_name():
    assert [name for name, (way, _) in private.WAYS.items() if way is None] == []


def test_a_missing_name_gives_the_public_way():
    with mock.patch.dict(private.WAYS):
        assert private._choose("example", "_C._no_such_name", len) is len


def test_no_other_file_reaches_into_torch():
    package = Path(xpu_ops.__file__).parent
    names = r"torch(\.\w+)*\._[A-Za-z]|\._(modules|parameters|base|version|\w*forward\w*_hooks)\b"
    users = [path.name for path in package.rglob("*.py") if re.search(names, path.read_text(encoding="utf-8"))]
    assert users == ["private.py"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", [pytest.param(x, marks=[needs_torchscript] * ("jit" in x)) for x in QUESTIONS])
def test_questions_about_the_caller(name):
    way, public = private.WAYS[name]
    assert QUESTIONS[name](way) and QUESTIONS[name](public)
    assert not way() and bool(public()) == (name in ALWAYS_YES)


def test_questions_about_a_tensor():
    zero, changed = torch._efficientzerotensor(2), X.clone().add_(1)
    for is_lazy_zero in private.WAYS["is_lazy_zero"]:
        assert is_lazy_zero(zero) and not is_lazy_zero(X)
    way, public = private.WAYS["base_of"]
    assert way(X[1:]) is X and public(X[1:]) is None
    way, public = private.WAYS["is_view"]
    assert way(X[1:]) and not way(X) and public(X)
    way, public = private.WAYS["version_of"]
    assert way(changed) == way(X) + 1 and public(X) != public(X)
    for increment_version in private.WAYS["increment_version"]:
        increment_version((changed,))
    assert way(changed) == way(X) + 3
    assert not any(is_batch(X) for is_batch in private.WAYS["is_autograd_batch"])


def test_questions_about_a_module():
    module = nn.TransformerEncoderLayer(2, 1, 2).self_attn
    for children_of, parameters_of in zip(private.WAYS["children_of"], private.WAYS["parameters_of"], strict=True):
        assert children_of(module) == {"out_proj": module.out_proj}
        assert parameters_of(module).get("in_proj_bias") is module.in_proj_bias
    way, public = private.WAYS["has_hooks"]
    assert not way(module) and public(module)
    for register in (
        module.register_forward_hook,
        module.register_forward_pre_hook,
        module.register_full_backward_hook,
        module.register_full_backward_pre_hook,
        nn.modules.module.register_module_forward_hook,
        nn.modules.module.register_module_forward_pre_hook,
        nn.modules.module.register_module_full_backward_pre_hook,
    ):
        with register(print):
            assert way(module)


@pytest.mark.parametrize("way", [0, 1], ids=["private", "public"])
def test_both_ways_apply_a_function_and_mark_one_for_dynamo(way):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    x = X.clone().requires_grad_()
    assert torch.autograd.grad(private.WAYS["plain_apply"][way](Double)(x).sum(), x)[0].tolist() == [2, 2]

    @private.WAYS["run_while_tracing"][way]
    def untraceable():
        return len(ROOT.stat()) > 0

    assert torch.compile(lambda x: x + untraceable(), fullgraph=True, backend="eager")(X).tolist() == [2, 2]


def test_both_ways_know_the_build():
    way, public = private.WAYS["has_xpu_build"]
    assert way() == public()


def test_both_ways_find_a_process_group():
    with contextlib.ExitStack() as stack:
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        stack.callback(torch.distributed.destroy_process_group)
        group = torch.distributed.new_group([0])
        assert [find(private.name_of_group(group)) for find in private.WAYS["process_group"]] == [group] * 2


def test_both_ways_fetch_the_stream(device, monkeypatch):
    if device.type == "cpu":
        pytest.skip("the CPU has no streams")
    expected = private.raw_stream(device.type, device.index)()
    monkeypatch.delattr(torch._C, f"_{device.type}_getCurrentRawStream")
    assert private.raw_stream(device.type, device.index)() == expected


def test_the_questions_that_keep_a_model_off_the_plan():
    module = nn.BatchNorm1d(2)
    for buffers_of in private.WAYS["buffers_of"]:
        assert buffers_of(module)["running_mean"] is module.running_mean
    answers = [[way(module) for way in private.WAYS[name]] for name in ("forward_hooks_of", "is_compiled")]
    assert [any(hooks) for hooks in answers[0]] == answers[1] == [False, True]
    assert [way() for way in private.WAYS["has_global_hooks"]] == [False, True]
    module.compile()
    with module.register_forward_hook(print), nn.modules.module.register_module_forward_pre_hook(print):
        assert any(private.forward_hooks_of(module)) and private.is_compiled(module) and private.has_global_hooks()


@pytest.mark.parametrize(
    "name", ["children_of", "parameters_of", "buffers_of", "forward_hooks_of", "is_compiled", "has_global_hooks"]
)
def test_without_a_name_generate_leaves_the_plan_and_stays_right(name, device, monkeypatch):
    """The public ways give copies of a module's dictionaries, in which the plan would see no change."""
    stock, model = pair("llama", device)
    public = private.WAYS[name][1]
    monkeypatch.setitem(private.WAYS, name, (None, public))
    monkeypatch.setattr(private, name, public)
    for _ in range(2):
        with replays() as taken:
            assert_same_output(run(model, padded(device)), run(stock, padded(device)))
        for each in stock, model:
            each.lm_head.weight = nn.Parameter(each.lm_head.weight.flip(0))
    assert not taken and not xpu_ops.patch(model).decode


@pytest.mark.parametrize("name", ["wrapper_tensor", "schema_of"])
def test_without_a_name_a_low_bit_layer_runs_and_refuses_its_weight(name, device, monkeypatch):
    layer, x = xpu_ops.quantize(nn.Linear(32, 4, device=device)), torch.ones(32, device=device)
    expected = layer(x)
    monkeypatch.setattr(private, name, private.WAYS[name][1])
    assert torch.equal(layer(x), expected)
    with pytest.raises(NotImplementedError, match="a low-bit layer has no `weight`"):
        layer.weight.mul_(2)
