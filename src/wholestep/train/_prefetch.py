"""The loader thread and its bounded queue.

The step keeps every core busy, so each time that the loader wakes it holds up a worker. It therefore fills the queue,
and sleeps until half has gone.
"""

import collections
import threading
import warnings
from collections.abc import Callable, Iterator

from wholestep._base.forks import new_lock
from wholestep.train._feed import Call

MAX_BYTES = 256 << 20
_POLL_SECONDS = 0.1
_SECONDS_TO_STOP = 10.0


class Loader:
    """Runs `calls` up to `capacity` items and MAX_BYTES ahead of `get`, or with a capacity of 0 not ahead at all."""

    def __init__(self, calls: Iterator[Call], capacity: int) -> None:
        self._calls = calls
        self._capacity = capacity
        self._queue: collections.deque[tuple[Call, int]] = collections.deque()
        self._bytes = 0
        self._changed = threading.Condition(new_lock(reentrant=False))
        self._closed = self._finished = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._fill, name="wholestep-loader", daemon=True)
        if capacity:
            self._thread.start()

    def get(self, give_up: Callable[[], bool]) -> Call | None:
        """The next call, or None at the end or once `give_up()` while waiting. The source's exception is raised."""
        if not self._capacity:
            return next(self._calls, None)
        with self._changed:
            while not self._queue:
                if self._failure is not None:
                    raise self._failure
                if self._finished or give_up():
                    return None
                self._changed.wait(_POLL_SECONDS)
            call, size = self._queue.popleft()
            self._bytes -= size
            if self._has_room():
                self._changed.notify()
            return call

    def peek(self) -> Call | None:
        """What `get` will return, if that is ready."""
        with self._changed:
            return self._queue[0][0] if self._queue else None

    def close(self) -> bool:
        """Stop the thread, and say whether it has stopped: a source may be stuck where nothing can interrupt it."""
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._changed.notify()
        if self._capacity:
            self._thread.join(_SECONDS_TO_STOP)
        self._failure = None  # its traceback leads back here, and that cycle would keep the source's workers alive
        if self._thread.is_alive():
            warnings.warn(
                f"The data source has not returned for {_SECONDS_TO_STOP:g} s. Its thread will end when it does.",
                stacklevel=2,
            )
        return not self._thread.is_alive()

    def _has_room(self) -> bool:
        return self._closed or (len(self._queue) <= self._capacity // 2 and self._bytes <= MAX_BYTES // 2)

    def _fill(self) -> None:
        try:
            for call in self._calls:
                size = call.nbytes
                with self._changed:
                    self._queue.append((call, size))
                    self._bytes += size
                    self._changed.notify()
                    if len(self._queue) >= self._capacity or self._bytes >= MAX_BYTES:
                        self._changed.wait_for(self._has_room)
                    if self._closed:
                        break
        except BaseException as error:
            self._failure = error
        self._calls = iter(())  # lets go of the source's iterator, which shuts down any workers of its own
        with self._changed:
            self._finished = True
            self._changed.notify()
