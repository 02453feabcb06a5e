"""Every row of the operation table, exported and run in onnxruntime, against the interpreter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.operations.row import as_list
from tests.operations.table import ROWS
from wholestep._graph.core import all_nodes
from wholestep._graph.host import HostCall

pytestmark = pytest.mark.slow
TRACEABLE = [row for row in ROWS if row.traceable]


def calls_python(function, *arrays):
    return any(isinstance(node.primitive, HostCall) for node in all_nodes(ws.jit(function)._lower(*arrays).graph))


def compare(to_onnx, function, cases, *, sums):
    """With `sums`, terms may cancel, so the error is in proportion to the result for operands without signs."""
    if calls_python(function, *cases[0]):
        with pytest.raises(ws.TraceError, match="calls back into Python"):
            to_onnx(function, *cases[0], batch_axis=None)
        return
    exported = to_onnx(function, *cases[0], batch_axis=None)
    for arrays in cases:
        unsigned = [np.abs(x) if sums and x.dtype.kind == "f" else x for x in arrays]
        expected, bounds = (map(np.asarray, ws.tree.leaves(function(*map(ws.asarray, x)))) for x in (arrays, unsigned))
        for result, wanted, bound in zip(exported(*arrays), expected, bounds, strict=True):
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            if wanted.dtype.kind == "f":
                scale = max(np.abs(y[np.isfinite(y)]).max(initial=1) for y in (wanted, bound))
                assert_allclose(result, wanted, rtol=1e-5, atol=1e-6 * scale)
            else:
                assert_array_equal(result, wanted)


@pytest.mark.parametrize("row", TRACEABLE, ids=lambda row: row.name)
def test_values(row, to_onnx):
    for dtype in filter(row.takes, ("float32", "int32", "uint8", "bool")):
        # ONNX's own layers leave open what they make of NaN and infinity.
        contents = ["ordinary"] if row.name.startswith("nn.") else ["ordinary", "special"]
        cases = [row.inputs(dtype, contents=kind) for kind in contents]
        compare(to_onnx, lambda *arrays: as_list(row.function(ws, *arrays)), cases, sums=row.sums)


@pytest.mark.parametrize("row", [r for r in TRACEABLE if r.differentiable and r.takes("float32")], ids=lambda r: r.name)
def test_gradients(row, to_onnx):
    def gradients(*arrays):
        def loss(floats):
            given = [floats.get(position, x) for position, x in enumerate(arrays)]
            results = as_list(row.function(ws, *given))
            # The weights are random, because a norm's gradient cancels to rounding for nearly equal ones.
            rng = np.random.default_rng(0)
            return sum((y * rng.standard_normal(y.shape, np.float32)).sum() for y in results)

        return ws.grad(loss)({position: x for position, x in enumerate(arrays) if x.dtype.kind == "f"})

    if any(x.dtype.kind == "f" for x in row.inputs("float32")):
        compare(to_onnx, gradients, [row.inputs("float32")], sums=row.sums)
