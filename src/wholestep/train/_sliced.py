"""A scan over some of its slices, chosen at run time, so that a long call can be cut short with no new program."""

from collections.abc import Callable
from typing import Any

import wholestep as ws
from wholestep._graph import build
from wholestep._graph.control import Scan
from wholestep._graph.core import Primitive, Value, Values, bind, replay, trace
from wholestep._graph.indexing import Gather, Scatter
from wholestep._graph.while_loop import while_loop
from wholestep._transforms.parts import Parts


def scan_between(start: ws.Array, stop: ws.Array, body: Callable[..., Any], init: Any, xs: Any) -> tuple[Any, Any]:
    """As `ws.scan` under `jit`, but only the slices from `start` up to `stop` run. The other rows of the ys are 0."""
    results = []

    def whole() -> Values:
        results.append(Parts(ws.scan(body, init, xs)))
        return results[0].values

    def rule(primitive: Primitive, inputs: Values) -> Values:
        if isinstance(primitive, Scan):
            return _as_while_loop(primitive, inputs, start._value, stop._value)
        return bind(primitive, inputs)

    outputs = replay(*trace(whole, []), rule)
    carry, ys = results[0].rebuild(outputs)
    return carry, ys


def _as_while_loop(scan: Scan, inputs: Values, start: Value, stop: Value) -> Values:
    constants, carries, xs = scan.parts(inputs)

    def iteration(values: Values) -> Values:
        _, row, *state = values
        results = replay(scan.body, [*constants, *state[: scan.carries], *(Gather()(x, row) for x in xs)])
        ys = [
            Scatter("set")(old, y, row) for old, y in zip(state[scan.carries :], results[scan.carries :], strict=True)
        ]
        following = build.apply("add", row, 1)
        return [build.apply("lt", following, stop), following, *results[: scan.carries], *ys]

    blanks = [build.full(shape, 0, dtype) for shape, dtype in scan.infer(*inputs)[scan.carries :]]
    return while_loop(iteration, [build.apply("lt", start, stop), start, *carries, *blanks])[2:]
