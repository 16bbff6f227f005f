import pytest

pytest.importorskip("transformers")

from tests.hf.compare import kernels_only
from tests.hf.tiny import tiny_model, tokens


@pytest.fixture(autouse=True)
def _no_fallback():
    """A test that expects a module to run PyTorch says so with `pytest.warns`."""
    with kernels_only():
        yield


@pytest.fixture
def llama(device):
    return tiny_model("llama").to(device)


@pytest.fixture
def ids(device):
    return tokens(device=device)
