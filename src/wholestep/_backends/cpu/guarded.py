"""Running a program with guard bytes round every buffer, which is how the fuzzer finds a stray store or load."""

from collections.abc import Mapping, Sequence

import numpy as np

from wholestep._backends.cpu.arenas import Arena
from wholestep._backends.cpu.build import Build
from wholestep._backends.cpu.executable import CallTable, CpuExecutable, extents
from wholestep._backends.cpu.image import ScratchSpan
from wholestep._backends.interface import Storage
from wholestep._base.settings import get_num_threads
from wholestep._graph.core import DType, Graph, Host, Shape

_GUARD_BYTES = 256
# Memory that is filled with this byte holds NaNs, so a stray load spoils the result.
_POISON = 0xFF


class GuardedExecutable(CpuExecutable):
    """Each call is made twice: with every buffer on its own, and then as planned. The two must give the same bits."""

    def __init__(self, build: Build, graph: Graph, donated: Mapping[int, int]) -> None:
        super().__init__(build.image(), graph, donated, build.sites)
        self.features = frozenset(build.features())

    def run(self, inputs: tuple[Storage, ...]) -> list[Storage]:
        hosts = [np.asarray(x) for x in inputs]
        blocks, arrays = [], []
        for shape, dtype in ((x.shape, x.dtype) for x in (*hosts, *(allocate() for allocate in self._allocators))):
            block, array = _surrounded(shape, dtype)
            blocks.append(block)
            arrays.append(array)
        for array, host in zip(arrays, hosts, strict=False):
            array[...] = host
        places, threads = _apart(self._image.places), get_num_threads()
        shared, local = extents(places)
        arena = Arena(shared + local * threads)
        arena.memory[...] = _POISON
        table = CallTable(self._image, places, len(arrays), arena, threads)
        if self._image.requests:
            failed = self._call_with_requests(tuple(arrays), table, arena)
        else:
            failed = self._call(tuple(arrays), table.address)
        if table.reentry and table.reentry.errors:
            raise table.reentry.errors.pop()
        for place in places:
            memory = arena.memory[shared:].reshape(threads, local) if place.is_local else arena.memory[None]
            blocks += [
                row[place.offset - _GUARD_BYTES :][: place.bytes + 2 * _GUARD_BYTES] for row in memory if place.bytes
            ]
        for block in blocks:
            assert (block[:_GUARD_BYTES] == _POISON).all() and (block[-_GUARD_BYTES:] == _POISON).all(), (
                "a store left its buffer"
            )
        for position, host in enumerate(hosts):
            if failed or position not in self._outputs:
                assert arrays[position].tobytes() == host.tobytes(), "an input was written"
        outputs = super().run(inputs)
        for output, source in zip(outputs, self._outputs, strict=True):
            assert np.asarray(output).tobytes() == arrays[source].tobytes(), "the result depends on where buffers lie"
        return outputs


def _surrounded(shape: Shape, dtype: DType) -> tuple[Host, Host]:
    block = np.full(int(np.prod(shape)) * dtype.itemsize + 2 * _GUARD_BYTES, _POISON, np.uint8)
    return block, np.ndarray(shape, dtype, block, _GUARD_BYTES)


def _apart(places: Sequence[ScratchSpan]) -> list[ScratchSpan]:
    """The same buffers with none reused, and an empty one at each end to leave room for the last guard."""
    ends = {False: _GUARD_BYTES, True: _GUARD_BYTES}
    spread = []
    for place in places:
        spread.append(place._replace(offset=ends[place.is_local]))
        ends[place.is_local] += -(-place.bytes // _GUARD_BYTES) * _GUARD_BYTES + _GUARD_BYTES
    return [*spread, *(ScratchSpan(end, 0, is_local) for is_local, end in ends.items())]
