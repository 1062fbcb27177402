"""The checkpoints of `fit`: when one is due, and what it holds besides the state."""

import time
from typing import Any, NamedTuple

import jax
import numpy as np

from hessboost_jax._boosting import schedules
from hessboost_jax._boosting.start import hash_model
from hessboost_jax._boosting.state import State
from hessboost_jax._fit import checkpoint as saving
from hessboost_jax._fit import identity, padding
from hessboost_jax._fit.checkpoint import Checkpoint
from hessboost_jax._fit.run import History, Run
from hessboost_jax._formats import snapshots
from hessboost_jax._settings import checks
from hessboost_jax._warnings import warn

_SCHEDULE_ROUNDING = 1e-6
"""A user's schedule is ordinary float code, whose last bits can differ between devices."""


class Position(NamedTuple):
    """A call of `fit` between two chunks.

    Attributes:
        done: The rounds that it has run, with any that early stopping took back.
        history: Curves of that length.
        coarseness: The highest `Info.coarseness` so far.
    """

    state: State
    done: int
    history: History
    coarseness: float


def sampling_settings(checkpoint: Checkpoint | None, rows: int, sample_size: Any) -> dict[str, int]:
    """What a run's record says of the bins' sample. Where it says nothing, the bins have no rare values.

    That is so if the sample takes all rows. A checkpoint of more rows whose record lacks the entry was binned from the
    sample alone, so its run resumes that way.
    """
    size = checks.whole("sample_size", sample_size, 1, 1 << 24)
    if rows <= size:
        return {}
    saved = None if checkpoint is None else snapshots.newest(saving.folder_of(checkpoint), warn=False)
    return {"sample_size": size} if saved is None or "sample_size" in saved[1]["run"].get("fit", ()) else {}


def _record(padded: Run, fresh: State) -> identity.Record:
    """What a checkpoint must match: the run as the caller gave it, and as `init` would have started it."""
    run = padded.unpadded or padded
    began_from = None if run.model is None else hash_model(padding.unpad(fresh.model, padded, padded.max_rounds))
    fresh = fresh.replace(config=run.config, lookup=padded.lookup, began_from=began_from)
    settings: dict[str, Any] = {"metrics": run.metrics, "patience": run.patience, "schedule": sorted(run.schedule)}
    # A record without these entries stands for their defaults.
    settings |= {"min_delta": run.min_delta} if run.min_delta else {}
    settings |= {} if run.start is None else {"base_score": run.start}
    of_state = identity.of_state(fresh, run.data, run.hyper)
    return of_state | identity.of_fit(run.valid, run.bin_settings | settings)


class CheckpointPolicy:
    """Saves and resumes one call of `fit`, which starts from the state `fresh`."""

    def __init__(self, checkpoint: Checkpoint, run: Run, fresh: State) -> None:
        self._checkpoint, self._fresh, self._schedule = checkpoint, fresh, run.schedule
        self._run, self._record = run, _record(run, fresh)
        self._saved, self._saved_at = 0, time.monotonic()

    def resume(self, start: Position, num_rounds: int) -> Position:
        """The saved position, or `start` if there is none."""
        snapshot = saving.fetch(self._checkpoint, self._record)
        # A run that is over writes nothing, so its folder may be read-only.
        if snapshot is None or (snapshot.fields["fit"]["done"] < num_rounds and not snapshot.fields["stopped"]):
            snapshots.prepare(saving.folder_of(self._checkpoint))
        if snapshot is None:
            return start
        fields = snapshot.fields["fit"]
        done = fields["done"]
        if done > num_rounds:
            saving.refuse(self._checkpoint, f"it has run {done} rounds, which is more than num_rounds={num_rounds}")
        for name, values in self._scheduled(done).items():
            old = snapshot.arrays.get(f"schedule_{name}", np.empty(0))
            if old.shape != values.shape or np.abs(old - values).max() > _SCHEDULE_ROUNDING * np.abs(old).max():
                saving.refuse(self._checkpoint, f"the schedule of {name} gave other values in the first {done} rounds")
        curves = iter(snapshot.arrays.get("history", ()))
        history = {
            name: {metric: next(curves) for metric in metrics}
            for name, metrics in zip(start.history, fields["metrics"], strict=True)
        }
        self._saved, snapshot = done, padding.pad_snapshot(snapshot, self._run, self._fresh.model)
        return Position(saving.unpack(self._checkpoint, snapshot, self._fresh), done, history, fields["coarseness"])

    def limit(self, done: int, size: int) -> int:
        """`size`, cut so that the chunk ends where the next save is due."""
        every = self._checkpoint.every
        return size if every is None else min(size, every - done % every)

    def is_due(self, done: int) -> bool:
        every, seconds = self._checkpoint.every, self._checkpoint.seconds
        by_rounds = every is not None and done % every == 0
        return by_rounds or (seconds is not None and time.monotonic() - self._saved_at >= seconds)

    def save(self, position: Position) -> None:
        """Writes `position`, if it has rounds that are not saved yet."""
        state, done, history, coarseness = position
        if done == self._saved:
            return
        snapshot = padding.unpad_snapshot(saving.pack(state, self._record), self._run)
        snapshot.fields["fit"] = {"done": done, "coarseness": coarseness, "metrics": list(map(list, history.values()))}
        snapshot.arrays.update({f"schedule_{name}": values for name, values in self._scheduled(done).items()})
        if history:
            snapshot.arrays["history"] = np.stack([curve for each in history.values() for curve in each.values()])
        saving.store(self._checkpoint, snapshot)
        self._saved, self._saved_at = done, time.monotonic()

    def save_or_warn(self, position: Position) -> None:
        """`save`, but a full or failing disk does not cost the run."""
        try:
            self.save(position)
        except OSError as error:
            self._saved_at = time.monotonic()
            warn(f"The checkpoint of round {position.done} could not be saved: {error}")

    def _scheduled(self, done: int) -> dict[str, np.ndarray]:
        """float64[done, values] for each scheduled field."""
        # Lengths are powers of two, so that few saves compile anything.
        tables = schedules.tabulate(self._schedule, self._fresh.round, 1 << max(done - 1, 63).bit_length())
        return {
            name: np.hstack([np.asarray(leaf, np.float64)[:done].reshape(done, -1) for leaf in leaves])
            for name, table in tables.items()
            if (leaves := jax.tree.leaves(table))
        }
