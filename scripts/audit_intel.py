"""Audits the shipped SPIR-V for Intel GPUs, with no GPU. Run it as `python scripts/audit_intel.py [PATTERN]`.

Every module must pass spirv-val, import only built-ins, and use fp64 only if it is for fp64 tensors. Intel's GPU
compiler then compiles each kernel as the launcher would have it compiled. The code must not spill or, if it is a wide
kernel's, move its data in narrow accesses. Attention and the matmuls must have no barrier in their main loops, and
leave room in local memory for the work-groups that their grids count on. A kernel for matrix units must have their
instruction, and no other may ask for it. Results are cached by image and compiler.
"""

import argparse
import functools
import math
import os
import re
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.builder.images import MATRIX_EXTENSION
from scripts.builder.spirv import Module
from scripts.builder.toolchain import BuildError, from_conda
from scripts.intel_code import WIDE_BYTES, Code
from scripts.ocloc import Compiler, run
from xpu_ops.runtime.library import IMAGES
from xpu_ops.runtime.library import kernels as binding
from xpu_ops.runtime.sycl import LEVEL_ZERO_OPTIONS

BATCH = 12  # kernels for each start of the compiler
# A core of each target runs 1024 work-items at once, and has at least 128 KB of local memory for them.
LOCAL_BYTES_PER_ITEM = 128
MATMUL_GROUP = 64  # work-items: the fewest that a matmul's grid gives a work-group, but for very short rows
UNITS_SUB_GROUPS = 8  # in a work-group on matrix units


@dataclass(frozen=True)
class Target:
    device: str  # ocloc's name
    sub_group: int  # its smallest, which the launcher takes
    has_fp64: bool
    most_per_weight: float = math.inf  # instructions in the one-token 4-bit matmul, so that memory limits its speed


TARGETS = (
    Target("acm-g10", 8, has_fp64=False, most_per_weight=5),  # Arc A-series
    Target("pvc", 16, has_fp64=True),  # Data Center GPU Max
    Target("bmg-g21", 16, has_fp64=True, most_per_weight=5),  # Battlemage
    Target("lnl-m", 16, has_fp64=True),  # Lunar Lake
    Target("ptl-h", 16, has_fp64=True),  # Panther Lake
)


@dataclass(frozen=True)
class Kernel:
    image: Path
    name: str  # demangled

    @property
    def symbol(self) -> str:
        return self.image.stem

    @property
    def is_wide(self) -> bool:
        return bool(self.matrix_lanes) or any(int(width) > 1 for width in re.findall(r"\bPackWidth<(\d+)>", self.name))

    @property
    def is_fp64(self) -> bool:
        return bool(re.search(r"\bdouble\b", self.name))

    @property
    def matrix_lanes(self) -> int:
        """The sub-group size of the GPUs whose matrix units it is for. 0 for any other kernel."""
        found = re.search(r"\bDpas<(\d+)>", self.name)
        return int(found[1]) if found else 0

    def suits(self, target: Target) -> bool:
        return (target.has_fp64 or not self.is_fp64) and self.matrix_lanes in (0, target.sub_group)

    @property
    def is_one_long_loop(self) -> bool:
        """Around it such a kernel reads and writes a few single elements, once."""
        return self.name.startswith(
            ("matmul::Matmul<", "units::Product<", "thin_matmul::", "experts::Experts<", "attention::Attend<")
        )

    @property
    def most_local(self) -> float:
        """A work-group's share of a core's local memory, where the grid counts on all of a core's work-items."""
        if self.name.startswith("attention::Attend<"):
            return LOCAL_BYTES_PER_ITEM * (binding.KV_SPLIT_ITEMS if self.is_wide else binding.NARROW_KV_SPLIT_ITEMS)
        if self.matrix_lanes:
            return LOCAL_BYTES_PER_ITEM * UNITS_SUB_GROUPS * self.matrix_lanes
        return LOCAL_BYTES_PER_ITEM * MATMUL_GROUP if self.is_one_long_loop and self.is_wide else math.inf

    @property
    def weights_per_pass(self) -> int:
        """What a work-item takes in one pass of the one-token 4-bit matmul's main loop. 0 for any other kernel."""
        block = re.match(r"matmul::Matmul<.*Codes<4>, matmul::Block<1, (\d+), (\d+)>", self.name)
        return int(block[1]) * int(block[2]) * 2 * WIDE_BYTES if block and self.is_wide else 0

    @property
    def high_bytes(self) -> int:
        """Of 5- or 6-bit codes' high bits in one pass of the main loop: for four rows, a block's or one word."""
        if not (bits := re.search(r"Codes<([56])>", self.name)):
            return 0
        return 4 * (4 if "Block<8," in self.name else 4 * (int(bits[1]) - 4))

    def for_target(self, target: Target) -> bytes:
        """The module as the launcher hands it to the driver."""
        module = Module.parse(self.image.read_bytes())
        module.set_sub_group(target.sub_group)
        return module.to_bytes()


def find_kernels(folder: Path) -> list[Kernel]:
    images = sorted(folder.glob("*.spv"))
    names = run("c++filt", *(image.stem for image in images)).stdout.splitlines() if images else []
    return [Kernel(image, name.removeprefix("typeinfo name for ")) for image, name in zip(images, names, strict=True)]


@functools.cache
def validator() -> str | Path:
    if installed := shutil.which("spirv-val"):
        return installed
    return from_conda("spirv-tools", "2026.4", "SPIRV-Tools", "11 MB", "the Apache License 2.0") / "bin/spirv-val"


def module_faults(kernel: Kernel) -> list[str]:
    module, validation = Module.parse(kernel.image.read_bytes()), run(validator(), kernel.image)
    faults = [f"fails spirv-val: {validation.stdout.strip()}"] * bool(validation.returncode)
    faults += [f"imports {name}" for name in module.foreign_imports()]
    faults += ["asks for matrix units"] * (MATRIX_EXTENSION in module.extensions() and not kernel.matrix_lanes)
    return faults + ["uses fp64"] * (module.uses_fp64() and not kernel.is_fp64)


def compile_for(
    compiler: Compiler, kernels: Sequence[Kernel], target: Target, keep: Path | None = None
) -> dict[Kernel, Code | str]:
    """Each kernel's code, or the compiler's complaint."""
    modules = {kernel.symbol: kernel.for_target(target) for kernel in kernels}
    files = {k.symbol: keep / re.sub(r"[^\w-]+", "_", f"{k.name}-{target.device}") for k in kernels} if keep else None
    found = compiler.compile(modules, target.device, LEVEL_ZERO_OPTIONS, files)
    return {kernel: found[kernel.symbol] for kernel in kernels}


def judge(kernel: Kernel, target: Target, code: Code | str) -> tuple[str, list[str]]:
    """Returns the line of the listing, and the faults."""
    line = f"{kernel.name:72} {target.device:8} {code}"
    if isinstance(code, str):
        return line, [f"does not compile: {code}"]
    faults = code.faults(kernel.is_wide, kernel.is_one_long_loop, kernel.high_bytes)
    if kernel.matrix_lanes and not code.matrix_instructions:
        faults.append("its main loop has no dpas")
    if (code.local or 0) > kernel.most_local:
        faults.append(f"takes {code.local} bytes of local memory, past {kernel.most_local}")
    if kernel.weights_per_pass:
        per_weight = code.loop_instructions / kernel.weights_per_pass
        line += f", {per_weight:.2f} instructions a weight"
        if per_weight > target.most_per_weight:
            faults.append(f"takes {per_weight:.2f} instructions a weight, past {target.most_per_weight}")
    return line, faults


def audit(
    kernels: Sequence[Kernel], compiler: Compiler | None, targets: Sequence[Target], keep: Path | None = None
) -> tuple[list[str], list[str]]:
    """Returns the kernels' lines of the listing, and their faults."""
    codes = {
        target: compile_for(compiler, [k for k in kernels if k.suits(target)], target, keep)
        for target in targets
        if compiler
    }
    lines, faults = [], []
    for kernel in kernels:
        faults += [f"{kernel.name}: {fault}" for fault in module_faults(kernel)]
        for target in codes:
            if kernel in codes[target]:
                line, found = judge(kernel, target, codes[target][kernel])
                lines.append(line)
                faults += [f"{kernel.name}: on {target.device}, {fault}" for fault in found]
    return lines, faults


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="audit only the kernels whose name holds it")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write each kernel's assembly there")
    parser.add_argument("--ocloc", metavar="PROGRAM", help="use this compiler, and not the current one")
    devices = [target.device for target in TARGETS]
    parser.add_argument("--device", action="append", choices=devices, help="compile only for this; may be repeated")
    options = parser.parse_args(argv)
    kernels = [kernel for kernel in find_kernels(IMAGES) if options.pattern in kernel.name]
    if not kernels:
        parser.error(f"no kernel in {IMAGES} matches {options.pattern!r}")
    program = options.ocloc and shutil.which(options.ocloc)
    if options.ocloc and not program:
        parser.error(f"expected a program after --ocloc, got {options.ocloc!r}")
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)

    wanted = [target for target in TARGETS if target.device in (options.device or devices)]
    try:
        compiler = Compiler.at(os.path.abspath(program)) if program else Compiler.find()
        targets = [target for target in wanted if compiler.knows(target.device)]
        gaps = [f"{target.device}: {compiler.version} does not know it." for target in wanted if target not in targets]
    except BuildError as error:
        compiler, targets, gaps = None, [], [f"any Intel GPU: {' '.join(str(error).split())}"]

    faults = []
    batches = [kernels[at : at + BATCH] for at in range(0, len(kernels), BATCH)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for lines, found in pool.map(lambda batch: audit(batch, compiler, targets, options.keep), batches):
            print(*lines, sep="\n", end="\n" * bool(lines), flush=True)
            faults += found
    print(*(f"FAULT {fault}\n" for fault in faults), *(f"NOT COMPILED for {gap}\n" for gap in gaps), sep="", end="")
    compiled = f"{', '.join(t.device for t in targets)} by {compiler.version}" if compiler and targets else "no GPU"
    print(f"Audited {len(kernels)} kernels, compiled for {compiled}: {len(faults)} faults.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
