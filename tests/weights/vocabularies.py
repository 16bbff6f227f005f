"""Small vocabularies, as the settings of a GGUF header, and a file that holds such settings."""

import pytest
from tokenizers import pre_tokenizers

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
BYTES = {f"<0x{byte:02X}>": BYTE for byte in range(256)}


def settings_of(kind, types, **settings):
    """`types` maps each token to its type. A role, such as `eos`, is given as its token."""
    tokens = list(types)
    own = {"model": kind, "tokens": tokens, "token_type": list(types.values())}
    for key, value in settings.items():
        own |= {f"{key}_token_id": tokens.index(value)} if key in ("bos", "eos", "eot", "padding") else {key: value}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items() if value is not None}


def bpe(*merges, pre="qwen2", more=None, **settings):
    made = [merge.replace(" ", "") for merge in merges]
    types = dict.fromkeys([*ALPHABET, *made], NORMAL) | (more or {})
    return settings_of("gpt2", types, pre=pre, merges=list(merges) or ["x y"], **settings)


def sentencepiece(*pieces, more=None, **settings):
    """The earlier a piece, the better its score."""
    types = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | BYTES | dict.fromkeys([*pieces, *"▁abOK"], NORMAL)
    types |= more or {}
    return settings_of("llama", types, **{"scores": [-float(rank) for rank in range(len(types))]} | settings)


def write_settings(path, settings, architecture="llama"):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
