"""A rule or a rate for each group of parameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import wholestep as ws
from tests.nn.reference import by_path, cases
from wholestep import nn, optim

PARAMS = {"body": {"weight": ws.ones(2), "bias": ws.ones(2)}, "head": {"weight": ws.ones(2)}}
RULES = {"slow": optim.sgd(0.25), "fast": optim.sgd(1.0)}


def steps(optimizer, state=None):
    """How far body.bias, body.weight and head.weight move on a gradient of 1, and the next state."""
    updates, state = optimizer.update(PARAMS, optimizer.init(PARAMS) if state is None else state, PARAMS)
    return [-float(x[0]) for x in ws.tree.leaves(updates)], state


@cases(
    {
        "paths": optim.partition({("head", "*.bias"): RULES["fast"], "*": RULES["slow"]}),
        "a tree": optim.partition(RULES, {"body": {"weight": "slow", "bias": "fast"}, "head": "fast"}),
        "a function": optim.partition(
            RULES, lambda tree: ws.tree.map_with_path(lambda path, _: "slow" if "y.w" in path else "fast", tree)
        ),
    }
)
def test_groups_are_chosen_by_paths_or_by_labels(case):
    assert steps(case)[0] == [1, 0.25, 1]
    assert hash(case) == hash(case) and optim.learning_rate(case, case.init(PARAMS)) == 1


def test_a_module_serves_as_a_tree_of_labels_and_each_group_keeps_only_its_own_moments():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    labels = ws.tree.map(lambda x: x.ndim, model)
    state = optim.partition({1: optim.sgd(0.1), 2: optim.sgd(0.1, 0.9)}, labels).init(model)
    assert [path for path in by_path(state) if "trace" in path] == ["1.trace.0.weight", "1.trace.1.weight"]


def test_one_mask_may_name_the_parameters_of_several_groups():
    def rule(rate):
        return optim.chain(optim.add_decayed_weights(1.0, ["body.bias", "head"]), optim.sgd(rate))

    assert steps(optim.partition({"head": rule(1.0), "body": rule(0.25)}))[0] == [0.5, 0.25, 2]


@pytest.mark.parametrize("warm_up", [False, True])
def test_a_rate_that_is_set_keeps_the_ratios_of_the_groups(warm_up):
    def rule(rate):
        return optim.sgd(optim.warmup_constant_schedule(0.0, rate, 2) if warm_up else rate)

    inner = optim.partition({"*.bias": rule(0.5), "*": rule(0.25)})
    optimizer = optim.chain(optim.clip(1), optim.partition({"body": inner, "head": rule(1.0)}))
    state = optim.with_learning_rate(optimizer.init(PARAMS), 4.0)
    for _ in range(3):
        assert optim.learning_rate(optimizer, state) == 4
        moved, state = steps(optimizer, state)
        assert_allclose(moved, [2, 1, 4])
    assert steps(optimizer, optim.with_learning_rate(state, None))[0] == [0.5, 0.25, 1]


def test_a_resumed_fit_notices_another_rate_in_any_group(tmp_path):
    def fit(rate):
        state = ws.TrainState.create(PARAMS, optim.partition({"head": optim.sgd(1.0), "*": optim.sgd(rate)}))
        trainer = ws.Trainer(
            lambda model, x: (model["head"]["weight"] * x).mean(), checkpoints=tmp_path, progress=False
        )
        trainer.fit(state, [np.ones(2, np.float32)], epochs=1)

    fit(0.5)
    with pytest.raises(ws.ArgumentError, match=r"optimizer\.1\.learning_rate"):
        fit(0.25)


MISTAKES = [
    ({"head": optim.sgd(1)}, None, ws.ArgumentError, "no group for body.bias, body.weight"),
    ({"*": optim.sgd(1), "head": optim.sgd(2)}, None, ws.ArgumentError, "nothing left for 'head'"),
    ({"haed": optim.sgd(1), "*": optim.sgd(2)}, None, ws.NotFoundError, "nearest are head.weight"),
    (RULES, {"body": "slow", "head": "quick"}, ws.ArgumentError, "the label 'quick'"),
    ({"*": 0.1}, None, ws.ArgumentError, "takes an optimiser"),
    ({"*": optim.lbfgs()}, None, ws.ArgumentError, "with a line search"),
    ([optim.sgd(1)], None, ws.ArgumentError, "takes a dict"),
]


@pytest.mark.parametrize("transforms, labels, kind, message", MISTAKES, ids=[row[3] for row in MISTAKES])
def test_a_mistake_is_explained(transforms, labels, kind, message):
    with pytest.raises(kind, match=message):
        optim.partition(transforms, labels).init(PARAMS)
