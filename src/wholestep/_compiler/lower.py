"""From a simplified graph to steps: a kernel for each stored value, with everything else inlined into it."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from wholestep._compiler.copies import elide_copies
from wholestep._compiler.expr import Buffer, Expr
from wholestep._compiler.fuse import fuse
from wholestep._compiler.index import Load, clamp, constant, unflatten
from wholestep._compiler.inlining import Point, Reader
from wholestep._compiler.kernels import KernelWriter
from wholestep._compiler.layout import View
from wholestep._compiler.order import order_in_place
from wholestep._compiler.overwriting import ancestors, early_reads, overwritten_inputs
from wholestep._compiler.plan import (
    Branch,
    CallHost,
    Guard,
    HostArray,
    ParallelRepeat,
    Repeat,
    RepeatWhile,
    Step,
    unique,
)
from wholestep._compiler.primitives import Assemble, Contract, ParallelScan, Relayout, Tally, TileTransform, Verify
from wholestep._compiler.sequencing import Sequenced
from wholestep._compiler.storage import stored_values
from wholestep._compiler.target import Target
from wholestep._graph import indexing
from wholestep._graph.control import Cond, Loop, Scan
from wholestep._graph.core import Graph, Node, Value
from wholestep._graph.host import HostCall
from wholestep._graph.reduction import Cumulate
from wholestep._graph.while_loop import While

_INT32 = np.dtype(np.int32)


def lower(
    graph: Graph,
    inputs: Sequence[Reader],
    outputs: Sequence[View | None],
    target: Target,
    replaced: Mapping[Buffer, Buffer],
    *,
    guarded: bool = False,
    constants: int = 0,
) -> list[Step]:
    """The fused and ordered steps that fill each view in `outputs`.

    `replaced` maps the buffers of some outputs to those of the inputs that they replace, such as a loop's carries.
    Such an output ends up in the input's buffer. If `guarded`, none of those is written before every guard has passed.
    In the body of a loop, the first `constants` inputs are the same on every iteration.
    """
    steps = _Lowering(graph, inputs, outputs, target, constants).run(graph)
    results = {view.buffer for view in outputs if view}
    steps, in_place = elide_copies(steps, results, replaced, guarded=guarded)
    results = {in_place.get(buffer, buffer) for buffer in results}
    steps = fuse(steps, results, list(in_place.values()) if guarded else ())
    remaining = {result: old for result, old in replaced.items() if result not in in_place}
    return order_in_place(steps, remaining, replaced.values() if guarded else ())


class _Lowering(KernelWriter):
    """Makes the steps of one graph: a kernel for each stored value, and the steps that hold or call something else."""

    def run(self, graph: Graph) -> list[Step]:
        stored = stored_values(graph, self._target)
        stored |= early_reads(graph, stored)
        for node in graph.nodes:
            if node.outputs[0] in stored or isinstance(node.primitive, Verify):
                self.origins = [node.origin]
                self.barriers.clear()
                self._store(node)
        for value, view in self._results:
            self._copy(value, view)
        return self.steps

    def _store(self, node: Node) -> None:
        match node.primitive:
            case Verify(check):
                buffers = {x: self._scalar_buffer(x) for x in unique(node.inputs[1:])}
                self.steps.append(Guard(check, *(buffers[x] for x in node.inputs[1:])))
            case Scan() as scan:
                self._scan(node, scan)
            case While() as loop:
                self._while(node, loop)
            case Cond() as cond:
                self._cond(node, cond)
            case Sequenced(call):
                self._call_host(node, call)
            case _:
                self._once_per_form(node, self._write_kernels)

    def _write_kernels(self, node: Node) -> None:
        match node.primitive:
            case Contract() as contract:
                self._contract(node, contract)
            case Relayout():
                self._relayout(node)
            case TileTransform() as transform:
                self._transform(node, transform)
            case Assemble() as assemble:
                self._assemble(node, assemble)
            case indexing.Scatter() as scatter:
                self._scatter(node, scatter)
            case Cumulate() as cumulate:
                self._cumulate(node, cumulate)
            case Tally() as tally:
                self._tally(node, tally)
            case _:
                self._map_reduce(node)

    def _call_host(self, node: Node, call: HostCall) -> None:
        """The first input and the first output are tokens. `elide_copies` drops the copies that are not needed."""
        inputs = [HostArray(self._copy(x, View.allocate(x.type)).buffer, x.type) for x in node.inputs[1:]]
        outputs = [HostArray(self._stored(y, View.allocate(y.type)).buffer, y.type) for y in node.outputs]
        self.steps.append(CallHost(call, tuple(inputs), tuple(outputs[1:])))

    def _scan(self, node: Node, scan: Scan) -> None:
        count = Buffer(_INT32, 1)
        iteration = clamp(Load(count, constant(0)), scan.length)
        row = iteration * -1 + (scan.length - 1) if scan.reverse else iteration
        kind, grid = (ParallelRepeat, scan.grid) if isinstance(scan, ParallelScan) else (Repeat, (scan.length,))
        _, body = self._loop_body(node, scan, unflatten(row, grid))
        self.steps.append(kind(scan.length, count, body))

    def _while(self, node: Node, loop: While) -> None:
        starts = self._scalar_buffer(node.inputs[loop.constants])
        carries, body = self._loop_body(node, loop, ())
        self.steps.append(Branch(starts, (RepeatWhile(carries[0].buffer, body),), ()))

    def _loop_body(self, node: Node, loop: Loop, row: Point) -> tuple[list[View], tuple[Step, ...]]:
        """Initialise the carries. Returns them, and the steps of the iteration that has that `row` of the xs and ys."""
        constants, starts, xs = loop.parts(node.inputs)
        versions = ancestors(loop.body)
        carries = [
            self._updatable_copy(x) if position in versions and x.size else self._copy(x, View.allocate(x.type))
            for position, x in enumerate(starts)
        ]
        readers: list[Reader] = [
            *(functools.partial(self.read, x) for x in constants),
            *carries,
            *(functools.partial(self._read_row, x, row) for x in xs),
        ]
        stacked = [self._homes.get(y) or View.allocate(y.type) for y in node.outputs[loop.carries :]]
        changes = zip(loop.parts(loop.body.inputs)[1], loop.body.outputs, carries, strict=False)
        following = [None if new is old else view.in_new_buffer() for old, new, view in changes]
        replaced = {new.buffer: old.buffer for new, old in zip(following, carries, strict=True) if new}
        outputs = [*following, *(view.row(row) for view in stacked)]
        body = lower(loop.body, readers, outputs, self._target, replaced, constants=loop.constants)
        for value, view in zip(node.outputs, [*carries, *stacked], strict=True):
            self._stored(value, view)
        return carries, tuple(body)

    def _read_row(self, x: Value, row: Point, point: Point) -> Expr:
        return self.read(x, (*row, *point))

    def _cond(self, node: Node, cond: Cond) -> None:
        """A result that a branch makes by updating an operand starts as a copy of it, and is treated as a carry."""
        flag = self._scalar_buffer(node.inputs[0])
        readers: list[Reader] = [functools.partial(self.read, x) for x in node.inputs[1:]]
        carried = {result: operand - 1 for result, operand in overwritten_inputs(node).items()}
        views = [self._homes.get(y) or View.allocate(y.type) for y in node.outputs]
        for result, operand in carried.items():
            views[result] = self._updatable_copy(node.inputs[operand + 1])
            readers[operand] = views[result]

        def steps(branch: Graph) -> tuple[Step, ...]:
            outputs: list[View | None] = list(views)
            replaced = {}
            for result, operand in carried.items():
                outputs[result] = None
                if branch.outputs[result] is not branch.inputs[operand]:
                    outputs[result] = new = views[result].in_new_buffer()
                    replaced[new.buffer] = views[result].buffer
            return tuple(lower(branch, readers, outputs, self._target, replaced))

        self.steps.append(Branch(flag, steps(cond.if_true), steps(cond.if_false)))
        for value, view in zip(node.outputs, views, strict=True):
            self._stored(value, view)
