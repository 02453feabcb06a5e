"""Calls that reach outside Python's variables and PyTorch's tensors, and that a compiled step would leave out."""

import concurrent.futures
import datetime
import io
import os
import queue
import socket
import threading
import time
import types
from typing import Any

import torch

from wholestep.torch import _frames

_LOST = "which a compiled step would not do"
_THREADS = "hands work to another thread, where it cannot be recorded"
_CLOCK = "reads the clock. Time the call from outside"
_READ_MEMORY = frozenset(["numpy", "tolist", "data_ptr", "apply_", "map_", "_to_dlpack", "_to_dlpack_versioned"])
_CLOCKS = [f"{name}{unit}" for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")]
_SYSTEM_CALLS = ["open", "read", "write", "mkdir", "remove", "unlink", "rename", "replace", "system", "putenv"]
_BUILTINS: dict[int, str] = {
    id(print): f"prints, {_LOST}",
    id(input): f"asks for input, {_LOST}",
    id(open): f"opens a file, {_LOST}",
    id(time.sleep): f"sleeps, {_LOST}",
    **{id(getattr(time, name)): _CLOCK for name in _CLOCKS},
    **{id(getattr(os, name)): f"calls os.{name}, {_LOST}" for name in _SYSTEM_CALLS},
}

# By the code of a function that is written in Python, why a step that calls it cannot be compiled.
FUNCTIONS: dict[types.CodeType, str] = {
    torch.save.__code__: f"calls torch.save, {_LOST}",
    torch.load.__code__: f"calls torch.load, {_LOST}",
    threading.Thread.start.__code__: _THREADS,
    concurrent.futures.ThreadPoolExecutor.submit.__code__: _THREADS,
    queue.Queue.put.__code__: f"adds to a queue, {_LOST}",
    queue.Queue.get.__code__: f"takes from a queue, {_LOST}",
}


def of_builtin(function: Any, frame: types.FrameType) -> str | None:
    """Why a step cannot be compiled if a frame of it calls this function, which is written in C."""
    name, owner = function.__name__, function.__self__
    if reason := _BUILTINS.get(id(function)):
        return reason if function is print or not _frames.is_ours_or_torchs(frame) else None
    if name in _READ_MEMORY and (isinstance(owner, torch.Tensor) or name.startswith("_")):
        return f"reads a tensor's values with {name}(). Return the tensor, and read it outside"
    if name in ("manual_seed", "seed") and type(owner) is torch.Generator:
        return "seeds a random number generator"
    if name in ("now", "utcnow", "today") and owner in (datetime.datetime, datetime.date):
        return _CLOCK
    if name.startswith(("read", "write", "send", "recv", "put", "get_nowait", "execute")):
        is_database = type(owner).__module__ == "sqlite3"
        if is_database or isinstance(owner, io.IOBase | socket.socket | queue.SimpleQueue):
            return f"reads or writes with {type(owner).__name__}.{name}, {_LOST}"
    return None
