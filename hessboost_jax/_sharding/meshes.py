"""`shard_map` on every supported version of JAX, and on axes of either type."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

EVERYWHERE = PartitionSpec()
Names = tuple[str, ...]


def explicit_axes(mesh: Any) -> Names:
    """The axes whose sharding is part of an array's type."""
    return tuple(getattr(mesh, "explicit_axes", ()))


def repeated(array: Any) -> Any:
    """A tracer in full on each device along explicit axes, where JAX will not index a divided one."""
    mesh = getattr(getattr(array.aval, "sharding", None), "mesh", None) if isinstance(array, jax.core.Tracer) else None
    return jax.sharding.reshard(array, NamedSharding(mesh, EVERYWHERE)) if mesh and explicit_axes(mesh) else array


def _names(entry: Any) -> Names:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _used(*specs: Any) -> set[str]:
    return {name for spec in jax.tree.leaves(specs) for entry in spec for name in _names(entry)}


def _only(spec: PartitionSpec, kept: Any) -> PartitionSpec:
    return PartitionSpec(*(tuple(name for name in _names(entry) if name in kept) or None for entry in spec))


def shard_map(function: Callable[..., Any], mesh: Any, inputs: tuple[Any, ...], outputs: Any) -> Callable[..., Any]:
    """`function` on each device's blocks. `inputs` and `outputs` are prefix trees of specs.

    The kernels' results have no type that says how they vary between devices, so that check is off.
    """
    if not hasattr(jax, "shard_map"):
        from jax.experimental import shard_map as old

        return old.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_rep=False)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    if not (explicit := explicit_axes(mesh)):
        return mapped

    # JAX moves the inputs along automatic axes only.
    def move(spec: PartitionSpec, tree: Any) -> Any:
        return jax.sharding.reshard(tree, NamedSharding(mesh, _only(spec, explicit)))

    return lambda *args: mapped(*jax.tree.map(move, inputs, args))


def typed_axes(batched: Any, args: Any) -> Names:
    """The explicit axes that a `vmap`'s members are divided over."""
    leaves = (x for x, flag in zip(jax.tree.leaves(args), jax.tree.leaves(batched), strict=True) if flag)
    return max((_names(jax.typeof(x).sharding.spec[0]) for x in leaves), key=len)


def with_members(
    function: Callable[..., Any], mesh: Any, inputs: tuple[Any, ...], outputs: Any, choose: Callable[[Any, Any], Names]
) -> Callable[..., Any]:
    """`shard_map`, in which a `vmap` divides its members over the axes that `choose(batched, args)` gives.

    JAX's own rule leaves explicit axes in the types inside, where it cannot infer the sharding of a gather.
    """
    # Under a vmap that takes every axis, JAX refuses to trace a shard_map, even one that divides nothing.
    single = shard_map(function, mesh, inputs, outputs) if _used(inputs, outputs) else function
    mapped = jax.custom_batching.custom_vmap(lambda *args: single(*args))

    @mapped.def_vmap
    def _(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        lead, flags = choose(batched, args), tuple(batched)

        def widened(spec: PartitionSpec, is_batched: bool = True) -> PartitionSpec:
            rest = _only(spec, set(mesh.axis_names) - set(lead))
            return PartitionSpec(lead or None, *rest) if is_batched else rest

        specs = jax.tree.map(lambda spec, tree: jax.tree.map(lambda flag: widened(spec, flag), tree), inputs, flags)
        members = jax.vmap(function, jax.tree.map(lambda flag: 0 if flag else None, flags))
        result = with_members(members, mesh, specs, jax.tree.map(widened, outputs), choose)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return mapped


def on_each_device(function: Callable[..., Any], mesh: Any, inputs: tuple[Any, ...], outputs: Any, *args: Any) -> Any:
    """`shard_map(...)(*args)`, for a function that is not differentiated."""
    if not explicit_axes(mesh):
        return shard_map(function, mesh, inputs, outputs)(*args)

    def choose(batched: Any, args: Any) -> Names:
        if both := _used(inputs, outputs).intersection(lead := typed_axes(batched, args)):
            raise ValueError(
                f"The members of this vmap are divided over the mesh axis {min(both)!r}, and so are the rows. Name the "
                "rows' own axes in shard(data, mesh, axis=...)."
            )
        return lead

    return with_members(function, mesh, inputs, outputs, choose)(*args)
