"""Scans and one-sided branches as while loops, whose every operation can then be merged."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxrl.kernels.merging.words import Words

# A function of an equation's operands that gives its results.
Rewritten = Callable[..., Sequence[Any]]


def scan_as_while(equation: Any, most_stacked: int = 0) -> Rewritten | None:
    """A scan's equation as a while loop, or `None` if the scan is empty or unrolled.

    The loop stacks all `ys` of at most `most_stacked` numbers together, in one write a step.
    """
    body = equation.params["jaxpr"]
    length = equation.params["length"]
    if not length or (length > 1 and equation.params["unroll"] != 1):
        return None
    # JAX's versions name these counts differently, but `xs` and `ys` have an extra axis.
    num_xs = _count_stacked(equation.invars, body.in_avals)
    num_carried = len(equation.outvars) - _count_stacked(equation.outvars, body.out_avals)
    first_x = len(equation.invars) - num_xs
    first_carried = first_x - num_carried
    y_types = body.out_avals[num_carried:]
    rows = Words(y_types, [length > 1 and 0 < length * y.size <= most_stacked for y in y_types])

    def scan(*operands: Any) -> list[Any]:
        def step(time: Any, carry: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            xs = [_index(x, time) for x in operands[first_x:]]
            results = core.jaxpr_as_fun(body)(*operands[:first_carried], *carry, *xs)
            return results[:num_carried], rows.pack(results[num_carried:])

        def advance(so_far: tuple[Any, ...]) -> tuple[Any, ...]:
            count, carry, stacks = so_far
            time = length - 1 - count if equation.params["reverse"] else count
            carry, ys = step(time, carry)
            return count + 1, carry, [_put(*pair, time) for pair in zip(stacks, ys, strict=True)]

        start = list(operands[first_carried:first_x])
        if length == 1:
            end, ys = step(0, start)
            return [*end, *(lax.expand_dims(y, [0]) for y in ys)]
        empty = [_empty_stack(length, row) for row in rows.packed_types]
        _, end, stacks = lax.while_loop(
            lambda so_far: so_far[0] < length, advance, (jnp.int32(0), start, empty)
        )
        return [*end, *(rows.part(stacks, index) for index in range(len(y_types)))]

    return scan


def _count_stacked(atoms: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(atom.aval.ndim > aval.ndim for atom, aval in zip(atoms, inner, strict=True))


def _empty_stack(length: int, row: Any) -> Any:
    varying = row.manual_axis_type.varying if row.manual_axis_type else ()
    return lax.pcast(lax.full((length, *row.shape), 0, row.dtype), tuple(varying), to="varying")


def _index(array: jax.Array, time: Any) -> Any:
    return lax.dynamic_index_in_dim(array, time, keepdims=False, allow_negative_indices=False)


def _put(stack: jax.Array, row: jax.Array, time: Any) -> Any:
    return lax.dynamic_update_index_in_dim(stack, row, time, 0, allow_negative_indices=False)


def cond_as_while(equation: Any) -> Rewritten | None:
    """If one of two branches only passes arrays on, the other as a loop that runs at most once.

    XLA copies each array that a branch passes on, twice, whereas a loop writes in place.
    """
    branches = equation.params["branches"]
    idle = [index for index, branch in enumerate(branches) if _only_passes_on(branch.jaxpr)]
    # `lax.platform_dependent` has its branch chosen before XLA sees it.
    if len(branches) != 2 or not idle or "branches_platforms" in equation.params:
        return None
    passing = branches[idle[0]].jaxpr
    places = [passing.invars.index(result) for result in passing.outvars]

    def cond(index: Any, *operands: Any) -> list[Any]:
        def run(so_far: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            carried = dict(zip(places, so_far[1], strict=True))
            given = (carried.get(place, operand) for place, operand in enumerate(operands))
            return False, core.jaxpr_as_fun(branches[1 - idle[0]])(*given)

        start = index != idle[0], [operands[place] for place in places]
        return lax.while_loop(lambda so_far: so_far[0], run, start)[1]

    return cond


def _only_passes_on(jaxpr: Any) -> bool:
    return all(any(result is given for given in jaxpr.invars) for result in jaxpr.outvars)
