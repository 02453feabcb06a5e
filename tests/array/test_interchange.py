"""Arrays never change, whatever is done to what they came from or went to."""

import copy
import pickle
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws


def increment(device):
    return ws.jit(lambda x: x + 1, donate=0, device=device)


class Legacy:
    """A DLPack producer as a consumer from before version 1 sees it."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize(
    "make",
    [
        ws.asarray,
        ws.from_dlpack,
        ws.positive,
        ws.flip,
        lambda x: ws.reshape(x, (4, 1)),
        lambda x: ws.broadcast_to(x, (2, 4)),
        lambda x: ws.astype(x, x.dtype, copy=False),
        lambda x: ws.concat([x]),
        lambda x: ws.zeros(4).at[:].set(x),
    ],
)
def test_changing_a_numpy_input_afterwards_changes_no_result(make):
    source = np.ones(4, np.float32)
    result = make(source)
    source[:] = 7
    assert_array_equal(result, 1)


def test_jit_borrows_numpy_inputs_and_never_writes_or_returns_them(device):
    source = np.ones((2, 3), np.float32)
    results = ws.jit(lambda x: (x + 1, x, x.reshape(-1), x[0]), donate=0, device=device)(source)
    assert_array_equal(source, 1)
    source[:] = 7
    assert [np.unique(x).tolist() for x in results] == [[2], [1], [1], [1]]


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack])
def test_an_export_is_read_only_and_survives_donation(export, device):
    x = increment(device)(ws.zeros(1000))
    outside = export(x)
    if x.device == "cpu":  # an export from a GPU is a copy, which may be written
        with pytest.raises(ValueError, match="read-only"):
            outside[0] = 5
    assert_array_equal(increment(device)(x), 2)
    assert_array_equal(outside, 1)


@pytest.mark.parametrize(
    "derive",
    [ws.Array.copy, copy.copy, copy.deepcopy, ws.positive, lambda x: x[::2], lambda x: x[...], lambda x: x.reshape(-1)],
)
def test_a_result_survives_the_donation_of_its_operand_and_the_reverse(derive, device):
    x = ws.asarray(np.ones(1000, np.float32))
    derived = derive(x)
    increment(device)(x)
    assert_array_equal(derived, 1)
    source = ws.asarray(np.ones(1000, np.float32))
    increment(device)(derive(source))
    assert_array_equal(source, 1)


def test_a_donated_array_can_be_printed_but_not_read(device):
    x = ws.asarray([1.0, 2.0])
    ws.jit(ws.negative, donate=0, device=device)(x)
    assert repr(x) == str(x) == "Array(donated float32[2])"
    for read in (np.asarray, np.from_dlpack, ws.Array.tolist, ws.Array.copy, ws.sum, pickle.dumps, lambda x: x[0]):
        with pytest.raises(ws.DonatedError, match="negative"):
            read(x)


def test_a_copy_into_numpy_is_the_callers_to_write():
    x = ws.ones(3) + 0
    for mine in (np.array(x), np.from_dlpack(x, copy=True)):
        assert not np.shares_memory(mine, np.asarray(x))
        if np.from_dlpack(np.ones(1)).flags.writeable:  # Before NumPy 2.2.5, not even its own arrays are.
            mine[0] = 5
    assert_array_equal(x, 1)


def test_dlpack_shares_only_with_a_consumer_that_knows_not_to_write_or_insists():
    x = ws.asarray([[1.0, 2.0], [3.0, 4.0]])
    assert np.shares_memory(np.from_dlpack(x), np.asarray(x))
    assert not np.shares_memory(np.from_dlpack(Legacy(x)), np.asarray(x))
    assert np.shares_memory(np.from_dlpack(x.T, copy=False), np.asarray(x))


@pytest.mark.parametrize("option", [None, False, True])
@pytest.mark.parametrize("version", [None, (0, 0), (1, 0), (2, 0)])
def test_dlpack_exports_an_array_however_it_is_stored(version, option):
    matrix = ws.asarray([[1.0, 2.0], [3.0, 4.0]])
    for x in (matrix, matrix.T, ws.ones(2), ws.zeros((0, 2)), ws.asarray(1.5), ws.broadcast_to(matrix[0], (3, 2))):
        expected, capsule = np.array(x), x.__dlpack__(max_version=version, dl_device=(1, 0), copy=option)
        exporter = types.SimpleNamespace(__dlpack__=lambda capsule=capsule, **_: capsule)
        assert_array_equal(np.from_dlpack(exporter), expected, strict=True)
        assert_array_equal(x, expected)


def test_dlpack_refuses_what_it_cannot_do():
    x = ws.ones(2)
    for attempt in (
        lambda: x.__dlpack__(dl_device=(2, 0)),
        lambda: x.__dlpack__(stream=1),
        lambda: ws.from_dlpack(np.ones(2), copy=False),
    ):
        with pytest.raises(BufferError) as caught:
            attempt()
        assert isinstance(caught.value, ws.Error)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "float64"])
def test_arrays_cross_to_pytorch_and_back(dtype, torch):
    x = ws.arange(6).reshape(2, 3).astype(dtype)
    for view in (x, x.T, x[::-1], x[0, 1], x[:0]):
        tensor = torch.from_dlpack(view)
        assert_array_equal(tensor.numpy(), np.asarray(view), strict=True)
        for back in (ws.from_dlpack(tensor), ws.asarray(tensor)):
            assert_array_equal(np.asarray(back), np.asarray(view), strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float32"])
def test_pickle_keeps_values_and_dtype(dtype):
    x = ws.arange(6).reshape(2, 3).astype(dtype).T
    back = pickle.loads(pickle.dumps(x))
    assert back.dtype == x.dtype and back.tolist() == x.tolist()


def test_numpy_operands_on_the_left_give_arrays_and_keep_gradients():
    left, x = np.full((2, 2), 3, np.float32), ws.ones((2, 2))
    for result in (left + x, left @ x, left > x, np.float32(2) * x, [1, 2] - x):
        assert isinstance(result, ws.Array)
    assert_array_equal(ws.grad(lambda x: (left * x * np.float32(2)).sum())(x), 6)


def test_numpy_functions_take_arrays():
    x = ws.asarray([[1.0, 4.0], [3.0, 2.0]])
    for function in (np.sum, np.mean, np.std, np.max, np.argmax, np.sort, np.cumsum, np.sqrt, np.transpose, np.round):
        assert_array_equal(function(x), function(np.asarray(x)))


def test_arrays_read_as_python_values():
    x = ws.asarray([[1.5, 2.0]])
    assert (float(x[0, 0]), int(x[0, 0]), bool(x[0, 0]), complex(x[0, 1]), x[0, 1].item()) == (1.5, 1, True, 2, 2)
    assert (len(x), x.ndim, x.size, x.nbytes, 2.0 in x, 3 in x) == (1, 2, 2, 8, True, False)
    assert "abc"[ws.asarray(1)] == "b" and f"{x[0, 0]:6.2f}" == "  1.50"
    assert repr(x) == "Array([[1.5, 2. ]], dtype=float32)" and str(x) == "[[1.5 2. ]]"
    assert repr(ws.zeros((0, 2), dtype=ws.int8)) == "Array([], shape=(0, 2), dtype=int8)"
    assert x.to_device("cpu").device == "cpu"
