"""Trains a few PPO updates on every Brax environment with every backend, as a check."""

import argparse
import itertools
import sys
import typing

import jax
import numpy as np

import jaxrl
from jaxrl.envs.adapters.brax import Backend, names


def check(name, backend):
    """Returns what happened, and whether that is acceptable."""
    try:
        env = jaxrl.make_env(f"brax:{name}", backend=backend, max_episode_steps=10)
    except jaxrl.InputError as error:
        return f"refused: {error}", isinstance(error.__cause__, ValueError)
    agent = jaxrl.PPO(hidden=(8,), update_every=20, batch_size=40, epochs=1)
    _, metrics = jax.jit(jaxrl.make_train(agent, env, steps=40, num_envs=2))(jax.random.key(0))
    last = {name: values[-1] for name, values in metrics.items()}
    is_sound = np.isfinite(list(last.values())).all() and not last["dropped_transitions"]
    return f"{last['episodes']} episodes, return {last['episode_return']:.2f}", is_sound


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", default=names())
    parser.add_argument("--backends", nargs="+", default=typing.get_args(Backend))
    arguments, failures = parser.parse_args(), 0
    for name, backend in itertools.product(arguments.envs, arguments.backends):
        outcome, is_sound = check(name, backend)
        print(f"{name}, {backend}: {outcome}{'' if is_sound else ' FAILED'}", flush=True)
        failures += not is_sound
        jax.clear_caches()
    sys.exit(bool(failures))
