"""Differentiable float32 arithmetic with the same bits on every device.

A loss written with these functions, `+`, `-`, `abs`, comparisons and `jnp.where` gives the same gradients and Hessians
on CPU and CUDA, and so the same model. Use them in place of `*`, `/`, `**` and `jnp.exp`, whose rounding varies.
Write `add(a, b)` where a constant is added to a sum that already holds one, as XLA would regroup them.
Magnitudes below 2**-103 count as zero.

    >>> from hessboost_jax import portable
    >>> float(portable.div(portable.log(portable.exp(3.0)), 2))
    1.5
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from hessboost_jax._numerics import floats

__all__ = [
    "add",
    "div",
    "exp",
    "log",
    "log1p",
    "logsumexp",
    "mul",
    "reciprocal",
    "sigmoid",
    "softmax",
    "softplus",
    "sqrt",
    "square",
    "sum",
]


def _rounded_product(a: Array, b: Array) -> Array:
    return floats.mul(floats.flush(a), floats.flush(b))


# A primitive, because a custom_jvp built on the guarded product would not be linear, and so could not be transposed.
_product = Primitive("portable_mul")
_product.def_impl(_rounded_product)
_product.def_abstract_eval(lambda a, b: a.update(weak_type=False))
mlir.register_lowering(_product, mlir.lower_fun(_rounded_product, multiple_results=False))
ad.defjvp(_product, lambda da, a, b: mul(da, b), lambda db, a, b: mul(a, db))


def _transpose_product(cotangent: Any, a: Any, b: Any) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    return [mul(cotangent, b), None] if ad.is_undefined_primal(a) else [None, mul(a, cotangent)]


def _batch_product(args: tuple[Array, Array], axes: tuple[int | None, int | None]) -> tuple[Array, int]:
    a, b = (x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True))
    return mul(a, b), 0


ad.primitive_transposes[_product] = _transpose_product
batching.primitive_batchers[_product] = _batch_product


def mul(a: ArrayLike, b: ArrayLike) -> Array:
    """a * b, rounded before anything is added to it.

    Returns:
        float32, of the shape that `a` and `b` broadcast to.

    Examples:
        >>> print(hb.portable.mul(jnp.array([1.0, 2.0]), 1.5))
        [1.5 3. ]
    """
    return _product.bind(*jnp.broadcast_arrays(floats.as_float(a), floats.as_float(b)))


def add(a: ArrayLike, b: ArrayLike) -> Array:
    """a + b, which the compiler cannot regroup with other sums.

    Returns:
        float32, of the shape that `a` and `b` broadcast to.

    Examples:
        >>> float(hb.portable.add(hb.portable.add(1.0, 1e8), -1e8))  # The 1 is lost, under jit too.
        0.0
    """
    # Each product with 1 ends in a select, which XLA moves no arithmetic across.
    return mul(mul(a, 1) + mul(b, 1), 1)


def square(x: ArrayLike) -> Array:
    """x * x.

    Returns:
        float32, of the shape of `x`.

    Examples:
        >>> float(hb.portable.square(1.5))
        2.25
    """
    return mul(x, x)


def _differentiable(function: Callable[[Array], Array], slope: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """`function` with the derivative `slope(x, function(x))`."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, value, x: mul(tangent, slope(x, value)))
    return lambda x: wrapped(floats.as_float(x))


_exp = _differentiable(floats.exp, lambda x, y: y)
_log = _differentiable(floats.log, lambda x, y: reciprocal(x))
_log1p = _differentiable(floats.log1p, lambda x, y: reciprocal(add(x, 1)))
_sqrt = _differentiable(floats.sqrt, lambda x, y: div(0.5, y))
_sigmoid = _differentiable(lambda x: floats.sigmoid_pair(x)[0], lambda x, y: mul(y, sigmoid(-x)))
_softplus = _differentiable(floats.softplus, lambda x, y: sigmoid(x))
_div = jax.custom_jvp(floats.div)
_div.defjvps(lambda da, y, a, b: mul(da, reciprocal(b)), lambda db, y, a, b: mul(db, -div(y, b)))


def div(a: ArrayLike, b: ArrayLike) -> Array:
    """a / b, correctly rounded.

    Returns:
        float32, of the shape that `a` and `b` broadcast to.

    Examples:
        >>> print(hb.portable.div(1, 3))
        0.33333334
    """
    return _div(*jnp.broadcast_arrays(floats.as_float(a), floats.as_float(b)))


def reciprocal(x: ArrayLike) -> Array:
    """1 / x, correctly rounded.

    Returns:
        float32, of the shape of `x`.

    Examples:
        >>> float(hb.portable.reciprocal(4))
        0.25
    """
    return div(1, x)


def exp(x: ArrayLike) -> Array:
    """e**x.

    Returns:
        float32, of the shape of `x`, within two units in the last place.

    Examples:
        >>> round(float(hb.portable.exp(1.0)), 5)
        2.71828
    """
    return _exp(x)


def log(x: ArrayLike) -> Array:
    """The natural logarithm.

    Returns:
        float32, of the shape of `x`, within two units in the last place. It is -inf at 0, and NaN below.

    Examples:
        >>> round(float(hb.portable.log(2.0)), 5)
        0.69315
    """
    return _log(x)


def log1p(x: ArrayLike) -> Array:
    """log(1 + x), accurate near zero.

    Returns:
        float32, of the shape of `x`.

    Examples:
        >>> print(f"{hb.portable.log1p(1e-10):.3g}")
        1e-10
    """
    return _log1p(x)


def sqrt(x: ArrayLike) -> Array:
    """The square root, correctly rounded.

    Returns:
        float32, of the shape of `x`. It is NaN below 0.

    Examples:
        >>> float(hb.portable.sqrt(2.25))
        1.5
    """
    return _sqrt(x)


def sigmoid(x: ArrayLike) -> Array:
    """1 / (1 + e**-x).

    Returns:
        float32, of the shape of `x`.

    Examples:
        >>> float(hb.portable.sigmoid(0.0)), float(jax.grad(hb.portable.sigmoid)(0.0))
        (0.5, 0.25)
    """
    return _sigmoid(x)


def softplus(x: ArrayLike) -> Array:
    """log(1 + e**x).

    Returns:
        float32, of the shape of `x`.

    Examples:
        >>> float(hb.portable.softplus(200.0))  # e**200 itself would overflow.
        200.0
    """
    return _softplus(x)


def sum(x: ArrayLike, axis: int = -1) -> Array:
    """A sum in a fixed order over one short axis, such as the outputs of a row.

    Returns:
        float32, of the shape of `x` without `axis`.

    Examples:
        >>> hb.portable.sum(jnp.array([[1.0, 2.0], [3.0, 4.0]])).tolist()
        [3.0, 7.0]
    """
    terms = jnp.moveaxis(floats.as_float(x), axis, 0)
    while terms.shape[0] > 1:
        half = terms.shape[0] // 2
        terms = jnp.concatenate([add(terms[:half], terms[half : 2 * half]), terms[2 * half :]])
    return terms[0]


def _shifted_exp(x: ArrayLike) -> tuple[Array, Array]:
    # Less the largest entry, so that no exponential overflows. The shift cancels, and needs no gradient.
    x = floats.as_float(x)
    top = lax.stop_gradient(jnp.max(x, -1))
    return exp(x - top[..., None]), top


def softmax(x: ArrayLike) -> Array:
    """Softmax over the last axis.

    Returns:
        float32 probabilities, of the shape of `x`.

    Examples:
        >>> hb.portable.softmax(jnp.array([3.0, 3.0])).tolist()
        [0.5, 0.5]
    """
    weights, _ = _shifted_exp(x)
    return div(weights, sum(weights)[..., None])


def logsumexp(x: ArrayLike) -> Array:
    """log(sum(exp(x))) over the last axis.

    Returns:
        float32, of the shape of `x` without its last axis.

    Examples:
        >>> round(float(hb.portable.logsumexp(jnp.array([3.0, 3.0]))), 4)
        3.6931
    """
    weights, top = _shifted_exp(x)
    return add(log(sum(weights)), top)
