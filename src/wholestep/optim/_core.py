"""What an optimiser is, and how its updates are applied.

The built-in optimisers are frozen dataclasses, so two that were made alike are equal and share compiled code. They
pair gradients, state and parameters by path, which still works after some more of a model has been frozen.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import wholestep as ws
from wholestep._array import record
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.observing import unobserved_if_plain
from wholestep._graph.scalar import is_float
from wholestep.nn._arguments import cast, widened
from wholestep.nn._statistics import require_kept

Flat: TypeAlias = dict[str, ws.Array]  # by dotted path
_Tree = TypeVar("_Tree")


@runtime_checkable
class Optimizer(Protocol):
    """Anything hashable with these two pure functions."""

    def init(self, params: Any, /) -> Any:
        """The state for these parameters: a tree of arrays."""

    def update(self, grads: Any, state: Any, params: Any = None, /) -> tuple[Any, Any]:
        """The updates to add to the parameters, and the next state. A gradient of None gives an update of None."""


class GradientTransformation(NamedTuple):
    """An optimiser made of two functions of your own."""

    init: Callable[..., Any]
    update: Callable[..., tuple[Any, Any]]


def apply_updates(params: _Tree, updates: Any) -> _Tree:
    """The parameters plus their updates, in their own dtypes. Buffers, frozen and integer leaves stay as they are.

    Raises `StateError` if step after step trains a layer and keeps no update of its buffers.
    """
    return updated(params, updates, is_final=False)


def updated(params: _Tree, updates: Any, *, is_final: bool) -> _Tree:
    """`apply_updates`. `is_final` says that the result is the next step's model, and so no trial."""
    changes, every = flat(updates), flat(params)
    for path, change in changes.items():
        if path not in every or change.shape != every[path].shape:
            found = f"shape {every[path].shape}" if path in every else "nothing"
            raise ShapeError(f"apply_updates got an update of shape {change.shape} for {path!r}, which has {found}.")
    moved = {path: _added(x, changes[path]) for path, x in trained(params).items() if path in changes}
    require_kept(params, moved, is_final=is_final)
    return merged(params, moved)


@unobserved_if_plain
def _added(weight: ws.Array, update: ws.Array) -> ws.Array:
    wide = widened(weight)
    return cast(wide + cast(update, wide.dtype), weight.dtype)


def gives_updates(optimizer: Optimizer) -> bool:
    """Whether an optimiser is known to apply a rate, so that what it gives is added to the parameters."""
    return bool(getattr(optimizer, "gives_updates", False))


def require_optimizer(operation: str, value: Any) -> None:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise ArgumentError(f"{operation} takes an optimiser, such as optim.sgd(0.1), got {value!r}.")


def needs_loss(optimizer: Optimizer) -> bool:
    """Whether an optimiser's `update` takes the keywords `value`, `grad` and `value_fn`, for a line search."""
    return bool(getattr(optimizer, "needs_loss", False))


def require_no_search(operation: str, value: Any) -> None:
    require_optimizer(operation, value)
    if needs_loss(value):
        raise ArgumentError(
            f"{operation} cannot hold an optimiser with a line search, which needs the whole loss and all the "
            "parameters at each update. Use that optimiser by itself, with nn.freeze for what is not to be trained."
        )


def foreign_state(operation: str) -> ArgumentError:
    return ArgumentError(
        f"{operation} was given a state that its init did not make. "
        "The order is update(grads, state, params), and each optimiser needs a state of its own."
    )


def flat(tree: Any) -> Flat:
    leaves: Flat = {}
    for path, leaf in ws.tree.flatten_with_path(tree)[0]:
        if path in leaves:
            raise ArgumentError(f"Optimisers tell leaves apart by path, but two have the path {path!r}. Rename a key.")
        leaves[path] = ws.asarray(leaf)
    return leaves


def trained(tree: Any) -> Flat:
    """The floating leaves that are neither buffers nor frozen."""
    leaves = zip(flat(tree).items(), record.trainable(tree), strict=True)
    return {path: leaf for (path, leaf), is_trainable in leaves if is_trainable and is_float(leaf.dtype)}


def only(tree: Any, values: Mapping[str, Any]) -> Any:
    """A tree of the same structure with these leaves, and None for the others."""
    leaves, structure = ws.tree.flatten_with_path(tree)
    return ws.tree.unflatten(structure, [values.get(path) for path, _ in leaves])


def merged(tree: _Tree, values: Mapping[str, Any]) -> _Tree:
    """A tree with some of its leaves changed."""
    leaves, structure = ws.tree.flatten_with_path(tree)
    return ws.tree.unflatten(structure, [values.get(path, leaf) for path, leaf in leaves])  # type: ignore[no-any-return]


def zeros_for(params: Any) -> Any:
    """A running total for each trained leaf. It has float32 at least, or small squares would vanish."""
    return only(params, {path: widened(ws.zeros(x.shape, dtype=x.dtype)) for path, x in trained(params).items()})


def matching(operation: str, grads: Flat, tree: Any, *, is_state: bool) -> Flat:
    """The leaf of the state, or of the parameters, that goes with each gradient."""
    if tree is None and not is_state:
        raise ArgumentError(f"{operation} needs the parameters: call update(grads, state, params).")
    found = flat(tree)
    for path, grad in grads.items():
        if path not in found or found[path].shape != grad.shape:
            has = f"shape {found[path].shape}" if path in found else "nothing"
            remedy = "After unfreezing, casting or replacing part of a model, make the optimiser's state again."
            raise ShapeError(
                f"{operation} got a gradient of shape {grad.shape} for {path!r}, where "
                + (f"its state has {has}. {remedy}" if is_state else f"the parameters have {has}.")
            )
    return {path: found[path] for path in grads}
