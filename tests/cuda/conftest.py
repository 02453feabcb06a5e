"""`cuda` is a real GPU where there is one, and otherwise the test double. `double` is always the double.

WHOLESTEP_TEST_CUDA makes the choice instead: "double", or a device such as "cuda:1", which then has to be there.
"""

import ctypes.util
import functools
import os
import shutil
import subprocess
import sys

import pytest

from tests.cuda import emulator
from tests.cuda.double import library
from tests.cuda.double.driver import Driver
from wholestep._backends import devices, trial

TARGETS = ("sm_75", "sm_90")
_CHOSEN = os.environ.get("WHOLESTEP_TEST_CUDA")


@functools.cache
def has_real_gpu():
    """Another process finds out, because a process can load only one driver."""
    if _CHOSEN:
        return _CHOSEN != "double"
    if not ctypes.util.find_library("cuda"):
        return False
    probe = "from wholestep._backends.cuda.backend import device_count; raise SystemExit(device_count() == 0)"
    return subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


@pytest.fixture(scope="session")
def nvrtc(optional_import):
    if sys.platform != "linux":
        pytest.skip("CUDA is for Linux")
    optional_import("cuda.bindings.nvrtc")
    return optional_import("wholestep._backends.cuda.nvrtc")


@pytest.fixture(scope="session")
def host_compiler():
    if sys.platform != "linux" or not (shutil.which(emulator.COMPILER) or os.environ.get("CI")):
        pytest.skip("the emulator needs Linux and a C++ compiler")


@pytest.fixture
def install_double(nvrtc, host_compiler, monkeypatch):
    """A function that puts a new `Driver` in place. Each program is also compiled for every one of TARGETS.

    The check before a GPU's first use is left out unless `checked`, so that the double sees only the test's own calls.
    """
    if has_real_gpu() or library.real_driver_is_loaded():
        pytest.skip("the real driver is in use; set WHOLESTEP_TEST_CUDA=double and run tests/cuda alone")
    drivers, real_binary, verify = [], nvrtc.binary, trial.verify

    def binary(source, target):
        for other in TARGETS:
            assert real_binary(source, other).startswith(b"\x7fELF")
        drivers[-1].sources[made := real_binary(source, target)] = source
        return made

    def install(*arguments, checked=False, **options):
        monkeypatch.setattr(trial, "verify", verify if checked else lambda backend, driver: None)
        drivers.append(Driver(*arguments, **options))
        library.activate(drivers[-1])
        others = {name: x for name, x in devices._opened.items() if name == x.name and not name.startswith("cuda")}
        monkeypatch.setattr(devices, "_opened", others)
        return drivers[-1]

    monkeypatch.setattr(nvrtc, "binary", binary)
    yield install
    library.activate(None)
    assert not (violations := [text for driver in drivers for text in driver.finish()]), violations[0]


@pytest.fixture
def double(install_double):
    return install_double()


@pytest.fixture
def cuda(request, nvrtc):
    """The name of the device."""
    if has_real_gpu():
        return _CHOSEN or "cuda"
    request.getfixturevalue("double")
    return "cuda"


@pytest.fixture
def unwatched_cuda(cuda, request):
    """The same, where checking each load and store would take the emulator too long."""
    if not has_real_gpu():
        request.getfixturevalue("double").watched = False
    return cuda


@pytest.fixture
def quick_cuda(cuda, request):
    """The same, for long runs: the emulator takes longer to build kernels, and runs them several times as fast."""
    if not has_real_gpu():
        request.getfixturevalue("double").optimised = True
    return cuda
