"""Counts of what passes between the host and a GPU."""

import dataclasses

from wholestep._backends.interface import Backend
from wholestep._base.forks import new_lock


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransferCounts:
    """What a device has been asked to do. Subtract an earlier reading to get what happened since."""

    uploads: int = 0
    uploaded_bytes: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0
    status_reads: int = 0  # one for each call of a function that checks indices; not among the downloads
    submissions: int = 0  # one for each call: a command buffer or a CUDA graph
    launches: int = 0  # kernels, counting each iteration of a loop

    def __sub__(self, earlier: "TransferCounts") -> "TransferCounts":
        return TransferCounts(**{name: count - getattr(earlier, name) for name, count in vars(self).items()})


class GpuBackend(Backend):
    """A device with memory of its own, which counts its traffic."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._counts = dict(vars(TransferCounts()))
        self._counting = new_lock()

    def count(self, **increments: int) -> None:
        """Add to fields of `TransferCounts`, from any thread."""
        with self._counting:
            for name, increment in increments.items():
                self._counts[name] += increment

    @property
    def counts(self) -> TransferCounts:
        with self._counting:
            return TransferCounts(**self._counts)
