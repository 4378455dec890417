"""An unpadded convolution that is quick on a CPU too.

Inside a loop, XLA's CPU back end computes a convolution's gradients some thirty times slower than
it should. There, this one multiplies patches by the kernel, for a few images at a time so that the
patches stay in the cache.
"""

import functools

import jax
import jax.numpy as jnp

from jaxrl.ops.precision import Precision, rounded
from jaxrl.ops.replicas import varying_alike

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
    """With blocks of stride x stride pixels moved into the channels, the stride is 1."""
    count, size = len(images), len(kernel)
    reach = -(-size // stride)
    rows, columns = ((side - size) // stride + reach for side in images.shape[1:3])
    kernel = _blocks(kernel[None], 1, reach, reach, stride).reshape(-1, kernel.shape[-1])
    patches = (rows - reach + 1) * (columns - reach + 1) * len(kernel)
    passes = -(-count // max(_PATCHES_AT_ONCE // patches, _LEAST_IMAGES_AT_ONCE))
    group = -(-count // passes)
    blocks = _blocks(images, passes * group, rows, columns, stride)
    groups = blocks.reshape(-1, group, *blocks.shape[1:])
    result = _multiply_patches(*varying_alike(groups, kernel), reach)
    return jax.lax.collapse(result, 0, 2)[:count]


def _blocks(array: jax.Array, count: int, rows: int, columns: int, stride: int) -> jax.Array:
    """`[count, rows, columns, the rest]`, from an array that is cut, or filled up with zeros."""
    sizes = (count, rows * stride, columns * stride, *array.shape[3:])
    change = [(0, new - old, 0) for new, old in zip(sizes, array.shape, strict=True)]
    array = jax.lax.pad(array, jnp.zeros((), array.dtype), change)
    by_block = array.reshape(count, rows, stride, columns, -1).swapaxes(2, 3)
    return by_block.reshape(count, rows, columns, -1)


def _patches(blocks: jax.Array, reach: int) -> jax.Array:
    """`[image, row, column, patch]` floats."""
    rows, columns = (side - reach + 1 for side in blocks.shape[1:3])
    floats = blocks.astype(jnp.float32)
    shifted = [
        floats[:, down : down + rows, right : right + columns]
        for down in range(reach)
        for right in range(reach)
    ]
    return jnp.concatenate(shifted, axis=-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _multiply_patches(groups: jax.Array, kernel: jax.Array, reach: int) -> jax.Array:
    result: jax.Array = jax.lax.map(lambda blocks: _patches(blocks, reach) @ kernel, groups)
    return result


def _forward(groups: jax.Array, kernel: jax.Array, reach: int) -> tuple[jax.Array, _Pair]:
    return _multiply_patches(groups, kernel, reach), (groups, kernel)


def _backward(reach: int, inputs: _Pair, slopes: jax.Array) -> _Pair:
    """The barriers keep the transposes out of the products, which then reach XLA's quick kernel."""
    groups, kernel = inputs
    transposed = jax.lax.optimization_barrier(kernel.T)

    def of_group(total: jax.Array, group: _Pair) -> _Pair:
        blocks, slope = group
        patches, to_blocks = jax.vjp(lambda blocks: _patches(blocks, reach), blocks)
        by_channel = jax.lax.optimization_barrier(jax.lax.collapse(slope, 0, 3).T)
        total += by_channel @ jax.lax.collapse(patches, 0, 3)
        return total, to_blocks(slope @ transposed)[0]

    of_kernel, of_blocks = jax.lax.scan(of_group, jnp.zeros_like(transposed), (groups, slopes))
    return of_blocks, of_kernel.T


_multiply_patches.defvjp(_forward, _backward)
