"""Library functions whose derivative is a formula of its own, not the derivative of the way they are computed."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from wholestep._array.array import Array
from wholestep._graph.call import apply_call
from wholestep._graph.core import Value, Values
from wholestep._graph.custom import CustomJvp

Arrays: TypeAlias = Sequence[Array]


def with_derivative(
    name: str, function: Callable[..., Arrays], tangents: Callable[[Arrays, Arrays, Arrays], Arrays], *inputs: Array
) -> list[Array]:
    """`function(*inputs)`, whose results have the tangents `tangents(inputs, results, tangents of the inputs)`.

    That must be linear in its last argument. It then serves both modes and every order.
    """

    def body(*values: Value) -> Values:
        return _values(function(*_arrays(values)))

    def applied(values: Values) -> Values:
        return apply_call(body, values, lambda graph, captured: CustomJvp(name, graph, len(captured), rule))

    def rule(values: Values, dots: Values) -> tuple[Values, Values]:
        # The values that `function` took from outside come first.
        own, own_dots = values[-count:], dots[-count:]
        results = applied(own)
        return results, _values(tangents(_arrays(own), _arrays(results), _arrays(own_dots)))

    count = len(inputs)
    return _arrays(applied(_values(inputs)))


def _values(arrays: Arrays) -> Values:
    return [x._as(x.dtype) for x in arrays]


def _arrays(values: Values) -> list[Array]:
    return [Array(x) for x in values]
