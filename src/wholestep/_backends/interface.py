"""What every back end offers to `jit`."""

import abc
import ctypes
import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from wholestep._base.collecting import collecting_rarely
from wholestep._base.progress import showing_progress
from wholestep._graph.core import DType, Graph, Host, Origin, Shape


class DeviceArray(abc.ABC):
    """The contents of an array in a GPU's memory, which is freed with the last reference to this object."""

    shape: Shape
    dtype: DType
    backend: "Backend"

    @abc.abstractmethod
    def to_host(self) -> Host:
        """A new NumPy array with the same contents."""

    def start_download(self) -> Callable[[], Host]:
        """Queue the copy that `to_host` makes. The function that is returned waits for it, and not for later work."""
        return self.to_host

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Host:
        return self.to_host() if dtype is None else self.to_host().astype(dtype, copy=False)


Storage: TypeAlias = Host | DeviceArray


@dataclasses.dataclass(frozen=True)
class KernelProfile:
    name: str
    seconds: float
    flops: int
    bytes: int
    origins: tuple[Origin, ...]


class Progress(enum.Enum):
    """What has become of the donated inputs of a call that raised."""

    UNTOUCHED = enum.auto()
    PARTWAY = enum.auto()  # they may hold anything
    FINISHED = enum.auto()  # each holds its output, or else all are untouched


def record_progress(error: BaseException, progress: Progress) -> None:
    """Note how far a call had got when it raised `error`. The error may be anyone's, such as a signal handler's."""
    vars(error)["_wholestep_progress"] = progress


def progress_of(error: BaseException) -> Progress:
    """How far the call that has just raised `error` had got. It removes the note, and without one assumes the worst."""
    progress: Progress = vars(error).pop("_wholestep_progress", Progress.PARTWAY)
    return progress


class Executable(abc.ABC):
    """A graph made ready to run on one device."""

    # Whether a signal handler may run while the donated inputs are partly overwritten.
    pauses_while_overwriting = False

    @abc.abstractmethod
    def run(self, inputs: tuple[Storage, ...]) -> list[Storage]:
        """Compute the outputs. Each input is on this device, or is an aligned C-contiguous native NumPy array.

        A donated input must be writable and share memory with no other input; it may come back as its output. No
        other input is written or kept, and no output shares memory with one, or with another output. A failed
        `Check` raises `BoundsError`, and leaves every input as it was, as does a host call that raises. A signal
        handler may raise at any point. `progress_of` tells what any exception has left of the donated inputs.
        """

    def share_threads_with(self, library: ctypes.CDLL) -> None:  # noqa: B027
        """Run on the threads of a library's OpenMP, if it has one and this device has threads."""


class Backend(abc.ABC):
    """One device."""

    name: str  # as users write it, such as "cpu" or "cuda:0"

    @abc.abstractmethod
    def compile(self, graph: Graph, donated: Mapping[int, int]) -> Executable:
        """`donated` maps the position of an output to that of an input of its type, whose memory it may take."""

    def upload(self, host: Host) -> Storage:
        """The contents of a C-contiguous array on this device. It may be `host` itself."""
        return host

    def copy(self, storage: Storage) -> Storage:
        """A copy, on this device, of something that is on it already."""
        assert not isinstance(storage, DeviceArray)
        return storage.copy()

    def describe(self, graph: Graph, donated: Mapping[int, int]) -> dict[str, str]:
        """The text of each level below the graph that this device has: "plan", "loops", "source", "assembly"."""
        return {}

    @abc.abstractmethod
    def profile(
        self, graph: Graph, donated: Mapping[int, int], inputs: tuple[Storage, ...], repeats: int
    ) -> list[KernelProfile]:
        """The time that each kernel takes in one run, in order. No input is written."""


def compile_graph(backend: Backend, graph: Graph, donated: Mapping[int, int]) -> Executable:
    """`backend.compile`, for a graph that may be large and that a user is waiting for."""
    with collecting_rarely(), showing_progress():
        return backend.compile(graph, donated)
