"""The check before a GPU's first use, and what `auto` says when it passes over a GPU."""

import sys
import types

import numpy as np
import pytest

import wholestep as ws
from wholestep._backends import devices, hardware
from wholestep._backends.survey import survey
from wholestep.train._devices import training_device

ILLEGAL_ADDRESS = 700


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A machine that has checked no GPU and explained nothing. The result is its empty root folder."""
    monkeypatch.setenv("WHOLESTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_opened", {})
    monkeypatch.setattr(devices, "_explained", set())
    monkeypatch.setattr(hardware, "_ROOT", tmp_path)
    return tmp_path


def add_pci_device(root, vendor, kind):
    (folder := root / "sys/bus/pci/devices" / f"{vendor}{kind}").mkdir(parents=True)
    (folder / "vendor").write_text(f"{vendor}\n")
    (folder / "class").write_text(f"{kind}\n")


def test_a_gpu_is_checked_once_for_each_driver_and_the_check_is_not_counted(install_double):
    was_checked = []
    for version in (13000, 13000, 13010):
        double = install_double(checked=True, version=version)
        assert devices.backend("auto").name == "cuda:0"
        assert not any(vars(ws.transfer_counts("cuda")).values())
        was_checked.append(double.calls["cuModuleLoadData"] > 0)
    assert was_checked == [True, False, True]


def test_wrong_results_are_an_error_if_the_gpu_is_named_and_are_remembered(install_double, monkeypatch, capsys):
    from wholestep._backends.cuda.device import CudaArray

    to_host = CudaArray.to_host
    monkeypatch.setattr(CudaArray, "to_host", lambda array: to_host(array).astype(np.float16).astype(np.float32))
    install_double(checked=True)
    with pytest.raises(ws.DeviceError, match=r"cuda:0 computes wrong results.*differs from the CPU's"):
        ws.jit(ws.negative, device="cuda")(1.0)
    double = install_double(checked=True)
    assert [devices.backend(name).name for name in ("auto", "AUTO")] == ["cpu", "cpu"]
    assert capsys.readouterr().err.count("auto takes the CPU. The device cuda:0 computes wrong results") == 1
    assert [(row.available, "wrong results" in row.details) for row in survey() if row.name == "cuda:0"] == [
        (False, True)
    ]
    assert double.calls["cuModuleLoadData"] == 0


def test_a_step_that_fails_is_an_error_that_is_not_remembered(install_double):
    install_double(checked=True).failures["cuModuleLoadData"] = ILLEGAL_ADDRESS
    with pytest.raises(ws.DeviceError, match=r"cannot run a small training step.*cuModuleLoadData"):
        ws.device_put(1, "cuda")
    assert ws.device_put(1, "cuda").device == "cuda:0"


def test_the_check_can_run_while_a_function_is_traced(install_double):
    install_double(checked=True)
    slope = ws.jit(ws.grad(lambda x: x * x * len(devices.backend("cuda").name)), device="interpreter")
    assert slope(np.float32(0.5)).item() == len("cuda:0")


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_wgpu_adapter_is_checked_too(open_webgpu, monkeypatch, is_faulty):
    from wholestep._backends.webgpu.array import WebGpuArray

    name = open_webgpu(None).name
    if not is_faulty:
        assert ws.device_put(1, name).device == name
        return
    monkeypatch.setattr(WebGpuArray, "to_host", lambda array: np.full(array.shape, np.nan, array.dtype))
    with pytest.raises(ws.DeviceError, match=f"{name} computes wrong results"):
        ws.device_put(1, name)


@pytest.mark.parametrize(
    "options, reason", [({"version": 11080}, "supports CUDA 11.8"), ({"capability": 35}, "compute capability 3.5")]
)
def test_auto_explains_once_a_gpu_that_it_cannot_use_whatever_the_rank(install_double, capsys, options, reason):
    install_double(**options)
    ranks = [types.SimpleNamespace(local_rank=rank) for rank in (1, 0, 0)]
    assert [training_device("auto", rank) for rank in ranks] == ["cpu"] * 3
    assert capsys.readouterr().err.count(reason) == 1


@pytest.mark.parametrize(
    "vendor, kind, visible, said",
    [
        ("0x10de", "0x030200", None, 'pip install "wholestep[cuda]"'),
        ("0x10de", "0x030200", "", None),
        ("0x1002", "0x030000", None, "AMD GPU needs Vulkan"),
        ("0x8086", "0x020000", None, None),  # a network card
        ("0x1a03", "0x030000", None, None),  # a server's console
    ],
)
def test_auto_explains_only_a_gpu_that_is_present(machine, monkeypatch, capsys, vendor, kind, visible, said):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    add_pci_device(machine, vendor, kind)
    assert devices.backend("auto").name == "cpu"
    out, err = capsys.readouterr()
    assert not out and (said in err if said else not err)


def test_auto_takes_the_cpu_on_a_mac_and_says_why(monkeypatch, capsys):
    cpu = devices.backend("cpu")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert devices.backend("auto") is devices.backend("Auto") is cpu
    assert capsys.readouterr().err.count("Name the device metal") == 1
