"""Trains Stable-Baselines3 or SBX, and logs deterministic scores. Evaluation is off the clock."""

import importlib
import time

from common import EVAL_EPISODES, log_score, read_job
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


class Scores(BaseCallback):
    paused = 0.0

    def _on_step(self):
        if self.num_timesteps % eval_every == 0:
            began = time.perf_counter()
            judge = make_vec_env(env_id, EVAL_EPISODES, seed=10_000 + job["seed"])
            score, _ = evaluate_policy(self.model, judge, EVAL_EPISODES)
            self.paused += time.perf_counter() - began
            log_score(score, self.paused)
        return True


job = read_job()
library = importlib.import_module("sbx" if job.pop("library") == "sbx" else "stable_baselines3")
algorithm, env_id, steps, eval_every = map(job.pop, ("algorithm", "env", "steps", "eval_every"))
env = make_vec_env(env_id, job.pop("num_envs", 1), seed=job["seed"])
for name, start in job.pop("decaying", {}).items():
    job[name] = lambda remaining, start=start: start * remaining
getattr(library, algorithm)("MlpPolicy", env, **job).learn(steps, callback=Scores())
