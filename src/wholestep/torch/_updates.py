"""Compiling only the optimiser's update, in a step that PyTorch still runs because its shapes keep changing.

The update is the same whatever the shape of the batch, so one program serves every signature.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch


def update(optimiser: torch.optim.Optimizer) -> Any:
    return optimiser.step()


@contextlib.contextmanager
def diverting(optimiser: torch.optim.Optimizer, compiled: Callable[[torch.optim.Optimizer], Any]) -> Iterator[None]:
    """Send `optimiser.step()` to `compiled`, a compiled form of `update`."""
    fields, original = vars(optimiser), optimiser.step
    was_field = "step" in fields  # a scheduler puts a wrapper of its own there

    @functools.wraps(original)
    def step(_: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or fields.get("step") is not diverted:
            return original(*args, **kwargs)
        restore()
        try:
            return compiled(optimiser)
        finally:
            fields["step"] = diverted

    def restore() -> None:
        if fields.get("step") is diverted:
            fields.update(step=original) if was_field else fields.pop("step")

    fields["step"] = diverted = types.MethodType(step, optimiser)
    try:
        yield
    finally:
        restore()
