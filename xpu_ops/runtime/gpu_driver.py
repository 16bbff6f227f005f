"""Which GPUs the machine has, and what Intel's lack to be usable. scripts/setup.sh runs this before torch is there."""

import ctypes
import os
from pathlib import Path

# The first two digits of the PCI ids of Intel's GPUs from before Arc, which torch does not support.
_BEFORE_ARC = "01 04 0a 0c 0d 0f 16 19 22 31 3e 45 46 49 4c 4e 59 5a 87 8a 9a 9b a7"
_MEMORY_BAR, _LEAST_CARD_MEMORY = 2, 3 << 30  # the smallest Arc has 4 GB
# Each part: the names of its library, newest first, and its package on Ubuntu and Debian.
_PARTS = {
    "the Level Zero loader": (("libze_loader.so.1",), "libze1"),
    "Intel's Level Zero driver": (("libze_intel_gpu.so.1",), "libze-intel-gpu1"),
    "the driver's compiler": (("libigc.so.2", "libigc.so.1"), "libigc2"),
    "the compiler's front end": (("libigdfcl.so.2", "libigdfcl.so.1"), "libigdfcl2"),
}


def gpus(root: Path = Path("/")) -> set[str]:
    """The kinds that are present, of "intel", "older intel" and "nvidia"."""
    if (root / "dev/dxg").exists():  # WSL2 shows no PCI ids, but it does show Windows' drivers
        has_nvidia = any(root.glob("usr/lib/wsl/lib/libcuda.so*"))
        drivers = {path.name.partition(".")[0] for path in root.glob("usr/lib/wsl/drivers/iigd_dch*")}
        # iigd_dch_d is for cards. An integrated GPU's age is unknown, so beside NVIDIA's it is taken for an older one.
        intel = "intel" if "iigd_dch_d" in drivers or not has_nvidia else "older intel"
        return {kind for kind, is_there in ((intel, drivers), ("nvidia", has_nvidia)) if is_there}
    found = {"nvidia"} if (root / "dev/nvidiactl").exists() else set()
    for folder in _intel_nodes(root):
        is_older = (folder / "device/device").read_text()[2:4] in _BEFORE_ARC.split()
        found.add("older intel" if is_older else "intel")
    return found


def missing(root: Path = Path("/")) -> str:
    """What keeps an Intel GPU from running kernels here, with the cure. Empty if nothing is known to."""
    absent = {part: package for part, (names, package) in _PARTS.items() if not any(map(_loads, names))}
    if absent:
        return f"{' and '.join(absent)} cannot be loaded. On Ubuntu or Debian: apt install {' '.join(absent.values())}"
    for folder in _intel_nodes(root):
        if not os.access(node := root / "dev/dri" / folder.name, os.R_OK | os.W_OK):
            return f"you cannot open {node}. Join the `render` group and log in again, or give the container that file"
    return ""


def small_bar(root: Path = Path("/")) -> str:
    """The cure if a card on the `xe` driver lacks Resizable BAR, without which Intel's runtime leaves it out."""
    for device in _cards(root):
        if (device / "driver").resolve().name == "xe" and (device / "resource").exists():
            start, end, _ = (
                int(word, 16) for word in (device / "resource").read_text().splitlines()[_MEMORY_BAR].split()
            )
            if 0 < end - start < _LEAST_CARD_MEMORY:
                return (
                    f"the host sees only {(end - start + 1) >> 20} MB of the card's memory. "
                    "Turn on Resizable BAR and Above 4G Decoding in the firmware, and turn off CSM"
                )
    return ""


def has_card(root: Path = Path("/")) -> bool:
    """Whether one of the Intel GPUs has memory of its own."""
    return bool(_cards(root)) or any(root.glob("usr/lib/wsl/drivers/iigd_dch_d.*"))


def has_headers(root: Path = Path("/")) -> bool:
    """Level Zero's, with which Triton builds its launcher."""
    return (root / "usr/include/level_zero/ze_api.h").exists() or "ZE_PATH" in os.environ


def _cards(root: Path) -> list[Path]:
    """An integrated GPU is on the first PCI bus."""
    devices = [(folder / "device").resolve() for folder in _intel_nodes(root)]
    return [device for device in devices if not device.name.startswith("0000:00:02.")]


def _intel_nodes(root: Path) -> list[Path]:
    vendors = sorted(root.glob("sys/class/drm/renderD*/device/vendor"))
    return [path.parents[1] for path in vendors if path.read_text().strip() == "0x8086"]


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


if __name__ == "__main__":
    print("xpu" if "intel" in gpus() else "default")
