"""What NVRTC makes of the schedules. Instructions are counted in the cubin, and their widths are read from the PTX."""

import collections
import re
import struct

import numpy as np
import pytest

import wholestep as ws
from tests.compiler.graphs import graph_of
from wholestep import nn

# From sm_70 on, an instruction has 16 bytes, and its low nine bits name the operation.
FFMA, SHFL, BAR = 0x023, 0x189, 0x11D


@pytest.fixture
def translate(nvrtc):
    """A function from a function and its arguments' shapes to the plan and the source."""
    from wholestep._backends.cuda import executable

    def translated(function, *shapes):
        plan, _, source = executable.translate(graph_of(function, *(np.zeros(x, np.float32) for x in shapes)), {})
        return plan, source.text

    return translated


@pytest.fixture
def operations(nvrtc):
    """A function that counts the operations in the machine code of some source."""

    def count(source, capability):
        if not (target := nvrtc.target_for(capability)).startswith("sm_"):
            pytest.skip(f"this NVRTC does not know sm_{capability}")
        cubin, counts = nvrtc.binary(source, target), collections.Counter()
        table, header_bytes, sections = struct.unpack_from("<Q10xHH", cubin, 0x28)
        for section in range(sections):
            flags, start, size = struct.unpack_from("<8xQ8xQQ", cubin, table + section * header_bytes)
            if flags & 4:  # SHF_EXECINSTR
                counts.update((np.frombuffer(cubin, "<u2", size // 2, start)[::8] & 0x1FF).tolist())
        return counts

    return count


def global_loads(nvrtc, source):
    """How many loads of float32 from global memory have each number of elements."""
    loads = re.findall(r"\bld\.(?!shared|param)(?:[a-z]+\.)*(?:v(\d)\.)?[fb]32", nvrtc.assembly(source, "sm_80"))
    return collections.Counter(int(count or 1) for count in loads)


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_a_slab_of_a_large_product_is_unrolled(capability, translate, operations):
    _, source = translate(ws.matmul, (2048, 256), (256, 2048))
    assert operations(source, capability)[FFMA] >= 8 * 8 * 8


@pytest.mark.parametrize("product", [lambda a, b: a @ b, lambda a, b: a.T @ b.T], ids=["plain", "transposed"])
def test_a_product_loads_128_bits_at_a_time(product, translate, nvrtc):
    assert global_loads(nvrtc, translate(product, (256, 256), (256, 256))[1]).keys() == {4}


def test_rows_that_are_not_aligned_are_loaded_by_element(translate, nvrtc):
    assert global_loads(nvrtc, translate(lambda a, b: a[:, 1:-3] @ b, (512, 68), (64, 511))[1]).keys() == {1}


def test_a_warp_reduces_its_row_by_shuffles_and_meets_no_barrier(translate, operations):
    counts = operations(translate(lambda x: nn.softmax(x, 1), (4096, 128))[1], 90)
    assert (counts[SHFL], counts[BAR]) == (2 * 5, 0)


def test_several_warps_on_one_row_go_through_shared_memory_once(translate, operations):
    counts = operations(translate(lambda x: x.sum(1), (8, 2048))[1], 90)
    assert (counts[SHFL], counts[BAR]) == (5, 2)


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"groups": 16}], ids=str)
def test_a_padded_convolution_and_its_gradients_store_no_padded_image(options, translate):
    def roles(x, w, y):
        result, back = ws.vjp(lambda x, w: nn.conv2d(x, w, padding=1, **options), x, w)
        return result, back(y)

    side = 10 // options.get("stride", 1)
    plan, _ = translate(roles, (2, 16, 10, 10), (16, 16 // options.get("groups", 1), 3, 3), (2, 16, side, side))
    copies = [kernel for kernel in plan.kernels if not set(kernel.writes) & set(plan.outputs) and not kernel.flops]
    assert copies == []
    assert max(buffer.size for kernel in plan.kernels for buffer in kernel.buffers) == 2 * 16 * 10 * 10


def test_the_cnn_compiles_for_the_oldest_gpu_that_this_nvrtc_supports(translate, nvrtc):
    def loss(x, first, second):
        return nn.log_softmax(nn.max_pool2d(nn.conv2d(x, first, padding=2), 2).reshape(8, -1) @ second, 1).sum()

    _, source = translate(ws.grad(loss, (1, 2)), (8, 1, 12, 12), (8, 1, 5, 5), (288, 10))
    assert nvrtc.binary(source, "sm_60" if nvrtc.version() < (13, 0) else "sm_75").startswith(b"\x7fELF")
