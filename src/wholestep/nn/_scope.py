"""The one implicit scope, from which layers get the mode and their keys, and in which they change their buffers.

`apply` and `build` run a private copy of the model. Nobody else holds that copy, so its layers may be changed in
place, and each has an identity of its own even where the original holds one object at two paths.
"""

import collections
import contextvars
import dataclasses
import functools
import zlib
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import wholestep as ws
from wholestep._array import dtypes, record
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError, StateError, TraceError
from wholestep._graph.core import differentiating, tape, transform
from wholestep.nn._arguments import cast
from wholestep.nn._module import Module, walk
from wholestep.nn._statistics import note_pass, stateful

_Model = TypeVar("_Model")
_Layer = TypeVar("_Layer", bound=Module)


@dataclasses.dataclass
class _Scope:
    train: bool
    key: ws.Array | None
    building: bool
    paths: dict[int, str]  # by the id of each layer
    layers: list[Any]  # held to the end, so that no other object can take one of their ids
    depth: int  # how many transforms were under way outside the scope
    draws: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def path_of(self, layer: Module, action: str, may_cross: Collection[str] = ()) -> str:
        name = type(layer).__name__
        if crossed := [inner for inner in tape.transforms[self.depth :] if inner not in may_cross]:
            raise TraceError(
                f"{name} cannot {action} inside the {crossed[-1]} that lies between it and nn.apply or nn.build. "
                f"Call that inside the {crossed[-1]} instead: pass in the layer and a key, and return the layer."
            )
        if id(layer) not in self.paths:
            raise StateError(
                f"{name} cannot {action}: it is not part of the model that was given to nn.apply or nn.build. Make it "
                "a field of that model, or run its own model with nn.apply(other, ..., train=False)."
            )
        return self.paths[id(layer)]


_scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("wholestep.nn.scope", default=None)


def apply(
    model: _Model,
    /,
    *args: Any,
    train: bool,
    key: ws.Array | None = None,
    method: Callable[..., Any] | str | None = None,
    **kwargs: Any,
) -> tuple[Any, _Model]:
    """Call a model in training or inference mode, and collect the updates of its buffers.

    A plain `model(x)` is inference. Layers such as dropout and batch norm train only under this function, which
    `ws.Trainer` calls for you.

    Args:
        model: The model. With a function for `method`, it may be any tree of layers.
        args, kwargs: The arguments of the call.
        train: Whether the layers are in training mode.
        key: A random key. It is needed only if a layer draws from it, as dropout does.
        method: What to call in place of the model: the name of one of its methods, or a function that takes the model
            first.

    Returns:
        The output, and the model with its buffers updated. Keep that model, or the updates are lost.

    Raises:
        ArgumentError: A layer needs a key and none was given, or the model has no method of the name `method`.

    Example:
        >>> output, layer = nn.apply(nn.BatchNorm1d(1, momentum=0.5), ws.asarray([[1.0], [3.0]]), train=True)
        >>> layer.running_mean.tolist()
        [1.0]
    """
    if not isinstance(train, bool):
        raise ArgumentError(f"nn.apply needs train to be True or False, got {train!r}.")
    output, updated = _run(model, method, args, kwargs, train=train, key=key, building=False)
    note_pass(stateful(model), stateful(updated), train=train)
    return output, updated


def build(model: _Model, /, *example: Any, method: Callable[..., Any] | str | None = None, **kwargs: Any) -> _Model:
    """The model with every input size that was given as None inferred, by running it once on an example batch.

    Raises `StateError` if the example does not reach one of those layers. `method` is as for `apply`.
    """
    _, model = _run(model, method, example, kwargs, train=False, key=None, building=True)
    if unbuilt := [path or type(layer).__name__ for path, layer in walk(model) if "_create" in vars(layer)]:
        raise StateError(f"nn.build never called {', '.join(unbuilt)}. Give the input size of each yourself.")
    return model


def _run(
    model: Any,
    method: Callable[..., Any] | str | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    train: bool,
    key: ws.Array | None,
    building: bool,
) -> tuple[Any, Any]:
    if isinstance(method, str) and not hasattr(model, method):
        raise ArgumentError(
            f"{type(model).__name__} has no method {method!r}. Name one of its own, or pass a function."
        )
    model = ws.tree.map(lambda leaf: leaf, model)
    found = walk(model)
    paths, layers = {id(layer): path for path, layer in found}, [layer for _, layer in found]
    function = functools.partial(method, model) if callable(method) else getattr(model, method) if method else model
    # The name is part of the key under which an inner jit keeps its code, so each mode is traced for itself.
    with transform("build" if building else "train" if train else "infer"):
        token = _scope.set(_Scope(train, key, building, paths, layers, len(tape.transforms)))
        try:
            return function(*args, **kwargs), model
        finally:
            _scope.reset(token)


def is_training() -> bool:
    """The mode that the nearest `nn.apply` states, and False outside one.

    Raises `StateError` under differentiation with no mode stated, where silent inference would be a likely mistake.
    """
    if scope := _scope.get():
        return scope.train
    if differentiating():
        raise StateError(
            "A layer that differs between training and inference, such as Dropout or BatchNorm, is being "
            "differentiated with no mode stated. Call the model as "
            "`output, model = nn.apply(model, x, train=True, key=key)`, or with train=False."
        )
    return False


def next_key(layer: Module) -> ws.Array:
    """A fresh random key for a layer, made from the key of `nn.apply`, the layer's path and its draws so far."""
    scope = _current(layer, "draw a key")
    path = scope.path_of(layer, "draw a key", may_cross=("grad", "jvp", "cond", "switch"))
    if scope.key is None:
        raise ArgumentError(
            f"{type(layer).__name__} at {path or 'the root'} needs a random key. Pass one: nn.apply(..., key=key)."
        )
    scope.draws[path] += 1
    return ws.random.fold_in(scope.key, zlib.crc32(f"{path} {scope.draws[path]}".encode()) >> 1)


def update_buffer(layer: Module, name: str, value: ArrayLike) -> None:
    """Give a layer's buffer a new value of the same shape, in the buffer's dtype but never in half precision.

    The layer reads the new value from then on, and it is in the model that `nn.apply` returns.
    """
    _current(layer, "update a buffer").path_of(layer, "update a buffer")
    old, value = getattr(layer, name, None), ws.asarray(value)
    if name not in layer._layout.buffers or not isinstance(old, ws.Array):
        raise ArgumentError(
            f"{type(layer).__name__}.{name} is not a buffer. Declare it in __init__: self.{name} = nn.Buffer(array)."
        )
    if value.shape != old.shape:
        raise ShapeError(f"The buffer {type(layer).__name__}.{name} has shape {old.shape}, got {value.shape}.")
    # It is copied because the same array may be stored elsewhere in the model.
    value = ws.stop_gradient(cast(value, dtypes.working(old.dtype))).copy()
    with record.reopened(layer):
        setattr(layer, name, value)


def find_buffer(array: Any) -> tuple[Module, str] | None:
    """The layer under the nearest `apply` that has this very array as a buffer, and the buffer's name."""
    layers = scope.layers if (scope := _scope.get()) else []
    return next(((x, name) for x in layers for name in x._layout.buffers if getattr(x, name) is array), None)


def _current(layer: Module, action: str) -> _Scope:
    if (scope := _scope.get()) is None:
        raise StateError(
            f"{type(layer).__name__} can only {action} inside nn.apply. "
            "Call the model as `output, model = nn.apply(model, x, train=True, key=key)`."
        )
    return scope


def create_or_defer(layer: _Layer, size: Any, create: Callable[[_Layer, Any], None]) -> None:
    """In `__init__`: make the fields that depend on the input size now, or leave them to `build` if it is None."""
    if size is None:
        layer._create = create
    else:
        create(layer, size)


def require_built(layer: Module, size: int) -> None:
    """In `__call__`: make the fields that were deferred if `build` is running, and otherwise insist that it has."""
    if (create := vars(layer).get("_create")) is None:
        return
    if (scope := _scope.get()) is None or not scope.building:
        raise StateError(
            f"{type(layer).__name__} has no weights yet, because its input size was given as None (here it is {size}). "
            "Run `model = nn.build(model, example)` first."
        )
    scope.path_of(layer, "make its weights")
    with record.reopened(layer):
        delattr(layer, "_create")
        create(layer, size)
