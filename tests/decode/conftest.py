import pytest

from tests.hf.compare import kernels_only
from xpu_ops.decode.sampler import Sampler


@pytest.fixture(autouse=True)
def _no_fallback():
    with kernels_only():
        yield


@pytest.fixture(params=["own", "ahead"])
def either_pace(request, device, monkeypatch):
    """On the CPU device, runs the test a second time with each step queued before its token is read, as on a GPU."""
    if request.param == "ahead" and device.type != "cpu":
        pytest.skip("a GPU always runs ahead")
    if request.param == "ahead":
        monkeypatch.setattr(Sampler, "is_asynchronous", True)
