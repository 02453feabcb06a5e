"""Proximal policy optimisation (PPO) that swings a pendulum upright, for several seeds and settings in one `vmap`.

A whole run, from the first weights to the last update, is one function of a seed, a rate and a clipping range. So one
compiled call trains every combination. The constants are those of Pendulum-v1.

python examples/ppo.py [--updates N] [--seeds N]
"""

import argparse
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

import wholestep as ws
from wholestep import nn, optim

GRAVITY, MAX_TORQUE, MAX_SPIN, SECONDS, EPISODE_STEPS = 10.0, 2.0, 8.0, 0.05, 200
EPISODES, EPOCHS, MINIBATCHES, WIDTH = 16, 4, 8, 32
DISCOUNT, TRACE_DECAY, REWARD_SCALE = 0.95, 0.9, 0.1
SETTINGS = list(itertools.product((3e-3, 1e-2), (0.1, 0.3)))  # the rate and the clipping range


class Experience(NamedTuple):
    seen: ws.Array
    actions: ws.Array
    log_probs: ws.Array
    advantages: ws.Array
    returns: ws.Array


class Agent(nn.Module):
    """A normal distribution over the torque, and an estimate of the rewards to come."""

    def __init__(self, key: ws.Array) -> None:
        def network(keys: ws.Array, last_gain: float) -> nn.Module:
            layers = [nn.Linear(3, WIDTH, key=keys[0]), nn.Tanh(), nn.Linear(WIDTH, WIDTH, key=keys[1]), nn.Tanh()]
            return nn.Sequential(
                *layers, nn.Linear(WIDTH, 1, weight_init=nn.init.glorot_uniform(last_gain), key=keys[2])
            )

        keys = ws.random.split(key, 6)
        self.mean, self.value, self.log_std = network(keys[:3], 0.01), network(keys[3:], 1.0), ws.zeros(())

    def log_prob(self, seen: ws.Array, actions: ws.Array) -> ws.Array:
        """Without its constant term, which cancels in a ratio."""
        return -0.5 * ws.square((actions - self.mean(seen)[..., 0]) / ws.exp(self.log_std)) - self.log_std


def advance(angle: ws.Array, spin: ws.Array, torque: ws.Array) -> tuple[tuple[ws.Array, ws.Array], ws.Array]:
    """The pendulums one time step later, and their rewards. An angle of 0 is upright."""
    torque = ws.clip(torque, -MAX_TORQUE, MAX_TORQUE)
    cost = ws.square((angle + math.pi) % (2 * math.pi) - math.pi) + 0.1 * spin**2 + 0.001 * torque**2
    spin = ws.clip(spin + SECONDS * (1.5 * GRAVITY * ws.sin(angle) + 3 * torque), -MAX_SPIN, MAX_SPIN)
    return (angle + SECONDS * spin, spin), -cost


def observe(angle: ws.Array, spin: ws.Array) -> ws.Array:
    return ws.stack([ws.cos(angle), ws.sin(angle), spin / MAX_SPIN], axis=-1)


def play(agent: Agent, key: ws.Array) -> tuple[Experience, ws.Array]:
    """A batch of episodes with a row for each time step of each, and their mean total reward."""

    def move(now: tuple[ws.Array, ws.Array], noise: ws.Array) -> tuple[tuple[ws.Array, ...], tuple[ws.Array, ...]]:
        seen = observe(*now)
        actions = agent.mean(seen)[:, 0] + ws.exp(agent.log_std) * noise
        later, rewards = advance(*now, actions)
        return later, (seen, actions, rewards)

    start_key, key = ws.random.split(key)
    angle, spin = ws.random.uniform(start_key, (2, EPISODES), minval=-1, maxval=1)
    end, (seen, actions, rewards) = ws.scan(
        move, (math.pi * angle, spin), ws.random.normal(key, (EPISODE_STEPS, EPISODES))
    )

    # Generalised advantage estimation. An episode is cut off and does not end, so its last state keeps its value.
    values = agent.value(ws.concat([seen, observe(*end)[None]]))[..., 0]
    errors = REWARD_SCALE * rewards + DISCOUNT * values[1:] - values[:-1]
    _, advantages = ws.scan(
        lambda later, error: (error + DISCOUNT * TRACE_DECAY * later,) * 2, ws.zeros(EPISODES), errors, reverse=True
    )
    experience = Experience(seen, actions, agent.log_prob(seen, actions), advantages, advantages + values[:-1])
    return ws.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), experience), rewards.sum() / EPISODES


def loss_fn(agent: Agent, batch: Experience, clip_range: ws.Array) -> ws.Array:
    advantages = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
    ratios = ws.exp(agent.log_prob(batch.seen, batch.actions) - batch.log_probs)
    gains = ws.minimum(ratios * advantages, ws.clip(ratios, 1 - clip_range, 1 + clip_range) * advantages)
    return 0.5 * nn.mse_loss(agent.value(batch.seen)[:, 0], batch.returns) - gains.mean()


def run(key: ws.Array, rate: ws.Array, clip_range: ws.Array, *, updates: int) -> ws.Array:
    """Train one agent, and give the mean total reward of the episodes before each update."""

    def learn(state: ws.TrainState, batch: Experience) -> tuple[ws.TrainState, None]:
        return state.apply_gradients(ws.grad(loss_fn)(state.model, batch, clip_range)), None

    def update(state: ws.TrainState, key: ws.Array) -> tuple[ws.TrainState, ws.Array]:
        keys = ws.random.split(key, 1 + EPOCHS)
        experience, reward = play(state.model, keys[0])
        orders = ws.vmap(lambda key: ws.random.permutation(key, EPISODE_STEPS * EPISODES))(keys[1:])
        minibatches = ws.tree.map(lambda x: x[orders.reshape(EPOCHS * MINIBATCHES, -1)], experience)
        return ws.scan(learn, state, minibatches)[0], reward

    agent_key, key = ws.random.split(key)
    schedule = optim.linear_schedule(rate, 0.0, updates * EPOCHS * MINIBATCHES)
    state = ws.TrainState(Agent(agent_key), optim.chain(optim.clip_by_global_norm(0.5), optim.adam(schedule)))
    return ws.scan(update, state, ws.random.split(key, updates))[1]


def main(updates: int = 60, seeds: int = 3) -> float:
    """Train every setting with every seed, and return the best setting's mean cost of an episode."""
    trials = [(seed, *setting) for setting in SETTINGS for seed in range(seeds)]
    numbers, rates, clip_ranges = zip(*trials, strict=True)
    keys = ws.stack([ws.random.key(number) for number in numbers])
    sweep = ws.jit(ws.vmap(functools.partial(run, updates=updates)))
    rewards = np.asarray(sweep(keys, ws.asarray(rates), ws.asarray(clip_ranges)))

    costs = -rewards[:, -5:].mean(axis=1).reshape(len(SETTINGS), seeds)  # over the last five batches of episodes
    print(f"cost of an episode before training  {-rewards[:, 0].mean():.0f}")
    for (rate, clip_range), by_seed in zip(SETTINGS, costs, strict=True):
        print(f"rate {rate:<6} clip {clip_range}  cost by seed  {'  '.join(f'{cost:5.0f}' for cost in by_seed)}")
    print(f"mean cost with the best setting: {costs.mean(axis=1).min():.0f}")
    return float(costs.mean(axis=1).min())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    main(arguments.updates, arguments.seeds)
