"""Keeping a layer's function whole in a graph, for a file format that has an operation of the same meaning."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

import numpy as np

from wholestep._array.array import Array, as_array
from wholestep._graph.call import Call, apply_call
from wholestep._graph.core import Flags, Graph, Value, Values, tape

P = ParamSpec("P")
KEEPING_LAYERS = "keeping layers"  # the scope, in `tape.transforms`, within which the functions stay whole
_ARRAY_ARGUMENTS = ("input", "weight", "bias")  # These may be given as lists, too.


@dataclasses.dataclass(frozen=True)
class Layer(Call):
    """A call of `function`. Its last inputs are the arguments named in `arrays`, and `options` has the others."""

    function: Callable[..., Array] = dataclasses.field(repr=False)
    arrays: tuple[str, ...]
    options: Mapping[str, Any] = dataclasses.field(hash=False)
    mapped_axes: int = 0  # the leading axes that `vmap` has added to the first array and to the result

    def _with_batched_body(self, body: Graph, batched: Flags, size: int) -> Call:
        if any(batched[1:]) or len(batched) != len(self.arrays):
            return super()._with_batched_body(body, batched, size)
        return dataclasses.replace(self, body=body, mapped_axes=self.mapped_axes + 1)


def keeps_layers() -> bool:
    return KEEPING_LAYERS in tape.transforms


def kept_whole(function: Callable[P, Array]) -> Callable[P, Array]:
    """Mark a function that is one `Layer` node while a graph is traced for export. Otherwise it is unchanged."""

    @functools.wraps(function)
    def whole(*args: P.args, **kwargs: P.kwargs) -> Array:
        if not keeps_layers():
            return function(*args, **kwargs)
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        arrays = {
            name: as_array(x)
            for name, x in bound.arguments.items()
            if isinstance(x, Array | np.ndarray) or (name in _ARRAY_ARGUMENTS and x is not None)
        }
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
