"""Each family's newest real chat template, on a tokenizer of bytes that has the family's own tokens."""

import functools
import importlib.util
import re
from pathlib import Path

import pytest
import tokenizers
import transformers

from tests.weights import llama_cpp

_CHATML = "<|im_end|> <|im_start|>"
_QWEN = _CHATML, "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_MISTRAL = "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]", ""
_GRANITE = "<|end_of_text|> <|start_of_role|> <|end_of_role|>"
# The stem of a template in TRL, or a file of llama.cpp's; the special tokens, of which the first ends a turn; and the
# other added tokens.
FAMILIES = {
    "qwen3": ("qwen3", *_QWEN),
    "qwen3.5": ("qwen3_5_think", *_QWEN),
    "qwen3.8": ("qwen3_8", *_QWEN),
    "llama3": ("llama3_2", "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>", ""),
    "mistral": ("mistral_large_4", *_MISTRAL),
    "mistral-small": ("Mistral-Small-3.2-24B-Instruct-2506.jinja", *_MISTRAL),
    "mistral-nemo": ("mistral_nemo", *_MISTRAL),
    "gemma4": ("gemma4", '<turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|>', ""),
    "granite3": ("ibm-granite-granite-3.3-2B-Instruct.jinja", f"{_GRANITE} <|tool_call|>", ""),
    "granite4": ("ibm-granite-granite-4.1.jinja", _GRANITE, "<tool_call> </tool_call>"),
    "smollm3": ("smollm3", *_QWEN),
    "smollm3-gguf": ("HuggingFaceTB-SmolLM3-3B.jinja", _CHATML, ""),
    "gpt-oss": ("gptoss", "<|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>", ""),
}
needs_parser = pytest.mark.skipif(
    not hasattr(transformers.PreTrainedTokenizerBase, "get_response_parser"), reason="needs a newer transformers"
)


def template_of(family):
    name = FAMILIES[family][0]
    if name.endswith(".jinja"):
        return (llama_cpp.sources() / "models" / "templates" / name).read_text(encoding="utf-8")
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs TRL's templates")
    paths = (Path(trl.origin).parent / "chat_templates").glob("*.jinja")
    versions = {int(m[1] or 1): path for path in paths if (m := re.fullmatch(rf"{name}(?:_v(\d+))?", path.stem))}
    return versions[max(versions)].read_text(encoding="utf-8")


def byte_tokenizer(template, special, others=""):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*special.split(), "<s>"])
    backend.add_tokens(others.split())
    tokens = {"eos_token": special.split()[0], "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokens)


@functools.cache
def tokenizer_of(family):
    return byte_tokenizer(template_of(family), *FAMILIES[family][1:])
