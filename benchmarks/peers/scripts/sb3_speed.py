"""Times Stable-Baselines3 or SBX, which share an interface."""

import importlib

from common import read_job, seconds_for, write_result
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack


def atari(game, count):
    import ale_py  # noqa: F401 - It registers the games.

    return VecFrameStack(make_atari_env(f"{game.title()}NoFrameskip-v4", count), 4)


def papers_cnn():
    """SB3's own has twice the channels in its last convolution."""
    from stable_baselines3.common.torch_layers import NatureCNN
    from torch import nn

    class PapersCNN(NatureCNN):
        def __init__(self, space):
            super().__init__(space)
            self.cnn[4], self.linear[0] = nn.Conv2d(64, 32, 3), nn.Linear(32 * 7 * 7, 512)

    return PapersCNN


job = read_job()
is_sbx = job["library"] == "sbx"
library = importlib.import_module("sbx" if is_sbx else "stable_baselines3")
family, _, name = job["env"].rpartition(":")
env = (atari if family == "atari" else make_vec_env)(name, job["num_envs"])
shared = {
    "batch_size": job["batch_size"],
    "policy_kwargs": {"net_arch": job["hidden"]},
    "seed": job["seed"],
}
policy = "CnnPolicy" if family == "atari" else "MlpPolicy"
if family == "atari":
    shared["policy_kwargs"]["features_extractor_class"] = papers_cnn()
if job["algorithm"] == "td3":
    first_steps = job["warmup_steps"] + 10
    settings = {"buffer_size": job["replay_size"], "learning_starts": job["warmup_steps"]}
    model = library.TD3(policy, env, train_freq=1, gradient_steps=1, **settings, **shared)
else:
    first_steps = 2 * job["num_envs"] * job["update_every"]
    kind = library.PPO
    if "recurrent" in job:
        kind = importlib.import_module("sb3_contrib").RecurrentPPO
        policy = "MlpLstmPolicy"
        shared["policy_kwargs"]["lstm_hidden_size"] = job["recurrent_size"]
    model = kind(policy, env, n_steps=job["update_every"], n_epochs=job["epochs"], **shared)

# The first call holds the warm-up and, for SBX, every compilation.
first_seconds = seconds_for(lambda: model.learn(first_steps))
seconds = seconds_for(lambda: model.learn(job["steps"], reset_num_timesteps=False))
write_result(
    ["sbx-rl", "jax"] if is_sbx else ["stable-baselines3", "torch"],
    speed=(model.num_timesteps - first_steps) / seconds,
    compile_seconds=first_seconds if is_sbx else 0.0,
    device=importlib.import_module("jax").devices()[0].device_kind if is_sbx else str(model.device),
)
