import functools
import importlib
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import wholestep as ws


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("needs a POSIX system")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHOLESTEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("WHOLESTEP_DEVICE", raising=False)
        yield


@pytest.fixture(autouse=True)
def _private_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(autouse=True)
def _same_random_numbers():
    """A test draws the same numbers, such as a layer's first weights, whichever tests have run before it."""
    ws.random.seed(0)
    np.random.seed(0)
    random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(params=["interpreter", "cpu", pytest.param("webgpu", marks=pytest.mark.slow)])
def device(request):
    """Each executor that every machine has, and among the slow tests Metal or Vulkan too."""
    return request.getfixturevalue("webgpu") if request.param == "webgpu" else request.param


@pytest.fixture(params=["interpreter", "cpu"])
def float64_device(request):
    """Those of `device` that have float64 arithmetic."""
    return request.param


@pytest.fixture(scope="session")
def open_webgpu():
    """Opens the wgpu adapter, once for each set of limits. Its absence is a skip, except in CI."""
    from wholestep._backends.webgpu.backend import open_device
    from wholestep._base.errors import DeviceError

    @functools.cache
    def opened(limits):
        try:
            return open_device("metal" if sys.platform == "darwin" else "vulkan", limits=limits)
        except DeviceError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))

    return opened


@pytest.fixture
def webgpu_within(open_webgpu, monkeypatch):
    """A function from `AdapterLimits` (None for the adapter's own) to the name of a device that has just those."""
    from wholestep._backends import devices

    def install(limits):
        backend = open_webgpu(limits)
        monkeypatch.setitem(devices._opened, backend.name, backend)
        return backend.name

    return install


@pytest.fixture
def webgpu(webgpu_within):
    """The name of the wgpu device, held to WebGPU's default limits."""
    from wholestep._backends.webgpu.limits import AdapterLimits

    return webgpu_within(AdapterLimits())


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets. A file missing from it is a failure."""
    if not (folder := os.environ.get("WHOLESTEP_TEST_DATA")):
        pytest.skip("WHOLESTEP_TEST_DATA does not name the folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def optional_import():
    """Imports a package of an extra. Its absence is a skip, except in CI."""
    return importlib.import_module if os.environ.get("CI") else pytest.importorskip


@pytest.fixture(scope="session")
def torch(optional_import):
    module = optional_import("torch")
    module.set_num_threads(1)
    return module
