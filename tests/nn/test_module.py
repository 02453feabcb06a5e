"""A model is a frozen tree."""

import copy
import dataclasses
import functools
import pickle
import typing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.nn.reference import by_path, normal
from wholestep import nn, optim


class Pair(typing.NamedTuple):
    first: typing.Any
    second: typing.Any


class Bag(nn.Module):
    def __init__(self, **fields):
        super().__init__()
        for name, value in fields.items():
            setattr(self, name, value)


class Net(nn.Module):
    def __init__(self):
        self.blocks = [nn.Linear(3, 3), nn.relu, nn.Linear(3, 3, bias=False)]
        self.heads = {"a": nn.Linear(3, 1), "scale": 2.0}
        self.shift = nn.Buffer(np.ones(3, np.float32))
        self.order = ws.asarray([2, 0, 1])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return self.heads["a"](x[:, self.order] + self.shift).sum() * self.heads["scale"]


X = normal(4, 3)
TRAINED = {"blocks.0.weight", "blocks.0.bias", "blocks.2.weight", "heads.a.weight", "heads.a.bias"}


def trained_paths(model):
    return set(by_path(ws.grad(lambda model: model(X))(model)))


def test_arrays_modules_and_their_containers_are_children_and_the_rest_is_structure():
    assert set(by_path(Net())) == TRAINED | {"shift", "order"}
    bag = Bag(mixed=("name", ws.ones(1)), pair=Pair(ws.ones(1), [ws.ones(1)]), sizes=[1, 2], tags={"x"}, n=np.int64(3))
    assert list(by_path(bag)) == ["mixed.1", "pair.first", "pair.second.0"]
    assert (bag.mixed[0], bag.sizes, bag.tags, type(bag.n)) == ("name", [1, 2], {"x"}, int)


def test_a_number_in_a_named_tuple_is_structure_too():
    bag = Bag(pair=Pair(ws.ones(1), 3), settings=Pair(2, "same"))
    assert list(by_path(bag)) == ["pair.first"]
    assert ws.jit(lambda bag: ws.tile(bag.pair.first, (bag.pair.second,)), device="interpreter")(bag).shape == (3,)
    first, second = ws.tree.map(lambda x: x + 1, bag).pair
    assert (first, second) == (2, 3) and isinstance(bag.pair, Pair)
    assert pickle.loads(pickle.dumps(bag)).pair.second == 3 and type(bag.pair._replace(second=4)) is Pair


def test_buffers_and_integers_get_no_gradient_and_no_update(device):
    @ws.jit(donate=0, device=device)
    def step(state):
        return state.apply_gradients(ws.grad(lambda model: model(X))(state.model))

    model = Net()
    grads = ws.grad(lambda model: model(X))(model)
    assert grads.shift is None and grads.order is None and set(by_path(grads)) == TRAINED
    frozen = nn.freeze(model, "blocks.0")
    after = by_path(step(ws.TrainState.create(frozen, optim.adamw(0.1, weight_decay=0.5))).model)
    moved = {path for path, before in by_path(model).items() if (before != after[path]).any()}
    assert moved == {"blocks.2.weight", "heads.a.weight", "heads.a.bias"}


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net, "order", None),
        lambda net: setattr(net, "new", 1),
        lambda net: delattr(net, "shift"),
        lambda net: net.blocks.append(nn.relu),
        lambda net: net.blocks.__setitem__(0, None),
        lambda net: net.heads.update(scale=3.0),
        lambda net: setattr(net.blocks[0], "bias", None),
    ],
)
def test_nothing_in_a_module_can_be_changed(change):
    for net in (Net(), ws.jit(lambda net: net, device="interpreter")(Net())):
        with pytest.raises(ws.StateError, match="frozen"):
            change(net)


def test_a_module_keeps_its_own_copy_of_a_list_and_of_a_numpy_array():
    array, layers = np.zeros(2, np.float32), [nn.Linear(1, 1)]
    bag = Bag(array=array, layers=layers)
    array[0] = 1
    layers.clear()
    assert bag.array[0] == 0 and len(bag.layers) == 1


def test_one_array_at_two_paths_is_refused_with_both():
    layer = nn.Linear(2, 2)
    with pytest.raises(ws.ArgumentError, match=r"'0.weight' and '2.weight'"):
        nn.Sequential(layer, nn.ReLU(), layer)
    with pytest.raises(ws.ArgumentError, match=r"'blocks.0.weight' and 'blocks.2.weight'"):
        nn.replace(net := Net(), "blocks.2.weight", net.blocks[0].weight)
    assert len(nn.Sequential(*[nn.ReLU()] * 2)) == 2


class Wired(nn.Module):
    def __init__(self, wire):
        self.layer, self.scale = nn.Linear(3, 3), 2.0
        self.steps = nn.Sequential(nn.relu, wire(self, self.layer))

    def project(self, x):
        return self.layer(x)

    def double(self, x):
        return x * self.scale


@pytest.mark.parametrize(
    "wire",
    [
        lambda model, layer: lambda x: model.layer(x),
        lambda model, layer: lambda x: layer(x),
        lambda model, layer: lambda x: x @ layer.weight,
        lambda model, layer: model.project,
        lambda model, layer: layer.__call__,
        lambda model, layer: functools.partial(nn.linear, weight=layer.weight),
    ],
)
def test_a_function_that_would_keep_using_the_first_weights_is_refused(wire):
    with pytest.raises(ws.ArgumentError, match=r"Wired.steps.1 is a function that holds on to .* 'layer"):
        Wired(wire)


@pytest.mark.parametrize(
    "wire",
    [
        lambda model, layer: lambda x: x * model.scale,
        lambda model, layer: lambda x: x * (layer.in_features - 1),
        lambda model, layer: model.double,
        lambda model, layer: functools.partial(ws.multiply, ws.full(3, 2.0)),
    ],
)
def test_a_function_may_hold_settings_and_constants(wire):
    assert_array_equal(nn.Sequential(Wired(wire))[0].steps(X), 2 * np.maximum(X, 0))


def test_a_tied_weight_gets_the_gradient_of_both_uses():
    table = nn.Embedding(3, 2)
    grad = ws.grad(lambda table: nn.linear(table([1]), table.weight)[0, 2])(table).weight
    assert_array_equal(grad, [[0, 0], table.weight[2], table.weight[1]])


def test_structure_that_cannot_be_hashed_is_refused_by_name():
    with pytest.raises(ws.DTypeError, match=r"Bag.config is a Config"):
        Bag(config=dataclasses.make_dataclass("Config", ["width"])(3))


def test_equal_settings_of_different_types_compile_apart():
    scaled = ws.jit(lambda bag: bag.x * bag.factor, device="interpreter")
    assert [scaled(Bag(x=ws.asarray([1]), factor=factor)).dtype.kind for factor in (1, 1.0)] == ["i", "f"]


def test_a_module_may_be_a_dataclass_and_may_define_forward():
    @dataclasses.dataclass
    class Scale(nn.Module):
        weight: ws.Array
        power: int = 1

        def forward(self, x):
            return self.weight * x**self.power

    returned = ws.jit(lambda layer: layer, device="interpreter")(Scale(ws.asarray(2.0), 3))
    assert returned.power == 3 and returned(2.0) == 16


def test_an_error_inside_a_property_is_not_hidden():
    class Broken(nn.Module):
        @property
        def width(self):
            return self.misspelt

    with pytest.raises(AttributeError, match="misspelt"):
        _ = Broken().width


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_the_same_structure_and_values(clone):
    net = nn.freeze(Net(), "heads")
    for source in (net, ws.jit(lambda net: net, device="interpreter")(net)):
        other = clone(source)
        assert ws.tree.structure(other) == ws.tree.structure(net) and other(X) == net(X)


def test_a_model_that_jit_returns_shows_its_fields():
    assert list(vars(ws.jit(lambda net: net, device="interpreter")(Net()))) == ["blocks", "heads", "shift", "order"]


def test_freezing_takes_paths_prefixes_and_patterns_and_can_be_undone():
    net = Net()
    assert trained_paths(nn.freeze(net, "blocks")) == {"heads.a.weight", "heads.a.bias"}
    assert trained_paths(nn.freeze(net, "*.weight", "heads.a.bias")) == {"blocks.0.bias"}
    assert trained_paths(nn.unfreeze(nn.freeze(net), "blocks.2", "shift")) == {"blocks.2.weight"}
    assert trained_paths(net) == TRAINED
    assert ws.tree.structure(nn.unfreeze(nn.freeze(net))) == ws.tree.structure(net)


def test_a_prefix_is_whole_names():
    model = nn.freeze(nn.Sequential(*(nn.Linear(3, 3, False) for _ in range(11))), "1")
    assert len(by_path(ws.grad(lambda model: model(X).sum())(model))) == 10


def test_an_array_in_a_named_tuple_can_be_frozen_and_replaced():
    bag = nn.replace(nn.freeze(Bag(pair=Pair(ws.ones(()), ws.ones(()))), "pair.first"), "pair.second", ws.asarray(3.0))
    assert bag.pair == (1, 3) and ws.grad(lambda bag: bag.pair.first * bag.pair.second)(bag).pair == (None, 1)


def test_a_frozen_layer_stays_frozen_in_another_model_and_through_a_file(tmp_path):
    model = nn.Sequential(nn.freeze(Net(), "blocks.0").blocks[0], nn.Linear(3, 1), ws.sum)
    ws.save(tmp_path / "model.safetensors", model)
    assert trained_paths(ws.load(tmp_path / "model.safetensors", like=model)) == {"1.weight", "1.bias"}


@pytest.mark.parametrize("edit", [nn.freeze, nn.unfreeze, lambda model, path: nn.replace(model, path, 1)])
def test_a_misspelt_path_suggests_the_right_one(edit):
    with pytest.raises(ws.NotFoundError, match=r"'blocks.0.wieght'.* blocks.0.weight"):
        edit(Net(), "blocks.0.wieght")


def test_replace_changes_an_array_a_layer_or_a_setting_in_a_copy():
    net = Net()
    head = nn.Linear(3, 1, weight_init=nn.init.zeros, bias_init=nn.init.ones)
    changed = nn.replace(net, {"heads.a": head, "heads.scale": 5.0, "shift": np.zeros(3, np.float32)})
    assert changed(X) == 20 and trained_paths(changed) == TRAINED
    assert net.heads["scale"] == 2 and net.shift[0] == 1 and changed.blocks[0] is net.blocks[0]
    assert "blocks.0.bias" not in by_path(nn.replace(net, "blocks.0.bias", None))
    assert nn.replace({"a": [1, 2]}, "a.1", 3) == {"a": [1, 3]}


def test_sequential_is_indexed_sliced_and_named():
    model = nn.Sequential({"up": nn.Linear(3, 5), "act": nn.relu, "down": nn.Linear(5, 2)})
    assert list(by_path(model[1:])) == ["down.weight", "down.bias"] and model[-1] is model.down
    assert_array_equal(model[2](model[:2](X)), model(X))


def test_the_summary_lists_shapes_and_counts():
    model = nn.freeze(nn.Sequential(nn.Linear(100, 30), nn.BatchNorm1d(30)), "0.bias")
    rows = [line.split() for line in nn.summary(model).splitlines()]
    assert rows[1] == ["0.weight", "Linear", "float32[30,", "100]", "3,000"]
    assert [row[-1] for row in rows[2:-1]] == ["frozen", "30", "30", "buffer", "buffer", "buffer"]
    assert " ".join(rows[-1]) == "3,090 parameters (30 frozen), 61 values in buffers, 12.6 kB"
    assert nn.count_parameters(model) == 3090
    assert "0=Linear(in_features=100, out_features=30, weight=float32[30,100]" in repr(model)


def test_a_module_of_your_own_can_be_made_inside_a_compiled_function():
    class Pair(nn.Module):
        def __init__(self, key):
            self.first, self.second = (nn.Linear(2, 2, key=own) for own in ws.random.split(key))

    made = ws.jit(Pair, device="interpreter")(ws.random.key(0))
    np.testing.assert_allclose(made.second.weight, Pair(ws.random.key(0)).second.weight)
