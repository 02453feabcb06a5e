"""Optimisers in a row."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from wholestep._array.upgrades import MASTERS
from wholestep.nn._arguments import cast
from wholestep.optim._core import Optimizer, flat, foreign_state, gives_updates, merged, needs_loss, require_optimizer
from wholestep.optim._masters import halves, in_float32, masters_for, update_masters
from wholestep.optim._rate import Composite
from wholestep.optim._tunable import Tunable


def chain(*optimizers: Optimizer) -> Optimizer:
    """Applies each in turn to what the last one gave. Its state is a tuple that starts with their states.

    The links see gradients and weights of half precision as float32.
    """
    for optimizer in optimizers:
        require_optimizer("chain", optimizer)
    return Chain(optimizers, any(map(gives_updates, optimizers)))


@dataclasses.dataclass(frozen=True)
class Chain(Tunable, Composite):
    """If it `gives_updates`, its state ends with any master copies. If not, it passes on gradients in their dtype."""

    links: tuple[Optimizer, ...]
    gives_updates: bool

    @property
    def needs_loss(self) -> bool:
        return any(map(needs_loss, self.links))

    def parts(self, state: Any) -> Iterator[tuple[Optimizer, Any]]:
        return zip(self.links, state, strict=False)

    def init(self, params: Any) -> tuple[Any, ...]:
        states = tuple(link.init(in_float32(params)) for link in self.links)
        return (*states, masters) if self.gives_updates and (masters := masters_for(params)) else states

    def update(self, grads: Any, state: Any, params: Any = None, **loss: Any) -> tuple[Any, Any]:
        if not isinstance(state, tuple | list) or len(state) != len(self.links) + _has_masters(state, len(self.links)):
            raise foreign_state("chain")

        def through_links(values: Any, weights: Any) -> tuple[Any, tuple[Any, ...]]:
            states = []
            for link, part in zip(self.links, state, strict=False):
                values, part = link.update(
                    values, part, weights, **({"grad": grads} | loss if needs_loss(link) else {})
                )
                states.append(part)
            return values, tuple(states)

        if not self.gives_updates:
            values, states = through_links(in_float32(grads), in_float32(params))
            if given := halves(grads):
                values = merged(values, {p: cast(x, given[p].dtype) for p, x in flat(values).items() if p in given})
            return values, states
        masters = state[-1] if len(state) > len(self.links) else {}
        updates, states, masters = update_masters("chain", through_links, grads, masters, params)
        return updates, (*states, masters) if masters else states


def with_masters(optimizer: Optimizer, params: Any, state: Any) -> Optimizer:
    """An optimiser that is known to be the outermost, made to keep master copies if the weights need them.

    A user's own optimiser cannot do that by itself, since nothing shows whether its results are updates or gradients.
    If there is a `state` already, its form decides.
    """
    needs_them = bool(halves(params)) if state is None else _has_masters(state, 1)
    return Chain((optimizer,), True) if needs_them and not gives_updates(optimizer) else optimizer


def _has_masters(state: Any, links: int) -> bool:
    is_longer = isinstance(state, tuple | list) and len(state) == links + 1
    return is_longer and isinstance(state[-1], Mapping) and state[-1].keys() == {MASTERS}
