"""Batches of PettingZoo's parallel environments, with their agents stacked by group."""

import math
from typing import Any

import numpy as np

from jaxrl.core.errors import blaming_the_environment
from jaxrl.core.multi_agent import ACTING, CUT, GONE, GROUPS, STATUS, MultiAgentSpec
from jaxrl.core.signals import SUCCESS
from jaxrl.core.spaces import Box, map_space
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, PyTree
from jaxrl.envs.host import arrays
from jaxrl.envs.host.arrays import can_take_mask, flat_mask, mask_size, with_mask, with_mask_space
from jaxrl.envs.host.copies import Copies, GymEnv, ParallelEnv
from jaxrl.envs.host.rendering import prepare_rendering
from jaxrl.envs.host.singles import CopiesVector, SingleEnvs
from jaxrl.envs.host.workers import Workers
from jaxrl.ops.trees import host_zeros


class ParallelEnvs(SingleEnvs):
    """Copies of a `ParallelEnv`."""

    spec: MultiAgentSpec
    preset_family = "pettingzoo"
    offers_world_state = True

    def _inspect(self, first: Any, limit: int | None) -> None:
        inner = first.inner
        with blaming_the_environment():
            seen, _ = first.reset(seed=0)
            agents = {str(agent): agent for agent in inner.possible_agents}
            self.own_actions = {name: inner.action_space(x) for name, x in agents.items()}
            spaces = {name: inner.observation_space(x) for name, x in agents.items()}
        plain = MultiAgentSpec(spaces, self.own_actions)
        has_masks = self._options.action_mask and any(ACTION_MASK in x[1] for x in seen.values())
        self.masked = {x for x in agents if has_masks and can_take_mask(plain.agent_spec(x))}
        for name in seen.keys() & agents:
            arrays.check_first_obs(plain.agent_spec(name), seen[name][0])
        for name in self.masked:
            spaces[name] = with_mask_space(plain.agent_spec(name)).observation_space
        # By convention, an environment that ends its own episodes says when in `max_cycles`.
        max_cycles = getattr(getattr(inner, "unwrapped", inner), "max_cycles", None)
        if isinstance(max_cycles, int) and max_cycles > 0:
            limit = min(math.ceil(max_cycles / self._options.action_repeat), limit or max_cycles)
        state, *_ = seen.get(ParallelEnv.STATE, [None])
        state_space = None
        if state is not None:
            state_space = getattr(inner, "state_space", Box(-np.inf, np.inf, np.shape(state)))
        self.spec = MultiAgentSpec(spaces, self.own_actions, limit, state_space=state_space)

    def _vector(self, copies: Copies | Workers, count: int) -> CopiesVector:
        return _ParallelVector(self, copies, count)


class _ParallelVector(CopiesVector):
    _env: ParallelEnvs

    def _own_actions(self, actions: PyTree, indices: Any) -> dict[int, Any]:
        by_agent = {
            agent: arrays.single_actions(space, actions[agent], indices)
            for agent, space in self._env.own_actions.items()
        }
        return {i: {agent: of_agent[i] for agent, of_agent in by_agent.items()} for i in indices}

    def _scalars(self, infos: dict[int, Any]) -> dict[str, np.ndarray]:
        """An episode's success is the mean of those that its agents report."""
        for info in infos.values():
            if reports := [
                x[SUCCESS] for x in info.values() if isinstance(x, dict) and SUCCESS in x
            ]:
                info[SUCCESS] = float(np.mean(reports))
        return super()._scalars(infos)

    def _picture(self, env: GymEnv) -> Any:
        adapter: Any = env.unwrapped
        with prepare_rendering(getattr(adapter.inner, "unwrapped", adapter.inner)):
            return env.render()

    def _observations(self, results: dict[int, tuple[Any, ...]]) -> PyTree:
        spec, copies = self._env.spec, [result[0] for result in results.values()]
        by_agent = {
            agent: arrays.stack(
                agent_spec.observation_space,
                [self._of_agent(agent, agent_spec, seen) for seen in copies],
            )
            for agent, agent_spec in zip(
                spec.agents, map(spec.agent_spec, spec.agents), strict=True
            )
        }
        status = [
            [(ACTING if seen[x][2] else CUT) if x in seen else GONE for x in spec.agents]
            for seen in copies
        ]
        obs = {GROUPS: spec.stack(by_agent), STATUS: np.array(status, np.int32)}
        for name, space in spec.world_spaces.items():
            obs[name] = arrays.stack(space, [seen[ParallelEnv.STATE][0] for seen in copies])
        return obs

    def _of_agent(self, agent: str, spec: EnvSpec, seen: dict[str, Any]) -> Any:
        if agent not in seen:
            return map_space(host_zeros, spec.observation_space)
        obs, info, _ = seen[agent]
        if agent not in self._env.masked:
            return obs
        return with_mask(obs, flat_mask(info.get(ACTION_MASK), mask_size(spec)))
