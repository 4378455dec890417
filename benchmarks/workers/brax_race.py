"""Trains with one of Brax's trainers on the spring backend, and logs deterministic scores."""

import importlib

from brax import envs
from common import EVAL_EPISODES, log_score, read_job

EVALUATIONS = 1000

job = read_job()
_, name, env, eval_every = map(job.pop, ("library", "algorithm", "env", "eval_every"))
importlib.import_module(f"brax.training.agents.{name}.train").train(
    environment=envs.get_environment(env.removeprefix("brax:"), backend="spring"),
    num_timesteps=eval_every * EVALUATIONS,
    num_evals=EVALUATIONS + 1,
    episode_length=1000,
    normalize_observations=True,
    deterministic_eval=True,
    num_eval_envs=EVAL_EPISODES,
    progress_fn=lambda _, metrics: log_score(metrics["eval/episode_reward"]),
    **job,
)
