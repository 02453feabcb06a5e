"""L-BFGS and its line search."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import wholestep as ws
from tests.train.problems import Net, bits, loss_fn, points, quiet
from wholestep import optim


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def path(function, start, steps, optimizer=None, reuse=False):
    """The point after each step."""
    optimizer = optimizer or optim.lbfgs()

    def step(carry, _):
        x, state = carry
        gradient = optim.value_and_grad_from_state(function) if reuse else ws.value_and_grad(function)
        value, grad = gradient(x, **({"state": state} if reuse else {}))
        updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=function)
        return (x + updates, state), x + updates

    return ws.scan(step, (start, optimizer.init(start)), length=steps)[1]


def test_it_reaches_scipys_minimum_in_about_as_many_steps(optional_import):
    start = np.array([-1.2, 1, -0.5, 0.3, 2])
    theirs = optional_import("scipy.optimize").minimize(rosenbrock, start, method="L-BFGS-B", tol=1e-12)
    ours = np.asarray(ws.jit(lambda x: path(rosenbrock, x, theirs.nit + 15, reuse=True))(start))
    assert_allclose(ours[-1], theirs.x, atol=1e-4)
    assert rosenbrock(ours[-1]) <= theirs.fun


def test_each_step_meets_the_strong_wolfe_conditions_under_vmap():
    starts = np.array([[-1.2, 1.0], [30.0, -40.0], [0.001, 0.0]])
    paths = np.asarray(ws.vmap(lambda x: path(rosenbrock, x, 5))(starts))
    for visited in np.concatenate([starts[:, None], paths], axis=1):
        values, slopes = map(np.asarray, ws.vmap(ws.value_and_grad(rosenbrock))(visited))
        before, after = ((x * np.diff(visited, axis=0)).sum(axis=1) for x in (slopes[:-1], slopes[1:]))
        assert (np.diff(values) <= 1e-4 * before).all() and (abs(after) <= -0.9 * before).all()


def test_without_a_search_it_takes_pytorchs_steps(torch):
    """With one number, PyTorch's first step has the same length as ours."""
    x = torch.tensor([2.0], dtype=torch.float64, requires_grad=True)
    theirs, expected = torch.optim.LBFGS([x], max_iter=1, history_size=2), []

    def closure():
        theirs.zero_grad()
        (x**4 + x).sum().backward()
        return (x**4 + x).sum()

    for _ in range(5):
        theirs.step(closure)
        expected.append(x.item())
    ours = path(lambda x: (x**4 + x).sum(), ws.asarray(np.array([2.0])), 5, optim.lbfgs(1, 2, linesearch=False))
    assert_allclose(ours[:, 0], expected, rtol=1e-10)


def test_it_backs_away_from_values_that_are_not_finite_and_rests_at_the_minimum():
    visited = path(lambda x: (1000 * x - ws.log(x)).sum(), ws.asarray([0.5]), 12, optim.chain(optim.lbfgs()))
    assert_allclose(visited[-3:], 0.001, rtol=1e-4)
    assert not path(lambda x: ws.square(x).sum(), ws.zeros(2), 2).any()


@pytest.mark.slow
def test_a_trainer_gives_it_the_loss_and_resumes_it_exactly(tmp_path):
    def fit(epochs, folder=None):
        state = ws.TrainState.create(Net(norm=True), optim.lbfgs())
        return quiet(loss_fn, checkpoints=folder).fit(state, [points()], epochs=epochs)

    fit(4, tmp_path)
    (resumed, _), (unbroken, history) = fit(15, tmp_path), fit(15)
    losses = [row["train/loss"] for row in history]
    assert bits(resumed) == bits(unbroken) and losses == sorted(losses, reverse=True) and losses[-1] < 0.01


def test_a_mistake_is_explained():
    state = ws.TrainState.create(ws.ones(2), optim.lbfgs())
    with pytest.raises(ws.ArgumentError, match="value=loss, value_fn=fn"):
        state.apply_gradients(ws.ones(2))
    with pytest.raises(ws.DTypeError, match="half precision"):
        optim.lbfgs().init(ws.ones(2, dtype=ws.bfloat16))
    with pytest.raises(ws.ArgumentError, match="accumulate cannot hold"):
        optim.accumulate(optim.chain(optim.lbfgs()), 2)
