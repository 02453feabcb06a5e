"""The `cpu` device. The compiler is imported only when the disk cache has no code for a graph."""

import ctypes
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from wholestep._backends import cache
from wholestep._backends.cpu import native
from wholestep._backends.cpu.executable import CpuExecutable
from wholestep._backends.cpu.image import ARRAY_DATA, TUPLE_ITEMS, Image
from wholestep._backends.cpu.processor import Processor, host
from wholestep._backends.cpu.sites import Sites
from wholestep._backends.interface import Backend, KernelProfile, Storage
from wholestep._base.errors import DeviceError
from wholestep._graph.core import Graph
from wholestep._graph.text import graph_key

if TYPE_CHECKING:
    from wholestep._backends.cpu.build import Build


class CpuBackend(Backend):
    """Tests may choose another `processor`, or ask for `guard` bytes round every buffer."""

    name = "cpu"

    def __init__(self, processor: Processor | None = None, *, guard: bool = False) -> None:
        self._processor, self._guard = processor or host(), guard
        _check_platform(self._processor)

    def compile(self, graph: Graph, donated: Mapping[int, int]) -> CpuExecutable:
        if self._guard:
            from wholestep._backends.cpu.guarded import GuardedExecutable

            return GuardedExecutable(self._build(graph, donated), graph, donated)
        sites = Sites(graph)
        platform = repr((self._processor, native.VERSION, np.__version__, TUPLE_ITEMS, ARRAY_DATA))
        key = ["cpu", platform, repr(sorted(donated.items())), graph_key(graph), sites.pattern]
        contents = cache.fetch(key, lambda: self._build(graph, donated).image().to_bytes())
        return CpuExecutable(Image.from_bytes(contents), graph, donated, sites)

    def describe(self, graph: Graph, donated: Mapping[int, int]) -> dict[str, str]:
        return self._build(graph, donated).describe()

    def profile(
        self, graph: Graph, donated: Mapping[int, int], inputs: tuple[Storage, ...], repeats: int
    ) -> list[KernelProfile]:
        from wholestep._backends.cpu.profiling import profile

        return profile(self._build(graph, donated, timed=True), graph, donated, inputs, repeats)

    def _build(self, graph: Graph, donated: Mapping[int, int], *, timed: bool = False) -> "Build":
        from wholestep._backends.cpu.build import Build

        return Build(graph, donated, self._processor, timed=timed)


def _check_platform(processor: Processor) -> None:
    """Compiled code reads the addresses of its arrays straight from a tuple of them, so try that once from here."""
    array = np.empty(1)
    arrays = (array,)
    item = ctypes.c_void_p.from_address(id(arrays) + TUPLE_ITEMS).value
    readable = item == id(array) and ctypes.c_void_p.from_address(id(array) + ARRAY_DATA).value == array.ctypes.data
    if not (readable and processor.triple.startswith(("x86_64", "aarch64", "arm64"))):
        raise DeviceError(
            f"The cpu device needs CPython on x86-64 or arm64, and this is {processor.triple}. "
            'Use device="interpreter", which runs anywhere.'
        )
