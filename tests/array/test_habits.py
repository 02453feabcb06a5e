"""The spellings of other libraries raise an error that names ours."""

import functools
import importlib
import pickle
import re

import pytest

import wholestep as ws
from wholestep import nn, optim
from wholestep._base import habits

X = ws.arange(6.0).reshape(2, 3)
OWNERS = {"Array": X, "at[]": X.at[0], "Module": nn.ReLU()}


@pytest.mark.parametrize(
    "line, remedy",
    [
        ("X.size(0)", "x.shape[0]"),
        ("X.size()", "x.shape for"),
        ("X.view(-1)", "x.reshape"),
        ("X.sum().backward()", "ws.value_and_grad"),
        ("X.exp()", "ws.exp(x"),
        ("X.clamp(0, 1)", "ws.clip"),
        ("X.flatten(1)", "x.reshape(len(x), -1)"),
        ("X.sum(dim=0)", "axis="),
        ("X.mean(0, keepdim=True)", "keepdims="),
        ("X.max(1, True)", "keepdims=True"),
        ("X.std(unbiased=True)", "ddof=1"),
        ("X.at[0].add(1, unique_indices=True)", "Leave it out"),
        ("ws.std(X, ddof=1)", "correction=1"),
        ("ws.sum(X, 0)", "axis=0"),
        ("ws.argmax(X, -1)", "axis=-1"),
        ("ws.stack([X, X], 1)", "axis=1"),
        ("ws.concat([X, X], dim=1)", "axis="),
        ("ws.concatenate([X, X])", "ws.concat("),
        ("ws.zeros(2, 3)", "ws.zeros((2, 3)"),
        ("ws.ones(2, requires_grad=True)", "ws.grad"),
        ("ws.jit(abs, static_argnums=0)", "static="),
        ("ws.linalg.norm(X, dim=1)", "axis="),
        ("ws.linalg.solve_triangular(X, X, upper=False)", "lower=True"),
        ("ws.random.PRNGKey(0)", "ws.random.key"),
        ("nn.Parameter(X)", "the array itself"),
        ("nn.ModuleList([])", "plain list"),
        ("nn.CrossEntropyLoss()", "nn.cross_entropy"),
        ("nn.softmax(X, dim=-1)", "axis="),
        ("nn.Softmax(dim=-1)", "axis="),
        ("nn.ReLU(inplace=True)", "Leave it out"),
        ("nn.Linear(2, 3, device='cpu')", "ws.jit(step, device="),
        ("optim.Adam([], lr=0.1)", "optim.adam("),
        ("optim.adam(lr=0.1)", "learning_rate="),
        ("optim.adamw(0.1, betas=(0.9, 0.95))", "b1="),
    ],
)
def test_the_error_names_our_spelling(line, remedy):
    with pytest.raises(ws.Error, match=re.escape(remedy)) as caught:
        eval(line)
    assert isinstance(caught.value, AttributeError | TypeError)


def test_the_table_lists_only_what_is_missing_and_recommends_only_what_exists():
    for owner, rows in habits.MISSING.items():
        thing = OWNERS[owner] if owner in OWNERS else importlib.import_module(owner)
        assert [name for name in rows if hasattr(thing, name)] == []
    remedies = [remedy for rows in habits.MISSING.values() for remedy in rows.values()]
    remedies += [row.remedy for rows in habits.KEYWORDS for row in rows.values()] + list(habits.SURPLUS.values())
    roots = {"ws": ws, "nn": nn, "optim": optim, "x": X}
    for root, path in set(re.findall(r"\b(ws|nn|optim|x)((?:\.\w+)+)", " ".join(remedies))):
        functools.reduce(getattr, path.split(".")[1:], roots[root])


def test_other_mistakes_keep_pythons_own_errors():
    for attempt in (lambda: X.no_such_member, lambda: ws.no_such_name, lambda: ws.sum(X, colour=1)):
        with pytest.raises((AttributeError, TypeError), match=r"no_such|colour") as caught:
            attempt()
        assert not isinstance(caught.value, ws.Error)


def test_what_explains_a_mistake_still_pickles_as_itself():
    assert pickle.loads(pickle.dumps((ws.sum, nn.softmax, ws.linalg.tensordot))) == (
        ws.sum,
        nn.softmax,
        ws.linalg.tensordot,
    )
    assert isinstance(X.size, int) and repr(X.size) == "6" and type(pickle.loads(pickle.dumps(X.size))) is int


def test_a_pytorch_model_is_pointed_to_wholestep_torch(torch):
    model = torch.nn.Linear(2, 2)
    for attempt in (
        lambda: ws.TrainState.create(model, optim.sgd(0.1)),
        lambda: ws.TrainState({"head": model}, torch.optim.SGD(model.parameters())),
    ):
        with pytest.raises(ws.DTypeError, match=r"wholestep\.torch\.jit"):
            attempt()
