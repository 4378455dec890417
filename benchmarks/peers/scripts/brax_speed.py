"""Times Brax's PPO trainer, without evaluation, over the epochs after its first."""

import functools
import time

import jax
from brax import envs
from brax.training.agents.ppo import networks, train
from common import read_job, write_result

TIMED_EPOCHS = 4

job, marks = read_job(), []
began = time.perf_counter()
train.train(
    environment=envs.get_environment(job["env"].removeprefix("brax:"), backend="spring"),
    episode_length=1000,
    num_timesteps=job["steps"] // TIMED_EPOCHS * (TIMED_EPOCHS + 1),
    num_evals=TIMED_EPOCHS + 2,
    run_evals=False,
    num_envs=job["num_envs"],
    unroll_length=job["update_every"],
    # Brax counts a minibatch in whole unrolls.
    batch_size=job["batch_size"] // job["update_every"],
    num_minibatches=job["num_envs"] * job["update_every"] // job["batch_size"],
    num_updates_per_batch=job["epochs"],
    network_factory=functools.partial(
        networks.make_ppo_networks,
        policy_hidden_layer_sizes=job["hidden"],
        value_hidden_layer_sizes=job["hidden"],
        activation=jax.nn.tanh,
    ),
    seed=job["seed"],
    policy_params_fn=lambda steps, *_: marks.append((steps, time.perf_counter())),
)
(first_steps, first_time), (last_steps, last_time) = marks[1], marks[-1]
speed = (last_steps - first_steps) / (last_time - first_time)
write_result(
    ["brax", "jax"],
    speed=speed,
    compile_seconds=first_time - began - first_steps / speed,
    device=jax.devices()[0].device_kind,
)
