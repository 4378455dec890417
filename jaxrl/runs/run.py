"""A run's result, fresh from training or opened from its folder."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import jax
import numpy as np

from jaxrl.agents.multi.match import Match, MatchState
from jaxrl.agents.state import AgentState
from jaxrl.analysis.experiments import History
from jaxrl.analysis.html import run_page
from jaxrl.analysis.plots.curves import draw
from jaxrl.analysis.plots.goal_map import GoalMap
from jaxrl.analysis.video.recording import Format, Recording, record
from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.spec import check_compatible
from jaxrl.core.types import Key, PyTree
from jaxrl.core.values import SEED, or_default, read_path, read_value
from jaxrl.envs.adapters.brax_family import backend_of
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.host.normalizers import Statistics
from jaxrl.envs.randomization import is_randomized, model_name
from jaxrl.envs.registry import EnvLike
from jaxrl.ops.trees import take
from jaxrl.runs.config.settings import Config, GivenNetworks
from jaxrl.runs.config.stored import encode_config
from jaxrl.runs.logs.rows import Row, as_metrics
from jaxrl.runs.policy import Policy, check_normalizers, standardizing
from jaxrl.runs.progress import Progress
from jaxrl.runs.robustness import GridScores, read_grid, score_grid
from jaxrl.runs.run_envs import RunEnvs
from jaxrl.runs.storage.copies import copy_run, write_run
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.held import HeldCheckpoint
from jaxrl.runs.storage.replay_file import export_replay
from jaxrl.training import scores
from jaxrl.training.episode import Episode, play_episode
from jaxrl.training.evaluate import evaluate_population, evaluation_key, rate_seeds
from jaxrl.training.footprint import check_bytes_fit, check_episodes_fit, tree_bytes
from jaxrl.training.population import Population
from jaxrl.training.scores import EvalResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AnyRun = TypeVar("_AnyRun", bound="Run")


class Run:
    """The result of `jaxrl.train`, `jaxrl.resume` or `jaxrl.load`.

    Attributes:
        agent: The agent, with all settings resolved.
        agent_state: The agent's last state. Every leaf starts with the axis `[seed]`.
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
        held: HeldCheckpoint | None = None,
    ) -> None:
        self._config = config
        self._envs = RunEnvs(config, env, was_randomized=bool(progress.eval_model))
        self._held = held
        self._best_state = best_state
        self.agent = config.agent
        self.agent_state = jax.device_put(agent_state)
        self._describe(config, encode_config(config), progress, rows, folder)

    def _describe(
        self,
        config: Config,
        stored: dict[str, Any],
        progress: Progress,
        rows: Sequence[Row],
        folder: RunFolder | None,
    ) -> None:
        """Sets the attributes that need no agent."""
        self._title = config.title
        self._folder = folder
        self._is_best = False
        # Whether the agents were picked for their scores in training's evaluations.
        self._is_selected = progress.stopped_by == "stop_at_return"
        self._guests: tuple[str, ...] = ()
        self._progress = progress
        self._rows = rows
        self.seeds = list(config.run.seeds)
        self.config = stored
        self.metrics = as_metrics(rows, self.seeds)
        self.summary = progress.summary(config)
        self.path = folder.path if folder else None

    def __repr__(self) -> str:
        if self._guests:
            return f"<Run: {self._title}, another run playing {', '.join(self._guests)}>"
        # The evaluation that picked the best agents would flatter them.
        mean = np.mean(self.summary["eval_return"])
        score = "best agents" if self._is_best else f"return {mean:.1f}"
        steps = self.summary["steps"]
        return f"<Run: {self._title}, {steps:,} steps, {len(self.seeds)} seed(s), {score}>"

    def _repr_html_(self) -> str | None:
        if self._guests:
            return None
        folder = self._folder.given if self._folder else None
        return run_page(self._title, folder, self.summary, self.config, self.plot())

    def best(self) -> Self:
        """This run with each seed's agent as it was at its highest evaluation.

        By default it is scored on fresh initial states, not on the ones that selected it.
        """
        if np.isnan(self.summary["best_eval_return"]).all():
            raise InputError("the run has no best policy, since no evaluation has given a return")
        if self._guests:
            raise InputError("take the best of each run first, as in a.best().against(b.best(), …)")
        state = jax.device_put(self._best_state)
        best = as_selected(self)
        vars(best).update(agent_state=state, _is_best=True)
        return best

    def against(self, other: "Run", agents: str | Sequence[str]) -> Self:
        """This run with some of its agents played by another's, to evaluate, render or act with.

        Its `metrics`, `summary` and `plot` still describe this run's training.

        Args:
            other: A run with the same agents and spaces. Its seeds are assigned round-robin.
            agents: The names of the agents or groups that `other` plays.
        """
        stored = self.agent_state
        if not isinstance(other, Run):
            raise InputError(f"against takes a run, as from jaxrl.load, not {other!r}")
        if not isinstance(stored.spec, MultiAgentSpec):
            raise InputError("the run has a single agent, so no other run can take a part in it")
        check_compatible(other.agent_state.spec, stored.spec, "the other run's networks")
        guests = stored.spec.select_agents(read_value("agents", agents, tuple[str, ...]))
        if not guests:
            raise InputError(f"name the agents that the other run plays, of {stored.spec.agents}")
        theirs = take(other.agent_state, np.arange(len(self.seeds)) % len(other.seeds))
        match = as_selected(self) if other._is_selected else copy.copy(self)  # noqa: SLF001
        match.agent = Match(home=self.agent, guest=other.agent, guests=tuple(sorted(guests)))
        match.agent_state = MatchState(stored.spec, stored.normalizer, (stored, theirs))
        vars(match).update(_guests=match.agent.guests)
        return match

    def policy(self, seed: int | None = None) -> Policy:
        """The policy of one of `seeds`, by default the first."""
        index = self._index(seed)
        state = take(self.agent_state, index)
        if not self._env_statistics:
            return Policy(self.agent, state)
        statistics = self._env_statistics[index]
        return Policy(*standardizing(self.agent, state, statistics, self._progress.standardization))

    def make_env(self, **changes: Any) -> Any:
        """The run's training environment, with `changes` applied to its settings."""
        return self._envs.make(**changes)

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        explore: bool = False,
        env: EnvLike = None,
        eval_seed: int | None = None,
        randomized: bool | None = None,
    ) -> np.ndarray:
        """Plays whole episodes, and returns their `[seed, episode]` returns.

        With several agents, a return is the mean over `eval_agents`; `score` has each agent's.

        Args:
            episodes: Episodes per seed. Default: the run's `eval_episodes`.
            explore: Whether to sample actions as in training, instead of acting deterministically.
            env: Another environment, with the same actions and observation shape. It gets the run's
                time limit and action repeat, unless `make_env` gave it its own.
            eval_seed: The seed of the initial states. Default: 0, as in training's evaluations; or
                1 for agents that those evaluations selected, as in `best`.
            randomized: Whether domain randomisation is on. Default: as `eval_randomized` says, or
                as another `env` has it.
        """
        chosen = self._choose_env(env, randomized)
        (result,) = self._play(chosen, None, episodes, explore, eval_seed)
        scores.warn_of_dropped(result)
        return np.array(result.returns)

    def score(
        self,
        episodes: int | None = None,
        *,
        explore: bool = False,
        env: EnvLike = None,
        eval_seed: int | None = None,
        randomized: bool | None = None,
    ) -> dict[str, Any]:
        """Like `evaluate`, but returns what `jaxrl eval --json` prints, such as `mean_return`."""
        chosen = self._choose_env(env, randomized)
        (result,) = self._play(chosen, None, episodes, explore, eval_seed)
        if self._progress.reports_success and self._config.is_own_env(env):
            result = scores.with_failures(result)
        how = {"seeds": self.seeds, "episodes": result.returns.shape[1], "explore": explore}
        if self._guests:
            how["other_run_plays"] = list(self._guests)
        if backend := backend_of(chosen):
            how["backend"] = backend
        if self._progress.eval_model or is_randomized(chosen):
            how["eval_model"] = model_name(chosen)
        return scores.report(result) | how | {"best": self._is_best}

    def evaluate_grid(
        self,
        grid: Mapping[str, Any],
        episodes: int | None = None,
        *,
        explore: bool = False,
        eval_seed: int | None = None,
        randomized: bool | None = None,
    ) -> GridScores:
        """Evaluates on every combination of some of the environment's settings.

        Args:
            grid: The values by setting, as in `{"env.body_mass": [0.5, 1, 2]}`.
            episodes: Episodes per seed and grid point. All points have the same initial states.
            explore: As for `evaluate`.
            eval_seed: As for `evaluate`.
            randomized: As for `evaluate`. A grid over `env.randomize.NAME` is always randomised.
        """
        points = read_grid(grid)

        def build(**changes: Any) -> AnyEnv:
            return self._checked(self._envs.for_evaluation(randomized, **changes))

        def play(env: AnyEnv, params: Sequence[PyTree] | None) -> list[EvalResult]:
            models.add(model_name(env))
            return self._play(env, params, episodes, explore, eval_seed)

        models: set[str] = set()
        rows = score_grid(points, self._config.env_id, build, play)
        return GridScores(f"{self._title}, from the {' and '.join(sorted(models))} model", rows)

    def success_rates(
        self, goals: Any, episodes: int = 1, *, explore: bool = False, eval_seed: int | None = None
    ) -> np.ndarray:
        """The `[seed, goal]` success rates for `[goal, size]` goals, from `episodes` each."""
        rate = rate_seeds(self.agent, self._choose_env(None), goals, episodes, explore=explore)
        return rate(self.agent_state, self.seeds, self._eval_seed(eval_seed))

    def plot_goals(self, path: str | Path | None = None) -> "Figure":
        """Draws where in the plane the first seeds succeed, and a curriculum's current goals."""
        config = self._config
        draw_map = GoalMap(config.agent, self._choose_env(None), config.run.seeds, config.title)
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
        eval_seed: int | None = None,
        randomized: bool | None = None,
        format: Format | None = None,
    ) -> Recording:
        """Records a seed's first evaluation episode, which shows itself in a notebook.

        It is saved if a path is given. The `format` is "mp4", "gif", or for Brax and Playground
        "html", an interactive page. Default: that of the path, or else "html" or "gif".
        """
        state, key, statistics = self._first_episode(seed, eval_seed)
        chosen = self._choose_env(env, randomized)
        return record(
            self.agent, state, chosen, key, statistics, explore=explore, path=path, format=format
        )

    def rollout(
        self,
        *,
        seed: int | None = None,
        explore: bool = False,
        env: EnvLike = None,
        eval_seed: int | None = None,
        randomized: bool | None = None,
    ) -> Episode:
        """The arrays of a seed's first evaluation episode. The arguments are as for `evaluate`."""
        state, key, statistics = self._first_episode(seed, eval_seed)
        chosen = self._choose_env(env, randomized)
        if isinstance(chosen, HostEnv):
            chosen = chosen.for_evaluation(1, statistics)
        return play_episode(self.agent, state, chosen, key, explore=explore)

    def save(self, path: str | Path) -> None:
        """Writes the run to a new folder, for `load` and `resume`. This object stays as it is."""
        source = stored_state(self, "save")
        if isinstance(source, RunFolder):
            copy_run(source, RunFolder(path), self.summary["steps"])
        else:
            files = self._config, self.agent_state.spec, self._rows, self.plot()
            write_run(RunFolder(path), source, *files)

    def save_replay(self, path: str | Path, *, seed: int | None = None) -> int:
        """Writes a seed's replay buffer to a new `.npz` file, and returns its length."""
        source = self._folder or stored_state(self, "save_replay")
        spec = source.read_spec() if isinstance(source, RunFolder) else self.agent_state.spec
        return export_replay(source, spec, self._index(seed), read_path(path))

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

    def _eval_seed(self, given: int | None) -> int:
        default = 1 if self._is_selected else 0
        eval_seed: int = read_value("eval_seed", or_default(given, default), int, SEED)
        return eval_seed

    def _first_episode(
        self, seed: int | None, eval_seed: int | None
    ) -> tuple[AgentState, Key, list[Statistics]]:
        """The agent's state, the key and the statistics of a seed's first evaluation episode."""
        index = self._index(seed)
        key = evaluation_key(self.seeds[index], self._eval_seed(eval_seed))
        return take(self.agent_state, index), key, self._env_statistics[index : index + 1]

    def _choose_env(self, other: EnvLike, randomized: bool | None = None) -> AnyEnv:
        return self._checked(self._envs.choose(other, randomized))

    def _checked(self, env: AnyEnv) -> AnyEnv:
        check_compatible(self.agent_state.spec, env.spec, "the run's networks")
        check_normalizers(self._env_statistics, env, "the run's networks")
        return env

    def _play(
        self,
        env: AnyEnv,
        params: Sequence[PyTree] | None,
        episodes: int | None,
        explore: bool,
        eval_seed: int | None,
    ) -> list[EvalResult]:
        """A `[seed, episode]` result for each of `params`, or one for the environment's params."""
        episodes = or_default(episodes, self._config.run.eval_episodes)
        count = len(self.seeds)
        seeds = self.seeds * (len(params) if params else 1)
        states = self.agent_state
        check_episodes_fit(self.agent, states, env, episodes, seeds=len(seeds))
        if params:
            needed = len(params) * tree_bytes(states)
            check_bytes_fit("the agents of all points", needed, "give the grid fewer values")
            states = take(states, np.arange(len(seeds)) % count)
        by_member = params and [each for each in params for _ in self.seeds]
        result = evaluate_population(
            Population.varying([self.agent] * len(seeds), seeds, (), by_member),
            states,
            env,
            episodes,
            explore=explore,
            eval_seed=self._eval_seed(eval_seed),
            copies=self._config.run.num_envs,
            env_statistics=self._env_statistics,
        )
        result = scores.as_scored(jax.device_get(result), env, self._config.run.eval_agents)
        return [take(result, slice(first, first + count)) for first in range(0, len(seeds), count)]


def as_selected(run: _AnyRun) -> _AnyRun:
    """A copy of a run that was picked for its scores, and so is scored on fresh initial states."""
    selected = copy.copy(run)
    vars(selected).update(_is_selected=True)
    return selected


def stored_state(run: Run, needed_by: str) -> RunFolder | HeldCheckpoint:
    """Where all that a run needs to go on is kept."""
    private = vars(run)
    if private["_is_best"] or private["_guests"]:
        raise InputError(f"{needed_by} takes the run itself, and not its best() or against()")
    source: RunFolder | HeldCheckpoint | None = private["_folder"] or private["_held"]
    if source is None:
        raise InputError(f"{needed_by} needs this run to have a folder; train it with out=")
    return source


def own_parts(run: Run) -> tuple[Config, AnyEnv | None, Sequence[Row]]:
    """A run's config, its environment if that has been built, and its rows."""
    return run._config, run._envs.built, run._rows  # noqa: SLF001


def networks_of(run: Run) -> GivenNetworks:
    """What `init_from` takes of a run. That of `best()` are the best agents'."""
    if isinstance(run.agent, Match):
        raise InputError("init_from takes one run, and not two that play against each other")
    networks = jax.device_get(run.agent_state.learned())
    return GivenNetworks("Run", run.config, networks, run._env_statistics)  # noqa: SLF001
