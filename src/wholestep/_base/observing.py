"""Keeping the hook that observes a trace away from code that cannot call the user's.

The hook runs for each call and return of any function, which would make tracing three times as slow.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Observing:
    """The base of the object whose method is the hook. Any other profiling hook is left in place."""


def unobserved(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that never runs the user's code, not even a method of an argument."""

    @functools.wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> R:
        hook: Any = sys.getprofile()
        if hook is None or not isinstance(getattr(hook, "__self__", None), Observing):
            return function(*args, **kwargs)
        sys.setprofile(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.setprofile(hook)

    return paused
