"""Convolutions in the CPU's kernel, against XLA's own."""

import chex
import jax
import numpy as np
import pytest

from jaxrl.kernels.dense.convolution import apply_convolution
from tests.kernels.test_dense import kernel_calls


def draw(shape, size, outputs, dtype, batch=()):
    random = np.random.default_rng(0)
    images = random.uniform(0, 256, (*batch, *shape)).astype(dtype)
    kernel = random.normal(size=(*batch, size, size, shape[-1], outputs)) / 256 / size
    return images, kernel.astype(np.float32)


def ours(images, kernel, stride):
    return apply_convolution(images, kernel, stride, None)


def plain(images, kernel, stride):
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        images.astype(np.float32), kernel, (stride, stride), "VALID", dimension_numbers=layout
    )


def with_gradients(convolve, stride):
    def run(images, kernel):
        output, pull = jax.vjp(lambda *both: convolve(*both, stride), images, kernel)
        of_images, of_kernel = pull(output)
        return (output, of_kernel) if images.dtype == np.uint8 else (output, of_kernel, of_images)

    return run


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max())


@pytest.mark.parametrize(
    ("shape", "size", "stride", "outputs", "dtype"),
    [
        pytest.param((9, 52, 44, 4), 8, 4, 32, np.uint8, id="blocks of several passes"),
        pytest.param((5, 13, 12, 33), 4, 2, 37, np.float32, id="patches of several panels"),
        pytest.param((3, 9, 14, 3), 5, 2, 4, np.uint8, id="lines with a rest"),
        pytest.param((1, 9, 8, 1), 2, 3, 1, np.float32, id="pixels that no window covers"),
    ],
)
def test_outputs_and_gradients_are_xlas(shape, size, stride, outputs, dtype):
    arguments = draw(shape, size, outputs, dtype)
    run = with_gradients(ours, stride)
    expected = jax.jit(with_gradients(plain, stride))(*arguments)
    assert kernel_calls(run, *arguments) == len(expected)
    assert_close(jax.jit(run)(*arguments), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_seeds_side_by_side_get_the_bits_that_each_gets_alone(dtype):
    images, kernel = draw((3, 7, 7, 3), 3, 5, dtype, batch=(2,))
    run = jax.jit(with_gradients(ours, 2))
    found = jax.jit(jax.vmap(run))(images, kernel)
    for seed in range(2):
        chex.assert_trees_all_equal(tuple(x[seed] for x in found), run(images[seed], kernel[seed]))


def test_an_exported_program_needs_no_kernel():
    arguments = draw((2, 7, 6, 2), 3, 4, np.float32)
    run = jax.jit(with_gradients(ours, 2))
    assert_close(jax.export.export(run)(*arguments).call(*arguments), run(*arguments))


def test_patches_beyond_the_scratch_memory_are_left_to_xla():
    arguments = draw((1, 8, 8, 256), 8, 1, np.float32)
    assert not kernel_calls(lambda *both: ours(*both, 1), *arguments)
