"""The settings under the architecture's name in a GGUF header, each checked as it is read."""

import math
import re
import warnings
from typing import Any

from ...weights.formats.gguf_file import Header
from ...weights.formats.stored import CPU, BadCheckpoint, refusal

_REQUIRED: Any = object()

Options = dict[str, Any]

# Where an architecture does not read one of these, it has no effect on the text that llama.cpp generates either.
_IDLE = re.compile(
    r"""vocab_size | pooling_type | tensor_data_layout | n_deepstack_layers | deepstack_mapping | \w+_token_id
    | (vision|audio|mm|classifier|pooling)\..+
    | attention\.(layer_norm_epsilon|sliding_window|sliding_window_pattern)
    | expert_(shared_count|(shared_)?feed_forward_length|weights_norm)
    | rope\.(dimension_sections|section_order|freq_base_swa|scale_linear)
    | rope\.scaling\.(type|factor|finetuned|original_context_length|yarn_\w+)
    | ssm\.(conv_kernel|state_size|group_count|inner_size|time_step_rank)""",
    re.VERBOSE,
)
# The names that GGUF gives to what a model computes.
_OF_COMPUTATION = re.compile(
    r"(attention|rope|ssm|shortconv)\..+ | .*(expert|moe|scale|capping|clamp|activation|residual|norm|loop|_out).*",
    re.VERBOSE,
)
_TRUE_BY_DEFAULT = ("attention.causal", "attention.rope_pattern")
_ONE_BY_DEFAULT = ("scale", "factor", "group_count", "group_used_count", "num_loops", "gating_func")  # 1 is softmax


class GgufSettings:
    """It remembers which settings were read, so that `check_the_rest` knows the others."""

    def __init__(self, header: Header) -> None:
        self.header, self.prefix = header, header.settings["general.architecture"]
        self._read: set[str] = set()
        self.blocks = self.count("block_count")
        if self.blocks > len(header.tensors):
            raise self.refusal("block_count", f"{self.blocks} layers in {len(header.tensors)} tensors")
        # The last blocks may be a draft model, which predicts further tokens.
        self.layers = self.blocks - self.count("nextn_predict_layers", 0)
        if self.layers <= 0:
            raise self.refusal("nextn_predict_layers", f"expected fewer than all {self.blocks} blocks")
        self.width, self.heads = self.count("embedding_length"), self.count("attention.head_count")
        self.head_dim = self.count("attention.key_length", self.width // self.heads)
        self.expect("attention.value_length", self.head_dim)
        self.rotated = self.count("rope.dimension_count", self.head_dim)
        if self.rotated % 2 or not 0 < self.rotated <= self.head_dim:
            raise self.refusal("rope.dimension_count", f"cannot rotate {self.rotated} of a head of {self.head_dim}")

    def refusal(self, key: str, cause: str) -> BadCheckpoint:
        return refusal(f"{self.prefix}.{key}", cause)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self.header.settings.get(f"{self.prefix}.{key}", default)

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def number(self, key: str, default: Any = _REQUIRED, kinds: tuple[type, ...] = (int, float)) -> Any:
        """A positive one, which may be given for each layer. With a default, 0 stands for that."""
        value = self.get(key)
        if isinstance(value, list):
            value = self.same(key, self.by_layer(key))
        if value in (None, 0) and default is not _REQUIRED:
            return default
        if type(value) not in kinds or not 0 < value < math.inf:
            raise self.refusal(key, f"expected a positive {kinds[-1].__name__}, got {_brief(value)}")
        return float(value) if float in kinds else value

    def count(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.number(key, default, (int,))

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A count or a flag of each layer."""
        value = self.get(key, default)
        values = value[: self.layers] if isinstance(value, list) else [value] * self.layers
        if len(values) < self.layers or not all(isinstance(each, int) and each >= 0 for each in values):
            raise self.refusal(key, f"expected a count for each of {self.layers} layers, got {_brief(value)}")
        return values

    def same(self, key: str, values: list[int]) -> int:
        """The value of some layers, which the model has only one setting for."""
        if len(set(values)) != 1:
            raise self.refusal(key, f"expected one value for all layers of a kind, got {_brief(values)}")
        return values[0]

    def expect(self, key: str, only: object) -> None:
        if (value := self.get(key, only)) not in (only, [only] * self.blocks):
            raise self.refusal(key, f"only {only} is supported in this model, got {_brief(value)}")

    def has(self, *tensors: str) -> bool:
        """Whether any of these is in the file, by itself or in some layer."""
        places = ("", *(f"blk.{layer}." for layer in range(self.layers)))
        return any(place + tensor in self.header.tensors for tensor in tensors for place in places)

    def factors(self, tensor: str) -> list[float]:
        """One for each pair that is rotated."""
        place = self.header.tensors.get(tensor)
        if not place or place.shape != (self.rotated // 2,) or place.type.bits:
            raise refusal(tensor, f"expected {self.rotated // 2} floating-point factors")
        factors = place.stored().read(CPU).tolist()
        if not all(0 < factor < math.inf for factor in factors):
            raise refusal(tensor, "expected positive factors")
        return factors

    def check_the_rest(self) -> None:
        """Refuses a setting that nothing has read, if it would change the results. Warns where that is not known."""
        unknown = []
        for name, value in self.header.settings.items():
            key = name.removeprefix(f"{self.prefix}.")
            if ".hadamard." in name:
                raise refusal(name, "weights that need rotated activations are not supported")
            if key == name or key in self._read or _IDLE.fullmatch(key) or _is_default(key, value):
                continue
            if _OF_COMPUTATION.fullmatch(key):
                raise refusal(name, f"{_brief(value)} would change the results, and is not supported in this model")
            unknown.append(name)
        if unknown:
            warnings.warn(f"xpu_ops.load: these settings of the GGUF file are ignored: {unknown}", stacklevel=1)


def _is_default(key: str, value: object) -> bool:
    defaults = (1,) if key in _TRUE_BY_DEFAULT else (0, 1) if key.endswith(_ONE_BY_DEFAULT) else (0,)
    return all(each in defaults for each in (value if isinstance(value, list) else [value]))


def _brief(value: object) -> str:
    text = repr(value[:40] if isinstance(value, (list, str)) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."
