"""Results as Markdown tables. `python -m benchmarks.report FILE` prints those of a saved run."""

import json
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import catalog
from benchmarks.contenders import BACKEND, JIT

Row = dict[str, Any]

# The least that wholestep is meant to reach, in times the speed of the fastest peer.
TARGETS = {"cnn": 3.5, "mlp": 1.8, "tiny": 2.5, "mlp-full": 1.6, "linear-full": 2, "nnue": 6, "gpt": 1.5}
TARGETS |= {"resnet-cifar": 1.8, "resnet-finetune": 1.7, "efficientnet": 2, "convnext": 1.5, "autoencoder": 1.4}
TARGETS |= {"minilm": 1.7, "gpt-long": 1.3, "lstm-lm": 1.4, "siren": 1.5, "ppo": 8}
SWEEP_TARGET = 0.9
JIT_TARGETS = {"cnn": 2.4, "tiny": 8}  # for wholestep.torch.jit, in times the speed of PyTorch eager
JIT_SHARE, JIT_SECONDS = 0.15, 30e-6  # it may take either of these longer than the same model in wholestep.nn
TITLES = {"torch": "PyTorch", "jax": "JAX"}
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


def markdown(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["machine"]["versions"].items())
    parts = [f"Device `{results['machine']['device']}` on {hardware(results)}; {versions}."]
    if rows := ordered(results.get("real", {})):
        parts += ["### Step time on real models, ms", _steps(rows, results.get("peak_flops"), JIT)]
        parts += ["### Real models: process start to the end of the third step, and peak memory", _real_start(rows)]
    for section, title in (("steps", "Step time, ms"), ("sweep", "Step time on other shapes and models, ms")):
        if rows := ordered(results.get(section, {})):
            parts += [f"### {title}", _steps(rows, results.get("peak_flops"))]
    starts = results.get("start", {})
    if rows := ordered({name: row for name, row in starts.items() if name not in catalog.VARIANTS}):
        parts += ["### Process start to the end of the first step, s", _start(rows)]
        parts += ["### Peak memory, MB", _memory(rows)]
    if not catalog.VARIANTS.keys().isdisjoint(starts):
        parts += ["### Compiling a variant of `gpt`, against compiling `gpt`", _variants(starts)]
    if rows := results.get("scaling"):
        parts += ["### Scaling", _scaling(rows)]
    if rows := ordered(results.get("pytorch", {})):
        parts += ["### A step through `wholestep.torch.jit`, ms", _jit(rows)]
        parts += ["### The `torch.compile` back end against Inductor", _backend(rows)]
    return "\n\n".join(parts)


def _steps(rows: dict[str, Row], peak: float | None, ours: str = "wholestep") -> str:
    def derived(name: str, row: Row) -> list[str]:
        own, ratio, error = medians(row).get(ours), speedup(row), row["loss_error"].get(ours)
        return [
            _ratio(ratio and ratio[0], least=TARGETS.get(name, SWEEP_TARGET)),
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
        cold, warm = (_quotient(medians(row), "torch", f"wholestep {cache}") for cache in ("cold", "warm"))
        if name in catalog.DEEP:
            return [_ratio(cold, least=1 / 1.5 if name == "mobilenet" else 1), _ratio(warm, least=1)]
        return [_ratio(cold, least=0.5 if name == "gpt" else 1), _ratio(warm, least=2 if name == "gpt" else 4)]

    return _by_contender(rows, "seconds", 1, ["Cold, times PyTorch's speed", "Warm, times PyTorch's speed"], derived)


def _memory(rows: dict[str, Row]) -> str:
    def derived(name: str, row: Row) -> list[str]:
        shares = (_quotient(medians(row, "bytes"), f"wholestep {cache}", "torch") for cache in ("cold", "warm"))
        return [_ratio(share, most=0.5 if name in ("cnn", "gpt") else None) for share in shares]

    return _by_contender(rows, "bytes", 1e-6, ["Cold, share of PyTorch's", "Warm, share of PyTorch's"], derived)


def _scaling(rows: dict[str, Row]) -> str:
    kinds: dict[str, tuple[str, str, str, dict[str, float]]] = {
        "threads": ("`cnn` step, one thread against two", "one", "two", {"least": 1.7}),
        "crowded": ("Four `cnn` processes, together against in turn", "together", "in turn", {"most": 2}),
        "epochs": ("`cnn` step, fifth epoch against first", "last", "first", {"most": 1.05}),
    }
    return _pairs(rows, kinds)


def _variants(rows: dict[str, Row]) -> str:
    titles: dict[str, tuple[str, dict[str, float]]] = {
        "gpt-40": ("40 blocks in the place of 4", {"most": 2}),
        "gpt-length": ("A second sequence length", {"most": 1 / 3}),
        "gpt-batch": ("A short last batch", {}),
        "gpt-head": ("Another embedding and head", {}),
        "gpt-evaluation": ("The evaluation step", {}),
    }
    return _pairs(rows, {name: (title, "variant", "gpt", target) for name, (title, target) in titles.items()})


def _pairs(rows: dict[str, Row], kinds: dict[str, tuple[str, str, str, dict[str, float]]]) -> str:
    """Each kind has a title, the labels of two times in its row, and a target for their ratio."""
    lines = []
    for name, (title, top, bottom, target) in kinds.items():
        if times := medians(rows.get(name, {})):
            pair = [_number(1e3 * times[label]) for label in (top, bottom)]
            lines.append([title, *pair, _ratio(times[top] / times[bottom], **target)])
        elif name in rows:
            lines.append([title, "**failed**"])
    return _table(["", "This, ms", "Against, ms", "Ratio"], lines)


def _jit(rows: dict[str, Row]) -> str:
    lines = []
    for name, row in rows.items():
        if not (times := medians(row)):
            lines.append([f"`{name}`", "**failed**"])
            continue
        own, native, eager = (times[label] for label in (JIT, "wholestep", "torch"))
        extra = f"{own / native - 1:+.0%}, {1e6 * (own - native):+,.0f} µs"
        is_met = own - native <= max(JIT_SHARE * native, JIT_SECONDS)
        ratios = [
            extra if is_met else f"**{extra}, over the target**",
            _ratio(eager / own, least=JIT_TARGETS.get(name)),
        ]
        lines.append([f"`{name}`", *(_number(1e3 * x) for x in (own, native, eager)), *ratios])
    return _table(["Workload", f"`{JIT}`", "`wholestep.nn`", "PyTorch", "Over `wholestep.nn`", "Times PyTorch"], lines)


def _backend(rows: dict[str, Row]) -> str:
    lines = []
    for name, row in rows.items():
        if BACKEND in (steps := medians(row)):
            first = medians(row, "first_step")
            (own, peer), (own_first, peer_first) = ((x[BACKEND], x["torch.compile"]) for x in (steps, first))
            step = [_number(1e3 * own), _number(1e3 * peer), _ratio(peer / own, least=1)]
            compile_ = [_number(own_first), _number(peer_first), _ratio(own_first / peer_first, most=0.5)]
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


def _quotient(values: dict[str, float], top: str, bottom: str) -> float | None:
    return values[top] / values[bottom] if top in values and bottom in values else None


def _ratio(value: float | None, *, least: float | None = None, most: float | None = None) -> str:
    if value is None:
        return ""
    if least is not None and value < least:
        return f"**{value:.2f}, under the target of {least:.3g}**"
    if most is not None and value > most:
        return f"**{value:.2f}, over the target of {most:.3g}**"
    return f"{value:.2f}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join([*line, *[''] * (len(header) - len(line))])} |" for line in (header, rule, *lines))


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
