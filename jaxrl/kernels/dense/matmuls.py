"""Runs lists of matmuls as one call on a CPU, on all of XLA's threads.

XLA runs a small matmul on one core, and its bias and activation as separate kernels. Here a block
of work takes its rows through all layers, in memory that only its core sees. The order of every
sum is fixed, so a result does not depend on the threads.
"""

import enum
import functools
import math
import re
import string
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.compilation import in_thread
from jaxrl.kernels import native

# The rows of a tile. At two vectors per row, a tile's sums fill the 16 registers of AVX2.
TILE_ROWS = 6
# A panel of this depth fits the L1 cache.
_DEPTH = 256
# The floats of scratch memory that a thread has besides its panel.
SCRATCH = 2**19
_NARROW = 4
_SOURCES = "matmuls", "layer_norm", "patches"
# Flax's default.
LAYER_NORM_EPSILON = 1e-6
_TANH_NUMERATOR = 1.0, 0.134467948, 0.00357431273, 2.19391142e-05, 1.52924462e-08
_TANH_DENOMINATOR = 1.0, 0.467801241, 0.0261748016, 0.000341571763, 8.54768855e-07


class Finish(enum.IntEnum):
    """A matmul's epilogue: an activation, or multiplication by the activation's derivative."""

    NONE = 0
    RELU = 1
    TANH = 2
    RELU_SLOPE = 3
    TANH_SLOPE = 4


class _Operation(enum.IntEnum):
    TILES = 0
    DOTS = 1
    NORMALIZE = 2
    NORMALIZE_VJP = 3
    COPY_PATCHES = 4
    COPY_BYTE_PATCHES = 5
    ADD_PATCHES = 6
    CLEAR = 7


class Matrix(NamedTuple):
    """A view of one of a call's buffers."""

    buffer: int
    offset: int
    row_stride: int
    column_stride: int
    rows: int
    columns: int

    def transposed(self) -> Self:
        """The transposed view. Only the operands of a matmul may be transposed."""
        strides = {"row_stride": self.column_stride, "column_stride": self.row_stride}
        return self._replace(rows=self.columns, columns=self.rows, **strides)

    def repeated(self, rows: int) -> Self:
        """A view that broadcasts the first row to `rows` rows."""
        return self._replace(rows=rows, row_stride=0)

    def between(self, top: int, bottom: int) -> Self:
        """The view `matrix[top:bottom]`."""
        offset = self.offset + top * self.row_stride
        return self._replace(offset=offset, rows=min(bottom, self.rows) - top)


class Matmul(NamedTuple):
    """result = finish(start + left @ right). `gate` is the activation's output, for derivatives."""

    left: Matrix
    right: Matrix
    result: Matrix
    start: Matrix | None = None
    finish: Finish = Finish.NONE
    gate: Matrix | None = None


class Normalize(NamedTuple):
    """Standardises the rows of `x` in place; then result = finish(x * scale + shift)."""

    x: Matrix
    scale: Matrix
    shift: Matrix
    inverse_std: Matrix
    result: Matrix
    finish: Finish


class NormalizeVjp(NamedTuple):
    """Backpropagates `delta` through `Normalize`, in place.

    The rows of `sums` get the gradients of the scale, the shift and the bias in `x`. If `continues`
    is set, these are added to the current contents.
    """

    standardized: Matrix
    scale: Matrix
    sums: Matrix
    inverse_std: Matrix
    delta: Matrix
    continues: bool


class CopyPatches(NamedTuple):
    """Fills each row of `patches` with a flattened window of an image (im2col).

    Attributes:
        window: The window at the start of the images' buffer.
        corners: For each patch, how many numbers further its window lies, as int32.
        patches: The result.
        from_bytes: Whether the images are uint8.
    """

    window: Matrix
    corners: Matrix
    patches: Matrix
    from_bytes: bool


class AddPatches(NamedTuple):
    """The transpose of `CopyPatches`: adds each patch to its window (col2im)."""

    window: Matrix
    corners: Matrix
    patches: Matrix


class Clear(NamedTuple):
    """Sets a `Call.column`, or some of its rows, to zero."""

    column: Matrix


Work = Matmul | Normalize | NormalizeVjp | CopyPatches | AddPatches | Clear


class Call:
    """Collects the buffers of one call. All arrays start with the same axes `batch`.

    An argument's last axis is its matrix's columns, and any others are the rows.
    """

    def __init__(self, arguments: Sequence[jax.Array], batch: tuple[int, ...]) -> None:
        self._arguments = arguments
        self._batch = batch
        self._results: list[Matrix] = []
        self._used = _DEPTH * strip()
        self.arguments = []
        # Buffer 0 is the table of work, so the arguments start at 1.
        for buffer, argument in enumerate(arguments, 1):
            *rows, columns = argument.shape[len(batch) :]
            self.arguments.append(Matrix(buffer, 0, columns, 1, math.prod(rows), columns))

    def scratch(self, rows: int, columns: int) -> Matrix:
        """Allocates scratch memory for a matrix that does not outlive its block."""
        # Rows that lie a large power of two apart would compete for the same lines of the cache.
        stride = (padded(columns) // strip() | 1) * strip()
        matrix = Matrix(0, self._used, stride, 1, rows, columns)
        self._used += rows * stride
        assert self._used <= _DEPTH * strip() + SCRATCH
        return matrix

    def result(self, rows: int, columns: int, *, depth: int | None = None) -> Matrix:
        """Adds a result. Its rows are padded to whole strips.

        A narrow result, such as a critic's one output, would leave a tile nearly empty. Given the
        `depth` of a matmul without a transpose or a finish, it is computed by dot products instead.
        """
        by_dots = columns <= _NARROW and depth is not None and depth % strip() == 0
        return self._add_result(rows, columns, columns if by_dots else padded(columns))

    def column(self, rows: int) -> Matrix:
        """Adds a result with one number for each row."""
        return self._add_result(rows, 1, 1)

    def run(self, blocks: Sequence[Sequence[Work]]) -> list[jax.Array]:
        """Runs the blocks, in any order, and returns the results. A block's work runs in order."""
        entries = [[entry for work in block for entry in _entries(work)] for block in blocks]
        table = np.zeros((len(blocks), max(map(len, entries)), len(entries[0][0])), np.int32)
        for index, block in enumerate(entries):
            table[index, : len(block)] = block
        copies = math.prod(self._batch)
        types = [
            jax.ShapeDtypeStruct((copies, matrix.rows * matrix.row_stride), jnp.float32)
            for matrix in self._results
        ]
        arguments = [self._by_copy(argument) for argument in self._arguments]
        results = jax.ffi.ffi_call(prepare(strip()), types)(table, *arguments)
        return [
            array.reshape(*self._batch, matrix.rows, -1)[..., : matrix.columns]
            for array, matrix in zip(results, self._results, strict=True)
        ]

    def _by_copy(self, array: jax.Array) -> jax.Array:
        """Images keep their axes: XLA transposes them up to 20 times slower into a flat array."""
        shape = array.shape[len(self._batch) :]
        return array.reshape(math.prod(self._batch), *(shape if len(shape) > 2 else [-1]))

    def _add_result(self, rows: int, columns: int, stride: int) -> Matrix:
        buffer = 1 + len(self._arguments) + len(self._results)
        self._results.append(Matrix(buffer, 0, stride, 1, rows, columns))
        return self._results[-1]


@functools.cache
def strip() -> int:
    """The width of a strip: the number of columns of a tile."""
    return 2 * native.lanes()


def padded(columns: int) -> int:
    """`columns`, rounded up to whole strips."""
    return columns + -columns % strip()


@functools.cache
def prepare(width: int) -> str:
    """Compiles and registers the one kernel for all shapes, and returns its FFI target name."""
    name = f"jaxrl_matmuls_{width}"
    native.register(name, building(width).result())
    return name


@functools.cache
def building(width: int) -> Future[bytes]:
    """The kernel's object code, which is built in the background."""
    lines = []
    templates = "".join(native.source(f"dense/{name}.ll") for name in _SOURCES)
    for line in templates.splitlines():
        count = TILE_ROWS if "$row" in line else 4 if "$four" in line else 1
        lines += [re.sub(r"\$(row|four)", str(index), line) for index in range(count)]
    constants = {
        f"{name}{power}": f"splat (float {_literal(value)})"
        for name, values in (("p", _TANH_NUMERATOR), ("q", _TANH_DENOMINATOR))
        for power, value in enumerate(values)
    }
    constants["epsilon"] = _literal(LAYER_NORM_EPSILON)
    code = string.Template("\n".join(lines)).substitute(constants, width=width, height=TILE_ROWS)
    handler = native.handler(scratch_bytes=4 * (_DEPTH * width + SCRATCH), blocks_per_thread=1)
    return in_thread(native.object_code, f"{handler}\n{code}")


def _literal(value: float) -> str:
    return f"{float(np.float32(value)):.17e}"


def _entries(work: Work) -> list[list[int]]:
    """The table's rows for one piece of work, laid out as the IR's `%Matmul`."""
    if isinstance(work, Normalize):
        return [_entry(work[:5], 0, 0, work.finish, _Operation.NORMALIZE)]
    if isinstance(work, NormalizeVjp):
        return [_entry(work[:5], 0, work.continues, Finish.NONE, _Operation.NORMALIZE_VJP)]
    if isinstance(work, CopyPatches):
        operation = _Operation.COPY_BYTE_PATCHES if work.from_bytes else _Operation.COPY_PATCHES
        return [_patches_entry(*work[:3], operation)]
    if isinstance(work, AddPatches):
        return [_patches_entry(*work, _Operation.ADD_PATCHES)]
    if isinstance(work, Clear):
        return [_entry([work.column] * 5, 0, 0, Finish.NONE, _Operation.CLEAR)]
    return _panels(work)


def _patches_entry(
    window: Matrix, corners: Matrix, patches: Matrix, operation: _Operation
) -> list[int]:
    matrices = window, corners, patches, patches, patches
    return _entry(matrices, window.rows, window.columns, Finish.NONE, operation)


def _entry(matrices: Sequence[Matrix], *sizes: int) -> list[int]:
    result = matrices[-1]
    places = [field for matrix in matrices for field in matrix[:4]]
    return [*places, result.rows, result.columns, *sizes]


def _panels(matmul: Matmul) -> list[list[int]]:
    """A matmul's table rows, one per panel of its depth. Later panels add to the result."""
    result = matmul.result
    operation = _Operation.DOTS if result.row_stride < strip() else _Operation.TILES
    entries = []
    for first in range(0, matmul.right.rows, _DEPTH):
        left = matmul.left.transposed().between(first, first + _DEPTH).transposed()
        right = matmul.right.between(first, first + _DEPTH)
        start = result if first else matmul.start
        finish = matmul.finish if first + _DEPTH >= matmul.right.rows else Finish.NONE
        matrices = left, right, start or result.repeated(0), matmul.gate or result, result
        start_columns = start.columns if start else 0
        entries.append(_entry(matrices, right.rows, start_columns, finish, operation))
    return entries
