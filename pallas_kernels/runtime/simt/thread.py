"""What a thread can do besides arithmetic on int32, uint32, float32 and bool scalars.

Threads may take different branches and numbers of turns. All of a block's threads must reach a `barrier`, and all of a
warp's a `shuffle` or an `across_warp`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src import effects
from jax.extend.core import Primitive

T = TypeVar("T")
WARP = 32


class _Effect(effects.Effect):
    pass


_EFFECT = _Effect()
effects.control_flow_allowed_effects.add_type(_Effect)
instruction_p = Primitive("instruction")
instruction_p.multiple_results = True
instruction_p.def_effectful_abstract_eval(
    lambda *_, results, **__: ([jax.core.ShapedArray((), dtype) for dtype in results], {_EFFECT})
)
_INT = np.dtype(np.int32)


def _bind(name: str, *args: Any, results: tuple[np.dtype, ...] = (), **details: Any) -> list[Array]:
    return instruction_p.bind(*args, name=name, results=results, **details)


def _typed(value: Any, dtype: np.dtype) -> Any:
    if isinstance(value, jax.Array):
        return value if value.dtype == dtype else lax.convert_element_type(value, dtype)
    return dtype.type(value)


@dataclasses.dataclass(frozen=True, eq=False)
class Space:
    """An array in global memory, by its place among the kernel's arguments, or one in a block's shared memory."""

    number: int
    shape: tuple[int, ...]
    dtype: np.dtype
    shared: bool
    constant: bool = False

    @property
    def register(self) -> np.dtype:
        """The type of an element once it is loaded."""
        return self.dtype if self.dtype.itemsize == 4 or self.dtype == bool else _INT


class Memory:
    """An array that threads index with scalars. An index must be in bounds wherever its `mask` holds."""

    def __init__(self, space: Space) -> None:
        self.space, self.shape = space, space.shape

    def _access(self, name: str, index: Any, mask: Any, values: Sequence[Any], results: int) -> list[Array]:
        index = index if isinstance(index, tuple) else (index,)
        if len(index) != len(self.shape):
            raise IndexError(f"An array of shape {self.shape} needs {len(self.shape)} indices; got {len(index)}.")
        register = self.space.register
        args = (_typed(mask, np.dtype(bool)), *(_typed(i, _INT) for i in index), *(_typed(v, register) for v in values))
        return _bind(name, *args, results=(register,) * results, space=self.space)

    def load(self, index: Any, mask: Any = True, other: Any = 0) -> Array:
        """The element where `mask` holds, and `other` elsewhere."""
        return self._access("load", index, mask, [other], 1)[0]

    def load_many(self, index: Any, count: int, mask: Any = True) -> list[Array]:
        """2 or 4 consecutive elements of 32 bits, from a flat place that is a multiple of `count`; or zeros."""
        return self._access("load", index, mask, [0] * count, count)

    def store(self, index: Any, *values: Any, mask: Any = True) -> None:
        """Sets one element, or several as in `load_many`."""
        self._access("store", index, mask, values, 0)

    def add(self, index: Any, value: Any, mask: Any = True) -> None:
        """Adds to an int32 atomically."""
        self._access("add", index, mask, [value], 0)

    def reserve(self, index: Any, value: Any, mask: Any = True) -> Array:
        """`add` that returns the element as it was; anything where `mask` does not hold."""
        return self._access("add", index, mask, [value], 1)[0]

    def lower_to(self, index: Any, value: Any, mask: Any = True) -> None:
        """Takes the minimum with an int32 atomically."""
        self._access("min", index, mask, [value], 0)

    def __getitem__(self, index: Any) -> Array:
        return self.load(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.store(index, value)


def shared(*shape: int) -> Memory:
    """A new int32 array that a block's threads share. It starts with any contents."""
    return Memory(Space(0, shape, _INT, shared=True))


def number() -> Array:
    """This thread's number in its block."""
    return _bind("thread", results=(_INT,))[0]


def block(axis: int) -> Array:
    """This block's place on an axis of the grid."""
    return _bind("block", results=(_INT,), axis=axis)[0]


def barrier() -> None:
    """Waits for the block's threads, whose earlier writes are then visible to all of them."""
    _bind("barrier")


def shuffle(value: Array, source: Any) -> Array:
    """The `value` of the warp's lane `source`, taken modulo 32."""
    return _bind("shuffle", value, _typed(source, _INT), results=(value.dtype,))[0]


def across_warp(operation: str, value: Any) -> Array:
    """The "add", "min" or "max" of the warp's int32 values."""
    return _bind("across_warp", _typed(value, _INT), results=(_INT,), operation=operation)[0]


def when(condition: Any) -> Callable[[Callable[[], None]], None]:
    """A decorator that runs a function at once, in the threads where `condition` holds."""
    return lambda function: lax.cond(condition, function, lambda: None)


def loop(start: Any, stop: Any, body: Callable[[Array, T], T], carry: T, step: Any = 1) -> T:
    """`lax.fori_loop` with a step."""
    begin = jnp.asarray(start, jnp.int32), carry
    return lax.while_loop(lambda now: now[0] < stop, lambda now: (now[0] + step, body(*now)), begin)[1]


def divmod_(value: Any, divisor: Any) -> tuple[Array, Array]:
    """`divmod` of values that are not negative."""
    value, divisor = (_typed(x, np.dtype(np.uint32)) for x in (value, divisor))
    quotient = lax.div(value, divisor)
    return quotient.astype(jnp.int32), (value - quotient * divisor).astype(jnp.int32)
