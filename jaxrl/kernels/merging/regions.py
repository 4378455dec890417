"""On a CPU, makes one kernel of each stretch of small operations.

XLA takes some 15 ms to compile a kernel, however little it computes, and most of a run's kernels
compute a few numbers. XLA compiles a small loop whole, as a call with `xla_cpu_small_call`. A
region is such a call. Matmuls, custom calls and large arrays stay outside, on XLA's threads.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from jaxrl.kernels.dense import primitive as dense
from jaxrl.kernels.merging.loops import cond_as_while, scan_as_while
from jaxrl.kernels.merging.steps import Flat, Step, Value, bind, with_bodies

_LARGEST = 8192
# XLA hands a larger reduction to a library, which a region cannot call.
_LARGEST_REDUCED = 4095
# These cost nothing, so every reader traces them for itself.
_VIEWS = {
    "broadcast_in_dim", "iota", "random_unwrap", "random_wrap", "reshape", "squeeze",
    "stop_gradient",
}  # fmt: skip
_REDUCTIONS = {
    "argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod",
    "reduce_sum",
}  # fmt: skip
_READS = {"dynamic_slice", "gather", "slice"}
_WRITE = "dynamic_update_slice"
_LOOPS_AND_BRANCHES = {"cond", "scan", "while"}
_PLAIN = {
    "abs", "add", "add_any", "and", "atan2", "bitcast_convert_type", "ceil", "clamp",
    "concatenate", "convert_element_type", "copy", "cos", "div", "eq",
    "erf_inv", "exp", "expm1", "floor", "ge", "gt", "integer_pow", "is_finite", "le", "log",
    "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pad", "pow",
    "random_bits", "random_fold_in", "random_seed", "random_split", "rem", "rev", "round", "rsqrt",
    "select_n", "shift_left", "shift_right_logical", "sign", "sin", "split", "sqrt", "square",
    "stack", "sub", "tanh", "transpose", "unstack", "xor",
}  # fmt: skip
_REWRITES = {
    "scan": scan_as_while,
    "cond": cond_as_while,
    # The sums that follow the dense layers' kernel belong in a region.
    "matmuls": lambda equation: functools.partial(dense.on_cpu, **equation.params),
}
_AS_ONE_KERNEL = {"xla_cpu_small_call": "true", "inlineable": "false"}
_DTYPES = {"bool", "float32", "int32", "uint8", "uint32"}


def evaluate(program: Any, *operands: Any) -> Sequence[Any]:
    """Traces a closed jaxpr again, in regions."""
    flat = Flat(program, _REWRITES)
    known = dict(zip(flat.inputs, operands, strict=True))
    phases, last_read = _phases([step for step in flat.steps if not _is_view(step)], flat.outputs)
    for phase in sorted(phases, reverse=True):
        if phase % 2:
            for step in phases[phase]:
                _trace(step, known, in_region=False)
        else:
            made = [value for step in phases[phase] for value in step.results]
            _trace_region(
                phases[phase], [x for x in made if last_read.get(x, phase) < phase], known
            )
    return [_read(value, known) for value in flat.outputs]


def _phases(
    steps: Sequence[Step], outputs: Sequence[Value]
) -> tuple[dict[int, list[Step]], dict[Value, int]]:
    """The steps of each phase, and the last phase that reads each value.

    Phases count down to 0, and the even ones are regions. A step runs as late as it can, so that a
    chain of operations stays with its reader. A step without readers is dropped.
    """
    first_read = {source: -1 for value in outputs for source in _sources(value)}
    last_read = dict(first_read)
    phases: dict[int, list[Step]] = collections.defaultdict(list)
    for step in reversed(steps):
        readers = [first_read[value] for value in step.results if value in first_read]
        if not readers:
            continue
        sources = [source for value in step.operands for source in _sources(value)]
        phase = max(0, *readers)
        phase += phase % 2 == _fits_a_region(step.equation)
        phases[phase].append(step)
        for value in sources:
            first_read[value] = max(first_read.get(value, phase), phase)
            last_read[value] = min(last_read.get(value, phase), phase)
    return {phase: members[::-1] for phase, members in phases.items()}, last_read


def _is_view(step: Step) -> bool:
    is_constant = all(value.given is not None for value in step.operands)
    return step.name in _VIEWS or (is_constant and step.name == "convert_element_type")


def _sources(value: Value) -> list[Value]:
    """The value itself, or those that it is a view of. Constants do not count."""
    if value.step and _is_view(value.step):
        return [source for operand in value.step.operands for source in _sources(operand)]
    return [value] if value.given is None else []


def _fits_a_region(equation: Any) -> bool:
    name = equation.primitive.name
    operands = [atom.aval for atom in equation.invars]
    results = [variable.aval for variable in equation.outvars]
    if not all(map(_has_usual_dtype, (*operands, *results))):
        return False
    # A read or a write in place leaves most of its array alone.
    touched = operands[1:] if name == _WRITE else [*results, *operands[name in _READS :]]
    largest = _LARGEST_REDUCED if name in _REDUCTIONS else _LARGEST
    if any(math.prod(aval.shape) > largest for aval in touched):
        return False
    if name in _LOOPS_AND_BRANCHES or name in ("jit", "custom_jvp_call"):
        bodies = core.jaxprs_in_params(equation.params)
        return all(_fits_a_region(inner) for body in bodies for inner in body.eqns)
    return name == _WRITE or any(name in names for names in (_PLAIN, _VIEWS, _REDUCTIONS, _READS))


def _has_usual_dtype(aval: Any) -> bool:
    return aval.dtype.name in _DTYPES or jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def _trace_region(steps: Sequence[Step], results: Sequence[Value], known: dict[Value, Any]) -> None:
    sources = (source for step in steps for value in step.operands for source in _sources(value))
    inputs = [value for value in dict.fromkeys(sources) if value in known]

    def region(*operands: Any) -> list[Any]:
        inner = dict(zip(inputs, operands, strict=True))
        for step in steps:
            _trace(step, inner, in_region=True)
        return [inner[value] for value in results]

    # XLA folds what is constant, and makes one kernel of one operation anyway.
    if not inputs or (len(steps) == 1 and steps[0].name not in _LOOPS_AND_BRANCHES):
        for step in steps:
            _trace(step, known, in_region=True)
        return
    types = tuple(value.aval for value in results)
    arrays = _region_p.bind(
        *(_read(value, known) for value in inputs), function=region, types=types
    )
    known.update(zip(results, arrays, strict=True))


def _trace(step: Step, known: dict[Value, Any], *, in_region: bool) -> None:
    params = None
    if step.name in _LOOPS_AND_BRANCHES and not in_region:
        params = with_bodies(step.equation, evaluate)
    results = bind(step.equation, [_read(value, known) for value in step.operands], params)
    known.update(zip(step.results, results, strict=True))


def _read(value: Value, known: dict[Value, Any]) -> Any:
    if value.step and value not in known:
        _trace(value.step, known, in_region=True)
    return known.get(value, value.given)


def _lower_region(context: Any, *operands: Any, function: Any, types: Any) -> Any:
    module = context.module_context
    # Their stubs describe other constructors than those that they have.
    dialect: Any = func
    element_of: Any = stablehlo.get_tuple_element
    # XLA aborts on a parameter that simplifying has left unused. So there is one, a tuple, and the
    # region hands back its last part.
    spare = mlir.ir_constant(np.int32(0))
    joined = stablehlo.tuple([*operands, spare])
    result_types = [*(mlir.aval_to_ir_type(module, aval) for aval in types), spare.type]
    with ir.InsertionPoint(module.module.body):
        region = dialect.FuncOp("region", ([joined.type], result_types), visibility="private")
    module.symbol_table.insert(region)
    with ir.InsertionPoint(region.add_entry_block()):
        places = range(len(operands) + 1)
        *parts, last = (element_of(*region.arguments, i) for i in places)
        func.return_([*mlir.lower_fun(function)(context, *parts), last])
    call = dialect.CallOp(region, [joined])
    call.attributes["mhlo.frontend_attributes"] = mlir.ir_attribute(_AS_ONE_KERNEL)
    return list(call.results)[:-1]


_region_p = core.Primitive("region")
_region_p.multiple_results = True
_region_p.def_abstract_eval(lambda *_, function, types: types)
mlir.register_lowering(_region_p, _lower_region)
