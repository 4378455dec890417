"""The tasks of the race to a score, and each library's settings for them.

SB3's and SBX's are from RL Baselines3 Zoo, and Brax's from its training notebook or from
Playground's configs. Rejax's are from its repository, with the hopper's on all of Brax's tasks.
"""

from typing import NamedTuple


class Race(NamedTuple):
    env: str
    score: float
    algorithm: str
    eval_every: int
    # name: (library, settings)
    peers: dict
    # On a long task, only the peer that does best on the first seed runs the others.
    is_long: bool = False


ZOO_PENDULUM = {"algorithm": "SAC", "steps": 20_000, "eval_every": 250, "learning_rate": 1e-3}
ZOO_CARTPOLE = {
    "algorithm": "PPO",
    "steps": 100_000,
    "eval_every": 2048,
    "num_envs": 8,
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "decaying": {"learning_rate": 1e-3, "clip_range": 0.2},
}
REJAX_PENDULUM = {
    "total_timesteps": 10_000,
    "eval_freq": 250,
    "buffer_size": 10_000,
    "normalize_observations": True,
}
REJAX_SAC = REJAX_PENDULUM | {
    "algorithm": "SAC",
    "agent_kwargs": {"activation": "swish"},
    "fill_buffer": 256,
    "batch_size": 256,
    "learning_rate": 0.01,
    "polyak": 0.98,
}
REJAX_TD3 = REJAX_PENDULUM | {
    "algorithm": "TD3",
    "actor_kwargs": {"activation": "swish"},
    "critic_kwargs": {"activation": "swish"},
    "fill_buffer": 1000,
    "batch_size": 100,
    "learning_rate": 1e-3,
    "polyak": 0.95,
    "max_grad_norm": 100,
    "exploration_noise": 0.3,
}
REJAX_PPO = {
    "algorithm": "PPO",
    "agent_kwargs": {"activation": "tanh"},
    "gae_lambda": 0.95,
    "clip_eps": 0.2,
    "ent_coef": 0.01,
    "vf_coef": 0.5,
}
REJAX_CARTPOLE = REJAX_PPO | {
    "total_timesteps": 100_000,
    "eval_freq": 2000,
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 7.5e-4,
    "max_grad_norm": 0.5,
}
# It has no decay, so more steps than its own 1M only give it more of a chance.
REJAX_BREAKOUT = REJAX_PPO | {
    "total_timesteps": 10_000_000,
    "eval_freq": 65_536,
    "num_envs": 32,
    "num_steps": 32,
    "num_epochs": 4,
    "num_minibatches": 4,
    "learning_rate": 2.567e-4,
    "max_grad_norm": 1,
    "gamma": 0.995,
}
REJAX_HOPPER = REJAX_BREAKOUT | {
    "env_params": {"backend": "spring"},
    "num_epochs": 9,
    "num_minibatches": 2,
    "normalize_observations": True,
}
BRAX_PENDULUM = {
    "algorithm": "ppo",
    "eval_every": 163_840,
    "num_envs": 2048,
    "batch_size": 1024,
    "num_minibatches": 32,
    "unroll_length": 5,
    "num_updates_per_batch": 4,
    "reward_scaling": 10,
    "discounting": 0.97,
    "learning_rate": 3e-4,
    "entropy_cost": 1e-2,
}
BRAX_ANT = BRAX_PENDULUM | {"eval_every": 327_680, "num_envs": 4096, "batch_size": 2048}
PLAYGROUND_PPO = BRAX_PENDULUM | {
    "eval_every": 983_040,
    "unroll_length": 30,
    "num_updates_per_batch": 16,
    "discounting": 0.995,
    "learning_rate": 1e-3,
}
PLAYGROUND_SAC = {
    "algorithm": "sac",
    "eval_every": 65_536,
    "num_envs": 128,
    "batch_size": 512,
    "grad_updates_per_step": 8,
    "max_replay_size": 4_194_304,
    "min_replay_size": 8192,
    "discounting": 0.99,
    "learning_rate": 1e-3,
    "networks": {"q_network_layer_norm": True},
}
BRAX_HOPPER = {
    "algorithm": "sac",
    "eval_every": 4096,
    "num_envs": 128,
    "batch_size": 512,
    "grad_updates_per_step": 64,
    "max_replay_size": 1_048_576,
    "min_replay_size": 8192,
    "reward_scaling": 30,
    "discounting": 0.997,
    "learning_rate": 6e-4,
}
# Not the notebook's, whose rollouts leave two cores a handful of iterations in five minutes.
BRAX_FOR_A_CPU = {
    "algorithm": "ppo",
    "eval_every": 81_920,
    "num_envs": 128,
    "batch_size": 16,
    "num_minibatches": 8,
    "unroll_length": 32,
    "num_updates_per_batch": 4,
    "discounting": 0.99,
    "learning_rate": 1e-3,
    "entropy_cost": 1e-3,
}

RACES = {
    "Pendulum": Race(
        "Pendulum-v1",
        -200,
        "td3",
        500,
        {
            "SB3 SAC": ("sb3", ZOO_PENDULUM),
            "SBX SAC": ("sbx", ZOO_PENDULUM),
            "Rejax SAC": ("rejax", REJAX_SAC),
            "Rejax TD3": ("rejax", REJAX_TD3),
        },
    ),
    "CartPole": Race(
        "CartPole-v1",
        475,
        "ppo",
        4096,
        {
            "SB3 PPO": ("sb3", ZOO_CARTPOLE),
            "SBX PPO": ("sbx", ZOO_CARTPOLE),
            "Rejax PPO": ("rejax", REJAX_CARTPOLE),
        },
    ),
    "Breakout": Race(
        "gymnax:Breakout-MinAtar", 20, "ppo", 65_536, {"Rejax PPO": ("rejax", REJAX_BREAKOUT)}
    ),
    "inverted_pendulum": Race(
        "brax:inverted_pendulum",
        950,
        "ppo",
        32_768,
        {
            "Brax PPO": ("brax", BRAX_PENDULUM),
            "Brax PPO, for a CPU": ("brax", BRAX_FOR_A_CPU),
            # It has no settings for this task.
            "Rejax PPO": ("rejax", REJAX_HOPPER),
        },
        is_long=True,
    ),
    "hopper": Race(
        "brax:hopper",
        1500,
        "ppo",
        65_536,
        {
            "Brax SAC": ("brax", BRAX_HOPPER),
            "Brax PPO, for a CPU": ("brax", BRAX_FOR_A_CPU),
            "Rejax PPO": ("rejax", REJAX_HOPPER),
        },
        is_long=True,
    ),
    "ant": Race(
        "brax:ant",
        5000,
        "ppo",
        81_920,
        {
            "Brax PPO": ("brax", BRAX_ANT),
            "Brax PPO, for a CPU": ("brax", BRAX_FOR_A_CPU | {"discounting": 0.97}),
            "Rejax PPO": ("rejax", REJAX_HOPPER | {"gamma": 0.97}),
        },
        is_long=True,
    ),
    # Rejax has no adapter for Playground.
    "CheetahRun": Race(
        "playground:CheetahRun",
        750,
        "ppo",
        163_840,
        {
            "Brax PPO": ("brax", PLAYGROUND_PPO),
            "Brax SAC": ("brax", PLAYGROUND_SAC),
            "Brax PPO, for a CPU": (
                "brax",
                BRAX_FOR_A_CPU
                | {"eval_every": 163_840, "reward_scaling": 10, "entropy_cost": 1e-2},
            ),
        },
        is_long=True,
    ),
}
