"""Finding out that the system has killed a command buffer.

On Metal, wgpu then either reports success or never reports anything. So the device counts the command buffers that
reach their end, every read brings that count back with it, and a wait has a limit.
"""

import concurrent.futures
import threading
from typing import Any

import numpy as np
import wgpu

COUNT_BYTES = 4
_COUNTING_SHADER = """
@group(0) @binding(0) var<storage, read_write> finished: u32;
@compute @workgroup_size(1) fn main() { finished += 1u; }
"""


class FinishedCount:
    """A number on the device, to which each command buffer of kernels adds one as its last act."""

    def __init__(self, native_device: Any) -> None:
        # It starts at 1, since a read that was itself killed gives 0.
        self.expected = 1
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC
        self.buffer = native_device.create_buffer_with_data(data=np.ones(1, np.uint32), usage=usage)
        module = native_device.create_shader_module(code=_COUNTING_SHADER)
        self._pipeline = native_device.create_compute_pipeline(layout="auto", compute={"module": module})
        self._bind_group = native_device.create_bind_group(
            layout=self._pipeline.get_bind_group_layout(0),
            entries=[{"binding": 0, "resource": {"buffer": self.buffer}}],
        )

    def encode(self, compute_pass: Any) -> None:
        """Metal runs the dispatches of one pass in order. It could run a pass of its own sooner."""
        compute_pass.set_pipeline(self._pipeline)
        compute_pass.set_bind_group(0, self._bind_group)
        compute_pass.dispatch_workgroups(1)


def falls_short(found: int, expected: int) -> bool:
    """Whether a count that wraps round at 32 bits is behind."""
    return 0 < (expected - found) % 2**32 < 2**31


def resolves_within(promise: Any, seconds: int) -> bool:
    """Wait for a promise of wgpu's, which has no limit of its own, and raise what it raises."""
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def wait() -> None:
        try:
            outcome.set_result(promise.sync_wait())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=wait, name="wholestep-gpu-wait", daemon=True).start()
    for _ in range(seconds):  # so that the time for which the process is suspended counts as one second
        if concurrent.futures.wait([outcome], 1).done:
            outcome.result()
            return True
    return False
