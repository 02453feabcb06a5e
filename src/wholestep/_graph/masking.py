"""Running a graph on a batch of which only some examples should run it, as under `vmap` of a branch or a loop.

The examples that are not *taken* borrow the values of one that is. So they fail no `Check` of their own, start no loop
that never ends, and multiply their zero cotangents by no NaN of their own. They print nothing.

Borrowing a large array, and choosing between its old and new contents afterwards, would cost its whole size however
little of it the graph touches. So each example keeps its *own* array for as long as the graph only looks into it and
updates it: what is read from it is borrowed, and an example that is not taken writes back what was there.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from wholestep._graph import build, control
from wholestep._graph.batching import batch_function
from wholestep._graph.call import Call
from wholestep._graph.core import (
    Flags,
    Graph,
    Node,
    Primitive,
    Shape,
    StopGradient,
    Type,
    Value,
    Values,
    bind,
    live_nodes,
    tape,
    trace,
    without_effects,
)
from wholestep._graph.host import Effect
from wholestep._graph.indexing import Gather, Scatter
from wholestep._graph.movement import Reshape, SetSlice, Slice, Transpose


def batch_where(taken: Value, graph: Graph, operands: Values, batched: Flags, kept: Flags) -> Values:
    """The batched outputs, which mean something only for the examples where `taken` is true. There must be one.

    Only the outputs that `updated_inputs` names may be `kept`. In those, the other examples have that input's values.
    """
    (size,) = taken.shape
    views = _input_views(graph, batched)

    def one(taken: Value, *inputs: Value) -> Values:
        pairs = zip(inputs, batched, views, strict=True)
        return _run(graph, [_Borrow()(x, taken) if has and not own else x for x, has, own in pairs], views, taken, kept)

    return build.all_batched(*batch_function(one, [taken, *operands], [True, *batched], size), size)


def updated_inputs(graph: Graph, batched: Flags) -> list[int | None]:
    """For each output, the position of the batched input that it passes on or updates, if there is one."""
    return [
        view.input if view and not view.steps else None for view in _output_views(graph, _input_views(graph, batched))
    ]


def choose(which: Value, if_true: Value, if_false: Value) -> Value:
    """One value or the other, by a condition that has some of their leading axes."""
    return build.apply("select", build.spread(which, if_true.shape, range(which.ndim)), if_true, if_false)


class _Borrow(Primitive):
    """`x` in an example that is `taken`, and otherwise the `x` of the last one that is. It exists only to be batched.

    Always choosing the last makes a branch inside a branch borrow from the same example as the outer one does.
    """

    def infer(self, x: Value, taken: Value) -> Type:
        return x.type

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        x, taken = build.all_batched(inputs, batched, size)
        last = build.reduce("max", build.apply("select", taken, build.iota((size,), 0), 0), [0])
        return choose(taken, x, build.broadcast(Gather()(StopGradient()(x), last), x.shape))


class _View(NamedTuple):
    """What an example that is not taken holds in its own array: an input, seen through some steps.

    Each step is a reshape, a transpose or a slice, with the shape that it was applied to.
    """

    input: int
    steps: tuple[tuple[Primitive, Shape], ...] = ()

    def through(self, step: Primitive, shape: Shape) -> "_View":
        """A step that undoes the one before removes it, so that two ways to the same elements give equal views."""
        last, before = self.steps[-1] if self.steps else (None, shape)
        undoes = isinstance(last, Reshape) and step == Reshape(before)
        if isinstance(last, Transpose) and isinstance(step, Transpose):
            undoes = [last.order[axis] for axis in step.order] == sorted(step.order)
        return _View(self.input, self.steps[:-1] if undoes else (*self.steps, (step, shape)))


_Views: TypeAlias = Sequence[_View | None]  # None stands for a value that is borrowed, or that all examples share.


def _input_views(graph: Graph, batched: Flags) -> _Views:
    return [
        _View(n) if has and x.size > 1 else None for n, (x, has) in enumerate(zip(graph.inputs, batched, strict=True))
    ]


def _views(graph: Graph, inputs: _Views) -> dict[Value, _View | None]:
    views = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        views.update(zip(node.outputs, _result_views(node, [views[x] for x in node.inputs]), strict=True))
    return views


def _output_views(graph: Graph, inputs: _Views) -> _Views:
    views = _views(graph, inputs)
    return [views[y] for y in graph.outputs]


def _result_views(node: Node, inputs: _Views) -> _Views:
    match primitive := node.primitive:
        case Reshape() | Transpose() | Slice() if inputs[0]:
            return [inputs[0].through(primitive, node.inputs[0].shape)]
        case Scatter() | SetSlice():
            return inputs[:1]
        case control.Cond() if any(inputs):
            sides = zip(*(_output_views(branch, inputs[1:]) for branch in primitive.graphs), strict=True)
            return [true if true == false else None for true, false in sides]
        case control.Loop() if any(inputs):
            constants, carries, xs = primitive.parts(inputs)
            while True:
                ends = _output_views(primitive.body, [*constants, *carries, *[None] * len(xs)])
                lasting = [start if start == end else None for start, end in zip(carries, ends, strict=False)]
                if lasting == list(carries):
                    return [*lasting, *[None] * (len(ends) - len(lasting))]
                carries = lasting
    return [None] * len(node.outputs)


def _run(graph: Graph, inputs: Values, input_views: _Views, taken: Value, kept: Flags) -> Values:
    """Apply a graph to one example. The inputs with a view are its own, and so are the outputs that are `kept`."""
    views, values = _views(graph, input_views), dict(zip(graph.inputs, inputs, strict=True))

    @functools.cache
    def borrowed(x: Value) -> Value:
        return _Borrow()(values[x], taken) if views[x] else values[x]

    def apply(node: Node) -> Values:
        primitive, seen = node.primitive, [views[x] for x in node.inputs]
        if isinstance(primitive, Effect):
            return primitive.only_if(taken, [values[x] for x in node.inputs])
        if isinstance(primitive, Call) and primitive.has_effects:
            return _run_call(primitive, list(map(borrowed, node.inputs)), taken)
        if isinstance(primitive, control.Loop | control.Cond) and (any(seen) or primitive.has_effects):
            own = _own_operands(primitive, seen, [views[y] for y in node.outputs])
            operands = [values[x] if view else borrowed(x) for x, view in zip(node.inputs, own, strict=True)]
            return _run_nested(primitive, operands, own, taken, [bool(views[y]) for y in node.outputs])
        if not (seen and seen[0]):
            return bind(primitive, list(map(borrowed, node.inputs)))
        x, others = values[node.inputs[0]], node.inputs[1:]
        match primitive:
            case Reshape() | Transpose() | Slice():
                return [primitive(x)]
            case Gather() if node.outputs[0].size < x.size:
                return [_Borrow()(primitive(x, *map(borrowed, others)), taken)]
            case Scatter(mode):
                updates, *indices = map(borrowed, others)
                # Adding -0.0 changes no number, not even the sign of a zero.
                nothing = Gather()(x, *indices) if mode == "set" else build.full(updates.shape, -0.0, x.dtype)
                return [primitive(x, choose(taken, updates, nothing), *indices)]
            case SetSlice(starts, steps):
                (part,), region = others, Slice(starts, steps, others[0].shape)
                is_own_part = views[part] == seen[0].through(region, x.shape)
                return [primitive(x, values[part] if is_own_part else choose(taken, borrowed(part), region(x)))]
        return bind(primitive, list(map(borrowed, node.inputs)))

    outer = tape.origin
    try:
        for node in graph.nodes:
            tape.origin = node.origin
            values.update(zip(node.outputs, apply(node), strict=True))
    finally:
        tape.origin = outer
    return [values[y] if keep else borrowed(y) for y, keep in zip(graph.outputs, kept, strict=True)]


def _run_call(call: Call, operands: Values, taken: Value) -> Values:
    """Apply a call that has effects. They are taken out of it, since its rules cannot be given `taken` as an input."""
    effects = Graph(call.body.inputs, tuple(live_nodes(call.body.nodes, ())), ())
    _run(effects, list(map(StopGradient(), operands)), [None] * len(operands), taken, [])
    return bind(call.map_graphs(without_effects), operands)


def _own_operands(primitive: "control.Loop | control.Cond", inputs: _Views, results: _Views) -> _Views:
    """The views of the operands that a loop or a branch is given without borrowing."""
    if isinstance(primitive, control.Cond):
        return [None, *inputs[1:]]
    constants, _, xs = primitive.parts(inputs)
    return [*constants, *results[: primitive.carries], *[None] * len(xs)]


def _run_nested(
    primitive: "control.Loop | control.Cond", operands: Values, views: _Views, taken: Value, kept: Flags
) -> Values:
    """Apply a loop or a branch whose graphs take `taken` as their first input, and go through `_run` themselves."""
    is_branch = isinstance(primitive, control.Cond)

    def masked(graph: Graph) -> Graph:
        types = [taken.type, *(x.type for x in graph.inputs)]
        return trace(lambda taken, *inputs: _run(graph, inputs, views[is_branch:], taken, kept), types)[0]

    primitive = primitive.map_graphs(masked)
    if isinstance(primitive, control.Cond):
        return bind(primitive, [operands[0], taken, *operands[1:]])
    return bind(dataclasses.replace(primitive, constants=primitive.constants + 1), [taken, *operands])
