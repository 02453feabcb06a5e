"""Loading part of a weight file, under other names, and the description of what does not fit."""

import numpy as np
import pytest

import wholestep as ws
from wholestep import nn


def network(classes, **more):
    return nn.Sequential(
        {"body": nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), "head": nn.Linear(4, classes)} | more
    )


def tensors_of(model, prefix=""):
    return {prefix + path: np.asarray(leaf) for path, leaf in ws.tree.leaves_with_path(model)}


@pytest.mark.parametrize("skip", [None, ["head", "pooler", "adapter.*"]])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_what_fits_is_loaded_and_the_rest_is_reported(tmp_path, skip, prefix):
    saved, fresh = network(1000, pooler=nn.Linear(4, 4, False)), network(2, adapter=nn.Linear(2, 2, False))
    ws.save(tmp_path / "w", tensors_of(saved, prefix))
    model, report = ws.load_partial(tmp_path / "w", like=fresh, skip=skip)
    for path, values in tensors_of(model).items():
        assert np.array_equal(values, tensors_of(saved if path.startswith("body") else fresh)[path]), path
    assert (report.missing, report.unexpected) == (("adapter.weight",), ("pooler.weight",))
    assert (report.mismatched, report.skipped, len(report.loaded)) == (("head.weight", "head.bias"), (), 7)
    assert str(report).splitlines()[:2] == [
        "Loaded 7 of the model's 10 tensors.",
        "  1 not in the file: adapter.weight",
    ]


def test_a_skipped_head_keeps_its_own_weights_even_if_the_files_fit():
    fresh = nn.freeze(network(2), "body")
    model, report = ws.load_partial(tensors_of(network(2)), like=fresh, skip="head")
    assert report.skipped == ("head.weight", "head.bias") and (model.head.weight == fresh.head.weight).all()
    assert ws.tree.structure(model) == ws.tree.structure(fresh)


@pytest.mark.parametrize(
    "tensors, options, error, message",
    [
        (tensors_of(network(5)), {"skip": "body"}, ws.ShapeError, "head.bias: expected"),
        (tensors_of(network(5)), {"skip": "haed"}, ws.NotFoundError, "nearest are head"),
        (tensors_of(network(2), "net."), {}, ws.ShapeError, r"rename=\{'net': ''\}"),
        (tensors_of(network(2).body), {}, ws.ShapeError, r"rename=\{'': 'body'\}"),
        (tensors_of(nn.cast(network(2), ws.float64)), {}, ws.DTypeError, "the file has float64"),
        (tensors_of(network(2)), {"rename": {"bod": "x"}}, ws.NotFoundError, "no tensor with 'bod'"),
        (tensors_of(network(2)), {"rename": {"bias": "weight"}}, ws.ArgumentError, "gives both"),
        (tensors_of(network(2)), {"rename": lambda name: None}, ws.ArgumentError, "must return a name"),
        (tensors_of(network(2)), {"rename": ["body"]}, ws.ArgumentError, "takes a dict"),
    ],
)
def test_nothing_is_left_out_by_accident(tensors, options, error, message):
    with pytest.raises(error, match=message):
        ws.load_partial(tensors, like=network(2), **options)


@pytest.mark.parametrize(
    "rename, expected",
    [
        ({"bert.": ""}, ["a.1.gamma", "b.11.gamma"]),
        ({"": "net", "1": "2"}, ["net.bert.a.2.gamma", "net.bert.b.11.gamma"]),
        ({"a": "b", "b": "a"}, ["bert.b.1.gamma", "bert.a.11.gamma"]),
        ({"bert": "x", "bert.a": "y", "gamma": "weight"}, ["y.1.weight", "x.b.11.weight"]),
        (str.upper, ["BERT.A.1.GAMMA", "BERT.B.11.GAMMA"]),
    ],
)
def test_renaming_replaces_whole_parts_once(rename, expected):
    assert list(ws.load({"bert.a.1.gamma": 1, "bert.b.11.gamma": 2}, rename=rename)) == expected


def test_a_dict_of_weights_is_copied():
    values = np.ones(2, np.float32)
    loaded = ws.load({"w": values}, like={"w": ws.zeros(2)})
    values[:] = 5
    assert loaded["w"].tolist() == [1, 1]


def test_a_hundred_mismatches_are_summarised():
    def stack(width):
        return {"layers": [nn.Linear(width, width) for _ in range(50)]}

    with pytest.raises(ws.ShapeError) as caught:
        ws.load(tensors_of(stack(1), "bert."), like={"encoder": stack(1)})
    assert str(caught.value).splitlines()[1:] == [
        "  100 not in the file: encoder.layers.* (100)",
        "  100 not in the model: bert.layers.* (100)",
        "The names differ by a prefix: pass rename={'bert': 'encoder'}. To leave tensors out, use ws.load_partial.",
    ]
    with pytest.raises(ws.ShapeError) as caught:
        ws.load(tensors_of(stack(2)), like=stack(1))
    assert str(caught.value).splitlines()[1:3] == [
        "  100 of another shape or dtype: layers.* (100)",
        "  For example, layers.0.weight: expected float32 (1, 1), the file has float32 (2, 2)",
    ]
