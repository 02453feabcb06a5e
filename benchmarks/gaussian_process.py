"""Fit a Gaussian process of 400 points, here and in JAX: python -m benchmarks.gaussian_process

Each step is the marginal likelihood, its gradient and an update. Most of its time is in LAPACK, which both sides call.
"""

import sys
import time

import numpy as np

import wholestep as ws
from benchmarks import figures

POINTS, FEATURES = 400, 3
ROUNDS, STEPS_PER_ROUND = 5, 10
GREATEST_RATIO = 1.5  # of our time to JAX's
# Idle threads spin for a while after their work, and would slow the side that is timed next.
REST_SECONDS = 0.15


def by_cholesky(xp, solve_triangular, covariance, y):
    factor = xp.linalg.cholesky(covariance)
    whitened = solve_triangular(factor, y, lower=True)
    return whitened @ whitened / 2 + xp.log(xp.diag(factor)).sum()


def by_lu(xp, solve_triangular, covariance, y):
    return (y @ xp.linalg.solve(covariance, y) + xp.linalg.slogdet(covariance)[1]) / 2


def make_step(transforms, xp, solve_triangular, likelihood):
    def loss(logarithms, x, y):
        lengths, signal, noise = xp.exp(logarithms[:FEATURES]), xp.exp(logarithms[-2]), xp.exp(logarithms[-1])
        distances = xp.square((x[:, None] - x) / lengths).sum(axis=-1)
        covariance = signal * xp.exp(-distances / 2) + noise * xp.eye(POINTS)
        return likelihood(xp, solve_triangular, covariance, y) / POINTS

    @transforms.jit
    def step(logarithms, x, y):
        value, gradient = transforms.value_and_grad(loss)(logarithms, x, y)
        return logarithms - 0.1 * gradient, value

    return step


def run(step, arguments):
    """The least seconds that a step took, and the last loss."""
    (logarithms, x, y), times = arguments, []
    time.sleep(REST_SECONDS)
    for _ in range(STEPS_PER_ROUND):
        start = time.perf_counter()
        logarithms, loss = step(logarithms, x, y)
        loss = float(loss)
        times.append(time.perf_counter() - start)
    return min(times), loss


def main():
    import jax
    import jax.numpy as jnp

    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (POINTS, FEATURES))
    arguments = [
        np.float32(part) for part in (np.zeros(FEATURES + 2), x, np.sin(x).sum(1) + rng.normal(0, 0.1, POINTS))
    ]
    sides = (ws, ws, ws.linalg.solve_triangular), (jax, jnp, jax.scipy.linalg.solve_triangular)
    missed = False
    for likelihood in (by_cholesky, by_lu):
        steps = [(make_step(*side, likelihood), [side[1].asarray(part) for part in arguments]) for side in sides]
        rounds = np.array([[run(*step) for step in steps] for _ in range(ROUNDS)])
        np.testing.assert_allclose(rounds[:, 0, 1], rounds[:, 1, 1], rtol=1e-3)
        ours, theirs = rounds[..., 0].min(axis=0)
        missed |= ours > GREATEST_RATIO * theirs
        figures.record(f"`{likelihood.__name__}`", {"wholestep, ms": ours * 1e3, "JAX, ms": theirs * 1e3})
        print(f"{likelihood.__name__}: {ours * 1e3:.2f} ms, JAX {theirs * 1e3:.2f} ms, ratio {ours / theirs:.2f}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
