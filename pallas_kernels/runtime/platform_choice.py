"""The choice between a function's forms for the CPU and for CUDA and its plain one, made when the call is lowered.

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
from pallas_kernels.runtime import backends
from pallas_kernels.runtime.dispatch import Target, target_of

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class _Choice:
    for_cpu: Callable[..., list[Array]] | None
    for_cuda: Callable[..., list[Array]] | None
    plain: Callable[..., list[Array]]
    results: list[Any]
    by_row: bool


_choose = Primitive("platform_choice")
_choose.multiple_results = True


def _is_ordinary(array: Any) -> bool:
    """Whether it has a known shape, and no type that says how it varies between devices."""
    kind = jax.typeof(array)
    varies = getattr(getattr(kind, "manual_axis_type", None), "varying", getattr(kind, "vma", None))
    return all(isinstance(size, int) for size in kind.shape) and not varies


def choose(
    for_cpu: Callable[..., T] | None,
    plain: Callable[..., T],
    results: Any,
    *args: Any,
    for_cuda: Callable[..., T] | None = None,
    wanted: bool = True,
    by_row: bool = False,
) -> T:
    """`for_cpu(*args)` where the cpu backend can run, and else `plain(*args)`. Derivatives are those of `plain`.

    Args:
        for_cpu: It may call C++.
        plain: It gives the same result on any device.
        results: A pytree of the shape and type of each result.
        args: Pytrees of all the arrays that the two read.
        for_cuda: Where the CUDA kernels can run, `for_cuda(launcher, *args)` does.
        wanted: If not, `plain` runs.
        by_row: Whether the last array and the results have rows first, which are treated alone. Mapping that array
            then only adds rows to one call.
    """
    arrays, inputs = jax.tree.flatten(args)
    # A process with an accelerator keeps the programs that it would have without the cpu backend.
    for_cpu = for_cpu if jax.default_backend() == "cpu" else None
    has_choice = for_cpu or (for_cuda and jax.default_backend() in ("gpu", "cuda"))
    if not (wanted and has_choice and jax.__version_info__ >= (0, 10)):
        return plain(*args)
    if not all(map(_is_ordinary, arrays)) or jax.sharding.get_abstract_mesh().explicit_axes:
        return plain(*args)

    def flat(function: Callable[..., T], first: int = 0) -> Callable[..., list[Array]]:
        return lambda *all_: jax.tree.leaves(function(*all_[:first], *jax.tree.unflatten(inputs, all_[first:])))

    shapes, structure = jax.tree.flatten(results)
    types = [jax.core.ShapedArray(each.shape, each.dtype) for each in shapes]
    choice = _Choice(for_cpu and flat(for_cpu), for_cuda and flat(for_cuda, 1), flat(plain), types, by_row)
    return jax.tree.unflatten(structure, _choose.bind(*arrays, choice=choice))


def _way(choice: _Choice, target: Target) -> Callable[..., list[Array]]:
    if choice.for_cpu and target.calls_cpp and native.is_available():
        return choice.for_cpu
    # XLA cannot divide a kernel between devices.
    may_launch = target.platform == "cuda" and not target.partitioned
    if choice.for_cuda and may_launch and (launch := backends.choose("auto", target).launch):
        return functools.partial(choice.for_cuda, launch)
    return choice.plain


def _lower(platform: str | None, context: Any, *arrays: Any, choice: _Choice) -> Any:
    return mlir.lower_fun(_way(choice, target_of(platform, context)), multiple_results=True)(context, *arrays)


def _batch(arrays: list[Array], axes: list[int | None], *, choice: _Choice) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    if choice.by_row and isinstance(size, int) and size > 0 and set(axes[:-1]) <= {None}:
        rows = jax.lax.collapse(jax.numpy.moveaxis(arrays[-1], axes[-1] or 0, 0), 0, 2)
        results = [jax.ShapeDtypeStruct((rows.shape[0], *result.shape[1:]), result.dtype) for result in choice.results]
        found = choose(choice.for_cpu, choice.plain, results, *arrays[:-1], rows, for_cuda=choice.for_cuda, by_row=True)
        shaped = [each.reshape(size, *own.shape) for each, own in zip(found, choice.results, strict=True)]
        return shaped, [0] * len(shaped)
    results = [jax.ShapeDtypeStruct((size, *result.shape), result.dtype) for result in choice.results]
    for_cpu = choice.for_cpu and jax.vmap(choice.for_cpu, tuple(axes))
    for_cuda = choice.for_cuda and functools.partial(_in_turn, choice.for_cuda, axes)
    return choose(for_cpu, jax.vmap(choice.plain, tuple(axes)), results, *arrays, for_cuda=for_cuda), [0] * len(results)


def _in_turn(for_cuda: Callable[..., list[Array]], axes: list[int | None], launch: Any, *arrays: Array) -> list[Array]:
    """Pallas's own rule for `vmap` would add an axis to the grid, of which a thread's program knows nothing."""

    def one(member: list[Array | None]) -> list[Array]:
        return for_cuda(launch, *(whole if own is None else own for whole, own in zip(arrays, member, strict=True)))

    mapped = [None if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    return jax.lax.map(one, mapped)


def _jvp(primals: list[Array], tangents: list[Any], *, choice: _Choice) -> Any:
    return jax.jvp(choice.plain, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


ad.primitive_jvps[_choose] = _jvp
_choose.def_impl(lambda *arrays, choice: choice.plain(*arrays))
_choose.def_abstract_eval(lambda *_, choice: choice.results)
batching.primitive_batchers[_choose] = _batch
mlir.register_lowering(_choose, functools.partial(_lower, None))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_choose, functools.partial(_lower, _platform), platform=_platform)
