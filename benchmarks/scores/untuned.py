"""Trains on the small tasks with no setting given, and compares with their controllers.

Both play the same 256 episodes, and so does an action that is drawn at random.
"""

import argparse
import time

import jax
import jax.numpy as jnp

import jaxrl
from benchmarks.kept_runs import FIRST_SEED
from benchmarks.peers.workers import hardware
from benchmarks.small_tasks import Beam, Catch, Dock, Stage

TASKS = {task.__name__: task for task in (Dock, Beam, Stage, Catch)}
EPISODES = 256


def mean_return(env, act):
    """`act` maps one observation and a key to an action."""

    def episode(key):
        def step(carried, key):
            state, obs, is_over = carried
            act_key, step_key = jax.random.split(key)
            state, outcome = env.step(state, act(obs, act_key), step_key, None)
            reward = jnp.where(is_over, 0, outcome.reward)
            return (state, outcome.obs, is_over | outcome.terminated), reward

        keys = jax.random.split(key, 1 + env.spec.max_episode_steps)
        return jax.lax.scan(step, (*env.reset(keys[0], None), False), keys[1:])[1].sum()

    return float(jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), EPISODES)).mean())


def random_action(spec, key):
    if isinstance(spec.action_space, jaxrl.Discrete):
        return jax.random.randint(key, (), 0, spec.action_space.n)
    return spec.to_env_action(jax.random.uniform(key, spec.action_shape, minval=-1))


def measure(env, algorithm, seed):
    began = time.perf_counter()
    policy = jaxrl.train(algorithm, env, seed=seed, progress=False).policy()
    seconds = time.perf_counter() - began
    learned = mean_return(env, lambda obs, _: policy(obs))
    written = mean_return(env, lambda obs, _: env.control(obs))
    random = mean_return(env, lambda _, key: random_action(env.spec, key))
    return (
        f"| {type(env).__name__} | {algorithm} | {learned / written:.0%} | {learned:.4g} "
        f"| {written:.4g} | {random:.3g} | {seconds:.0f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--algorithms", nargs="+", default=["sac", "ppo"])
    parser.add_argument("--seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()
    print("| Task | Algorithm | Share | Return | Controller | Random | Seconds |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in arguments.tasks:
        for algorithm in arguments.algorithms:
            if name != "Catch" or algorithm == "ppo":
                print(measure(TASKS[name](), algorithm, arguments.seed), flush=True)
    print(f"\nHardware: {hardware()}")
