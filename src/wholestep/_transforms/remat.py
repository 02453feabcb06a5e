"""Trading arithmetic for memory in reverse derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from wholestep._array.array import Array
from wholestep._array.record import Record
from wholestep._base.errors import ArgumentError
from wholestep._base.options import as_bool
from wholestep._graph.core import bind, cut, tape, without_effects
from wholestep._graph.remat import Remat
from wholestep._transforms.arguments import positions, wraps
from wholestep._transforms.parts import Parts, name_of, require_callable

P = ParamSpec("P")
R = TypeVar("R")


def remat(
    fun: Callable[P, R], *, prevent_cse: bool = True, policy: None = None, static_argnums: int | Sequence[int] = ()
) -> Callable[P, R]:
    """The same function, but a compiled gradient computes its intermediate values again instead of keeping them.

    Only the arrays that `fun` is given, or takes from outside, are kept for the backward pass. `fun` runs once in
    Python, so random keys, buffer updates and printing behave as they do without `remat`. If `fun` is a layer, the
    result is a layer too, which holds it in the field `layer`.

    With `prevent_cse=False`, the compiler may reuse the values of the forward pass after all. `fun` receives its
    arguments unchanged, so every Python value is static whether or not `static_argnums` lists it.
    """
    require_callable(fun, "remat")
    if policy is not None:
        raise ArgumentError(
            f"remat recomputes everything, so its policy must be None, got {policy!r}. "
            "To keep a value, compute it outside the function and pass it in."
        )
    prevent_cse = as_bool("remat", "prevent_cse", prevent_cse)
    if isinstance(fun, Record):
        return cast(Callable[P, R], Rematerialised(fun, prevent_cse))

    @wraps(fun, "remat")
    def rematerialised(*args: P.args, **kwargs: P.kwargs) -> R:
        positions(static_argnums, len(args), "The static_argnums of remat")
        return _call(fun, prevent_cse, *args, **kwargs)

    return rematerialised


class Rematerialised(Record):
    """A layer under `remat`. It is a tree, so a model that holds it still trains and saves the layer's weights."""

    def __init__(self, layer: Callable[..., Any], prevent_cse: bool) -> None:
        self.layer = layer
        self.prevent_cse = prevent_cse

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self.layer, self.prevent_cse, *args, **kwargs)


def _call(fun: Callable[P, R], prevent_cse: bool, /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Run `fun` in the ordinary way, and then define its results a second time, as those of a `Remat`.

    The nodes of the first run stay on the tape. They are dead code, unless a value left `fun` by another way than its
    result, as a buffer's update does, or they print. Common-subexpression elimination merges what is left of them with
    the forward pass.
    """
    if not tape.tracing or tape.nodes is None:
        return fun(*args, **kwargs)
    start = len(tape.nodes)
    result = fun(*args, **kwargs)
    nodes = tape.nodes[start:]
    computed = {value for node in nodes for value in node.outputs}
    # A weak array stands for a Python number. It keeps its identity, and with it its full precision.
    arrays = Parts(result, lambda leaf: isinstance(leaf, Array) and leaf._value in computed and not leaf._weak)
    if not arrays.values:
        return result
    body, inputs = cut(nodes, [], arrays.values)
    return cast(R, arrays.rebuild(bind(Remat(name_of(fun), without_effects(body), prevent_cse), inputs)))
