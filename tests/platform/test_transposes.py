"""Every JAX transform passes through the default networks, and agrees with plain autodiff."""

import chex
import jax
import jax.numpy as jnp
import pytest

from jaxrl.kernels.dense.convolution import apply_convolution
from jaxrl.kernels.dense.layers import apply_layers
from tests.probes import KEY


def dense(kernel, x):
    layers = [(kernel, kernel[0]), (kernel.T, kernel[:, 0])]
    return apply_layers(x, layers, "tanh", None)


def plain_dense(kernel, x):
    return jnp.tanh(x @ kernel + kernel[0]) @ kernel.T + kernel[:, 0]


def convolution(kernel, images):
    return apply_convolution(images, (kernel, kernel[0, 0, 0]), 2, None, relu=True)


def plain_convolution(kernel, images):
    layout = "NHWC", "HWIO", "NHWC"
    sums = jax.lax.conv_general_dilated(images, kernel, (2, 2), "VALID", dimension_numbers=layout)
    return jax.nn.relu(sums + kernel[:1, :1, :1])


LAYERS = {
    "dense": (dense, plain_dense, (3, 2), (8, 3)),
    "convolution": (convolution, plain_convolution, (3, 3, 1, 2), (2, 5, 5, 1)),
}
BOTH = (0, 1)


def mapped(function, axes):
    """Under `vmap` over one argument, along its last axis."""

    def call(*arguments):
        stacked = [
            x if axis is None else jnp.stack([x, 2 * x], axis=-1)
            for x, axis in zip(arguments, axes, strict=True)
        ]
        return jax.vmap(function, axes)(*stacked)

    return call


TRANSFORMS = {
    "jvp": lambda f: lambda *primals: jax.jvp(f, primals, primals),
    "jacfwd": lambda f: jax.jacfwd(f, BOTH),
    "hessian": lambda f: jax.hessian(f, BOTH),
    "jacfwd twice": lambda f: jax.jacfwd(jax.jacfwd(f, BOTH), BOTH),
    "jacrev twice": lambda f: jax.jacrev(jax.grad(f, BOTH), BOTH),
    "jacrev of jacfwd": lambda f: jax.jacrev(jax.jacfwd(f, BOTH), BOTH),
    "vmap of grad": lambda f: mapped(jax.grad(f, BOTH), (None, -1)),
    "grad of vmap": lambda f: jax.grad(lambda *x: mapped(f, (-1, None))(*x).sum(), BOTH),
    "grad of vmap of jvp": lambda f: jax.grad(
        lambda *x: mapped(lambda *y: jax.jvp(f, y, y)[1], (-1, None))(*x).sum(), BOTH
    ),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f), BOTH),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_transform_gives_what_it_gives_for_the_plain_layer(layer, transform):
    ours, plain, *shapes = LAYERS[layer]
    keys = jax.random.split(KEY)
    arguments = [jax.random.normal(key, shape) for key, shape in zip(keys, shapes, strict=True)]

    def transformed(layer):
        return jax.jit(TRANSFORMS[transform](lambda *x: jnp.sin(layer(*x)).sum()))(*arguments)

    chex.assert_trees_all_close(transformed(ours), transformed(plain), rtol=1e-4, atol=1e-4)
