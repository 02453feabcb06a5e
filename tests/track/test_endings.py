import contextlib
import os
import signal
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.track.scripts import eventually, run_script, script
from wholestep import track


@pytest.mark.parametrize(
    "error, status, text",
    [
        (ValueError("bad shape"), "failed", "ValueError: bad shape"),
        (KeyboardInterrupt(), "killed", "KeyboardInterrupt"),
        (SystemExit(143), "killed", "SystemExit: 143"),
        (SystemExit(2), "failed", "SystemExit: 2"),
        (SystemExit(0), "finished", ""),
    ],
)
def test_an_exception_decides_the_status_and_is_not_swallowed(error, status, text):
    with pytest.raises(type(error)), track.start("test", monitor=False) as run:
        run.log({"x": 1})
        raise error
    record = track.get_run(run.id)
    assert (run.status, record.status, record.summary) == (status, status, {"x": 1})
    assert (record.error or "").endswith(text)
    assert (__file__ in (record.error or "")) == (status == "failed")


def test_the_first_ending_counts_and_later_writes_are_refused():
    with track.start("test", monitor=False) as run:
        run.finish("killed", error="out of time")
    assert (track.get_run(run.id).status, track.get_run(run.id).error) == ("killed", "out of time")
    for write in (lambda: run.log({"x": 1}), lambda: run.note("late"), lambda: run.log_artifact(__file__)):
        with pytest.raises(ws.StateError, match=r"track\.resume"):
            write()


def test_no_reader_finds_a_run_ended_before_its_last_points(monkeypatch):
    run = track.start("test", monitor=False)
    writer, seen = run._writer, []
    collect = writer._collect

    def end_just_after_collecting():
        record = track.get_run(run.id)
        seen.append((record.status, record.summary))
        collect()
        if len(seen) == 1:
            run.log({"x": 1})
            writer.update({"status": "finished"})

    monkeypatch.setattr(writer, "_collect", end_just_after_collecting)
    run.flush()
    run.flush()
    run.finish()
    assert ("finished", {"x": 1}) in seen and ("finished", {}) not in seen


@pytest.mark.parametrize("last_line, status", [("pass", "finished"), ("1 / 0", "failed")])
def test_a_run_left_open_ends_with_its_process(last_line, status):
    run_script(f"track.start('test').log({{'x': 1}})\n{last_line}")
    record = track.get_run("latest")
    assert (record.status, record.summary) == (status, {"x": 1})


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT"])
@pytest.mark.posix
def test_a_signal_marks_the_run_killed_and_still_kills(name):
    number = signal.Signals[name]
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with track.start("test") as run:
            run.log({"x": 0})
            print("ready")
            while True:
                run.log({"x": run.step + 1})
    """
    with script(code) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == -number
    record = track.get_run("latest")
    assert record.status == "killed"
    assert record.step - record.metrics["x"].last in (0, 1)


@pytest.mark.parametrize("installed", ["before", "after"])
def test_a_programs_own_handler_is_left_to_decide(installed):
    def handler(number, frame):
        heard.append(number)
        if callable(replaced):
            replaced(number, frame)

    heard = []
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_DFL))
        if installed == "before":
            replaced = signal.signal(signal.SIGTERM, handler)
        with track.start("test", monitor=False) as run:
            if installed == "after":
                replaced = signal.signal(signal.SIGTERM, handler)
            signal.raise_signal(signal.SIGTERM)
            run.note("saved a checkpoint")
        assert signal.getsignal(signal.SIGTERM) is handler
    assert (heard, track.get_run(run.id).status) == ([signal.SIGTERM], "finished")


def test_no_handler_outlives_the_last_run():
    before = signal.getsignal(signal.SIGTERM)
    with track.start("outer", monitor=False), track.start("inner", monitor=False):
        pass
    assert signal.getsignal(signal.SIGTERM) is before


def test_sigkill_shows_as_a_crash_that_keeps_its_points_and_can_be_resumed():
    # The script never flushes or sleeps, so the writer has to fight it for the GIL.
    code = """
        run = track.start("test")
        for step in range(500):
            run.log({f"key{n}": step for n in range(100)})
        print(run.id)
        while True:
            pass
    """
    with script(code) as process:
        run = process.stdout.readline().strip()
        eventually(lambda: track.get_run(run).summary.get("key99") == 499)
        assert track.get_run(run).status == "running"
        with pytest.raises(ws.StateError, match="still running"):
            track.resume(run)
        with pytest.raises(ws.StateError, match="still running"):
            track.delete_run(run)
    assert (track.get_run(run).status, track.get_run(run).step) == ("crashed", 499)
    with track.resume(run) as resumed:
        resumed.log({"key0": 500})
    assert track.get_run(run).status == "finished"
    assert_array_equal(track.get_run(run).history("key0").values, np.arange(501))


@pytest.mark.posix
def test_a_forked_child_neither_ends_the_run_nor_keeps_it_alive():
    code = """
        with track.start("test", monitor=False) as run:
            if (child := os.fork()) == 0:
                try:
                    run.log({"child": 1})
                except RuntimeError as error:
                    print(error)
                sys.exit()
            os.waitpid(child, 0)
            run.log({"parent": 1})
            run.flush()
            if os.fork() == 0:
                print("ready")
                sys.stdin.read()
                os._exit(0)
            time.sleep(600)
    """
    with script(code) as process:
        assert "forked child" in process.stdout.readline()
        process.stdout.readline()
        assert (track.get_run("latest").status, track.get_run("latest").summary) == ("running", {"parent": 1})
        process.kill()
        process.wait()
        assert track.get_run("latest").status == "crashed"


def test_resuming_continues_the_run_and_replaces_repeated_steps():
    with pytest.raises(ValueError), track.start("test", tags=["a"], params={"p": 1, "q": 1}, monitor=False) as run:
        run.define_metric("loss", summary="min")
        for step, loss in enumerate([5, 4, 0.1, 9]):
            run.log({"loss": loss}, step=step)
        raise ValueError
    track.start("between", monitor=False).finish()
    first = track.get_run(run.id)
    time.sleep(0.05)
    with track.resume(run.id, tags="b", params={"q": 2}, monitor=False) as again:
        assert (again.id, again.step, track.get_run("latest").id) == (run.id, 3, run.id)
        assert (track.get_run(run.id).status, track.get_run(run.id).error) == ("running", None)
        for step, loss in [(2, 3), (3, 2), (4, 1)]:
            again.log({"loss": loss}, step=step)
    record = track.get_run(run.id)
    assert_array_equal(record.history("loss").values, [5, 4, 3, 2, 1])
    assert (record.summary, record.metrics["loss"].max) == ({"loss": 1}, 5)
    assert (record.tags, record.params, record.started) == (["a", "b"], {"p": 1, "q": 2}, first.started)
    assert (record.provenance, record.resumes[0]["pid"]) == (first.provenance, os.getpid())
    assert first.elapsed < record.elapsed < (record.updated - record.started).total_seconds() - 0.04


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
def test_a_finished_run_holds_no_files():
    track.start("warm", monitor=False).finish()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        track.resume(track.runs()[0].id, monitor=False).finish()
    assert len(os.listdir("/proc/self/fd")) <= before
