"""`choice.choose` as a kernel, for plans whose every split comes from the search. A warp takes a node."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._grower import feature_sampling
from hessboost_jax._grower.best_split import SplitInfo, column_seeds
from hessboost_jax._grower.frontier import NO_GAIN_BITS
from hessboost_jax._grower.nodes import Nodes
from hessboost_jax._grower.plan import Plan, TreeParams
from hessboost_jax._numerics import floats, hashing
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory

_THREADS = 128
_UNROLL = 4
Test = Callable[[Array], Array]


def suits(plan: Plan) -> bool:
    """Whether the kernel can choose for this plan."""
    return not (plan.layout.categorical or plan.layout.packing.wide or plan.scorer.monotone) and plan.sets is None


def _sample(features: int, allowed: Test, share: Array, seed: Array) -> Test:
    """As `feature_sampling.sample`. The highest draw that is taken is found by bisection."""
    lane, every = thread.number() & (WARP - 1), np.uint32(2**32 - 1)

    def count_up_to(limit: Any) -> Array:
        def add(feature: Array, total: Array) -> Array:
            return total + (allowed(feature) & (hashing.draw(seed, feature) <= limit)).astype(jnp.int32)

        return thread.across_warp("add", thread.loop(lane, features, add, jnp.int32(0), WARP))

    def bisect() -> Array:
        wanted = feature_sampling.sample_size(count_up_to(every), share, features)

        def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = low + ((high - low) >> 1)
            count = count_up_to(middle)
            low = jnp.where(count < wanted, middle + 1, jnp.where(count == wanted, middle, low))
            return low, jnp.where(count < wanted, high, middle)

        return lax.while_loop(lambda ends: ends[0] < ends[1], halve, (jnp.uint32(0), jnp.asarray(every)))[1]

    limit = lax.cond(share < 1, bisect, lambda: jnp.asarray(every))
    return lambda feature: allowed(feature) & (hashing.draw(seed, feature) <= limit)


def choose(launch: Launcher, params: TreeParams, fresh: Array, gains: Array, cuts: Array) -> SplitInfo:
    """The best split of each node, from the search's results [members, width, 2, features]."""
    members, width, _, features = gains.shape

    def choose_splits(settings: Any, fresh: Memory, gains: Memory, cuts: Memory, out: Any) -> None:
        member, lane = thread.block(1), thread.number() & (WARP - 1)
        number = thread.block(0) * (_THREADS // WARP) + (thread.number() >> 5)
        node = member, jnp.minimum(number >> 1, width - 1), number & 1
        in_tree, *shares, seed = settings
        seeds = column_seeds(seed[member], *(fresh[*node, Nodes._fields.index(name)] for name in ("depth", "path")))

        def allowed(feature: Array) -> Array:
            return in_tree.load((member, feature), feature < features)

        for share, own_seed in zip(shares, seeds, strict=True):
            allowed = jax.jit(_sample(features, allowed, share[member], own_seed))  # type: ignore[assignment]

        def compare(lowest: Array, best: list[Array]) -> list[Array]:
            for feature in (lowest + k for k in range(0, min(features, _UNROLL * WARP), WARP)):
                gain, cut = (array.load((*node, feature), feature < features) for array in (gains, cuts))
                wins = allowed(feature) & (floats.to_bits(gain) > best[0])
                best = [jnp.where(wins, a, b) for a, b in zip((floats.to_bits(gain), feature, cut), best, strict=True)]
            return best

        none = [jnp.asarray(NO_GAIN_BITS), jnp.int32(0), jnp.int32(0)]
        gain, feature, cut = thread.loop(lane, features, compare, none, _UNROLL * WARP)
        top = thread.across_warp("max", gain)
        lowest = thread.across_warp("min", jnp.where(gain == top, feature, features))
        for memory, value in zip(out, (top, lowest, thread.shuffle(cut, lowest), 0), strict=False):
            memory.store(node, value, mask=(lane == 0) & (number < 2 * width))

    settings = params.features, params.level_share, params.node_share, params.seed
    result = [jax.ShapeDtypeStruct((members, width, 2), jnp.int32)] * 4 + [None]
    grid = (-(-2 * width * WARP // _THREADS), members)
    return launch(choose_splits, grid, _THREADS, reads=(settings, fresh, gains, cuts), makes=[SplitInfo._make(result)])[
        0
    ]
