"""Trains Stable-Baselines3's DDPG with HER, and evaluates its deterministic policy."""

import gymnasium
import gymnasium_robotics  # noqa: F401 - It registers the tasks.
import numpy as np
from common import read_job, write_result
from stable_baselines3 import DDPG, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

job = read_job()
env_id = job["env"].removeprefix("gym:")
env = VecNormalize(make_vec_env(env_id, seed=job["seed"]), norm_reward=False, clip_obs=5)
zeros = np.zeros(env.action_space.shape)
model = DDPG(
    "MultiInputPolicy",
    env,
    learning_rate=job["learning_rate"],
    buffer_size=job["replay_size"],
    learning_starts=job["warmup_steps"],
    batch_size=job["batch_size"],
    # SB3 updates its target networks on every gradient step.
    tau=1 - (1 - job["tau"]) ** (1 / job["target_delay"]),
    gamma=job["gamma"],
    train_freq=job["update_every"],
    gradient_steps=job["updates_per_step"],
    action_noise=NormalActionNoise(zeros, zeros + job["noise_scale"]),
    replay_buffer_class=HerReplayBuffer,
    replay_buffer_kwargs={"n_sampled_goal": job["her_ratio"]},
    policy_kwargs={"net_arch": job["hidden"]},
    seed=job["seed"],
).learn(job["steps"])


def succeeds(single, seed):
    (obs, info), is_over = single.reset(seed=seed), False
    while not is_over:
        action, _ = model.predict(env.normalize_obs(obs), deterministic=True)
        obs, _, terminated, truncated, info = single.step(action)
        is_over = terminated or truncated
    return info["is_success"]


single = gymnasium.make(env_id)
rate = np.mean([succeeds(single, 10_000 + episode) for episode in range(job["eval_episodes"])])
write_result(["stable-baselines3", "torch"], success_rate=float(rate))
