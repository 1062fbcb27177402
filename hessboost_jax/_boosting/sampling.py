"""Which rows take part in a round: bagging and GOSS."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._boosting.state import State
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import collectives, floats, hashing, keys
from hessboost_jax._numerics.hashing import Stream
from hessboost_jax._numerics.selection import select_keys
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._sharding.part import query_ids


def round_seed(state: State, stream: Stream, number: Array | None = None) -> Array:
    """The seed of one stream of draws in this round, or in round `number`."""
    return hashing.draw(hashing.draw(state.seed, stream), state.round if number is None else number)


def sample_rows(state: State, data: Dataset, hyper: Hyper, grad: Array, hess: Array) -> tuple[Array, Array | None]:
    """bool[rows], the rows that take part; and with GOSS the factor on each one's weight."""
    counted = data.row_weights > 0
    if state.config.sampling == "goss":
        return _goss(state, data, hyper, counted, portable.sum(jnp.abs(floats.mul(grad, hess)), 0))
    ids = query_ids(data) if state.config.sampling == "query" and data.queries is not None else data.row_ids
    # A bag lasts for `subsample_freq` rounds because they share a seed, so none is stored.
    seed = round_seed(state, Stream.ROWS, lax.div(state.round, jnp.maximum(hyper.subsample_freq, 1)))
    return counted & (hashing.uniform(hashing.draw(seed, ids)) < hyper.subsample), None


def _goss(state: State, data: Dataset, hyper: Hyper, counted: Array, size: Array) -> tuple[Array, Array]:
    """Keeps the largest rows and a draw of the rest. As in LightGBM, the first 1 / learning_rate rounds keep all."""
    # Keys order as floats do, so the complement puts the largest first. NaN is kept, so that the round reports it.
    rank = ~keys.to_keys(jnp.where(size == size, size, np.float32("inf")))
    count = collectives.psum(counted.sum(dtype=jnp.int32), data.axis)
    wanted = jnp.maximum(floats.mul(count, hyper.top_rate).astype(jnp.int32), 1)
    last = select_keys(rank, counted.astype(jnp.int32), jnp.zeros_like(rank), 1, wanted[None], data.axis)[0][0]
    kept = (rank <= last) | (floats.as_float(state.round) < jnp.floor(floats.div(1, hyper.learning_rate)))
    chance = jnp.minimum(floats.div(hyper.other_rate, np.float32(1) - hyper.top_rate), 1)
    drawn = hashing.uniform(hashing.draw(round_seed(state, Stream.ROWS), data.row_ids)) < chance
    return counted & (kept | drawn), jnp.where(kept, 1, floats.div(1, chance))
