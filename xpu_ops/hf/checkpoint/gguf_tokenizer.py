"""A transformers tokenizer from a GGUF file's header, which gives the ids that llama.cpp gives."""

import re
from collections.abc import Mapping
from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ...weights.formats.stored import refusal
from .gguf_pre_tokenizers import word_rules
from .gguf_vocabulary import PREFIX, Vocabulary

FROM_GGUF = "built_from_gguf"  # a key that `save_pretrained` carries into tokenizer_config.json
_KINDS = ("llama", "gpt2", "gemma4")
_SPACE = "\u2581"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATE = "tokenizer.chat_template"
_SPARE_ROW = r"\A\[PAD\d+\]\z"
_LONGEST_TOKEN = 1024  # characters, of one that SentencePiece merges. Finding its merges is quadratic in them.

Merges = list[tuple[str, str]]


def build_tokenizer(settings: Mapping[str, Any], **options: Any) -> Any:
    """`options` are those of a transformers tokenizer, such as `padding_side`."""
    vocabulary = Vocabulary(settings)
    if vocabulary.kind not in _KINDS:
        raise refusal(f"{PREFIX}model", f"expected a tokenizer of {', '.join(_KINDS)}, got {vocabulary.kind!r:.60}")
    if not vocabulary.tokens:
        raise refusal(f"{PREFIX}tokens", "expected the tokenizer's tokens, got none")
    markers = vocabulary.markers()
    if vocabulary.kind == "llama":
        backend, model, adds_bos = _sentencepiece(vocabulary)
    else:
        backend, model, adds_bos = _bpe(vocabulary, markers)
    needed = vocabulary.id_of("bos") if adds_bos else None
    first = vocabulary.id_of("bos") if options.pop("add_bos_token", adds_bos) else None
    last = vocabulary.id_of("eos") if options.pop("add_eos_token", vocabulary.setting("add_eos_token", int)) else None

    # transformers copies the backend by way of JSON, which takes seconds for the merges. So those come afterwards.
    backend.model = models.BPE(vocabulary.ids, [])
    added = _added_tokens(vocabulary, markers, str(settings.get("general.name")))
    backend.add_tokens(list(added.values()))
    named = {key: number for key, role in _ROLES.items() if (number := vocabulary.id_of(role)) is not None}
    own = {
        FROM_GGUF: True,
        "chat_template": _chat_template(settings, None if needed is None else vocabulary.tokens[needed]),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **{key: added[number] for key, number in named.items() if number in added},
    }
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **own | options)
    tokenizer.backend_tokenizer.model = model
    # As an argument, a normal token would become a marker. A BOS that is never added may be the comma, by default.
    for key, number in ("bos_token", needed if first is None else first), ("eos_token", named.get("eos_token")):
        if number is not None and getattr(tokenizer, key) is None:
            setattr(tokenizer, key, vocabulary.tokens[number])
    # transformers 5 builds the frame anew from both flags, whenever one is set.
    tokenizer.add_bos_token, tokenizer.add_eos_token = first is not None, last is not None
    tokenizer.backend_tokenizer.post_processor = _framing(vocabulary, first, last)
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary) -> tuple[Tokenizer, models.BPE, bool]:
    """All but the model, the model, and whether a text starts with BOS."""
    backend, has_prefix = Tokenizer(models.BPE()), vocabulary.setting("add_space_prefix", int, True)
    # A normalizer sees each stretch between markers, so each gets the prefix.
    prefix = [normalizers.Prepend(_SPACE)] if has_prefix else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    backend.decoder = _text_decoder(has_prefix)
    unknown = vocabulary.id_of("unknown")
    model = models.BPE(
        vocabulary.ids,
        _merges_by_score(vocabulary),
        unk_token=None if unknown is None else vocabulary.tokens[unknown],
        byte_fallback=True,
    )
    return backend, model, vocabulary.setting("add_bos_token", int, True)


def _merges_by_score(vocabulary: Vocabulary) -> Merges:
    """SentencePiece joins the two neighbours that make the token with the best score, and the leftmost of equals.

    Equal scores are those of runs of spaces, where the leftmost pair is the one whose left part has grown longest.
    """
    ids, ranked = vocabulary.ids, []
    for token, score in zip(vocabulary.tokens, vocabulary.for_each_token("scores", 0.0, float, int), strict=True):
        if len(token) > _LONGEST_TOKEN:
            raise refusal(f"{PREFIX}tokens", f"expected at most {_LONGEST_TOKEN} characters in each, got {len(token)}")
        for cut in range(1, len(token)):
            if (left := token[:cut]) in ids and (right := token[cut:]) in ids:
                ranked.append((-score, -cut, left, right))
    ranked.sort()
    return [(left, right) for _, _, left, right in ranked]


def _bpe(vocabulary: Vocabulary, markers: Mapping[int, bool]) -> tuple[Tokenizer, models.BPE, bool]:
    """All but the model, the model, and whether a text starts with BOS."""
    name = "gemma4" if vocabulary.kind == "gemma4" else vocabulary.setting("pre", str)
    backend, rules = Tokenizer(models.BPE()), word_rules(name)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    if rules.is_byte_level:
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        # A byte without a token is dropped, but its neighbours must not merge.
        missing = "|".join(re.escape(byte) for byte in sorted(spelling.alphabet()) if byte not in vocabulary.ids)
        gaps = [pre_tokenizers.Split(Regex(missing), "removed")] if missing else []
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling, *gaps])
        backend.decoder = _byte_decoder([vocabulary.tokens[number] for number in markers], spelling)
    else:
        has_prefix = vocabulary.setting("metaspace.prepend_scheme", str) == "first"
        spaces = pre_tokenizers.Metaspace(_SPACE, "first" if has_prefix else "never", split=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([spaces, *splits])
        backend.decoder = _text_decoder(has_prefix)
    model = models.BPE(
        vocabulary.ids,
        _listed_merges(vocabulary),
        byte_fallback=not rules.is_byte_level,
        ignore_merges=rules.takes_whole_words,
    )
    # Early Gemma 4 files say that it needs no BOS, and it does.
    return backend, model, name == "gemma4" or vocabulary.setting("add_bos_token", int, rules.adds_bos)


def _listed_merges(vocabulary: Vocabulary) -> Merges:
    """Less those that repeat, or that involve a missing token: llama.cpp takes a file with either."""
    if vocabulary.setting("merges", list) is None:
        raise refusal(f"{PREFIX}merges", "expected the merges of a BPE tokenizer, got none")
    ids, merges = vocabulary.ids, []
    for merge in dict.fromkeys(vocabulary.array("merges", str)):
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut > 0 and left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _text_decoder(has_prefix: bool) -> Any:
    steps = [decoders.Replace(Regex(_SPARE_ROW), ""), decoders.Replace(_SPACE, " "), decoders.ByteFallback()]
    return decoders.Sequence([*steps, decoders.Fuse(), *([decoders.Strip(" ", 1, 0)] if has_prefix else [])])


def _byte_decoder(markers: list[str], spelling: pre_tokenizers.ByteLevel) -> Any:
    """Markers are plain text, but one whose letters are all in the alphabet of bytes would be read as bytes."""
    alphabet = set(spelling.alphabet())
    steps = [decoders.Replace(Regex(_SPARE_ROW), "")]
    for marker in markers:
        if not marker.isascii() and alphabet.issuperset(marker):
            steps.append(decoders.Replace(Regex(rf"\A{re.escape(marker)}\z"), spelling.pre_tokenize_str(marker)[0][0]))
    return decoders.Sequence([*steps, decoders.ByteLevel()])


def _framing(vocabulary: Vocabulary, first: int | None, last: int | None) -> Any:
    """Puts those tokens around each text."""
    ends = {name: number for name, number in (("bos", first), ("eos", last)) if number is not None}

    def frame(text: str, index: int) -> list[str]:
        return [f"{name}:{index}" for name in ("bos", text, "eos") if name in ends or name == text]

    tokens = [{"id": name, "ids": [number], "tokens": [vocabulary.tokens[number]]} for name, number in ends.items()]
    return processors.TemplateProcessing(frame("$A", 0), frame("$A", 0) + frame("$B", 1), tokens)


def _added_tokens(vocabulary: Vocabulary, markers: Mapping[int, bool], model_name: str) -> dict[int, AddedToken]:
    # Phi-3's markers take the white space after them. No setting says so, and llama.cpp too goes by the name.
    is_phi3 = re.search("phi-?3", model_name.lower()) is not None
    added = {}
    for number, is_hidden in markers.items():
        token = vocabulary.tokens[number]
        strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        added[number] = AddedToken(token, special=is_hidden, normalized=False, rstrip=strips)
    return added


def _chat_template(settings: Mapping[str, Any], bos: str | None) -> str | dict[str, str] | None:
    """llama.cpp puts BOS before a chat itself, and so some publishers take it out of their templates."""
    templates = {}
    for key, template in settings.items():
        if (found := re.fullmatch(rf"{re.escape(_TEMPLATE)}(?:\.(\w+))?", key)) and isinstance(template, str):
            lacks_bos = template and bos and bos not in template and "bos_token" not in template
            templates[found[1] or "default"] = "{{ bos_token }}" + template if lacks_bos else template
    return templates if "default" in templates and len(templates) > 1 else templates.get("default")
