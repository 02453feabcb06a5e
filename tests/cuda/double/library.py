"""The double as a shared library. The bindings find each entry point through cuGetProcAddress, and so get Python."""

import ctypes
import functools
import inspect
import os
import traceback

from tests.cuda import emulator
from tests.cuda.double.driver import Driver
from tests.cuda.double.state import INVALID_VALUE, Refusal

_SOURCE = """
extern "C" {
void* (*look_up)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long flags, int* found) {
    *function = look_up(name);
    if (found) *found = *function ? 0 : 1;
    return 0;
}
}
"""
_active = Driver(gpus=0)


def real_driver_is_loaded():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD), "look_up")
    except OSError:
        return False


def activate(driver=None):
    """Send the process's driver calls to `driver`. A library cannot be unloaded, so None is a driver with no GPU."""
    global _active
    _install()
    _active = driver or Driver(gpus=0)


@functools.cache
def _install():
    entries = {name.encode(): _entry(name, method) for name, method in vars(Driver).items() if name.startswith("cu")}
    library = emulator.load(_SOURCE, ["-Wl,-soname,libcuda.so.1"])
    entries[b"cuGetProcAddress"] = library.cuGetProcAddress_v2  # The bindings of CUDA 12 look it up too.
    look_up = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(
        lambda name: ctypes.cast(entries.get(name), ctypes.c_void_p).value
    )
    ctypes.c_void_p.in_dll(library, "look_up").value = ctypes.cast(look_up, ctypes.c_void_p).value
    return library, look_up


def _entry(name, method):
    def entry(*arguments):
        driver = _active
        with driver.lock:
            try:
                driver.begin(name)
                method(driver, *arguments)
            except Refusal as refusal:
                return refusal.code
            except Exception:  # an assertion of the double's, or a kernel's fault
                driver.violations.append(f"{name}: {traceback.format_exc(limit=-2)}")
                return INVALID_VALUE
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, *inspect.get_annotations(method).values())(entry)
