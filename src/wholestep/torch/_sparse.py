"""The product of a sparse matrix from outside the step, such as a graph's adjacency matrix, and a dense one.

It is recorded as a gather and a scatter on the sparse matrix's own indices and values, which are dense tensors.
"""

from typing import Any

import torch

from wholestep._transforms.reads.watch import Contents
from wholestep.torch import _private
from wholestep.torch._recording import Recording

_PRODUCTS = (torch.sparse.mm, _private.SPARSE_PRODUCT, torch.spmm, torch.mm, torch.matmul)
_METHODS = (torch.Tensor.mm, torch.Tensor.matmul, torch.Tensor.__matmul__)


def dense_form(recording: Recording, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a call, or `NotImplemented` if it is not such a product."""
    if (function not in _PRODUCTS and function not in _METHODS) or kwargs or len(args) != 2:
        return NotImplemented
    matrix, dense = args
    with recording.pausing():
        if not _is_product(matrix, dense):
            return NotImplemented
        parts = _private.parts_of_sparse(matrix)
        form = _form(matrix)
    recording.checks.append(Contents("a sparse matrix", lambda: _form(matrix) == form, subject=parts))
    rows, columns, values = parts
    if matrix.layout == torch.sparse_csr:
        rows = torch.repeat_interleave(rows.diff(), output_size=len(columns))
    products = dense.index_select(0, columns) * values[:, None]
    return dense.new_zeros(matrix.shape[0], dense.shape[1]).index_add(0, rows, products)


def _is_product(matrix: Any, dense: Any) -> bool:
    """Anything that PyTorch would reject is left to it."""
    if not (isinstance(matrix, torch.Tensor) and matrix.layout in (torch.sparse_coo, torch.sparse_csr)):
        return False
    is_plain = matrix.is_cpu and matrix.ndim == matrix.sparse_dim() == 2 and not matrix.requires_grad
    is_dense = isinstance(dense, torch.Tensor) and dense.layout == torch.strided and dense.ndim == 2
    return is_plain and is_dense and (len(dense), dense.dtype) == (matrix.shape[1], matrix.dtype)


def _form(matrix: torch.Tensor) -> Any:
    """An operation in place may give a sparse matrix other memory."""
    return matrix.shape, matrix.requires_grad, [(x.data_ptr(), x.shape) for x in _private.parts_of_sparse(matrix)]
