"""Times random play of a MuJoCo task, resets included, in one library."""

import multiprocessing
import os
import time

import numpy as np
from common import read_job, write_result

CORES = len(os.sched_getaffinity(0))


def speed_of(advance, steps_per_call, seconds):
    """Steps per second of calls that take so many steps, after a warm-up."""
    advance()
    calls, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        advance()
        calls += 1
    return {"speed": calls * steps_per_call / (time.perf_counter() - began)}


def random_actions(space, *leading):
    drawn = np.random.default_rng(0).uniform(space.low, space.high, (*leading, *space.shape))
    return drawn.astype(space.dtype)


def one_gymnasium(job):
    import gymnasium

    env = gymnasium.make(job["task"])
    env.reset(seed=0)
    actions = random_actions(env.action_space, 1000)

    def advance():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return speed_of(advance, len(actions), job["seconds"])


def in_gymnasium(job):
    """A process on each core, without the exchange that a vector environment would add."""
    with multiprocessing.Pool(CORES) as pool:
        parts = pool.map(one_gymnasium, [job] * CORES, chunksize=1)
    return {"speed": sum(part["speed"] for part in parts)}


def in_envpool(job):
    import envpool

    envs = envpool.make_gymnasium(job["task"], num_envs=job["num_envs"], num_threads=CORES)
    envs.reset()
    actions = random_actions(envs.action_space, 50, job["num_envs"])
    return speed_of(lambda: list(map(envs.step, actions)), 50 * job["num_envs"], job["seconds"])


def in_jaxrl(job):
    import jax

    import jaxrl
    from benchmarks.robots import menagerie
    from jaxrl.cli.startup import speed_up_process

    speed_up_process()
    began = time.perf_counter()
    with menagerie():
        env = jaxrl.make_env(job["env"], **job.get("settings", {}))
    envs = jaxrl.VectorEnv(env, job["num_envs"])
    keys = jax.random.split(jax.random.key(0), 50)

    def step(episodes, key):
        action = jax.random.uniform(key, (envs.num_envs, *envs.spec.action_shape), minval=-1)
        episodes, transition, _ = envs.step(episodes, action, key)
        return episodes, transition.reward

    play = jax.jit(lambda episodes: jax.lax.scan(step, episodes, keys))
    episodes = jax.jit(envs.reset)(keys[0])

    def advance():
        nonlocal episodes
        episodes, _ = jax.block_until_ready(play(episodes))

    play = play.lower(episodes).compile()
    built = {"build_seconds": time.perf_counter() - began, "path": env.runs_on()}
    return speed_of(advance, 50 * envs.num_envs, job["seconds"]) | built


if __name__ == "__main__":
    job = read_job()
    measure = {"gymnasium": in_gymnasium, "envpool": in_envpool, "jaxrl": in_jaxrl}
    write_result([job["library"]], **measure[job["library"]](job))
