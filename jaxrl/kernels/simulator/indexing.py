"""Reads, writes and sorts arrays of nodes.

A constant index only picks nodes. A dynamic index becomes a chain of selects, or a load from memory
if the array is large and constant.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxrl.kernels.errors import NoKernelError
from jaxrl.kernels.simulator import maths
from jaxrl.kernels.simulator.graph import (
    BOOL,
    FLOAT,
    INT,
    Array,
    Node,
    array_of,
    each,
    equal,
    is_nan,
    where,
)

# A constant array of at least this size becomes a lookup table in memory.
_TABLE_FROM = 64
# Each position that a dynamic index may take costs a select, where XLA has one load.
_MAX_WINDOWS = 1024

# Where a window starts along each axis.
Start = list[Node | int]
Window = tuple[Any, ...]
_Test = Callable[[Node, int], Node]

select: Callable[..., Any] = np.frompyfunc(where, 3, 1)


def dynamic_slice(operand: Array, start: Start, sizes: Sequence[int]) -> Array:
    """XLA's dynamic slice. An out-of-range start is clamped."""
    return _slicer(operand, sizes)(start)


def dynamic_update_slice(operand: Array, update: Array, start: Start) -> Array:
    """XLA's dynamic update of a slice. An out-of-range start is clamped."""
    result = operand.copy()
    _write(result, update, start, lambda _, new: new, is_kept=None)
    return result


def gather(
    operand: Array,
    indices: Array,
    numbers: lax.GatherDimensionNumbers,
    sizes: Sequence[int],
    fill: Node | None,
) -> Array:
    """XLA's gather. `fill`, if given, replaces the slices that are out of range."""
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    batch_shape = indices.shape[:-1]
    slices: Any = np.empty((*batch_shape, *sizes), object)
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    slice_at = _slicer(operand, sizes)
    for place, start in _starts(operand.ndim, indices, numbers.start_index_map, *batching):
        piece = slice_at(start)
        if fill is not None:
            piece = select(_fits(fill, operand.shape, start, sizes), piece, fill)
        slices[(*place, ...)] = piece
    slices = slices.squeeze(tuple(len(batch_shape) + axis for axis in dropped))
    return np.moveaxis(
        np.asarray(slices), range(len(batch_shape), slices.ndim), numbers.offset_dims
    )


def scatter(
    operand: Array,
    indices: Array,
    updates: Array,
    numbers: lax.ScatterDimensionNumbers,
    combine: Callable[[Any, Any], Any],
    clips: bool,
) -> Array:
    """XLA's scatter, in index order. An out-of-range update is dropped, or clamped if `clips`."""
    batch_rank = indices.ndim - 1
    windows: Any = np.moveaxis(updates, numbers.update_window_dims, range(batch_rank, updates.ndim))
    inserted = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    windows = np.expand_dims(windows, tuple(batch_rank + axis for axis in inserted))
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    result = operand.copy()
    for place, start in _starts(
        operand.ndim, indices, numbers.scatter_dims_to_operand_dims, *batching
    ):
        update = windows[(*place, ...)]
        is_kept = None if clips else _fits(update.flat[0], operand.shape, start, update.shape)
        _write(result, update, start, combine, is_kept)
    return result


def sort(operands: Sequence[Array], axis: int, num_keys: int) -> list[Array]:
    """A stable sort by the first `num_keys` operands, with NaN last."""
    rows = [np.moveaxis(operand, axis, -1) for operand in operands]
    results = [np.empty_like(row) for row in rows]
    for place in np.ndindex(rows[0].shape[:-1]):
        keys = [[sort_key(node) for node in row[place]] for row in rows[:num_keys]]
        order = _smallest(list(zip(*keys, strict=True)), rows[0].shape[-1])
        for row, result in zip(rows, results, strict=True):
            result[place] = [_pick(row[place], index) for index in order]
    return [np.moveaxis(result, -1, axis) for result in results]


def top_k(operand: Array, k: int, axis: int) -> list[Array]:
    """The `k` largest values and their indices. Ties go to the lower index."""
    rows = np.moveaxis(operand, axis, -1)
    values = np.empty((*rows.shape[:-1], k), object)
    indices = np.empty_like(values)
    for place in np.ndindex(rows.shape[:-1]):
        indices[place] = _smallest([(~total_order(node),) for node in rows[place]], k)
        values[place] = [_pick(rows[place], index) for index in indices[place]]
    return [np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)]


def arg_best(row: Sequence[Node], beats: Callable[[Node, Node], Node]) -> Node:
    """The index of the first NaN, or else of the first node that no other `beats`."""
    best = row[0]
    index = best.graph.constant(0, INT)
    for place, node in enumerate(row[1:], start=1):
        is_better = (beats(node, best) | is_nan(node)) & ~is_nan(best)
        best = where(is_better, node, best)
        index = where(is_better, place, index)
    return index


def _slicer(operand: Array, sizes: Sequence[int]) -> Callable[[Start], Array]:
    """A function from a window's start to its contents."""

    @functools.cache
    def table() -> Any:
        dtype = operand.flat[0].dtype
        if operand.size < _TABLE_FROM or any(node.value is None for node in operand.flat):
            return None
        return np.array([node.value for node in operand.flat], dtype)

    def slice_at(start: Start) -> Array:
        varies = any(isinstance(index, Node) and index.value is None for index in start)
        if varies and table() is not None:
            return _looked_up(table(), operand, start, sizes)
        (_, first), *others = _windows(operand.shape, start, sizes, operator.ge)
        result = before = operand[first]
        is_on_line = sum(isinstance(x, Node) and x.value is None for x in start) == 1
        for is_reached, window in others:
            # A run of equal entries needs one select.
            is_same = operand[window] == before if is_on_line else False
            before = operand[window]
            result = each(_unless, is_same, is_reached, before, result)
        return result

    return slice_at


def _unless(is_same: bool, condition: Node, new: Node, old: Node) -> Node:
    return old if is_same else where(condition, new, old)


def _looked_up(table: Any, operand: Array, start: Start, sizes: Sequence[int]) -> Array:
    graph = operand.flat[0].graph
    corner = graph.constant(0, INT)
    for index, length, size in zip(start, operand.shape, sizes, strict=True):
        corner = corner * length + maths.clip(corner.like(index), 0, length - size).to(INT)
    offsets = np.ravel_multi_index(tuple(np.indices(sizes)), operand.shape)

    def entry(offset: tuple[int, ...], place: int) -> Node:
        # A gather is slow, and a model's table often has one value down a whole column.
        spans = zip(offset, operand.shape, sizes, strict=True)
        reached = operand[tuple(slice(x, x + length - size + 1) for x, length, size in spans)]
        first: Node = reached.flat[0]
        is_uniform = all(node is first for node in reached.flat)
        return first if is_uniform else graph.lookup(table, corner + int(place))

    return array_of(list(map(entry, np.ndindex(*sizes), np.ravel(offsets))), sizes)


def _starts(
    rank: int,
    indices: Array,
    indexed_axes: Sequence[int],
    operand_batch_axes: Sequence[int],
    index_batch_axes: Sequence[int],
) -> Iterator[tuple[tuple[int, ...], Start]]:
    """Each place in the batch of indices, and where its window starts in the operand."""
    for place in np.ndindex(indices.shape[:-1]):
        start: Start = [0] * rank
        for axis, index in zip(indexed_axes, indices[place], strict=True):
            start[axis] = index if index.value is None else index.value
        for axis, index_axis in zip(operand_batch_axes, index_batch_axes, strict=True):
            start[axis] = place[index_axis]
        yield place, start


def _windows(
    shape: Sequence[int], start: Start, sizes: Sequence[int], test: _Test = equal
) -> Iterator[tuple[Node | None, Window]]:
    """The windows that `start` may select, each with its condition (None for a single window).

    With `>=` as the `test` of a position, the last window whose condition holds is the right one.
    """
    choices = [
        _positions(index, length - size, test)
        for index, length, size in zip(start, shape, sizes, strict=True)
    ]
    if (count := math.prod(map(len, choices))) > _MAX_WINDOWS:
        raise NoKernelError(
            f"a dynamic index selects among {count:,} positions of a non-constant array"
        )
    for choice in itertools.product(*choices):
        is_here = None
        window = []
        for (matches, position), size in zip(choice, sizes, strict=True):
            window.append(slice(position, position + size))
            if matches is not None:
                is_here = matches if is_here is None else is_here & matches
        yield is_here, (*window, ...)


def _positions(index: Node | int, last: int, test: _Test) -> list[tuple[Node | None, int]]:
    if isinstance(index, Node):
        if index.value is None and last > 0:
            between = [(test(index, position), position) for position in range(1, last)]
            return [(index <= 0, 0), *between, (index >= last, last)]
        index = int(index.value or 0)
    return [(None, min(max(index, 0), last))]


def _fits(any_node: Node, shape: Sequence[int], start: Start, sizes: Sequence[int]) -> Node:
    fits = any_node.graph.constant(True, BOOL)
    for index, length, size in zip(start, shape, sizes, strict=True):
        fits = fits & (index >= 0) & (index <= length - size)
    return fits


def _write(
    target: Array,
    update: Array,
    start: Start,
    combine: Callable[[Any, Any], Any],
    is_kept: Node | None,
) -> None:
    for is_here, window in _windows(target.shape, start, update.shape):
        old = target[window]
        new = combine(old, update)
        for condition in (is_here, is_kept):
            if condition is not None:
                new = select(condition, new, old)
        target[window] = new


def _pick(row: Array, index: Node) -> Node:
    picked: Node = dynamic_slice(row, [index], [1])[0]
    return picked


def total_order(x: Node) -> Node:
    """An integer that orders floats as -NaN < -∞ < -0 < 0 < ∞ < NaN."""
    if x.dtype != FLOAT:
        return x
    bits = x.view(INT)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def sort_key(x: Node) -> Node:
    """An integer in the order of `jnp.sort`, where zeros are equal and NaN comes last."""
    if x.dtype != FLOAT:
        return x
    return total_order(where(is_nan(x), np.nan, where(equal(x, 0), 0, x)))


def _smallest(keys: Sequence[tuple[Node, ...]], count: int) -> list[Node]:
    """The indices of the `count` smallest keys in order, by selection sort."""
    if not keys:
        return []
    graph = keys[0][0].graph
    is_free = [graph.constant(True, BOOL)] * len(keys)
    order = []
    for _ in range(count):
        best = keys[0]
        index = graph.constant(0, INT)
        has_best = is_free[0]
        for place in range(1, len(keys)):
            is_better = is_free[place] & (~has_best | _precedes(keys[place], best))
            best = tuple(where(is_better, *pair) for pair in zip(keys[place], best, strict=True))
            index = where(is_better, place, index)
            has_best = has_best | is_free[place]
        order.append(index)
        is_free = [free & ~equal(index, place) for place, free in enumerate(is_free)]
    return order


def _precedes(left: tuple[Node, ...], right: tuple[Node, ...]) -> Node:
    if len(left) == 1:
        return left[0] < right[0]
    return (left[0] < right[0]) | equal(left[0], right[0]) & _precedes(left[1:], right[1:])
