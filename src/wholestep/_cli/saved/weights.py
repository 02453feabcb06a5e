"""Reading weights that a command line names: a file, or a tracked artifact."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from wholestep import track
from wholestep._base.errors import NotFoundError
from wholestep._base.weight_files import find_shards
from wholestep._cli.saved.description import Description
from wholestep._weights import load_metadata, read_tensors
from wholestep.train import _folder


class Weights(NamedTuple):
    path: Path
    name: str  # for errors
    tensors: dict[str, NDArray[Any]]
    artifact: track.Artifact | None

    def description(self) -> Description | None:
        """What the file says of its model. For the weights of a checkpoint, its manifest says that."""
        file = Path(os.path.realpath(next(iter(find_shards(self.path)))))
        if _folder.holds(file):
            folder = next((found for found in _folder.scan(file.parent.parent) if found.path == file.parent), None)
            with contextlib.suppress(_folder.DamagedError):  # The weights may be all that is left of it.
                if folder is not None:
                    return Description.from_metadata(_folder.describe(folder).metadata, self.name)
        return Description.from_metadata(load_metadata(self.path), self.name)


def read_weights(source: str) -> Weights:
    if ":" not in source or os.sep in source or os.path.lexists(source):
        return Weights(Path(source), source, read_tensors(Path(source)), None)
    artifact = _artifact(source)
    return Weights(path := artifact.file(), f"The artifact {artifact.ref}", read_tensors(path), artifact)


def _artifact(ref: str) -> track.Artifact:
    """The artifact `ref`. In NAME:latest, NAME may also be a run, which stands for the last weights that it stored."""
    try:
        return track.get_artifact(ref)
    except NotFoundError:
        name, _, alias = ref.partition(":")
        with contextlib.suppress(NotFoundError):
            run = track.get_run(name).id
            if alias == "latest" and (made := [a for a in track.artifacts(kind="model", run=run) if run in a.made_by]):
                return made[-1]
        raise
