"""Time a prediction by `export.c` against onnxruntime, at batch 1 on one thread: `python -m benchmarks.exported`.

Both are called from Python. The cost of that is measured with a function that only slices its input, and is subtracted.
"""

import ctypes
import functools
import re
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import wholestep as ws
from benchmarks import figures, workloads

LEAST_TIMES_ONNXRUNTIME = 1.2
CLASSES, ROUNDS, CALLS = 10, 15, 500
Predictor = tuple[Callable[[], object], np.ndarray]  # a call, and what it predicts


def through_c(folder: Path, model: Callable[..., ws.Array], x: np.ndarray) -> Predictor:
    ws.export.c(folder, model, x, name="predict")
    subprocess.run(["cc", "-shared", "predict.o", "-lm", "-o", "predict.so"], cwd=folder, check=True)
    (size,) = re.findall(r"PREDICT_SCRATCH_BYTES (\d+)", (folder / "predict.h").read_text())
    output, scratch = np.empty((1, CLASSES), np.float32), np.empty(int(size), np.uint8)
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (x, output, scratch)]
    call = functools.partial(ctypes.CDLL(str(folder / "predict.so")).predict, *pointers)
    call()
    return call, output


def through_onnxruntime(folder: Path, model: Callable[..., ws.Array], x: np.ndarray) -> Predictor:
    ws.export.onnx(folder / "predict.onnx", model, x, batch_axis=None)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "predict.onnx", options, providers=["CPUExecutionProvider"])
    call = functools.partial(session.run, None, {session.get_inputs()[0].name: x})
    return call, call()[0]


def measure(name: str, folder: Path) -> list[float]:
    """Seconds for a prediction by the exported object, and by onnxruntime."""
    _, state, (batch, _) = workloads.build(name)
    x, predictors = np.array(batch[:1]), []
    for through in (through_c, through_onnxruntime):
        for model in (state.model, lambda x: x.reshape(1, -1)[:, :CLASSES]):
            predictors.append(through(Path(tempfile.mkdtemp(dir=folder)), model, x))
        np.testing.assert_allclose(predictors[-2][1], state.model(x), atol=1e-5)
    rounds = [[timeit.timeit(call, number=CALLS) / CALLS for call, _ in predictors] for _ in range(ROUNDS)]
    own, own_call, peer, peer_call = map(statistics.median, zip(*rounds, strict=True))
    return [own - own_call, peer - peer_call]


def main() -> None:
    print(f"{'µs for a prediction':20}{'export.c':>10}{'onnxruntime':>13}{'ratio':>7}")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for name in ("mlp", "cnn"):
            own, peer = measure(name, Path(folder))
            is_met = peer / own >= LEAST_TIMES_ONNXRUNTIME
            print(f"{name:20}{1e6 * own:10.1f}{1e6 * peer:13.1f}{peer / own:7.2f}  {'met' if is_met else 'MISSED'}")
            missed |= not is_met
            cells = {"`export.c`, µs": 1e6 * own, "onnxruntime, µs": 1e6 * peer, "Times as fast": peer / own}
            figures.record(f"`{name}`", cells)
    sys.exit(missed)


if __name__ == "__main__":
    main()
