"""`load` gives what `from_pretrained` would, from files as people save them, or one line with the cause."""

import json
import shutil

import pytest
import torch

import xpu_ops
from tests.hf.tiny import tiny_config, tiny_model, tokens
from tests.weights import writers
from tests.weights.support import assert_generates, assert_same_state
from tests.weights.writers import compressed_settings, edit_config, write_packed

transformers = pytest.importorskip("transformers")
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n"


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def text_of(model):
    return model.generate(tokens(1, device=model.device), max_new_tokens=30).tolist()


def stock(folder, device):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)


@pytest.mark.parametrize("content", [None, "", "\r\n"], ids=repr)
def test_settings_for_generation_in_config_json(content, folder, device):
    plain = text_of(stock(folder, device))
    edit_config(folder, repetition_penalty=3.0, no_repeat_ngram_size=1)
    (folder / "generation_config.json").unlink()
    expected = text_of(stock(folder, device))
    if content is not None:
        (folder / "generation_config.json").write_text(content)
    assert text_of(xpu_ops.load(folder, device=device)) == expected != plain


@pytest.mark.parametrize("size", ["1GB", "40KB"])
def test_the_weights_that_config_json_names(size, folder, tmp_path, device):
    tuned = tiny_model("llama")
    tuned.lm_head.weight.data.mul_(2)
    tuned.save_pretrained(tmp_path / "tuned", max_shard_size=size)
    for path in (tmp_path / "tuned").glob("model*"):
        shutil.copy(path, folder / path.name.replace("model.", "tuned."))
    edit_config(folder, transformers_weights="tuned.safetensors" + ".index.json" * (size == "40KB"))
    model = xpu_ops.load(folder, device=device)
    assert_same_state(model, tuned)
    model.save_pretrained(folder)
    assert_same_state(stock(folder, device), tuned)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, folder, device):
    expected = text_of(stock(folder, device))
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert text_of(xpu_ops.load(folder, device=device)) == expected


def test_a_checkpoints_own_generate_runs_only_on_request(folder, device, own_modules):
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text("def generate(*args, model, **options):\n    return 'own'\n")
    assert_generates(xpu_ops.load(folder, device=device))
    assert xpu_ops.load(folder, device=device, trust_remote_code=True).generate() == "own"


def test_an_adapter_beside_a_model_is_not_left_out_in_silence(folder, device):
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.warns(UserWarning, match="holds a model and an adapter, and only the model is loaded"):
        xpu_ops.load(folder, device=device)


@pytest.mark.parametrize(
    ("family", "cls"),
    [
        ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
        ("mistral3", "Mistral3ForConditionalGeneration"),
        ("llama", "LlamaForSequenceClassification"),
        ("llama", "LlamaModel"),
    ],
)
def test_any_model_that_was_quantized_and_saved_loads(family, cls, device, tmp_path):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    model = xpu_ops.quantize(getattr(transformers, cls)(tiny_config(family)).eval().to(device))
    model.save_pretrained(tmp_path)
    loaded, ids = xpu_ops.load(tmp_path, device=device), tokens(device=device)
    assert type(loaded).__name__ == cls
    assert_same_state(loaded, model)
    assert torch.equal(loaded(input_ids=ids)[0], model(input_ids=ids)[0])


def as_pickle(content):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        torch.save({"weight": torch.ones(99)}, file := folder / "pytorch_model.bin")
        file.write_bytes(content(file.read_bytes()))

    return damage


def with_settings(layout, settings):
    return lambda folder: write_packed(folder, tiny_model("llama"), layout, settings)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (as_pickle(lambda _: POINTER.encode()), r"pytorch_model\.bin: it is a Git LFS pointer"),
        (as_pickle(lambda _: b""), r"pytorch_model\.bin: it is empty"),
        (as_pickle(lambda whole: whole[:300]), r"pytorch_model\.bin: it is truncated or damaged"),
        (as_pickle(lambda _: b"<html>Not found</html>"), r"pytorch_model\.bin: it is truncated or damaged"),
        (lambda folder: (folder / "config.json").write_text(POINTER), r"config\.json: it is a Git LFS pointer"),
        (lambda folder: (folder / "config.json").write_text(""), r"config\.json: it is empty"),
        (lambda folder: edit_config(folder, hidden_act="swiglu"), "this transformers knows no hidden_act 'swiglu'"),
        (lambda folder: edit_config(folder, hidden_size="64"), r"config\.json: transformers cannot build it"),
        (lambda folder: edit_config(folder, transformers_weights="../x.safetensors"), "outside the checkpoint"),
        (lambda folder: edit_config(folder, quantization_config="gptq"), "expected a JSON object|cannot build it"),
        (with_settings(writers.gptq, {"quant_method": "gptq", "bits": "4"}), "bits to be a number, got the str '4'"),
        (with_settings(writers.awq, {"quant_method": "awq", "bits": "4"}), "bits to be a number, got the str '4'"),
        (with_settings(writers.compressed, compressed_settings("4")), "num_bits to be a number, got the str '4'"),
    ],
)
def test_a_fault_gets_one_line_with_its_cause(damage, cause, folder):
    damage(folder)
    with pytest.raises(ValueError, match=f"^load: .*({cause})") as caught:
        xpu_ops.load(folder, use_safetensors=False)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("content", "cause"), [(POINTER, "it is a Git LFS pointer"), ("", "it is empty")])
def test_a_gguf_file_that_never_arrived(content, cause, tmp_path):
    (tmp_path / "model.gguf").write_text(content)
    with pytest.raises(ValueError, match=rf"load: .*model\.gguf: {cause}"):
        xpu_ops.load(tmp_path / "model.gguf")


def test_older_settings_that_transformers_would_not_write_anew_still_save(folder, tmp_path, device):
    edit_config(folder, temperature=0.7)
    transformers.GenerationConfig(temperature=0.7).to_json_file(folder / "generation_config.json")
    try:
        transformers.GenerationConfig.from_pretrained(folder).save_pretrained(tmp_path / "stock")
    except ValueError:
        pytest.skip("this transformers does not save them back either")
    (folder / "generation_config.json").unlink()
    xpu_ops.load(folder, bits=4, device=device).save_pretrained(tmp_path / "again")
    assert xpu_ops.load(tmp_path / "again", device=device).generation_config.temperature == 0.7
