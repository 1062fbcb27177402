"""The walks of a model's trees, by the backend of the platform that the call is lowered for.

Under `vmap`, batches of rows are just more rows, and a stack's models take their turns.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._model.model import Trees
from hessboost_jax._numerics import floats
from pallas_kernels.forest import TooLarge
from pallas_kernels.runtime import backends
from pallas_kernels.runtime.dispatch import Target, call_members


@dataclasses.dataclass(frozen=True)
class Walker:
    """Walks trees over int32[rows, features] keys from `traversal.model_keys`. Its results are not differentiable."""

    backend: str
    categorical: tuple[int, ...]

    def add_rounds(self, trees: Trees, values: Array, keys: Array, base: Array, start: Array, stop: Array) -> Array:
        """float32[outputs, rows], as in `pallas_kernels.forest`."""
        result = jax.ShapeDtypeStruct((len(base), keys.shape[0]), jnp.float32)
        if 0 in (*result.shape, len(values)):
            return jnp.broadcast_to(base[:, None], result.shape)
        return _call(_Walk(self, _add_rounds), (trees, values, base, start, stop), keys, result)

    def leaf_indices(self, trees: Trees, keys: Array) -> Array:
        """int32[rounds, trees, rows]."""
        result = jax.ShapeDtypeStruct((*trees.depth.shape, keys.shape[0]), jnp.int32)
        if 0 in result.shape:
            return jnp.zeros(result.shape, jnp.int32)
        return _call(_Walk(self, _leaf_indices), (trees,), keys, result)


def _add_rounds(backend: backends.Backend, is_categorical: np.ndarray, keys: Array, forest: Any) -> Array:
    trees, values, base, start, stop = forest
    # The C++ flushes each value that it reads, which spares a few rows the pass over all leaves.
    values = values if backend.name == "cpu" else floats.flush(values)
    return backend.add_rounds(trees, values, keys, base, start, stop, is_categorical)


def _leaf_indices(backend: backends.Backend, is_categorical: np.ndarray, keys: Array, forest: Any) -> Array:
    return backend.leaf_indices(*forest, keys, is_categorical)


@dataclasses.dataclass(frozen=True)
class _Walk:
    """An operation once the platform is known. It is a dataclass so that equal walks share a compiled program."""

    walker: Walker
    operation: Callable[[backends.Backend, np.ndarray, Array, Any], Array]

    def __call__(self, target: Target, forest: Any, keys: Array) -> Array:
        is_categorical = np.isin(np.arange(keys.shape[2]), self.walker.categorical)
        # A kernel needs its sizes, which an export may leave open.
        name = self.walker.backend if all(isinstance(size, int) for size in keys.shape) else "auto"

        def run(name: str) -> Array:
            backend = backends.choose(name, target)
            walk = backend.adapt(lambda *arrays: self.operation(backend, is_categorical, *arrays))
            result = walk(lax.collapse(keys, 0, 2), forest)
            return jnp.moveaxis(result.reshape(*result.shape[:-1], *keys.shape[:2]), -2, 0)

        try:
            return run(name)
        except TooLarge as error:
            if name == "auto":
                return run("xla")
            raise ValueError(
                f"backend={name!r} cannot predict this, as {error}. Use backend='auto' or 'xla'."
            ) from None


def _call(walk: _Walk, forest: Any, keys: Array, result: jax.ShapeDtypeStruct) -> Array:
    found = call_members(walk, forest, keys[None], result)[0]
    # Under a caller's `shard_map`, this gives the result a type that varies between devices as the inputs do.
    # XLA removes the select.
    for source in (keys, forest[0].depth, *forest[1:]):
        found = jnp.where(lax.full_like(source, True, bool, shape=()), found, found)
    return found
