"""Adam for large tables, of which a step reads only a few rows."""

import dataclasses
from typing import Any, ClassVar

import wholestep as ws
from wholestep._base.options import check_bools
from wholestep.nn._hyperparameters import Real, real
from wholestep.optim._core import Flat, Optimizer, matching
from wholestep.optim._masks import as_mask, selected
from wholestep.optim._rate import Rate
from wholestep.optim._rules import Adam, decay_rate


def lazy_adam(
    learning_rate: Rate,
    b1: Real = 0.9,
    b2: Real = 0.999,
    eps: Real = 1e-8,
    *,
    mask: Any = None,
    bias_correction: bool = True,
) -> Optimizer:
    """`adam`, except that a row whose gradient is all zero keeps its value and its moments.

    Under `jit`, a step on an embedding then costs only as much as the rows that it looks up. The bias correction
    counts every step, whichever rows it touched.

    Args:
        learning_rate, b1, b2, eps, bias_correction: As for `adam`.
        mask: Picks the parameters that are lazy, as in `adamw`. By default all are that have two or more axes. The
            others get plain `adam`.

    Returns:
        An optimiser whose state has the form of `adam`'s.

    Raises:
        ArgumentError: If a number is out of range, or the mask is not one.

    >>> state = ws.TrainState.create({"table": ws.zeros((2, 1))}, optim.lazy_adam(0.5))
    >>> state = state.apply_gradients({"table": ws.asarray([[1.0], [1.0]])})
    >>> state = state.apply_gradients({"table": ws.asarray([[1.0], [0.0]])})
    >>> state.model["table"].round(3).tolist()
    [[-1.0], [-0.5]]
    """
    name = LazyAdam.name
    check_bools(name, bias_correction=bias_correction)
    b1, b2, eps = decay_rate(name, "b1", b1), decay_rate(name, "b2", b2), real(name, "eps", eps)
    return LazyAdam(learning_rate, b1, b2, eps, 0.0, as_mask(name, mask), bias_correction)


@dataclasses.dataclass(frozen=True)
class LazyAdam(Adam):
    """The rule is written on whole arrays. It is the compiler that finds that most rows stay as they are."""

    name: ClassVar[str] = "lazy_adam"

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        lazy = set(grads)
        if self.mask is not None:
            matching(self.name, grads, params, is_state=False)
            lazy = selected(self.name, self.mask, params)
        before = dict(moments)
        steps = super().directions(grads, moments, count, params)
        for path, grad in grads.items():
            if path in lazy and grad.ndim >= 2:
                is_touched = ws.any(grad != 0, axis=tuple(range(1, grad.ndim)), keepdims=True)
                steps[path] = ws.where(is_touched, steps[path], 0)
                for name, old in before.items():
                    moments[name][path] = ws.where(is_touched, moments[name][path], old[path])
        return steps
