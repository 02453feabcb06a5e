"""What a graph should give, and how far from that a correct device may land.

No fixed tolerance will do: cancellation magnifies rounding without limit, and at a kink or a tie the last bit of one
value decides all of another. So the tolerance is measured, for each element, by Monte Carlo arithmetic. The graph
runs in float64 with every rounding replaced by random noise some times as large. An element is right if it is no
further from the noiseless result than twice the furthest of those runs. Where the graph is well conditioned that is a
few parts in a million; exact operations, such as moving, comparing and all on integers, get no room at all.
"""

import dataclasses
import functools
import math

import numpy as np

from wholestep._graph.contraction import Conv, Dot
from wholestep._graph.core import Graph, Node, Primitive, Value, evaluate_graph
from wholestep._graph.host import HostCall
from wholestep._graph.indexing import Scatter
from wholestep._graph.reduction import Cumulate, Reduce
from wholestep._graph.scalar import Bitcast, Cast, Iota, Literal, Map, is_float

ULPS = 16  # the largest noise, in units of a dtype's epsilon
# Noisy runs come in pairs of opposite sign, so a pair crosses a kink within rounding distance 9 times in 10.
MOST_PAIRS = 12

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_EXACT = {"neg", "abs", "floor", "round", "max", "min", "select", "copysign", "rem"}
_MIN_WINOGRAD_PRODUCTS = 2**23


class Reference:
    """Raises `BoundsError` if the graph should."""

    def __init__(self, graph, inputs, ulps=ULPS):
        self._graph, self._inputs, self._noise = graph, inputs, _Noise(ulps)
        self._wide_graph, self._wide_inputs = _widened(graph, self._noise), [_wide(x) for x in inputs]
        self.expected = [_wide(y) for y in evaluate_graph(self._wide_graph, self._wide_inputs)]
        self._room = [np.zeros(y.shape) for y in self.expected]
        self._samples = self._other_answers()

    def mismatch(self, outputs):
        """What is wrong with a device's outputs, or None. It makes only as many noisy runs as it needs."""
        for position, (found, expected) in enumerate(zip(outputs, self.expected, strict=True)):
            distance = _distance(_wide(found), expected)
            while (wrong := distance > self._room[position]).any():
                if (sample := next(self._samples, None)) is None:
                    first = tuple(np.argwhere(wrong)[0].tolist())
                    return (
                        f"output {position} ({found.dtype}{list(found.shape)}) is wrong in {wrong.sum()} elements; at "
                        f"{first} it is {found[first]}, not {expected[first]} ± {self._room[position][first]:.2g}"
                    )
                for room, other, exact in zip(self._room, sample, self.expected, strict=True):
                    np.maximum(room, 2 * _distance(_wide(other), exact), out=room)
        return None

    def _other_answers(self):
        for pair in range(MOST_PAIRS):
            for sign in (1, -1):
                self._noise.start(pair, sign)
                yield evaluate_graph(self._wide_graph, self._wide_inputs)
            if pair == 0:
                # Real rounding makes ties, as between tanh(10) and tanh(11), where noise only breaks them.
                yield evaluate_graph(self._graph, self._inputs)


def _distance(a, b):
    """0 between two NaNs or equal infinities, and infinite between one of those and anything else."""
    with np.errstate(all="ignore"):
        gap = np.abs(np.subtract(a, b, dtype=np.float64))
        if not is_float(a.dtype):
            return np.maximum(gap, a != b)  # float64 cannot tell all 64-bit integers apart
        if np.isfinite(gap).all():
            return gap
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))


def _wide(x):
    return x.astype(_FLOAT64) if x.dtype == _FLOAT32 else x


def _widened(graph, noise):
    """The graph with float64 for float32."""
    wide = functools.cache(lambda x: Value(x.shape, _FLOAT64 if x.dtype == _FLOAT32 else x.dtype))
    nodes = []
    for node in graph.nodes:
        if node.primitive.graphs:
            primitive = node.primitive.map_graphs(lambda inner: _widened(inner, noise))
        else:
            primitive = _Noisy(node, noise)
        nodes.append(Node(primitive, tuple(map(wide, node.inputs)), tuple(map(wide, node.outputs)), node.origin))
    return Graph(tuple(map(wide, graph.inputs)), tuple(nodes), tuple(map(wide, graph.outputs)))


@functools.cache
def _uniform():
    return np.random.default_rng(0).uniform(-1, 1, 2**20)


class _Noise:
    def __init__(self, ulps):
        self.ulps, self.sign = ulps, 0

    def start(self, seed, sign):
        self.sign, self._place = sign, seed * 7919

    def added(self, y, magnitude, dtype):
        """`y` as a device might hold it in `dtype`: a little off, and 0 or infinite beyond that dtype's range."""
        table, limits = _uniform(), np.finfo(dtype)
        self._place = (self._place * 31 + 104_729) % (len(table) // 2)
        draws = table[self._place : self._place + y.size]
        draws = draws.reshape(y.shape) if draws.size == y.size else np.resize(draws, y.shape)
        error = magnitude * draws * (self.sign * self.ulps * float(limits.eps))
        size = np.abs(y)
        if y.size and not (size.max() <= limits.max and np.isfinite(error.sum())):
            y, error = np.where(size > limits.max, y * np.inf, y), np.nan_to_num(error, posinf=0, neginf=0)
        return np.where(size < limits.tiny, error, y + error)


@dataclasses.dataclass(frozen=True)
class _Noisy(Primitive):
    node: Node
    noise: _Noise

    def evaluate(self, *inputs):
        primitive, dtype = self.node.primitive, self.node.outputs[0].dtype
        match primitive:
            case Bitcast():
                return _wide(primitive.evaluate(inputs[0].astype(self.node.inputs[0].dtype)))
            case HostCall():
                narrow = (x.astype(value.dtype) for x, value in zip(inputs, self.node.inputs, strict=True))
                return list(map(_wide, primitive.evaluate(*narrow)))
            case Literal() | Iota():
                return _wide(primitive.evaluate())
            case Cast() if dtype == _FLOAT32:
                y = inputs[0].astype(_FLOAT64)
            case _:
                y = primitive.evaluate(*inputs)
        if not (self.noise.sign and dtype in (_FLOAT32, _FLOAT64)):
            return y
        magnitude = self._magnitude(inputs, y)
        return y if magnitude is None else self.noise.added(np.asarray(y), magnitude, dtype)

    def _magnitude(self, inputs, y):
        """What the rounding error is proportional to, or None if there is none. For a sum, that is not the sum."""
        match primitive := self.node.primitive:
            case Map(op):
                return None if op in _EXACT else np.abs(y)
            case Cast():
                return np.where(y == y.astype(primitive.dtype), 0, np.abs(y)) if primitive.dtype == _FLOAT32 else None
            case Conv() if _products(primitive) >= _MIN_WINOGRAD_PRODUCTS:
                # Winograd's algorithm mixes the pixels of a tile, so a sum is as rough as its largest neighbour.
                sums = primitive.evaluate(*map(np.abs, inputs))
                return np.broadcast_to(sums.max(axis=tuple(range(2, y.ndim)), keepdims=True), y.shape)
            case Dot() | Conv() | Reduce("add"):
                return primitive.evaluate(*map(np.abs, inputs))
            case Reduce("mul") | Cumulate():  # these may round once for each element, one after another
                count = inputs[0].shape[primitive.axis] if isinstance(primitive, Cumulate) else inputs[0].size / y.size
                return primitive.evaluate(np.abs(inputs[0])) * max(1, math.sqrt(count) / 4)
            case Scatter("add"):
                return primitive.evaluate(np.abs(inputs[0]), np.abs(inputs[1]), *inputs[2:])
        return None


def _products(conv):
    """An input's gradient has a sum for every pixel, even those that a stride leaves at the edge."""
    forward = math.prod(conv.output_shape + conv.weight_shape[1:])
    if conv.role != "input":
        return forward
    taps = math.prod(math.ceil(size / step) for size, step in zip(conv.weight_shape[2:], conv.stride, strict=True))
    return max(forward, math.prod(conv.input_shape) * conv.weight_shape[0] // conv.groups * taps)
