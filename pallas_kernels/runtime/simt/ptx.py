"""A thread's jaxpr as PTX. Each equation becomes an instruction or a few, and NVIDIA's assembler optimises them.

Float operations name their rounding, which forbids the assembler to fuse or approximate them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from pallas_kernels.runtime.simt import Program
from pallas_kernels.runtime.simt.thread import Space

_TYPES = {np.dtype("int32"): "s32", np.dtype("uint32"): "u32", np.dtype("float32"): "f32", np.dtype(bool): "pred"}
_NARROW = {np.dtype("uint8"): "u8", np.dtype("int16"): "s16", np.dtype(bool): "u8"}
_COPIES = (
    "copy",
    "reshard",
    "bitcast_convert_type",
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "stop_gradient",
    "pvary",
)
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call")
_ON_INTEGERS = {
    **{name: name + ".{}" for name in ("add", "sub", "div", "rem", "min", "max")},
    **{name: name + ".b32" for name in ("and", "or", "xor", "not")},
    **{name: f"setp.{name}.{{}}" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "mul": "mul.lo.{}",
    "neg": "neg.s32",
    "abs": "abs.s32",
    "shift_left": "shl.b32",
    "shift_right_logical": "shr.u32",
    "shift_right_arithmetic": "shr.s32",
}
_ON_FLOATS = {
    **{name: name + ".rn.f32" for name in ("add", "sub", "mul")},
    **{name: name + ".NaN.f32" for name in ("min", "max")},
    **{name: name + ".f32" for name in ("neg", "abs")},
    **{name: f"setp.{name}.f32" for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": "setp.neu.f32",
    "rounded_divide": "div.rn.f32",
}
_ON_FLAGS = {"ne": "xor.pred", **{name: name + ".pred" for name in ("and", "or", "xor", "not")}}
_OPCODES = {"s32": _ON_INTEGERS, "u32": _ON_INTEGERS, "f32": _ON_FLOATS, "pred": _ON_FLAGS}


def _type(variable: Any) -> str:
    if variable.aval.shape or variable.aval.dtype not in _TYPES:
        raise TypeError(f"A thread computes with scalars of 32 bits; got {variable.aval}.")
    return _TYPES[variable.aval.dtype]


class _Writer:
    """Registers are named r<n> (32 bits), p<n> (flags) and a<n> (64-bit addresses)."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.counts = {"r": 0, "p": 0, "a": 0, "label": 0}
        self.known: dict[str, int] = {}
        self.shared: dict[Space, int] = {}
        self.shared_bytes = 0

    def name(self, kind: str) -> str:
        self.counts[kind] += 1
        return f"{kind}{self.counts[kind] - 1}"

    def register(self, type_: str) -> str:
        return self.name("p" if type_ == "pred" else "r")

    def emit(self, opcode: str, *operands: Any) -> None:
        self.lines.append(f"{opcode} {', '.join(map(str, operands))};")

    def value(self, kind: str, opcode: str, *operands: Any) -> str:
        result = self.name(kind)
        self.emit(opcode, result, *operands)
        return result

    def constant(self, value: Any, variable: Any) -> str:
        value = np.asarray(value).astype(variable.aval.dtype)
        bits = int(value) if _type(variable) == "pred" else int(value.view(np.int32))
        result = self.value("p", "mov.pred", bits) if _type(variable) == "pred" else self.value("r", "mov.b32", bits)
        self.known[result] = bits
        return result

    def assign(self, targets: Sequence[str], sources: Sequence[str]) -> None:
        for target, source in zip(targets, sources, strict=True):
            self.emit("mov.pred" if target[0] == "p" else "mov.b32", target, source)

    def copies(self, sources: Sequence[str]) -> list[str]:
        targets = [self.name(source[0]) for source in sources]
        self.assign(targets, sources)
        return targets

    def jaxpr(self, closed: Any, args: Sequence[str]) -> list[str]:
        jaxpr = closed.jaxpr
        names = {v: self.constant(value, v) for v, value in zip(jaxpr.constvars, closed.consts, strict=True)}
        names.update(zip(jaxpr.invars, args, strict=True))

        def read(variable: Any) -> str:
            return self.constant(variable.val, variable) if isinstance(variable, Literal) else names[variable]

        for equation in jaxpr.eqns:
            names.update(zip(equation.outvars, self.equation(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def equation(self, equation: Any, args: list[str]) -> Sequence[str]:
        name, params = equation.primitive.name, equation.params
        results = list(map(_type, equation.outvars))
        if name in _CALLS:
            return self.jaxpr(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], args)
        if name == "while":
            return self.loop(params, args)
        if name == "cond":
            return self.branch(params["branches"], args, results)
        if name == "instruction":
            return self.instruction(params, args, results)
        if name in _COPIES:
            return args
        given = _type(equation.invars[-1])
        if name == "convert_element_type":
            return [self.convert(args[0], given, results[0])]
        if name == "select_n" and _type(equation.invars[0]) == "pred":
            return [self.select(*args)]
        if name == "eq" and given == "pred":
            return [self.value("p", "not.pred", self.value("p", "xor.pred", *args))]
        if name not in _OPCODES[given]:
            raise NotImplementedError(f"A thread cannot compute {name} on {given}.")
        return [self.value("p" if results[0] == "pred" else "r", _OPCODES[given][name].format(given), *args)]

    def convert(self, value: str, old: str, new: str) -> str:
        if old == new or {old, new} == {"s32", "u32"}:
            return value
        if old == "pred":
            return self.value("r", "selp.b32", 0x3F800000 if new == "f32" else 1, 0, value)
        if new == "pred":
            return self.value(
                "p", *(("setp.neu.f32", value, "0f00000000") if old == "f32" else ("setp.ne.b32", value, 0))
            )
        return self.value("r", f"cvt.{'rn' if new == 'f32' else 'rzi'}.{new}.{old}", value)

    def select(self, flag: str, otherwise: str, chosen: str) -> str:
        if chosen[0] == "r":
            return self.value("r", "selp.b32", chosen, otherwise, flag)
        (result,) = self.copies([otherwise])
        self.emit(f"@{flag} mov.pred", result, chosen)
        return result

    def loop(self, params: Any, args: list[str]) -> list[str]:
        tests, split = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, top, end = self.copies(args[split:]), self.name("label"), self.name("label")
        self.emit(f"@!{self.jaxpr(params['cond_jaxpr'], args[:tests] + carry)[0]} bra", end)
        self.lines.append(f"{top}:")
        # One result may be another's old value, so all are read before any is set.
        self.assign(carry, self.copies(self.jaxpr(params["body_jaxpr"], args[tests:split] + carry)))
        self.emit(f"@{self.jaxpr(params['cond_jaxpr'], args[:tests] + carry)[0]} bra", top)
        self.lines.append(f"{end}:")
        return carry

    def branch(self, branches: Sequence[Any], args: list[str], types: list[str]) -> list[str]:
        results, end = list(map(self.register, types)), self.name("label")
        for number, branch in enumerate(branches[:-1]):
            following = self.name("label")
            self.emit(f"@{self.value('p', 'setp.ne.s32', args[0], number)} bra", following)
            self.assign(results, self.jaxpr(branch, args[1:]))
            self.emit("bra", end)
            self.lines.append(f"{following}:")
        self.assign(results, self.jaxpr(branches[-1], args[1:]))
        self.lines.append(f"{end}:")
        return results

    def instruction(self, params: Any, args: list[str], types: list[str]) -> list[str]:
        match params["name"]:
            case "thread":
                return [self.value("r", "mov.u32", "%tid.x")]
            case "block":
                return [self.value("r", "mov.u32", "%ctaid." + "xyz"[params["axis"]])]
            case "barrier":
                self.emit("bar.sync", 0)
                return []
            case "shuffle":
                return [self.value("r", "shfl.sync.idx.b32", *args, 31, -1)]
            case "across_warp":
                return [self.value("r", f"redux.sync.{params['operation']}.s32", *args, -1)]
        return self.access(params["name"], params["space"], args, bool(types))

    def address(self, space: Space, index: Sequence[str]) -> str:
        """Arrays under 2 GiB, and shared ones, need no 64-bit products."""
        size = math.prod(space.shape) * space.dtype.itemsize
        if space.shared and space not in self.shared:
            self.shared[space] = self.shared_bytes
            self.shared_bytes += size + -size % 16
        base, offset = ("pool", self.shared[space]) if space.shared else (f"base{space.number}", 0)
        for axis, place in enumerate(index):
            stride = math.prod(space.shape[axis + 1 :]) * space.dtype.itemsize
            if place in self.known and size < 1 << 31:
                offset += self.known[place] * stride
            elif space.shape[axis] == 1:
                continue
            elif space.shared:
                base = self.value("r", "mad.lo.s32", place, stride, base)
            elif stride < 1 << 31:
                base = self.value("a", "mad.wide.s32", place, stride, base)
            else:
                base = self.value("a", "mad.lo.s64", self.value("a", "cvt.s64.s32", place), stride, base)
        return f"[{base}+{offset}]"

    def access(self, name: str, space: Space, args: list[str], has_results: bool) -> list[str]:
        rank, where = len(space.shape), "shared" if space.shared else "global"
        guard = "" if self.known.get(args[0]) == 1 else f"@{args[0]} "
        address, values = self.address(space, args[1 : 1 + rank]), args[1 + rank :]
        if space.dtype == bool:
            values = [self.convert(values[0], "pred", "s32")]
        if has_results:
            values = self.copies(values)
        kind = (f"v{len(values)}." if len(values) > 1 else "") + _NARROW.get(space.dtype, "b32")
        operand = values[0] if len(values) == 1 else "{" + ", ".join(values) + "}"
        if name == "load":
            self.emit(f"{guard}ld.{where}{'.nc' * space.constant}.{kind}", operand, address)
            return [self.convert(values[0], "s32", "pred")] if space.dtype == bool else values
        if name == "store":
            self.emit(f"{guard}st.{where}.{kind}", address, operand)
        elif has_results:
            self.emit(f"{guard}atom.{where}.{name}.s32", operand, address, operand)
        else:
            self.emit(f"{guard}red.{where}.{name}.s32", address, operand)
        return values if has_results else []


def write(program: Program, first_operand: int) -> str:
    """An inline assembly block whose operands from `first_operand` on are the 64-bit addresses of the arrays."""
    writer = _Writer()
    writer.jaxpr(program.jaxpr, [])
    kinds = {"r": "b32", "p": "pred", "a": "b64"}
    prelude = [
        f"// {program.name}",
        *(f".reg .{kind} {name}<{writer.counts[name] + 1}>;" for name, kind in kinds.items()),
        f".reg .b64 base<{program.arrays}>;",
        *(f"mov.b64 base{number}, ${first_operand + number};" for number in range(program.arrays)),
    ]
    if writer.shared:
        prelude += [
            f".shared .align 128 .b8 memory[{writer.shared_bytes}];",
            ".reg .b32 pool;",
            "mov.u32 pool, memory;",
        ]
    return "\n".join(["{", *prelude, *writer.lines, "}"])
