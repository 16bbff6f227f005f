"""Audits the shipped SPIR-V for Intel GPUs, with no GPU. Run it as `python scripts/audit_intel.py [PATTERN]`.

Every module must pass spirv-val, import only built-ins, and use fp64 only if it is for fp64 tensors. Where Intel's
offline compiler `ocloc` is installed, each kernel is also compiled as the launcher would have it compiled, and must
not spill or, if it is a wide kernel, move its data in narrow accesses.
"""

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.builder.toolchain import from_conda
from scripts.spirv import Module
from xpu_ops.runtime.library import IMAGES
from xpu_ops.runtime.sycl import LEVEL_ZERO_OPTIONS

WIDE_BYTES = 16
# The rest is a row's own traffic: its index, its signs, its statistics, or half a pack of a table.
LEAST_WIDE_SHARE = 0.75


@dataclass(frozen=True)
class Target:
    device: str  # ocloc's name
    sub_group: int  # its smallest, which the launcher takes
    has_fp64: bool
    is_required: bool


TARGETS = (
    Target("acm-g10", 8, has_fp64=False, is_required=True),  # Arc A-series
    Target("pvc", 16, has_fp64=True, is_required=True),  # Data Center GPU Max
    Target("bmg-g21", 16, has_fp64=True, is_required=False),  # Battlemage
    Target("lnl-m", 16, has_fp64=True, is_required=False),  # Lunar Lake
)


@dataclass(frozen=True)
class Kernel:
    image: Path
    name: str  # demangled

    @property
    def is_wide(self) -> bool:
        """The pack's width is a kernel's only numeric template argument."""
        return any(int(width) > 1 for width in re.findall(r", (\d+)[,>]", self.name))

    @property
    def is_fp64(self) -> bool:
        return "<double" in self.name


@dataclass(frozen=True)
class Code:
    """What Intel's compiler made of a kernel."""

    simd: int
    instructions: int
    spilled: int  # bytes, as is `private`
    private: int
    accesses: Counter[tuple[str, int]]  # by "load" or "store", and bytes for each work-item

    @classmethod
    def read(cls, assembly: str, virtual_assembly: str, simd: int) -> "Code":
        def figure(name: str) -> int:
            return max(map(int, re.findall(rf"^//\.{name} (\d+)", assembly, re.MULTILINE)), default=0)

        # An access by one lane for the whole sub-group, (M1_NM, 1), fetches a uniform value.
        pattern = r"lsc_(load|store)\.ugm\S* \(M\d+, \d+\).*?:d(\d+)(?:[uc]32h?)?(?:x(\d+))?"
        found = re.findall(pattern, virtual_assembly)
        accesses = Counter((kind, int(bits) // 8 * int(count or 1)) for kind, bits, count in found)
        return cls(simd, figure("instCount"), figure("spill size"), figure("private memory size"), accesses)

    def faults(self, is_wide: bool) -> list[str]:
        found = [f"spills {self.spilled} bytes"] * bool(self.spilled)
        found += [f"takes {self.private} bytes of private memory"] * bool(self.private)
        moved = [width for _, width in self.accesses.elements()]
        share = sum(width for width in moved if width >= WIDE_BYTES) / max(1, sum(moved))
        if is_wide and share < LEAST_WIDE_SHARE:
            found.append(f"only {share:.0%} of its bytes move in wide accesses")
        return found

    def __str__(self) -> str:
        def widths(kind: str) -> str:
            return " ".join(f"{n}x{width}B" for (own, width), n in sorted(self.accesses.items()) if own == kind) or "-"

        return (
            f"SIMD{self.simd:<2} {self.instructions:5} instructions, spills {self.spilled}, private {self.private}, "
            f"loads {widths('load')}, stores {widths('store')}"
        )


def find_kernels(folder: Path) -> list[Kernel]:
    images = sorted(folder.glob("*.spv"))
    names = _run("c++filt", *(image.stem for image in images)).stdout.splitlines() if images else []
    return [Kernel(image, name.removeprefix("typeinfo name for ")) for image, name in zip(images, names, strict=True)]


@functools.cache
def validator() -> str | Path:
    if installed := shutil.which("spirv-val"):
        return installed
    return from_conda("spirv-tools", "2026.4", "SPIRV-Tools", "11 MB", "the Apache License 2.0") / "bin/spirv-val"


def module_faults(kernel: Kernel) -> list[str]:
    module, validation = Module.parse(kernel.image.read_bytes()), _run(validator(), kernel.image)
    faults = [f"fails spirv-val: {validation.stdout.strip()}"] * bool(validation.returncode)
    faults += [f"imports {name}" for name in module.foreign_imports()]
    return faults + ["uses fp64"] * (module.uses_fp64() and not kernel.is_fp64)


def compile_for(kernel: Kernel, target: Target) -> Code | str:
    """Returns the code, or the compiler's complaint."""
    module = Module.parse(kernel.image.read_bytes())
    module.set_sub_group(target.sub_group)
    module.load_built_ins_whole()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in.spv").write_bytes(module.to_bytes())
        done = _run(
            *("ocloc", "compile", "-spirv_input", "-file", folder / "in.spv", "-out_dir", folder),
            *("-device", target.device, "-options", LEVEL_ZERO_OPTIONS),
            environment={**os.environ, "IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": name},
        )
        dumps = sorted(folder.glob("*_simd*.asm"), key=os.path.getmtime)  # after a spill it tries again
        if done.returncode or not dumps:
            return " ".join(done.stdout.split()) or f"ocloc gave no code, and the status {done.returncode}"
        simd = int(re.findall(r"_simd(\d+)", dumps[-1].name)[0])
        return Code.read(dumps[-1].read_text(), dumps[-1].with_suffix(".visaasm").read_text(), simd)


def audit(kernel: Kernel, targets: list[Target]) -> tuple[list[str], list[str]]:
    """Returns the kernel's lines of the listing, and its faults."""
    lines, faults = [], module_faults(kernel)
    for target in targets:
        if target.has_fp64 or not kernel.is_fp64:
            code = compile_for(kernel, target)
            lines.append(f"{kernel.name:56} {target.device:8} {code}")
            found = [f"does not compile: {code}"] if isinstance(code, str) else code.faults(kernel.is_wide)
            faults += [f"on {target.device}, {fault}" for fault in found]
    return lines, [f"{kernel.name}: {fault}" for fault in faults]


def known_targets(sample: Kernel) -> list[Target]:
    if not shutil.which("ocloc"):
        print("NOT COMPILED for any Intel GPU: ocloc is not installed (Debian has it in intel-opencl-icd).")
        return []
    known = [t for t in TARGETS if t.is_required or "Cannot get HW Info" not in str(compile_for(sample, t))]
    for target in TARGETS:
        if target not in known:
            print(f"NOT COMPILED for {target.device}: this ocloc does not know it.")
    return known


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="audit only the kernels whose name holds it")
    pattern = parser.parse_args().pattern
    kernels = [kernel for kernel in find_kernels(IMAGES) if pattern in kernel.name]
    if not kernels:
        parser.error(f"no kernel in {IMAGES} matches {pattern!r}")
    targets, faults = known_targets(kernels[0]), []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for lines, found in pool.map(lambda kernel: audit(kernel, targets), kernels):
            print(*lines, sep="\n", end="\n" * bool(lines), flush=True)
            faults += found
    print(*(f"FAULT {fault}\n" for fault in faults), sep="", end="")
    compiled = ", ".join(target.device for target in targets) or "no GPU"
    print(f"Audited {len(kernels)} kernels, compiled for {compiled}: {len(faults)} faults.")
    return 1 if faults else 0


def _run(*command: object, environment: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    return subprocess.run(
        words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )


if __name__ == "__main__":
    sys.exit(main())
