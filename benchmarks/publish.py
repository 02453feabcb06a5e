"""Write the saved result into the README, docs/performance.md and the chart: `python -m benchmarks.publish`.

A page marks each generated part with the lines `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.contenders import JIT
from benchmarks.sections import TOOLS

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results.json"
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md"]
CHART = ROOT / "docs" / "images" / "speed.png"
PART = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def headline(results: dict[str, Any]) -> str:
    """The README's chart and figures. Each range includes the worst case."""
    sentences = []
    for section, subject, peers in (
        ("real", "real PyTorch models", "the faster of eager PyTorch and `torch.compile`"),
        ("steps", "small native models", "the fastest of those and JAX"),
    ):
        ratios = {name: found[0] for name, row in results.get(section, {}).items() if (found := report.speedup(row))}
        if ratios:
            worst, best = (f"{ratios[name]:.3g}" for name in (min(ratios, key=ratios.get), max(ratios, key=ratios.get)))
            sentences.append(f"On {len(ratios)} {subject}, a step runs {worst} to {best} times as fast as in {peers}.")
            if untimed := [f"`{name}`" for name in ratios if "torch.compile" not in results[section][name]["seconds"]]:
                sentences.append(f"`torch.compile` was not timed on {', '.join(untimed)}.")
    start = report.medians(results.get("start", {}).get("cnn", {}))
    if start.keys() >= {"wholestep cold", "wholestep warm", "torch"}:
        sentences.append(
            f"A small native CNN ends its first step {start['wholestep cold']:.1f} s after the process starts, or "
            f"{start['wholestep warm']:.1f} s once its code is cached. PyTorch takes {start['torch']:.1f} s."
        )
    if cold := [
        times[JIT] for row in results.get("real", {}).values() if JIT in (times := report.medians(row, "cold"))
    ]:
        sentences.append(f"The real models take {min(cold):.0f} to {max(cold):.0f} s to start with an empty cache.")
    return "\n".join([_chart(results, "docs/images"), "", *sentences]).strip()


def _chart(results: dict[str, Any], folder: str) -> str:
    return (
        f"![wholestep's speed as a multiple of the fastest peer's]({folder}/{CHART.name})" if "real" in results else ""
    )


def rewritten(text: str, results: dict[str, Any]) -> str:
    parts = dict.fromkeys([*report.TABLES, *TOOLS], "") | {
        name: table for name, (_, table) in report.tables(results).items()
    }
    parts["headline"], parts["chart"] = headline(results), _chart(results, "images")
    parts["machine"] = report.setting(results) if "machine" in results else ""
    return PART.sub(
        lambda at: f"{at[1]}\n{parts[at[2]] or 'The saved result has no figures for this.'}\n\n{at[3]}", text
    )


def digest(results: dict[str, Any]) -> str:
    """The chart's file records this, so that a test can tell which result it was drawn from."""
    return hashlib.sha256(json.dumps(results, sort_keys=True).encode()).hexdigest()


def main() -> None:
    from benchmarks import chart

    results = json.loads(RESULTS.read_text())
    for page in PAGES:
        page.write_text(rewritten(page.read_text(), results))
    if "real" in results:
        chart.draw(results, ["real"]).savefig(CHART, metadata={"Source": digest(results)})


if __name__ == "__main__":
    main()
