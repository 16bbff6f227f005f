"""Models that release 7e3c8c9 patched and saved must load and run. The writer here emits what that release did."""

import copyreg
import inspect
import io
import pickle
import pkgutil
import types

import pytest
import torch
from transformers.models.llama import modeling_llama

import xpu_ops
from tests.hf.compare import ALL_KERNELS, kernels_run, mismatches, observe
from tests.hf.modules import WIDTH, SomeMLP, with_scale
from tests.hf.tiny import tiny_model, tokens


class Stored:
    """An instance of one of the release's dataclasses: the name of its class, and its fields."""

    def __init__(self, cls, /, **fields):
        self.cls, self.fields = pkgutil.resolve_name(f"xpu_ops.hf.{cls}"), fields

    @property
    def __class__(self):  # pickle compares it with the class to be made
        return self.cls

    def __reduce_ex__(self, protocol):
        return copyreg.__newobj__, (self.cls,), self.fields or None


def release_bytes(model, forms):
    """What torch.save wrote for the stock `model`, once patched with these forms for these classes."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if type(value) not in forms:
                return NotImplemented
            revive = pkgutil.resolve_name("xpu_ops.hf.swap:_revive")
            return revive, (type(value), forms[type(value)]), *value.__reduce_ex__(2)[2:]

    module, buffer = types.ModuleType("pickle"), io.BytesIO()
    vars(module).update(Pickler=Pickler, dump=pickle.dump)
    torch.save(model, buffer, module)
    return buffer.getvalue()


def gated(activation, name, inputs, output):
    return Stored(
        "glu:Gated",
        method="forward",
        activation="silu",
        activation_child=(name, type(activation)),
        inputs=inputs,
        gate_first=True,
        outputs=(output,),
    )


def llama_forms(llama):
    function = modeling_llama.apply_rotary_pos_emb
    names = tuple(inspect.signature(getattr(function, "forward", function)).parameters)
    call = Stored(
        "rope:Call",
        names=names,
        defaults=(*[None] * (len(names) - 1), 1),
        q=0,
        k=1,
        cos=2,
        sin=3,
        unsqueeze_dim=len(names) - 1,
        index=4 if "position_ids" in names else None,
    )
    rotation = Stored(
        "rope:Rotation",
        name="apply_rotary_pos_emb",
        call=call,
        tables="per token",
        orders=((1, "bhsd", 3), (2, "bshd", 3), (0, "bhsd", 2), (1, "thd", 2), (-2, "thd", 2)),
        layout="half",
        width="full",
        clockwise=False,
        promotes=True,
    )
    activation = llama.model.layers[0].mlp.act_fn
    return {
        torch.nn.Embedding: Stored("embedding:Lookup"),
        modeling_llama.LlamaAttention: Stored("rope:Rotary", callers=(("forward", (rotation,)),)),
        modeling_llama.LlamaMLP: gated(activation, "act_fn", ("gate_proj", "up_proj"), "down_proj"),
        modeling_llama.LlamaRMSNorm: Stored("rms_norm:Norm", form="llama", eps="variance_epsilon", weight="weight"),
    }


def load(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def test_a_llama_loads_patched(device):
    llama, ids = tiny_model("llama").to(device), tokens(device=device)
    model = load(release_bytes(llama, llama_forms(llama)))
    assert kernels_run(model, ids) == ALL_KERNELS
    assert mismatches(observe(model, ids), observe(llama, ids)) == []
    xpu_ops.unpatch(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in llama.modules()]


def test_a_form_that_was_wrong_does_not_come_back(device):
    stock, x = SomeMLP(with_scale).to(device), torch.randn(3, WIDTH, device=device)
    stock._scale = 2.0
    data = release_bytes(stock, {SomeMLP: gated(stock.act, "act", ("a", "b"), "out")})
    with pytest.warns(RuntimeWarning, match="SomeMLP runs PyTorch"):
        assert torch.equal(load(data)(x), stock(x))
