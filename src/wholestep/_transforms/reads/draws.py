"""Refusing a trace that drew random numbers from a generator with hidden state. Every call would repeat that draw."""

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from wholestep._base.errors import TraceError


def state_reader(thing: Any) -> Callable[[], Any] | None:
    """A function that gives the state of a generator of Python, NumPy or PyTorch, if `thing` is one."""
    python, numpy, torch = map(sys.modules.get, ("random", "numpy.random", "torch"))
    if python and isinstance(thing, python.Random) and not isinstance(thing, python.SystemRandom):
        return thing.getstate  # type: ignore[no-any-return]
    if numpy and isinstance(thing, (numpy.Generator, numpy.RandomState, numpy.BitGenerator, numpy.SeedSequence)):
        return functools.partial(pickle.dumps, thing)
    if torch and (thing is torch or type(thing) is torch.Generator):
        generator = torch.default_generator if thing is torch else thing
        return lambda: generator.get_state().numpy().tobytes()
    return None


def draw_error(function: str, source: str) -> TraceError:
    return TraceError(
        f"jit: {function} draws random numbers from {source}. That would happen once, while it is traced, and every "
        "call would reuse the same draw. Draw from ws.random with a key: in a layer, take one from nn.next_key(self), "
        "and elsewhere pass one as an argument. If one fixed draw is what you want, make it outside the function."
    )
