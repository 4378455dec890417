"""Convolutions in the CPU's kernel, against XLA's own."""

import jax
import numpy as np
import pytest

from jaxrl.kernels.dense.convolution import apply_convolution
from tests.kernels.test_dense import kernel_calls


def draw(shape, size, outputs, dtype, batch=()):
    random = np.random.default_rng(0)
    images = random.uniform(0, 256, (*batch, *shape)).astype(dtype)
    kernel = random.normal(size=(*batch, size, size, shape[-1], outputs)) / 256 / size
    bias = random.normal(size=(*batch, outputs))
    return images, kernel.astype(np.float32), bias.astype(np.float32)


def ours(images, kernel, bias, stride, relu):
    return apply_convolution(images, (kernel, bias), stride, None, relu=relu)


def plain(images, kernel, bias, stride, relu):
    layout = "NHWC", "HWIO", "NHWC"
    sums = bias[None, None, None] + jax.lax.conv_general_dilated(
        images.astype(np.float32), kernel, (stride, stride), "VALID", dimension_numbers=layout
    )
    return jax.nn.relu(sums) if relu else sums


def with_gradients(convolve, stride, relu=True):
    def run(images, *layer):
        output, pull = jax.vjp(lambda *arrays: convolve(*arrays, stride, relu), images, *layer)
        of_images, *of_layer = pull(output + 1)
        return (output, *of_layer) if images.dtype == np.uint8 else (output, *of_layer, of_images)

    return run


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max())


@pytest.mark.parametrize(
    ("shape", "size", "stride", "outputs", "dtype", "relu"),
    [
        pytest.param((9, 52, 44, 4), 8, 4, 32, np.uint8, False, id="blocks of several passes"),
        pytest.param((5, 13, 12, 33), 4, 2, 37, np.float32, True, id="patches of several panels"),
        pytest.param((3, 9, 14, 3), 5, 2, 4, np.uint8, True, id="lines with a rest"),
        pytest.param((1, 9, 8, 1), 2, 3, 1, np.float32, False, id="pixels that no window covers"),
    ],
)
def test_outputs_and_gradients_are_xlas(shape, size, stride, outputs, dtype, relu):
    arguments = draw(shape, size, outputs, dtype)
    run = with_gradients(ours, stride, relu)
    expected = jax.jit(with_gradients(plain, stride, relu))(*arguments)
    assert kernel_calls(run, *arguments) == (2 if dtype == np.uint8 else 3)
    assert_close(jax.jit(run)(*arguments), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_seeds_side_by_side_get_what_each_gets_alone(dtype):
    arguments = draw((3, 7, 7, 3), 3, 5, dtype, batch=(2,))
    run = jax.jit(with_gradients(ours, 2))
    found = jax.jit(jax.vmap(run))(*arguments)
    for seed in range(2):
        alone = run(*(x[seed] for x in arguments))
        assert_close([x[seed] for x in found], alone)


def test_an_exported_program_needs_no_kernel():
    arguments = draw((2, 7, 6, 2), 3, 4, np.float32)
    run = jax.jit(with_gradients(ours, 2))
    assert_close(jax.export.export(run)(*arguments).call(*arguments), run(*arguments))


def test_patches_beyond_the_scratch_memory_are_left_to_xla():
    arguments = draw((1, 8, 8, 256), 8, 1, np.float32)
    assert not kernel_calls(with_gradients(ours, 1), *arguments)
