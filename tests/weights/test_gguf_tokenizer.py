"""The tokenizer of a GGUF file, on small vocabularies. test_llama_cpp_tokens.py compares it with llama.cpp."""

import copy
import pickle

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import xpu_ops
from tests.weights.vocabularies import (
    BYTES,
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    bpe,
    sentencepiece,
    settings_of,
    write_settings,
)
from xpu_ops.hf.checkpoint.gguf_pre_tokenizers import WORD_RULES
from xpu_ops.hf.checkpoint.gguf_tokenizer import build_tokenizer

USER, BEGIN = "<\uff5cUser\uff5c>", "<\uff5cbegin▁of▁sentence\uff5c>"
CHAT = [{"role": "user", "content": "a"}]
GEMMA4 = settings_of(
    "gemma4",
    {"<bos>": CONTROL, "<turn|>": NORMAL, "<|tool_response>": USER_DEFINED, "</s>": NORMAL}
    | BYTES
    | dict.fromkeys(["▁", "a", "\n", "▁a", "a▁a", "\n\n", "a\n"], NORMAL),
    merges=["a \n", "▁ a", "a ▁a", "\n \n"],
    bos="<bos>",
    add_bos_token=False,
)
KINDS = {
    "bpe": bpe("Ġ a", pre="llama-bpe", more={BEGIN: CONTROL, "<think>": USER_DEFINED}, bos=BEGIN),
    "sentencepiece": sentencepiece("▁a", more={"<|end|>": CONTROL}, eos="<|end|>") | {"general.name": "Phi-3"},
    "gemma4": GEMMA4,
}


def pieces(settings, text):
    tokenizer = build_tokenizer(settings)
    return [settings["tokenizer.ggml.tokens"][number] for number in tokenizer(text)["input_ids"]]


def test_control_tokens_outside_the_byte_alphabet_have_one_id_each():
    settings = bpe(pre="deepseek-llm", more={BEGIN: CONTROL, USER: CONTROL}, bos=BEGIN, add_bos_token=True)
    assert pieces(settings, f"{USER}a") == [BEGIN, USER, "a"]
    assert len(build_tokenizer(settings)) == 258


@pytest.mark.parametrize(
    ("pre", "text", "expected"),
    [
        ("smollm", "a\n\n1", ["a", "ĊĊ", "1"]),
        ("gpt-2", "a\n\n1", ["a", "Ċ", "Ċ", "1"]),
        ("qwen2", "1111", ["1"] * 4),
        ("dbrx", "1111", ["11", "1", "1"]),
        ("gpt-2", "1111", ["11", "11"]),
        ("superbpe", "1111111", ["1", "11", "1", "11", "1"]),
        ("qwen2", "aA", ["aA"]),
        ("gpt-4o", "aA", ["a", "A"]),
        ("qwen2", "a\u0301", ["a", "Ì", "ģ"]),
        ("qwen35", "a\u0301", ["aÌ", "ģ"]),
    ],
)
def test_the_pre_tokenizer_is_the_one_named(pre, text, expected):
    assert pieces(bpe("Ċ Ċ", "1 1", "a A", "a Ì", pre=pre), text) == expected


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", ["abc"]), ("dbrx", ["ab", "c"])])
def test_a_word_that_no_merge_reaches(pre, expected):
    assert pieces(bpe("a b", pre=pre, more={"abc": NORMAL}, add_bos_token=False), "abc") == expected


@pytest.mark.parametrize(("pre", "message"), [("novel", "pre-tokenizer 'novel' is unknown"), (None, "names no pre-")])
def test_an_unknown_pre_tokenizer_warns(pre, message):
    with pytest.warns(UserWarning, match=message):
        assert pieces(bpe("Ġ a", pre=pre), "a a") == ["a", "Ġa"]


@pytest.mark.parametrize(("name", "gap"), [("Phi 3 Mini", ["▁", "<0x0A>"]), ("Phi3", ["▁"])])
def test_phi3s_markers_take_the_white_space_after_them(name, gap):
    settings = sentencepiece("OK", more={"<|user|>": CONTROL, "<|end|>": CONTROL}, eos="<|end|>")
    expected = ["<s>", "<|user|>", *gap, "OK", "<|end|>", *(gap if len(gap) > 1 else [])]
    assert pieces(settings | {"general.name": name}, "<|user|>\nOK<|end|>\n") == expected


def test_sentencepiece_puts_a_space_at_the_start_and_after_each_marker():
    settings = sentencepiece("▁a", add_bos_token=False)
    assert [pieces(settings, text) for text in (" a", "<s>a", "")] == [["▁", "▁a"], ["<s>", "▁a"], []]
    assert pieces(sentencepiece("▁a", add_space_prefix=False, add_eos_token=True), "a") == ["<s>", "a", "</s>"]


def test_sentencepiece_merges_by_score_and_then_from_the_left():
    assert pieces(sentencepiece("ab", "▁a"), "abé")[1:] == ["▁", "ab", "<0xC3>", "<0xA9>"]
    assert pieces(sentencepiece("▁a", "ab"), "ab")[1:] == ["▁a", "b"]
    assert pieces(sentencepiece("▁▁", "▁▁▁", scores=None), " " * 4)[1:] == ["▁▁▁", "▁▁"]


def test_gemma4_merges_across_spaces_but_not_lines_and_always_has_bos():
    assert pieces(GEMMA4, "a a\n\né<turn|>") == ["<bos>", "a▁a", "\n\n", "<0xC3>", "<0xA9>", "<turn|>"]
    assert pieces(GEMMA4, "</s>")[1] == "<0x3C>"


def test_an_answer_shows_user_defined_tokens_and_hides_control_ones_and_spare_rows():
    more = {"<think>": USER_DEFINED, "<é>": USER_DEFINED, "<|im_start|>": CONTROL, "[PAD259]": UNUSED}
    tokenizer = build_tokenizer(bpe(more=more))
    assert tokenizer.encode("<|im_start|><think><é>") == [258, 256, 257]
    assert tokenizer.decode([258, 256, 259, 257], skip_special_tokens=True) == "<think><é>"


def test_an_end_of_turn_is_hidden_whatever_its_type_and_indentation_stays():
    tokenizer = build_tokenizer(sentencepiece(more={"<end_of_turn>": USER_DEFINED}, add_space_prefix=False))
    assert tokenizer.decode(tokenizer.encode("  a , b .<end_of_turn>"), skip_special_tokens=True) == "  a , b ."


@pytest.mark.parametrize(
    "settings",
    [*KINDS.values(), *(bpe(pre=name) for name in {v: k for k, v in WORD_RULES.items() if v.is_byte_level}.values())],
    ids=lambda settings: settings.get("tokenizer.ggml.pre", settings["tokenizer.ggml.model"]),
)
def test_text_comes_back_whole(settings):
    tokenizer = build_tokenizer(settings)

    @given(st.text(st.characters(codec="utf-8", exclude_characters="▁") | st.sampled_from(" \na1'.")))
    def check(text):
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text

    check()


def test_ids_outside_the_table_give_way_to_the_defaults():
    outside = {f"tokenizer.ggml.{role}_token_id": 2**32 - 1 for role in ("bos", "eos", "padding", "unknown")}
    tokenizer = build_tokenizer(sentencepiece() | outside)
    assert tokenizer.special_tokens_map == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    assert build_tokenizer(bpe() | outside).special_tokens_map == {}


def test_a_role_makes_no_marker_of_a_normal_token():
    settings = bpe(", ,", bos=",", padding=",", eos=",")
    assert pieces(settings, ",,") == [",,"] and build_tokenizer(settings).eos_token_id == 11


def test_oddities_of_a_vocabulary_move_no_id():
    tokens = ["a", "", "a", "[PAD2]", "b", "ab"]
    merges = ["a b", "a b", "b a", "a c", "whole", ""]
    tokenizer = build_tokenizer(settings_of("gpt2", {}, tokens=tokens, pre="qwen2", merges=merges))
    assert len(tokenizer) == 6 and tokenizer.encode("abacb") == [5, 0, 4]  # c has no token, and keeps a from b


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "rwkv"}, "model: expected a tokenizer of llama, gpt2, gemma4, got 'rwkv'"),
        ({"model": None}, "model: .* got None"),
        ({"tokens": None}, "tokens: expected the tokenizer's tokens, got none"),
        ({"tokens": [1, 2]}, "tokens: expected items of str, got 1"),
        ({"tokens": ["a" * 1025]}, "tokens: expected at most 1024 characters in each, got 1025"),
        ({"scores": [0.0]}, "scores: expected one for each of 264 tokens, got 1"),
        ({"token_type": "normal"}, "token_type: expected a list, got the str 'normal'"),
        ({"model": "gemma4"}, "merges: expected the merges of a BPE tokenizer, got none"),
    ],
)
def test_a_damaged_vocabulary_is_named(change, cause):
    with pytest.raises(ValueError, match=rf"tokenizer\.ggml\.{cause}"):
        build_tokenizer(sentencepiece() | {f"tokenizer.ggml.{key}": value for key, value in change.items()})


@pytest.mark.parametrize("start", ["{{ bos_token }}", "<s>", ""])
def test_a_chat_starts_with_one_bos(start):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content + eos_token }}"}
    tokenizer = build_tokenizer(sentencepiece() | template)
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "<s>a</s>"
    plain = build_tokenizer(sentencepiece(add_bos_token=False) | template)
    assert plain.chat_template == template["tokenizer.chat_template"]


def test_named_templates():
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = build_tokenizer(bpe() | templates | {"tokenizer.chat_template.../up": "x"})
    assert tokenizer.chat_template == {"default": "plain", "tool_use": "tools"}
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "plain"


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_saved_pickled_and_copied_whole(kind, tmp_path):
    path = write_settings(tmp_path / "m.gguf", KINDS[kind] | {"tokenizer.chat_template": "{{ messages[0].content }}"})
    tokenizer = xpu_ops.load_tokenizer(path, padding_side="left", bits=4)
    assert isinstance(tokenizer, transformers.PreTrainedTokenizerFast) and tokenizer.padding_side == "left"
    tokenizer.save_pretrained(tmp_path / "alone")
    tokenizer.save_pretrained(tmp_path / "beside")
    (transformers.Qwen2Config if kind == "bpe" else transformers.LlamaConfig)().save_pretrained(tmp_path / "beside")

    def behaviour(own):
        encoded = own(f" a a,1<think>{BEGIN}<|end|>\n é\n\n<turn|>e\u0301")
        texts = [own.decode(encoded["input_ids"], skip_special_tokens=skips) for skips in (False, True)]
        return dict(encoded), texts, own.apply_chat_template(CHAT, tokenize=False), own.eos_token_id, len(own)

    assert behaviour(tokenizer)[0].keys() == {"input_ids", "attention_mask"}
    for again in (
        pickle.loads(pickle.dumps(tokenizer)),
        copy.deepcopy(tokenizer),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "alone"),
        xpu_ops.load_tokenizer(tmp_path / "alone"),
        xpu_ops.load_tokenizer(tmp_path / "beside"),
    ):
        assert behaviour(again) == behaviour(tokenizer)


def test_a_caller_chooses_each_end_of_a_text():
    settings = sentencepiece("▁a")
    tokenizer = build_tokenizer(settings)
    bos, word = tokenizer.encode("a")
    assert (bos, tokenizer.add_bos_token, tokenizer.add_eos_token) == (1, True, False)
    assert build_tokenizer(settings, add_eos_token=True).encode("a") == [1, word, 2]
    assert build_tokenizer(settings, add_bos_token=False).encode("a") == [word]
    if not transformers.__version__.startswith("4."):
        tokenizer.add_eos_token = True
        assert tokenizer.encode("a") == [1, word, 2]
