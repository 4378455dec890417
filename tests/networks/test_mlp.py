import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl.networks.cnn import Vision
from jaxrl.networks.default import Network
from jaxrl.networks.mlp import Dense, Style
from tests.probes import KEY


def network(obs_shape, *layout):
    return Network((((), jaxrl.Box(-9, 9, obs_shape)),), Vision(), *layout)


class Plain(nn.Module):
    @nn.compact
    def __call__(self, obs, action):
        x = jnp.concatenate([obs.reshape(len(obs), -1), action], axis=1)
        x = nn.tanh(nn.Dense(5)(x))
        x = nn.tanh(nn.Dense(5)(x))
        return nn.Dense(3)(x)


def test_outputs_and_gradients_are_those_of_flaxs_dense_layers():
    inputs = jax.random.normal(KEY, (5, 2, 3)), jax.random.normal(jax.random.key(1), (5, 2))
    ours = network((2, 3), (5, 5), 3, Style("tanh"))
    variables = ours.init(KEY, *inputs)

    def differentiate(module):
        loss = lambda *arguments: jnp.sin(module.apply(*arguments)).sum()  # noqa: E731
        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(variables, *inputs)

    chex.assert_trees_all_close(differentiate(ours), differentiate(Plain()), atol=1e-5)


def test_layer_norm_is_over_each_rows_features_before_the_activation():
    obs, ours = jax.random.normal(KEY, (5, 3)), network((3,), (4,), 2, Style("tanh", True))
    variables = jax.tree.map(lambda leaf: leaf + 0.3, ours.init(KEY, obs))
    first, norm, last = (variables["params"][x] for x in ("Dense_0", "LayerNorm_0", "Dense_1"))
    x = obs @ first["kernel"] + first["bias"]
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * norm["scale"] + norm["bias"]
    expected = jnp.tanh(x) @ last["kernel"] + last["bias"]
    np.testing.assert_allclose(ours.apply(variables, obs), expected, atol=1e-4)


def test_orthogonal_weights_have_their_gains():
    params = network((8,), (8,), 2, Style(), 0.01).init(KEY, jnp.zeros((1, 8)))["params"]
    for layer, gain in (("Dense_0", np.sqrt(2)), ("Dense_1", 0.01)):
        np.testing.assert_allclose(np.linalg.svdvals(params[layer]["kernel"]), gain, rtol=1e-4)
        assert not params[layer]["bias"].any()


def test_seeds_get_orthogonal_weights_without_a_batched_decomposition():
    """Several of those at once can hang on a CPU."""
    init = jax.vmap(lambda key: Dense(6, 2.0).init(key, 8)["params"]["kernel"])
    keys = jax.random.split(KEY, 3)
    calls = [x for x in jax.jit(init).lower(keys).as_text().splitlines() if "@lapack_" in x]
    assert calls
    assert not any("tensor<3x" in call for call in calls)
    for kernel in init(keys):
        np.testing.assert_allclose(kernel.T @ kernel, 4 * np.eye(6), atol=1e-5)
