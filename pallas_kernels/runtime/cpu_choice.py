"""The choice between a function's form for the CPU and its plain one, which is made when the call is lowered.

It serves code outside the backends' operations. `dispatch` is for those.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels import native
from pallas_kernels.runtime.dispatch import target_of

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class _Choice:
    for_cpu: Callable[..., list[Array]]
    plain: Callable[..., list[Array]]
    results: list[Any]
    by_row: bool


_choose = Primitive("cpu_or_plain")
_choose.multiple_results = True


def _is_ordinary(array: Any) -> bool:
    """Whether it has a known shape, and no type that says how it varies between devices."""
    kind = jax.typeof(array)
    varies = getattr(getattr(kind, "manual_axis_type", None), "varying", getattr(kind, "vma", None))
    return all(isinstance(size, int) for size in kind.shape) and not varies


def choose(
    for_cpu: Callable[..., T],
    plain: Callable[..., T],
    results: Any,
    *args: Any,
    wanted: bool = True,
    by_row: bool = False,
) -> T:
    """`for_cpu(*args)` where the cpu backend can run, and else `plain(*args)`. Derivatives are those of `plain`.

    Args:
        for_cpu: It may call C++.
        plain: It gives the same result on any device.
        results: A pytree of the shape and type of each result.
        args: Pytrees of all the arrays that the two read.
        wanted: If not, `plain` runs.
        by_row: Whether the last array and the results have rows first, which are treated alone. Mapping that array
            then only adds rows to one call.
    """
    arrays, inputs = jax.tree.flatten(args)
    # A process with an accelerator keeps the programs that it would have without the cpu backend.
    if not (wanted and jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 10)):
        return plain(*args)
    if not all(map(_is_ordinary, arrays)) or jax.sharding.get_abstract_mesh().explicit_axes:
        return plain(*args)

    def flat(function: Callable[..., T]) -> Callable[..., list[Array]]:
        return lambda *arrays: jax.tree.leaves(function(*jax.tree.unflatten(inputs, arrays)))

    shapes, structure = jax.tree.flatten(results)
    types = [jax.core.ShapedArray(each.shape, each.dtype) for each in shapes]
    choice = _Choice(flat(for_cpu), flat(plain), types, by_row)
    return jax.tree.unflatten(structure, _choose.bind(*arrays, choice=choice))


def _lower(platform: str | None, context: Any, *arrays: Any, choice: _Choice) -> Any:
    way = choice.for_cpu if target_of(platform, context).calls_cpp and native.is_available() else choice.plain
    return mlir.lower_fun(way, multiple_results=True)(context, *arrays)


def _batch(arrays: list[Array], axes: list[int | None], *, choice: _Choice) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    if choice.by_row and isinstance(size, int) and size > 0 and set(axes[:-1]) <= {None}:
        rows = jax.lax.collapse(jax.numpy.moveaxis(arrays[-1], axes[-1] or 0, 0), 0, 2)
        results = [jax.ShapeDtypeStruct((rows.shape[0], *result.shape[1:]), result.dtype) for result in choice.results]
        found = choose(choice.for_cpu, choice.plain, results, *arrays[:-1], rows, by_row=True)
        return [each.reshape(size, *own.shape) for each, own in zip(found, choice.results, strict=True)], [0] * len(
            found
        )
    results = [jax.ShapeDtypeStruct((size, *result.shape), result.dtype) for result in choice.results]
    for_cpu, plain = (jax.vmap(way, tuple(axes)) for way in (choice.for_cpu, choice.plain))
    return choose(for_cpu, plain, results, *arrays), [0] * len(results)


def _jvp(primals: list[Array], tangents: list[Any], *, choice: _Choice) -> Any:
    return jax.jvp(choice.plain, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


ad.primitive_jvps[_choose] = _jvp
_choose.def_impl(lambda *arrays, choice: choice.plain(*arrays))
_choose.def_abstract_eval(lambda *_, choice: choice.results)
batching.primitive_batchers[_choose] = _batch
mlir.register_lowering(_choose, functools.partial(_lower, None))
mlir.register_lowering(_choose, functools.partial(_lower, "cpu"), platform="cpu")
