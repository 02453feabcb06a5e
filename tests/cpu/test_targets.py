import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import wholestep as ws
from tests.cpu.programs import (
    assert_exact,
    assert_like_reference,
    copies,
    reference,
    small_integers,
    tour,
    with_gradients,
)
from tests.fuzz import generate, moves
from tests.fuzz.check import lowered
from tests.fuzz.reference import Reference
from wholestep import nn
from wholestep._backends.cpu import native, pool
from wholestep._backends.cpu.backend import CpuBackend
from wholestep._backends.cpu.build import Build
from wholestep._backends.cpu.processor import Processor, host
from wholestep._backends.cpu.schedule import cpu_plan
from wholestep._compiler.plan import Contraction
from wholestep._compiler.text import plan_text
from wholestep._transforms.jit import Lowered

LINUX = "x86_64-unknown-linux-gnu"
AVX512 = Processor(LINUX, "skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl")
AVX512_BF16 = Processor(LINUX, "cooperlake", AVX512.features + ",+avx512bf16")
ARM64 = Processor("aarch64-unknown-linux-gnu", "generic", "+neon")
ARM64_BF16 = Processor(ARM64.triple, "generic", "+neon,+bf16")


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


@pytest.mark.skipif(not host().has("avx2"), reason="needs an x86-64 host with AVX2")
def test_booleans_are_transposed_in_registers_that_have_no_masks():
    x, processor = small_integers(19, 35), Processor(host().triple, "haswell", "+avx,+avx2,+fma")
    assert_exact(lambda mask, y: (mask.T, ws.where(mask.T, y, 0)), x > 0, x.T.copy(), processor=processor)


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


def run_under_emulation(program, processor, tmp_path):
    compiler, emulator = map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))
    if not (compiler and emulator):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs qemu-user and gcc-aarch64-linux-gnu")
    image = Build(program.graph, program.donated, processor).image()
    parts = [tmp_path / f"part{number}.o" for number in range(len(image.objects))]
    for path, code in zip(parts, image.objects, strict=True):
        path.write_bytes(code)
    (tmp_path / "pool.o").write_bytes(native.object_code(pool.source(ARM64), ARM64))
    layout = [f"-DRUN={pool._RUN}", f"-DTHREADS={pool.THREADS}"]
    sources = [Path(__file__).with_name("runner.c"), *parts, "pool.o"]
    subprocess.run(
        [compiler, "-static", "-pthread", *layout, *sources, "-lm", "-o", "runner"], cwd=tmp_path, check=True
    )

    arrays = [*program.inputs, *(np.zeros(*y.type) for y in program.graph.outputs)]
    header = 64 * (len(arrays) + len(image.places) + 1)
    *starts, arena = np.cumsum([header, *(-(-array.nbytes // 64) * 64 for array in arrays)]).tolist()
    shared, local = (
        max([0, *(p.offset + p.bytes for p in image.places if p.is_local == kind)]) for kind in (False, True)
    )
    buffers = [(start, 0) for start in starts] + [
        (p.offset + arena * (not p.is_local), p.is_local) for p in image.places
    ]
    memory = bytearray(arena + shared)
    words = np.array([len(memory), len(buffers), local, *np.ravel(buffers)], np.int64)
    for start, array in [(0, words), *zip(starts, arrays, strict=True)]:
        memory[start : start + array.nbytes] = array.tobytes()
    after = subprocess.run([emulator, tmp_path / "runner"], input=memory, capture_output=True, check=True).stdout
    results = [np.ndarray(array.shape, array.dtype, after, start) for start, array in zip(starts, arrays, strict=True)]
    return results[len(program.inputs) :]


def test_arm64_under_emulation(program, tmp_path):
    assert_like_reference(run_under_emulation(program, ARM64, tmp_path), program)


def bfloat16_products(a, b, images, filters):
    def convolve(images, filters):
        return nn.conv2d(images, filters, stride=(1, 2), padding=1, groups=2)

    odd_length, thin = a[:, 1:] @ b[1:], (a @ b[:, 0], a[:2] @ a[:2].T, a[:3] @ b[:, :3])
    return with_gradients(ws.matmul)(a, b), with_gradients(convolve)(images, filters), odd_length, thin


def program_of_bfloat16_products():
    """The integers need rounding to become bfloat16, but their sums are exact, however an instruction rounds."""
    shapes = (26, 40), (40, 18), (4, 8, 5, 6), (12, 4, 3, 3)
    arguments = [
        small_integers(*shape) * (257, 1)[n % 2] + small_integers(*shape, seed=1) for n, shape in enumerate(shapes)
    ]
    return ws.jit(bfloat16_products, device="interpreter", product_dtype=ws.bfloat16)._lower(*arguments)


@pytest.mark.slow
def test_bfloat16_products_use_the_instruction_of_avx512():
    program = program_of_bfloat16_products()
    assert "vdpbf16ps" in Build(program.graph, program.donated, AVX512_BF16).describe()["assembly"]
    if host().has("avx512bf16"):
        outputs = CpuBackend(guard=True).compile(program.graph, program.donated).run(copies(program))
        for found, expected in zip(outputs, reference(program), strict=True):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_bfloat16_products_use_arms_instruction_under_emulation(tmp_path):
    program = program_of_bfloat16_products()
    build = Build(program.graph, program.donated, ARM64_BF16)
    products = [kernel.total.body.name for kernel in build.plan.kernels if isinstance(kernel, Contraction)]
    assert products.count("mul") == 1 < 8 <= products.count("pair_dot")
    for found, expected in zip(run_under_emulation(program, ARM64_BF16, tmp_path), reference(program), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_blocked_attention_in_bfloat16_under_emulation(tmp_path):
    arguments = [small_integers(2, length, 8, seed=n) / 2 for n, length in enumerate((64, 256, 256))]
    attend = with_gradients(lambda *x: nn.scaled_dot_product_attention(*x, is_causal=True))
    program = ws.jit(attend, device="interpreter", product_dtype=ws.bfloat16)._lower(*arguments)
    for found, expected in zip(run_under_emulation(program, ARM64_BF16, tmp_path), reference(program), strict=True):
        np.testing.assert_allclose(found, expected, atol=2**-7 * np.abs(expected).max())


@pytest.mark.slow
def test_the_fuzzers_bfloat16_products_under_emulation(tmp_path):
    programs = (generate.build(random.Random(seed), "odd", [moves.rounded_product] * 2) for seed in range(100))
    paired = (x for x in map(lowered, programs) if "pair_dot" in plan_text(cpu_plan(x[0], {}, ARM64_BF16)))
    for _ in range(3):
        graph, _, inputs = next(paired)
        outputs = run_under_emulation(Lowered(None, graph, {}, inputs), ARM64_BF16, tmp_path)
        assert Reference(graph, inputs).mismatch(outputs) is None


@pytest.mark.parametrize("capabilities, has_it", [(0x7FFF, True), (0x3FFF, False)])
def test_linux_says_whether_an_arm64_host_has_bfloat16_instructions(capabilities, has_it, monkeypatch):
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: ARM64.triple)
    monkeypatch.setattr("wholestep._backends.cpu.processor._linux_capabilities", lambda: capabilities)
    assert host.__wrapped__().has("bf16") == has_it
