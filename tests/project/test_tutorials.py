"""Each tutorial runs from its first block to its last, prints what the page shows, and ends as its story says."""

import difflib
import re

import pytest

from tests.project import tutorial

pytestmark = [pytest.mark.slow, pytest.mark.posix]


def words(text):
    """Numbers and the names of runs differ from one run to the next."""
    return re.findall(r"\b[A-Za-z]{2,}\b", text)


def followed(name, folder):
    page = tutorial.ROOT / "docs" / "tutorials" / name
    text, outputs = page.read_text(encoding="utf-8"), tutorial.follow(page, folder)
    for (_, code, shown), printed in zip(tutorial.STEP.findall(text), outputs, strict=True):
        likeness = difflib.SequenceMatcher(None, words(shown), words(printed), autojunk=False).ratio()
        assert likeness > 0.6, f"{code}\nThe page shows:\n{shown}\nIt printed:\n{printed}"
    pictures = tutorial.PICTURE.findall(text)
    assert pictures and all((folder / picture).exists() for picture in pictures)
    return "".join(outputs)


def test_the_compiled_pytorch_step_learns_as_the_eager_one_does(tmp_path, torch, optional_import):
    optional_import("matplotlib")
    eager, compiled = map(float, re.findall(r"test accuracy: ([\d.]+)%", followed("pytorch.md", tmp_path)))
    assert eager > 94 and abs(compiled - eager) < 1


def test_the_native_model_is_debugged_and_resumes_exactly(tmp_path, optional_import):
    optional_import("matplotlib")
    printed = followed("native.md", tmp_path)
    assert "loss: nan" in printed and "x = (x - self.mean) / self.spread" in printed
    assert "resuming from step 250" in printed and "the same weights: True" in printed


def test_the_c_program_recognises_a_new_picture(tmp_path, optional_import):
    optional_import("PIL")
    assert followed("pictures.md", tmp_path).splitlines()[-1].startswith("triangle, with probability")
