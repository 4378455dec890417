"""Trains Stable-Baselines3's SAC or DDPG, and scores its deterministic policy."""

import numpy as np
import stable_baselines3
from common import read_job, seconds_for, write_result
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise

job = read_job()
env = make_vec_env(job["env"], seed=job["seed"])
settings = {
    "learning_rate": job["learning_rate"],
    "buffer_size": job["replay_size"],
    "learning_starts": job["warmup_steps"],
    "batch_size": job["batch_size"],
    "tau": job["tau"],
    "policy_kwargs": {"net_arch": job["hidden"]},
    "seed": job["seed"],
}
if job["algorithm"] == "ddpg":
    zeros = np.zeros(env.action_space.shape)
    settings["action_noise"] = NormalActionNoise(zeros, zeros + 0.1)
model = getattr(stable_baselines3, job["algorithm"].upper())("MlpPolicy", env, **settings)
seconds = seconds_for(lambda: model.learn(job["steps"]))
score, _ = evaluate_policy(model, make_vec_env(job["env"], seed=10_000), job["eval_episodes"])
write_result(["stable-baselines3", "torch"], eval_return=float(score), seconds=seconds)
