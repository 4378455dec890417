"""`jaxrl train` and `jaxrl resume`."""

import re
import secrets
import statistics
import time
from pathlib import Path
from typing import Any

import click

from jaxrl.cli.options import folder_argument, given, set_option, show


@click.command()
@click.argument("algorithm", metavar="ALGO", required=False)
@click.option("--env", metavar="ID", help="Such as Pendulum-v1, brax:hopper or gym:Hopper-v5.")
@click.option("--steps", metavar="N", help="Environment steps per seed, such as 20000 or 1M.")
@click.option("--seed", metavar="S", help="The first seed. Default: 0.")
@click.option("--num-seeds", metavar="K", help="Seeds to train side by side. Default: 1.")
@click.option("--num-envs", metavar="N", help="Copies of the environment per seed.")
@click.option("--config", metavar="FILE", help="Settings in TOML, YAML or JSON, or a run's folder.")
@set_option("gamma=0.98, hidden=64,64 or env.backend=spring")
@click.option("--init-from", metavar="DIR", help="Start from this run's networks and normalisers.")
@click.option("--replay-from", metavar="FILE", help="Fill the replay from an .npz file.")
@click.option("--out", metavar="DIR", help="The run's folder. Default: a new one in runs/.")
def train(
    algorithm: str | None,
    env: str | None,
    config: str | None,
    settings: dict[str, str],
    out: str | None,
    **flags: str | None,
) -> None:
    """Train ALGO (ddpg, dqn, ppo, sac or td3), starting from the task's tuned preset.

    ALGO and --env may come from the config, as `algorithm` and `env`.
    """
    from jaxrl.runs.start import configure, start
    from jaxrl.runs.storage.folder import RunFolder

    if out is not None:
        RunFolder(out).check_free()
    resolved, built_env = configure(algorithm, env, config, settings | given(flags))
    # Runs that a script launches together differ in the last part only.
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    name = f"{resolved.algorithm}-{resolved.env_id}-{stamp}"
    default = Path("runs", re.sub(r"[^\w.-]+", "-", name))
    folder = RunFolder(default if out is None else out)
    _report(start(resolved, built_env, folder, progress=True).summary, folder.given)


@click.command()
@folder_argument
@click.option("--steps", metavar="TOTAL", help="A new total, to extend the run.")
@set_option("learning_rate=1e-4 or eval_every=50k")
def resume(folder: str, settings: dict[str, str], **flags: str | None) -> None:
    """Continue a run that was stopped or killed, or extend a finished one."""
    from jaxrl.runs.resume import resume_with
    from jaxrl.runs.storage.folder import RunFolder

    _report(resume_with(RunFolder(folder), settings | given(flags)).summary, Path(folder))


def _report(summary: dict[str, Any], folder: Path) -> None:
    show(
        f"Noise-free return over {summary['eval_episodes']} episodes, at step {summary['steps']:,}:"
    )
    stopped = {entry["seed"]: entry for entry in summary["divergences"]}
    columns = (summary[name] for name in ("seeds", "eval_return", "best_eval_return", "best_steps"))
    for seed, last, best, best_steps in zip(*columns, strict=True):
        notes = [f"best: {best:.1f} at step {best_steps:,}"] if best > last else []
        notes += [f"diverged at step {stopped[seed]['steps']:,}"] if seed in stopped else []
        show(f"  seed {seed}: {last:.1f}" + (f" ({'; '.join(notes)})" if notes else ""))
    if len(summary["seeds"]) > 1:
        show(f"  mean: {statistics.fmean(summary['eval_return']):.1f}")
    if "eval_success_rate" in summary:
        show(f"  success rate: {statistics.fmean(summary['eval_success_rate']):.2f}")
    show(
        f"Compiled in {summary['compile_seconds']:.1f} s, trained in "
        f"{summary['train_seconds']:.1f} s at {summary['steps_per_second']:,.0f} steps/s."
    )
    if summary["dropped_transitions"]:
        show(f"Dropped {summary['dropped_transitions']:,} non-finite transitions.")
    show(f"Run: {folder}", f"Learning curve: {folder / 'curve.png'}")
    if stopped:
        raise click.ClickException(f"{len(stopped)} of {len(summary['seeds'])} seed(s) diverged")
