"""The state and the exploration of the deterministic actor that DDPG and TD3 have."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.agents.actor_critic import ActorCriticAgent, ActorCriticState
from jaxrl.agents.parts.driving import DrivingActor, check_cosine, cosine, saturation
from jaxrl.agents.parts.exploration import ActionNoise, add_noise, initial_held_noise, initial_noise
from jaxrl.core.errors import InputError
from jaxrl.core.settings import part_of
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree


class DeterministicState(ActorCriticState):
    """The state of DDPG and TD3.

    Attributes:
        actor: A `Learner`.
        critic: A `Learner`, whose `params` are a tuple with an entry for each critic.
        actor_target: Parameters like the actor's.
        critic_target: Parameters like the critics'.
        updates: The count of updates, with `add(1)` and `is_multiple_of(n)`.
        actor_loss: The actor's last loss, which TD3 reports while the actor rests.
    """

    actor_target: PyTree
    actor_loss: jax.Array


def check_noise(agent: ActorCriticAgent[Any]) -> None:
    """Refuses noise that is both held and Ornstein-Uhlenbeck."""
    if agent.noise_steps and part_of(agent, ActionNoise).noise == "ou":
        raise InputError("noise_steps holds Gaussian noise; with noise=ou, set it to none")


def initial_state(agent: ActorCriticAgent[Any], key: Key, spec: EnvSpec) -> DeterministicState:
    """Initialises the networks; the targets start as copies."""
    shared = agent.init_networks(key, spec)
    check_cosine(part_of(agent, DrivingActor), spec.flat_action_space.size)
    return DeterministicState(
        **vars(shared),
        actor_target=jax.tree.map(jnp.copy, shared.actor.params),
        actor_loss=jnp.zeros((), jnp.float32),
    )


def initial_carry(agent: ActorCriticAgent[Any], num_envs: int, spec: EnvSpec | None) -> PyTree:
    """OU noise at rest, or held noise. Plain Gaussian noise has nothing to remember."""
    if agent.noise_steps:
        return initial_held_noise(spec, num_envs)
    return initial_noise(part_of(agent, ActionNoise), spec, num_envs)


def explore_around(
    agent: ActorCriticAgent[Any],
    state: DeterministicState,
    action: jax.Array,
    carry: PyTree,
    key: Key,
    step: ArrayLike | None,
) -> tuple[jax.Array, PyTree]:
    """The `[env, size]` actions clip(action + noise), or uniform ones, and the next carry."""
    noise_key, warmup_key = jax.random.split(key)
    driving = part_of(agent, DrivingActor)
    if driving.cosine_amplitude is not None and step is not None:
        action += cosine(driving, len(action), step, agent.warmup_steps)
        # The cosine takes the place of a random warm-up, which would hide it.
        step = None
    noise = part_of(agent, ActionNoise)
    action, carry = add_noise(noise, action, carry, noise_key, state.updates, agent.noise_steps)
    return agent.mix_in_random(action, warmup_key, step), carry


def output_penalty(agent: ActorCriticAgent[Any], pre_tanh: jax.Array) -> ArrayLike:
    """The `[batch]` sums of `action_penalty` and `saturation_penalty`."""
    penalty = agent.action_cost(jnp.tanh(pre_tanh))
    weight = part_of(agent, DrivingActor).saturation_penalty
    return penalty if weight is None else penalty + weight * saturation(pre_tanh)
