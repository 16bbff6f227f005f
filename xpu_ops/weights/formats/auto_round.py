"""AutoRound, which packs its integers as GPTQ or AWQ does."""

from collections.abc import Mapping
from typing import Any

from . import awq, gptq
from .stored import Checkpoint, refusal

_GPTQ_VERSIONS = {"auto_gptq": 1, "gptq": 1, "auto": 1, "auto_round": 2, "gptqmodel": 2}


def convert(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    for own in (settings, *(settings.get("extra_config") or {}).values()):
        if (own.get("bits") or 4) < 16 and "int" not in (kind := own.get("data_type") or "int").split("_"):
            raise refusal("quantization_config", f"expected AutoRound's data_type int, got {kind!r}")
        if (bits := own.get("act_bits") or 16) < 16:
            raise refusal("quantization_config", f"activations of {bits} bits are not supported")
    for key in ("rotation_config", "spinquant_config", "hadamard_config"):
        if settings.get(key):
            raise refusal("quantization_config", f"{key} is not supported")
    packing = settings.get("packing_format") or settings.get("backend") or "auto"
    # Early releases name a kernel too, as in "auto_round:gptq:exllamav2".
    kind = packing.removeprefix("auto_round:").partition(":")[0]
    if kind in ("auto_awq", "awq"):
        awq.convert_layers(checkpoint, settings)
    elif kind in _GPTQ_VERSIONS:
        gptq.convert_layers(checkpoint, settings, _GPTQ_VERSIONS[kind])
    else:
        raise refusal("quantization_config", f"AutoRound's packing_format {packing!r} is not supported")
