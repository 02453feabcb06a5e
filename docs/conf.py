"""Settings for Sphinx, which `make docs` runs.

The source folder is the repository's root, so a page's relative links work both in the repository and on the site.
"""

import sys
from pathlib import Path

import wholestep

DOCS = Path(__file__).parent
sys.path[:0] = [str(DOCS / "_site"), str(DOCS.parent)]

project, release = "wholestep", wholestep.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "navigation",
    "reference",
]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/tutorials/*.md", "docs/reference/*.rst"]
exclude_patterns = [".*", "build"]

myst_heading_anchors = 3
default_role = "literal"  # Docstrings put code in single backticks, as Markdown does.
smartquotes = False
autodoc_member_order = "bysource"
autodoc_mock_imports = ["torch"]
autodoc_preserve_defaults = True
autodoc_typehints = "none"
autosummary_generate = False
maximum_signature_line_length = 100
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"wholestep {release}"
html_show_copyright = False
html_copy_source = False
