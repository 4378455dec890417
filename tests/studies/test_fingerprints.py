"""Objects that are built alike have one fingerprint, in any process, and others have another."""

import functools
import json
import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jaxrl
from jaxrl.studies.fingerprints import take_fingerprints


class Holder:
    def __init__(self, content):
        self._content = content
        self.itself = self
        self.transient = threading.Lock(), np.random.default_rng()


class Slotted:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


def defined(source, **namespace):
    exec(source, namespace)
    return namespace["it"]


def in_a_module(value):
    module = types.ModuleType("constants")
    module.GAIN = value
    return defined("it = lambda: constants.GAIN", constants=module)


def chain(value):
    return functools.reduce(lambda inner, _: [inner], range(2000), value)


def under_way(gravity):
    env = gymnasium.make("Pendulum-v1", g=gravity)
    env.reset()
    return env


BUILDERS = {
    "attribute": lambda x: Holder(x),
    "slot": Slotted,
    "set": lambda x: Holder({"a", "b", "c", x}),
    "array": lambda x: Holder(np.pad([x], 1000)),
    "JAX array": lambda x: Holder(jax.device_put(np.float32(x))),
    "deep": chain,
    "closure": lambda x: lambda: x,
    "partial": lambda x: functools.partial(jnp.clip, max=x),
    "jit": lambda x: jax.jit(lambda: x),
    "method": lambda x: defined(f"class it:\n def step(self): return {x}")(),
    "class attribute": lambda x: defined(f"class it: gain = {x}")(),
    "global": lambda x: defined("it = lambda: GAIN", GAIN=x),
    "module": in_a_module,
    "network": lambda x: linen.Dense(x),
    "ranges": lambda x: jaxrl.make_env("Pendulum-v1", randomize={"mass": (0.5, x)}),
    "wrapper": lambda x: jaxrl.make_env("Pendulum-v1", action_repeat=x, max_episode_steps=8 * x),
    "Gymnasium": under_way,
    "timed": lambda x: gymnasium.wrappers.RecordEpisodeStatistics(under_way(x)),
    "recipe": lambda x: jaxrl.make_env("gym:Pendulum-v1", g=x),
}


def fingerprints(value):
    return take_fingerprints({name: build(value) for name, build in BUILDERS.items()})


def test_any_difference_counts_and_nothing_else():
    first, again, other = (next(iter(fingerprints(x).values())) for x in (1, 1, 2))
    assert first == again
    assert [name for name in BUILDERS if first[name] == other[name]] == []


@pytest.mark.slow
def test_another_process_finds_the_same():
    program = "from tests.studies.test_fingerprints import *; print(json.dumps(fingerprints(1)))"
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"PYTHONHASHSEED": "random"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout) == fingerprints(1)
