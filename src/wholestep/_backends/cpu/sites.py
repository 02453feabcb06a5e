"""The parts of a graph that its machine code names only by number: its checks and its host calls.

The disk cache shares code among graphs that differ in the user's lines and callbacks. So the code holds neither, and
each executable looks them up in its own graph.
"""

from wholestep._graph.core import Graph, Primitive, all_nodes
from wholestep._graph.host import HostCall
from wholestep._graph.indexing import Check


class Sites:
    def __init__(self, graph: Graph) -> None:
        primitives = [node.primitive for node in all_nodes(graph) if isinstance(node.primitive, (Check, HostCall))]
        self.checks = [primitive for primitive in primitives if isinstance(primitive, Check)]
        self.calls = [primitive for primitive in primitives if isinstance(primitive, HostCall)]
        # Sites that nothing tells apart share a number.
        self._numbers: dict[object, int] = {}
        for sites in (self.checks, self.calls):
            for number, site in enumerate(sites):
                self._numbers.setdefault(_identity(site), number)

    def number(self, site: Check | HostCall) -> int:
        """The position of the site in `checks` or in `calls`."""
        return self._numbers[_identity(site)]

    @property
    def pattern(self) -> str:
        """Which sites share a number. Only graphs with the same pattern can share code."""
        return repr([self.number(site) for sites in (self.checks, self.calls) for site in sites])


def _identity(site: Primitive) -> object:
    return (site, site.origin) if isinstance(site, Check) else site
