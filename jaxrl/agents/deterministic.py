"""The deterministic actor of DDPG and TD3: its state, and how it acts and explores."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.agents.actor_critic import ActorCriticAgent, ActorCriticState
from jaxrl.agents.parts.driving import DrivingActorSettings, cosine, saturation
from jaxrl.agents.parts.exploration import ActionNoise, add_noise, initial_held_noise, initial_noise
from jaxrl.core.errors import InputError
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree
from jaxrl.networks.modes import for_acting


class DeterministicState(ActorCriticState):
    """The state of DDPG and TD3."""

    actor_target: PyTree
    # Kept so that an update that leaves the actor alone can still report it.
    actor_loss: jax.Array


class DeterministicAgent(ActionNoise, DrivingActorSettings, ActorCriticAgent[DeterministicState]):
    """A tanh actor with a target network and additive exploration noise."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise_steps and self.noise == "ou":
            raise InputError("noise_steps holds Gaussian noise; with noise=ou, set it to none")

    def init(self, key: Key, spec: EnvSpec) -> DeterministicState:
        """Initialises the networks; the targets start as copies."""
        shared = self.init_networks(key, spec)
        return DeterministicState(
            **vars(shared),
            actor_target=jax.tree.map(jnp.copy, shared.actor.params),
            actor_loss=jnp.zeros((), jnp.float32),
        )

    def init_carry(self, num_envs: int, spec: EnvSpec | None = None) -> PyTree:
        """OU noise at rest, or held noise. Plain Gaussian noise has nothing to remember."""
        if self.noise_steps:
            return initial_held_noise(spec, num_envs)
        return initial_noise(self, spec, num_envs)

    def act(
        self,
        state: DeterministicState,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """Acts with clip(mu(s) + noise), or uniformly during the warm-up."""
        params = for_acting(state.actor.params, key, explore=explore)
        action = jnp.tanh(self.apply_actor(state, params, state.see(obs)))
        if not explore:
            return action, (), carry
        noise_key, warmup_key = jax.random.split(key)
        if self.cosine_amplitude is not None and step is not None:
            action += cosine(self, len(action), step, self.warmup_steps)
            # The cosine takes the place of a random warm-up, which would hide it.
            step = None
        action, carry = add_noise(self, action, carry, noise_key, state.updates, self.noise_steps)
        return self.mix_in_random(action, warmup_key, step), (), carry

    def actor_penalty(self, pre_tanh: jax.Array) -> ArrayLike:
        """For an actor's loss: `action_penalty` and `saturation_penalty` on each row of outputs."""
        penalty = self.action_cost(jnp.tanh(pre_tanh))
        if self.saturation_penalty is None:
            return penalty
        return penalty + self.saturation_penalty * saturation(pre_tanh)
