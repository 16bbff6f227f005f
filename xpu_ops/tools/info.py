"""`xpu-ops info`: versions, devices, and what to do about anything missing."""

import platform
from importlib import metadata

import torch

import xpu_ops

from ..runtime import gpu_driver, private, sycl
from ..runtime.devices import open_device

_OPTIONAL = {
    "dpcpp-cpp-rt": f"xpu and cpu need it: {sycl.INSTALL}",
    "transformers": "`generate` needs it: pip install 'transformers>=4.57'",
    "intel-extension-for-pytorch": "not needed",
    "liger-kernel": "only `bench` would use it",
}


def versions() -> dict[str, str]:
    found = {"xpu_ops": xpu_ops.__version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    for name, remark in _OPTIONAL.items():
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = f"not installed ({remark})"
    return found | {"system": platform.platform()}


def hardware(device: torch.device) -> str:
    return open_device(device).name.decode().strip()


def describe(device: torch.device) -> str:
    opened = open_device(device)
    runtime = "" if device.type == "cuda" else f", {sycl.load().library}"
    return f"{hardware(device)} (driver {opened.driver.decode()}{'' if opened.has_fp64 else ', no fp64'}{runtime})"


def report() -> str:
    lines = versions()
    sycl.offer_cpu_driver()  # counting xpu devices starts OpenCL
    for kind in ("xpu", "cuda", "cpu"):
        count = torch.get_device_module(kind).device_count()
        if not count:
            lines[kind] = why_no_xpu() if kind == "xpu" else "none that this torch can use"
        for index in range(count):
            device = torch.device(kind) if kind == "cpu" else torch.device(kind, index)
            try:
                lines[str(device)] = describe(device)
            except RuntimeError as error:
                lines[str(device)] = f"unusable: {error}"
        # Without its compiler the driver still shows the GPU, and only the first kernel fails.
        if kind == "xpu" and count and (gap := gpu_driver.missing()):
            lines["xpu"] = f"incomplete: {gap}"
        elif kind == "xpu" and count and (gap := gpu_driver.small_bar()):  # beside an integrated GPU
            lines["xpu"] = f"a card is left out: {gap}"
    width = max(map(len, lines)) + 2
    return "\n".join(f"{name:{width}}{value}" for name, value in lines.items())


def why_no_xpu() -> str:
    present = gpu_driver.gpus()
    if "intel" in present:
        found = "an Intel GPU is present, but"
    else:
        found = f"no Intel GPU {'of the Arc generation or later ' * ('older intel' in present)}found, and"
    if not private.has_xpu_build():
        also = f". Also, {gap}" if "intel" in present and (gap := gpu_driver.missing()) else ""
        return (
            f"{found} this torch has no XPU support. "
            f"For it: pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/xpu{also}"
        )
    if "intel" in present:
        cure = gpu_driver.missing() or gpu_driver.small_bar()
        cure = cure or "its driver or the Linux kernel may be older than the GPU. See docs/install.md"
        return f"torch does not see the Intel GPU: {cure}"
    return found.removesuffix(", and")
