"""A made-up tokenizer for a random model: byte-level BPE, with word pieces of up to 12 letters."""

import itertools
import random
import string
from typing import Any

_SPECIAL = ("<|im_start|>", "<|im_end|>")
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant"
    "{{ '\\n' }}"
)
_SPACE, _LONGEST = "\u0120", 12  # as byte-level BPE writes a space


def random_tokenizer(size: int) -> Any:
    """Every pair of punctuation marks is a token, as many are in real vocabularies: those cost a grammar most."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    chance, letters = random.Random(0), string.ascii_lowercase
    pieces, merges = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet())), []
    stems, endings = [_SPACE] * 100 + list(string.ascii_letters), list(letters)
    pairs = itertools.chain(itertools.product(string.punctuation, repeat=2), itertools.product(letters, repeat=2))
    while len(pieces) < size - len(_SPECIAL):
        stem, ending = next(pairs, None) or (chance.choice(stems), chance.choice(endings))
        if (piece := stem + ending) not in pieces and len(piece) <= _LONGEST:
            pieces[piece] = None
            merges.append((stem, ending))
            if ending.isalpha() and stem not in string.punctuation:
                (endings if piece.islower() and piece[0] != _SPACE and len(piece) == 2 else stems).append(piece)
    backend = Tokenizer(models.BPE(dict(zip(pieces, itertools.count())), merges, ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(_SPECIAL))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_SPECIAL[1], chat_template=_TEMPLATE)


def words_of(tokenizer: Any, count: int) -> dict[str, int]:
    """Words that are one token each, with their leading space."""
    numbers = random.Random(0).sample(range(len(tokenizer)), min(16 * count, len(tokenizer)))
    texts = zip(tokenizer.batch_decode([[number] for number in numbers]), numbers, strict=True)
    words = {text: number for text, number in texts if text[:1] == " " and text[1:].isalpha() and text.isascii()}
    return dict(itertools.islice(words.items(), count))
