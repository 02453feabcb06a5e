"""From a graph to shaders and the places of their scratch buffers. Nothing here needs an adapter."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from wholestep._backends.gpu.control import Job, as_jobs, rewrite_jobs
from wholestep._backends.gpu.program import GpuProgram, Launch
from wholestep._backends.gpu.schedule import make_launch, parallel_jobs
from wholestep._backends.gpu.threads import ceil_div
from wholestep._backends.webgpu.bindings import sorted_in_pieces, within_bindings
from wholestep._backends.webgpu.limits import AdapterLimits
from wholestep._backends.webgpu.pages import pages_reached
from wholestep._backends.webgpu.printer import Shader, print_shader
from wholestep._backends.webgpu.splitting import short_launches
from wholestep._base.errors import DeviceError
from wholestep._compiler import arena
from wholestep._compiler.expr import Buffer, Op
from wholestep._compiler.index import Reduction
from wholestep._compiler.pipeline import compiling
from wholestep._compiler.plan import Kernel, Plan, Scatter, Step

_FLOAT64 = np.dtype(np.float64)


@dataclasses.dataclass(frozen=True)
class Compiled:
    program: GpuProgram
    shaders: Mapping[Launch, Shader]
    blocks: Sequence[int]  # the size of each block of scratch memory
    places: Mapping[Buffer, tuple[int, int]]  # the block and the offset at which each scratch buffer starts


def compile_plan(plan: Plan, limits: AdapterLimits, device: str) -> Compiled:
    for kernel in plan.kernels:
        _refuse_float64(kernel, device)
    with compiling:
        jobs = rewrite_jobs(as_jobs(plan), lambda job: sorted_in_pieces(job, limits))
        jobs = rewrite_jobs(jobs, lambda job: parallel_jobs(job, limits.schedule))
        jobs = rewrite_jobs(jobs, lambda job: within_bindings(job, limits))
        scratch = set(jobs.scratch)
        shaders: dict[Launch, Shader] = {}

        def launch_for(job: Job) -> list[Launch]:
            launch = make_launch(job, limits.schedule)
            if launch.wide:
                raise DeviceError(
                    f"{device} counts elements in 32 bits, and an operation{_where(job.kernel)} goes beyond "
                    f"{2**32 - 1:,} of them. Work on smaller arrays, such as a smaller batch."
                )
            pieces, pages = short_launches(launch, limits.groups), pages_reached(job, limits.page)
            shaders.update({piece: print_shader(piece, pages, limits.page, scratch) for piece in pieces})
            return pieces

        program = rewrite_jobs(jobs, launch_for)
        return Compiled(program, shaders, *_place(program.steps, program.scratch, limits))


def _refuse_float64(kernel: Kernel, device: str) -> None:
    """A float64 is held as its bits, so it can be moved and cast, exactly. Nothing else is."""
    names = [kernel.op] if isinstance(kernel, Scatter) and kernel.op and kernel.writes[0].dtype == _FLOAT64 else []
    for expr in kernel.expressions:
        if isinstance(expr, Op | Reduction) and expr.args[0].dtype == _FLOAT64:
            names.append(expr.name if isinstance(expr, Op) else expr.op)
    if name := next((name for name in names if name not in ("cast", "bitcast")), None):
        raise DeviceError(
            f"{device} has no float64 arithmetic, and the program needs it for {name}{_where(kernel)}. Cast the "
            "arrays with .astype(ws.float32) before anything else is done with them, or use the cpu or cuda device."
        )


def _where(kernel: Kernel) -> str:
    return next((f" (near {os.path.basename(file)}:{line})" for file, line, _ in kernel.origins), "")


def _place(
    steps: Sequence[Step], scratch: Sequence[Buffer], limits: AdapterLimits
) -> tuple[list[int], dict[Buffer, tuple[int, int]]]:
    """Usually one block holds everything. No block is longer than a page, and a buffer that is takes several."""
    page = limits.page
    blocks: list[int] = []
    places: dict[Buffer, tuple[int, int]] = {}

    def add(offsets: Mapping[Buffer, int], size: int) -> None:
        first = len(blocks)
        blocks.extend([0] * ceil_div(size, page))
        for buffer, offset in offsets.items():
            places[buffer] = first + offset // page, offset % page
            end = offset + ceil_div(buffer.bytes, 4) * 4
            for number in range(offset // page, ceil_div(end, page)):
                blocks[first + number] = max(blocks[first + number], min(page, end - number * page))

    def add_small(buffers: Collection[Buffer]) -> None:
        offsets, size = arena.place(steps, buffers, limits.alignment)
        if size <= page:
            return add(offsets, size)
        by_size = sorted(buffers, key=lambda buffer: buffer.bytes)
        add_small(by_size[: len(by_size) // 2])
        add_small(by_size[len(by_size) // 2 :])

    add(*arena.place(steps, [buffer for buffer in scratch if buffer.bytes > page // 2], page))
    add_small([buffer for buffer in scratch if buffer.bytes <= page // 2])
    return blocks, places
