"""Writes the list in docs/torch-operations.md from the table of rules: `python -m tests.torch.table`."""

import collections
import textwrap
from pathlib import Path

from wholestep.torch._rules.registry import RULES

HEADING = "## The rules\n"
SUBJECTS = {
    "creation": "Making and copying tensors",
    "pointwise": "Arithmetic, comparison and logic",
    "special": "Special functions",
    "activations": "Activations and softmax",
    "reductions": "Reductions and sorting",
    "products": "Products, distances and convolutions",
    "linalg": "Linear algebra",
    "pooling": "Pooling",
    "resizing": "Resizing",
    "warping": "Sampling at a grid",
    "norms": "Normalisation",
    "attention": "Attention",
    "recurrent": "Recurrent layers",
    "embeddings": "Embeddings",
    "losses": "Losses",
    "indexing": "Indexing and scattering",
    "arrangement": "Joining, padding and reordering",
    "sampling": "Random numbers",
    "optimisers": "Fused optimisers",
}


def text():
    names = collections.defaultdict(list)
    for name, rule in RULES.items():
        names[SUBJECTS[rule.__module__.rpartition(".")[2]]].append(name.removesuffix(".default"))
    lists = {subject: ", ".join(f"`{name}`" for name in sorted(names[subject])) for subject in SUBJECTS.values()}
    return HEADING + "".join(f"\n### {subject}\n\n{textwrap.fill(found, 120)}\n" for subject, found in lists.items())


if __name__ == "__main__":
    page = Path(__file__).parents[2] / "docs" / "torch-operations.md"
    page.write_text(page.read_text().partition(HEADING)[0] + text())
