"""The published figures are those of benchmarks/results.json. To mend a failure, run `python -m benchmarks.publish`."""

import json

import pytest

from benchmarks import publish, report, targets
from benchmarks.contenders import JIT
from benchmarks.sections import TOOLS

SAVED = json.loads(publish.RESULTS.read_text())


def timed(own, eager, compiled):
    return {"seconds": {JIT: [own], "torch": [eager], "torch.compile": [compiled]}, "loss_error": {}, "flops": 1}


MADE_UP = {
    "real": {"ppo": timed(0.001, 0.009, 0.012), "siren": timed(0.02, 0.03, 0.01)},
    "tools": {"loops": {"command": "python -m benchmarks.loops", "figures": [["a loop", {"Time, ms": 1.5}]]}},
}


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_a_page_has_the_saved_figures(page):
    text = page.read_text()
    assert publish.rewritten(text, SAVED) == text != publish.rewritten(text, MADE_UP)


def test_the_chart_was_drawn_from_the_saved_result():
    is_current = publish.CHART.exists() and publish.digest(SAVED).encode() in publish.CHART.read_bytes()
    assert is_current == ("real" in SAVED)


def test_every_table_has_a_place_in_the_reference():
    places = {name for _, name, _ in publish.PART.findall(publish.PAGES[1].read_text())}
    assert places >= {*report.TABLES, *TOOLS}


def test_a_loss_is_published_and_its_target_is_not():
    readme, reference = (publish.rewritten(page.read_text(), MADE_UP) for page in publish.PAGES)
    assert "0.5 to 9 times as fast" in readme
    assert "| `siren` | 20.0 | 30.0 | 10.0 | 0.50 |" in reference and "| a loop | 1.50 |" in reference
    assert "target" not in reference
    assert targets.missed(MADE_UP) == ["siren: the speed against the fastest peer is 0.50, under the target of 1.5"]
