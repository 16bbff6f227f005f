"""What the tools do about Intel's GPUs and drivers, on made-up machines."""

import mmap
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support import CPU, ROOT
from xpu_ops.runtime import gpu_driver, private, sycl
from xpu_ops.tools import info
from xpu_ops.tools.bench import ops as bench
from xpu_ops.tools.bench import timer
from xpu_ops.tools.bench.workloads import WORKLOADS
from xpu_ops.tools.check import report as check
from xpu_ops.tools.check import streams
from xpu_ops.tools.check.processes import ProcessRun, in_own_process

B580, UHD_770 = ("0x8086", "0xe20b"), ("0x8086", "0x4680")
WSL_CARD, WSL_INTEGRATED = (f"usr/lib/wsl/drivers/{name}.inf_amd64_1/a.so" for name in ("iigd_dch_d", "iigd_dch"))


def machine(root, *parts):
    """Each part is a GPU's PCI ids, or a file."""
    files = {part: "" for part in parts if isinstance(part, str)}
    for number, (vendor, model) in enumerate((part for part in parts if isinstance(part, tuple)), 128):
        folder = f"sys/class/drm/renderD{number}/device"
        files |= {f"{folder}/vendor": f"{vendor}\n", f"{folder}/device": f"{model}\n"}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([], set()),
        ([("0x1002", "0x744c")], set()),
        ([UHD_770, B580], {"older intel", "intel"}),
        ([UHD_770, ("0x10de", "0x2684"), "dev/nvidiactl"], {"older intel", "nvidia"}),
        (["dev/dxg"], set()),
        (["dev/dxg", WSL_INTEGRATED], {"intel"}),
        (["dev/dxg", WSL_INTEGRATED, "usr/lib/wsl/lib/libcuda.so.1"], {"older intel", "nvidia"}),
        (["dev/dxg", WSL_CARD, WSL_INTEGRATED, "usr/lib/wsl/lib/libcuda.so.1"], {"intel", "nvidia"}),
    ],
)
def test_gpus_are_told_apart(tmp_path, parts, expected):
    assert gpu_driver.gpus(machine(tmp_path, *parts)) == expected


@pytest.mark.parametrize("choice", ["xpu", "default", "", "tpu"])
def test_setup_installs_the_chosen_torch(tmp_path, choice):
    """Its pip only prints, and fails so that the script ends there."""
    machine(tmp_path, ".venv/bin/pip", ".venv/bin/python", "scripts/setup.sh")
    (tmp_path / "scripts/setup.sh").write_bytes((ROOT / "scripts/setup.sh").read_bytes())
    (tmp_path / "xpu_ops").symlink_to(os.path.dirname(os.path.dirname(gpu_driver.__file__)))
    for name, body in ("pip", 'echo pip "$@"; exit 9'), ("python", f'exec {sys.executable} -S "$@"'):
        (tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / ".venv/bin" / name).chmod(0o755)
    environment = {"PATH": os.environ["PATH"], "XPU_OPS_TORCH": choice}
    done = subprocess.run(
        ["bash", "-e", tmp_path / "scripts/setup.sh"], env=environment, capture_output=True, text=True
    )
    if choice == "tpu":
        assert done.returncode == 2 and "expected XPU_OPS_TORCH to be xpu or default, got 'tpu'" in done.stderr
    else:
        is_xpu = choice == "xpu" or (not choice and "intel" in gpu_driver.gpus())
        assert done.returncode == 9 and ("/whl/xpu" in done.stdout) == is_xpu


@pytest.mark.parametrize(
    ("absent", "cure"), [("libze_", "apt install libze1 libze-intel-gpu1"), ("libig", "apt install libigc2 libigdfcl2")]
)
@pytest.mark.parametrize("has_xpu_build", [False, True])
def test_a_missing_library_is_named_with_its_package(absent, cure, has_xpu_build, monkeypatch):
    monkeypatch.setattr(gpu_driver, "_loads", lambda name: not name.startswith(absent))
    monkeypatch.setattr(gpu_driver, "gpus", lambda: {"intel"})
    monkeypatch.setattr(private, "has_xpu_build", lambda: has_xpu_build)
    assert info.why_no_xpu().endswith(cure)


def test_a_render_node_that_cannot_be_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_driver, "_loads", lambda _: True)
    assert "renderD128. Join the `render` group" in gpu_driver.missing(machine(tmp_path, B580))
    assert gpu_driver.missing(machine(tmp_path, "dev/dri/renderD128")) == ""


def test_a_mapped_file_whose_name_is_not_utf8(runtime, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9")
    path.write_bytes(b"x")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        assert sycl._loaded_libsycl().samefile(runtime.library)


def test_bench_stays_within_free_memory_without_running_out(device, monkeypatch):
    workload, free = next(w for w in WORKLOADS if w.title == "rms_norm"), 40 << 20
    monkeypatch.setattr(bench, "free_bytes", lambda _: free)
    monkeypatch.setattr(bench, "_measure", lambda *arguments: arguments[-1])
    rows = bench.measure(workload, device)
    assert free / 5 < timer.peak_bytes(lambda: bench._checked_calls(workload, device, (), rows), device) <= free / 2


class SlowEvents:
    """A GPU on which each event takes 120 us, and each small kernel 2."""

    def __init__(self):
        self.now = 0.0

    def spend(self, microseconds):
        self.now += microseconds

    def Event(self, enable_timing):
        def record(_):
            self.spend(120)
            event.at = self.now

        event = SimpleNamespace(record=record, synchronize=lambda: None)
        event.elapsed_time = lambda end: (end.at - event.at) / 1e3
        return event

    def current_stream(self, _):
        return None

    synchronize = current_stream


def test_the_timer_leaves_out_what_events_cost(monkeypatch):
    gpu = SlowEvents()
    monkeypatch.setattr(torch, "get_device_module", lambda _: gpu)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: SimpleNamespace(zero_=lambda: gpu.spend(2)))
    timings = timer.time_calls({"op": lambda: gpu.spend(90)}, torch.device("xpu", 0))
    assert timings["op"].device_us == pytest.approx(90)


def test_graphs_that_cannot_record_are_not_used_and_leave_the_stream_alone(monkeypatch):
    module = SimpleNamespace(current="default", CPUGraph=object, device=nullcontext, Stream=lambda _: "side")

    @contextmanager
    def stream(wanted):
        before, module.current = module.current, wanted
        try:
            yield
        finally:
            module.current = before

    def graph(_, stream):
        module.current = stream
        raise RuntimeError("native recording is not supported")

    module.stream, module.graph, module.current_stream = stream, graph, lambda _: module.current
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(streams, "why_no_graphs", streams.why_no_graphs.__wrapped__)
    assert streams.why_no_graphs(CPU) == "torch cannot record its own ops here: native recording is not supported"
    assert streams.graph_type(CPU) is None and module.current == "default"


@pytest.mark.parametrize(
    ("results", "failure", "passed", "detail"),
    [
        (["torch cannot record"], "", True, "not run: torch cannot record"),
        ([], "crashed", True, "not run: a graph of torch's own ops crashed"),
        ([""], "crashed", False, "Mismatch: a graph of our ops crashed"),
        (["", "ok"], "", True, "ok"),
    ],
)
def test_a_crash_in_a_graph_reaches_the_report(results, failure, passed, detail):
    with mock.patch.object(check, "in_own_process", lambda *_: ProcessRun(results, failure)):
        outcome = check._attempt("graph replay", lambda: check._graphs(torch.device("xpu", 0)))
    assert outcome.passed == passed and outcome.detail.startswith(detail)


@pytest.mark.slow
def test_the_process_for_graphs_starts():
    assert check._graphs(CPU).strip() == "not run: this torch has no graphs here"


def crashing_stages(device):
    yield str(device)
    os.abort()


def test_a_process_that_crashes_leaves_its_results():
    results, failure = in_own_process(crashing_stages, CPU)
    assert results == ["cpu"] and failure.startswith("ended with the status -6")


@pytest.mark.parametrize(
    ("address", "driver", "megabytes", "is_blamed"),
    [
        ("03:00.0", "xe", 256, True),
        ("03:00.0", "xe", 16384, False),
        ("03:00.0", "i915", 256, False),
        ("00:02.0", "xe", 256, False),
    ],
)
def test_a_card_without_resizable_bar(address, driver, megabytes, is_blamed, tmp_path, monkeypatch):
    device, node = tmp_path / f"sys/devices/0000:{address}", tmp_path / "sys/class/drm/renderD128"
    for folder in device, node:
        folder.mkdir(parents=True)
    (node / "device").symlink_to(device)
    (device / "driver").symlink_to(tmp_path / f"sys/bus/pci/drivers/{driver}")
    (device / "vendor").write_text("0x8086\n")
    sizes = 16 << 20, 0, megabytes << 20
    (device / "resource").write_text("".join(f"{x:#018x} {2 * x - bool(x):#018x} 0x14220c\n" for x in sizes))
    assert gpu_driver.has_card(tmp_path) == (address != "00:02.0")
    cure = gpu_driver.small_bar(tmp_path)
    for name, answer in {"gpus": {"intel"}, "missing": "", "small_bar": cure}.items():
        monkeypatch.setattr(gpu_driver, name, lambda answer=answer: answer)
    monkeypatch.setattr(private, "has_xpu_build", lambda: True)
    said = info.why_no_xpu()
    assert ("256 MB of the card's memory. Turn on Resizable BAR" in said) == is_blamed != ("older than" in said)


def test_the_4_bit_peer_packs_as_xpu_reads():
    pack, _ = private.int4_matmul("xpu")
    assert pack(torch.arange(8, dtype=torch.uint8)[None]).tolist() == [[0x76543210]]
