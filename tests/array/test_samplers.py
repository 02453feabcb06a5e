"""The samplers that do more than transform one uniform draw, against SciPy's distributions. Every key is fixed."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import wholestep as ws
from wholestep import random

KEY, COUNT = random.key(0), 4000
LEAST_P_VALUE = 1e-3


@pytest.mark.parametrize(
    "draw, distribution",
    [
        (lambda: random.gumbel(KEY, COUNT), stats.gumbel_r()),
        *((lambda a=a: random.gamma(KEY, a, COUNT), stats.gamma(a)) for a in (0.2, 1.0, 7.5, 1e7)),
        (lambda: random.gamma(KEY, 0.01, COUNT, ws.float64), stats.gamma(0.01)),
        (lambda: random.beta(KEY, 0.3, 2.0, COUNT), stats.beta(0.3, 2)),
        (lambda: random.dirichlet(KEY, [0.5, 2.0, 4.0], COUNT)[:, 1], stats.beta(2, 4.5)),
    ],
)
def test_floats_have_their_distribution(draw, distribution):
    assert stats.kstest(np.asarray(draw(), float), distribution.cdf).pvalue > LEAST_P_VALUE


def test_counts_have_their_distribution():
    rates = np.float32([0, 0.1, 3, 9.99, 10, 47.5, 1e4, 1e9])
    counts = np.asarray(random.poisson(KEY, rates, (COUNT, len(rates))))
    # A uniform share of each count's own probability makes the discrete distribution continuous.
    exact, shares = stats.poisson(rates.astype(float)), np.random.default_rng(0).random(counts.shape)
    assert stats.kstest(exact.cdf(counts - 1) + shares * exact.pmf(counts), "uniform").pvalue.min() > LEAST_P_VALUE
    assert 0.45 < (counts[:, -1] % 2).mean() < 0.55  # beyond 2**24, float32 has no odd numbers


def test_tiny_concentrations_give_corners_and_no_nan():
    shares = np.asarray(random.dirichlet(KEY, ws.full(3, 1e-4), 500))
    assert_allclose(shares.sum(-1), 1, 1e-6)
    assert_allclose(shares.mean(0), 1 / 3, atol=0.07)
    assert np.isfinite(ws.grad(lambda a: random.beta(KEY, a, 1e-3, 50).sum())(1e-3))


@pytest.mark.parametrize("dtype, tolerance", [(ws.float32, 2e-4), (ws.float64, 1e-6)], ids=str)
def test_a_gamma_draw_moves_with_its_quantile(dtype, tolerance):
    a = ws.asarray(np.repeat([0.1, 0.5, 1, 1.5, 3, 9.9, 40, 1e4], 60), dtype=dtype)
    drawn, slope = ws.jvp(lambda a: random.gamma(KEY, a, dtype=dtype), (a,), (ws.ones_like(a),))
    a, drawn = np.asarray(a, float), np.asarray(drawn, float)
    share, step = scipy.special.gammainc(a, drawn), 1e-6 * a
    higher, lower = (scipy.special.gammaincinv(a + change, share) for change in (step, -step))
    assert_allclose(slope, (higher - lower) / (2 * step), tolerance, 1e-30)


def test_the_mean_of_beta_draws_has_the_slope_of_the_true_mean():
    slopes = ws.grad(lambda a, b: random.beta(KEY, a, b, COUNT).mean(), (0, 1))(2.0, 3.0)
    assert_allclose(slopes, (3 / 25, -2 / 25), 0.03)


@pytest.mark.parametrize("replace", [True, False])
def test_choices_follow_their_weights(replace):
    weights = np.float32([0, 1, 0, 3, 6, 0])
    draw = ws.vmap(lambda key: random.choice(key, ws.arange(6) * 10, (3,), replace, weights))
    chosen = np.asarray(draw(random.split(KEY, COUNT))) // 10
    assert_allclose(np.bincount(chosen[:, 0], minlength=6) / COUNT, weights / 10, atol=0.025)
    assert set(chosen.ravel()) == {1, 3, 4}
    assert replace or (np.sort(chosen) == [1, 3, 4]).all()


def test_choices_take_slices_along_an_axis():
    x = np.arange(12).reshape(3, 4)
    assert random.choice(KEY, x, (5, 2), axis=1).shape == (3, 5, 2) and random.choice(KEY, 0, (0,)).shape == (0,)
    assert_array_equal(np.sort(random.choice(KEY, x, 3, replace=False), axis=0), x)
    assert set(random.choice(KEY, 3, 100).tolist()) == {0, 1, 2}


def test_an_unsound_concentration_gives_nan_and_ends_the_loop():
    drawn = ws.jit(random.gamma, device="interpreter")(KEY, ws.asarray([ws.nan, -1, 0, ws.inf, 2]))
    assert np.isnan(drawn).tolist() == [True, True, True, True, False]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: random.gamma(KEY, 0.0), "positive and finite"),
        (lambda: random.beta(KEY, 1.0, -1.0), "`b`"),
        (lambda: random.dirichlet(KEY, 1.0), "each class"),
        (lambda: random.poisson(KEY, -1.0), "rates from 0"),
        (lambda: random.poisson(KEY, 250, dtype=ws.uint8), "wider dtype"),
        (lambda: random.poisson(KEY, ws.asarray([1, ws.nan])), "Check `lam`"),
        (lambda: random.choice(KEY, 2, 3, replace=False), "replace=True"),
        (lambda: random.choice(KEY, 2, p=[1.0]), "one weight for each"),
        (lambda: random.choice(KEY, 2, p=[1.0, -1.0]), "not negative"),
        (lambda: random.choice(KEY, 3, 2, replace=False, p=[1, 0, 0]), "at least 2 above 0"),
    ],
)
def test_bad_parameters_are_explained(call, message):
    with pytest.raises(ws.Error, match=message):
        call()
