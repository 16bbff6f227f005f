"""A patched model does all that the stock one does."""

import copy
import pickle
from collections import Counter

import pytest
import torch
import transformers

import xpu_ops
from tests.hf.compare import ALL_KERNELS, kernels_run, mismatches, observe, patched_copy, rms_error
from tests.hf.modules import WIDTH, SomeMLP, with_scale
from tests.hf.tiny import LAYERS, tiny_model, tokens
from tests.support import count_launches

GENERATION = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 20},
    "beams": {"num_beams": 3},
    "static cache": {"cache_implementation": "static", "disable_compile": True},
    "no cache": {"use_cache": False},
}
SCALING = {
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 2.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 4},
    "longrope": {"factor": 4.0, "short_factor": [1.5] * 8, "long_factor": [3.0] * 8},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8},
}


@pytest.mark.parametrize("mode", GENERATION)
def test_generation_on_a_left_padded_batch(mode, llama, ids):
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    results = []
    with count_launches() as launches:
        for model in (patched_copy(llama, ops=list(ALL_KERNELS))[0], llama):  # no plan: each token runs the layers
            torch.manual_seed(0)
            options = {"min_new_tokens": 6, "max_new_tokens": 6, **GENERATION[mode]}
            results.append(model.generate(ids * mask, attention_mask=mask, **options))
    assert torch.equal(*results)
    assert launches == {op: 6 * count for op, count in ALL_KERNELS.items()}


@pytest.mark.parametrize("kind", SCALING)
def test_rope_scaling(kind, device):
    scaling = {"rope_type": kind, "rope_theta": 1e4, **SCALING[kind]}
    stock = tiny_model("llama", rope_scaling=scaling, max_position_embeddings=16).to(device)
    assert stock.model.rotary_emb.rope_type == kind
    model, _ = patched_copy(stock)
    for length in (7, 40):  # dynamic and longrope change their tables beyond the trained length
        ids = tokens(length=length, device=device)
        assert mismatches(observe(model, ids), observe(stock, ids)) == []


@pytest.mark.parametrize("family", ["llama", "qwen3", "olmo2", "gemma3_text", "gpt_neox", "gptj"])
def test_autocast(family, device):
    stock, ids = tiny_model(family).to(device), tokens(4, 16, device)
    model, report = patched_copy(stock)
    names = [entry.name for entry in report.patched]
    exact = observe(stock, ids)
    with torch.autocast(device.type, torch.bfloat16):
        got, expected = (observe(m, ids, names) for m in (model, copy.deepcopy(stock)))
    assert {name: x.dtype for name, x in got.items()} == {name: x.dtype for name, x in expected.items()}
    for name in ("logits", next(name for name in exact if name.startswith("gradient"))):
        assert rms_error(got[name], exact[name]) <= 1.25 * rms_error(expected[name], exact[name])


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, llama, ids):
    model, _ = patched_copy(llama.train())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with count_launches() as launches:
        got = observe(model, ids)
    assert launches["glu"] == 2 * LAYERS
    assert mismatches(got, observe(llama, ids)) == []


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora(patch_first, llama, ids):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(0)
        targets = ["q_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens"]
        config = peft.LoraConfig(r=4, target_modules=targets, lora_dropout=0.2, init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    stock = with_lora(copy.deepcopy(llama))
    model = with_lora(patched_copy(llama)[0] if patch_first else llama)
    if not patch_first:
        assert not xpu_ops.patch(model).skipped
    observations = []
    for each in (model, stock):
        torch.manual_seed(1)
        observations.append(observe(each, ids))
    assert mismatches(*observations) == []
    assert kernels_run(model, ids) == ALL_KERNELS
    assert kernels_run(model.merge_and_unload(), ids) == ALL_KERNELS


@pytest.mark.parametrize("patch_first", [False, True])
def test_accelerate_offload(patch_first, llama, device, ids):
    accelerate = pytest.importorskip("accelerate")
    expected = observe(llama, ids, gradients=False)
    if patch_first:
        xpu_ops.patch(llama)
    accelerate.cpu_offload(llama, device)
    assert llama.model.norm.weight.is_meta
    assert not xpu_ops.patch(llama).skipped
    assert kernels_run(llama, ids) == ALL_KERNELS
    assert mismatches(observe(llama, ids, gradients=False), expected) == []
    xpu_ops.unpatch(llama)
    assert not kernels_run(llama, ids)
    assert mismatches(observe(llama, ids, gradients=False), expected, tolerance=0) == []


def test_removing_accelerate_hooks_keeps_the_patch(llama, ids):
    hooks = pytest.importorskip("accelerate.hooks")
    for module in llama.modules():
        if not isinstance(module, torch.nn.ModuleList):
            hooks.add_hook_to_module(module, hooks.ModelHook())
    xpu_ops.patch(llama)
    hooks.remove_hook_from_submodules(llama)
    for model in (copy.deepcopy(llama), pickle.loads(pickle.dumps(llama)), llama):
        assert kernels_run(model, ids) == ALL_KERNELS
        xpu_ops.unpatch(model)
        assert not kernels_run(model, ids)


def test_output_attentions_before_and_after(llama, ids):
    """transformers 4.57 leaves a bound `forward` on each module that it has recorded."""
    llama.set_attn_implementation("eager")
    expected = llama(ids, output_attentions=True).attentions
    xpu_ops.patch(llama)
    assert kernels_run(llama, ids) == ALL_KERNELS
    torch.testing.assert_close(llama(ids, output_attentions=True).attentions, expected)
    xpu_ops.unpatch(llama)
    assert not kernels_run(llama, ids)


def test_a_hub_kernel_gives_way_and_comes_back(llama, device, ids):
    kernels, calls = pytest.importorskip("kernels", minversion="0.19"), []
    norm = type(llama.model.norm)
    if not hasattr(norm, "kernel_layer_name"):
        pytest.skip("this transformers does not work with this release of kernels")

    class Layer(torch.nn.Module):
        def forward(self, hidden_states):
            calls.append(self)
            return norm.forward(self, hidden_states)

    class Repository:
        layer_name = "RMSNorm"

        def load(self):
            return Layer

    def kernelize():
        with kernels.use_kernel_mapping({"RMSNorm": {device.type: Repository()}}, inherit_mapping=False):
            kernels.kernelize(llama, mode=kernels.Mode.INFERENCE, device=device.type)

    kernelize()
    assert not xpu_ops.patch(llama).skipped
    kernelize()  # as `train()` and `eval()` may
    assert kernels_run(llama, ids) == ALL_KERNELS
    assert not calls
    xpu_ops.unpatch(llama)
    assert not kernels_run(llama, ids)
    assert len(calls) == ALL_KERNELS["rms_norm"]


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("llama", "aot_eager"),
        ("gemma3_text", "eager"),
        ("glm4", "eager"),
        pytest.param("llama", "inductor", marks=pytest.mark.slow),
    ],
)
def test_compile_fullgraph(family, backend, device, ids):
    stock = tiny_model(family).to(device)
    model, _ = patched_copy(stock)
    with count_launches() as eager:
        observe(model, ids)
    model.compile(fullgraph=True, backend=backend)
    with count_launches() as compiled:
        got = observe(model, ids)
    assert compiled + Counter(rope=LAYERS) == eager  # a compiled backward takes q and k together
    assert mismatches(got, observe(stock, ids)) == []


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_compiled_model_follows_patch_and_unpatch(device, ids):
    model = tiny_model("llama", num_hidden_layers=1).to(device)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert not kernels_run(compiled, ids)
    xpu_ops.patch(compiled)
    assert kernels_run(compiled, ids).keys() == ALL_KERNELS.keys()
    xpu_ops.unpatch(compiled)
    assert not kernels_run(compiled, ids)


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_fallback_warns_under_compile_too():
    norm = transformers.models.llama.modeling_llama.LlamaRMSNorm(8)
    model, x = patched_copy(norm)[0].double(), torch.randn(3, 8, dtype=torch.float64)
    with pytest.warns(RuntimeWarning, match="LlamaRMSNorm runs PyTorch"):
        got = torch.compile(model, fullgraph=True, backend="eager")(x)
    assert torch.equal(got, norm.double()(x))


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_compiled_module_follows_its_settings(device):
    stock, x = SomeMLP(with_scale).to(device), torch.randn(3, WIDTH, device=device)
    stock._scale, stock.act.forward = 1.0, stock.act.forward  # as removing a hook leaves it
    model, _ = patched_copy(stock)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with count_launches() as launches:
        torch.testing.assert_close(compiled(x), stock(x))
    assert launches == {"glu": 1}
    stock._scale = model._scale = 2.0
    with pytest.warns(RuntimeWarning, match="have changed since it was patched"):
        torch.testing.assert_close(compiled(x), stock(x))


def test_export(llama, ids):
    # The mask is given because transformers 4.57 builds its own with vmap, which torch 2.8 cannot export.
    causal = torch.full((len(ids), 1, ids.shape[1], ids.shape[1]), -torch.inf, device=ids.device).triu(1)
    inputs = {"input_ids": ids, "attention_mask": causal, "use_cache": False}
    exported = torch.export.export(patched_copy(llama)[0], (), inputs).module()
    with torch.no_grad(), count_launches() as launches:
        logits = exported(**inputs).logits
    assert launches == ALL_KERNELS
    assert mismatches({"logits": logits}, observe(llama, ids, gradients=False)) == []


def test_each_familys_modules_have_their_own_budget_of_compilations(device):
    families = [
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma",
        "gemma2",
        "gemma3_text",
        "olmo2",
        "granite",
        "smollm3",
        "helium",
        "cohere",
    ]
    x = torch.randn(2, 3, 64, device=device)
    torch.compiler.reset()
    for family in families:
        layer = patched_copy(tiny_model(family).to(device))[0].model.layers[0]
        for module in layer.mlp, getattr(layer, "post_attention_layernorm", layer.mlp):
            torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="eager")(x), module(x))
