"""What a GGUF file says about generating."""

from typing import Any

from ...weights.formats.gguf_file import Header

# Many files name only one of the tokens that end a reply.
_ENDS_OF_TURN = frozenset(("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"))


def generation_settings(header: Header) -> dict[str, Any]:
    """The arguments of a `GenerationConfig`."""
    return token_ids(header)


def token_ids(header: Header) -> dict[str, Any]:
    table = header.tensors["token_embd.weight"]

    def named(kind: str) -> int | None:
        number = header.settings.get(f"tokenizer.ggml.{kind}_token_id")
        return number if type(number) is int and 0 <= number < table.shape[0] else None

    tokens = header.settings.get("tokenizer.ggml.tokens")
    known = [
        number for number, token in enumerate(tokens if isinstance(tokens, list) else ()) if token in _ENDS_OF_TURN
    ]
    ends = [number for number in dict.fromkeys([*map(named, ("eos", "eot", "eom")), *known]) if number is not None]
    return {
        "bos_token_id": named("bos"),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": named("padding"),
    }
