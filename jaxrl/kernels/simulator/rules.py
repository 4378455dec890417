"""Evaluates a jaxpr on arrays of nodes, with one rule for each primitive."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxrl.kernels.errors import NoKernelError
from jaxrl.kernels.simulator import indexing, linalg, masks, maths, threefry
from jaxrl.kernels.simulator.graph import (
    BOOL,
    DTYPES,
    INT,
    KEY,
    MAX_NODES,
    UINT,
    Array,
    Graph,
    Node,
    array_of,
    each,
    equal,
    fma,
    key_of,
    not_equal,
    too_large,
    where,
)


class Equation(NamedTuple):
    """What a rule may need besides its operands: the primitive's parameters and result types."""

    graph: Graph
    params: dict[str, Any]
    results: list[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.results[0].shape)

    @property
    def dtype(self) -> str:
        return _dtype_name(self.results[0].dtype)

    def constant(self, value: Any) -> Node:
        """A constant node of the result's dtype."""
        return self.graph.constant(value, self.dtype)


# Takes the equation and the operands, and returns an array or a node, or a list of them.
Rule = Callable[..., Any]


def evaluate(graph: Graph, program: Any, *args: Array) -> list[Array]:
    """Adds the operations of a jaxpr, closed or not, to the graph, and returns its results."""
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.invars, args, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
        values[variable] = _constants(graph, value, variable.aval)

    def read(atom: Any) -> Array:
        if isinstance(atom, core.Literal):
            return _constants(graph, atom.val, atom.aval)
        return values[atom]

    for eqn in jaxpr.eqns:
        equation = Equation(graph, eqn.params, [variable.aval for variable in eqn.outvars])
        for result in equation.results:
            check_type(result)
        results = _apply(eqn.primitive.name, equation, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(name: str, equation: Equation, operands: list[Array]) -> list[Array]:
    """Runs a primitive's rule, and checks the result types, since a later JAX may change them."""
    if not any(aval.size for aval in equation.results):
        return [np.empty(aval.shape, object) for aval in equation.results]
    try:
        given = RULES[name](equation, *operands)
        results = [np.asarray(x) for x in (given if isinstance(given, list | tuple) else [given])]
        for result, aval in zip(results, equation.results, strict=True):
            has_dtype = not result.size or result.flat[0].dtype == _dtype_name(aval.dtype)
            if result.shape != aval.shape or not has_dtype:
                raise TypeError(f"its result should be {aval}")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise NoKernelError(f"the rule for {name} does not cover this use: {error!r}") from error
    return results


def check_type(aval: Any) -> None:
    """Raises `NoKernelError` for an array that a kernel cannot hold."""
    if aval.size > MAX_NODES:
        raise too_large()
    if aval.size and _dtype_name(aval.dtype) not in (*DTYPES, KEY):
        raise NoKernelError(f"it computes in {aval.dtype}, and kernels have 32-bit numbers only")


def is_key(aval: Any) -> bool:
    """Whether an array or abstract value holds JAX's default random keys."""
    return _dtype_name(aval.dtype) == KEY


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype)


def _constants(graph: Graph, value: Any, aval: Any) -> Array:
    check_type(aval)
    if is_key(aval):
        with jax.ensure_compile_time_eval():
            return _wrap_keys(graph.constants(jax.random.key_data(value), UINT))
    return graph.constants(value, _dtype_name(aval.dtype))


# Elementwise


def _elementwise(function: Callable[..., Node]) -> Rule:
    return lambda _, *operands: each(function, *operands)


def _convert(equation: Equation, operand: Array) -> Any:
    return masks.convert(equation.graph, operand, equation.dtype)


def _round(equation: Equation, operand: Array) -> Any:
    to_even = equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return each(maths.round_to_even if to_even else maths.round_away, operand)


def _select_n(which: Node, *cases: Node) -> Node:
    if which.dtype == BOOL:
        return where(which, cases[-1], cases[0])
    result = cases[0]
    for index, case in enumerate(cases[1:], start=1):
        result = where(which >= index, case, result)
    return result


def _logical_shift(shift: Callable[[Node, Node], Node], x: Node, bits: Node) -> Node:
    bits = bits.view(UINT)
    return where(bits < 32, shift(x.view(UINT), bits), 0).view(x.dtype)


def _arithmetic_shift(x: Node, bits: Node) -> Node:
    return (x.view(INT) >> maths.minimum(bits.view(UINT), 31).view(INT)).view(x.dtype)


# Shapes


def _broadcast_in_dim(equation: Equation, operand: Array) -> Array:
    shape = [1] * len(equation.shape)
    for axis, length in zip(equation.params["broadcast_dimensions"], operand.shape, strict=True):
        shape[axis] = length
    result = np.empty(equation.shape, object)
    result[...] = operand.reshape(shape)
    return result


def _reshape(equation: Equation, operand: Array) -> Array:
    if equation.params.get("dimensions") is not None:
        operand = operand.transpose(equation.params["dimensions"])
    return operand.reshape(equation.shape)


def _slice(equation: Equation, operand: Array) -> Any:
    params = equation.params
    strides = params["strides"] or [1] * operand.ndim
    return operand[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _split(equation: Equation, operand: Array) -> list[Array]:
    return np.split(operand, np.cumsum(equation.params["sizes"])[:-1], equation.params["axis"])


def _pad(equation: Equation, operand: Array, padding: Array) -> Array:
    """XLA's pad. Negative padding crops."""
    sources = []
    targets = []
    for axis, (low, _, interior) in enumerate(equation.params["padding_config"]):
        places = low + np.arange(operand.shape[axis]) * (interior + 1)
        is_inside = (places >= 0) & (places < equation.shape[axis])
        sources.append(np.flatnonzero(is_inside))
        targets.append(places[is_inside])
    result = np.full(equation.shape, padding)
    result[np.ix_(*targets)] = operand[np.ix_(*sources)]
    return result


def _iota(equation: Equation) -> Array:
    places = np.indices(equation.shape)[equation.params["dimension"]]
    return equation.graph.constants(places, equation.dtype)


def _zeros(graph: Graph, aval: Any) -> Array:
    dtype = _dtype_name(aval.dtype)
    zero = threefry.seed(graph.constant(0, UINT)) if dtype == KEY else graph.constant(0, dtype)
    return np.full(aval.shape, zero)


# Reductions


def _reduction(reduce_row: Callable[[Equation, list[Node]], Node]) -> Rule:
    def rule(equation: Equation, operand: Array) -> Array:
        axes = equation.params["axes"]
        moved = np.moveaxis(operand, axes, range(-len(axes), 0))
        rows = moved.reshape(math.prod(equation.shape), -1).tolist()
        return array_of([reduce_row(equation, row) for row in rows], equation.shape)

    return rule


def _fold(function: Callable[[Node, Node], Node], identity: Callable[[str], Any]) -> Rule:
    def reduce_row(equation: Equation, row: list[Node]) -> Node:
        return functools.reduce(function, row or [equation.constant(identity(equation.dtype))])

    return _reduction(reduce_row)


def _limits(dtype: str) -> tuple[Any, Any]:
    if dtype in (INT, UINT):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-math.inf, math.inf)


def _arg_best(beats: Callable[[Node, Node], Node]) -> Rule:
    return _reduction(lambda equation, row: indexing.arg_best(row, beats).to(equation.dtype))


def _cumulative(function: Callable[[Node, Node], Node]) -> Rule:
    def rule(equation: Equation, operand: Array) -> Any:
        axis = equation.params["axis"]
        flipped = axis if equation.params["reverse"] else ()
        accumulate = np.frompyfunc(function, 2, 1).accumulate
        return np.flip(accumulate(np.flip(operand, flipped), axis), flipped)

    return rule


# Indexing


def _gather(equation: Equation, operand: Array, indices: Array) -> Array:
    params = equation.params
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    fill = None
    if fills and equation.dtype == KEY:
        fill = key_of(*[equation.graph.constant(np.iinfo(UINT).max, UINT)] * 2)
    elif fills:
        fill = equation.constant(params["fill_value"])
    numbers = params["dimension_numbers"]
    return indexing.gather(operand, indices, numbers, params["slice_sizes"], fill)


def _scatter(combine: Callable[[Node, Node], Node]) -> Rule:
    def rule(equation: Equation, operand: Array, indices: Array, updates: Array) -> Array:
        clips = equation.params["mode"] == lax.GatherScatterMode.CLIP
        numbers = equation.params["dimension_numbers"]
        combine_all = np.frompyfunc(combine, 2, 1)
        if not updates.size:
            return operand
        return indexing.scatter(operand, indices, updates, numbers, combine_all, clips)

    return rule


def _scatter_set(equation: Equation, *operands: Array) -> Any:
    """The rule for `x.at[i].set(y)` and `x.at[i].apply(f)`, which share a primitive."""
    update = equation.params["update_jaxpr"]
    if update is None:
        return _scatter(lambda _, new: new)(equation, *operands)

    def apply(old: Node, new: Node) -> Any:
        return evaluate(equation.graph, update, np.asarray(old), np.asarray(new))[0].item()

    return _scatter(apply)(equation, *operands)


def _dynamic_slice(equation: Equation, operand: Array, *start: Array) -> Array:
    return indexing.dynamic_slice(operand, [index.item() for index in start], equation.shape)


def _dynamic_update_slice(_: Equation, operand: Array, update: Array, *start: Array) -> Array:
    return indexing.dynamic_update_slice(operand, update, [index.item() for index in start])


def _sort(equation: Equation, *operands: Array) -> list[Array]:
    return indexing.sort(operands, equation.params["dimension"], equation.params["num_keys"])


# Linear algebra


def _dot_general(equation: Equation, *operands: Array) -> Any:
    dtype = INT if equation.dtype == BOOL else equation.dtype
    left, right = (masks.convert(equation.graph, operand, dtype) for operand in operands)
    zero = equation.graph.constant(0, dtype)
    (summed, _), _ = numbers = equation.params["dimension_numbers"]
    if left.ndim == right.ndim == len(summed) == 1:
        # XLA sums the elementwise product of two vectors, so a mask selects here too.
        terms = masks.multiply(equation.graph, left, right).tolist()
        product = np.asarray(linalg.total(terms, zero))
    else:
        product = linalg.dot_general(left, right, numbers, zero)
    return _convert(equation, product.reshape(equation.shape))


def _for_each_matrix(function: Callable[..., Any]) -> Rule:
    def rule(equation: Equation, *operands: Array) -> Any:
        results = [np.empty(result.shape, object) for result in equation.results]
        for place in np.ndindex(operands[0].shape[:-2]):
            parts = function(*(operand[place] for operand in operands), **equation.params)
            for result, part in zip(results, parts if len(results) > 1 else [parts], strict=True):
                result[place] = part
        return results

    return rule


def _custom_linear_solve(equation: Equation, *operands: Array) -> list[Array]:
    """Evaluates `solve`. The operands are four functions' constants, then the right-hand side."""
    lengths = equation.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    constants = operands[first : first + lengths.solve]
    solve = equation.params["jaxprs"].solve
    return evaluate(equation.graph, solve, *constants, *operands[sum(lengths) :])


# Random numbers


def _wrap_keys(words: Array) -> Array:
    return each(key_of, words[..., 0], words[..., 1])


def _unwrap_keys(keys: Array) -> Array:
    return array_of([word for key in keys.flat for word in key.args], (*keys.shape, 2))


# Control flow


def _call(parameter: str) -> Rule:
    return lambda equation, *args: evaluate(equation.graph, equation.params[parameter], *args)


def flatten(arrays: Sequence[Array]) -> list[Node]:
    """The scalar nodes of the arrays as one list, with each key as its two words."""
    nodes = (node for array in arrays for node in array.flat)
    return [word for node in nodes for word in (node.args if node.dtype == KEY else [node])]


def unflatten(nodes: Sequence[Node], avals: Sequence[Any]) -> list[Array]:
    """Undoes `flatten`."""
    remaining = iter(nodes)
    arrays = []
    for aval in avals:
        shape = (*aval.shape, 2) if is_key(aval) else aval.shape
        array = array_of(list(itertools.islice(remaining, math.prod(shape))), shape)
        arrays.append(_wrap_keys(array) if is_key(aval) else array)
    return arrays


def _cond(equation: Equation, index: Array, *operands: Array) -> list[Array]:
    graph = equation.graph
    branches = equation.params["branches"]
    if index.item().value is not None:
        return evaluate(graph, branches[index.item().value], *operands)

    def run(branch: Any) -> list[Node]:
        return flatten(evaluate(graph, branch, *operands))

    # A branch without equations costs nothing, so its results serve as the default.
    free = next((branch for branch in branches if not branch.eqns), None)
    results = run(free) if free else flatten([_zeros(graph, aval) for aval in equation.results])
    for number, branch in enumerate(branches):
        if branch is not free:
            taken = equal(index.item(), number)
            results = graph.branch(taken, functools.partial(run, branch), results)
    return unflatten(results, equation.results)


def _while(equation: Equation, *operands: Array) -> list[Array]:
    graph = equation.graph
    params = equation.params
    first_body_constant = params["cond_nconsts"]
    first_carry = first_body_constant + params["body_nconsts"]

    def goes_on(carries: Sequence[Array]) -> Node:
        (flags,) = evaluate(graph, params["cond_jaxpr"], *operands[:first_body_constant], *carries)
        # Under a `vmap` inside the function, the condition has an axis.
        any_flag: Node = functools.reduce(operator.or_, flags.flat)
        return any_flag

    def body(nodes: list[Node]) -> tuple[Node, list[Node]]:
        old = unflatten(nodes, equation.results)
        new = evaluate(
            graph, params["body_jaxpr"], *operands[first_body_constant:first_carry], *old
        )
        if params["cond_jaxpr"].out_avals[0].shape:
            (flags,) = evaluate(graph, params["cond_jaxpr"], *operands[:first_body_constant], *old)
            new = [indexing.select(flags.T, a.T, b.T).T for a, b in zip(new, old, strict=True)]
        return goes_on(new), flatten(new)

    initial = operands[first_carry:]
    results = graph.repeat_while(goes_on(initial), body, flatten(initial))
    return unflatten(results, equation.results)


def _scan(equation: Equation, *operands: Array) -> list[Array]:
    """A scan stays a loop, unless it has stacked inputs or outputs: then it is unrolled."""
    graph = equation.graph
    body = equation.params["jaxpr"]
    length = equation.params["length"]
    # Count xs and ys by their extra axis, since JAX's versions name these counts differently.
    num_xs = sum(a.ndim > b.ndim for a, b in zip(operands, body.in_avals, strict=True))
    num_ys = sum(a.ndim > b.ndim for a, b in zip(equation.results, body.out_avals, strict=True))
    num_carries = len(equation.results) - num_ys
    first_x = len(operands) - num_xs
    constants = operands[: first_x - num_carries]
    carries = list(operands[first_x - num_carries : first_x])

    carry_types = equation.results[:num_carries]

    def step(nodes: list[Node]) -> list[Node]:
        return flatten(evaluate(graph, body, *constants, *unflatten(nodes, carry_types)))

    if length > 1 and not num_xs and not num_ys:
        return unflatten(graph.repeat(length, step, flatten(carries)), carry_types)
    ys = [np.empty(result.shape, object) for result in equation.results[num_carries:]]
    for time in reversed(range(length)) if equation.params["reverse"] else range(length):
        results = evaluate(
            graph, body, *constants, *carries, *(x[time, ...] for x in operands[first_x:])
        )
        carries = results[:num_carries]
        for stacked, y in zip(ys, results[num_carries:], strict=True):
            stacked[time, ...] = y
    return [*carries, *ys]


def _fused(equation: Equation, *operands: Array) -> list[Array]:
    """Inlines a nested fused function into the outer kernel."""
    results = [np.empty(result.shape, object) for result in equation.results]
    for place in np.ndindex(equation.params["batch"]):
        rows = [operand[(*place, ...)] for operand in operands]
        parts = evaluate(equation.graph, equation.params["program"].jaxpr, *rows)
        for result, part in zip(results, parts, strict=True):
            result[(*place, ...)] = part
    return results


def _platform_index(equation: Equation) -> Node:
    """The index of the default branch, since one graph serves all platforms."""
    if None not in equation.params["platforms"]:
        raise NoKernelError("it has a platform_dependent without a default")
    return equation.constant(equation.params["platforms"].index(None))


_ELEMENTWISE: dict[str, Callable[..., Node]] = {
    "abs": operator.abs,
    "acos": maths.acos,
    "add": operator.add,
    "add_any": operator.add,
    "and": operator.and_,
    "asin": maths.asin,
    "atan": lambda x: maths.atan2(x, x.like(1)),
    "atan2": maths.atan2,
    "ceil": lambda x: -maths.floor(-x),
    "clamp": lambda low, x, high: maths.clip(x, low, high),
    "cos": maths.cos,
    "cosh": maths.cosh,
    "div": maths.divide,
    "eq": equal,
    "erf": maths.erf,
    "erf_inv": maths.erf_inv,
    "exp": maths.exp,
    "expm1": maths.expm1,
    "floor": maths.floor,
    "fmuladd": fma,
    "ge": operator.ge,
    "gt": operator.gt,
    "is_finite": maths.is_finite,
    "le": operator.le,
    "le_to": lambda x, y: indexing.total_order(x) <= indexing.total_order(y),
    "log": maths.log,
    "log1p": maths.log1p,
    "log2": lambda x: maths.log(x) / math.log(2),
    "logistic": maths.logistic,
    "lt": operator.lt,
    "lt_to": lambda x, y: indexing.total_order(x) < indexing.total_order(y),
    "max": maths.maximum,
    "min": maths.minimum,
    "ne": not_equal,
    "neg": operator.neg,
    "nextafter": maths.next_after,
    "not": operator.invert,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": operator.or_,
    "polynomial": lambda x, *coefficients: maths.polynomial(x, coefficients),
    "pow": maths.power,
    "random_fold_in": threefry.fold_in,
    "random_seed": threefry.seed,
    "rem": maths.remainder,
    "rsqrt": lambda x: 1 / maths.sqrt(x),
    "select_n": _select_n,
    "shift_left": functools.partial(_logical_shift, operator.lshift),
    "shift_right_arithmetic": _arithmetic_shift,
    "shift_right_logical": functools.partial(_logical_shift, operator.rshift),
    "sign": maths.sign,
    "sin": maths.sin,
    "sqrt": maths.sqrt,
    "square": lambda x: x * x,
    "sub": operator.sub,
    "tan": maths.tan,
    "tanh": maths.tanh,
    "xor": operator.xor,
}

RULES: dict[str, Rule] = {
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "bitcast_convert_type": lambda e, x: each(lambda node: node.view(e.dtype), x),
    "convert_element_type": _convert,
    "integer_pow": lambda e, x: each(maths.integer_power, x, e.params["y"]),
    "mul": lambda e, x, y: masks.multiply(e.graph, x, y),
    "round": _round,
    # Shapes
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda e, *parts: np.concatenate(parts, e.params["dimension"]),
    "empty": lambda e: _zeros(e.graph, e.results[0]),
    "empty2": lambda e: _zeros(e.graph, e.results[0]),
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda e, x: np.flip(x, e.params["dimensions"]),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda e, x: x.reshape(e.shape),
    "stack": lambda e, *parts: np.stack(parts, e.params["axis"]),
    "tile": lambda e, x: np.tile(x, e.params["reps"]),
    "transpose": lambda e, x: x.transpose(e.params["permutation"]),
    "unstack": lambda e, x: list(np.moveaxis(x, e.params["axis"], 0)),
    # Reductions
    "argmax": _arg_best(operator.gt),
    "argmin": _arg_best(operator.lt),
    "cummax": _cumulative(maths.maximum),
    "cummin": _cumulative(maths.minimum),
    "cumprod": _cumulative(operator.mul),
    "cumsum": _cumulative(operator.add),
    "reduce_and": _fold(operator.and_, lambda dtype: ~np.zeros((), dtype)),
    "reduce_max": _fold(maths.maximum, lambda dtype: _limits(dtype)[0]),
    "reduce_min": _fold(maths.minimum, lambda dtype: _limits(dtype)[1]),
    "reduce_or": _fold(operator.or_, lambda _: 0),
    "reduce_prod": _fold(operator.mul, lambda _: 1),
    "reduce_sum": _reduction(lambda e, row: linalg.total(row, e.constant(0))),
    # Indexing
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": _scatter_set,
    "scatter-add": _scatter(operator.add),
    "scatter-max": _scatter(maths.maximum),
    "scatter-min": _scatter(maths.minimum),
    "scatter-mul": _scatter(operator.mul),
    "scatter-sub": _scatter(operator.sub),
    "sort": _sort,
    "top_k": lambda e, x: indexing.top_k(x, e.params["k"], e.params["axis"]),
    # Linear algebra
    "cholesky": _for_each_matrix(linalg.cholesky),
    "custom_linear_solve": _custom_linear_solve,
    "dot_general": _dot_general,
    "lu": _for_each_matrix(linalg.lu),
    "triangular_solve": _for_each_matrix(linalg.triangular_solve),
    # Random numbers
    "random_bits": lambda e, keys: threefry.bits(keys, e.params["shape"]),
    "random_split": lambda e, keys: threefry.split(keys, e.params["shape"]),
    "random_unwrap": lambda _, keys: _unwrap_keys(keys),
    "random_wrap": lambda _, words: _wrap_keys(words),
    # Control flow
    "cond": _cond,
    "custom_jvp_call": _call("call_jaxpr"),
    "custom_vjp_call": _call("call_jaxpr"),
    "fused": _fused,
    "jit": _call("jaxpr"),
    "platform_index": _platform_index,
    "remat2": _call("jaxpr"),
    "scan": _scan,
    "while": _while,
    # Identities
    "copy": lambda _, x: x,
    "device_put": lambda _, *arrays: arrays,
    "optimization_barrier": lambda _, *arrays: arrays,
    "pvary": lambda _, x: x,
    "reshard": lambda _, x: x,
    "stop_gradient": lambda _, x: x,
}
