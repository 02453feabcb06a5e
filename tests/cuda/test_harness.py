"""The emulator and the double must fail on the faults that they are there to find."""

import numpy as np
import pytest

import wholestep as ws
from tests.cuda import emulator
from wholestep._backends import devices

SOURCE = """
extern "C" __global__ void __launch_bounds__(64) reverse(int* b0, const int* b1) {
    __shared__ int s0[64];
    s0[threadIdx.x] = blockIdx.y * 1000 + blockIdx.x * 100 + threadIdx.x;
    if (threadIdx.x < b1[0]) __syncthreads();
    b0[(blockIdx.y * 3 + blockIdx.x) * 64 + threadIdx.x] = s0[b1[1] - threadIdx.x];
}
extern "C" __global__ void __launch_bounds__(64) copy(int* b0, const int* b1) {
    const int n = blockIdx.x * 64 + threadIdx.x;
    b0[b1[128 + n]] = b0[b1[n]];
}
extern "C" __global__ void __launch_bounds__(64) rotate(int* b0, const int* b1) {
    __shared__ int s0[64];
    s0[threadIdx.x] = __shfl_xor_sync(0xffffffffu, int(threadIdx.x), b1[0]);
    __shfl_xor_sync(0xffffffffu, 0, 1);
    b0[threadIdx.x] = s0[threadIdx.x ^ b1[1]];
}
struct alignas(16) Four { int elements[4]; };
extern "C" __global__ void __launch_bounds__(64) last_of_four(int* b0, const int* b1) {
    const auto four = *(const Four*)&b1[b1[0]];
    b0[threadIdx.x] = four.elements[3];
}
"""
REVERSED = np.add.outer(np.add.outer([0, 1000], [0, 100, 200]), np.arange(64)[::-1])


def run(name, grid, *arrays):
    addresses = [x.ctypes.data for x in arrays]
    emulator.build(SOURCE)[name].run(addresses, grid, 64, [(x.ctypes.data, x.nbytes) for x in arrays])


def reverse(threads_at_barrier=64, last=63):
    result = np.zeros((2, 3, 64), np.int32)
    run("reverse", (3, 2), result, np.int32([threads_at_barrier, last]))
    return result


@pytest.mark.usefixtures("host_compiler")
class TestEmulator:
    def test_threads_meet_at_a_barrier_and_share_memory(self):
        np.testing.assert_array_equal(reverse(), REVERSED)

    def test_a_missing_barrier_is_a_race(self):
        with pytest.raises(emulator.KernelFault, match="race in shared"):
            reverse(threads_at_barrier=0)

    @pytest.mark.parametrize("side", [0, 1], ids=["load", "store"])
    @pytest.mark.parametrize("place, fault", [(6, "race in global"), (70, "race in global"), (128, "outside an")])
    def test_a_stray_access_is_a_fault_even_if_it_changes_no_value(self, side, place, fault):
        zeros, places = np.zeros(129, np.int32)[:128], np.tile(np.arange(128, dtype=np.int32), (2, 1))
        run("copy", (2, 1), zeros, places)
        places[side, 5] = place
        for _ in range(2):
            with pytest.raises(emulator.KernelFault, match=fault):
                run("copy", (2, 1), zeros, places)

    def test_a_barrier_that_some_threads_skip_is_a_fault_in_either_order(self):
        for _ in range(2):
            with pytest.raises(emulator.KernelFault, match="did not all reach"):
                reverse(threads_at_barrier=32)
        np.testing.assert_array_equal(reverse(), REVERSED)

    def test_leaving_shared_memory_is_a_fault(self):
        with pytest.raises(emulator.KernelFault, match="out of bounds"):
            reverse(last=64)

    def test_a_shuffle_stays_in_its_warp_and_orders_no_access_to_memory(self):
        result = np.zeros(64, np.int32)
        run("rotate", (1, 1), result, np.int32([4, 0]))
        np.testing.assert_array_equal(result, np.arange(64) ^ 4)
        with pytest.raises(emulator.KernelFault, match="does not take part"):
            run("rotate", (1, 1), result, np.int32([32, 0]))
        with pytest.raises(emulator.KernelFault, match="race in shared"):
            run("rotate", (1, 1), result, np.int32([4, 1]))

    @pytest.mark.parametrize("start, fault", [(2, "misaligned"), (8, "outside an")])
    def test_a_vector_load_must_be_aligned_and_inside_its_allocation(self, start, fault):
        result, values = np.zeros(64, np.int32), np.arange(4, 16, dtype=np.int32)[:10]
        run("last_of_four", (1, 1), result, values)
        assert result[0] == 11
        values[0] = start
        with pytest.raises(emulator.KernelFault, match=fault):
            run("last_of_four", (1, 1), result, values)


def doubled(x):
    return ws.jit(lambda x: x * 2, device="cuda")(x)


def take_violations(double):
    found = "\n".join(double.finish())
    double.abandon()
    return found


def test_the_double_sees_a_kernel_that_does_not_wait_for_its_upload(double, monkeypatch):
    monkeypatch.setattr("wholestep._backends.cuda.context.Context.await_uploads", lambda self: None)
    with pytest.raises(ws.DeviceError):
        np.asarray(doubled(np.ones(3, np.float32)))
    assert "before its allocation" in take_violations(double)


def test_the_double_sees_pinned_memory_that_is_filled_too_soon(double, monkeypatch):
    from cuda.bindings import driver as cu

    monkeypatch.setattr(cu, "cuEventSynchronize", lambda event: (cu.CUresult.CUDA_SUCCESS,))
    arrays = [ws.device_put(np.float32([n]), "cuda") for n in range(20)]
    assert arrays[0].item() != 0


def test_the_double_sees_memory_that_is_freed_on_the_wrong_stream(double):
    x = ws.device_put(np.ones(3, np.float32), "cuda")
    negate, context = ws.jit(ws.negative), devices.backend("cuda").context
    negate(x)
    context.compute, context.upload = context.upload, context.compute
    del x
    with pytest.raises(ws.DeviceError), context:
        context.collect()
        context.finish()
    assert "after its free" in take_violations(double)


def test_the_double_sees_a_call_with_no_context(double, monkeypatch):
    x = ws.device_put(np.ones(3, np.float32), "cuda")
    for name in ("__enter__", "__exit__"):
        monkeypatch.setattr(f"wholestep._backends.cuda.context.Context.{name}", lambda *_: None)
    with pytest.raises(ws.DeviceError):
        np.asarray(x)
    assert "no current context" in take_violations(double)


def test_the_double_sees_a_write_past_an_allocation(double, monkeypatch):
    monkeypatch.setattr("wholestep._backends.cuda.printer._CudaPrinter.store", lambda _, b, i, x: f"b0[{i} + 1] = {x}")
    with pytest.raises(ws.DeviceError):
        np.asarray(doubled(np.ones(3, np.float32)))
    assert "outside an allocation" in take_violations(double)
