"""Time whole training steps in wholestep, PyTorch and JAX, and print the results as Markdown tables.

Each contender has its own process. They take turns, and a figure is the median of its rounds. Before any step is timed,
its loss over ten steps must agree with PyTorch's from the same weights. The exit status is 1 if one does not, or if a
contender fails. Missed targets are listed after the tables. Run it on an idle machine.
"""

import argparse
import fnmatch
import json
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import catalog, machine, report, targets
from benchmarks.contenders import CONTENDERS
from benchmarks.sections import SECTIONS, TOOLS, Plan


def parse() -> argparse.Namespace:
    names = [*catalog.REAL, *catalog.MAIN, *catalog.SWEEP, *catalog.DEEP, *TOOLS]
    lines = [f"  {name:9}{section.__doc__}" for name, section in SECTIONS.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["sections:", *lines, "", "workloads:", *(f"  {name}" for name in names)]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", default=["*"], metavar="NAME", help="names, or patterns such as 'conv*'")
    add("-c", "--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    add("-s", "--sections", nargs="+", default=[name for name in SECTIONS if name != "tools"], choices=list(SECTIONS))
    add("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    add("--seconds", type=float, default=1.0, help="the length of a turn; a third of it in the sweep (default: 1)")
    add("--tool-options", type=shlex.split, default=[], metavar="TEXT", help="arguments for each of the chosen tools")
    add("--device", default="cpu", help="cpu, or cuda")
    add("--json", type=Path, metavar="FILE", help="save the results; rows of an existing file that are not rerun stay")
    options = parser.parse_args()
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be above zero")
    if unknown := [pattern for pattern in options.workloads if not fnmatch.filter(names, pattern)]:
        parser.error(f"no workload matches {', '.join(unknown)}; --help lists them")
    options.workloads = [name for pattern in options.workloads for name in fnmatch.filter(names, pattern)]
    return options


def earlier_results(path: Path | None, description: dict[str, Any]) -> dict[str, Any]:
    if path is None or not path.exists():
        return {}
    results = json.loads(path.read_text())
    if results.get("machine", description) != description:
        sys.exit(f"{path} comes from another machine or other versions, so the figures would not mix. Name a new file.")
    return results


def main() -> None:
    options = parse()
    results: dict[str, Any] = {"format": 1, "machine": machine.describe(options.device)}
    saved = earlier_results(options.json, results["machine"]) | results
    if options.device == "cpu":
        results["peak_flops"] = saved["peak_flops"] = max(machine.peak_flops(), saved.get("peak_flops", 0))
    began, failed = time.monotonic(), False
    with tempfile.TemporaryDirectory(prefix="wholestep-benchmark-") as cache:
        contenders = [name for name in CONTENDERS if name in options.contenders]
        sizes = options.rounds, options.seconds
        plan = Plan(options.workloads, contenders, *sizes, options.device, Path(cache), options.tool_options)
        for section in (name for name in SECTIONS if name in options.sections):
            for name, row in SECTIONS[section](plan):
                # A row is replaced whole, because only ratios within one run mean anything.
                results.setdefault(section, {})[name] = saved.setdefault(section, {})[name] = row
                failed |= "failure" in row
                times = ", ".join(f"{label} {1e3 * value:.4g}" for label, value in report.medians(row).items())
                outcome = "failed" if "failure" in row else f"ms: {times}" if times else "done"
                print(f"[{time.monotonic() - began:4.0f} s] {section} {name}, {outcome}", file=sys.stderr)
                if options.json:
                    options.json.write_text(json.dumps(saved, indent=1) + "\n")
    print(report.markdown(results))
    if missed := targets.missed(results):
        print("\n### Missed targets\n", *(f"- {line}." for line in missed), sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
