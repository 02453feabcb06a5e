"""The loop of one fit.

Between two calls everything agrees: the state, the ledger, the callbacks and the position in the data all describe
the same moment. Checkpoints are taken, and stops obeyed, only there. On a GPU the next call may already be queued,
but only if nothing needs the state of the moment before it.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import wholestep as ws
from wholestep._base.errors import BoundsError, Error, NonFiniteError
from wholestep.train import _window
from wholestep.train._agreement import different_data, require_same_state
from wholestep.train._ahead import StepsAhead
from wholestep.train._batch import Batch
from wholestep.train._blame import RecentBatches
from wholestep.train._callbacks import Callback, scalars, sees_steps
from wholestep.train._cursor import is_resumable
from wholestep.train._evaluator import metric_values
from wholestep.train._feed import Call, Feed
from wholestep.train._loop import Loop, Work
from wholestep.train._prefetch import Loader
from wholestep.train._resume import Ledger, bookmark
from wholestep.train._saver import Saver
from wholestep.train._signals import Interrupts
from wholestep.train._steps import Steps
from wholestep.train._totals import Totals

_ONE_STEP = range(1)


@dataclasses.dataclass
class Fit:
    loop: Loop
    ledger: Ledger
    feed: Feed
    steps: Steps
    callbacks: Sequence[Callback]  # the user's, whose state is saved
    observers: Sequence[Callback]  # tracking and printing, which come after them
    queue_length: int
    saves: bool
    saver: Saver | None  # on rank 0, if it saves
    save_every: int | None
    saves_epochs: bool

    def __post_init__(self) -> None:
        self._all_callbacks = [*self.callbacks, *self.observers]
        self._interrupts = Interrupts()
        self._unsaved = self._save_is_due = False
        self._idle_since = 0.0
        self._recent = RecentBatches()
        self._ahead = self.steps if isinstance(self.steps, StepsAhead) else None
        self._following: Batch | None = None  # what may be queued behind the call under way

    def run(self) -> int:
        """Train to the end or to a stop, and save. Returns the number of the signal that stopped it, or 0."""
        with self._interrupts, contextlib.ExitStack() as cleanup:
            cleanup.callback(self.loop._console.clear_status)
            if self.saver is not None:
                cleanup.push(self._finish_saving)
            self._train()
            self._require_same_state()
            # The last checkpoint has any window of `accumulate` still open, so a longer fit goes on as if unbroken.
            self.loop._state = _window.closed(self.loop.state, self.loop._device)
            if self.saver is not None:
                self.saver.wait()
            for callback in self._all_callbacks:
                callback.on_end(self.loop)
            return self.feed.ranks.highest(self._interrupts.received)

    def _train(self) -> None:
        loop = self.loop
        for callback in self._all_callbacks:
            callback.on_start(loop)
        if self._must_stop() or loop._schedule.is_over(loop._place):
            return
        loader = Loader(self.feed.calls(loop._place), self.queue_length)
        try:
            self._idle_since = time.perf_counter()
            experiment = self.ledger.experiment if self.saver is not None else None
            while (call := self._next_call(loader)) is not None:
                if experiment is not None and call.batches:
                    experiment.code.note_first_batch(loop.state, call.batches[0])
                    experiment = None
                if self._ahead is not None:
                    self._following = self._may_follow(call, loader.peek())
                self._take(call)
                if self._must_stop() and not (self._ahead and self._ahead.queued):
                    break
            if self._unsaved:
                self._save()
        finally:
            stopped = loader.close()
        # The loader may have read ahead. Wind the source back, so that another fit goes on from the right batch.
        if stopped and is_resumable(self.feed.source) and (loop.epochs is None or loop.epoch <= loop.epochs):
            self.feed.source.load_state_dict(self.ledger.position)

    def _may_follow(self, call: Call, following: Call | None) -> Batch | None:
        """The batch of the `following` call, unless a callback, a save, a stop or the epoch's end comes between."""
        if following is None or call.ends_epoch or not len(call.batches) == len(following.batches) == 1:
            return None
        step = self.loop.step + call.batches[0].steps
        intervals = [self.save_every or 0, *(c.every or 1 for c in self.callbacks if sees_steps(c))]
        if self._must_stop() or any(every and step % every == 0 for every in intervals):
            return None
        return following.batches[0] if following.batches[0].steps == call.batches[0].steps else None

    def _next_call(self, loader: Loader) -> Call | None:
        try:
            call = loader.get(self._interrupted_alone)
        except Exception:
            if self._interrupted_alone():
                return None  # Ctrl-C reaches a loader's worker processes too
            if self._save_is_due and self.feed.ranks.size == 1:
                self._save()
            raise
        if self.feed.ranks.size > 1:
            self._require_same_on_all_ranks(call)
        # A save waits to see whether the epoch ends at its step, in which case it should have that epoch's results.
        if self._save_is_due and call is not None and call.batches:
            waited = time.perf_counter() - self._idle_since
            self._save()
            self._idle_since = time.perf_counter() - waited
        return call

    def _require_same_on_all_ranks(self, call: Call | None) -> None:
        """Otherwise their shares would not add up to a batch, or one would wait for a step that another never takes."""
        ranks, lengths = self.feed.ranks, [batch.length for batch in call.batches] if call else []
        if ranks.agree([len(lengths), call.checksum, call.ends_epoch] if call else [0, 0, -1]):
            return
        counts, detail = ranks.gather(sum(lengths)), "their next batches have different contents"
        if len(set(counts)) > 1:
            listed = ", ".join(f"{count:,} on rank {rank}" for rank, count in enumerate(counts))
            detail = f"the examples that come next number {listed}"
        raise different_data(ranks, f"after step {self.loop.step:,}: {detail}")

    def _require_same_state(self) -> None:
        require_same_state(self.feed.ranks, self.loop.state, f"after step {self.loop.step:,}")

    def _take(self, call: Call) -> None:
        loop = self.loop
        if call.batches:
            if loop.batch == 0:
                loop._state = loop.state.reset_metrics()
                loop._work_before_epoch = loop._work
            loop.losses, loop._rates, loop._terms, loop.results = [], [], [], {}
            call = self._take_steps(call)
            for callback in self._all_callbacks:
                if callback.every is None or loop.step % callback.every == 0:
                    callback.on_batch_end(loop)
            self._save_is_due = self.save_every is not None and loop.step % self.save_every == 0
            self._save_is_due, loop._wants_checkpoint = self._save_is_due or loop._wants_checkpoint, False
        self.ledger.position, self._unsaved = call.position, True
        if call.ends_epoch:
            self._end_epoch()
        if self.saver is not None:
            self.saver.check()
        self._idle_since = time.perf_counter()

    def _take_steps(self, call: Call) -> Call:
        """Take the steps of a call, and return the call as it was run: after a signal, a long one is cut short."""
        if len(call.batches) == 1 and call.batches[0].steps == 1:
            self._step(call.batches[0], _ONE_STEP, self._following)
            return call
        if self._ahead and self._ahead.queued:
            self._step(call.batches[0], range(call.batches[0].steps), self._following)
            return call
        done, total = 0, sum([batch.steps for batch in call.batches])
        for piece in (piece for batch in call.batches for piece in self.steps.pieces(batch)):
            start = 0
            while start < piece.steps:
                stops = done > 0 and self._must_cut_short(total - done)
                if stops and call.waypoints.has(done):
                    return call._replace(position=call.waypoints.position(done), ends_epoch=False)
                count = 1 if stops or piece.steps == 1 else self.steps.steps_at_once(piece.steps - start)
                self._step(piece, range(start, start + count), self._following if count == total else None)
                start, done = start + count, done + count
        return call

    def _step(self, batch: Batch, span: range, following: Batch | None = None) -> None:
        loop, ledger = self.loop, self.ledger
        try:
            if self._ahead is None:
                outcome = self.steps.run(loop._state, batch, span, loop._host_rates(len(span)))
            else:
                outcome = self._ahead.run_ahead(batch, span, following)
            loop._state, (losses, used, *terms), description, compiled = outcome
        except BoundsError as error:
            if len(span) > 1:  # the state is as it was before the call, so find the last good step by doing each
                for number in span:
                    self._step(batch.part(number, 1), _ONE_STEP)
            error.state = loop.state
            error.add_note(f"This was in step {loop.step + 1:,}. The error's `state` is that before it.")
            raise error from None
        self._recent.calls.append((batch, span, loop.step))
        if not all(map(math.isfinite, losses)):
            loss = next(loss for loss in losses if not math.isfinite(loss))
            loop.step += losses.index(loss)
            self.feed.ranks.stop_together()
            raise self._diverged(loss)
        if description.proportional:
            self.steps.require_proportion(description, terms[1::2], loop.step)
        examples = len(span) * description.sizes.examples
        ledger.totals.add(description.formula, examples, terms)
        ledger.totals.averages_loss = description.averages_loss
        loop.step += len(span)
        loop.batch += len(span)
        loop.losses += losses
        loop._rates += used
        loop._terms.append((description, terms))
        now, work = time.perf_counter(), loop._work
        if not compiled:
            loop._work = Work(work.steps + len(span), work.examples + examples, work.seconds + now - self._idle_since)
        self._idle_since = now

    def _end_epoch(self) -> None:
        loop, ledger = self.loop, self.ledger
        loop.batches = loop.batch
        mean = ledger.totals.loss()
        values = metric_values(loop.state, mean if ledger.totals.averages_loss else None)
        metrics = {f"train/{name}": value for name, value in values.items()}
        loop.results = {"epoch": loop.epoch, "step": loop.step, "train/loss": mean, **metrics, **loop.results}
        for callback in self._all_callbacks:
            callback.on_epoch_end(loop)
        ledger.history.append({name: ws.tree.map(_on_its_own, result) for name, result in loop.results.items()})
        loop.epoch, loop.batch, ledger.totals = loop.epoch + 1, 0, Totals()
        if self._save_is_due or self.saves_epochs:
            self._save()

    def _save(self) -> None:
        loop = self.loop
        self._unsaved = self._save_is_due = False
        if self.saves:
            self._require_same_state()
        if self.saver is not None:
            position = bookmark(loop, self.ledger, self.callbacks)
            self.saver.save(loop.step, loop.state, position, scalars(loop.results), self._recent.explain)

    def _finish_saving(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self.saver is not None
        try:
            self.saver.wait()
        except Error as failure:
            if error is None:
                raise
            error.add_note(f"A checkpoint failed too: {failure}")

    def _must_stop(self) -> bool:
        """Ranks decide together, since one may get a signal a step later than another."""
        return self.feed.ranks.highest(self._interrupts.received or int(self.loop._stopping)) > 0

    def _must_cut_short(self, steps_left: int) -> bool:
        return (
            self.feed.ranks.highest(int(self._interrupts.received > 0 and self.steps.would_take_long(steps_left))) > 0
        )

    def _interrupted_alone(self) -> bool:
        return self._interrupts.received > 0 and self.feed.ranks.size == 1

    def _diverged(self, loss: float) -> NonFiniteError:
        kept = " No checkpoint was replaced." if self.saves else ""
        return NonFiniteError(
            f"The loss is {loss} at step {self.loop.step + 1:,}, so training has stopped.{kept} "
            + self._recent.explain(self.loop.step + 1)
        )


def _on_its_own(result: Any) -> Any:
    """A result that may be an array of the state, whose memory the next step takes, as a number or a NumPy copy."""
    if not isinstance(result, ws.Array):
        return result
    return np.array(result) if result.ndim else result.item()
