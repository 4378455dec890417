"""`jaxrl.load`."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import jax

from jaxrl._platform.files import read_json
from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.envs.registry import EnvLike
from jaxrl.envs.user_code import is_own
from jaxrl.runs.config.settings import Config
from jaxrl.runs.config.stored import decode_without_agent
from jaxrl.runs.logs.rows import read_rows
from jaxrl.runs.run import Run
from jaxrl.runs.storage.checkpoint import Checkpoint, read_newest
from jaxrl.runs.storage.folder import RunFolder


def load(path: str | Path, *, agent: Agent[Any] | None = None, env: EnvLike = None) -> Run:
    """Opens a run at its newest complete checkpoint, whether finished, stopped or still running.

    The folder holds data only. Code that it names as `py:module:Name` is imported when the agent is
    first needed; other code of your own must be passed again.

    Args:
        path: The run's folder.
        agent: For a run with your own modules, optimiser or agent class: an agent that has them.
            All other settings come from the folder.
        env: Your own environment, if the run used one. `evaluate` needs it; a policy does not.
    """
    folder = RunFolder(path)
    folder.read_manifest()
    if agent is None and is_own(read_json(folder.config).get("algorithm")):
        return read_newest(folder, lambda checkpoint: _Unplayed(folder, checkpoint, env))
    return _load_whole(folder, agent, env)


class _Unplayed(Run):
    """A run of a `py:` algorithm, whose code is imported when the agent is first needed."""

    def __init__(self, folder: RunFolder, checkpoint: Checkpoint, env: EnvLike) -> None:
        self._given_env = env
        stored = read_json(folder.config)
        with folder.expecting_keys(folder.config):
            config = decode_without_agent(stored)
        progress = checkpoint.progress
        rows = read_rows(folder.metrics, config.run.seeds, until=progress.logged_steps)
        self._describe(config, stored, progress, rows, folder)

    def __getattr__(self, name: str) -> Any:
        if name not in ("agent", "agent_state", "_best_state", "_config", "_envs"):
            raise AttributeError(f"a Run has no {name!r}")
        assert self._folder
        whole = _load_whole(self._folder, None, self._given_env)
        vars(self).update(vars(whole), _is_selected=self._is_selected)
        return vars(self)[name]


def _load_whole(folder: RunFolder, agent: Agent[Any] | None, env: EnvLike) -> Run:
    config = folder.read_config(agent)
    spec = folder.read_spec()
    built_env: Any = None if env is None else config.make_env(env)
    config = dataclasses.replace(config, is_env_given=not config.is_own_env(env))
    if not isinstance(env, str | None):
        _warn_if_unlike(config, built_env, spec.max_episode_steps)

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


def _warn_if_unlike(config: Config, env: Any, time_limit: int | None) -> None:
    missing = config.settings_missing_in(env)
    if env.spec.max_episode_steps != time_limit:
        missing.append(f"a time limit of {time_limit} actions")
    if missing:
        warnings.warn(
            f"the run had {' and '.join(missing)}, which the environment given as env= does "
            "not show, and cannot be given",
            stacklevel=4,
        )
