"""Runs a thread's program through Pallas's Triton lowering.

Pallas's own inline assembly is pure and takes no refs. The primitive here needs JAX internals.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax._src import effects
from jax._src.lib.triton import dialect
from jax._src.pallas import core as pallas_core
from jax._src.pallas.triton import lowering
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.extend.core import Primitive
from jaxlib.mlir import ir

from pallas_kernels.runtime.simt import Program, ptx

# The notice is for the authors of kernels, and a user can do nothing about it.
warnings.filterwarnings("ignore", message="The Pallas Triton backend is deprecated")


class _Effect(effects.Effect):
    pass


_EFFECT = _Effect()
pallas_core.kernel_local_effects.add_type(_Effect)
_assembly = Primitive("triton_assembly")
_assembly.multiple_results = True
_assembly.def_effectful_abstract_eval(lambda *_, text: ([], {_EFFECT}))


@lowering.register_lowering(_assembly)
def _lower(_: Any, *refs: Any, text: str) -> list[Any]:
    """Every thread runs an operation on scalars, once."""
    addresses = [dialect.ptr_to_int(ir.IntegerType.get_signless(64), ref) for ref in refs]
    constraints = ",".join(["=r", *"l" * len(refs)])
    dialect.ElementwiseInlineAsmOp([ir.IntegerType.get_signless(32)], text, constraints, False, 1, addresses)
    return []


def call(program: Program, arrays: Sequence[Array]) -> Sequence[Array]:
    """See `Launcher`."""
    updated = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays[program.reads :]]
    text = ptx.write(program, 1)

    def kernel(*refs: Any) -> None:
        _assembly.bind(*refs[: program.reads], *refs[len(arrays) :], text=text)

    return pl.pallas_call(
        kernel,
        [*updated, *program.made],
        grid=program.grid,
        input_output_aliases={program.reads + number: number for number in range(len(updated))},
        compiler_params=plt.CompilerParams(num_warps=program.threads // 32, num_stages=1),
        name=program.name,
    )(*arrays)
