"""What is changed after `patch` takes effect, and calls that no kernel serves get stock's results. Both warn."""

import copy
import multiprocessing
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import xpu_ops
from tests.hf.compare import ALL_KERNELS, kernels_run, mismatches, observe, patched_copy
from tests.hf.modules import NORMS, WIDTH, SomeMLP, SomeNorm, assert_skipped, plain, with_optional_shift
from tests.hf.tiny import tiny_model
from tests.support import count_launches, needs_torchscript


def doubling_hook(mlp):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    hooks.add_hook_to_module(mlp.act, Doubling())


def wrap(mlp):
    inner = mlp.act.forward
    mlp.act.forward = lambda x: 2 * inner(x)


HOOKED = "its activation is hooked"
ACTIVATION_CHANGES = {
    "forward hook": (lambda m: m.act.register_forward_hook(lambda module, args, y: 2 * y), HOOKED),
    "backward hook": (lambda m: m.act.register_full_backward_hook(lambda module, x, y: (2 * x[0],)), HOOKED),
    "forward": (lambda m: setattr(m.act, "forward", functional.relu), HOOKED),
    "wrapper": (wrap, HOOKED),
    "accelerate": (doubling_hook, HOOKED),
    "module": (lambda m: setattr(m, "act", nn.ReLU()), "not a plain silu"),
}


def with_input_gradient(module, x):
    x = x.clone().requires_grad_()
    y = module(x)
    return y, torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize(("change", "reason"), ACTIVATION_CHANGES.values(), ids=ACTIVATION_CHANGES)
def test_a_changed_activation_is_never_bypassed(change, reason, device):
    stock, x = SomeMLP(plain).to(device), torch.randn(3, WIDTH, device=device)
    model, _ = patched_copy(stock)
    change(stock), change(model)
    with pytest.warns(RuntimeWarning, match="activation has been hooked or replaced"):
        torch.testing.assert_close(with_input_gradient(model, x), with_input_gradient(stock, x), rtol=0, atol=0)
    assert_skipped(stock, "glu", reason)


def test_a_hook_on_all_modules_sees_the_activation(device):
    model, seen = patched_copy(SomeMLP(plain).to(device))[0], []
    hook = nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(module))
    with hook, pytest.warns(RuntimeWarning, match="activation has been hooked"):
        model(torch.randn(3, WIDTH, device=device))
    assert model.act in seen


def test_a_changed_setting_takes_effect_and_patch_probes_again(device):
    stock, x = SomeMLP(plain, nn.GELU()).to(device), 3 * torch.randn(9, WIDTH, device=device)
    model, _ = patched_copy(stock)
    stock.act.approximate = model.act.approximate = "tanh"
    with pytest.warns(RuntimeWarning, match="have changed since it was patched; call xpu_ops.patch again"):
        assert torch.equal(model(x), stock(x))
    assert [entry.detail for entry in xpu_ops.patch(model).patched] == ["gelu_tanh"]
    with count_launches() as launches:
        torch.testing.assert_close(model(x), stock(x))
    assert launches == {"glu": 1}


def test_a_buffer_that_comes_later(device):
    stock, x = SomeNorm(with_optional_shift).to(device), torch.randn(3, WIDTH, device=device)
    model, _ = patched_copy(stock)
    for each in stock, model:
        each.register_buffer("shift", x[0])
    with pytest.warns(RuntimeWarning, match="have changed"):
        assert torch.equal(model(x), stock(x))
    assert [entry.detail for entry in xpu_ops.patch(model).skipped] == ["its code reads the tensor shift"]
    assert type(model) is SomeNorm


@pytest.mark.parametrize("where", ["instance", "class"])
def test_a_changed_helper_method(where, device, monkeypatch):
    stock, x = tiny_model("gemma").model.norm.to(device), torch.randn(3, 64, device=device)
    model, _ = patched_copy(stock)
    for owner in (stock, model) if where == "instance" else [type(stock)]:
        monkeypatch.setattr(owner, "_norm", lambda *args: args[-1])
    with pytest.warns(RuntimeWarning, match="have changed"):
        assert torch.equal(model(x), stock(x))


def test_a_changed_table_of_functions(device, monkeypatch):
    stock, x = SomeNorm(with_optional_shift).to(device), torch.randn(3, WIDTH, device=device)
    model, _ = patched_copy(stock)
    monkeypatch.setitem(NORMS, "llama", NORMS["gemma"])
    with pytest.warns(RuntimeWarning, match="have changed"):
        assert torch.equal(model(x), stock(x))


def doubled(function):
    def replacement(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return replacement


# From a Llama and its file: the owner and the name of something that a kernel stands in for.
CODE = {
    "rotate_half": lambda model, file: (file, "rotate_half"),
    "rotation": lambda model, file: (file, "apply_rotary_pos_emb"),
    "attention": lambda model, file: (file.LlamaAttention, "forward"),
    "norm": lambda model, file: (file.LlamaRMSNorm, "forward"),
    "mlp": lambda model, file: (file.LlamaMLP, "forward"),
    "activation": lambda model, file: (type(model.model.layers[0].mlp.act_fn), "forward"),
    "silu": lambda model, file: (functional, "silu"),
    "embedding": lambda model, file: (nn.Embedding, "forward"),
}


@pytest.mark.parametrize("target", CODE.values(), ids=CODE)
def test_replaced_code_runs(target, llama, ids, monkeypatch):
    model, _ = patched_copy(llama)
    before = observe(llama, ids, gradients=False)
    owner, name = target(llama, sys.modules[type(llama).__module__])
    with monkeypatch.context() as context:
        context.setattr(owner, name, doubled(getattr(owner, name)))
        expected = observe(llama, ids, gradients=False)
        with pytest.warns(RuntimeWarning, match="runs PyTorch in place"):
            assert mismatches(observe(model, ids, gradients=False), expected) == []
        assert mismatches(before, expected)
    assert kernels_run(model, ids) == ALL_KERNELS


def test_attention_sees_its_files_other_globals(llama, ids, monkeypatch):
    llama.set_attn_implementation("eager")
    earlier, _ = patched_copy(llama)
    file = sys.modules[type(llama).__module__]
    monkeypatch.setattr(file, "eager_attention_forward", doubled(file.eager_attention_forward))
    for model in earlier, patched_copy(llama)[0]:
        assert mismatches(observe(model, ids), observe(llama, ids)) == []
        assert kernels_run(model, ids) == ALL_KERNELS


def test_a_copy_of_a_changed_module_is_probed_again(device):
    model, _ = patched_copy(SomeMLP(plain, nn.GELU()).to(device))
    model.formula = lambda m, x: 2 * plain(m, x)
    with pytest.warns(RuntimeWarning, match="SomeMLP runs PyTorch in place of the glu kernel: not a plain"):
        assert type(copy.deepcopy(model)) is SomeMLP


class Logits(nn.Module):
    """A function of one float tensor. The mask is given, since transformers 4 builds its own with vmap."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        mask = torch.full((1, 1, 3, 3), -torch.inf, device=x.device).triu(1)
        rows = self.model.get_input_embeddings()(torch.arange(3, device=x.device)[None])
        return self.model(inputs_embeds=x + rows, attention_mask=mask, use_cache=False).logits


def by_parameters(model, x):
    def loss(parameters):
        return torch.func.functional_call(model, parameters, x).square().mean()

    return torch.func.grad(loss)(dict(model.named_parameters()))


def second_derivative(model, x):
    parameters = dict(model.named_parameters())
    first = torch.autograd.grad(model(x).square().mean(), [*parameters.values()], create_graph=True)
    second = torch.autograd.grad(sum(grad.square().sum() for grad in first), [*parameters.values()])
    return dict(zip(parameters, second, strict=True))


def dual(model, x):
    with forward_ad.dual_level():
        return {"tangent": forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent}


def jit_trace(model, x):
    return {"logits": torch.jit.trace(model, x, check_trace=False)(2 * x)}


# With the ops that warn.
TRANSFORMS = {
    "grad": (by_parameters, 4),
    "jvp": (lambda model, x: {"tangent": torch.func.jvp(model, (x,), (x,))[1]}, 4),
    "dual": (dual, 3),
    "hessian": (lambda model, x: {"hessian": torch.func.hessian(lambda s: model(s * x).square().mean())(x.sum())}, 4),
    "vmap": (lambda model, x: {"logits": torch.vmap(model)(torch.stack([x, 2 * x]))}, 0),
    "second derivative": (second_derivative, 2),
    "jit.trace": pytest.param(jit_trace, 2, marks=needs_torchscript),
}


@pytest.mark.parametrize(("transform", "warned"), TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_give_stock_results(transform, warned, llama, device):
    llama.set_attn_implementation("eager")
    stock, x = Logits(llama), torch.randn(1, 3, 64, device=device)
    model, _ = patched_copy(stock)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert mismatches(transform(model, x), transform(stock, x)) == []
    assert sum("runs PyTorch in place of" in str(warning.message) for warning in caught) == warned


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_computes_as_stock(runtime, ids):
    def child():
        torch.set_num_threads(1)  # as a DataLoader's workers do: OpenMP's threads stay behind
        with pytest.warns(RuntimeWarning, match="forked") as caught:
            assert mismatches(observe(model, ids), expected) == []
        assert len(caught) == len(ALL_KERNELS)

    model, _ = patched_copy(tiny_model("llama"))
    expected = observe(model, ids)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
