"""Trains a batch of runs: the loop over a `Runner`, and the logging around it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence

import jax
import numpy as np

from jaxrl.core.errors import EnvError
from jaxrl.envs.adapters.brax_family import backend_of
from jaxrl.ops.trees import is_key, take
from jaxrl.runs.config.presets import ENV_PREFIX
from jaxrl.runs.logs.display import ProgressDisplay
from jaxrl.runs.logs.rows import Row
from jaxrl.runs.output import RunOutput
from jaxrl.runs.run import Run
from jaxrl.runs.runner import Runner
from jaxrl.runs.stop_signals import Stop
from jaxrl.runs.storage import checkpoint
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.training import distributed
from jaxrl.training.population import Population
from jaxrl.training.sharding import Layout
from jaxrl.training.trainer import Trainer


def make_runner(
    outputs: Sequence[RunOutput],
    layout: Layout,
    folder: RunFolder | None,
    swept: Collection[str] = (),
    trainer: Trainer | None = None,
) -> Runner:
    """A runner for all seeds of these runs, which differ at most in the settings `swept`."""
    members = [(output, seed) for output in outputs for seed in output.config.run.seeds]
    # As inputs of the programs, other values of them compile nothing.
    env_params = [getattr(output.env, "params", None) for output, _ in members]
    leaves = jax.tree.leaves(env_params[0])
    has_keys = any(isinstance(leaf, jax.Array) and is_key(leaf) for leaf in leaves)
    envs_differ = any(name.startswith(ENV_PREFIX) for name in swept)
    population = Population.varying(
        [output.config.agent for output, _ in members],
        [seed for _, seed in members],
        swept,
        env_params if envs_differ or (leaves and not has_keys) else None,
    )
    names = [f"seed {seed} of {x.name}" if x.name else f"seed {seed}" for x, seed in members]
    first = outputs[0]
    config = dataclasses.replace(first.config, run=first.config.run.replace(num_seeds=len(members)))
    is_watched = any(distributed.gather(any(output.callback for output in outputs)))
    return Runner(
        config, first.env, population, layout, folder, names, trainer, is_watched=is_watched
    )


def train_runs(
    runner: Runner, outputs: Sequence[RunOutput], *, progress: bool, title: str | None = None
) -> list[Run]:
    """Trains to the end. The runner's folder must be locked.

    Raises:
        Stop: If a callback stopped a sweep. Its runs are saved, but unfinished.
    """
    first_step = runner.progress.steps
    is_shown = progress and distributed.is_leader()
    display = ProgressDisplay(
        first_step, runner.total_steps, outputs[0].curve_so_far, enabled=is_shown
    )
    with distributed.blaming_the_others(), runner.signals, contextlib.ExitStack() as stack:
        display.say(_headline(runner, title))
        stack.enter_context(display)
        try:
            with runner.signals.at_once():
                # Connect before compiling, since W&B may fail or ask for a login.
                with distributed.failing_together():
                    for output in outputs:
                        output.open_remote(stack)
                runner.open(stack)
            with distributed.failing_together():
                for output in outputs:
                    output.open_files()
            with runner.running([output.folder.metrics for output in outputs if output.folder]):
                for rows in runner:
                    wants_stop = bool(rows) and _log(runner, outputs, display, rows)
                    display.show(runner.progress)
                    if wants_stop and outputs[0].name is None:
                        break
                    # The trials of a sweep must all get their steps, or none could be ranked.
                    if wants_stop and not runner.is_over:
                        raise Stop
        except Stop:
            display.say(_stop_message(runner))
            raise
        except EnvError:
            if runner.progress.steps and not distributed.are_several():
                display.say(_stop_message(runner))
            raise
        return finish_runs(runner, outputs)


def finish_runs(runner: Runner, outputs: Sequence[RunOutput]) -> list[Run]:
    """Writes the final files of runs that have ended, and returns the runs."""
    agents = runner.agents()
    with distributed.failing_together():
        if outputs[0].name is None:
            outputs[0].draw_goals(agents, runner.progress.steps)
            held = runner.held_checkpoint()
            return [outputs[0].finish(agents, runner.best, runner.progress, held)]
        # Each run of a sweep gets its slice of the sweep's last checkpoint.
        arrays: dict[str, np.ndarray] = {}
        if runner.folder and distributed.is_leader():
            arrays = checkpoint.read_newest(runner.folder, lambda x: x.read(x.shapes))
        runs = []
        for output, place in _places(outputs):
            part = runner.progress.part(place, runner.config.run.seeds, output.config.run.seeds)
            part.dropped_transitions = sum(row["dropped_transitions"] for row in output.rows)
            if output.folder and arrays:
                with output.folder.writing("a checkpoint"):
                    path = output.folder.checkpoints / str(part.steps)
                    checkpoint.write(path, take(arrays, place), part)
            runs.append(output.finish(take(agents, place), take(runner.best, place), part))
        return runs


def _log(
    runner: Runner, outputs: Sequence[RunOutput], display: ProgressDisplay, rows: dict[int, Row]
) -> bool:
    """Logs each run's rows, and returns whether a callback asked to stop."""
    by_run = []
    for output, place in _places(outputs):
        seeds = enumerate(output.config.run.seeds, place.start)
        if of_run := [{"seed": seed} | rows[index] for index, seed in seeds if index in rows]:
            by_run.append((output, of_run))
    progress = runner.progress
    is_evaluated = progress.evaluated_steps == progress.steps
    agents = runner.agents() if is_evaluated and runner.config.agent.chooses_goals else None
    with distributed.failing_together():
        display(list(rows.values()))
        for output, of_run in by_run:
            output.log(of_run)
        if agents is not None:
            outputs[0].draw_goals(agents, progress.steps)
        # Callbacks come after all logging, since one may raise.
        for output, of_run in by_run:
            output.call_back(of_run)
    return any(distributed.gather(any(output.wants_stop for output in outputs)))


def _places(outputs: Sequence[RunOutput]) -> Iterator[tuple[RunOutput, slice]]:
    """Each run with its slice of the `[seed]` axis."""
    ends = itertools.accumulate(output.config.run.num_seeds for output in outputs)
    places = itertools.starmap(slice, itertools.pairwise([0, *ends]))
    return zip(outputs, places, strict=True)


def _stop_message(runner: Runner) -> str:
    saved = f", and saved; go on with `{runner.folder.resume_command}`" if runner.folder else ""
    return f"Stopped at step {runner.progress.steps:,}{saved}"


def _headline(runner: Runner, title: str | None) -> str:
    config = runner.config
    layout = runner.trainer.layout
    # A sweep's title omits the environment's settings, which may differ between trials.
    details = {} if title else dict(config.env_settings)
    if backend := backend_of(runner.loop.env):
        details["backend"] = backend
    title = title or config.title
    if details:
        title += f" ({', '.join(f'{name}={value}' for name, value in details.items())})"
    place = layout.devices[0].device_kind
    if len(layout.devices) > 1:
        place = f"{len(layout.devices)} x {place}"
    if layout.data_parallel:
        place += " in data parallel"
    if distributed.are_several():
        place += f", {jax.process_count()} processes"
    start = f"from {runner.progress.steps:,} to " if runner.progress.steps else ""
    return (
        f"{title}: {start}{runner.total_steps:,} steps, {config.run.num_seeds} seed(s), "
        f"{config.run.num_envs} environment(s) each, on {place}"
    )
