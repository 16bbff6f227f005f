"""The xpu opener and launcher on Intel's own driver, with no card. It shows no value and no speed."""

import ctypes.util
import subprocess

import pytest

from scripts.builder.toolchain import BuildError
from scripts.intel_driver import Driver, find_driver
from tests.support import ROOT

ON_DRIVER = ("-m", "pytest", "--quiet", "--device=cpu", "--show-capture=no", "--tb=short", "tests/dry_run/on_driver.py")


@pytest.fixture(scope="module")
def driver(runtime):
    try:
        return find_driver()
    except BuildError as error:
        pytest.skip(f"NO DRY RUN: {error}")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def run_on(driver, family, *arguments, **settings):
    environment = driver.environment(family) | settings
    done = subprocess.run([*driver.python(), *arguments], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


@pytest.mark.parametrize(
    ("family", "adapter"),
    [("bmg", "v2"), ("dg2", "v1"), slow("lnl", "v2"), slow("ptl", "v2"), slow("mtl", "v1"), slow("pvc", "v1")],
)
def test_the_driver_takes_every_launch(driver, family, adapter):
    version = str(int(adapter == "v2"))
    run_on(driver, family, *ON_DRIVER, SYCL_UR_USE_LEVEL_ZERO_V2=version, PrintKernelDispatchParameters="1")


@pytest.mark.parametrize("family", ["mtl", "arl"])
def test_a_gpu_without_matrix_units_is_not_handed_their_kernels(driver, family):
    run_on(driver, family, *ON_DRIVER, "-k", "opener or matrix_units", PrintKernelDispatchParameters="1")


WITHOUT_COMPILER = """
import torch, xpu_ops
from tests.card import Card
from xpu_ops.runtime import sycl
from xpu_ops.tools import info

sycl.load(), sycl.offer_cpu_driver()
import dpctl.memory

gpu = dpctl.SyclDevice("level_zero:gpu")
card = Card(dpctl, dpctl.SyclContext([gpu]), gpu)
try:
    with card.serving():
        xpu_ops.glu(torch.ones(8), torch.ones(8))
except RuntimeError as error:
    print(repr(error))
torch.xpu.device_count = lambda: 1
xpu_ops.runtime.devices._opened[torch.device("xpu", 0)] = card.device
print(info.report())
"""


def test_a_missing_compiler_is_named_with_its_packages(driver, tmp_path):
    if ctypes.util.find_library("igc"):
        pytest.skip("the system has a compiler, which the driver would find")
    bare = Driver(tmp_path)
    bare.libraries.mkdir(parents=True)
    for library in driver.libraries.iterdir():
        if not library.name.startswith(("libigc", "libigdfcl")):
            (bare.libraries / library.name).symlink_to(library)
    error, *report = run_on(bare, "bmg", "-c", WITHOUT_COMPILER).splitlines()
    lines = dict(line.split(None, 1) for line in report)
    assert "compiler is missing: install libigc2 and libigdfcl2" in error
    assert "Intel" in lines["xpu:0"] and lines["xpu"].endswith("apt install libigc2 libigdfcl2")
