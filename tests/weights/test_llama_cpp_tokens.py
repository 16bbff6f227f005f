"""Our ids against llama.cpp's: those that it expects for its own vocabularies, and those that it gives."""

import json
import random

import pytest
import tokenizers

import xpu_ops
from tests.weights import llama_cpp
from tests.weights.vocabularies import ALPHABET, CONTROL, NORMAL, bpe, write_settings
from xpu_ops.hf.checkpoint.gguf_pre_tokenizers import WORD_RULES

pytestmark = pytest.mark.slow

# Each of llama.cpp's vocabularies that has strings, but for BERT's, and the number of its strings.
STRINGS = {
    **dict.fromkeys(("llama-spm", "llama-bpe", "deepseek-coder", "deepseek-llm", "phi-3", "qwen2", "gemma-4"), 46),
    **dict.fromkeys(("command-r", "falcon", "gpt-2", "mpt", "refact", "starcoder"), 46),
    "qwen35": 50,
}
BORDER = "\n__ggml_vocab_test__\n"
PARTS = [
    *[" "] * 8,
    *("  ", " " * 17, " " * 40, "\n", "\n", "\n\n", "\n" * 33, "\t", "\r\n", "\x0b", "\x1c", "\u200b", "\ufeff", "▁"),
    *("a", "the", "Hello", "WORLD", "camelCase", "'s", "'LL", "'", "é", "É", "e\u0301", "привет", "Мир", "\u017f"),
    *("中文", "かな", "한글", "हिन्दी", "ไทย", "ქართ", "\U0001d400\U0001d41b", "🙂", "👨\u200d👧"),
    *("1", "12", "12345", "٣٤", "½", "²", *".,/<>$`~_()|。“…\uff0c", "!?", "<s>", "</s>", "<0x41>"),
]
WIDE_SPACES = ["\xa0", "\u3000", "\u2003", "\x85"]
# We follow the sources, and the programs are older. They lack these names, or give them other rules.
TOO_NEW = {"mellum2", "minicpm5", "domyn-edge", "ufakzeka", "talkie", "glm4", "glm5", "pixtral"}
# And for these names they take no combining mark for a letter, or the tilde for no symbol.
CHANGED = {
    **dict.fromkeys(("tekken", "gpt-4o", "llama4", "kanana2", "minimax-m2"), ("e\u0301", "हिन्दी")),
    **dict.fromkeys(("deepseek-v3", "hunyuan-dense", "joyai-llm"), ("~",)),
}


def mixture(parts, count=4000):
    return "".join(random.Random(0).choices(parts, k=count))


@pytest.mark.parametrize("name", STRINGS)
def test_the_strings_of_a_vocabulary(name):
    file = llama_cpp.vocabulary(name)
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(BORDER).split(BORDER)
    expected = [list(map(int, line.split())) for line in file.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = xpu_ops.load_tokenizer(file)
    assert len(texts) == STRINGS[name] and tokenizer(texts, add_special_tokens=False)["input_ids"] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts

    markers = [token.content for token in tokenizer.added_tokens_decoder.values()]
    # After Phi-3's markers llama.cpp drops ASCII's white space alone, and the model's own tokenizer drops all.
    text = mixture([*PARTS, *markers[:6], *markers[-3:], *(WIDE_SPACES if name != "phi-3" else ())])
    text += "".join(f"a{blank * length}" for blank in " \t\n" for length in range(70))
    assert tokenizer.encode(text) == llama_cpp.tokenize(file, text)


@pytest.fixture(scope="module")
def merges():
    """Learnt without any split, so that they cross each border that a pre-tokenizer may draw."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    parts = PARTS + WIDE_SPACES
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=20000, initial_alphabet=ALPHABET, show_progress=False)
    learner.train_from_iterator([*parts * 200, *(left + right for left in parts for right in parts)], trainer)
    return [" ".join(pair) for pair in json.loads(learner.to_str())["model"]["merges"]]


@pytest.mark.parametrize(
    "name", [name for name, rules in WORD_RULES.items() if rules.is_byte_level and name not in TOO_NEW]
)
def test_each_pre_tokenizer(name, merges, tmp_path):
    settings = bpe(*merges, pre=name, more={"<|start|>": CONTROL, "unreached": NORMAL}, bos="<|start|>")
    file = write_settings(tmp_path / "m.gguf", settings)
    parts = [part for part in PARTS if part not in CHANGED.get(name, ())]
    text = mixture([*parts, *WIDE_SPACES, "<|start|>", "unreached"])
    assert xpu_ops.load_tokenizer(file).encode(text) == llama_cpp.tokenize(file, text)
