import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.cli.train.commands import COMMAND, epochs_in
from tests.data.pictures import Image, write, write_colours
from tests.train import mpi
from wholestep import track
from wholestep.recipes.resnet import ResNet

CONFIG = {
    "input_size": [3, 8, 8],
    "crop_pct": 0.8,
    "interpolation": "bilinear",
    "mean": [0.2, 0.4, 0.6],
    "std": [1] * 3,
}


@pytest.fixture(autouse=True)
def photos(tmp_path):
    return write_colours(tmp_path / "photos", 5)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder like a model's on Hugging Face, with a very small network."""
    ws.random.seed(0)
    folder = tmp_path_factory.mktemp("published")
    ws.save(folder / "model.safetensors", ResNet("resnet10", classes=7, width=2))
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet10", "pretrained_cfg": CONFIG}))
    return folder


def described(path):
    return json.loads(ws.load_metadata(path)["wholestep.model"])


@pytest.mark.parametrize("model", [pytest.param("cnn", marks=pytest.mark.slow), "mlp"])
def test_a_folder_is_learned_and_new_pictures_are_named(train, predict, model):
    result = train(f"{model} --data photos --size 4 --epochs 3 --lr 0.005 --save w --no-track")
    assert "train (8, 3, 4, 4), test (2, 3, 4, 4), 2 classes\nclasses: 'blue', 'red'" in result.out
    assert result.out.endswith("test accuracy for each class:\n  blue  100.00%  1 of 1\n  red   100.00%  1 of 1\n")
    write_colours(Path("new"), 1)
    rows = json.loads(predict("w new/red/0.png new/blue --format json").out)
    assert [(row["file"], row["label"]) for row in rows] == [("new/red/0.png", "red"), ("new/blue/0.png", "blue")]


def test_the_report_and_predict_agree_with_the_evaluation(train, predict):
    shutil.copytree("photos", "split/train")
    write_colours(Path("split/train"), 1, names=("unseen", "red"))
    write_colours(Path("split/val"), 3)
    mistake = write("split/val/blue/wrong.png", size=(30, 7), colour=(255, 0, 0))
    out = train("linear --data split --size 4 --epochs 3 --lr 0.02 --crop --flip").out
    assert "  blue     75.00%  3 of 4\n  red     100.00%  3 of 3\n  unseen  no test images\n" in out
    run, rows = track.get_run("latest"), json.loads(predict("linear:latest split/val --top 3 --format json").out)
    own = [row["probability"] for row in rows if row["label"] == Path(row["file"]).parent.name]
    assert run.summary["val/loss"] == pytest.approx(-np.log(own).mean(), abs=1e-3)
    tables = {table.key: table.rows for table in run.tables()}
    first = next(row for row in rows if row["file"] == str(mistake))
    assert tables["val/worst_mistakes"] == [
        [str(mistake), "blue", "red", pytest.approx(first["probability"], abs=1e-6)]
    ]
    assert tables["val/classes"] == [["blue", 4, 3, 0.75], ["red", 3, 3, 1], ["unseen", 0, 0, None]]

    images = {image.key: image for image in run.images()}
    corners = np.asarray(Image.open(images["val/confusion_matrix"].path)).astype(int)[24::24, 24::24]
    assert np.sign(corners[..., 2] - corners[..., 0]).tolist() == [[1, -1, 0], [0, 1, 0], [0, 0, 0]]  # blue, red, white
    assert "0: blue, 1: red, 2: unseen" in images["val/confusion_matrix"].caption
    red, _, blue = Image.open(images["val/worst_mistakes"].path).getpixel((50, 70))
    assert red > 190 > 65 > blue and "1: blue taken for red" in images["val/worst_mistakes"].caption


@pytest.mark.slow
def test_cropping_is_the_default_for_convolutions_and_mirroring_never_is(train, monkeypatch):
    calls = set()
    for name in ("random_crop", "random_flip"):
        monkeypatch.setattr(ws.data, name, lambda key, x, name=name, **_: calls.add(name) or x)
    for line, expected in [
        ("cnn --data photos --size 4", {"random_crop"}),
        ("linear --data photos --size 4 --flip", {"random_flip"}),
        ("linear", set()),
    ]:
        calls.clear()
        assert (train(f"{line} --epochs 1 --no-track").code, calls) == (0, expected)


def test_a_resumed_run_ends_as_an_unbroken_one_unless_the_pictures_changed(train, predict, photos):
    line = "linear --size 4 --crop --flip --epochs 2 --no-track --checkpoint-dir photos/ckpt --save w --data"
    train(line, "photos")
    unbroken = Path("w").read_bytes()
    assert predict("photos/ckpt/step-000000004 photos/red") == predict("w photos/red")
    shutil.rmtree(sorted(photos.glob("ckpt/step-*"))[-1])
    (photos / "red/0.png").rename(photos / "red/renamed.png")
    assert "resuming from step 2" in train(line, photos).out
    assert Path("w").read_bytes() == unbroken
    assert "--size was 4x4" in train(line, "photos", "--size", 5).err
    write(photos / "red/new.png")
    assert "its contents have changed" in train(line, photos).err


@pytest.mark.slow
def test_pretrained_weights_get_a_new_head_and_bring_their_preprocessing(train, predict, published, monkeypatch):
    def download(name, file):
        assert name == "someone/tiny"
        return str(published / file)

    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=download))
    line = "resnet --data photos --pretrained someone/tiny --freeze --epochs 2 --checkpoint-dir ckpt --save w"
    assert "train (8, 3, 8, 8)" in train(line).out
    before, after = ws.load(published), ws.load("w")
    assert after["fc.weight"].shape == (2, 16) and after["fc.weight"].any()
    for name in before.keys() - {"fc.weight", "fc.bias"}:
        assert_array_equal(after[name], before[name])
    steps = described("w")["preprocessing"]
    assert (steps["picture"]["crop"], steps["picture"]["interpolation"]) == (0.8, "bilinear")
    assert_allclose([steps["mean"], steps["std"]], [[51, 102, 153], [255] * 3])
    assert predict("w photos/red/0.png").code == 0

    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "already complete" in train(line).out  # Resuming needs no download.
    assert described("w")["preprocessing"] == steps
    assert "wholestep[pictures]" in train("resnet --data photos --pretrained someone/tiny").err


@pytest.mark.slow
def test_fine_tuning_moves_every_layer_and_load_keeps_the_preprocessing(train, published):
    assert train(f"resnet --data photos --pretrained {published}/model.safetensors --epochs 2 --save w").code == 0
    before, after = ws.load(published), ws.load("w")
    assert all((after[name] != before[name]).any() for name in ("conv1.weight", "bn1.running_mean", "bn1.bias"))
    assert train("resnet --data photos --load resnet:latest --epochs 1 --save again").code == 0
    assert described("again") == described("w")
    assert "resized to (3, 8, 8)" in train(f"resnet --pretrained {published} --epochs 1 --batch-size 32").out


@pytest.mark.slow
def test_a_resnet_from_scratch_loads_into_timm(train, torch):
    from safetensors.torch import load_file

    from benchmarks.real_models import import_timm

    assert train("resnet --data photos --size 8 --epochs 1 --batch-size 8 --no-track --save w").code == 0
    import_timm().create_model("resnet18", num_classes=2).load_state_dict(load_file("w"))


@pytest.mark.slow
def test_two_ranks_give_the_losses_of_one(train, published, optional_import):
    optional_import("mpi4py")
    line = f"resnet --data photos --pretrained {published} --freeze --no-crop --epochs 2 --no-track --device cpu"
    code, output = mpi.run(2, *COMMAND, *line.split())
    assert (code, output.count("test accuracy for each class")) == (0, 1), output
    assert_allclose(epochs_in(output), epochs_in(train(line).out), atol=2e-5)


def test_loaded_weights_keep_the_scaling_that_they_were_trained_with(train):
    train("linear --data photos --size 4 --epochs 1 --no-track --save w")
    ws.save("old", ws.load("w"))
    assert "(8, 3, 4, 4)" in (out := train("linear --data photos --epochs 1 --lr 0 --no-track --load w").out)
    assert "minus 128, divided by 64" in out
    assert "minus 0, divided by 255" in train("linear --data photos --size 4 --epochs 1 --no-track --load old").out


def test_loaded_weights_keep_their_classes_and_their_range_of_values(train):
    def write_scans(brightest):
        for name in ("a/0", "a/1", "b/2", "b/3"):
            Path("scans", name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint16([[int(name[-1]), brightest]] * 2)).save(f"scans/{name}.png")

    line = "linear --data scans --epochs 1 --no-track"
    write_scans(4000)
    train(f"{line} --save w")
    write_scans(900)
    assert "to 4000" in train(f"{line} --load w").out
    Path("scans/a").rename("scans/c")  # The first output stood for a, and would now stand for b.
    assert "has the classes 'a', 'b', and scans has 'b', 'c'" in train(f"{line} --load w").err


@pytest.mark.parametrize(
    "line, message",
    [
        ("cnn --data broken", "broken/red/cut.png is not a picture"),
        ("cnn --data photos --scale 2", "--scale is for arrays"),
        ("cnn --data photos --size big", "HEIGHTxWIDTH"),
        ("cnn --data photos --size 5000", "at most 2,048"),
        ("cnn --data photos --lr inf", "finite"),
        ("cnn --data photos --save photos/red/0.png", "would replace one of the pictures"),
        ("resnet --freeze", "Pass --pretrained"),
        ("resnet --architecture vgg", "one of resnet10"),
        ("resnet --pretrained resnet18", "with its owner"),
        ("resnet --pretrained models/absent.safetensors", "is not a file"),
        ("resnet --pretrained tiny --load w", "Pass only one"),
        ("resnet --pretrained tiny --architecture resnet50", "is a resnet10"),
        ("resnet --pretrained tiny --save tiny/model.safetensors", "would replace the weights of --pretrained"),
        ("resnet --pretrained other.safetensors", "is not a ResNet"),
        ("resnet --pretrained blurred", "'resnetblur10'"),
    ],
)
def test_bad_input_gets_one_message_before_anything_starts(train, published, line, message):
    shutil.copytree("photos", "broken")
    Path("broken/red/cut.png").write_bytes(b"\x89PNG")
    for name in ("tiny", "blurred"):
        shutil.copytree(published, name)
    Path("blurred/config.json").write_text('{"architecture": "resnetblur10"}')
    ws.save("other.safetensors", {"w": np.zeros(1)})
    result = train(line)
    assert (result.code, result.out, track.runs()) == (1, "", [])
    assert message in result.err
