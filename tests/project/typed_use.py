"""What a type checker must infer for the transforms. `make lint` checks this file, and nothing runs it."""

from typing import Any, assert_type

import wholestep as ws
from wholestep import nn


def loss(model: nn.Linear, x: ws.Array, *, scale: float = 1.0) -> ws.Array:
    return ws.sum(model(x), axis=None) * scale


def loss_and_name(model: nn.Linear, x: ws.Array) -> tuple[ws.Array, str]:
    return loss(model, x), "name"


def step(total: ws.Array, x: ws.Array) -> tuple[ws.Array, dict[str, ws.Array]]:
    return total + x, {"total": total}


def use(model: nn.Linear, x: ws.Array) -> None:
    assert_type(ws.grad(loss)(model, x, scale=2.0), nn.Linear)
    assert_type(ws.jit(ws.grad(loss))(model, x), nn.Linear)
    assert_type(ws.grad(loss_and_name, has_aux=True)(model, x), tuple[nn.Linear, str])
    assert_type(ws.grad(loss, argnums=(0, 1))(model, x), Any)
    assert_type(ws.value_and_grad(loss)(model, x), tuple[ws.Array, nn.Linear])
    assert_type(ws.value_and_grad(loss_and_name, has_aux=True)(model, x), tuple[tuple[ws.Array, str], nn.Linear])
    assert_type(ws.vmap(loss, in_axes=(None, 0))(model, x), ws.Array)
    assert_type(ws.vmap(ws.grad(loss), in_axes=(None, 0))(model, x), nn.Linear)
    assert_type(ws.scan(step, x, x), tuple[ws.Array, dict[str, ws.Array]])
    assert_type(ws.scan(step, 0.0, x), tuple[ws.Array, dict[str, ws.Array]])
    assert_type(ws.fori_loop(0, 3, lambda i, total: total * 2, x), ws.Array)
    assert_type(ws.while_loop(lambda total: total < 3, lambda total: total + 1, x), ws.Array)
    assert_type(ws.linalg.svd(x).S, ws.Array)
    assert_type(ws.random.gamma(x, 2.0), ws.Array)
    ws.grad(loss)(model)  # type: ignore[call-arg]
    ws.vmap(loss)(x, x)  # type: ignore[arg-type]
