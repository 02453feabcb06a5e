"""A save is failed at each of its file operations in turn."""

import builtins
import contextlib
import errno
import itertools
import os
import shutil
import threading
import warnings

import pytest

import wholestep as ws
from tests.collector import collector_paused
from tests.train.problems import echo_loss, number_state, numbers, quiet
from wholestep._base.locks import holder_of
from wholestep.train import _folder

OPERATIONS = ["mkdir", "open", "write", "ftruncate", "fsync", "rename", "replace", "unlink", "rmdir"]


class Crash(BaseException):
    """The end of the process: no later operation reaches the disk."""


class Disk:
    """Counts the operations that change files. From number `failing` on, each one raises `error()`."""

    def __init__(self, failing, error):
        self.failing, self.error, self.log = failing, error, []

    def attempt(self, name):
        if threading.current_thread() is not threading.main_thread():  # such as the lease of another test's lock
            return
        self.log.append(name)
        # Names can still be removed from a full disk.
        if len(self.log) > self.failing and (self.error is Crash or name not in ("unlink", "rmdir")):
            raise self.error()

    @contextlib.contextmanager
    def mounted(self):
        # Collecting an earlier object would release its lock, which is an operation too.
        with collector_paused(), pytest.MonkeyPatch.context() as patch:
            for name in OPERATIONS:
                patch.setattr(os, name, self._guarded(name, getattr(os, name)))
            patch.setattr(_folder, "sync_descriptor", os.fsync)  # macOS syncs by another call
            patch.setattr(_folder, "open", self._open, raising=False)
            yield

    def _guarded(self, name, operation):
        def guarded(*args, **kwargs):
            self.attempt(name)
            return operation(*args, **kwargs)

        return guarded

    @contextlib.contextmanager
    def _open(self, path, mode):
        self.attempt("create")
        with builtins.open(path, mode, buffering=0) as file:
            yield HalvingFile(file, self)


class HalvingFile:
    """Writes in two halves, so that a failure can tear a file."""

    def __init__(self, file, disk):
        self.file, self.disk, self.flush, self.fileno = file, disk, file.flush, file.fileno

    def write(self, content):
        for half in (content[: len(content) // 2], content[len(content) // 2 :]):
            self.disk.attempt("write")
            self.file.write(half)


def disk_full():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def latest(folder):
    with warnings.catch_warnings(action="error"):  # falling back on an earlier checkpoint would warn
        checkpoints = ws.Checkpoints(folder)
        states = [checkpoints.load(step, like=number_state()) for step in checkpoints.steps()]
        state = checkpoints.load(like=number_state())
    assert int(state.step) == int(states[-1].step)
    return int(state.step), float(state.model["w"])


@pytest.mark.parametrize("error", [Crash, disk_full])
@pytest.mark.parametrize("step", [2, 1], ids=["a new step", "the same step again"])
def test_the_old_or_the_new_checkpoint_is_always_whole(tmp_path, error, step):
    old, new, outcomes = (1, 10.0), (step, 20.0), []
    with ws.Checkpoints(tmp_path / "before") as checkpoints:
        checkpoints.save(number_state(*old))
    for failing in itertools.count():
        folder, disk, returned = (
            shutil.copytree(tmp_path / "before", tmp_path / f"{failing}"),
            Disk(failing, error),
            False,
        )
        with ws.Checkpoints(folder, keep_last=1) as checkpoints:
            checkpoints.lock()  # A real crash would end the lock, and the lock's own failures have their own tests.
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(Crash, ws.StorageError), disk.mounted():
                checkpoints.save(number_state(*new))
                returned = True
        outcomes.append(latest(folder))
        assert outcomes[-1] in ([new] if returned else [old, new]), disk.log

        ws.Checkpoints(folder, keep_last=1).save(number_state(3, 30.0))
        assert sorted(os.listdir(folder)) == [".lock", "step-000000003"], disk.log
        if len(disk.log) <= failing:
            break
    assert outcomes == sorted(outcomes)
    assert (outcomes[0], outcomes[-1]) == (old, new)
    commit = disk.log.index("replace")
    assert disk.log[:commit].count("fsync") == disk.log.count("create") + 1  # each file, and their folder
    assert "unlink" not in disk.log[:commit]
    assert "fsync" in disk.log[commit : disk.log.index("unlink")]


def test_closing_frees_the_folder_while_the_error_of_a_failed_save_is_kept(tmp_path):
    with ws.Checkpoints(tmp_path) as checkpoints:
        checkpoints.lock()
        with pytest.raises(ws.StorageError, match="No space left") as kept, Disk(1, disk_full).mounted():
            checkpoints.save(number_state())
    assert "Cannot save" in str(kept.value) and holder_of(tmp_path / ".lock") is None


@pytest.mark.parametrize("steps", [3, 40], ids=["the last save", "an earlier save"])
def test_a_failed_background_save_is_raised_by_fit(tmp_path, monkeypatch, steps):
    encode, files = _folder.encode, itertools.count()

    def encode_until_full(tensors):
        if next(files) >= 3:
            raise disk_full()
        return encode(tensors)

    monkeypatch.setattr(_folder, "encode", encode_until_full)
    trainer = quiet(echo_loss, checkpoints=tmp_path, checkpoint_every=2)
    with pytest.raises(ws.StorageError, match=r"Cannot save step [34] .*No space left"):
        trainer.fit(number_state(), numbers(*range(steps)), epochs=1)
    assert latest(tmp_path) == (2, -2.0)
    assert 3 <= int(trainer.state.step) <= 6
