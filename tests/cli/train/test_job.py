"""The options that every model has: tracking, artifacts and checkpoints."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.cli.train.commands import epochs_in, write_digits
from tests.train.problems import number_state
from wholestep import track
from wholestep._cli.train.job import running
from wholestep._cli.train.options import Options

MLP = "mlp --batch-size 16 --checkpoint-dir ckpt"


def test_a_command_is_a_tracked_run(train):
    out = train("mlp --batch-size 16 --epochs 2 --name first --tag a --tag b --save w").out
    (run,) = track.runs()
    assert f"run: {run.id}" in out
    assert (run.experiment, run.name, run.tags, run.status) == ("mlp", "first", ["a", "b"], "finished")
    expected = {"epochs": 2, "batch_size": 16, "lr": 0.05, "seed": 42, "device": "interpreter", "parameters": 11_110}
    assert expected.items() <= run.params.items()
    assert_array_equal(run.history("train/loss").steps, range(1, 9))
    epochs, losses, percents = zip(*epochs_in(out), strict=True)
    assert_array_equal(run.history("epoch").values, epochs)
    assert_allclose(run.history("train/loss_avg").values, losses, atol=1e-5)
    assert_allclose(100 * run.history("val/accuracy").values, percents, atol=0.01)
    assert run.summary["perf/step_ms"] * run.summary["perf/images_per_sec"] == pytest.approx(16_000)
    assert f"{percents[-1]:.2f}%" in run.notes[-1]
    artifact = track.get_artifact("mlp:latest")
    assert (artifact.made_by, artifact.file().read_bytes()) == ([run.id], Path("w").read_bytes())


def test_no_track_records_nothing(train):
    assert "run:" not in train("linear --epochs 1 --no-track").out
    assert os.listdir(os.environ["WHOLESTEP_HOME"]) == os.listdir() == []


def test_load_takes_an_artifact_by_its_name_or_its_runs(train):
    unbroken = epochs_in(train("linear --epochs 4 --no-track").out)
    train("linear --epochs 1 --name first")
    train("linear --epochs 3")
    for ref, epoch in (("linear:latest", 4), ("linear:v1", 2), ("first:latest", 2)):
        assert epochs_in(train(f"linear --epochs 1 --load {ref}").out)[0][1:] == unbroken[epoch - 1][1:]
    assert len(track.get_artifact("linear:v1").used_by) == 2


def test_the_same_command_resumes_says_so_and_continues_the_run(train):
    unbroken = train("mlp --batch-size 16 --epochs 3 --no-track --save unbroken").out
    assert "resuming" not in train(f"{MLP} --epochs 2").out
    out = train(f"{MLP} --epochs 3 --tag longer --save resumed").out
    assert "resuming from step 8" in out
    assert "note:" not in out
    assert epochs_in(out) == epochs_in(unbroken)[2:]
    (run,) = track.runs()
    assert (run.tags, run.params["epochs"], len(run.history("train/loss").steps)) == (["longer"], 3, 12)

    out = train(f"{MLP} --epochs 3 --save again").out
    assert "already complete" in out
    assert not epochs_in(out)
    assert Path("unbroken").read_bytes() == Path("resumed").read_bytes() == Path("again").read_bytes()


def test_checkpoints_come_at_their_interval_and_the_last_three_stay(train):
    train(f"{MLP} --epochs 4 --checkpoint-every 3")
    assert ws.Checkpoints("ckpt").steps() == [12, 15, 16]


def test_every_contradiction_is_listed_and_nothing_changes(train):
    train(f"{MLP} --epochs 2")
    result = train(f"{MLP} --epochs 1 --lr 0.1 --seed 1 --batch-size 8 --data", write_digits("other.npz", train=80))
    assert (result.code, result.out) == (1, "")
    faults = [line.split()[0] for line in result.err.splitlines()[1:-1]]
    assert faults == ["--data", "--batch-size", "--lr", "--seed", "--epochs"]
    assert "--lr was 0.05, and is now 0.1" in result.err
    assert "the model was mlp, and is now linear" in train("linear --checkpoint-dir ckpt").err
    assert "--load was not given" in train(f"{MLP} --load mlp:latest").err
    assert (ws.Checkpoints("ckpt").steps(), [run.status for run in track.runs()]) == ([4, 8], ["finished"])


def test_data_is_known_by_its_contents(train, digits):
    train(f"{MLP} --epochs 1")
    assert "resuming" in train(f"{MLP} --epochs 2 --data", shutil.copy(digits, "moved.npz")).out
    assert "its contents have changed" in train(f"{MLP} --data", write_digits("moved.npz", train=65)).err


def test_resuming_needs_neither_the_run_nor_the_weights_that_it_started_from(train):
    train("mlp --epochs 1 --no-track --save start")
    train(f"{MLP} --epochs 1 --load start")
    os.unlink("start")
    track.delete_run("latest")
    result = train(f"{MLP} --epochs 2 --load start")
    assert (result.code, [epoch for epoch, *_ in epochs_in(result.out)]) == (0, [2])
    assert "is missing" in result.out


def test_a_damaged_checkpoint_gets_one_plain_warning(train):
    train(f"{MLP} --epochs 2")
    os.truncate("ckpt/step-000000008/model.safetensors", 10)
    with pytest.warns(UserWarning, match="Using step 4") as caught:
        assert "resuming from step 4" in train(f"{MLP} --epochs 2").out
    assert len(caught) == 1


def test_a_scripts_checkpoints_are_left_alone(train):
    ws.Checkpoints("ckpt").save(number_state())
    assert "not from `wholestep train`" in train(MLP).err


def test_a_new_length_gets_a_notice_where_it_changes_the_schedule(tmp_path, capsys):
    options = Options(device="interpreter", checkpoint_dir=tmp_path, track=False)
    for steps in (10, 10, 20):
        with running("toy", options, parallel=True) as job:
            job.start({}, header="", settings={"files": [Path("a")]}, length=("steps", steps), rate_follows_length=True)
            job.checkpoints.save(number_state(10), metadata=job.metadata)
        assert ("note: --steps was 10 and is now 20" in capsys.readouterr().out) == (steps == 20)


def test_the_weights_may_go_into_a_checkpoint_folder_that_is_not_there_yet(train):
    assert train(f"{MLP} --epochs 1 --no-track --save ckpt/final.safetensors").code == 0
    assert "ln1.weight" in ws.load("ckpt/final.safetensors")


def test_a_full_temporary_folder_costs_only_the_artifact(train, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="not stored as an artifact"):
        code, out, _ = train("linear --epochs 1 --save w --name", "a\x1b[2Jb")
    assert code == 0 and "\x1b" not in out
    assert [run.status for run in track.runs()] == ["finished"]
    assert set(ws.load("w")) == {"weight", "bias"}


def test_save_replaces_weights_and_nothing_else(train):
    train(f"{MLP} --epochs 1 --save w")
    Path("notes.txt").write_text("Mine.\n")
    shutil.copytree("ckpt/step-000000004", "kept")
    os.symlink("ckpt/step-000000004/model.safetensors", "link")
    shutil.copy("w", "shard")
    Path("w.json").write_text(json.dumps({"weight_map": {"ln1.bias": "shard"}}))
    for path, lost in [
        ("notes.txt", "a file that is not safetensors"),
        ("ckpt/step-000000004/model.safetensors", "a file of a checkpoint"),
        ("kept/optimizer.safetensors", "a file of a checkpoint"),
        ("link", "a file of a checkpoint"),
        ("shard", "a shard of w.json"),
        (track.get_artifact("mlp:latest").file(), "an artifact"),
    ]:
        before = Path(path).read_bytes()
        result = train("mlp --epochs 1 --load w.json --save", path)
        assert (result.code, result.out, Path(path).read_bytes()) == (1, "", before)
        assert f"would replace {lost}" in result.err
    assert train("mlp --epochs 1 --no-track --load w --save w").code == 0
    assert Path("w").read_bytes() != Path("shard").read_bytes()
