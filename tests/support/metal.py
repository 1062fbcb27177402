"""What the Metal plugins run, as far as can be told without a Mac, and a check of lowered programs against it.

Sources:
    JAX_METAL, JAX_MPS: The text in the plugins' own libraries, from the wheels on PyPI. `strings LIBRARY` shows it.
        In jax-metal, each pattern of the pass "hlo-rewrite-to-mps" names its operation, then its refusals and the MPS
        operations that it makes. In jax-mps, the table of handlers names each operation.
    jax#N, jax-mps#N: Threads at github.com/jax-ml/jax and github.com/tillahoffmann/jax-mps.
"""

import contextlib
import re

import jax
import jax.numpy as jnp
from jax import export, lax
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir

from pallas_kernels.runtime import backends, dispatch, metal
from pallas_kernels.runtime.metal import forms, rewriting

JAX_METAL = "jax-metal 0.1.1, pjrt_plugin_metal_14.dylib"
JAX_MPS = "jax-mps 0.11.1, libpjrt_plugin_mps.dylib"

_BECOMES = """
    abs:absolute add:add and:bitwise_and bitcast_convert:reinterpret_cast broadcast_in_dim:broadcast_to ceil:ceil
    clamp:clamp compare:equal concatenate:concat constant:constant convert:cast divide:divide floor:floor
    gather:gather_nd is_finite:is_finite maximum:maximum minimum:minimum multiply:multiply negate:negative
    not:bitwise_not optimization_barrier:identity or:bitwise_or pad:pad reduce:reduction_sum remainder:modulo
    reshape:reshape reverse:reverse round_nearest_afz:round round_nearest_even:rint scatter:scatter_nd select:select
    shift_left:bitwise_left_shift shift_right_arithmetic:bitwise_right_shift shift_right_logical:bitwise_right_shift
    sign:sign slice:strided_slice sort:sort sqrt:square_root subtract:subtract transpose:permute xor:bitwise_xor
"""
_PATTERNS = {
    "dynamic_slice": "DynamicSliceConverter",
    "dynamic_update_slice": "DynamicUpdateSliceConverter",
    "iota": "IotaConverter",
    "return": "WhileOpPattern, which takes it with the loop",
    "while": "WhileOpPattern",
}
_IN_JAX_METAL = {name: f"mps.{made}" for name, made in (pair.split(":") for pair in _BECOMES.split())} | _PATTERNS

OPERATIONS = {
    "METAL": {f"stablehlo.{name}": f"{JAX_METAL}: {entry}" for name, entry in _IN_JAX_METAL.items()},
    "mps": {f"stablehlo.{name}": f"{JAX_MPS}: the handler of this name" for name in [*_IN_JAX_METAL, "reduce_window"]},
}
"""By platform, the operations allowed and the source of each. `case` is left out because of jax#21601."""
if jax.__version_info__ > (0, 5, 0):
    OPERATIONS["METAL"]["stablehlo.reduce_window"] = (
        "JAX 0.5.0, the last that loads jax-metal, lowers running sums without it (jax#21498), and is tested so"
    )
_STRUCTURE = ("func.func", "func.call", "func.return")

_NOT_EXCLUDED = (
    "jax-metal's page on PyPI excludes float64 and complex types; jax-mps's, float64 and 4- and 8-bit floats"
)
TYPES = dict.fromkeys(("i1", "i8", "ui8", "ui16", "i32", "ui32", "f32"), _NOT_EXCLUDED)
"""64-bit integers are left out as well, since MLX has no scatter for them."""


def _operations(operation):
    for region in operation.regions:
        for block in region:
            for child in block:
                yield child.operation
                yield from _operations(child.operation)


def _body(operation):
    return [each.name.removeprefix("stablehlo.") for each in _operations(operation)][:-1]


def _element(value):
    return str(value.type.element_type)


def _numbers(operation, name):
    """A gather's or scatter's dimension numbers, each as a list."""
    fields = re.findall(r"(\w+) = (\[.*?\]|\d+)", str(operation.attributes[name]))
    return {field: [int(n) for n in re.findall(r"\d+", value)] for field, value in fields}


def _gather(operation):
    indices = operation.operands[1]
    if _element(indices) != "i32":
        yield "indices that are not int32 (jax#21547)"
    if _numbers(operation, "dimension_numbers").get("index_vector_dim", [0]) != [indices.type.rank - 1]:
        yield f"an index vector that is not the last axis ({JAX_METAL}: 'expect indexVectorDim to be the last dim')"


def _scatter(operation):
    if len(operation.results) > 1:
        yield f"several inputs ({JAX_METAL} and {JAX_MPS} both refuse them)"
        return
    _, indices, updates = operation.operands
    if _element(indices) != "i32":
        yield "indices that are not int32 (jax#21590)"
    if _body(operation) not in ([], ["add"], ["minimum"], ["maximum"]):
        yield f"a general update ({JAX_METAL}: 'expect add/min/max/multiply/set mode')"
    numbers = _numbers(operation, "scatter_dimension_numbers")
    # A cautious reading of jax-metal's message. jaxlib turns batching axes into leading entries of each index.
    axes = numbers.get("input_batching_dims", []) + numbers.get("scatter_dims_to_operand_dims", [])
    window = numbers.get("update_window_dims", [])
    if axes != list(range(len(axes))) or window != list(range(updates.type.rank - len(window), updates.type.rank)):
        yield f"indices of other than the leading axes ({JAX_METAL}: 'Transpose is required on data/index'; jax#16326)"


def _reduce(operation):
    if len(operation.results) > 1:
        yield "several operands (jax#21384)"
    elif _body(operation) not in (["add"], ["minimum"], ["maximum"], ["and"], ["or"]):
        yield f"a general reducer ({JAX_MPS}: 'unsupported reduction type')"
    elif _body(operation) in (["and"], ["or"]) and _element(operation.results[0]) != "i1":
        yield f"a bitwise reducer ({JAX_METAL} has only the logical mps.reduction_and and mps.reduction_or)"


def _reduce_window(operation):
    window = list(ir.DenseI64ArrayAttr(operation.attributes["window_dimensions"]))
    cumulative = all(size in (1, whole) for size, whole in zip(window, operation.results[0].type.shape, strict=True))
    if len(operation.results) > 1 or not cumulative or _body(operation) not in (["add"], ["minimum"], ["maximum"]):
        yield f"anything but a running sum, minimum or maximum ({JAX_MPS}: 'unsupported cumulative reduce type')"


def _sort(operation):
    last = list(_operations(operation))[-2]
    if last.name != "stablehlo.compare":
        yield f"several keys (jax-mps#224; {JAX_METAL}: 'Not implemented SortOp with general comparator')"


def _bitcast(operation):
    if operation.operands[0].type.rank != operation.results[0].type.rank:
        yield "a change of width (a precaution: no source says that it works)"


def _shift_right_logical(operation):
    if not _element(operation.results[0]).startswith("u"):
        yield f"a signed operand ({JAX_METAL} turns both right shifts into one operation)"


def _dynamic_slice(operation):
    operand, *starts = operation.operands
    if any(_element(start) != "i32" for start in starts):
        yield "starts that are not int32 (jax#21590)"
    if sum(a != b for a, b in zip(operand.type.shape, operation.results[0].type.shape, strict=True)) > 1:
        yield "a cut along several axes (jax#23931)"


def _dynamic_update_slice(operation):
    if any(_element(start) != "i32" for start in list(operation.operands)[2:]):
        yield "starts that are not int32 (jax#21590)"


_FORMS = {
    "stablehlo.gather": _gather,
    "stablehlo.scatter": _scatter,
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_window": _reduce_window,
    "stablehlo.sort": _sort,
    "stablehlo.bitcast_convert": _bitcast,
    "stablehlo.shift_right_logical": _shift_right_logical,
    "stablehlo.dynamic_slice": _dynamic_slice,
    "stablehlo.dynamic_update_slice": _dynamic_update_slice,
}


def _faults(operation, platform):
    if operation.name not in OPERATIONS[platform] and operation.name not in _STRUCTURE:
        yield "not on the list"
    elif operation.name in _FORMS:
        yield from _FORMS[operation.name](operation)
    arguments = (value for region in operation.regions for block in region for value in block.arguments)
    for value in (*operation.results, *arguments):
        if _element(value) not in TYPES:
            yield f"the type {_element(value)}"


def faults(traced, platform):
    """What `platform` could not run in a traced function, each with the line that made it."""
    lowered = traced.lower(lowering_platforms=(platform,))
    module = lowered.compiler_ir()
    if platform == "METAL" and jax.__version_info__ < (0, 5, 1):
        # This jaxlib sends an old plugin the program as StableHLO 0.19 (GetDefaultStablehloVersion in XLA).
        from jaxlib.xla_extension import mlir

        sent = mlir.serialize_portable_artifact(lowered.as_text(debug_info=True), "0.19.0")
        text = mlir.deserialize_portable_artifact(sent)
        assert "batching_dims" not in text, f"{JAX_METAL} knows no such attribute"
        module = ir.Module.parse(text, module.context)
    return module_faults(module, platform)


def module_faults(module, platform):
    found = set()
    for operation in _operations(module.operation):
        for fault in _faults(operation, platform):
            line = re.search(r"(hessboost_jax|pallas_kernels)/[\w/]+\.py:\d+", str(operation.location).replace('"', ""))
            found.add(f"{operation.name}: {fault}" + (f" at {line[0]}" if line else ""))
    return sorted(found)


def stand_in(function, platform="mps"):
    """`function` as it is traced for Metal, for a device that mishandles every index out of bounds.

    Such a read gives nonsense, as in jax#21393. Such a write is not dropped but lands elsewhere, as in jax-mps#240.
    """
    fill, clip = lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.CLIP

    def gather(*operands, **parameters):
        if parameters["mode"] != fill:
            return lax.gather_p.bind(
                *operands, **parameters | {"mode": fill, "fill_value": operands[0].dtype.type(77).item()}
            )

    def scatter(primitive):
        return lambda *operands, **parameters: primitive.bind(*operands, **parameters | {"mode": clip})

    def dynamic_slice(operand, *starts, slice_sizes):
        result = lax.dynamic_slice_p.bind(operand, *starts, slice_sizes=slice_sizes)
        ends = zip(starts, slice_sizes, operand.shape, strict=True)
        inside = jnp.all(jnp.array([(start >= 0) & (start <= whole - size) for start, size, whole in ends]))
        return jnp.where(inside, result, jnp.full_like(result, 77))

    def members(*arrays, call):
        chosen = mishandled(lambda *inputs: call.function(dispatch.Target(platform), *inputs))
        return jax.tree.leaves(chosen(*call.inputs.unflatten(arrays)))

    def marked(*arrays, traced):
        return jaxpr_as_fun(rewriting.rewrite(traced, forms.RULES))(*arrays)

    def mishandled(function):
        """Marked operations take their plain forms first, or `rules` would reach into them."""
        return rewriting.rewritten(rewriting.rewritten(function, {metal.marked_p.name: marked}), rules)

    scatters = (lax.scatter_p, lax.scatter_add_p, lax.scatter_min_p, lax.scatter_max_p)
    rules = {"gather": gather, "dynamic_slice": dynamic_slice, "members_call": members}
    rules |= {primitive.name: scatter(primitive) for primitive in scatters}

    def run(*arguments):
        arrays, structure = jax.tree.flatten(arguments)
        shapes = []

        def flat(*arrays):
            results, shape = jax.tree.flatten(mishandled(function)(*structure.unflatten(arrays)))
            shapes.append(shape)
            return results

        # An export is the public way to run one platform's lowering on another.
        anywhere = [export.DisabledSafetyCheck.platform()]
        exported = export.export(jax.jit(flat), platforms=[platform], disabled_checks=anywhere)(*arrays)
        return shapes[0].unflatten(jax.jit(exported.call)(*arrays))

    return run


@contextlib.contextmanager
def lowering_for_the_cpu_as_for_metal(monkeypatch):
    """Makes the CPU take the portable forms, for calls that cannot be traced as a whole."""
    portable_backend = backends.load("portable", "mps")
    with monkeypatch.context() as patch:
        patch.setattr(metal, "METAL_PLATFORMS", ("cpu",))
        patch.setattr(backends, "choose", lambda *_: portable_backend)
        patch.setattr(dispatch.Target, "calls_cpp", False)
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()
