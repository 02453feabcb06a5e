"""Sampling by rejection, for all the elements of an array at once."""

from collections.abc import Callable

from wholestep._array import dtypes
from wholestep._array.array import Array
from wholestep._array.comparison import where
from wholestep._array.creation import zeros
from wholestep._graph.core import Values, tape
from wholestep._graph.while_loop import while_loop
from wholestep.random._keys import (
    fold_in,
    split,
)


def first_accepted(
    key: Array, propose: Callable[[Array, Array], tuple[Array, Array]], otherwise: Array, wanted: Array
) -> Array:
    """For each element that is `wanted`, the first of its proposals that is accepted. The others keep `otherwise`.

    `propose(key, other_key)` gives candidates and whether each is accepted. Rounds go on until every element has one.
    """

    def one_round(carries: Values) -> Values:
        _, number, waiting, found = map(Array, carries)
        candidates, is_accepted = propose(*split(fold_in(key, number)))
        found, waiting = where(waiting, candidates, found), waiting & ~is_accepted
        return [x._value for x in (waiting.any(), number + 1, waiting, found)]

    carries: Values = [x._value for x in (wanted.any(), zeros((), dtype=dtypes.uint32), wanted, otherwise)]
    if tape.tracing:
        return Array(while_loop(one_round, carries)[-1])
    while carries[0].host():
        carries = one_round(carries)
    return Array(carries[-1])
