"""Saving a run, and resuming it.

The names of the arrays and fields are the format. They are spelt out so that a change to `State` cannot change it.
"""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._boosting.state import State, check, refuse_edited_model, with_model_checksum
from hessboost_jax._boosting.step import check_step
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._fit import identity
from hessboost_jax._formats import snapshots
from hessboost_jax._formats.snapshots import Snapshot
from hessboost_jax._model.model import Model, trim
from hessboost_jax._model.resize import resized
from hessboost_jax._numerics import keys
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._settings import checks
from hessboost_jax._settings.hyper import RANGES, Hyper
from hessboost_jax._sharding.placement import to_slots, to_whole
from hessboost_jax._sharding.processes import ProcessGroup, digest
from hessboost_jax._typing import PathLike


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A folder of checkpoints for one run: for `fit(checkpoint=...)`, or to `save` and `restore` a state by hand.

    Attributes:
        folder: A local or mounted folder. It is made if need be.
        every: `fit` saves each time that it has added this many rounds.
        seconds: `fit` also saves once this long has passed since the last save; None for never.
        keep: How many checkpoints stay. With 1 there is none to fall back on.
    """

    folder: PathLike
    _: dataclasses.KW_ONLY
    every: int | None = None
    seconds: float | None = 60.0
    keep: int = 2

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise TypeError(f"folder must be a str or a pathlib.Path; got {type(self.folder).__name__}.")
        if not os.fspath(self.folder) or re.match(r"[A-Za-z][A-Za-z0-9+]+://", os.fspath(self.folder)):
            raise ValueError(f"Checkpoints go in a local or mounted folder; got {os.fspath(self.folder)!r}.")
        vars(self)["every"] = None if self.every is None else checks.whole("every", self.every, 1)
        vars(self)["seconds"] = None if self.seconds is None else checks.real("seconds", self.seconds, 0)
        vars(self)["keep"] = checks.whole("keep", self.keep, 1)

    def save(self, state: State, data: Dataset, hyper: Hyper) -> None:
        """Writes `state` now, whole or not at all, with a record of the data and the settings for `restore` to check.

        It raises if the state has failed, or if the folder holds another run. On a mesh of several processes, all
        make the call and the first writes.

        Examples:
            >>> import os
            >>> hb.Checkpoint("run").save(state, data, hb.Hyper())
            >>> os.listdir("run")
            ['checkpoint-000001']
        """
        processes = _checked_processes("save", state, data, hyper)
        check(state)
        refuse_edited_model(state)
        snapshot = pack(state, identity.of_state(state, data, hyper))
        with processes.checking():
            if processes.rank == 0:
                store(self, snapshot)

    def restore(self, state: State, data: Dataset, hyper: Hyper) -> State:
        """Reads the newest whole checkpoint. It raises if that is of other data or settings.

        Args:
            state: From the same call of `init` as the saved run's, though `max_rounds` and the devices may differ.
            data: As given to `save`.
            hyper: As given to `save`.

        Returns:
            The saved state, with the capacity and the devices of `state`; or `state` itself if there is no checkpoint.

        Examples:
            >>> checkpoint, hyper = hb.Checkpoint("run"), hb.Hyper()
            >>> checkpoint.restore(state, data, hyper) is state
            True
            >>> checkpoint.save(hb.train_step(state, data, hyper)[0], data, hyper)
            >>> int(checkpoint.restore(state, data, hyper).round)
            1
        """
        processes = _checked_processes("restore", state, data, hyper)
        record = identity.of_state(state, data, hyper)
        with processes.checking():
            snapshot = fetch(self, record)
        if processes.joint:
            found = processes.gather(
                None if snapshot is None else digest(snapshot.model.num_rounds, snapshot.model.leaves)
            )
            if len(set(found)) > 1:
                raise ValueError(
                    f"The processes found different checkpoints in {self.folder}; all need one shared folder."
                )
        return state if snapshot is None else unpack(self, snapshot, state)


def as_checkpoint(checkpoint: PathLike | Checkpoint | None) -> Checkpoint | None:
    """`fit`'s argument as a `Checkpoint`, or None. Without Orbax it raises, before any work is done."""
    if checkpoint is None:
        return None
    if not isinstance(checkpoint, Checkpoint | str | os.PathLike):
        raise TypeError(f"checkpoint must be a folder or a hessboost_jax.Checkpoint; got {type(checkpoint).__name__}.")
    snapshots.orbax()
    return checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)


def folder_of(checkpoint: Checkpoint) -> Path:
    """The folder as an absolute path, which Orbax needs."""
    return Path(checkpoint.folder).expanduser().absolute()


def refuse(checkpoint: Checkpoint, *causes: str) -> NoReturn:
    """Raises the error for a checkpoint that is not this run's."""
    raise ValueError(
        f"The checkpoint in {folder_of(checkpoint)} belongs to another run: {'; '.join(causes)}. Give the same data "
        "and settings, or another folder."
    )


def fetch(checkpoint: Checkpoint, record: identity.Record) -> Snapshot | None:
    """The newest whole checkpoint, which must be of this run."""
    snapshots.orbax()
    found = _newest(checkpoint, record, warn=True)
    return None if found is None else snapshots.read(*found)


def store(checkpoint: Checkpoint, snapshot: Snapshot) -> None:
    """Adds a checkpoint, unless the folder is another run's."""
    record = snapshot.fields["run"]
    _newest(checkpoint, record, warn=False)

    def is_own(fields: dict[str, Any]) -> bool:
        # A state by hand may go on from a run of fit, but cannot tell that it is the same run, so it removes none.
        return fields["run"].keys() == record.keys() and not identity.differences(fields["run"], record)

    snapshots.write(folder_of(checkpoint), snapshot, checkpoint.keep, is_own)


def _newest(checkpoint: Checkpoint, record: identity.Record, warn: bool) -> tuple[Path, dict[str, Any]] | None:
    def refuse_another_run(fields: dict[str, Any]) -> None:
        if causes := identity.differences(fields["run"], record):
            refuse(checkpoint, *causes)

    return snapshots.newest(folder_of(checkpoint), warn=warn, check=refuse_another_run)


def _checked_processes(action: str, state: State, data: Dataset, hyper: Hyper) -> ProcessGroup:
    """The processes that take part, once the arguments are those of one run."""
    if is_traced(state, data, hyper):
        raise TypeError(f"Checkpoint.{action} works on the host; call it outside jit, vmap and scan.")
    stacked = isinstance(state, State) and np.ndim(state.status)
    if stacked or (isinstance(hyper, Hyper) and any(np.ndim(getattr(hyper, name)) for name in RANGES)):
        raise ValueError(
            f"Checkpoint.{action} takes one run, but this is a sweep. Give each member a folder of its own: "
            "jax.tree.map(lambda array: array[i], jax.device_get((states, hypers))) takes one."
        )
    checks.instance("state", state, State)
    processes = ProcessGroup(
        f"Checkpoint.{action}", state.placement is not None and state.placement.mesh.is_multi_process
    )
    with processes.checking():
        check_step(state, data, hyper)
        if int(state.fingerprint) != int(data.fingerprint):
            raise ValueError("state was made for other rows than those of data.")
    return processes


def pack(state: State, record: identity.Record) -> Snapshot:
    """`state` on the host, with its rows in the caller's order."""
    rows = {"sums": state.sums, "best_sums": state.best.sums, "origin": state.origin}
    if state.placement is not None:
        rows = to_whole(state.placement, rows, 1)
    arrays = {name: np.asarray(array) for name, array in rows.items() if array is not None}
    arrays["best_score"] = np.asarray(state.best.score).reshape(1)
    fields = {"run": record, "stopped": bool(state.stopped), "best_rounds": int(state.best.rounds)}
    return Snapshot(trim(state.model), arrays, fields)


def unpack(checkpoint: Checkpoint, snapshot: Snapshot, fresh: State) -> State:
    """The saved state, with the capacity of `fresh` and on its devices."""
    model, arrays, fields = snapshot
    ours, room = fresh.model, fresh.model.max_rounds - model.max_rounds
    if model.schema != ours.schema:
        refuse(checkpoint, "the columns of X have other names, types or levels")
    if model.leaves.shape[1:] != ours.leaves.shape[1:] or _levels(model) != _levels(ours):
        refuse(checkpoint, "it went on from another model")
    if room < 0:
        raise ValueError(
            f"The checkpoint in {folder_of(checkpoint)} has {model.max_rounds} rounds, but state has room for "
            f"{ours.max_rounds}. Give init a larger max_rounds."
        )
    model = resized(model, ours.max_rounds, ours.leaves.shape[2], None if ours.levels is None else ours.levels.shape[1])
    rows = {name: arrays.get(name) for name in ("sums", "best_sums", "origin")}
    if fresh.placement is not None:
        rows = to_slots(fresh.placement, rows, 1)
    saved = fresh.replace(
        model=model.replace(schema=ours.schema, head=ours.head),
        status=0,
        stopped=fields["stopped"],
        sums=rows["sums"],
        origin=rows["origin"],
        best=fresh.best.replace(rounds=fields["best_rounds"], score=arrays["best_score"][0], sums=rows["best_sums"]),
    )
    return jax.tree.map(_placed_like, fresh, with_model_checksum(saved))


def _levels(model: Model) -> list[list[int]]:
    """Without their padding, whose width depends on whether `init` was traced."""
    return [] if model.levels is None else [row[row != keys.BEYOND].tolist() for row in np.asarray(model.levels)]


def _placed_like(old: Array, new: Any) -> Array:
    """`new` with the type and the devices of `old`, so that compiled programs take it as they are."""
    if new is old:
        return old
    if isinstance(new, jax.Array) and len(new.sharding.device_set) > 1:
        return new
    values = np.asarray(new, old.dtype)
    if isinstance(old, jax.Array) and old.committed:
        return jax.make_array_from_callback(values.shape, old.sharding, values.__getitem__)
    return jnp.asarray(values)
