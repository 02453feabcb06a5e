import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import wholestep as ws
from wholestep.recipes import resnet


def assert_same_logits(torch, theirs, ours, side):
    x = np.random.default_rng(0).normal(size=(2, 3, side, side + 3)).astype(np.float32)
    expected = theirs.eval()(torch.tensor(x)).detach().numpy()
    assert expected.std() > 0.1
    assert_allclose(ws.jit(lambda model, x: model(x), device="cpu")(ours, x), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def timm(torch, optional_import):
    optional_import("huggingface_hub")
    return optional_import("benchmarks.real_models").import_timm()


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(resnet.ARCHITECTURES.keys() - {"resnet10"}))
def test_timms_architectures_are_recognised_by_their_tensors(torch, timm, name):
    with torch.device("meta"):
        tensors = timm.create_model(name).state_dict()
    assert resnet.sizes_of(tensors) == {"architecture": name, "channels": 3, "width": 64}


@pytest.mark.slow
def test_grouped_bottlenecks_give_timms_logits(torch, timm, monkeypatch):
    monkeypatch.setitem(
        resnet.ARCHITECTURES, "small", resnet.ARCHITECTURES["resnext50_32x4d"]._replace(blocks=(2, 1, 1, 1))
    )
    torch.manual_seed(0)
    theirs = timm.create_model("resnext50_32x4d", layers=(2, 1, 1, 1), num_classes=20, zero_init_last=False)
    for _ in range(30):  # The running statistics must settle, or the logits are too small to tell much.
        theirs(torch.randn(4, 3, 32, 32))
    ours = ws.load({k: v.numpy() for k, v in theirs.state_dict().items()}, like=resnet.ResNet("small", classes=20))
    assert_same_logits(torch, theirs, ours, 32)


@pytest.mark.slow
def test_the_published_resnet18_gives_timms_logits_and_preprocessing(torch, timm):
    from wholestep._cli.saved import pretrained

    try:
        weights = pretrained.fetch_weights("timm/resnet18.a1_in1k")
    except ws.StorageError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    theirs = timm.create_model("resnet18.a1_in1k", checkpoint_path=weights.path)
    assert_same_logits(torch, theirs, ws.load(weights.path, like=resnet.ResNet()), 224)
    steps, config = (
        pretrained.published_preprocessing(weights, resnet.sizes_of(weights.tensors), None),
        theirs.pretrained_cfg,
    )
    assert (steps.picture.shape, steps.picture.crop) == (config["input_size"], config["crop_pct"])
    assert_allclose([steps.mean, steps.std], 255 * np.array([config["mean"], config["std"]]))


def test_other_networks_are_refused():
    with pytest.raises(ws.ArgumentError, match="Choose one of"):
        resnet.ResNet("resnet19")
    with pytest.raises(ws.FormatError, match="not the tensors"):
        resnet.sizes_of({"conv1.weight": np.zeros((64, 3, 7, 7))})
