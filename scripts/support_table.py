"""Patch a tiny model of every causal-LM type that has rotary code, check it against stock, and write docs/models.md.

Exits with 1 if a patched model is wrong, or if fewer than 90% of the models get RoPE.
"""

import argparse
import re
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.decode.compare import assert_planned, padded  # noqa: E402
from tests.hf.compare import TOLERANCE, kernels_only, mismatches, observe, patched_copy  # noqa: E402
from tests.hf.layer_kinds import missing_kinds, model_with_every_layer  # noqa: E402
from tests.hf.tiny import tokens  # noqa: E402
from tests.support import count_launches  # noqa: E402
from xpu_ops.hf import PatchReport  # noqa: E402

ROPE_SHARE = 0.9
PLANNED = "**on the plan**"
ROTARY_CODE = re.compile(r"def apply_\w*(rotary|rope)|class \w*Rotary")
FALLBACK = re.compile(r"xpu_ops: (?P<module>\w+) runs PyTorch in place of the (?P<op>\w+) kernel")


@dataclass
class TypeResult:
    model_type: str
    unbuilt: str = ""
    """Why the stock model does not build or run."""
    cells: dict[str, str] = field(default_factory=dict)
    has_rope: bool = False
    faults: list[str] = field(default_factory=list)


def rotary_model_types() -> list[str]:
    models = Path(transformers.__file__).parent / "models"
    return sorted(
        model_type
        for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if any(
            ROTARY_CODE.search(path.read_text(encoding="utf-8"))
            for path in (models / model_type_to_module_name(model_type)).glob("modeling_*.py")
        )
    )


def try_model(model_type: str, device: torch.device) -> TypeResult:
    ids = tokens(device=device)
    try:
        observe(model_with_every_layer(model_type).to(device), ids)
    except Exception as error:
        return TypeResult(model_type, unbuilt=type(error).__name__)
    stock = model_with_every_layer(model_type).to(device)  # a fresh one, as some models keep state between calls
    try:
        model, report = patched_copy(stock)
        names = [entry.name for entry in report.patched]
        with kernels_only(), warnings.catch_warnings(record=True) as caught, count_launches() as launches:
            warnings.simplefilter("always")  # a warned fallback is not wrong: the table shows it
            got = observe(model, ids, names)
    except Exception as error:
        return TypeResult(model_type, faults=[repr(error)])
    fallbacks = [match for warning in caught if (match := FALLBACK.match(str(warning.message)))]
    columns = [op for op in report.ops if op not in ("delta_rule", "decode")]
    cells = {op: describe(report, op, launches[op] > 0, fallbacks) for op in columns}
    faults = mismatches(got, observe(stock, ids, names))
    faults += [f"its tiny model lacks {kind}" for kind in sorted(missing_kinds(model_type))]
    cells["decode"] = PLANNED if report.decode else report.decode.detail
    if report.decode:
        faults += decode_faults(stock, model, device)
    elif "trial step" in report.decode.detail:  # the trace took the model, so a rule or a kernel is wrong
        faults.append(f"decoding: {report.decode.detail}")
    return TypeResult(model_type, "", cells, launches["rope"] > 0, faults)


def decode_faults(stock: Any, model: Any, device: torch.device) -> list[str]:
    """Every step must run on the plan, and give stock's tokens, logits and cache."""
    try:
        for inputs in padded(device), {"input_ids": tokens(1, 4, device)}:
            assert_planned(stock, model, inputs, eos_token_id=None)
    except Exception as error:
        return [f"decoding: {error!r}"]
    return []


def describe(report: PatchReport, op: str, ran: bool, fallbacks: list[re.Match[str]]) -> str:
    forms = ", ".join(dict.fromkeys(entry.detail for entry in report.patched if entry.op == op))
    parts = [f"**{forms}**" if ran else f"{forms} (did not run)"] if forms else []
    parts += dict.fromkeys(f"`{entry.module_type}`: {entry.detail}" for entry in report.skipped if entry.op == op)
    parts += [f"`{match['module']}`: warned and ran PyTorch for a call" for match in fallbacks if match["op"] == op]
    return "<br>".join(parts) or "not in the model"


def render(results: list[TypeResult], device: torch.device) -> str:
    built = [result for result in results if not result.unbuilt]
    with_rope = sum(result.has_rope for result in built)
    lines = [
        "# Supported models",
        "",
        f"Written by `python scripts/support_table.py` with transformers {transformers.__version__} and torch "
        f"{torch.__version__}, on `{device.type}`.",
        "",
        "The script builds a tiny random model of every causal-LM type that has rotary code, with each kind of layer",
        "that the type's default configuration has, and [patches](patching.md) it. It compares the output of each",
        "patched module, the logits and every gradient with those of the stock (unpatched) model, in fp32, to",
        f"{TOLERANCE:g} of the tensor's largest value. A type that takes the [decode plan](decoding.md), the recorded",
        "list of one token's fused launches, must also generate the stock model's tokens, logits, KV cache and",
        "recurrent states, for a padded batch and for a single sequence.",
        "",
        "| Types with rotary code | Built | Run the RoPE kernel | Decode on the plan | Wrong |",
        "|---|---|---|---|---|",
        f"| {len(results)} | {len(built)} | {with_rope} ({with_rope / max(len(built), 1):.0%}) "
        f"| {sum(result.cells.get('decode') == PLANNED for result in built)} "
        f"| {sum(bool(result.faults) for result in built)} |",
        "",
        "Bold is a variant that was patched and whose kernel ran. A class name is a module that stays stock, with the",
        "reason. A checkpoint with other settings than the type's defaults may differ: print what `patch` returns.",
        "",
        "| Type | RoPE | RMS norm | GLU | Embedding | Decoding |",
        "|---|---|---|---|---|---|",
    ]
    for result in built:
        cells = ["WRONG"] * 5 if result.faults else result.cells.values()
        lines.append(f"| {result.model_type} | {' | '.join(cells)} |")
    if unbuilt := [f"{result.model_type} ({result.unbuilt})" for result in results if result.unbuilt]:
        lines += ["", f"Not tried, as the stock model does not build or train at this size: {', '.join(unbuilt)}."]
    return "\n".join(lines) + "\n"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types to try; the table then goes to standard output")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--output", type=Path, help="where to write the table (default: docs/models.md)")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.types if name not in transformers.CONFIG_MAPPING]:
        parser.error(f"transformers {transformers.__version__} has no model type {', '.join(unknown)}")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = [try_model(model_type, options.device) for model_type in options.types or rotary_model_types()]
    table = render(results, options.device)
    if options.types and not options.output:
        print(table)
    else:
        (options.output or ROOT / "docs" / "models.md").write_text(table, encoding="utf-8")

    faults = [f"{result.model_type}: {fault}" for result in results for fault in result.faults]
    built, with_rope = sum(not result.unbuilt for result in results), sum(result.has_rope for result in results)
    print(*faults, f"{with_rope} of {built} models run the RoPE kernel; {len(faults)} faults", sep="\n")
    return int(bool(faults) or not built or with_rope < ROPE_SHARE * built)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    sys.exit(main())
