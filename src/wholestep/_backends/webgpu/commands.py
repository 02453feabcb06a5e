"""Encoding and submitting the commands of one call."""

import collections
import contextlib
import dataclasses
import math
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from wholestep._backends.gpu.driving import Queue, Stretch
from wholestep._backends.gpu.profiling import Timings
from wholestep._backends.gpu.program import Launch
from wholestep._backends.webgpu.array import WebGpuArray
from wholestep._backends.webgpu.compiler import Compiled
from wholestep._backends.webgpu.device import MAX_COMMAND_BUFFERS_AHEAD, Device, Memory, PageOffset
from wholestep._backends.webgpu.pipelines import Pipeline, Pipelines
from wholestep._backends.webgpu.printer import Binding, Shader
from wholestep._backends.webgpu.splitting import in_command_buffers
from wholestep._backends.webgpu.workspace import Slot
from wholestep._compiler.expr import Buffer
from wholestep._compiler.plan import HostArray, unique
from wholestep._graph.core import Host


@dataclasses.dataclass(eq=False)
class _Dispatch:
    shader: Shader
    pipeline: Pipeline
    bind_group: Any = None


class BindGroups:
    """A program's dispatches, with bind groups that are built again only where a buffer's memory has changed."""

    def __init__(self, device: Device, pipelines: Pipelines, compiled: Compiled) -> None:
        self._device, self._places = device, compiled.places
        self._dispatches = {x: _Dispatch(shader, pipelines.of(shader)) for x, shader in compiled.shaders.items()}
        # The scratch buffers all lie in one memory, and count as None.
        self._users: dict[Buffer | None, list[_Dispatch]] = collections.defaultdict(list)
        for launch, dispatch in self._dispatches.items():
            for buffer in unique(map(self._key, launch.buffers)):
                self._users[buffer].append(dispatch)
        self._bound: dict[Buffer | None, int] = {}  # the serial number of the memory in the bind groups

    def bind(self, memories: dict[Buffer | None, Memory]) -> None:
        for buffer, memory in memories.items():
            if self._bound.get(buffer) != memory.serial:
                for dispatch in self._users.get(buffer, ()):
                    dispatch.bind_group = None
                self._bound[buffer] = memory.serial
        for dispatch in self._dispatches.values():
            if dispatch.bind_group is None:
                resources = (self._resource(binding, memories) for binding in dispatch.shader.bindings)
                entries = [{"binding": number, "resource": x} for number, x in enumerate(resources)]
                dispatch.bind_group = self._device.native.create_bind_group(
                    layout=dispatch.pipeline.layout, entries=entries
                )

    def locate(self, buffer: Buffer, memories: dict[Buffer | None, Memory]) -> tuple[Memory, PageOffset]:
        return memories[self._key(buffer)], self._places.get(buffer, (0, 0))

    def encode(self, encoder: Any, launches: Iterable[Launch]) -> None:
        """Each dispatch sees what the earlier ones wrote."""
        compute = encoder.begin_compute_pass()
        for launch in launches:
            dispatch = self._dispatches[launch]
            compute.set_pipeline(dispatch.pipeline.native)
            compute.set_bind_group(0, dispatch.bind_group)
            compute.dispatch_workgroups(*launch.grid)
        self._device.finished.encode(compute)
        compute.end()

    def _key(self, buffer: Buffer) -> Buffer | None:
        return None if buffer in self._places else buffer

    def _resource(self, binding: Binding, memories: dict[Buffer | None, Memory]) -> dict[str, Any]:
        page = self._device.limits.page
        size = min(page, binding.buffer.bytes - binding.page * page)
        memory, (first, offset) = self.locate(binding.buffer, memories)
        return {"buffer": memory.pages[first + binding.page], "offset": offset, "size": size + -size % 4}


class Commands(Queue):
    """The memory of one call, and its commands that are not yet submitted."""

    def __init__(self, device: Device, groups: BindGroups) -> None:
        self._device, self._groups = device, groups
        self.memories: dict[Buffer | None, Memory] = {}  # what kernels use for each buffer
        self.copies_out: list[tuple[Memory, Memory]] = []  # from a slot or another result, to a result
        self._encoders: list[Any] = []  # one for each command buffer
        self._passes = 0  # of kernels, in those
        self._filled: list[tuple[Slot, WebGpuArray]] = []  # the slots that the next submission fills

    def fill(self, slot: Slot, array: WebGpuArray) -> None:
        if not slot.holds(array):
            slot.copy_of = None
            self._device.copy(self._open_encoder(), array.memory, slot.memory)
            self._filled.append((slot, array))

    def launch(self, stretch: Stretch) -> None:
        if self._passes:
            self._submit()
        self._groups.bind(self.memories)  # a callback may have called this program with other memory
        for launches in in_command_buffers(stretch.launches):
            if self._passes == MAX_COMMAND_BUFFERS_AHEAD:
                self._submit()
            self._encode(launches)

    def finish(self) -> None:
        for source, result in self.copies_out:
            self._device.copy(self._open_encoder(), source, result)

    def start_reading(self, arrays: Sequence[HostArray]) -> Callable[[], list[Host]]:
        hosts = [np.empty(*array.type) for array in arrays]
        places = [self._groups.locate(array.buffer, self.memories) for array in arrays]
        reads = [
            self._device.start_reading(self._open_encoder(), memory, host, place)
            for host, (memory, place) in zip(hosts, places, strict=True)
        ]
        self._submit()
        return lambda: [read() for read in reads]

    def write(self, array: HostArray, contents: Host) -> None:
        memory, place = self._groups.locate(array.buffer, self.memories)
        self._submit()
        self._device.write(memory, contents, place)

    def wait(self) -> None:
        self._submit()
        self._device.wait()

    def unlocked(self) -> contextlib.AbstractContextManager[None]:
        return self._device.released()

    def _open_encoder(self) -> Any:
        self._encoders = self._encoders or [self._device.encoder()]
        return self._encoders[-1]

    def _encode(self, launches: Sequence[Launch]) -> None:
        """Encode a pass, in a command buffer that has no other."""
        if self._passes:
            self._encoders.append(self._device.encoder())
        self._groups.encode(self._open_encoder(), launches)
        self._passes += 1

    def _submit(self) -> None:
        encoders, passes, self._encoders, self._passes = self._encoders, self._passes, [], 0
        if encoders:
            self._device.submit(encoders, passes)
        while self._filled:
            slot, array = self._filled.pop()
            slot.copy_of = weakref.ref(array), array.memory.version


class TimedCommands(Commands):
    """It runs one launch at a time, and notes the seconds that each takes beyond those of an empty submission."""

    def __init__(self, device: Device, groups: BindGroups) -> None:
        super().__init__(device, groups)
        self.timings: Timings = []
        self._overhead = min(self._seconds([]) for _ in range(5))

    def launch(self, stretch: Stretch) -> None:
        self.wait()
        self._groups.bind(self.memories)
        self.timings += [(x, max(self._seconds([x]) - self._overhead, math.ulp(0))) for x in stretch.launches]

    def _seconds(self, launches: Sequence[Launch]) -> float:
        self._encode(launches)
        start = time.perf_counter()
        self.wait()
        return time.perf_counter() - start
