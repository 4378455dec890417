import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl.networks.cnn import Vision
from jaxrl.networks.default import Network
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
    ours = network((2, 3), (5, 5), 3, "tanh")
    variables = ours.init(KEY, *inputs)

    def differentiate(module):
        loss = lambda *arguments: jnp.sin(module.apply(*arguments)).sum()  # noqa: E731
        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(variables, *inputs)

    chex.assert_trees_all_close(differentiate(ours), differentiate(Plain()), atol=1e-5)


def test_orthogonal_weights_have_their_gains():
    params = network((8,), (8,), 2, "relu", 0.01).init(KEY, jnp.zeros((1, 8)))["params"]
    for layer, gain in (("Dense_0", np.sqrt(2)), ("Dense_1", 0.01)):
        np.testing.assert_allclose(np.linalg.svdvals(params[layer]["kernel"]), gain, rtol=1e-4)
        assert not params[layer]["bias"].any()
