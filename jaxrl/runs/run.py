"""A run's result, fresh from training or opened from its folder."""

import copy
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import jax
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.agents.multi.match import Match, MatchState
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.interrupts import interruptible
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.spec import check_compatible
from jaxrl.core.values import SEED, read_path, read_value
from jaxrl.envs.brax_family import backend_of
from jaxrl.envs.host.normalizers import Statistics
from jaxrl.envs.registry import AnyEnv, EnvLike, remake_env
from jaxrl.ops.trees import take
from jaxrl.runs.config import Config
from jaxrl.runs.logs.rows import Row, as_metrics, read_rows
from jaxrl.runs.policy import Policy, check_normalizers, standardizing
from jaxrl.runs.progress import Progress
from jaxrl.runs.storage.checkpoint import Checkpoint, read_newest
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.replay_file import export_replay
from jaxrl.runs.stored_config import encode_config
from jaxrl.runs.views.curves import draw
from jaxrl.runs.views.experiments import History
from jaxrl.runs.views.goal_map import GoalMap
from jaxrl.runs.views.html import run_page
from jaxrl.runs.views.recording import Recording, record
from jaxrl.training import scores
from jaxrl.training.evaluate import evaluate_population, evaluation_key, rate_seeds
from jaxrl.training.footprint import check_episodes_fit
from jaxrl.training.population import Population
from jaxrl.training.scores import EvalResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Run:
    """The result of `jaxrl.train`, `jaxrl.resume` or `jaxrl.load`.

    Attributes:
        agent: The agent, with all settings resolved.
        agent_state: Its last state. Every leaf starts with the axis `[seed]`.
        seeds: The seed of each row of that axis.
        config: All settings by name, as in `config.json`.
        metrics: A `[seed, entry]` array by name, with NaN where there was nothing to report.
        summary: The content of `summary.json`, or what it would be for an unfinished run.
        path: The run's folder, or `None` if it was not saved.
    """

    def __init__(
        self,
        config: Config,
        env: AnyEnv | None,
        agent_state: AgentState,
        best_state: AgentState,
        progress: Progress,
        rows: Sequence[Row],
        folder: RunFolder | None,
    ) -> None:
        self._config = config
        self._env = env
        self._folder = folder
        self._best_state = best_state
        self._is_best = False
        self._progress = progress
        self.agent = config.agent
        self.agent_state = jax.device_put(agent_state)
        self.seeds = list(config.run.seeds)
        self.config = encode_config(config)
        self.metrics = as_metrics(rows, self.seeds)
        self.summary = progress.summary(config)
        self.path = folder.path if folder else None

    def __repr__(self) -> str:
        if isinstance(self.agent, Match):
            return (
                f"<Run: {self._config.title}, another run playing {', '.join(self.agent.guests)}>"
            )
        name = "best_eval_return" if self._is_best else "eval_return"
        return (
            f"<Run: {self._config.title}, {self.summary['steps']:,} steps, {len(self.seeds)} "
            f"seed(s), {'best ' if self._is_best else ''}return {np.mean(self.summary[name]):.1f}>"
        )

    def _repr_html_(self) -> str | None:
        if isinstance(self.agent, Match):
            return None
        folder = self._folder.given if self._folder else None
        return run_page(self._config.title, folder, self.summary, self.config, self.plot())

    def best(self) -> Self:
        """This run with each seed's agent as it was at its highest evaluation."""
        if np.isnan(self.summary["best_eval_return"]).all():
            raise InputError("the run has no best policy, since no evaluation has given a return")
        if isinstance(self.agent, Match):
            raise InputError("take the best of each run first, as in a.best().against(b.best(), …)")
        best = copy.copy(self)
        vars(best).update(agent_state=jax.device_put(self._best_state), _is_best=True)
        return best

    def against(self, other: "Run", agents: str | Sequence[str]) -> Self:
        """This run with some of its agents played by another's, to evaluate, render or act with.

        Its `metrics`, `summary` and `plot` stay those of this run's training.

        Args:
            other: A run with the same agents and spaces. Its seeds are dealt out in turn.
            agents: The names of the agents or groups that it plays.
        """
        own = self.agent_state
        if not isinstance(other, Run):
            raise InputError(f"against takes a run, as from jaxrl.load, not {other!r}")
        if not isinstance(own.spec, MultiAgentSpec):
            raise InputError("the run has a single agent, so no other run can take a part in it")
        check_compatible(other.agent_state.spec, own.spec, "the other run's networks")
        guests = own.spec.select_agents(read_value("agents", agents, tuple[str, ...]))
        if not guests:
            raise InputError(f"name the agents that the other run plays, of {own.spec.agents}")
        theirs = take(other.agent_state, np.arange(len(self.seeds)) % len(other.seeds))
        match = copy.copy(self)
        match.agent = Match(home=self.agent, guest=other.agent, guests=tuple(sorted(guests)))
        match.agent_state = MatchState(own.spec, own.normalizer, (own, theirs))
        return match

    def policy(self, seed: int | None = None) -> Policy:
        """The policy of one of `seeds`, by default the first."""
        index = self._index(seed)
        state = take(self.agent_state, index)
        if not self._env_statistics:
            return Policy(self.agent, state)
        statistics = self._env_statistics[index]
        return Policy(*standardizing(self.agent, state, statistics, self._progress.standardization))

    def make_env(self) -> Any:
        """The environment that the run trained on, with its settings."""
        return self._choose_env(None)

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        explore: bool = False,
        env: EnvLike = None,
        eval_seed: int = 0,
    ) -> np.ndarray:
        """Plays whole episodes, and returns their `[seed, episode]` returns.

        With several agents that is the mean of the `eval_agents`; `score` has each one's.

        Args:
            episodes: Per seed. Default: the run's `eval_episodes`.
            explore: Draws actions as in training, in place of the deterministic ones.
            env: Another environment, with the same actions and shape of observations. Unless
                `make_env` gave it its own, it gets the run's time limit and action repeat.
            eval_seed: Chooses the initial states. 0 gives those that training scored on.
        """
        return np.array(self._play(episodes, explore, self._choose_env(env), eval_seed).returns)

    def score(
        self,
        episodes: int | None = None,
        *,
        explore: bool = False,
        env: EnvLike = None,
        eval_seed: int = 0,
    ) -> dict[str, Any]:
        """Like `evaluate`, but returns what `jaxrl eval --json` prints, such as `mean_return`."""
        chosen = self._choose_env(env)
        result = self._play(episodes, explore, chosen, eval_seed)
        if self._progress.reports_success and chosen is self._env:
            result = scores.with_failures(result)
        how = {"seeds": self.seeds, "episodes": result.returns.shape[1], "explore": explore}
        if isinstance(self.agent, Match):
            how["other_run_plays"] = list(self.agent.guests)
        if backend := backend_of(chosen):
            how["backend"] = backend
        return scores.report(result) | how | {"best": self._is_best}

    def success_rates(
        self, goals: Any, episodes: int = 1, *, explore: bool = False, eval_seed: int = 0
    ) -> np.ndarray:
        """The `[seed, goal]` success rates for `[goal, size]` goals, from `episodes` each."""
        rate = rate_seeds(self.agent, self._choose_env(None), goals, episodes, explore=explore)
        return rate(self.agent_state, self.seeds, read_value("eval_seed", eval_seed, int, SEED))

    def plot_goals(self, path: str | Path | None = None) -> "Figure":
        """Draws where in the plane the first seeds succeed, and a curriculum's current goals."""
        draw_map = GoalMap(self._config, self._choose_env(None))
        return draw_map(self.agent_state, None if self._is_best else self.summary["steps"], path)

    def plot(
        self,
        path: str | Path | None = None,
        *,
        metric: str | None = None,
        x: Literal["steps", "seconds"] = "steps",
    ) -> "Figure":
        """Draws the training and evaluation returns, or another metric, and saves to `path`."""
        history = History(self.path, self.config, self.metrics, self.summary["diverged_seeds"])
        return draw([history], path, metric=metric, x=x)

    def render(
        self,
        path: str | Path | None = None,
        *,
        seed: int | None = None,
        explore: bool = False,
        env: EnvLike = None,
        eval_seed: int = 0,
    ) -> Recording:
        """Records a seed's first evaluation episode: a GIF, or Brax's HTML viewer.

        It shows itself in a notebook, and is saved if a path is given.
        """
        index, eval_seed = self._index(seed), read_value("eval_seed", eval_seed, int, SEED)
        state, key = take(self.agent_state, index), evaluation_key(self.seeds[index], eval_seed)
        statistics = self._env_statistics[index : index + 1]
        chosen = self._choose_env(env)
        return record(self.agent, state, chosen, key, statistics, explore=explore, path=path)

    def save_replay(self, path: str | Path, *, seed: int | None = None) -> int:
        """Writes a seed's replay buffer to a new `.npz` file, and returns its length."""
        if self._folder is None:
            raise InputError("a run keeps its replay buffer in its folder only; train with out=")
        return export_replay(self._folder, self._index(seed), read_path(path))

    @property
    def _env_statistics(self) -> list[Statistics]:
        progress = self._progress
        return progress.best_env_statistics if self._is_best else progress.env_statistics

    def _index(self, seed: int | None) -> int:
        if seed is not None and seed not in self.seeds:
            raise InputError(
                f"the run has the seeds {self.seeds[0]} to {self.seeds[-1]}, not {seed}"
            )
        return 0 if seed is None else self.seeds.index(seed)

    def _choose_env(self, other: EnvLike) -> AnyEnv:
        env: AnyEnv
        if other is None or self._config.is_own_id(other):
            env = self._env = self._config.make_env() if self._env is None else self._env
        else:
            env = remake_env(other, {}, inherited=self._config.env_settings)
        check_compatible(self.agent_state.spec, env.spec, "the run's networks")
        check_normalizers(self._env_statistics, env, "the run's networks")
        return env

    @interruptible
    def _play(
        self, episodes: int | None, explore: bool, chosen: AnyEnv, eval_seed: int
    ) -> EvalResult:
        episodes = self._config.run.eval_episodes if episodes is None else episodes
        check_episodes_fit(self.agent, self.agent_state, chosen, episodes, seeds=len(self.seeds))
        result = evaluate_population(
            Population.of(self.agent, self.seeds),
            self.agent_state,
            chosen,
            episodes,
            explore=explore,
            eval_seed=read_value("eval_seed", eval_seed, int, SEED),
            copies=self._config.run.num_envs,
            env_statistics=self._env_statistics,
        )
        return scores.as_scored(result, chosen.spec, self._config.run.eval_agents)


@interruptible
def load(path: str | Path, *, agent: Agent[Any] | None = None, env: EnvLike = None) -> Run:
    """Opens a run at its newest whole checkpoint, whether it is finished, stopped or under way.

    The folder holds data only, so code of your own must be handed in again.

    Args:
        path: The folder.
        agent: For a run with your own modules, optimiser or agent class: an agent that has them.
            All other settings come from the folder.
        env: For `evaluate` on a run with your own environment. A policy needs none.
    """
    folder = RunFolder(path)
    config, spec = folder.read_config(agent), folder.read_spec()
    built_env: Any = None if env is None else config.make_env(env)
    if not isinstance(env, str | None):
        missing = config.settings_missing_in(built_env)
        if built_env.spec.max_episode_steps != spec.max_episode_steps:
            missing.append(f"a time limit of {spec.max_episode_steps} actions")
        if missing:
            warnings.warn(
                f"the run had {' and '.join(missing)}, which the environment given as env= does "
                "not show, and cannot be given",
                stacklevel=2,
            )

    def init_all() -> AgentState:
        keys = jax.random.split(jax.random.key(0), config.run.num_seeds)
        states: AgentState = jax.vmap(lambda key: config.agent.init(key, spec))(keys)
        return states

    def read(checkpoint: Checkpoint) -> Run:
        remedy = "pass the networks and optimiser that the run was trained with"
        stored = checkpoint.restore({"state": {"agent": like}, "best": like}, remedy)
        progress = checkpoint.progress
        rows = read_rows(folder.metrics, config.run.seeds, until=progress.logged_steps)
        last, best = stored["state"]["agent"], stored["best"]
        return Run(config, built_env, last, best, progress, rows, folder)

    like = jax.eval_shape(init_all)
    return read_newest(folder, read)
