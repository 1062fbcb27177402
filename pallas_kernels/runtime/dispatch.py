"""Calls a function that is traced only once the platform is known, on a batch of members that share some inputs.

`lax.platform_dependent` would trace every backend, and so import Pallas, on every machine. A primitive traces just
the one that is lowered. Its batching rule turns each level of `vmap` into more members of the same call.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src import config
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from pallas_kernels.runtime.metal import metal_platform


class Target(NamedTuple):
    """What a function is being lowered for. `partitioned` says that XLA itself will divide it between devices."""

    platform: str
    exporting: bool = False
    partitioned: bool = False

    @property
    def calls_cpp(self) -> bool:
        """An export may be loaded without the C++, and XLA cannot divide a call to it."""
        return self.platform == "cpu" and not self.exporting and not self.partitioned


def target_of(platform: str | None, context: Any) -> Target:
    """The target of a lowering rule that was registered for `platform`, or for none."""
    module = context.module_context
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):
        partitioned = any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    else:
        partitioned = getattr(axes, "num_devices", 1) > 1
    exporting = getattr(getattr(module, "lowering_parameters", None), "for_export", False)
    return Target(platform or metal_platform(context) or "other", exporting, partitioned)


@dataclasses.dataclass(frozen=True)
class _Call:
    function: Callable[[Target, Any, Any], Any]
    inputs: Any
    shared: int
    results: tuple[jax.ShapeDtypeStruct, ...]


_call = Primitive("members_call")
_call.multiple_results = True


def call_members(function: Callable[[Target, Any, Any], Any], shared: Any, members: Any, results: Any) -> Any:
    """`function(target, shared, members)`, which is not differentiable.

    Args:
        function: Hashable. Its results, like `members`, have a leading axis of members.
        shared: A pytree of the arrays that all members read.
        members: A pytree of arrays with a leading axis of members.
        results: A pytree of the shape and type of each result for one member.
    """
    arrays, inputs = jax.tree.flatten((shared, members))
    shapes, structure = jax.tree.flatten(results)
    call = _Call(function, inputs, len(jax.tree.leaves(shared)), tuple(shapes))
    return jax.tree.unflatten(structure, _call.bind(*map(lax.stop_gradient, arrays), call=call))


def over_members(function: Callable[..., Any], *, in_turn: bool = False) -> Callable[..., Any]:
    """`function` over a leading axis, at once or in turn. One member runs as it is, which keeps updates in place."""

    def mapped(*args: Any) -> Any:
        if len(jax.tree.leaves(args)[0]) == 1:
            return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], args)))
        return lax.map(lambda each: function(*each), args) if in_turn else jax.vmap(function)(*args)

    return mapped


@_call.def_impl
@jax.disable_jit(False)
@functools.partial(jax.jit, static_argnames="call")
def _run(*arrays: Array, call: _Call) -> Any:
    return _call.bind(*arrays, call=call)


@_call.def_abstract_eval
def _shapes(*arrays: Any, call: _Call) -> list[Any]:
    # A later `vmap` over an explicit axis must find that axis in the mesh of the results' types.
    meshes = [x.sharding.mesh for x in arrays] if hasattr(jax, "shard_map") else []
    placed: Any = next(
        ({"sharding": NamedSharding(mesh, PartitionSpec())} for mesh in meshes if mesh.explicit_axes), {}
    )
    return [jax.core.ShapedArray((arrays[-1].shape[0], *each.shape), each.dtype, **placed) for each in call.results]


def _lower(platform: str | None, context: Any, *arrays: Any, call: _Call) -> Any:
    target = target_of(platform, context)

    def run(*arrays: Array) -> list[Array]:
        return jax.tree.leaves(call.function(target, *call.inputs.unflatten(arrays)))

    # Under `shard_map`, a type may say how it varies between devices. No kernel keeps that.
    context = context.replace(avals_in=[jax.core.ShapedArray(x.shape, x.dtype, x.weak_type) for x in context.avals_in])
    with getattr(config, "_check_vma", contextlib.nullcontext)(False):
        return mlir.lower_fun(run, multiple_results=True)(context, *arrays)


def over_batch(rule: Callable[..., Any], arrays: Sequence[Array], axes: Sequence[int | None]) -> Any:
    """`rule(size, *arrays)` for a batching rule, with the batch first in its results and in each array that has it.

    If the batch is divided over a mesh's explicit axes, each device takes its own part: JAX cannot tell how the result
    of merging or indexing such an axis would lie.
    """
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    batched = [place for place, axis in enumerate(axes) if axis is not None]

    def run(*arrays: Array) -> Any:
        return rule(arrays[batched[0]].shape[0], *arrays)

    shardings = [jax.typeof(moved[place]).sharding for place in batched] if hasattr(jax, "shard_map") else []
    if (divided := next((each for each in shardings if each.spec and each.spec[0]), None)) is None:
        return run(*moved)
    mesh, spec = divided.mesh, PartitionSpec(divided.spec[0])
    specs = tuple(PartitionSpec() if axis is None else spec for axis in axes)
    moved = [jax.sharding.reshard(x, NamedSharding(mesh, own)) for x, own in zip(moved, specs, strict=True)]
    names = set(mesh.explicit_axes)
    return jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=spec, axis_names=names, check_vma=False)(*moved)


def _batch(arrays: list[Array], axes: list[int | None], *, call: _Call) -> tuple[list[Array], list[int]]:
    return over_batch(functools.partial(_as_members, call, axes), arrays, axes), [0] * len(call.results)


def _as_members(call: _Call, axes: list[int | None], size: int, *moved: Array) -> list[Array]:
    members = moved[-1].shape[axes[-1] is not None]
    if size == 0:
        return [jnp.zeros((0, members, *each.shape), each.dtype) for each in call.results]
    if any(axis is not None for axis in axes[: call.shared]):

        def one(index: Array) -> list[Array]:
            return _call.bind(
                *(x if axis is None else x[index] for x, axis in zip(moved, axes, strict=True)), call=call
            )

        return lax.map(one, jnp.arange(size))
    own = zip(moved[call.shared :], axes[call.shared :], strict=True)
    folded = [lax.collapse(lax.broadcast(x, (size,)) if axis is None else x, 0, 2) for x, axis in own]
    return [x.reshape(size, members, *x.shape[1:]) for x in _call.bind(*moved[: call.shared], *folded, call=call)]


batching.primitive_batchers[_call] = _batch
mlir.register_lowering(_call, functools.partial(_lower, None))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_call, functools.partial(_lower, _platform), platform=_platform)
