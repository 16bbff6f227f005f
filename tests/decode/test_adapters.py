"""PEFT's adapters, unmerged, on the plan or rightly off it."""

import copy
import itertools

import pytest
import torch

import xpu_ops
from tests.decode.compare import assert_planned, assert_same_output, logits_along, model_calls, padded, pair, run
from tests.decode.models import twins
from tests.hf.compare import rms_error
from tests.hf.tiny import LAYERS, tokens
from tests.weights.test_quantize import stock_twin
from xpu_ops.hf.decoding import engine, program
from xpu_ops.ops.matmul import MAX_ADAPTER_RANK

peft = pytest.importorskip("peft")

SHORT = {"max_new_tokens": 4}


def lora(**options):
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(task_type="CAUSAL_LM", **defaults | options)


def adapted(models, **options):
    wrapped = []
    for model in models:
        torch.manual_seed(0)
        wrapped.append(peft.get_peft_model(model, lora(**options)).eval())
    return wrapped


def llamas(device, bits=None):
    stock, model = pair("llama", device)
    return (stock_twin(xpu_ops.quantize(model, bits)), model) if bits else (stock, model)


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_lora_takes_one_more_launch_for_each_matmul(bits, device, mapping):
    stock, model = adapted(llamas(device, bits), lora_dropout=0.5)
    assert_planned(stock, model, padded(device), **SHORT)
    assert xpu_ops.patch(model).decode and program.trace(model.get_base_model()).launches <= 10 * LAYERS + 2


@pytest.mark.parametrize(
    "options",
    [
        {"r": MAX_ADAPTER_RANK + 1},
        {"r": 1, "use_rslora": True},
        {"target_modules": ["k_proj", "up_proj", "lm_head"], "rank_pattern": {"up_proj": 7}},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"lora_bias": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("bits", [None, 4])
def test_other_settings(options, bits, device):
    if bits and "modules_to_save" in options:
        options = options | {"modules_to_save": ["norm"]}
    assert_planned(*adapted(llamas(device, bits), **options), padded(device), **SHORT)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "gemma4_e4b", "lfm2", "ungated"])
def test_on_other_layers(name, device):
    models = twins(name, device)
    linears = {key for key, module in models[0].model.named_modules() if isinstance(module, torch.nn.Linear)}
    targets = "|".join(f"model.{key}" for key in linears)
    assert_planned(*adapted(models, target_modules=targets), padded(device), **SHORT)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("rank", [4, MAX_ADAPTER_RANK + 1])
@pytest.mark.parametrize("adapters", [torch.float32, torch.bfloat16], ids=str)
def test_in_a_16_bit_model(adapters, rank, bits, device):
    model = pair("llama", device)[1].bfloat16()
    model = xpu_ops.quantize(model, bits) if bits else model
    stock, model = adapted([stock_twin(model), model], r=rank)
    for name, parameter in (*stock.named_parameters(), *model.named_parameters()):
        if "lora_" in name:
            parameter.data = parameter.data.to(adapters)
    text = tokens(4, 16, device)
    with torch.no_grad():
        exact = copy.deepcopy(stock).float()(text).logits[:, 3:-1].transpose(0, 1)
    with model_calls(model) as calls:
        error = rms_error(logits_along(model, text, 4), exact)
    assert len(calls) == 1, engine.last_call(model.get_base_model())
    assert error <= 1.2 * rms_error(logits_along(stock, text, 4), exact)


@pytest.mark.parametrize("bits", [None, 4])
def test_each_switch_applies_from_the_next_call(bits, device):
    models, seen = adapted(llamas(device, bits)), []

    def check(change):
        for model in models:
            torch.manual_seed(1)
            change(model)
            model.eval()
        seen.append(assert_planned(*models, padded(device, 1), **SHORT)[0].logits[-1])

    def rescale(model):
        model.get_base_model().model.layers[0].mlp.down_proj.set_scale("other", 3)

    def train(model):
        model.get_base_model().model.layers[0].mlp.down_proj.lora_B["other"].weight.data.mul_(-1)

    check(lambda model: model.add_adapter("other", lora(r=8, target_modules=["q_proj", "down_proj"])))
    check(lambda model: model.set_adapter("other"))
    check(rescale)
    check(train)
    check(lambda model: model.base_model.set_adapter(["default", "other"]))
    check(lambda model: model.base_model.disable_adapter_layers())
    assert not any(torch.allclose(a, b, atol=1e-3) for a, b in itertools.pairwise(seen))
    check(lambda model: model.base_model.enable_adapter_layers())
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_planned(*models, padded(device, 1), **SHORT)
    if not bits:
        check(lambda model: model.merge_adapter())
        check(lambda model: model.unmerge_adapter())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ungated", {"use_dora": True}),
        ("ungated", {"target_modules": ["embed_tokens"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
    ids=["DoRA", "embedding", "experts"],
)
@pytest.mark.filterwarnings("ignore:xpu_ops")
def test_other_adapters_stay_right(name, options, device):
    models = twins(name, device)
    plain = run(models[1], padded(device), **SHORT)
    stock, model = adapted(models, **options)
    with model_calls(model) as calls:
        got = run(model, padded(device), **SHORT)
    assert_same_output(got, run(stock, padded(device), **SHORT))
    assert not torch.allclose(got.logits[0], plain.logits[0], atol=1e-3)
    assert bool(xpu_ops.patch(model).decode) == (len(calls) == 1)


def test_an_adapter_for_each_sequence(device):
    models = adapted(llamas(device))
    options = SHORT | {"adapter_names": ["default", "__base__", "default"]}
    run(models[1], padded(device), **SHORT)
    assert_same_output(*(run(model, padded(device), **options) for model in models[::-1]))
