"""A jaxpr as a flat list of steps, with its calls inlined, and how to trace those steps again."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

# Each primitive that only calls a jaxpr, with the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
# Traces a closed jaxpr on its operands.
Evaluate = Callable[..., Sequence[Any]]


@dataclasses.dataclass(eq=False)
class Value:
    """An array: the result of a `step`, or else `given`."""

    aval: Any
    step: "Step | None" = None
    given: Any = None


@dataclasses.dataclass(eq=False)
class Step:
    """An equation, with the values that it reads and gives."""

    equation: Any
    operands: list[Value]
    results: list[Value] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        name: str = self.equation.primitive.name
        return name


class Flat:
    """A closed jaxpr as `steps`, from its `inputs` to its `outputs`.

    `rewrites` maps a primitive's name to a function of the equation, which gives a function to
    trace in the equation's place, or `None`.
    """

    def __init__(self, program: Any, rewrites: Mapping[str, Callable[[Any], Any]]) -> None:
        self._rewrites = rewrites
        self.steps: list[Step] = []
        self.inputs = [Value(aval) for aval in program.in_avals]
        self.outputs = self._inline(program, self.inputs)

    def _inline(self, program: Any, operands: Sequence[Value]) -> list[Value]:
        jaxpr = program.jaxpr
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, constant in zip(jaxpr.constvars, program.consts, strict=True):
            values[variable] = Value(variable.aval, given=constant)

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return Value(atom.aval, given=atom.val) if is_literal else values[atom]

        for equation in jaxpr.eqns:
            results = self._add(Step(equation, [read(atom) for atom in equation.invars]))
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _add(self, step: Step) -> list[Value]:
        equation = step.equation
        if step.name in _CALLS:
            return self._inline(equation.params[_CALLS[step.name]], step.operands)
        if step.name in self._rewrites and (function := self._rewrites[step.name](equation)):
            types = [atom.aval for atom in equation.invars]
            return self._inline(jax.make_jaxpr(function)(*types), step.operands)
        step.results = [Value(variable.aval, step) for variable in equation.outvars]
        self.steps.append(step)
        return step.results


def bind(equation: Any, operands: Sequence[Any], params: Any = None) -> Sequence[Any]:
    """Traces one equation, under its own source line and name scope."""
    primitive = equation.primitive
    source = equation.source_info
    params = primitive.get_bind_params(equation.params if params is None else params)
    with (
        source_info_util.user_context(source.traceback, name_stack=source.name_stack),
        equation.ctx.manager,
    ):
        results = primitive.bind(*operands, **params)
    return results if primitive.multiple_results else [results]


def with_bodies(equation: Any, evaluate: Evaluate) -> dict[str, Any]:
    """The parameters of a loop or a branch, with its jaxprs traced again by `evaluate`."""

    def again(body: Any) -> Any:
        return jax.make_jaxpr(functools.partial(evaluate, body))(*body.in_avals)

    params = dict(equation.params)
    for name in params.keys() & {"jaxpr", "cond_jaxpr", "body_jaxpr"}:
        params[name] = again(params[name])
    if "branches" in params:
        params["branches"] = tuple(map(again, params["branches"]))
    return params
