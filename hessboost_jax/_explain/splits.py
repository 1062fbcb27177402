"""What TreeSHAP needs to know of each split. None of it depends on the rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._model.model import Trees
from hessboost_jax._numerics import floats
from pallas_kernels.forest.xla import take
from pallas_kernels.runtime.metal import set_at

UNUSED = np.int32(2**31 - 1)
"""The depth of a split that is not in use."""
_LINKS = ("parent", "left", "right", "earlier")


class Splits(NamedTuple):
    """Arrays [trees, splits]; after `by_depth`, [splits]. A link is another split's number, or negative for none.

    Attributes:
        depth: Splits above this one, or `UNUSED`.
        is_left: Whether it is its parent's left child.
        left_value: The value of the left child, if that is a leaf.
        share: The left child's part of the cover.
        earlier: The nearest ancestor that splits on the same feature.
        earlier_left: Whether this split is on that ancestor's left.
        passed: The product of the shares taken at all such ancestors.
        distinct: The features of this split and its ancestors, each counted once.
    """

    feature: Array
    threshold: Array
    missing_left: Array
    categories: Array | None
    depth: Array
    parent: Array
    is_left: Array
    left: Array
    right: Array
    left_value: Array
    right_value: Array
    share: Array
    earlier: Array
    earlier_left: Array
    passed: Array
    distinct: Array


def _at(table: Array, link: Array) -> Array:
    """Each tree's entries at its own links; entry 0 where there is none."""
    return take(table, jnp.arange(len(table), dtype=jnp.int32)[:, None], jnp.maximum(link, 0))


def _covers(trees: Trees) -> Array:
    """Each leaf's weight: its training rows, or its Hessian in a tree without row counts."""
    hessian = floats.from_bits(trees.leaf_hessian)
    hessian = jnp.where(jnp.isfinite(hessian) & (hessian > 0), hessian, 0)
    return jnp.where(trees.leaf_rows.any(-1, keepdims=True), trees.leaf_rows.astype(jnp.float32), hessian)


def _shares_and_means(trees: Trees, values: Array, max_depth: Array) -> tuple[Array, Array]:
    """Each split's share and mean value. Each iteration makes them right one step further from the leaves."""
    covers = _covers(trees)

    def sides(of_splits: Array, of_leaves: Array) -> list[Array]:
        return [jnp.where(side < 0, _at(of_leaves, ~side), _at(of_splits, side)) for side in (trees.left, trees.right)]

    def rise(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        cover, _, mean = carry
        (left, right), (left_mean, right_mean) = sides(cover, covers), sides(mean, values)
        share = jnp.where(left + right > 0, left / jnp.where(left + right > 0, left + right, 1), 0.5)
        return left + right, share, right_mean + share * (left_mean - right_mean)

    return lax.fori_loop(np.int32(0), max_depth, rise, (jnp.zeros(trees.left.shape, jnp.float32),) * 3)[1:]


def describe(trees: Trees, values: Array, used: Array) -> tuple[Splits, Array]:
    """The splits of the `used` ones of some trees with leaf values [trees, leaves]; and each tree's expected value."""
    tree, number = jnp.indices(trees.left.shape, jnp.int32)
    in_use = used[:, None] & (number < trees.num_leaves[:, None] - 1)
    max_depth = jnp.where(used, trees.depth, 0).max()
    share, mean = _shares_and_means(trees, values, max_depth)
    parent = nowhere = jnp.full_like(number, -1)
    for side in (trees.left, trees.right):
        child = jnp.where(in_use & (side > 0), side, number.shape[1])
        parent = set_at(parent, number, tree, child)
    is_left = _at(trees.left, parent) == number

    def climb(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        above, from_left, depth, earlier, earlier_left, passed = carry
        same = (above >= 0) & (_at(trees.feature, above) == trees.feature)
        nearest, its_share = same & (earlier < 0), _at(share, above)
        return (
            _at(parent, above),
            _at(is_left, above),
            depth + (above >= 0).astype(jnp.int32),
            jnp.where(nearest, above, earlier),
            jnp.where(nearest, from_left, earlier_left),
            jnp.where(same, passed * jnp.where(from_left, its_share, 1 - its_share), passed),
        )

    start = (parent, is_left, jnp.zeros_like(number), nowhere, is_left, jnp.ones_like(share))
    _, _, depth, earlier, earlier_left, passed = lax.fori_loop(np.int32(1), max_depth, climb, start)
    is_new = (in_use & (earlier < 0)).astype(jnp.int32)
    distinct = lax.fori_loop(
        np.int32(1), max_depth, lambda _, count: is_new + jnp.where(parent >= 0, _at(count, parent), 0), is_new
    )
    splits = Splits(
        feature=trees.feature,
        threshold=trees.threshold,
        missing_left=trees.missing_left,
        categories=trees.categories,
        depth=jnp.where(in_use, depth, UNUSED),
        parent=parent,
        is_left=is_left,
        left=trees.left,
        right=trees.right,
        left_value=_at(values, ~trees.left),
        right_value=_at(values, ~trees.right),
        share=share,
        earlier=earlier,
        earlier_left=earlier_left,
        passed=passed,
        distinct=distinct,
    )
    return splits, jnp.where(used, jnp.where(in_use[:, 0], mean[:, 0], values[:, 0]), 0)


def by_depth(splits: Splits, spare: int) -> Splits:
    """The splits of several trees as one list, all roots first, that ends in `spare` more unused entries."""
    count, room = splits.depth.shape
    entries = jnp.arange(count * room, dtype=jnp.int32)
    depth, order = lax.sort((splits.depth.reshape(-1), entries), num_keys=1)
    place = jnp.zeros_like(entries).at[order].set(entries, unique_indices=True).reshape(count, room)
    links = {name: getattr(splits, name) for name in _LINKS}
    splits = splits._replace(**{name: jnp.where(link < 0, -1, _at(place, link)) for name, link in links.items()})
    order = jnp.pad(order, (0, spare), mode="edge")
    listed = jax.tree.map(lambda array: lax.collapse(array, 0, 2).at[order].get(mode="promise_in_bounds"), splits)
    return listed._replace(depth=jnp.pad(depth, (0, spare), constant_values=UNUSED))
