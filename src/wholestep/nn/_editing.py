"""Changed copies of a model."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import optree

import wholestep as ws
from wholestep._array import record
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep.nn import _paths
from wholestep.nn._hyperparameters import as_field, real
from wholestep.nn._module import Module

_Model = TypeVar("_Model")


def replace(model: _Model, path: str | Mapping[str, Any], value: Any = ...) -> _Model:
    """A copy of a model with a new array, layer or setting at a dotted path, or at each path of a mapping.

    The rest is shared with the original. A path that does not exist raises `NotFoundError`. A new array must
    have the dtype of the old one, and a built-in layer's arrays must fit its sizes once all the changes are made.
    """
    if isinstance(path, str) == (value is ...):
        raise ArgumentError("nn.replace takes a path and a value, or one mapping from paths to values.")
    changes, original = {path: value} if isinstance(path, str) else path, model
    for place, new in changes.items():
        model = _replaced(model, place.split("."), 0, new)
    for place in changes:
        steps = place.split(".")
        _require_same_dtypes(place, _at(original, steps), _at(model, steps))
        if isinstance(layer := _at(model, steps[:-1]), Module):
            before = _at(original, steps[:-1])
            _require_fit(steps[:-1], before if isinstance(before, type(layer)) else layer, layer)
    return model


def _at(node: Any, steps: list[str]) -> Any:
    """What is at a path, or None."""
    for step in steps:
        node = {str(name): x for name, x in record.entries(node).items()}.get(step) if _is_node(node) else None
    return node


def _require_same_dtypes(place: str, old: Any, new: Any) -> None:
    """Compare two arrays, or those of two containers. A new layer has a dtype of its own."""
    if isinstance(old, list | tuple | dict):
        for name, entry in record.entries(old).items():
            if (other := _at(new, [str(name)])) is not None:
                _require_same_dtypes(f"{place}.{name}", entry, other)
    elif isinstance(old, ws.Array) and hasattr(new, "dtype") and new.dtype != old.dtype:
        raise DTypeError(
            f"nn.replace got {new.dtype} for {place}, which is {old.dtype}. Convert the new array with "
            f"ws.asarray(array, dtype=ws.{old.dtype}). To change a dtype, use nn.cast or replace the whole layer."
        )
    elif isinstance(old, ws.Array) and isinstance(new, int | float | list | tuple) and not _holds_arrays(new):
        raise DTypeError(
            f"nn.replace got a {type(new).__name__} for the array {place}, which would be neither trained nor saved. "
            f"Pass an array, such as ws.asarray(values, dtype=ws.{old.dtype}) or ws.full({old.shape}, value)."
        )


def _holds_arrays(tree: Any) -> bool:
    return any(hasattr(leaf, "shape") for leaf in ws.tree.leaves(tree))


def _require_fit(steps: list[str], before: Module, layer: Module) -> None:
    fields, name = vars(layer), type(layer).__name__
    if "_create" in fields:  # it has no arrays yet
        return
    shapes, roles = layer._shapes(), layer._layout
    for field, shape in shapes.items():
        found = fields.get(field)
        if field not in fields or (isinstance(found, ws.Array) and found.shape != shape):
            raise ShapeError(
                f"nn.replace would leave {'.'.join([*steps, field])} with "
                f"{'no array' if found is None else f'shape {found.shape}'}, where the sizes of its {name} need "
                f"{shape}. Replace the whole layer with a new nn.{name}(...), or give its sizes and its arrays in "
                "one mapping."
            )
    if unused := [x for x in before._shapes() if x not in shapes and fields.get(x) is not None]:
        raise ShapeError(
            f"nn.replace would leave {'.'.join([*steps, unused[0]])}, for which the sizes of its {name} have no use. "
            f"Replace the whole layer with a new nn.{name}(...)."
        )
    weights = {x: fields[x].dtype for x in shapes if isinstance(fields[x], ws.Array) and x not in roles.buffers}
    if len(set(weights.values())) > 1:
        listed = ", ".join(f"{field} of {dtype}" for field, dtype in weights.items())
        raise DTypeError(f"nn.replace would leave a {name} with {listed}. Convert the new array with astype.")


def _replaced(node: Any, steps: list[str], depth: int, value: Any) -> Any:
    if depth == len(steps):
        return value
    entries = record.entries(node) if _is_node(node) else {}
    if _is_dataclass_branch(node):
        entries = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    for name, entry in entries.items():
        if str(name) == steps[depth]:
            if isinstance(node, Module) and name in node._fractions and isinstance(value, ws.Array):
                value = as_field(real("nn.replace", ".".join(steps), value, high=1))
            return _rebuilt(node, {name: _replaced(entry, steps, depth + 1, value)})
    nearby = [".".join([*steps[:depth], str(name)]) for name in entries] or [".".join(steps[:depth])]
    raise _paths.not_found("nn.replace", ".".join(steps), nearby)


def freeze(model: _Model, *paths: str) -> _Model:
    """A copy of a model whose arrays at or below these paths get no gradient. With no path, all of them.

    A path may have `*` for any text, as in `*.bias`; one that matches nothing raises `NotFoundError`. Buffers are still
    updated in training.
    """
    return _marked("nn.freeze", model, paths, frozen=True)


def unfreeze(model: _Model, *paths: str) -> _Model:
    """The reverse of `freeze`. An optimiser's state must be made again to cover the arrays that this frees."""
    return _marked("nn.unfreeze", model, paths, frozen=False)


def _marked(operation: str, model: _Model, patterns: tuple[str, ...], *, frozen: bool) -> _Model:
    every = [path for path, _ in ws.tree.flatten_with_path(model)[0]]
    chosen = _paths.select(operation, every, patterns) if patterns else set(every)

    # The mark goes on the node that holds the array, so that a layer taken out of the model keeps it.
    def visit(node: Any, prefix: str) -> Any:
        if not any(path.startswith(prefix) for path in chosen):
            return node
        if not _is_node(node):
            raise ArgumentError(
                f"{operation} cannot mark the arrays of a {type(node).__name__} ({prefix[:-1] or 'the root'}). "
                "Hold them in a Module, a dict or a list."
            )
        entries, layout = record.entries(node), record.layout(node)
        here = {name for name in entries if f"{prefix}{name}" in chosen}
        below = {name: visit(entry, f"{prefix}{name}.") for name, entry in entries.items()}
        before, buffers = (layout.frozen, layout.buffers) if layout else (frozenset(), frozenset())
        changes = {name: entry for name, entry in below.items() if entry is not entries[name]}
        return record.rebuild(node, changes, frozen=(before | here) - buffers if frozen else before - here)

    return visit(model, "")  # type: ignore[no-any-return]


def _is_node(value: Any) -> bool:
    return isinstance(value, record.Record | list | tuple | dict)


def _is_dataclass_branch(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) and not _is_node(value) and not ws.tree.structure(value).is_leaf()


def _rebuilt(node: Any, changes: dict[Any, Any]) -> Any:
    if _is_dataclass_branch(node):
        node = copy.copy(node)
        for name, value in changes.items():
            object.__setattr__(node, name, value)  # it may be frozen
        return node
    if optree.is_namedtuple_instance(node) and record.layout(node) is None:
        return node._replace(**changes)
    if type(node) is dict:
        return {**node, **changes}
    if type(node) in (list, tuple):
        return type(node)({**record.entries(node), **changes}.values())
    return record.rebuild(node, changes)
