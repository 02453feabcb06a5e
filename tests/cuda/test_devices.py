"""Finding GPUs: `auto`, `wholestep devices`, and what each says when there is none."""

import ctypes.util
import json
import locale
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import wholestep as ws
from tests.cuda.double.state import NOT_INITIALIZED
from wholestep._backends import devices
from wholestep._backends.cuda.backend import device_count, list_devices
from wholestep._cli.app import app

ENCODING = locale.getencoding()  # before any test has compiled


def listed():
    result = CliRunner().invoke(app, ["devices", "--format", "json"], catch_exceptions=False)
    return {row["device"]: (row["available"], row["details"]) for row in json.loads(result.output)}


def in_a_new_process(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def test_auto_takes_a_cuda_gpu(cuda):
    assert devices.backend("AUTO") is devices.backend("cuda:0") is devices.backend("Cuda")


def test_the_command_lists_each_gpu(install_double):
    install_double(2, capability=86, memory=24 << 30)
    rows = listed()
    assert list(rows) == ["cpu", "cuda:0", "cuda:1", "metal", "vulkan", "interpreter", "auto"]
    assert rows["cuda:1"] == (True, "Test double, 24.0 GiB, compute capability 8.6")
    assert rows["auto"] == (True, "takes cuda:0")
    assert not rows["metal"][0]


def test_counting_and_listing_open_nothing(install_double):
    double = install_double(3)
    assert device_count() == len(list_devices()) == 3
    assert double.calls["cuDevicePrimaryCtxRetain"] == 0


@pytest.mark.parametrize(
    "machine, reason",
    [
        ({"gpus": 0}, "CUDA_VISIBLE_DEVICES"),
        ({"version": 11080}, "supports CUDA 11.8, and the installed compiler needs 1"),
        ({"capability": 37}, "compute capability 3.7, and CUDA 1"),
    ],
)
def test_an_unusable_gpu_is_an_error_when_named_and_passed_over_by_auto(install_double, machine, reason):
    install_double(**machine)
    with pytest.raises(ws.DeviceError, match=f"cuda:0 is not available.*{reason}"):
        ws.jit(lambda x: x, device="cuda")(1)
    rows = listed()
    ((available, details),) = (row for name, row in rows.items() if name.startswith("cuda"))
    assert not available and reason in details
    assert rows["auto"][1].startswith("takes cpu")  # though a software Vulkan adapter may be there


@pytest.mark.parametrize("machine", [{"version": 12040}, {"capability": 60}], ids=["old driver", "old GPU"])
def test_what_only_cuda_12_supports_runs_with_it_and_is_sent_to_it_by_cuda_13(install_double, nvrtc, machine):
    install_double(**machine)
    increment = ws.jit(lambda x: x + 1, device="cuda")
    if nvrtc.version() < (13, 0):
        assert increment(np.int32([1])).tolist() == [2]
    else:
        with pytest.raises(ws.DeviceError, match=r'pip install "wholestep\[cuda12\]"'):
            increment(np.int32([1]))


def test_a_gpu_past_the_last_is_an_error_that_lists_them(install_double):
    install_double(2)
    with pytest.raises(ws.DeviceError, match=r"cuda:2 is not available.*lists: cuda:0, cuda:1\."):
        ws.device_put(1, "cuda:2")


def test_a_driver_that_will_not_start_after_a_fork_says_to_spawn(double):
    double.failures["cuInit"] = NOT_INITIALIZED
    with pytest.raises(ws.DeviceError, match=r"forked.*spawn"):
        ws.device_put(1, "cuda")


def test_compiling_leaves_the_default_encoding_as_it_was(nvrtc):
    nvrtc.binary('extern "C" __global__ void store(float* x) { *x = 1.5; }', "sm_75")
    assert locale.getencoding() == ENCODING


def test_a_gpu_newer_than_nvrtc_gets_ptx(install_double):
    double = install_double(capability=990)
    assert ws.jit(lambda x: x + 1, device="cuda")(np.int32([1])).tolist() == [2]
    (image,) = double.sources
    assert b".entry" in image and image.endswith(b"\0")


def test_without_the_extra_the_table_says_what_to_install():
    status, output = in_a_new_process(
        "import sys; sys.modules['cuda'] = sys.modules['wgpu'] = None; sys.argv[1:] = ['devices']\n"
        "from wholestep._cli.app import main; main()"
    )
    lines = {line.split()[0]: line for line in output.splitlines()}
    assert status == 0
    assert lines["cuda"].split()[1] == "no"
    assert ("macOS" if sys.platform == "darwin" else 'pip install "wholestep[cuda]"') in lines["cuda"]
    assert "takes cpu" in lines["auto"]


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has a driver")
@pytest.mark.usefixtures("nvrtc")
def test_without_a_driver_the_error_says_so():
    status, output = in_a_new_process("import wholestep as ws; ws.device_put(1, 'cuda')")
    assert status == 1
    assert "DeviceError: The device cuda:0 is not available. The NVIDIA driver (libcuda.so.1) was not found" in output
