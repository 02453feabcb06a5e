"""What every model's command does round its training: weights in and out, checkpoints, and the tracked run."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import wholestep as ws
from wholestep import track
from wholestep._base.errors import ArgumentError, Error, FormatError, NonFiniteError, NotFoundError
from wholestep._base.text import printable, printable_lines
from wholestep._base.weight_files import find_shards, is_safetensors
from wholestep._cli.saved.description import Description
from wholestep._cli.saved.weights import read_weights
from wholestep._cli.train import resuming
from wholestep._cli.train.options import Options
from wholestep._cli.train.outputs import require_replaceable, require_writable
from wholestep._weights import as_model, to_tensors
from wholestep.train import CheckpointInfo, _ranks
from wholestep.train._devices import training_device

Model = TypeVar("Model")
Value = TypeVar("Value")

_CHECKPOINTS_KEPT = 3


@contextlib.contextmanager
def running(model: str, options: Options, *, parallel: bool) -> Iterator["TrainingJob"]:
    """Check the shared options, and yield the job. Its run ends as the block does."""
    if options.checkpoint_every is not None and options.checkpoint_dir is None:
        raise ArgumentError("--checkpoint-every needs somewhere to save. Pass --checkpoint-dir too.")
    ranks = _ranks.world()
    if ranks.size > 1 and not parallel:
        raise ArgumentError(f"{model} cannot be shared among {ranks.size} MPI ranks. Start it without the launcher.")
    with ranks.together(f"train {model}"), contextlib.ExitStack() as stack:
        if options.save is not None and ranks.leads:
            _make_room_to_save(options.save, options.checkpoint_dir)
        ws.random.seed(options.seed)
        yield TrainingJob(model, options, ranks, stack)


def _make_room_to_save(path: Path, checkpoint_dir: Path | None) -> None:
    """The file may be in the checkpoint folder, which a first run has yet to make."""
    if checkpoint_dir is not None and os.path.realpath(path.parent) == os.path.realpath(checkpoint_dir):
        with contextlib.suppress(OSError):
            checkpoint_dir.mkdir(parents=True, exist_ok=True)
    require_writable(path, "--save")


class TrainingJob:
    """One `wholestep train`. A command calls `start`, trains (as a rule with `trainer`), and calls `finish`."""

    def __init__(self, model: str, options: Options, ranks: _ranks.Ranks, stack: contextlib.ExitStack) -> None:
        self.seed, self.load = options.seed, options.load
        self.device = training_device(options.device, ranks)
        self.product_dtype = "bfloat16" if options.bfloat16 else None
        self.leads = ranks.leads  # whether this is the rank that prints and writes files
        self.ranks = ranks.size
        self.run: track.Run | None = None
        self.checkpoints: ws.Checkpoints | None = None
        if options.checkpoint_dir is not None:
            self.checkpoints = stack.enter_context(ws.Checkpoints(options.checkpoint_dir, keep_last=_CHECKPOINTS_KEPT))
        self.checkpoint_every = options.checkpoint_every
        self.metadata: dict[str, Any] = {}  # for each checkpoint
        self._description = Description(model, {})  # for the weight files
        self._ranks = ranks
        self._model, self._options, self._stack = model, options, stack

    def print(self, text: str) -> None:
        if self.leads:
            print(printable_lines(text), flush=True)

    def protect(self, data: Sequence[Path], what: str, *, export: Path | None = None) -> None:
        """Refuse a --save or an --export that would replace a file of `data`, which is `what`, or any weights."""
        if not self.leads:
            return
        if export is not None:
            require_writable(export, "--export")
        held, load = dict.fromkeys(map(os.path.realpath, data), what), self._options.load
        with contextlib.suppress(Error):  # --load may name an artifact, and is checked when it is read
            shards = [shard for shard, names in find_shards(Path(load)).items() if names] if load else []
            held |= dict.fromkeys(map(os.path.realpath, shards), f"a shard of {load}")
        for option, path in (("--save", self._options.save), ("--export", export)):
            if path is not None and (lost := held.get(os.path.realpath(path))):
                raise ArgumentError(f"{option} {path} would replace {lost}. Choose another name.")
            # --save may replace the file of --load with newer weights, but an export cannot be trained on.
            held |= {os.path.realpath(file): f"the weights in {file}" for file in (path, load) if file is not None}

    def earlier_request(self) -> resuming.Request | None:
        """What the command was asked to train when it made the checkpoint that this one would resume from."""
        point = self.checkpoints.resume_point() if self.checkpoints and self.leads else None
        return self._ranks.from_leader(point and resuming.recorded_request(point.info))

    def earlier_description(self) -> Description | None:
        """The model of the checkpoint that this command would resume from. Only the leading rank learns it."""
        point = self.checkpoints.resume_point() if self.checkpoints and self.leads else None
        return point and Description.from_metadata(point.info.metadata, str(point.info.path))

    def from_leader(self, value: Value) -> Value:
        return self._ranks.from_leader(value)

    def start(
        self,
        model: Model,
        *,
        header: str,
        settings: Mapping[str, Any],
        length: tuple[str, int],
        rate_follows_length: bool = False,
        data: Sequence[Any] = (),
        params: Mapping[str, Any] | None = None,
        description: Description | None = None,
        artifact: track.Artifact | None = None,
    ) -> Model:
        """Check the checkpoints, open the run, print `header`, and return `model` with any weights from --load.

        `settings` are the options, by name, that must not change on resuming; "data" is compared by the contents of
        the arrays in `data`, if there are any. `length` is ("epochs", 5), or counts "superbatches" or "steps".
        The run records all these, `params`, and the `artifact` that `model` has come from. The weight files get the
        `description`.
        """
        options, settings = self._options, {**settings, "seed": self.seed, "load": self._options.load}
        if not self.leads:
            return model  # the trainer hands rank 0's state to the others
        if options.save is not None:
            require_replaceable(options.save, "--save", "safetensors weights", is_safetensors)
        checksum = resuming.checksum(data) if data and self.checkpoints else None
        request = resuming.Request(self._model, settings, *length, checksum)
        resumed, before = self._latest_checkpoint(request)
        self._description = description or self._description
        if options.load is not None and resumed is None:
            weights = read_weights(options.load)
            model, artifact = as_model(weights.tensors, model, weights.name), weights.artifact

        count = ws.nn.count_parameters(model)
        self.print(header)
        ranks = f", {self.ranks} ranks" if self.ranks > 1 else ""
        self.print(f"model: {self._model}, {count:,} parameters, on {self.device}{ranks}")
        if before.length != request.length and rate_follows_length:
            self.print(
                f"note: --{request.unit} was {before.length:,} and is now {request.length:,}, which changes the "
                "learning rate's schedule from here on"
            )
        earlier_run = resumed.metadata.get("run") if resumed else None
        self.metadata = {**request.metadata(), **self._description.metadata(), "run": earlier_run}
        if options.track:
            facts = {request.unit: request.length, "parameters": count, "device": self.device, "ranks": self.ranks}
            facts |= {"product_dtype": self.product_dtype} if self.product_dtype else {}
            self.run = self._open_run(earlier_run, {"model": self._model, **settings, **(params or {}), **facts})
            self.metadata["run"] = self.run.id
            if artifact is not None:
                self.run.use_artifact(artifact)
        return model

    def trainer(
        self, loss_fn: Callable[..., Any] | None = None, *, checkpoint_every: int | None = None, **options: Any
    ) -> ws.Trainer:
        """A trainer with this job's device, checkpoints and run. --checkpoint-every overrides `checkpoint_every`."""
        return ws.Trainer(
            loss_fn,
            device=self.device,
            product_dtype=self.product_dtype,
            checkpoints=self.checkpoints,
            checkpoint_every=(self.checkpoint_every or checkpoint_every) if self.checkpoints else None,
            run=self.run,
            metadata=self.metadata,
            allow_changes=True,  # `start` has compared the settings, by the names of their options
            **options,
        )

    def finish(self, model: Any, note: str) -> None:
        """Write the weights to --save and as the run's artifact, and close the run with `note`."""
        # No loss is taken after the last update, so nothing has yet looked at what it did.
        if broken := [name for name, tensor in to_tensors(model).items() if not np.isfinite(tensor).all()]:
            raise NonFiniteError(
                f"Training left NaN or infinity in {broken[0]}, so the weights were not saved. Lower the learning rate."
            )
        try:
            if self._options.save is not None and self.leads:
                ws.save(self._options.save, model, metadata=self._description.metadata())
                self.print(f"saved the weights in {self._options.save}")
        finally:
            if self.run is not None:
                self.run.note(note)
                self._store_artifact(self.run, model)

    def _latest_checkpoint(self, request: resuming.Request) -> tuple[CheckpointInfo | None, resuming.Request]:
        if self.checkpoints is None:
            return None, request
        self.checkpoints.lock()  # a second writer is told so, before it finds the first one's run still open
        if (point := self.checkpoints.resume_point()) is None:
            return None, request
        return point.info, resuming.earlier_request(request, point)

    def _open_run(self, earlier: str | None, params: Mapping[str, Any]) -> track.Run:
        options, run, remark = self._options, None, ""
        if earlier is not None:
            try:
                run, remark = track.resume(earlier, tags=options.tag or (), params=params), ", continued"
            except (NotFoundError, FormatError):
                remark = f", new because the checkpoint's run {earlier} is missing or damaged"
        run = run or track.start(self._model, name=options.name, tags=options.tag or (), params=params)
        self._stack.enter_context(run)
        self.print(f"run: {run.id} ({printable(run.name)}){remark}")
        return run

    def _store_artifact(self, run: track.Run, model: Any) -> None:
        with contextlib.ExitStack() as stack:
            try:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="wholestep-"))
                file = Path(folder, f"{self._model}.safetensors")
                ws.save(file, model, metadata=self._description.metadata())
            except OSError as error:
                warnings.warn(f"The weights were not stored as an artifact: {error}", stacklevel=1)
                return
            if artifact := run.log_artifact(file, name=self._model, kind="model"):
                self.print(f"stored the weights as the artifact {artifact.ref} ({artifact.name}:latest)")
