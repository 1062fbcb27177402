"""How a block of CUDA threads holds one feature's histogram in one node, of any size.

Each thread has a run of consecutive bins, and reads them again whenever it needs them: they are then in its cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.packing import WINDOW
from pallas_kernels.runtime.simt import teamwork, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory
from pallas_kernels.split_search import Sums

T = TypeVar("T")


def threads_for(bins: int) -> int:
    """The size of a block whose feature has at most this many bins."""
    return 128 if bins <= WINDOW else 256


def add(one: T, other: T) -> T:
    return jax.tree.map(jnp.add, one, other)


class Column(NamedTuple):
    """A thread's view. Its own bins are `first` to below `stop`, and no thread has more than `run`."""

    histograms: Memory
    member: Array
    slot: Any
    window: Array
    threads: int
    run: Array
    first: Array
    stop: Array

    @classmethod
    def of(cls, histograms: Memory, member: Array, slot: Any, window: Array, bins: Array, threads: int) -> "Column":
        run = thread.divmod_(bins + (threads - 1), threads)[0]
        first = thread.number() * run
        return cls(histograms, member, slot, window, threads, run, first, jnp.minimum(first + run, bins))

    def zeros(self) -> Sums:
        return [(jnp.int32(0), jnp.int32(0))] * self.histograms.shape[2]

    def read(self, bin_: Any, mask: Any = True) -> Sums:
        """Any bin's sums where `mask` holds, and zeros elsewhere."""
        place, limbs = (bin_ & (WINDOW - 1), self.window + (bin_ >> 8), 0), range(self.histograms.shape[2])
        cells = (self.histograms.load_many((self.member, self.slot, limb, *place), 2, mask) for limb in limbs)
        return [(grad, hess) for grad, hess in cells]

    def fold(self, body: Callable[[Array, Sums, T], T], carry: T) -> T:
        """A loop of `body(bin, its sums, carry)` over the thread's bins."""
        return thread.loop(self.first, self.stop, lambda bin_, carry: body(bin_, self.read(bin_), carry), carry)

    def sums(self, term: Callable[[Array, Sums], T], zero: T) -> tuple[T, T]:
        """The sums of `term(bin, its sums)` over the bins before the thread's, and over all. It has a barrier."""
        return teamwork.sums_before(self.fold(lambda *cell: add(cell[2], term(*cell[:2])), zero), self.threads)


def best_in_block(best: list[Array], threads: int) -> list[Array]:
    """The best of the threads' candidates, in all of them. Its one barrier is too few for a loop."""

    def best_in_warp(gain: Array, number: Array) -> list[Array]:
        top = thread.across_warp("max", gain)
        return [top, thread.across_warp("min", jnp.where(gain == top, number, 2**31 - 1))]

    table, own = thread.shared(threads // WARP, 2), thread.number()
    table.store((own >> 5, 0), *best_in_warp(*best), mask=own & (WARP - 1) == 0)
    thread.barrier()
    return best_in_warp(*table.load_many((own & (threads // WARP - 1), 0), 2))
