"""The compiled part of the package."""

import importlib
from pathlib import Path

import torch  # noqa: F401  (the binding imports it, and it must load its own SYCL runtime first)

NATIVE = Path(__file__).parents[1] / "_native"
IMAGES = NATIVE / "images"

try:
    kernels = importlib.import_module("xpu_ops._native.kernels")
except ModuleNotFoundError:
    raise ImportError(
        f"xpu_ops was imported from {NATIVE.parent}, where its kernels are not built. "
        "In a checkout, run `pip install -e .`, or start Python in another folder."
    ) from None
