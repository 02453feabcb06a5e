"""Finding the Python that is behind an operation, on the stack."""

import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any

import torch

import wholestep
from wholestep._graph.core import Origin
from wholestep._transforms.reads.ownership import is_installed
from wholestep.torch import _private

_TORCH, _OURS = (package.__path__[0] + os.sep for package in (torch, wholestep))
_NOT_THE_USERS = (_TORCH, _OURS, "<frozen")
_STANDARD = sysconfig.get_path("stdlib")
_PLUMBING = (_OURS, *(_TORCH + file for file in _private.PLUMBING))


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
    return "library" if is_installed(file) or file.startswith(_STANDARD) else "user"


def call_user(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The frame of this function marks where the step begins."""
    return function(*args, **kwargs)


def caller() -> types.FrameType:
    """The frame that asked for the operation that is being recorded."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_PLUMBING) and frame.f_back:
        frame = frame.f_back
    return frame


def is_users(frame: types.FrameType) -> bool:
    return _kind_of_file(frame.f_code.co_filename) == "user"


def is_about_to_return(frame: types.FrameType) -> bool:
    """Whether the value that a frame is computing goes straight out of the step, as in `return float(loss)`."""
    later = (op.opname for op in dis.get_instructions(frame.f_code) if op.offset > frame.f_lasti)
    is_the_step = frame.f_back is not None and frame.f_back.f_code is call_user.__code__
    return is_the_step and next((name for name in later if name != "CALL"), None) == "RETURN_VALUE"
