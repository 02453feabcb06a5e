import csv
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import wholestep as ws
from tests.data.pictures import Image, write
from wholestep import data
from wholestep._cli.saved.description import Description
from wholestep.recipes import gpt, images

# A `linear` for grey pictures of 1 x 2. Its logits are the two pixels, each less 100 and divided by 50.
FIXTURE = Path(__file__).with_name("described_v1.safetensors")


@pytest.fixture(autouse=True)
def _files(tmp_path):
    shutil.copy(FIXTURE, tmp_path / "w")
    Image.fromarray(np.array([[150, 50]], np.uint8)).save(tmp_path / "a.png")


def rows_of(result):
    assert (result.code, result.err) == (0, "")
    return [tuple(row.values()) for row in json.loads(result.out)]


def test_a_version_1_description_gives_its_labels_in_each_format(predict):
    share = round(1 / (1 + np.exp(-2)), 6)
    assert predict("w a.png").out.split() == ["file", "label", "probability", "a.png", "left", "0.8808"]
    assert json.loads(predict("w a.png --format json").out) == [
        {"file": "a.png", "label": "left", "probability": share}
    ]
    assert predict("w a.png --format csv").out == f"file,label,probability\na.png,left,{share}\n"
    assert rows_of(predict("w a.png --invert --top 5 --format json")) == [
        ("a.png", "右", share),
        ("a.png", "left", pytest.approx(1 - share)),
    ]


def rewrite(change):
    record = json.loads(ws.load_metadata("w")["wholestep.model"])
    text = change(record)
    ws.save("w", ws.load("w"), metadata={"wholestep.model": text if isinstance(text, str) else json.dumps(record)})


def test_names_stay_text(predict):
    label, file = "=1+[red]\x1b[2J", 'a,"b"\n[bold].png'
    rewrite(lambda record: record.update(classes=[label, ""]))
    shutil.copy("a.png", file)
    assert rows_of(predict("w --format json", file))[0][:2] == (file, label)
    assert predict("w", file).out.splitlines()[1].split()[:2] == [r'a,"b"\n[bold].png', r"=1+[red]\x1b[2J"]
    _, row = csv.reader(io.StringIO(predict("w --format csv", file).out))
    assert row[:2] == [r'a,"b"\n[bold].png', r"'=1+[red]\x1b[2J"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows always gets UTF-8")
@pytest.mark.parametrize("form", ["table", "csv"])
def test_a_name_that_the_terminal_lacks_is_escaped(predict, monkeypatch, form):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "latin-1", write_through=True))
    assert predict(f"w a.png --top 2 --format {form}").code == 0
    assert b"\\u53f3" in terminal.buffer.getvalue()


def test_readable_files_get_their_rows_and_the_others_are_named(predict):
    Path("bad.png").write_text("?")
    result = predict("w bad.png a.png absent.png --format csv")
    assert (result.code, result.out.splitlines()[1:]) == (1, ["a.png,left,0.880797"])
    assert "2 of 3 pictures cannot be read" in result.err and "bad.png" in result.err and "absent.png" in result.err


def test_many_files_keep_their_order_over_several_batches(predict):
    Image.fromarray(np.array([[0, 9]], np.uint8)).save("b.png")
    rows = rows_of(predict("w --format json", *["a.png", "a.png", "b.png"] * 167))
    assert [label for _, label, _ in rows] == ["left", "left", "右"] * 167


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda record: "[" * 10**5, "is damaged"),
        (lambda record: "[]", "is damaged"),
        (lambda record: record.update(version=2), "Upgrade wholestep"),
        (lambda record: record.update(kind="os.system"), "is none of cnn"),
        (lambda record: record.update(kind="resnet"), "is not a ResNet"),
        (lambda record: record.update(kind="gpt"), "sizes are not whole numbers"),
        (lambda record: record.update(classes=["a", 1]), "not a list of names"),
        (lambda record: record.update(classes=["a"] * 3), "would have the shape (3, 2)"),
        (lambda record: record.pop("preprocessing"), "lacks 'preprocessing'"),
        (lambda record: record["sizes"].update(shape=[1, True, 2]), "Its shape is not"),
        (lambda record: record["sizes"].update(shape=[1, 2, 1]), "Its pictures have the shape"),
        (lambda record: record["preprocessing"].update(std=[0]), "The std of the pixels"),
        (lambda record: record["preprocessing"].update(mean=[float("nan")]), "The mean of the pixels"),
        (lambda record: record["preprocessing"]["picture"].update(size=[10**9] * 2), "at most 2,048"),
        (lambda r: r["preprocessing"].update(picture=None) or r["sizes"].update(shape=[10**9] * 3), "is not a linear"),
    ],
)
def test_a_description_is_not_trusted(predict, change, message):
    rewrite(change)
    result = predict("w a.png")
    assert (result.code, result.out) == (1, "") and message in result.err


@pytest.mark.parametrize("stored", [lambda x: np.rint(x * 255).astype(np.uint8), lambda x: x * 16])
def test_a_model_from_arrays_sees_a_picture_as_it_saw_the_array(train, predict, digits, stored):
    (x, y), (x_test, y_test) = data.load(digits)
    np.savez("set.npz", x_train=stored(x), y_train=y + 1, x_test=stored(x_test), y_test=y_test + 1)
    train("linear --data set.npz --epochs 3 --scale 4 --lr 0.001 --no-track --save digits")
    Image.fromarray(np.rint(x_test[0, 0] * 255).astype(np.uint8)).convert("RGB").save("digit.png")
    model = ws.load("digits", like=images.Linear((1, 10, 10)))
    shares = np.asarray(ws.nn.softmax(model(stored(x_test[:1]) / np.float32(4))))
    expected = ("digit.png", str(shares.argmax() + 1), pytest.approx(shares.max(), abs=2e-6))
    assert rows_of(predict("digits digit.png --format json")) == [expected]


@pytest.mark.parametrize("kind, network", [("cnn", images.CNN), ("mlp", images.MLP)])
def test_a_file_without_a_description_is_told_what_to_pass(predict, kind, network):
    ws.save("old", model := network((3, 8, 12), 2))
    x = np.asarray(Image.open(write("b.png", size=(8, 12)))).transpose(2, 0, 1)[None] / np.float32(255)
    assert f"pass --model {kind}" in predict("old b.png").err
    assert "Pass --size" in predict(f"old b.png --model {kind}").err
    assert "gives 3 names" in predict(f"old b.png --model {kind} --classes a,b,c").err
    shares = np.asarray(ws.nn.softmax(model(x)))
    expected = ("b.png", "ab"[shares.argmax()], pytest.approx(shares.max(), abs=2e-6))
    assert rows_of(predict(f"old b.png --model {kind} --size 8x12 --classes a,b --format json")) == [expected]


def test_a_square_size_and_numbered_classes_are_assumed(predict):
    ws.save("old", ws.nn.replace(images.Linear(), "bias", ws.arange(10.0)))
    assert rows_of(predict("old a.png --model linear --format json"))[0][1] == "9"


def test_a_gpt_continues_a_prompt(predict):
    sizes = {"context": 4, "width": 4, "heads": 2, "depth": 1}
    ws.save("text", model := gpt.GPT("caf\u00e9 ", **sizes), metadata=Description("gpt", sizes).metadata())
    expected = gpt.generate(model, "caf\u00e9 a", 5, seed=42, device="interpreter")
    assert predict("text --length 5 cafe\u0301 a").out == f"caf\u00e9 a{expected}\n"
    assert rows_of(predict("text --length 5 --format json --prompt", "caf\u00e9 a")) == [("caf\u00e9 a", expected)]
    assert "no token for 'z'" in predict("text z").err
    assert "--prompt" in predict("text").err


@pytest.mark.slow
def test_a_trained_gpt_predicts_with_or_without_its_description(train, predict):
    Path("text.txt").write_text("to be, or not to be, " * 20)
    train("gpt --data text.txt --steps 1 --batch-size 1 --sample 0 --save text")
    ws.save("old", ws.load("text"))
    assert "pass --model gpt" in predict("old to").err
    assert len(predict("gpt:latest to --length 3").out) == 6
    assert predict("old to --length 3 --model gpt") == predict("text to --length 3")


@pytest.mark.parametrize(
    "line, message",
    [
        ("w", "Name some after it"),
        ("w a.png --classes a,b", "gives its own sizes and classes"),
        ("w empty", "holds no pictures"),
        ("a.png w", "not a safetensors file"),
        ("absent:latest a.png", "no artifact called 'absent'"),
        ("nnue a.png", "is a chess network"),
        ("moons a.png", "recipes.moons"),
    ],
)
def test_a_mistake_gets_one_message(predict, line, message):
    Path("empty").mkdir()
    for kind in ("nnue", "moons"):
        ws.save(kind, {}, metadata=Description(kind, {}).metadata())
    result = predict(line)
    assert (result.code, result.out) == (1, "") and message in result.err


def test_a_model_of_other_arrays_takes_no_pictures(train, predict):
    x, y = np.random.default_rng(0).normal(size=(4, 5)), [0, 1, 0, 1]
    np.savez("table.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    train("linear --data table.npz --epochs 1 --no-track --save table")
    assert "no picture file fits it" in predict("table a.png").err
