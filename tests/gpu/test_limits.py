"""A device that is opened with low limits refuses whatever exceeds them, so a right answer shows that all were kept."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.gpu.cases import CASES, assert_agrees, places, whole
from wholestep import nn
from wholestep._backends.webgpu.limits import AdapterLimits

PAGE = 4096
TINY = AdapterLimits(binding_bytes=PAGE, buffer_bytes=PAGE)


@pytest.fixture
def tiny(webgpu_within):
    return webgpu_within(TINY)


def launches(device, function, *arguments):
    before = ws.transfer_counts(device)
    assert_agrees(device, function, arguments)
    return (ws.transfer_counts(device) - before).launches


def test_the_default_limits_are_those_of_webgpu_and_are_enforced(webgpu, open_webgpu):
    import wgpu

    native = open_webgpu(AdapterLimits()).device.native
    assert native.limits["max-storage-buffers-per-shader-stage"] == 8
    assert native.limits["max-storage-buffer-binding-size"] == 128 * 2**20
    assert native.limits["max-compute-workgroup-storage-size"] == 16384
    assert native.limits["max-compute-invocations-per-workgroup"] == 256
    assert native.limits["max-compute-workgroups-per-dimension"] == 65535
    with pytest.raises(wgpu.GPUValidationError):
        native.create_buffer(size=256 * 2**20 + 4, usage=wgpu.BufferUsage.STORAGE)


def test_one_of_metals_31_buffers_is_left_for_wgpu():
    assert AdapterLimits.of(AdapterLimits(buffers=31).named()).buffers == 30
    assert AdapterLimits.of(AdapterLimits().named()) == AdapterLimits()


def test_a_kernel_may_read_more_arrays_than_can_be_bound(webgpu):
    dtypes = ["f4", "i1", "u2", "i4", "i8", "f8", "?", "f2"] * 3
    arrays = [whole(5, 13).astype("i4").astype(dtype) for dtype in dtypes]
    assert launches(webgpu, lambda xs: sum(x.astype(ws.float32) * n for n, x in enumerate(xs)), arrays) > 1


def test_a_kernel_may_update_more_arrays_than_can_be_bound(webgpu):
    def rotated(xs):
        total = sum(x.astype(ws.float32) for x in xs)
        return [(total + n).astype(x.dtype) for n, x in enumerate(xs)]

    arrays = [whole(70, dtype=dtype) for dtype in ["f4", "i1", "i8"] * 4]
    assert_agrees(webgpu, rotated, [arrays], donate=0)


def test_a_product_may_have_more_epilogue_operands_than_can_be_bound(webgpu):
    arguments = whole(20, 9), whole(9, 20), [whole(20) for _ in range(10)]
    assert_agrees(webgpu, lambda a, b, terms: sum(terms, a @ b), arguments)


def test_branches_may_nest_deeper_than_their_flags_can_be_bound(webgpu):
    def nested(x, flags):
        return ws.cond(flags[0], lambda x: nested(x + 1, flags[1:]), lambda x: -x, x) if len(flags) else x

    compiled = ws.jit(nested, device=webgpu)
    for depth in (0, 4, 9):
        assert compiled(0.0, np.arange(10) != depth).item() == -depth
    assert compiled(0.0, np.ones(10, bool)).item() == 10


LARGER_THAN_A_PAGE = {
    "map": (lambda x, y: x * y + 1, (whole(9001), whole(9001))),
    "bytes": (lambda x: (x[::-1] + 1, x > 0), (whole(20_001, dtype="i1"),)),
    "long words": (lambda x: x[1:] * x[:-1], (whole(3001, dtype="i8"),)),
    "transpose": (lambda x: x.T + 1, (whole(90, 101),)),
    "uneven reshape": (lambda x: x.T.reshape(101, 90) + 1, (whole(101, 90),)),
    "sums": (lambda x: (x.sum(), x.sum(0), x.max(1)), (whole(90, 101),)),
    "few terms far apart": (lambda x, y: (x.sum(0) + y, x[1:].max(0)), (whole(3, 4001), whole(4001))),
    "many terms far apart": (lambda x: x.sum(0), (whole(11, 3001),)),
    "product of terms far apart": (lambda a, b: a @ b, (whole(2, 3), whole(3, 3001))),
    "long rows": (lambda x: x - x.max(1, keepdims=True), (whole(2, 9001),)),
    "product": (lambda a, b: a @ b, (whole(200, 41), whole(41, 8))),
    "deep product": (lambda a, b: a.T @ b, (whole(900, 9), whole(900, 8))),
    "intermediate": (lambda x, y: (x @ y).T @ x, (whole(70, 5), whole(5, 90))),
    "padding by tests": (lambda x, w: nn.conv2d(x, w, padding=1), (whole(80, 4, 4, 4), whole(4, 4, 3, 3))),
    "padding by a copy": (lambda x, w: nn.conv2d(x, w, padding=1), (whole(1, 4, 40, 40), whole(4, 4, 3, 3))),
    "gather": (lambda x, i: x[i], (whole(300, 8), places(300, 900))),
    "scatter": (lambda x, i, u: x.at[i].add(u), (whole(150, 8), places(150, 100), whole(100, 8))),
    "sorted scatter": (lambda x, i, u: x.at[i].add(u), (whole(200, 8), places(200, 200), whole(200, 8))),
    "running totals": (lambda x: ws.cumulative_sum(x, axis=0), (whole(90, 101),)),
    "loop": (lambda xs: ws.scan(lambda total, x: (total + x, total), xs[0], xs), (whole(6, 301),)),
    "gather from afar": (
        lambda x, i, j: x[i[j]] + 1,
        (whole(2500, 2, dtype="i8"), places(2500, 5000), places(5000, 99)),
    ),
    "gather by its own elements": (lambda x: (x[x[:99]], x[x[:99].reshape(9, 11)].sum(1)), (places(9001, 9001),)),
    "gather beside a row of its own": (lambda x, i: (x[i] - x[0]).sum(1), (whole(3000, 3), places(3000, 20, 11))),
    "each reduction of a gather": (
        lambda x, i: [reduce(x[i], axis=1) for reduce in (ws.max, ws.min, ws.prod, ws.any, ws.all)],
        (whole(3000, 3), places(3000, 20, 4)),
    ),
    "gather of words and bytes": (
        lambda x, y, i: (x[i] * y[i]).sum(1),
        (whole(20_001, dtype="i8"), whole(20_001, dtype="i1"), places(20_001, 20, 11)),
    ),
    "gather kept and reduced": (lambda x, i: (x[i], x[i].sum(1)), (whole(3000, 3), places(3000, 20, 4))),
    "gather of one infinity": (
        lambda x, i: x[i].sum(1),
        (np.where(np.arange(9001) % 1024 == 1023, np.inf, whole(9001)), places(9001, 99, 11)),
    ),
    "sets in pieces": (lambda x, i, u: x.at[i].set(u), (whole(9, 2), places(9, 7, 150), whole(7, 150, 2))),
    "scatter afar": (lambda x, i, u: x.at[i].add(u), (whole(5000, 2), places(9, 40) * 600, whole(40, 2))),
    "sorted scatter afar": (lambda x, i, u: x.at[i].set(u), (whole(9001), places(9001, 300), whole(300))),
    "long loop": (lambda xs: ws.scan(lambda total, x: (total + x, total), xs[0], xs), (whole(31, 301),)),
    "many arrays": (lambda xs: sum(xs), ([whole(1100) for _ in range(8)],)),
}


@pytest.mark.parametrize("name", LARGER_THAN_A_PAGE)
def test_an_array_may_exceed_a_binding(name, tiny):
    assert_agrees(tiny, *LARGER_THAN_A_PAGE[name])


def test_an_array_that_exceeds_a_binding_is_updated_in_place(tiny):
    x = whole(90, 90)
    step = ws.jit(lambda x: ws.roll(x.T, 1) * 2, device=tiny, donate=0)
    assert_array_equal(step(step(ws.device_put(x, tiny))), np.roll(np.roll(x.T, 1).T, 1) * 4)


def test_workgroups_spill_onto_a_second_axis(webgpu_within):
    device = webgpu_within(AdapterLimits(groups=7))
    assert_agrees(device, lambda x: (x + 1, x.sum(1)), [whole(101, 101)])
    with pytest.raises(ws.DeviceError, match="needs 50 workgroups"):
        ws.jit(lambda x: x + 1, device=device)(whole(50 * 256))


def test_more_elements_than_32_bits_can_count_are_refused(webgpu, open_webgpu, monkeypatch):
    monkeypatch.setattr(open_webgpu(AdapterLimits()).device, "capacity", None)
    with pytest.raises(ws.DeviceError, match="32 bits"):
        ws.jit(lambda x: ws.broadcast_to(x, (2**32 + 5,)), device=webgpu)(np.uint8(1))


@pytest.mark.parametrize("name", ["edge tiles", "split product", "softmax", "sums down columns"])
def test_schedules_fit_few_threads_and_little_workgroup_memory(name, webgpu_within):
    assert_agrees(webgpu_within(AdapterLimits(threads=32, shared_bytes=1024)), *CASES[name])


@pytest.mark.slow
def test_more_than_65535_workgroups(webgpu):
    count = 65535 * 256 + 1001
    result = ws.jit(lambda: ws.arange(count) * 3, device=webgpu)()
    assert_array_equal(result, np.arange(count) * 3)
