"""What the agents that learn from a replay buffer have in common."""

import dataclasses

import chex
import jax
from jax.typing import ArrayLike

from jaxrl.agents.base import Agent, State
from jaxrl.agents.parts.learner import Learner, Optimizer
from jaxrl.agents.state import AgentState
from jaxrl.core.counters import Clock
from jaxrl.core.errors import InputError
from jaxrl.core.settings import static, traced
from jaxrl.core.types import Batch, PyTree
from jaxrl.core.values import NON_NEGATIVE, POSITIVE, POSITIVE_FRACTION, SIZE, Range
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.traits import traits
from jaxrl.memory.base import Memory
from jaxrl.memory.frames import Frames
from jaxrl.memory.replay import ReplayBuffer

# The replay buffer counts the frames of a step's two stacks in a byte.
MAX_STACKED_FRAMES = 128


class OffPolicyState(AgentState):
    """What the states of agents that learn Q values have in common."""

    critic: Learner
    critic_target: PyTree
    updates: Clock


class OffPolicyAgent(Agent[State]):
    """An agent whose `update` takes a `Batch` that the loop samples from a replay buffer."""

    tau: float = traced(0.005, "Polyak coefficient of the target networks.", POSITIVE_FRACTION)
    critic_max_grad_norm: float | None = traced(
        None, "Clips the global norm of the critic's gradient. Default: `max_grad_norm`.", POSITIVE
    )
    replay_size: int = static(
        1_000_000, "Capacity of the replay buffer, over all environments.", POSITIVE
    )
    stacked_frames: int | None = static(
        None,
        "Frames along the first axis of each uint8 image, which the replay buffer then stores once "
        "each; 0 stores whole stacks. Default: the environment's.",
        Range(0, MAX_STACKED_FRAMES, f"between 0 and {MAX_STACKED_FRAMES}"),
    )
    n_step: int = static(1, "Length of the n-step returns in the TD target.", SIZE)
    warmup_steps: int = static(10_000, "Environment steps before the first update.", NON_NEGATIVE)
    updates_per_step: int = static(
        1, "Gradient updates per iteration, of `num_envs * update_every` steps.", SIZE
    )

    def make_memory(self, env: AnyEnv) -> Memory:
        """A `ReplayBuffer` of `replay_size`, `batch_size` and `n_step`."""
        return ReplayBuffer(
            self.replay_size,
            self.batch_size,
            self.n_step,
            frames=self._frames(env),
            multi_agent=bool(env.spec.agents),
        )

    def make_optimizer(self, step: ArrayLike | None, *, is_critic: bool = False) -> Optimizer:
        optimizer = super().make_optimizer(step, is_critic=is_critic)
        if is_critic and self.critic_max_grad_norm is not None:
            return dataclasses.replace(optimizer, max_grad_norm=self.critic_max_grad_norm)
        return optimizer

    def update_schedule(self) -> tuple[int, int]:
        return self.warmup_steps, self.updates_per_step

    def check_sizes(self, num_envs: int) -> None:
        """Refuses a replay buffer that is smaller than what arrives at once."""
        if self.replay_size < num_envs * self.update_every:
            raise InputError(
                f"replay_size {self.replay_size} cannot hold the {num_envs * self.update_every} "
                "transitions that arrive at once (num_envs x update_every); raise it"
            )

    def prepare(self, state: State, batch: Batch) -> Batch:
        """For a subclass's `update`: the batch, normalised.

        It checks the shapes too, since a stray axis would broadcast silently.
        """
        rows = len(jax.tree.leaves(batch.action)[0])
        state.spec.assert_obs(batch.obs, rows)
        state.spec.assert_obs(batch.next_obs, rows)
        state.spec.assert_action(batch.action, rows)
        chex.assert_shape(batch.reward, (rows, *state.spec.reward_shape))
        chex.assert_shape(batch.discount, (rows,))
        return state.normalizer.normalize(batch)

    def clip_target(self, state: State, target: jax.Array) -> jax.Array:
        """For a subclass's `update`: TD targets of any shape, within the returns that are possible.

        It changes nothing, unless an add-on such as `+her` knows a bound. Call it only on targets
        that are sums of rewards, without an entropy bonus.
        """
        return target

    def _frames(self, env: AnyEnv) -> Frames | None:
        """The store of single frames, by `stacked_frames` of the agent or the environment."""
        if self.stacked_frames and env.spec.agents:
            raise InputError(
                "stacked_frames is for a single agent, and the environment has several"
            )
        if self.stacked_frames == 0 or env.spec.agents:
            return None
        frames = Frames(
            env.spec.observation_space, self.stacked_frames or traits(env).stacked_frames
        )
        if 0 < frames.stack <= MAX_STACKED_FRAMES and frames.finds_stacks:
            return frames
        if self.stacked_frames:
            raise InputError(
                f"stacked_frames={frames.stack} needs a uint8 image with the frames along its "
                f"first axis, but the observations are {frames.space}"
            )
        return None
