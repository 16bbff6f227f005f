"""Wrote the files in format_2, and is of use only to add a case. It must import xpu_ops as built from 49304d2.

    python -m tests.stored.write_format_2 FOLDER

Each case has the release's logits, and the pickle of a stock model of its type with that model's logits.
"""

import copy
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

import xpu_ops
from tests.hf.tiny import tiny_model

IDS = torch.tensor([[5, 9, 14, 3, 27, 8, 11, 30, 21, 6]])
SMALL = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", {}),
    "gemma4": ("gemma4_text", {"enable_moe_block": True, "vocab_size_per_layer_input": 32, "sliding_window": 4}),
}


def write_q6_k(path):
    """A Llama of random blocks. Rows of 256 weights are Q6_K, the tied embedding's too, and shorter ones Q8_0."""
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 256, "feed_forward_length": 32}
    sizes |= {"attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 16}
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_token_list([f"t{number}" for number in range(32)])
    rows = {"token_embd": 32, "blk.0.attn_q": 32, "blk.0.attn_k": 16, "blk.0.attn_v": 16}
    for name, count in (rows | {"blk.0.ffn_gate": 32, "blk.0.ffn_up": 32}).items():
        blocks = random.integers(256, size=(count, 210), dtype=np.uint8)
        blocks[:, 208:] = random.uniform(2e-5, 9e-5, (count, 1)).astype(np.float16).view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q6_K)
    for name in "attn_output", "ffn_down":
        blocks = gguf.quantize(random.normal(0, 0.1, (256, 32)).astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
        writer.add_tensor(f"blk.0.{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    for name in "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm":
        writer.add_tensor(f"{name}.weight", random.normal(1, 0.2, 256).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def store(folder, model, stock):
    folder.mkdir(parents=True, exist_ok=True)
    tokens = model.generate(IDS, max_new_tokens=6, do_sample=False, eos_token_id=None)
    torch.save(model, folder / "model.pickle")
    results = {"ids": IDS, "logits": model(IDS).logits, "tokens": tokens}
    if stock is not None:
        torch.save(stock, folder / "stock.pickle")
        results["stock_logits"] = stock(IDS).logits
    if "save_pretrained" in vars(model):
        torch.save(model.state_dict(), folder / "state_dict.pt")
        model.save_pretrained(folder / "saved")
    torch.save(results, folder / "results.pt")


def main(root):
    assert not hasattr(xpu_ops.hf.saving, "staged"), "this is a later xpu_ops"
    for name, (model_type, settings) in MODELS.items():
        stock = tiny_model(model_type, **SMALL, num_key_value_heads=1, **settings)
        store(root / name, xpu_ops.quantize(copy.deepcopy(stock)), stock)
        if name == "llama":
            xpu_ops.patch(stock)
            store(root / "patched", stock, None)
    (root / "q6_k").mkdir(exist_ok=True)
    write_q6_k(root / "q6_k/model.gguf")
    model = xpu_ops.load(root / "q6_k/model.gguf", device="cpu", dtype="float32")
    model.name_or_path = model.config.name_or_path = ""
    store(root / "q6_k", model, None)
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
