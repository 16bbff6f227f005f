"""The shipped modules pass the checks that need no tool, and the audit notices what it is there for."""

import shutil
from collections import Counter

import pytest

from scripts import audit_intel
from scripts.spirv import Module, Op
from xpu_ops.runtime.library import IMAGES


@pytest.fixture(scope="module")
def kernels():
    return {kernel.name: kernel for kernel in audit_intel.find_kernels(IMAGES)}


def test_modules_import_only_built_ins_and_keep_fp64_apart(kernels):
    assert {path.stem for path in IMAGES.glob("*.ptx")} == {kernel.image.stem for kernel in kernels.values()}
    for kernel in kernels.values():
        module = Module.parse(kernel.image.read_bytes())
        assert (module.foreign_imports(), module.uses_fp64()) == ([], kernel.is_fp64), kernel.name
        assert module.to_bytes() == kernel.image.read_bytes()


def test_an_import_is_noticed(kernels):
    module = Module.parse(kernels["MergeRuns"].image.read_bytes())
    module.instructions.append((Op.DECORATE, [9999, 41, int.from_bytes(b"sin\0", "little"), 1]))
    assert module.foreign_imports() == ["sin"]


def test_spills_and_narrow_accesses_are_faults():
    wide = "lsc_load.ugm (M1, 8) V1:d32x4 flat[V2]:a64\nlsc_store.ugm (M1, 8) flat[V2]:a64 V1:d32x4\n"
    assert audit_intel.Code.read("//.instCount 9\n", wide, 8).faults(True) == []
    code = audit_intel.Code.read("//.spill size 64\n", wide + "lsc_store.ugm (M1, 8) flat[V2]:a64 V1:d16c32\n" * 8, 8)
    assert code.accesses == Counter({("load", 16): 1, ("store", 16): 1, ("store", 2): 8})
    assert code.faults(True) == ["spills 64 bytes", "only 67% of its bytes move in wide accesses"]


@pytest.mark.skipif(not shutil.which("ocloc"), reason="needs ocloc")
def test_intel_compiler_output_is_read(kernels):
    arc = audit_intel.TARGETS[0]
    wide, narrow = (audit_intel.compile_for(kernels[f"Glu<BF16, Silu, {width}>"], arc) for width in (8, 1))
    assert wide.simd == 8 and wide.instructions > 100 and not wide.faults(True) and narrow.faults(True)
    assert isinstance(audit_intel.compile_for(kernels["Embedding<double, 2>"], arc), str)  # it has no fp64
