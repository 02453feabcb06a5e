"""Finding the Python that is behind an operation, on the stack."""

import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import wholestep
from wholestep._graph.core import Origin
from wholestep._transforms.reads.ownership import is_installed
from wholestep.torch import _private

_TORCH, _OURS, _NUMPY = (package.__path__[0] + os.sep for package in (torch, wholestep, np))
_NOT_THE_USERS = (_TORCH, _OURS, "<frozen")
_STANDARD = sysconfig.get_path("stdlib")
_GENERATED = "<eval_with_key>"  # the code that torch.fx writes for a graph
_BUILDERS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP")
_PUSHERS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL", "EXTENDED_ARG")
_PLUMBING = (_OURS, _NUMPY, *(_TORCH + file for file in _private.PLUMBING))


def users_line() -> Origin:
    """The innermost line of the user's own files, or else the innermost outside PyTorch."""
    frame: Any = sys._getframe(1)
    library = None
    while frame is not None and frame.f_code is not call_user.__code__:
        if (kind := _kind_of_file(frame.f_code.co_filename)) == "user":
            return Origin(frame.f_code.co_filename, frame.f_lineno, "forward")
        library, last, frame = library or (kind == "library" and frame), frame, frame.f_back
    found = library or last
    return Origin(found.f_code.co_filename, found.f_lineno, "forward")


@functools.cache
def _kind_of_file(file: str) -> str:
    if file.startswith(_NOT_THE_USERS):
        return "ours"
    return "library" if is_installed(file) or file.startswith((_STANDARD, _GENERATED)) else "user"


def call_user(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The frame of this function marks where the step begins."""
    return function(*args, **kwargs)


def of_step() -> Iterator[types.FrameType]:
    """The frames of the running step that are neither ours nor PyTorch's, from the innermost."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not call_user.__code__:
        if _kind_of_file(frame.f_code.co_filename) != "ours":
            yield frame
        frame = frame.f_back


def caller() -> types.FrameType:
    """The frame that asked for the operation that is being recorded, perhaps through NumPy or the standard library."""
    frame = sys._getframe(1)
    while _only_passes_on(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return frame


@functools.cache
def _only_passes_on(file: str) -> bool:
    return file.startswith(_PLUMBING) or _is_standard(file)


def _is_standard(file: str) -> bool:
    return file.startswith((_STANDARD, "<frozen")) and not is_installed(file)


def is_ours_or_torchs(frame: types.FrameType) -> bool:
    """A frame of the standard library counts as its caller's."""
    while _is_standard(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return _kind_of_file(frame.f_code.co_filename) == "ours"


def is_users(frame: types.FrameType) -> bool:
    return _kind_of_file(frame.f_code.co_filename) == "user"


def place_in_result(frame: types.FrameType) -> tuple[int, ...] | None:
    """Where in the step's result the value that a frame is computing will lie, if it goes straight there.

    In `return {"loss": float(loss)}, 1` that is (0, 0). It is None if any other instruction may use the value.
    """
    outer = frame.f_back
    while outer is not None and outer.f_code.co_filename == _TORCH + _private.DECORATORS:  # such as `torch.no_grad()`
        outer = outer.f_back
    if outer is None or outer.f_code is not call_user.__code__:
        return None
    instructions = list(dis.get_instructions(frame.f_code))
    running = max(at for at, op in enumerate(instructions) if op.offset <= frame.f_lasti)
    if instructions[running].opname not in ("PRECALL", "CALL"):
        return None
    path: tuple[int, ...] = ()
    above = 0  # the number of items that lie on the value, on the interpreter's stack
    for op in instructions[running + (2 if instructions[running].opname == "PRECALL" else 1) :]:
        if op.opname == "RETURN_VALUE":
            return None if above else path
        effect = dis.stack_effect(op.opcode, op.arg)
        if op.opname in _BUILDERS and (position := -effect - above) >= 0:  # it takes `1 - effect` items
            if op.opname == "BUILD_MAP" and position % 2 == 0:  # as a key
                return None
            path, above = (position // 2 if op.opname == "BUILD_MAP" else position, *path), 0
            continue
        only_pushes = op.opname.startswith(_PUSHERS)
        if (
            op.opcode in dis.hasjrel
            or op.opname in ("SWAP", "COPY")
            or not (only_pushes or min(above, above + effect) > 0)
        ):
            return None
        above += effect
    return None
