"""How running native code gets back to Python: for a host call, or only to let signal handlers run.

Both ends are here. `SOURCE` is the native side, which the module includes, and `Reentry` is the Python side.
"""

import ctypes
from collections.abc import Callable, Generator

POLL = 0  # the request that only lets signal handlers run; host calls are numbered from 1
WORK_FIELD = 2
_POLL_NANOSECONDS = 100_000_000
_GO_ON, _STOP = 0, 1
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)

# `%Host` is the function to call, the caller's floating-point mode, the work since the clock was last read, and the
# time of the next poll. Taking the GIL can mean waiting for another thread, so polls are spaced out by the clock.
# Both functions return true if the program must stop.
SOURCE = f"""
define internal i1 @reenter(ptr %host, i64 %request) nounwind {{
  %fields = load %Host, ptr %host
  %function = extractvalue %Host %fields, 0
  %mode = extractvalue %Host %fields, 1
  call void @restore(i64 %mode)
  %answer = call i64 %function(i64 %request)
  call i64 @flush()
  %stop = icmp ne i64 %answer, {_GO_ON}
  ret i1 %stop
}}

define internal i1 @poll(ptr %host) nounwind {{
entry:
  %work.at = getelementptr %Host, ptr %host, i64 0, i32 {WORK_FIELD}
  store i64 0, ptr %work.at
  %function = load ptr, ptr %host
  %alone = icmp eq ptr %function, null
  br i1 %alone, label %done, label %look
look:
  %now = call i64 @now()
  %due.at = getelementptr %Host, ptr %host, i64 0, i32 3
  %due = load i64, ptr %due.at
  %early = icmp slt i64 %now, %due
  br i1 %early, label %done, label %advance
advance:
  %next = add i64 %now, {_POLL_NANOSECONDS}
  store i64 %next, ptr %due.at
  %first = icmp eq i64 %due, 0
  br i1 %first, label %done, label %ask
ask:
  %stop = call i1 @reenter(ptr %host, i64 {POLL})
  ret i1 %stop
done:
  ret i1 false
}}
"""


class Reentry:
    """A C function at `address`, which passes each request but POLL to the one function in `handlers`.

    After a handler or a signal has raised, the exception is in `errors`, and the function must not be called again.
    """

    def __init__(self) -> None:
        self.handlers: list[Callable[[int], None]] = []
        self.errors: list[BaseException] = []
        requests = _serve(self.handlers, self.errors)
        next(requests)
        self._function = _FUNCTION(requests.send)
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value or 0


def _serve(handlers: list[Callable[[int], None]], errors: list[BaseException]) -> Generator[int, int, None]:
    """It is a generator so that native code enters Python inside the `try`.

    Python runs pending signal handlers as a function begins, where ctypes would print their exception and drop it.
    """
    request = POLL
    try:
        while True:
            if (request := (yield _GO_ON)) != POLL:
                handlers[0](request)
                request = POLL
    except GeneratorExit as error:
        if request == POLL:  # the generator is being freed
            raise
        errors += [error]
    except BaseException as error:
        errors += [error]  # not a call, after which another signal handler could run
    yield _STOP
