"""Environments whose action combines experts (Wang et al. 2021, arXiv:2103.05046)."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.agents.dqn import DQN
from jaxrl.control.controllers import Controller, as_controller
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import ArraySpace, Box, Discrete
from jaxrl.core.spec import EnvSpec, check_compatible
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.core.values import POSITIVE, read_value
from jaxrl.envs.tasks.plants.built_in import make_plant
from jaxrl.envs.tasks.plants.plant import Plant, PlantState
from jaxrl.envs.wrappers import Wrapper
from jaxrl.export.policies import env_action, single_policy
from jaxrl.runs.policy import Policy


class _Combination(Wrapper, abc.ABC):
    def __init__(self, plant: str | Plant, experts: Sequence[Any]) -> None:
        self.plant = make_plant(plant)
        super().__init__(self.plant)
        if not (isinstance(experts, Sequence) and experts):
            raise InputError("experts must be a list of runs, policies or functions of the state")
        self._experts = [
            as_controller(self.plant, expert, f"expert {number}")
            for number, expert in enumerate(experts, 1)
        ]
        self.spec = EnvSpec(self.spec.observation_space, self._actions(), self.plant.horizon)

    def step(
        self, state: PlantState, action: jax.Array, key: Key, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        return self.plant.step(state, self._input(state.state, action), key, params)

    def controller(self, trained: Any) -> Controller:
        """The plant's controller, from a run on this environment or its policy."""
        policy = self._policy(trained)
        return _on_any_vector(lambda state: self._input(state, env_action(policy, state)))

    @abc.abstractmethod
    def _actions(self) -> ArraySpace: ...

    @abc.abstractmethod
    def _input(self, state: jax.Array, action: jax.Array) -> jax.Array: ...

    def _advice(self, state: jax.Array) -> jax.Array:
        """Each expert's clipped input, `[expert, input]`."""
        return jnp.stack([self.plant.clip(expert(state)) for expert in self._experts])

    def _policy(self, trained: Any) -> Policy:
        policy = single_policy(trained)
        check_compatible(policy.state.spec, self.spec, "the policy's networks")
        return policy


class Switching(_Combination):
    """A plant whose action is the index of the expert that acts, for DQN or PPO.

    Args:
        plant: The plant, which also defines the reward.
        experts: Runs, policies, or functions in JAX from a state to an input.
    """

    def controller(self, trained: Any, *, soft: bool = False) -> Controller:
        """The plant's controller, from a run on this environment or its policy.

        Args:
            trained: The run or policy.
            soft: Weights all experts by the softmax of DQN's Q-values, which is differentiable.
        """
        if not soft:
            return super().controller(trained)
        policy = self._policy(trained)
        agent: Any = policy.agent
        if not isinstance(agent, DQN):
            raise InputError(f"soft switching needs DQN's Q-values, not {type(agent).__name__}'s")

        def controller(state: jax.Array) -> jax.Array:
            q_values = agent.q_values(policy.state, state[None])[0]  # type: ignore[arg-type]
            return (jax.nn.softmax(q_values)[:, None] * self._advice(state)).sum(axis=0)

        return _on_any_vector(controller)

    def _actions(self) -> ArraySpace:
        return Discrete(len(self._experts))

    def _input(self, state: jax.Array, action: jax.Array) -> jax.Array:
        return self._advice(state)[action]


class Mixing(_Combination):
    """A plant whose action is a weight for each expert, for PPO, DDPG, TD3 or SAC.

    With inputs scaled to [-1, 1], the plant gets clip(sum of weight * expert(state)).

    Args:
        plant: The plant, which also defines the reward.
        experts: Runs, policies, or functions in JAX from a state to an input.
        max_weight: Weights lie within ± this, and need not sum to 1.
    """

    def __init__(
        self, plant: str | Plant, experts: Sequence[Any], *, max_weight: float = 2.0
    ) -> None:
        self.max_weight = read_value("max_weight", max_weight, float, POSITIVE)
        super().__init__(plant, experts)

    def _actions(self) -> ArraySpace:
        return Box(-self.max_weight, self.max_weight, (len(self._experts),))

    def _input(self, state: jax.Array, action: jax.Array) -> jax.Array:
        middle = (self.plant.inputs.high + self.plant.inputs.low) / 2
        mixed = (action[:, None] * (self._advice(state) - middle[None])).sum(axis=0)
        return self.plant.clip(middle + mixed)


def _on_any_vector(controller: Controller) -> Controller:
    return lambda state: controller(jnp.asarray(state, jnp.float32))
