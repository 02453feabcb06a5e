"""The measurements. A section yields a row for each of its workloads, with seconds or bytes for every round."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import catalog, figures
from benchmarks.contenders import BACKEND, JIT, KEEPING_MEMORY, Contender, Failure

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]

CHECKED_STEPS = 10
TOLERANCE = 0.01  # of the distance that PyTorch's loss moves in those steps, so a step that learns nothing fails
MNIST_STEPS_PER_EPOCH = 468
CROWD, CROWDED_STEPS = 4, 50  # processes, each with a thread for every core
JITTED, COMPILED = ("cnn", "mlp", "tiny", "gpt", "lstm"), ("cnn", "mlp", "gpt")  # in the section `pytorch`
# The modules of the section `tools`. Those that race a peer keep their freed memory, as the contenders do.
RACING_TOOLS = ("exported", "loops", "gaussian_process", "bfloat16", "lengths", "cliffs")
TOOLS = (*RACING_TOOLS, "trainer", "tracking", "chess", "pictures", "ranks", "sizes", "cores")


@dataclasses.dataclass(frozen=True)
class Plan:
    workloads: Sequence[str]
    contenders: Sequence[str]
    rounds: int
    seconds: float
    device: str
    cache: Path
    tool_options: Sequence[str] = ()

    def start(
        self, contender: str, cache: Path | None = None, threads: int | None = None, *, keeps_memory: bool = True
    ) -> Contender:
        """A contender's process. One whose memory is measured must not keep what it has freed."""
        return Contender(contender, cache or self.cache, device=self.device, threads=threads, keeps_memory=keeps_memory)

    def empty_cache(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.cache))

    def chosen(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.workloads]

    def chosen_for_wholestep(self, name: str) -> bool:
        return name in self.workloads and "wholestep" in self.contenders


def start(plan: Plan) -> Rows:
    """Process start to the end of the first step, the peak memory after three, and later compiles."""

    def measure(workload: str) -> Row:
        row: Row = {"seconds": {}, "bytes": {}}
        for round_ in range(plan.rounds):
            for name in plan.contenders:
                if workload in catalog.DEEP and name not in ("wholestep", "torch"):
                    continue
                if name == "torch.compile" and (round_ or workload != plan.chosen(catalog.MAIN)[0]):
                    continue  # half a minute each time
                # What torch.compile builds here is kept for `steps`.
                cache = plan.cache if name == "torch.compile" else plan.empty_cache()
                for label in [f"{name} cold", f"{name} warm"] if name in ("wholestep", "torch.compile") else [name]:
                    began = time.perf_counter()
                    with plan.start(name, cache, keeps_memory=False) as contender:
                        contender.ask("load", workload)
                        row["seconds"].setdefault(label, []).append(time.perf_counter() - began)
                        contender.ask("losses", 2)
                        row["bytes"].setdefault(label, []).append(contender.ask("peak_memory"))
        return row

    def variant(workload: str) -> Row:
        """The deeper model is compiled from nothing. Each of the others follows `gpt` in one process."""
        seconds: dict[str, list[float]] = {"gpt": [], "variant": []}
        for _ in range(plan.rounds):
            for names in [["gpt"], [workload]] if workload == "gpt-40" else [["gpt", workload]]:
                with plan.start("wholestep", plan.empty_cache()) as contender:
                    contender.ask("load", "tiny")  # imports the compiler, a fixed cost that would flatter the ratio
                    for name in names:
                        seconds["gpt" if name == "gpt" else "variant"].append(contender.ask("compile", name))
        return {"seconds": seconds}

    yield from _each(plan.chosen([*catalog.MAIN, *catalog.DEEP]), measure)
    yield from _each(list(catalog.VARIANTS) if plan.chosen_for_wholestep("gpt") else [], variant)


def steps(plan: Plan) -> Rows:
    """The main workloads against every peer."""
    return _race(plan, plan.chosen(catalog.MAIN), plan.contenders, plan.seconds)


def sweep(plan: Plan) -> Rows:
    """Other shapes and models against PyTorch eager."""
    names = [name for name in plan.contenders if name in ("wholestep", "torch")]
    return _race(plan, plan.chosen(catalog.SWEEP) if names else [], names, plan.seconds / 3)


def real(plan: Plan) -> Rows:
    """Ordinary PyTorch models through wholestep.torch.jit, against PyTorch eager and torch.compile."""
    names = [JIT if name == "wholestep" else name for name in plan.contenders if name != "jax"]

    def measure(workload: str) -> Row:
        row: Row = {"cold": {}, "warm": {}, "bytes": {}}
        cache, losses = plan.empty_cache(), {}

        def start_up(contender: Contender, began: float, label: str) -> None:
            losses[contender.name] = [contender.ask("load", workload)["loss"], *contender.ask("losses", 2)]
            row[label][contender.name] = [time.perf_counter() - began]  # wholestep has compiled by the third step

        for name in names:
            with plan.start(name, cache, keeps_memory=False) as contender:
                start_up(contender, time.perf_counter(), "cold")
                row["bytes"][name] = [contender.ask("peak_memory")]
        with contextlib.ExitStack() as stack:
            contenders = {}
            for name in names:
                contenders[name] = stack.enter_context(plan.start(name, cache))
                start_up(contenders[name], time.perf_counter(), "warm")
                losses[name] += contenders[name].ask("losses", CHECKED_STEPS - len(losses[name]))
            row["seconds"] = _alternate(plan.rounds, contenders, plan.seconds)
            if workload in catalog.WITH_DROPOUT:  # each contender draws other bits
                checked = contenders.keys() & {JIT, "torch"}
                losses = {
                    name: contenders[name].ask("losses_without_dropout", workload, CHECKED_STEPS) for name in checked
                }
            return row | {"loss_error": _loss_errors(losses), "flops": contenders[names[0]].ask("flops", workload)}

    return _each(plan.chosen(catalog.REAL) if names and plan.device == "cpu" else [], measure)


def scaling(plan: Plan) -> Rows:
    """wholestep against itself: on more threads, on crowded cores and in later epochs."""

    def threads() -> Row:
        with plan.start("wholestep", threads=1) as one, plan.start("wholestep", threads=2) as two:
            for contender in (one, two):
                contender.ask("load", "cnn")
            return {"seconds": _alternate(plan.rounds, {"one": one, "two": two}, plan.seconds)}

    def crowded() -> Row:
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(CROWD) as pool:
            crowd = [stack.enter_context(plan.start("wholestep")) for _ in range(CROWD)]
            for contender in crowd:
                contender.ask("load", "cnn")
            seconds: dict[str, list[float]] = {"together": [], "in turn": []}
            for _ in range(plan.rounds):
                for label, each in (("together", pool.map), ("in turn", map)):
                    began = time.perf_counter()
                    list(each(lambda contender: contender.ask("losses", CROWDED_STEPS), crowd))
                    seconds[label].append(time.perf_counter() - began)
        return {"seconds": seconds}

    def epochs() -> Row:
        with plan.start("wholestep") as contender:
            first, *_, last = contender.ask("epochs", 5, MNIST_STEPS_PER_EPOCH)
        return {"seconds": {"first": [first], "last": [last]}}

    parts = {
        "threads": ("cnn", threads),
        "crowded": ("cnn", crowded),
        "epochs": ("cnn", epochs),
    }
    names = [name for name, (workload, _) in parts.items() if plan.chosen_for_wholestep(workload)]
    return _each(names, lambda name: parts[name][1]())


def pytorch(plan: Plan) -> Rows:
    """PyTorch's code through wholestep.torch.jit and the torch.compile back end, against its alternatives."""
    if plan.device != "cpu" or not {"wholestep", "torch"} <= set(plan.contenders):
        return
    with contextlib.ExitStack() as stack:

        @functools.cache
        def started(name: str) -> Contender:
            contender = stack.enter_context(plan.start(name, plan.empty_cache()))
            if name in ("torch.compile", BACKEND):
                # Inductor's first compile also probes the processor and builds its headers, which would flatter us.
                contender.ask("load", "tiny")
            return contender

        def measure(workload: str) -> Row:
            compilers = (
                ["torch.compile", BACKEND] if workload in COMPILED and "torch.compile" in plan.contenders else []
            )
            contenders = {name: started(name) for name in ("wholestep", JIT, "torch", *compilers)}
            return _time_steps(plan, contenders, workload, plan.seconds)

        yield from _each(plan.chosen(JITTED), measure)


def tools(plan: Plan) -> Rows:
    """The separate tools, each of which also runs as `python -m benchmarks.NAME`. Only if it is asked for."""

    def measure(name: str) -> Row:
        arguments, path = ["-m", f"benchmarks.{name}", *plan.tool_options], plan.empty_cache() / "figures.jsonl"
        environment = os.environ | {figures.VARIABLE: str(path)} | (KEEPING_MEMORY if name in RACING_TOOLS else {})
        done = subprocess.run([sys.executable, *arguments], env=environment, stdout=sys.stderr, stderr=subprocess.PIPE)
        # A tool also exits with status 1 when it misses a target, and its figures are then still good.
        if done.returncode not in (0, 1) or b"Traceback" in done.stderr or not path.exists():
            raise Failure(done.stderr.decode(errors="replace"))
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        return {"command": shlex.join(["python", *arguments]), "figures": rows}

    return _each(plan.chosen(TOOLS) if plan.device == "cpu" else [], measure)


SECTIONS = {section.__name__: section for section in (real, start, steps, sweep, scaling, pytorch, tools)}


def loss_error(losses: Sequence[float], reference: Sequence[float]) -> float:
    """The largest difference between two runs, as a share of the distance that the reference covers."""
    differences = [abs(a - b) for a, b in zip(losses, reference, strict=True)]
    return max(differences) / (max(reference) - min(reference)) if math.isfinite(sum(differences)) else math.inf


def _race(plan: Plan, workloads: Sequence[str], names: Sequence[str], seconds: float) -> Rows:
    with contextlib.ExitStack() as stack:
        started = functools.cache(lambda name: stack.enter_context(plan.start(name)))

        def measure(workload: str) -> Row:
            if not all(started(name).alive for name in names):
                stack.close()
                started.cache_clear()
            return _time_steps(plan, {name: started(name) for name in names}, workload, seconds)

        yield from _each(workloads, measure)


def _time_steps(plan: Plan, contenders: dict[str, Contender], workload: str, seconds: float) -> Row:
    first = {name: contender.ask("load", workload) for name, contender in contenders.items()}
    losses = {name: [first[name]["loss"], *contenders[name].ask("losses", CHECKED_STEPS - 1)] for name in contenders}
    errors = _loss_errors(losses)
    return {
        "seconds": _alternate(plan.rounds, contenders, seconds),
        "first_step": {name: [reply["seconds"]] for name, reply in first.items()},
        "loss_error": errors,
        "flops": catalog.WORKLOADS[workload].flops,
    }


def _loss_errors(losses: dict[str, list[float]]) -> dict[str, float]:
    errors = {name: loss_error(losses[name], losses["torch"]) for name in losses} if "torch" in losses else {}
    for name, error in errors.items():
        if error > TOLERANCE:
            raise Failure(f"{name} disagrees with PyTorch's loss:\n{losses[name]}\n{losses['torch']}")
    return errors


def _alternate(rounds: int, contenders: dict[str, Contender], seconds: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {label: [] for label in contenders}
    for _ in range(rounds):
        for label, contender in contenders.items():
            times[label].append(contender.ask("time", seconds))
    return times


def _each(names: Sequence[str], measure: Callable[[str], Row]) -> Rows:
    """A failure costs its own row, and no other."""
    for name in names:
        try:
            yield name, measure(name)
        except Failure as failure:
            print(f"{name}: {failure}", file=sys.stderr)
            yield name, {"failure": str(failure)}
