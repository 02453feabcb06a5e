"""Loops that stay loops when compiled. Outside a trace they are Python's own."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from wholestep._array.array import Array, as_array
from wholestep._array.conversion import common_dtype, exact, value_of
from wholestep._array.standins import is_stand_in
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep._base.options import as_bool
from wholestep._graph import build, control
from wholestep._graph.core import Graph, Type, Value, Values, bind, replay, tape, trace, transform
from wholestep._graph.lineage import inherit, root_of
from wholestep._graph.movement import Concat, slice_along
from wholestep._graph.scalar import BOOL, is_float
from wholestep._graph.while_loop import ForwardOnly, while_loop as bind_while
from wholestep._transforms.arguments import describe
from wholestep._transforms.joining import (
    convert,
    has_float64,
    join,
    mismatch,
    plain_arrays,
    require_same_structure,
    type_of,
)
from wholestep._transforms.parts import Parts, is_numeric, name_of, require_callable

Carry = TypeVar("Carry")
Y = TypeVar("Y")
_Iteration = Callable[[Parts, Any], tuple[Parts, Parts]]  # from (carry, x) to (carry, y)
_MAX_LENGTH = np.iinfo(np.int32).max  # A compiled scan counts its iterations in an int32.


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Y]],
    init: Carry | float,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Carry, Y]:
    """Run `carry, y = f(carry, x)` for each slice `x` along the first axis of `xs`.

    Under `jit`, a Python loop is unrolled, but `f` is compiled only once, whatever the length.

    Args:
        f: The body of the loop. It must keep the structure, shapes and dtypes of the carry.
        init: The first carry, which may be any tree. A Python number in it takes the dtype that `f` gives it.
        xs: A tree of arrays with one length, or None.
        length: The number of iterations. It is needed only if `xs` is None.
        reverse: Whether the last slice comes first. Each `y` still stays in the place of its `x`.

    Returns:
        The last carry, and the `y` of every iteration, stacked along a new first axis.

    Raises:
        ShapeError: The lengths differ, or `f` changes the shape of the carry.
        DTypeError: `f` changes the dtype of the carry.

    Example:
        >>> total, running = ws.scan(lambda total, x: (total + x, total + x), 0, ws.asarray([1, 2, 3]))
        >>> int(total), running.tolist()
        (6, [1, 3, 6])
    """
    require_callable(f, "scan")
    carry, stacked = Parts.all(init, "scan: init"), Parts.all(xs, "scan: xs")
    count, reverse = _length(stacked, exact(length)), as_bool("scan", "reverse", reverse)

    def iteration(carry: Parts, x: Any) -> tuple[Parts, Parts]:
        result = f(plain_arrays(carry), x)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise DTypeError(
                f"scan: {name_of(f)} returned {describe(result)}. Return a pair, (carry, y); y may be None."
            )
        y = Parts.all(result[1], "scan: y")
        return _next_carry("scan", f, carry, result[0], y), y

    with transform("scan"):
        if tape.tracing or count == 0:
            return _traced_scan("scan", iteration, carry, stacked, count, reverse)
        return _python_scan(iteration, name_of(f), carry, stacked, count, reverse)


def while_loop(cond_fun: Callable[[Carry], Any], body_fun: Callable[[Carry], Carry], init_val: Carry | float) -> Carry:
    """Run `carry = body_fun(carry)`, from `init_val`, for as long as `cond_fun(carry)` is true. Returns the carry.

    The carry follows the rules of `scan`, and `cond_fun` returns a scalar. Under `vmap`, each example stops by its own
    condition. There is a forward-mode derivative but no reverse-mode one: for `grad`, use `scan`.
    """
    require_callable(cond_fun, "while_loop")
    require_callable(body_fun, "while_loop")
    with transform("while_loop"):
        return cast(Carry, _while("while_loop", cond_fun, body_fun, Parts.all(init_val, "while_loop: init_val")))


def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, Carry], Carry],
    init_val: Carry | float,
    *,
    unroll: int | bool | None = None,
) -> Carry:
    """Run `carry = body_fun(i, carry)`, from `init_val`, for each `i` in `range(lower, upper)`. Returns the carry.

    With Python ints for bounds, it has every derivative, as a `scan` does. With a traced array for a bound, it is a
    `while_loop`. `unroll` is JAX's hint to its compiler. It changes no result, and is ignored here.
    """
    require_callable(body_fun, "fori_loop")
    if not (unroll is None or (isinstance(unroll, int) and unroll >= 0)):
        raise ArgumentError(f"fori_loop needs unroll to be None, a bool or an int of 0 or more, got {unroll!r}.")
    bounds = [_bound("lower", lower), _bound("upper", upper)]
    count = max(int(exact(upper)) - int(exact(lower)), 0) if _is_known(lower) and _is_known(upper) else None
    dtype, weak = common_dtype("fori_loop", bounds), all(bound._weak for bound in bounds)
    first, stop = (Array(value_of("fori_loop", bound, dtype), weak) for bound in (lower, upper))

    def advance(state: tuple[Array, Any]) -> tuple[Array, Any]:
        i, carry = state[0], Parts.all(state[1], "fori_loop: the carry")
        new = _next_carry("fori_loop", body_fun, carry, body_fun(i, plain_arrays(carry)))
        return Array(build.apply("add", i._value, 1), weak), new.converted()

    start = Parts.all((first, Parts.all(init_val, "fori_loop: init_val").converted()), "fori_loop: init_val")
    with transform("fori_loop"):
        if count is None or count > _MAX_LENGTH:
            end = _while("fori_loop", lambda state: state[0] < stop, advance, start)
        elif tape.tracing:
            end, _ = _traced_scan("fori_loop", _without_slices("fori_loop", advance), start, Parts(None), count, False)
        else:
            end = start.converted()
            for _ in range(count):
                end = advance(end)
    return cast(Carry, end[1])


def _next_carry(operation: str, body: Callable[..., Any], carry: Parts, returned: Any, *others: Parts) -> Parts:
    """The carry that the body returned, converted to the types that it has in common with the one before."""
    new = Parts.all(returned, f"{operation}: the carry")
    init = "init" if operation == "scan" else "init_val"
    require_same_structure(new, carry, f"{operation}: {name_of(body)} returns a carry with", f"{init} has")
    joined, wide = [], has_float64(new, *others)
    for position, (before, after) in enumerate(zip(carry.arrays, new.arrays, strict=True)):
        if (common := join(before, after, wide)) is None:
            raise mismatch(before, after)(
                f"{operation}: the carry{new.name(position)} goes in as {type_of(before)} and comes out as "
                f"{type_of(after)}. Give {init} the shape and dtype that the body returns."
            )
        if isinstance(before._exact, int):
            convert(operation, before, common)  # The start must fit the dtype, as it must when the loop is traced.
        joined.append(convert(operation, after, common))
    return Parts.all(new.structure.unflatten(joined), f"{operation}: the carry")


def _without_slices(operation: str, body: Callable[[Any], Any]) -> _Iteration:
    return lambda carry, _: (_next_carry(operation, body, carry, body(plain_arrays(carry))), Parts(None))


class _Body(NamedTuple):
    """A traced iteration. The graph takes (*constants, *carries, *slices), and `init` has the types of the carries."""

    graph: Graph
    constants: Values
    init: Parts
    carry: Parts
    y: Parts

    def pass_on_lineages(self, outputs: Values) -> None:
        """Each output of the loop stands for the body's result, unless that is another carry, which keeps changing."""
        starts = list(map(root_of, self.init.values))
        carried = set(starts)
        for output, result, own in itertools.zip_longest(outputs, [*self.carry.values, *self.y.values], starts):
            if root_of(result) is own or root_of(result) not in carried:
                inherit(output, result)


def _trace_body(operation: str, iteration: _Iteration, init: Parts, xs: Parts) -> _Body:
    count, slices = len(init.values), [Type(x.shape[1:], x.dtype) for x in xs.values]
    results: list[Parts] = []

    def flat(*values: Value) -> Values:
        results[:] = iteration(Parts(init.rebuild(values[:count])), xs.rebuild(values[count:]))
        return [*results[0].values, *results[1].values]

    # A weak leaf of the carry may take on a dtype in the body, which then has to be traced with that dtype.
    while True:
        graph, constants = trace(flat, [*init.types, *slices], [*init.values, *xs.values])
        carry, y = results
        if carry.types == init.types and [x._weak for x in carry.arrays] == [x._weak for x in init.arrays]:
            return _Body(graph, constants, init, carry, y)
        init = Parts(init.structure.unflatten(map(functools.partial(convert, operation), init.arrays, carry.arrays)))


def _traced_scan(
    operation: str, iteration: _Iteration, init: Parts, xs: Parts, length: int, reverse: bool
) -> tuple[Any, Any]:
    graph, constants, init, _, y = body = _trace_body(operation, iteration, init, xs)
    count = len(init.values)
    outputs = bind(control.Scan(graph, len(constants), count, length, reverse), [*constants, *init.values, *xs.values])
    body.pass_on_lineages(outputs)
    return init.rebuild(outputs[:count]), y.rebuild(outputs[count:])


def _while(operation: str, cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], carry: Parts) -> Any:
    iteration = _without_slices(operation, body_fun)
    if not tape.tracing:
        while _condition(cond_fun, plain_arrays(carry)).host():
            carry, _ = iteration(carry, None)
        return carry.rebuild(ForwardOnly()(x) if is_float(x.dtype) else x for x in carry.values)
    graph, constants, init, _, _ = body = _trace_body(operation, iteration, carry, Parts(None))
    test, captured = trace(lambda *values: [_condition(cond_fun, init.rebuild(values))], init.types)

    def with_condition(values: Values) -> Values:
        return [*replay(test, [*captured, *values]), *values]

    end = bind_while(
        lambda values: with_condition(replay(graph, [*constants, *values[1:]])), with_condition(init.values)
    )
    body.pass_on_lineages(end[1:])
    return init.rebuild(end[1:])


def _condition(cond_fun: Callable[[Any], Any], carry: Any) -> Value:
    result = cond_fun(carry)
    if not (is_numeric(result) or isinstance(result, bool)):
        raise DTypeError(f"while_loop: {name_of(cond_fun)} returned {describe(result)}. Return a boolean scalar.")
    if (value := as_array(result)._value).shape:
        raise ShapeError(
            f"while_loop needs a scalar condition, but {name_of(cond_fun)} returned shape {value.shape}. "
            "Reduce it with ws.any or ws.all, or vmap the loop."
        )
    return build.cast(value, BOOL)


def _is_known(bound: Any) -> bool:
    """Whether to fix a bound while tracing. A number that may change between calls is fixed only for a gradient."""
    if is_stand_in(number := exact(bound)):
        return "grad" in tape.transforms
    return not isinstance(number, Array) or number._value.data is not None


def _bound(name: str, bound: Any) -> Array:
    if not is_numeric(bound):
        raise DTypeError(f"fori_loop needs an integer for {name}, got {describe(bound)}.")
    array = as_array(bound)
    if array.shape:
        raise ShapeError(f"fori_loop needs a scalar for {name}, got shape {array.shape}. Use vmap for one per example.")
    if array.dtype.kind not in "iu":
        raise DTypeError(f"fori_loop needs an integer for {name}, got {array.dtype}. Cast it with astype(ws.int32).")
    return array


def _python_scan(
    iteration: _Iteration, name: str, carry: Parts, xs: Parts, length: int, reverse: bool
) -> tuple[Any, Any]:
    columns = [_unstack(x, reverse) for x in xs.values]
    ys: list[Parts] = []
    for _ in range(length):
        carry, y = iteration(carry, xs.rebuild(map(next, columns)))
        ys.append(y)
        require_same_structure(y, ys[0], f"scan: {name} returns a y with", "its first y has")
    last, stacked = ys[-1], []
    for position, like in enumerate(last.values):
        rows = [y.values[position] for y in (reversed(ys) if reverse else ys)]
        if len(shapes := {row.shape for row in rows}) > 1:
            raise ShapeError(
                f"scan: y{last.name(position)} has the shapes {sorted(shapes)}. Give it one on every step."
            )
        stacked.append(Concat(0)(*(build.reshape(build.cast(row, like.dtype), (1, *like.shape)) for row in rows)))
    return carry.converted(), last.rebuild(stacked)


def _unstack(x: Value, reverse: bool) -> Iterator[Value]:
    """The slices along the first axis. A slice's gradient is as large as its source, so they come by halving."""
    length, half = x.shape[0], x.shape[0] // 2
    if length == 1:
        yield build.reshape(x, x.shape[1:])
        return
    for start, count in [(0, half), (half, length - half)][:: -1 if reverse else 1]:
        yield from _unstack(slice_along(x, 0, start, count), reverse)


def _length(xs: Parts, length: Any) -> int:
    if length is not None and (
        isinstance(length, bool) or not hasattr(length, "__index__") or operator.index(length) < 0
    ):
        raise ArgumentError(f"scan needs a length of 0 or more, got {length!r}.")
    for position, x in enumerate(xs.values):
        if not x.shape:
            raise ShapeError(f"scan: xs{xs.name(position)} is a scalar. Let the body close over it instead.")
    lengths = {x.shape[0] for x in xs.values} | (set() if length is None else {operator.index(length)})
    if not lengths:
        raise ArgumentError("scan has nothing to loop over. Pass xs, or length.")
    if len(lengths) > 1:
        found = [f"{x.shape[0]} in xs{xs.name(position)}" for position, x in enumerate(xs.values)]
        found += [] if length is None else [f"{length} in length"]
        raise ShapeError(
            f"scan needs one length, got {', '.join(found)}. Put the steps on the first axis of every leaf."
        )
    return lengths.pop()
