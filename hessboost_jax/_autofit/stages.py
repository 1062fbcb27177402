"""The compiled part of `autofit`: a few rounds of a batch of runs, and the score of out-of-fold margins.

Between two stages a run is only its margins, and its trees go to the host. So any runs of one `Config` can share a
batch, a member that stops frees its place, and no buffer has to hold thousands of rounds.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hessboost_jax._boosting.start import cold_start
from hessboost_jax._boosting.state import State
from hessboost_jax._boosting.step import boost
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._model.model import Model
from hessboost_jax._objectives.metrics import resolve_metrics
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._objectives.resolved import with_offset
from hessboost_jax._programs.memory import spare_bytes
from hessboost_jax._programs.program import LARGE, program
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper, on_device
from pallas_kernels.runtime.dispatch import over_members

ROUNDS = 32
"""The rounds of a stage. Members are scored, stopped and dropped only between stages."""


class Job(NamedTuple):
    """One run's next stage.

    Attributes:
        split: int32, the row of `trains` that says which rows it trains on.
        seed: uint32. Each stage has its own, as all number their rounds from 0.
        sums: float32[outputs, rows], the margins so far.
        enabled: False for a job that only fills up a batch.
    """

    split: Any
    seed: Any
    hyper: Hyper
    sums: Any
    enabled: Any


class Stage(NamedTuple):
    """What a job gave. `model` holds the new rounds alone, and `coarseness` is their highest `Info.coarseness`."""

    model: Model
    sums: Any
    status: Any
    coarseness: Any


def _training_rows(data: Dataset, trains: Array) -> Dataset:
    return data.replace(weight=jnp.where(trains, data.row_weights, 0))


@program()
def starts(config: Config, data: Dataset, trains: Array) -> tuple[Model, Array]:
    """For each split, the model of no rounds that its own training rows give, and the status."""

    def start(own: Array) -> tuple[Model, Array]:
        state = cold_start(jnp.uint32(0), config, _training_rows(data, own), 1)
        return state.model, state.status

    return lax.map(start, trains)


@program(most=LARGE)
def run_stage(config: Config, data: Dataset, trains: Array, jobs: Job) -> Stage:
    """A batch of jobs, along a leading axis. Held-out rows have weight 0, so the grower finds their leaves too."""
    objective = resolve_objective(config, data)
    columns = data.bins.layout.packing.by_column(data.words, spare_bytes())

    def run(job: Job) -> Stage:
        rows = _training_rows(data, trains[job.split])

        def add_round(_: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, info = boost(carry[0], rows, job.hyper, objective, job.enabled, columns)
            return state, jnp.maximum(carry[1], info.coarseness)

        empty = cold_start(job.seed, config.replace(boost_from_average=False), data, ROUNDS)
        state, coarseness = lax.fori_loop(0, ROUNDS, add_round, (empty.replace(sums=job.sums), jnp.float32(0)))
        return Stage(state.model, state.sums, state.status, coarseness)

    return over_members(run)(jobs)


@program(static=(4,))
def loss_of(config: Config, data: Dataset, hyper: Hyper, sums: Array, metrics: Any) -> Array:
    """The metric of margins [outputs, rows], negated if higher is better."""
    objective = resolve_objective(config, data)
    scorer = resolve_metrics(metrics, objective, config, data)[0]
    score = scorer.score(with_offset(objective.head, objective.head.by_row(sums), data), data, on_device(hyper)[0])
    return -score if scorer.higher_is_better else score


@program()
def predictions_of(config: Config, data: Dataset, sums: Array) -> Any:
    """The predictions from margins [outputs, rows], with the offset and the link."""
    head = resolve_objective(config, data).head
    return head.apply_link(with_offset(head, head.by_row(sums), data))
