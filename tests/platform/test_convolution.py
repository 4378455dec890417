import chex
import jax
import jax.numpy as jnp
import pytest

from jaxrl._platform.convolution import convolve
from tests.probes import KEY


@pytest.mark.parametrize(
    ("shape", "size", "stride"),
    [((16, 12, 12, 2), 4, 2), ((11, 9, 14, 3), 5, 2), ((1, 6, 5, 1), 3, 1), ((3, 9, 8, 2), 2, 3)],
)
def test_outputs_and_gradients_are_xlas(shape, size, stride):
    inputs = jax.random.normal(KEY, shape), jax.random.normal(KEY, (size, size, shape[-1], 4))

    def plain(images, kernel, stride):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            images, kernel, (stride,) * 2, "VALID", None, None, layout
        )

    def differentiate(function):
        output, pull_back = jax.vjp(lambda *inputs: function(*inputs, stride), *inputs)
        return output, pull_back(jnp.sin(output))

    found, expected = jax.jit(lambda: (differentiate(convolve), differentiate(plain)))()
    chex.assert_trees_all_close(found, expected, atol=1e-3)


def test_an_accelerator_gets_xlas_own():
    traced = jax.jit(convolve, static_argnums=2).trace(
        jnp.ones((1, 5, 5, 1)), jnp.ones((3, 3, 1, 1)), 1
    )
    texts = [traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda")]
    assert ["stablehlo.convolution" in text for text in texts] == [False, True]
