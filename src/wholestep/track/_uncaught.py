"""Finds the exception that is ending the process, which Python does not tell exit handlers.

`sys.last_value` has every uncaught exception but two: SystemExit, and whatever ends a `multiprocessing` worker.
A wrapper around `sys.exit` could not tell: it would miss `raise SystemExit(main())`, and count an exit that was caught.
"""

import functools
import gc
import sys
import threading
from types import CodeType, ModuleType
from typing import Any

_FREE_MONITORING_TOOLS = (4, 3)  # the ids that Python reserves for no kind of tool

_noted: BaseException | None = None


def note(error: BaseException | None) -> None:
    """Keep `error` as what is ending the process, unless that is known already."""
    global _noted
    if _noted is None and threading.current_thread() is threading.main_thread():
        _noted = error


def ending_process(earlier: object) -> BaseException | None:
    """The exception that is ending the process. `earlier` is an old `sys.last_value`, which does not count."""
    # At a prompt, an uncaught exception is not what ended the process.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return _noted if _noted is not None or uncaught is earlier else uncaught


if sys.version_info >= (3, 12):

    @functools.cache
    def watch() -> None:
        """Begin to note an exception that leaves the outermost frame, or a worker's `run`."""
        for tool in _FREE_MONITORING_TOOLS:
            if sys.monitoring.get_tool(tool) is None:
                sys.monitoring.use_tool_id(tool, "wholestep.track")
                sys.monitoring.register_callback(tool, sys.monitoring.events.PY_UNWIND, _on_unwind)
                sys.monitoring.set_events(tool, sys.monitoring.events.PY_UNWIND)
                return

    def _on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
        caller = sys._getframe(1).f_back
        if caller is None:
            if isinstance(error, SystemExit):
                note(error)
        elif code.co_name == "run" and caller.f_code.co_qualname == "BaseProcess._bootstrap":
            note(error)

else:

    @functools.cache
    def watch() -> None:
        """Begin to note a SystemExit whose code the interpreter itself reads, as it does only in order to exit.

        Python 3.11 has no `sys.monitoring`, and its tracing functions slow every line. So the attribute `code` is
        replaced, in the dict behind the class, by a property that gives the same values.
        """
        (attributes,) = gc.get_referents(vars(SystemExit))
        code = attributes["code"]

        def read(error: SystemExit) -> object:
            if sys._getframe().f_back is None:
                note(error)
            return code.__get__(error)

        attributes["code"] = property(read, code.__set__, code.__delete__, code.__doc__)
        sys._clear_type_cache()
        _make_exit_create_its_exception()

    def _make_exit_create_its_exception() -> None:
        """In Python 3.11, `sys.exit` creates no SystemExit object unless something catches it."""
        usual = sys.exit

        @functools.wraps(usual)
        def exit(status: Any = None, /) -> None:
            try:
                usual(status)
            except SystemExit:
                raise

        # Modules that ran `from sys import exit` have the function under a name of their own.
        for names in [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]:
            names.update({name: exit for name, value in list(names.items()) if value is usual})
