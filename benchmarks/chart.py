"""Draw the ratios of a saved benchmark run: `python -m benchmarks.chart results.json -o ratios.png`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks import report

_PANELS = {
    "real": "Unmodified PyTorch models, against the faster of eager and torch.compile",
    "steps": "Small native models, against the fastest of PyTorch, torch.compile and JAX",
}
_AHEAD, _BEHIND = "#2a7ab9", "#d1495b"


def draw(results: dict[str, Any], sections: Sequence[str] = tuple(_PANELS)) -> Figure:
    """Bars from 1 on a logarithmic axis, so that a loss is as long as the same win."""
    panels = {}
    for section in sections:
        ratios = {name: report.speedup(row) for name, row in report.ordered(results.get(section, {})).items()}
        if bars := {name: ratio for name, ratio in ratios.items() if ratio}:
            panels[_PANELS[section]] = bars
    if not panels:
        raise SystemExit("The file has no step times for both wholestep and a peer. Run the `steps` section first.")
    heights = [len(bars) + 1 for bars in panels.values()]
    figure = Figure(figsize=(9, 1.2 + 0.27 * sum(heights)), dpi=130, layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    every = [ratio for bars in panels.values() for ratio, _ in bars.values()]
    for axes, (title, bars) in zip(grid, panels.items(), strict=True):
        for row, (ratio, peer) in enumerate(bars.values()):
            axes.barh(row, ratio - 1, left=1, height=0.7, color=_AHEAD if ratio >= 1 else _BEHIND)
            label = f"{ratio:.2f}\N{MULTIPLICATION SIGN} {report.TITLES.get(peer, peer)}"
            axes.annotate(label, (max(ratio, 1), row), (4, 0), textcoords="offset points", va="center", size=9)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, loc="left", weight="bold", size=11)
        axes.set_yticks(range(len(bars)), list(bars), size=9)
        axes.set(xscale="log", xlim=(min(1, *every) / 1.1, max(1, *every) * 2), ylim=(len(bars) - 0.4, -0.6))
        axes.xaxis.set(major_locator=LogLocator(2), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    grid[-1].set_xlabel("wholestep's speed, as a multiple of the peer's")
    figure.supxlabel(report.hardware(results), size=8, color="dimgray")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    draw(json.loads(options.results.read_text())).savefig(options.output)


if __name__ == "__main__":
    main()
