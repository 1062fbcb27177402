"""The sum of a range of rounds, by the backend of the platform that the call is lowered for.

The kernel takes one model and a fixed number of rows. Derivatives, stacks of models and exports take the XLA walk,
which gives the same bits.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from hessboost_jax._model import traversal
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import floats
from pallas_kernels.forest import TooLarge
from pallas_kernels.runtime import backends
from pallas_kernels.runtime.dispatch import Target, call_members


def _by_xla(model: Model, keys: Array, start: Array, stop: Array) -> Array:
    sums = traversal.start_sums(model, keys.shape[0], start <= 0)
    return traversal.add_rounds(
        model, traversal.read_keys(model, keys), sums, traversal.rounds_between(model, start, stop)
    )


@dataclasses.dataclass(frozen=True)
class _Sum:
    backend: str

    def __call__(self, target: Target, model: Model, members: tuple[Array, Array, Array]) -> Array:
        keys, start, stop = (array[0] for array in members)
        base, stop = traversal.start_sums(model, 1, start <= 0)[:, 0], jnp.minimum(stop, model.num_rounds)

        def run(backend: backends.Backend) -> Array:
            add_rounds = functools.partial(backend.add_rounds, is_categorical=traversal.is_categorical(model))
            return backend.adapt(add_rounds)(model.trees, floats.flush(model.leaves), keys, base, start, stop)[None]

        try:
            return run(backends.choose(self.backend, target))
        except TooLarge as error:
            if self.backend == "auto":
                return run(backends.choose("xla", target))
            raise ValueError(
                f"backend={self.backend!r} cannot predict this, as {error}. Use backend='auto' or 'xla'."
            ) from None


@functools.cache
def _summation(backend: str) -> Any:
    @jax.custom_batching.custom_vmap
    def by_backend(model: Model, keys: Array, start: Array, stop: Array) -> Array:
        if not all(isinstance(size, int) and size for size in (*keys.shape, *model.leaves.shape)):
            return _by_xla(model, keys, start, stop)
        result = jax.ShapeDtypeStruct((model.num_outputs, len(keys)), jnp.float32)
        return call_members(_Sum(backend), model, (keys[None], start[None], stop[None]), result)[0]

    @by_backend.def_vmap
    def _(size: int, batched: list[Any], model: Model, keys: Array, start: Array, stop: Array) -> tuple[Array, bool]:
        if any(jax.tree.leaves((batched[0], batched[2:]))):
            axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)
            return jax.vmap(_by_xla, axes)(model, keys, start, stop), True
        # Only the rows are batched, so the batch is just more rows.
        sums = by_backend(model, lax.collapse(keys, 0, 2), start, stop)
        return sums.reshape(model.num_outputs, *keys.shape[:2]).swapaxes(0, 1), True

    @jax.custom_jvp
    def differentiable(*args: Any) -> Array:
        return by_backend(*args)

    differentiable.defjvp(lambda primals, tangents: jax.jvp(_by_xla, primals, tangents))
    return differentiable


def sum_rounds(model: Model, keys: Array, start: Array, stop: Array, backend: str) -> Array:
    """float32[outputs, rows], as `traversal.add_rounds` gives them, for keys from `traversal.model_keys`."""
    start, stop = (jnp.asarray(end, jnp.int32) for end in (start, stop))
    return _summation(backend)(model, keys, start, stop)
