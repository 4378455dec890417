"""Brax's own trainers in this process, with its notebook's settings, for a race on one card."""

import contextlib
import importlib
import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.kept_runs import FIRST_SEED
from benchmarks.speed.races import BRAX_ANT, BRAX_HOPPER

# About as many evaluations as under jaxrl's presets.
SETTINGS = {
    "brax:ant": BRAX_ANT | {"eval_every": 2_621_440},
    "brax:hopper": BRAX_HOPPER | {"eval_every": 102_400},
}
SMALL = {
    "ppo": {"num_minibatches": 1},
    "sac": {"grad_updates_per_step": 1, "min_replay_size": 8, "max_replay_size": 64},
}
EVALUATIONS = 100


class EnoughError(Exception):
    """Ends a run from its callback."""


def put_replicated(tree, devices):
    """`jax.device_put_replicated`, which the trainers call and JAX 0.10 has dropped."""
    sharding = NamedSharding(Mesh(np.array(devices), ("device",)), PartitionSpec("device"))
    stacked = jax.tree.map(lambda leaf: jax.numpy.stack([leaf] * len(devices)), tree)
    return jax.device_put(stacked, sharding)


def learn(task, most_steps, goal, most_seconds, *, small):
    """The trainer's name, and a row like jaxrl's of its last evaluation.

    A trainer compiles again in its second epoch, so the clock starts after that. The steps until
    then are charged at the speed of the later ones.
    """
    settings = dict(SETTINGS[task])
    name = settings.pop("algorithm")
    if small:
        settings |= {"num_envs": 4, "batch_size": 4, "eval_every": 20} | SMALL[name]
        most_steps = 40
    eval_every = settings.pop("eval_every")
    marks = []
    rows = []

    def note(steps, metrics):
        if steps:
            marks.append((int(steps), time.perf_counter()))
        if len(marks) < 3:
            return
        (first_steps, began), (steps, now) = marks[1], marks[-1]
        speed = (steps - first_steps) / (now - began)
        score = float(metrics["eval/episode_reward"])
        rows.append(
            {
                "steps": steps,
                "eval_return": score,
                "seconds": steps / speed,
                "steps_per_second": speed,
            }
        )
        if score >= goal or steps / speed > most_seconds or steps >= (most_steps or np.inf):
            raise EnoughError

    jax.device_put_replicated = put_replicated
    envs = importlib.import_module("brax.envs")
    with contextlib.suppress(EnoughError):
        importlib.import_module(f"brax.training.agents.{name}.train").train(
            environment=envs.get_environment(task.removeprefix("brax:"), backend="spring"),
            num_timesteps=eval_every * EVALUATIONS,
            num_evals=EVALUATIONS + 1,
            episode_length=5 if small else 1000,
            normalize_observations=True,
            deterministic_eval=True,
            num_eval_envs=32,
            max_devices_per_host=1,
            seed=FIRST_SEED,
            progress_fn=note,
            **settings,
        )
    return f"Brax's {name.upper()}", rows[-1]
