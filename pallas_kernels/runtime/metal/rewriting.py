"""Replaces operations throughout a traced program, in its loops and calls too. Only the replacements are traced."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

Rules = Mapping[str, Callable[..., Any]]
"""By a primitive's name, `rule(*operands, **parameters)`: its results, or None to leave this use as it is.

A rule must make no array constants, as newer JAX turns those into further operands.
"""


class _KeepError(Exception):
    """A rule declined."""


def _replace(equation: Any, rule: Callable[..., Any]) -> Any:
    """A call of the rule, with the equation's operands and results."""

    @functools.wraps(rule)
    def replacement(*operands: Any) -> Any:
        if (results := rule(*operands, **equation.params)) is None:
            raise _KeepError
        return results

    shapes = (jax.ShapeDtypeStruct(operand.aval.shape, operand.aval.dtype) for operand in equation.invars)
    try:
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*shapes).eqns
    except _KeepError:
        return equation
    return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)


def rewrite(program: Any, rules: Rules) -> Any:
    """A jaxpr with the rules applied. What they return is not rewritten again."""
    done: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(visit, value))
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        # A function that is called in many places stays one function, and one that needs no change stays itself.
        if id(value) not in done:
            if isinstance(value, Jaxpr):
                equations = [visit_equation(each) for each in value.eqns]
                same = all(new is old for new, old in zip(equations, value.eqns, strict=True))
                done[id(value)] = value if same else value.replace(eqns=equations)
            else:
                inner = visit(value.jaxpr)
                done[id(value)] = value if inner is value.jaxpr else value.replace(jaxpr=inner)
        return done[id(value)]

    def visit_equation(equation: Any) -> Any:
        parameters = {name: visit(value) for name, value in equation.params.items()}
        pairs = zip(jax.tree.leaves(parameters), jax.tree.leaves(dict(equation.params)), strict=True)
        if any(new is not old for new, old in pairs):
            equation = equation.replace(params=parameters)
        rule = rules.get(equation.primitive.name)
        return equation if rule is None else _replace(equation, rule)

    return visit(program)


def rewritten(function: Callable[..., Any], rules: Rules) -> Callable[..., Any]:
    """`function` of pytrees of arrays, with the rules applied."""

    def run(*arguments: Any) -> Any:
        program, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        arrays = jaxpr_as_fun(rewrite(program, rules))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), arrays)

    return run
