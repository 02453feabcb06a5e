"""Long calls are split into short command buffers, and one that the system kills is an error."""

import threading
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.gpu.cases import CASES, assert_agrees, whole
from wholestep._backends import devices
from wholestep._backends.webgpu import splitting
from wholestep._backends.webgpu.backend import open_device


@pytest.fixture
def own_device(webgpu, monkeypatch):
    """A device that this test may lose. `submitted` has the number of command buffers in each submission."""
    backend = open_device(webgpu)
    monkeypatch.setitem(devices._opened, webgpu, backend)
    device, queue = backend.device, backend.device.native.queue
    device.submitted, device.kills, submit = [], None, queue.submit

    def submit_or_kill(buffers):
        device.submitted.append(len(buffers))
        killed, device.kills = device.kills, None
        submit([x for number, x in enumerate(buffers) if number != killed])

    monkeypatch.setattr(queue, "submit", submit_or_kill)
    monkeypatch.setattr(splitting, "MAX_WORK", 2**20)
    return device


def test_a_long_kernel_is_shared_among_command_buffers_of_one_submission(own_device, webgpu):
    a, b = whole(128, 100), whole(100, 128)  # 3.3 million operations, in 16 workgroups
    product = ws.jit(ws.matmul, device=webgpu)
    result = product(a, b)
    assert own_device.submitted == [4]
    assert_array_equal(result, a @ b)
    assert sum(kernel.flops for kernel in ws.profile(product, a, b).kernels) == 2 * 128 * 100 * 128


def test_a_call_of_very_many_command_buffers_is_submitted_in_parts(own_device, webgpu):
    def double(x):
        return ws.scan(lambda x, _: (x * 2 % 1009, None), x, None, length=70)[0]

    assert_agrees(webgpu, double, [np.arange(60_000, dtype=np.int32)])
    assert max(own_device.submitted) == 64


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sums along rows", "convolution", "sorted scatter", "branches", "running totals"])
def test_each_schedule_may_be_split(name, webgpu, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_WORK", 2**13)
    assert_agrees(webgpu, *CASES[name])


@pytest.mark.parametrize("killed", [0, 2, 3])
def test_a_killed_command_buffer_is_an_error_at_the_next_read_and_from_then_on(killed, own_device, webgpu):
    product, a = ws.jit(ws.matmul, device=webgpu), whole(128, 100)
    earlier = product(a, a.T)
    own_device.kills = killed
    result = product(a, a.T)
    for use in (lambda: np.asarray(result), lambda: np.asarray(earlier), lambda: product(a, a.T)):
        with pytest.raises(ws.DeviceError, match="did not finish its work"):
            use()


def test_a_killed_read_gives_no_zeros(own_device, webgpu):
    array = ws.device_put(np.ones(3, np.float32), webgpu)
    own_device.kills = 0
    with pytest.raises(ws.DeviceError, match="did not finish its work"):
        np.asarray(array)


def test_a_wait_that_would_never_end_is_given_up(own_device, webgpu, monkeypatch):
    own_device.patience, never = 600, threading.Event()
    assert ws.jit(lambda x: x + 1, device=webgpu)(np.int32(1)).item() == 2
    own_device.patience = 1
    promise = types.SimpleNamespace(sync_wait=never.wait)
    monkeypatch.setattr(own_device.native.queue, "on_submitted_work_done_async", lambda: promise)
    with pytest.raises(ws.DeviceError, match="did not finish its work"):
        own_device.wait()
    never.set()
