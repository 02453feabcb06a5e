"""Running a graph on NumPy one operation at a time, into its loops and branches, for whoever is looking on."""

import dataclasses
import os
from collections.abc import Callable, Sequence

import numpy as np

from wholestep._graph.call import Call
from wholestep._graph.control import Cond, Scan
from wholestep._graph.core import Graph, Host, Node, Value, evaluate
from wholestep._graph.indexing import Check
from wholestep._graph.text import primitive_text
from wholestep._graph.while_loop import While
from wholestep._transforms.inspection.calls import TracedCall
from wholestep._transforms.inspection.nonfinite import Blame, NonfiniteFinder

_ELEMENTS_SHOWN = 6


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Intermediate:
    """The result of one operation."""

    function: str  # the jitted function that was called
    name: str  # such as "v12", which later operations list among their `operands`
    operation: str
    operands: tuple[str, ...]
    value: Host
    file: str
    line: int
    phase: str  # "forward", "backward" or "update"

    def __repr__(self) -> str:
        value, shape = self.value, ",".join(map(str, self.value.shape))
        numbers = [f"{x:.4g}" if isinstance(x, float) else str(x) for x in value.flat[:_ELEMENTS_SHOWN].tolist()]
        contents = f"[{', '.join(numbers + ['...'] * (value.size > _ELEMENTS_SHOWN))}]" if shape else numbers[0]
        call = f"{self.operation}({', '.join(self.operands)})"
        origin = f"{os.path.basename(self.file)}:{self.line} {self.phase}"
        return f"{self.name}: {value.dtype.name}[{shape}] = {call} = {contents}  # {origin}"


@dataclasses.dataclass(frozen=True)
class _Known:
    name: str
    data: Host
    blame: Blame = None


class Stepper:
    """Runs one call. `report` is given each result as it is made. With `nans`, a fault raises NonFiniteError."""

    def __init__(self, call: TracedCall, report: Callable[[Intermediate], None] | None, *, nans: bool) -> None:
        self._call = call
        self._report = report
        self._watch = NonfiniteFinder(call.name) if nans else None
        self._count = len(call.inputs)

    def run(self) -> list[Host]:
        watch, inputs = self._watch, []
        for n, (name, data) in enumerate(zip(self._call.input_names, map(np.asarray, self._call.inputs), strict=True)):
            inputs.append(_Known(f"v{n}", data, watch.argument(name, data) if watch else None))
        outputs = self._graph(self._call.graph, inputs, "")
        self._settle(outputs)
        if watch:
            handed_back = {x.name for x in inputs}
            watch.raise_earliest([output.data for output in outputs if output.name not in handed_back])
        return [output.data for output in outputs]

    def _graph(self, graph: Graph, inputs: Sequence[_Known], where: str) -> list[_Known]:
        outputs = set(graph.outputs)
        last_use = {value: node for node in graph.nodes for value in node.inputs if value not in outputs}
        known: dict[Value, _Known] = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            known.update(zip(node.outputs, self._node(node, [known[x] for x in node.inputs], where), strict=True))
            for value in node.inputs:
                if last_use.get(value) is node:
                    known.pop(value, None)
        return [known[value] for value in graph.outputs]

    def _node(self, node: Node, operands: list[_Known], where: str) -> list[_Known]:
        match primitive := node.primitive:
            case Call():
                return self._graph(primitive.body, operands, where)
            case Cond():
                self._settle(operands[:1])
                return self._graph(primitive.if_true if operands[0].data else primitive.if_false, operands[1:], where)
            case Scan():
                return self._scan(node, primitive, operands, where)
            case While():
                return self._while(primitive, operands, where)
            case Check():
                self._settle(operands)  # a NaN may be what put an index out of range
        hosts, results = [x.data for x in operands], []
        for data in evaluate(primitive, hosts):
            name = self._made(node, operands, data)
            blame = self._watch.after(node, hosts, [x.blame for x in operands], data, where) if self._watch else None
            results.append(_Known(name, data, blame))
        return results

    def _scan(self, node: Node, scan: Scan, operands: list[_Known], where: str) -> list[_Known]:
        whole = scan.constants + scan.carries
        constants, carries, xs = operands[: scan.constants], operands[scan.constants : whole], operands[whole:]
        ys = [np.empty(*y.type) for y in node.outputs[scan.carries :]]
        for iteration in range(scan.length)[:: -1 if scan.reverse else 1]:
            slices = [
                _Known(
                    f"{x.name}[{iteration}]",
                    x.data[iteration, ...],
                    None if x.blame is None else x.blame[iteration, ...],
                )
                for x in xs
            ]
            results = self._graph(
                scan.body, [*constants, *carries, *slices], f"{where}, at iteration {iteration} of a loop"
            )
            self._settle(results)
            carries = results[: scan.carries]
            for y, result in zip(ys, results[scan.carries :], strict=True):
                y[iteration] = result.data
        return [*carries, *(_Known(self._made(node, operands, y), y) for y in ys)]

    def _while(self, loop: While, operands: list[_Known], where: str) -> list[_Known]:
        constants, carries, iteration = operands[: loop.constants], operands[loop.constants :], 0
        self._settle(carries[:1])
        while carries[0].data:
            carries = self._graph(loop.body, [*constants, *carries], f"{where}, at iteration {iteration} of a loop")
            self._settle(carries)
            iteration += 1
        return carries

    def _settle(self, values: Sequence[_Known]) -> None:
        """Raise for the earliest fault that counts, now that these values do."""
        if self._watch:
            self._watch.count([value.blame for value in values])
            self._watch.raise_earliest()

    def _made(self, node: Node, operands: Sequence[_Known], data: Host) -> str:
        name, self._count = f"v{self._count}", self._count + 1
        if self._report:
            operation, names = primitive_text(node.primitive), tuple(x.name for x in operands)
            self._report(Intermediate(self._call.name, name, operation, names, data, *node.origin))
        return name
