"""Turns a grid and a random search into the settings of each trial."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.values import Range, read_value
from jaxrl.runs.config.choices import read_choices, types_in

_MAX_TRIALS = 10_000
_USUAL_SAMPLES = 16
# Enough to tell draws apart, and few enough to read and to type again.
_DIGITS = 3
_NOT_SWEPT = {
    "seed": "use num_seeds",
    "num_seeds": "set it once",
    "devices": "set it once",
    "env": "returns of different tasks cannot be ranked, so make a sweep for each",
    "algorithm": "make a sweep for each, and compare them with `jaxrl plot`",
}

Draw = Callable[[np.random.Generator], Any]


def trial_settings(
    grid: Mapping[str, Any],
    random: Mapping[str, Any],
    samples: Any,
    seed: int,
    kinds: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """Every point of the grid with each of the same `samples` draws.

    `kinds` maps settings to their type annotations, where known.
    """
    _check_names(grid, random)
    within = Range(1, _MAX_TRIALS, f"between 1 and {_MAX_TRIALS}")
    samples = read_value("samples", samples, int | None, within)
    if samples and not random:
        raise InputError("samples counts the draws of a random search; add --random, or drop it")
    values = {name: read_choices(name, given, kinds.get(name)) for name, given in grid.items()}
    draws = {name: _read_draw(name, given, kinds.get(name)) for name, given in random.items()}
    samples = samples or (_USUAL_SAMPLES if random else 1)
    if (count := samples * math.prod(map(len, values.values()))) > _MAX_TRIALS:
        raise InputError(f"that makes {count:,} trials; a sweep has at most {_MAX_TRIALS:,}")
    generator = np.random.default_rng(seed)
    drawn = [{name: draws[name](generator) for name in sorted(draws)} for _ in range(samples)]
    return [
        dict(zip(values, point, strict=True)) | {name: sample[name] for name in draws}
        for point in itertools.product(*values.values())
        for sample in drawn
    ]


def _check_names(grid: Mapping[str, Any], random: Mapping[str, Any]) -> None:
    if not (grid or random):
        raise InputError("name a setting to sweep, as with --grid learning_rate=1e-4,1e-3")
    for name in (*grid, *random):
        if name in _NOT_SWEPT:
            raise InputError(f"{name} cannot be swept; {_NOT_SWEPT[name]}")
        if name in grid and name in random:
            raise InputError(f"{name} is both in the grid and in the random search; choose one")


def _read_draw(name: str, given: Any, kind: Any) -> Draw:
    if hasattr(given, "rvs"):
        return lambda generator: given.rvs(random_state=generator)
    if not (isinstance(given, str) and ":" in given):
        choices = read_choices(name, given, kind)
        return lambda generator: choices[generator.integers(len(choices))]
    is_whole = int in types_in(kind)
    first, second, *scale = (part.strip() for part in given.split(":"))
    if scale not in ([], ["log"]):
        raise InputError(f"the range of {name} must be LOW:HIGH or LOW:HIGH:log, not {given!r}")
    low, high = (read_value(name, end, int if is_whole else float) for end in (first, second))
    if not low < high or (scale and low <= 0):
        raise InputError(f"the range of {name} needs {'0 < ' * bool(scale)}LOW < HIGH, not {given}")

    def draw(generator: np.random.Generator) -> Any:
        # Each integer covers the interval up to the next one.
        ends = np.array([low, high + is_whole], float)
        number = np.exp(generator.uniform(*np.log(ends))) if scale else generator.uniform(*ends)
        unit = min(number, high - low) if scale else high - low
        decimals = _DIGITS - 1 - math.floor(math.log10(unit))
        rounded = math.floor(number) if is_whole else round(float(number), decimals)
        return min(max(rounded, low), high)

    return draw
