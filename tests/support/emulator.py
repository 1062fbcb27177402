"""Runs a kernel's thread program in NumPy, all threads in lockstep, so that machines with no GPU test the kernels.

It checks every index. It cannot notice a missing barrier, and it does not read the PTX.
"""

import functools
import operator

import jax
import numpy as np
from jax.extend.core import Literal

from pallas_kernels.runtime import simt

GARBAGE = 0x5A5A5A5A


def _quotient(a, b):
    b = np.where(b == 0, np.ones_like(b), b)
    return (a - np.fmod(a, b)) // b


OPERATIONS = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "min": np.minimum,
    "max": np.maximum,
    "div": _quotient,
    "rem": lambda a, b: a - _quotient(a, b) * b,
    "rounded_divide": np.divide,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": lambda a, b: (a.view(np.uint32) >> b.view(np.uint32)).view(a.dtype),
    "select_n": lambda flag, a, b: np.where(flag, b, a),
    **dict.fromkeys(("convert_element_type", "broadcast_in_dim", "copy", "stop_gradient"), lambda x: x),
}


class Machine:
    def __init__(self, program, arrays):
        self.arrays, self.shared, self.grid = arrays, {}, program.grid
        self.blocks = int(np.prod(program.grid))
        self.block, self.thread = np.divmod(np.arange(self.blocks * program.threads), program.threads)

    def spread(self, value, dtype):
        return np.broadcast_to(np.asarray(value).astype(dtype, copy=False), self.block.shape)

    def run(self, closed, args, live):
        jaxpr = closed.jaxpr
        names = {v: self.spread(value, v.aval.dtype) for v, value in zip(jaxpr.constvars, closed.consts, strict=True)}
        names.update(zip(jaxpr.invars, args, strict=True))

        def read(v):
            return self.spread(v.val, v.aval.dtype) if isinstance(v, Literal) else names[v]

        for equation in jaxpr.eqns:
            results = self.step(equation, list(map(read, equation.invars)), live)
            names.update((v, self.spread(x, v.aval.dtype)) for v, x in zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def step(self, equation, args, live):
        name, params = equation.primitive.name, equation.params
        if name in ("jit", "pjit", "custom_jvp_call"):
            return self.run(params.get("jaxpr", params.get("call_jaxpr")), args, live)
        if name == "while":
            tests, split = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = args[split:]
            while (live := live & self.run(params["cond_jaxpr"], args[:tests] + carry, live)[0]).any():
                new = self.run(params["body_jaxpr"], args[tests:split] + carry, live)
                carry = [np.where(live, a, b) for a, b in zip(new, carry, strict=True)]
            return carry
        if name == "cond":
            results = [0] * len(equation.outvars)
            for number, branch in enumerate(params["branches"]):
                if (taken := live & (args[0] == number)).any():
                    new = self.run(branch, args[1:], taken)
                    results = [np.where(taken, a, b) for a, b in zip(new, results, strict=True)]
            return results
        if name == "instruction":
            return self.instruction(params, args, live)
        if name == "bitcast_convert_type":
            return [args[0].view(params["new_dtype"])]
        return [OPERATIONS[name](*args)]

    def instruction(self, params, args, live):
        name = params["name"]
        if name in ("barrier", "shuffle", "across_warp"):
            teams = live.reshape(self.blocks, -1) if name == "barrier" else live.reshape(-1, 32)
            assert (teams.all(1) == teams.any(1)).all(), f"only some threads reach a {name}"
        match name:
            case "thread":
                return [self.thread]
            case "block":
                return [np.unravel_index(self.block, self.grid[::-1])[2 - params["axis"]]]
            case "barrier":
                return []
            case "shuffle":
                return [np.take_along_axis(args[0].reshape(-1, 32), args[1].reshape(-1, 32) & 31, 1).ravel()]
            case "across_warp":
                reduce = {"add": np.sum, "min": np.min, "max": np.max}[params["operation"]]
                return [reduce(args[0].reshape(-1, 32), 1).repeat(32)]
        return self.access(name, params["space"], args, live & args[0], bool(params["results"]))

    def access(self, name, space, args, live, has_results):
        rank, size = len(space.shape), int(np.prod(space.shape))
        place, values = np.ravel_multi_index([i[live] for i in args[1 : 1 + rank]], space.shape), args[1 + rank :]
        assert not (place % len(values)).any(), "a vector is not aligned"
        assert name == "load" or not space.constant, "an array that is only read is written"
        if space.shared:
            if space not in self.shared:
                self.shared[space] = np.full(self.blocks * size, GARBAGE, np.int32)
            memory, place = self.shared[space], place + self.block[live] * size
        else:
            memory = self.arrays[space.number].reshape(-1)
        results = [value.copy() for value in values] if has_results else []
        for k, value in enumerate(values):
            if name == "load":
                results[k][live] = memory[place + k]
            elif name == "store":
                memory[place + k] = value[live]
            else:
                if has_results:
                    results[k][live] = memory[place] + _earlier_sums(place, value[live])
                {"add": np.add, "min": np.minimum}[name].at(memory, place, value[live])
        return results


def _earlier_sums(place, value):
    """What was added at each thread's place before its own turn. The turns come in a shuffled order."""
    order = np.lexsort((np.random.default_rng(0).random(len(place)), place))
    before, result = np.cumsum(value[order]) - value[order], np.empty_like(value)
    result[order] = before - before[np.searchsorted(place[order], place[order])]
    return result


def _execute(program, *arrays):
    arrays = [*map(np.array, arrays), *(np.full(x.shape, GARBAGE).astype(x.dtype) for x in program.made)]
    machine = Machine(program, arrays)
    with np.errstate(all="ignore"):
        machine.run(program.jaxpr, [], np.ones(len(machine.block), bool))
    return arrays[program.reads :]


def _call(program, arrays):
    results = [*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays[program.reads :]), *program.made]
    return jax.pure_callback(functools.partial(_execute, program), results, *arrays)


LAUNCHER = simt.Launcher(_call, processors=2)
