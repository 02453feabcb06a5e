"""A store on a file system that cannot lock, and one that several hosts open at once."""

import contextlib
import shutil
import signal
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.base.clusters import on_host
from tests.track.scripts import eventually, run_script, script
from wholestep import track
from wholestep._base import locks

pytestmark = pytest.mark.posix

# SQLite locks from C, so only the C library can refuse it. With RESULT 0, locks succeed and keep nobody out.
LOCKLESS_LIBRARY = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
enum { GET_LOCK = 5, SET_LOCK = 6, WAIT_FOR_LOCK = 7, UNLOCKED = 2 };
int flock(int file, int operation) { errno = ENOSYS; return RESULT; }
int fcntl(int file, int command, void *argument) {
    if (command < GET_LOCK || command > WAIT_FOR_LOCK)
        return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, "fcntl"))(file, command, argument);
    if (command == GET_LOCK) *(short *)argument = UNLOCKED;
    errno = ENOSYS;
    return RESULT;
}
int fcntl64(int file, int command, void *argument) { return fcntl(file, command, argument); }
"""


@pytest.fixture
def preload_locks(tmp_path, monkeypatch):
    """Makes every lock in new processes return a fixed result."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")

    def preload(result):
        command = ["cc", "-shared", "-fPIC", f"-DRESULT={result}", "-o", tmp_path / "locks.so", "-xc", "-", "-ldl"]
        subprocess.run(command, input=LOCKLESS_LIBRARY, text=True, check=True)
        monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "locks.so"))

    return preload


def is_sound(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_everything_works_where_files_cannot_be_locked(preload_locks):
    preload_locks(-1)
    writing = """
        run = track.start("test", name="first", monitor=False)
        run.log({"x": 1})
        run.log_artifact(os.__file__, name="code")
        run.flush()
        input("ready\\n")
    """
    looking = """
        record = track.get_run("first")
        print(record.status, record.summary, track.get_artifact("code").version)
        with track.resume("first", monitor=False) as run:
            run.log({"x": 2})
        print(track.get_run("first").status, track.get_run("first").history("x").values)
        track.delete_run("first")
        track.delete_artifact("code")
        print(track.runs(), track.gc().files)
    """
    with script(writing) as writer:
        assert writer.stdout.readline() == "ready\n"
        during = run_script(looking)
        assert during.stdout == "running {'x': 1.0} 1\n" and f"still running, in process {writer.pid}" in during.stderr
    after = run_script(looking)
    assert (after.stdout, after.stderr) == ("crashed {'x': 1.0} 1\nfinished [1. 2.]\n[] 1\n", "")


def test_another_host_reads_a_live_run_without_touching_it(preload_locks):
    preload_locks(0)
    writing = """
with track.start("test", monitor=False) as run:
    run.log({"x": 0})
    run.flush()
    print("ready")
    while not (run.dir / "enough").exists():
        for _ in range(500):
            run.log({"x": run.step + 1})
        run.flush()
"""
    reading = """
import numpy as np, sqlite3
folder = track.get_run("latest").dir
connect = sqlite3.connect
def connect_elsewhere(path, **options):
    assert "immutable=1" in path or folder.name not in path, path
    return connect(path, **options)
sqlite3.connect = connect_elsewhere
for _ in range(30):
    record = track.get_run("latest")
    values = record.history("x").values
    assert record.status == "running" and np.array_equal(values, np.arange(len(values))), record.error
for change in (track.resume, track.delete_run):
    try:
        change(record.id)
    except RuntimeError as error:
        print(error)
(folder / "enough").touch()
"""
    with script(on_host("node1") + writing) as writer:
        assert writer.stdout.readline() == "ready\n"
        reader = run_script(on_host("node2") + reading)
        assert reader.stdout.count("still running") == 2 and "on node1" in reader.stdout, reader.stderr
        assert (writer.wait(60), writer.stderr.read()) == (0, "")
    record = track.get_run("latest")
    assert record.status == "finished" and is_sound(record.dir / "run.db")
    assert_array_equal(record.history("x").values, np.arange(record.step + 1))


def test_hosts_that_share_no_locks_keep_the_artifact_index_whole(preload_locks):
    preload_locks(0)
    code = """
with track.start("test", monitor=False) as run:
    input("ready\\n")
    for number in range(15):
        (run.dir / "weights").write_text(f"{run.id} {number}")
        run.log_artifact(run.dir / "weights")
        track.gc()
"""
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(script(on_host(f"node{n}") + code)) for n in range(3)]
        assert [host.stdout.readline() for host in hosts] == ["ready\n"] * 3
        for host in hosts:
            print(file=host.stdin, flush=True)
        assert [(host.wait(), host.stderr.read()) for host in hosts] == [(0, "")] * 3
    assert len({one.file().read_text() for one in track.artifacts()}) == 45


def test_a_suspended_writer_that_was_taken_over_harms_nothing_when_it_wakes(preload_locks, monkeypatch):
    preload_locks(0)
    code = """
with track.start("test", monitor=False) as run:
    for step in range(1000):
        run.log({"x": step})
    run.flush()
    input("ready\\n")
    run.log({"x": -1})
"""
    with script(on_host("node1") + code) as writer:
        assert writer.stdout.readline() == "ready\n"
        writer.send_signal(signal.SIGSTOP)
        assert track.get_run("latest").status == "running"
        with pytest.raises(ws.StateError, match="still running"):
            track.delete_run("latest")
        monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)
        eventually(lambda: track.get_run("latest").status == "crashed")
        with track.resume("latest", monitor=False) as run:
            for step in range(1000, 2000):
                run.log({"x": step})
            run.flush()
            writer.send_signal(signal.SIGCONT)
            assert "took the run over" in writer.communicate("\n")[1]
            assert track.get_run("latest").metrics["x"].count == 2000
    assert is_sound(run.dir / "run.db")
    assert_array_equal(track.get_run("latest").history("x").values, np.arange(2000))
