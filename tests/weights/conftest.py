import sys

import pytest

from tests.hf.compare import kernels_only


@pytest.fixture(autouse=True)
def _no_fallback():
    with kernels_only():
        yield


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    """A checkpoint's code is copied to a temporary folder. IPEX, once imported, does the copying itself."""
    modules = pytest.importorskip("transformers.dynamic_module_utils")
    for module in filter(None, (modules, sys.modules.get("intel_extension_for_pytorch.llm.utils"))):
        monkeypatch.setattr(module, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
