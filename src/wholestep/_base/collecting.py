"""Keeping Python's cycle collector from repeating its work while modules load, or a graph or a plan grows."""

import contextlib
import gc
from collections.abc import Iterator

# The collector runs when this many more containers have been made than freed. Python's own figure is 2,000 at most.
_CONTAINERS_BETWEEN_COLLECTIONS = 1_000_000
_MIN_CONTAINERS_TO_PROMOTE = 20_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """For work that makes many objects and keeps most of them. Searching those took a fifth of the time to compile."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _CONTAINERS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_CONTAINERS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _CONTAINERS_BETWEEN_COLLECTIONS:  # otherwise someone else has set it since
            # What has been made is searched once here. Otherwise each of the two young generations would search it.
            if gc.get_count()[0] > _MIN_CONTAINERS_TO_PROMOTE and gc.isenabled():
                gc.collect(1)
            gc.set_threshold(usual[0])
