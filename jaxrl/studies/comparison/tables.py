"""The tables and notes of a comparison, with their numbers rounded."""

import math
from collections.abc import Callable
from typing import Any

from jaxrl.studies.comparison.estimates import Estimates
from jaxrl.studies.comparison.formats import Table
from jaxrl.studies.comparison.normalize import SOURCES

_AGGREGATES = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}


def tables(comparison: Estimates) -> list[Table]:
    """The comparison's tables, without the empty ones."""
    if not comparison.rows:
        return []
    found = [_returns(comparison), _budgets(comparison)]
    if comparison.aggregates:
        found.append(_aggregates(comparison))
    if comparison.improvement:
        found.append(_improvement(comparison))
    return found


def notes(comparison: Estimates) -> list[str]:
    """How the scores were normalised, and all that was left out or went wrong."""
    found = []
    shared = comparison.shared_tasks
    for source, meaning in SOURCES.items():
        if tasks := [task for task in shared if comparison.scales[task].source == source]:
            where = "On each task" if tasks == shared else f"On {', '.join(tasks)}"
            found.append(f"{where}, {meaning}.")
    if partial := [task for task in comparison.tasks if task not in shared]:
        found.append(f"Not in the aggregates, as an algorithm lacks them: {', '.join(partial)}.")
    for row in comparison.rows:
        where = f"{row['algorithm']} on {row['task']}"
        if row["diverged"]:
            found.append(f"{row['diverged']} seed(s) of {where} diverged, and count as they were.")
        if dropped := row["dropped_episodes"]:
            found.append(f"{dropped:,} evaluation episode(s) of {where} gave infinity or NaN.")
        if row["out_of_time"]:
            found.append(f"{row['out_of_time']} seed(s) of {where} ran out of time.")
        if math.isnan(row["iqm"]):
            found.append(f"A seed of {where} has no return, and counts as the worst in aggregates.")
    return found + [f"Left out {each['run']}: {each['reason']}" for each in comparison.missing]


def _by_task(comparison: Estimates, cell: Callable[[dict[str, Any]], str]) -> list[list[str]]:
    cells = {(row["task"], row["algorithm"]): cell(row) for row in comparison.rows}
    names = comparison.algorithms
    rows = [[task, *(cells.get((task, name), "") for name in names)] for task in comparison.tasks]
    return [["Task", *names], *rows]


def _returns(comparison: Estimates) -> Table:
    def decimals(task: str) -> int:
        sizes = (abs(row["iqm"]) for row in comparison.rows if row["task"] == task)
        largest = max(filter(math.isfinite, sizes), default=0)
        return 0 if largest >= 100 else 1 if largest >= 10 else 3

    def cell(row: dict[str, Any]) -> str:
        return _with_interval([row["iqm"], row["low"], row["high"]], decimals(row["task"]))

    rows = _by_task(comparison, cell)
    given = {task: x.high for task, x in comparison.scales.items() if x.source == "reference"}
    if given:
        rows[0].append("Reference")
        for row in rows[1:]:
            row.append(f"{given[row[0]]:,g}" if row[0] in given else "")
    return Table("Final return: interquartile mean over seeds, with a 95% interval", rows)


def _budgets(comparison: Estimates) -> Table:
    def cell(row: dict[str, Any]) -> str:
        seconds = row["seconds"] + row["compile_seconds"]
        repeat = f" (repeat {row['action_repeat']})" if row["action_repeat"] > 1 else ""
        return f"{row['seeds']} × {_abbreviated(row['steps'])}{repeat}, {seconds:,.0f} s"

    return Table("Seeds × steps, and seconds a run with compilation", _by_task(comparison, cell))


def _aggregates(comparison: Estimates) -> Table:
    rows = [
        [name, *(_with_interval(estimates[key], 2) for key in _AGGREGATES)]
        for name, estimates in comparison.aggregates.items()
    ]
    count = len(comparison.shared_tasks)
    title = f"Normalised score over {count} task(s), with 95% stratified bootstrap intervals"
    return Table(title, [["Algorithm", *_AGGREGATES.values()], *rows])


def _improvement(comparison: Estimates) -> Table:
    names = comparison.algorithms
    rows = [
        [name, *(_with_interval(over[other], 2) if other in over else "" for other in names)]
        for name, over in comparison.improvement.items()
    ]
    return Table("Probability that the row improves on the column", [["Algorithm", *names], *rows])


def _with_interval(estimate: list[float], decimals: int) -> str:
    middle, low, high = (f"{x:z,.{decimals}f}" for x in estimate)
    return middle if math.isnan(estimate[1]) else f"{middle} ({low} to {high})"


def _abbreviated(steps: float) -> str:
    size, suffix = (10**6, "M") if steps >= 999_500 else (1000, "k") if steps >= 1000 else (1, "")
    return f"{float(f'{steps / size:.3g}'):g}{suffix}"
