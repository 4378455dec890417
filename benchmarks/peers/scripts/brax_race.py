"""Trains with one of Brax's trainers, and logs deterministic scores. Brax's tasks use spring."""

import functools
import importlib

from brax import envs
from common import EVAL_EPISODES, log_score, read_job

EVALUATIONS = 1000

job = read_job()
_, name, env, eval_every = map(job.pop, ("library", "algorithm", "env", "eval_every"))
family, task = env.split(":")
if family == "brax":
    environment = envs.get_environment(task, backend="spring")
else:
    playground = importlib.import_module("mujoco_playground")
    environment = playground.registry.load(task, config_overrides={"impl": "jax"})
    job["wrap_env_fn"] = playground.wrapper.wrap_for_brax_training
if "networks" in job:
    networks = importlib.import_module(f"brax.training.agents.{name}.networks")
    make = getattr(networks, f"make_{name}_networks")
    job["network_factory"] = functools.partial(make, **job.pop("networks"))
importlib.import_module(f"brax.training.agents.{name}.train").train(
    environment=environment,
    num_timesteps=eval_every * EVALUATIONS,
    num_evals=EVALUATIONS + 1,
    episode_length=1000,
    normalize_observations=True,
    deterministic_eval=True,
    num_eval_envs=EVAL_EPISODES,
    progress_fn=lambda _, metrics: log_score(metrics["eval/episode_reward"]),
    **job,
)
