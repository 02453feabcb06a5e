"""The check that a GPU passes before its first use: a small network must train on it as it does on the CPU.

A vendor's shader compiler or driver can be wrong without any error, and a training run would then only look bad.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from wholestep._backends import cache
from wholestep._backends.gpu.counters import GpuBackend
from wholestep._backends.interface import Storage
from wholestep._base.errors import DeviceError, DeviceMemoryError
from wholestep._base.settings import cache_dir
from wholestep._graph import build
from wholestep._graph.contraction import Conv, Dot
from wholestep._graph.core import Host, Type, Value, Values, evaluate_graph, trace
from wholestep._graph.derivatives import vjp
from wholestep._graph.indexing import Check, Gather

# No size is round, so that the last tile or workgroup of each kernel is partly empty.
_BATCH, _LENGTH, _WORDS, _WIDTH, _FILTERS, _TAPS, _CLASSES = 19, 7, 23, 5, 11, 3, 13
_PARAMETERS = {
    "embedding": (_WORDS, _WIDTH),
    "convolution": (_FILTERS, _WIDTH, _TAPS),
    "linear layer": (_FILTERS * _LENGTH, _CLASSES),
}
_STEPS = 2  # the second reads what the first left on the device
_LEARNING_RATE = 0.5
# Of the largest element. Rounding gives about 1e-6, and arithmetic in half precision would give 1e-3.
_MAX_RELATIVE_ERROR = 1e-4


def verify(backend: GpuBackend, driver: str) -> None:
    """Raise DeviceError unless the GPU trains as the CPU does. `driver` identifies the GPU's model and its software.

    The verdict is kept on disk for that driver and this version of the compiler. A step that fails with an error
    gives no verdict, since the GPU may only be busy.
    """
    if fault := cache.fetch(["trial", driver], lambda: _fault(backend).encode()).decode():
        raise DeviceError(
            f"The device {backend.name} computes wrong results: in a small training step, {fault}. Update its driver, "
            f"or use the device cpu. The check is repeated when the driver or wholestep changes, or when "
            f"{cache_dir() / 'code'} is deleted."
        )


def _fault(backend: GpuBackend) -> str:
    """How the GPU's results differ from those of NumPy on the CPU, or an empty string if they agree."""
    rng = np.random.default_rng(0)
    expected = [rng.uniform(-0.5, 0.5, shape).astype(np.float32) for shape in _PARAMETERS.values()]
    batch = rng.integers(0, _WORDS, (_BATCH, _LENGTH), np.int32), rng.integers(0, _CLASSES, _BATCH, np.int32)
    graph, _ = trace(_step, [Type(array.shape, array.dtype) for array in (*expected, *batch)])
    count = len(_PARAMETERS)
    try:
        executable = backend.compile(graph, {position: position for position in range(count)})
        results: Sequence[Storage] = [backend.upload(array) for array in expected]
        for _ in range(_STEPS):
            results = executable.run((*results[:count], *batch))
        found = [np.asarray(result) for result in results]
    except DeviceMemoryError:
        raise
    except Exception as error:  # a driver's bindings raise errors of their own
        raise DeviceError(
            f"The device {backend.name} cannot run a small training step. Update its driver, or use the device cpu. "
            f"The step failed with: {error}"
        ) from error
    # The counts are of the user's own work.
    backend.count(**{name: -total for name, total in dataclasses.asdict(backend.counts).items()})
    for _ in range(_STEPS):
        expected = evaluate_graph(graph, [*expected[:count], *batch])
    for name, result, wanted in zip([*_PARAMETERS, "loss"], found, expected, strict=True):
        if not (error_size := _relative_error(result, wanted)) <= _MAX_RELATIVE_ERROR:
            return f"the {name} differs from the CPU's by a relative {error_size:.2g}"
    return ""


def _step(*inputs: Value) -> Values:
    """The parameters after one step of gradient descent, and the loss."""
    parameters = inputs[: len(_PARAMETERS)]
    (loss,), pullback = vjp(_loss, inputs, [value in parameters for value in inputs])
    gradients = pullback([build.full((), _LEARNING_RATE, loss.dtype)])
    pairs = zip(parameters, gradients, strict=False)
    return [*(build.apply("sub", value, build.or_zeros(change, value)) for value, change in pairs), loss]


def _loss(table: Value, filters: Value, weight: Value, words: Value, labels: Value) -> Values:
    """The mean cross-entropy of a text classifier."""
    embedded = build.moveaxis(Gather()(table, Check(0, _WORDS, "Word {value} is out of range.")(words)), 2, 1)
    convolution = Conv("output", embedded.shape, filters.shape, (1,), ((_TAPS // 2, _TAPS // 2),), (1,), 1)
    hidden = build.apply("tanh", convolution(embedded, filters))
    logits = Dot()(build.reshape(hidden, (_BATCH, _FILTERS * _LENGTH)), weight)
    log_totals = build.apply("log", build.reduce("add", build.apply("exp", logits), [1]))
    losses = build.apply("sub", log_totals, Gather()(logits, build.iota((_BATCH,), 0), labels))
    return [build.apply("div", build.reduce("add", losses, [0]), _BATCH)]


def _relative_error(result: Host, wanted: Host) -> float:
    with np.errstate(all="ignore"):
        return float(np.abs(result - wanted).max() / np.abs(wanted).max())
