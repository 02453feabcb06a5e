"""`wholestep predict`: the classes of pictures, or the continuation of a text."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wholestep._base.errors import ArgumentError, FormatError, NonFiniteError
from wholestep._base.text import printable_lines
from wholestep._cli.runs.formats import Format
from wholestep._cli.saved import options

if TYPE_CHECKING:
    from wholestep._cli.saved.description import Description
    from wholestep._cli.saved.weights import Weights

app = typer.Typer()

_FIELDS = ("file", "label", "probability")
_PROBABILITY_DIGITS = 6


def _panel(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


@app.command()
def predict(
    model: options.Model,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILES...", help="Pictures, or folders of them. For a gpt, the text to continue."),
    ] = None,
    form: Annotated[Format, typer.Option("--format", help="How to print the rows.")] = Format.table,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="auto, cpu, cuda, metal, vulkan or interpreter.")
    ] = "auto",
    top: Annotated[int, _panel("Pictures", "A row for each of the likeliest classes.", min=1, metavar="N")] = 1,
    invert: Annotated[
        bool, _panel("Pictures", "Swap dark and light, as for ink on paper and MNIST.", "--invert")
    ] = False,
    prompt: Annotated[str | None, _panel("gpt", "The text to continue, in place of FILES.", metavar="TEXT")] = None,
    length: Annotated[int, _panel("gpt", "Characters to write.", min=0, metavar="N")] = 300,
    temperature: Annotated[float, _panel("gpt", "Lower is more predictable.", metavar="T")] = 0.8,
    seed: Annotated[int, _panel("gpt", "For the random choices.", min=0, max=2**63 - 1, metavar="N")] = 42,
    kind: options.StatedKind = None,
    size: options.StatedSize = None,
    classes: options.StatedClasses = None,
) -> None:
    """Classify pictures with a trained model, or continue a text with a gpt."""
    from wholestep._cli.runs import output
    from wholestep._cli.saved import models, stated
    from wholestep._cli.saved.weights import read_weights
    from wholestep.recipes import gpt
    from wholestep.train._devices import training_device
    from wholestep.train._ranks import Ranks

    weights, device = read_weights(model), training_device(device, Ranks())
    description = stated.described(weights, kind and kind.value, size, classes)
    if description.kind == "gpt":
        network, text = models.load_gpt(description, weights), _prompt(inputs or (), prompt)
        written = gpt.generate(network, text, length, temperature=temperature, seed=seed, device=device)
        if form is Format.table:
            print(printable_lines(text + written))
        else:
            output.print_records(form, ("prompt", "continuation"), [(text, written)])
        return
    if description.preprocessing is None:
        raise options.unsupported(weights.name, description.kind, "predict")
    if prompt is not None or not inputs:
        raise ArgumentError(f"{weights.name} classifies pictures. Name some after it, as in `{model} new/*.jpg`.")

    faults: list[str] = []
    files = list(_files(inputs))
    rows = list(_classified(description, weights, files, faults, top=top, invert=invert, device=device))
    if rows and form is Format.table:
        output.print_table(_FIELDS, [(file, label, f"{share:.4f}") for file, label, share in rows], right=[2])
    elif rows:
        output.print_records(form, _FIELDS, rows)
    if faults:
        from wholestep.data._pictures import unreadable

        raise unreadable(faults, len(files))


def _prompt(words: Sequence[str], prompt: str | None) -> str:
    """The prompt, in the form that `gpt.read_text` gave the training text."""
    import unicodedata

    from wholestep.recipes import gpt

    if prompt is None and len(words) == 1 and os.path.isfile(words[0]):
        return gpt.read_text(words[0])
    if bool(words) == (prompt is not None):
        raise ArgumentError('A gpt continues one text. Give it after the model, in a file, or as --prompt "TEXT".')
    return unicodedata.normalize("NFC", prompt or " ".join(words))


def _files(inputs: Sequence[str]) -> Iterator[str]:
    from wholestep.data._picture_folders import pictures_below

    for path in inputs:
        if not os.path.isdir(path):
            yield path
        elif found := pictures_below(path):
            yield from found
        else:
            raise FormatError(f"The folder {path} holds no pictures. Check the path.")


def _classified(
    description: "Description",
    weights: "Weights",
    files: Sequence[str],
    faults: list[str],
    *,
    top: int,
    invert: bool,
    device: str,
) -> Iterator[tuple[str, str, float]]:
    """The rows of the files that can be read. The errors of the others are added to `faults`."""
    import numpy as np

    import wholestep as ws
    from wholestep._cli.saved import models
    from wholestep.data._decoded import in_threads

    steps = description.preprocessing
    assert steps is not None
    network = ws.device_put(models.load_classifier(description, weights), device)
    if (picture := steps.picture) is None:
        raise ArgumentError(
            f"{weights.name} was trained on arrays of shape {tuple(description.sizes['shape'])} that are not the "
            "pixels of grey or colour pictures, so no picture file fits it. Use ws.load, or `wholestep export`."
        )

    def pixels_or_fault(path: str) -> Any:
        try:
            return picture.read(path)
        except (FormatError, OSError) as error:
            return str(error)

    classify = ws.jit(lambda network, x: models.probabilities(network, steps, x), device=device)
    batch = np.zeros((models.equal_batches(len(files), picture.shape).shape[1], *picture.shape), np.uint8)
    for start in range(0, len(files), len(batch)):
        paths = files[start : start + len(batch)]
        read: list[str] = []
        for path, result in zip(paths, in_threads(pixels_or_fault, paths), strict=True):
            if isinstance(result, str):
                faults.append(result)
            else:
                batch[len(read)] = ~result if invert else result
                read.append(path)
        for path, shares in zip(read, np.asarray(classify(network, batch)) if read else (), strict=False):
            if not np.isfinite(shares).all():
                raise NonFiniteError(f"{weights.name} gives NaN for {path}. Its weights are damaged: train it again.")
            for label in np.argsort(-shares, kind="stable")[:top]:
                yield path, description.classes[label], round(float(shares[label]), _PROBABILITY_DIGITS)
