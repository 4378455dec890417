"""The throughput benchmarks, which every library runs with the same hyperparameters."""

TD3 = {
    "algorithm": "td3",
    "env": "Pendulum-v1",
    "num_envs": 1,
    "batch_size": 256,
    "replay_size": 1_000_000,
    "warmup_steps": 500,
    "hidden": [64, 64],
}
PPO = {
    "algorithm": "ppo",
    "env": "CartPole-v1",
    "num_envs": 16,
    "update_every": 128,
    "epochs": 4,
    "batch_size": 512,
    "hidden": [64, 64],
}
SEEDS = {"num_seeds": 8}
ON_HOST = {"env": "gym:HalfCheetah-v5", "num_envs": 1}
# Both libraries get the paper's network and the standard preprocessing.
ATARI = {"env": "atari:pong", "num_envs": 8, "batch_size": 256, "hidden": []}
# RL Baselines3 Zoo's for its recurrent PPO on CartPole. Actor and critic have an LSTM each.
RECURRENT = {
    "recurrent": "lstm",
    "recurrent_size": 64,
    "hidden": [64],
    "num_envs": 8,
    "update_every": 32,
    "batch_size": 256,
    "epochs": 20,
}

ON_GYMNASIUM = "jaxrl, on Gymnasium's"
ON_TWO_DEVICES = "jaxrl, --devices 2"
VARIANTS = {ON_TWO_DEVICES: {"devices": 2}, ON_GYMNASIUM: {"env": "gym:CartPole-v1"}}

# name: (settings, each library's timed steps per seed). Steps differ so that each is timed for some
# seconds. Rejax cannot set TD3's widths; Brax's trainers have neither TD3 nor discrete actions.
WORKLOADS = {
    "td3": (TD3, {"jaxrl": 15_000, "sb3": 1000, "sbx": 3000, "rejax": 600}),
    "td3-replay-1e4": (TD3 | {"replay_size": 10_000}, {"jaxrl": 15_000, "rejax": 6000}),
    "td3-replay-1e3": (TD3 | {"replay_size": 1000}, {"jaxrl": 15_000, "rejax": 6000}),
    "td3-wide": (TD3 | {"hidden": [256, 256]}, {"jaxrl": 2500, "sb3": 600, "sbx": 1200}),
    "ppo": (
        PPO,
        dict.fromkeys(("jaxrl", ON_TWO_DEVICES), 1_228_800)
        | {"sb3": 30_720, "sbx": 30_720, "rejax": 409_600},
    ),
    "td3-8-seeds": (TD3 | SEEDS | {"replay_size": 10_000}, {"jaxrl": 5000, "rejax": 2500}),
    "td3-8-seeds-replay-1e5": (
        TD3 | SEEDS | {"replay_size": 100_000},
        {"jaxrl": 5000, "rejax": 800},
    ),
    "ppo-8-seeds": (PPO | SEEDS, {"jaxrl": 512_000, "rejax": 204_800}),
    "ppo-brax": (
        PPO | {"env": "brax:inverted_pendulum", "num_envs": 64, "update_every": 32},
        {"jaxrl": 409_600, "brax": 204_800},
    ),
    "td3-halfcheetah": (
        TD3 | ON_HOST | {"hidden": [256, 256]},
        {"jaxrl": 2500, "sb3": 600, "sbx": 1200},
    ),
    "ppo-halfcheetah": (
        PPO | ON_HOST | {"update_every": 2048, "epochs": 10, "batch_size": 64},
        {"jaxrl": 40_960, "sb3": 8192, "sbx": 12_288},
    ),
    "ppo-pong": (PPO | ATARI, {"jaxrl": 6144, "sb3": 3072}),
    "ppo-lstm": (PPO | RECURRENT, {"jaxrl": 76_800, ON_GYMNASIUM: 51_200, "sb3": 3072}),
}


def td3_flops(settings):
    """Matmul FLOPs of one step on Pendulum, with an actor update on every second step."""
    first, second = settings["hidden"]
    deeper = first * second + second
    actor, critic = 3 * first + deeper, 4 * first + deeper
    targets = actor + 2 * critic
    # Forward, the weights' gradients, and the inputs' gradients but the first layer's.
    critics = 2 * (2 * critic + deeper)
    policy = 2 * actor + deeper + 2 * critic
    return 2 * settings["batch_size"] * (targets + critics + policy / 2)
