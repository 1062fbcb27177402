"""The state of a run, what a round did, and the check of their statuses."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._boosting.checksums import UNKNOWN, Checksums, of_model
from hessboost_jax._boosting.status import MESSAGES, Fault, describe
from hessboost_jax._model.merge import Lookup
from hessboost_jax._model.model import Model
from hessboost_jax._model.traversal import finish_sums
from hessboost_jax._numerics.pytrees import Replaceable, is_traced, pytree, static
from hessboost_jax._settings.config import Config
from hessboost_jax._sharding.placement import Placement, to_rows

UNWATCHED = np.int32(-1)
_MEMBERS_NAMED = 8


@pytree
class Best(Replaceable):
    """The best round that early stopping has seen.

    Attributes:
        rounds: int32, the model's rounds then; `UNWATCHED` if the last round was made without `patience`.
        score: float32, negated if higher is better.
        sums: `State.sums` then.
    """

    rounds: Array
    score: Array
    sums: Array


@pytree
class State(Replaceable):
    """A run between two rounds. Made by `init`. Its shapes never change, so it can be the carry of a loop.

    `model`, `margin`, `round`, `status`, `stopped` and `config` are public. The other fields may change.

    Attributes:
        model: The trees so far.
        status: int32; 0 unless something went wrong. `check` says what.
        stopped: Whether `patience` has run out.
        sums: float32[outputs, rows], the trees' running sum.
        fingerprint: That of the rows.
        checksums: Of the model and the rows that `sums` stands for.
        first_walkable: int32. Rounds from this one on split only at the edges of the bins, so binned rows can walk
            them. It is 0 unless `init` or `rebind` went on from a model with other bins.
        origin: For DART, `sums` before that round; else None.
        lookup: The bins in the model's terms, or None if the model was begun on them.
        began_from: uint32, a hash of the model of a warm start; or None.
        placement: For a sharded data set, the rows that the columns of `sums` stand for; else None.
    """

    model: Model
    status: Array
    stopped: Array
    sums: Array
    seed: Array
    fingerprint: Array
    checksums: Checksums
    first_walkable: Array
    origin: Array | None
    lookup: Lookup | None
    best: Best
    config: Config = static()
    began_from: Array | None = None
    placement: Placement | None = None

    @property
    def round(self) -> Array:
        """int32, the rounds done: the number of the next."""
        return self.model.num_rounds

    @property
    def margin(self) -> Array:
        """The raw predictions for the training rows, without the offset: [rows] or [rows, outputs]."""
        sums = self.sums if self.placement is None else to_rows(self.placement, self.sums, self.sums.ndim - 1)
        return self.model.head.by_row(finish_sums(self.model, sums, jnp.asarray(self.round)[..., None, None]))

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A pickle without checksums takes that of its model, and those of the first rows that it is given."""
        vars(self).update(fields)
        if "checksums" not in fields:
            checksum = of_model
            for _ in np.shape(self.status):
                checksum = jax.vmap(checksum)  # type: ignore[assignment]
            sample, rows = (jnp.full(np.shape(self.status), UNKNOWN) for _ in range(2))
            vars(self)["checksums"] = Checksums(model=checksum(self.model), sample=sample, rows=rows)

    def __repr__(self) -> str:
        known = isinstance(self.status, np.ndarray | Array) and not is_traced(self.status)
        return f"State(model={self.model!r}, status={np.asarray(self.status).tolist() if known else '?'})"


@pytree
class Info:
    """What one round did.

    Attributes:
        round: int32, the round's number, from 0.
        status: int32, as in the new state. If it is not 0, the round was skipped and the fields below mean nothing.
        learning_rate: The shrinkage: the factor on the new leaves.
        num_leaves: int32[trees].
        grad_grain: float32[trees], the step that gradients were rounded to.
        hess_grain: The same for Hessians.
        coarseness: In "int32" precision, the largest share of a tree's Hessian in rows whose gradient is under one
            grain. Near 1, an outlier hides the other rows from the split search.
        exact: In "exact" precision, whether every histogram equalled the float64 sums; else False.
    """

    round: Array
    status: Array
    learning_rate: Array
    num_leaves: Array
    grad_grain: Array
    hess_grain: Array
    coarseness: Array
    exact: Array


def with_model_checksum(state: State) -> State:
    """`state` with the checksum of its model, for one whose model and sums were put in together."""
    return state.replace(checksums=state.checksums.replace(model=of_model(state.model)))


def refuse_edited_model(state: State) -> None:
    """Raises, on the host, if the model of `state` is not the one that its sums stand for."""
    if int(of_model(state.model)) != int(state.checksums.model):
        raise ValueError(f"Cannot go on: {MESSAGES[Fault.OTHER_MODEL]}.")


def check(state: State | Info | Array | np.ndarray) -> None:
    """Raises a ValueError if a round was skipped, in this state or in any member of a stack of states.

    Args:
        state: A state, outside `jit` and `vmap`. Or an `Info` or an array of statuses, with any leading axes, as a
            `scan` or a `vmap` returns them.

    Examples:
        >>> hb.check(state)
        >>> failed, info = hb.update(state, data, hb.Hyper(), np.full(200, np.inf), 1.0)
        >>> hb.check(failed)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: Training stopped after 0 rounds: a gradient, a Hessian or a margin was not finite...
        >>> hb.check(jnp.stack([state.status, info.status]))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: Training stopped in 1 of 2 statuses:
        first at [1]: a gradient, a Hessian or a margin was not finite...
    """
    given = state.status if isinstance(state, State | Info) else state
    if not isinstance(state, State | Info) and getattr(given, "dtype", None) not in (np.int32, np.int64):
        found = f"an array of {given.dtype}" if hasattr(given, "dtype") else type(given).__name__
        raise TypeError(f"state must be a hessboost_jax.State, an Info or an integer array of statuses; got {found}.")
    if is_traced(given):
        raise TypeError("check reads the status on the host; call it outside jit and vmap, or test state.status != 0.")
    if not isinstance(state, State):
        _check_statuses(np.asarray(given))
        return
    status, rounds = np.asarray(state.status), np.asarray(state.round)
    if status.ndim == 0 and status:
        raise ValueError(f"Training stopped after {rounds} rounds: {describe(int(status))}.")
    if status.any():
        failed = [tuple(index) for index in np.argwhere(status).tolist()]
        lines = [
            f"member {', '.join(map(str, index))}, after {rounds[index]} rounds: {describe(int(status[index]))}."
            for index in failed[:_MEMBERS_NAMED]
        ]
        raise ValueError("\n".join([f"Training stopped in {len(failed)} of {status.size} members:", *lines]))


def _check_statuses(status: np.ndarray) -> None:
    """A status lasts, so along a scan it repeats. Each one is named once, where it first appears."""
    if status.ndim == 0 and status:
        raise ValueError(f"Training stopped: {describe(int(status))}.")
    if status.any():
        firsts = sorted(first for value, first in zip(*np.unique(status, return_index=True), strict=True) if value)
        lines = [
            f"first at {list(map(int, np.unravel_index(first, status.shape)))}: {describe(int(status.flat[first]))}."
            for first in firsts[:_MEMBERS_NAMED]
        ]
        heading = f"Training stopped in {np.count_nonzero(status)} of {status.size} statuses:"
        raise ValueError("\n".join([heading, *lines]))
