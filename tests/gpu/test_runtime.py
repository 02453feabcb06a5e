import collections
import gc
import os
import sys
import threading
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.gpu.cases import whole
from wholestep import nn
from wholestep._backends import devices
from wholestep._backends.webgpu import adapters
from wholestep._backends.webgpu.backend import open_device
from wholestep._backends.webgpu.limits import AdapterLimits


@pytest.fixture
def memory(webgpu):
    gc.collect()
    return devices.backend(webgpu).device


@pytest.fixture
def calls(memory, monkeypatch):
    """How often each method of the wgpu device and its queue is called."""
    counts = collections.Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: counts.update([name]) or real(*a, **k))

    for name in ("create_bind_group", "create_compute_pipeline", "create_shader_module"):
        count(memory.native, name)
    count(memory.native.queue, "submit")
    return counts


def descend(weights, x):
    loss, grads = ws.value_and_grad(lambda w: ((x @ w["matrix"] + w["bias"]) ** 2).mean())(weights)
    return ws.tree.map(lambda w, g: w - 0.01 * g, weights, grads), loss


def classify(weights, x, labels):
    loss, grad = ws.value_and_grad(lambda w: nn.cross_entropy(x @ w, labels))(weights)
    return weights - grad, loss


def weights():
    return {"matrix": whole(6, 4), "bias": whole(4)}


def test_a_step_uploads_its_batch_and_nothing_comes_back_until_it_is_read(webgpu):
    step, x = ws.jit(descend, device=webgpu, donate=0), whole(8, 6)
    start = ws.transfer_counts(webgpu)
    state, loss = step(weights(), x)
    first = ws.transfer_counts(webgpu)
    assert ((first - start).uploads, (first - start).uploaded_bytes) == (3, 4 * (24 + 4 + 48))
    for _ in range(5):
        state, loss = step(state, x)
    assert vars(ws.transfer_counts(webgpu) - first) == {
        "uploads": 5,
        "uploaded_bytes": 5 * x.nbytes,
        "downloads": 0,
        "downloaded_bytes": 0,
        "status_reads": 0,
        "submissions": 5,
        "launches": 5 * (first - start).launches,
    }
    loss.item()
    read = ws.transfer_counts(webgpu) - first
    assert (read.downloads, read.downloaded_bytes) == (1, 4)


def test_launches_are_counted_for_each_kernel_and_each_iteration_of_a_loop(webgpu):
    def launches(function, *arguments):
        before = ws.transfer_counts(webgpu)
        ws.jit(function, device=webgpu)(*arguments)
        return (ws.transfer_counts(webgpu) - before).launches

    assert launches(lambda x: ws.tanh(x * 2 + 1), whole(99)) == 1
    assert launches(lambda a, b: nn.relu(a @ b + 1), whole(9, 8), whole(8, 7)) == 1
    assert launches(lambda x: x - x.max(1, keepdims=True), whole(9, 80)) == 1
    # One launch fills the carry and one clears the counter. Each iteration then updates both.
    loop = lambda x, n: ws.scan(lambda x, _: (x * x, None), x, None, length=n)[0]  # noqa: E731
    assert launches(lambda x: loop(x, 30), whole(5)) - launches(lambda x: loop(x, 20), whole(5)) == 2 * 10


def test_the_host_devices_count_nothing():
    ws.jit(lambda x: x + 1, device="interpreter")(whole(3))
    assert set(vars(ws.transfer_counts("interpreter")).values()) == {0}
    with pytest.raises(ws.ArgumentError, match="no device 'gpu'"):
        ws.transfer_counts("gpu")


def test_later_steps_build_nothing_and_are_one_submission_each(webgpu, calls, memory):
    step = ws.jit(descend, device=webgpu, donate=0)
    batches = [ws.device_put(whole(8, 6), webgpu) for _ in range(4)] + [whole(8, 6)]
    state, loss = step(weights(), batches[0])
    assert calls["create_bind_group"] > 0
    loss.item()
    calls.clear()
    losses, used = [], memory.used
    for x in batches:
        state, loss = step(state, x)
        losses.append(loss)
    assert calls == {"submit": 5}
    assert memory.used == used + 4 * 4


def test_equal_kernels_share_a_pipeline(webgpu, calls):
    ws.jit(lambda xs, w: [x @ w + 0.125 for x in xs], device=webgpu)([whole(5, 7) for _ in range(3)], whole(7, 6))
    assert (calls["create_compute_pipeline"], calls["create_bind_group"]) == (1, 3)


@pytest.mark.parametrize("size", [5, 2**20 + 1], ids=["through slots", "bound in place"])
def test_results_and_arguments_of_earlier_calls_keep_their_values(size, webgpu):
    double, x, y = ws.jit(lambda x: x * 2, device=webgpu), whole(size), whole(size)
    on_device, borrowed = ws.device_put(x, webgpu), y.copy()
    results = [double(on_device), double(borrowed), double(on_device), double(on_device)]
    borrowed[:] = 0
    results.append(double(results[1]))
    for result, expected in zip([on_device, *results], [x, 2 * x, 2 * y, 2 * x, 2 * x, 4 * y], strict=True):
        assert_array_equal(result, expected)


def test_a_function_sees_state_that_another_has_updated_in_place(webgpu):
    read, advance = ws.jit(lambda x: x + 0, device=webgpu), ws.jit(lambda x: x + 1, device=webgpu, donate=0)
    state = ws.device_put(ws.zeros(3), webgpu)
    for step in range(3):
        assert read(state).tolist() == [step] * 3
        state = advance(state)


@pytest.mark.parametrize("label, dtype", [(4, "i4"), (-1, "i1"), (200, "u1"), (2**40 + 1, "i8"), (-(2**32), "i8")])
def test_a_bad_label_is_reported_as_on_the_host_and_leaves_the_state(label, dtype, webgpu):
    start, x, good, bad = whole(6, 4), whole(3, 6), np.array([0, 3, 1], dtype), np.array([0, label, 1], dtype)
    with pytest.raises(IndexError) as on_host:
        ws.jit(classify, device="interpreter")(start, x, bad)
    step, state = ws.jit(classify, device=webgpu, donate=0), ws.device_put(start, webgpu)
    before = ws.transfer_counts(webgpu)
    with pytest.raises(ws.BoundsError) as on_device:
        step(state, x, bad)
    assert str(on_device.value) == str(on_host.value)
    assert_array_equal(state, start)
    state, _ = step(state, x, good)
    assert not np.array_equal(state, start)
    assert (ws.transfer_counts(webgpu) - before).status_reads == 2


def test_only_a_branch_that_is_taken_reports_its_index(webgpu):
    def look(x, i, flag):
        return ws.cond(flag, lambda: nn.softmax(x @ x, 1)[i], lambda: x[0])

    compiled, x = ws.jit(look, device=webgpu), whole(20, 20)
    assert_array_equal(compiled(x, 77, np.False_), x[0])
    with pytest.raises(IndexError, match="77"):
        compiled(x, 77, np.True_)


def test_memory_is_given_back_with_the_last_reference(webgpu, memory):
    used, function = memory.used, ws.jit(lambda x: (x @ x) @ x, device=webgpu)
    result = function(ws.device_put(whole(40, 40), webgpu))
    assert memory.used >= used + 2 * result.nbytes
    del function, result
    gc.collect()
    assert memory.used == used


def test_programs_for_many_shapes_share_their_scratch_memory_and_their_slots(webgpu, memory):
    used, function = memory.used, ws.jit(lambda x, w: ((x @ x.T) @ x @ w).max(), device=webgpu)
    w, held = ws.device_put(np.ones((4, 2000), np.float32), webgpu), []
    for rows in (200, 170):
        assert function(np.ones((rows, 4), np.float32), w).item() == 16 * rows
        held.append(memory.used - used)
    assert held[1] == held[0] >= 4 * 200 * 200


def test_a_long_loop_is_submitted_in_parts_with_the_same_result(webgpu, monkeypatch):
    monkeypatch.setattr("wholestep._backends.webgpu.executable.MAX_LAUNCHES", 7)
    rows, before = np.arange(55, dtype=np.int32).reshape(11, 5), ws.transfer_counts(webgpu)

    def fold(rows):
        return ws.scan(lambda total, row: ws.scan(lambda c, x: (c * 3 + x, c), total % 1009, row), 1, rows)

    for found, expected in zip(ws.jit(fold, device=webgpu)(rows), fold(ws.asarray(rows)), strict=True):
        assert_array_equal(found, expected)
    assert (ws.transfer_counts(webgpu) - before).submissions > 11


def test_a_callback_takes_and_gives_an_array_of_many_pages(webgpu_within):
    device, x = webgpu_within(AdapterLimits(binding_bytes=4096)), np.arange(3001, dtype=np.int16)
    assert_array_equal(ws.jit(lambda x: ws.pure_callback(np.flip, x, x + 1) * 2, device=device)(x), 2 * (x + 1)[::-1])


def test_a_program_that_cannot_fit_is_refused_with_its_sizes(webgpu, memory, monkeypatch):
    monkeypatch.setattr(memory, "capacity", memory.capacity or 2**34)  # a discrete GPU does not tell its own
    with pytest.raises(ws.DeviceMemoryError, match=r"results \(4,000,000,000,000\).*bytes of [\d,]+ are in use"):
        ws.jit(lambda x: x[:, None] * x, device=webgpu)(whole(10**6))


def test_running_out_of_memory_in_a_call_leaves_the_donated_state(webgpu, memory, monkeypatch):
    step = ws.jit(lambda x: (x + 1, ws.tile(x, (1000,))), device=webgpu, donate=0)
    state, kept = step(ws.zeros(5))
    monkeypatch.setattr(memory, "capacity", memory.used + 19_999)
    with pytest.raises(MemoryError, match="20,000 bytes are needed for a result"):
        step(state)
    del kept
    assert step(state)[0].tolist() == [2] * 5


def test_an_allocation_that_the_driver_refuses_is_a_clear_error(webgpu, memory, monkeypatch):
    import wgpu

    def refuse(**_):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    monkeypatch.setattr(memory.native, "create_buffer", refuse)
    with pytest.raises(ws.DeviceMemoryError, match=r"4,800 bytes are needed for an array of shape \(30, 40\)"):
        ws.device_put(whole(30, 40), webgpu)


def test_threads_may_share_a_function(webgpu):
    function, results = ws.jit(lambda x, i: x[i] * 2, device=webgpu), {}

    def work(n):
        results[n] = [function(np.full(3, n + k, np.float32), 1).item() for k in range(10)]

    threads = [threading.Thread(target=work, args=(n,)) for n in (100, 200, 300)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: [2 * (n + k) for k in range(10)] for n in (100, 200, 300)}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_instead_of_a_hang(webgpu):
    array = ws.device_put(whole(3), webgpu)
    if (child := os.fork()) == 0:
        try:
            np.asarray(array)
        except ws.DeviceError as error:
            os._exit(7 * ("spawn" in str(error)))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_explain_and_profile_show_each_launch_and_change_nothing(webgpu):
    step, start, x = ws.jit(descend, device=webgpu, donate=0), weights(), whole(8, 6)
    state = ws.device_put(start, webgpu)
    explanation = ws.explain(step, state, x)
    assert "@compute @workgroup_size" in explanation.source
    assert "launch contract 8x4 over 6" in explanation.loops
    before = ws.transfer_counts(webgpu)
    kernels = ws.profile(step, state, x).kernels
    assert ws.transfer_counts(webgpu) == before
    assert len(kernels) == explanation.loops.count("launch ")
    assert all(kernel.seconds > 0 for kernel in kernels)
    assert_array_equal(state["matrix"], start["matrix"])


def adapter(kind, backend="Vulkan"):
    return types.SimpleNamespace(info={"adapter_type": kind, "backend_type": backend, "device": f"a {kind}"})


@pytest.fixture
def offer(optional_import, monkeypatch):
    """Has wgpu find these adapters."""
    gpu = optional_import("wgpu.backends.wgpu_native").gpu
    return lambda *found: monkeypatch.setattr(gpu, "enumerate_adapters_sync", lambda: found)


def test_the_best_adapter_of_the_named_kind_is_taken(offer):
    ranked = [adapter("DiscreteGPU"), adapter("IntegratedGPU"), adapter("Unknown"), adapter("CPU")]
    for best in range(4):
        offer(adapter("DiscreteGPU", "OpenGL"), *reversed(ranked[best:]))
        assert adapters.find_adapter("vulkan") is ranked[best]


def test_an_absent_adapter_is_an_error_that_says_what_to_install(offer, monkeypatch):
    offer(adapter("CPU", "OpenGL"))
    monkeypatch.setattr(sys, "platform", "linux")
    with pytest.raises(ws.DeviceError, match=r"no Vulkan adapter.*mesa-vulkan-drivers"):
        open_device("vulkan")
    with pytest.raises(ws.DeviceError, match="needs macOS"):
        open_device("metal")
    monkeypatch.setitem(sys.modules, "wgpu.backends", None)
    with pytest.raises(ws.DeviceError, match=r"pip install .*\[webgpu\]"):
        open_device("vulkan")
