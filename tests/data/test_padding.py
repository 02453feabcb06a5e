"""Padding a tree to its bucket."""

import numpy as np
import pytest

import wholestep as ws
from wholestep import data


def test_episodes_of_many_lengths_share_a_few_programs():
    traces = []

    @ws.jit(device="interpreter")
    def score(episode, real):
        traces.append(1)
        return ws.where(real["rewards"], episode["rewards"] + episode["states"].sum(1), 0).sum() * episode["scale"]

    for steps in range(9, 44):
        episode = {"states": ws.ones((steps, 2)), "rewards": [0.5] * steps, "scale": 2.0, "name": "pole"}
        assert score(*data.pad_to_bucket(episode)) == 5 * steps
    assert len(traces) == 3


def test_each_array_of_a_graph_has_its_own_axes_and_value():
    graph = {"nodes": np.ones((3, 2), np.float16), "edges": np.ones((2, 5), int), "near": np.eye(3), "y": np.ones(2)}
    axis = {"edges": -1, "near": (0, 1), "y": None}
    padded, real = data.pad_to_bucket(graph, [6, 4], axis=axis, pad_value={"edges": -1})
    assert padded["nodes"].dtype == np.float16 and padded["nodes"].tolist() == [[1, 1]] * 3 + [[0, 0]]
    assert padded["edges"].tolist() == [[1] * 5 + [-1]] * 2 and real["edges"].tolist() == [True] * 5 + [False]
    np.testing.assert_array_equal(padded["near"], np.pad(np.eye(3), (0, 1)))
    np.testing.assert_array_equal(real["near"], np.pad(np.ones((3, 3), bool), (0, 1)))
    assert padded["y"] is graph["y"] and real["y"] is None


@pytest.mark.parametrize(("length", "size"), [(0, 8), (1, 8), (8, 8), (9, 16), (1025, 2048)])
def test_default_buckets_are_powers_of_two(length, size):
    padded, real = data.pad_to_bucket(np.arange(length))
    assert padded.shape == real.shape == (size,) and padded[real].tolist() == list(range(length))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"buckets": 2}, ws.ShapeError, "x has length 3, and the largest bucket is 2"),
        ({"buckets": []}, ws.ArgumentError, "empty"),
        ({"axis": 1}, ws.ShapeError, "lacks axis 1"),
        ({"axis": {"z": 0}}, ws.ArgumentError, "names 'z'"),
        ({"pad_value": np.nan}, ws.ArgumentError, "int32.*nan"),
    ],
)
def test_bad_options_name_their_cause(options, error, text):
    with pytest.raises(error, match=text):
        data.pad_to_bucket({"x": [1, 2, 3]}, **options)


def test_the_warning_about_tracing_names_the_helper():
    total = ws.jit(lambda x: x.sum(), device="interpreter")
    with pytest.warns(UserWarning, match=r"data\.pad_to_bucket"):
        for length in range(1, 9):
            total(np.ones(length))
