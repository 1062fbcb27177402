"""The members of a portfolio train side by side, a stage at a time, until each has stopped or been dropped.

Every decision rests on losses that have the same bits everywhere, and is taken once all members have finished the
stage. So neither the device nor the size of a batch can change it.
"""

import operator
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from hessboost_jax._autofit import stages
from hessboost_jax._autofit.portfolio import Setting
from hessboost_jax._autofit.stages import Job, Stage
from hessboost_jax._boosting.status import describe
from hessboost_jax._data.row_arrays import host_weights
from hessboost_jax._fit.folds import Splits
from hessboost_jax._fit.room import runs_that_fit
from hessboost_jax._fit.run import Run
from hessboost_jax._model.model import Model
from hessboost_jax._model.resize import with_length
from hessboost_jax._numerics import hashing
from hessboost_jax._programs.threads import in_threads
from hessboost_jax._settings.config import Config
from pallas_kernels.runtime import cores

MOST_STAGES = 40
_GRACE = 4
"""No member is dropped before so many stages."""
Outcome = Literal["running", "stopped", "dropped", "limit", "failed"]


class Entrant(NamedTuple):
    """A setting's runs: one for each fold, and a last one on all rows, whose trees go into the model.

    Attributes:
        sums: float32[runs, outputs, rows], each run's margins; None once it has ended.
        losses: The out-of-fold loss after 0, 1, 2... stages; inf where it was not finite.
        held_out: float32[outputs, rows], the out-of-fold margins at the best stage.
        trees: The last run's rounds, as a model for each stage.
        failure: Why it failed, if it did.
    """

    setting: Setting
    sums: np.ndarray | None
    losses: tuple[float, ...]
    held_out: np.ndarray
    trees: tuple[Model, ...] = ()
    outcome: Outcome = "running"
    failure: str = ""
    coarseness: float = 0.0

    @property
    def best(self) -> int:
        """The stages up to the lowest loss."""
        return self.losses.index(min(self.losses))

    def ended(self, outcome: Outcome) -> "Entrant":
        return self._replace(outcome=outcome, sums=None, trees=self.trees[: self.best])


def verdict(losses: tuple[float, ...], leader: float, most: int, may_be_flat: bool = False) -> Outcome:
    """What becomes of a member with these losses by stage, when the lowest of any member is `leader`.

    A metric that `may_be_flat`, such as the error rate, stays at its start until some margin crosses a threshold. So
    until a member improves on its start, the stages that tie with it do not count.
    """
    done, lowest = len(losses) - 1, min(losses)
    best = losses.index(lowest)
    ties = losses.count(lowest) - 1 if may_be_flat and best == 0 and np.isfinite(lowest) else 0
    if done - best - ties >= max(2, best // 4):
        return "stopped"
    # It is hopeless if three times what it gained in the last quarter of its stages would not take it to the leader.
    if done >= _GRACE and lowest - 3 * (min(losses[: -(done // 4)]) - lowest) > leader:
        return "dropped"
    return "limit" if done == most else "running"


class Race:
    """The rows, their folds and the entrants. An entrant is replaced whole, so Ctrl-C always finds a sound one.

    Attributes:
        start: The model of no rounds, from all rows.
        origin: float32[outputs, rows], the out-of-fold margins before any round.
    """

    def __init__(self, run: Run, splits: Splits, settings: list[Setting], batch_size: int | None) -> None:
        self._run, self._config, data = run, settings[0].config, run.data
        trains, holds = (with_length(each, data.num_rows, 1) for each in splits)
        self._trains = jax.device_put(np.concatenate([trains, np.ones_like(trains[:1])]))
        self._holds, self._times_held = holds, np.maximum(holds.sum(0), 1).astype(np.float32)
        self._scored = data.replace(weight=host_weights(data.weight, data.num_rows) * holds.any(0))
        models, status = jax.device_get(stages.starts(self._config, data, self._trains))
        if status.any():
            fold = int(np.argmax(status != 0))
            raise ValueError(f"Fold {fold} cannot be trained: {describe(int(status[fold]))}. Use other folds.")
        self.start: Model = jax.tree.map(operator.itemgetter(-1), models)
        sums = np.broadcast_to(models.base.view(np.float32)[..., None], (*models.base.shape, data.num_rows))
        self.origin = self._out_of_fold(sums)
        first = (self.loss(self.origin),)
        self.entrants = [Entrant(setting, sums, first, self.origin) for setting in settings]
        configs = [setting.config for setting in settings]
        self._sizes = {each: self._batch_size(each, configs.count(each), batch_size) for each in configs}
        # On the CPU much of a small batch's work is on one core, so a second batch keeps the others busy.
        self._threads = cores.up_to(2) if self._trains.device.platform == "cpu" and batch_size is None else 1

    def loss(self, margins: np.ndarray) -> float:
        """The metric of out-of-fold margins, negated if higher is better; inf if it is not finite."""
        loss = float(stages.loss_of(self._config, self._scored, self._run.hyper, margins, self._run.metrics))
        return loss if np.isfinite(loss) else np.inf

    def run(self, most: int) -> Iterator[None]:
        """Runs up to `most` stages, and yields after each batch."""
        # The programs compile side by side.
        for config, _, jobs in self._batches(list(range(len(self.entrants))), 0):
            stages.run_stage.start(config, self._run.data, self._trains, jobs)
        for stage in range(most):
            running = [number for number, each in enumerate(self.entrants) if each.outcome == "running"]
            if not running:
                return
            yield from self._advance(running, stage)
            leader = min(min(each.losses) for each in self.entrants)
            # An objective's own metric ties only where nothing is learnt, and waiting would take every stage.
            may_be_flat = self._run.metrics is not None
            for number in running:
                entrant = self.entrants[number]
                outcome = "failed" if entrant.failure else verdict(entrant.losses, leader, most, may_be_flat)
                if outcome != "running":
                    self.entrants[number] = entrant.ended(outcome)

    def _out_of_fold(self, sums: np.ndarray) -> np.ndarray:
        """Each row's mean margins in the folds that hold it out, added in their order; 0 if there is none."""
        total = np.zeros(sums.shape[1:], np.float32)
        for own, held in zip(sums[:-1], self._holds, strict=True):
            total += np.where(held, own, np.float32(0))
        return total / self._times_held

    def _batch_size(self, config: Config, members: int, most: int | None) -> int:
        """Runs in a batch. All of a config's batches have this size, so that they share a program."""
        runs = len(self._trains)
        most = most or runs_that_fit(config, self._run.data, len(self.origin), stages.ROUNDS, runs)
        batches = -(-members * runs // most)
        return -(-members * runs // batches)

    def _jobs(self, member: int, stage: int) -> list[Job]:
        entrant = self.entrants[member]
        assert entrant.sums is not None
        seed = hashing.draw(
            hashing.draw(hashing.draw(np.uint32(self._run.seed), hashing.Stream.AUTOFIT), member), stage
        )
        hyper = jax.tree.map(_as_array, entrant.setting.at_stage(stage))
        return [Job(np.int32(run), hashing.draw(seed, run), hyper, sums, True) for run, sums in enumerate(entrant.sums)]

    def _batches(self, members: list[int], stage: int) -> Iterator[tuple[Config, list[int], Job]]:
        """Each with the member of each of its jobs. A batch may hold several members, or a part of one."""
        for config, size in self._sizes.items():
            own = (member for member in members if self.entrants[member].setting.config == config)
            jobs = [(member, job) for member in own for job in self._jobs(member, stage)]
            for first in range(0, len(jobs), size):
                owners, batch = map(list, zip(*jobs[first : first + size], strict=True))
                batch += [batch[0]._replace(enabled=False)] * (size - len(batch))
                yield config, owners, jax.tree.map(lambda *values: np.stack(values), *batch)

    def _advance(self, members: list[int], stage: int) -> Iterator[None]:
        """One stage of these members."""

        def run(batch: tuple[Config, list[int], Job]) -> tuple[list[int], Stage]:
            config, owners, jobs = batch
            return owners, jax.device_get(stages.run_stage(config, self._run.data, self._trains, jobs))

        results: dict[int, list[tuple[Stage, int]]] = {member: [] for member in members}
        for owners, batch in in_threads(run, self._batches(members, stage), self._threads):
            for place, member in enumerate(owners):
                results[member].append((batch, place))
                if len(results[member]) == len(self._trains):
                    self.entrants[member] = self._after(self.entrants[member], results.pop(member))
            yield

    def _after(self, entrant: Entrant, results: list[tuple[Stage, int]]) -> Entrant:
        """`results` has each run's batch, and its place there. A member that fails keeps its earlier stages."""
        if status := next((int(batch.status[place]) for batch, place in results if batch.status[place]), 0):
            return entrant._replace(failure=describe(status))
        sums = np.stack([batch.sums[place] for batch, place in results])
        held_out, (last, place) = self._out_of_fold(sums), results[-1]
        loss = self.loss(held_out)
        return entrant._replace(
            sums=sums,
            losses=(*entrant.losses, loss),
            held_out=held_out if loss < min(entrant.losses) else entrant.held_out,
            # A view would keep the whole batch in memory.
            trees=(*entrant.trees, jax.tree.map(lambda array: array[place].copy(), last.model)),
            coarseness=max(entrant.coarseness, float(last.coarseness[place])),
        )


def _as_array(value: Any) -> np.ndarray:
    return np.asarray(value, np.float32 if isinstance(value, float) else None)
