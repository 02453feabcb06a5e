"""Under an MPI launcher every process runs the same script, and only rank 0 should record it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wholestep._base import launcher
from wholestep.track import _store
from wholestep.track._writer import Writer


def is_secondary() -> bool:
    """Whether a launcher says that this process is not rank 0."""
    return launcher.rank() > 0


class DiscardingWriter(Writer):
    """Takes all that a Writer does and stores none of it. Its folder is a temporary one."""

    records = False

    def __init__(self, identifier: str, info: dict[str, Any]) -> None:
        self._has_warned = False
        self._scratch = tempfile.TemporaryDirectory(prefix="wholestep-run-")
        super().__init__(Path(self._scratch.name, identifier), info)

    def _create(self, info: Mapping[str, Any]) -> None:
        self.folder.mkdir()

    def _try_to_save(self) -> None:
        if self._media_inbox or any(self._inbox.copy().values()):
            self._warn()
        for buffer in self._inbox.copy().values():
            buffer.clear()
        self._media_inbox.clear()

    def _tidy(self) -> None:
        self._warn()
        self._scratch.cleanup()

    def _warn(self) -> None:
        """A rank of a trainer's job loses nothing, since rank 0 records the same numbers."""
        if not (self._has_warned or launcher.has_joined()):
            self._has_warned = True
            _store.warn(
                f"This process's run is not recorded, because a launcher started it as MPI rank {launcher.rank()}. "
                f"To record every rank, pass all_ranks=True. {launcher.INDEPENDENCE}"
            )
