"""Maps an agent's success over a 2D goal space, with the goals that its curriculum proposes."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.agents.add_ons.goal_gan import GoalGAN
from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.analysis.plots.drawing import AS_TYPED, check_picture, new_figure, saved, shortened
from jaxrl.core.errors import InputError
from jaxrl.core.goals import bounded_goal_space, goal_space
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.goal_rules import check_takes_goals
from jaxrl.ops.trees import take
from jaxrl.training.evaluate import rate_seeds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CELLS, _MAX_SEEDS = 20, 5
_NAME = "a map of goals"


def can_be_mapped(env: AnyEnv) -> bool:
    """Whether a goal-conditioned environment's goals are 2D, continuous and bounded."""
    space = goal_space(env.spec, _NAME)
    return (
        space.shape == (2,)
        and space.dtype.kind == "f"
        and np.isfinite([space.low, space.high]).all().item()
    )


class GoalMap:
    """A map of success, from one deterministic episode for the centre of each cell of a grid."""

    def __init__(self, agent: Agent[Any], env: AnyEnv, seeds: Sequence[int], title: str) -> None:
        check_takes_goals(env, _NAME)
        space = bounded_goal_space(env.spec, _NAME)
        if not can_be_mapped(env):
            raise InputError(f"{_NAME} needs them in a plane, not in {space}; use success_rates")
        self._agent = agent
        self._seeds = seeds[:_MAX_SEEDS]
        self._title = title
        self._edges = np.linspace(space.low, space.high, _CELLS + 1).T
        middles = (self._edges[:, 1:] + self._edges[:, :-1]) / 2
        goals = np.stack(np.meshgrid(*middles), axis=-1).reshape(-1, 2)
        self._rate = rate_seeds(agent, env, goals, 1, explore=False)

    def __call__(
        self, states: AgentState, steps: int | None, path: str | Path | None = None
    ) -> "Figure":
        """Draws a panel for each of the first seeds of stacked states."""
        check_picture(path)
        agent, seeds = self._agent, self._seeds
        rates = self._rate(take(states, slice(len(seeds))), seeds, 0).reshape(-1, _CELLS, _CELLS)
        figure = new_figure(2 + 2.8 * len(seeds), 3.9, dpi=110)
        panels = figure.subplots(1, len(seeds), squeeze=False, sharey=True)[0]
        for index, (axes, rate) in enumerate(zip(panels, rates, strict=True)):
            axes.pcolormesh(*self._edges, rate, cmap="Greens", vmin=0, vmax=2.2)
            axes.set(title=f"seed {seeds[index]}: {rate.mean():.0%} reached", aspect="equal")
            if isinstance(agent, GoalGAN):
                new, old = np.split(agent.current_goals(take(states, index)), [agent.new_goals])
                axes.scatter(*old.T, s=7, c="tab:gray", label="from the archive")
                axes.scatter(*new.T, s=7, c="tab:red", label="generated")
        if isinstance(agent, GoalGAN):
            labels = panels[0].get_legend_handles_labels()
            figure.legend(*labels, loc="outside lower center", ncols=2, frameon=False)
        when = "" if steps is None else f", step {steps:,}"
        figure.suptitle(shortened(self._title) + when, fontsize="medium", **AS_TYPED)
        return saved(figure, path)
