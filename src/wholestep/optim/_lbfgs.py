"""Limited-memory BFGS. It works on the trained parameters as one vector."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep._base.options import check_bools
from wholestep.nn import _arguments
from wholestep.nn._arguments import cast
from wholestep.optim._core import Optimizer, foreign_state, matching, merged, only, trained
from wholestep.optim._line_search import search
from wholestep.optim._masters import halves
from wholestep.optim._norms import global_norm
from wholestep.optim._rate import Descent, Rate

_NAME = "lbfgs"
_END_VALUE, _END_GRADIENT = "end_value", "end_gradient"  # where the last search ended


def lbfgs(
    learning_rate: Rate = 1.0, memory_size: int = 10, *, linesearch: bool = True, max_linesearch_steps: int = 20
) -> Optimizer:
    """A quasi-Newton method for a smooth loss that is the same function at every step, as one of a whole data set is.

    It estimates the curvature from the last `memory_size` steps. The line search starts at `learning_rate` times the
    quasi-Newton step, and looks for a step that meets the strong Wolfe conditions. As in Optax, it needs the loss:
    `update(grads, state, params, value=loss, value_fn=loss_of_params)`. `TrainState.apply_gradients` takes the same two
    keywords, and a `Trainer` with a `loss_fn` passes them itself. Parameters of half precision raise `DTypeError`.

    >>> def loss(x):
    ...     return (ws.square(x - 3) * ws.asarray([1.0, 50.0])).sum()
    >>> state = ws.TrainState.create(ws.zeros(2), optim.lbfgs())
    >>> for _ in range(8):
    ...     value, grads = ws.value_and_grad(loss)(state.model)
    ...     state = state.apply_gradients(grads, value=value, value_fn=loss)
    >>> [round(x, 3) for x in state.model.tolist()]
    [3.0, 3.0]
    """
    check_bools(_NAME, linesearch=linesearch)
    memory_size = _arguments.count(_NAME, "memory_size", memory_size)
    trials = _arguments.count(_NAME, "max_linesearch_steps", max_linesearch_steps)
    return LBFGS(learning_rate, memory_size, linesearch, trials)


@dataclasses.dataclass(frozen=True)
class LBFGS(Descent):
    """Row i of "steps" is a change of the parameters, and row i of "changes" that of the gradient. The newest is last.

    "weights" has 1 over their product, or 0 for a row that is not in use.
    """

    name: ClassVar[str] = _NAME
    memory_size: int
    linesearch: bool
    max_linesearch_steps: int

    @property
    def needs_loss(self) -> bool:
        return self.linesearch

    def init(self, params: Any) -> dict[str, Any]:
        if found := halves(params):
            raise DTypeError(
                f"{_NAME} needs float32 or float64 parameters for its differences, and {next(iter(found))!r} has half "
                "precision. Use nn.cast(model, ws.float32)."
            )
        point, _ = ws.tree.ravel(trained(params))
        vectors = ("point", "gradient", *([_END_GRADIENT] if self.linesearch else []))
        shapes = {
            **dict.fromkeys(vectors, point.shape),
            **dict.fromkeys(("steps", "changes"), (self.memory_size, point.size)),
            "weights": (self.memory_size,),
            **({_END_VALUE: ()} if self.linesearch else {}),
        }
        return super().init(params) | {name: ws.zeros(shape, dtype=point.dtype) for name, shape in shapes.items()}

    def update(
        self,
        grads: Any,
        state: Any,
        params: Any = None,
        *,
        value: ArrayLike | None = None,
        grad: Any = None,
        value_fn: Callable[[Any], Any] | None = None,
    ) -> tuple[Any, Any]:
        """`grad` is the loss's own gradient, if an earlier link of a chain has changed `grads`."""
        if not isinstance(state, Mapping) or "changes" not in state:
            raise foreign_state(_NAME)
        given = trained(grads)
        point, unravel = ws.tree.ravel(matching(_NAME, given, params, is_state=False))
        if point.shape != state["point"].shape:
            raise ShapeError(
                f"{_NAME} got gradients of {point.size:,} numbers, where its state has {state['point'].size:,}. "
                "After freezing, unfreezing or replacing part of a model, make the optimiser's state again."
            )

        def vector(tree: Any) -> ws.Array:
            return cast(ws.tree.ravel(trained(tree))[0], point.dtype)

        def evaluate(step: ws.Array) -> tuple[ws.Array, ws.Array]:
            assert value_fn is not None
            loss, slopes = ws.value_and_grad(value_fn)(merged(params, unravel(point + step * direction)))
            return cast(loss, point.dtype), vector(slopes)

        gradient, step = vector(grads), self.rate(state, point.dtype)
        after = {**state, **_remembered(state, point, gradient), "point": point.copy(), "gradient": gradient.copy()}
        direction = -_times_inverse_hessian(after, gradient)
        if self.linesearch:
            if value is None or value_fn is None:
                raise ArgumentError(
                    f"{_NAME} searches along a line, so it needs the loss and the function that gives it. Call "
                    "update(grads, state, params, value=loss, value_fn=fn), or apply_gradients(grads, value=loss, "
                    "value_fn=fn), where fn takes the parameters."
                )
            start = cast(value, point.dtype), gradient if grad is None else vector(grad)
            end, after[_END_GRADIENT] = search(evaluate, direction, *start, step, self.max_linesearch_steps)
            step, after[_END_VALUE] = end.step, end.value
            # After a search that found nothing lower, the next one follows the gradient alone.
            after["weights"] = ws.where(step == 0, 0, after["weights"])
        return only(grads, unravel(step * direction)), after | {"count": state["count"] + 1}


def _remembered(state: Mapping[str, Any], point: ws.Array, gradient: ws.Array) -> dict[str, ws.Array]:
    """The memory with the latest step, unless the loss curved downward along it, which would spoil the estimate."""
    step, change = point - state["point"], gradient - state["gradient"]
    curvature, size = step @ change, change @ change
    limits = ws.finfo(point.dtype)
    is_usable = (state["count"] > 0) & (ws.minimum(curvature, size) > float(limits.smallest_normal / limits.eps))
    is_usable &= ws.isfinite(curvature + size)
    rows = {"steps": step, "changes": change, "weights": 1 / ws.where(is_usable, curvature, 1)}
    return {name: ws.where(is_usable, ws.concat([state[name][1:], x[None]]), state[name]) for name, x in rows.items()}


def _times_inverse_hessian(state: Mapping[str, Any], gradient: ws.Array) -> ws.Array:
    """The two-loop recursion. With an empty memory the result is the gradient, shortened to a length of at most 1."""
    memory = state["steps"], state["changes"], state["weights"]

    def remove(x: ws.Array, row: tuple[ws.Array, ...]) -> tuple[ws.Array, ws.Array]:
        step, change, weight = row
        share = weight * (step @ x)
        return x - share * change, share

    def restore(x: ws.Array, row: tuple[ws.Array, ...]) -> tuple[ws.Array, None]:
        step, change, weight, share = row
        return x + (share - weight * (change @ x)) * step, None

    _, change, weight = (rows[-1] for rows in memory)
    scale = 1 / ws.where(weight == 0, ws.maximum(global_norm(gradient), 1), weight * (change @ change))
    rest, shares = ws.scan(remove, gradient, memory, reverse=True)
    return ws.scan(restore, rest * scale, (*memory, shares))[0]


def value_and_grad_from_state(value_fn: Callable[..., Any]) -> Callable[..., tuple[ws.Array, Any]]:
    """`ws.value_and_grad(value_fn)` that takes `state=` too, and reuses what the last line search of `lbfgs` found.

    That saves about half the evaluations. It is right only if the loss is the same function at every step, and nothing
    but the search's own update has changed the parameters since.

    >>> optimizer, x = optim.lbfgs(), ws.ones(())
    >>> float(optim.value_and_grad_from_state(ws.square)(x, state=optimizer.init(x))[1])
    2.0
    """

    def is_search(node: Any) -> bool:
        return isinstance(node, Mapping) and _END_VALUE in node

    def value_and_grad(params: Any, *args: Any, state: Any, **kwargs: Any) -> tuple[ws.Array, Any]:
        if not (found := [node for node in ws.tree.leaves(state, is_leaf=is_search) if is_search(node)]):
            raise ArgumentError("value_and_grad_from_state needs the state of optim.lbfgs with its line search.")
        kept, (_, unravel) = found[0], ws.tree.ravel(trained(params))

        def computed() -> tuple[ws.Array, ws.Array]:
            value, grads = ws.value_and_grad(value_fn)(params, *args, **kwargs)
            return cast(value, kept[_END_VALUE].dtype), ws.tree.ravel(trained(grads))[0]

        value, gradient = ws.cond(kept["count"] > 0, lambda: (kept[_END_VALUE], kept[_END_GRADIENT]), computed)
        return value, only(params, unravel(gradient))

    return value_and_grad
