"""A policy and a value function that treat a situation and its mirror image alike."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.mirror import Mirror, Reflection
from jaxrl.core.types import Key, PyTree
from jaxrl.networks.actor_and_critic import ActorAndCritic
from jaxrl.networks.recurrent import Sequences
from jaxrl.ops.distributions import Beta, Categorical, Distribution


@dataclasses.dataclass(frozen=True)
class Symmetric:
    """Averages any networks over an observation and its image (Abdolhosseini et al. 2019).

    It has the methods of `ActorAndCritic`, with a `Seen` and a hidden state for each side.
    """

    plain: ActorAndCritic
    mirror: Mirror

    def init(self, key: Key) -> tuple[PyTree, PyTree]:
        return self.plain.init(key)

    def init_carry(self, rows: int) -> PyTree:
        return _paired(self.plain.init_carry(rows), self.plain.init_carry(rows))

    def encode(
        self,
        actor: PyTree,
        critic: PyTree | None,
        obs: PyTree,
        carry: PyTree = (),
        sequences: Sequences | None = None,
    ) -> tuple[Any, PyTree]:
        sides = []
        for side, shown in enumerate([obs, self.mirror.obs(obs)]):
            own = {name: pair[side] for name, pair in carry.items()} if self.plain.cell else ()
            sides.append(self.plain.encode(actor, critic, shown, own, sequences))
        seen, carries = zip(*sides, strict=True)
        return seen, _paired(*carries) if self.plain.cell else carry

    def policy(self, actor: PyTree, seen: Any) -> Distribution:
        direct, mirrored = (self.plain.policy(actor, side) for side in seen)
        mean: Distribution = jax.tree.map(_mean, direct, _image(self.mirror.action, mirrored))
        return mean

    def value(self, critic: PyTree, seen: Any) -> jax.Array:
        return _mean(*(self.plain.value(critic, side) for side in seen))


def _paired(direct: PyTree, mirrored: PyTree) -> PyTree:
    return direct and {name: (direct[name], mirrored[name]) for name in direct}


def _image(reflection: Reflection, policy: Any) -> Any:
    """The distribution of the images of a policy's actions."""
    if isinstance(policy, Categorical):
        return Categorical(reflection.swap(policy.logits))
    if isinstance(policy, Beta):
        alpha, beta = map(reflection.swap, policy)
        is_turned = np.array([reflection.signs]) < 0
        return Beta(jnp.where(is_turned, beta, alpha), jnp.where(is_turned, alpha, beta))
    return type(policy)(reflection(policy.mean), reflection.swap(policy.log_std))


def _mean(first: jax.Array, second: jax.Array) -> jax.Array:
    return (first + second) / 2
