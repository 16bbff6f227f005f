"""What a model needs and what a device has. Linux and Intel's driver promise more than they have, and Battlemage is
reported to lose the device when its memory runs out, so a failed allocation cannot be waited for."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..hf.checkpoint.matrices import MatrixParameter, find_matrices
from ..runtime import gpu_driver
from ..weights.formats import mxfp4

_MARGIN = 256 << 20  # bytes that the driver needs for itself
_FOR_PROMPTS = (768 << 20, 8 << 30)  # the least and the most bytes that stay free for them
# A target as `save_pretrained` writes it for experts: a pattern of their modules, an expert's number and its layers.
_OWN_EXPERTS = re.compile(r"re:\^(.*)\\\.\\d\+\\\.\([\w|]+\)\$")

BitsOf = Callable[[MatrixParameter], float | None]  # a weight's bits with its share of the scales; None for floats


def weight_bytes(empty_model: Any, dtype: torch.dtype, bits_of: BitsOf) -> int:
    matrices = find_matrices(empty_model)
    vectors = sum(x.numel() for x in empty_model.parameters()) - sum(m.parameter.numel() for m in matrices)
    bits = sum(m.parameter.numel() * (bits_of(m) or 8 * dtype.itemsize) for m in matrices)
    return int(bits / 8) + vectors * dtype.itemsize


def stored_bits(settings: Mapping[str, Any]) -> BitsOf:
    """For the `quantization_config` of a format that `load` reads."""

    def of_scheme(bits: int, group_size: int | None, is_symmetric: bool) -> float:
        return bits + ((16 if is_symmetric else 32) / group_size if group_size and group_size > 0 else 0)

    def bits_of(matrix: MatrixParameter) -> float | None:
        name, is_plain_linear = next(iter(matrix.owners)), not (matrix.is_table or matrix.exemption or matrix.obstacle)
        if settings.get("quant_method") == "mxfp4":
            return mxfp4.LAYOUT.bits_per_weight if matrix.is_stack else None
        if "config_groups" not in settings:
            is_quantized = is_plain_linear or (settings.get("lm_head") and name.endswith("lm_head"))
            is_symmetric = settings.get("sym", settings.get("quant_method") != "awq")
            return (
                of_scheme(settings.get("bits", 4), settings.get("group_size"), is_symmetric) if is_quantized else None
            )
        for group in settings["config_groups"].values():
            targets, scheme = group.get("targets") or (), group.get("weights") or {}
            patterns = [found[1] for found in map(_OWN_EXPERTS.fullmatch, targets) if found]
            is_named = name in targets or (is_plain_linear and any(re.fullmatch(x, name) for x in patterns))
            is_general = not patterns and any(target == "Linear" or target.startswith("re:") for target in targets)
            if is_named or (is_general and is_plain_linear and name not in (settings.get("ignore") or ())):
                return of_scheme(scheme.get("num_bits", 8), scheme.get("group_size"), scheme.get("symmetric", True))
        return None

    return bits_of


def cache_bytes(config: Any, dtype: torch.dtype, tokens: int) -> int:
    """Of the KV cache, for one sequence. A layer with a recurrent state counts as nothing."""
    text = config.get_text_config()
    stated = text.to_dict()

    def setting(name: str) -> Any:
        return stated.get(text.attribute_map.get(name, name)) or stated.get(name)

    heads, layers = setting("num_attention_heads"), setting("num_hidden_layers")
    if not (heads and layers):
        return 0
    kv_heads = 1 if setting("multi_query") else setting("num_key_value_heads") or heads
    width = 2 * kv_heads * (setting("head_dim") or setting("hidden_size") // heads)
    kinds = [kind for kind in setting("layer_types") or [""] * layers if not re.search("linear|conv|mamba|mlp", kind)]
    kept = sum(min(tokens, setting("sliding_window") or tokens) if "sliding" in kind else tokens for kind in kinds)
    return int((setting("kv_lora_rank") or width) * kept * dtype.itemsize)


def room(device: torch.device) -> int:
    """What a GPU has left, or all of the host's memory, which can also swap."""
    free = free_bytes(device)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if free is None else free


def free_bytes(device: torch.device) -> int | None:
    """What a GPU has left, or None on `cpu`."""
    if device.type == "cpu":
        return None
    module = torch.get_device_module(device)
    module.empty_cache()
    properties = module.get_device_properties(device)
    try:
        free = module.mem_get_info(device)[0]
    except RuntimeError:  # not every Intel GPU's driver tells
        free = properties.total_memory - module.memory_reserved(device)
    if device.type == "xpu" and getattr(properties, "is_integrated_gpu", not gpu_driver.has_card()):
        free = min(free, _host_available())
    return int(free)


def for_states(device: torch.device) -> int:
    """What the engine may take for good. The rest is for reading prompts, and on `cpu` for other programs."""
    if (free := free_bytes(device)) is None:
        return _host_available() // 2
    return free - min(max(free // 5, _FOR_PROMPTS[0]), _FOR_PROMPTS[1], free // 2)


def limit_to_free(device: torch.device) -> None:
    """Makes torch raise before an Intel GPU's memory runs out, where this torch can."""
    if device.type == "xpu" and hasattr(torch.xpu, "set_per_process_memory_fraction"):
        usable = room(device) + torch.xpu.memory_reserved(device) - _MARGIN
        fraction = usable / torch.xpu.get_device_properties(device).total_memory
        torch.xpu.set_per_process_memory_fraction(min(max(fraction, 0.0), 1.0), device)


def _host_available() -> int:
    return 1024 * int(re.findall(r"^MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)[0])
