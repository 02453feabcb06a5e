"""The learning rate: where it enters an update, and how to read or override it in any optimiser's state."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeAlias, TypeVar

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._array.upgrades import MASTERS
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._graph.core import tape
from wholestep.nn._hyperparameters import as_input
from wholestep.nn._module import Module
from wholestep.optim._core import (
    Flat,
    Optimizer,
    foreign_state,
    gives_updates,
    matching,
    merged,
    only,
    trained,
    zeros_for,
)
from wholestep.optim._masters import Masters, masters_for, update_masters
from wholestep.optim._schedules import Schedule
from wholestep.optim._tunable import Tunable

Rate: TypeAlias = float | ws.Array | Schedule
_State = TypeVar("_State")

_OVERRIDE = "rate_override"
# No rate is negative, so an override of -x stands for x times the optimiser's own rate.
_UNSET = -1.0


@dataclasses.dataclass(frozen=True)
class Descent(Tunable):
    """An optimiser whose update is `-rate * direction`. A subclass says how to find the direction.

    Its state is a dict: "count" of the updates so far, "rate_override", and a tree like the parameters for each of
    `moments`. For weights of half precision it has their master copies too.
    """

    name: ClassVar[str] = "scale_by_learning_rate"
    gives_updates: ClassVar[bool] = True
    learning_rate: Rate

    def __post_init__(self) -> None:
        if isinstance(self.learning_rate, Module | Mapping | list):
            raise ArgumentError(
                f"{self.name} takes the learning rate first, got a {type(self.learning_rate).__name__}. "
                "The model goes to ws.TrainState.create(model, optimizer), or to the optimiser's init."
            )
        # Outside a transform an array becomes a number, so that the optimiser stays hashable.
        if not (callable(self.learning_rate) or (isinstance(self.learning_rate, ws.Array) and tape.nodes is not None)):
            object.__setattr__(self, "learning_rate", _as_rate(self.name, self.learning_rate))
        super().__post_init__()

    @property
    def moments(self) -> tuple[str, ...]:
        return ()

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        """The direction for each gradient. The next value of each moment is put into `moments`."""
        return grads

    def init(self, params: Any) -> dict[str, Any]:
        state = {"count": ws.zeros((), dtype=ws.int32), _OVERRIDE: ws.full((), _UNSET, dtype=ws.float32)}
        return state | {name: zeros_for(params) for name in self.moments} | dict(masters_for(params))

    def update(self, grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if not isinstance(state, Mapping) or set(state) - {MASTERS} != {"count", _OVERRIDE, *self.moments}:
            raise foreign_state(self.name)
        masters: Masters = {MASTERS: state[MASTERS]} if MASTERS in state else {}
        updates, state, masters = update_masters(
            self.name, functools.partial(self._descend, state), grads, masters, params
        )
        return updates, {**state, **masters}

    def _descend(self, state: Mapping[str, Any], grads: Any, params: Any) -> tuple[Any, Any]:
        given, count = trained(grads), ws.asarray(state["count"])
        moments = {name: matching(self.name, given, state[name], is_state=True) for name in self.moments}
        for like in moments.values():
            given = {path: ws.astype(grad, like[path].dtype, copy=False) for path, grad in given.items()}
        directions = self.directions(given, moments, count, params)
        scale = functools.cache(lambda dtype: -self.rate(state, dtype))
        updates = {path: scale(x.dtype) * x for path, x in directions.items()}
        advanced = {name: merged(state[name], moments[name]) for name in self.moments}
        return only(grads, updates), {**state, "count": count + 1, **advanced}

    def rate(self, state: Mapping[str, Any], dtype: Any) -> ws.Array:
        rate = self.learning_rate
        own = rate(ws.asarray(state["count"])) if callable(rate) else as_input(rate)
        own, override = ws.asarray(own, dtype=dtype), ws.asarray(state[_OVERRIDE], dtype=dtype)
        if own.shape != ():
            raise ShapeError(f"{self.name} needs a scalar learning rate, got shape {own.shape}.")
        return ws.where(override < 0, own * -override, override)


class Composite:
    """An optimiser that is made of others."""

    def parts(self, state: Any) -> Iterator[tuple[Optimizer, Any]]:
        """Each of those with its state."""
        raise NotImplementedError

    def rate(self, state: Any) -> ws.Array | None:
        rates = (learning_rate(*part) for part in self.parts(state))
        return next((rate for rate in rates if rate is not None), None)


@dataclasses.dataclass(frozen=True)
class Wrapper(Tunable, Composite):
    """An optimiser round another, whose state it keeps under "inner"."""

    inner: Optimizer

    @property
    def gives_updates(self) -> bool:
        return gives_updates(self.inner)

    def parts(self, state: Any) -> Iterator[tuple[Optimizer, Any]]:
        yield self.inner, state["inner"]


def scale_by_learning_rate(learning_rate: Rate) -> Optimizer:
    """Multiplies by `-learning_rate`. At the end of a chain of your own, it gives the chain a rate to read and set."""
    return Descent(learning_rate)


def learning_rate(optimizer: Optimizer, state: Any) -> ws.Array | None:
    """The rate that the next update will use, as a float32 scalar, or None if there is none.

    In a chain it is the first link's that has one, and in a partition the highest of the groups'.
    """
    if isinstance(optimizer, Descent):
        return optimizer.rate(state, ws.float32)
    return optimizer.rate(state) if isinstance(optimizer, Composite) else None


def with_learning_rate(state: _State, rate: ArrayLike | None) -> _State:
    """An optimiser's state in which `rate` takes the place of its number or schedule, until None brings that back.

    The rate is an array in the state, so nothing is compiled again and a checkpoint keeps it. It replaces the rate
    of every optimiser in a chain, and keeps the ratios between the groups of a partition. Raises `ArgumentError`
    if there is none.
    """
    if not _overrides(state):
        raise ArgumentError(
            "This optimiser has no learning rate to set. End its chain with optim.scale_by_learning_rate(rate)."
        )
    if rate is not None and not isinstance(rate, ws.Array):
        rate = _as_rate("with_learning_rate", rate)
    elif rate is not None and rate.shape != ():
        raise ShapeError(f"with_learning_rate needs a scalar, got shape {rate.shape}.")
    return overridden(state, rate)


def with_scaled_rate(state: _State, factor: float) -> _State:
    """The state whose rates are `factor` times what they were. A schedule keeps its shape."""
    return merged(state, {path: ws.asarray(x) * factor for path, x in _overrides(state).items()})


def overridden(state: _State, override: ArrayLike | None) -> _State:
    value = _UNSET if override is None else override
    return merged(state, {path: ws.asarray(value, dtype=ws.float32, copy=True) for path in _overrides(state)})


def override_of(state: Any) -> ws.Array | None:
    """The first override in a state, or None if it has no place for one."""
    return next(map(ws.asarray, _overrides(state).values()), None)


def with_overrides_of(earlier: Any, state: _State) -> _State:
    return merged(state, _overrides(earlier))


def _overrides(state: Any) -> dict[str, Any]:
    return {path: x for path, x in ws.tree.leaves_with_path(state) if path.rpartition(".")[2] == _OVERRIDE}


def _as_rate(operation: str, rate: Any) -> float:
    number = rate.item() if getattr(rate, "shape", None) == () else rate
    if isinstance(number, bool) or not (isinstance(number, numbers.Real) and 0 <= float(number) < math.inf):
        raise ArgumentError(f"{operation} needs a learning rate that is finite and not negative, got {rate!r}.")
    return float(number)
