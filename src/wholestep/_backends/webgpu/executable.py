"""Running a compiled program: one submission for each stretch, which is usually one for the call.

A bind group names buffers, so it lasts only while they stay the same. Donated state and scratch memory do. Host
arguments, and small arguments and results, pass through slots. That leaves large arrays that are not donated: they are
bound where they lie, which costs less than a copy would.
"""

import collections
from collections.abc import Sequence

import numpy as np

from wholestep._backends.gpu.counters import GpuBackend
from wholestep._backends.gpu.driving import Driver, Stretch, cut_into_stretches, pauses_while_overwriting
from wholestep._backends.gpu.profiling import Timings
from wholestep._backends.interface import Executable, Storage
from wholestep._backends.webgpu.array import WebGpuArray
from wholestep._backends.webgpu.commands import BindGroups, Commands, TimedCommands
from wholestep._backends.webgpu.compiler import Compiled
from wholestep._backends.webgpu.device import MAX_COMMAND_BUFFERS_AHEAD, Device, Memory
from wholestep._backends.webgpu.pipelines import Pipelines
from wholestep._backends.webgpu.splitting import in_command_buffers
from wholestep._backends.webgpu.workspace import Slot, Workspace, Workspaces, slot_size
from wholestep._compiler.expr import Buffer
from wholestep._graph.core import Type

# A loop is written out to at most this many launches in one submission.
MAX_LAUNCHES = 2048
_MAX_SLOT_BYTES = 2**22


class WebGpuExecutable(Executable):
    def __init__(
        self,
        backend: GpuBackend,
        device: Device,
        workspaces: Workspaces,
        pipelines: Pipelines,
        compiled: Compiled,
        results: Sequence[Type],
    ) -> None:
        self._backend, self._device, self._workspaces = backend, device, workspaces
        self._blocks, self._results = compiled.blocks, results
        self.program = program = compiled.program
        self._parts = cut_into_stretches(program.steps, MAX_LAUNCHES)
        self.pauses_while_overwriting = pauses_while_overwriting(program, self._parts) or any(
            len(in_command_buffers(part.launches)) > MAX_COMMAND_BUFFERS_AHEAD
            for part in self._parts
            if isinstance(part, Stretch)
        )
        self._groups = BindGroups(device, pipelines, compiled)
        self._donated = set(program.inputs) & set(program.outputs)
        self._used = self._donated.union(*(step.reads for step in program.steps))
        self._slots: dict[Buffer, Slot] = {}  # the workspace keeps a slot only while some program refers to it

    def run(self, inputs: tuple[Storage, ...]) -> list[Storage]:
        device, driver = self._device, Driver(self.program)
        with driver.reporting(self._backend), device.using(), self._workspaces.borrow() as workspace:
            call = Commands(device, self._groups)
            results = self._prepare(call, workspace, inputs)
            given = zip(inputs, self.program.inputs, strict=True)
            sent = [buffer.bytes for x, buffer in given if buffer in self._used and not isinstance(x, WebGpuArray)]
            self._backend.count(uploads=sum(map(bool, sent)), uploaded_bytes=sum(sent))
            driver.run(self._parts, call)
            return [WebGpuArray(self._backend, device, *t, x) for t, x in zip(self._results, results, strict=True)]

    def time_launches(self, inputs: tuple[Storage, ...]) -> Timings:
        with self._device.using(), self._workspaces.borrow() as workspace:
            call = TimedCommands(self._device, self._groups)
            self._prepare(call, workspace, inputs)
            Driver(self.program).run(self._parts, call)
        return call.timings

    def _prepare(self, call: Commands, workspace: Workspace, inputs: tuple[Storage, ...]) -> list[Memory]:
        """Give each buffer its memory, and bring the arguments in. It returns the memory of each result."""
        device, program, memories = self._device, self.program, call.memories
        taken: collections.Counter[int] = collections.Counter()

        def slot_for(buffer: Buffer) -> Slot:
            size = slot_size(buffer.bytes)
            self._slots[buffer] = slot = workspace.slot(size, taken[size])
            taken[size] += 1
            memories[buffer] = slot.memory
            return slot

        memories[None] = workspace.scratch(self._blocks, self)
        for buffer, given in zip(program.inputs, inputs, strict=True):
            if buffer not in self._used:
                continue
            if not isinstance(given, WebGpuArray):
                if buffer in self._donated or buffer.bytes > _MAX_SLOT_BYTES:
                    memories[buffer] = device.allocate(buffer.bytes, "an argument")
                else:
                    slot_for(buffer).copy_of = None
                device.write(memories[buffer], np.asarray(given))
            elif buffer in self._donated or buffer.bytes > _MAX_SLOT_BYTES:
                memories[buffer] = given.memory
                given.memory.version += buffer in self._donated
            else:
                call.fill(slot_for(buffer), given)
        results = []
        for buffer in program.outputs:
            result = memories[buffer] if buffer in self._donated else device.allocate(buffer.bytes, "a result")
            if buffer not in memories and buffer.bytes <= _MAX_SLOT_BYTES:
                slot_for(buffer).copy_of = None
            if memories.setdefault(buffer, result) is not result:
                call.copies_out.append((memories[buffer], result))
            results.append(result)
        if program.status is not None:
            slot_for(program.status).copy_of = None
        return results
