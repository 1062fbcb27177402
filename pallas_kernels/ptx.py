"""Everything that the kernels need from Pallas's Triton lowering, and the PTX that it cannot express.

Triton has no shared-memory arrays, and JAX 0.11 lowers a vector `atomic_add` of integers to a float add. So shared
memory and atomics are inline PTX. Pallas's own inline assembly is pure, which lets the compiler reorder or repeat
it; the primitive here has side effects. It needs JAX internals, and is the only place that does.

Every tensor given to these functions must have one element per thread: the shape of `lanes(threads)`.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src import effects
from jax._src.lib.triton import dialect
from jax._src.pallas import core as pallas_core
from jax._src.pallas.triton import lowering
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.extend.core import Primitive
from jaxlib.mlir import ir

from pallas_kernels.division import divide_p

# The notice is for the authors of kernels, and a user can do nothing about it.
warnings.filterwarnings("ignore", message="The Pallas Triton backend is deprecated")

program_id = pl.program_id
when = pl.when
barrier = plt.debug_barrier


class _Effect(effects.Effect):
    pass


_EFFECT = _Effect()
pallas_core.kernel_local_effects.add_type(_Effect)
effects.control_flow_allowed_effects.add_type(_Effect)
_instruction = Primitive("ptx")
_instruction.multiple_results = True
_instruction.def_effectful_abstract_eval(
    lambda *args, text, results: ([jax.core.ShapedArray(args[-1].shape, jnp.int32)] * results, {_EFFECT})
)


@lowering.register_lowering(_instruction)
def _lower(context: Any, *args: Any, text: str, results: int) -> Any:
    shape, wide = context.avals_out[0].shape, ir.IntegerType.get_signless(64)
    is_ref = [not isinstance(arg.type, ir.RankedTensorType) for arg in args]
    operands = [
        dialect.splat(ir.RankedTensorType.get(shape, wide), dialect.ptr_to_int(wide, arg)) if ref else arg
        for arg, ref in zip(args, is_ref, strict=True)
    ]
    constraints = ",".join([*["=r"] * results, *("l" if ref else "r" for ref in is_ref)])
    result = ir.RankedTensorType.get(shape, ir.IntegerType.get_signless(32))
    call = dialect.ElementwiseInlineAsmOp([result] * results, text, constraints, False, 1, operands)
    return list(call.results)


@lowering.register_lowering(divide_p)
def _divide(context: Any, a: Any, b: Any) -> Any:
    return dialect.precise_divf(*map(lowering._ensure_ir_value, (a, b), context.avals_in))


def _run(text: str, *values: Any, ref: Any = None) -> Array:
    """Runs `text` in every thread. $0 is the result; then come the address of `ref`, if given, and `values`."""
    tensors = jnp.broadcast_arrays(*(jnp.asarray(value).astype(jnp.int32) for value in values))
    return _instruction.bind(*([] if ref is None else [ref]), *tensors, text=f"{{ {text} }}", results=1)[0]


def lanes(threads: int) -> Array:
    """Each thread's number."""
    return lax.iota(jnp.int32, threads)


def shared_array(words: int, lane: Array) -> Array:
    """The byte address of a new array in shared memory."""
    return _run(f".shared .align 128 .b32 table[{words}]; mov.u32 $0, table;", lane)


def shared_zeros(words: int, lane: Array) -> Array:
    """The same, zeroed. `words` is a multiple of the thread count."""
    address = shared_array(words, lane)
    for first in range(0, words, lane.size):
        shared_store(address + 4 * (first + lane), 0)
    barrier()
    return address


def shared_load(address: Array) -> Array:
    return _run("ld.shared.b32 $0, [$1];", address)


def shared_store(address: Array, value: Array | int, mask: Array | bool = True) -> None:
    _run(".reg .pred p; setp.ne.s32 p, $3, 0; @p st.shared.b32 [$1], $2;", address, value, mask)


def shared_add(address: Array, value: Array) -> None:
    _run("red.shared.add.s32 [$1], $2;", address, value)


def shared_count(address: Array, mask: Array) -> Array:
    """Adds 1 where `mask` holds, and returns the value before; 0 elsewhere."""
    prelude = ".reg .pred p; setp.ne.s32 p, $2, 0; .reg .b32 r; mov.b32 r, 0;"
    return _run(f"{prelude} @p atom.shared.add.s32 r, [$1], 1; mov.b32 $0, r;", address, mask)


_ELEMENT = ".reg .pred p; setp.ne.s32 p, $3, 0; .reg .b64 a; mad.wide.u32 a, $2, 4, $1;"


def global_add(ref: Any, index: Array, value: Array) -> None:
    """Atomically adds each value that is not zero to int32 `ref` at a flat index."""
    _run(f"{_ELEMENT} @p red.global.add.s32 [a], $3;", index, value, ref=ref)


def global_reserve(ref: Any, index: Array, value: Array) -> Array:
    """`global_add` that returns the value before; 0 where it adds nothing."""
    return _run(
        f"{_ELEMENT} .reg .b32 r; mov.b32 r, 0; @p atom.global.add.s32 r, [a], $3; mov.b32 $0, r;",
        index,
        value,
        ref=ref,
    )


def load_pair(ref: Any, index: Array) -> tuple[Array, Array]:
    """Both words of the pair at a flat index of int32[..., 2] `ref`, in one load."""
    text = "{ .reg .b64 a; mad.wide.u32 a, $3, 8, $2; ld.global.v2.b32 {$0, $1}, [a]; }"
    first, second = _instruction.bind(ref, index, text=text, results=2)
    return first, second


def store_pair(ref: Any, index: Array, first: Array, second: Array) -> None:
    """The reverse of `load_pair`."""
    _run(".reg .b64 a; mad.wide.u32 a, $2, 8, $1; st.global.v2.b32 [a], {$3, $4};", index, first, second, ref=ref)


def shuffle(value: Array, source: Array) -> Array:
    """The int32 `value` of the warp's lane `source`, taken modulo 32."""
    return _run("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", value, source)


def load(ref: Any, index: tuple[Any, ...], mask: Array, other: int = 0) -> Array:
    """`ref[index]` where `mask` holds, and `other` elsewhere."""
    return plt.load(ref.at[index], mask=mask, other=jnp.asarray(other, ref.dtype))


def store(ref: Any, index: tuple[Any, ...], value: Array, mask: Array) -> None:
    """Sets `ref[index]` where `mask` holds."""
    plt.store(ref.at[index], value.astype(ref.dtype), mask=mask)


def launch(
    kernel: Callable[..., None], results: Any, grid: tuple[int, ...], threads: int, aliases: Mapping[int, int] = {}
) -> Callable[..., Any]:
    """`kernel` as a function of whole arrays. `aliases` maps inputs to the results that update them in place."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results)
    options = plt.CompilerParams(num_warps=threads // 32, num_stages=1)
    return pl.pallas_call(kernel, shapes, grid=grid, input_output_aliases=dict(aliases), compiler_params=options)
