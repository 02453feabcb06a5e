import contextlib
import gc


@contextlib.contextmanager
def collector_paused():
    """No cycle is collected during the block, so no finalizer of an earlier test's garbage runs in it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
