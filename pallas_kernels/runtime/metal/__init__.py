"""The `portable` backend: the XLA operations, rewritten into the forms that Apple's GPUs run.

The Metal plugins, jax-metal and jax-mps, cover only part of StableHLO. Some forms do not compile, and an index out of
bounds can silently hit another element. `forms` has an equal replacement for each such operation, and `rewriting` puts
them into a traced program. So there is no second grower to keep in step.

`restricted` rewrites a whole function. `metal_safe` marks one operation of the code that all backends share.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from pallas_kernels.runtime.metal import forms, rewriting

METAL_PLATFORMS = ("METAL", "mps")
"""As jax-metal and jax-mps name themselves."""


def metal_platform(context: Any) -> str | None:
    """The Metal platform that a lowering rule is called for, if any.

    JAX refuses a rule for a platform whose plugin is not loaded yet, so the default rule has to ask.
    """
    return next(
        (name for name in context.platforms or context.module_context.platforms if name in METAL_PLATFORMS), None
    )


def restricted(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of pytrees of arrays, with only the forms that Metal runs."""
    return rewriting.rewritten(function, forms.RULES)


marked_p = Primitive("metal_safe")


def metal_safe(function: Callable[..., Array], *arrays: Any) -> Array:
    """`function(*arrays)`: restricted on Metal, and the very same operations elsewhere.

    `function` returns one array, and closes over no traced one.
    """
    return marked_p.bind(*arrays, traced=jax.make_jaxpr(function)(*arrays))


def set_at(array: Array, values: Any, *index: Any) -> Array:
    """`array.at[index].set(values)` on any device. An index out of bounds is dropped."""
    return metal_safe(lambda x, new, *at: x.at[at].set(new, mode="drop"), array, values, *index)


def set_on_last_axis(array: Array, values: Any, index: Any) -> Array:
    """`array.at[..., index].set(values)` on any device."""
    return metal_safe(lambda x, new, at: x.at[..., at].set(new), array, values, index)


def _evaluate(traced: Any, *arrays: Array) -> Array:
    return jaxpr_as_fun(traced)(*arrays)[0]


def _run(on_metal: bool, *arrays: Array, traced: Any) -> Array:
    return _evaluate(rewriting.rewrite(traced, forms.RULES) if on_metal else traced, *arrays)


def _lower(context: Any, *arrays: Any, traced: Any) -> Any:
    run = functools.partial(_run, metal_platform(context) is not None, traced=traced)
    return mlir.lower_fun(run, multiple_results=False)(context, *arrays)


def _batch(arrays: list[Array], axes: list[int | None], *, traced: Any) -> tuple[Array, int]:
    return metal_safe(jax.vmap(functools.partial(_evaluate, traced), tuple(axes)), *arrays), 0


def _differentiate(arrays: list[Array], tangents: list[Any], *, traced: Any) -> Any:
    """The derivative is not marked, since it has to be transposed."""
    function = functools.partial(_evaluate, traced)
    tangent = jax.jvp(function, tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))[1]
    return marked_p.bind(*arrays, traced=traced), tangent


marked_p.def_impl(lambda *arrays, traced: _run(jax.default_backend() in METAL_PLATFORMS, *arrays, traced=traced))
marked_p.def_abstract_eval(lambda *_, traced: traced.out_avals[0])
mlir.register_lowering(marked_p, _lower)
batching.primitive_batchers[marked_p] = _batch
ad.primitive_jvps[marked_p] = _differentiate
