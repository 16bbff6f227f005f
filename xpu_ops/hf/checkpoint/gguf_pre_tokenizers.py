"""How a BPE vocabulary splits text into words. A GGUF file holds only a name for it, in `tokenizer.ggml.pre`."""

import warnings
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class WordRules:
    patterns: tuple[str, ...]
    """Each splits the pieces that those before it left: a match is a piece, and so is the text between two."""
    takes_whole_words: bool = False
    """A word that is a token is that token, even if no merge leads to it."""
    adds_bos: bool = False
    """Unless the header says."""
    is_byte_level: bool = True
    """Tokens spell bytes in GPT-2's alphabet. Otherwise they are text, with U+2581 for a space."""


_SUFFIX = "(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_BREAKS = rf"\s*[\r\n]+|{_BLANKS}"
_DIGIT, _THREE_DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?{_NUMBER}|{_SIGNS}|{_BLANKS}"
# Digits in threes from the right, each with what follows it. Only a number's first group looks ahead to its end.
_FIRST_GROUP = "(?<![0-9]{3})(?=(?:[0-9]{3})+(?![0-9]))"
_THOUSANDS = f"(?:{_FIRST_GROUP}|(?<=[0-9]{{3}}))[0-9]{{3}}(?:(?![0-9])(?:(?!{_FIRST_GROUP}).)+)?"
_LINES = r"[^\n]+|\n+"
_CLAUSES = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
# The letters with a case, less those that DeepSeek's list of them leaves out.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f"
    r"\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]"
)


def _words(digits: str, letters: str = r"\p{L}+", signs: str = rf"{_SIGNS}[\r\n]*") -> str:
    """GPT-4's pattern, which most later ones vary."""
    return f"{_SUFFIX}|{_LEAD}{letters}|{digits}|{signs}|{_BREAKS}"


def _cased_words(digits: str, suffix: str = "") -> str:
    """GPT-4o's, where a capital starts a word. llama.cpp knows the case of ASCII letters alone."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}|{_SIGNS}[\r\n/]*|{_BREAKS}"


_LLAMA3 = WordRules((_words(_THREE_DIGITS),))
_QWEN2 = WordRules((_words(_DIGIT),))
_DEFAULT = WordRules((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}"))
_DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BREAKS
_GROUPS = {
    "default": _DEFAULT,
    "falcon": WordRules((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": WordRules((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": WordRules((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": replace(
        _LLAMA3, takes_whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _LLAMA3,
    "glm4 glm5": replace(_LLAMA3, takes_whole_words=True),
    "minicpm5": WordRules((_THREE_DIGITS, _words(_NUMBER)), takes_whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge": _QWEN2,
    "hunyuan solar-open grok-2 bailingmoe bailingmoe2 llada-moe": _QWEN2,
    "qwen35": WordRules((_words(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "seed-coder": WordRules((_words(_DIGIT, signs=_SIGNS),)),
    "ufakzeka": WordRules((_words(_DIGIT).removeprefix(f"{_SUFFIX}|"),)),
    "tekken pixtral": WordRules((_cased_words(_DIGIT),), takes_whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": WordRules((_cased_words(_THREE_DIGITS, f"{_SUFFIX}?"),)),
    "deepseek-llm": WordRules(
        (
            r"[\r\n]",
            rf"\s?{_CASED}+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
            r"\s+\z",
            _ASIAN,
            _NUMBER,
        )
    ),
    "deepseek-coder": WordRules((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": WordRules((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)),
    "poro-chat bloom gpt3-finnish": WordRules((_CLAUSES,)),
    "viking": WordRules((_CLAUSES, _DIGIT)),
    "superbpe": WordRules((_NUMBER, _THOUSANDS)),
    "gemma4 sarvam-moe domyn-small": WordRules((_LINES,), is_byte_level=False),
}
WORD_RULES = {name: rules for names, rules in _GROUPS.items() for name in names.split()}


def word_rules(name: str | None) -> WordRules:
    if name in WORD_RULES:
        return WORD_RULES[name]
    problem = f"the pre-tokenizer {name!r:.60} is unknown" if name else "the file names no pre-tokenizer"
    guess = "as Llama 3 does" if name else "as llama.cpp does by default"
    warnings.warn(
        f"xpu_ops: {problem} (tokenizer.ggml.pre). Text is split {guess}, which may make answers worse.", stacklevel=1
    )
    return _LLAMA3 if name else _DEFAULT
