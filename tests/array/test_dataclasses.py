"""Dataclasses as trees, and trees as vectors. Each test has classes of its own, since admitting one lasts."""

import dataclasses
import functools

import numpy as np
import pytest
import scipy.optimize

import wholestep as ws
from wholestep import nn, optim


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"frozen": True, "slots": True}], ids=str)
def test_a_dataclass_of_arrays_goes_through_every_transform(options):
    @dataclasses.dataclass(**options)
    class Line:
        w: ws.Array
        b: float
        power: int = dataclasses.field(default=2, metadata={"static": True})

    def loss(line, x):
        return (line.w * x + line.b) ** len(range(line.power))

    slope = ws.jit(ws.grad(loss), device="interpreter")(Line(np.array(2, np.float32), 1.0), 3.0)
    assert (type(slope), slope.w, slope.b, slope.power) == (Line, 42, 14, 2)
    lines = Line(ws.arange(3.0), 1.0)
    assert ws.vmap(loss, (Line(0, None), None))(lines, 1.0).tolist() == [1, 4, 9]
    total, _ = ws.scan(lambda line, x: (dataclasses.replace(line, w=line.w + x), None), lines, ws.ones(4))
    assert total.w.tolist() == [4, 5, 6]
    assert [path for path, _ in ws.tree.leaves_with_path({"line": lines})] == ["line.w", "line.b"]


def test_a_dataclass_can_be_a_model_or_part_of_one(tmp_path):
    @dataclasses.dataclass
    class Inner:
        w: ws.Array

    @dataclasses.dataclass
    class Outer:
        parts: list

    class Model(nn.Module):
        def __init__(self, value):
            self.weights = Outer([Inner(ws.full(2, value))])

    state = ws.TrainState.create(Model(1.0), optim.sgd(0.5))
    slope = ws.grad(lambda model: model.weights.parts[0].w.sum())
    state = ws.jit(lambda state: state.apply_gradients(slope(state.model)), device="interpreter")(state)
    changed = nn.replace(state.model, "weights.parts.0.w", ws.zeros(2))
    assert changed.weights.parts[0].w.tolist() == [0, 0]
    ws.save(tmp_path / "model.safetensors", state.model)
    assert ws.load(tmp_path / "model.safetensors", like=Model(0.0)).weights.parts[0].w.tolist() == [0.5, 0.5]


def test_a_dataclass_that_can_be_structure_stays_a_leaf():
    @dataclasses.dataclass(frozen=True)
    class Config:
        width: int

    @dataclasses.dataclass(eq=False)
    class Tables:
        values: ws.Array

    @dataclasses.dataclass
    class Settings:
        rate: float

    class Model(nn.Module):
        def __init__(self):
            self.config, self.tables, self.w = Config(3), Tables(ws.ones(2)), ws.ones(1)

    things = [Config(3), Tables(ws.ones(2)), Settings(0.1)]
    assert list(map(id, ws.tree.leaves(things))) == list(map(id, things))
    assert [path for path, _ in ws.tree.leaves_with_path(Model())] == ["w"]
    assert ws.jit(lambda config: ws.ones(config.width), static=0, device="interpreter")(Config(3)).shape == (3,)
    with pytest.raises(ws.DTypeError, match=r"register_dataclass\(Settings\)"):
        ws.grad(lambda settings: ws.square(settings.rate))(Settings(3.0))
    ws.tree.register_dataclass(Settings)
    assert ws.grad(lambda settings: ws.square(settings.rate))(Settings(3.0)) == Settings(6)


def test_rebuilding_runs_no_init_and_keeps_no_stale_cache():
    @dataclasses.dataclass
    class Checked:
        x: ws.Array

        def __post_init__(self):
            self.twice = self.x * 2

        @functools.cached_property
        def total(self):
            return self.x.sum().item()

    first = Checked(ws.ones(2))
    assert first.total == 2 and ws.tree.map(lambda x: x.shape, first).twice == (2,)
    assert ws.tree.map(lambda x: x + 1, first).total == 4
    assert ws.tree.leaves([first], is_leaf=dataclasses.is_dataclass)[0] is first


def test_a_registration_replaces_the_default_rule():
    @dataclasses.dataclass
    class Pair:
        a: ws.Array
        n: int

    assert len(ws.tree.leaves(Pair(ws.ones(1), 2))) == 2
    with pytest.raises(ws.ArgumentError, match="Name each"):
        ws.tree.register_dataclass(Pair, ["a"], ["m"])
    ws.tree.register_dataclass(Pair, data_fields=["a"], meta_fields=["n"])
    assert len(ws.tree.leaves(Pair(ws.ones(1), 2))) == 1


def test_scipy_minimises_a_ravelled_tree():
    start, unravel = ws.tree.ravel({"b": 0.0, "name": "line", "w": ws.zeros((1, 2))})
    loss = ws.value_and_grad(lambda v: ws.square(unravel(v)["w"] - ws.arange(2)).sum() + (unravel(v)["b"] - 3) ** 2)
    best = unravel(scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x)
    assert (best["name"], best["w"].dtype) == ("line", ws.float32)
    np.testing.assert_allclose([best["b"], *best["w"][0]], [3, 0, 1], atol=1e-4)
    with pytest.raises(ws.ShapeError, match="3 numbers"):
        unravel(ws.zeros(4))


def test_a_model_and_its_gradient_ravel_alike():
    model = nn.freeze(nn.BatchNorm1d(3), "bias")
    vector, unravel = ws.tree.ravel(model)
    assert vector.shape == ws.tree.ravel(ws.grad(lambda model: model.weight.sum())(model))[0].shape == (3,)
    assert unravel(vector * 5).weight.tolist() == [5] * 3 and unravel(vector * 5).running_var.tolist() == [1] * 3
    assert ws.tree.ravel([])[1](ws.zeros(0)) == []
