"""A finished run, fresh from training or opened from its folder."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.types import PyTree
from jaxrl.envs.registry import make_env
from jaxrl.ops.trees import take
from jaxrl.runs import checkpoint
from jaxrl.runs.config import Config
from jaxrl.runs.folder import RunFolder, read_json
from jaxrl.runs.plot import learning_curve
from jaxrl.runs.policy import Policy
from jaxrl.runs.stored_config import decode_config, decode_spec, encode_config
from jaxrl.training.evaluation import evaluate_seeds

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Run:
    """The outcome of `jaxrl.train` or `jaxrl.load`.

    Attributes:
        agent: The agent, with all settings resolved.
        agent_state: Its final state. Every leaf starts with the axis `[seed]`.
        seeds: The seed of each row of that axis.
        config: All settings by name, as in `config.json`.
        metrics: A `[seed, entry]` array by name, with NaN where there was nothing to report.
        summary: The content of `summary.json`.
        path: The run's folder, or `None` if it was not saved.
    """

    def __init__(
        self,
        config: Config,
        env: Environment | None,
        agent_state: PyTree,
        rows: list[dict[str, Any]],
        summary: dict[str, Any],
        path: Path | None,
    ) -> None:
        self._config, self._env = config, env
        self.agent, self.agent_state, self.summary, self.path = (
            config.agent,
            agent_state,
            summary,
            path,
        )
        self.seeds, self.config = list(config.run.seeds), encode_config(config)
        self.metrics = {
            name: np.array([row.get(name) for row in rows], float).reshape(-1, len(self.seeds)).T
            for name in rows[0]
            if name != "seed"
        }

    def __repr__(self) -> str:
        returns = np.array(self.summary["eval_return"], float)
        return (
            f"<Run: {self._config.title}, {self.summary['steps']:,} steps, "
            f"{len(self.seeds)} seed(s), return {returns.mean():.1f}>"
        )

    def policy(self, seed: int | None = None) -> Policy:
        """The noise-free policy of one of `seeds`, by default the first."""
        if seed is not None and seed not in self.seeds:
            raise InputError(
                f"the run has the seeds {self.seeds[0]} to {self.seeds[-1]}, not {seed}"
            )
        return Policy(self.agent, take(self.agent_state, self.seeds.index(seed) if seed else 0))

    def evaluate(self, episodes: int | None = None) -> np.ndarray:
        """Returns `[seed, episode]` noise-free returns, from the starts that training scored on."""
        if self._env is None:
            if self._config.env_id is None:
                raise InputError("the run used your own environment: jaxrl.load(..., env=...)")
            self._env = make_env(self._config.env_id, **self._config.env_settings)
        episodes = self._config.run.eval_episodes if episodes is None else episodes
        play = functools.partial(evaluate_seeds, env=self._env, episodes=episodes)
        return np.array(
            jax.jit(play)(self.agent, self.agent_state, np.array(self.seeds, np.uint32))
        )

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Draws the learning curve, and saves it if a path is given."""
        figure = learning_curve(self.metrics, self._config.title)
        if path is not None:
            figure.savefig(path)
        return figure


def load(
    path: str | Path, *, agent: Agent[Any] | None = None, env: Environment | None = None
) -> Run:
    """Opens a run folder. It holds data only, so code of your own must be handed in again.

    Args:
        path: The folder.
        agent: For a run with your own modules, optimiser or agent class: an agent that has them.
            All other settings come from the folder.
        env: For `evaluate` on a run with your own environment. A policy needs none.
    """
    folder = RunFolder(path)
    folder.check_finished()
    try:
        config = decode_config(read_json(folder.config), agent)
        spec = decode_spec(read_json(folder.manifest)["spec"])
        summary, rows = read_json(folder.summary), folder.read_metrics()
        stored_at = folder.checkpoint(summary["steps"])
    except KeyError as error:
        raise InputError(f"the run in {folder.path} is damaged: {error} is missing") from error
    if not rows or len(rows) % config.run.num_seeds:
        raise InputError(f"{folder.metrics} is damaged: it lacks rows for some seeds")
    if env is not None:
        env = make_env(env, **({} if config.env_id else config.env_settings))

    def init_all() -> PyTree:
        keys = jax.random.split(jax.random.key(0), config.run.num_seeds)
        return {"agent": jax.vmap(lambda key: config.agent.init(key, spec))(keys)}

    agent_state = checkpoint.restore(stored_at, jax.eval_shape(init_all))["agent"]
    return Run(config, env, agent_state, rows, summary, folder.path)
