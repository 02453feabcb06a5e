import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import wholestep as ws
from wholestep._cli.saved.description import Description, Preprocessing
from wholestep.data import PictureFormat
from wholestep.recipes import gpt
from wholestep.recipes.resnet import ResNet

FIXTURE = Path(__file__).with_name("described_v1.safetensors")  # see test_predict.py
SHARE = 1 / (1 + np.exp(-2))

PROGRAM = """
#include <stdio.h>
#include "pets.h"
#include "pets_labels.h"

int main(void) {
    static char scratch[PETS_SCRATCH_BYTES + 1];
    const uint8_t pixels[] = {150, 50};
    float shares[PETS_LABEL_COUNT];
    int status = pets(pixels, shares, scratch);
    printf("%f|%s|%s", shares[0], pets_labels[0], pets_labels[1]);
    return status;
}
"""


@pytest.fixture
def run_onnx(optional_import):
    optional_import("onnx")
    runtime = optional_import("onnxruntime")

    def run(path, **inputs):
        session = runtime.InferenceSession(path)
        return session.run(None, inputs)[0], session.get_modelmeta().custom_metadata_map

    return run


def test_onnx_takes_pixels_and_tells_the_labels_and_the_preprocessing(command, run_onnx):
    for _ in range(2):  # The second replaces the first.
        out = command("export --onnx m.onnx", FIXTURE).out
    shares, metadata = run_onnx("m.onnx", images=np.array([[[[150, 50]]], [[[7, 7]]], [[[50, 150]]]], np.uint8))
    assert_allclose(shares[:, 0], [SHARE, 0.5, 1 - SHARE], atol=1e-6)
    assert json.loads(metadata["labels"]) == ["left", "右"]
    assert "uint8" in metadata["input"] and "take the middle 1 x 2" in metadata["input"] and metadata["input"] in out


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_c_program_gets_the_probabilities_and_the_labels_as_they_are(command):
    labels = ['"*/ \\??/\n%s', "猫1"]
    record = json.loads(ws.load_metadata(FIXTURE)["wholestep.model"]) | {"classes": labels}
    ws.save("pets.safetensors", ws.load(FIXTURE), metadata={"wholestep.model": json.dumps(record)})
    result = command("export pets.safetensors --c out")
    assert result.code == 0 and "N is 1 in the C function" in result.out
    Path("out/main.c").write_text(PROGRAM)
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "main.c", "pets.o", "-lm"], cwd="out", check=True)
    assert subprocess.check_output("out/a.out").decode().split("|") == [f"{SHARE:f}", *labels]
    assert "grey pixels from 0 to 255" in Path("out/pets.h").read_text()


@pytest.mark.parametrize("own", ["model.h", "model_labels.h"])
def test_an_export_replaces_only_its_own_headers(command, own):
    shutil.copy(FIXTURE, "class.safetensors")  # C reserves this name.
    Path(own).write_text("int mine;")
    result = command("export class.safetensors --c .")
    assert result.code == 1 and f"{own} was not written by an export" in result.err
    assert (Path(own).read_text(), Path("model.o").exists()) == ("int mine;", False)
    Path(own).unlink()
    assert [command("export class.safetensors --c .").code for _ in range(2)] == [0, 0]


@pytest.mark.slow
def test_a_resnet_and_a_gpt_agree_with_onnxruntime(command, run_onnx):
    steps = Preprocessing(PictureFormat((20, 24)), (100, 110, 120), (50, 60, 70))
    description = Description(
        "resnet", {"architecture": "resnet10", "width": 2, "shape": [3, 20, 24]}, ("a", "b"), steps
    )
    ws.save("resnet", model := ResNet("resnet10", classes=2, width=2), metadata=description.metadata())
    x = np.random.default_rng(0).integers(0, 256, (3, 3, 20, 24), np.uint8)
    assert command("export resnet --onnx r.onnx").code == 0
    scaled = (x - np.reshape(steps.mean, (3, 1, 1))) / np.reshape(steps.std, (3, 1, 1))
    assert_allclose(run_onnx("r.onnx", images=x)[0], ws.nn.softmax(model(scaled)), atol=1e-5)

    sizes = {"context": 4, "width": 4, "heads": 2, "depth": 1}
    ws.save("gpt", model := gpt.GPT("abc", **sizes), metadata=Description("gpt", sizes).metadata())
    assert command("export gpt --onnx g.onnx").code == 0
    logits, metadata = run_onnx("g.onnx", tokens=(tokens := model.encode("abcacbba").reshape(2, 4)))
    assert_allclose(logits, model(tokens), atol=1e-5)
    assert json.loads(metadata["labels"]) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "line, message",
    [
        ("w", "Say what to write"),
        ("w --onnx w", "would replace a file that is not ONNX"),
        ("w --onnx absent/m.onnx", "there is no folder"),
        ("w --onnx m.onnx --name f", "are for --c"),
        ("w --c out --name ../f", "../f"),
        ("old --c out", "pass --model linear"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(command, line, message):
    shutil.copy(FIXTURE, "w")
    ws.save("old", ws.load("w"))
    result = command(f"export {line}")
    assert (result.code, result.out) == (1, "") and message in result.err
    assert (sorted(os.listdir()), Path("w").read_bytes()) == (["old", "w"], FIXTURE.read_bytes())
