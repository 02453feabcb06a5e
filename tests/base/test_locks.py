import contextlib
import errno
import os
import subprocess
import sys
import time

import pytest

from tests.base.clusters import NO_LOCKS, on_host
from wholestep._base import locks
from wholestep._base.locks import Lock, LockHeldError, holder_of


@contextlib.contextmanager
def process(code, path):
    start = f"import os, sys, pathlib\nfrom wholestep._base.locks import Lock\npath = pathlib.Path({str(path)!r})\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-u", "-c", start + code], **pipes) as other:
        try:
            yield other
        finally:
            other.kill()


@contextlib.contextmanager
def held_by_another(setup, path):
    with process(f"{setup}\nlock = Lock(path)\ninput('held\\n')", path) as other:
        assert other.stdout.readline() == "held\n"
        yield other


def refuse_locks(monkeypatch, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)


REFUSALS = [pytest.param(number, marks=pytest.mark.posix) for number in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)]


@pytest.mark.parametrize("refusal", [None, *REFUSALS])
def test_a_lock_keeps_others_out_until_its_process_dies(tmp_path, monkeypatch, refusal):
    path = tmp_path / "lock"
    if refusal:
        refuse_locks(monkeypatch, refusal)
    with held_by_another(NO_LOCKS if refusal else "", path) as other:
        assert holder_of(path).pid == other.pid
        with pytest.raises(LockHeldError, match=f"process {other.pid} on"):
            Lock(path, wait_seconds=0)
    assert holder_of(path) is None
    with Lock(path) as lock:
        assert (lock.is_native, holder_of(path).pid) == (not refusal, os.getpid())
        with pytest.raises(LockHeldError):
            Lock(path, wait_seconds=0)
    assert (holder_of(path), os.listdir(tmp_path)) == (None, ["lock"])


@pytest.mark.posix
def test_a_holder_on_another_host_counts_until_its_lease_lapses(tmp_path, monkeypatch):
    path = tmp_path / "lock"
    with held_by_another(on_host("node2"), path):
        assert (holder_of(path).host, holder_of(path).is_local) == ("node2", False)
        with pytest.raises(LockHeldError, match="on node2"):
            Lock(path, wait_seconds=0)
    assert holder_of(path).host == "node2"
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)
    os.utime(path, (time.time() + 3600,) * 2)  # the other host's clock was an hour ahead
    with Lock(path, wait_seconds=0):
        assert holder_of(path).is_local


@pytest.mark.posix
def test_a_holder_that_was_taken_over_knows_it_and_leaves_the_new_record(tmp_path):
    path = tmp_path / "lock"
    with Lock(path) as lock, held_by_another(on_host("node2", lease_seconds=0), path):
        assert lock.was_taken_over()
        lock.release()
        assert holder_of(path).host == "node2"


@pytest.mark.posix
def test_hosts_that_share_no_locks_lose_no_update(tmp_path):
    (tmp_path / "count").write_text("0")
    code = """
input("ready\\n")
for _ in range(100):
    with Lock(path, wait_seconds=100):
        count = path.with_name("count")
        count.write_text(str(int(count.read_text()) + 1))
"""
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(process(on_host(f"node{n}") + code, tmp_path / "lock")) for n in range(3)]
        assert [host.stdout.readline() for host in hosts] == ["ready\n"] * 3
        for host in hosts:
            print(file=host.stdin, flush=True)
        assert [host.wait() for host in hosts] == [0] * 3
    assert (tmp_path / "count").read_text() == "300"


def test_a_claim_that_a_dead_process_left_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_ABANDONED_CLAIM_SECONDS", 0.05)
    (tmp_path / "lock.claim").touch()
    with Lock(tmp_path / "lock"):
        assert os.listdir(tmp_path) == ["lock"]


@pytest.mark.posix
def test_a_forked_child_neither_releases_nor_keeps_the_lock(tmp_path):
    code = """
lock = Lock(path)
if os.fork() == 0:
    lock.release()
    print("forked")
sys.stdin.read()
"""
    with process(code, tmp_path / "lock") as parent:
        parent.stdout.readline()
        assert holder_of(tmp_path / "lock").pid == parent.pid
        parent.kill()
        parent.wait()
        Lock(tmp_path / "lock", wait_seconds=0).release()
