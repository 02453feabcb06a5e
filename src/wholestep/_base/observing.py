"""Keeping the hook that observes a trace away from code that cannot call the user's.

The hook runs for each call and return of any function, which would make tracing three times as slow.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# Nothing that is done with an object of exactly one of these types runs the user's code. `Array` adds itself.
PLAIN_TYPES: set[type] = {bool, int, float, str, type(None)}


class Observing:
    """The base of the object whose method is the hook. Any other profiling hook is left in place."""


def can_observe() -> bool:
    """Whether the present hook could be put back after ours. One that was set from C, as PyTorch's is, could not."""
    hook = sys.getprofile()
    return hook is None or callable(hook) or hasattr(hook, "enable")  # cProfile has the method


def set_hook(hook: Any) -> None:
    """As `sys.setprofile`, which Python 3.11 refuses while another thread's call of it is inside an audit hook."""
    while True:
        try:
            return sys.setprofile(hook)
        except RuntimeError as error:
            if "while another profile function is being installed" not in str(error):
                raise


def unobserved(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that never runs the user's code, not even a method of an argument."""
    return _pausing(function, checks_arguments=False)


def unobserved_if_plain(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that runs none of the user's code if its arguments are plain, or tuples and dicts of such."""
    return _pausing(function, checks_arguments=True)


def _pausing(function: Callable[P, R], *, checks_arguments: bool) -> Callable[P, R]:
    @functools.wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> R:
        hook: Any = sys.getprofile()
        # Even a call of `isinstance` would run the hook twice.
        if hook is None or type(hook) is not types.MethodType or Observing not in type(hook.__self__).__mro__:
            return function(*args, **kwargs)
        try:
            sys.setprofile(None)  # a call of `set_hook` would itself run the hook
        except RuntimeError:
            set_hook(None)
        try:
            if not checks_arguments or _are_plain([*args, *kwargs.values()]):
                return function(*args, **kwargs)
        finally:
            try:
                sys.setprofile(hook)
            except RuntimeError:
                set_hook(hook)
        return function(*args, **kwargs)

    return paused


def _are_plain(things: Iterable[Any]) -> bool:
    for thing in things:
        if type(thing) not in PLAIN_TYPES:
            if type(thing) not in (tuple, dict):
                return False
            if not PLAIN_TYPES.issuperset(map(type, thing.values() if type(thing) is dict else thing)):
                return False
    return True
