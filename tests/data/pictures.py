"""Folders of small generated pictures."""

from pathlib import Path

import numpy as np
import pytest

Image = pytest.importorskip("PIL.Image")


def write(path, seed=None, size=(6, 6), colour=None, **options):
    """Noise that differs for each path, or for each `seed`, around a `colour` if there is one."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list("/".join(path.parts[-3:]).encode(errors="replace")) if seed is None else seed)
    pixels = rng.integers(0, 256, (*size, 3))
    Image.fromarray((pixels if colour is None else (pixels + 3 * np.array(colour)) // 4).astype(np.uint8)).save(
        path, **options
    )
    return path


def write_all(folder, *names):
    for name in names:
        write(folder / name, format="PNG")
    return folder


def write_colours(folder, count=10, names=("blue", "red")):
    """Two classes that any model can tell apart, in mixed sizes and formats."""
    for name, colour in zip(names, [(0, 0, 255), (255, 0, 0)], strict=True):
        for number in range(count):
            write(folder / name / f"{number}{('.png', '.JPG')[number % 2]}", size=(9 + number, 12), colour=colour)
    return folder
