"""A folder of checkpoints: saving, finding, and deciding which to keep."""

import builtins
import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from wholestep._base.errors import ArgumentError, DTypeError, FormatError, NotFoundError, StateError, StorageError
from wholestep._weights import as_model
from wholestep.train import _folder, _lock, _ranks
from wholestep.train._arguments import count, optional_count, sign_of_worse
from wholestep.train._folder import CheckpointInfo, Contents, DamagedError, Folder
from wholestep.train._plain import to_json
from wholestep.train._retention import Best, Retention
from wholestep.train._state import TrainState, restore

State = TypeVar("State", bound=TrainState)

# The trainer's position in a checkpoint that a callback saved. It is taken part-way through the callbacks, at a moment
# that a fit cannot go on from.
_BY_HAND = {"by_hand": True}


class ResumePoint(NamedTuple):
    """The checkpoint that a fit would go on from."""

    info: CheckpointInfo
    epochs_begun: int | None  # or superbatches; None if the checkpoint is not from a fit


class Checkpoints:
    """A folder of checkpoints, with a subfolder for each step. It holds whole checkpoints even after a crash.

    By default every checkpoint is kept. With any `keep_` option, each save deletes the checkpoints that no option keeps
    and that have no tag. What an earlier `keep_every` or `best_by` kept stays, even if the folder is opened without
    that option.

    Several methods choose a checkpoint by `which`. That is a step, "latest", "best", or a tag, which means the latest
    checkpoint that has it.

    Nothing is created or locked until the first write. The process is then the folder's only writer, until `close`, the
    end of a `with` block, or its own end.

    Args:
        directory: The folder.
        keep_last: How many of the latest checkpoints to keep. With another `keep_` option, it defaults to 1.
        keep_every: Keep the checkpoints at multiples of this many steps.
        keep_best: How many of the best checkpoints to keep. With another `keep_` option, it defaults to 1.
        best_by: The name of the metric that ranks the checkpoints. NaN is never the best.
        mode: "min" or "max". It may be left out if the metric's name shows it, as "val/loss" and "val/accuracy" do.

    Raises:
        ArgumentError: An option has a value that cannot be used.

    Example:
        >>> state = ws.TrainState.create(nn.Linear(2, 1), optim.sgd(0.1))
        >>> with ws.Checkpoints("checkpoints", keep_last=2) as checkpoints:
        ...     for step in (10, 20, 30):
        ...         _ = checkpoints.save(state.replace(step=step))
        >>> checkpoints.steps(), int(checkpoints.load("latest", like=state).step)
        ([20, 30], 30)
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_by: str | None = None,
        mode: str | None = None,
    ) -> None:
        if keep_best is not None and best_by is None:
            raise ArgumentError('Checkpoints: keep_best needs the name of a metric, such as best_by="val/loss".')
        self._directory = Path(directory).expanduser().absolute()
        self._prunes = (keep_last, keep_every, keep_best) != (None, None, None)
        places = optional_count(keep_best, "Checkpoints: keep_best") or 1
        sign = sign_of_worse(mode, best_by, "Checkpoints")
        self._retention = Retention(
            optional_count(keep_last, "Checkpoints: keep_last") or 1,
            optional_count(keep_every, "Checkpoints: keep_every"),
            None if best_by is None else Best(best_by, sign, places),
        )
        self._lock: _lock.WriterLock | None = None
        self._whole: set[int] = set()  # the steps that this object has written, or read in full
        self._written: set[int] = set()
        self._reported: set[str] = set()

    @property
    def directory(self) -> Path:
        """The folder, as an absolute path."""
        return self._directory

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._directory)!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def lock(self) -> None:
        """Become the folder's only writer now, and not at the first write. Raises StorageError if it has another."""
        self._claim()

    def close(self) -> None:
        """Let another process write to the folder. A later write takes it back."""
        self._lock = None

    def save(
        self,
        state: TrainState,
        *,
        tags: str | Iterable[str] = (),
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write `state` under its step, wait until it is on the disk, and then delete what is no longer to be kept.

        An earlier checkpoint of that step is replaced. Its tags, metadata and trainer's position carry over, and its
        metrics too if the weights are the same. Raises StorageError if the write fails or another process is writing
        here, StateError if the folder holds later steps of another run, and NotFoundError if the first `metrics` lack
        `best_by`. The earlier checkpoints are then as they were.
        """
        if not isinstance(state, TrainState):
            raise DTypeError(f"Checkpoints.save needs a TrainState, got a {type(state).__name__}. Use ws.save for it.")
        if _ranks.leads():
            snapshot = state.to_snapshot()
            self._write(snapshot["step"], Contents(snapshot, None), tags, metrics or {}, metadata or {})

    def load(self, which: int | str = "latest", *, like: State) -> State:
        """The saved state, with the structure and optimiser of `like`.

        If the latest or the best is damaged, this warns and takes the next. Raises NotFoundError if there is no such
        checkpoint, FormatError if it is damaged, and ShapeError or DTypeError if it does not fit `like`.
        """
        info, contents = self._read(which)
        state: State = restore(contents.snapshot, like, f"The checkpoint {info.path}")
        return state

    def load_weights(self, which: int | str = "latest", *, like: Any = None) -> Any:
        """The model alone: as a copy of the model `like` with the saved values, or else as a flat dict of arrays."""
        info, contents = self._read(which)
        tensors = model if isinstance(model := contents.snapshot["model"], dict) else {"": model}
        return as_model(tensors, like, f"The checkpoint {info.path}")

    def info(self, which: int | str = "latest") -> CheckpointInfo:
        """The description of the checkpoint that `load` would read."""
        return self._read(which)[0]

    def resume_point(self) -> ResumePoint | None:
        """The checkpoint that a fit would go on from, or None if it would start afresh."""
        try:
            info, (_, position) = self._read("latest", to_resume=True)
        except NotFoundError:
            return None
        return ResumePoint(info, position and epochs_begun(position))

    def list(self) -> builtins.list[CheckpointInfo]:
        """Every checkpoint whose manifest is whole, oldest first."""
        found = {}
        for folder in _folder.scan(self._directory):
            with contextlib.suppress(DamagedError):
                found[folder.step] = _folder.describe(folder)
        return list(found.values())

    def steps(self) -> builtins.list[int]:
        """The steps of `list()`."""
        return [info.step for info in self.list()]

    def delete(self, which: int | str) -> None:
        """Delete a checkpoint, even a tagged one, or by its step a damaged one. Files that are not ours stay."""
        if not _ranks.leads():
            return
        step = self.info(which).step if isinstance(which, str) else self._candidates(which)[0].step
        with self._storage(f"delete step {step:,} from"), self._writing():
            self._remove({step})

    def _write(
        self,
        step: int,
        contents: Contents,
        tags: str | Iterable[str],
        metrics: Mapping[str, Any],
        metadata: Mapping[str, Any],
    ) -> None:
        tags, scores = _checked_tags(tags), _checked_metrics(metrics)
        to_json(metadata, "Checkpoints.save: metadata")
        with self._storage(f"save step {step:,} in"), self._writing() as in_fit:
            _folder.sweep(self._directory)
            if not in_fit:  # a fit goes on from the latest checkpoint, and watches its own scores
                self._require_no_later_run(step, contents, tagged=bool(tags))
                self._require_score(scores)
            details: dict[str, Any] = {"tags": tags, "metrics": scores, "metadata": dict(metadata), "retention": None}
            replaced = [folder for folder in _folder.scan(self._directory)[::-1] if folder.step == step]
            for earlier in replaced:
                contents = _inherit(earlier, contents, details)
            # A version 1 checkpoint that is only tagged stays without a record, since its rules are still unknown.
            if details["retention"] or not replaced or self._retention.best or in_fit:
                details["retention"] = self._retention.record(details["retention"])
            if contents.trainer is None and in_fit:
                contents = contents._replace(trainer=_BY_HAND)
            folder = _folder.write(self._directory, step, contents, details)
            self._whole.add(step)
            self._written.add(step)
            only_relabels = replaced and not in_fit and not scores
            try:
                _folder.supersede(folder)
                # After a callback's save, the trainer's own latest must stay.
                if self._prunes and contents.trainer != _BY_HAND and not only_relabels:
                    self._remove(self._retention.unwanted(self.list(), self._is_whole) - {step})
            except OSError as error:
                warnings.warn(f"Step {step:,} is saved, but an old checkpoint was not deleted: {error}", stacklevel=3)

    def _require_no_later_run(self, step: int, contents: Contents, *, tagged: bool) -> None:
        """Below another run's steps, this one's would never be "latest", and would be the first to be deleted."""
        steps = {folder.step for folder in _folder.scan(self._directory)}
        later = sorted((other for other in steps if other > step), reverse=True)
        if not self._prunes and self._written.issuperset(later):
            return
        if (latest := next(filter(self._is_whole, later), None)) is None:
            return
        if step in steps and self._is_whole(step):
            if _folder.weight_file(self._read(step)[1]) == _folder.weight_file(contents):
                return
        elif tagged:
            return
        raise StateError(
            f"Cannot save step {step:,} in {self._directory}, which already goes up to step {latest:,}: the two runs "
            'would be mixed, and "latest" would be the old one\'s. Use another folder, or delete the later checkpoints '
            "first. To keep an earlier state of the same run, give it a tag and a step that the folder lacks."
        )

    def _require_score(self, scores: Mapping[str, float]) -> None:
        best = self._retention.best
        if best and scores and best.metric not in scores and all(best.metric not in i.metrics for i in self.list()):
            raise NotFoundError(
                f"{missing_score(best.metric, scores)} Name one of those, or give that metric as NaN until it is known."
            )

    def _is_whole(self, step: int) -> bool:
        if step not in self._whole:
            with contextlib.suppress(DamagedError):
                self._read(step)
        return step in self._whole

    def _remove(self, steps: set[int]) -> None:
        self._whole -= steps
        for folder in _folder.scan(self._directory):
            if folder.step in steps:
                _folder.remove(folder)

    def _read(self, which: int | str, *, to_resume: bool = False) -> tuple[CheckpointInfo, Contents]:
        candidates, faults = self._candidates(which), []
        for folder in candidates:
            try:
                found = _folder.read(folder)
            except DamagedError as fault:
                if self._candidates(which) != candidates:  # not damage: a writer has moved on since the scan
                    return self._read(which, to_resume=to_resume)
                self._whole.discard(folder.step)
                faults.append(str(fault))
                continue
            self._whole.add(folder.step)
            if to_resume and found[1].trainer == _BY_HAND:
                continue
            for text in faults:
                if text not in self._reported:
                    self._reported.add(text)
                    warnings.warn(f"{text} Using step {folder.step:,} in its place.", stacklevel=3)
            return found
        if not faults:
            raise NotFoundError(f"There is no checkpoint to resume from in {self._directory}.")
        raise DamagedError("\n".join([*faults, "Load another checkpoint, or move the damaged ones away."]))

    def _candidates(self, which: int | str) -> builtins.list[Folder]:
        """The folders that can answer to `which`, in order of preference. There is at least one."""
        folders = _folder.scan(self._directory)[::-1]
        if not folders:
            raise NotFoundError(f"There is no checkpoint in {self._directory}.")
        if which == "latest":
            return folders
        if not isinstance(which, str):
            steps, wanted = [count(which, "A checkpoint's step", least=0)], f"of step {which:,}"
        elif which != "best":
            steps, wanted = [info.step for info in self.list() if which in info.tags][-1:], f"tagged {which!r}"
        elif (best := self._retention.best) is None:
            raise ArgumentError('To find the best checkpoint, name a metric: Checkpoints(..., best_by="val/loss").')
        else:
            steps, wanted = [info.step for info in best.ranked(self.list())], f"with a score for {best.metric!r}"
        if chosen := [folder for step in steps for folder in folders if folder.step == step]:
            return chosen
        listed = [" ".join([str(info.step), *(f"({tag})" for tag in info.tags)]) for info in self.list()]
        shown = ", ".join(listed if len(listed) <= 12 else ["...", *listed[-12:]])
        raise NotFoundError(f"There is no checkpoint {wanted} in {self._directory}. It has the steps {shown}.")

    def _claim(self) -> _lock.WriterLock:
        with self._storage("write to"):
            self._directory.mkdir(parents=True, exist_ok=True)
            self._lock = _lock.acquire(self._directory)
        return self._lock

    @contextlib.contextmanager
    def _writing(self) -> Iterator[bool]:
        """Keep out other saves and deletions for the length of the block. Yields whether a fit is under way."""
        lock = self._claim()
        try:
            with lock.writing:
                yield lock.is_training
        finally:
            del lock  # A traceback would keep it, and so keep the folder locked after `close`.

    @contextlib.contextmanager
    def _reserved(self) -> Iterator[None]:
        """Keep out other writers, and other trainers of this process, for the length of the block."""
        held_before, lock = self._lock is not None, self._claim()
        with lock.writing:
            if lock.is_training:
                raise _lock.in_use(self._directory, "another trainer of this process")
            lock.is_training = True
        try:
            yield
        finally:
            lock.is_training = False
            del lock  # A traceback would keep it, and so keep the folder locked.
            if not held_before:
                self.close()

    @contextlib.contextmanager
    def _storage(self, action: str) -> Iterator[None]:
        try:
            yield
        except (StorageError, FormatError):
            raise
        except OSError as error:
            reason = "it is a file" if self._directory.is_file() else error.strerror or error
            failure = StorageError(
                f"Cannot {action} the checkpoint folder {self._directory}: {reason}. No other checkpoint was touched."
            )
            raise failure from error


def epochs_begun(position: Mapping[str, Any]) -> int:
    """How many epochs or superbatches a trainer's position is into."""
    return int(position["epoch"]) - int(position["batch"] == 0)


def missing_score(metric: str, names: Iterable[str]) -> str:
    return f"Checkpoints(best_by={metric!r}) has nothing to rank by: the scores are {', '.join(map(repr, names))}."


def _inherit(earlier: Folder, contents: Contents, details: dict[str, Any]) -> Contents:
    """Add to `details` what still holds of the checkpoint that is being replaced, and return `contents` likewise."""
    with contextlib.suppress(DamagedError):
        info = _folder.describe(earlier)
        details["tags"] = list(dict.fromkeys([*info.tags, *details["tags"]]))
        details["metadata"] = {**info.metadata, **details["metadata"]}
        details["retention"] = details["retention"] or info._retention
        before = _folder.read(earlier)[1]
        if _folder.weight_file(before) == _folder.weight_file(contents):
            details["metrics"] = {**info.metrics, **details["metrics"]}
        elif before.trainer == _BY_HAND and contents.trainer is not None:
            warnings.warn(
                f"The trainer's checkpoint replaces other weights that were saved in {earlier.path}. "
                "Save those in a folder of their own.",
                stacklevel=1,
            )
        if contents.trainer is None:
            return contents._replace(trainer=before.trainer)
    return contents


def _checked_tags(tags: str | Iterable[str]) -> list[str]:
    listed = [tags] if isinstance(tags, str) else list(tags)
    for tag in listed:
        if not isinstance(tag, str) or tag in ("", "latest", "best"):
            raise ArgumentError(f"A tag is a string other than '', 'latest' and 'best', got {tag!r}.")
    return list(dict.fromkeys(listed))


def _checked_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    scores = {}
    for name, value in metrics.items():
        try:
            scores[name] = float(value)
        except (TypeError, ValueError):
            raise DTypeError(f"The metric {name!r} is {value!r}, not one number. Put it in metadata=.") from None
    return scores
