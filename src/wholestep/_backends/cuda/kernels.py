"""A program's compiled kernels, and running them: as CUDA graphs, or one at a time to time them."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from cuda.bindings import driver as cu

from wholestep._backends.cuda.context import Context
from wholestep._backends.cuda.driver import call
from wholestep._backends.gpu.driving import Stretch
from wholestep._backends.gpu.program import Launch
from wholestep._compiler.plan import Step, all_steps

# A loop is written out to at most this many nodes in one graph, since each takes time to build, and device memory.
MAX_NODES = 2048


class Kernels:
    """A loaded module. `offsets` has the arguments of each launch, counted from the start of the arena."""

    def __init__(
        self, context: Context, binary: bytes, names: Mapping[Launch, str], offsets: Mapping[Launch, Sequence[int]]
    ) -> None:
        self.context, self._offsets = context, offsets

        def unload(module: Any) -> None:
            context.finish()  # its code may still be running
            call(cu.cuModuleUnload, module)

        module = call(cu.cuModuleLoadData, binary)
        _release_with(self, context, unload, module)
        functions = {name: call(cu.cuModuleGetFunction, module, name.encode()) for name in set(names.values())}
        self._functions = {launch: functions[name] for launch, name in names.items()}

    def node(self, launch: Launch, arena: int) -> Any:
        """The launch as the parameters of a graph's node."""
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func = self._functions[launch]
        node.gridDimX, node.gridDimY, node.gridDimZ = *launch.grid, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = launch.thread.size, 1, 1
        node.kernelParams = self._arguments(launch, arena)
        return node

    def time(self, launches: Iterable[Launch], arena: int) -> Iterator[float]:
        """Run the launches one at a time, and give the seconds that each took."""
        stream = self.context.compute
        with _timer() as start, _timer() as stop:
            for launch in launches:
                shape, arguments = (*launch.grid, 1, launch.thread.size, 1, 1), self._arguments(launch, arena)
                call(cu.cuEventRecord, start, stream)
                call(cu.cuLaunchKernel, self._functions[launch], *shape, 0, stream, arguments, 0)
                call(cu.cuEventRecord, stop, stream)
                call(cu.cuEventSynchronize, stop)
                yield call(cu.cuEventElapsedTime, start, stop) / 1000

    def _arguments(self, launch: Launch, arena: int) -> tuple[tuple[int, ...], tuple[type, ...]]:
        addresses = tuple(arena + offset for offset in self._offsets[launch])
        return addresses, (ctypes.c_void_p,) * len(addresses)


class Graphs:
    """A CUDA graph for each stretch of a program, for one position of the arena.

    The graphs are built node by node. Capturing a stream would give the same, but another thread could spoil it.
    """

    def __init__(self, kernels: Kernels, parts: Sequence[Step], arena: int) -> None:
        self._kernels, self.arena = kernels, arena
        self._built = {part: self._chain(part.launches) for part in all_steps(parts) if isinstance(part, Stretch)}

    def launch(self, stretch: Stretch) -> None:
        call(cu.cuGraphLaunch, self._built[stretch], self._kernels.context.compute)

    def _chain(self, launches: Sequence[Launch]) -> Any:
        """An executable graph in which each launch waits for the one before."""
        graph = call(cu.cuGraphCreate, 0)
        try:
            last: list[Any] = []
            for launch in launches:
                node = self._kernels.node(launch, self.arena)
                last = [call(cu.cuGraphAddKernelNode, graph, last, len(last), node)]
            executable = call(cu.cuGraphInstantiate, graph, 0)
            _release_with(self, self._kernels.context, _destroy_graph, executable)
        finally:
            call(cu.cuGraphDestroy, graph)
        return executable


def _destroy_graph(executable: Any) -> None:
    call(cu.cuGraphExecDestroy, executable)  # the driver lets a launch in flight finish


def _release_with(owner: object, context: Context, release: Callable[[Any], None], resource: Any) -> None:
    weakref.finalize(owner, context.discard, release, resource)


@contextlib.contextmanager
def _timer() -> Iterator[Any]:
    event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DEFAULT)
    try:
        yield event
    finally:
        call(cu.cuEventDestroy, event)
