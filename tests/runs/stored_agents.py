"""The agents of stored runs with networks of their own, since a run's folder holds no code."""

import flax.linen as nn
import jax.numpy as jnp

import jaxrl


class Critic(nn.Module):
    @nn.compact
    def __call__(self, obs, action, train):
        # A bias before BatchNorm has no gradient, and Adam would make steps of its rounding.
        x = nn.Dense(4, use_bias=False)(jnp.concatenate([obs, action], axis=-1))
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(1)(x)


def with_linen():
    return jaxrl.SAC(critic=Critic())


def with_nnx():
    # Flax's NNX cannot be imported on every JAX.
    from flax import nnx

    class Actor(nnx.Module):
        def __init__(self, rngs):
            self.hidden = nnx.Linear(3, 4, use_bias=False, rngs=rngs)
            self.norm = nnx.BatchNorm(4, momentum=0.9, rngs=rngs)
            self.last = nnx.Linear(4, 1, rngs=rngs)

        def __call__(self, obs):
            return self.last(nnx.relu(self.norm(self.hidden(obs))))

    return jaxrl.DDPG(actor=Actor)
