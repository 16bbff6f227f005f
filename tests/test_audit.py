"""The shipped modules pass the checks that need no tool, and the audit notices what it is there for."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from scripts import audit_intel
from scripts.builder.images import MATRIX_EXTENSION
from scripts.builder.spirv import Module, Op
from scripts.builder.toolchain import BuildError
from scripts.intel_code import Code
from scripts.ocloc import Compiler
from xpu_ops.runtime.library import IMAGES

ARC = audit_intel.TARGETS[0]


@pytest.fixture(scope="module")
def kernels():
    return {kernel.name: kernel for kernel in audit_intel.find_kernels(IMAGES)}


def test_modules_import_only_built_ins_and_keep_fp64_apart(kernels):
    for_all = {kernel.symbol for kernel in kernels.values() if not kernel.matrix_lanes}
    assert {path.stem for path in IMAGES.glob("*.ptx") if "3Mma" not in path.stem} == for_all
    for kernel in kernels.values():
        module = Module.parse(kernel.image.read_bytes())
        assert (module.foreign_imports(), module.uses_fp64()) == ([], kernel.is_fp64), kernel.name
        assert (MATRIX_EXTENSION in module.extensions()) == bool(kernel.matrix_lanes), kernel.name
        assert module.to_bytes() == kernel.image.read_bytes()


def test_the_rules_find_their_kernels(kernels):
    assert sum(kernel.is_wide for kernel in kernels.values()) > len(kernels) / 3
    assert {name.partition("<")[0] for name, k in kernels.items() if k.is_one_long_loop} >= {
        "matmul::Matmul",
        "attention::Attend",
        "units::Product",
    }
    assert sum(bool(kernel.weights_per_pass) for kernel in kernels.values()) >= 3  # one for each dtype


def test_an_import_is_noticed(kernels):
    module = Module.parse(kernels["MergeRuns"].image.read_bytes())
    module.instructions.append((Op.DECORATE, [9999, 41, int.from_bytes(b"sin\0", "little"), 1]))
    assert module.foreign_imports() == ["sin"]


@pytest.mark.parametrize(
    ("name", "is_wide"),
    [("glu::Glu<F16, Silu, PackWidth<8> >", True), ("a::B<F16, 4, PackWidth<1>, 8>", False), ("a::B<F16, 8>", False)],
)
def test_only_the_pack_width_makes_a_kernel_wide(name, is_wide):
    assert audit_intel.Kernel(Path(), name).is_wide == is_wide


def test_spills_and_narrow_accesses_are_faults():
    wide = "lsc_load.ugm (M1, 8) V1:d32x4 flat[V2]:a64\nlsc_store.ugm (M1, 8) flat[V2]:a64 V1:d32x4\n"
    assert Code.read("//.instCount 9\n", wide, 8).faults(True) == []
    code = Code.read("//.spill size 64\n", wide + "lsc_store.ugm (M1, 8) flat[V2]:a64 V1:d16c32\n" * 8, 8)
    assert (code.loads, code.stores) == ([16], [16] + [2] * 8)
    assert code.faults(True) == ["spills 64 bytes", "only 67% of its bytes move in wide accesses"]
    assert code.faults(True, high_bytes=8) == ["spills 64 bytes"]


def test_private_arrays_in_global_memory_are_a_fault():
    store = "store.ugm.d32x4.a64.wb.wb (16|M0) [r8:2] r5:4 // address space: private; ; $4\n"
    assert Code.read(2 * store, "", 16).faults(False) == ["takes 32 bytes of private memory"]


def test_the_main_loop_is_the_innermost_with_most_wide_loads():
    load, add = "  load.ugm.d32x4.a64 (16|M0) r2:4 [r8:2] // $1", "  add (16|M0) r1 r1 r2"
    inner = ["_0_3:", load, "// B004", "(W&f0.0) jmpi _0_4", add, "_0_4:", load, "(f0.0) goto.b (16|M0) _0_5 _0_3"]
    lines = ["_0_1:", load, "_0_2:", load, "(W&f0.0) jmpi _0_2", *inner, "_0_5:", add, "(W&f1.0) jmpi _0_1"]
    code = Code.read("\n".join(lines), "", 16)
    assert (code.loop_instructions, code.loop_loads) == (5, [16, 16])


@pytest.mark.parametrize(
    ("place", "faults"), [(0, 0), (3, 1), (5, 0), (6, 1), (9, 0)], ids=["before", "keys", "between", "values", "after"]
)
def test_a_barrier_in_a_main_loop_is_a_fault(place, faults):
    wide, half = "load.ugm.d32x4.a64 (16|M0) r2:4 [r8:2]", "load.ugm.d32x2.a64 (16|M0) r2:2 [r8:2]"
    lines = ["_0_1:", "nop", "_0_2:", wide, "jmpi _0_2", "_0_3:", half, half, "jmpi _0_3", "jmpi _0_1"]
    lines[place:place] = [
        "(W) send.slm (1|M0) r2 r43 null:0 // wr:1+0, rd:1; fence.slm.none.group // $1",
        "(W) send.ugm (1|M0) r2 r43 null:0 // wr:1+0, rd:1; fence.ugm.none.group // $2",
        "(W) sync.bar 0x0 // $3",
    ]
    code = Code.read("\n".join(lines), "lsc_load.ugm (M1, 8) V1:d32x4 flat[V2]:a64", 16)
    for name in "attention::Attend<F16, PackWidth<8>, 4>", "matmul::Matmul<F16, matmul::Dense, PackWidth<8> >":
        found = audit_intel.judge(audit_intel.Kernel(Path(), name), ARC, code)[1]
        assert found == ["its main loop has 2 barriers and global fences"] * faults
    assert code.faults(True) == []


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("attention::Attend<F16, PackWidth<8>, 4>", 32768),
        ("attention::Attend<F16, PackWidth<1>, 4>", 16384),
        ("matmul::Matmul<F16, matmul::Dense, PackWidth<8> >", 8192),
    ],
)
def test_local_memory_has_a_budget(name, most):
    def faults(local):
        code = Code.read("_0_1:\nload.ugm.d32x4.a64 r2\njmpi _0_1", "", 8, f"      slm_size:        {local}\n")
        return audit_intel.judge(audit_intel.Kernel(Path(), name), ARC, code)[1]

    assert faults(most) == [] and faults(most + 4) == [f"takes {most + 4} bytes of local memory, past {most}"]


@pytest.mark.parametrize(("loop", "faults"), [(640, []), (700, ["takes 5.47 instructions a weight, past 5"])])
def test_the_4_bit_product_has_a_budget(loop, faults):
    kernel = audit_intel.Kernel(Path(), "matmul::Matmul<F16, matmul::Codes<4>, matmul::Block<1, 2, 2>, PackWidth<8> >")
    code = Code(8, 2000, 0, 0, loads=[2] * 90, stores=[2], loop_instructions=loop, loop_loads=[16] * 4 + [2] * 8)
    line, found = audit_intel.judge(kernel, ARC, code)
    assert found == faults and line.endswith(f"{loop / 128:.2f} instructions a weight")
    assert "main loop's bytes" in audit_intel.judge(kernel, ARC, replace(code, loop_loads=[16] + [4] * 12))[1][0]


def test_a_kernel_for_matrix_units_must_use_them_and_suits_only_its_gpus():
    kernel = audit_intel.Kernel(Path(), "units::Product<F16, matmul::Dense, units::Dpas<8> >")
    assert [target for target in audit_intel.TARGETS if kernel.suits(target)] == [ARC]
    for body, faults in ("dpas.8x8 (8|M0) r1:f r1:f r2:hf r3:hf", []), ("nop", ["its main loop has no dpas"]):
        code = Code.read(f"_0_1:\nload.ugm.d32x4.a64 r2\n{body}\njmpi _0_1", "", 8)
        assert audit_intel.judge(kernel, ARC, code)[1] == faults


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    try:
        found = Compiler.find()
    except BuildError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("XPU_OPS_CACHE", str(tmp_path))
    return found


def named(kernels, pattern):
    (kernel,) = (kernel for name, kernel in kernels.items() if re.search(pattern, name))
    return kernel


def test_intel_compiler_output_is_read(kernels, compiler, tmp_path):
    patterns = (r"Glu<BF16, Silu, \D*8", r"Glu<BF16, Silu, \D*1", r"RmsNormBackward<BF16, BF16, BF16, \D*8.*false")
    batch = [named(kernels, pattern) for pattern in (*patterns, r"Embedding<double, \D*2")]
    wide, narrow, with_constants, fp64 = audit_intel.compile_for(compiler, batch, ARC, keep=tmp_path).values()
    assert wide.simd == 8 and wide.instructions > 100 and not wide.faults(True) and narrow.faults(True)
    assert with_constants.simd == 8 and with_constants.instructions > 500  # and not the stub that is dumped after it
    assert wide.local == 0 and with_constants.local > 0
    assert isinstance(fp64, str) and "double" in fp64.lower()
    assert sorted(path.read_text().split()[1] for path in tmp_path.glob("*.asm")) == sorted(k.symbol for k in batch[:3])


def test_results_are_cached_by_image_and_compiler(kernels, compiler):
    glu = named(kernels, r"Glu<BF16, Silu, \D*8")
    first = audit_intel.compile_for(compiler, [glu], ARC)
    broken = Compiler(("false",), compiler.version)
    assert isinstance(first[glu], Code) and audit_intel.compile_for(broken, [glu], ARC) == first
    assert "gave no code" in audit_intel.compile_for(broken, [glu], replace(ARC, sub_group=16))[glu]
    assert "gave no code" in audit_intel.compile_for(replace(broken, version="newer"), [glu], ARC)[glu]


def test_without_a_compiler_the_audit_says_so_and_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XPU_OPS_CACHE", str(tmp_path))
    monkeypatch.setenv("XPU_OPS_NO_FETCH", "1")
    monkeypatch.setattr(shutil, "which", {"spirv-val": "true"}.get)
    monkeypatch.setattr(audit_intel, "validator", audit_intel.validator.__wrapped__)
    assert audit_intel.main(["MergeRuns"]) == 0
    gap, summary = capsys.readouterr().out.splitlines()
    assert gap.startswith("NOT COMPILED for any Intel GPU: no ocloc is installed") and "XPU_OPS_NO_FETCH" in gap
    assert summary == "Audited 1 kernels, compiled for no GPU: 0 faults."
