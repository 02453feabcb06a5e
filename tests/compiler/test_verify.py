import numpy as np
import pytest

from wholestep._compiler.expr import Buffer
from wholestep._compiler.index import Load, constant, new_axis
from wholestep._compiler.loops import For, Write, lanes
from wholestep._compiler.plan import MapReduce, Plan, Store
from wholestep._compiler.verify import verify_loops, verify_plan

X, Y, UNWRITTEN = (Buffer(np.dtype(np.float32), 8) for _ in range(3))
AXIS, OTHER = new_axis(8), new_axis(8)


def plan(store):
    return Plan((X,), (Y,), (MapReduce((AXIS,), (store,), ()),))


@pytest.mark.parametrize(
    "store, complaint",
    [
        (Store(Y, AXIS, Load(X, AXIS + 1)), "leaves its buffer"),
        (Store(Y, AXIS, Load(X, OTHER)), "no loop runs over"),
        (Store(Y, constant(0), Load(X, AXIS)), "the same element"),
        (Store(Y, AXIS, Load(UNWRITTEN, AXIS)), "never written"),
        (Store(UNWRITTEN, AXIS, Load(X, AXIS)), "an output is never written"),
    ],
)
def test_a_faulty_plan_is_caught(store, complaint):
    verify_plan(plan(Store(Y, AXIS, Load(X, AXIS))))
    with pytest.raises(AssertionError, match=complaint):
        verify_plan(plan(store))


@pytest.mark.parametrize(
    "write, complaint",
    [(Write(Y, AXIS, Load(X, OTHER)), "outside its loop"), (Write(Y, lanes(4), Load(X, lanes(8))), "two lengths")],
)
def test_faulty_loops_are_caught(write, complaint):
    with pytest.raises(AssertionError, match=complaint):
        verify_loops([For(AXIS, [write])], ())
