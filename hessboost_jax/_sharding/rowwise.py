"""Runs functions that treat each row alone, such as prediction, on the devices where the rows lie.

Left alone, XLA would run a kernel on all rows on every device, and send rows about for each gather of the walk.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from hessboost_jax._numerics.pytrees import is_traced, off_mesh
from hessboost_jax._sharding.meshes import EVERYWHERE, Names, explicit_axes, shard_map, typed_axes, with_members


def where_rows_lie(
    function: Callable[..., Array], model: Any, x: Any, *others: Any, static: tuple[Any, ...] = (), dimension: int = 0
) -> Array:
    """`function(model, x, *others, *static)`, whose result has the leading axes of `x` from `dimension` on.

    The arrays in `others` are scalars, or broadcast against those axes.
    """
    if (sharding := _sharding(x)) is None:
        own = _sharding(model.leaves) if is_traced(model.leaves) else None
        if own is None or not explicit_axes(own.mesh):
            return function(off_mesh(model), x, *others, *static)
        # The model may be one of a sweep whose members are divided over the mesh.
        return _mapped(function, own.mesh, (), static, dimension, model, x, others)
    mesh, spec = sharding.mesh, tuple(sharding.spec)[: x.ndim - 1]
    if is_traced(x) and not explicit_axes(mesh) and x.ndim > 1:
        spec = (_fitting(mesh, x.shape[0]) or None,)
    return _mapped(function, mesh, spec, static, dimension, model, x, others)


def _sharding(x: Any) -> NamedSharding | None:
    """The sharding of `x`, if it has several devices or explicit axes, and `x` is not under `shard_map` already."""
    sharding = getattr(x.aval if is_traced(x) else x, "sharding", None)
    if not isinstance(sharding, NamedSharding) or getattr(sharding.mesh, "manual_axes", False):
        return None
    return sharding if sharding.mesh.size > 1 or explicit_axes(sharding.mesh) else None


def _fitting(mesh: Any, size: Any) -> Names:
    """A tracer does not say how it lies along automatic axes, so it is divided over as many as fit its `size`."""
    names: Names = ()
    for name, count in mesh.shape.items():
        if isinstance(size, int) and size % count == 0:
            names, size = (*names, name), size // count
    return names


@functools.partial(jax.jit, static_argnums=range(5))
def _mapped(
    function: Any, mesh: Any, spec: tuple[Any, ...], static: Any, dimension: int, model: Any, x: Array, others: Any
) -> Array:
    def divided(array: Array) -> PartitionSpec:
        return PartitionSpec(*(axes if size != 1 else None for axes, size in zip(spec, jnp.shape(array), strict=False)))

    def on_device(model: Any, x: Array, others: Any) -> Array:
        return function(model, x, *others, *static)

    def choose(batched: Any, args: Any) -> Names:
        if explicit_axes(mesh):
            return typed_axes(batched, args)
        return _fitting(mesh, args[1].shape[0]) if batched[1] else ()

    inputs = EVERYWHERE, divided(x), jax.tree.map(divided, others)
    outputs = PartitionSpec(*[None] * dimension, *divided(x))
    # A rule for vmap cannot be transposed, so derivatives go without it.
    differentiable = jax.custom_jvp(lambda *args: with_members(on_device, mesh, inputs, outputs, choose)(*args))
    differentiable.defjvp(functools.partial(jax.jvp, shard_map(on_device, mesh, inputs, outputs)))
    return differentiable(model, x, others)
