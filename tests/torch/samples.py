"""Checking the translation of a call, and the calls that PyTorch keeps for testing itself (OpInfo)."""

import contextlib
import functools
import warnings

import torch
from torch.utils import _pytree

import wholestep.torch
from wholestep.torch._rules.registry import RULES

TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@functools.cache
def op_infos():
    """By name. The import takes seconds, and would leave PyTorch's settings frozen for other tests."""
    settings = torch.backends.disable_global_flags.__globals__
    saved = {name: value for name, value in settings.items() if "mutation_flag" in name}
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    settings.update(saved)
    return {info.full_name: info for info in op_db}


@contextlib.contextmanager
def noting_rules(reached):
    """Add to a set the name of each rule that has something to compute."""

    def noting(name, rule):
        def noted(op, *args, **kwargs):
            if not op.results or any(result and 0 not in result.shape for result in op.results):
                reached.add(name)
            return rule(op, *args, **kwargs)

        return noted

    plain = dict(RULES)
    RULES.update({name: noting(name, rule) for name, rule in plain.items()})
    try:
        yield
    finally:
        RULES.update(plain)


def with_gradients(function, given):
    """A step that takes the tensors of `given`. It returns the results, and the gradients for uneven weights."""
    items, structure = _pytree.tree_flatten(given)
    tensors = [x for x in items if isinstance(x, torch.Tensor)]

    def step(*tensors):
        rest = iter(tensors)
        args, kwargs = _pytree.tree_unflatten(
            [next(rest) if isinstance(x, torch.Tensor) else x for x in items], structure
        )
        results = [x for x in _pytree.tree_leaves(function(*args, **kwargs)) if isinstance(x, torch.Tensor)]
        outputs, inputs = ([x for x in group if x.requires_grad] for group in (results, tensors))
        weights = [((torch.arange(y.numel()) % 7 - 2.5) / 4).reshape(y.shape).to(y.dtype) for y in outputs]
        gradients = torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if outputs and inputs else ()
        return [x.detach() for x in results], [x for x in gradients if x is not None]

    return step, tensors


def copies(tensors):
    return [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]


def compiled_call(step, tensors, device="interpreter"):
    """The results of a call that a program runs, and its arguments afterwards."""
    compiled = wholestep.torch.jit(step, device=device, strict=True)
    while not compiled._economy.compiled_calls:
        assert compiled._economy.calls < 4, "PyTorch ran the call"
        results = compiled(*(given := copies(tensors)))
    return results, given


def check(function, *args, on="interpreter", **kwargs):
    """Compare a compiled call with PyTorch's, in its results, their gradients, and what it does to its arguments."""
    step, tensors = with_gradients(function, (args, kwargs))
    wanted = step(*(given := copies(tensors))), given
    got = compiled_call(step, tensors, on)
    every = [x for x in _pytree.tree_leaves(wanted) if x.is_floating_point()]
    tolerance = max((TOLERANCES[x.dtype] for x in every), default=0)
    for actual, expected in zip(_pytree.tree_leaves(got), _pytree.tree_leaves(wanted), strict=True):
        # A small element of a sum of large terms has their rounding.
        rtol = tolerance if expected.is_floating_point() else 0
        size = expected.detach().double().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=rtol * max(size, 1), equal_nan=True)


def samples_of(info, dtype, limit):
    """Up to `limit` samples, spread evenly, with an empty one for every four. None has dropout."""
    if dtype not in info.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = info.sample_inputs("cpu", dtype, requires_grad=differentiable and dtype.is_floating_point)
    empty, full = [], []
    for sample in (sample for sample in samples if not sample.kwargs.get("dropout_p")):
        (empty if isinstance(sample.input, torch.Tensor) and not sample.input.numel() else full).append(sample)
        if full and limit == 1:  # some operations have thousands
            break
    places = {(2 * i + 1) * len(full) // (2 * limit) for i in range(limit)}
    return [sample for place, sample in enumerate(full) if place in places] + empty[: limit // 4]


def function_of(info):
    """Some are wrapped so that they set the seed, which a compiled step may not do."""
    if "wrapper_set_seed" not in getattr(getattr(info.op, "__code__", None), "co_names", ()):
        return info.op
    return functools.reduce(getattr, info.name.split("."), torch)
