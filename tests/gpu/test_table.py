"""The table of operations and the fuzzer, on Metal or Vulkan.

tests/operations checks every row's values in float32 or int32 there, through the `device` fixture.
"""

import math

import pytest

import wholestep as ws
from tests.fuzz.suite import fuzz
from tests.operations.check import check_derivatives, check_values, check_vmap
from tests.operations.table import ROWS
from wholestep._backends.webgpu.limits import AdapterLimits

TRACEABLE = [row for row in ROWS if row.traceable]
EMULATED = ("bool", "int8", "uint16", "int64")


def rows(listed):
    return pytest.mark.parametrize("row", listed, ids=lambda row: row.name)


@pytest.mark.slow
@rows([row for row in TRACEABLE if any(map(row.takes, EMULATED))])
def test_values_in_the_dtypes_that_wgsl_lacks(row, webgpu):
    check_values(row, webgpu, dtypes=EMULATED, sizes=["odd"])


@pytest.mark.slow
@rows([row for row in TRACEABLE if row.differentiable and row.takes("float32")][::3])
def test_derivatives(row, webgpu):
    check_derivatives(row, webgpu, dtype="float32")


@pytest.mark.slow
@rows(TRACEABLE[::8])
def test_vmap(row, webgpu):
    check_vmap(row, webgpu)


class Strict:
    """The fuzzer lets a device refuse a program. This one may refuse float64 arithmetic, and nothing else."""

    def __init__(self, backend):
        self.upload, self._compile = backend.upload, backend.compile

    def compile(self, graph, donated):
        try:
            return self._compile(graph, donated)
        except ws.DeviceError as error:
            assert "no float64 arithmetic" in str(error)
            raise


@pytest.mark.parametrize(
    "limits, counts, seed",
    [
        pytest.param(AdapterLimits(), {"small": 10, "odd": 4}, 0, id="quick"),
        pytest.param(AdapterLimits(), {"small": 25, "odd": 20}, 1, id="default limits", marks=pytest.mark.slow),
        pytest.param(None, {"odd": 10, "large": 2}, 2, id="own limits", marks=pytest.mark.slow),
        pytest.param(AdapterLimits(binding_bytes=1024), {"small": 60}, 3, id="small pages", marks=pytest.mark.slow),
    ],
)
def test_random_graphs_agree_with_float64(limits, counts, seed, open_webgpu):
    # Attention and wide convolutions are large at any scale, and tiny pages would cut them into a million kernels.
    largest_input = limits.binding_bytes if limits else math.inf
    reached = fuzz(Strict(open_webgpu(limits)), "vulkan", counts, seed, largest_input)
    assert reached["refused"] < sum(counts.values()) / 3
    assert reached["donation"] > 0
