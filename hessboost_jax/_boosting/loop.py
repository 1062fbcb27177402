"""Many rounds as one compiled loop."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._boosting import early_stopping, schedules, validation
from hessboost_jax._boosting.data_parallel import Role, SumsOf, per_shard, placed
from hessboost_jax._boosting.early_stopping import check_min_delta, check_patience
from hessboost_jax._boosting.schedules import Schedules
from hessboost_jax._boosting.start import MAX_ROUNDS
from hessboost_jax._boosting.state import State
from hessboost_jax._boosting.step import (
    boost,
    check_data_on_device,
    check_step,
    objective_of,
    record_status,
    track_model,
)
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.metrics import Metric, normalise_metrics
from hessboost_jax._programs.memory import spare_bytes
from hessboost_jax._programs.program import LARGE, program
from hessboost_jax._settings import checks
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._sharding.sharded import processes_of
from pallas_kernels.runtime.metal import metal_safe

OneMetric: TypeAlias = str | Metric | Callable[..., Any]


class Progress(NamedTuple):
    """The loop's carry.

    Attributes:
        sums: Each validation set's, as `State.sums`.
        scores: For each set, each metric's float32[iterations].
        coarseness: The highest `Info.coarseness` so far.
    """

    state: State
    sums: tuple[Array, ...]
    scores: tuple[dict[str, Array], ...]
    coarseness: Array


def train(
    state: State,
    data: Dataset,
    hyper: Hyper,
    num_rounds: int,
    *,
    valid: Mapping[str, Dataset] | None = None,
    metrics: OneMetric | Sequence[OneMetric] | None = None,
    patience: int | np.integer | np.ndarray | Array | None = None,
    min_delta: float = 0.0,
    schedule: Schedules | None = None,
) -> tuple[State, dict[str, dict[str, Array]]]:
    """Adds `num_rounds` rounds in one compiled loop. Several calls give what one longer call gives.

    Args:
        state: From `init`, with room for the rounds.
        data: The training rows.
        hyper: The traced settings.
        num_rounds: Static.
        valid: Data sets by name, made with the bins of `data`. They are scored after each round.
        metrics: A name, a function or a `Metric`, or a list of them. By default, the objective's own.
        patience: Stop once the first metric has not improved for this many rounds, on the first set that is not the
            training set, if there is one. The model and the margin then go back to the best round, and
            `state.stopped` is set. It may be traced.
        min_delta: A round improves only if it beats the best one's score by more than this.
        schedule: `{field of Hyper: function of the round}`, such as optax's schedules; or one function, for the
            learning rate. Rounds are counted from the start of the model.

    Returns:
        The state, and `history[name][metric]`: float32[num_rounds], with NaN after a stop.

    Examples:
        >>> state, history = hb.train(state, data, hb.Hyper(), 5, valid={"train": data}, metrics="rmse")
        >>> curve = history["train"]["rmse"]
        >>> int(state.round), curve.shape, bool(curve[-1] < curve[0])
        (5, (5,), True)
    """
    processes = processes_of("train", data)
    with processes.checking():
        check_step(state, data, hyper)
        num_rounds = checks.whole("num_rounds", num_rounds, 0, MAX_ROUNDS)
        done = 0 if is_traced(state.round) else int(state.round)
        if patience is None and done + num_rounds > state.model.max_rounds:
            raise ValueError(
                f"num_rounds={num_rounds} does not fit in the tree buffer, which has room for "
                f"{state.model.max_rounds - done} more. Give init a larger max_rounds; init(model=...) keeps the "
                "trees so far."
            )
        metrics, patience = normalise_metrics(metrics), check_patience(patience)
        min_delta = check_min_delta(min_delta, patience)
        sets = validation.check_valid(validation.Start.of(state), data, valid, metrics, patience)
        tables = schedules.tabulate(schedules.check_schedule(schedule), state.round, max(num_rounds, 1))
    processes.agree(
        config=state.config,
        hyper=hyper,
        num_rounds=num_rounds,
        valid=[(name, rows.num_rows) for name, rows in sets.items()],
        metrics=metrics,
        patience=patience,
        min_delta=min_delta,
        schedule=tables,
    )
    state = placed(state, data)
    rows = tuple(sets.values())
    end = run(state, data, hyper, rows, None, tables, patience, None, num_rounds, metrics, None, min_delta)
    return end.state, dict(zip(sets, end.scores, strict=True))


@jax.custom_batching.custom_vmap
def _in_any_member(flag: Array) -> Array:
    """One answer for a whole sweep. With one for each member, `vmap` would select over the whole carry each time."""
    return flag


@_in_any_member.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_member(flags.any()), False


@program(static=(8, 9), most=LARGE)
@per_shard(
    Progress(Role.STATE, SumsOf("sets"), Role.REPLICATED, Role.REPLICATED),  # type: ignore[arg-type]
    sets=Role.DATASETS,
    sums=SumsOf("sets"),
    **dict.fromkeys(("hyper", "tables", "patience", "limit"), Role.SETTING),
    **dict.fromkeys(("turns", "metrics"), Role.STATIC),
)
def run(
    state: State,
    data: Dataset,
    hyper: Hyper,
    sets: tuple[Dataset, ...],
    sums: tuple[Array, ...] | None,
    tables: dict[str, Any],
    patience: Any,
    limit: Array | int | None,
    turns: int,
    metrics: Any,
    watched: Array | int | None = None,
    min_delta: Array | float = 0.0,
) -> Progress:
    """`turns` boosting iterations, or only `limit` of them. `limit` is traced, so a new one compiles nothing.

    `sums` are the validation sets', and `watched` is the number of the set that `patience` follows, if they are known.
    """
    objective = objective_of(state, data)
    # Only fit gives a limit. It makes many short calls, on rows that no caller can reach.
    state = check_data_on_device(state, data, objective, every_row=limit is None)
    stacks = validation.Stacks(sets)
    for faults in stacks.map(functools.partial(validation.set_faults, state, data)):
        state = record_status(state, faults)
    scorers = [validation.scorers_for(metrics, objective, state.config, rows) for rows in sets]
    if patience is not None:
        state = early_stopping.begin(state)
        watched = early_stopping.watched_set(data, sets) if watched is None else watched

    columns = data.bins.layout.packing.by_column(data.words, spare_bytes())
    record = functools.partial(metal_safe, lambda curve, at, score: curve.at[at].set(score))

    def iteration(number: Array, progress: Progress) -> Progress:
        before, now = progress.state, schedules.at_turn(hyper, tables, number)
        state, info = boost(before, data, now, objective, patience is None or ~before.stopped, columns)
        added = state.round > before.round

        def validate(rows: Dataset, sums: Array) -> tuple[Array, list[Array]]:
            sums = validation.updated_sums(state, rows, sums, added)
            return sums, [jnp.where(added, x, jnp.nan) for x in validation.scores_of(state, rows, sums, now, metrics)]

        results = stacks.map(validate, progress.sums)
        sums = tuple(own for own, _ in results)
        scores = tuple(
            {scorer.name: record(curves[scorer.name], number, x) for scorer, x in zip(each, values, strict=True)}
            for curves, each, (_, values) in zip(progress.scores, scorers, results, strict=True)
        )
        if patience is not None:
            loss = jnp.float32("nan")
            for place, (_, values) in enumerate(results):
                signed = -values[0] if scorers[place][0].higher_is_better else values[0]
                loss = jnp.where(watched == place, signed, loss)
            state = early_stopping.update_best(state, before.best, loss, patience, min_delta)
        return Progress(state, sums, scores, jnp.maximum(progress.coarseness, jnp.where(added, info.coarseness, 0)))

    def continues(carry: tuple[Array, Progress]) -> Array:
        number, state = carry[0], carry[1].state
        running = (state.status == 0) & (patience is None or ~state.stopped)
        return (number < (turns if limit is None else limit)) & _in_any_member(running)

    progress = Progress(
        state,
        stacks.map(functools.partial(validation.sums_of, state)) if sums is None else sums,
        tuple({scorer.name: jnp.full(turns, jnp.nan, jnp.float32) for scorer in each} for each in scorers),
        jnp.float32(0),
    )
    if turns == 0:
        return progress
    if patience is None and limit is None:
        progress = lax.fori_loop(np.int32(0), np.int32(turns), iteration, progress)
    else:
        progress = lax.while_loop(continues, lambda carry: (carry[0] + 1, iteration(*carry)), (jnp.int32(0), progress))[
            1
        ]
    end = progress.state if patience is None else early_stopping.restore_best(progress.state, progress.state.stopped)
    return progress._replace(state=track_model(state, end))
