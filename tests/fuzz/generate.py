"""The Hypothesis strategy for programs."""

import random

from hypothesis import HealthCheck, Phase, given, seed, settings, strategies as st

from tests.fuzz import moves, nested
from tests.fuzz.builder import Builder
from tests.fuzz.openings import OPENINGS
from tests.fuzz.program import Program
from wholestep._graph.core import trace

_DERIVATIVES = ["grad", "none", "update", "none"] * 5 + ["jvp", "second", "vmap", "mapped", "mapped"]
_LENGTHS = [1, 1, 1, 2, 2, 2, 2, 3, 3, 6]  # nearly all the time goes on compiling, so most programs are short
_CONTENTS = [None] * 6 + ["integers(-2, 3, {shape})"]  # small integers are full of ties and kinks
_NOT_FINITE = "choice([np.nan, np.inf, -np.inf, *np.linspace(-2, 2, 61)], {shape})"


def _number(bits):
    # `st.integers` mixes in constants from whatever source files are loaded, so with it a seed would fix nothing.
    return st.tuples(*[st.booleans()] * bits).map(lambda digits: sum(digit << i for i, digit in enumerate(digits)))


def programs(scales):
    """Hypothesis chooses the outline. All of it seeds the details, so that no two programs are nearly the same."""

    def filled(outline):
        rng = random.Random(repr(outline))
        first = rng.randrange(len(nested.MOVES))  # Hypothesis favours 0 and repeats; only the repeats are wanted
        return build(
            rng,
            rng.choice(scales),
            [nested.MOVES[(first + i) % len(nested.MOVES)] for i in outline[1][: rng.choice(_LENGTHS)]],
        )

    return st.tuples(_number(20), st.lists(_number(5), min_size=2, max_size=6)).map(filled)


def for_each_program(action, count, number, scales=("small", "odd") * 15 + ("large", "special")):
    """Call `action` on `count` programs, which depend only on the seed `number`."""

    @seed(number)
    @settings(
        max_examples=count, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    @given(programs(scales))
    def run(program):
        action(program)

    run()


def opened(rng, opening, chosen):
    """A program that begins with one of the `OPENINGS`."""
    b = Builder(rng, "odd", "float64" if rng.random() < 0.12 else "float32")
    derivative = b.choice(OPENINGS[opening])
    b.needs_reverse_mode = derivative != "none"
    outputs = []

    def grow():
        b.pool.append(opening(b))
        first = b.pool[-1]
        for move in chosen[:2]:
            moves.extend(b, move)
        outputs.extend(dict.fromkeys([first, b.pool[-1]]))
        return []

    trace(grow, [])
    donated = frozenset(x.name for x in b.inputs if derivative == "update")
    return Program(tuple(b.inputs), tuple(b.statements), tuple(outputs), derivative, donated, frozenset()).changed()


def build(rng, scale, chosen):
    if scale == "special":
        return opened(rng, rng.choice(list(OPENINGS)), chosen)
    b = Builder(rng, scale, "float64" if rng.random() < 0.12 else "float32")
    derivative = b.choice(["update", "update", "grad", "none"] if scale == "large" else _DERIVATIVES)
    b.needs_reverse_mode = derivative not in ("none", "jvp", "mapped")
    donated, outputs = set(), []

    def grow():
        if scale == "large":
            _network(b, chosen)
        else:
            contents = _NOT_FINITE if derivative == "none" and b.chance(0.15) else b.choice(_CONTENTS)
            b.pool.append(b.input(b.shape(b.choice([1, 2, 2, 2, 3, 3, 4])), contents=contents))
            for move in chosen[: 3 if derivative in ("second", "vmap", "mapped") else None]:
                moves.extend(b, move)
        # Values from the middle are returned too. That stops some fusions, and shows what a sum would blur.
        used = {name for statement in b.statements for name in statement.uses}
        outputs.extend([x for x in b.pool[1:] if x.name not in used or b.chance(0.15)] or b.pool[-1:])
        if derivative == "update" or b.chance(0.5):
            given = [x.var for x in b.inputs if b.chance(0.8)]
            donated.update(x.name for x in given)
            if derivative == "none":
                outputs.extend(moves.overwrite(b, x) for x in given[: b.between(1, 2)])
        return []

    trace(grow, [])
    constant = frozenset([b.inputs[0].name] if len(b.inputs) > 1 and b.chance(0.7 if scale == "large" else 0.2) else [])
    return Program(
        tuple(b.inputs), tuple(b.statements), tuple(outputs), derivative, frozenset(donated), constant
    ).changed()


def _network(b, chosen):
    """Layers on a batch of hundreds: enough work for threads and for blocks of rows."""
    batch = b.choice([128, 200, 256, 257, 384, 500])
    if b.chance(0.3):
        b.pool.append(b.input((batch, b.choice([1, 3, 4]), b.between(4, 8), b.between(4, 8))))
        b.limit *= 2
        moves.extend(b, moves.convolution_block)
    else:
        b.pool.append(b.input((batch, b.choice([64, 100, 131, 256]))))
    moves.extend(b, moves.dense_block)
    for move in chosen[:3]:
        moves.extend(b, move if b.chance(0.25) else b.choice(moves.LAYERS))
    if b.chance(0.5):
        moves.extend(b, moves.cross_entropy)
