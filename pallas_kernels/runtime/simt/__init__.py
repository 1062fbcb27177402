"""GPU kernels written as the program of one thread, for both of Pallas's CUDA lowerings.

The kernels live on shared-memory atomics and warp shuffles, which Pallas's Triton lowering cannot express and its
Mosaic GPU lowering offers only as inline code. So a kernel is a JAX function of scalars (`thread`, `teamwork`), its
jaxpr becomes one block of PTX (`ptx`), and a Pallas kernel of either lowering runs that block (`triton`, `mosaic`).
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from pallas_kernels.runtime.simt.thread import Memory, Space

BLOCK_SIZES = (128, 256, 512, 1024)
"""Mosaic counts threads in groups of 128, and Triton takes only a power of two of warps."""


def block_size(threads: int) -> int:
    """The smallest block with at least this many threads."""
    return next(size for size in BLOCK_SIZES if size >= threads)


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced kernel. Its arrays are the ones it reads, then those it updates in place, then those it makes."""

    name: str
    jaxpr: Any
    grid: tuple[int, int, int]
    threads: int
    arrays: int
    reads: int
    made: tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Runs kernels.

    Attributes:
        call: Runs a program on the arrays that it reads and updates. Returns the updated and the made ones.
        processors: The card's streaming multiprocessors.
        shared_bytes: The shared memory that a block may take.
    """

    call: Callable[[Program, Sequence[Array]], Sequence[Array]]
    processors: int = 132
    shared_bytes: int = 48 << 10

    def __call__(
        self,
        kernel: Callable[..., None],
        grid: tuple[int, ...],
        threads: int,
        *,
        reads: Sequence[Any] = (),
        updates: Sequence[Any] = (),
        makes: Sequence[Any] = (),
    ) -> tuple[Any, ...]:
        """Runs `kernel(*reads, *updates, *makes)` in each thread, with a `Memory` for each array of these pytrees.

        `threads` is one of `BLOCK_SIZES`. Only the first axis of `grid` may pass 65,535. `makes` holds shapes and
        types. Returns `(*updates, *makes)`.
        """
        if threads not in BLOCK_SIZES:
            raise ValueError(f"A block has {', '.join(map(str, BLOCK_SIZES))} threads; got {threads}.")
        arrays, structure = jax.tree.flatten((*reads, *updates, *makes))
        read, given = len(jax.tree.leaves(reads)), len(jax.tree.leaves((reads, updates)))
        memories = [
            Memory(Space(number, tuple(x.shape), np.dtype(x.dtype), shared=False, constant=number < read))
            for number, x in enumerate(arrays)
        ]
        with jax.enable_x64(False):
            jaxpr = jax.make_jaxpr(lambda: kernel(*jax.tree.unflatten(structure, memories)))()
        x, y, z = (*grid, 1, 1)[:3]
        made = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays[given:])
        results = self.call(
            Program(kernel.__name__, jaxpr, (x, y, z), threads, len(arrays), read, made), arrays[:given]
        )
        return jax.tree.unflatten(jax.tree.structure((*updates, *makes)), results)
