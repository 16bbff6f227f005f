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
from tests.support import ROOT
from xpu_ops.runtime import private

X = torch.ones(2)


def within(manager):
    def run(ask):
        with manager():
            return ask()

    return run


def through(transform):
    def run(ask):
        answers = []
        transform(lambda x: answers.append(ask()) or x.sum())
        return answers[0]

    return run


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
@pytest.mark.parametrize("name", QUESTIONS)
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
