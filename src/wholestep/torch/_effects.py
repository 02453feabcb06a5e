"""Calls that reach outside Python's variables and PyTorch's tensors, and that a compiled step would leave out."""

import concurrent.futures
import datetime
import functools
import io
import multiprocessing.queues
import os
import queue
import random
import socket
import threading
import time
import types
import warnings
from typing import Any

import numpy as np
import torch

from wholestep._transforms.reads.ownership import is_users, package_of
from wholestep.torch import _frames, _private

LOST = "which a compiled step would not do"
_THREADS = "hands work to another thread, where it cannot be recorded"
_CLOCK = "reads the clock. Time the call from outside"
_SEEDS = "seeds a random number generator"
_READ_MEMORY = frozenset(["numpy", "tolist", "data_ptr", "apply_", "map_", *_private.DLPACK_EXPORTERS])
_CLOCKS = [f"{name}{unit}" for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")]
_FILES = (io.IOBase, socket.socket, queue.SimpleQueue)
_MODULES_OF_FILES = ("sqlite3", "_csv", "mmap")
_SLOT = types.MethodWrapperType
_SYSTEM_CALLS = ["open", "read", "write", "mkdir", "remove", "unlink", "rename", "replace", "system", "putenv"]
_SETTING = "changes one of PyTorch's settings. Do that outside"
# PyTorch has no list of its settings, but these begin the names of the functions that change them.
_SETTER_PREFIXES = ("set_", "_set_", "use_", "enable_", "allow_", "preferred_", "__set__", "__setattr__")
# A signature holds the grad mode, the anomaly mode and the default dtype, and a recording follows the generator.
_FOLLOWED_SETTERS = (_private.GRAD_MODE_SETTER, "set_anomaly_enabled", "set_default_dtype", "set_rng_state")
_MODULES_OF_SETTERS = ("torch", _private.NATIVE_MODULE, torch.set_printoptions.__module__)
_READERS: dict[int, str] = {
    **{id(getattr(time, name)): _CLOCK for name in _CLOCKS},
    **{id(getattr(os, name)): f"calls os.{name}, {LOST}" for name in ("stat", "lstat", "access", "listdir", "scandir")},
}
_BUILTINS: dict[int, str] = {
    id(print): f"prints, {LOST}",
    id(input): f"asks for input, {LOST}",
    id(open): f"opens a file, {LOST}",
    id(time.sleep): f"sleeps, {LOST}",
    **{id(getattr(os, name)): f"calls os.{name}, {LOST}" for name in _SYSTEM_CALLS},
}

# By the code of a function that is written in Python, why a step that calls it cannot be compiled.
FUNCTIONS: dict[types.CodeType, str] = {
    torch.save.__code__: f"calls torch.save, {LOST}",
    torch.load.__code__: f"calls torch.load, {LOST}",
    threading.Thread.start.__code__: _THREADS,
    concurrent.futures.ThreadPoolExecutor.submit.__code__: _THREADS,
    threading.Event.set.__code__: f"sets an event, {LOST}",
    threading.Event.clear.__code__: f"clears an event, {LOST}",
    multiprocessing.queues.Queue.put.__code__: f"adds to a queue, {LOST}",
    multiprocessing.queues.JoinableQueue.put.__code__: f"adds to a queue, {LOST}",
    queue.Queue.put.__code__: f"adds to a queue, {LOST}",
    queue.Queue.get.__code__: f"takes from a queue, {LOST}",
}


def changes(name: str) -> str:
    return f"changes {name}, {LOST}"


def of_builtin(function: Any, frame: types.FrameType | None = None) -> str | None:
    """The lasting effect of a step, if a frame of it calls this function, which is written in C."""
    name, owner = function.__name__, function.__self__
    if reason := _BUILTINS.get(id(function)):
        return reason if function is print or not (frame and _frames.is_ours_or_torchs(frame)) else None
    if function is warnings.warn and frame and _frames.is_users(frame):  # a library's warning need not come again
        return f"gives a warning, {LOST}"
    if _is_setter(name, function.__module__) and not (frame and _frames.is_ours_or_torchs(frame)):
        return _SETTING
    if name in ("manual_seed", "seed") and type(owner) is torch.Generator:
        return _SEEDS
    is_file = isinstance(owner, _FILES) or type(owner).__module__ in _MODULES_OF_FILES
    if is_file and name.startswith(("read", "write", "send", "recv", "put", "get_nowait", "execute")):
        return f"reads or writes with {type(owner).__name__}.{name}, {LOST}"
    if frame and package_of(frame.f_globals.get("__name__")) == "torch":  # as in the code that Inductor writes
        return None
    if (package := package_of(function.__module__ or _module_of_method(owner, name))) and is_users(package):
        return f"calls {name}, which is native code of {package} and so cannot be recorded"
    return None


def of_reader(function: Any, frame: types.FrameType | None = None) -> str | None:
    """Why a step cannot be compiled if it calls this function of C, which changes nothing."""
    name, owner = function.__name__, function.__self__
    if reason := _READERS.get(id(function)):
        return None if frame and _frames.is_ours_or_torchs(frame) else reason
    if name in _READ_MEMORY and (isinstance(owner, torch.Tensor) or name.startswith("_")):
        return f"reads a tensor's values with {name}(). Return the tensor, and read it outside"
    is_clock = name in ("now", "utcnow", "today") and owner in (datetime.datetime, datetime.date)
    return _CLOCK if is_clock else None


def exposes_memory(function: Any) -> bool:
    """Whether this function of C lets code write to a tensor with no operation to record."""
    return function.__name__ in _READ_MEMORY and function.__name__ != "tolist"


def of_setter(frame: types.FrameType) -> str | None:
    """The effect of a frame that sets a flag of PyTorch's. If PyTorch called it, a context manager will reset that."""
    if not _is_setter(frame.f_code.co_name, frame.f_globals.get("__name__")):
        return None
    return _SETTING if frame.f_back and not _frames.is_ours_or_torchs(frame.f_back) else None


def _is_setter(name: str, module: str | None) -> bool:
    if not name.startswith(_SETTER_PREFIXES) or name in _FOLLOWED_SETTERS:
        return False
    return module in _MODULES_OF_SETTERS or str(module).startswith("torch.backends")


def of_wrapper(thing: Any) -> str | None:
    """The effect of a step that can reach `thing`, if that calls C code in a way that Python does not report."""
    function = thing.func if isinstance(thing, functools.partial) else thing
    if function is random.seed or function is np.random.seed:
        return _SEEDS
    if (function is next and function is not thing) or (type(function) is _SLOT and function.__name__ == "__next__"):
        return f"takes from an iterator, {LOST}"
    if function is thing or type(function) is not types.BuiltinFunctionType:
        return None
    return of_builtin(function) or of_reader(function)


def _module_of_method(owner: Any, name: str) -> str | None:
    """That of the class whose C code it is, which may be a base of the user's class."""
    bases = (base for base in type(owner).__mro__ if isinstance(vars(base).get(name), types.MethodDescriptorType))
    return next((base.__module__ for base in bases), None)
