"""A GGUF file's tokens, and the roles that llama.cpp gives them: by their types, by their ids, and by their text."""

import enum
from collections.abc import Mapping
from typing import Any

from ...weights.formats.stored import refusal

PREFIX = "tokenizer.ggml."


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


# The ids that a kind of vocabulary has where the header names none inside the table.
_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
# Many files name only one of the tokens that end an answer, or give the others a normal type.
_ENDS = frozenset(
    (
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>"),
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "<|im_end|>", "<|ifm|im_end|>", "<|end|>"),
        *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "[e~["),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
    )
)
# The markers for filling in code, which are found by their text where the header gives no id.
_INFILL = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<\uff5cfim▁begin\uff5c>"),
        *("<PRE>", "▁<PRE>", "<|code_prefix|>", "<|prefix|>"),
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<\uff5cfim▁hole\uff5c>"),
        *("<SUF>", "▁<SUF>", "<|code_suffix|>", "<|suffix|>"),
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<\uff5cfim▁end\uff5c>"),
        *("<MID>", "▁<MID>", "<|code_middle|>", "<|middle|>"),
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_OLDER_ROLES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class Vocabulary:
    """`tokens` are distinct and not empty. A file without a tokenizer has none, and may still name ids."""

    def __init__(self, settings: Mapping[str, Any], rows: int | None = None) -> None:
        """`rows` is the size of the embedding table, which no id may pass. The default is the number of tokens."""
        self._settings = settings
        self.kind: str | None = self.setting("model", str)
        self.tokens: list[str] = self.array("tokens", str)
        self.rows = len(self.tokens) if rows is None else rows
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        if len(self.ids) < len(self.tokens) or "" in self.ids:
            self._replace_repeats()

    def setting(self, key: str, kind: type, default: Any = None) -> Any:
        if (value := self._settings.get(PREFIX + key)) is not None and not isinstance(value, kind):
            raise refusal(PREFIX + key, f"expected a {kind.__name__}, got the {type(value).__name__} {value!r:.60}")
        return default if value is None else value

    def array(self, key: str, *kinds: type) -> list[Any]:
        """Empty if the header lacks it."""
        values = self.setting(key, list, [])
        if values and not isinstance(values[0], kinds):  # the items of an array have one type
            raise refusal(PREFIX + key, f"expected items of {kinds[0].__name__}, got {values[0]!r:.60}")
        return values

    def for_each_token(self, key: str, default: float, *kinds: type) -> list[Any]:
        values = self.array(key, *kinds) or [default] * len(self.tokens)
        if len(values) < len(self.tokens):
            raise refusal(PREFIX + key, f"expected one for each of {len(self.tokens)} tokens, got {len(values)}")
        return values[: len(self.tokens)]

    def id_of(self, role: str) -> int | None:
        """Of the token for `bos`, `eos`, `padding` and so on."""
        named = (self._settings.get(f"{PREFIX}{name}_token_id") for name in (role, _OLDER_ROLES.get(role, role)))
        found = (self.ids.get(token) for token in _INFILL.get(role, ()))
        candidates = (*named, *found, self._default_id(role))
        return next((number for number in candidates if type(number) is int and 0 <= number < self.rows), None)

    def ends(self) -> list[int]:
        """The tokens that end an answer, with EOS first."""
        named = (number for role in _ENDING_ROLES if (number := self.id_of(role)) is not None)
        known = sorted(self.ids[token] for token in self._known_ends())
        return [number for number in dict.fromkeys([*named, *known]) if number < self.rows]

    def markers(self) -> dict[int, bool]:
        """The tokens that are cut out of a text before the rest is split, and whether an answer hides each."""
        hidden = {TokenType.UNKNOWN: True, TokenType.CONTROL: True, TokenType.USER_DEFINED: False}
        types = self.for_each_token("token_type", TokenType.NORMAL, int)
        markers = {number: hidden[kind] for number, kind in enumerate(types) if kind in hidden}
        known = self._known_ends()
        for role, tokens in _INFILL.items():
            if (number := self.id_of(role)) is not None and self.tokens[number] in tokens:
                known.add(self.tokens[number])
        markers |= {self.ids[token]: True for token in known}
        markers |= {number: True for number in self.ends() if number in markers}
        return dict(sorted(markers.items()))

    def _known_ends(self) -> set[str]:
        ends = {token for token in _ENDS if token in self.ids}
        if ends & {"<|call|>", "<|calls|>"} and ends & {"<|return|>", "<|flush|>"}:
            ends.discard("<|end|>")  # in gpt-oss it ends the reasoning, and the answer follows
        if "<|tool_response>" in ends:
            ends.discard("</s>")  # in Gemma 4 it is HTML
        return ends

    def _default_id(self, role: str) -> int | None:
        number = _DEFAULT_IDS.get(self.kind or "", {}).get(role)
        if role == "eos" and self.kind == "gpt2":  # in most such vocabularies the default is the comma
            return number if self.array("token_type", int)[number:][:1] == [TokenType.CONTROL] else None
        return number

    def _replace_repeats(self) -> None:
        """With the text that the converter gives to the table's spare rows."""
        self.ids = {}
        for number, token in enumerate(self.tokens):
            while not token or token in self.ids:
                token = f"[PAD{number}]" if not token.startswith(f"[PAD{number}") else f"{token[:-1]}0]"
            self.ids[token] = number
        self.tokens = list(self.ids)
