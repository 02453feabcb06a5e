import sys

import pytest

from wholestep._cli.app import main
from wholestep._cli.train import MODELS


@pytest.fixture
def explain(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["wholestep", "explain", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("model", MODELS)
def test_every_ready_model_has_a_graph_with_the_lines_of_its_recipe(explain, model):
    code, out, _ = explain(f"{model} --device interpreter")
    recipe = "images" if model in ("cnn", "mlp", "linear") else model
    assert code == 0 and f"# {recipe}.py:" in out and all(f" {phase}\n" in out for phase in ("backward", "update"))
    assert "explain.py" not in out


def test_the_plan_is_the_default_and_levels_and_a_profile_may_be_chosen(explain):
    _, plan, _ = explain("moons --device cpu")
    assert "first = (w1 @ x + b1).relu()" in plan and "host:" in plan and "GFLOP/s" not in plan
    _, out, _ = explain("moons --device cpu -l graph -l source --profile")
    assert out.index("graph(") < out.index("define ") < out.index("GFLOP/s") and "host:" not in out


@pytest.mark.parametrize(
    "line, text",
    [
        ("vgg", "no ready model 'vgg'. Choose one of: cnn"),
        ("moons --device tpu", "no device 'tpu'"),
        ("moons --device interpreter -l assembly", "has no assembly"),
    ],
)
def test_a_mistake_gets_one_message(explain, line, text):
    code, out, err = explain(line)
    assert (code, out) == (1, "") and text in err and len(err.splitlines()) == 1
