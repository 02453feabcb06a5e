import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import wholestep

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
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


def test_the_architecture_page_shows_what_its_step_compiles_to():
    page, variables = ROOT / "docs" / "architecture.md", {}
    exec(examples(page), variables)
    explanation, blocks = variables["explanation"], FENCED.findall(page.read_text())
    graph, plan, loops = [block for language, block in blocks if language == "text"][:3]

    def plain(text):
        return " ".join(re.sub(r"#.*", "", text).split())

    def without_sizes(text):
        """The width of a vector depends on the processor."""
        return re.sub(r"\d+", "N", plain(text))

    def arithmetic(text):
        return re.findall(r"= (f\w+) <\d+ x float>", text)

    assert plain(graph) in plain(explanation.graph) and plain(plan) in plain(explanation.plan)
    assert without_sizes(loops) in without_sizes(explanation.loops)
    assert arithmetic(dict(blocks)["llvm"]) == arithmetic(explanation.source) != []


@each([ROOT / "docs" / "architecture.md", ROOT / "CONTRIBUTING.md"])
def test_the_source_files_that_a_page_names_exist(page):
    sources = [path.as_posix() for folder in ("src", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`(?:\.\./)?([\w/]+\.py)`", page.read_text())
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in sources)] == []


def test_the_version_is_the_same_everywhere():
    assert f'\nversion = "{wholestep.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == wholestep.__version__


@each(PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:\s]+)(?:#[^)]*)?\)", FENCED.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [
        page.name for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT).as_posix()}" not in readme
    ] == []
