"""Runs a thread's program through Pallas's Mosaic GPU lowering.

`inline_mgpu` cannot say which refs it writes, and they alone may be updated in place. The primitive here needs JAX
internals.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax._src import state
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.runtime.simt import Program, ptx

_WARPGROUP = 128
_assembly = Primitive("mosaic_assembly")
_assembly.multiple_results = True
_assembly.def_effectful_abstract_eval(
    lambda *refs, text, reads: (
        [],
        {(state.ReadEffect if number < reads else state.WriteEffect)(number) for number in range(len(refs))},
    )
)


@lowering.register_lowering_rule(_assembly, mgpu.LoweringSemantics.Lane)
def _lower(_: Any, *refs: Any, text: str, reads: int) -> list[Any]:
    addresses = [llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(ref)) for ref in refs]
    llvm.inline_asm(ir.Type.parse("!llvm.void"), addresses, text, ",".join("l" * len(refs)), has_side_effects=True)
    return []


def call(program: Program, arrays: Sequence[Array]) -> Sequence[Array]:
    """See `Launcher`."""
    text = ptx.write(program, 0)

    def kernel(*refs: Any) -> None:
        _assembly.bind(*refs, text=text, reads=program.reads)

    mesh = plgpu.Mesh(
        grid=program.grid[::-1],
        grid_names=("z", "y", "x"),
        num_threads=program.threads // _WARPGROUP,
        thread_name="warpgroup",
    )
    kernel.__name__ = program.name
    launch = pl.kernel(
        kernel,
        out_type=list(program.made),
        mesh=mesh,
        name=program.name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
    )

    def run(*arrays: Array) -> list[Array]:
        refs = [jax.new_ref(array) for array in arrays[program.reads :]]
        made = launch(*arrays[: program.reads], *refs)
        return [*map(jax.freeze, refs), *made]

    return jax.jit(run)(*arrays)
