"""`jaxrl.train`: runs the compiled chunks, and logs and evaluates between them."""

import platform
import time
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.agents.registry import algorithm_name
from jaxrl.core.protocols import Environment
from jaxrl.runs import checkpoint
from jaxrl.runs.config import Config, RunSettings, resolve
from jaxrl.runs.folder import RunFolder, write_json
from jaxrl.runs.progress import ProgressDisplay
from jaxrl.runs.run import Run
from jaxrl.runs.stored_config import encode_config, encode_spec
from jaxrl.training import plan
from jaxrl.training.compiled import Programs
from jaxrl.training.footprint import check_fits
from jaxrl.training.loop import Loop, RunState

_PACKAGES = ("jaxrl", "jax", "jaxlib", "flax", "optax", "brax", "mujoco", "orbax-checkpoint")


def train(
    algorithm: str | Agent[Any],
    env: str | Environment,
    *,
    out: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Trains one or more seeds.

    Args:
        algorithm: "ddpg", "ppo" or "td3", which start from the task's preset, or an agent, which
            is taken as it is.
        env: An ID such as "Pendulum-v1" or "brax:hopper", or an environment.
        out: A folder for the run. Without one, nothing is written.
        progress: Whether to show progress on standard error.
        **settings: `steps`, `seed`, `num_seeds`, `num_envs`, `eval_every`, `eval_episodes`,
            `log_every`, any setting of the agent, and `env.NAME` for the environment.

    Raises:
        InputError: For bad input, before anything is compiled or written.
    """
    return train_with_settings(algorithm, env, settings, out=out, progress=progress)


def train_with_settings(
    algorithm: str | Agent[Any],
    env: str | Environment,
    settings: dict[str, Any],
    *,
    out: str | Path | None,
    progress: bool,
) -> Run:
    """`train`, for settings whose names may collide with its arguments."""
    folder = None if out is None else RunFolder(out)
    if folder:
        folder.check_free()
    config, built_env = resolve(algorithm, env, settings)
    run_settings = config.run

    began = time.perf_counter()
    loop = Loop(config.agent, built_env, run_settings.num_envs)
    check_fits(config.agent, loop, run_settings.num_seeds)
    programs = Programs(config.agent, loop, run_settings.seeds, run_settings.eval_episodes)
    plan.warn_if_all_warmup(loop, run_settings.steps)
    if folder:
        folder.create(encode_config(config), encode_spec(built_env.spec))

    total_steps = plan.count_iterations(loop, run_settings.steps) * loop.steps_per_iteration
    rows: list[dict[str, Any]] = []
    with ProgressDisplay(total_steps, enabled=progress) as display:
        display.say(_headline(config, total_steps))
        programs.compile()
        compile_seconds = time.perf_counter() - began
        for point in _advance(programs, loop, run_settings):
            new_rows = point.rows(run_settings.seeds)
            rows += new_rows
            if folder:
                folder.append_metrics(new_rows)
            display.show(point.steps, point.wall_seconds, point.steps_per_second, point.metrics)

    summary = _summarize(config, point, rows, compile_seconds)
    run = Run(config, built_env, point.states.agent, rows, summary, folder.path if folder else None)
    if folder:
        checkpoint.save(folder.checkpoint(point.steps), point.states)
        write_json(folder.summary, summary)
        run.plot(folder.curve)
    if summary["diverged_seeds"]:
        warnings.warn(
            f"the seeds {summary['diverged_seeds']} ended with non-finite parameters; "
            "lower learning_rate, or set max_grad_norm or normalize_obs",
            stacklevel=3,
        )
    return run


class _Point(NamedTuple):
    """The run after a chunk. `states` is valid only until the next chunk."""

    states: RunState
    steps: int
    train_seconds: float
    wall_seconds: float
    metrics: dict[str, np.ndarray]

    @property
    def steps_per_second(self) -> float:
        return self.steps * len(self.metrics["episodes"]) / self.train_seconds

    def rows(self, seeds: range) -> list[dict[str, Any]]:
        return [
            {"seed": seed, "steps": self.steps, "seconds": self.wall_seconds}
            | {name: values[index].item() for name, values in self.metrics.items()}
            for index, seed in enumerate(seeds)
        ]


def _advance(programs: Programs, loop: Loop, settings: RunSettings) -> Iterator[_Point]:
    steps = settings.steps
    eval_every = max(steps // 10, 1) if settings.eval_every is None else settings.eval_every
    evaluations = set(plan.marks(loop, steps, eval_every or steps))
    logs = plan.marks(loop, steps, settings.log_every or plan.default_log_every(loop, steps))

    began = time.perf_counter()
    states, done, train_seconds = jax.block_until_ready(programs.start()), 0, 0.0
    for mark in sorted(evaluations.union(logs)):
        chunk_began = time.perf_counter()
        states, on_device = programs.chunk(states, mark - done)
        metrics, done = jax.device_get(on_device), mark
        train_seconds += time.perf_counter() - chunk_began
        if mark in evaluations:
            metrics["eval_return"] = programs.evaluate(states).mean(axis=1)
        else:
            metrics["eval_return"] = np.full(settings.num_seeds, np.nan)
        wall_seconds = time.perf_counter() - began
        yield _Point(states, mark * loop.steps_per_iteration, train_seconds, wall_seconds, metrics)


def _headline(config: Config, steps: int) -> str:
    settings = config.run
    details = ", ".join(f"{name}={value}" for name, value in config.env_settings.items())
    return (
        f"{config.title}{f' ({details})' if details else ''}: {steps:,} steps, "
        f"{settings.num_seeds} seed(s), {settings.num_envs} environment(s) each, "
        f"on {jax.devices()[0].device_kind}"
    )


def _summarize(
    config: Config, last: _Point, rows: list[dict[str, Any]], compile_seconds: float
) -> dict[str, Any]:
    seeds = config.run.seeds
    leaves = jax.device_get(jax.tree.leaves(last.states.agent))
    return {
        "algorithm": algorithm_name(config.agent),
        "env": config.env_id,
        "seeds": list(seeds),
        "steps": last.steps,
        "eval_return": last.metrics["eval_return"].tolist(),
        "eval_episodes": config.run.eval_episodes,
        "diverged_seeds": [
            seed
            for index, seed in enumerate(seeds)
            if not all(np.isfinite(leaf[index]).all() for leaf in leaves)
        ],
        "dropped_transitions": sum(row["dropped_transitions"] for row in rows),
        "compile_seconds": compile_seconds,
        "train_seconds": last.train_seconds,
        "steps_per_second": last.steps_per_second,
        "device": jax.devices()[0].device_kind,
        "versions": {"python": platform.python_version()}
        | {name: _version(name) for name in _PACKAGES},
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
