import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.cpu.programs import assert_like_reference, copies, tour
from wholestep._backends.cpu import native, pool
from wholestep._backends.cpu.backend import CpuBackend
from wholestep._backends.cpu.build import Build
from wholestep._backends.cpu.processor import Processor, host

LINUX = "x86_64-unknown-linux-gnu"
AVX512 = Processor(LINUX, "skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl")
ARM64 = Processor("aarch64-unknown-linux-gnu", "generic", "+neon")


@pytest.fixture(scope="module")
def program():
    return tour()


def run(program, processor):
    executable = CpuBackend(processor, guard=True).compile(program.graph, program.donated)
    assert executable.features >= {"row block", "edge tile", "scatter", "scan", "threaded"}
    return executable.run(copies(program))


def test_the_host(program):
    assert_like_reference(run(program, host()), program)


@pytest.mark.skipif(not host().has("avx"), reason="needs an x86-64 host with AVX")
@pytest.mark.parametrize("cpu, features", [("x86-64", "+sse2"), ("sandybridge", "+sse4.2,+avx")])
def test_an_older_x86_64(program, cpu, features):
    processor = Processor(host().triple, cpu, features)
    assembly = Build(program.graph, program.donated, processor).describe()["assembly"]
    assert "vfmadd" not in assembly and ("%ymm" in assembly) == processor.has("avx")
    assert_like_reference(run(program, processor), program)


def test_the_schedules_for_avx512_give_right_answers_when_narrower_registers_run_them(program):
    wide = Processor(host().triple, host().cpu, host().features + ",")
    vars(wide).update(vector_bytes=AVX512.vector_bytes, registers=AVX512.registers)
    assert_like_reference(run(program, wide), program)


@pytest.mark.parametrize(
    "processor, magic, multiply",
    [
        (AVX512, b"\x7fELF", r"vfmadd231ps\s.*%zmm2\d"),
        (Processor("arm64-apple-macosx12.0", "apple-m1", ""), b"\xcf\xfa\xed\xfe", r"fmla\.4s\s+v2\d"),
        (
            Processor("x86_64-apple-macosx12.0", "haswell", "+avx,+avx2,+fma"),
            b"\xcf\xfa\xed\xfe",
            r"vfmadd231ps\s.*%ymm",
        ),
    ],
    ids=["avx-512", "macos on arm64", "macos on x86-64"],
)
def test_other_targets_compile_to_their_own_vector_instructions(program, processor, magic, multiply):
    source = Build(program.graph, program.donated, processor).module.source
    assert re.search(multiply, native.assembly(source, processor))
    assert native.object_code(source, processor).startswith(magic)
    assert native.object_code(pool.source(processor), processor).startswith(magic)


def test_arm64_under_emulation(program, tmp_path):
    compiler, emulator = map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))
    if not (compiler and emulator):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs qemu-user and gcc-aarch64-linux-gnu")
    image = Build(program.graph, program.donated, ARM64).image()
    parts = [tmp_path / f"part{number}.o" for number in range(len(image.objects))]
    for path, code in zip(parts, image.objects, strict=True):
        path.write_bytes(code)
    (tmp_path / "pool.o").write_bytes(native.object_code(pool.source(ARM64), ARM64))
    layout = [f"-D{name}={getattr(pool, '_' + name)}" for name in ("RUN", "THREADS", "MUTEX", "CONDITION")]
    sources = [Path(__file__).with_name("runner.c"), *parts, "pool.o"]
    subprocess.run(
        [compiler, "-static", "-pthread", *layout, *sources, "-lm", "-o", "runner"], cwd=tmp_path, check=True
    )

    arrays = [*program.inputs, *(np.zeros(*y.type) for y in program.graph.outputs)]
    header = 64 * (len(arrays) + len(image.places) + 1)
    *starts, arena = np.cumsum([header, *(-(-array.nbytes // 64) * 64 for array in arrays)]).tolist()
    shared, local = (max(p.offset + p.bytes for p in image.places if p.is_local == kind) for kind in (False, True))
    buffers = [(start, 0) for start in starts] + [
        (p.offset + arena * (not p.is_local), p.is_local) for p in image.places
    ]
    memory = bytearray(arena + shared)
    words = np.array([len(memory), len(buffers), local, *np.ravel(buffers)], np.int64)
    for start, array in [(0, words), *zip(starts, arrays, strict=True)]:
        memory[start : start + array.nbytes] = array.tobytes()
    after = subprocess.run([emulator, tmp_path / "runner"], input=memory, capture_output=True, check=True).stdout
    results = [np.ndarray(array.shape, array.dtype, after, start) for start, array in zip(starts, arrays, strict=True)]
    assert_like_reference(results[len(program.inputs) :], program)
