"""Values from leaves to their rows, and sums of rows by leaf. Each is linear, and the transpose of the other.

JAX would transpose a gather into a scatter-add, in which all of a leaf's rows queue for one address. On CUDA the
`leaf_sums` kernel adds them in shared memory instead.

The arrays are by leaf, float32[trees, columns, leaves], or by row, float32[trees, columns, rows]. `leaf` is
int32[trees, rows].
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hessboost_jax._numerics import floats, sums
from pallas_kernels.forest.xla import take
from pallas_kernels.runtime import backends
from pallas_kernels.runtime.dispatch import Target, call_members, over_batch

_KERNEL_ROWS = 2048
"""A block of the kernel takes at least so many."""
_KERNEL_COLUMNS = 1 << 16


@dataclasses.dataclass(frozen=True)
class _Totals:
    """Sums by leaf once the platform is known. Unless they must be `exact`, floats do where there is no kernel."""

    leaves: int
    backend: str
    exact: bool

    def __call__(self, target: Target, _: None, members: tuple[Array, Array]) -> Array:
        (x, leaf), backend = members, backends.choose(self.backend, target)
        (count, columns, rows), sized = x.shape, all(isinstance(size, int) for size in x.shape)
        if backend.parallel and not (
            sized and rows >= _KERNEL_ROWS and count * columns < _KERNEL_COLUMNS and x.size < 1 << 31
        ):
            backend = backends.choose("xla", target)
        way = functools.partial(_fixed_point, backend) if self.exact or backend.parallel else _scatter
        return backend.adapt(functools.partial(way, leaves=self.leaves))(x, leaf)


def _scatter(x: Array, leaf: Array, leaves: int) -> Array:
    tree, column = (lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in range(2))
    totals = jnp.zeros((*x.shape[:2], leaves), jnp.float32)
    return totals.at[tree, column, leaf[:, None]].add(x, mode="promise_in_bounds")


def _fixed_point(backend: backends.Backend, x: Array, leaf: Array, leaves: int) -> Array:
    """Terms are kept to 47 bits below their column's largest. A column with one that is not finite gives NaN."""
    top, (count, columns, _) = floats.exponent(x).max(-1, keepdims=True), x.shape
    scaled, half = floats.scale(x, 15 - top), -(-columns // 2)
    # The operation takes two arrays. An odd column out goes in twice, the second time with a factor of 0.
    factors = np.ones((count, half, 2), np.float32)
    factors[:, 0, 1] = 1 - columns % 2
    parts = backend.leaf_sums(
        leaf, scaled[:, :half], scaled[:, -half:], jnp.asarray(factors), sums.scaled_digits, leaves
    )
    pair = sums.to_float(sums.join([parts[..., digit, :] for digit in range(3)], axis=2))
    totals = jnp.concatenate([pair[:, :, 0], pair[:, columns % 2 :, 1]], 1)
    return jnp.where(top < 128, floats.scale(totals, top - 47), np.float32("nan"))


def _evaluate(x: Array, leaf: Array, *, how: _Totals, to_rows: bool) -> Array:
    if 0 in leaf.shape:
        return jnp.zeros((*x.shape[:2], leaf.shape[1] if to_rows else how.leaves), jnp.float32)
    if not to_rows:
        return call_members(how, None, (x, leaf), jax.ShapeDtypeStruct((x.shape[1], how.leaves), jnp.float32))
    tree, column = (lax.broadcasted_iota(jnp.int32, (*x.shape[:2], 1), axis) for axis in range(2))
    return take(x, tree, column, leaf[:, None])


_move = Primitive("by_leaf")


def _bind(x: Array, leaf: Array, how: _Totals, to_rows: bool) -> Array:
    # Under a caller's `shard_map`, the select makes `x` vary as `leaf` does, so that its transpose adds up the devices.
    x = jnp.where(lax.full_like(leaf, True, bool, shape=()), x, 0)
    return _move.bind(x, leaf, how=how, to_rows=to_rows)


@_move.def_abstract_eval
def _(x: Any, leaf: Any, *, how: _Totals, to_rows: bool) -> Any:
    return x.update(shape=(*x.shape[:2], leaf.shape[1] if to_rows else how.leaves), weak_type=False)


def _transpose(cotangent: Any, _: Any, leaf: Array, *, how: _Totals, to_rows: bool) -> list[Array | None]:
    return [None if isinstance(cotangent, ad.Zero) else _move.bind(cotangent, leaf, how=how, to_rows=not to_rows), None]


def _batch(arrays: tuple[Array, Array], axes: tuple[int | None, int | None], **params: Any) -> tuple[Array, int]:
    def as_trees(size: int, *arrays: Array) -> Array:
        x, leaf = (lax.broadcast(x, (size,)) if axis is None else x for x, axis in zip(arrays, axes, strict=True))
        result = _move.bind(lax.collapse(x, 0, 2), lax.collapse(leaf, 0, 2), **params)
        return result.reshape(*x.shape[:3], result.shape[2])

    return over_batch(as_trees, arrays, axes), 0


_move.def_impl(_evaluate)
mlir.register_lowering(_move, mlir.lower_fun(_evaluate, multiple_results=False))
ad.defjvp(_move, lambda tangent, _, leaf, **params: _move.bind(tangent, leaf, **params), None)
ad.primitive_transposes[_move] = _transpose
batching.primitive_batchers[_move] = _batch


def row_values(values: Array, leaf: Array, backend: str) -> Array:
    """float32[rounds, outputs, rows] from values [rounds, trees, leaves, k] and leaves [rounds, trees, rows]."""
    by_leaf, how = lax.collapse(values, 0, 2).swapaxes(1, 2), _Totals(values.shape[2], backend, exact=False)
    by_row = _bind(by_leaf, lax.collapse(leaf, 0, 2), how, to_rows=True)
    # In two steps, as under an explicit mesh a reshape may split axes or merge them, but not both.
    return lax.collapse(by_row.reshape(*values.shape[:2], *by_row.shape[1:]), 1, 3)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def leaf_totals(x: Array, leaf: Array, leaves: int, backend: str) -> Array:
    """The sums of `x` by leaf. They are in fixed point, and so the same on every device."""
    return _bind(x, leaf, _Totals(leaves, backend, exact=True), to_rows=False)


@leaf_totals.defjvp
def _(leaves: int, backend: str, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    tangent = _bind(tangents[0], primals[1], _Totals(leaves, backend, exact=False), to_rows=False)
    return leaf_totals(*primals, leaves, backend), tangent
