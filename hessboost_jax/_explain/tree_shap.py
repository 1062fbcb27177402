"""TreeSHAP for one block of trees and one block of rows.

A Shapley value is the integral over t, from 0 to 1, of a feature's mean effect when each other feature is known with
chance t (Owen's multilinear extension). At a given t a row takes the left side of a split with chance

    share + pull * known,    known = t / (t + (1 - t) * passed).

`known` is the chance that the split's feature is known, given that the row got past the ancestors on that feature.
`pull` is 1 - share if the row's value goes left and -share if it goes right; it is 0 if the value went the other way
at such an ancestor, as the feature is then surely unknown. The split adds to its feature

    (chance of reaching the split) * pull * d known / dt * (left mean - right mean).

One pass down the trees gives the chances and one pass up gives the means, so the work is linear in the splits at any
depth. Both only mix numbers with weights from 0 to 1, which is why float32 is enough.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._explain import quadrature
from hessboost_jax._explain.splits import UNUSED, Splits
from hessboost_jax._numerics.keys import MISSING
from pallas_kernels.forest.xla import take


class _Store(NamedTuple):
    """float32[splits, points, rows], with the last step's entries still to be written from `first` on.

    A step that wrote after it read would make XLA copy the whole array.
    """

    array: Array
    entries: Array
    first: Array

    def read(self) -> Array:
        return lax.dynamic_update_slice_in_dim(self.array, self.entries, self.first, 0)


def _at(table: Array, link: Array) -> Array:
    """The entries at some links; entry 0 where there is none."""
    numbers = lax.GatherDimensionNumbers(tuple(range(1, table.ndim)), (0,), (0,))
    return lax.gather(table, jnp.maximum(link, 0)[:, None], numbers, (1, *table.shape[1:]), mode="promise_in_bounds")


def _directions(splits: Splits, keys: Array, is_categorical: np.ndarray) -> Array:
    """int8[splits, rows]: 1 where a value goes left, -1 where it goes right, and 0 where it left the path earlier."""
    key = _at(keys, splits.feature)
    goes_left = key <= splits.threshold[:, None]
    if splits.categories is not None:
        number = jnp.arange(len(key), dtype=jnp.int32)[:, None]
        word = take(splits.categories, number, jnp.clip(key >> 5, 0, splits.categories.shape[1] - 1))
        goes_left = jnp.where(take(is_categorical, splits.feature)[:, None], (word >> (key & 31)) & 1 == 1, goes_left)
    goes_left = jnp.where(key == MISSING, splits.missing_left[:, None], goes_left)
    directions = jnp.where(goes_left, np.int8(1), np.int8(-1))

    def look_back(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Pointer jumping: takes over what is known at an ancestor, then skips as far back as that has looked."""
        directions, earlier, side = carry
        on_path = (earlier < 0)[:, None] | (_at(directions, earlier) == side[:, None])
        return jnp.where(on_path, directions, 0), jnp.where(earlier < 0, -1, _at(earlier, earlier)), _at(side, earlier)

    side = jnp.where(splits.earlier_left, np.int8(1), np.int8(-1))
    return lax.while_loop(lambda carry: (carry[1] >= 0).any(), look_back, (directions, splits.earlier, side))[0]


def _pull(directions: Array, share: Array) -> Array:
    return jnp.where(directions == 0, 0, (directions > 0).astype(jnp.float32) - share[:, None])


def _left_chance(pull: Array, share: Array, passed: Array, t: Array) -> Array:
    """[splits, points, rows]."""
    known = t[None] / (t[None] + (1 - t[None]) * passed[:, None])
    return share[:, None, None] + pull[:, None] * known[..., None]


def contributions(splits: Splits, keys: Array, is_categorical: np.ndarray, width: int, longest: int) -> Array:
    """float32[features, rows] for keys [features, rows].

    Args:
        splits: From `by_depth`, with `width` spare entries.
        keys: As `traversal.model_keys` gives them, transposed.
        is_categorical: bool[features].
        width: The most splits that a step takes. They are all of one depth.
        longest: A bound on `splits.distinct`.
    """
    directions, count = _directions(splits, keys, is_categorical), (splits.depth != UNUSED).sum(dtype=jnp.int32)
    rules = jax.tree.map(jnp.asarray, quadrature.rules(longest))

    def part(array: Array, first: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, first, width)

    def add_points(group: Array, carry: tuple[_Store, Array]) -> tuple[_Store, Array]:
        """The store has each split's chance of being reached, until the pass up puts its mean in that place."""
        t, weights = rules.points[group], rules.weights[group]

        def down(carry: tuple[Array, _Store]) -> tuple[Array, _Store]:
            first, pending = carry
            store = pending.read()
            own = jax.tree.map(lambda array: part(array, first), splits)
            share, passed = _at(splits.share, own.parent), _at(splits.passed, own.parent)
            left = _left_chance(_pull(_at(directions, own.parent), share), share, passed, t)
            reached = _at(store, own.parent) * jnp.where(own.is_left[:, None, None], left, 1 - left)
            reached = jnp.where((own.parent < 0)[:, None, None], 1, reached)
            # Entries past this depth's last split are wrong, until a later step writes them again.
            return first + (own.depth == own.depth[0]).sum(dtype=jnp.int32), _Store(store, reached, first)

        def up(carry: tuple[Array, _Store, Array]) -> tuple[Array, _Store, Array]:
            stop, pending, total = carry
            store = pending.read()
            depth, first = splits.depth[stop - 1], jnp.maximum(stop - width, 0)
            first += (part(splits.depth, first) < depth).sum(dtype=jnp.int32)
            own, reached = jax.tree.map(lambda array: part(array, first), (splits, store))
            due = first + jnp.arange(width, dtype=jnp.int32) < stop
            left, right = (
                jnp.where((side < 0)[:, None, None], value[:, None, None], _at(store, side))
                for side, value in ((own.left, own.left_value), (own.right, own.right_value))
            )
            pull, passed = _pull(part(directions, first), own.share), own.passed[:, None]
            slope = weights[None] * passed / (t[None] + (1 - t[None]) * passed) ** 2
            terms = slope[..., None] * reached * (left - right)
            effect = jnp.where(due[:, None], pull * sum(terms[:, k] for k in range(quadrature.POINTS)), 0)
            mean = right + _left_chance(pull, own.share, own.passed, t) * (left - right)
            mean = jnp.where(due[:, None, None], mean, reached)
            return first, _Store(store, mean, first), total.at[own.feature].add(effect, mode="promise_in_bounds")

        store = lax.while_loop(lambda carry: carry[0] < count, down, (jnp.int32(0), carry[0]))[1]
        return lax.while_loop(lambda carry: carry[0] > 0, up, (count, store, carry[1]))[1:]

    rule = (rules.reach < splits.distinct.max()).sum(dtype=jnp.int32)
    store = jnp.zeros((len(directions), quadrature.POINTS, keys.shape[1]), jnp.float32)
    start = (_Store(store, store[:width], jnp.int32(0)), jnp.zeros(keys.shape, jnp.float32))
    return lax.fori_loop(rules.first[rule], rules.first[rule + 1], add_points, start)[1]
