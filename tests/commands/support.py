"""A tiny checkpoint that chats, stock transformers' answers from it, and commands in processes of their own."""

import os
import string
import sys

import pytest
import tokenizers
import torch
import transformers

from tests.hf.tiny import VOCABULARY, tiny_model
from tests.support import ROOT

XPU_OPS = (sys.executable, "-m", "xpu_ops")
TEMPLATE = "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}</s>{% endfor %}<s>a"
_SPECIAL = ("<pad>", "<s>", "</s>")


def save_checkpoint(folder, model_type="llama", template=TEMPLATE, spaced=False, model=None, **settings):
    """A token is one printable character, and no answer ends by itself. `spaced` makes each a word, which streams."""
    characters = [*map(chr, range(32, 127)), *map(chr, range(0xE0, 0x100))]
    vocabulary = {token: index for index, token in enumerate([*_SPECIAL, *characters][:VOCABULARY])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<pad>"))
    if not spaced:
        backend.decoder = tokenizers.decoders.Fuse()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), _SPECIAL, strict=True))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)
    tokenizer.save_pretrained(folder)
    model = model or tiny_model(model_type, **settings)
    model.get_output_embeddings().weight.data[: len(_SPECIAL)] = 0
    model.save_pretrained(folder)
    return folder


def save_gguf(path, architecture="llama", settings=None, type_name="Q8_0"):
    """One layer. Returns the path and its tokens' texts."""
    gguf = pytest.importorskip("gguf")
    pieces = [*_SPECIAL, *string.ascii_letters, *string.digits, "00", "11"]
    writer = gguf.GGUFWriter(path, architecture)
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 64, "feed_forward_length": 64}
    for key, value in (sizes | {"attention.head_count": 4, "attention.head_count_kv": 4}).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    for key, value in (settings or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces)
    writer.add_token_types([3 if piece in _SPECIAL else 1 for piece in pieces])
    writer.add_token_merges(["0 0", "1 1"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE.replace("</s>", "{{ eos_token }}"))
    norms = ("attn_q", "attn_k", "post_attention", "post_ffw") if architecture == "olmo2" else ("attn", "ffn")
    for name in "output_norm", *(f"blk.0.{stem}_norm" for stem in norms):
        writer.add_tensor(f"{name}.weight", torch.ones(64).numpy())
    inner = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    for name in "token_embd", "output", *(f"blk.0.{stem}" for stem in inner):
        weight = 0.12 * torch.randn(64 if "blk" in name else len(pieces), 64)
        if name == "output":
            weight[: len(_SPECIAL)] = 0
        kind = gguf.GGMLQuantizationType[type_name]
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path, pieces


def stock_answer(folder, device, *texts, tokens, system=None, model=None, **options):
    """The answer to a chat of `texts`, the user's and the model's in turn, with no patch and no kept cache."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = model or transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    ids = torch.tensor([tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]], device=device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def environment(*folders):
    """For a process that starts anywhere, imports the package under test, and downloads nothing."""
    path = os.pathsep.join(filter(None, (*map(str, folders), str(ROOT), os.environ.get("PYTHONPATH"))))
    return os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}


def cache_on_hub(cache, name):
    """The folder, in a made-up cache of the Hub, whose files count as downloaded from that repository."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return repository / "snapshots" / commit
