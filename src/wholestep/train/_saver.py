"""Writing a trainer's checkpoints in the background."""

import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from wholestep._base.errors import NonFiniteError
from wholestep.train._checkpoints import Checkpoints
from wholestep.train._folder import Contents
from wholestep.train._state import TrainState, flat_tensors

if TYPE_CHECKING:
    from wholestep.track import Run


class Saver:
    """At most one save is under way. A failure is raised by the next `check`, `save` or `wait`."""

    def __init__(self, checkpoints: Checkpoints, state: TrainState, metadata: Mapping[str, Any], run: "Run | None"):
        self._checkpoints = checkpoints
        self._metadata = {**metadata, "run": run.id} if run else metadata
        self._run = run
        self._excused = set(_non_finite(state.to_snapshot()))  # such as an attention mask of -inf
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def save(
        self, step: int, state: TrainState, position: Any, scores: Mapping[str, float], explain: Callable[[int], str]
    ) -> None:
        """Copy the state and start to write it. Raises NonFiniteError, and writes nothing, unless it is finite.

        `explain(step)` gives the end of that error's message.
        """
        self.wait()
        snapshot = state.to_snapshot()
        if names := [name for name in _non_finite(snapshot) if name not in self._excused]:
            raise NonFiniteError(
                f"After step {step:,}, the state holds NaN or infinity in {names[0]}"
                + (f" and {len(names) - 1} more arrays" if len(names) > 1 else "")
                + f", so it was not saved. {explain(step)}"
            )
        arguments = step, Contents(snapshot, position), scores
        self._thread = threading.Thread(target=self._write, args=arguments, name="wholestep-checkpoint")
        self._thread.start()

    def check(self) -> None:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.check()

    def _write(self, step: int, contents: Contents, scores: Mapping[str, float]) -> None:
        try:
            if self._run is not None:
                self._run.flush()  # a resumed run logs no step before the checkpoint again
            self._checkpoints._write(step, contents, (), scores, self._metadata)
        except BaseException as error:
            self._failure = error


def _non_finite(snapshot: Mapping[str, Any]) -> list[str]:
    tensors = flat_tensors({field: value for field, value in snapshot.items() if field != "metrics"})
    return [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]
