"""`jaxrl.resume`."""

import contextlib
import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

from jaxrl.agents.base import Agent
from jaxrl.core.errors import InputError
from jaxrl.core.interrupts import interruptible
from jaxrl.envs.registry import AnyEnv, EnvLike
from jaxrl.runs.config import Config, resolve_changes
from jaxrl.runs.job import TrainingJob
from jaxrl.runs.logs.rows import read_rows
from jaxrl.runs.output import Callback, RunOutput
from jaxrl.runs.presets import ENV_PREFIX
from jaxrl.runs.run import Run, load
from jaxrl.runs.snapshot import Snapshot
from jaxrl.runs.standing import Standing
from jaxrl.runs.start import single_job
from jaxrl.runs.storage import checkpoints
from jaxrl.runs.storage.checkpoint import MEMORY, Checkpoint
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.stored_config import encode_config
from jaxrl.runs.stored_spec import was_cut_to_32_bits
from jaxrl.training import plan, processes
from jaxrl.training.devices import still_available

# Beside the agent's `network_settings` and the environment's. The stored arrays fix some others.
_FIXED = (
    "seed", "num_seeds", "num_envs", "update_every", "init_from", "replay_from", "eval_agents",
    "stacked_frames",
)  # fmt: skip
# They say how the environment is computed, and not what it is.
_CHANGE_NO_TASK = (f"{ENV_PREFIX}workers", f"{ENV_PREFIX}kernel")
_START_ANEW = "start a new run with --init-from"


@interruptible
def resume(
    path: str | Path,
    *,
    agent: Agent[Any] | None = None,
    env: EnvLike = None,
    progress: bool = True,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Continues a run from its newest whole checkpoint, or from step 0 if it has none yet.

    Args:
        path: The run's folder.
        agent: As for `load`.
        env: For a run with your own environment: that environment.
        progress: As for `train`.
        callback: As for `train`. It gets the rows that follow the checkpoint.
        **settings: Changes from here on. `steps`, the new total, extends the run, and `devices`
            moves it. The seeds, the environment and the shapes of the networks and the replay are
            fixed.
    """
    folder = RunFolder(path)
    return resume_with(folder, settings, agent=agent, env=env, progress=progress, callback=callback)


def resume_with(
    folder: RunFolder,
    settings: dict[str, Any],
    *,
    agent: Agent[Any] | None = None,
    env: EnvLike = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Run:
    """`resume`, for settings whose names may collide with its arguments."""
    folder.read_manifest()
    # A run that has ended is only reported, which needs no right to write.
    is_writable = os.access(folder.path, os.W_OK)
    is_read_only = not (is_writable or processes.are_several()) and folder.summary.exists()
    with contextlib.nullcontext() if is_read_only else folder.locked():
        stored = folder.read_config(agent)
        if "devices" not in settings:
            settings = settings | {"devices": still_available(stored.run.devices)}
        config, changes = _change(stored, settings)
        built_env = config.make_env(env)
        _check_same_env(folder, config, env, built_env)
        output = RunOutput(config, built_env, folder, callback)
        job = single_job(output, progress=progress)
        snapshot = _restore(folder, job, changes)
        standing = snapshot.standing if snapshot else Standing.at_start(config.run.num_seeds)
        _check_can_go_on(job, standing, changes)
        start = snapshot or job.plan_start()

        rows = output.rows = read_rows(
            folder.metrics, config.run.seeds, until=standing.logged_steps
        )
        if (rows[-1]["steps"] if rows else 0) < standing.logged_steps:
            warnings.warn(f"{folder.metrics} has lost rows, so the logs have a gap", stacklevel=3)
        is_done = standing.is_finished(config)
        processes.require_same({"the checkpoint's step": standing.steps})
        if is_read_only:
            if not is_done:
                raise InputError(f"cannot write a run in {folder}: it is read-only; copy it")
            return load(folder.given, agent=agent, env=env)
        with processes.failing_together(), folder.writing("the config"):
            if processes.is_leader():
                _prepare(folder, changes, standing.steps, is_done=is_done)
                folder.change_spec(built_env.spec)
        return (job.finish(snapshot) if snapshot and is_done else job.run(start))[0]


def _check_same_env(folder: RunFolder, config: Config, given: EnvLike, built: AnyEnv) -> None:
    spec = folder.read_spec()
    if built.spec != spec and not was_cut_to_32_bits(spec, built.spec):
        raise InputError(f"the run's environment had the {spec}, not the {built.spec}")
    if not isinstance(given, str | None) and (missing := config.settings_missing_in(built)):
        raise InputError(
            f"the run had {missing[0]}, which cannot reach an environment object; leave out env="
        )


def _prepare(folder: RunFolder, changes: dict[str, Any], steps: int, *, is_done: bool) -> None:
    if not is_done:
        folder.summary.unlink(missing_ok=True)
    if changes:
        folder.change_config(changes, steps)
    checkpoints.tidy(folder, steps)


def _change(stored: Config, settings: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The new config, and those of its stored entries that differ."""
    agent, run, env_settings = resolve_changes(stored.agent, stored.run, settings)
    env_settings = stored.env_settings | env_settings
    config = dataclasses.replace(stored, agent=agent, run=run, env_settings=env_settings)
    old, new = encode_config(stored), encode_config(config)
    changes = {name: value for name, value in new.items() if value != old.get(name)}
    for name in changes:
        is_of_env = name.startswith(ENV_PREFIX) and name not in _CHANGE_NO_TASK
        if is_of_env or name in (*_FIXED, *agent.network_settings):
            raise InputError(f"{name} cannot change within a run; {_START_ANEW}")
    is_new_plan = {"steps", "learning_rate_decay"} & changes.keys()
    if is_new_plan and "schedule_steps" not in settings and plan.stops_learning(agent, run.steps):
        raise InputError(
            f"the learning rate decays to 0 at step {agent.schedule_steps:,.0f}; to learn beyond "
            f"it, set schedule_steps={run.steps} or learning_rate_decay=none"
        )
    return config, changes


def _restore(folder: RunFolder, job: TrainingJob, changes: dict[str, Any]) -> Snapshot | None:
    cure = "pass the agent and the environment that the run was trained with"
    if suspects := [name for name in changes if name in job.config.agent.names()]:
        cure = f"leave {' or '.join(suspects)} as it was, or {_START_ANEW}"

    def read(checkpoint: Checkpoint) -> Snapshot:
        snapshot = Snapshot.restore(checkpoint, job.programs, cure)
        lacks_replay = job.loop.has_replay and not checkpoint.has(MEMORY)
        if lacks_replay and checkpoint.standing.steps < job.total_steps:
            warnings.warn(
                "the checkpoint has no replay, so learning waits for warmup_steps new steps"
                + ", and goes on without replay_from's" * bool(job.config.run.replay_from),
                stacklevel=2,
            )
        return snapshot

    if checkpoints.oldest_first(folder) or folder.summary.exists():
        return checkpoints.read_newest(folder, read)
    if (whole := RunFolder(folder.path.parent)).sweep.exists():
        raise InputError(f"the run is part of a sweep; go on with `{whole.resume_command}`")
    warnings.warn("the run has no checkpoint yet, so it starts again from step 0", stacklevel=2)
    return None


def _check_can_go_on(job: TrainingJob, standing: Standing, changes: dict[str, Any]) -> None:
    config = job.config
    if job.total_steps < standing.steps:
        raise InputError(
            f"steps is the run's total, and it has taken {standing.steps:,} already; "
            f"give more than that, not {config.run.steps:,}"
        )
    if changes and len(standing.divergences) == config.run.num_seeds:
        raise InputError(
            f"every seed of the run has diverged; {_START_ANEW}, which takes the last good networks"
        )
    if standing.is_finished(config) and (unused := changes.keys() - {"steps", "devices"}):
        raise InputError(
            f"the run has ended, so a new {min(unused)} would do nothing; extend it with --steps"
        )
