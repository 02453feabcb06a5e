"""Every use of a name that PyTorch keeps private. A new release of PyTorch can break only this file."""

import contextlib
import ctypes
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._ops import HigherOrderOperator, OpOverload
from torch.optim import _adafactor, asgd
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDispatchMode"]

without_dispatch_modes: Callable[[], Any] = _disable_current_modes
without_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
SPARSE_PRODUCT = torch._C._sparse._sparse_mm  # what `torch.sparse.mm` calls
FUSED_SGD, FUSED_ADAGRAD = torch._fused_sgd_, torch._fused_adagrad_
FUSED_ADAM, FUSED_ADAMW = torch._fused_adam_, torch._fused_adamw_
MODULES_THAT_CALL_MIN_AND_MAX = (_adafactor, asgd)
# The files whose frames lie between a call of an operation and a mode that intercepts it.
PLUMBING = ("_dynamo", "_compile.py", "_ops.py", "_tensor.py", "overrides.py", "utils")
DECORATORS = os.path.join("utils", "_contextlib.py")
NATIVE_MODULE, GRAD_MODE_SETTER = torch._C.__name__, torch._C._set_grad_enabled.__name__
COMPILED_REGION = "compile_wrapper"  # the name of the function that `torch.compile` returns, in its code
LAST_RATES = "_last_lr"  # the field of a scheduler that `get_last_lr` returns
DLPACK_EXPORTERS = ("_to_dlpack", "_to_dlpack_versioned")
UNPACK_SEQUENCE = torch._pad_packed_sequence.__name__
hooks_of = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
# The numbers of references from PyTorch's C++ code to a tensor, and to a storage that is given by its handle.
owners_of_tensor, owners_of_storage = torch.Tensor._use_count, torch._C._storage_Use_Count
handle_of = operator.attrgetter("_cdata")
function_modes: Callable[[], int] = torch._C._len_torch_function_stack  # a default device is one
note_changes_in_place: Callable[[Sequence[torch.Tensor]], None] = torch._C._increment_version


class Parameter(NamedTuple):
    name: str
    is_written: bool


@functools.cache
def parameters_of(operation: OpOverload) -> tuple[Parameter, ...]:
    return tuple(Parameter(p.name, bool(p.alias_info and p.alias_info.is_write)) for p in operation._schema.arguments)


@functools.cache
def name_of(operation: OpOverload) -> str:
    """Such as "add.Tensor". One from outside ATen has its library in front, as in "torchvision::nms.default"."""
    return f"{operation._schema.name.removeprefix('aten::')}.{operation._overloadname}"


@functools.cache
def is_composite(operation: OpOverload) -> bool:
    """Whether it only calls others. Autograd takes those apart first, except in inference mode or a decomposition."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operation.name())
    return has_kernel("CompositeImplicitAutograd") and not (
        has_kernel("CPU") or has_kernel("CompositeExplicitAutograd")
    )


def decomposition_of(operation: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's own definition of an operation in terms of others."""
    if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), "CompositeImplicitAutograd"):
        return operation.decompose
    return _core_decompositions().get(operation) or decomposition_table.get(operation)


@functools.cache
def _core_decompositions() -> dict[Any, Any]:
    plain_forms = {
        torch.ops.prims.copy_to.default: torch.Tensor.copy_,
        torch.ops.aten._efficientzerotensor.default: torch.zeros,  # the original has no memory
        torch.ops.aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
        torch.ops.aten.allclose.default: lambda *args, **kwargs: bool(torch.isclose(*args, **kwargs).all()),
    }
    return dict(core_aten_decompositions()) | plain_forms


def is_member_table(field: str) -> bool:
    """Whether a field of a module holds its submodules, its parameters or its buffers."""
    return field in ("_modules", "_parameters", "_buffers")


def is_hook_table(field: str) -> bool:
    """Whether a field of a module or an optimiser is a table of hooks. Those are changed, but never replaced."""
    return field.startswith("_") and ("hooks" in field or field == "_non_persistent_buffers_set")


def scripted_fields(thing: Any) -> list[str]:
    """The tensors, numbers and flags of a TorchScript module, such as `training`. They are not in its `__dict__`."""
    if not isinstance(thing, torch.jit.ScriptModule):
        return []
    names = torch._C.ConcreteModuleType.from_jit_type(thing._c._type()).get_attributes()
    return [name for name in names if isinstance(getattr(thing, name, ()), torch.Tensor | int | float | str | None)]


def schedulers_in(scheduler: Any) -> list[Any]:
    """A scheduler, and then any that it steps, as a `SequentialLR` does."""
    return [scheduler, *(x for inner in vars(scheduler).get("_schedulers", ()) for x in schedulers_in(inner))]


def global_hook_tables() -> list[Any]:
    modules = (torch.nn.modules.module, torch.optim.Optimizer.step.__globals__)
    namespaces = [vars(module) if not isinstance(module, dict) else module for module in modules]
    return [x for names in namespaces for name, x in names.items() if name.startswith("_global") and "hooks" in name]


def running_backward_node() -> Any:
    """The node of the autograd graph whose backward pass is running, if any is."""
    return torch._C._current_autograd_node()


def serial_number(node: Any = None) -> int:
    """That of an autograd node, or without one, that of the latest node to have been made."""
    return torch._C._autograd._get_sequence_nr() - 1 if node is None else int(node._sequence_nr())


def has_lost_saved_tensors(node: Any) -> bool:
    """Whether a tensor that an autograd node has saved has been freed by a backward pass, or changed in place."""
    try:
        for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            saved = getattr(node, name)
            # To unpack a tensor that is still held by hooks would run them, as a checkpoint's repeats its layers.
            if not any(x.unpack_hook for x in (saved if type(saved) is tuple else [saved]) if x is not None):
                getattr(node, "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw"))
    except RuntimeError:
        return True
    return False


def has_plain_memory(tensor: torch.Tensor) -> bool:
    return not (tensor._is_zerotensor() or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def is_intercepted() -> bool:
    """Whether something else is tracing or intercepting PyTorch's operations on this thread."""
    modes = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    return bool(modes or torch._C._is_tracing() or torch.compiler.is_compiling())


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` from tracing a function, and all that it calls, if it runs inside a compiled region."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def without_dynamo() -> contextlib.AbstractContextManager[Any]:
    """Run compiled functions as they are written. Dynamo would give up for good on any that it met under a mode."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def hides_operations() -> bool:
    """Whether PyTorch is keeping its operations from dispatch modes, as it does while it makes a tensor from a list."""
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python))


def parts_of_sparse(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Views of the rows, columns and values of its entries. In the CSR layout, the first has where rows begin."""
    if matrix.layout == torch.sparse_csr:
        return matrix.crow_indices(), matrix.col_indices(), matrix.values()
    return matrix._indices()[0], matrix._indices()[1], matrix._values()


def differentiates_forward() -> bool:
    """Whether tensors may carry the tangents of forward-mode differentiation."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def may_be_checkpointed() -> bool:
    """Whether this may be the forward pass of activation checkpointing, in either of its forms, or its repetition."""
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    is_in_custom_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return has_hooks or is_in_custom_function or running_backward_node() is not None


def is_checkpoint(target: Any) -> bool:
    """Whether the target of a node in one of Dynamo's graphs stands for `torch.utils.checkpoint`."""
    return isinstance(target, HigherOrderOperator) and target.name().endswith("_activation_checkpoint")


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows this one to be a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def form_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have the classes, dtypes, devices, shapes, strides and flags of these.

    It also fails if this thread has since entered a mode such as autocast. It does not keep the tensors alive.
    """
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check


def version_of(tensor: torch.Tensor) -> int:
    """A count that rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    stack = []
    while (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


@functools.cache
def native_library() -> ctypes.CDLL:
    """PyTorch's extension module. Its symbols include those of the OpenMP that it uses, where the system allows."""
    return ctypes.CDLL(torch._C.__file__)


def autocast_is_on() -> bool:
    return bool(torch._C._is_any_autocast_enabled())


def split_container(thing: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The children of a container that PyTorch knows, such as a ModelOutput, and a function that makes another."""
    if (node := _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(thing))) is None:
        return None
    children, context = node.flatten_fn(thing)
    return list(children), lambda items: node.unflatten_fn(items, context)
