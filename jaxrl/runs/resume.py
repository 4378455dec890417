"""`jaxrl.resume`."""

import contextlib
import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

from jaxrl.agents.base import Agent
from jaxrl.core.errors import InputError
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.registry import EnvLike
from jaxrl.runs.config.presets import ENV_PREFIX
from jaxrl.runs.config.resolve import resolve_changes
from jaxrl.runs.config.settings import Config
from jaxrl.runs.config.stored import encode_config, has_objects
from jaxrl.runs.execute import finish_runs, train_runs
from jaxrl.runs.loading import load
from jaxrl.runs.logs.rows import read_rows
from jaxrl.runs.output import Callback, RunOutput
from jaxrl.runs.progress import CALLBACK
from jaxrl.runs.run import Run, own_parts, stored_state
from jaxrl.runs.runner import Runner
from jaxrl.runs.storage.checkpoint import MEMORY, Checkpoint, oldest_first, read_newest, tidy
from jaxrl.runs.storage.folder import RunFolder, change_entry
from jaxrl.runs.storage.held import HeldCheckpoint
from jaxrl.runs.storage.migrations import was_cut_to_32_bits
from jaxrl.runs.train import single_runner
from jaxrl.training import distributed, plan
from jaxrl.training.sharding import still_available

# Settings that a resume cannot change, beside the agent's `network_settings` and the environment's.
_FIXED = (
    "seed", "num_seeds", "num_envs", "update_every", "init_from", "replay_from", "eval_agents",
    "eval_randomized", "stacked_frames",
)  # fmt: skip
# Settings that change how the environment is computed, but not the task.
CHANGE_NO_TASK = (f"{ENV_PREFIX}workers", f"{ENV_PREFIX}kernel", f"{ENV_PREFIX}naconmax")
_START_ANEW = "start a new run with --init-from"


def resume(
    path: str | Path | Run,
    *,
    agent: Agent[Any] | None = None,
    env: EnvLike = None,
    progress: bool = True,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Continues a run from its newest complete checkpoint, or from step 0 if it has none yet.

    Args:
        path: The run's folder, or a `Run`. One that has a folder goes on there. One without stays
            as it is, and the result is another run in memory.
        agent: As for `load`.
        env: Your own environment, if the run used one.
        progress: As for `train`.
        callback: As for `train`. It gets the rows that follow the checkpoint.
        **settings: Changes from here on. `steps`, the new total, extends the run, and `devices`
            moves it. The seeds, the environment and the shapes of the networks and the replay
            buffer are fixed.
    """
    source = stored_state(path, "resume") if isinstance(path, Run) else RunFolder(path)
    if isinstance(path, Run):
        if agent is not None or env is not None:
            raise InputError("a Run has its agent and its environment; leave out agent= and env=")
        config, own_env, rows = own_parts(path)
        if isinstance(source, HeldCheckpoint):
            output = RunOutput(config, own_env or config.make_env(), None, callback, rows=[*rows])
            return _resume_in_memory(output, source, settings, progress=progress)
        agent = config.agent
        is_named = config.env_id and not (config.is_env_given or _has_env_objects(path))
        env = None if is_named else own_env
    assert isinstance(source, RunFolder)
    return resume_with(source, settings, agent=agent, env=env, progress=progress, callback=callback)


def _has_env_objects(run: Run) -> bool:
    return any(x.startswith(ENV_PREFIX) and has_objects(run.config[x]) for x in run.config)


def _resume_in_memory(
    before: RunOutput, held: HeldCheckpoint, settings: dict[str, Any], *, progress: bool
) -> Run:
    config, changes = _change(before.config, settings)
    env = before.env
    if config.env_settings != before.config.env_settings:
        env = config.make_env(None if config.env_id else env)
    noted = [change_entry(encode_config(before.config), changes, held.progress.steps)]
    output = dataclasses.replace(
        before, config=config, env=env, changes=held.changes + noted * bool(changes)
    )
    runner = single_runner(output)
    _restore(held, runner, changes)
    _lift_early_stop(runner, settings, changes)
    _check_can_go_on(runner, changes)
    if runner.progress.is_finished(config):
        return finish_runs(runner, [output])[0]
    return train_runs(runner, [output], progress=progress)[0]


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
    # A finished run is only reported, which needs no write permission.
    is_writable = os.access(folder.path, os.W_OK)
    is_read_only = not (is_writable or distributed.are_several()) and folder.summary.exists()
    with contextlib.nullcontext() if is_read_only else folder.locked():
        stored = folder.read_config(agent)
        if "devices" not in settings:
            settings = settings | {"devices": still_available(stored.run.devices)}
        config, changes = _change(stored, settings)
        config = dataclasses.replace(config, is_env_given=not config.is_own_env(env))
        built_env = config.make_env(env)
        _check_same_env(folder, config, env, built_env)
        output = RunOutput(config, built_env, folder, callback)
        runner = single_runner(output)
        is_restored = _restore(folder, runner, changes)
        so_far = runner.progress
        _lift_early_stop(runner, settings, changes)
        _check_can_go_on(runner, changes)
        if not is_restored:
            runner.plan_start()
        output.rows = read_rows(folder.metrics, config.run.seeds, until=so_far.logged_steps)
        if so_far.is_at_start:
            output.rows = []
        if (output.rows[-1]["steps"] if output.rows else 0) < so_far.logged_steps:
            warnings.warn(f"{folder.metrics} has lost rows, so the logs have a gap", stacklevel=3)
        is_done = so_far.is_finished(config)
        distributed.require_same({"the checkpoint's step": so_far.steps})

        if is_read_only:
            if not is_done:
                raise InputError(f"cannot write a run in {folder}: it is read-only; copy it")
            return load(folder.given, agent=agent, env=env)
        with distributed.failing_together(), folder.writing("the config"):
            if distributed.is_leader():
                _prepare(folder, changes, so_far.steps, is_done=is_done)
                folder.change_spec(built_env.spec)
        if is_done:
            return finish_runs(runner, [output])[0]
        return train_runs(runner, [output], progress=progress)[0]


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
    tidy(folder, steps)


def _change(stored: Config, settings: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The new config, and its stored entries that changed."""
    agent, run, env_settings = resolve_changes(stored.agent, stored.run, settings)
    env_settings = stored.env_settings | env_settings
    config = dataclasses.replace(stored, agent=agent, run=run, env_settings=env_settings)
    old, new = encode_config(stored), encode_config(config)
    changes = {name: value for name, value in new.items() if value != old.get(name)}
    for name in changes:
        is_of_env = name.startswith(ENV_PREFIX) and name not in CHANGE_NO_TASK
        if is_of_env or name in (*_FIXED, *agent.network_settings):
            raise InputError(f"{name} cannot change within a run; {_START_ANEW}")
    is_new_plan = {"steps", *agent.halting_schedules} & changes.keys()
    schedule = plan.stops_learning(agent, run.steps)
    if is_new_plan and "schedule_steps" not in settings and schedule:
        raise InputError(
            f"{plan.annealed_by(schedule)} decays to 0 at step {agent.schedule_steps:,.0f}; to "
            f"learn beyond it, set schedule_steps={run.steps} or {schedule}=none"
        )
    return config, changes


def _restore(source: RunFolder | Checkpoint, runner: Runner, changes: dict[str, Any]) -> bool:
    """Restores the newest checkpoint, and returns whether there was one."""
    remedy = "pass the agent and the environment that the run was trained with"
    if suspects := [name for name in changes if name in runner.config.agent.names()]:
        remedy = f"leave {' or '.join(suspects)} as it was, or {_START_ANEW}"

    def read(checkpoint: Checkpoint) -> bool:
        runner.restore(checkpoint, remedy)
        return checkpoint.has(MEMORY)

    if isinstance(source, Checkpoint):
        has_memory = read(source)
    elif oldest_first(source) or source.summary.exists():
        has_memory = read_newest(source, read)
    elif (whole := RunFolder(source.path.parent)).sweep.exists():
        raise InputError(f"the run is part of a sweep; go on with `{whole.resume_command}`")
    else:
        warnings.warn("the run has no checkpoint yet, so it starts again from step 0", stacklevel=2)
        return False
    if runner.loop.has_replay and not has_memory and runner.progress.steps < runner.total_steps:
        lost = ", and goes on without replay_from's" if runner.config.run.replay_from else ""
        warnings.warn(
            "the checkpoint has no replay buffer, so learning waits for warmup_steps new "
            f"steps{lost}",
            stacklevel=2,
        )
    return True


def _lift_early_stop(runner: Runner, given: dict[str, Any], changes: dict[str, Any]) -> None:
    """Clears an early stop once its limit is raised, or a callback's stop if `steps` is given."""
    so_far = runner.progress
    settings = runner.config.run
    if so_far.stopped_by is None:
        return
    if so_far.stopped_by == CALLBACK and "steps" not in given:
        return
    limits = {
        "stop_at_return": so_far.has_reached_return(settings),
        "max_seconds": so_far.is_out_of_time(settings),
    }
    so_far.stopped_by = next((name for name, is_met in limits.items() if is_met), None)
    if so_far.stopped_by and changes.keys() - {"devices"}:
        raise InputError(
            f"the run has reached {so_far.stopped_by}={getattr(settings, so_far.stopped_by):g}; "
            "to go on, raise that or set it to none"
        )


def _check_can_go_on(runner: Runner, changes: dict[str, Any]) -> None:
    config = runner.config
    so_far = runner.progress
    if runner.total_steps < so_far.steps:
        raise InputError(
            f"steps is the run's total, and it has taken {so_far.steps:,} already; "
            f"give more than that, not {config.run.steps:,}"
        )
    if changes and len(so_far.divergences) == config.run.num_seeds:
        raise InputError(
            f"every seed of the run has diverged; {_START_ANEW}, which takes the last good networks"
        )
    if so_far.is_finished(config) and (unused := changes.keys() - {"steps", "devices"}):
        raise InputError(
            f"the run has ended, so a new {min(unused)} would do nothing; extend it with --steps"
        )
