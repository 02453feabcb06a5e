"""From a plan to a GPU program. A back end with limits of its own cuts the jobs further before it makes launches."""

from wholestep._backends.gpu.control import Job, as_jobs, rewrite_jobs
from wholestep._backends.gpu.program import GpuProgram, Launch, Limits
from wholestep._backends.gpu.rows import old_values_first, schedule_rows
from wholestep._backends.gpu.scatter import Runs, parallel_scatter, schedule_runs, schedule_scatter
from wholestep._backends.gpu.splitting import split_long_rows
from wholestep._backends.gpu.threads import Body, ceil_div
from wholestep._backends.gpu.tiles import choose_tiling, schedule_tiles
from wholestep._base.errors import DeviceError
from wholestep._compiler.axes import coalesce
from wholestep._compiler.plan import Contraction, Kernel, Plan, Scatter


def schedule(plan: Plan, limits: Limits) -> GpuProgram:
    return rewrite_jobs(as_jobs(plan), lambda job: [make_launch(x, limits) for x in parallel_jobs(job, limits)])


def parallel_jobs(job: Job, limits: Limits) -> list[Job]:
    """Jobs that do the same, each with work for many threads and no long loop."""
    return [Job(kernel, job.condition) for kernel in _parallel(job.kernel, limits)]


def make_launch(job: Job, limits: Limits) -> Launch:
    body = _body(job.kernel, limits)
    grid = grid_of(body.group.size, limits.groups)
    return Launch(job.kernel, body.group, body.thread, grid, tuple(body.statements), tuple(body.shared), job.condition)


def grid_of(groups: int, max_along_axis: int) -> tuple[int, int]:
    rows = ceil_div(groups, max_along_axis)
    if rows > max_along_axis:
        raise DeviceError(
            f"A kernel needs {groups} workgroups, and the device can launch {max_along_axis**2}. "
            "Work on smaller arrays."
        )
    return ceil_div(groups, rows), rows


def _parallel(kernel: Kernel, limits: Limits) -> list[Kernel]:
    kernels = [coalesce(kernel)]
    if isinstance(kernels[0], Scatter):
        kernels = parallel_scatter(kernels[0])
    elif any(store.inner for store in kernels[0].stores):
        kernels = old_values_first(kernels[0])
    return [part for x in kernels for part in ([x] if isinstance(x, Scatter | Runs) else split_long_rows(x, limits))]


def _body(kernel: Kernel, limits: Limits) -> Body:
    if isinstance(kernel, Scatter):
        return schedule_scatter(kernel, limits)
    if isinstance(kernel, Runs):
        return schedule_runs(kernel, limits)
    if isinstance(kernel, Contraction) and (tiling := choose_tiling(kernel, limits)):
        return schedule_tiles(kernel, tiling, limits)
    return schedule_rows(kernel, limits)
