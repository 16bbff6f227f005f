"""Compiles a kernel file into device images: one module for each kernel, so a call builds only what it runs."""

import re
import tempfile
import zlib
from pathlib import Path

from .spirv import Module
from .toolchain import LIBSPIRV, Toolchain, run

DEVICE_FLAGS = (
    *("-std=c++17", "-O3", "-fsycl", "-fsycl-device-only", "-Wno-overriding-option"),
    *("-fp-model=precise", "-ffp-contract=off"),  # round as eager PyTorch does
    *("-mllvm", "-inline-threshold=100000"),  # a call would put the arrays that it is given into private memory
    "-fno-sycl-id-queries-fit-in-int",
    "-fno-sycl-dead-args-optimization",  # the launchers pass every argument
)
# As little as a driver could refuse: the version that brought sub-groups, and the extension for their shuffles.
# Only a module that has the matrix instruction declares the other extension, which the audit checks.
MATRIX_EXTENSION = "SPV_INTEL_subgroup_matrix_multiply_accumulate"
SPIRV_FLAGS = ("-spirv-max-version=1.3", f"-spirv-ext=-all,+SPV_INTEL_subgroups,+{MATRIX_EXTENSION}")
PTX_TARGET = "sm_80"


def compile_spirv(tools: Toolchain, source: Path, folder: Path, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        plain = "-fno-sycl-instrument-device-code"  # instrumentation would import a device library
        run(tools.dpcpp / "bin/icpx", *DEVICE_FLAGS, plain, *flags, source, "-o", work / "all.bc")
        splitter = tools.dpcpp / "bin/compiler/sycl-post-link"
        run(splitter, "-split=kernel", "-symbols", "-o", work / "kernel.table", work / "all.bc")
        for symbols in work.glob("*.sym"):
            image = folder / f"{symbols.read_text().strip()}.spv"
            run(tools.dpcpp / "bin/compiler/llvm-spirv", *SPIRV_FLAGS, symbols.with_suffix(".bc"), "-o", image)
            module = Module.parse(image.read_bytes())
            module.load_built_ins_whole()
            image.write_bytes(module.to_bytes())


def compile_ptx(tools: Toolchain, source: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        bitcode = Path(name) / "all.bc"
        run(
            *(tools.dpcpp / "bin/icpx", *DEVICE_FLAGS, "-fsycl-targets=nvptx64-nvidia-cuda"),
            *("-Xsycl-target-backend", f"--cuda-gpu-arch={PTX_TARGET}", "-nocudalib", "-nocudainc"),
            *("-fsycl-decompose-functor", source, "-o", bitcode),
        )
        ptx = run(
            *(tools.dpcpp / "bin/compiler/clang", "-cc1", "-triple", "nvptx64-nvidia-cuda", "-O3", "-ffp-contract=off"),
            *("-target-cpu", PTX_TARGET, "-target-feature", "+ptx80", "-S", "-fno-verbose-asm"),
            *("-mlink-builtin-bitcode", tools.dpcpp / LIBSPIRV, "-mlink-builtin-bitcode", tools.libdevice),
            *("-x", "ir", bitcode, "-o", "-"),
        )
    entry = re.compile(r"^\.weak \.entry (\w+)\(.*?^}\n", re.MULTILINE | re.DOTALL)
    declarations = re.sub(r"\n\s*(//.*)?(?=\n)", "", entry.sub("", ptx))
    for match in entry.finditer(ptx):
        if not match[1].endswith("_with_offset"):  # DPC++'s twin for launches with a global offset
            (folder / f"{match[1]}.ptx").write_text(declarations + match[0])


def write_checksums(folder: Path) -> None:
    """Lists each image's CRC-32 for sycl/launchers/images.hpp: a driver may end the process over a damaged one."""
    images = sorted(path for path in folder.iterdir() if path.name != "checksums")
    (folder / "checksums").write_text("".join(f"{path.name} {zlib.crc32(path.read_bytes())}\n" for path in images))
