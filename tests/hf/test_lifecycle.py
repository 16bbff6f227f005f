"""Patching, unpatching, copying and saving."""

import copy
import io
import pickle
import sys
from collections import Counter

import pytest
import torch
import transformers
from torch import nn

import xpu_ops
from tests.hf.compare import ALL_KERNELS, kernels_run, mismatches, observe, patched_copy
from tests.hf.tiny import LAYERS, tiny_config, tiny_model
from tests.support import count_launches, run_python
from xpu_ops.hf import patching, swap


def structure(model):
    return [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]


def test_other_models_never_change_and_unpatch_restores_exactly(llama, ids):
    other = copy.deepcopy(llama)
    before, expected = structure(llama), observe(llama, ids, gradients=False)
    namespace = dict(vars(sys.modules[type(llama).__module__]))

    xpu_ops.patch(llama)
    assert kernels_run(llama, ids) == ALL_KERNELS
    assert not kernels_run(other, ids)
    assert vars(sys.modules[type(llama).__module__]) == namespace

    xpu_ops.unpatch(llama)
    assert not kernels_run(llama, ids)
    assert structure(llama) == before
    assert mismatches(observe(llama, ids, gradients=False), expected, tolerance=0) == []


def test_both_are_safe_to_repeat(llama, ids):
    before = structure(llama)
    xpu_ops.unpatch(llama)
    for _ in range(2):
        report, patched = xpu_ops.patch(llama), structure(llama)
        assert xpu_ops.patch(llama) == report
        assert structure(llama) == patched
        assert kernels_run(llama, ids) == ALL_KERNELS
        xpu_ops.unpatch(llama)
        xpu_ops.unpatch(llama)
        assert structure(llama) == before


def test_parameters_stay_the_same_objects_and_tied(device):
    model = tiny_model("llama", tie_word_embeddings=True).to(device)
    parameters, values, text = list(model.parameters()), copy.deepcopy(model.state_dict()), repr(model)
    xpu_ops.patch(model)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert mismatches(model.state_dict(), values, tolerance=0) == []
    assert repr(model) == text


def test_probing_runs_no_kernel_and_no_hook_and_keeps_the_random_state(llama):
    calls = []
    for name, module in llama.named_modules():
        if not name.endswith("act_fn"):
            module.register_forward_pre_hook(lambda *args: calls.append(args))
    state = torch.get_rng_state()
    with count_launches() as launches:
        report = xpu_ops.patch(llama.train())
    assert not (launches or calls or report.skipped)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in llama.modules())


def test_another_threads_random_numbers_never_repeat(llama, monkeypatch):
    """Draws in the midst of each probe, as another thread might."""
    draws, probe = [], patching._probe
    monkeypatch.setattr(patching, "_probe", lambda *args: draws.append(torch.rand(())) or probe(*args))
    torch.manual_seed(0)
    xpu_ops.patch(llama)
    draws.append(torch.rand(()))
    torch.manual_seed(0)
    assert len(draws) > 4
    assert draws == [torch.rand(()) for _ in draws]


def test_a_model_on_the_meta_device_under_autocast(llama):
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama"))
        assert xpu_ops.patch(model) == patched_copy(llama)[1]


@pytest.mark.parametrize("op", ALL_KERNELS)
def test_ops_picks_a_subset_and_calls_add_up(op, llama, ids):
    report = xpu_ops.patch(llama, ops=op)
    assert {entry.op for entry in report.patched} == {op}
    assert kernels_run(llama, ids) == Counter({op: ALL_KERNELS[op]})
    xpu_ops.patch(llama, ops=set(ALL_KERNELS) - {op})
    assert kernels_run(llama, ids) == ALL_KERNELS


def test_bad_arguments(llama):
    before = structure(llama)
    with pytest.raises(ValueError, match=r"patch: expected ops from .*'rms_norm'.* got 'rmsnorm'"):
        xpu_ops.patch(llama, ops=["rope", "rmsnorm"])
    with pytest.raises(TypeError, match=r"patch: expected ops .* got bool"):
        xpu_ops.patch(llama, ops=True)
    for function in (xpu_ops.patch, xpu_ops.unpatch):
        with pytest.raises(TypeError, match=rf"^{function.__name__}: expected a torch.nn.Module, got str"):
            function("gpt2")
    assert not xpu_ops.patch(llama, ops=[]).patched
    assert structure(llama) == before


def test_an_interruption_leaves_the_model_as_it_was(llama, monkeypatch):
    before, apply, calls = structure(llama), swap.Swap.apply, []

    def interrupted(self):
        apply(self)
        calls.append(self)
        if len(calls) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(swap.Swap, "apply", interrupted)
    with pytest.raises(KeyboardInterrupt):
        xpu_ops.patch(llama)
    assert structure(llama) == before


def test_the_report_groups_modules():
    report = xpu_ops.patch(tiny_model("gpt_neox", hidden_act="mish"))
    assert str(report).splitlines() == [
        "xpu_ops: 3 patched, 7 skipped",
        "  rope       patched 2 x GPTNeoXAttention: half",
        "  rms_norm   skipped 5 x LayerNorm: not an RMS norm with one vector of weights",
        "  glu        skipped 2 x GPTNeoXMLP: it has no gate",
        "  embedding  patched 1 x Embedding: table lookup",
        "  decode     not on the plan: the plan does not know its op aten::mish",
    ]
    assert [entry.name for entry in report.skipped if entry.op == "glu"] == [
        f"gpt_neox.layers.{i}.mlp" for i in range(LAYERS)
    ]
    assert "rope       not found in this model" in str(xpu_ops.patch(nn.Linear(2, 2)))


def test_the_report_says_that_it_is_not_the_model(llama, ids):
    report, hint = xpu_ops.patch(llama), r"write `xpu_ops.patch\(model\)`, not `model = "
    with pytest.raises(AttributeError, match=f"no attribute 'generate'.*{hint}"):
        report.generate(ids)
    with pytest.raises(TypeError, match=hint):
        report(ids)
    assert pickle.loads(pickle.dumps(report)) == copy.deepcopy(report) == report


def test_a_patched_class_can_be_pickled(llama):
    classes = [type(module) for module in patched_copy(llama)[0].modules()]
    assert pickle.loads(pickle.dumps(classes)) == classes


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize:UserWarning")
def test_what_looks_up_an_exact_class_goes_before_patch():
    quantization = pytest.importorskip("torch.ao.quantization")
    model, spec = nn.Sequential(nn.Embedding(9, 8)), {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    xpu_ops.patch(model)
    assert isinstance(quantization.quantize_dynamic(model, spec)[0], nn.Embedding)  # the limit that the docs state
    xpu_ops.unpatch(model)
    assert not isinstance(quantization.quantize_dynamic(model, spec)[0], nn.Embedding)


def torch_round_trip(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), torch_round_trip])
def test_a_copy_is_patched_and_independent(clone, llama, ids):
    model, _ = patched_copy(llama)
    twin = clone(model)
    assert kernels_run(twin, ids) == ALL_KERNELS
    assert mismatches(observe(twin, ids), observe(llama, ids)) == []
    xpu_ops.unpatch(twin)
    assert [type(m) for m in twin.modules()] == [type(m) for m in llama.modules()]
    assert kernels_run(model, ids) == ALL_KERNELS


def test_a_pickle_loads_in_a_new_process_and_import_leaves_transformers_alone(tmp_path):
    torch.save(patched_copy(tiny_model("llama"))[0], tmp_path / "model.pt")
    script = (
        "import sys, torch, xpu_ops.hf\n"
        "assert 'transformers' not in sys.modules\n"
        "model = torch.load(sys.argv[1], weights_only=False)\n"
        "swap = xpu_ops.hf.swap\n"
        "print(sum(bool(swap.form_of(module)) and not swap.is_stale(module) for module in model.modules()))"
    )
    assert run_python(script, tmp_path / "model.pt").strip() == str(ALL_KERNELS.total() + 1)  # and `generate`


def test_save_pretrained_writes_a_stock_checkpoint(llama, ids, tmp_path):
    patched_copy(llama)[0].save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(ids.device)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert not kernels_run(loaded, ids)
    assert mismatches(observe(loaded, ids), observe(llama, ids)) == []

    xpu_ops.patch(loaded)
    for mode in (True, False):
        assert kernels_run(loaded.train(mode), ids) == ALL_KERNELS


def test_to_moves_and_casts_a_patched_model(device, ids):
    stock = tiny_model("llama")
    model, _ = patched_copy(stock)
    for dtype, tolerance in ((torch.float16, 1e-2), (torch.float32, 1e-4)):
        got, expected = (observe(m.to(device, dtype), ids, gradients=False) for m in (model, stock))
        assert mismatches(got, expected, tolerance) == []
        assert kernels_run(model, ids) == ALL_KERNELS


def test_float64_is_reported_when_patching_and_warned_of_once_after(ids):
    stock, ids = tiny_model("llama"), ids.cpu()
    model, _ = patched_copy(stock, ops=["rope", "rms_norm", "glu"])
    report = patched_copy(stock.double())[1]
    assert {(entry.op, entry.detail) for entry in report.skipped} == {
        (op, "its weights are float64") for op in ("rope", "rms_norm", "glu")
    }
    with pytest.warns(RuntimeWarning, match="runs PyTorch in place of the") as caught:
        got = observe(model.double(), ids)
    assert len([w for w in caught if "xpu_ops" in str(w.message)]) == 3
    assert mismatches(got, observe(stock, ids), 1e-12) == []


def test_resized_embeddings(llama, ids):
    xpu_ops.patch(llama)
    llama.resize_token_embeddings(200, mean_resizing=False)
    assert kernels_run(llama, ids + 70) == ALL_KERNELS
