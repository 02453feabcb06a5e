"""Whole derivatives, from one batched pass over a basis."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from wholestep._graph import build, derivatives
from wholestep._graph.batching import batch_function
from wholestep._graph.core import Tangents, Value, Values
from wholestep._graph.kinds import pick, place
from wholestep._graph.movement import slice_along
from wholestep._graph.scalar import is_float
from wholestep._transforms.arguments import Differentiated, wraps

P = ParamSpec("P")


def jacfwd(fun: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The function that gives the Jacobian of `fun` by forward mode, which suits few inputs and many outputs.

    It has the structure of the result, in which each leaf is replaced by a tree like the gradient. A block has the
    shape `(*result leaf, *argument leaf)`. With `has_aux`, the new function returns `(jacobian, aux)`.
    """

    @wraps(fun, "jacfwd")
    def forward_jacobian(*args: Any, **kwargs: Any) -> Any:
        call = Differentiated("jacfwd", fun, args, kwargs, argnums, has_aux)
        inputs = call.arguments.values
        graph, captured = derivatives.capture(call, inputs)
        floating = [is_float(y.dtype) for y in graph.outputs]

        def push(*tangents: Value) -> Tangents:
            return pick(
                derivatives.jvp_graph(graph, [*captured, *inputs], [*[None] * len(captured), *tangents])[1], floating
            )

        outputs = pick(call.result.values, floating)
        blocks = _matrix(push, inputs, outputs)
        return _assemble(call, lambda row, column: build.moveaxis(blocks[column][row], 0, 1))

    return forward_jacobian


def jacrev(fun: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[P, Any]:
    """As `jacfwd`, by reverse mode, which suits many inputs and few outputs."""

    @wraps(fun, "jacrev")
    def reverse_jacobian(*args: Any, **kwargs: Any) -> Any:
        call = Differentiated("jacrev", fun, args, kwargs, argnums, has_aux)
        inputs = call.arguments.values
        outputs, pullback = derivatives.vjp(call, inputs, [True] * len(inputs))
        floating = [is_float(y.dtype) for y in outputs]
        blocks = _matrix(lambda *cotangents: pullback(place(cotangents, floating)), pick(outputs, floating), inputs)
        return _assemble(call, lambda row, column: blocks[row][column])

    return reverse_jacobian


def jacobian(fun: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The same as `jacrev`."""
    return jacrev(fun, argnums, has_aux)


def hessian(fun: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The function that gives the second derivatives of `fun`: `jacfwd(jacrev(fun))`."""
    return jacfwd(jacrev(fun, argnums, has_aux), argnums, has_aux)


def _matrix(linear: Callable[..., Tangents], sources: Values, targets: Values) -> list[list[Value]]:
    """A linear function's matrix, as a block of [source.size, target.size] for each source and target."""
    total = sum(x.size for x in sources)
    starts = list(itertools.accumulate((x.size for x in sources), initial=0))[:-1]
    basis = []
    for x, start in zip(sources, starts, strict=True):
        rows, columns = (build.iota((total, x.size), axis) for axis in (0, 1))
        diagonal = build.apply("eq", rows, build.apply("add", columns, start))
        basis.append(build.reshape(build.cast(diagonal, x.dtype), (total, *x.shape)))

    def dense(*values: Value) -> Values:
        return list(map(build.or_zeros, linear(*values), targets))

    images = build.all_batched(*batch_function(dense, basis, [True] * len(basis), total), total)
    matrices = [build.reshape(image, (total, y.size)) for image, y in zip(images, targets, strict=True)]
    return [[slice_along(m, 0, start, x.size) for m in matrices] for x, start in zip(sources, starts, strict=True)]


def _assemble(call: Differentiated, block: Callable[[int, int], Value]) -> Any:
    """The Jacobian as a tree of trees, from `block(floating output, input)` of shape [output.size, input.size]."""
    floating = [is_float(y.dtype) for y in call.result.values]
    rows = [
        call.arguments.only(
            build.reshape(block(i, j), (*y.shape, *x.shape)) for j, x in enumerate(call.arguments.values)
        )
        for i, y in enumerate(pick(call.result.values, floating))
    ]
    tree = call.result.structure.unflatten(place(rows, floating))
    return (tree, call.aux) if call.has_aux else tree
