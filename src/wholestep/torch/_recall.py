"""Giving a step plain numbers in the place of its stand-ins, once its recorded call can no longer be undone.

Such a call cannot be made again, so it must not meet an error that a stand-in causes, as in `timedelta(seconds=step)`.
"""

import ctypes
import gc
import sys
import types

from wholestep._array.standins import Recorder, StandIn, peek
from wholestep.torch import _frames
from wholestep.torch._numbers import without_stand_ins


def recall_stand_ins(recorder: Recorder) -> None:
    """Replace them in the variables of the running step, and in every list, dict and object."""
    if not (stand_ins := recorder.survivors()):
        return
    for holder in gc.get_referrers(*stand_ins):
        if type(holder) is types.CellType:
            holder.cell_contents = peek(holder.cell_contents)
        elif not isinstance(holder, tuple):
            without_stand_ins(holder, depth=1)
    for frame in _frames.of_step():
        variables = frame.f_locals
        for name, value in list(variables.items()):
            if type(value) in (StandIn, tuple):
                variables[name] = without_stand_ins(value, depth=1)
        if sys.version_info < (3, 13):  # before that, `f_locals` is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
