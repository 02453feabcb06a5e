"""Letting a call on a GPU return before its checks are known, for a caller that will ask about them later.

A call whose check fails leaves its donated inputs as they were. So if the caller has gone on with the results, those
that replaced donated inputs hold the old contents, and the others hold anything.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator


@dataclasses.dataclass
class Deferral:
    """`check` waits for the call, and raises what that would have. It is None if the call has waited after all."""

    check: Callable[[], object] | None = None


class _Offered(threading.local):
    deferral: Deferral | None = None


_offered = _Offered()


@contextlib.contextmanager
def deferring_checks(offered: bool) -> Iterator[Deferral]:
    """A deferral, which if it is `offered` goes to this thread's first call on a GPU in the block."""
    deferral = Deferral()
    _offered.deferral = deferral if offered else None
    try:
        yield deferral
    finally:
        _offered.deferral = None


def take_deferral() -> Deferral | None:
    deferral, _offered.deferral = _offered.deferral, None
    return deferral
