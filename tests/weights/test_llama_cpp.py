"""Tiny models of each architecture, which llama.cpp's own tools convert, quantise and run."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import xpu_ops
from tests.decode.models import driven, is_plannable
from tests.hf.tiny import tiny_model
from tests.weights import llama_cpp
from tests.weights.greedy import assert_says_as_llama_cpp
from tests.weights.support import assert_same_state
from tests.weights.writers import edit_config
from xpu_ops.hf.checkpoint.gguf_architectures import ARCHITECTURES
from xpu_ops.weights.formats.gguf_file import read_header

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not is_plannable("gpt_oss"), reason="the converter needs transformers 5"),
]

PROMPT, STEPS = "The  quick brown fox,\n\n12 345 déjà vu: it's a long way to the end of the line", 16

# Rows of 256 weights take the K types.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
LONG = {"rope_type": "longrope", "short_factor": [1 + n / 4 for n in range(24)], "long_factor": [9.0] * 24}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
NO_MAMBA = {"layer_types": ["attention"] * 2, "mamba_d_head": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
DELTA = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 64}
GEMMA4 = {"sliding_window": 8, "global_head_dim": 128, "final_logit_softcapping": 30.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
K_AS_V = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
# The kind of tokenizer, transformers' type of model, and its settings.
MODELS = {
    "llama": ("pieces", "llama", {"rope_scaling": LLAMA3, "max_position_embeddings": 2**17}),
    "smollm3": ("pieces", "smollm3", {"num_hidden_layers": 4, "layer_types": None}),
    "granite": ("pieces", "granite", GRANITE),
    "granite_4": (
        "bytes",
        "granitemoehybrid",
        GRANITE | NO_MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 256},
    ),
    "granite_moe": ("pieces", "granitemoe", GRANITE),
    "granite_shared": ("pieces", "granitemoeshared", GRANITE | {"shared_intermediate_size": 256}),
    "qwen2": ("pieces", "qwen2", {}),
    "qwen3": ("pieces", "qwen3", {"rope_scaling": YARN | {"attn_factor": 0.878}}),
    "qwen3_moe": ("bytes", "qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": ("bytes", "qwen3_5_text", DELTA),
    "qwen3_5_moe": ("bytes", "qwen3_5_moe_text", DELTA | EXPERTS | {"shared_expert_intermediate_size": 256}),
    "olmo2": ("bytes", "olmo2", {}),
    "olmo3": (
        "bytes",
        "olmo3",
        {"num_hidden_layers": 4, "layer_types": None, "sliding_window": 8, "rope_scaling": YARN},
    ),
    "gemma": ("pieces", "gemma", {}),
    "gemma2": ("pieces", "gemma2", GEMMA | {"attn_logit_softcapping": 5.0}),
    "gemma3": ("pieces", "gemma3_text", GEMMA | {"num_hidden_layers": 6, "layer_types": None}),
    "gemma4_dense": ("merges", "gemma4_text", K_AS_V),
    "gemma4_experts": ("merges", "gemma4_text", K_AS_V | {"enable_moe_block": True, "moe_intermediate_size": 96}),
    "gemma4_e4b": (
        "merges",
        "gemma4_text",
        GEMMA4
        | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 64, "use_double_wide_mlp": True}
        | {"vocab_size_per_layer_input": 512},
    ),
    "phi3": ("pieces", "phi3", {}),
    "phi3_long": (
        "pieces",
        "phi3",
        {"rope_scaling": LONG, "partial_rotary_factor": 0.75, "max_position_embeddings": 1024},
    ),
    "gpt_oss": ("bytes", "gpt_oss", {"sliding_window": 8, "rope_scaling": YARN | {"truncate": True}}),
    "lfm2": ("bytes", "lfm2", {}),
    "lfm2_moe": ("bytes", "lfm2_moe", EXPERTS),
}
MERGED = {name: ["--fuse-qkv"] for name in ("qwen2", "granite_moe", "qwen3_5", "gemma4_experts", "gpt_oss")}
MERGED["qwen3_5_moe"] = ["--fuse-qkv", "--fuse-gate-up-exps"]
OTHER_MIXES = {"gpt_oss": "MXFP4_MOE", "qwen3_5": "Q5_K_M", "qwen3_5_moe": "IQ4_XS", "qwen3_moe": "Q2_K"}
OTHER_MIXES |= {"gemma4_e4b": "Q3_K_M", "granite_moe": "IQ3_M", "lfm2_moe": "IQ4_NL"}
SIZES = {"pieces": 512, "merges": 512, "bytes": 50257}


def write_pieces(folder):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=model,
        model_type="bpe",
        vocab_size=SIZES["pieces"],
        byte_fallback=True,
        control_symbols=["<|endoftext|>"],  # llama.cpp looks for it in Phi-3
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def write_merges(folder):
    """As Gemma 4's."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    first = ["<pad>", "<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=SIZES["merges"], special_tokens=first, show_progress=False)
    tokenizer.train_from_iterator(corpus(), trainer)
    trained = json.loads(tokenizer.to_str())
    trained["added_tokens"] = trained["added_tokens"][:3]
    save_tokenizer(folder, tokenizers.Tokenizer.from_str(json.dumps(trained)), bos_token="<bos>", eos_token="<eos>")


def write_bytes(folder):
    """The converter takes only the byte-level vocabularies that it knows, of which GPT-2's is the smallest."""
    import tokenizers

    settings = read_header(llama_cpp.vocabulary("gpt-2")).settings
    ids = {token: number for number, token in enumerate(settings["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in settings["tokenizer.ggml.merges"]]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    save_tokenizer(folder, tokenizer, eos_token="<|endoftext|>")


def save_tokenizer(folder, tokenizer, **special):
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def corpus():
    return Path(json.__file__).read_text(encoding="utf-8").splitlines()


@torch.no_grad()
def save_model(folder, name):
    kind, model_type, settings = MODELS[name]
    model = driven(tiny_model(model_type, **WIDE | settings, vocab_size=SIZES[kind]))
    for weight in model.parameters():
        weight.mul_(0.5 if weight.dim() > 1 else 1)  # as they are drawn, they suit a width of 64
    if not model.config.tie_word_embeddings:  # so that each token changes the next one
        model.get_input_embeddings().weight.mul_(10)
    elif model_type.startswith("gemma"):  # or else its head, which is the same table, finds the last token again
        model.model.norm.weight.sub_(2)
    if model_type == "gemma4_text":  # its attention has no scale but this, and would magnify each rounding
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.mul_(0.2)
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with each model in float32, and with some in their merged form too."""
    root, jobs = tmp_path_factory.mktemp("converted"), []
    for kind, write in {"pieces": write_pieces, "merges": write_merges, "bytes": write_bytes}.items():
        (root / kind).mkdir()
        write(root / kind)
    for name, (kind, model_type, _) in MODELS.items():
        save_model(shutil.copytree(root / kind, folder := root / name), name)
        options = ["--outtype", "f32"] + ["--no-mtp"] * model_type.startswith("qwen3_5")
        if name == "qwen3_5_moe":  # for this type, transformers would put Qwen's pre-tokenizer in the place of GPT-2's
            edit_config(folder, model_type="qwen3_5_text")
        if name in MERGED:
            merged = shutil.copytree(folder, root / f"{name}-merged")
            jobs.append((merged, root / f"{name}-merged.gguf", *options, *MERGED[name]))
        if name == "qwen3_5":  # only so does the converter leave it split, as the programs of our version need it
            edit_config(folder, quantization_config={"quant_method": None})
        if name == "granite_4":  # under the name that the published checkpoints have
            edit_config(folder, layer_types=NO_MAMBA["layer_types"])
        jobs.append((folder, root / f"{name}.gguf", *options))
    llama_cpp.convert_all(jobs)
    yield root
    shutil.rmtree(root)


def test_each_architecture_is_here(converted):
    headers = [read_header(converted / f"{name}.gguf") for name in MODELS]
    assert {header.settings["general.architecture"] for header in headers} == ARCHITECTURES.keys()


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpps_ids_and_greedy_tokens(converted, device, tmp_path, name):
    file = llama_cpp.quantize(converted / f"{name}.gguf", tmp_path / "m.gguf", "Q4_0", "--pure")
    assert_says_as_llama_cpp(file, PROMPT, STEPS, device)


@pytest.mark.parametrize(("name", "mix"), [*((name, "Q4_K_M") for name in MODELS), *OTHER_MIXES.items()])
def test_a_mix_of_types(converted, device, tmp_path, name, mix):
    file = llama_cpp.quantize(converted / f"{name}.gguf", tmp_path / "m.gguf", mix)
    assert_says_as_llama_cpp(file, PROMPT, STEPS, device, ties=1)


@pytest.mark.parametrize("name", MERGED)
def test_merged_projections_load_as_split_ones(converted, device, name):
    files = converted / f"{name}-merged.gguf", converted / f"{name}.gguf"
    assert len(read_header(files[0]).tensors) < len(read_header(files[1]).tensors)
    assert_same_state(*(xpu_ops.load(file, device=device) for file in files))


def test_the_shards_that_llama_cpp_cuts(converted, device, tmp_path):
    file = llama_cpp.quantize(converted / "granite_moe.gguf", tmp_path / "whole.gguf", "Q4_K_M")
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 8, "--no-tensor-first-split", file, tmp_path / "cut")
    first, *others = sorted(tmp_path.glob("cut-*"))
    assert len(others) > 1
    assert_same_state(xpu_ops.load(first, device=device), xpu_ops.load(file, device=device))
