"""Where a tensor's elements lie, and how NumPy sees the same memory."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from wholestep._array import dtypes
from wholestep._graph.core import DType, Host, Shape

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): dtypes.as_dtype("torch", name) for name in _NAMES.split()}


class Unsupported(Exception):
    """Why a step cannot be compiled, as the end of a sentence that starts with "it"."""

    def __init__(self, reason: str, *, may_pass: bool = False) -> None:
        """`may_pass` marks what a later call may not do again, such as filling a cache."""
        super().__init__(reason)
        self.may_pass = may_pass
        self.place: tuple[str, int] | None = None  # the user's file and line


class Geometry(NamedTuple):
    """The places of a tensor's elements in its storage, counted in elements."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Geometry":
        shape = tuple(tensor.shape)
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, tensor.stride(), strict=True))
        return cls(shape, strides, int(tensor.storage_offset()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost. One of size 1 stays in its place."""
        moving = iter(sorted((a for a, size in enumerate(self.shape) if size > 1), key=lambda a: -self.strides[a]))
        return [next(moving) if size > 1 else axis for axis, size in enumerate(self.shape)]

    @property
    def memory_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def without_gaps(self) -> "Geometry":
        """That of a copy, which keeps a layout such as channels-last."""
        return self if self.is_dense else Geometry.of(torch.empty(self.shape, device="meta"))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a stretch of memory with no gap and no overlap."""
        expected = 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True


def reader_for(example: torch.Tensor) -> Callable[[torch.Tensor], Host]:
    """A function from a dense tensor like this one to the NumPy array that shares its memory, in memory order."""
    order, is_bfloat16 = Geometry.of(example).order, example.dtype == torch.bfloat16
    if order == sorted(order) and not is_bfloat16:
        return lambda tensor: (tensor.detach() if tensor.requires_grad else tensor).numpy()
    if not is_bfloat16:
        return lambda tensor: tensor.detach().numpy().transpose(order)
    return lambda tensor: tensor.detach().view(torch.int16).numpy().view(dtypes.bfloat16).transpose(order)


def borrower_for(example: torch.Tensor) -> Callable[[torch.Tensor], Host]:
    """As `reader_for`, for an array that is used only while the tensor keeps its memory.

    It takes a third of the time of `Tensor.numpy`, which also forbids the tensor's storage ever to be resized.
    """
    shape, dtype = Geometry.of(example).memory_shape, DTYPES[example.dtype]
    bytes_at = (ctypes.c_char * example.nbytes).from_address

    def borrow(tensor: torch.Tensor) -> Host:
        buffer: Any = bytes_at(tensor.data_ptr())
        buffer.owner = tensor
        return np.ndarray(shape, dtype, buffer)

    return borrow if example.numel() else lambda tensor: np.empty(shape, dtype)


def maker_for(geometry: Geometry, dtype: torch.dtype) -> Callable[[Any], torch.Tensor]:
    """The inverse of `reader_for`."""
    inverse = np.argsort(geometry.order).tolist()
    if dtype == torch.bfloat16:
        return lambda host: torch.from_numpy(host.view(np.int16).transpose(inverse)).view(dtype)
    return torch.from_numpy if inverse == sorted(inverse) else lambda host: torch.from_numpy(host.transpose(inverse))


def whole_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    """A vector over all of a storage."""
    return torch.empty(0, dtype=dtype).set_(storage)


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    """A vector over the memory from a tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))
