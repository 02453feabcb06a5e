import contextlib
import errno
import math
import os
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.track.scripts import run_script, script
from wholestep import track
from wholestep._cli.watch.feed import Feed
from wholestep.track import _series, _store

# A limit on the size of files fails writes as a full disk does, and can be lifted again.
FULL_DISK = """
import resource, warnings
warnings.simplefilter("error", RuntimeWarning)
def disk(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
"""


def make_run(name=None, experiment="test", values=None, **options):
    with track.start(experiment, name=name, monitor=False, **options) as run:
        for step in range(1000 if values is None else 1):
            run.log({"x": step} if values is None else values)
    return run


def test_four_processes_write_while_one_reads():
    code = """
        with track.start("test") as run:
            print("ready")
            sys.stdin.readline()
            for step in range(10_000):
                run.log({"x": step})
                if step % 250 == 0:
                    run.flush()
                    time.sleep(0.005)
            run.log_artifact(sys.modules["os"].__file__, name="shared", metadata={"run": run.id})
    """
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(script(code)) for _ in range(4)]
        assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 4
        assert len(track.runs(status="running")) == 4
        for writer in writers:
            print(file=writer.stdin, flush=True)
        while any(writer.poll() is None for writer in writers):
            for record in track.runs():
                assert record.status in ("running", "finished"), record.error
                if "x" in record.metrics:
                    values = record.history("x").values
                    assert_array_equal(values, np.arange(len(values)))
            track.gc()
        assert [(writer.returncode, writer.stderr.read()) for writer in writers] == [(0, "")] * 4
    assert sum(len(record.history("x").values) for record in track.runs()) == 40_000
    assert [(one.version, one.file().exists()) for one in track.artifacts()] == [(n, True) for n in (1, 2, 3, 4)]


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999, None])
def test_one_damaged_run_hides_no_other(kept):
    first, broken, last = make_run(), make_run(), make_run()
    path = broken.dir / "run.db"
    if kept is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    listed = [(record.id, record.status) for record in track.runs(sort="x")]
    assert listed == [(last.id, "finished"), (first.id, "finished"), (broken.id, "damaged")]
    assert str(path) in track.get_run(broken.id).error
    for use in (lambda: track.get_run(broken.id).history("x"), lambda: track.resume(broken.id)):
        with pytest.raises(ws.FormatError, match="damaged"):
            use()
    track.delete_run(broken.id)
    assert len(track.runs()) == 2


@pytest.mark.parametrize(
    "change",
    [
        "info SET value = '1e30' WHERE key = 'started'",
        "info SET value = '[]' WHERE key = 'definitions'",
        "info SET value = '\"finishee\"' WHERE key = 'status'",
        "info SET value = replace(value, '\"cores\"', '\"corer\"') WHERE key = 'provenance'",
        "info SET value = replace(value, '\"host\"', '\"hosu\"') WHERE key = 'provenance'",
        "series SET key = x'78'",
    ],
)
def test_a_garbled_cell_damages_its_run_alone(change):
    sound, broken = make_run(values={"x": 1}), make_run(values={"x": 1})
    with contextlib.closing(sqlite3.connect(broken.dir / "run.db", isolation_level=None)) as db:
        db.execute(f"UPDATE {change}")
    assert [(record.id, record.status) for record in track.runs()] == [(sound.id, "finished"), (broken.id, "damaged")]
    assert Feed([broken.id]).poll()[0].histories == {}


@pytest.mark.posix
def test_a_crashed_run_is_read_whole_on_a_full_disk():
    run_script("run = track.start('test', monitor=False); run.log({'x': 1}); run.flush(); os._exit(1)")
    done = run_script(f"{FULL_DISK}\ndisk(0)\nrun = track.get_run('latest')\nprint(run.status, run.summary)")
    assert done.stdout == "crashed {'x': 1.0}\n", done.stderr
    assert track.get_run("latest").summary == {"x": 1}


def test_a_run_that_cannot_be_opened_is_not_offered_for_deletion(monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError(errno.EACCES, "Permission denied")

    make_run()
    monkeypatch.setattr(sqlite3, "connect", refuse)
    error = track.get_run("latest").error
    assert "may be sound" in error and "delete" not in error


@pytest.mark.posix
def test_runs_and_artifacts_can_be_deleted_on_a_full_disk(tmp_path):
    with track.start("test", name="old", monitor=False) as run:
        for content in ("one", "two", "three"):
            (tmp_path / "weights").write_text(content)
            run.log_artifact(tmp_path / "weights")
    objects = track.get_artifact("weights").file().parent
    done = run_script(f"""{FULL_DISK}
import errno, sqlite3
def no_space(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")
os.replace = no_space
class Connection(sqlite3.Connection):
    "Fails as SQLite does when its journal has no room. The limit on file sizes would fail writes in place too."
    def execute(self, statement, *values):
        if statement.startswith("DELETE") and super().execute("PRAGMA journal_mode").fetchone() != ("memory",):
            disk(0)
        try:
            return super().execute(statement, *values)
        finally:
            disk(resource.RLIM_INFINITY)
connect = sqlite3.connect
sqlite3.connect = lambda *arguments, **options: connect(*arguments, **options, factory=Connection)
from wholestep._cli.app import app
app(["delete", "old", "--artifact", "weights:v3", "--yes"], standalone_mode=False)
print(len(os.listdir({str(objects)!r})), track.gc().versions)
""")
    assert done.stdout.endswith("2 ['weights:v1']\n"), done.stderr
    assert (os.listdir(run.dir.parent), [path.read_text() for path in objects.iterdir()]) == ([], ["two"])


@pytest.mark.posix
def test_everything_in_a_new_store_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_HOME", str(home := tmp_path / "home"))
    done = run_script("""
        os.umask(0)
        run = track.start("test", monitor=False)
        run.log_image("picture", [[0, 1]])
        run.log_artifact(os.__file__)
        run.flush()
        os._exit(0)  # leaves SQLite's side files
    """)
    paths = [home, *home.rglob("*")]
    assert {"run.db-wal", "run.db-shm", "index.db", "media"} <= {path.name for path in paths}, done.stderr
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_a_changed_byte_in_the_points_is_noticed():
    path = make_run().dir / "run.db"
    path.write_bytes(path.read_bytes().replace(np.float64(123).tobytes(), np.float64(124).tobytes()))
    with pytest.raises(ws.FormatError, match="checksum"):
        track.get_run("latest").history("x")


def test_a_newer_format_is_refused_and_left_alone():
    run = make_run()
    with contextlib.closing(sqlite3.connect(run.dir / "run.db")) as db:
        db.execute("PRAGMA user_version = 2")
    before = (run.dir / "run.db").read_bytes()
    with pytest.raises(ws.FormatError, match=r"version 2.*Upgrade"):
        track.resume(run.id)
    assert (run.dir / "run.db").read_bytes() == before


@pytest.mark.parametrize("fills", ["before the start", "during the run"])
@pytest.mark.posix
def test_a_full_disk_warns_once_and_nothing_is_lost_if_it_clears(fills):
    done = run_script(f"""{FULL_DISK}
disk({0 if fills == "before the start" else 50_000})
with track.start("test") as run:
    for step in range(20_000):
        run.log({{"x": step}})
        if step % 1000 == 0:
            run.flush()
    run.log_image("picture", [[0, 1]])
    run.flush()
    disk(resource.RLIM_INFINITY)
""")
    assert (done.returncode, done.stderr.count("Training goes on")) == (0, 1), done.stderr
    record = track.get_run("latest")
    assert (record.status, len(record.images())) == ("finished", 1)
    assert_array_equal(record.history("x").values, np.arange(20_000))


@pytest.mark.posix
def test_a_disk_that_stays_full_stops_nothing_and_keeps_what_was_saved():
    done = run_script(f"""{FULL_DISK}
with track.start("test") as run:
    run.log({{"x": 0}})
    run.log_artifact(os.__file__, name="early")
    run.flush()
    disk(0)
    run.log({{"x": 1}})
    print(run.log_artifact(os.__file__, name="late"), run.use_artifact("early").ref)
""")
    assert (done.returncode, done.stdout) == (0, "None early:v1\n"), done.stderr
    assert "could not be saved" in done.stderr and "not stored as an artifact" in done.stderr
    assert track.get_run("latest").history("x").values.tolist() == [0]
    assert [artifact.ref for artifact in track.artifacts()] == ["early:v1"]


@pytest.mark.posix
def test_the_backlog_for_a_full_disk_is_bounded():
    done = run_script(f"""{FULL_DISK}
track._writer._BACKLOG_BYTES = 1000
with track.start("test", monitor=False) as run:
    disk(0)
    for step in range(300):
        run.log({{"x": step}})
        if step % 100 == 99:
            run.flush()
    disk(resource.RLIM_INFINITY)
    run.flush()
    run.log({{"x": 300}})
""")
    assert "lost 200 points" in done.stderr
    assert track.get_run("latest").history("x").values.tolist() == [*range(100), 300]


def test_a_home_that_is_not_a_folder_is_an_error(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_HOME", __file__)
    for use in (lambda: track.start("test"), track.runs):
        with pytest.raises(ws.StorageError, match="WHOLESTEP_HOME"):
            use()


def test_reading_creates_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_HOME", str(tmp_path / "home"))
    assert (track.runs(), track.artifacts(), track.gc().files) == ([], [], 0)
    assert not (tmp_path / "home").exists()


def test_a_run_is_found_by_id_prefix_name_or_latest(monkeypatch):
    monkeypatch.setattr(_store, "new_id", iter(["abc11111", "abc22222", "d3333333"]).__next__)
    make_run("twin"), make_run("twin"), make_run("abc1")
    refs = {"abc11111": "abc11111", "abc2": "abc22222", "twin": "abc22222", "abc1": "d3333333", "latest": "d3333333"}
    assert {ref: track.get_run(ref).id for ref in refs} == refs
    with pytest.raises(ws.NotFoundError, match="2 runs"):
        track.get_run("abc")
    with pytest.raises(ws.NotFoundError, match="No run"):
        track.get_run("../runs/abc11111")
    with pytest.raises(ws.NotFoundError, match="nearest keys are 'x'"):
        track.get_run("latest").history("y")
    with pytest.raises(ws.ArgumentError, match="2 runs have that name"):
        track.delete_run("twin")


def test_runs_are_filtered_and_sorted():
    a = make_run("a", "mnist", {"loss": 2, "size": 2}, tags=["x", "y"], group="g")
    make_run("b", "mnist", {"loss": math.nan, "size": 3}, tags=["x"], parent=a)
    make_run("c", "moons", {"loss": 1, "size": 1}, group="g", parent="a")
    track.start("moons", name="d", monitor=False).finish("failed")

    def names(**options):
        return "".join(record.name for record in track.runs(**options))

    assert (names(), names(experiment="mnist"), names(tags="x"), names(tags=["x", "y"])) == ("dcba", "ba", "ba", "a")
    assert (names(status="failed"), names(group="g"), names(parent="a")) == ("d", "ca", "cb")
    assert (names(sort="loss"), names(sort="size")) == ("cadb", "bacd")
    with pytest.raises(ws.NotFoundError, match="'loss'"):
        names(sort="los")
    with pytest.raises(ws.ArgumentError, match="crashed"):
        names(status="done")


def test_a_follower_reads_only_what_is_new(monkeypatch):
    read, original = [], _series.read_points
    monkeypatch.setattr(_series, "read_points", lambda *args: read.append(args[2:]) or original(*args))
    with track.resume(make_run().id, monitor=False) as run:
        follower = track._reader.Follower(run.dir)
        first = follower.histories()["x"]
        assert follower.histories()["x"] is first
        run.log({"x": -1}, step=500)
        run.flush()
        assert follower.record().metrics["x"].min == follower.histories()["x"].values[500] == -1
        assert read[1:] == [(0, 1000), (1000, 1001)]


def test_format_version_1_can_be_read_and_resumed(tmp_path, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_HOME", str(shutil.copytree(Path(__file__).parent / "format_v1", tmp_path / "home")))
    child, base = track.runs()
    assert (base.id, base.name, base.status, base.tags, base.notes) == (
        "base0001",
        "base",
        "finished",
        ["a"],
        ["hello"],
    )
    assert (base.params, base.group, len(base.resumes)) == ({"lr": 0.5, "model": {"width": 8}}, "sweep", 1)
    assert base.summary == {"loss": -1.0, "odd": -math.inf, "verdict": "good"}
    assert_array_equal(base.history("loss").values, [*range(170), -1, *range(171, 200)])
    assert_array_equal(base.history("odd").values, [math.nan, math.inf, -math.inf])
    assert base.provenance["git"] == {"commit": "0" * 40, "branch": "main", "dirty": True}
    assert (base.tables()[0].rows, base.images()[0].path.read_bytes()[1:4]) == ([[1, "one"]], b"PNG")
    assert (child.status, child.error, child.parent) == ("failed", "no luck", "base0001")
    old, new = track.get_artifact("weights:best"), track.get_artifact("weights:latest")
    assert (old.version, old.file().read_text(), old.made_by, old.used_by) == (1, "one", [base.id], [child.id])
    assert (new.version, new.kind, new.metadata, new.file().read_text()) == (2, "model", {"epoch": 2}, "two")
    with track.resume("base", monitor=False) as run:
        run.log({"loss": 200}, step=200)
        assert run.log_artifact(__file__, name="weights").version == 3
    assert track.get_run("base").metrics["loss"].count == 201


def test_listing_finished_runs_writes_nothing():
    with track.start("quiet") as run:
        run.log({"loss": 1.5})
    before = sorted(run.dir.iterdir())
    assert [(record.status, record.summary["loss"]) for record in track.runs()] == [("finished", 1.5)]
    assert sorted(run.dir.iterdir()) == before
