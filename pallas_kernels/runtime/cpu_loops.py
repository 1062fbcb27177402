"""Loops that XLA's CPU compiler turns into one native function, and the choice between them and array code.

XLA's runtime takes about 50 ns to start each operation, so a loop over rows crawls unless it is compiled whole. XLA
does that for loops that it judges tiny, by marking a call. `loop` sets the same mark on a loop of any size. The mark is
observed behaviour and no contract, so only the versions of JAX in `_VERSIONS` get it.

A native loop runs on one core. Its body must hold no scatter, sort, branch, custom call or float reduction.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

T = TypeVar("T")
MANY_ROWS = 1 << 12
"""With fewer rows, compiling takes longer than running, and the shorter code is the better."""
_VERSIONS = (0, 10), (0, 13)
REQUIREMENT = "jax>={}.{},<{}.{}".format(*_VERSIONS[0], *_VERSIONS[1])


def is_supported() -> bool:
    """Whether this JAX is known to compile `loop` as a whole."""
    return _VERSIONS[0] <= jax.__version_info__ < _VERSIONS[1]


def loop(count: Any, body: Callable[[Array, T], T], state: T) -> T:
    """`repeat` as one native function. Call it only under `choose`, and not within another.

    XLA aborts the process if the marked call has a parameter that nothing reads, and its own simplifications can leave
    one so. Hence all that `body` closes over is passed explicitly, a barrier hides constants, and the loop's start
    depends on one element of each parameter in a way that XLA cannot see through.
    """
    from jax.experimental.xla_metadata import set_xla_metadata

    carried, structure = jax.tree.flatten(state)
    traced = jax.make_jaxpr(lambda number, *each: jax.tree.leaves(body(number, jax.tree.unflatten(structure, each))))(
        np.int32(0), *carried
    )
    if not all(np.size(array) for array in (*carried, *traced.consts)):
        raise ValueError("A native loop cannot take an empty array.")

    @jax.jit
    def native_loop(count: Array, carried: list[Array], inputs: list[Array]) -> list[Array]:
        corners = [lax.slice(x, (0,) * x.ndim, (1,) * x.ndim).reshape(()) for x in (*carried, *inputs)]
        witness = functools.reduce(lax.bitwise_xor, [corner.astype(jnp.int32) for corner in corners])
        step = jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, inputs))
        return lax.fori_loop(witness & (count >> 31), count, lambda number, each: list(step(number, *each)), carried)

    results = native_loop(*lax.optimization_barrier((jnp.maximum(jnp.int32(count), 0), carried, list(traced.consts))))
    return jax.tree.unflatten(structure, set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false"))


def repeat(count: Any, body: Callable[[Array, T], T], state: T) -> T:
    """`lax.fori_loop` from 0, with an int32 counter."""
    start: Any = np.int32(0)
    return lax.while_loop(lambda at: at[0] < count, lambda at: (at[0] + 1, body(at[0], at[1])), (start, state))[1]


def turns(size: Any, step: int) -> Array:
    """How many steps cover `size`, which is not negative."""
    return lax.div(size + np.int32(step - 1), np.int32(step))


def unravel(number: Array, *shape: int) -> list[Array]:
    """The index that `number` has in an array of this shape."""
    index = []
    for size in reversed(shape):
        index.append(lax.rem(number, np.int32(size)))
        number = lax.div(number, np.int32(size))
    return index[::-1]


def _corner(array: Array, index: Sequence[Any]) -> list[Any]:
    """Unsigned, so that XLA clamps each index at one end only."""
    return [
        np.uint32(each) if isinstance(each, int) else each.astype(jnp.uint32)
        for each in (*index, *[0] * (array.ndim - len(index)))
    ]


def block(array: Array, shape: Sequence[int], *index: Any) -> Array:
    """The part of this shape that starts at `index`. One that would pass the end is moved back."""
    return lax.dynamic_slice(array, _corner(array, index), (1,) * (array.ndim - len(shape)) + tuple(shape)).reshape(
        shape
    )


def read(array: Array, *index: Any) -> Array:
    """`array[index]` for scalar indices."""
    return block(array, array.shape[len(index) :], *index)


def write(array: Array, value: Array, *index: Any) -> Array:
    """`array` with `value` from `index` on."""
    update = value.reshape((1,) * (array.ndim - value.ndim) + value.shape)
    return lax.dynamic_update_slice(array, update, _corner(array, index))


def add(array: Array, value: Array, *index: Any) -> Array:
    """`array` with `value` added from `index` on."""
    return write(array, block(array, value.shape, *index) + value, *index)


def gather(array: Array, *index: Any, width: int | None = None) -> Array:
    """`array[index]` for int32 arrays that index every axis. One out of range, or negative, reads the last entry.

    With `width`, the result has one more axis, of that many entries from the last index on.
    """
    stacked = jnp.stack(jnp.broadcast_arrays(*_corner(array, index)), -1)
    axes, sizes = tuple(range(array.ndim)), (1,) * (array.ndim - 1) + (width or 1,)
    offset, collapsed = ((), axes) if width is None else ((stacked.ndim - 1,), axes[:-1])
    numbers = lax.GatherDimensionNumbers(offset, collapsed, axes)
    # XLA clamps on the CPU, whatever is promised.
    return lax.gather(array, stacked, numbers, sizes, mode="promise_in_bounds")


def join_halves(low: Array, high: Array) -> Array:
    """Two int32 in an int64, so that one addition sums both."""
    return low.astype(jnp.int64) + (high.astype(jnp.int64) << 32)


def split_halves(total: Array, axis: int) -> Array:
    """The two int32 sums within a sum of `join_halves`, along a new axis."""
    both = lax.broadcast_in_dim(
        total, (*total.shape[:axis], 2, *total.shape[axis:]), [k for k in range(total.ndim + 1) if k != axis]
    )
    # A negative low half has borrowed from the high one.
    high = lax.broadcasted_iota(jnp.int64, both.shape, axis)
    return ((both + (high << 31)) >> (high << 5)).astype(jnp.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class _Choice:
    native: Callable[..., list[Array]]
    fallback: Callable[..., list[Array]]
    results: list[Any]
    maps: bool


_choose = Primitive("native_or_fallback")
_choose.multiple_results = True


def _is_ordinary(array: Any) -> bool:
    """Whether it has a known shape, is not empty, and has no type that says how it varies between devices."""
    kind = jax.typeof(array)
    varies = getattr(getattr(kind, "manual_axis_type", None), "varying", getattr(kind, "vma", None))
    return all(isinstance(size, int) and size for size in kind.shape) and not varies


def choose(
    native: Callable[..., T],
    fallback: Callable[..., T],
    results: Any,
    *args: Any,
    wanted: bool = True,
    maps: bool = False,
) -> T:
    """`native(*args)` where native loops are safe, and else `fallback(*args)`. It is not differentiable.

    They are not safe in an export, which another compiler may read, nor in a program that XLA itself divides between
    devices, as it would put collectives inside them.

    Args:
        native: It may call `loop`.
        fallback: It gives the same result without.
        results: A pytree of the shape and type of each result.
        args: Pytrees of all the arrays that the two read.
        wanted: If not, `fallback` runs.
        maps: Whether `native` has no loop, and so can run under `vmap`.
    """
    arrays, inputs = jax.tree.flatten(args)
    if (
        not (wanted and is_supported() and all(map(_is_ordinary, arrays)))
        or jax.sharding.get_abstract_mesh().explicit_axes
    ):
        return fallback(*args)

    def flat(function: Callable[..., T]) -> Callable[..., list[Array]]:
        return lambda *arrays: jax.tree.leaves(function(*jax.tree.unflatten(inputs, arrays)))

    shapes, structure = jax.tree.flatten(results)
    avals = [jax.core.ShapedArray(shape.shape, shape.dtype) for shape in shapes]
    return jax.tree.unflatten(
        structure, _choose.bind(*arrays, choice=_Choice(flat(native), flat(fallback), avals, maps))
    )


def _is_whole(module: Any) -> bool:
    """Whether each device runs the code as it is written, in this process."""
    axes = module.axis_context
    if module.lowering_parameters.for_export:
        return False
    if hasattr(axes, "manual_axes"):
        return all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
    return getattr(axes, "num_devices", None) == 1


def _lower(on_cpu: bool, context: Any, *arrays: Any, choice: _Choice) -> Any:
    if on_cpu and _is_whole(context.module_context):
        # The loops may use int64, whatever the caller's setting.
        with jax.enable_x64(True):
            return mlir.lower_fun(choice.native, multiple_results=True)(context, *arrays)
    return mlir.lower_fun(choice.fallback, multiple_results=True)(context, *arrays)


def _batch(arrays: list[Array], axes: list[int | None], *, choice: _Choice) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    results = [jax.ShapeDtypeStruct((size, *result.shape), result.dtype) for result in choice.results]
    native, fallback = (jax.vmap(way, tuple(axes)) for way in (choice.native, choice.fallback))
    return choose(native, fallback, results, *arrays, wanted=choice.maps, maps=True), [0] * len(results)


_choose.def_impl(lambda *arrays, choice: choice.fallback(*arrays))
_choose.def_abstract_eval(lambda *_, choice: choice.results)
batching.primitive_batchers[_choose] = _batch
mlir.register_lowering(_choose, functools.partial(_lower, False))
mlir.register_lowering(_choose, functools.partial(_lower, True), platform="cpu")
