"""A convolution and its gradients in the CPU's kernel, as matmuls of patches (im2col).

A block of work takes whole images. Each of its passes writes a few patches to scratch memory, and
multiplies them while they are in the cache. The split depends only on the shapes.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl._platform.convolution import convolve
from jaxrl._platform.precision import Precision
from jaxrl._platform.transposes import Arrays, Binary, bilinear, varying_alike
from jaxrl.kernels.dense import plans, primitive
from jaxrl.kernels.dense.matmuls import (
    SCRATCH,
    TILE_ROWS,
    AddPatches,
    Call,
    Clear,
    CopyPatches,
    Finish,
    Matmul,
    Matrix,
    Work,
    padded,
    strip,
)
from jaxrl.kernels.dense.plans import Batch

# The floats in a pass's patches, which stay in the L2 cache.
_FLOATS_PER_PASS = 2**15
# Each pass copies the weights, which does not pay off for fewer patches.
_FEWEST_PATCHES = 8 * TILE_ROWS


class _Shapes(NamedTuple):
    """`[count, height, width, channels]` images, and a `[size, size, channels, outputs]` kernel."""

    images: tuple[int, ...]
    size: int
    outputs: int
    stride: int

    @property
    def sides(self) -> tuple[int, ...]:
        """The output's height and width."""
        return tuple((side - self.size) // self.stride + 1 for side in self.images[1:3])

    @property
    def patch_count(self) -> int:
        return self.images[0] * math.prod(self.sides)

    @property
    def patch_size(self) -> int:
        return self.size**2 * self.images[3]

    @property
    def patches_per_pass(self) -> int:
        return max(_FLOATS_PER_PASS // self.patch_size // TILE_ROWS * TILE_ROWS, _FEWEST_PATCHES)

    def fit_the_kernel(self) -> bool:
        """Whether a pass fits the scratch memory, and every index 32 bits."""
        in_scratch = self.patches_per_pass * (padded(self.patch_size) + strip())
        rows = max(self.patch_count, plans.MOST_BLOCKS * self.patch_size)
        largest = max(math.prod(self.images), rows * padded(self.outputs))
        is_empty = min(*self.images, *self.sides, self.outputs) < 1
        return in_scratch <= SCRATCH and largest < 2**31 and not is_empty

    def blocks(self) -> list[range]:
        """The images of each block."""
        work = self.patch_count * self.patch_size * padded(self.outputs)
        return plans.split_into_blocks(self.images[0], work, most=self.images[0])

    def passes(self, block: range) -> list[range]:
        """The patches of each of a block's passes."""
        per_image = math.prod(self.sides)
        patches = range(block.start * per_image, block.stop * per_image)
        most = self.patches_per_pass
        return [patches[first : first + most] for first in range(0, len(patches), most)]

    def corners(self, batch: Batch) -> jax.Array:
        """`[*batch, image, row, column, 1]`: each window's offset in the flattened images."""
        count, height, width, channels = self.images
        shape = (*batch, count, *self.sides)
        image, row, column = (
            jax.lax.broadcasted_iota(jnp.int32, shape, len(batch) + axis) for axis in range(3)
        )
        pixel = (image * height + row * self.stride) * width + column * self.stride
        return channels * pixel[..., None]

    def window(self, images: Matrix) -> Matrix:
        """The first window of the images."""
        _, _, width, channels = self.images
        columns = self.size * channels
        return images._replace(row_stride=width * channels, rows=self.size, columns=columns)


def apply_convolution(
    images: jax.Array,
    layer: tuple[jax.Array, jax.Array],
    stride: int,
    precision: Precision,
    *,
    relu: bool,
    use_kernel: bool = True,
) -> jax.Array:
    """Slides a `[size, size, in, out]` kernel over `[batch, height, width, in]` floats or bytes.

    `layer` has that kernel and its bias. With `relu`, a ReLU follows.
    """
    kernel, _ = layer
    shapes = _Shapes(images.shape, len(kernel), kernel.shape[-1], stride)

    def in_xla(*arrays: jax.Array) -> jax.Array:
        return _plain_forward(*arrays, shapes=shapes, relu=relu, precision=precision)[0]

    floats = jax.ShapeDtypeStruct(images.shape, jnp.float32)
    types = (floats if images.dtype == jnp.uint8 else images), *layer
    if not (use_kernel and primitive.can_take(types, precision) and shapes.fit_the_kernel()):
        return in_xla(images, *layer)
    # The exporters read the default branch.
    on_cpu = functools.partial(_in_kernel, shapes=shapes, relu=relu)
    output: jax.Array = jax.lax.platform_dependent(images, *layer, cpu=on_cpu, default=in_xla)
    return output


def _in_kernel(
    images: jax.Array, kernel: jax.Array, bias: jax.Array, *, shapes: _Shapes, relu: bool
) -> jax.Array:
    """One call computes the output. The sums only carry the derivatives, so XLA drops them."""
    arrays = jax.lax.stop_gradient(varying_alike([images, kernel, bias]))
    (output,) = _FORWARD.run(None, *arrays, shapes=shapes, relu=relu)
    sums = _product(shapes)(images, kernel) + bias[None, None, None]
    return _activated(relu, sums, output)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _activated(relu: bool, sums: jax.Array, output: jax.Array) -> jax.Array:
    """The activation of the `sums`, which is known to be `output`."""
    return output


@_activated.defjvp
def _activated_jvp(relu: bool, primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    output = _activated(relu, *primals)
    change, _ = tangents
    return output, jnp.where(output > 0, change, 0.0) if relu else change


@functools.lru_cache(maxsize=256)
def _product(shapes: _Shapes) -> Binary:
    """The convolution without its bias, with the kernel's plans for its gradients."""

    def binary(computation: primitive.Computation) -> Binary:
        return lambda left, right: computation.run(None, left, right, shapes=shapes)[0]

    forward = functools.partial(convolve, stride=shapes.stride)
    return bilinear(forward, binary(_IMAGE_GRADIENT), binary(_KERNEL_GRADIENT))


def _forward(arrays: Arrays, batch: Batch, *, shapes: _Shapes, relu: bool) -> Arrays:
    """Computes finish(bias + patches @ kernel)."""
    call = Call([*arrays, shapes.corners(batch)], batch)
    images, kernel, bias, corners = call.arguments
    scratch = call.scratch(shapes.patches_per_pass, shapes.patch_size)
    output = call.result(shapes.patch_count, shapes.outputs)
    from_bytes = arrays[0].dtype == jnp.uint8
    finish = Finish.RELU if relu else Finish.NONE

    def of_block(block: range) -> list[Work]:
        work: list[Work] = []
        for span in shapes.passes(block):
            patches, where, out = (plans.rows_of(x, span) for x in (scratch, corners, output))
            work.append(CopyPatches(shapes.window(images), where, patches, from_bytes))
            work.append(Matmul(patches, kernel, out, bias.repeated(len(span)), finish))
        return work

    (result,) = call.run([of_block(block) for block in shapes.blocks()])
    return [result.reshape(*batch, shapes.images[0], *shapes.sides, shapes.outputs)]


def _image_gradient(arrays: Arrays, batch: Batch, *, shapes: _Shapes) -> Arrays:
    """Adds the patches of cotangent @ kernel.T to the windows that they came from."""
    # Every pass would transpose the kernel anew.
    transposed = arrays[1].reshape(*batch, -1, shapes.outputs).mT
    call = Call([arrays[0], transposed, shapes.corners(batch)], batch)
    cotangent, kernel, corners = call.arguments
    scratch = call.scratch(shapes.patches_per_pass, shapes.patch_size)
    gradient = call.column(math.prod(shapes.images))
    per_image = math.prod(shapes.images[1:])

    def of_block(block: range) -> list[Work]:
        work: list[Work] = [
            Clear(gradient.between(block.start * per_image, block.stop * per_image))
        ]
        for span in shapes.passes(block):
            patches, where, delta = (plans.rows_of(x, span) for x in (scratch, corners, cotangent))
            work.append(Matmul(delta, kernel, patches))
            work.append(AddPatches(shapes.window(gradient), where, patches))
        return work

    (result,) = call.run([of_block(block) for block in shapes.blocks()])
    return [result.reshape(*batch, *shapes.images)]


def _kernel_gradient(arrays: Arrays, batch: Batch, *, shapes: _Shapes) -> Arrays:
    """Computes patches.T @ cotangent, which each block sums for itself."""
    call = Call([*arrays, shapes.corners(batch)], batch)
    cotangent, images, corners = call.arguments
    scratch = call.scratch(shapes.patches_per_pass, shapes.patch_size)
    blocks = shapes.blocks()
    by_block = call.result(len(blocks) * shapes.patch_size, shapes.outputs)
    from_bytes = arrays[1].dtype == jnp.uint8

    def of_block(index: int, block: range) -> list[Work]:
        work: list[Work] = []
        total = plans.of_block(by_block, index, len(blocks))
        for span in shapes.passes(block):
            patches, where, delta = (plans.rows_of(x, span) for x in (scratch, corners, cotangent))
            so_far = total if work else None
            work.append(CopyPatches(shapes.window(images), where, patches, from_bytes))
            work.append(Matmul(patches.transposed(), delta, total, so_far))
        return work

    (result,) = call.run([of_block(*block) for block in enumerate(blocks)])
    total = plans.sum_of_blocks(result, len(blocks))
    return [total.reshape(*batch, shapes.size, shapes.size, -1, shapes.outputs)]


# Plain JAX versions of the three plans.


def _plain_forward(
    images: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    *,
    shapes: _Shapes,
    relu: bool,
    precision: Precision = None,
) -> Arrays:
    sums = convolve(images, kernel, shapes.stride, precision) + bias[None, None, None]
    return [jax.nn.relu(sums) if relu else sums]


def _plain_image_gradient(cotangent: jax.Array, kernel: jax.Array, *, shapes: _Shapes) -> Arrays:
    images = jax.lax.full_like(cotangent, 0, shape=shapes.images)
    _, pull = jax.vjp(lambda images: convolve(images, kernel, shapes.stride), images)
    return list(pull(cotangent))


def _plain_kernel_gradient(cotangent: jax.Array, images: jax.Array, *, shapes: _Shapes) -> Arrays:
    shape = shapes.size, shapes.size, images.shape[-1], shapes.outputs
    kernel = jax.lax.full_like(cotangent, 0, shape=shape)
    _, pull = jax.vjp(lambda kernel: convolve(images, kernel, shapes.stride), kernel)
    return list(pull(cotangent))


_FORWARD = primitive.Computation(_plain_forward, _forward)
_IMAGE_GRADIENT = primitive.Computation(_plain_image_gradient, _image_gradient)
_KERNEL_GRADIENT = primitive.Computation(_plain_kernel_gradient, _kernel_gradient)
