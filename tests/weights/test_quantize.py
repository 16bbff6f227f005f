"""`quantize`, `dequantize`, and what a quantised model can do."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import xpu_ops
from tests.hf.tiny import tiny_model, tokens
from tests.weights.support import assert_same_state, bits_of, low_bit_layers, stock_twin
from xpu_ops.weights.quantizer import quantize_matrix

GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}


@pytest.fixture
def model(device):
    return xpu_ops.quantize(tiny_model("llama", tie_word_embeddings=True).to(device))


@pytest.fixture
def ids(device):
    return tokens(device=device)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def left_out(model):
    return {entry.name: entry.detail for entry in xpu_ops.patch(model).skipped if entry.op == "weights"}


@pytest.mark.parametrize(("bits", "kind", "bound"), [(4, "Q4_0", 0.98), (8, "Q8_0", 1.1)])
def test_the_error_beside_ggufs(device, bits, kind, bound):
    gguf = pytest.importorskip("gguf")
    weight, kind = torch.randn(64, 256) * torch.randn(64, 256).mul(0.3).exp() * 0.02, gguf.GGMLQuantizationType[kind]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = quantize_matrix(weight, bits, 32, device).dequantize().cpu()
    assert (ours - weight).norm() < bound * (theirs - weight).norm()


@pytest.mark.parametrize("bits", [4, 8])
def test_extreme_groups_keep_their_relative_error(device, bits):
    weight = torch.randn(5, 32) * torch.tensor([0, 1e-30, 1e-7, 1e6, 1e30])[:, None]
    error = quantize_matrix(weight, bits, 32, device).dequantize().cpu() - weight
    assert (error.abs().amax(1) <= weight.abs().amax(1) * 3 / 2**bits).all()


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "phi3", "gpt2", "mixtral", "olmo"])
def test_a_family_computes_what_its_dequantized_weights_do(device, ids, family):
    original = tiny_model(family).to(device)
    model = copy.deepcopy(original)
    assert xpu_ops.quantize(model, 8) is model
    twin = stock_twin(model)
    assert [type(module) for module in twin.modules()] == [type(module) for module in original.modules()]
    assert [name for name, _ in twin.named_parameters()] == [name for name, _ in original.named_parameters()]
    for ours, theirs in zip(twin.parameters(), original.parameters(), strict=True):
        assert ours.requires_grad and (ours - theirs).norm() <= 0.01 * theirs.norm()
    assert len(low_bit_layers(model)) >= 10
    assert_close(model(ids).logits, twin(ids).logits)
    assert torch.equal(model.generate(ids, **GREEDY), twin.generate(ids, **GREEDY))


def test_the_tables_take_8_bits_and_stay_tied(model, ids):
    bits = bits_of(model)
    assert (bits.pop("lm_head"), bits.pop("model.embed_tokens"), set(bits.values())) == (8, 8, {4})
    first = model.generate(ids, **GREEDY)
    model.tie_weights()
    assert torch.equal(model.generate(ids, **GREEDY), first)
    for other in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).to("meta")):
        assert other.lm_head.matrix is other.model.embed_tokens.matrix
    assert xpu_ops.dequantize(model).lm_head.weight is model.model.embed_tokens.weight


def test_the_old_weights_are_freed(device, ids):
    model = tiny_model("llama").to(device)
    xpu_ops.patch(model)
    model.generate(ids, **GREEDY)
    weights = [weakref.ref(parameter) for parameter in model.parameters() if parameter.dim() == 2]
    gc.disable()
    try:
        xpu_ops.quantize(model)
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_casts_round_no_plane(model, ids):
    planes = {name: buffer.clone() for name, buffer in model.state_dict().items() if ".matrix." in name}
    for cast, dtype in ((model.half, torch.float16), (model.bfloat16, torch.bfloat16), (model.float, torch.float32)):
        assert cast().dtype == model.lm_head.weight.dtype == model(ids).logits.dtype == dtype
    model.type(torch.float32)
    for name, plane in planes.items():
        assert model.state_dict()[name].dtype == plane.dtype and torch.equal(model.state_dict()[name], plane)


def test_copies_and_state(device, ids):
    model = xpu_ops.quantize(tiny_model("gemma3_text").to(device))
    other = tiny_model("gemma3_text").to(device)
    with torch.no_grad():
        other.model.layers[0].mlp.up_proj.weight.mul_(3)
    xpu_ops.quantize(other).load_state_dict(model.state_dict())
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_state(twin, model)
        assert torch.equal(twin(ids).logits, model(ids).logits)
        assert twin.save_pretrained.args[0] is twin


def test_every_kind_of_generate(model, ids):
    twin = stock_twin(model)
    for options in ({"num_beams": 2}, {"do_sample": True}, {"prompt_lookup_num_tokens": 2}, {"use_cache": False}):
        results = []
        for each in (model, twin):
            torch.manual_seed(0)
            results.append(each.generate(ids[:1], **GREEDY | options))
        assert torch.equal(*results), options


def test_autocast(model, ids, device):
    with torch.autocast(device.type, torch.bfloat16):
        got, expected = model(ids).logits, stock_twin(model)(ids).logits
    assert got.dtype == torch.bfloat16 and (got - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile(device, ids, backend):
    model = xpu_ops.quantize(tiny_model("gemma2", num_hidden_layers=2).to(device))
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    results = []
    for each in (model, compiled):
        logits = each(ids, use_cache=False).logits
        results.append(
            (logits, torch.autograd.grad(logits.square().mean(), model.model.layers[0].input_layernorm.weight))
        )
    assert_close(*results)


def test_lora_trains_and_merges_only_into_ordinary_layers(model, ids):
    peft = pytest.importorskip("peft")
    before = model.generate(ids, **GREEDY)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    twin = stock_twin(adapted)
    for each in (adapted, twin):
        each(ids, labels=ids).loss.backward()
    ours, theirs = ([p.grad for p in each.parameters() if p.requires_grad] for each in (adapted, twin))
    assert len(ours) == 28
    assert_close(ours, theirs)
    after = adapted.generate(input_ids=ids, **GREEDY)
    assert torch.equal(after, twin.generate(input_ids=ids, **GREEDY)) and not torch.equal(after, before)
    for is_safe in (False, True):
        with pytest.raises(RuntimeError, match=r"xpu_ops\.dequantize"):
            adapted.merge_adapter(safe_merge=is_safe)
    expected = adapted(ids).logits
    assert_close(xpu_ops.dequantize(adapted).merge_and_unload()(ids).logits, expected)


def test_an_adapter_is_not_quantized(device):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(tiny_model("llama").to(device), peft.LoraConfig(r=32, target_modules=["q_proj"]))
    assert set(left_out(xpu_ops.quantize(adapted)).values()) == {"it belongs to an adapter"}
    assert all("lora" in name for name in left_out(adapted))


def test_weight_can_be_read_and_not_written(model):
    layer = model.model.layers[0].mlp.up_proj
    values = layer.matrix.dequantize()
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device) == (values.shape, values.dtype, values.device)
    assert torch.equal(layer.weight.T[3] * 2, values.T[3] * 2) and layer.weight.tolist() == values.tolist()
    for change in (
        lambda: layer.weight.data.mul_(2),
        lambda: layer.weight[0].zero_(),
        lambda: layer.weight.__setitem__(0, 1.0),
        lambda: torch.add(values, 1, out=layer.weight),
        lambda: layer.weight.requires_grad_(),
        lambda: setattr(layer.weight, "data", values),
        lambda: setattr(layer, "weight", nn.Parameter(values)),
        lambda: model.resize_token_embeddings(130, mean_resizing=False),
    ):
        with pytest.raises(RuntimeError, match=r"xpu_ops\.dequantize"):
            change()


def test_the_report_says_what_stays_and_why(device):
    model = tiny_model("llama", intermediate_size=80, tie_word_embeddings=True).to(device)
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.data[3, 3] = torch.nan
    attention.k_proj.__class__ = type("Own", (nn.Linear,), {})
    calls = []
    attention.v_proj.register_forward_hook(lambda *_: calls.append(1))
    xpu_ops.quantize(model, skip=["lm_head", "layers.1.*_proj"])
    reasons = left_out(model)
    assert reasons.pop("model.layers.0.mlp.down_proj") == "its rows of 80 weights are no multiple of 32"
    assert reasons.pop("model.layers.0.self_attn.q_proj") == "it holds NaN or infinity"
    assert reasons.pop("model.layers.0.self_attn.k_proj") == "it has code of its own"
    assert len(reasons) == 9 and all("skip" in reason for reason in reasons.values())
    assert "weights    patched 4 x LowBitLinear: 4 bits in groups of 32" in str(xpu_ops.patch(model))
    model(tokens(device=device))
    assert calls == [1] and not left_out(xpu_ops.dequantize(model))


def test_a_second_call_rounds_nothing_again(device):
    model = xpu_ops.quantize(tiny_model("llama").to(device), 8, skip="mlp")
    bits = bits_of(xpu_ops.quantize(model, 4))
    assert all(count == (4 if "mlp" in name else 8) for name, count in bits.items())
    before = copy.deepcopy(model)
    assert_same_state(xpu_ops.quantize(model, 4), before)
    with pytest.raises(ValueError, match="has 4 bits already"):
        xpu_ops.quantize(model, 8)


def test_any_module_even_under_inference_mode(device):
    with torch.inference_mode():
        layer = xpu_ops.quantize(nn.Linear(64, 8, bias=False, device=device), group_size=64)
    x = torch.randn(3, 64, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert_close(x.grad, layer.weight.sum(0).expand(3, 64))
    with pytest.warns(UserWarning, match="no matrix of this model was quantised: its rows of 40"):
        xpu_ops.quantize(nn.Linear(40, 8))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"bits": 3}, ValueError, "bits to be 4 or 8, got 3"),
        ({"bits": "4"}, TypeError, "bits to be an int"),
        ({"group_size": 24}, ValueError, "group_size to be a positive multiple of 16"),
        ({"skip": ["head"]}, ValueError, "skip to name modules of the model, got 'head'"),
        ({"skip": 3}, TypeError, "skip to be a list of names"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = tiny_model("llama")
    with pytest.raises(error, match=f"quantize: expected {message}"):
        xpu_ops.quantize(model, **arguments)
    assert not low_bit_layers(model)


@pytest.mark.parametrize(
    ("family", "settings", "router"),
    [
        ("gemma4_text", {"enable_moe_block": True}, "router.proj"),
        ("doge", {"is_moe": True}, "mlp.router_gate"),
        ("hunyuan_v1_moe", {}, "mlp.gate.wg"),
        ("jetmoe", {}, "mlp.router.layer"),
        ("longcat_flash", {}, "mlp.router.classifier"),
    ],
)
def test_a_router_stays_in_floating_point(family, settings, router, device):
    if family not in pytest.importorskip("transformers").CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    model = xpu_ops.quantize(tiny_model(family, **settings).to(device))
    routers = [name for name, reason in left_out(model).items() if reason == "it routes tokens to experts"]
    assert f"model.layers.0.{router}" in routers and all(name.endswith(router.split(".")[-1]) for name in routers)
    assert not any("xpu_ops" in key for module in xpu_ops.dequantize(model).modules() for key in vars(module))


def test_a_router_is_known_by_its_place_whatever_its_name():
    experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
    others = nn.Sequential(nn.Linear(32, 4), nn.Linear(32, 32))
    block = nn.ModuleDict(
        {"experts": experts, "w": nn.Linear(32, 4), "x": nn.Sequential(nn.Linear(32, 4)), "y": others}
    )
    assert left_out(xpu_ops.quantize(block)).keys() == {"w", "x.0"}


def test_rwkv_keeps_the_matrices_that_it_rescales(device, ids):
    model = xpu_ops.quantize(tiny_model("rwkv", attention_hidden_size=64, rescale_every=1).to(device))
    assert set(left_out(model).values()) >= {"the model's own code rescales it in place"}
    assert_close(stock_twin(model)(ids).logits, model(ids).logits)


def test_the_report_says_that_the_table_is_low_bit(model):
    assert "embedding  patched 1 x LowBitEmbedding: its table is low-bit" in str(xpu_ops.patch(model))
