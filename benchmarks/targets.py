"""The speeds that wholestep is meant to reach. A run of the benchmark ends with a list of those that it missed."""

from collections.abc import Iterator
from typing import Any

from benchmarks import catalog
from benchmarks.contenders import BACKEND, JIT
from benchmarks.report import PAIRS, medians, quotient, speedup

# In times the speed of the fastest peer.
STEPS = {"cnn": 3.5, "mlp": 1.8, "tiny": 2.5, "mlp-full": 1.6, "linear-full": 2, "nnue": 6, "gpt": 1.5}
STEPS |= {"resnet-cifar": 1.8, "resnet-finetune": 1.7, "efficientnet": 2, "convnext": 1.5, "autoencoder": 1.4}
STEPS |= {"minilm": 1.7, "gpt-long": 1.3, "lstm-lm": 1.4, "siren": 1.5, "ppo": 8}
OTHER_STEPS = 0.9
JIT_TIMES_EAGER = {"cnn": 2.4, "tiny": 8}
JIT_SHARE, JIT_SECONDS = 0.15, 30e-6  # It may take either of these longer than the same model in wholestep.nn.
LEAST_OF_PAIRS = {"threads": 1.7}
MOST_OF_PAIRS = {"crowded": 2, "epochs": 1.05, "gpt-40": 2, "gpt-length": 1 / 3}


def missed(results: dict[str, Any]) -> list[str]:
    return [
        f"{what} is {value:.2f}, {'under' if value < least else 'over'} the target of {least or most:.3g}"
        for what, value, least, most in _comparisons(results)
        if value is not None and (value < least or (most and value > most))
    ]


def _comparisons(results: dict[str, Any]) -> Iterator[tuple[str, float | None, float, float]]:
    """Each ratio that has a target, with its least and its greatest value. One of those is 0, for no limit."""
    for section in ("real", "steps", "sweep"):
        for name, row in results.get(section, {}).items():
            ratio = speedup(row)
            yield f"{name}: the speed against the fastest peer", ratio and ratio[0], STEPS.get(name, OTHER_STEPS), 0
    for name, row in (results.get("start", {}) | results.get("scaling", {})).items():
        if name in PAIRS:
            title, top, bottom = PAIRS[name]
            yield title, quotient(medians(row), top, bottom), LEAST_OF_PAIRS.get(name, 0), MOST_OF_PAIRS.get(name, 0)
            continue
        least = {"cold": {"gpt": 0.5, "mobilenet": 1 / 1.5}.get(name, 1)}
        least["warm"] = 1 if name in catalog.DEEP else 2 if name == "gpt" else 4
        for cache in ("cold", "warm"):
            speed = quotient(medians(row), "torch", f"wholestep {cache}")
            yield f"{name}: the speed of a {cache} start against PyTorch's", speed, least[cache], 0
            if name in ("cnn", "gpt"):
                share = quotient(medians(row, "bytes"), f"wholestep {cache}", "torch")
                yield f"{name}: the share of PyTorch's memory, {cache}", share, 0, 0.5
    for name, row in results.get("pytorch", {}).items():
        if times := medians(row):
            most = 1 + max(JIT_SHARE, JIT_SECONDS / times["wholestep"])
            yield f"{name}: the time of {JIT} against wholestep.nn", quotient(times, JIT, "wholestep"), 0, most
            yield f"{name}: the speed of {JIT}", quotient(times, "torch", JIT), JIT_TIMES_EAGER.get(name, 0), 0
            yield f"{name}: the back end's speed against Inductor's", quotient(times, "torch.compile", BACKEND), 1, 0
            first = quotient(medians(row, "first_step"), BACKEND, "torch.compile")
            yield f"{name}: the back end's first step against Inductor's", first, 0, 0.5
