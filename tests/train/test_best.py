"""The best checkpoint, and what protects a folder's checkpoints from a later writer."""

import math
import subprocess
import sys

import pytest

import wholestep as ws
from tests.base.clusters import NO_LOCKS
from tests.train.problems import At, Recorder, echo_loss, number_state, numbers, quiet
from wholestep.train import Callback, EarlyStopping


def scored(folder, name, scores, first=1, **options):
    checkpoints = ws.Checkpoints(folder, **options)
    for step, score in enumerate(scores, first):
        checkpoints.save(number_state(step, float(step)), metrics={name: score})
    return checkpoints


def distance(model, x):
    """SGD raises the weight by 1 at each step towards 9, so against a validation batch of k, step k is the best."""
    return ws.abs(model["w"] - x.mean())


@pytest.mark.parametrize(
    "name, mode, best",
    [
        ("val/accuracy", None, 2),
        ("val_F1", None, 2),
        ("val/loss", None, 1),
        ("val/accuracy", "min", 1),
        ("x", "max", 2),
    ],
)
def test_the_direction_comes_from_the_mode_or_else_the_name(tmp_path, name, mode, best):
    checkpoints = scored(tmp_path, name, [0.1, 0.9, 0.5], keep_last=1, best_by=name, mode=mode)
    assert (checkpoints.info("best").step, checkpoints.steps()) == (best, [best, 3])


def test_a_name_that_shows_no_direction_needs_a_mode(tmp_path):
    with pytest.raises(ws.ArgumentError, match=r"'val/score'.*mode=\"min\""):
        ws.Checkpoints(tmp_path, best_by="val/score")


class Scores(Callback):
    def __init__(self, name, scores):
        self.name, self.scores = name, scores

    def on_epoch_end(self, loop):
        if (score := self.scores[loop.epoch - 1]) is not None:
            loop.results[self.name] = score


def test_early_stopping_waits_while_an_accuracy_rises():
    callbacks = [Scores("accuracy", [1, 2, 3, 2, 2, 2]), EarlyStopping("accuracy", patience=1)]
    assert len(quiet(echo_loss, callbacks=callbacks).fit(number_state(), numbers(0), epochs=6)[1]) == 4


@pytest.mark.parametrize("eval_every, step", [(None, 3), (2, 2)])
@pytest.mark.parametrize("name, callbacks", [("val_loss", [Recorder()]), ("loss", [Recorder()]), ("val/accuracy", [])])
def test_a_metric_that_is_absent_is_refused_at_the_first_score_and_loses_no_step(
    tmp_path, name, callbacks, eval_every, step
):
    def fit(best_by):
        trainer = quiet(
            distance, checkpoints=ws.Checkpoints(tmp_path, keep_last=1, best_by=best_by), callbacks=callbacks
        )
        trainer.fit(number_state(), numbers(9, 9, 9), epochs=3, validation=numbers(step), eval_every=eval_every)

    with pytest.raises(ws.NotFoundError, match=f"best_by='{name}'.*'val/loss'"):
        fit(name)
    assert ws.Checkpoints(tmp_path).steps() == [step]
    fit("val/loss")
    assert ws.Checkpoints(tmp_path).steps() == [step, 9]


def test_a_score_of_the_whole_epoch_is_awaited_past_the_evaluations_within_it(tmp_path):
    checkpoints = ws.Checkpoints(tmp_path, keep_last=1, best_by="train/loss")
    quiet(distance, checkpoints=checkpoints).fit(
        number_state(), numbers(9, 9), epochs=2, validation=numbers(1), eval_every=1
    )
    assert checkpoints.info("best").step == 4


def test_a_callback_may_take_its_score_only_now_and_then(tmp_path):
    def fit(folder, scores):
        checkpoints = ws.Checkpoints(folder, keep_last=1, best_by="bleu", mode="max")
        quiet(echo_loss, checkpoints=checkpoints, callbacks=[Scores("bleu", scores)]).fit(
            number_state(), numbers(0), epochs=4
        )
        return checkpoints.steps()

    assert fit(tmp_path / "some", [None, 5, None, 3]) == [2, 4]
    with pytest.raises(ws.NotFoundError, match="'bleu'"):
        fit(tmp_path / "none", [None] * 4)
    assert ws.Checkpoints(tmp_path / "none").steps() == [1, 2, 3, 4]


def test_a_save_by_hand_whose_first_metrics_lack_the_name_is_refused(tmp_path):
    with pytest.raises(ws.NotFoundError, match=r"best_by='val_loss'.*'val/loss'"):
        scored(tmp_path, "val/loss", [1], keep_last=1, best_by="val_loss")
    scored(tmp_path, "val/loss", [math.nan, 1], keep_last=1, best_by="val/loss")
    assert scored(tmp_path, "train/loss", [1], first=3, keep_last=1, best_by="val/loss").steps() == [2, 3]


@pytest.mark.parametrize("steps_per_call", [1, 3])
def test_scores_within_an_epoch_count(tmp_path, steps_per_call):
    checkpoints = ws.Checkpoints(tmp_path, keep_last=1, keep_best=2, best_by="val/loss")
    for stop in (5, 99):
        callbacks = [At(stop, lambda loop: loop.stop())]
        trainer = quiet(distance, checkpoints=checkpoints, steps_per_call=steps_per_call, callbacks=callbacks)
        trainer.fit(number_state(), numbers(*[9] * 8), epochs=1, validation=numbers(4.5), eval_every=2)
    assert checkpoints.steps() == [4, 6, 8]
    assert float(checkpoints.load("best", like=number_state()).model["w"]) == 4


def test_reopening_with_fewer_rules_keeps_what_the_earlier_ones_kept(tmp_path):
    scores = [9, 1, 2, 8, 7, 6, 5]
    scored(tmp_path, "x", scores, keep_last=1, keep_every=5, keep_best=2, best_by="x", mode="min")
    reopened = ws.Checkpoints(tmp_path, keep_last=1)
    for step in (7, 2):
        reopened.save(number_state(step, float(step)), tags=["final"] * (step == 7))
    assert reopened.steps() == [2, 3, 5, 7]
    assert scored(tmp_path, "x", [4, 4, 4, 4], first=8, keep_last=1).steps() == [2, 3, 5, 7, 11]
    assert scored(tmp_path, "loss", [1, 2], first=12, keep_last=1, best_by="loss").steps() == [2, 3, 5, 7, 12, 13]


@pytest.mark.parametrize("options", [{}, {"keep_last": 2}])
@pytest.mark.parametrize("step", [100, 900])
def test_a_new_run_is_not_saved_below_an_old_one(tmp_path, options, step):
    old = ws.Checkpoints(tmp_path, **options)
    for saved in (900, 1000):
        old.save(number_state(saved, 1.0))
    for new in [ws.Checkpoints(tmp_path, **options), *([old] if options else [])]:
        with pytest.raises(ws.StateError, match="already goes up to step 1,000"):
            new.save(number_state(step, 2.0))
    assert [float(old.load_weights(saved)["w"]) for saved in old.steps()] == [1, 1]
    new.save(number_state(500, 2.0), tags="earlier")
    new.delete(1000)
    new.save(number_state(950, 2.0))
    assert new.steps() == [500, 900, 950]


def test_the_resume_point_counts_the_epochs_that_are_begun(tmp_path):
    checkpoints = ws.Checkpoints(tmp_path)
    assert checkpoints.resume_point() is None
    for steps, epochs in ((2, 1), (3, 2)):
        quiet(echo_loss, checkpoints=checkpoints).fit(number_state(), numbers(0, 0), max_steps=steps)
        assert checkpoints.resume_point() == (checkpoints.info(steps), epochs)


def test_a_file_system_that_cannot_lock_saves_and_keeps_out_a_second_writer(tmp_path):
    save = f"""{NO_LOCKS}
import subprocess, sys, wholestep as ws
(checkpoints := ws.Checkpoints(sys.argv[1])).save(ws.TrainState({{"w": ws.asarray(1.0)}}, ws.optim.sgd(1.0), step=1))
if len(sys.argv) > 2:
    subprocess.run([sys.executable, "-c", sys.argv[2], sys.argv[1]])
"""
    result = subprocess.run([sys.executable, "-c", save, tmp_path, save], capture_output=True, text=True, check=True)
    assert "is being written by process" in result.stderr
    assert ws.Checkpoints(tmp_path).steps() == [1]


@pytest.mark.parametrize("name", ["val/mIoU", "val_dice", "val/auroc"])
def test_early_stopping_goes_on_while_a_well_known_score_rises(name):
    callbacks = [Scores(name, [1, 2, 3, 2, 2, 2]), EarlyStopping(name, patience=1)]
    assert len(quiet(echo_loss, callbacks=callbacks).fit(number_state(), numbers(0), epochs=6)[1]) == 4
