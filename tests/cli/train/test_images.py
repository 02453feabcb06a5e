import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import wholestep as ws
from tests.cli.train.commands import epochs_in
from tests.data.idx import NAMES, write_set
from wholestep import data, nn
from wholestep._cli.train import example
from wholestep.recipes import images


def test_linear_follows_full_batch_gradient_descent_in_numpy(train, digits):
    (x, y), (x_test, y_test) = data.load(digits)
    x, x_test = (np.c_[part.reshape(len(part), -1), np.ones(len(part))] for part in (x, x_test))
    weights, expected = np.zeros((x.shape[1], 10)), []
    for epoch in (1, 2, 3):
        shares = np.exp(x @ weights) / np.exp(x @ weights).sum(axis=1, keepdims=True)
        weights -= x.T @ (shares - np.eye(10)[y]) / len(x)
        accuracy = np.mean((x_test @ weights).argmax(axis=1) == y_test)
        expected.append((epoch, -np.log(shares[range(len(y)), y]).mean(), round(100 * accuracy, 2)))
    result = train("linear --epochs 3 --device CPU --save w.safetensors")
    assert (result.code, result.err) == (0, "")
    assert_allclose(epochs_in(result.out), expected, atol=1e-5)
    assert "   1 train loss:  2.30259 test acc: " in result.out
    assert not {"\x1b", "\r"} & set(result.out)
    saved = ws.load("w.safetensors")
    assert_allclose(np.c_[saved.pop("weight"), saved.pop("bias")], weights.T, atol=1e-6)
    assert not saved


def test_the_default_cnn_learns_the_sample(train):
    out = train("cnn --data sample --device cpu --epochs 1").out
    assert "data: sample" in out
    assert "train (10000, 1, 28, 28), test (2000, 1, 28, 28), 10 classes" in out
    assert "206,922 parameters, on cpu" in out
    assert "78 steps in" in out
    assert epochs_in(out)[0][2] > 60


@pytest.mark.parametrize(
    "model, shapes",
    [
        ("cnn", {"c1": (16, 3, 3, 3), "c2": (32, 16, 3, 3), "l1": (128, 32 * 1 * 2), "l2": (5, 128)}),
        ("mlp", {"ln1": (100, 3 * 7 * 9), "ln2": (5, 100)}),
    ],
)
def test_sizes_channels_and_classes_come_from_the_data(train, model, shapes):
    x, y = np.random.default_rng(0).integers(0, 256, (10, 7, 9, 3), np.uint8), np.arange(10) % 5
    np.savez("colour.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    assert "train (10, 3, 7, 9)" in train(f"{model} --data colour.npz --epochs 1 --save w").out
    expected = {f"{name}.weight": shape for name, shape in shapes.items()}
    expected |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    assert {name: tensor.shape for name, tensor in ws.load("w").items()} == expected


def test_weights_may_be_saved_beside_idx_files_but_not_over_one(train, tmp_path):
    write_set(tmp_path)
    labels = (tmp_path / NAMES[1]).read_bytes()
    assert "would replace a file of the data set" in train(f"linear --data . --epochs 1 --save {NAMES[1]}").err
    assert (tmp_path / NAMES[1]).read_bytes() == labels
    assert train("linear --data . --epochs 1 --save weights").code == 0


def test_the_short_last_batch_is_dropped_and_evaluation_has_its_interval(train):
    lines = train("mlp --batch-size 12 --epochs 2 --eval-every 4").out.splitlines()
    assert [line.split()[:2] for line in lines if line.startswith("step")] == [["step", "4"], ["step", "8"]]
    assert any(line.startswith("10 steps in") for line in lines)


def test_the_seed_and_the_rate_decide_the_run(train):
    def epochs(options):
        return epochs_in(train(f"mlp --batch-size 16 --epochs 1 --no-track {options}").out)

    assert epochs("") == epochs("--seed 42 --learning-rate 0.05")
    assert epochs("--seed 1") != epochs("") != epochs("--lr 0.1")


def test_loaded_weights_train_on_as_if_nothing_had_happened(train):
    train("linear --epochs 2 --save w")
    third = epochs_in(train("linear --epochs 3").out)[2]
    assert epochs_in(train("linear --epochs 1 --load w").out) == [(1, *third[1:])]


def test_the_mlp_starts_kaiming_normal_with_uniform_biases():
    layer = images.MLP().ln1
    assert np.std(np.asarray(layer.weight)) == pytest.approx(math.sqrt(2 / 784), rel=0.02)
    assert np.abs(layer.weight).max() > 3 * math.sqrt(2 / 784)
    assert 0.9 / 28 < np.abs(layer.bias).max() <= 1 / 28


def test_a_saved_cnn_gives_pytorch_the_same_logits_and_the_reverse(train, torch, digits):
    from safetensors.torch import load_file, save_file

    def their_logits(x):
        for conv in (theirs.c1, theirs.c2):
            x = torch.nn.functional.max_pool2d(conv(x).relu(), 2)
        return theirs.l2(theirs.l1(x.flatten(1)).relu()).detach().numpy()

    layers = {"c1": torch.nn.Conv2d(1, 16, 3, padding=1), "c2": torch.nn.Conv2d(16, 32, 3, padding=1)}
    theirs = torch.nn.ModuleDict({**layers, "l1": torch.nn.Linear(128, 128), "l2": torch.nn.Linear(128, 10)})
    (x, y), _ = data.load(digits)
    save_file(theirs.state_dict(), "theirs")
    loss = float(nn.cross_entropy(their_logits(torch.tensor(x)), y))
    assert epochs_in(train("cnn --epochs 1 --load theirs --lr 1 --save ours").out)[0][1] == pytest.approx(
        loss, abs=1e-5
    )
    theirs.load_state_dict(load_file("ours"))
    assert_allclose(ws.load("ours", like=images.CNN((1, 10, 10)))(x), their_logits(torch.tensor(x)), atol=1e-5)


@pytest.mark.parametrize(
    "line, message",
    [
        ("cnn --data absent", "no data set, file or folder called 'absent'"),
        ("cnn --data cut.npz", "cut.npz is cut short"),
        ("cnn --data mismatched.npz", "has 4 images, but y_train in mismatched.npz has 3 labels"),
        ("cnn --data narrow.npz", "images of 4 x 4 or more, got 1 x 3"),
        ("cnn --data ids.npz", "Every label in ids.npz is 2000000000"),
        ("cnn --data zeros.npz", "Every label in zeros.npz is 0"),
        ("cnn --device tpu", "no device 'tpu'"),
        ("cnn --lr inf", "learning rate that is finite"),
        ("cnn --save absent/w", "there is no folder"),
        ("cnn --save .", "needs the name of a file"),
        ("cnn --save cut.npz/w", "Cannot write --save"),
        ("cnn --data zeros.npz --save zeros.npz", "would replace a file of the data set"),
        ("cnn --load absent", "no such file"),
        ("cnn --load cut.npz", "not a safetensors file"),
        ("cnn --load absent:latest", "no artifact called 'absent'"),
        ("cnn --load linear.safetensors", "c1.weight: expected"),
        ("cnn --checkpoint-every 5", "Pass --checkpoint-dir"),
        ("cnn --checkpoint-dir cut.npz", "it is a file"),
    ],
)
def test_bad_input_gets_one_message_before_anything_starts(train, digits, tmp_path, line, message):
    (tmp_path / "cut.npz").write_bytes(digits.read_bytes()[:-100])
    for name, shape, y in [
        ("mismatched", (4, 4, 4), [0] * 3),
        ("narrow", (1, 3), [1]),
        ("zeros", (1, 4, 4), [0]),
        ("ids", (1, 4, 4), [2 * 10**9]),
    ]:
        np.savez(name, x_train=np.ones(shape), y_train=y, x_test=np.ones(shape), y_test=y)
    ws.save("linear.safetensors", images.Linear())
    result = train(line)
    assert (result.code, result.out, ws.track.runs()) == (1, "", [])
    assert result.err.startswith("error: ")
    assert message in result.err


@pytest.mark.parametrize(
    "option",
    ["--epochs 0", "--batch-size x", "--lr -1", "--seed -1", f"--seed {2**64}", "--eval-every -1", "--epoch 1"],
)
def test_a_bad_flag_is_named(train, option):
    result = train(f"cnn {option}")
    assert (result.code, result.out) == (2, "")
    assert option.split()[0].lstrip("-") in result.err


@pytest.mark.parametrize(
    "options, message",
    [("--lr 1e30", "The loss is"), ("--lr 1e39 --epochs 1", "Training left NaN")],
    ids=["in the loss", "in the last update"],
)
def test_an_overflow_ends_in_a_message_and_a_failed_run(train, options, message):
    result = train(f"mlp {options} --save w")
    assert result.code == 1
    assert result.err.startswith(f"error: {message}")
    assert (ws.track.get_run("latest").status, os.listdir()) == ("failed", [])


@pytest.mark.parametrize("model", ["cnn", "mlp", "linear"])
def test_each_model_offers_its_step_to_explain(model):
    step, (state, x, y) = example(model, "interpreter")
    state, loss = step(state, x[:4], y[:4])
    assert int(state.step) == 1
    assert float(loss) == pytest.approx(math.log(10), rel=0.3)


@pytest.mark.parametrize("line", ["--help", "train cnn --help", "runs"])
def test_help_and_runs_load_no_compiler(line):
    command = [sys.executable, "-X", "importtime", "-m", "wholestep", *line.split()]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "wholestep._cli.train" in imports
    assert not [name for name in ("llvmlite", "wholestep._graph", "wholestep._compiler", "textual") if name in imports]


def stored_as(digits, path, pixels=lambda x: x, labels=lambda y: y):
    (x, y), (x_test, y_test) = data.load(digits)
    np.savez(path, x_train=pixels(x), y_train=labels(y), x_test=pixels(x_test), y_test=labels(y_test))
    return path


def test_another_scale_and_other_labels_train_alike_and_are_reported(train, digits):
    plain = train("linear --epochs 2 --no-track").out
    other = stored_as(digits, "other.npz", lambda x: np.rint(x * 65535).astype(np.uint16), lambda y: y + 1)
    out = train(f"linear --epochs 2 --no-track --data {other}").out
    assert epochs_in(out) == epochs_in(plain)
    assert "train (64, 1, 10, 10), test (21, 1, 10, 10), 10 classes" in out
    assert "scale 1/65535, giving 0 to 1; labels: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10 as classes 0 to 9" in out


def test_the_layout_is_asked_for_and_the_reading_belongs_to_the_checkpoint(train, digits):
    bands = stored_as(digits, "bands.npz", lambda x: np.repeat(x[:, 0, ..., None], 13, axis=-1))
    line = f"linear --epochs 1 --no-track --checkpoint-dir ckpt --data {bands}"
    assert "--channels last" in train(line).err
    assert "train (64, 13, 10, 10)" in train(f"{line} --channels last").out
    assert "--scale was not given, and is now 2.0" in train(f"{line} --channels last --scale 2").err


def test_a_version_1_folder_resumes_with_the_images_as_it_read_them(train):
    """The fixture is one epoch of this command, which took the labels for 3 classes and divided the pixels by 255."""
    shutil.copytree(Path(__file__).with_name("command_v1"), "ckpt")
    x = (np.arange(4 * 192).reshape(4, 192) % 7 < np.arange(1, 5)[:, None]).astype(np.uint8)
    np.savez("set.npz", x_train=x, y_train=[1, 1, 2, 2], x_test=x, y_test=[1, 1, 2, 2])
    line = "linear --data set.npz --no-track --epochs"
    unbroken = epochs_in(train(f"{line} 3 --scale 255 --classes 3").out)
    for epoch in (2, 3):
        assert epochs_in(train(f"{line} {epoch} --checkpoint-dir ckpt").out) == [unbroken[epoch - 1]]
