"""The commands that look at stored runs: `eval`, `plot`, `render` and `replay`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import jaxrl
from jaxrl.cli.options import folder_argument, set_option, show, unused_path
from jaxrl.core.errors import InputError

if TYPE_CHECKING:
    from jaxrl.core.protocols import Environment

_seed_option = click.option("--seed", type=int, metavar="S", help="Default: the run's first.")


def _playing_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--eval-seed", default="0", metavar="N", help="Other starts than training's."),
        set_option("env.gravity=12"),
        click.option("--env", metavar="ID", help="Another environment. Default: the run's."),
        click.option("--sample", is_flag=True, help="Draw actions as in training."),
        click.option("--best", is_flag=True, help="Take the best policy, not the last."),
    ):
        command = option(command)
    return command


@click.command("eval")
@folder_argument
@click.option("--episodes", metavar="N", help="Per seed. Default: the run's eval_episodes.")
@_playing_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def evaluate(
    folder: str, best: bool, env: str | None, settings: dict[str, str], as_json: bool, **how: Any
) -> None:
    """Score a run's policies on whole episodes."""
    from jaxrl.runs.storage.files import to_json

    run, other_env = _open(folder, best, env, settings)
    score = run.score(env=other_env, **how)
    if as_json:
        click.echo(to_json(score, indent=2))
        return
    actions = "sampled" if score["sample"] else "noise-free"
    which = "best" if best else "last"
    show(f"Return of the {which} policy, {actions}, over {score['episodes']} episodes:")
    columns = ("seeds", "eval_return", "eval_return_min", "eval_return_max")
    for seed, mean, low, high in zip(*(score[name] for name in columns), strict=True):
        show(f"  seed {seed}: {mean:.1f} ({low:.1f} to {high:.1f})")
    show(f"  mean: {score['mean_return']:.1f}, in {score['mean_length']:.0f} steps an episode")
    if "success_rate" in score:
        show(f"  success rate: {score['success_rate']:.2f}")


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("--metric", metavar="NAME", help="From metrics.jsonl. Default: the returns.")
@click.option("--x", default="steps", metavar="steps|seconds", help="The axis. Default: steps.")
@click.option("--out", metavar="FILE", help="A .png, .svg or .pdf. Default: a new curves.png.")
def plot(folders: tuple[str, ...], out: str | None, **how: Any) -> None:
    """Draw runs on one figure: the interquartile mean over seeds, with a 95% interval."""
    path = unused_path("curves", ".png") if out is None else out
    jaxrl.plot(folders, path, **how)
    show(f"Figure: {path}")


@click.command()
@folder_argument
@_seed_option
@_playing_options
@click.option("--out", metavar="FILE", help="Default: episode.gif or episode.html in DIR.")
def render(
    folder: str, best: bool, env: str | None, settings: dict[str, str], out: str | None, **how: Any
) -> None:
    """Record an episode: a GIF, or Brax's HTML viewer."""
    run, other_env = _open(folder, best, env, settings)
    recording = run.render(out, env=other_env, **how)
    if out is None:
        out = str(Path(folder, "episode" + recording.suffix))
        recording.save(out)
    show(f"Return {recording.episode_return:.1f} in {recording.steps:,} steps: {out}")


@click.command()
@folder_argument
@_seed_option
@click.option("--out", required=True, metavar="FILE", help="A new .npz file.")
def replay(folder: str, seed: int | None, out: str) -> None:
    """Save a run's replay, for `train --replay-from`."""
    show(f"Saved {jaxrl.load(folder).save_replay(out, seed=seed):,} transitions: {out}")


def _open(
    folder: str, best: bool, env_id: str | None, settings: dict[str, str]
) -> tuple["jaxrl.Run", "Environment | None"]:
    """The run, and the environment to play in if that is not the run's own."""
    from jaxrl.runs.config import split_settings

    for_agent, for_env, for_run = split_settings(settings)
    if others := [*for_agent, *for_run]:
        raise InputError(
            f"--set takes the environment's settings here, as env.NAME, not {others[0]}"
        )
    run = jaxrl.load(folder)
    run, own_id = run.best() if best else run, run.config["env"]
    if env_id not in (None, own_id):
        return run, jaxrl.make_env(env_id, **for_env)
    if not (for_env and own_id):
        return run, None
    return run, jaxrl.make_env(own_id, **split_settings(run.config)[1] | for_env)
