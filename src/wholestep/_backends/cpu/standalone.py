"""A graph as one object file that a C program can link: no Python, no allocation and no threads.

The file exports a function that takes a pointer for each input and output, and then one to scratch memory. The weights
are read-only data. The file may hold code for several processors, among which the function chooses when it runs.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wholestep._backends.cpu import native
from wholestep._backends.cpu.build import scratch_places
from wholestep._backends.cpu.executable import extents
from wholestep._backends.cpu.module import LlvmModule
from wholestep._backends.cpu.processor import MCJIT_FORMAT, Processor, host
from wholestep._backends.cpu.schedule import cpu_plan
from wholestep._backends.cpu.sites import Sites
from wholestep._base.errors import ArgumentError
from wholestep._base.memory import LINE
from wholestep._compiler.pipeline import compiling
from wholestep._graph.core import Graph, Host
from wholestep._graph.indexing import Check

_ARCHITECTURES = {"x86-64": "x86_64", "x86_64": "x86_64", "arm64": "aarch64", "aarch64": "aarch64"}
_POINTER_BYTES = 8
# A failed check reports its values in the words before the table of addresses, so the table starts one line in.
_TABLE_OFFSET = LINE

# This gives the widest variant that the processor can run: 0 for SSE2, 1 for AVX2 and 2 for AVX-512. Bit 12 of leaf 1
# is FMA, and bit 27 says that `xgetbv` exists. Bit 5 of leaf 7 is AVX2, and bits 16, 17, 28, 30 and 31 are AVX-512's
# F, DQ, CD, BW and VL. `xgetbv` tells which registers the operating system saves. A virtual machine takes tens of
# microseconds to answer, so the answer is kept.
_WIDEST_VARIANT = """
@known.variant = internal global i8 -1
define internal i8 @widest.variant() nounwind {
entry:
  %known = load atomic i8, ptr @known.variant monotonic, align 1
  switch i8 %known, label %done [i8 -1, label %ask]
ask:
  %leaf1 = call {i32, i32, i32, i32} asm sideeffect "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"(i32 1, i32 0)
  %flags = extractvalue {i32, i32, i32, i32} %leaf1, 2
  %wanted = and i32 %flags, u0x08001000
  switch i32 %wanted, label %keep [i32 u0x08001000, label %look]
look:
  %leaf7 = call {i32, i32, i32, i32} asm sideeffect "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"(i32 7, i32 0)
  %more = extractvalue {i32, i32, i32, i32} %leaf7, 1
  %saved = call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)
  %avx2 = and i32 %more, 32
  %ymm = and i32 %saved, 6
  %both.avx2 = or i32 %avx2, %ymm
  %has.avx2 = icmp eq i32 %both.avx2, 38
  %avx512 = and i32 %more, u0xD0030000
  %zmm = and i32 %saved, u0xE6
  %both.avx512 = or i32 %avx512, %zmm
  %has.avx512 = icmp eq i32 %both.avx512, u0xD00300E6
  %wide = select i1 %has.avx512, i8 2, i8 1
  %found = select i1 %has.avx2, i8 %wide, i8 0
  br label %keep
keep:
  %new = phi i8 [0, %ask], [%found, %look]
  store atomic i8 %new, ptr @known.variant monotonic, align 1
  br label %done
done:
  %answer = phi i8 [%known, %entry], [%new, %keep]
  ret i8 %answer
}
"""
_CHOICE = """
  %widest = call i8 @widest.variant()
  %is.plain = icmp eq i8 %widest, 0
  %is.avx2 = icmp eq i8 %widest, 1
  %wide = select i1 %is.avx2, ptr @variant.1, ptr @variant.2
  %run = select i1 %is.plain, ptr @variant.0, ptr %wide
"""


class ObjectFile(NamedTuple):
    code: bytes
    scratch_bytes: int
    checks: list[Check]  # the function returns n if the n-th of these fails, counted from 1


def processors_for(target: str | None) -> list[Processor]:
    """The processors to generate code for. The first runs everywhere. On x86-64, AVX2 and AVX-512 follow."""
    here = dataclasses.replace(host(), triple=host().triple.removesuffix(MCJIT_FORMAT))
    if target == "native":
        return [here]
    own, _, system = here.triple.partition("-")
    architecture = _ARCHITECTURES.get(own if target is None else str(target))
    if architecture is None and (triple := re.fullmatch(r"(\w+)-([\w.]+(-[\w.]+){1,2})", str(target), re.ASCII)):
        architecture, system = _ARCHITECTURES.get(triple[1]), triple[2]
    if architecture is None:
        raise ArgumentError(
            f'export.c: the target is {target!r}. Give None, "native", "x86-64", "arm64", or an LLVM triple for one of '
            'those architectures, such as "aarch64-unknown-linux-gnu".'
        )
    if architecture == "aarch64":
        return [Processor(f"aarch64-{system}", "generic", "+neon")]
    plain = Processor(f"x86_64-{system}", "x86-64", "+sse2")
    # These names give the best instruction order. The features that `_WIDEST_VARIANT` ignores are turned off.
    features = "+avx,+avx2,+fma,-bmi,-bmi2,-f16c,-lzcnt,-movbe"
    avx2 = Processor(plain.triple, "x86-64-v3", features)
    avx512 = Processor(plain.triple, "x86-64-v4", f"{features},+avx512f,+avx512dq,+avx512cd,+avx512bw,+avx512vl")
    # llvmlite can assemble that test only on a machine of this architecture.
    return [plain, avx2, avx512] if host().is_x86 else [plain]


def object_file(
    name: str,
    graph: Graph,
    weights: Sequence[Host],
    donated: Mapping[int, int],
    processors: Sequence[Processor],
    data: Mapping[str, bytes],
) -> ObjectFile:
    """The function `name`, for a graph whose first inputs are `weights`. `data` has more read-only symbols to export.

    An output in `donated` starts as a copy of its input, unless both are at one address, and is updated in place.
    """
    arrays = len(graph.inputs) - len(weights) + len(graph.outputs)
    parameters = ", ".join([*(f"ptr %array{n}" for n in range(arrays)), "ptr %scratch"])
    sites = Sites(graph)
    variants = [_variant(n, graph, len(weights), donated, cpu, parameters, sites) for n, cpu in enumerate(processors)]
    constants = {**data, **{f"weight.{n}": weight.tobytes() for n, weight in enumerate(weights)}}
    main = [f'@{key} = constant [{len(x)} x i8] c"{_escaped(x)}", align {LINE}' for key, x in constants.items()]
    main += [f"declare i32 @variant.{n}({parameters})" for n in range(len(variants))]
    detection, choice, callee = (_WIDEST_VARIANT, _CHOICE, "%run") if variants[1:] else ("", "", "@variant.0")
    main += [detection, f"define i32 @{name}({parameters}) nounwind {{", choice]
    main += [f"%status = call i32 {callee}({parameters})", "ret i32 %status", "}"]
    code = native.linked_object_code(["\n".join(main), *(text for text, _ in variants)], processors[0], {name, *data})
    return ObjectFile(code, max(size for _, size in variants), list(sites.checks))


def _variant(
    number: int,
    graph: Graph,
    weights: int,
    donated: Mapping[int, int],
    processor: Processor,
    parameters: str,
    sites: Sites,
) -> tuple[str, int]:
    """The text of `@variant.number`, which is the whole program for one processor, and its bytes of scratch memory."""
    with compiling:
        plan = cpu_plan(graph, donated, processor)
        module = LlvmModule(plan, processor, standalone=True)
    places = scratch_places(plan, module)
    shared, local = extents(places)
    start = _TABLE_OFFSET + -(-len(module.slots) * _POINTER_BYTES // LINE) * LINE  # of the scratch buffers
    inputs = len(graph.inputs) - weights
    pointers = [*(f"@weight.{n}" for n in range(weights)), *(f"%array{n}" for n in range(inputs))]
    addresses = dict(zip(plan.inputs, (f"ptr {pointer}" for pointer in pointers), strict=True))
    lines = [
        f"%bumped = getelementptr i8, ptr %scratch, i64 {LINE - 1}",
        f"%base = call ptr @llvm.ptrmask.p0.i64(ptr %bumped, i64 {-LINE})",
        f"%addresses = getelementptr i8, ptr %base, i64 {_TABLE_OFFSET}",
        f"%local = getelementptr i8, ptr %base, i64 {start + shared}",
    ]
    for position, buffer in enumerate(plan.outputs):
        addresses[buffer] = output = f"ptr %array{inputs + position}"
        if position in donated:
            lines.append(f"call void @copy({output}, ptr {pointers[donated[position]]}, i64 {buffer.bytes})")
    for n, (buffer, place) in enumerate(zip(module.scratch, places, strict=True)):
        lines.append(f"%scratch{n} = getelementptr i8, ptr %base, i64 {start + place.offset}")
        addresses[buffer] = f"i64 {place.offset}" if place.is_local else f"ptr %scratch{n}"
    for buffer, slot in module.slots.items():
        lines += [
            f"%slot{slot} = getelementptr ptr, ptr %addresses, i64 {slot}",
            f"store {addresses[buffer]}, ptr %slot{slot}",
        ]
    statuses = ", ".join(f"i32 {n}" for n in (0, *(sites.number(guard.check) + 1 for guard in module.guards)))
    text = f"""{module.source}
{"".join(f"@weight.{n} = external constant i8{chr(10)}" for n in range(weights))}
@statuses = private constant [{len(module.guards) + 1} x i32] [{statuses}]
declare ptr @llvm.ptrmask.p0.i64(ptr, i64)
{_COPY}
define i32 @variant.{number}({parameters}) nounwind {{
  {chr(10).join(lines)}
  %mode = call i64 @flush()
  %guard = call i64 @steps(ptr %addresses, ptr null, ptr %local, i64 {local}, ptr null)
  call void @restore(i64 %mode)
  %status.at = getelementptr i32, ptr @statuses, i64 %guard
  %status = load i32, ptr %status.at
  ret i32 %status
}}
"""
    attributes = f'"target-cpu"="{processor.cpu}" "target-features"="{processor.features}"'
    return re.sub("(?m)^define .*nounwind", rf"\g<0> {attributes}", text), LINE + start + shared + local


_COPY = """
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
define internal void @copy(ptr %to, ptr %from, i64 %bytes) nounwind noinline {
  %same = icmp eq ptr %to, %from
  %count = select i1 %same, i64 0, i64 %bytes
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %count, i1 false)
  ret void
}
"""


def _escaped(contents: bytes) -> str:
    return "\\" + contents.hex("\\") if contents else ""
