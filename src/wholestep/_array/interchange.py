"""Moving contents: to NumPy, through DLPack and pickle, between devices, and into a copy."""

from typing import Any

import numpy as np

from wholestep._array import dlpack
from wholestep._array.arguments import check_copy
from wholestep._array.array import Array
from wholestep._array.conversion import constant_value, from_data
from wholestep._array.reading import require_constant
from wholestep._base.errors import ArgumentError, DTypeError, Error
from wholestep._graph.core import Host, Value, tape
from wholestep._graph.movement import Reshape


class ExchangeError(Error, BufferError):
    """Contents cannot cross through DLPack as asked."""


def to_numpy(x: Array, dtype: Any, copy: bool | None) -> Host:
    """A read-only view, or a writable copy if one is asked for."""
    require_constant("Conversion to another library's array, as by a NumPy function,", x._value)
    wanted = x.dtype if dtype is None else np.dtype(dtype)
    if copy is False and (x.device != "cpu" or wanted != x._value.dtype):
        raise ArgumentError(f"Reading {x.dtype} on {x.device} as NumPy's {wanted} takes a copy. Leave out copy=False.")
    with np.errstate(over="ignore"):
        host = x._value.host().astype(wanted, copy=bool(copy))
    if not copy:
        host = host.view()
        host.flags.writeable = False
    return host


def to_dlpack(
    x: Array, stream: Any, max_version: tuple[int, int] | None, device: tuple[int, int] | None, copy: bool | None
) -> Any:
    if stream is not None or (device is not None and tuple(device) != dlpack.HOST):
        raise ExchangeError(f"DLPack export is to the host, with no stream; got dl_device={device}, stream={stream}.")
    host, told_read_only = to_numpy(x, None, None), max_version is not None and max_version[0] >= 1
    if copy is None:  # before version 1 a consumer cannot be told not to write, and many cannot follow odd strides
        copy = not (told_read_only and host.flags.c_contiguous and x.device == "cpu" and not x._weak)
    if copy:
        return dlpack.exported(np.array(host, order="C"), max_version)
    if x.device != "cpu" or x._value.dtype != x.dtype:
        raise ExchangeError("This DLPack export takes a copy. Leave out copy=False.")
    if not (told_read_only or x._value.host().flags.writeable):
        # The old protocol cannot describe a constant that is stored once and repeated, so x gets memory of its own.
        x._value.data = np.array(host, order="C")
    return dlpack.exported(host if told_read_only else x._value.host(), max_version)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    """A copy of another library's array. Its memory is never shared, since the owner could change it."""
    check_copy("from_dlpack", copy)
    if isinstance(x, Array):
        return placed(copied(x) if copy else x, device)
    if not hasattr(x, "__dlpack__"):
        raise DTypeError(f"from_dlpack needs an object with __dlpack__, got a {type(x).__name__}. Use ws.asarray.")
    if copy is False:
        raise ExchangeError("from_dlpack must copy, since an Array may never change. Leave out copy=False.")
    host = x if isinstance(x, np.ndarray) else dlpack.imported(x)
    return placed(Array(from_data("from_dlpack", host, None)), device)


def unpickle(host: Host, weak: bool) -> Array:
    return Array(constant_value(host), weak)


def copied(x: Array) -> Array:
    if tape.tracing:
        return Array(x._value, x._weak, wide=x._wide)
    data = x._value.data
    contents = np.array(x._value.host(), order="C") if x.device == "cpu" else data.backend.copy(data)
    return Array(_holding(x._value, contents), x._weak, wide=x._wide)


def placed(x: Array, device: str | None) -> Array:
    """x on a device, or where it is for None. While tracing, everything is on the device of the compiled function."""
    if device is None or (isinstance(device, str) and device == x.device):
        return x
    from wholestep._backends.devices import backend

    target = backend(device)
    if tape.tracing or target.name == x.device:
        return x
    value = x._as(x.dtype)
    return Array(_holding(value, target.upload(np.asarray(value.host(), order="C"))))


def _holding(source: Value, contents: Any) -> Value:
    """A value with the same elements as `source` in other memory. A gradient that is being recorded passes through."""
    value = Value(source.shape, source.dtype) if tape.nodes is None else Reshape(source.shape)(source)
    value.data = contents
    return value
