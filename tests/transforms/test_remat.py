import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.cpu.programs import arena_bytes, lowered, small_integers, with_gradients
from tests.transforms.slopes import normal
from wholestep import nn, optim
from wholestep._backends.gpu.target import GPU_TARGET
from wholestep._compiler import arena
from wholestep._compiler.pipeline import make_plan

W, X = normal(4, 4), normal(3, 4, seed=1)


def plain(function, **options):
    return function


def assert_trees_close(actual, expected, rtol=1e-10):
    assert ws.tree.structure(actual) == ws.tree.structure(expected)
    for a, b in zip(ws.tree.leaves(actual), ws.tree.leaves(expected), strict=True):
        assert_allclose(a, b, rtol=rtol, atol=rtol)


@ws.custom_vjp
def scaled_slope(x):
    return ws.sin(x)


scaled_slope.defvjp(lambda x: (scaled_slope(x), ws.cos(x)), lambda slope, g: (3 * slope * g,))


def layer(w, x):
    return ws.tanh(x @ w) * x


def stacked(wrap, w, x):
    return wrap(layer)(w, wrap(layer)(w, x))


def closed_over(wrap, w, x):
    return wrap(lambda: layer(w, x))() + x


def nested(wrap, w, x):
    return wrap(lambda x: wrap(layer)(w, ws.sin(wrap(layer)(w, x))))(x)


def in_a_scan(wrap, w, x):
    return ws.scan(wrap(lambda h, row: (layer(w, h + row), ws.sin(h)), prevent_cse=False), x[0], x)[1]


def round_a_scan_and_a_branch(wrap, w, x):
    def step(h, row):
        return ws.cond(row[0] > 0, layer, lambda w, h: h * row, w, h + row), h

    return wrap(lambda x: ws.scan(step, x[0], x)[1])(x)


def with_results_of_every_kind(wrap, w, x):
    def several(x, *, power):
        y = layer(w, x) ** power
        return {"y": y, "twice": y, "given": x, "unused": ws.exp(y), "best": ws.argmax(y, axis=1), "note": "text"}

    found = wrap(several)(x, power=2)
    assert found["note"] == "text"
    return found["y"] * found["twice"] + found["given"] * found["best"][:, None]


def with_a_value_that_leaves_by_a_list(wrap, w, x):
    penalties = []

    def penalised(x):
        penalties.append(ws.sum((x @ w) ** 2))
        return layer(w, x)

    return wrap(penalised)(x) * penalties[0]


def with_a_gradient_inside(wrap, w, x):
    return wrap(ws.grad(lambda x: layer(w, x).sum()))(x)


def with_a_mapped_body(wrap, w, x):
    return ws.vmap(wrap(lambda row: (layer(w, row), ws.sin(w[0]))))(x)[0] + wrap(ws.vmap(ws.cos))(x)


def loss_of(model, wrap):
    return lambda w, x: ws.sum(ws.sin(model(wrap, w, x)))


TRANSFORMS = {
    "value": lambda f: f,
    "grad": lambda f: ws.value_and_grad(f, (0, 1)),
    "third": lambda f: ws.grad(lambda w, x: ws.grad(lambda x: (ws.grad(f)(w, x) ** 2).sum())(x).sum()),
    "jvp": lambda f: lambda w, x: ws.jvp(f, (w, x), (w * 2, x + 1)),
    "grad of jvp": lambda f: ws.grad(lambda w, x: ws.jvp(lambda x: f(w, x), (x,), (x,))[1]),
    "hessian": ws.hessian,
    "vmap of grad": lambda f: lambda w, x: ws.vmap(ws.grad(f), (None, 0))(w, ws.stack([x, -x])),
    "grad of vmap": lambda f: ws.grad(lambda w, x: ws.vmap(f, (None, 0))(w, ws.stack([x, -x])).sum()),
}
MODELS = [
    stacked,
    closed_over,
    nested,
    in_a_scan,
    round_a_scan_and_a_branch,
    with_results_of_every_kind,
    with_a_value_that_leaves_by_a_list,
    with_a_gradient_inside,
    with_a_mapped_body,
]


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("model", MODELS)
def test_every_transform_gives_what_it_gives_without_remat(model, name):
    w, x = ws.asarray(W), ws.asarray(X)
    expected = TRANSFORMS[name](loss_of(model, plain))(w, x)
    function = TRANSFORMS[name](loss_of(model, ws.remat))
    assert_trees_close(function(w, x), expected)
    assert_trees_close(ws.jit(function, device="interpreter")(w, x), expected)


@pytest.mark.parametrize("model", MODELS)
def test_compiled_gradients_are_those_without_remat(model, device):
    found = ws.jit(ws.grad(loss_of(model, ws.remat), (0, 1)), device=device)(W.astype("f"), X.astype("f"))
    assert_trees_close(found, ws.grad(loss_of(model, plain), (0, 1))(ws.asarray(W), ws.asarray(X)), rtol=1e-3)


@pytest.mark.parametrize("name", ["grad", "third", "hessian", "vmap of grad"])
def test_a_custom_derivative_inside_is_followed(name):
    def model(wrap, w, x):
        return wrap(lambda x: scaled_slope(x @ w))(x)

    found, expected = (
        ws.jit(TRANSFORMS[name](loss_of(model, wrap)), device="interpreter")(W, X) for wrap in (ws.remat, plain)
    )
    assert_trees_close(found, expected)


def test_what_where_does_not_choose_puts_no_nan_in_a_gradient():
    def chosen_outside(x):
        return ws.where(x > 0, ws.remat(ws.sqrt)(x), 0).sum()

    def chosen_inside(x):
        return ws.remat(lambda root: ws.where(x > 0, root, 0))(ws.sqrt(x)).sum()

    for function in (chosen_outside, chosen_inside):
        assert ws.jit(ws.grad(function))(np.float32([4, 0, -1])).tolist() == [0.25, 0, 0]


def test_a_python_number_that_changes_is_not_frozen_into_the_body():
    scale = {"by": 2.0}
    block = ws.remat(lambda x, rate: ws.sin(x * rate) * scale["by"])
    slope = ws.jit(ws.grad(lambda x, rate: block(x, rate).sum()))
    for rate, scale["by"] in [(0.5, 2.0), (1.5, 3.0), (2.5, 4.0)]:
        assert_allclose(slope(X, rate), np.cos(X * rate) * rate * scale["by"])


def test_a_print_happens_once(capsys):
    def noisy(x):
        ws.debug_print("outside")
        return ws.scan(lambda total, row: (ws.debug_print("inside") or ws.sin(total + row), None), x[0], x)[0]

    ws.jit(ws.grad(lambda x: ws.remat(noisy)(x).sum()))(X)
    assert capsys.readouterr().out.split() == ["outside", *["inside"] * len(X)]


def test_python_arguments_stay_as_they_are():
    @functools.partial(ws.remat, static_argnums=1)
    def repeated(x, times, name):
        for _ in range(times):
            x = getattr(ws, name)(x)
        return x

    slope = ws.jit(ws.grad(lambda x: repeated(x, 2, "sin").sum()))(X)
    assert_allclose(slope, np.cos(np.sin(X)) * np.cos(X))


def test_outside_jit_the_function_sees_real_values():
    assert ws.grad(ws.remat(lambda x: x**3 if x > 0 else -x))(2.0) == 12


def test_bad_options_are_refused():
    with pytest.raises(ws.DTypeError, match="remat needs a function"):
        ws.remat(3)
    with pytest.raises(ws.DTypeError, match="prevent_cse"):
        ws.remat(ws.sin, prevent_cse="no")
    with pytest.raises(ws.ArgumentError, match="static_argnums of remat is 1, but the call has 1"):
        ws.remat(ws.sin, static_argnums=1)(1.0)


class Block(nn.Module):
    def __init__(self, key):
        self.linear, self.norm, self.dropout = nn.Linear(4, 4, key=key), nn.BatchNorm1d(4), nn.Dropout(0.5)

    def __call__(self, x):
        return ws.tanh(self.dropout(self.norm(self.linear(x))))


class Network(nn.Module):
    def __init__(self, wrap):
        self.first, self.second = map(Block, ws.random.split(ws.random.key(0)))
        self.wrap = wrap

    def __call__(self, x):
        x = self.wrap(self.first)(x)
        return self.wrap(lambda block, x: block(block(x)))(self.second, x)


def test_dropout_keeps_its_mask_and_batch_norm_updates_once(device):
    def loss(model, x):
        y, model = nn.apply(model, x, train=True, key=ws.random.key(1))
        return ws.sum(y * x), model

    step, x = ws.jit(ws.value_and_grad(loss, has_aux=True), device=device), normal(16, 4).astype("f")
    found, expected = (ws.tree.leaves(step(Network(wrap), x)) for wrap in (ws.remat, plain))
    assert_trees_close(found, expected, rtol=1e-4)


def test_a_layer_stored_under_remat_is_trained():
    model = nn.Sequential(ws.remat(nn.Linear(4, 4, key=ws.random.key(0))), nn.ReLU())
    slopes = ws.jit(ws.grad(lambda model, x: model(x).sum()))(model, X.astype("f"))
    linear = model[0].layer
    assert_array_equal(slopes[0].layer.bias, (np.asarray(linear(X.astype("f"))) > 0).sum(axis=0))


def feed_forward(weights, h):
    return h + nn.gelu(nn.layer_norm(h, h.shape[-1:]) @ weights[0]) @ weights[1]


def unrolled(block, blocks, h):
    for weights in zip(*blocks, strict=True):
        h = block(weights, h)
    return h


def scanned(block, blocks, h):
    return ws.scan(lambda h, weights: (block(weights, h), None), h, blocks)[0]


def side_by_side(block, blocks, h):
    h = ws.sin(h)
    return sum(block(weights, h).sum() for weights in zip(*blocks, strict=True))


def training_step(arrange, wrap, rows, width):
    def step(state, h):
        slopes = ws.grad(lambda blocks: ws.mean(arrange(wrap(feed_forward), blocks, h) ** 2))(state.model)
        return state.apply_gradients(slopes)

    blocks = tuple([ws.zeros(shape) for _ in range(8)] for shape in [(width, 4 * width), (4 * width, width)])
    if arrange is scanned:
        blocks = tuple(map(ws.stack, blocks))
    return lowered(step, ws.TrainState.create(blocks, optim.sgd(0.1)), ws.zeros((rows, width)), donate=0)


def gpu_arena_bytes(program):
    plan = make_plan(program.graph, program.donated, GPU_TARGET)
    return arena.place(plan.steps, arena.scratch(plan))[1]


@pytest.mark.parametrize("measure", [arena_bytes, gpu_arena_bytes])
@pytest.mark.parametrize("arrange", [unrolled, scanned, side_by_side])
def test_only_one_block_has_its_intermediate_values_in_memory(arrange, measure):
    rows, width = 2048, 128
    size = measure(training_step(arrange, ws.remat, rows, width))
    # Each of the eight blocks keeps its input. One block's backward pass needs at most six wide arrays besides.
    assert size <= (8 + 6 * 4) * rows * width * 4
    assert size < 0.4 * measure(training_step(arrange, plain, rows, width))


def test_recomputation_inside_row_block_stages_is_exact():
    def function(wrap, first, second, x):
        block = wrap(lambda h: h - nn.relu(h @ first) @ second % 3)
        return block(block(x))

    arrays = small_integers(16, 32), small_integers(32, 16), small_integers(2048, 16)
    found, expected = (
        ws.jit(with_gradients(functools.partial(function, wrap)), device=device)(*[np.sign(x) for x in arrays])
        for wrap, device in [(ws.remat, "cpu"), (plain, "interpreter")]
    )
    assert_trees_close(found, expected, rtol=0)


def test_without_prevent_cse_the_forward_pass_is_reused():
    def flops(wrap):
        program = training_step(unrolled, wrap, 64, 16)
        return sum(kernel.flops for kernel in make_plan(program.graph, program.donated, GPU_TARGET).kernels)

    assert (
        flops(functools.partial(ws.remat, prevent_cse=False)) == flops(plain) < flops(ws.remat) < 4 / 3 * flops(plain)
    )


@pytest.mark.parametrize("wrap", [ws.remat, ws.custom_jvp])
def test_an_index_that_nothing_uses_is_not_checked_inside_a_call(wrap, device):
    def last_sum(x):
        return ws.scan(lambda carry, i: ((carry[0] + i, x[i + 9]), None), (0.0, 0.0), ws.arange(3))[0][0]

    assert float(ws.jit(wrap(last_sum), device=device)(ws.ones(3))) == 3
