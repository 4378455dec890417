"""Traces a function into a flat list of the primitives that its result depends on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxrl.ops.tracing import expanded

# Primitives that only wrap a program, and the parameter that holds it.
_CALLS = {
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}
_IDENTITIES = ("copy", "copy_p", "name", "optimization_barrier", "stop_gradient")


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array that the graph takes or computes."""

    shape: tuple[int, ...]
    dtype: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One primitive. Its inputs are `Value`s or constants.

    Attributes:
        within: The names of the enclosing jitted functions, such as `clip`, outermost first.
    """

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: Sequence[Any]
    outputs: Sequence[Value]
    within: tuple[str, ...]

    @property
    def name(self) -> str:
        """The primitive's name."""
        return str(self.primitive.name)

    def evaluate(self, *inputs: Any) -> list[jax.Array]:
        """The primitive's outputs for these inputs."""
        result = self.primitive.bind(*inputs, **self.primitive.get_bind_params(self.params))
        return list(result) if self.primitive.multiple_results else [result]


class Graph:
    """The primitives of a function from arrays like `examples` to a pytree of arrays."""

    def __init__(self, function: Callable[..., Any], examples: Sequence[Any]) -> None:
        with jax.default_matmul_precision("highest"):
            program, self.shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
            program = expanded(program)
        self.inputs = [Value(each.shape, each.dtype) for each in program.in_avals]
        steps: list[Step] = []
        self._outputs = _inline(program, self.inputs, (), steps)
        needed, self.steps = _values(self._outputs), []
        for step in reversed(steps):
            if needed.intersection(step.outputs):
                needed |= _values(step.inputs)
                self.steps.append(step)
        self.steps.reverse()

    def run(self, inputs: Sequence[Any], rule: Callable[[Step, list[Any]], Sequence[Any]]) -> Any:
        """Interprets the graph with `rule` on stand-in inputs. Constants arrive as NumPy arrays."""
        known = dict(zip(self.inputs, inputs, strict=True))
        varying = set(self.inputs)

        def read(item: Any) -> Any:
            if not isinstance(item, Value):
                return np.asarray(item)
            return known[item] if item in varying else np.asarray(known[item])

        for step in self.steps:
            if varying & _values(step.inputs):
                varying.update(step.outputs)
                results = rule(step, [*map(read, step.inputs)])
            else:
                given = (known[x] if isinstance(x, Value) else x for x in step.inputs)
                results = step.evaluate(*given)
            known.update(zip(step.outputs, results, strict=True))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), map(read, self._outputs))


def _values(items: Sequence[Any]) -> set[Value]:
    return {item for item in items if isinstance(item, Value)}


def _inline(
    program: Any, inputs: Sequence[Any], within: tuple[str, ...], steps: list[Step]
) -> list[Any]:
    """Appends a program's steps, and returns its outputs."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Any:
        is_literal = isinstance(atom, core.Literal)
        return np.asarray(atom.val, atom.aval.dtype) if is_literal else known[atom]

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        params = equation.params
        given = [*map(read, equation.invars)]
        if name in _CALLS:
            called = (*within, params["name"]) if "name" in params else within
            results = _inline(params[_CALLS[name]], given, called, steps)
        elif name == "cond" and None in (platforms := params.get("branches_platforms") or ()):
            results = _inline(params["branches"][platforms.index(None)], given[1:], within, steps)
        elif name in _IDENTITIES:
            results = given
        else:
            results = [Value(each.aval.shape, each.aval.dtype) for each in equation.outvars]
            steps.append(Step(equation.primitive, params, given, results, within))
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]
