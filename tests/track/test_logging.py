import argparse
import dataclasses
import math
import os
import sqlite3
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.track.scripts import eventually, run_script
from wholestep import track


def record_of(points, key="x", **definition):
    with track.start("test", monitor=False) as run:
        if definition:
            run.define_metric(key, **definition)
        for step, value in points:
            run.log({key: value}, step=step)
    return track.get_run(run.id)


def test_a_run_reads_back_as_it_was_written():
    with track.start("mnist", name="base", tags=["a", "b"], params={"lr": 0.1}, group="sweep", monitor=False) as run:
        run.log({"loss": 2.0, "accuracy": 0.25}, step=3)
        run.log({"loss": 1.0})
        run.set_params({"model": {"width": 8}})
        run.set_summary({"verdict": "good", "accuracy": 0.5})
        run.add_tags("c", "a")
        run.remove_tags("b", "absent")
        run.note("first")
        run.note("second")
    record = track.get_run(run.id)
    assert (record.experiment, record.name, record.group, record.step) == ("mnist", "base", "sweep", 4)
    assert (record.status, record.dir) == ("finished", run.dir)
    assert (record.tags, record.notes) == (["a", "c"], ["first", "second"])
    assert record.params == {"lr": 0.1, "model": {"width": 8}}
    assert record.summary == {"loss": 1.0, "accuracy": 0.5, "verdict": "good"}
    steps, values, times = record.history("loss")
    assert (steps.tolist(), values.tolist(), steps.dtype) == ([3, 4], [2.0, 1.0], np.int64)
    assert record.started.timestamp() - 1e-3 <= times[0] <= times[1] <= record.updated.timestamp() + 1e-3


def test_infinity_and_nan_read_back():
    values = [math.inf, math.nan, -math.inf, -0.0, 5e-324, 0.1]
    assert record_of(enumerate(values)).history("x").values.tobytes() == np.array(values).tobytes()


def test_nan_is_never_the_best():
    metric = record_of(enumerate([math.nan, 0.5, 0.4, math.nan]), summary="min").metrics["x"]
    assert (metric.best, metric.best_step, metric.value, metric.max, metric.mean) == (0.4, 2, 0.4, 0.5, 0.45)
    assert math.isnan(metric.last)
    assert record_of([(0, math.nan)], goal="minimize").metrics["x"].best is None


@pytest.mark.parametrize("summary, expected", [("min", 1), ("max", 6), ("mean", 3), ("last", 2)])
def test_define_metric_chooses_the_summary(summary, expected):
    assert record_of(enumerate([3, 1, 6, 2]), summary=summary).summary == {"x": expected}


def test_a_goal_is_defined_or_else_implied_or_else_guessed():
    with track.start("test", monitor=False) as run:
        run.define_metric("loss", summary="min", goal="maximize")
        run.define_metric("other_loss", summary="max")
    goals = {"loss": "maximize", "other_loss": "maximize", "train/loss_avg": "minimize", "perf/step_ms": "minimize"}
    goals |= {"val/accuracy": "maximize", "perf/images_per_sec": "maximize", "epoch": None, "glossary": None}
    assert {key: track.get_run(run.id).goal(key) for key in goals} == goals


_stretch = st.tuples(st.integers(0, 400), st.integers(1, 330), st.sampled_from(["go on", "flush", "resume"]))


@settings(max_examples=25, deadline=None, database=None, derandomize=True)
@given(st.lists(_stretch, min_size=1, max_size=5))
def test_any_order_of_steps_reads_back_like_a_dict(stretches):
    expected, values = {}, iter(np.random.default_rng(0).normal(size=2000).tolist())
    run = track.start("test", monitor=False)
    follower = track._reader.Follower(run.dir)

    def check():
        steps = sorted(expected)
        in_order = [expected[step] for step in steps]
        for history in (track.get_run(run.id).history("loss"), follower.histories()["loss"]):
            assert (history.steps.tolist(), history.values.tolist()) == (steps, in_order)
        m = track.get_run(run.id).metrics["loss"]
        assert (m.count, m.last, m.min, m.max) == (len(steps), in_order[-1], min(in_order), max(in_order))
        assert (m.best_step, m.mean) == (min(steps, key=expected.get), pytest.approx(np.mean(in_order)))

    for first, count, then in stretches:
        for step in range(first, first + count):
            expected[step] = next(values)
            run.log({"loss": expected[step]}, step=step)
        if then == "resume":
            run.finish()
            run = track.resume(run.id, monitor=False)
        if then != "go on":
            run.flush()
            check()
    run.finish()
    check()


def test_scalars_of_any_library_are_taken(torch, recwarn):
    values = [True, 3, np.float16(0.5), np.uint8(7), np.array([[2.5]]), ws.asarray(1.5)]
    values += [torch.tensor(2.0, requires_grad=True) * 2, torch.tensor([0.25], dtype=torch.bfloat16)]
    steps = [np.int32(0), torch.tensor(1), ws.asarray(2), *range(3, len(values))]
    assert_array_equal(
        record_of(zip(steps, values, strict=True)).history("x").values, [1, 3, 0.5, 7, 2.5, 1.5, 4, 0.25]
    )
    assert not recwarn


@pytest.mark.parametrize(
    "values, step, error, message",
    [
        ({"ok": 1, "x": "0.5"}, 1, TypeError, "str '0.5' for 'x'"),
        ({"ok": 1, "x": None}, 1, TypeError, "NoneType"),
        ({"ok": 1, "x": np.ones(3)}, 1, TypeError, r"shape \(3,\)"),
        ({"ok": 1, "x": np.complex64(1)}, 1, TypeError, "real number"),
        ({"ok": 1, "x": 10**400}, 1, ValueError, "too large"),
        ({"ok": 1, "": 1}, 1, ValueError, "not empty"),
        ({"ok": 1, "\udc80": 1}, 1, ValueError, "valid Unicode"),
        ({"ok": 1, 7: 1}, 1, TypeError, "must be a string"),
        ([("ok", 1)], 1, TypeError, "mapping"),
        ({"ok": 1}, -1, ValueError, "got -1"),
        ({"ok": 1}, 2**63, ValueError, "step must be"),
        ({"ok": 1}, 1.0, TypeError, "whole number"),
    ],
)
def test_a_refused_call_records_nothing_and_harms_nothing(values, step, error, message):
    with track.start("test", monitor=False) as run:
        run.log({"ok": 0, "x": 0})
        with pytest.raises(error, match=message) as caught:
            run.log(values, step=step)
        run.log({"x": 5})
    assert isinstance(caught.value, ws.Error)
    assert track.get_run(run.id).summary == {"ok": 0, "x": 5}
    assert track.get_run(run.id).step == 1


@pytest.mark.parametrize("options", [{"name": ""}, {"tags": [1]}, {"params": [1]}, {"monitor": 0}, {"parent": "no"}])
def test_a_refused_start_leaves_no_run(options):
    with pytest.raises(ws.Error):
        track.start("test", **options)
    assert track.runs() == []


def test_params_are_copied_into_plain_values():
    @dataclasses.dataclass
    class Config:
        sizes: tuple = (1, 2)
        rate: np.float32 = np.float32(0.5)  # noqa: RUF009

    widths = [4]
    params = argparse.Namespace(config=Config(), path=Path("a/b"), fn=math.tanh, dtype=np.float32, widths=widths)
    with track.start("test", params=params, tags="one", monitor=False) as run:
        widths.append(5)
        run.set_params({"later": math.inf})
    config = {"sizes": [1, 2], "rate": 0.5}
    expected = {
        "config": config,
        "path": f"a{os.sep}b",
        "fn": "tanh",
        "dtype": "float32",
        "widths": [4],
        "later": math.inf,
    }
    assert (track.get_run(run.id).params, track.get_run(run.id).tags) == (expected, ["one"])


@pytest.mark.parametrize("lookup", [dict.get, dict.__getitem__, lambda self, name: type(self)()])
def test_params_may_be_a_dict_whose_keys_are_attributes(lookup):
    config = type("Config", (dict,), {"__getattr__": lookup})
    with track.start("test", params=config(lr=0.1, model=config(width=8)), monitor=False) as run:
        pass
    assert track.get_run(run.id).params == {"lr": 0.1, "model": {"width": 8}}


def test_points_reach_readers_without_a_flush():
    with track.start("test", monitor=False) as run:
        run.log({"x": 1.0}, step=7)
        assert eventually(lambda: track.get_run(run.id).summary) == {"x": 1.0}
        assert (track.get_run(run.id).status, track.get_run(run.id).step) == ("running", 7)


def test_log_returns_while_the_database_cannot_be_written(recwarn):
    with track.start("test", monitor=False) as run:
        blocker = sqlite3.connect(run.dir / "run.db", isolation_level=None)
        blocker.execute("BEGIN IMMEDIATE")
        run.log({"x": 0})
        waiting = threading.Thread(target=run.flush)
        waiting.start()
        for step in range(1, 5000):
            run.log({"x": step})
        assert waiting.is_alive() and track.get_run(run.id).metrics == {}
        blocker.close()
    assert_array_equal(track.get_run(run.id).history("x").values, np.arange(5000))
    assert not recwarn


def test_threads_may_log_and_flush_together():
    def work(offset):
        for step in range(offset, 8000, 4):
            run.log({"shared": step, f"own{offset}": step}, step=step)
            if step % 999 == 0:
                run.flush()

    with track.start("test", monitor=False) as run:
        threads = [threading.Thread(target=work, args=[offset]) for offset in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert_array_equal(track.get_run(run.id).history("shared").values, np.arange(8000))
    assert_array_equal(track.get_run(run.id).history("own3").values, np.arange(3, 8000, 4))


def test_thousands_of_keys_in_one_call_are_stored():
    values = {f"layer{number}/norm": float(number) for number in range(8000)}
    with track.start("test", monitor=False) as run:
        run.log(values)
    assert track.get_run(run.id).summary == values


def test_names_never_become_paths(tmp_path, monkeypatch):
    home = tmp_path / "deep" / ("er #%41" if os.name == "nt" else "er ?#%41") / "home"
    monkeypatch.setenv("WHOLESTEP_HOME", str(home))
    (source := tmp_path / "source").write_text("x")
    for name in (
        "../../../escaped",
        str(tmp_path / "escaped").removeprefix(tmp_path.drive),
        "..",
        "a" * 500 + "escaped",
    ):
        with track.start(name, name=name, group=name, tags=[name], monitor=False) as run:
            run.log({name: 1})
            run.log_image(name, np.zeros((2, 2)))
            run.log_table(name, [{name: 1}])
            run.log_artifact(source, name=name, kind=name, aliases=[name])
        assert track.get_run(name).images()[0].path.parent == home / "runs" / run.id / "media"
        assert track.get_artifact(f"{name}:{name}").file().is_relative_to(home)
    outside = {path for path in tmp_path.rglob("*") if not path.is_relative_to(home)}
    assert outside == {source, home.parent, home.parent.parent}
    assert not list(home.rglob("*escaped*"))


def test_a_relative_home_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WHOLESTEP_HOME", "store")
    with track.start("test", monitor=False) as run:
        os.chdir(run.dir)
        run.log({"x": 1})
        run.log_artifact(__file__, name="code")
    os.chdir(tmp_path)
    assert (track.get_run(run.id).summary, track.get_artifact("code").made_by) == ({"x": 1}, [run.id])


def test_tracking_loads_no_compiler():
    done = run_script("""
        with track.start("test") as run:
            run.log({"x": 1})
        track.get_run("latest").history("x")
        print(*{name.split(".")[1] for name in sys.modules if name.startswith("wholestep.")}, "llvmlite" in sys.modules)
    """)
    assert sorted(done.stdout.split()) == ["False", "_base", "track"], done.stderr


def test_only_rank_zero_of_an_mpi_job_records(monkeypatch):
    monkeypatch.setenv("PMI_RANK", "0")
    with track.start("first", monitor=False) as first:
        first.log({"x": 1}, step=4)
        first.log_artifact(__file__, name="code")
        first.flush()
        monkeypatch.setenv("PMI_RANK", "2")
        for other in (track.start("other"), track.resume(first.id)):
            with pytest.warns(RuntimeWarning, match="not recorded.* rank 2.*WHOLESTEP_INDEPENDENT=1"), other:
                other.log({"x": 2})
                other.flush()
                (other.dir / "mine").touch()
                assert other.log_artifact(__file__, name="new") is None
                assert other.use_artifact("code").used_by == []
        assert (other.id, other.step) == (first.id, 5)
    track.start("own", all_ranks=True, monitor=False).finish()
    assert [(record.experiment, record.summary) for record in track.runs()] == [("own", {}), ("first", {"x": 1})]
