import json
import math
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.train.problems import Net, bits, busy_state, number_state, numbers, points, quiet, shuffled
from wholestep.train import _folder

FORMAT_V1 = Path(__file__).with_name("format_v1")
BIAS_IN_FIXTURE = [0.0033904014, -0.12942198, 0.062858835, -0.013041299]
LOSSES_IN_FIXTURE = [1.51807, 1.26831]


def filled(folder, steps, **options):
    checkpoints = ws.Checkpoints(folder, **options)
    for step in steps:
        checkpoints.save(number_state(step, float(step)))
    return checkpoints


def loaded(checkpoints, which="latest"):
    state = checkpoints.load(which, like=number_state())
    assert float(state.model["w"]) == int(state.step)
    return int(state.step)


def test_a_state_comes_back_whole_from_files_that_other_tools_read(tmp_path):
    from safetensors.numpy import load_file

    state, _ = quiet().step(busy_state().replace(extra=(ws.arange(3), 2.5)), *points())
    checkpoints = ws.Checkpoints(tmp_path)
    checkpoints.save(state, tags=["a"], metrics={"loss": ws.asarray(0.5)}, metadata={"sizes": (1, 2), "top": math.inf})
    assert bits(checkpoints.load(like=busy_state().replace(extra=(ws.zeros(3, dtype=ws.int32), 0.0)))) == bits(state)

    info = checkpoints.info()
    assert (info.step, info.tags, info.metrics) == (1, ("a",), {"loss": 0.5})
    assert info.metadata == {"sizes": (1, 2), "top": math.inf}
    assert_array_equal(load_file(info.path / "model.safetensors")["first.weight"], state.model.first.weight)
    manifest = json.loads((info.path / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert {"version", "step", "time", "tags", "metadata"} <= set(manifest)
    assert set(manifest["files"]) == {"model.safetensors", "optimizer.safetensors", "state.safetensors"}


def test_weights_load_alone(tmp_path):
    state, _ = quiet().step(busy_state(), *points())
    (checkpoints := ws.Checkpoints(tmp_path)).save(state)
    assert bits(checkpoints.load_weights(like=Net(dropout=0.25, norm=True))) == bits(state.model)
    assert bits(checkpoints.load_weights(1)) == bits(state.model)
    assert bits(ws.load(checkpoints.info().path / "model.safetensors")) == bits(state.model)


def test_checkpoints_are_found_by_step_tag_and_latest_and_deleted(tmp_path):
    checkpoints = filled(tmp_path, [100, 2, 30])
    checkpoints.save(number_state(2, 2.0), tags="warm")
    assert checkpoints.steps() == [info.step for info in checkpoints.list()] == [2, 30, 100]
    assert [loaded(checkpoints, which) for which in ("latest", 30, "warm")] == [100, 30, 2]
    with pytest.raises(ws.NotFoundError, match=r"no checkpoint of step 5 .* 2 \(warm\), 30, 100"):
        checkpoints.load(5, like=number_state())
    checkpoints.delete("warm")
    checkpoints.delete(100)
    assert checkpoints.steps() == [30]


def test_reading_creates_nothing(tmp_path):
    checkpoints = ws.Checkpoints(tmp_path / "absent")
    assert checkpoints.steps() == []
    with pytest.raises(ws.NotFoundError, match="no checkpoint in"):
        checkpoints.load(like=number_state())
    assert not list(tmp_path.iterdir())


def test_saving_a_step_again_replaces_it_and_keeps_its_tags(tmp_path):
    checkpoints = ws.Checkpoints(tmp_path)
    checkpoints.save(number_state(3, 1.0), tags="first", metrics={"loss": 1})
    checkpoints.save(number_state(3, 3.0), tags="second")
    assert (loaded(checkpoints), checkpoints.info().metrics) == (3, {})  # the score was that of other weights
    assert [(info.path.name, info.tags) for info in checkpoints.list()] == [("step-000000003", ("first", "second"))]


def test_retention_keeps_the_last_every_kth_the_best_and_the_tagged(tmp_path):
    checkpoints = ws.Checkpoints(tmp_path, keep_last=2, keep_every=5, keep_best=2, best_by="score", mode="max")
    for step, score in enumerate([1, 9, 2, 3, 4, 5, 8, 0, 0, 0, 0, 0, 0], 1):
        checkpoints.save(number_state(step, float(step)), metrics={"score": score}, tags=["x"] * (step == 4))
    assert checkpoints.steps() == [2, 4, 5, 7, 10, 12, 13]
    assert loaded(checkpoints, "best") == 2


def test_nan_is_never_the_best(tmp_path):
    checkpoints = ws.Checkpoints(tmp_path, best_by="loss")
    for step, score in enumerate([math.nan, 0.5, 0.4], 1):
        checkpoints.save(number_state(step, float(step)), metrics={"loss": score})
    assert loaded(checkpoints, "best") == 3
    checkpoints.save(number_state(4, 4.0), metrics={"loss": math.nan})
    assert loaded(checkpoints, "best") == 3


def flip(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["manifest.json", "model.safetensors", "optimizer.safetensors", "state.safetensors"])
@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:20])])
def test_a_damaged_latest_warns_and_gives_way_to_the_one_before(tmp_path, name, damage):
    filled(tmp_path, [1, 2])
    damage(tmp_path / "step-000000002" / name)
    with pytest.warns(UserWarning, match=f"step-000000002 is damaged: {name}.*Using step 1"):
        assert loaded(ws.Checkpoints(tmp_path)) == 1
    with pytest.raises(ws.FormatError, match="damaged"):
        loaded(ws.Checkpoints(tmp_path), 2)


def test_a_damaged_checkpoint_does_not_push_out_a_whole_one(tmp_path):
    filled(tmp_path, [1, 2])
    flip(tmp_path / "step-000000002" / "model.safetensors")
    assert 1 in filled(tmp_path, [3], keep_last=2).steps()


def test_files_that_are_not_ours_are_never_deleted(tmp_path):
    filled(tmp_path, [1, 2])
    theirs = [tmp_path / name for name in ("notes.txt", "step-000000001/plot.png", "step-000000000/x", "step-7/y")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    checkpoints = filled(tmp_path, [3], keep_last=1)
    assert checkpoints.steps() == [3]
    checkpoints.delete(3)
    assert [path.read_text() for path in theirs] == ["mine"] * 4


def test_a_second_writer_is_refused_until_the_first_closes(tmp_path):
    code = """if True:
        import sys, wholestep as ws
        with ws.Checkpoints(sys.argv[1]) as checkpoints:
            checkpoints.save(ws.TrainState({"w": ws.asarray(1.0)}, ws.optim.sgd(1.0), step=1))
            input("saved\\n")
        input("closed\\n")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as other:
        assert other.stdout.readline() == "saved\n"
        assert loaded(ws.Checkpoints(tmp_path)) == 1
        with pytest.raises(ws.StorageError, match=f"being written by process {other.pid}"):
            filled(tmp_path, [2])
        print(file=other.stdin, flush=True)
        assert other.stdout.readline() == "closed\n"
        assert filled(tmp_path, [2]).steps() == [1, 2]
        other.communicate("\n")


def test_format_1_still_opens_and_resumes(tmp_path):
    """The fixture is `busy_state()` after 8 steps of this fit. It must never be written again."""
    checkpoints = ws.Checkpoints(shutil.copytree(FORMAT_V1, tmp_path / "copy"))
    info, state = checkpoints.info(), checkpoints.load(like=busy_state())
    assert (info.step, info.metadata, int(state.model.norm.num_batches_tracked)) == (8, {"fixture": 1}, 8)
    assert_array_equal(state.model.last.bias, np.float32(BIAS_IN_FIXTURE))
    resumed, history = quiet(checkpoints=checkpoints).fit(busy_state(), shuffled(), epochs=2)
    assert int(resumed.step) == 12
    assert [row["train/loss"] for row in history] == pytest.approx(LOSSES_IN_FIXTURE, rel=1e-3)


def test_a_later_format_asks_for_an_upgrade_and_is_not_taken_for_damage(tmp_path):
    manifest = filled(tmp_path, [1, 2]).info().path / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 99}))
    with pytest.raises(ws.FormatError, match=r"format version 99.*Upgrade"):
        loaded(ws.Checkpoints(tmp_path))


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda c: c.save(Net()), "needs a TrainState"),
        (lambda c: c.save(number_state(), tags="latest"), "A tag is"),
        (lambda c: c.save(number_state(), metrics={"matrix": np.eye(2)}), "not one number"),
        (lambda c: c.save(number_state(), metadata={"f": print}), r"\['f'\] is a builtin"),
        (lambda c: c.load(like=Net()), "use load_weights"),
        (lambda c: c.load("best", like=number_state()), "best_by"),
        (lambda c: c.load("absent", like=number_state()), "tagged 'absent'"),
        (lambda c: c.load(like=busy_state()), "does not fit"),
        (lambda c: ws.Checkpoints(c.directory, keep_last=0), "1 or more"),
        (lambda c: ws.Checkpoints(c.directory, keep_best=1), "name of a metric"),
        (lambda c: filled(c.info().path / "manifest.json", [1]), "it is a file"),
    ],
)
def test_mistakes_are_explained_and_lose_nothing(tmp_path, mistake, message):
    checkpoints = filled(tmp_path, [1], keep_last=1)
    with pytest.raises(ws.Error, match=message):
        mistake(checkpoints)
    assert (checkpoints.steps(), loaded(checkpoints)) == ([1], 1)


def fit_of_format_2(folder, rate=0.1, **length):
    checkpoints = folder and ws.Checkpoints(folder, keep_last=1, best_by="val/loss")
    state = ws.TrainState.create({"w": ws.asarray(0.0)}, ws.optim.sgd(ws.optim.linear_schedule(rate, 0, 20)))
    trainer = quiet(lambda model, x: (model["w"] - x.mean()) ** 2, checkpoints=checkpoints, metadata={"fixture": 2})
    return trainer.fit(state, numbers(1, 2, 3), validation=numbers(1), **length)[0]


def test_format_2_still_opens_resumes_and_knows_its_experiment(tmp_path):
    """The fixture is this fit after 8 steps. It must never be written again."""
    folder = shutil.copytree(FORMAT_V1.with_name("format_v2"), tmp_path / "copy")
    with pytest.raises(ws.ArgumentError, match=r"peaked at 0\.1, and now peaks at 0\.2\nUse"):
        fit_of_format_2(folder, 0.2, epochs=4)
    with warnings.catch_warnings(action="error"):
        resumed = fit_of_format_2(folder, epochs=4)
    assert float(resumed.model["w"]) == pytest.approx(float(fit_of_format_2(None, epochs=4).model["w"]))
    assert filled(folder, [13], keep_last=1).steps() == [3, 13]


def test_the_best_of_a_format_1_folder_outlives_a_writer_that_names_no_metric(tmp_path):
    for step, loss in enumerate([0.9, 0.2, 0.5], 1):
        details = {"tags": [], "metrics": {"loss": loss}, "metadata": {}}  # and no retention
        _folder.write(tmp_path, step, _folder.Contents(number_state(step, float(step)).to_snapshot(), None), details)
    assert filled(tmp_path, [2, 4, 5], keep_last=1).steps() == [2, 5]
