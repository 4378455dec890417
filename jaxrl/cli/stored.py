"""The commands that look at stored runs: `eval`, `plot`, `render` and `replay`."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import jaxrl
from jaxrl.cli.options import (
    best_option,
    folder_argument,
    parse_assignment,
    seed_option,
    set_option,
    show,
    unused_path,
)
from jaxrl.core.errors import InputError
from jaxrl.core.values import read_path


def _playing_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--eval-seed",
            metavar="N",
            help="Seed of the episodes, for other initial states. Default: 0, or 1 with --best.",
        ),
        set_option("env.gravity=12"),
        click.option(
            "--agents", metavar="NAME,...", help="Agents that the --against run controls."
        ),
        click.option(
            "--against", metavar="DIR", help="Another run, whose policies control the --agents."
        ),
        click.option("--env", metavar="ID", help="Environment to play in. Default: the run's."),
        click.option(
            "--explore", is_flag=True, help="Sample actions with exploration, as in training."
        ),
        click.option(
            "--randomized/--nominal",
            default=None,
            help="Play with or without domain randomisation. Default: as the run was evaluated.",
        ),
        best_option,
    ):
        command = option(command)
    return command


@click.command("eval")
@folder_argument
@click.option(
    "--episodes", metavar="N", help="Episodes per seed. Default: the run's eval_episodes."
)
@_playing_options
@click.option(
    "--grid",
    multiple=True,
    metavar="env.NAME=V1,V2",
    help="Evaluate on each of these values, such as env.body_mass=0.5,1,2. Repeatable.",
)
@click.option(
    "--out", metavar="FILE", help="Output picture of a --grid. Default: a new grid.png in DIR."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def evaluate(
    folder: str,
    episodes: Any,
    grid: tuple[str, ...],
    out: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Evaluate a run's policies on whole episodes."""
    from jaxrl._platform.files import to_json
    from jaxrl.training.scores import DROPPED, describe_dropped

    if grid:
        picture = out or unused_path(str(read_path(folder) / "grid"), ".png")
        _evaluate_grid(folder, grid, episodes, picture, as_json, options)
        return
    if out is not None:
        raise InputError("--out names the picture of a --grid, and none is given")
    run, how = _open(folder, **options)
    score = run.score(episodes=episodes, **how)
    if as_json:
        click.echo(to_json(score, indent=2))
        return
    actions = "exploring" if score["explore"] else "deterministic"
    which = "best" if score["best"] else "last"
    physics = f" on the {score['backend']} backend" if "backend" in score else ""
    if "eval_model" in score:
        physics += f", with the {score['eval_model']} model"
    show(f"Return of the {which} policy, {actions}, over {score['episodes']} episodes{physics}:")
    columns = ("seeds", "eval_return", "eval_return_min", "eval_return_max")
    for seed, mean, low, high in zip(*(score[name] for name in columns), strict=True):
        show(f"  seed {seed}: {mean:.1f} ({low:.1f} to {high:.1f})")
    show(f"  mean: {score['mean_return']:.1f}, in {score['mean_length']:.0f} steps per episode")
    for agent in run.agent_state.spec.agents:
        show(f"  {agent}: {statistics.fmean(score[f'eval_return/{agent}']):.1f}")
    if "success_rate" in score:
        show(f"  success rate: {score['success_rate']:.2f}")
    for name in (name for name in score if name.startswith("eval_sum/")):
        show(f"  {name.partition('/')[2]}, summed: {statistics.fmean(score[name]):.4g}")
    if dropped := sum(score.get(DROPPED, ())):
        show(f"{describe_dropped(dropped)}.")


def _evaluate_grid(
    folder: str,
    texts: tuple[str, ...],
    episodes: Any,
    picture: str | Path,
    as_json: bool,
    options: dict[str, Any],
) -> None:
    from jaxrl._platform.files import to_json
    from jaxrl.analysis.plots.drawing import check_picture

    check_picture(picture)
    if options["env"] is not None:
        raise InputError("--grid shifts the run's own environment, so it takes no --env")
    grid: dict[str, Any] = {}
    assignments = [parse_assignment(text, "--grid", "env.mass=0.5,1,2") for text in texts]
    for name, values in assignments + [(name, [x]) for name, x in options["settings"].items()]:
        if grid.setdefault(name, values) is not values:
            raise InputError(f"{name} is named twice; give all its values in one --grid")
    options["settings"] = {}
    run, how = _open(folder, **options)
    scores = run.evaluate_grid(grid, episodes, **how)
    if as_json:
        click.echo(to_json({"title": scores.title, "rows": scores.rows}, indent=2))
    else:
        show(*repr(scores).splitlines(), f"Figure: {picture}")
    scores.plot(picture)


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option(
    "--metric", metavar="NAME", help="Metric to plot, from metrics.jsonl. Default: the returns."
)
@click.option("--x", default="steps", metavar="steps|seconds", help="The x axis. Default: steps.")
@click.option(
    "--out", metavar="FILE", help="Output .png, .svg or .pdf file. Default: a new curves.png."
)
def plot(folders: tuple[str, ...], out: str | None, **how: Any) -> None:
    """Plot learning curves: the interquartile mean over seeds, with a 95% confidence interval."""
    path = unused_path("curves", ".png") if out is None else out
    jaxrl.plot(folders, path, **how)
    show(f"Figure: {path}")


@click.command()
@folder_argument
@seed_option
@_playing_options
@click.option(
    "--out",
    metavar="FILE",
    help="Output .mp4, .gif or .html file. Default: episode.gif or episode.html in DIR.",
)
def render(folder: str, seed: int | None, out: str | None, **options: Any) -> None:
    """Record an episode: an MP4, a GIF, or Brax's HTML viewer."""
    run, how = _open(folder, **options)
    recording = run.render(out, seed=seed, **how)
    if out is None:
        out = str(Path(folder, "episode" + recording.suffix))
        recording.save(out)
    show(f"Return {recording.episode_return:.1f} in {recording.steps:,} steps: {out}")


@click.command()
@folder_argument
@seed_option
@click.option(
    "--out", required=True, metavar="FILE", help="Output .npz file, which must not exist yet."
)
def replay(folder: str, seed: int | None, out: str) -> None:
    """Save a run's replay buffer, for `train --replay-from`."""
    show(f"Saved {jaxrl.load(folder).save_replay(out, seed=seed):,} transitions: {out}")


def _open(
    folder: str,
    best: bool,
    env: str | None,
    settings: dict[str, str],
    against: str | None,
    agents: str | None,
    **how: Any,
) -> tuple["jaxrl.Run", dict[str, Any]]:
    """The run, and the arguments for playing it."""
    from jaxrl.envs.families import full_id
    from jaxrl.envs.param_settings import is_randomization
    from jaxrl.envs.registry import remake_env
    from jaxrl.envs.user_code import make_importable
    from jaxrl.runs.config.settings import read_env_settings, split_settings

    for_agent, for_env, for_run = split_settings(settings)
    if others := [*for_agent, *for_run]:
        raise InputError(
            f"--set takes the environment's settings here, as env.NAME, not {others[0]}"
        )
    if (against is None) != (agents is None):
        raise InputError("--against DIR and --agents NAME,... go together: give both or neither")

    def load(path: str) -> "jaxrl.Run":
        return jaxrl.load(path).best() if best else jaxrl.load(path)

    run = load(folder)
    if against is not None and agents is not None:
        run = run.against(load(against), agents)
    for_env = read_env_settings(for_env)
    own_id = run.config["env"]
    if env is not None and (own_id is None or full_id(env) != full_id(own_id)):
        make_importable([env], run.config["import_path"])
        how["env"] = remake_env(env, for_env, inherited=split_settings(run.config)[1])
    elif for_env and own_id:
        how["env"] = run.make_env(**for_env)
        if how["randomized"] is None and not any(map(is_randomization, for_env)):
            how["randomized"] = run.config["eval_randomized"]
    return run, how
