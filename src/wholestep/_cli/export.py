"""`wholestep export`: a trained model as an ONNX file, or as an object file for a C program."""

from pathlib import Path
from typing import Annotated

import typer

from wholestep._base.errors import ArgumentError
from wholestep._base.text import printable_lines
from wholestep._cli.saved import options

app = typer.Typer()

_ONNX_MARK = b"\x08"  # An ONNX file begins with the tag of its version.


@app.command()
def export(
    model: options.Model,
    onnx: Annotated[Path | None, typer.Option(metavar="FILE", help="Write ONNX, with a free batch axis.")] = None,
    c: Annotated[Path | None, typer.Option("--c", metavar="FOLDER", help="Write NAME.o and its headers.")] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="For --c: the function. By default, the file's name.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="For --c: native, x86-64, arm64 or an LLVM triple.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, max=4096, metavar="N", help="For --c: inputs in a call.")] = 1,
    kind: options.StatedKind = None,
    size: options.StatedSize = None,
    classes: options.StatedClasses = None,
) -> None:
    """Write a trained model as ONNX or for C, with its class names and its preprocessing."""
    if onnx is None and c is None:
        raise ArgumentError("Say what to write: --onnx FILE, --c FOLDER, or both.")
    if c is None and (name, target, batch_size) != (None, None, 1):
        raise ArgumentError("--name, --target and --batch-size are for --c FOLDER. Add that, or leave them out.")
    import numpy as np

    import wholestep.export
    from wholestep._cli.saved import shipping, stated
    from wholestep._cli.saved.weights import read_weights
    from wholestep._cli.train.outputs import require_replaceable, require_writable
    from wholestep.export._c.header import require_own_header
    from wholestep.export._c.names import function_name

    if onnx is not None:
        require_writable(onnx, "--onnx")
        require_replaceable(onnx, "--onnx", "ONNX", _is_onnx)
    weights = read_weights(model)
    shipped = shipping.shipped(stated.described(weights, kind and kind.value, size, classes), weights)
    example, written = np.zeros((batch_size, *shipped.shape), shipped.dtype), []
    notes = dict(shipped.notes)
    if c is not None:
        own = weights.artifact.name if weights.artifact else weights.path.stem
        name = function_name(name, own)
        require_own_header(c / f"{name}_labels.h")
        notes["batch"] = f"N is {batch_size} in the C function. To change it, export with --batch-size."
        metadata = {**notes, "labels": f"{name}_labels.h names each of them."}
        wholestep.export.c(c, shipped.function, example, name=name, target=target, metadata=metadata)
        shipping.write_labels(c / f"{name}_labels.h", name, shipped.labels)
        written += [c / f"{name}{ending}" for ending in (".o", ".h", "_labels.h")]
    if onnx is not None:
        wholestep.export.onnx(onnx, shipped.function, example, metadata=shipped.metadata)
        written.append(onnx)
    lines = [f"wrote {', '.join(map(str, written))}", *(f"{key}: {text}" for key, text in notes.items())]
    print(printable_lines("\n".join(lines)))


def _is_onnx(path: Path) -> bool:
    from wholestep._base.weight_files import is_safetensors

    with open(path, "rb") as file:
        return file.read(1) == _ONNX_MARK and not is_safetensors(path)
