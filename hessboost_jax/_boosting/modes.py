"""What `Config.boosting` means. Each mode is a class here, and the rest of training asks `mode_of(config)`.

A round takes gradients at `margins_for_gradients`, grows trees, multiplies their leaves by `shrinkage`, adds
them to the model and to the running sums, and ends with `normalise`.
"""

from collections.abc import Mapping
from typing import ClassVar, Literal

import jax.numpy as jnp
from jax import Array

from hessboost_jax._boosting import binned
from hessboost_jax._boosting.sampling import round_seed
from hessboost_jax._boosting.state import State
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._model.model import Model
from hessboost_jax._model.traversal import rounds_between
from hessboost_jax._numerics import floats, hashing
from hessboost_jax._numerics.hashing import Stream
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper

Use = Literal["patience", "refit", "update", "grow"]


class Gbdt:
    """Gradient boosting: each round fits the gradients at the sum of all earlier ones. The other modes depart from it.

    Attributes:
        averaged: Whether the model is the mean of its rounds, and not their sum.
        rescales: Whether a round changes the leaves of earlier ones, so that running sums must be taken again.
        refusals: The error for each use that the mode cannot go with.
    """

    averaged: ClassVar[bool] = False
    rescales: ClassVar[bool] = False
    refusals: ClassVar[Mapping[Use, str]] = {}

    def check_supports(self, use: Use) -> None:
        """Raises if the mode cannot go with `use`."""
        if use in self.refusals:
            raise ValueError(self.refusals[use])

    def margins_for_gradients(
        self, state: State, data: Dataset, hyper: Hyper, enabled: Array
    ) -> tuple[Array, Array | None]:
        """The margins [outputs, rows] to take gradients at; and bool[max_rounds], any rounds dropped from them."""
        return state.sums, None

    def learning_rate(self, hyper: Hyper) -> Array:
        """The share of a leaf's step that the margins take."""
        return hyper.learning_rate

    def shrinkage(self, hyper: Hyper, dropped: Array | None) -> Array:
        """The factor on the new leaves."""
        return self.learning_rate(hyper)

    def normalise(self, state: State, data: Dataset, dropped: Array | None, added: Array) -> State:
        """`state` at the end of a round, whose trees were `added` to it or not."""
        return state


class RandomForest(Gbdt):
    """Every round fits the gradients at the starting margin, with no shrinkage."""

    averaged = True

    def margins_for_gradients(self, state: State, data: Dataset, hyper: Hyper, enabled: Array) -> tuple[Array, None]:
        return jnp.broadcast_to(floats.from_bits(state.model.base)[:, None], state.sums.shape), None

    def learning_rate(self, hyper: Hyper) -> Array:
        return jnp.float32(1)


class Dart(Gbdt):
    """Each round drops k earlier ones at random. Then the new one gets 1 / (k + 1), and the dropped k / (k + 1).

    `learning_rate` leaves that division out. The dropped trees come back with the other k parts, so a step that the
    log link stopped only after the division would overshoot together with them.
    """

    rescales = True
    refusals: ClassVar[Mapping[Use, str]] = {
        "patience": "patience cannot go with boosting='dart', which rescales the trees of the best round later.",
        "refit": (
            "refit cannot go with boosting='dart', as a model does not record which trees each round dropped. With "
            "boosting='gbdt' it fits the same splits by plain boosting."
        ),
        "update": (
            "update cannot go with boosting='dart', which takes gradients after dropping trees. Use train_step with "
            "Config(objective=Objective(gradients=...))."
        ),
        "grow": (
            "grow and append cannot go with boosting='dart', whose round also rescales the trees that it dropped. Use "
            "train_step."
        ),
    }

    def margins_for_gradients(self, state: State, data: Dataset, hyper: Hyper, enabled: Array) -> tuple[Array, Array]:
        dropped = _drop_rounds(state, hyper) & enabled
        # Adding to the negated sums subtracts the dropped rounds.
        return -binned.add_marked(state.model, data, state.lookup, -state.sums, dropped, state.config.backend), dropped

    def shrinkage(self, hyper: Hyper, dropped: Array | None) -> Array:
        assert dropped is not None
        return floats.div(self.learning_rate(hyper), dropped.sum(dtype=jnp.int32) + 1)

    def normalise(self, state: State, data: Dataset, dropped: Array | None, added: Array) -> State:
        assert dropped is not None and state.origin is not None
        dropped &= added
        count = dropped.sum(dtype=jnp.int32)
        model = _rescaled(state.model, jnp.where(dropped, floats.div(count, count + 1), 1))
        # The sums are taken again in the order of the rounds, so that they keep the bits of `predict`.
        rounds = rounds_between(model, state.first_walkable, model.max_rounds) & (count > 0)
        start = jnp.where(count > 0, state.origin, state.sums)
        sums = binned.add_marked(model, data, state.lookup, start, rounds, state.config.backend)
        return state.replace(model=model, sums=sums)


def _drop_rounds(state: State, hyper: Hyper) -> Array:
    """bool[max_rounds]: the rounds that DART leaves out of this round's margins. All have the same chance."""
    model, seed = state.model, round_seed(state, Stream.DROP)
    candidates = rounds_between(model, state.first_walkable, model.max_rounds)
    limit = jnp.where(hyper.max_drop > 0, hyper.max_drop, model.max_rounds)
    chance = jnp.minimum(hyper.drop_rate, floats.div(limit, jnp.maximum(state.round - state.first_walkable, 1)))
    draws = hashing.uniform(hashing.draw(seed, jnp.arange(model.max_rounds + 1, dtype=jnp.int32)))
    dropped = candidates & (draws[1:] < chance) & (draws[0] >= hyper.skip_drop)
    return dropped & (jnp.cumsum(dropped, dtype=jnp.int32) <= limit)


def _rescaled(model: Model, factor: Array) -> Model:
    """`model` with each round's leaves, and its recorded shrinkage, multiplied by that round's `factor`."""
    return model.replace(
        leaves=floats.mul(model.leaves, factor[:, None, None, None]),
        rates=floats.to_bits(floats.mul(floats.from_bits(model.rates), factor)),
    )


_MODES = {"gbdt": Gbdt(), "rf": RandomForest(), "dart": Dart()}


def mode_of(config: Config) -> Gbdt:
    """The boosting mode of these settings."""
    return _MODES[config.boosting]
