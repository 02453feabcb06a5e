"""Refusing a step that trains a layer and keeps no update of its buffers, which inference would then misread.

A pass that drops its update is no mistake in itself: a GAN does so, and so does a check of gradients. So `nn.apply`
only notes its passes, under the identity of the arrays that they started from. The mistake shows when those same arrays
turn up beside trained weights. In a traced function that is judged at the end, from what reaches the results. Outside
one there is no end, so it is judged when the weights are updated.
"""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import wholestep as ws
from wholestep._array import record
from wholestep._base.errors import StateError
from wholestep._base.observing import unobserved
from wholestep._graph import varying
from wholestep._graph.core import Alias, Node, Value, Values, differentiating, live_nodes, tape
from wholestep._graph.scalar import Cast, is_float
from wholestep.nn._module import walk

# Plain Python that updates weights with its own arithmetic is seen only by its passes. A right program may take a few
# from one set of buffers with different weights, as a line search does, and a training loop takes them without end.
_MAX_WEIGHT_CHANGES = 8


class Stateful(NamedTuple):
    """A layer that has buffers. Its weights are its own, or else those of the nearest module round it that has any."""

    name: str
    buffers: list[ws.Array]
    weights: dict[str, ws.Array]


@dataclasses.dataclass
class _History:
    """What has become of one layer's buffers, as they were at one time."""

    buffers: list[weakref.ref[ws.Array]]  # the history is deleted with the first of them, whose id may be reused
    is_fresh: bool = False  # they are an update themselves, and the weights have not been trained since
    is_outdated: bool = False  # a pass that gave gradients to the weights has updated them
    steps: int = 0  # how often the weights beside them have been trained since
    weight_changes: int = 0
    weight_hash: int | None = None  # of the smallest weight that the last pass used
    updates: list[weakref.ref[ws.Array]] = dataclasses.field(default_factory=list)  # one array of each
    traced_updates: list[Value] = dataclasses.field(default_factory=list)  # shared with the histories of the updates
    has_escaped: bool = False  # an update is among what a traced function's results were computed from


_histories: dict[tuple[int, ...], _History] = {}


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


def _key(buffers: Sequence[ws.Array]) -> tuple[int, ...]:
    return tuple(map(id, buffers))


def _history(buffers: Sequence[ws.Array]) -> _History:
    if (key := _key(buffers)) not in _histories:
        _histories[key] = _History([weakref.ref(x, lambda _: _histories.pop(key, None)) for x in buffers])
    return _histories[key]


@unobserved
def note_pass(before: Sequence[Stateful], after: Sequence[Stateful], *, train: bool) -> None:
    """Note what one `nn.apply` did to the buffers of each layer."""
    traced = []
    for layer, (_, updated, _) in zip(before, after, strict=True):
        is_trained = differentiating() and _are_differentiated(layer.weights.values())
        if all(old is new for old, new in zip(layer.buffers, updated, strict=False)):
            if is_trained and not train:  # the gradients that follow are for these buffers as they stand
                _history(layer.buffers).is_outdated = _history(_given(layer.buffers)).is_outdated = False
            continue
        history, following = _history(layer.buffers), _history(updated)
        changed = [new for new in updated if not any(new is old for old in layer.buffers)]
        following.is_fresh, history.is_outdated = True, history.is_outdated or is_trained
        history.updates = [*(x for x in history.updates if x() is not None), weakref.ref(changed[0])]
        if tape.tracing:
            following.traced_updates = history.traced_updates
            history.traced_updates += [x._value for x in changed]
            traced.append((layer, history))
        elif is_trained and layer.weights:
            _count_weight_change(layer, history)
    _judge_at_end(_judge_pass, traced)


def _are_differentiated(weights: Collection[ws.Array]) -> bool:
    """False only if it is certain that no gradient is being taken with respect to any of them."""
    return not weights or any(x._value.data is None or varying.varies(x._value) for x in weights)


def _count_weight_change(layer: Stateful, history: _History) -> None:
    weight_hash = hash(min(layer.weights.values(), key=lambda x: x.size)._value.host().tobytes())
    history.weight_changes += weight_hash != history.weight_hash
    history.weight_hash = weight_hash
    if history.weight_changes > _MAX_WEIGHT_CHANGES:
        raise _dropped(layer)


def require_kept(model: Any, trained: Collection[str], *, is_final: bool) -> None:
    """Called as the weights at the `trained` paths are updated. `is_final` says that no buffers are merged in later."""
    if differentiating() or not _histories:  # an inner loop, as in meta-learning, trains no model that is kept
        return
    outdated = []
    for layer in stateful(model):
        if layer.weights.keys().isdisjoint(trained):
            continue
        if tape.tracing and _key(layer.buffers) not in _histories:  # the gradients come from outside the function
            given = _history(_given(layer.buffers))
            may_be_merged_later = given.has_escaped and not is_final
            _history(layer.buffers).is_outdated = given.is_outdated and not (given.is_fresh or may_be_merged_later)
        history = _history(layer.buffers)
        if tape.tracing:
            if history.is_outdated and not history.is_fresh:
                outdated.append((layer, history))
        elif history.is_fresh:
            history.is_fresh = history.is_outdated = False
        elif history.is_outdated:
            history.steps += 1
            # While the caller holds an update, it may yet be put in. By the next step, it has not been.
            is_held = history.has_escaped or any(update() is not None for update in history.updates)
            if is_final or history.steps > 1 or not is_held:
                raise _dropped(layer)
    _judge_at_end(_judge_step, outdated)


def _given(buffers: Sequence[ws.Array]) -> list[ws.Array]:
    """The buffers, with the caller's own array for each that is an argument of the function being compiled."""
    given, placeholders = map(ws.tree.leaves, tape.arguments)
    own = {id(x): array for x, array in zip(placeholders, given, strict=False) if isinstance(array, ws.Array)}
    return [own.get(id(x), x) for x in buffers]


class _Ending:
    """What the end of a trace shows. All the layers share one, since each part of it takes a sweep over the nodes."""

    def __init__(self, nodes: Sequence[Node], outputs: Values) -> None:
        self._nodes, self._outputs, self.results = nodes, outputs, set(outputs)
        self.sources, self.casts = (
            {x.outputs[0]: x.inputs[0] for x in nodes if type(x.primitive) is kind} for kind in (Alias, Cast)
        )
        self.unaliased_results = {self.sources.get(x, x) for x in outputs}

    @functools.cached_property
    def live(self) -> set[Value]:
        return {*self.results, *(x for node in live_nodes(self._nodes, self._outputs) for x in node.inputs)}


def _judge_at_end(
    judge: Callable[[Stateful, _History, _Ending], None], layers: Sequence[tuple[Stateful, _History]]
) -> None:
    def check(nodes: Sequence[Node], outputs: Values) -> None:
        ending = _Ending(nodes, outputs)
        for layer, history in layers:
            judge(layer, history, ending)

    if layers:
        tape.checks.append(check)


def _judge_step(layer: Stateful, history: _History, ending: _Ending) -> None:
    """At the end of a traced function in which an optimiser updated the weights beside outdated buffers."""
    live, old = ending.live, {x._value for x in layer.buffers}
    if old <= ending.results:
        is_kept = not ending.results.isdisjoint(history.traced_updates)
    else:
        is_kept = history.has_escaped or not live.isdisjoint(history.traced_updates) or live.isdisjoint(old)
    if not is_kept:
        raise _dropped(layer)


def _judge_pass(layer: Stateful, history: _History, ending: _Ending) -> None:
    """At the end of a traced function that made a pass. It may have updated the weights with its own arithmetic."""
    # A weight that is being differentiated is an alias of the function's own. The pass may have run on a cast of that.
    results, sources, casts = ending.results, ending.sources, ending.casts
    weights, buffers = ({casts.get(x._value, x._value) for x in own} for own in (layer.weights.values(), layer.buffers))
    originals = {sources[x] for x in weights if x in sources}
    if not results.isdisjoint(history.traced_updates):
        history.has_escaped = True
        if originals and originals <= ending.unaliased_results:
            # The update is returned beside untrained weights, so it is for the caller to keep when it trains them.
            given = _history(_given(layer.buffers))
            given.is_outdated = given.has_escaped = True
        return
    history.has_escaped |= not ending.live.isdisjoint(history.traced_updates)
    if not originals or history.is_fresh:
        return
    if buffers <= results and not originals <= results:
        raise _dropped(layer)
    if not history.has_escaped:  # the function may return only the gradients, for its caller to apply
        _history(_given(layer.buffers)).is_outdated = True


def _dropped(layer: Stateful) -> StateError:
    return StateError(
        f"This step trains {layer.name}, but keeps no update of its buffers, so inference would use statistics that do "
        "not fit the weights. Keep the model that nn.apply returns: `output, model = nn.apply(model, x, train=True)`, "
        "return it from the loss with has_aux=True, and update that one, as in "
        "`state.replace(model=model).apply_gradients(grads)`. In a Trainer's loss_fn, call `model(x)` itself. To leave "
        "the buffers as they are, run the layer with train=False, or freeze it."
    )
