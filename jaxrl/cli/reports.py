"""What the command prints when a run or a sweep has ended."""

import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxrl.cli.options import show

if TYPE_CHECKING:
    from jaxrl.studies.sweeps.result import Sweep


def report_run(summary: dict[str, Any], folder: Path) -> None:
    """Prints a run's summary, and fails if a seed has diverged."""
    from jaxrl.training.distributed import is_leader

    if is_leader():
        _show_run(summary, folder)
    if stopped := len(summary["divergences"]):
        raise click.ClickException(f"{stopped} of {len(summary['seeds'])} seed(s) diverged")


def report_sweep(sweep: "Sweep", folder: Path) -> None:
    """Prints a sweep's ranking. Fails if no trial has a score, or each has a diverged seed."""
    from jaxrl.studies.sweeps.record import BEST, PICTURE
    from jaxrl.training.distributed import is_leader

    if is_leader():
        show(*repr(sweep).splitlines())
        show(f"Sweep: {folder}", f"Plot: {folder / PICTURE}")
    if not sweep.has_winner:
        raise click.ClickException("no trial has a score: evaluations kept giving NaN or infinity")
    if is_leader():
        show(f"Best run: {folder / sweep.ranking[0]['runs'][0]}")
        show(f"Best config: {folder / BEST}")
    if all(entry["diverged_seeds"] for entry in sweep.ranking):
        raise click.ClickException("a seed diverged in every trial")


def _show_run(summary: dict[str, Any], folder: Path) -> None:
    from jaxrl.training.scores import DROPPED, describe_dropped

    if summary["stopped_by"]:
        show(f"Ended early by {summary['stopped_by']}.")
    model = f" on the {summary['eval_model']} model" if "eval_model" in summary else ""
    show(
        f"Deterministic return over {summary['eval_episodes']} episodes{model}, "
        f"at step {summary['steps']:,}:"
    )
    stopped = {entry["seed"]: entry for entry in summary["divergences"]}
    columns = (summary[name] for name in ("seeds", "eval_return", "best_eval_return", "best_steps"))
    for seed, last, best, best_steps in zip(*columns, strict=True):
        # The highest of several evaluations is biased up; `eval --best` scores that agent afresh.
        notes = [f"best at step {best_steps:,}"] if best > last else []
        notes += [f"diverged at step {stopped[seed]['steps']:,}"] if seed in stopped else []
        show(f"  seed {seed}: {last:.1f}" + (f" ({'; '.join(notes)})" if notes else ""))
    if len(summary["seeds"]) > 1:
        show(f"  mean: {statistics.fmean(summary['eval_return']):.1f}")
    for name in (name for name in summary if name.startswith("eval_return/")):
        show(f"  {name.partition('/')[2]}: {statistics.fmean(summary[name]):.1f}")
    if "eval_success_rate" in summary:
        show(f"  success rate: {statistics.fmean(summary['eval_success_rate']):.2f}")
    show(
        f"Compiled in {summary['compile_seconds']:.1f} s, trained in "
        f"{summary['train_seconds']:.1f} s at {summary['steps_per_second']:,.0f} steps/s."
    )
    if summary["dropped_transitions"]:
        show(f"Dropped {summary['dropped_transitions']:,} non-finite transitions.")
    if dropped := sum(summary.get(DROPPED, ())):
        show(f"{describe_dropped(dropped)}.")
    show(f"Run: {folder}", f"Learning curve: {folder / 'curve.png'}")
