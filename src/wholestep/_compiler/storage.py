"""Which values get a buffer. Every other value is inlined into the kernels that use it."""

import itertools
import math
from typing import NamedTuple, TypeVar

from wholestep._compiler.costs import SLOW_OPERATIONS
from wholestep._compiler.primitives import (
    Assemble,
    Border,
    Contract,
    Lookup,
    OptimizationBarrier,
    Relayout,
    Tally,
    TileTransform,
    Verify,
    Window,
)
from wholestep._compiler.sequencing import Sequenced
from wholestep._compiler.target import Target
from wholestep._graph.control import Cond, Loop
from wholestep._graph.core import Graph, Node, Value
from wholestep._graph.indexing import Gather, Scatter
from wholestep._graph.movement import Reshape
from wholestep._graph.reduction import Cumulate, Reduce
from wholestep._graph.scalar import Bitcast, Cast, Map

_T = TypeVar("_T")

VIEWS = (Window, Border, Reshape, Verify, OptimizationBarrier)
_ELEMENTWISE = (Map, Cast, Bitcast)
_MAPS_AND_VIEWS = (*_ELEMENTWISE, *VIEWS)
_ALWAYS_STORED = (Reduce, Contract, TileTransform, Relayout, Assemble, Scatter, Cumulate, Tally, Loop, Cond, Sequenced)

# Repeating this many quick operations costs less than a store and a load, if they do not load much more than that.
_MAX_REPEATED_OPERATIONS = 4
_MAX_BYTES_LOADED_PER_BYTE = 1.5
# Repeating this many costs less than holding an array that is larger than its sources.
_MAX_EXPANDING_OPERATIONS = 16
# These bound the size of a kernel, and with it the time to compile one.
_MAX_INLINED_OPERATIONS = 250
_MAX_LOADED_ARRAYS = 24
# Each reshape or gather may put one index expression inside another.
_MAX_INDEX_NESTING = 16
# If each element of a table is gathered this often, even one operation is better done on the table beforehand.
_MIN_READS_TO_STORE_TABLE = 8
# A smaller array stays in cache whether or not a mask replaces it.
MIN_MASK_ELEMENTS = 2**16
# Writing a vector to memory and reading it back takes about as long as this many instructions.
_MAX_INSTRUCTIONS_TO_RECOMPUTE = 27


def stored_values(graph: Graph, target: Target) -> set[Value]:
    """The values that need loops of their own, and those that would cost more to compute again than to load."""
    required = _required(graph)
    shared = _evaluated_repeatedly(graph, required)
    needed_whole = _needed_whole(graph, required)
    heavily_gathered = _heavily_gathered(graph)

    def is_repeatable(value: Value, whole: _Inlined) -> bool:
        is_cheap = whole.is_cheaper_than_loading(value) and value not in heavily_gathered
        return is_cheap or (value not in needed_whole and whole.expands_to(value))

    stored = set(required)
    inlined: dict[Value, _Inlined] = {}
    for node in graph.nodes:
        value = node.outputs[0] if node.outputs else None
        if value is None or value in stored:
            continue
        whole = _inlined(node, inlined, target)
        if whole.is_too_large() or (value in shared and node in whole.work and not is_repeatable(value, whole)):
            stored.add(value)
        else:
            inlined[value] = whole
    if recomputed := _recomputed(graph, stored, required, target):
        stored -= recomputed
        for node in graph.nodes:
            if node.outputs[0] not in stored:
                inlined[node.outputs[0]] = whole = _inlined(node, inlined, target)
                if whole.is_too_large():
                    stored.add(node.outputs[0])
                    del inlined[node.outputs[0]]
    return stored | _masks(graph, stored, inlined)


def _inlined(node: Node, inlined: dict[Value, "_Inlined"], target: Target) -> "_Inlined":
    """What a node's result involves, given that of those operands that are inlined."""
    primitive = node.primitive
    is_gather = isinstance(primitive, Gather)
    work = frozenset([node] if is_gather or isinstance(primitive, _ELEMENTWISE) else ())
    loads: frozenset[Value] = frozenset()
    nesting = largest_source = 0
    is_slow = isinstance(primitive, Map) and primitive.op in target.slow_operations
    for position, x in enumerate(_operands(node)):
        if part := inlined.get(x):
            work, loads, is_slow = _union(work, part.work), _union(loads, part.loads), is_slow or part.is_slow
            nesting = max(nesting, part.nesting)
        else:
            loads |= {x}
        if position or not is_gather:
            largest_source = max(largest_source, part.largest_source if part else x.size)
    nesting += is_gather or isinstance(primitive, Reshape)
    return _Inlined(work, loads, nesting, min(node.outputs[0].size, largest_source), is_slow)


def _union(a: frozenset[_T], b: frozenset[_T]) -> frozenset[_T]:
    """Copying a set is much faster than adding its elements to another, so the larger comes first."""
    larger, smaller = (a, b) if len(a) > len(b) else (b, a)
    return larger | smaller if smaller else larger


def _recomputed(graph: Graph, stored: set[Value], required: set[Value], target: Target) -> set[Value]:
    """Large values that wait for the backward pass, and follow quickly from an array that waits as long.

    The SiLU of a batch norm is one. Computing it again takes less time than its round trip to memory.
    """
    large = {x for x in stored - required if x.size >= MIN_MASK_ELEMENTS}
    if not large:
        return large
    made, needed, _ = _lifetimes(graph, stored)
    resized = _read_in_other_sizes(graph, required)
    candidates = {x for x in large if x not in resized and needed[x] > made[x] + 1}
    involved = set(candidates)  # and the values that are inlined into them
    for node in reversed(graph.nodes):
        if node.outputs[0] in involved:
            involved.update([x for x in node.inputs if x not in stored])
    inlined: dict[Value, _Inlined] = {}
    for node in [node for node in graph.nodes if node.outputs[0] in involved]:
        value = node.outputs[0]
        if value not in candidates:
            inlined[value] = _inlined(node, inlined, target)
        else:
            whole = _inlined(node, inlined, target)
            lasts = all(needed[x] >= needed[value] for x in whole.loads if x.size >= value.size)
            if lasts and whole.loads_little(value) and whole.instructions(value) <= _MAX_INSTRUCTIONS_TO_RECOMPUTE:
                inlined[value] = whole
    return large.intersection(inlined)


def _read_in_other_sizes(graph: Graph, required: set[Value]) -> set[Value]:
    """The values that reach a kernel through a slice, a broadcast or a gather, which may read an element many times."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        value, is_view = node.outputs[0], isinstance(node.primitive, VIEWS)
        resizes = isinstance(node.primitive, Gather) or (is_view and value.size != node.inputs[0].size)
        if resizes or (value in found and value not in required):
            found.update(node.inputs)
    return found


def _masks(graph: Graph, stored: set[Value], inlined: dict[Value, "_Inlined"]) -> set[Value]:
    """Comparisons that are needed much later than what they compare, as a ReLU's is when pooling follows it.

    Storing one byte for each element lets the wider array be freed while it is still in cache.
    """
    _, needed, waiting = _lifetimes(graph, stored)

    def frees(mask: Value, x: Value) -> bool:
        return x.size >= mask.size >= MIN_MASK_ELEMENTS and x.dtype.itemsize > 1 and needed[x] <= waiting[mask]

    return {mask for mask in waiting if any(frees(mask, x) for x in inlined[mask].loads)}


def _lifetimes(graph: Graph, stored: set[Value]) -> tuple[dict[Value, int], dict[Value, float], dict[Value, int]]:
    """When each value is made, when each is last needed, and when those masks are made that are needed later.

    Time is measured by the number of contractions and loops that have run. Such a mask is taken to be stored.
    """
    times = list(itertools.accumulate(isinstance(node.primitive, Contract | Loop) for node in graph.nodes))
    needed: dict[Value, float] = dict.fromkeys(graph.inputs + graph.outputs, math.inf)
    waiting: dict[Value, int] = {}
    for node, now in reversed(list(zip(graph.nodes, times, strict=True))):
        value = node.outputs[0]
        until = now if value in stored else needed.get(value, now)
        if until > now and value.dtype.kind == "b" and isinstance(node.primitive, Map):
            waiting[value] = until = now
        for x in _operands(node):
            if needed.get(x, -1) < until:
                needed[x] = until
    return {node.outputs[0]: now for node, now in zip(graph.nodes, times, strict=True)}, needed, waiting


class _Inlined(NamedTuple):
    """What evaluating a value in place involves: the nodes to compute and the stored values to load."""

    work: frozenset[Node]
    loads: frozenset[Value]
    nesting: int
    largest_source: int  # the elements of the largest array that it reads, not counting the table of a gather
    is_slow: bool

    def is_too_large(self) -> bool:
        return (
            len(self.work) > _MAX_INLINED_OPERATIONS
            or len(self.loads) > _MAX_LOADED_ARRAYS
            or self.nesting > _MAX_INDEX_NESTING
        )

    def is_cheaper_than_loading(self, value: Value) -> bool:
        quick = not self.is_slow and not any(isinstance(node.primitive, Gather) for node in self.work)
        return quick and len(self.work) <= _MAX_REPEATED_OPERATIONS and self.loads_little(value)

    def loads_little(self, value: Value) -> bool:
        loaded = sum(min(x.size, value.size) * x.dtype.itemsize for x in self.loads)
        # A scalar is computed outside the loops that use it, so its loads cost less than a kernel of its own.
        return not value.shape or loaded <= _MAX_BYTES_LOADED_PER_BYTE * value.size * value.dtype.itemsize

    def instructions(self, value: Value) -> float:
        """The instructions for one vector of the value. A gather counts as too many."""
        primitives = [node.primitive for node in self.work if node.outputs[0].size >= value.size]
        if any(isinstance(primitive, Gather) for primitive in primitives):
            return math.inf
        return sum(SLOW_OPERATIONS.get(x.op, 1) if isinstance(x, Map) else 1 for x in primitives)

    def expands_to(self, value: Value) -> bool:
        """Whether a few quick operations make the value from smaller arrays, as a table's rows are from indices."""
        quick = len(self.work) <= _MAX_EXPANDING_OPERATIONS and not self.is_slow
        return quick and self.largest_source < value.size


def _required(graph: Graph) -> set[Value]:
    """The results that need loops of their own, and what lies under the views that a contraction or a body reads."""
    required: set[Value] = set()
    wanted = set(graph.outputs)
    for node in reversed(graph.nodes):
        if isinstance(node.primitive, VIEWS):
            if node.outputs[0] in wanted:
                wanted.add(node.inputs[0])
        elif isinstance(node.primitive, Lookup):
            wanted.update(node.inputs)
        elif isinstance(node.primitive, _ALWAYS_STORED) or node.outputs[0] in wanted:
            # A constant or a count that is only written out, or read by a body, needs no buffer of its own.
            if node.inputs or isinstance(node.primitive, Loop):
                required.update(node.outputs)
            if isinstance(node.primitive, Contract | TileTransform | Loop | Cond):
                wanted.update(node.inputs)
    return required


def _heavily_gathered(graph: Graph) -> set[Value]:
    """The results of maps that a gather reads many times over. A cast is left to the gather, which then reads less."""
    mapped = {node.outputs[0] for node in graph.nodes if isinstance(node.primitive, Map)}
    gathers = [(node.inputs[0], node.outputs[0]) for node in graph.nodes if isinstance(node.primitive, Gather)]
    return {table for table, rows in gathers if table in mapped and rows.size >= _MIN_READS_TO_STORE_TABLE * table.size}


def _needed_whole(graph: Graph, required: set[Value]) -> set[Value]:
    """Every value except those that feed only reductions and the updates of scatters, through maps and views."""
    needed = {*required, *graph.outputs}
    for node in reversed(graph.nodes):
        value, primitive = node.outputs[0], node.primitive
        if isinstance(primitive, _MAPS_AND_VIEWS) and value not in needed:
            needed.update([x for x in _operands(node) if x.size < value.size])
        elif isinstance(primitive, Scatter):
            needed.update([node.inputs[0], *node.inputs[2:]])
        elif not isinstance(primitive, Reduce):
            needed.update(_operands(node))
    return needed


def _evaluated_repeatedly(graph: Graph, required: set[Value]) -> set[Value]:
    """The values that would be computed more than once per element, if only `required` were stored.

    A *context* names a kernel and the views between it and a value. Uses in one context share their work.
    """
    repeated = object()
    contexts: dict[Value, object] = {}
    through: dict[tuple[object, Node], object] = {}

    def operand_context(node: Node, position: int, context: object) -> object:
        primitive = node.primitive
        moves = isinstance(primitive, (Window, Border, Reshape)) or (isinstance(primitive, Gather) and not position)
        expands = moves and node.outputs[0].size > node.inputs[position].size
        if expands or (context is repeated and isinstance(primitive, (*VIEWS, Gather))):
            return repeated
        if moves:
            return through.setdefault((context, node), object())
        return object() if isinstance(primitive, (Assemble, Scatter)) else context

    shared = set()
    for node in reversed(graph.nodes):
        value = node.outputs[0]
        context = contexts.get(value)
        if context is repeated and not isinstance(node.primitive, VIEWS):
            shared.add(value)
        if value in required or value in shared or context is None:
            context = object()
        is_map = isinstance(node.primitive, _ELEMENTWISE)
        for position, x in enumerate(_operands(node)):
            own = context if is_map else operand_context(node, position, context)
            contexts[x] = own if contexts.get(x, own) is own else repeated
    return shared


def _operands(node: Node) -> tuple[Value, ...]:
    return node.inputs[:1] if isinstance(node.primitive, Verify) else node.inputs
