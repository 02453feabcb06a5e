"""Rewrite kernels until none binds more buffers than the adapter allows.

An array is held in pages, and a kernel binds each page that its indices can reach. For one that reaches too many,
there are three remedies, and the first that applies is taken:

1. Its smallest operands are bundled into one buffer.
2. An access that jumps about, as a gather does, gets kernels of its own, which sweep the array some pages at a time.
3. It is cut in half, which halves what its other accesses reach.
"""

import dataclasses
from typing import TypeVar

from wholestep._backends.gpu.control import Job
from wholestep._backends.gpu.scatter import Runs, entries_and_features, is_sorted
from wholestep._backends.gpu.splitting import split_rows
from wholestep._backends.webgpu.bundles import bundled
from wholestep._backends.webgpu.limits import AdapterLimits
from wholestep._backends.webgpu.pages import Confined, bundle_bytes, confined_buffer, out_of_reach, pages_reached
from wholestep._backends.webgpu.sweeps import jumps_too_far, swept
from wholestep._compiler.expr import walk
from wholestep._compiler.index import Axis, Index, Load, counter, volume
from wholestep._compiler.plan import Kernel, Scatter

_Kernel = TypeVar("_Kernel", bound=Kernel)
_KEY_BYTES = 4
_WORTH_A_CUT = 0.75  # the most that a half may keep of what a scatter shuffles


def within_bindings(job: Job, limits: AdapterLimits) -> list[Job]:
    """Jobs that do the same, each within the limits."""
    if sum(map(len, pages_reached(job, limits.page).values())) <= limits.buffers:
        return [job]
    if kernels := bundled(job, limits):
        jobs = [dataclasses.replace(job, kernel=kernel) for kernel in kernels]
    elif not isinstance(job, Confined) and jumps_too_far(job.kernel, limits):
        jobs = list(swept(job, limits))
    else:
        jobs = [dataclasses.replace(job, kernel=kernel) for kernel in _halved(job, limits)]
    return [part for each in jobs for part in within_bindings(each, limits)]


def sorted_in_pieces(job: Job, limits: AdapterLimits) -> list[Job]:
    """Jobs that do the same, in which no scatter that is yet to be sorted will shuffle more than a bundle holds.

    Once sorted, it jumps about all its updates, and no cut helps. A sweep would store a row for every index, even
    where many indices share one, as those of a bag do.
    """
    kernel = job.kernel
    if not (isinstance(kernel, Scatter) and is_sorted(kernel)) or _shuffled(kernel) <= limits.shuffled_bytes:
        return [job]
    entries, _ = entries_and_features(kernel)
    ordered = () if kernel.op else kernel.stores[0].inner[1:]  # the last of several sets must still come last
    cuts = [_halves(kernel, axis) for axis in entries if axis not in ordered]
    halves = min(cuts, key=lambda halves: _shuffled(halves[1]))
    if _shuffled(halves[1]) > _WORTH_A_CUT * _shuffled(kernel):
        return [job]
    return [piece for half in halves for piece in sorted_in_pieces(Job(half, job.condition), limits)]


def _shuffled(kernel: Scatter) -> int:
    """The bytes that it takes in order, and would jump about once sorted: its keys, indices and updates."""
    entries, _ = entries_and_features(kernel)

    def moves(atom: Index) -> bool:
        return not atom.axes.isdisjoint(entries) and not any(isinstance(x, Load) for x in walk([atom]))

    return _KEY_BYTES * volume(entries) + sum(
        bundle_bytes(load.buffer, sum(abs(c) * (atom.high - atom.low) for atom, c in load.index.terms if moves(atom)))
        for load in kernel.loads
    )


def _halved(job: Job, limits: AdapterLimits) -> list[Kernel]:
    """Kernels that do the same, cut along the axis that carries an access farthest through memory."""
    kernel = job.kernel
    cuttable = {*kernel.axes, *kernel.stores[0].inner} if isinstance(kernel, Scatter) else set(kernel.axes)
    reaches = [
        (abs(coefficient) * (axis.size - 1) * access.buffer.dtype.itemsize, axis)
        for access in kernel.accesses
        for axis, coefficient in access.index.terms
        if isinstance(axis, Axis) and axis.size > 1 and access.buffer is not confined_buffer(job)
        if axis in cuttable or not isinstance(kernel, Scatter | Runs)
    ]
    if not reaches:
        raise out_of_reach(kernel, limits)
    _, axis = max(reaches, key=lambda each: each[0])
    if axis not in cuttable:
        return split_rows(kernel, 2)
    if axis not in kernel.axes:
        axis = next(x for x in kernel.stores[0].inner if x.size > 1)  # only the outermost keeps the order
    return _halves(kernel, axis)


def _halves(kernel: _Kernel, axis: Axis) -> list[_Kernel]:
    half = axis.size // 2
    return [kernel.substitute({axis: counter(half)}), kernel.substitute({axis: counter(axis.size - half) + half})]
