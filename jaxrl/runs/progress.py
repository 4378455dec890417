"""A run's progress, which a checkpoint stores beside the arrays."""

import dataclasses
import math
import platform
from importlib import metadata
from typing import Any, Self

import jax
import numpy as np

from jaxrl.envs.host.normalizers import Statistics
from jaxrl.runs.config.settings import Config, RunSettings

_PACKAGES = ("jaxrl", "jax", "jaxlib", "flax", "optax", "brax", "mujoco", "orbax-checkpoint")
# A value of `stopped_by`. The others are the names of settings.
CALLBACK = "callback"


@dataclasses.dataclass
class Progress:
    """A run's counters and scores. Times add up over resumes, without the work that was lost.

    Attributes:
        steps: Environment steps per seed so far.
        logged_steps: The step of the last logged row.
        evaluated_steps: The step of the last evaluation.
        scores: The last evaluation's metrics, such as `eval_return`, per seed.
        best_eval_return: Each seed's highest evaluation return after step 0.
        best_steps: The step of each seed's best evaluation.
        divergences: For each diverged seed: the `seed`, its `steps` and the non-finite `quantity`.
        dropped_transitions: Transitions dropped up to the last logged row, over all seeds.
        compile_seconds: Time spent tracing and compiling.
        train_seconds: Time spent in the compiled chunks.
        seconds: Wall-clock time, without compilation.
        machine: The `device`, the device and process counts, and the package `versions` last used.
        backend: The Brax physics backend, if the environment has one.
        physics: Whether a kernel or XLA ran Brax's or Playground's physics last, and why.
        dense_layers: Whether the kernel or XLA ran the default networks' dense layers last.
        ranges: The domain randomisation ranges of the environment's parameters.
        eval_model: Whether a randomised run is evaluated `nominal` or `randomized`.
        reports_success: Whether the environment has ever reported success.
        env_statistics: Each seed's statistics of a Python environment's normalising wrappers.
        best_env_statistics: The wrappers' statistics at each seed's best evaluation.
        standardization: The `epsilon` and `clip` for a policy to apply the statistics, if it can.
        stopped_by: What stopped the run early, if anything.
    """

    scores: dict[str, list[float]]
    best_eval_return: list[float]
    best_steps: list[int]
    steps: int = 0
    logged_steps: int = 0
    evaluated_steps: int | None = None
    divergences: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    dropped_transitions: int = 0
    compile_seconds: float = 0.0
    train_seconds: float = 0.0
    seconds: float = 0.0
    machine: dict[str, Any] = dataclasses.field(default_factory=dict)
    backend: str | None = None
    physics: str | None = None
    dense_layers: str | None = None
    ranges: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    eval_model: str | None = None
    reports_success: bool = False
    env_statistics: list[Statistics] = dataclasses.field(default_factory=list)
    best_env_statistics: list[Statistics] = dataclasses.field(default_factory=list)
    standardization: dict[str, float | None] | None = None
    stopped_by: str | None = None

    @classmethod
    def at_start(cls, num_seeds: int) -> Self:
        """The progress before the first step."""
        unknown = [math.nan] * num_seeds
        return cls({"eval_return": list(unknown)}, unknown, [0] * num_seeds)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict` and JSON, which has null for NaN."""

        def with_nan(values: list[float | None]) -> list[float]:
            return [math.nan if value is None else value for value in values]

        progress = cls(**stored)
        progress.scores = {name: with_nan(values) for name, values in stored["scores"].items()}
        progress.best_eval_return = with_nan(stored["best_eval_return"])
        return progress

    @property
    def is_at_start(self) -> bool:
        """Whether nothing has been trained or evaluated."""
        return self.steps == 0 and self.evaluated_steps is None

    @property
    def diverged_seeds(self) -> list[int]:
        """The seeds that have diverged."""
        return sorted(divergence["seed"] for divergence in self.divergences)

    @property
    def steps_per_second(self) -> float:
        """Training throughput over all seeds, without compilation, evaluation or saving."""
        return len(self.best_steps) * self.steps / self.train_seconds if self.steps else math.nan

    def add_scores(self, scores: dict[str, list[float]], seeds: range, steps: int) -> np.ndarray:
        """Records an evaluation, and returns a `[seed]` mask of the seeds with a new best.

        Step 0 never counts, so that a run's best policy is a trained one.
        """
        self.scores = scores
        self.evaluated_steps = steps
        if steps == 0:
            return np.zeros(len(seeds), bool)
        returns = np.array(scores["eval_return"])
        best = np.array(self.best_eval_return)
        is_best: np.ndarray = (returns >= best) | np.isnan(best)
        kept_steps = {entry["seed"]: entry["kept_steps"] for entry in self.divergences}
        trained_steps = [min(kept_steps.get(seed, steps), steps) for seed in seeds]
        self.best_eval_return = np.where(is_best, returns, best).tolist()
        self.best_steps = np.where(is_best, trained_steps, self.best_steps).tolist()
        before = self.best_env_statistics or self.env_statistics
        self.best_env_statistics = [
            now if is_best[index] else before[index]
            for index, now in enumerate(self.env_statistics)
        ]
        return is_best

    def add_divergence(self, seed: int, steps_ago: int, quantity: str) -> dict[str, Any]:
        """Records that a seed is rolled back to the last logged row, and returns the entry."""
        when = {"steps": self.steps - steps_ago, "quantity": quantity}
        self.divergences.append({"seed": seed} | when | {"kept_steps": self.logged_steps})
        return self.divergences[-1]

    def has_reached_return(self, settings: RunSettings) -> bool:
        """Whether every seed that has not diverged has reached `stop_at_return`."""
        if settings.stop_at_return is None:
            return False
        pairs = zip(settings.seeds, self.best_eval_return, strict=True)
        return all(x >= settings.stop_at_return or seed in self.diverged_seeds for seed, x in pairs)

    def is_out_of_time(self, settings: RunSettings) -> bool:
        """Whether the run has used up `max_seconds`."""
        return settings.max_seconds is not None and self.seconds >= settings.max_seconds

    def is_over(self, settings: RunSettings) -> bool:
        """Whether the run has reached its steps, was stopped early, or diverged in all seeds."""
        has_no_seed = len(self.divergences) == settings.num_seeds
        return self.logged_steps >= settings.steps or self.stopped_by is not None or has_no_seed

    def is_finished(self, config: Config) -> bool:
        """Whether the run is over and has had its final evaluation."""
        return self.is_over(config.run) and self.evaluated_steps == self.steps

    def part(self, place: slice, seeds: range, as_seeds: range) -> Self:
        """The progress of `seeds[place]` alone, renumbered `as_seeds`. Times are unchanged."""
        renamed = dict(zip(seeds[place], as_seeds, strict=True))
        return dataclasses.replace(
            self,
            scores={name: values[place] for name, values in self.scores.items()},
            best_eval_return=self.best_eval_return[place],
            best_steps=self.best_steps[place],
            env_statistics=self.env_statistics[place],
            best_env_statistics=self.best_env_statistics[place],
            divergences=[
                entry | {"seed": renamed[entry["seed"]]}
                for entry in self.divergences
                if entry["seed"] in renamed
            ],
        )

    def summary(self, config: Config) -> dict[str, Any]:
        """The content of `summary.json`."""
        return {
            "algorithm": config.algorithm,
            "env": config.env_id,
            **({"backend": self.backend} if self.backend else {}),
            **({"physics": self.physics} if self.physics else {}),
            **({"dense_layers": self.dense_layers} if self.dense_layers else {}),
            **({"eval_model": self.eval_model} if self.eval_model else {}),
            "seeds": list(config.run.seeds),
            "steps": self.steps,
            "finished": self.is_finished(config),
            "stopped_by": self.stopped_by,
            **self.scores,
            "eval_episodes": config.run.eval_episodes,
            "best_eval_return": self.best_eval_return,
            "best_steps": self.best_steps,
            "diverged_seeds": self.diverged_seeds,
            "divergences": self.divergences,
            "dropped_transitions": self.dropped_transitions,
            "compile_seconds": self.compile_seconds,
            "train_seconds": self.train_seconds,
            "wall_seconds": self.seconds,
            "steps_per_second": self.steps_per_second,
            **self.machine,
        }


def this_machine(devices: int) -> dict[str, Any]:
    """The hardware and the package versions of a run on `devices` devices."""
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    counts = {"devices": devices, "processes": jax.process_count()}
    return {"device": jax.devices()[0].device_kind, **counts, "versions": versions}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
