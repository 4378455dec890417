"""An unpadded convolution that is fast on a CPU too.

Inside a loop, XLA's CPU back end computes a convolution's gradients some thirty times slower than
it should. So on a CPU, this module multiplies patches by the kernel (im2col), for a few images at a
time so that the patches stay in the cache.
"""

import functools
import itertools

import jax
import jax.numpy as jnp

from jaxrl._platform.precision import Precision, rounded
from jaxrl._platform.transposes import Binary, bilinear

_LEAST_IMAGES_AT_ONCE = 8
# Small images go in larger groups, up to this many numbers in their patches.
_PATCHES_AT_ONCE = 2**18
_Pair = tuple[jax.Array, jax.Array]


def convolve(
    images: jax.Array, kernel: jax.Array, stride: int, precision: Precision = None
) -> jax.Array:
    """Slides a `[size, size, in, out]` kernel over `[batch, height, width, in]` floats or bytes.

    A CPU has nothing to gain from a lower `precision`, and keeps to float32.
    """

    def by_xla(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            rounded(images.astype(kernel.dtype), precision),
            rounded(kernel, precision),
            (stride, stride),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=precision,
        ).astype(kernel.dtype)

    on_cpu = functools.partial(_by_patches, stride=stride)
    result: jax.Array = jax.lax.platform_dependent(images, kernel, cpu=on_cpu, default=by_xla)
    return result


def _by_patches(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """The convolution as a matmul of patches, after a space-to-depth step makes the stride 1."""
    count, size = len(images), len(kernel)
    reach = -(-size // stride)
    rows, columns = ((side - size) // stride + reach for side in images.shape[1:3])
    kernel = _blocks(kernel[None], 1, reach, reach, stride).reshape(-1, kernel.shape[-1])
    patches = (rows - reach + 1) * (columns - reach + 1) * len(kernel)
    passes = -(-count // max(_PATCHES_AT_ONCE // patches, _LEAST_IMAGES_AT_ONCE))
    group = -(-count // passes)
    blocks = _blocks(images, passes * group, rows, columns, stride)
    groups = blocks.reshape(-1, group, *blocks.shape[1:])
    # A gradient has the dtype of the matmul. Bytes need none, and stay small until they are used.
    if jnp.issubdtype(groups.dtype, jnp.floating):
        groups = groups.astype(jnp.float32)
    result = _patch_matmul(reach)(groups, kernel)
    return jax.lax.collapse(result, 0, 2)[:count]


def _blocks(array: jax.Array, count: int, rows: int, columns: int, stride: int) -> jax.Array:
    """Space-to-depth: the array, cropped or zero-padded, as `[count, rows, columns, -1]`."""
    sizes = (count, rows * stride, columns * stride, *array.shape[3:])
    change = [(0, new - old, 0) for new, old in zip(sizes, array.shape, strict=True)]
    array = jax.lax.pad(array, jnp.zeros((), array.dtype), change)
    by_block = array.reshape(count, rows, stride, columns, -1).swapaxes(2, 3)
    return by_block.reshape(count, rows, columns, -1)


def _patches(blocks: jax.Array, reach: int) -> jax.Array:
    """The `reach` x `reach` patches of the blocks, as `[image, row, column, patch]` floats."""
    rows, columns = (side - reach + 1 for side in blocks.shape[1:3])
    floats = blocks.astype(jnp.float32)
    shifted = [
        floats[:, down : down + rows, right : right + columns]
        for down in range(reach)
        for right in range(reach)
    ]
    return jnp.concatenate(shifted, axis=-1)


@functools.cache
def _patch_matmul(reach: int) -> Binary:
    """The convolution of `[group, image, row, column, block]` images by a `[patch, out]` kernel.

    The barriers keep the transposes out of the matmuls, which then reach XLA's fast kernel.
    """

    def forward(groups: jax.Array, kernel: jax.Array) -> jax.Array:
        result: jax.Array = jax.lax.map(lambda blocks: _patches(blocks, reach) @ kernel, groups)
        return result

    def image_gradient(cotangents: jax.Array, kernel: jax.Array) -> jax.Array:
        transposed = jax.lax.optimization_barrier(kernel.T)

        def of_group(cotangent: jax.Array) -> jax.Array:
            by_shift = jnp.split(cotangent @ transposed, reach**2, axis=-1)
            margins = [(shift, reach - 1 - shift) for shift in range(reach)]
            padded = [
                jnp.pad(part, ((0, 0), rows, columns, (0, 0)))
                for part, (rows, columns) in zip(
                    by_shift, itertools.product(margins, margins), strict=True
                )
            ]
            return sum(padded[1:], padded[0])

        result: jax.Array = jax.lax.map(of_group, cotangents)
        return result

    def kernel_gradient(cotangents: jax.Array, groups: jax.Array) -> jax.Array:
        def add_group(total: jax.Array, group: _Pair) -> tuple[jax.Array, None]:
            cotangent, blocks = group
            by_channel = jax.lax.optimization_barrier(jax.lax.collapse(cotangent, 0, 3).T)
            return total + by_channel @ jax.lax.collapse(_patches(blocks, reach), 0, 3), None

        shape = cotangents.shape[-1], reach**2 * groups.shape[-1]
        zeros = jax.lax.full_like(cotangents, 0, shape=shape)
        total: jax.Array = jax.lax.scan(add_group, zeros, (cotangents, groups))[0]
        return total.T

    return bilinear(forward, image_gradient, kernel_gradient)
