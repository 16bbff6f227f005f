import pytest

from tests.hf.compare import kernels_only


@pytest.fixture(autouse=True)
def _no_fallback():
    with kernels_only():
        yield
