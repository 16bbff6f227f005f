"""From text to tokens and back."""

from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.server.families import byte_tokenizer
from xpu_ops.server.detokenizing import Detokenizer, StopStrings, TextStream
from xpu_ops.server.encoding import Encoder
from xpu_ops.server.templates import ChatTemplate


def sentencepiece():
    """As Llama 2's: a space starts the text and is taken off again, and what has no piece falls back to bytes."""
    decoders = tokenizers.decoders
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(steps))
    backend.add_special_tokens(["<s>", "</s>", tokenizers.AddedToken("<t>", lstrip=True, normalized=False)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


PIECES, BYTES = sentencepiece(), byte_tokenizer("", "</s>")


def streamed(tokenizer, tokens, prompt=()):
    stream = TextStream(Detokenizer(tokenizer), prompt)
    return "".join(map(stream.add, tokens)) + stream.flush()


@pytest.mark.parametrize("tokenizer", [PIECES, BYTES, transformers.ByT5Tokenizer()], ids=["pieces", "bytes", "python"])
@given(st.text("ab é日😀\n"))
def test_a_stream_gives_the_decoded_text(tokenizer, text):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert streamed(tokenizer, tokens) == tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def test_a_completion_keeps_the_space_that_it_starts_with():
    assert (streamed(PIECES, [6, 5], prompt=[1, 6]), streamed(PIECES, [6, 5])) == (" ab", "ab")


def test_a_broken_character_spoils_no_other():
    tokens = [7 + byte for byte in "é日".encode()]
    assert streamed(PIECES, tokens[:-1]).rstrip("\ufffd") == "é"
    assert streamed(PIECES, [*tokens[:-1], 4, 6]).replace("\ufffd", "") == "éa a"


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=3, max_size=3), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_however_it_is_split(chunks, stops):
    strings, text = StopStrings(stops), "".join(chunks)
    places = [text.index(stop) for stop in stops if stop in text]
    assert "".join(map(strings.add, chunks)) + strings.flush() == text[: min(places, default=None)]
    assert strings.has_stopped == bool(places)


@pytest.mark.parametrize("tokenizer", [PIECES, BYTES], ids=["pieces", "bytes"])
@given(st.lists(st.sampled_from(["<s>", "</s>", "<t>", " ", "a", " a", "é", "<"])).map("".join))
def test_a_text_in_parts_has_the_tokens_of_the_whole(tokenizer, text):
    assert Encoder(tokenizer, "<s></s><t>").encode(text)[0] == tokenizer.encode(text, add_special_tokens=False)


def test_a_second_turn_tokenizes_only_what_is_new():
    template = ChatTemplate(byte_tokenizer("{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}", "</s>"))
    messages = [SimpleNamespace(role=role, content=role * 9) for role in ("system", "user", "assistant", "user")]
    messages[-1].content = "new"
    template.prompt(list(map(vars, messages[:3])))
    kind = type(template.tokenizer)
    with mock.patch.object(kind, "__call__", autospec=True, side_effect=kind.__call__) as call:
        prompt = template.prompt(list(map(vars, messages)))
    assert [each.args[1] for each in call.call_args_list] == [["<s>new"]] and prompt.mark == len(prompt.ids) - 5
