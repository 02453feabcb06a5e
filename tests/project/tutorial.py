"""Follows a tutorial as its reader would.

`python -m tests.project.tutorial PAGE...` writes the real output and pictures into those pages.
"""

import contextlib
import io
import json
import linecache
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A block of code, and the block of its output if one follows at once.
STEP = re.compile(r"^```(python|sh|c)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)
PICTURE = re.compile(r"!\[[^]]*\]\(([^)]+)\)")
SCRIPT = "tutorial.py"


def follow(page, folder):
    """Run the page in a new process in `folder`, with an empty cache. Returns what each of its steps printed."""
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "WHOLESTEP_HOME": str(folder / "home"),
        "WHOLESTEP_CACHE": str(folder / "cache"),
        "COLUMNS": "100",
    }
    program = "import sys, tests.project.tutorial as tutorial; tutorial.run_steps(sys.argv[1])"
    command = [sys.executable, "-c", program, str(page.resolve())]
    return json.loads(subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def run_steps(page):
    """The Python blocks share their variables, and messages give their lines as those of one file."""
    variables, script, outputs = {"__name__": "__main__"}, "", []
    for language, code, _ in STEP.findall(Path(page).read_text(encoding="utf-8")):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            if language == "python":
                placed, script = "\n" * script.count("\n") + code, script + code
                Path(SCRIPT).write_text(script)
                linecache.clearcache()
                exec(compile(placed, SCRIPT, "exec"), variables)
            elif language == "c":
                Path("main.c").write_text(code)
            elif not code.startswith("pip install"):
                print(subprocess.check_output(["bash", "-ec", code], encoding="utf-8"), end="")
        outputs.append(printed.getvalue().replace(f"{Path.cwd()}/", ""))
    print(json.dumps(outputs))


def update(page):
    text = page.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        outputs = iter(follow(page, Path(folder)))
        for name in PICTURE.findall(text):
            shutil.copy(Path(folder, name), page.parent)

    def with_output(step):
        output = next(outputs)
        return f"```{step[1]}\n{step[2]}```\n" + (f"\n```text\n{output}```\n" if output else "")

    page.write_text(STEP.sub(with_output, text), encoding="utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        update(Path(name))
