"""Put the kernels into a Hugging Face model, and take them out again. Nothing here imports transformers."""

from .patching import patch, unpatch
from .report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]
