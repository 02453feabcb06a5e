"""Results as Markdown tables. `python -m benchmarks.report FILE` prints those of a saved run."""

import json
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import catalog
from benchmarks.contenders import BACKEND, JIT

Row = dict[str, Any]

TITLES = {"torch": "PyTorch", "jax": "JAX"}
# These rows compare two times. Each has a title, and the labels of the times.
PAIRS = {
    "threads": ("A `cnn` step on one thread, against two", "one", "two"),
    "crowded": ("Four `cnn` processes at once, against one after another", "together", "in turn"),
    "epochs": ("A `cnn` step in the fifth epoch, against the first", "last", "first"),
    "gpt-40": ("Compiling 40 blocks in place of 4", "variant", "gpt"),
    "gpt-length": ("Compiling a second sequence length", "variant", "gpt"),
    "gpt-batch": ("Compiling a short last batch", "variant", "gpt"),
    "gpt-head": ("Compiling another embedding and head", "variant", "gpt"),
    "gpt-evaluation": ("Compiling the evaluation step", "variant", "gpt"),
}
TABLES = {
    "real": "Step time on real models, ms",
    "real-start": "Real models: process start to the end of the third step, and peak memory",
    "steps": "Step time, ms",
    "sweep": "Step time on other shapes and models, ms",
    "start": "Process start to the end of the first step, s",
    "memory": "Peak memory, MB",
    "variants": "Compiling a variant of `gpt`, against compiling `gpt`",
    "scaling": "Scaling",
    "jit": "A step through `wholestep.torch.jit`, ms",
    "backend": "The `torch.compile` back end against Inductor",
}
_COLUMNS = [JIT, "wholestep", "wholestep cold", "wholestep warm", "torch", "torch.compile", "jax"]
_COLUMNS += ["torch.compile cold", "torch.compile warm"]


def medians(row: Row, unit: str = "seconds") -> dict[str, float]:
    return {label: statistics.median(values) for label, values in row.get(unit, {}).items()}


def speedup(row: Row) -> tuple[float, str] | None:
    """How many times as fast wholestep is as the fastest peer, and which that is."""
    peers = medians(row)
    own = peers.pop("wholestep", None) or peers.pop(JIT, None)
    return (min(peers.values()) / own, min(peers, key=peers.__getitem__)) if own and peers else None


def ordered(rows: dict[str, Row]) -> dict[str, Row]:
    return {name: rows[name] for name in (*catalog.REAL, *catalog.WORKLOADS) if name in rows}


def hardware(results: dict[str, Any]) -> str:
    machine = results["machine"]
    peak = f", measured peak {results['peak_flops'] / 1e9:.0f} GFLOP/s" if results.get("peak_flops") else ""
    return f"{machine['processor']}, {machine['cores']} cores{peak}, {machine['memory_gb']} GB, {machine['system']}"


def setting(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["machine"]["versions"].items())
    return f"Device `{results['machine']['device']}` on {hardware(results)}; {versions}."


def tables(results: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The title and the text of each table that the results have rows for, by its name or that of its tool."""
    real, steps, sweep, starts, pytorch = (
        ordered(results.get(section, {})) for section in ("real", "steps", "sweep", "start", "pytorch")
    )
    variants = {name: starts.pop(name) for name in catalog.VARIANTS if name in starts}
    peak = results.get("peak_flops")
    texts = {
        "real": _steps(real, peak, JIT),
        "real-start": _real_start(real),
        "steps": _steps(steps, peak),
        "sweep": _steps(sweep, peak),
        "start": _start(starts),
        "memory": _memory(starts),
        "variants": _pairs(variants),
        "scaling": _pairs(results.get("scaling", {})),
        "jit": _jit(pytorch),
        "backend": _backend(pytorch),
        **{name: _tool(row) for name, row in results.get("tools", {}).items()},
    }
    return {name: (TABLES.get(name, name), text) for name, text in texts.items() if text}


def markdown(results: dict[str, Any]) -> str:
    return "\n\n".join([setting(results), *(f"### {title}\n\n{text}" for title, text in tables(results).values())])


def _tool(row: Row) -> str:
    if "failure" in row:
        return "The measurement failed."
    columns = list(dict.fromkeys(column for _, cells in row["figures"] for column in cells))
    lines = [[case, *(_cell(cells.get(column, "")) for column in columns)] for case, cells in row["figures"]]
    return f"{_table(['Case', *columns], lines)}\n\nThese figures are from `{row['command']}`."


def _cell(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else _number(value)


def _steps(rows: dict[str, Row], peak: float | None, ours: str = "wholestep") -> str:
    def derived(name: str, row: Row) -> list[str]:
        own, ratio, error = medians(row).get(ours), speedup(row), row["loss_error"].get(ours)
        return [
            _ratio(ratio and ratio[0]),
            f"{row['flops'] / own / peak:.0%}" if own and peak else "",
            "not checked" if error is None else f"{error:.0e}",
        ]

    return _by_contender(rows, "seconds", 1e3, ["Times the fastest peer", "Share of peak", "Loss error"], derived)


def _real_start(rows: dict[str, Row]) -> str:
    names = {JIT: "wholestep", "torch": "PyTorch", "torch.compile": "torch.compile"}
    columns = [(unit, name) for name in names for unit in ("cold", "warm") if (unit, name) != ("cold", "torch")]
    header = [f"{names[name]}{'' if name == 'torch' else f' {unit}'}, s" for unit, name in columns]
    header += [f"{title}, MB" for title in names.values()]
    lines = []
    for workload, row in rows.items():
        values = [medians(row, unit).get(name, 0) for unit, name in columns]
        values += [medians(row, "bytes").get(name, 0) / 1e6 for name in names]
        lines.append([f"`{workload}`", *(_number(value) if value else "" for value in values)])
    return _table(["Workload", *header], lines)


def _start(rows: dict[str, Row]) -> str:
    def derived(name: str, row: Row) -> list[str]:
        return [_ratio(quotient(medians(row), "torch", f"wholestep {cache}")) for cache in ("cold", "warm")]

    return _by_contender(rows, "seconds", 1, ["Cold, times PyTorch's speed", "Warm, times PyTorch's speed"], derived)


def _memory(rows: dict[str, Row]) -> str:
    def derived(name: str, row: Row) -> list[str]:
        return [_ratio(quotient(medians(row, "bytes"), f"wholestep {cache}", "torch")) for cache in ("cold", "warm")]

    return _by_contender(rows, "bytes", 1e-6, ["Cold, share of PyTorch's", "Warm, share of PyTorch's"], derived)


def _pairs(rows: dict[str, Row]) -> str:
    lines = []
    for name, (title, top, bottom) in PAIRS.items():
        if times := medians(rows.get(name, {})):
            pair = [_number(1e3 * times[label]) for label in (top, bottom)]
            lines.append([title, *pair, _ratio(times[top] / times[bottom])])
        elif name in rows:
            lines.append([title, "**failed**"])
    return _table(["Case", "This, ms", "Against, ms", "Ratio"], lines)


def _jit(rows: dict[str, Row]) -> str:
    lines = []
    for name, row in rows.items():
        if not (times := medians(row)):
            lines.append([f"`{name}`", "**failed**"])
            continue
        own, native, eager = (times[label] for label in (JIT, "wholestep", "torch"))
        extra = f"{own / native - 1:+.0%}, {1e6 * (own - native):+,.0f} µs"
        ratios = [extra, _ratio(eager / own)]
        lines.append([f"`{name}`", *(_number(1e3 * x) for x in (own, native, eager)), *ratios])
    return _table(["Workload", f"`{JIT}`", "`wholestep.nn`", "PyTorch", "Over `wholestep.nn`", "Times PyTorch"], lines)


def _backend(rows: dict[str, Row]) -> str:
    lines = []
    for name, row in rows.items():
        if BACKEND in (steps := medians(row)):
            first = medians(row, "first_step")
            (own, peer), (own_first, peer_first) = ((x[BACKEND], x["torch.compile"]) for x in (steps, first))
            step = [_number(1e3 * own), _number(1e3 * peer), _ratio(peer / own)]
            compile_ = [_number(own_first), _number(peer_first), _ratio(own_first / peer_first)]
            lines.append([f"`{name}`", *step, *compile_])
    steps_header = ["Step, ms", "Inductor's", "Times Inductor's speed"]
    return _table(["Workload", *steps_header, "First step, s", "Inductor's", "Share of Inductor's"], lines)


def _by_contender(
    rows: dict[str, Row], unit: str, scale: float, extra: list[str], derived: Callable[[str, Row], list[str]]
) -> str:
    labels = [label for label in _COLUMNS if any(label in row.get(unit, {}) for row in rows.values())]
    lines = []
    for name, row in rows.items():
        values = medians(row, unit)
        cells = [_number(scale * values[label]) if label in values else "" for label in labels]
        lines.append([f"`{name}`", *(["**failed**"] if "failure" in row else [*cells, *derived(name, row)])])
    return _table(["Workload", *(TITLES.get(label, label) for label in labels), *extra], lines)


def quotient(values: dict[str, float], top: str, bottom: str) -> float | None:
    return values[top] / values[bottom] if top in values and bottom in values else None


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    if not lines:
        return ""
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join([*line, *[''] * (len(header) - len(line))])} |" for line in (header, rule, *lines))


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
