"""The primitive that joins the ranks of a data-parallel job."""

import dataclasses
from collections.abc import Callable

from wholestep._graph.core import Host, Type, Value
from wholestep._graph.host import HostCall


@dataclasses.dataclass(frozen=True)
class AllReduce(HostCall):
    """The elementwise sum of every rank's input, on every rank. All ranks must reach them in the same order."""

    total: Callable[[Host], Host] = dataclasses.field(repr=False)  # waits for the other ranks, and returns a new array

    def infer(self, x: Value) -> Type:
        return x.type

    def evaluate(self, x: Host) -> Host:
        return self.total(x)
