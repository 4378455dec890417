"""An unpadded convolution that is quick on a CPU too.

Inside a loop, XLA's CPU back end computes a convolution's gradients some thirty times slower than
it should. There, this one multiplies patches by the kernel, for a few images at a time so that the
patches stay in the cache.
"""

import functools

import jax
import jax.numpy as jnp

_IMAGES_AT_ONCE = 8


def convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Slides a `[size, size, in, out]` kernel over `[batch, height, width, in]` images."""
    result: jax.Array = jax.lax.platform_dependent(
        images,
        kernel,
        cpu=functools.partial(_by_patches, stride=stride),
        default=functools.partial(
            jax.lax.conv_general_dilated,
            window_strides=(stride, stride),
            padding="VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        ),
    )
    return result


def _by_patches(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """With blocks of stride x stride pixels moved into the channels, the stride is 1."""
    count, size = len(images), len(kernel)
    reach, group = -(-size // stride), min(count, _IMAGES_AT_ONCE)
    rows, columns = ((side - size) // stride + reach for side in images.shape[1:3])
    kernel = _blocks(kernel[None], 1, reach, reach, stride).reshape(-1, kernel.shape[-1])
    images = _resized(images, (-(-count // group) * group, rows * stride, columns * stride))
    groups = images.reshape(-1, group, *images.shape[1:])
    result = _multiply_patches(groups, kernel, stride, reach)
    return jax.lax.collapse(result, 0, 2)[:count]


def _resized(array: jax.Array, leading: tuple[int, ...]) -> jax.Array:
    """Cuts the leading axes, or fills them up with zeros."""
    change = [(0, new - old, 0) for new, old in zip(leading, array.shape, strict=False)]
    unchanged = [(0, 0, 0)] * (array.ndim - len(leading))
    return jax.lax.pad(array, jnp.zeros((), array.dtype), change + unchanged)


def _blocks(array: jax.Array, count: int, rows: int, columns: int, stride: int) -> jax.Array:
    """`[count, rows, columns, the rest]`."""
    array = _resized(array, (count, rows * stride, columns * stride))
    return (
        array.reshape(count, rows, stride, columns, -1)
        .swapaxes(2, 3)
        .reshape(count, rows, columns, -1)
    )


def _patches(images: jax.Array, stride: int, reach: int) -> jax.Array:
    """`[image, row, column, patch]`."""
    rows, columns = (side // stride for side in images.shape[1:3])
    blocks = _blocks(images, len(images), rows, columns, stride)
    shifted = [
        blocks[:, down : rows - reach + 1 + down, right : columns - reach + 1 + right]
        for down in range(reach)
        for right in range(reach)
    ]
    return jnp.concatenate(shifted, axis=-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _multiply_patches(groups: jax.Array, kernel: jax.Array, stride: int, reach: int) -> jax.Array:
    result: jax.Array = jax.lax.map(lambda images: _patches(images, stride, reach) @ kernel, groups)
    return result


def _forward(
    groups: jax.Array, kernel: jax.Array, stride: int, reach: int
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _multiply_patches(groups, kernel, stride, reach), (groups, kernel)


def _backward(
    stride: int, reach: int, inputs: tuple[jax.Array, jax.Array], slopes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The barriers keep the transposes out of the products, which then reach XLA's quick kernel."""
    groups, kernel = inputs
    transposed = jax.lax.optimization_barrier(kernel.T)

    def of_group(
        total: jax.Array, group: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        images, slope = group
        patches, to_images = jax.vjp(lambda images: _patches(images, stride, reach), images)
        by_channel = jax.lax.optimization_barrier(jax.lax.collapse(slope, 0, 3).T)
        return total + by_channel @ jax.lax.collapse(patches, 0, 3), to_images(slope @ transposed)[
            0
        ]

    of_kernel, of_images = jax.lax.scan(of_group, jnp.zeros_like(transposed), (groups, slopes))
    return of_images, of_kernel.T


_multiply_patches.defvjp(_forward, _backward)
