"""A PettingZoo parallel environment as one of Gymnasium's. Workers import this, but not JAX."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np


class ParallelEnv(gymnasium.Env[Any, Any]):
    """Steps all agents as one, so that time limits, repeats and workers need to know of none.

    Agents go by their names as text. An observation has those who are left, each with its
    observation, its info, and whether it acts on. The reward is an array in their order.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        self.inner = make()
        self._names = {str(agent): agent for agent in self.inner.possible_agents}
        self.metadata = dict(getattr(self.inner, "metadata", {}))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, infos = self.inner.reset(seed=seed)
        return self._seen(obs, infos, self.inner.agents), {}

    def step(self, action: dict[str, Any]) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        asked = {agent: action[str(agent)] for agent in self.inner.agents}
        obs, rewards, terminated, truncated, infos = self.inner.step(asked)
        is_over = not self.inner.agents
        cut = [x for x in asked if truncated.get(x) and not terminated.get(x) and x in obs]
        paid = {*asked, *self.inner.agents}
        reward = np.array([rewards.get(x, 0.0) if x in paid else 0.0 for x in self._names.values()])
        info = {str(agent): own for agent, own in infos.items()}
        seen = self._seen(obs, infos, [*self.inner.agents, *cut])
        return seen, reward.astype(float), is_over and not cut, is_over and bool(cut), info

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()

    def _seen(self, obs: Any, infos: Any, agents: list[Any]) -> dict[str, tuple[Any, Any, bool]]:
        acting = set(self.inner.agents)
        return {str(x): (obs[x], infos.get(x, {}), x in acting) for x in agents}


def with_cut_agents(obs: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """Keeps those who were truncated within a repeated action, or they would seem terminated."""
    return {name: seen for name, seen in earlier.items() if not seen[2]} | obs
