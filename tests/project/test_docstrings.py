"""The API reference is made of docstrings, so each must exist, name the real arguments, and have examples that run."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest

import wholestep as ws
from tests.project.surface import public_modules

OPTIONS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE | doctest.IGNORE_EXCEPTION_DETAIL
IMPORTS = {"np": np, "ws": ws} | {
    name: getattr(ws, name) for name in ("data", "metrics", "nn", "optim", "track", "train")
}


def is_ours(thing):
    return (inspect.isclass(thing) or inspect.isroutine(thing)) and (thing.__module__ or "").startswith("wholestep")


def documented(module):
    """The module's public functions and classes, and the methods of those classes that have a docstring."""
    for name in getattr(module, "__all__", []):
        if is_ours(thing := getattr(module, name)):
            yield name, thing
            for member in vars(thing) if inspect.isclass(thing) else []:
                method = getattr(thing, member, None)
                if (member == "__call__" or not member.startswith("_")) and is_ours(method) and method.__doc__:
                    yield f"{name}.{member}", method


@pytest.fixture(params=[*(module.__name__ for module in public_modules()), "wholestep.torch"])
def things(request):
    if request.param == "wholestep.torch":
        request.getfixturevalue("torch")
    return dict(documented(importlib.import_module(request.param)))


def test_each_name_has_a_docstring_that_lists_its_real_arguments(things):
    assert [name for name, thing in things.items() if not thing.__doc__] == []
    for name, thing in things.items():
        if section := re.search(r"^Args:\n((?:    .*\n?)+)", inspect.getdoc(thing), re.MULTILINE):
            listed = re.findall(r"\w+", " ".join(re.findall(r"^    (\S[^:]*):", section[1], re.MULTILINE)))
            parameters = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters
            assert set(listed) == parameters.keys() - {"self"}, name


def test_the_examples_print_what_they_show(things, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=OPTIONS), []
    for name, thing in things.items():
        runner.run(
            doctest.DocTestParser().get_doctest(thing.__doc__ or "", dict(IMPORTS), name, None, 0), out=report.append
        )
    assert not runner.failures, "".join(report)
