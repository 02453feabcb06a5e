import concurrent.futures
import os
import subprocess
import sys

import numpy as np
import pytest

import wholestep as ws
from tests.cpu.programs import copies, lowered, small_integers
from wholestep._backends import cache
from wholestep._backends.cpu.backend import CpuBackend
from wholestep._backends.cpu.build import Build
from wholestep._backends.cpu.processor import Processor, host

X = small_integers(5, 5)
SCRIPT = """
import sys, numpy as np, wholestep as ws
print(float(ws.jit(lambda x: (x @ x).sum(), device="cpu")(np.ones((9, 9), np.float32))))
print("wholestep._compiler.pipeline" in sys.modules)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_CACHE", str(tmp_path))
    return tmp_path / "code"


@pytest.fixture
def builds(monkeypatch):
    made, image = [], Build.image
    monkeypatch.setattr(Build, "image", lambda self: made.append(self) or image(self))
    return made


def square():
    np.testing.assert_array_equal(ws.jit(lambda x: x @ x, device="cpu")(X), X @ X)


def run_script():
    return subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout.split()


def test_processes_share_entries_and_a_warm_one_never_imports_the_compiler(folder):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        cold = list(threads.map(lambda _: run_script(), range(3)))
    assert {total for total, _ in cold} == {"729.0"} and ["729.0", "True"] in cold
    assert run_script() == ["729.0", "False"]
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry[: len(entry) // 2],
        lambda entry: b"",
        lambda entry: entry[:-99] + bytes([entry[-99] ^ 1]) + entry[-98:],
    ],
    ids=["cut in half", "emptied", "a byte flipped"],
)
def test_a_damaged_entry_is_rebuilt(folder, builds, damage):
    square()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    square()
    square()
    assert len(builds) == 2


def test_an_entry_under_another_name_is_not_run(folder):
    square()
    (first,) = folder.iterdir()
    ws.jit(lambda x: x + x, device="cpu")(X)
    (second,) = set(folder.iterdir()) - {first}
    second.replace(first)
    square()


def test_a_folder_that_cannot_be_written_costs_only_a_compile(folder, builds):
    folder.write_text("a file in the way stops even the superuser")
    square()
    square()
    assert len(builds) == 2


def test_the_key_covers_whatever_changes_the_code(builds):
    def compile_(function, *arguments, processor=None, donate=()):
        program = lowered(function, *arguments, donate=donate)
        return CpuBackend(processor).compile(program.graph, program.donated).run(copies(program))

    for _ in range(2):
        assert not np.signbit(compile_(lambda x: abs(x) * 0.0, X)).any()
        assert np.signbit(compile_(lambda x: abs(x) * -0.0, X)).all()
        compile_(lambda x: abs(x) * 0.0, X, donate=0)
        compile_(lambda x: abs(x) * 0.0, X[:4])
        compile_(lambda x: abs(x) * 0.0, X.astype(np.float64))
        compile_(lambda x: abs(x) * 0.0, X, processor=Processor(host().triple, "generic", ""))
        assert len(builds) == 6


def test_a_new_compiler_reads_no_entry_of_an_old_one(builds, monkeypatch):
    square()
    monkeypatch.setattr(cache, "_source_digest", lambda: b"another release")
    square()
    assert len(builds) == 2


def test_the_entries_used_least_recently_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for age, name in enumerate("abc"):
        before = set(folder.glob("*"))
        cache.fetch([name], lambda: bytes(1000))
        os.utime(*set(folder.glob("*")) - before, (age, age))
    assert cache.fetch(["a"], lambda: b"rebuilt") == bytes(1000)
    cache.fetch(["d"], lambda: bytes(1000))
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 3500
    assert [cache.fetch([name], lambda: b"rebuilt") == b"rebuilt" for name in "acdb"] == [False, False, False, True]


def test_the_folder_is_read_rarely_and_still_keeps_near_its_limit(folder, monkeypatch):
    evict, readings = cache._evict, []
    monkeypatch.setattr(cache, "MAX_BYTES", 200_000)
    monkeypatch.setattr(cache, "_EVICTIONS_PER_FILL", 20)
    monkeypatch.setattr(cache, "_source_digest", bytes)
    monkeypatch.setattr(cache, "_evict", lambda path: readings.append(evict(path)))
    for number in range(400):
        cache.fetch([str(number)], lambda: bytes(1000))
    assert 20 <= len(readings) <= 60
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 1.25 * cache.MAX_BYTES


def test_cached_code_names_the_line_that_an_index_has_moved_to(builds):
    for gap, between in [("", "\n    "), ("\n\n", "\n\n    "), ("", "; ")]:
        source = f"def pick(x, i, j):{gap}\n    a = x[i]{between}b = x[j]\n    return a + b"
        exec(compile(source, "model.py", "exec"), scope := {})
        pick = ws.jit(scope["pick"], device="cpu")
        for code, indices in [("x[i]", (9, 0)), ("x[j]", (0, 9))]:
            line = source[: source.index(code)].count("\n") + 1
            with pytest.raises(ws.BoundsError, match=rf"model\.py:{line}\."):
                pick(X, *np.int32(indices))
    assert len(builds) == 2  # the second came from the cache
