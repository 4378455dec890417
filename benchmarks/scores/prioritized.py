"""What `+per` costs DQN in speed, and how many steps it saves where one reward is rare."""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from benchmarks.kept_runs import FIRST_SEED
from benchmarks.peers.workers import hardware

CAPACITY, TIMED_STEPS = 1_000_000, 5000
STATES, NUM_ENVS, MAX_STEPS, CHECK_EVERY = 12, 16, 400_000, 400
GAMMA = 1 - 1 / STATES


def measure_speed(repeats):
    """DQN's defaults on CartPole, one update a step, from a full buffer. The two take turns."""
    plain = jaxrl.DQN(replay_size=CAPACITY, schedule_steps=2 * CAPACITY)
    trains, states = [], []
    for agent in (plain, jaxrl.with_per(plain)):
        filling = agent.replace(update_every=1000)
        fill = jaxrl.make_train(filling, "CartPole-v1", steps=CAPACITY)
        states.append(jax.jit(fill)(jax.random.key(0))[0])
        train = jaxrl.make_train(agent, "CartPole-v1", steps=TIMED_STEPS)
        trains.append(jax.jit(train, donate_argnums=0).lower(states[-1]).compile())
    speeds = [], []
    for _ in range(repeats):
        for index, train in enumerate(trains):
            began = time.perf_counter()
            states[index], _ = jax.block_until_ready(train(states[index]))
            speeds[index].append(TIMED_STEPS / (time.perf_counter() - began))
    ratios = np.divide(speeds[1], speeds[0])
    print(
        f"DQN {statistics.median(speeds[0]):,.0f} steps/s, with +per "
        f"{statistics.median(speeds[1]):,.0f}: {np.median(ratios):.2f} of it "
        f"({ratios.min():.2f} to {ratios.max():.2f})"
    )


class BlindCliffwalk(jaxrl.Environment):
    """Schaul et al.'s task: a wrong action ends the episode, and only the last right one pays."""

    spec = jaxrl.EnvSpec(jaxrl.Discrete(STATES + 1), jaxrl.Discrete(2), STATES)

    def reset(self, key, params):
        return jnp.int32(0), jnp.int32(0)

    def step(self, place, action, key, params):
        is_right = action == place % 2
        has_arrived = is_right & (place == STATES - 1)
        return place + 1, jaxrl.TimeStep(place + 1, 1.0 * has_arrived, ~is_right | has_arrived)


def steps_to_learn(agent, seeds):
    """For each seed, the steps until the mean squared error of its Q values is below 0.001."""
    places = np.arange(STATES)
    true_values = np.eye(2)[places % 2] * GAMMA ** (STATES - 1 - places)[:, None]
    train = jaxrl.make_train(
        agent, BlindCliffwalk(), steps=CHECK_EVERY, num_envs=NUM_ENVS, log_every=CHECK_EVERY
    )

    @jax.jit
    def run(key):
        def is_learning(state):
            error = jnp.mean((agent.q_values(state.agent, places) - true_values) ** 2)
            return (error >= 1e-3) & (state.collector.steps.as_float() < MAX_STEPS)

        return jax.lax.while_loop(is_learning, lambda state: train(state)[0], train(key)[0])

    return np.array([int(run(jax.random.key(seed)).collector.steps) for seed in seeds])


def measure_learning(seeds):
    """Both update once per 16 steps of uniformly random play, of which one in 8,190 pays."""
    plain = jaxrl.DQN(
        hidden=(64,),
        batch_size=32,
        gamma=GAMMA,
        replay_size=MAX_STEPS,
        warmup_steps=32,
        schedule_steps=MAX_STEPS,
        epsilon_end=1,
    )
    print("\n| Agent | Median steps | Quartiles | Unsolved |\n|---|--:|--:|--:|")
    results = []
    for name, agent in {"dqn": plain, "dqn+per": jaxrl.with_per(plain)}.items():
        steps = steps_to_learn(agent, seeds)
        results.append(steps)
        low, median, high = np.percentile(steps, [25, 50, 75])
        unsolved = f"{np.sum(steps >= MAX_STEPS)} of {len(seeds)}"
        print(f"| {name} | {median:,.0f} | {low:,.0f} to {high:,.0f} | {unsolved} |", flush=True)
    # A seed's random play is the same for both.
    print(f"\n+per is sooner in {np.sum(results[1] < results[0])} of {len(seeds)} seeds.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "learning"])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first of 32 seeds")
    arguments = parser.parse_args()
    if arguments.only != "learning":
        measure_speed(arguments.repeats)
    if arguments.only != "speed":
        measure_learning(range(arguments.seed, arguments.seed + 32))
    print(f"\nHardware: {hardware()}")
