"""The compiled part of cross-validation: a batch of members, whose folds advance together.

Held-out rows have weight 0 in their fold's run. The grower still finds their leaves, so the run's own margins score
them, and no tree is walked again.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._boosting import schedules, validation
from hessboost_jax._boosting.start import init
from hessboost_jax._boosting.state import State
from hessboost_jax._boosting.step import boost
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._fit.folds import Splits
from hessboost_jax._model import traversal
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import floats
from hessboost_jax._numerics.pytrees import select
from hessboost_jax._objectives.metrics import resolve_metrics
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._objectives.resolved import with_offset
from hessboost_jax._programs.program import LARGE, program
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.runtime.metal import set_on_last_axis


class Outcome(NamedTuple):
    """Arrays with a leading axis of members.

    Attributes:
        loss: The best mean score, negated if higher is better; inf if none was finite.
        rounds: The rounds at that score.
        predictions: Out of fold, at that round. Inside the loop they are still sums [outputs, rows].
        curves: [folds, metrics, num_rounds].
        status: int32[folds].
        coarseness: The highest `Info.coarseness`.
        models: [folds], with every round that was run; or None.
    """

    loss: Array
    rounds: Array
    predictions: Array
    curves: Array
    status: Array
    coarseness: Array
    models: Model | None = None


class _Carry(NamedTuple):
    """`states` has a leading axis of runs: the first member's folds, then the second's, and so on."""

    iteration: Array
    states: State
    outcome: Outcome


@program(static=(10, 11, 12, 13), most=LARGE)
def run_batch(
    seed: np.uint32,
    config: Config,
    data: Dataset,
    splits: Splits,
    fold: Array,
    hypers: Hyper,
    enabled: Any,
    tables: dict[str, Any],
    patience: Array | int,
    min_delta: Array | float,
    num_rounds: int,
    metrics: Any,
    sequential: bool,
    keep_models: bool,
) -> Outcome:
    """Runs the members of `hypers` that are `enabled`. With `sequential`, one fold takes its step at a time.

    `fold` is the one that gives each row its prediction.
    """
    objective, members, folds = resolve_objective(config, data), len(enabled), len(splits.trains)
    scorers, numbers = resolve_metrics(metrics, objective, config, data), jnp.arange(folds, dtype=jnp.int32)
    over_runs = functools.partial(over_members, in_turn=sequential)

    def rows_of(number: Array, held_out: bool) -> Dataset:
        return data.replace(
            weight=jnp.where((splits.holds if held_out else splits.trains)[number], data.row_weights, 0)
        )

    def for_each_fold(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.repeat(x, folds, 0), tree)

    def for_each_member(tree: Any) -> Any:
        return jax.tree.map(lambda x: lax.collapse(lax.broadcast(x, (members,)), 0, 2), tree)

    def by_member(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(members, folds, *x.shape[1:]), tree)

    def step(iteration: Array, state: State, number: Array, hyper: Hyper, running: Array) -> tuple[State, Array, Array]:
        now = schedules.at_turn(hyper, tables, iteration)
        state, info = boost(state, rows_of(number, False), now, objective, running)
        scores = validation.scores_of(state, rows_of(number, True), state.sums, now, metrics)
        added = state.round > iteration
        return state, jnp.where(added, jnp.stack(scores), np.float32("nan")), jnp.where(added, info.coarseness, 0)

    def update_best(
        iteration: Array, old: Outcome, sums: Array, status: Array, scores: Array, coarseness: Array
    ) -> Outcome:
        mean = floats.div(portable.sum(scores[:, 0]), folds)
        loss = -mean if scorers[0].higher_is_better else mean
        # Out-of-fold sums: each row's from a run that did not train on it.
        held_out = jnp.take_along_axis(sums, fold[None, None], 0, mode="promise_in_bounds")[0]
        improved = loss < old.loss - min_delta
        best = select(improved, (loss, iteration + 1, held_out), (old.loss, old.rounds, old.predictions))
        curves = set_on_last_axis(old.curves, scores, iteration)
        return Outcome(*best, curves, status, jnp.maximum(old.coarseness, coarseness.max()))

    def running(iteration: Array, outcome: Outcome) -> Array:
        return (
            enabled & (iteration < num_rounds) & (iteration - outcome.rounds < patience) & (outcome.status == 0).all(1)
        )

    def advance(carry: _Carry) -> _Carry:
        iteration, states, outcome = carry
        states, scores, coarseness = over_runs(functools.partial(step, iteration))(
            states, for_each_member(numbers), *for_each_fold((hypers, running(iteration, outcome)))
        )
        news = by_member((states.sums, states.status, scores, coarseness))
        return _Carry(iteration + 1, states, jax.vmap(functools.partial(update_best, iteration))(outcome, *news))

    states = over_runs(lambda number: init(jax.random.key(seed), config, rows_of(number, False), num_rounds))(numbers)
    outcome = Outcome(
        loss=jnp.full(members, np.inf, jnp.float32),
        rounds=jnp.zeros(members, jnp.int32),
        predictions=jnp.zeros((members, *states.sums.shape[1:]), jnp.float32),
        curves=jnp.full((members, folds, len(scorers), num_rounds), np.nan, jnp.float32),
        status=lax.broadcast(states.status, (members,)),
        coarseness=jnp.zeros(members, jnp.float32),
    )
    carry = _Carry(jnp.int32(0), for_each_member(states), outcome)
    carry = lax.while_loop(lambda carry: running(carry.iteration, carry.outcome).any(), advance, carry)
    outcome = carry.outcome._replace(models=by_member(carry.states.model) if keep_models else None)

    def finish(sums: Array, rounds: Array) -> Array:
        by_fold = traversal.finish_sums(states.model, jnp.broadcast_to(sums, states.sums.shape), rounds)
        margin = jnp.take_along_axis(by_fold, fold[None, None], 0, mode="promise_in_bounds")[0]
        return objective.head.apply_link(with_offset(objective.head, objective.head.by_row(margin), data))

    return outcome._replace(predictions=jax.vmap(finish)(outcome.predictions, outcome.rounds))
