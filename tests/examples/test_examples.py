"""Each example runs as a script: briefly where that is cheap, and for a real result among the slow tests."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import wholestep as ws
from examples import cartpole, minilm, pinn, ppo, resnet
from tests.cli.train.commands import write_digits

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def result_of(monkeypatch, capsys):
    """Runs an example as a script, and gives the number after the colon on its last line."""

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example.__file__, *map(str, arguments)])
        runpy.run_path(example.__file__, run_name="__main__")
        return float(re.search(r": ([\d.]+)", capsys.readouterr().out.splitlines()[-1])[1])

    return run


def test_the_residual_network_starts_to_learn(result_of, tmp_path):
    digits = write_digits(tmp_path / "digits.npz", train=2560, test=500, stride=2)
    assert result_of(resnet, "--data", digits, "--epochs", 3) > 70


def test_the_physics_informed_network_nears_the_solution(result_of):
    assert result_of(pinn, "--steps", 500) < 10


def test_the_known_solution_solves_the_equation():
    assert pinn.loss_fn(pinn.exact, ws.linspace(0, 1, 9, dtype=ws.float64)) < 1e-28
    assert ws.value_and_grad(pinn.exact)(np.float64(0)) == pytest.approx((1, 0), abs=1e-15)


def test_the_cart_pole_learner_beats_chance(result_of):
    assert result_of(cartpole, "--updates", 20) > 50  # pushing at random lasts 22 steps


def test_a_push_moves_the_cart_one_way_and_the_pole_the_other():
    # From rest the accelerations are 10 / (1.1 - 0.1 * 3 / 4), and -3 / 2 of that.
    moved = cartpole.advance(ws.zeros((1, 4)), ws.asarray([True]))
    np.testing.assert_allclose(moved, np.array([[0, 1, 0, -1.5]]) * 0.02 * 10 / 1.025, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="Debian's package dataset-fashion-mnist is not installed")
def test_the_residual_network_reaches_90_percent_on_fashion_mnist(result_of):
    assert result_of(resnet, "--data", FASHION_MNIST) >= 90


@pytest.mark.slow
def test_the_physics_informed_network_is_within_1_percent(result_of):
    assert result_of(pinn) < 1


@pytest.mark.slow
def test_the_pole_stays_up_for_475_steps(result_of):
    assert result_of(cartpole) >= 475


def test_a_pendulum_that_lies_level_falls():
    (angle, spin), reward = ppo.advance(ws.asarray(np.pi / 2), ws.zeros(()), ws.asarray(5.0))
    np.testing.assert_allclose([angle, spin, reward], [np.pi / 2 + 0.0525, 1.05, -(np.pi**2) / 4 - 0.004], rtol=1e-6)


@pytest.mark.slow
def test_ppo_swings_the_pendulum_up(result_of):
    assert result_of(ppo, "--seeds", 2) < 300  # without training an episode costs about 1,200


@pytest.mark.slow
def test_minilm_gives_the_embeddings_that_transformers_gives(torch, optional_import):
    theirs = optional_import("transformers").AutoModel.from_pretrained(minilm.MODEL).eval()
    tokens = np.array([[101, 7592, 2088, 999, 102], [101, 4937, 102, 0, 0]])
    with torch.no_grad():
        expected = [theirs(torch.tensor(row[None, row > 0])).last_hidden_state[0].mean(0) for row in tokens]
    ours = minilm.pretrained(2).embed(ws.asarray(tokens), ws.asarray(tokens > 0))
    np.testing.assert_allclose(ours, np.stack(expected), atol=1e-5)


@pytest.mark.slow
def test_fine_tuned_minilm_tells_the_packages_apart(result_of, optional_import):
    optional_import("tokenizers")
    assert result_of(minilm, "--epochs", 1, "--texts", 320) > 65  # the commonest package has under 40%
