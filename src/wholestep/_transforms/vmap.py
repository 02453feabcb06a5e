"""Turning a function of one example into a function of a batch."""

import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._graph import build
from wholestep._graph.batching import batch_function
from wholestep._graph.core import Value, Values, transform
from wholestep._graph.kinds import pick
from wholestep._graph.lineage import inherit
from wholestep._transforms.arguments import wraps
from wholestep._transforms.parts import Parts, is_numeric, name_of

P = ParamSpec("P")
R = TypeVar("R")


def vmap(fun: Callable[P, R], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None) -> Callable[P, R]:
    """Make the function that applies `fun` to each example of a batch, and stacks the results. No loop runs.

    Args:
        fun: A function of one example. It is traced, even outside `jit`.
        in_axes: The axis of the examples, or None for an argument that every example shares. A tuple gives one of
            those, or a tree of them, for each positional argument. Keyword arguments are sliced along axis 0.
        out_axes: Where the axis of the examples goes in the results. None is for a result that is the same for every
            example.
        axis_size: The number of examples. It is needed only if no argument is sliced.

    Returns:
        The batched function.

    Raises:
        ShapeError: In a call, the arguments have different numbers of examples.
        TraceError: In a call, `fun` reads the contents of an array.

    Example:
        >>> ws.vmap(ws.vecdot, in_axes=(0, None))(ws.asarray([[1, 2], [3, 4]]), ws.asarray([10, 1])).tolist()
        [12, 34]
    """
    if axis_size is not None and not (isinstance(axis_size, int) and axis_size >= 0):
        raise ArgumentError(f"vmap needs an axis_size of 0 or more, got {axis_size!r}.")

    @wraps(fun, "vmap")
    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes = Parts(args, _nothing).spread(
            tuple(in_axes) if isinstance(in_axes, list) else in_axes, "vmap: in_axes", exact=False
        )
        axes += [0] * len(Parts(kwargs, _nothing).leaves)
        sliced = Parts((args, kwargs), is_numeric, [axis is not None for axis in axes])

        def where(position: int) -> str:
            return "argument " + sliced.name(position).partition(".")[2]

        inputs = [
            build.moveaxis(x, _axis(axis, x.ndim, lambda i=i: f"{where(i)} has"), 0)
            for i, (x, axis) in enumerate(zip(sliced.values, pick(axes, sliced.flags), strict=True))
        ]
        size = _size(inputs, axis_size, where)
        results: list[Parts] = []

        def one(*values: Value) -> Values:
            one_args, one_kwargs = sliced.rebuild(values)
            with transform("vmap"):
                results.append(Parts(fun(*one_args, **one_kwargs)))
            return results[0].values

        outputs, batched = batch_function(one, inputs, [True] * len(inputs), size)
        (result,) = results
        stacked = []
        places = pick(result.spread(out_axes, "vmap: out_axes", exact=False), result.flags)
        for i, (y, has, axis) in enumerate(zip(outputs, batched, places, strict=True)):
            if axis is not None:
                (y,) = build.all_batched([y], [has], size)
                y = build.moveaxis(y, 0, _axis(axis, y.ndim, lambda i=i: f"the stacked result{result.name(i)} has"))
            elif has:
                raise ShapeError(
                    f"vmap: out_axes is None for the result of {name_of(fun)}{result.name(i)}, "
                    "but that differs between examples. Give it an axis."
                )
            inherit(y, result.values[i])
            stacked.append(y)
        return result.rebuild(stacked)

    return mapped


def _nothing(leaf: Any) -> bool:
    return False


def _axis(axis: Any, ndim: int, subject: Callable[..., str]) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise ArgumentError(f"vmap needs each axis to be an integer or None, got {axis!r}.")
    if not -ndim <= axis < ndim:
        raise ShapeError(
            f"vmap cannot map axis {axis}: {subject()} {ndim} axes. "
            "Choose one of them, or None for what all examples share."
        )
    return operator.index(axis) % ndim


def _size(inputs: Values, given: int | None, where: Callable[[int], str]) -> int:
    sizes = {x.shape[0]: i for i, x in reversed(list(enumerate(inputs)))}
    if given is None and not sizes:
        raise ArgumentError("vmap has nothing to map over. Give some array an axis in in_axes, or pass axis_size.")
    if len(sizes.keys() | ([] if given is None else [given])) > 1:
        found = [f"{size} in {where(i)}" for size, i in sorted(sizes.items(), key=lambda item: item[1])]
        found += [] if given is None else [f"{given} in axis_size"]
        raise ShapeError(f"vmap needs one size along the mapped axes, got {', '.join(found)}. Check in_axes.")
    return next(iter(sizes)) if given is None else given
