"""Weight files as other programs write them: in half precision, in shards, and from a wrapped model."""

import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import wholestep as ws
from wholestep import nn

WEIGHTS = {"0.weight": np.float32([[1.5, -0.375], [1024, 3]]), "0.bias": np.float32([0.25, -7])}
INDEX = "model.safetensors.index.json"


def assert_loads(path):
    layer = ws.load(path, like=nn.Sequential(nn.Linear(2, 2)))[0]
    assert_array_equal(np.asarray(layer.weight), WEIGHTS["0.weight"], strict=True)
    assert_array_equal(np.asarray(layer.bias), WEIGHTS["0.bias"], strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_widens_into_a_float32_model(tmp_path, dtype):
    ws.save(tmp_path / "w", {name: values.astype(dtype) for name, values in WEIGHTS.items()})
    assert_loads(tmp_path / "w")


@pytest.mark.parametrize("stored, wanted", [("float64", "float32"), ("float32", "bfloat16"), ("bfloat16", "float16")])
def test_nothing_is_rounded(tmp_path, stored, wanted):
    ws.save(tmp_path / "w", {"w": np.ones(1, stored)})
    with pytest.raises(ws.DTypeError, match=f"expected {wanted}"):
        ws.load(tmp_path / "w", like={"w": np.ones(1, wanted)})


@pytest.mark.parametrize("form", ["_orig_mod.0.{}", "module.0.{}", "_orig_mod.module.0.{}", "0._orig_mod.{}"])
def test_a_wrappers_part_of_a_name_is_dropped(tmp_path, form):
    save_file({form.format(name[2:]): values for name, values in WEIGHTS.items()}, tmp_path / "w")
    assert_loads(tmp_path / "w")
    assert form.format("bias") in ws.load(tmp_path / "w")


def test_a_models_own_field_called_module_stays(tmp_path):
    for prefix in ("", "_orig_mod."):
        ws.save(tmp_path / "w", {f"{prefix}module.w": 1})
        assert ws.load(tmp_path / "w", like={"module": {"w": 0}}) == {"module": {"w": 1}}
    ws.save(tmp_path / "w", {"module.w": 1, "module.module.w": 2})
    assert ws.load(tmp_path / "w", like={"w": 0, "module": {"w": 0}}) == {"w": 1, "module": {"w": 2}}
    ws.save(tmp_path / "w", {"module.w": 1, "_orig_mod.w": 2})
    with pytest.raises(ws.ShapeError, match="w: expected int64"):
        ws.load(tmp_path / "w", like={"w": 0})


@pytest.fixture
def shards(tmp_path):
    files = {f"module.{name}": f"model-0000{number}-of-00002.safetensors" for number, name in enumerate(WEIGHTS, 1)}
    for (name, file), values in zip(files.items(), WEIGHTS.values(), strict=True):
        save_file({name: values.astype(np.float16)}, tmp_path / file)
    (tmp_path / INDEX).write_text(json.dumps({"metadata": {"total_size": 12}, "weight_map": files}))
    return files


@pytest.mark.parametrize("name", [INDEX, ".", "model.safetensors"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_load_by_their_index_or_their_folder(tmp_path, shards, name, encoding):
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text(), encoding)
    assert_loads(tmp_path / name)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda files: {"weight_map": {**files, "x": "absent.safetensors"}}, "'absent.safetensors', which is not in"),
        (lambda files: {"weight_map": {**files, "x": "../other.safetensors"}}, "outside its folder"),
        (lambda files: {"weight_map": {**files, "x": files["module.0.bias"]}}, "00002.safetensors lacks 'x'"),
        (lambda files: {"weight_map": {**files, "x": INDEX}}, "not a safetensors file"),
        (lambda files: {"hidden_size": 768}, "not an index of shards"),
        (lambda files: [files], "not an index of shards"),
    ],
)
def test_a_faulty_index_is_named(tmp_path, shards, change, message):
    (tmp_path / INDEX).write_text(json.dumps(change(shards)))
    with pytest.raises(ws.Error, match=message):
        ws.load(tmp_path)


def test_a_folder_stands_for_its_one_model(tmp_path):
    with pytest.raises(ws.MissingFileError, match=r"holds no \.safetensors"):
        ws.load(tmp_path)
    save_file(WEIGHTS, tmp_path / "a.safetensors")
    assert_loads(tmp_path)
    save_file(WEIGHTS, tmp_path / "b.safetensors")
    with pytest.raises(ws.FormatError, match=r"several weight files \(a.safetensors, b.safetensors\)"):
        ws.load(tmp_path)
