"""A stack of dense layers, forward and backward, as blocks of matmuls.

Both ways cut the rows alike, so that a core finds the activations that it has made. The cut goes by
the shapes alone, so no result depends on the number of cores or seeds. All arrays start with the
axes `batch`.
"""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp

from jaxrl._platform.transposes import Arrays
from jaxrl.kernels.matmuls import SCRATCH, TILE_ROWS, Call, Finish, Matmul, Matrix, padded, strip

Batch = tuple[int, ...]
# Into a stack's arrays: its input, and then each kernel followed by its bias.
Indices = tuple[int, ...]

ACTIVATIONS = {"relu": Finish.RELU, "tanh": Finish.TANH}
_SLOPES = {"relu": Finish.RELU_SLOPE, "tanh": Finish.TANH_SLOPE}
# A pass copies the weights, which fewer rows would not repay.
_FEWEST_ROWS = 8
# Few enough for the activations to stay in the second-level cache.
_ROWS_PER_PASS = 256
# Multiplications that take as long as waking a thread.
_WORK_PER_BLOCK = 200_000
# Each block has gradients of its own, to be summed.
_MOST_BLOCKS = 8


def are_possible(rows: int, widths: Sequence[int]) -> bool:
    """Says whether the kernel takes so many rows through these widths, the input's included."""
    largest = max(rows, _MOST_BLOCKS * max(widths[1:])) * padded(max(widths))
    fits = _rows_in_scratch(widths) >= _FEWEST_ROWS and largest < 2**31
    return fits and rows >= _FEWEST_ROWS and all(widths)


def forward(arrays: Arrays, batch: Batch, *, activation: str, keeps_hidden: bool) -> Arrays:
    """From the stack's arrays: the hidden layers' outputs if they are kept, and the last one's."""
    call = Call(arrays, batch)
    x, *weights = call.arguments
    kernels = weights[::2]
    widths = [x.columns, *(kernel.columns for kernel in kernels)]
    blocks = _cut(x.rows, widths)
    rows = x.rows if keeps_hidden else _most_rows(blocks)
    make_hidden = call.result if keeps_hidden else call.scratch
    outputs = [
        *(make_hidden(rows, width) for width in widths[1:-1]),
        call.result(x.rows, widths[-1], depth=widths[-2]),
    ]

    def one_pass(span: range) -> list[Matmul]:
        views = [_rows(matrix, span) for matrix in (x, *outputs)]
        return [
            Matmul(
                left=views[layer],
                right=kernel,
                result=views[layer + 1],
                start=weights[2 * layer + 1].repeated(len(span)),
                finish=Finish.NONE if kernel is kernels[-1] else ACTIVATIONS[activation],
            )
            for layer, kernel in enumerate(kernels)
        ]

    return call.run([[x for span in block for x in one_pass(span)] for block in blocks])


def backward(arrays: Arrays, batch: Batch, *, activation: str, wanted: Indices) -> Arrays:
    """The cotangents of the `wanted` arrays of the stack.

    `arrays` has the output's cotangent, then each layer's input, then each transposed kernel.
    """
    call = Call([*arrays, jnp.ones((*batch, 1), jnp.float32)], batch)
    last, *kept, one = call.arguments
    inputs, transposed = kept[: len(kept) // 2], kept[len(kept) // 2 :]
    blocks = _cut(last.rows, [*(x.columns for x in inputs), last.columns])
    # The cotangents of the layers' outputs, from before their activations.
    deltas = [*(call.scratch(_most_rows(blocks), x.columns) for x in inputs[1:]), last]
    of_input = None
    if 0 in wanted:
        of_input = call.result(last.rows, inputs[0].columns, depth=deltas[0].columns)

    # A weight's gradient is left.T @ right, or the transpose of that where it fills tiles better.
    gradients = []
    for index in (index for index in wanted if index):
        layer, is_bias = divmod(index - 1, 2)
        left = one.repeated(last.rows) if is_bias else inputs[layer]
        right = deltas[layer]
        is_flipped = _tiles(right, left) < _tiles(left, right) and not is_bias
        left, right = (right, left) if is_flipped else (left, right)
        by_block = call.result(len(blocks) * left.columns, right.columns)
        gradients.append((left, right, by_block, is_bias, is_flipped))

    def one_pass(block: int, span: range) -> list[Matmul]:
        work = []
        for layer in range(len(inputs) - 1, 0, -1):
            above, below, gate = (
                _rows(x, span) for x in (deltas[layer], deltas[layer - 1], inputs[layer])
            )
            work.append(Matmul(above, transposed[layer], below, None, _SLOPES[activation], gate))
        if of_input:
            work.append(Matmul(_rows(deltas[0], span), transposed[0], _rows(of_input, span)))
        for left, right, by_block, *_ in gradients:
            own = by_block.between(block * left.columns, (block + 1) * left.columns)
            so_far = None if span == blocks[block][0] else own
            work.append(Matmul(_rows(left, span).transposed(), _rows(right, span), own, so_far))
        return work

    results = call.run(
        [[x for span in spans for x in one_pass(block, span)] for block, spans in enumerate(blocks)]
    )
    pulled = [results.pop(0)] if of_input else []
    for result, (*_, is_bias, is_flipped) in zip(results, gradients, strict=True):
        first, *rest = jnp.split(result, len(blocks), axis=-2)
        total = sum(rest, first)
        pulled.append(total[..., 0, :] if is_bias else total.mT if is_flipped else total)
    return pulled


def _cut(rows: int, widths: Sequence[int]) -> list[list[range]]:
    """The rows of each pass of each block."""
    work = rows * sum(fan_in * padded(width) for fan_in, width in itertools.pairwise(widths))
    wanted = min(work // _WORK_PER_BLOCK, max(rows // 256, 2), _MOST_BLOCKS)
    # A power of two divides evenly among most machines' cores.
    blocks = _divide(range(rows), 2 ** (max(wanted, 1).bit_length() - 1))
    most = min(_ROWS_PER_PASS, _rows_in_scratch(widths))
    return [_divide(block, -(-len(block) // most)) for block in blocks]


def _divide(rows: range, count: int) -> list[range]:
    edges = [len(rows) * index // count for index in range(count + 1)]
    return [rows[top:bottom] for top, bottom in itertools.pairwise(edges)]


def _most_rows(blocks: Sequence[Sequence[range]]) -> int:
    return max(len(span) for block in blocks for span in block)


def _rows_in_scratch(widths: Sequence[int]) -> int:
    return SCRATCH // max(sum(padded(width) + strip() for width in widths[1:-1]), 1)


def _rows(matrix: Matrix, span: range) -> Matrix:
    """A pass's part of a matrix. Scratch memory holds only that."""
    return matrix.between(span.start, span.stop) if matrix.buffer else matrix.between(0, len(span))


def _tiles(left: Matrix, right: Matrix) -> int:
    return -(-left.columns // TILE_ROWS) * padded(right.columns)
