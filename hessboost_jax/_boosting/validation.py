"""Validation sets: their checks, their running sums and their scores."""

import dataclasses
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._boosting import binned
from hessboost_jax._boosting.data_parallel import Role, SumsOf, per_shard
from hessboost_jax._boosting.modes import mode_of
from hessboost_jax._boosting.start import check_data
from hessboost_jax._boosting.state import State
from hessboost_jax._boosting.status import MESSAGES, Fault, data_faults, flag
from hessboost_jax._boosting.step import objective_for, objective_of
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._model import traversal
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._objectives.metrics import Scorer, resolve_metrics
from hessboost_jax._objectives.resolved import ResolvedObjective, check_offset, with_offset
from hessboost_jax._programs.program import program
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper, on_device
from hessboost_jax._sharding.part import Part
from hessboost_jax._sharding.sharded import check_same_mesh, checkable, stored

_LEAST_STACKED = 3


class Start(NamedTuple):
    """What the checks of validation sets read of a run.

    Attributes:
        warm: Whether it went on from a model.
        needs_margin: Whether that model is known to have rounds that binned rows cannot walk.
    """

    config: Config
    head: OutputSpec
    warm: bool
    needs_margin: bool = False

    @classmethod
    def of(cls, state: State) -> "Start":
        needs_margin = not is_traced(state.first_walkable) and int(state.first_walkable) > 0
        return cls(state.config, state.model.head, state.lookup is not None, needs_margin)


def check_valid(start: Start, data: Dataset, valid: Any, metrics: Any, patience: Any) -> dict[str, Dataset]:
    """`valid` as a dict, once its sets suit the run."""
    if valid is not None and not isinstance(valid, Mapping):
        raise TypeError(f"valid must map names to data sets, as in {{'valid': data}}; got {type(valid).__name__}.")
    for name, value in (("metrics", metrics), ("patience", patience)):
        if value is not None and not valid:
            raise ValueError(f"{name} needs a data set in valid. The training set can be one: valid={{'train': data}}.")
    if patience is not None:
        mode_of(start.config).check_supports("patience")
    sets = dict(valid or {})
    if (
        patience is not None
        and type(valid) is dict
        and len(sets) > 1
        and list(sets) == sorted(sets)
        and is_traced(sets)
    ):
        warnings.warn(
            f"Early stopping follows the first of {list(sets)} that is not the training set, but JAX sorts a dict that "
            "is passed to a transformed function. Use a collections.OrderedDict to keep your order.",
            stacklevel=4,
        )
    for name, rows in sets.items():
        try:
            _check_set(start, data, rows, metrics)
        except (TypeError, ValueError) as error:
            raise type(error)(f"valid[{name!r}]: {error}") from None
    return sets


def _check_set(start: Start, data: Dataset, rows: Dataset, metrics: Any) -> None:
    check_data("it", rows)
    check_same_mesh(data, rows)
    data, rows = stored(data), checkable(rows)
    ours, theirs = data.bins, rows.bins
    if ours.schema.num_features != theirs.schema.num_features:
        raise ValueError(f"it has {theirs.schema.num_features} features, but training has {ours.schema.num_features}.")
    alike = (ours.schema, ours.layout) == (theirs.schema, theirs.layout)
    if not alike or not (is_traced(ours, theirs) or jax.tree.all(jax.tree.map(np.array_equal, ours, theirs))):
        raise ValueError("it has other columns or bins than the training set; make it with dataset(data.bins, X, y).")
    if data.offset is not None and rows.offset is None:
        raise ValueError("it has no offset, but the training set has one. If that is meant, give it zeros.")
    if rows.margin is not None and not start.warm:
        raise ValueError("it has a margin, but init was given no model. For a fixed start, use offset.")
    if rows.margin is None and start.needs_margin:
        raise ValueError(f"{MESSAGES[Fault.NO_MARGIN]}.")
    check_offset(start.head, rows)
    scorers_for(metrics, objective_for(start.config, start.head, rows), start.config, rows)


def scorers_for(metrics: Any, objective: ResolvedObjective, config: Config, rows: Dataset) -> tuple[Scorer, ...]:
    """`resolve_metrics`, or none for `()`, which `fit` gives if it computes all its metrics on the host."""
    return () if metrics == () else resolve_metrics(metrics, objective, config, rows)


def set_faults(state: State, data: Dataset, rows: Dataset) -> Array:
    """The same checks on the device. A finite label that does not suit a metric makes its scores NaN."""
    differ = jax.tree.reduce(jnp.logical_or, jax.tree.map(lambda a, b: (a != b).any(), data.bins, rows.bins))
    faults = flag(Fault.OTHER_BINS, differ) | data_faults(
        dataclasses.replace(objective_of(state, rows), labels=None), rows
    )
    return faults | flag(Fault.NO_MARGIN, (state.first_walkable > 0) & (rows.margin is None))


@program()
@per_shard(SumsOf("data"), state=Role.STATE_WITHOUT_ROWS)
def sums_of(state: State, data: Dataset) -> Array:
    """What `State.sums` would be for these rows."""
    return binned.walk(state.model, data, state.lookup, state.first_walkable, state.config.backend)[1]


def updated_sums(state: State, rows: Dataset, sums: Array, added: Array) -> Array:
    """A set's sums after a step, which `added` a round or not."""
    if mode_of(state.config).rescales:
        return sums_of(state, rows)
    return binned.add_last(state.model, rows, state.lookup, sums, added, state.config.backend)


def scores_of(state: State, rows: Dataset, sums: Array, hyper: Hyper, metrics: Any) -> list[Array]:
    """The metrics of a set whose running sums are `sums`."""
    margin, hyper = _margin(state, rows, sums), on_device(hyper)[0]
    scorers = scorers_for(metrics, objective_of(state, rows), state.config, rows)
    return [scorer.score(margin, rows, hyper) for scorer in scorers]


@program()
def predictions_of(state: State, rows: Dataset, sums: Array) -> tuple[Array, Any]:
    """The margins and the predictions of a set whose running sums are `sums`. Both include the offset."""
    margin = _margin(state, rows, sums)
    return margin, objective_of(state, rows).head.apply_link(margin)


def _margin(state: State, rows: Dataset, sums: Array) -> Array:
    head = objective_of(state, rows).head
    return with_offset(head, head.by_row(traversal.finish_sums(state.model, sums, state.round)), rows)


class Stacks:
    """Validation sets, with those of one shape stacked, so that the code for them is traced and compiled once."""

    def __init__(self, sets: tuple[Dataset, ...]) -> None:
        alike: dict[Any, list[int]] = {}
        for number, rows in enumerate(sets):
            leaves, structure = jax.tree.flatten(rows)
            kind = number if isinstance(rows, Part) else (structure, *((x.shape, x.dtype) for x in leaves))
            alike.setdefault(kind, []).append(number)
        self._sets = sets
        self._stacks = [(each, _stack(sets, each)) for each in alike.values() if len(each) >= _LEAST_STACKED]

    def map(self, function: Callable[..., Any], *others: Sequence[Any]) -> tuple[Any, ...]:
        """`function(set, *its entry in each of others)` for each set."""
        results: dict[int, Any] = {}
        for numbers, stack in self._stacks:
            stacked = lax.map(lambda each: function(*each), (stack, *(_stack(each, numbers) for each in others)))
            results |= {number: jax.tree.map(operator.itemgetter(i), stacked) for i, number in enumerate(numbers)}
        every = enumerate(zip(self._sets, *others, strict=True))
        return tuple(results[number] if number in results else function(*own) for number, own in every)


def _stack(trees: Sequence[Any], numbers: list[int]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *(trees[number] for number in numbers))
