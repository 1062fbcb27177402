"""The bounds that monotone constraints put on the leaves of a finished tree.

The grower finds the same bounds while it splits. These functions are for leaf values that it has not seen.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from hessboost_jax._model.model import Trees
from hessboost_jax._objectives.smooth import flush, mul
from pallas_kernels.runtime.metal import set_at


def child_places(tree: Trees) -> Array:
    """int32[splits, 2], as places in a table of the leaves and then the splits. Unused splits point past its end."""
    splits, child = len(tree.left), jnp.stack([tree.left, tree.right], 1)
    place = jnp.where(child < 0, ~child, splits + 1 + child)
    return jnp.where(jnp.arange(splits, dtype=jnp.int32)[:, None] < tree.num_leaves - 1, place, 2 * splits + 1)


def node_totals(tree: Trees, totals: Array) -> Array:
    """From the leaves' totals, those of all the nodes, by their places."""
    leaves = len(totals)

    def add_up(table: Array, split: tuple[Array, Array]) -> tuple[Array, None]:
        place, (left, right) = split
        return set_at(table, flush(table[left] + table[right]), place), None

    # A split is numbered after its parent, so a scan backwards goes up the tree, and one forwards goes down.
    splits = leaves + jnp.arange(leaves - 1, dtype=jnp.int32), child_places(tree)
    return lax.scan(add_up, jnp.pad(totals, ((0, leaves), (0, 0))), splits, reverse=True)[0]


def monotone_bounds(
    trees: Trees, signs: tuple[int, ...], totals: Array, node_values: Callable[[Array], Array], limit: Array
) -> tuple[Array, Array]:
    """The least and the greatest value of each leaf, float32[trees, leaves, 1], in the trees of one round.

    The mean of the two sides' values at a split in a monotone feature bounds every leaf below it. The root's bounds
    are plus and minus `limit`. `node_values` maps the nodes' totals to their values.
    """
    return jax.vmap(lambda tree, totals: _tree_bounds(tree, signs, totals, node_values, limit))(trees, totals)


def _tree_bounds(
    tree: Trees, signs: tuple[int, ...], totals: Array, node_values: Callable[[Array], Array], limit: Array
) -> tuple[Array, Array]:
    children, leaves = child_places(tree), len(totals)
    places = leaves + jnp.arange(leaves - 1, dtype=jnp.int32)
    steps = node_values(node_totals(tree, totals))[:, 0]

    def hand_down(bounds: Array, split: tuple[Array, Array, Array]) -> tuple[Array, None]:
        place, sides, sign = split
        low, high = bounds[place]
        left, right = jnp.clip(steps[sides], low, high)
        middle, upper = jnp.clip(mul(left + right, 0.5), low, high), jnp.stack([sign < 0, sign > 0])
        own = jnp.stack([jnp.where(upper, middle, low), jnp.where(upper[::-1], middle, high)], 1)
        return set_at(bounds, own, sides), None

    widest = jnp.broadcast_to(jnp.stack([-limit, limit]), (2 * leaves, 2))
    bounds = lax.scan(hand_down, widest, (places, children, jnp.asarray(signs, jnp.int32)[tree.feature]))[0]
    return bounds[:leaves, :1], bounds[:leaves, 1:]
