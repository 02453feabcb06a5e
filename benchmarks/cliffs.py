"""Cases in which a compiler is easily many times slower than it should be, each against PyTorch or JAX.

Run it with `python -m benchmarks.cliffs [WORD ...]`, where the words pick cases by name. It fails if the results
differ, or if a case misses its least ratio. With `--profile`, it shows where wholestep's time goes instead.
"""

import argparse
import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import wholestep as ws
from benchmarks import catalog, figures, real_models, torch_workloads, workloads
from benchmarks.sizes import Run, fastest
from wholestep import nn, optim


class Contest(NamedTuple):
    """Two ways to the same result. `profiled` is a compiled function and its arguments."""

    ours: Run
    theirs: Run
    profiled: Sequence[Any]


class Case(NamedTuple):
    peer: str
    least_ratio: float  # of the peer's time to ours
    contest: Callable[[], Contest]


def normal(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, dtype)


def against_torch(ours: Callable[..., Any], theirs: Callable[..., Any], *arrays: np.ndarray) -> Contest:
    compiled, arguments = ws.jit(ours), [ws.asarray(x) for x in arrays]
    peer = functools.partial(theirs, *map(torch.from_numpy, arrays))
    return Contest(functools.partial(compiled, *arguments), peer, [compiled, *arguments])


def elementwise(name: str, dtype: Any = np.float32, scale: float = 1.0) -> Case:
    """A function that has the same name in both libraries, on a million elements."""

    def contest() -> Contest:
        x = scale * normal(2**20, dtype=dtype)
        arrays = [np.abs(x), x[::-1].copy()] if name in ("pow", "atan2", "remainder") else [x]
        return against_torch(getattr(ws, name), getattr(torch, name), *arrays)

    return Case("PyTorch", 0.8, contest)


def running_total(*shape: int, axis: int) -> Case:
    ours, theirs = functools.partial(ws.cumulative_sum, axis=axis), functools.partial(torch.cumsum, dim=axis)
    return Case("PyTorch", 1, lambda: against_torch(ours, theirs, normal(*shape)))


def top_k(k: int, *shape: int) -> Case:
    return Case(
        "PyTorch", 1, lambda: against_torch(lambda x: ws.top_k(x, k)[0], lambda x: x.topk(k)[0], normal(*shape))
    )


def sorting(name: str, *shape: int) -> Case:
    def contest() -> Contest:
        import jax

        x = normal(*shape)
        ours, theirs, own, held = (
            ws.jit(getattr(ws, name)),
            jax.jit(getattr(jax.numpy, name)),
            ws.asarray(x),
            jax.numpy.asarray(x),
        )
        return Contest(lambda: ours(own), lambda: np.asarray(theirs(held)), [ours, own])

    return Case("JAX", 1, contest)


def gelu_outside_jit() -> Contest:
    x = ws.asarray(normal(2**20))
    compiled = ws.jit(nn.gelu)
    return Contest(lambda: nn.gelu(x), lambda: compiled(x), [compiled, x])


def stepping(step: Callable[..., Any], state: Any, *batch: Any) -> Run:
    def advance() -> float:
        nonlocal state
        state, loss = step(state, *batch)
        return loss.item()

    return advance


def workload(sizes: catalog.Workload) -> Case:
    """A training step of one of the catalog's models, in other sizes."""

    def contest() -> Contest:
        name = repr(sizes)
        catalog.WORKLOADS[name] = sizes
        step, state, batch = workloads.build(name)
        return Contest(stepping(step, state, *batch), torch_workloads.prepare(name), [step, state, *batch])

    return Case("PyTorch", 1.2, contest)


def torch_step(model: torch.nn.Module, optimizer: Callable[..., Any], x: torch.Tensor, **options: Any) -> Contest:
    """A step that is written in PyTorch, compiled and as it is."""

    def prepared(model: torch.nn.Module, jit: bool) -> functools.partial[float]:
        def loss(x: torch.Tensor) -> torch.Tensor:
            return model(x).square().mean()

        return functools.partial(
            torch_workloads.training_step(loss, optimizer(model.parameters()), jit=jit, **options), x
        )

    ours = prepared(copy.deepcopy(model), jit=True)
    return Contest(ours, prepared(model, jit=False), [ours.func, x])


def clipping() -> Contest:
    """The gradients of a BERT with four blocks of width 256."""
    block = [*[(256, 256)] * 4, (1024, 256), (256, 1024), (1024,), *[(256,)] * 9]
    grads = [normal(*shape) for shape in [(30_522, 256), (512, 256), *block * 4]]
    weights = [torch.zeros(grad.shape) for grad in grads]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = torch.tensor(grad)

    def clipped(grads: list[ws.Array]) -> tuple[list[ws.Array], ws.Array]:
        grads, _ = optim.clip_by_global_norm(1.0).update(grads, ())
        return grads, grads[-1][0]

    def peer() -> float:
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        return weights[-1].grad[0].item()

    step, state = ws.jit(clipped, donate=0), [ws.asarray(grad) for grad in grads]
    return Contest(stepping(step, state), peer, [step, state])


def large_embedding(ours: optim.Optimizer, theirs: Callable[..., Any]) -> Contest:
    """PyTorch is given a sparse gradient, which is its best form."""
    table, rows = normal(500_000, 64), np.random.default_rng(0).integers(500_000, size=4096)
    layer = torch.nn.Embedding.from_pretrained(torch.tensor(table), freeze=False, sparse=True)
    peer = torch_workloads.training_step(lambda x: layer(x).square().mean(), theirs(list(layer.parameters())))

    @functools.partial(ws.jit, donate=0)
    def step(state: ws.TrainState, rows: ws.Array) -> tuple[ws.TrainState, ws.Array]:
        loss, grads = ws.value_and_grad(lambda model: ws.square(nn.embedding(rows, model["table"])).mean())(state.model)
        return state.apply_gradients(grads), loss

    state, own = ws.TrainState.create({"table": ws.asarray(table)}, ours), ws.asarray(rows)
    return Contest(stepping(step, state, own), functools.partial(peer, torch.tensor(rows)), [step, state, own])


def _lstm(width: int) -> Case:
    return workload(catalog.LSTM(width, width=width, batch_size=32, rate=1e-3, optimizer="adamw"))


def resnet_at_batch_1() -> Contest:
    model = real_models.import_timm().create_model("resnet18")
    return torch_step(model, functools.partial(torch.optim.Adam, fused=True), torch.randn(1, 3, 224, 224))


def convolutions(channels: int, size: int, *, dilation: int = 1) -> Contest:
    """Three 3 x 3 layers with ReLU, on a batch of 8."""
    layers = [torch.nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation) for _ in range(3)]
    model = torch.nn.Sequential(*(module for layer in layers for module in (layer, torch.nn.ReLU())))
    x = torch.randn(8, channels, size, size).to(memory_format=torch.channels_last)
    return torch_step(model.to(memory_format=torch.channels_last), _SGD, x)


def dropout_after_convolution() -> Contest:
    """The peer is the same work as two compiled functions, which cannot be fused."""
    x, w, key = ws.asarray(normal(32, 32, 32, 16)), ws.asarray(normal(64, 16, 1, 3)), ws.random.key(0)

    def convolve(x: ws.Array, w: ws.Array) -> ws.Array:
        return nn.conv2d(x.transpose(0, 3, 1, 2), w, padding="same").transpose(0, 2, 3, 1)

    def drop(y: ws.Array, key: ws.Array) -> ws.Array:
        return nn.dropout(y, 0.1, key=key)

    whole, first, second = ws.jit(lambda x, w, key: drop(convolve(x, w), key)), ws.jit(convolve), ws.jit(drop)
    return Contest(lambda: whole(x, w, key), lambda: second(first(x, w), key), [whole, x, w, key])


_SGD = functools.partial(torch.optim.SGD, lr=1.0)
CASES = {
    "top_k 10 of 250 x 10,000": top_k(10, 250, 10_000),
    "top_k 2 of 8,192 x 16": top_k(2, 8192, 16),
    "top_k 50 of 1 x 50,257": top_k(50, 1, 50_257),
    "top_k 1,000 of 16 x 100,000": top_k(1000, 16, 100_000),
    "sort 250 x 10,000": sorting("sort", 250, 10_000),
    "sort 1,000,000": sorting("sort", 1_000_000),
    "sort 2,000 x 300": sorting("sort", 2000, 300),
    "argsort 5,000 x 100": sorting("argsort", 5000, 100),
    "argsort 50,000 x 8": sorting("argsort", 50_000, 8),
    "sin": elementwise("sin"),
    "cos of angles near 100,000": elementwise("cos", scale=1e5),
    "pow": elementwise("pow"),
    "atan2": elementwise("atan2"),
    "remainder": elementwise("remainder"),
    **{f"{name} in float64": elementwise(name, np.float64) for name in ("exp", "tanh", "erf", "sin", "pow")},
    "cumsum along 250 x 10,000": running_total(250, 10_000, axis=1),
    "cumsum along 256 x 4,096": running_total(256, 4096, axis=1),
    "cumsum down 10,000 x 250": running_total(10_000, 250, axis=0),
    "cumsum 1,000,000": running_total(1_000_000, axis=0),
    "clip_by_global_norm": Case("PyTorch", 1, clipping),
    "linear-full on 59,999 rows": workload(catalog.MLP((784, 10), batch_size=59_999)),
    "nnue of width 250": workload(
        catalog.NNUE(hidden=250, batch_size=16_384, rate=1e-3, optimizer="adamw", loss="squared_error")
    ),
    **{f"lstm of width {width}": _lstm(width) for width in (128, 256, 512)},
    "matmul 7 x 2048 x 2048": workload(catalog.Matmul(2048, 2048, batch_size=7, loss="squared_error")),
    "sgd on 500,000 rows": Case("sparse PyTorch", 1, lambda: large_embedding(optim.sgd(1.0), _SGD)),
    "lazy_adam on 500,000 rows": Case(
        "sparse PyTorch", 1, lambda: large_embedding(optim.lazy_adam(1e-3), torch.optim.SparseAdam)
    ),
    "torch.jit of sgd on 500,000 rows": Case(
        "PyTorch", 2, lambda: torch_step(torch.nn.Embedding(500_000, 64), _SGD, torch.randint(500_000, (4096,)))
    ),
    "resnet18 with Adam, batch 1": Case("PyTorch", 1.2, resnet_at_batch_1),
    "convolution with dilation 12 on 33 x 33": Case("PyTorch", 1.2, lambda: convolutions(128, 33, dilation=12)),
    "convolution with dilation 12 on 16 x 16": Case("PyTorch", 1.2, lambda: convolutions(256, 16, dilation=12)),
    "dropout after a convolution": Case("unfused", 0.95, dropout_after_convolution),
    "gelu outside jit": Case("compiled", 1 / 50, gelu_outside_jit),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seconds", type=float, default=1.0, help="the time for each side of each case")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    missed = False
    print(f"{'ms':36}{'wholestep':>10}{'peer':>10}{'ratio':>8}")
    for name, case in CASES.items():
        if options.words and not any(word in name for word in options.words):
            continue
        ours, theirs, profiled = case.contest()
        if options.profile:
            print(name, ws.profile(*profiled), sep="\n")
            continue
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-3, atol=0.1 if "cumsum" in name else 1e-5, err_msg=name)
        own, peer = fastest([ours, theirs], options.seconds)
        verdict = "met" if peer / own >= case.least_ratio else "MISSED"
        print(
            f"{name:36}{own * 1e3:10.3f}{peer * 1e3:10.3f}{peer / own:8.2f}  {verdict}, against {case.peer}", flush=True
        )
        missed |= verdict != "met"
        times = {"wholestep, ms": own * 1e3, "Peer, ms": peer * 1e3}
        figures.record(name, times | {"Peer": case.peer, "Times as fast": peer / own})
    sys.exit(missed)


if __name__ == "__main__":
    main()
