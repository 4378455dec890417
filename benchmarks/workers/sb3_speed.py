"""Times Stable-Baselines3 or SBX, which share an interface."""

import importlib

from common import read_job, seconds_for, write_result
from stable_baselines3.common.env_util import make_vec_env

job = read_job()
is_sbx = job["library"] == "sbx"
library = importlib.import_module("sbx" if is_sbx else "stable_baselines3")
env = make_vec_env(job["env"], job["num_envs"])
shared = {
    "batch_size": job["batch_size"],
    "policy_kwargs": {"net_arch": job["hidden"]},
    "seed": job["seed"],
}
if job["algorithm"] == "td3":
    first_steps = job["warmup_steps"] + 10
    settings = {"buffer_size": job["replay_size"], "learning_starts": job["warmup_steps"]}
    model = library.TD3("MlpPolicy", env, train_freq=1, gradient_steps=1, **settings, **shared)
else:
    first_steps = 2 * job["num_envs"] * job["update_every"]
    model = library.PPO(
        "MlpPolicy", env, n_steps=job["update_every"], n_epochs=job["epochs"], **shared
    )

# The first call holds the warm-up and, for SBX, every compilation.
first_seconds = seconds_for(lambda: model.learn(first_steps))
seconds = seconds_for(lambda: model.learn(job["steps"], reset_num_timesteps=False))
write_result(
    ["sbx-rl", "jax"] if is_sbx else ["stable-baselines3", "torch"],
    speed=(model.num_timesteps - first_steps) / seconds,
    compile_seconds=first_seconds if is_sbx else 0.0,
    device=importlib.import_module("jax").devices()[0].device_kind if is_sbx else str(model.device),
)
