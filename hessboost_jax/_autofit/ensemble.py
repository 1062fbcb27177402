"""The model and the report, from a race at any stage."""

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._autofit import selection, stages
from hessboost_jax._autofit.race import Race
from hessboost_jax._autofit.report import AutofitReport, Member
from hessboost_jax._fit.run import Run
from hessboost_jax._model.model import Model
from hessboost_jax._model.resize import resized
from hessboost_jax._numerics import floats
from hessboost_jax._objectives.metrics import Scorer
from hessboost_jax._programs.program import to_device


def ensemble(race: Race, run: Run, fold: np.ndarray, scorer: Scorer, limit: float) -> tuple[Model, AutofitReport]:
    """The best weighted sum of the members, with at most `limit` rounds."""
    entrants, sign = race.entrants, -1 if scorer.higher_is_better else 1
    margins, rounds = [each.held_out for each in entrants], np.array([each.best * stages.ROUNDS for each in entrants])
    weights = selection.select(race.origin, margins, rounds, limit, race.loss)
    mixed = selection.mixture(race.origin, margins, weights)
    predictions = stages.predictions_of(entrants[0].setting.config, run.data, mixed)
    predictions = jax.tree.map(lambda each: np.array(each)[: len(fold)], predictions)
    for each in jax.tree.leaves(predictions):
        each[fold < 0] = np.nan if jnp.issubdtype(each.dtype, jnp.floating) else 0
    members = tuple(
        Member(
            config=each.setting.config,
            hyper=each.setting.at_stage(max(each.best - 1, 0)),
            rounds=int(count),
            score=sign * min(each.losses),
            outcome=each.outcome,
        )
        for each, count in zip(entrants, rounds, strict=True)
    )
    report = AutofitReport(
        members=members,
        weights=weights,
        metric=scorer.name,
        score=sign * race.loss(mixed),
        predictions=predictions,
        fold=fold,
    )
    chosen = ((each.trees[: each.best], weight) for each, weight in zip(entrants, weights, strict=True) if weight)
    model = _joined(race.start, [_scaled(part, weight) for parts, weight in chosen for part in parts])
    return jax.tree.map(to_device, model.replace(schema=(run.unpadded or run).schema)), report


def _scaled(model: Model, weight: np.float32) -> Model:
    def times(values: np.ndarray) -> np.ndarray:
        product = values * weight
        return np.where(np.abs(product) < floats.TINY, np.float32(0), product)

    leaves, rates = np.asarray(model.leaves), np.asarray(model.rates).view(np.float32)
    return model.replace(leaves=times(leaves), rates=times(rates).view(np.int32))


def _joined(start: Model, parts: list[Model]) -> Model:
    """`start` with the rounds of `parts`. They share its bins, so unlike `combine` this needs no compiled program."""
    leaves = max([2, *(int(part.trees.num_leaves.max()) for part in parts)])
    cut = [resized(start, 0, leaves), *(resized(part, part.max_rounds, leaves) for part in parts)]
    trees, values, rates = jax.tree.map(
        lambda *arrays: np.concatenate(arrays), *((each.trees, each.leaves, each.rates) for each in cut)
    )
    return start.replace(trees=trees, leaves=values, rates=rates, num_rounds=np.array(len(rates), np.int32))
