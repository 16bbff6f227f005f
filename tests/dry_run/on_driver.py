"""What test_dry_run.py runs in a process where Intel's driver presents two GPUs that execute nothing."""

import array
import ctypes
import os
import re
import shutil
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import xpu_ops
from scripts import audit_intel
from scripts.builder.images import write_checksums
from scripts.builder.spirv import Module
from tests.card import Card
from tests.dry_run import calls
from tests.dry_run.weights_calls import coded
from tests.support import CPU, count_launches
from xpu_ops.decode import plan
from xpu_ops.ops.low_bit import low_bit_linear
from xpu_ops.runtime import devices, sycl
from xpu_ops.runtime.library import IMAGES, kernels
from xpu_ops.runtime.recording import Recording

FAMILY = os.environ["ProductFamilyOverride"]  # noqa: SIM112
ENTRY_POINT = 15  # in SPIR-V


@pytest.fixture(scope="module")
def second_gpu(runtime):
    import dpctl.memory

    gpus = dpctl.get_devices(backend="level_zero", device_type="gpu")
    assert len(gpus) == 2
    return Card(dpctl, dpctl.SyclContext(gpus), gpus[1])  # torch too has one context for all


@pytest.fixture
def card(second_gpu):
    yield second_gpu
    second_gpu.reset()


@pytest.fixture
def dispatched(capfd, card):
    """Returns the kernels that the driver says it has dispatched since the last call, and checks their SIMD width."""

    def read():
        card.current.wait()
        ctypes.CDLL(None).fflush(None)
        found = re.findall(r"^kernel, (\w+), \w+, \d+, simdSize, (\d+)", capfd.readouterr().out, re.MULTILINE)
        assert {int(width) for _, width in found} <= {card.device.sub_group}
        return [symbol for symbol, _ in found]

    return read


def left_out(card, symbols):
    """Of the kernels for this card. It must have got no other."""
    target = audit_intel.Target(FAMILY, card.device.sub_group, card.device.has_fp64)
    is_for_units = re.compile(r"units::|experts::(Route|Ending)").match
    shipped = [k for k in audit_intel.find_kernels(IMAGES) if k.suits(target)]
    shipped = [k for k in shipped if card.device.has_matrix_units or not is_for_units(k.name)]
    assert set(symbols) <= {k.symbol for k in shipped}
    return "\n".join(k.name for k in shipped if k.symbol not in symbols)


def test_the_adapter_is_the_one_asked_for(card, runtime):
    if runtime.major == 8:
        pytest.skip("its releases differ in which adapters they have")
    assert ("V2" in card.current.sycl_device.sycl_platform.name) == (os.environ["SYCL_UR_USE_LEVEL_ZERO_V2"] == "1")


def test_the_opener_reads_the_device(card):
    device = card.device
    assert card.asked == {1} and device.is_gpu and not device.is_synchronous and b"Intel" in device.name
    assert (device.sub_group, device.has_fp64) == (8 if FAMILY in ("dg2", "mtl", "arl") else 16, FAMILY != "dg2")
    assert device.max_group >= 512 and device.resident_items > 0
    assert device.has_matrix_units == (FAMILY not in ("mtl", "arl"))


def test_only_a_gpu_with_matrix_units_gets_their_kernel_and_then_must_pass_its_first_use(card, dispatched):
    """This driver computes nothing, so the comparison fails."""
    weights, x = coded((8,), 64, 4, False), torch.ones(3, 64).bfloat16()
    with mock.patch.object(card, "device", card.open()), card.serving(), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        low_bit_linear(x, *weights[:4], None, None, 4)
        symbols = dispatched()
    assert any("Dpas" in symbol for symbol in symbols) == card.device.has_matrix_units == bool(said)
    assert "Matmul" in symbols[-1] and all("results differ" in str(each.message) for each in said)


def test_the_build_option_reaches_the_driver(card):
    with mock.patch.object(card, "device", card.open()), card.serving():
        xpu_ops.glu(torch.ones(8), torch.ones(8))
    options = (ctypes.c_char * 1024).in_dll(ctypes.CDLL(os.environ["ZE_ENABLE_ALT_DRIVERS"]), "last_build_options")
    assert options.value.decode().split() == sycl.LEVEL_ZERO_OPTIONS.split()


def test_torchs_public_stream_serves_where_the_private_name_is_gone(card, dispatched, monkeypatch):
    monkeypatch.delattr(torch._C, "_xpu_getCurrentRawStream", raising=False)
    monkeypatch.setattr(torch.xpu, "current_stream", {1: SimpleNamespace(sycl_queue=card.current.addressof_ref())}.get)
    monkeypatch.setattr(card, "device", devices._OPENERS["xpu"](1))
    with card.serving():
        xpu_ops.glu(torch.ones(8), torch.ones(8))
    assert len(dispatched()) == 1


def test_every_kernel_is_dispatched(card, dispatched):
    with card.serving(), count_launches() as counts:
        calls.everything(card.device)
    entries = {name for name, value in vars(kernels).items() if isinstance(getattr(value, "__self__", None), int)}
    assert set(counts) >= entries
    missing = left_out(card, dispatched())
    assert not missing, f"tests/dry_run/calls.py must also reach:\n{missing}"


def test_every_kernel_is_recorded_in_a_graph(card, dispatched):
    card.current = card.queues[1]
    graph = card.begin_graph()
    assert graph
    with card.serving():
        calls.everything(card.device)
    card.replay_graph(graph)
    assert not left_out(card, dispatched())


def test_every_kernel_is_replayed_from_a_recording(card, dispatched):
    with mock.patch.dict(devices._opened, {CPU: card.device}):
        recording = Recording(CPU)
    with mock.patch.object(devices, "launch", recording.add), card.serving():
        calls.everything(card.device)
    assert not dispatched()
    for queue in card.queues:
        card.current = queue
        recording.replay()
        symbols = dispatched()
        assert len(symbols) == recording.launches and not left_out(card, symbols)


@pytest.fixture
def shadows(card, monkeypatch):
    """`generate` needs values, so the CPU device serves it, and the card gets each call too. Gives its plans."""
    made, launch = [], devices.launch

    def launch_on_both(entry, *arguments):
        launch(entry, *arguments)
        with mock.patch.dict(devices._opened, {CPU: card.device}):
            launch(entry, *card.mirror_call(*arguments))

    class OnBoth(Recording):
        def __init__(self, where):
            super().__init__(where)
            with mock.patch.dict(devices._opened, {CPU: card.device}):
                self.shadow = Recording(where)
            made.append(self.shadow)

        def add(self, entry, *arguments):
            self.shadow.add(entry, *card.mirror_call(*arguments))
            return super().add(entry, *arguments)

        def replace(self, number, entry, *arguments):
            self.shadow.replace(number, entry, *card.mirror_call(*arguments))
            super().replace(number, entry, *arguments)

        def replay(self, graph=True):
            self.shadow.replay(graph)
            super().replay(graph)

    monkeypatch.setattr(devices, "launch", launch_on_both)
    monkeypatch.setattr(plan, "Recording", OnBoth)
    return made


@pytest.mark.parametrize(("bits", "form"), [(16, "Dense"), (4, "Codes<4>")])
def test_a_whole_plan_decodes(card, dispatched, shadows, bits, form):
    from tests.hf.tiny import LAYERS, tiny_model, tokens

    model, count = tiny_model("llama").bfloat16(), 5
    xpu_ops.patch(model if bits == 16 else xpu_ops.quantize(model, bits))
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": bits == 4}
    model.generate(tokens(1), **options)  # makes the plan, and tries it
    dispatched()
    model.generate(tokens(1), **options)
    symbols, shadow = dispatched(), shadows[0]  # any others read prompts

    graph = card.begin_graph()
    shadow.replay()
    card.replay_graph(graph)
    step = dispatched()
    assert len(step) == shadow.launches and " ".join(symbols).count(" ".join(step)) == count - 1
    kernels_by_symbol = {kernel.symbol: kernel for kernel in audit_intel.find_kernels(IMAGES)}
    products = [k for k in map(kernels_by_symbol.get, step) if "Matmul<" in k.name and form in k.name]
    assert len(products) >= 4 * LAYERS and all(kernel.is_wide for kernel in products)
    assert sum("Draw" in symbol or "Greedy" in symbol for symbol in symbols) == count


def test_a_kernel_that_no_call_reaches_is_noticed(card, dispatched):
    with card.serving():
        calls.glu()
    missing = left_out(card, dispatched())
    assert "rope::Rope<" in missing and "glu::" not in missing


@pytest.mark.skipif(FAMILY != "dg2", reason="it has fp64")
def test_planted_fp64_is_refused_with_the_compilers_log(card, monkeypatch):
    monkeypatch.setattr(card.device, "has_fp64", True)
    with card.serving(), pytest.raises(RuntimeError, match=r"(?s)could not build the kernel .*Double type"):
        calls.embedding([torch.float64])


def test_a_planted_kernel_with_too_few_arguments_is_refused(card, tmp_path):
    """The forward's image under the backward's name: it builds, and only its launch is wrong."""
    images = {kernel.name: kernel.image for kernel in audit_intel.find_kernels(IMAGES)}
    forward, backward = (images[f"glu::{name}<float, Silu, PackWidth<4> >"] for name in ("Glu", "GluBackward"))
    module, name = Module.parse(forward.read_bytes()), backward.stem.encode()
    (entry_point,) = module.operands(ENTRY_POINT)
    entry_point[2 : 3 + len(forward.stem) // 4] = array.array("I", name + bytes(4 - len(name) % 4))
    (tmp_path / backward.name).write_bytes(module.to_bytes())
    shutil.copy(forward, tmp_path)
    write_checksums(tmp_path)
    with mock.patch.object(devices, "IMAGES", tmp_path):
        planted = card.open()
    refused = pytest.raises(RuntimeError, match=r"^glu_backward: .*INVALID_KERNEL_ARG")
    with mock.patch.object(card, "device", planted), card.serving(), refused:
        calls.both_ways(xpu_ops.glu, torch.ones(8), torch.ones(8))
