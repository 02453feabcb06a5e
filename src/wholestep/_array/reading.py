"""Refusing to hand out the contents of an array that is being differentiated.

Python could compute with them, and the derivative would silently lack that part. Text, truth values and integers may
be read, since none of them has a slope.
"""

import dis
from types import FrameType

from wholestep._base.errors import DTypeError
from wholestep._graph import varying
from wholestep._graph.core import Value


def require_constant(reader: str, value: Value, *, formatter: FrameType | None = None) -> None:
    """Raise if the value is being differentiated, unless the frame `formatter` is only writing it into a string."""
    if varying.watched and varying.varies(value) and not (formatter and _is_formatting(formatter)):
        raise DTypeError(
            f"{reader} reads an array of shape {value.shape} that is being differentiated, and no derivative passes "
            "through what is read. Compute with wholestep's functions, such as ws.sin for np.sin or math.sin. "
            "To read it as a constant, read ws.stop_gradient(x), or return it with has_aux=True."
        )


def require_own_thread(value: Value) -> None:
    """For a thread that records nothing, where an operation on a varying value would be missing from the tape."""
    if varying.varies(value):
        raise DTypeError(
            f"An array of shape {value.shape} is being differentiated in another thread, which cannot follow what this "
            "one computes. Use it in that thread, or pass ws.stop_gradient(x) to use it as a constant."
        )


def _is_formatting(frame: FrameType) -> bool:
    """Whether the frame is running the operator `%`. It calls `float` only for a format, as in `"%.3f" % x`."""
    return any(
        step.offset == frame.f_lasti and step.opname == "BINARY_OP" and step.argrepr in ("%", "%=")
        for step in dis.get_instructions(frame.f_code)
    )
