"""Keeping a layer's function whole in a graph, for a file format that has an operation of the same meaning."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

import numpy as np

from wholestep._array.array import Array, as_array
from wholestep._graph.call import Call, apply_call
from wholestep._graph.core import Value, Values, tape

P = ParamSpec("P")
KEEPING_LAYERS = "keeping layers"  # the scope, in `tape.transforms`, within which the functions stay whole


@dataclasses.dataclass(frozen=True)
class Layer(Call):
    """A call of `function`. Its last inputs are the arguments named in `arrays`, and `options` has the others."""

    function: Callable[..., Array] = dataclasses.field(repr=False)
    arrays: tuple[str, ...]
    options: Mapping[str, Any] = dataclasses.field(hash=False)


def kept_whole(function: Callable[P, Array]) -> Callable[P, Array]:
    """Mark a function that is one `Layer` node while a graph is traced for export. Otherwise it is unchanged."""

    @functools.wraps(function)
    def whole(*args: P.args, **kwargs: P.kwargs) -> Array:
        if KEEPING_LAYERS not in tape.transforms:
            return function(*args, **kwargs)
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        arrays = {name: as_array(x) for name, x in bound.arguments.items() if isinstance(x, Array | np.ndarray)}
        if not arrays or any(x._weak for x in arrays.values()):
            return function(*args, **kwargs)
        options = {name: x for name, x in bound.arguments.items() if name not in arrays}

        def body(*values: Value) -> Values:
            call: Callable[..., Array] = function
            return [call(**dict(zip(arrays, map(Array, values), strict=True)), **options)._value]

        inputs = [x._value for x in arrays.values()]
        (result,) = apply_call(
            body, inputs, lambda graph, _: Layer(whole.__name__, graph, function, (*arrays,), options)
        )
        return Array(result)

    return whole
