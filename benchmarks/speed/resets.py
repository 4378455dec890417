"""The share of collection's time that resets take, among many episodes that end at random.

Each step ends its episode with a fixed probability, beside the task's own ends. The comparison is
the same program without any reset, whose episodes run on. PPO's untrained policy acts.
"""

import argparse
import statistics
import time

import jax

import jaxrl
from jaxrl.training.collect import Collector

TASKS = {"brax:ant": {"backend": "spring"}, "playground:CheetahRun": {}}
STEPS = 250
REPEATS = 8


class Ending(jaxrl.Environment):
    """Ends episodes at random, or with `chance` 0, never."""

    def __init__(self, env, chance):
        self.env, self.params = env, chance
        self.spec = jaxrl.EnvSpec(env.spec.observation_space, env.spec.action_space, 10**9)

    def reset(self, key, chance):
        return self.env.reset(key, None)

    def step(self, state, action, key, chance):
        state, outcome = self.env.step(state, action, key, None)
        ends = (outcome.terminated & (chance > 0)) | jax.random.bernoulli(key, chance)
        return state, outcome._replace(terminated=ends)


def measure(task, num_envs, lengths):
    """For each mean length: the share of resets, the episodes per step, and the steps/s."""
    env = Ending(jaxrl.make_env(task, **TASKS[task]), 0.0)
    agent = jaxrl.PPO(update_every=STEPS, initial_log_std=-1.0)
    collector, key = Collector(env, num_envs), jax.random.key(0)
    learner = agent.init(key, env.spec)
    start = jax.jit(lambda chance: collector.init(agent, learner, key, chance))

    @jax.jit(donate_argnums=0)
    def collect(state, index):
        state = collector.prepare(state, key)
        return collector.collect(agent, learner, state, jax.random.fold_in(key, index))

    states = {length: start(1 / length if length else 0.0) for length in (None, *lengths)}
    seconds, episodes = ({length: [] for length in states} for _ in range(2))
    # The first rounds compile, and fill the reset cache.
    for index in range(2 + REPEATS):
        for length, state in states.items():
            began = time.perf_counter()
            states[length], transitions, _ = jax.block_until_ready(collect(state, index))
            if index >= 2:
                seconds[length].append(time.perf_counter() - began)
                episodes[length].append(transitions.terminated.sum().item() / STEPS)
    for length in lengths:
        pairs = zip(seconds[None], seconds[length], strict=True)
        share = statistics.median(1 - without / whole for without, whole in pairs)
        speed = num_envs * STEPS / statistics.median(seconds[length])
        yield length, share, statistics.mean(episodes[length]), speed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--num-envs", type=int, default=2048)
    parser.add_argument("--lengths", nargs="+", type=int, default=[1000])
    asked = parser.parse_args()
    print("| Task | Mean length | Ends per step | Steps/s | Resets' share |\n|---|--:|--:|--:|--:|")
    for task in asked.tasks:
        for length, share, ends, speed in measure(task, asked.num_envs, asked.lengths):
            print(f"| {task} | {length:,} | {ends:.1f} | {speed:,.0f} | {share:.1%} |", flush=True)
