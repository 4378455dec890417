"""Transitions of an environment under random actions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.actions import Mixed
from jaxrl.core.multi_agent import GROUPS, MultiAgentSpec
from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import Choices
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, Metrics, PyTree, Transition
from jaxrl.envs.host.base import HostEnv, HostVector
from jaxrl.envs.host.episodes import HostEpisodes
from jaxrl.networks.heads import MultiCategoricalHead
from jaxrl.training.collect import Collector
from jaxrl.training.metrics import MetricSums

_COPIES = 4


def random_action(spec: EnvSpec, obs: PyTree, key: Key) -> PyTree:
    """Samples uniformly among the allowed actions, for `[env, ...]` observations."""
    if isinstance(spec, MultiAgentSpec):
        seen, keys = spec.unstack(obs[GROUPS]), jax.random.split(key, len(spec.agents))
        pairs = zip(spec.agents, keys, strict=True)
        return spec.stack(
            {x: random_action(spec.agent_spec(x), seen[x], agent_key) for x, agent_key in pairs}
        )
    rows, space = len(jax.tree.leaves(obs)[0]), spec.flat_action_space
    if not isinstance(space, Choices | Mixed):
        return jax.random.uniform(key, (rows, space.size), jnp.float32, -1, 1)
    head = MultiCategoricalHead(space.counts)
    choices = head({}, jnp.zeros((rows, head.inputs)), spec.action_mask(obs)).sample(key)
    if isinstance(space, Choices):
        return choices.reshape(rows, *spec.action_shape)
    shape = rows, space.continuous
    continuous = jax.random.uniform(jax.random.fold_in(key, 1), shape, jnp.float32, -1, 1)
    return jnp.concatenate([choices.astype(jnp.float32), continuous], axis=1)


class RandomAgent(Agent[AgentState]):
    """Plays `random_action`, and learns nothing."""

    def init(self, key: Key, spec: EnvSpec) -> AgentState:
        return AgentState(spec, self.init_normalizer(spec))

    def act(
        self, state: AgentState, obs: PyTree, carry: PyTree, key: Key, **_: Any
    ) -> tuple[PyTree, PyTree, PyTree]:
        return random_action(state.spec, obs, key), (), carry

    def update(
        self, state: AgentState, batch: PyTree, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[AgentState, Metrics]:
        return state, {}


def play_compiled(env: Environment, steps: int) -> tuple[Transition, MetricSums]:
    """Random transitions as training collects them, with their metrics."""
    agent, collector = RandomAgent(update_every=steps), Collector(env, _COPIES)

    @jax.jit
    def play(key: Key) -> Any:
        state, (start_key, step_key) = agent.init(key, env.spec), jax.random.split(key)
        return collector.collect(agent, state, collector.init(agent, state, start_key), step_key)

    _, transitions, sums = jax.device_get(play(jax.random.key(0)))
    return transitions, sums


def play_on_host(env: HostEnv, steps: int) -> Transition:
    """Plays with the same seeds and actions each time. A step that only resets is not `valid`."""
    spec = env.spec

    @jax.jit
    def act(obs: PyTree, seed: int, time: int) -> tuple[PyTree, PyTree]:
        action = random_action(spec, obs, jax.random.fold_in(jax.random.key(seed), time))
        return action, spec.to_env_action(action)

    def play(vector: HostVector, seeds: list[int]) -> Transition:
        episodes = HostEpisodes(vector, seeds)
        rows = []
        for time in range(steps):
            obs = episodes.obs
            action, env_action = jax.device_get(act(obs, seeds[0], time))
            step, _ = episodes.step(env_action)
            rows.append((obs, action, step.score, step.obs, *step[2:5]))
        return Transition(*jax.tree.map(lambda *parts: np.stack(parts), *rows))

    # A simulator may exist only once, so one copy plays all seeds in turn.
    rounds = [list(range(env.size))] if env.size else [[seed] for seed in range(_COPIES)]
    with env.open(len(rounds[0])) as vector:
        played = [play(vector, seeds) for seeds in rounds]
    joined: Transition = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *played)
    return joined
