"""Fine-tuning MiniLM on batches of 29 different lengths, through `wholestep.torch.jit` and in PyTorch eager.

Run it with `python -m benchmarks.lengths`. Two copies of the model take the same batches in alternation, and the cache
of compiled code starts empty. It fails if the compiled step's total time is ever more than a tenth above eager's, or
is not below it at the end.
"""

import argparse
import copy
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import transformers

import wholestep.torch
from benchmarks import figures

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LENGTHS = range(12, 41)  # in tokens, as those of single sentences are
MOST_TIMES_EAGER = 1.1
Batch = dict[str, torch.Tensor]


def training_step(model: torch.nn.Module, *, fused: bool) -> Callable[[Batch], float]:
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=fused)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=100)

    def step(batch: Batch) -> float:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        return loss.item()

    return step


def epoch(steps: int, rows: int) -> Iterator[Batch]:
    """Each batch is padded to its longest row. The lengths come equally often, in a random order."""
    for number in torch.randperm(steps).tolist():
        length = LENGTHS[number % len(LENGTHS)]
        ends = torch.randint(4, length, (rows, 1)).index_fill_(0, torch.tensor(0), length)
        mask = (torch.arange(length) < ends).long()
        tokens = torch.randint(1000, 20_000, (rows, length)) * mask
        yield {"input_ids": tokens, "attention_mask": mask, "labels": tokens[:, 1] % 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8 * len(LENGTHS), help="in an epoch")
    parser.add_argument("--rows", type=int, default=16, help="in a batch")
    parser.add_argument("--fused", action="store_true", help="use the fused AdamW, which leaves less to gain")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, which suits a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).train()
    eager = training_step(copy.deepcopy(model), fused=options.fused)
    compiled = wholestep.torch.jit(training_step(model, fused=options.fused))
    # A process's first steps load PyTorch's kernels and grow its heap, which would count against whoever went first.
    for batch in epoch(2, options.rows):
        eager(batch), compiled.__wrapped__(batch)
    seconds, ratios = {eager: 0.0, compiled: 0.0}, []
    print(f"{'epoch':>5}{'eager, s':>10}{'compiled, s':>13}{'ratio so far':>14}{'worst so far':>14}")
    with tempfile.TemporaryDirectory() as os.environ["WHOLESTEP_CACHE"]:
        for number in range(1, options.epochs + 1):
            for batch in epoch(options.steps, options.rows):
                for step in (eager, compiled) if len(ratios) % 2 else (compiled, eager):
                    start = clock()
                    step(batch)
                    seconds[step] += clock() - start
                ratios.append(seconds[compiled] / seconds[eager])
            # In the first few calls both run the same code, and only noise tells them apart.
            worst = max(ratios[min(10, len(ratios) - 1) :])
            totals = {"Eager, s": seconds[eager], "Compiled, s": seconds[compiled]}
            figures.record(f"After epoch {number}", totals | {"Ratio": ratios[-1], "Highest ratio so far": worst})
            print(
                f"{number:5}{seconds[eager]:10.1f}{seconds[compiled]:13.1f}{ratios[-1]:14.3f}{worst:14.3f}", flush=True
            )
    is_met = worst <= MOST_TIMES_EAGER and ratios[-1] < 1
    print("met" if is_met else "MISSED")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
