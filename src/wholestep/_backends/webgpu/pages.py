"""Which pages of its arrays a kernel can reach."""

import dataclasses

from wholestep._backends.gpu.control import Job
from wholestep._backends.webgpu.limits import AdapterLimits
from wholestep._base.errors import DeviceError
from wholestep._compiler.expr import Buffer
from wholestep._compiler.index import Load
from wholestep._compiler.plan import Kernel, Store


@dataclasses.dataclass(frozen=True)
class Span:
    """The elements of a buffer from `start` up to `stop`."""

    buffer: Buffer
    start: int
    stop: int

    @classmethod
    def of(cls, access: Load | Store) -> "Span":
        return cls(access.buffer, max(access.index.low, 0), min(access.index.high + 1, access.buffer.size))

    def pages(self, page: int) -> range:
        elements = page // self.buffer.dtype.itemsize
        return range(self.start // elements, (self.stop - 1) // elements + 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Confined(Job):
    """A job that updates only the pages of `window`, and reads no others of that buffer. Stores elsewhere are lost."""

    window: Span = dataclasses.field(kw_only=True)


def confined_buffer(job: Job) -> Buffer | None:
    return job.window.buffer if isinstance(job, Confined) else None


def pages_reached(job: Job, page: int) -> dict[Buffer, list[int]]:
    """The pages of each buffer that a job may touch."""
    reached: dict[Buffer, set[int]] = {}
    for access in (*job.kernel.accesses, *job.flags):
        span = job.window if isinstance(job, Confined) and access.buffer is job.window.buffer else Span.of(access)
        reached.setdefault(access.buffer, set()).update(span.pages(page))
    return {buffer: sorted(pages) for buffer, pages in reached.items()}


def bundle_bytes(buffer: Buffer, elements: int) -> int:
    """The room for that many of a buffer's elements, or for all of them, in a bundle, where none is packed."""
    return min(elements, buffer.size) * max(buffer.dtype.itemsize, 4)


def out_of_reach(kernel: Kernel, limits: AdapterLimits) -> DeviceError:
    return DeviceError(
        f"An operation on an array of {max(x.buffer.bytes for x in kernel.accesses):,} bytes cannot be cut into "
        f"kernels that bind {limits.buffers} buffers of {limits.page:,} bytes, which is all that this device allows. "
        "Hold the array as several smaller ones."
    )
