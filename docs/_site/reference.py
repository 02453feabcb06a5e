"""The API reference: a directive that documents a module's public names, and links to them from the other pages."""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import ClassVar

from docutils import nodes
from docutils.parsers.rst import directives
from docutils.statemachine import StringList
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

import wholestep
from tests.project.surface import public_modules

# Code such as `ws.jit`, `nn.apply(model, x)` or `wholestep.torch.jit`.
MENTION = re.compile(r"(?:(?:ws|wholestep)\.|(?=(?:nn|optim|data|metrics|track|train|export)\.))([\w.]+)(?:\(.*\))?")


def exported(module: object) -> Iterator[tuple[str, object]]:
    for name in getattr(module, "__all__", []):
        if not inspect.ismodule(thing := getattr(module, name)):
            yield name, thing


class Api(SphinxDirective):
    """`.. api:: MODULE` gives a summary table of the module's public names, and then the docstring of each.

    With `:defined-in: PREFIX ...`, it takes only the names from those source modules of wholestep. Without that option,
    it takes every name that no earlier directive on the page has taken.
    """

    required_arguments = 1
    option_spec: ClassVar = {"defined-in": directives.unchanged}

    def run(self) -> list[nodes.Node]:
        (module,) = self.arguments
        prefixes = tuple(f"wholestep.{prefix}" for prefix in self.options.get("defined-in", "").split()) or ("",)
        taken = self.env.domains.python_domain.objects
        things = {
            name: thing
            for name, thing in sorted(exported(importlib.import_module(module)), key=lambda pair: pair[0].lower())
            if self.origin(thing).startswith(prefixes) and f"{module}.{name}" not in taken
        }
        lines = [f".. currentmodule:: {module}", "", ".. autosummary::", "   :signatures: none", ""]
        lines += [f"   {name}" for name, thing in things.items() if self.is_ours(thing)]
        for name, thing in things.items():
            lines += ["", *self.entry(module, name, thing)]
        section = nodes.container()
        self.state.nested_parse(StringList(lines, f"<api {module}>"), 0, section)
        return section.children

    @staticmethod
    def is_ours(thing: object) -> bool:
        is_code = inspect.isclass(thing) or inspect.isfunction(thing)
        return is_code and inspect.unwrap(thing).__module__.startswith("wholestep")

    def origin(self, thing: object) -> str:
        """Constants and dtypes have no module of their own, and count as part of the array namespace."""
        return inspect.unwrap(thing).__module__ if self.is_ours(thing) else "wholestep._array.namespace"

    def entry(self, module: str, name: str, thing: object) -> list[str]:
        if module != "wholestep" and name in wholestep.__all__ and getattr(wholestep, name) is thing:
            return [f".. py:data:: {name}", "", f"   This is another name for `ws.{name}`."]
        if not self.is_ours(thing):
            return [f".. py:data:: {name}"]
        if not inspect.isclass(thing):
            return [f".. autofunction:: {name}"]
        if issubclass(thing, BaseException):
            return [f".. autoexception:: {name}", "   :show-inheritance:"]
        options = ["members:", "undoc-members:", "special-members: __call__"]
        return [f".. autoclass:: {name}", *(f"   :{option}" for option in options)]


def link_mentions(app: Sphinx, tree: nodes.document) -> None:
    """Sphinx leaves a mention that is no public name as plain code."""
    for code in list(tree.findall(nodes.literal)):
        is_linked = isinstance(code.parent, nodes.reference | addnodes.pending_xref | nodes.title | nodes.inline)
        if not is_linked and (found := MENTION.fullmatch(code.astext())):
            target = f"wholestep.{found[1]}"
            code.replace_self(
                addnodes.pending_xref("", code.deepcopy(), refdomain="py", reftype="obj", reftarget=target)
            )


def check_complete(app: Sphinx, env: BuildEnvironment) -> None:
    for module in public_modules():
        for name, _ in exported(module):
            if f"{module.__name__}.{name}" not in env.domains.python_domain.objects:
                logging.getLogger(__name__).warning(f"No page of docs/reference has {module.__name__}.{name}.")


def setup(app: Sphinx) -> None:
    app.add_directive("api", Api)
    app.connect("doctree-read", link_mentions)
    app.connect("env-check-consistency", check_complete)
