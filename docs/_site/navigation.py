"""Makes the site's sidebar from the README's list of pages, and makes the README the site's front page."""

import re
import shutil
from pathlib import Path

from sphinx.application import Sphinx


def add_tables_of_contents(app: Sphinx, name: str, source: list[str]) -> None:
    """Each subsection of the README's "Documentation" becomes a group of the pages that it links to."""
    if name != app.config.root_doc:
        return
    listing = source[0].partition("\n## Documentation\n")[2].partition("\n## ")[0]
    for section in listing.split("\n### ")[1:]:
        caption = section.partition("\n")[0]
        pages = "\n".join(dict.fromkeys(re.findall(r"\]\(([^):#]+)\.(?:md|rst)\)", section)))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def copy_front_page(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, f"{app.config.root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_tables_of_contents)
    app.connect("build-finished", copy_front_page)
