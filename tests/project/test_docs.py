import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project.surface import public_names

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# An example that would download something fails, on every machine alike.
RUN_OFFLINE = """
import runpy, sys

def refuse(event, arguments):
    if event == "urllib.Request":
        sys.exit(f"An example must not download {arguments[0]}")

sys.addaudithook(refuse)
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


def examples(page, with_torch=True):
    """The page's Python blocks as one script, each on the lines that it has in the page."""
    text, script = page.read_text(), ""
    for block in FENCED.finditer(text):
        if block[1] == "python" and (with_torch or "torch" not in block[2]):
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if examples(page) or page.name == "README.md"])
def test_the_python_blocks_of_a_page_run(page, tmp_path):
    assert examples(page), "the README needs an example"
    script = tmp_path / f"page_{page.stem}.py"
    has_torch = bool(os.environ.get("CI") or importlib.util.find_spec("torch"))
    if page.name == "torch.md" and not has_torch:
        pytest.skip("PyTorch is not installed")
    script.write_text(examples(page, has_torch or page.name != "README.md"))
    done = subprocess.run([sys.executable, "-c", RUN_OFFLINE, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, f"The line numbers of {script.name} are those of {page.name}.\n{done.stderr}"


def test_every_public_name_is_in_the_docs():
    code = []
    for text in map(Path.read_text, PAGES):
        code += [block for _, block in FENCED.findall(text)] + re.findall(r"`([^`]+)`", FENCED.sub("", text))
    words = {"__call__", *re.findall(r"\w+", " ".join(code))}
    missing = [name for name in public_names() if name.rpartition(".")[2] not in words]
    assert not missing, f"No page has these in code or in backticks: {' '.join(missing)}"


@each(PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:\s]+)(?:#[^)]*)?\)", FENCED.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []
