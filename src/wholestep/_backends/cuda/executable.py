"""Running a program on a GPU, and the back end that compiles them.

A CUDA graph fixes the arguments of its kernels, but each call has inputs and outputs of its own. So kernels find those
through a table of addresses, which each call writes before it launches the graph. No array is copied in or out, and
the graph never changes. The table is at the start of the arena, followed by the status and the scratch buffers.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from wholestep._backends.cuda import kernels, nvrtc
from wholestep._backends.cuda.device import CudaArray, Device
from wholestep._backends.cuda.kernels import Graphs, Kernels
from wholestep._backends.cuda.memory import ALIGNMENT, Block, aligned, size_text
from wholestep._backends.cuda.printer import Source, print_program
from wholestep._backends.gpu.driving import Driver, Queue, Stretch, cut_into_stretches, pauses_while_overwriting
from wholestep._backends.gpu.profiling import Timings, profile_launches
from wholestep._backends.gpu.program import GpuProgram, Limits
from wholestep._backends.gpu.schedule import schedule
from wholestep._backends.gpu.target import GPU_TARGET
from wholestep._backends.gpu.text import program_text
from wholestep._backends.interface import Executable, KernelProfile, Storage
from wholestep._base.forks import released
from wholestep._compiler import arena
from wholestep._compiler.expr import Buffer
from wholestep._compiler.pipeline import compiling, make_plan
from wholestep._compiler.plan import HostArray, Plan, unique
from wholestep._compiler.text import plan_text
from wholestep._graph.core import Graph, Host

# Every CUDA GPU offers this much.
LIMITS = Limits(threads=256, shared_bytes=48 << 10, groups=65535, vector_bytes=16, has_shuffles=True)
_ENTRY = np.dtype(np.uint64)


class CudaBackend(Device):
    def compile(self, graph: Graph, donated: Mapping[int, int]) -> "CudaExecutable":
        return CudaExecutable(self, graph, donated)

    def describe(self, graph: Graph, donated: Mapping[int, int]) -> dict[str, str]:
        with compiling:
            plan, program, source = translate(graph, donated)
            levels = {"plan": plan_text(plan), "loops": program_text(program), "source": source.text}
        return {**levels, "assembly": nvrtc.assembly(source.text, self.target)}

    def profile(
        self, graph: Graph, donated: Mapping[int, int], inputs: tuple[Storage, ...], repeats: int
    ) -> list[KernelProfile]:
        return self.compile(graph, donated).profile(inputs, repeats)


def translate(graph: Graph, donated: Mapping[int, int]) -> tuple[Plan, GpuProgram, Source]:
    with compiling:
        plan = make_plan(graph, donated, GPU_TARGET)
        program = schedule(plan, LIMITS)
        return plan, program, print_program(program)


@dataclasses.dataclass(frozen=True, slots=True)
class _Call:
    """The memory of one call. It must be kept until the last of the call's work has been queued."""

    table: list[int]
    outputs: list[Storage]
    blocks: list[Block]


class CudaExecutable(Executable):
    def __init__(self, device: Device, graph: Graph, donated: Mapping[int, int]) -> None:
        _, program, source = translate(graph, donated)
        self._device, self._program, self._donated = device, program, dict(donated)
        self._outputs = [
            (y.shape, y.dtype, buffer.bytes) for y, buffer in zip(graph.outputs, program.outputs, strict=True)
        ]
        self._parts = cut_into_stretches(program.steps, kernels.MAX_NODES)
        self.pauses_while_overwriting = pauses_while_overwriting(program, self._parts)
        self._graphs: Graphs | None = None

        used = {buffer for step in program.steps for buffer in step.reads}
        self._borrowed = [n for n, buffer in enumerate(program.inputs) if buffer in used and n not in donated.values()]
        tabled = unique([*program.inputs, *program.outputs])
        self._status = aligned(len(tabled) * _ENTRY.itemsize)
        scratch, scratch_bytes = arena.place(program.steps, program.scratch, ALIGNMENT)
        offsets = {buffer: self._status + ALIGNMENT + offset for buffer, offset in scratch.items()}
        offsets |= {buffer: n * _ENTRY.itemsize for n, buffer in enumerate(tabled)}
        offsets |= {program.status: self._status} if program.status else {}
        self._offsets = offsets
        self._arena_bytes = self._status + ALIGNMENT + scratch_bytes

        given, fresh = (sum(x.bytes for x in part) for part in (program.inputs, tabled[len(program.inputs) :]))
        self._sizes = f"a call with {size_text(given)} of inputs, {size_text(fresh)} of new outputs and "
        self._sizes += f"{size_text(scratch_bytes)} of scratch"
        arguments = {launch: [offsets[buffer] for buffer in launch.buffers] for launch in program.launches}
        binary = nvrtc.binary(source.text, device.target)
        with device.context:
            self._kernels = Kernels(device.context, binary, source.names, arguments)

    def run(self, inputs: tuple[Storage, ...]) -> list[Storage]:
        driver = Driver(self._program)
        with driver.reporting(self._device), self._device.context:
            call = self._prepare(inputs, counted=True)
            with self._arena(call) as start:
                if (graphs := self._graphs) is None or graphs.arena != start:
                    graphs = self._graphs = Graphs(self._kernels, self._parts, start)
                driver.run(self._parts, _Queue(self._device, graphs.launch, self._locator(call, start)))
        return call.outputs

    def profile(self, inputs: tuple[Storage, ...], repeats: int) -> list[KernelProfile]:
        return profile_launches(lambda: self._time_launches(inputs), repeats)

    def _time_launches(self, inputs: tuple[Storage, ...]) -> Timings:
        device = self._device
        timings: Timings = []
        own = [
            device.copy(x) if n in self._donated.values() and isinstance(x, CudaArray) else x
            for n, x in enumerate(inputs)
        ]

        def launch(stretch: Stretch) -> None:
            timings.extend(zip(stretch.launches, self._kernels.time(stretch.launches, start), strict=True))

        with device.context:
            call = self._prepare(own, counted=False)
            with self._arena(call) as start:
                Driver(self._program).run(self._parts, _Queue(device, launch, self._locator(call, start)))
        return timings

    def _prepare(self, inputs: Sequence[Storage], *, counted: bool) -> _Call:
        """Upload the inputs that are on the host, and allocate the outputs."""
        device = self._device
        table = [x.block.address if isinstance(x, CudaArray) else 0 for x in inputs]
        outputs: list[Storage] = []
        blocks: list[Block] = []
        sent: list[Host] = []
        if on_host := {n: x for n in self._borrowed if isinstance(x := inputs[n], np.ndarray)}:
            sent += on_host.values()
            block, addresses = device.send(sent, f"the inputs of {self._sizes}")
            blocks.append(block)
            for n, address in zip(on_host, addresses, strict=True):
                table[n] = address
        for n, (shape, dtype, size) in enumerate(self._outputs):
            if (source := self._donated.get(n)) is None:
                block = device.memory.allocate(size, device.context.compute, f"an output of {self._sizes}")
                table.append(block.address)
            elif isinstance(given := inputs[source], np.ndarray):
                block, (table[source],) = device.send([given], f"an input of {self._sizes}")
                sent.append(given)
            else:
                outputs.append(given)
                continue
            outputs.append(CudaArray(device, shape, dtype, block))
        if counted and sent:
            device.count_uploads(sent)
        return _Call(table, outputs, blocks)

    @contextlib.contextmanager
    def _arena(self, call: _Call) -> Iterator[int]:
        """Borrow the arena, and send the call's table to its start."""
        with self._device.memory.arena(self._arena_bytes, f"the arena of {self._sizes}") as start:
            self._device.tables.send(start, [np.array(call.table, _ENTRY)], [0])
            yield start

    def _locator(self, call: _Call, start: int) -> Callable[[Buffer], int]:
        """A function that gives the address of a buffer."""

        def address(buffer: Buffer) -> int:
            offset = self._offsets[buffer]
            return call.table[offset // _ENTRY.itemsize] if offset < self._status else start + offset

        return address


class _Queue(Queue):
    def __init__(self, device: Device, launch: Callable[[Stretch], None], address: Callable[[Buffer], int]) -> None:
        self._device, self._launch, self._address = device, launch, address

    def launch(self, stretch: Stretch) -> None:
        self._launch(stretch)

    def finish(self) -> None:
        """Kernels write the outputs where they belong."""

    def start_reading(self, arrays: Sequence[HostArray]) -> Callable[[], list[Host]]:
        reads = [self._device.start_reading(self._address(x.buffer), np.empty(*x.type)) for x in arrays]
        return lambda: [read() for read in reads]

    def write(self, array: HostArray, contents: Host) -> None:
        self._device.overwrite(self._address(array.buffer), contents)

    def wait(self) -> None:
        self._device.context.finish()

    def unlocked(self) -> contextlib.AbstractContextManager[None]:
        return released(self._device.memory.arena_lock)
