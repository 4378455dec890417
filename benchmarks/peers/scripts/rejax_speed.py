"""Times Rejax's compiled `train`, without evaluation."""

import time

import jax
import rejax
from common import read_job, seconds_for, write_result

job = read_job()
seeds = job.get("num_seeds", 1)
shared = {
    "env": job["env"],
    "num_envs": job["num_envs"],
    "total_timesteps": job["steps"],
    "eval_freq": job["steps"],
    "skip_initial_evaluation": True,
}
if job["algorithm"] == "td3":
    # No warm-up: it would count steps without updates.
    algorithm = rejax.TD3.create(
        buffer_size=job["replay_size"],
        batch_size=job["batch_size"],
        fill_buffer=0,
        actor_kwargs={"activation": "relu"},
        critic_kwargs={"activation": "relu"},
        **shared,
    )
else:
    algorithm = rejax.PPO.create(
        num_steps=job["update_every"],
        num_epochs=job["epochs"],
        num_minibatches=job["num_envs"] * job["update_every"] // job["batch_size"],
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": job["hidden"]},
        **shared,
    )
algorithm = algorithm.replace(eval_callback=lambda *_: ())

key, train = jax.random.PRNGKey(job["seed"]), algorithm.train
if seeds > 1:
    key, train = jax.random.split(key, seeds), jax.vmap(train)
began = time.perf_counter()
train = jax.jit(train).lower(key).compile()
compile_seconds = time.perf_counter() - began
write_result(
    ["rejax", "jax", "gymnax"],
    speed=seeds * job["steps"] / seconds_for(lambda: jax.block_until_ready(train(key))),
    compile_seconds=compile_seconds,
    device=jax.devices()[0].device_kind,
)
