"""A stack of dense layers, forward and backward, as blocks of matmuls.

Both directions split the rows alike, so that a core finds the activations that it computed. The
split depends only on the shapes, so no result depends on the number of cores or seeds. All arrays
start with the axes `batch`.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxrl._platform.transposes import Arrays
from jaxrl.kernels.dense.matmuls import (
    SCRATCH,
    TILE_ROWS,
    Call,
    Finish,
    Matmul,
    Matrix,
    Normalize,
    NormalizeVjp,
    Work,
    padded,
    strip,
)

Batch = tuple[int, ...]
# Indices into a stack's arrays: its input, and then each layer's `Weights`.
Indices = tuple[int, ...]

ACTIVATIONS = {"relu": Finish.RELU, "tanh": Finish.TANH}
_SLOPES = {"relu": Finish.RELU_SLOPE, "tanh": Finish.TANH_SLOPE}
# The rows of a `NormalizeVjp`'s sums.
_OF_NORM = "scale", "shift", "bias"
# A pass copies the weights, which does not pay off for fewer rows.
_FEWEST_ROWS = 8
# Few enough rows for the activations to stay in the L2 cache.
_ROWS_PER_PASS = 256
# Multiplications that take as long as waking a thread.
_WORK_PER_BLOCK = 200_000
# Each block has separate gradients, which must be summed.
MOST_BLOCKS = 8


class Weights(NamedTuple):
    """A layer's `[in, out]` kernel and its bias, and the parameters of any LayerNorm."""

    kernel: Any
    bias: Any
    scale: Any = None
    shift: Any = None


class Kept(NamedTuple):
    """The residuals of a layer for its backward pass. The last three belong to any LayerNorm."""

    input: Any
    kernel: Any
    scale: Any = None
    standardized: Any = None
    inverse_std: Any = None


Parts = TypeVar("Parts", Weights, Kept)


class Stack(NamedTuple):
    """What follows each layer but the last: any LayerNorm, and then `jax.nn`'s activation."""

    activation: str
    layer_norm: bool

    def layers(self, kind: type[Parts], flat: Sequence[Any]) -> list[Parts]:
        """Groups a flat list of the layers' parts."""
        size = len(kind._fields) if self.layer_norm else 2
        return [kind(*flat[first : first + size]) for first in range(0, len(flat), size)]

    def locate(self, index: int) -> tuple[int, str]:
        """The layer and the field of `Weights` at one of the `Indices`."""
        layer, field = divmod(index - 1, len(Weights._fields) if self.layer_norm else 2)
        return layer, Weights._fields[field]


def are_possible(rows: int, widths: Sequence[int]) -> bool:
    """Whether the kernel supports this batch size and these widths, the input's included."""
    largest = max(rows, MOST_BLOCKS * max(widths[1:])) * padded(max(widths))
    fits = _rows_in_scratch(widths) >= _FEWEST_ROWS and largest < 2**31
    return fits and rows >= _FEWEST_ROWS and all(widths)


def forward(arrays: Arrays, batch: Batch, *, stack: Stack, keeps_hidden: bool) -> Arrays:
    """The forward pass: the hidden layers' outputs, if `keeps_hidden`, and then the last output.

    With LayerNorm, each hidden output is preceded by its `standardized` and its `inverse_std`.
    """
    call = Call(arrays, batch)
    x, *weights = call.arguments
    layers = stack.layers(Weights, weights)
    widths = [x.columns, *(layer.kernel.columns for layer in layers)]
    blocks = _cut(x.rows, widths)
    activation = ACTIVATIONS.get(stack.activation, Finish.NONE)
    unread = call.scratch(1, 1).repeated(x.rows)

    # Hidden outputs that are not kept alternate between two buffers, which stay in the cache.
    widest = max(widths[1:-1], default=0)
    turns = [call.scratch(_most_rows(blocks), widest) for _ in range(2)]

    def make_hidden(index: int, width: int) -> tuple[Matrix, Matrix, Matrix]:
        if not keeps_hidden:
            first, second = (matrix._replace(columns=width) for matrix in turns)
            output = second if stack.layer_norm or index % 2 else first
            return first, unread, output
        if stack.layer_norm:
            return call.result(x.rows, width), call.column(x.rows), call.result(x.rows, width)
        output = call.result(x.rows, width)
        return output, unread, output

    hidden = [make_hidden(*layer) for layer in enumerate(widths[1:-1])]
    last = call.result(x.rows, widths[-1], depth=widths[-2])

    def one_pass(span: range) -> list[Work]:
        work: list[Work] = []
        below = rows_of(x, span)
        for layer, matrices in zip(layers, hidden, strict=False):
            sums, inverse_std, output = (rows_of(matrix, span) for matrix in matrices)
            bias = layer.bias.repeated(len(span))
            if stack.layer_norm:
                work.append(Matmul(below, layer.kernel, sums, bias))
                work.append(
                    Normalize(sums, layer.scale, layer.shift, inverse_std, output, activation)
                )
            else:
                work.append(Matmul(below, layer.kernel, output, bias, activation))
            below = output
        kernel, bias, *_ = layers[-1]
        return [*work, Matmul(below, kernel, rows_of(last, span), bias.repeated(len(span)))]

    return call.run([[x for span in block for x in one_pass(span)] for block in blocks])


def backward(arrays: Arrays, batch: Batch, *, stack: Stack, wanted: Indices) -> Arrays:
    """The cotangents of the `wanted` arrays of the stack.

    `arrays` has the output's cotangent, and then each layer's `Kept`.
    """
    call = Call([*arrays, jnp.ones((*batch, 1), jnp.float32)], batch)
    last, *kept, one = call.arguments
    layers = stack.layers(Kept, kept)
    inputs = [layer.input for layer in layers]
    blocks = _cut(last.rows, [*(x.columns for x in inputs), last.columns])
    # The cotangents of the layers' matmuls.
    deltas = [*(call.scratch(_most_rows(blocks), x.columns) for x in inputs[1:]), last]
    of_input = None
    if 0 in wanted:
        of_input = call.result(last.rows, inputs[0].columns, depth=deltas[0].columns)
    normalized = inputs[1:] if stack.layer_norm else []
    of_norms = [call.result(len(blocks) * len(_OF_NORM), x.columns) for x in normalized]
    summed = list(itertools.product(range(len(normalized)), _OF_NORM))

    # A weight's gradient is left.T @ right, or the transpose of that where it fills tiles better.
    places = [stack.locate(index) for index in wanted if index]
    products = {}
    for layer, field in (place for place in places if place not in summed):
        left = one.repeated(last.rows) if field == "bias" else inputs[layer]
        right = deltas[layer]
        is_flipped = _tiles(right, left) < _tiles(left, right) and field == "kernel"
        left, right = (right, left) if is_flipped else (left, right)
        by_block = call.result(len(blocks) * left.columns, right.columns)
        products[layer, field] = left, right, by_block, is_flipped

    def one_pass(block: int, span: range) -> list[Work]:
        work: list[Work] = []
        continues = span != blocks[block][0]
        for index in reversed(range(len(layers) - 1)):
            layer, above = layers[index : index + 2]
            delta, delta_above = (rows_of(x, span) for x in deltas[index : index + 2])
            slope = _SLOPES[stack.activation]
            work.append(
                Matmul(
                    delta_above,
                    above.kernel.transposed(),
                    delta,
                    None,
                    slope,
                    rows_of(above.input, span),
                )
            )
            if stack.layer_norm:
                standardized, inverse_std = (rows_of(x, span) for x in layer[-2:])
                sums = of_block(of_norms[index], block, len(blocks))
                work.append(
                    NormalizeVjp(standardized, layer.scale, sums, inverse_std, delta, continues)
                )
        if of_input:
            work.append(
                Matmul(
                    rows_of(deltas[0], span), layers[0].kernel.transposed(), rows_of(of_input, span)
                )
            )
        for left, right, by_block, _ in products.values():
            out = of_block(by_block, block, len(blocks))
            so_far = out if continues else None
            work.append(Matmul(rows_of(left, span).transposed(), rows_of(right, span), out, so_far))
        return work

    results = call.run(
        [[x for span in spans for x in one_pass(block, span)] for block, spans in enumerate(blocks)]
    )
    pulled = [results.pop(0)] if of_input else []
    totals = [sum_of_blocks(result, len(blocks)) for result in results]
    sums = [row for _ in of_norms for row in jnp.unstack(totals.pop(0), axis=-2)]
    gradients = dict(zip(summed, sums, strict=True))
    for total, ((layer, field), (*_, is_flipped)) in zip(totals, products.items(), strict=True):
        total = total.mT if is_flipped else total
        gradients[layer, field] = total[..., 0, :] if field == "bias" else total
    return [*pulled, *(gradients[place] for place in places)]


def of_block(by_block: Matrix, block: int, count: int) -> Matrix:
    """One block's part of a result that stacks the sums of `count` blocks."""
    rows = by_block.rows // count
    return by_block.between(block * rows, (block + 1) * rows)


def sum_of_blocks(by_block: jax.Array, count: int) -> jax.Array:
    """The total of a result that stacks the sums of `count` blocks."""
    first, *rest = jnp.split(by_block, count, axis=-2)
    return sum(rest, first)


def split_into_blocks(rows: int, work: int, *, most: int) -> list[range]:
    """Splits rows that take `work` multiplications in all, for the threads."""
    wanted = min(work // _WORK_PER_BLOCK, most, MOST_BLOCKS)
    # A power of two divides evenly among most machines' cores.
    return _divide(range(rows), 2 ** (max(wanted, 1).bit_length() - 1))


def _cut(rows: int, widths: Sequence[int]) -> list[list[range]]:
    """Splits the rows into blocks, and each block into passes."""
    work = rows * sum(fan_in * padded(width) for fan_in, width in itertools.pairwise(widths))
    blocks = split_into_blocks(rows, work, most=max(rows // 256, 2))
    most = min(_ROWS_PER_PASS, _rows_in_scratch(widths))
    return [_divide(block, -(-len(block) // most)) for block in blocks]


def _divide(rows: range, count: int) -> list[range]:
    edges = [len(rows) * index // count for index in range(count + 1)]
    return [rows[top:bottom] for top, bottom in itertools.pairwise(edges)]


def _most_rows(blocks: Sequence[Sequence[range]]) -> int:
    return max(len(span) for block in blocks for span in block)


def _rows_in_scratch(widths: Sequence[int]) -> int:
    strides = [padded(width) + strip() for width in widths[1:-1]] or [strip()]
    # One row is for numbers that nothing reads.
    return (SCRATCH - strip()) // max(sum(strides), 2 * max(strides))


def rows_of(matrix: Matrix, span: range) -> Matrix:
    """The rows of a matrix that a pass uses. A scratch matrix holds only those rows."""
    return matrix.between(span.start, span.stop) if matrix.buffer else matrix.between(0, len(span))


def _tiles(left: Matrix, right: Matrix) -> int:
    return -(-left.columns // TILE_ROWS) * padded(right.columns)
