"""Refusing a step that trains a layer and keeps no update of its buffers, which inference would then misread.

A pass that drops its update is no mistake in itself: a GAN does so, and so does a check of gradients. So `nn.apply`
only notes its passes, under the lineage of the arrays that they started from. The mistake shows when those same arrays
turn up beside trained weights. In a traced function that is judged at the end (`_audit.py`). Outside one there is no
end, so it is judged as an optimiser updates the weights (`_histories.py`).
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import wholestep as ws
from wholestep._array import record
from wholestep._base.observing import unobserved
from wholestep._graph import varying
from wholestep._graph.core import differentiating, tape
from wholestep._graph.lineage import lineage_of, root_of
from wholestep._graph.scalar import is_float
from wholestep.nn import _histories as histories
from wholestep.nn._audit import Audit, Inference, Pass, Step
from wholestep.nn._histories import Buffers
from wholestep.nn._module import walk


class Stateful(NamedTuple):
    """A layer that has buffers. Its weights are its own, or else those of the nearest module round it that has any."""

    name: str
    buffers: list[ws.Array]
    weights: dict[str, ws.Array]


@unobserved
def stateful(model: Any) -> list[Stateful]:
    """The layers of a model that have buffers."""
    layers = [(path, layer) for path, layer in walk(model) if layer._layout.buffers]
    if not layers:
        return []
    pairs = zip(ws.tree.leaves_with_path(model), record.roles(model), strict=True)
    weights_within: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for (path, x), role in pairs:
        if role != "buffer" and _is_floating(x):
            for scope in _scopes(path.rpartition(".")[0]):
                weights_within[scope][path] = x
    found = []
    for path, layer in layers:
        buffers = ws.tree.leaves([getattr(layer, name) for name in sorted(layer._layout.buffers)])
        if buffers and all(isinstance(x, ws.Array) for x in buffers):
            own = next(filter(None, map(weights_within.get, _scopes(path))), {})
            found.append(Stateful(type(layer).__name__ + (path and f" at {path}"), buffers, own))
    return found


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, ws.Array) and is_float(leaf.dtype)


def _scopes(path: str) -> Iterator[str]:
    while path:
        yield f"{path}."
        path = path.rpartition(".")[0]
    yield ""


def _buffers(layer: Stateful) -> Buffers:
    return Buffers(layer.name, tuple(lineage_of(x._value) for x in layer.buffers))


@unobserved
def note_start(model: Any) -> None:
    """Note the buffers that a training state is created with."""
    for layer in () if tape.tracing else stateful(model):
        histories.note_initial(_buffers(layer))


@unobserved
def note_pass(before: Sequence[Stateful], after: Sequence[Stateful], *, train: bool) -> None:
    """Note what one `nn.apply` did to the buffers of each layer."""
    for layer, updated in zip(before, after, strict=True):
        weights = [x._value for x in layer.weights.values()]
        trains_constants = differentiating() and any(map(varying.varies, weights))
        may_train = trains_constants or (differentiating() and (not weights or any(x.data is None for x in weights)))
        if all(old is new for old, new in zip(layer.buffers, updated.buffers, strict=False)):
            if may_train and not train and tape.tracing:
                Audit.add(Inference(_buffers(layer)))
            elif may_train and not train:
                histories.note_inference(_buffers(layer))
        elif tape.tracing:
            lineages = tuple(map(lineage_of, weights))
            Audit.add(Pass(_buffers(layer), _buffers(updated), lineages, may_train, trains_constants))
        else:
            histories.note_update(_buffers(layer), _buffers(updated))
            if may_train:
                histories.note_outdated(_buffers(layer), root_of(weights[0]) if weights else None)


def require_kept(model: Any, trained: Mapping[str, ws.Array], *, is_final: bool) -> None:
    """Called with the new weights, by path, that an optimiser gives a model. `is_final` says that they are no trial."""
    if differentiating():  # an inner loop, as in meta-learning, trains no model that is kept
        return
    for layer in stateful(model) if tape.tracing or histories.are_any() else ():
        if (path := next(filter(trained.__contains__, layer.weights), None)) is None:
            continue
        old, new = root_of(layer.weights[path]._value), root_of(trained[path]._value)
        if tape.tracing:
            weights = tuple(lineage_of(x._value) for x in layer.weights.values())
            Audit.add(Step(_buffers(layer), weights, old, new, is_final))
        else:
            histories.note_step(_buffers(layer), old, new, is_final=is_final)
