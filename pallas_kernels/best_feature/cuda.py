"""The choice of feature as one kernel. A warp takes a node; or with many features, a whole block does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.best_feature import FeatureSample, Sampler, Subsets
from pallas_kernels.frontier import SplitInfo
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.runtime.simt import Launcher, teamwork, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory
from pallas_kernels.split_search import NO_GAIN_BITS

_THREADS, _LARGE_TEAM = 128, 512
_MANY_FEATURES = 256
_UNROLL = 4
Test = Callable[[Array], Array]


def _subsample(sampler: Sampler, features: int, team: int, is_candidate: Test, share: Array, seed: Array) -> Test:
    """As `xla.subsample`. In place of a sort, the team finds the highest draw that is taken by bisection."""
    lane, every = thread.number() & (team - 1), np.uint32(2**32 - 1)

    def count_up_to(limit: Any) -> Array:
        def add(feature: Array, total: Array) -> Array:
            return total + (is_candidate(feature) & (sampler.draw(seed, feature) <= limit)).astype(jnp.int32)

        return teamwork.across("add", thread.loop(lane, features, add, jnp.int32(0), team), team)

    def bisect() -> Array:
        wanted = sampler.size(count_up_to(every), share, features)

        def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = low + ((high - low) >> 1)
            count = count_up_to(middle)
            # Any limit that takes the right number will do, so the search ends there.
            low = jnp.where(count < wanted, middle + 1, jnp.where(count == wanted, middle, low))
            return low, jnp.where(count < wanted, high, middle)

        return lax.while_loop(lambda ends: ends[0] < ends[1], halve, (jnp.uint32(0), jnp.asarray(every)))[1]

    limit = lax.cond(share < 1, bisect, lambda: jnp.asarray(every))
    # Jitted, so that it is traced once however often it is called.
    return jax.jit(lambda feature: is_candidate(feature) & (sampler.draw(seed, feature) <= limit))


def _copy_subset(words: Memory, ranges: Memory, node: tuple[Array, ...], feature: Array, target: Memory) -> None:
    """A warp's work."""
    first, count = ranges.load_many((feature, 0), 2)

    def copy(word: Array, _: None) -> None:
        target[*node, word] = words.load((*node, first + word), word < count)

    thread.loop(thread.number() & (WARP - 1), target.shape[-1], copy, None, WARP)


def best_feature(
    launch: Launcher,
    sampler: Sampler,
    sample: FeatureSample,
    nodes: Array,
    gains: Array,
    cuts: Array,
    allowed: Array | None = None,
    subsets: Subsets | None = None,
) -> SplitInfo:
    """See the package."""
    members, width, _, features = gains.shape
    team, threads = (WARP, _THREADS) if features <= _MANY_FEATURES else (_LARGE_TEAM, _LARGE_TEAM)

    def best_feature(
        sample: Any, nodes: Memory, gains: Memory, cuts: Memory, allowed: Memory | None, subsets: Any, out: Any
    ) -> None:
        member, (number, lane) = thread.block(1), thread.divmod_(thread.block(0) * threads + thread.number(), team)
        # Spare warps repeat the last pair, as every lane must reach the warp's reductions.
        node = member, jnp.minimum(number >> 1, width - 1), number & 1
        depth, path = (nodes[*node, Nodes._fields.index(name)] for name in ("depth", "path"))
        depth_seed, node_seed = sampler.seeds(sample.seed[member], depth, path)

        def in_tree(feature: Array) -> Array:
            return sample.in_tree.load((member, feature), feature < features)

        at_depth = _subsample(sampler, features, team, in_tree, sample.depth_share[member], depth_seed)

        def is_candidate(feature: Array) -> Array:
            if allowed is None:
                return at_depth(feature)
            return at_depth(feature) & allowed.load((*node, feature), feature < features)

        sampled = _subsample(sampler, features, team, is_candidate, sample.node_share[member], node_seed)

        def compare(lowest: Array, best: list[Array]) -> list[Array]:
            for feature in (lowest + k for k in range(0, min(features, _UNROLL * team), team)):
                gain, cut = (array.load((*node, feature), feature < features) for array in (gains, cuts))
                # A gain is positive or -1, so its bits order as it does, and warps reduce only integers.
                bits = lax.bitcast_convert_type(gain, jnp.int32)
                wins = sampled(feature) & (bits > best[0])
                best = [jnp.where(wins, a, b) for a, b in zip((bits, feature, cut), best, strict=True)]
            return best

        none = [jnp.asarray(NO_GAIN_BITS), jnp.int32(0), jnp.int32(0)]
        gain, feature, cut = thread.loop(lane, features, compare, none, _UNROLL * team)
        top = teamwork.across("max", gain, team)
        winner, wanted = teamwork.across("min", jnp.where(gain == top, feature, features), team), number < 2 * width
        for memory, value in zip(out[:3], (top, winner, cut), strict=True):
            memory.store(node, value, mask=wanted & (lane == winner & (team - 1)))
        if subsets is not None:
            copy = functools.partial(_copy_subset, subsets[0], subsets[1], node, winner, out.categories)
            thread.when(wanted & (lane < WARP))(copy)

    def by_node(*shape: int) -> Any:
        return jax.ShapeDtypeStruct((members, width, 2, *shape), jnp.int32)

    result, bit_sets = SplitInfo(by_node(), by_node(), by_node()), None
    if subsets is not None:
        result, bit_sets = (
            result._replace(categories=by_node(subsets.longest)),
            (subsets.words, jnp.asarray(subsets.ranges)),
        )
    grid, reads = (-(-2 * width * team // threads), members), (sample, nodes, gains, cuts, allowed, bit_sets)
    return launch(best_feature, grid, threads, reads=reads, makes=[result])[0]
