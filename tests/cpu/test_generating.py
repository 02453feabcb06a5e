"""Machine code that is generated in parts, on several threads, and used again by later programs."""

import itertools
import os
import shutil
import threading

import numpy as np
import pytest

import wholestep as ws
from tests.cpu.programs import assert_like_reference, copies, lowered, small_integers, tour
from wholestep._backends.cpu import generating, native
from wholestep._backends.cpu.backend import CpuBackend
from wholestep._backends.cpu.printer import Function


@pytest.fixture(autouse=True)
def sources(monkeypatch, tmp_path):
    """The text of each part that is generated. Every kernel gets a part of its own."""
    monkeypatch.setenv("WHOLESTEP_CACHE", str(tmp_path))
    monkeypatch.setattr(generating, "_LINES_PER_PART", 1)
    monkeypatch.setattr(generating, "_generated", {})
    monkeypatch.setattr(generating, "get_num_threads", lambda: 4)
    seen, object_code = [], native.object_code
    monkeypatch.setattr(native, "object_code", lambda text, *a, **k: seen.append(text) or object_code(text, *a, **k))
    return seen


def run(program):
    return CpuBackend().compile(program.graph, program.donated).run(copies(program))


def chain(*widths):
    weights = [small_integers(a, b) for a, b in itertools.pairwise(widths)]

    def function(x, weights):
        for weight in weights:
            x = x @ weight
        return x

    return lowered(function, small_integers(3, widths[0]), weights)


def kernels_in(sources):
    return sum(text.count("define void @kernel") for text in sources)


def test_a_program_in_many_parts_is_right_when_compiled_and_when_read_from_the_disk(sources):
    program = tour()
    assert_like_reference(run(program), program)
    assert kernels_in(sources) > 10
    sources.clear()
    assert_like_reference(run(program), program)
    assert not sources


@pytest.mark.parametrize("kept", ["in memory", "on disk"])
def test_an_edited_program_generates_only_the_kernels_that_differ(sources, kept, tmp_path):
    run(chain(5, 7, 9, 11, 13))
    assert kernels_in(sources) == 4
    sources.clear()
    if kept == "in memory":
        shutil.rmtree(tmp_path / "code")
    else:
        generating._generated.clear()
    edited = chain(5, 7, 9, 11, 6)
    assert_like_reference(run(edited), edited)
    assert kernels_in(sources) == 1


def test_the_kernels_after_the_last_whole_part_serve_later_programs_too(sources, monkeypatch):
    monkeypatch.setattr(generating, "_ends_part", lambda kernels: len(kernels) == 3)
    run(chain(5, 7, 9, 11, 13))
    sources.clear()
    later = chain(11, 13)
    assert_like_reference(run(later), later)
    assert not any("define internal void @kernel" in text for text in sources) and not kernels_in(sources)


def test_an_edit_moves_only_the_ends_of_parts_that_are_close_to_it(monkeypatch):
    monkeypatch.setattr(generating, "_LINES_PER_PART", 1000)

    def parts(kernels):
        found = [[]]
        for kernel in kernels:
            found[-1].append(kernel)
            found += [[]] * generating._ends_part(found[-1])
        return {tuple(kernel.name for kernel in part) for part in found if part}

    kernels = [Function(f"@kernel.{n}", "", 100, ()) for n in range(400)]
    assert 700 <= 100 * len(kernels) / len(parts(kernels)) <= 1400
    assert len(parts(kernels[:20] + kernels[23:]) - parts(kernels)) <= 4


def test_llvm_skips_passes_until_the_last_block_ends(monkeypatch):
    options = {}
    monkeypatch.setattr(native.llvm, "set_option", lambda _, option: options.update([option.split("=")]))
    with native.skipping_passes():
        with native.skipping_passes():
            pass
        assert set(options.values()) == {"1"}
    assert set(options.values()) == {"0"}


def test_kernels_are_forgotten_at_a_limit(sources, monkeypatch):
    monkeypatch.setattr(generating, "_MAX_REMEMBERED_KERNELS", 2)
    run(chain(5, 7, 9, 11, 13))
    edited = chain(5, 7, 6)
    assert_like_reference(run(edited), edited)
    assert len(generating._generated) == 2


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_reaches_the_caller_and_leaves_no_thread_or_kernel(monkeypatch, error):
    object_code, caller = native.object_code, threading.get_ident()

    def fail(*arguments, **options):
        if error is RuntimeError or threading.get_ident() == caller:
            raise error
        return object_code(*arguments, **options)

    monkeypatch.setattr(native, "object_code", fail)
    if error is KeyboardInterrupt:
        monkeypatch.setattr(generating.Generator, "finish", fail)
    with pytest.raises(error):
        run(chain(5, 7, 9, 11, 13))
    assert not generating._generated
    assert "wholestep-llvm" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_fork_waits_for_the_threads_that_are_inside_llvm(monkeypatch):
    object_code, inside, generated = native.object_code, threading.Event(), []

    def slowly(*arguments, **options):
        inside.set()
        threading.Event().wait(0.05)
        generated.append(code := object_code(*arguments, **options))
        return code

    monkeypatch.setattr(native, "object_code", slowly)
    compiler = threading.Thread(target=ws.jit(lambda x: x @ x, device="cpu"), args=[np.ones((5, 5), np.float32)])
    compiler.start()
    assert inside.wait(60)
    if not (child := os.fork()):
        os._exit(len(generated))
    compiler.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(generated) > 1
