"""A traced function of one environment, and its lowering from a jaxpr to a schedule."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from jaxrl.kernels.errors import NoKernelError
from jaxrl.kernels.simulator.graph import UINT, Graph
from jaxrl.kernels.simulator.rules import RULES, check_type, evaluate, flatten, is_key, unflatten
from jaxrl.kernels.simulator.schedule import UNUSED_SLOT, Schedule, schedule


@dataclasses.dataclass(frozen=True)
class Interface:
    """Which of a program's arguments and results its kernel reads and writes.

    Attributes:
        reads: Indices of the arguments that the kernel needs.
        writes: Indices of the results that the kernel computes.
        forwards: For each result, the argument it equals, or None. Other unwritten ones are empty.
    """

    reads: list[int]
    writes: list[int]
    forwards: list[int | None]


@dataclasses.dataclass(frozen=True)
class Plan:
    """A schedule, with the slots of each array that it reads and writes, in row-major order."""

    interface: Interface
    schedule: Schedule
    input_slots: list[list[int]]
    output_slots: list[list[int]]


class Program:
    """A closed jaxpr with concrete constants.

    `examples` maps a key to a pytree of operands that the program may meet, to try a kernel on.
    `plain` is the function of the operands that XLA runs, by default the jaxpr's.

    Raises:
        NoKernelError: If a check without compiling shows that no kernel can be built.
    """

    def __init__(
        self,
        jaxpr: Any,
        examples: Callable[[jax.Array], Any] | None = None,
        plain: Callable[..., Any] | None = None,
    ) -> None:
        if jax.config.values["jax_enable_x64"]:
            raise NoKernelError("JAX is in 64-bit mode")
        if not jax.config.values["jax_threefry_partitionable"]:
            raise NoKernelError("jax_threefry_partitionable is off")
        _check_rules(jaxpr.jaxpr, set())
        self.jaxpr = jaxpr
        self.examples = examples
        self.plain = plain or core.jaxpr_as_fun(jaxpr)

    def __repr__(self) -> str:
        return f"Program({len(self.jaxpr.eqns)} equations)"

    def digest(self) -> str:
        """A hash of the jaxpr and its constants. Not cached, since a NumPy constant can change."""
        return _Digests().of_jaxpr(self.jaxpr)

    def plan(self) -> Plan:
        """Builds the graph and schedules it, which can take seconds."""
        graph = Graph()
        inputs = []
        for aval in self.jaxpr.in_avals:
            check_type(aval)
            dtypes = [UINT, UINT] if is_key(aval) else [aval.dtype.name]
            inputs += unflatten([graph.input(dtype) for dtype in dtypes * aval.size], [aval])
        with np.errstate(all="ignore"):
            outputs = evaluate(graph, _without_dead_code(self.jaxpr), *inputs)

        arguments = {(array.shape, *array.flat): i for i, array in enumerate(inputs) if array.size}
        forwards = [arguments.get((array.shape, *array.flat)) for array in outputs]
        writes = [i for i, array in enumerate(outputs) if array.size and forwards[i] is None]
        written = [[graph.in_memory(node) for node in flatten([outputs[i]])] for i in writes]
        order = schedule(graph.root, [node for nodes in written for node in nodes])

        input_slots = [[order.slot(node) for node in flatten([array])] for array in inputs]
        reads = [i for i, slots in enumerate(input_slots) if set(slots) - {UNUSED_SLOT}]
        return Plan(
            Interface(reads, writes, forwards),
            order,
            input_slots=[input_slots[i] for i in reads],
            output_slots=[[order.slot(node) for node in nodes] for nodes in written],
        )


def _without_dead_code(program: Any) -> Any:
    """A dead node costs no time in the kernel, but it counts towards the limit on its size."""
    wanted = [True] * len(program.out_avals)
    jaxpr, _ = partial_eval.dce_jaxpr(program.jaxpr, wanted, instantiate=True)
    return core.ClosedJaxpr(jaxpr, program.consts)


def _check_rules(jaxpr: Any, checked: set[int]) -> None:
    checked.add(id(jaxpr))
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in RULES:
            place = source_info_util.summarize(eqn.source_info)
            raise NoKernelError(f"the primitive {eqn.primitive.name} has no rule, at {place}")
    for inner in core.subjaxprs(jaxpr):
        if id(inner) not in checked:
            _check_rules(inner, checked)


class _Digests:
    """Hashes all that a kernel depends on. A jaxpr's text lacks its constants, and is slow."""

    def __init__(self) -> None:
        self._known: dict[int, str] = {}
        self._describe_type = functools.cache(str)

    def of_jaxpr(self, program: Any) -> str:
        if id(program) not in self._known:
            self._known[id(program)] = hashlib.sha256(self._text(program).encode()).hexdigest()
        return self._known[id(program)]

    def _text(self, program: Any) -> str:
        jaxpr = getattr(program, "jaxpr", program)
        numbers: dict[Any, int] = {}

        def define(variable: Any) -> str:
            numbers[variable] = len(numbers)
            return self._describe_type(variable.aval)

        def use(atom: Any) -> Any:
            if isinstance(atom, core.Literal):
                return self._describe_type(atom.aval), self._of_array(atom.val)
            return numbers[atom]

        lines: list[Any] = [define(variable) for variable in (*jaxpr.constvars, *jaxpr.invars)]
        lines += [self._of_array(value) for value in getattr(program, "consts", ())]
        for eqn in jaxpr.eqns:
            operands = [use(atom) for atom in eqn.invars]
            params = [(name, self._of_param(value)) for name, value in sorted(eqn.params.items())]
            lines.append((eqn.primitive.name, operands, params, [*map(define, eqn.outvars)]))
        return repr([*lines, *map(use, jaxpr.outvars)])

    def _of_param(self, value: Any) -> Any:
        if isinstance(value, Program):
            return self.of_jaxpr(value.jaxpr)
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return self.of_jaxpr(value)
        if isinstance(value, tuple | list):
            return [self._of_param(part) for part in value]
        # Functions, such as derivative rules, are skipped: their `repr` has a memory address.
        is_code = callable(value) or hasattr(value, "call_wrapped")
        return None if is_code else repr(value)

    def _of_array(self, value: Any) -> str:
        if isinstance(value, jax.core.Tracer):
            raise NoKernelError("an inner function keeps a traced value as a constant")
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                value = jax.random.key_data(value)
        array = np.asarray(value)
        return array.dtype.str + hashlib.sha256(array.tobytes()).hexdigest()
