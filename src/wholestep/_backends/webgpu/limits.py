"""What an adapter allows."""

import dataclasses
from collections.abc import Mapping

from wholestep._backends.gpu.program import Limits

_MOST_THREADS = 256  # larger workgroups leave a thread too few registers for a tile
_MOST_BUFFERS = 30  # Metal has 31 slots, and wgpu takes one for the arrays' sizes even where it reports all 31
_LARGEST_PAGE = 2**30
_FLAG_BYTES = 16  # of workgroup memory, through which a conditional kernel tells its threads whether to run


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdapterLimits:
    """The defaults are WebGPU's, which are all that an adapter need offer."""

    buffers: int = 8  # storage buffers bound to one kernel
    binding_bytes: int = 2**27
    buffer_bytes: int = 2**28
    alignment: int = 256  # of a binding's offset
    threads: int = 256
    shared_bytes: int = 16384
    groups: int = 65535

    @classmethod
    def of(cls, named: Mapping[str, int]) -> "AdapterLimits":
        """From wgpu's dictionary of limits."""
        limits = cls(**{field: named[name] for field, name in _NAMES.items()})
        threads = min(limits.threads, named["max-compute-workgroup-size-x"])
        return dataclasses.replace(limits, threads=threads, buffers=min(limits.buffers, _MOST_BUFFERS))

    def named(self) -> dict[str, int]:
        """As wgpu's dictionary. A device that is opened with it refuses anything beyond these limits."""
        named = {name: getattr(self, field) for field, name in _NAMES.items()}
        return named | {"max-compute-workgroup-size-x": self.threads}

    @property
    def page(self) -> int:
        """Arrays are held in pages of this many bytes, each a buffer that can be bound whole."""
        return _power_of_two_within(min(self.binding_bytes, self.buffer_bytes, _LARGEST_PAGE))

    @property
    def shuffled_bytes(self) -> int:
        """How much a kernel may jump about with no sweep. The other half of a bundle is for what it reads in order."""
        return self.page // 2

    @property
    def schedule(self) -> Limits:
        threads = _power_of_two_within(min(self.threads, _MOST_THREADS))
        return Limits(threads, self.shared_bytes - _FLAG_BYTES, self.groups)


_NAMES = {
    "buffers": "max-storage-buffers-per-shader-stage",
    "binding_bytes": "max-storage-buffer-binding-size",
    "buffer_bytes": "max-buffer-size",
    "alignment": "min-storage-buffer-offset-alignment",
    "threads": "max-compute-invocations-per-workgroup",
    "shared_bytes": "max-compute-workgroup-storage-size",
    "groups": "max-compute-workgroups-per-dimension",
}


def _power_of_two_within(number: int) -> int:
    return 1 << (number.bit_length() - 1)
