"""Tiny environments whose values are known beforehand, and helpers that tests share."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl.agents.off_policy import OffPolicyAgent
from jaxrl.agents.registry import ALGORITHMS
from jaxrl.training.collect import Collector
from jaxrl.training.metrics import read
from jaxrl.training.population import Population
from jaxrl.training.sharding import choose_layout

KEY = jax.random.key(0)
# For tests of code that all off-policy agents share.
DISTINCT = ["ppo", "td3"]
SINGLE = [name for name, kind in ALGORITHMS.items() if not kind.plays_several]
Q_LEARNERS = ["dqn", "pqn"]
ON_POLICY = ["mappo", "ppo", "pqn"]
UNIT = jaxrl.Box(-1, 1, (1,))


class Probe(jaxrl.Environment):
    """Its state is the number of steps taken; the rest are functions of that and the action."""

    def __init__(self, observe, reward, ends_on=None, limit=100, actions=UNIT):
        self.observe, self.reward, self.ends_on = observe, reward, ends_on
        self.spec = jaxrl.EnvSpec(jaxrl.Box(-np.inf, np.inf, (1,)), actions, limit)

    def reset(self, key, params):
        return 0, jnp.array([self.observe(0)])

    def step(self, time, action, key, params):
        ends = False if self.ends_on is None else time + 1 == self.ends_on
        obs = jnp.array([self.observe(time + 1)])
        return time + 1, jaxrl.TimeStep(obs, self.reward(time, action), ends)


class Flicker(jaxrl.Environment):
    """Stacks two frames of noise."""

    spec = jaxrl.EnvSpec(jaxrl.Box(0, 255, (2, 5, 5), np.uint8), jaxrl.Discrete(2), 20)
    stacked_frames = 2

    def reset(self, key, params):
        stack = jnp.tile(jax.random.bits(key, (5, 5), jnp.uint8), (2, 1, 1))
        return stack, stack

    def step(self, stack, action, key, params):
        stack = jnp.stack([stack[1], jax.random.bits(key, (5, 5), jnp.uint8)])
        return stack, jaxrl.TimeStep(stack, 0.0)


def counter(ends_on=3, **settings):
    """Observes 0, 1, 2, 3, pays 1 a step, and ends on step 3."""
    return Probe(lambda time: time, lambda time, action: 1.0, ends_on, **settings)


def task_for(algorithm):
    tasks = dict.fromkeys(Q_LEARNERS, "CartPole-v1") | {"i3q": "MatrixGame-v0"}
    tasks |= dict.fromkeys(("maddpg", "mappo"), "Tag-v0")
    return tasks.get(algorithm, "Pendulum-v1")


def actions_for(algorithm):
    return jaxrl.Discrete(2) if algorithm in Q_LEARNERS else UNIT


def small(algorithm, **settings):
    """An agent that compiles and learns quickly."""
    agent_class = ALGORITHMS[algorithm]
    sizes = {"hidden": (16,), "batch_size": 16}
    if issubclass(agent_class, OffPolicyAgent):
        sizes |= {"replay_size": 1024, "warmup_steps": 32}
    else:
        sizes |= {"update_every": 16, "epochs": 2}
    if algorithm == "flashsac":
        sizes["critic_hidden"] = (8,)
    return agent_class(**(sizes | settings))


def gather(agent, env, num_envs, steps, key=KEY, state=None):
    """Returns the collector's state, `[steps, num_envs]` transitions and their metrics."""
    agent, collector = agent.replace(update_every=steps), Collector(env, num_envs)

    def run(state):
        state = agent.init(key, env.spec) if state is None else state
        *collected, sums = collector.collect(agent, state, collector.init(agent, state, key), key)
        return *collected, read(sums)

    return jax.jit(run)(state)


def placed(agent, loop, seeds, devices=1):
    """The first arguments of any `Trainer`."""
    layout = choose_layout(devices, seeds, loop.env, data_parallel=seeds == 1)
    return Population.varying([agent] * seeds, range(seeds), (), None), loop, layout


def fit(agent, env, steps, num_envs=1, key=KEY):
    return jax.jit(jaxrl.make_train(agent, env, steps=steps, num_envs=num_envs))(key)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def is_finite(tree):
    return bool(np.isfinite(flat(tree)).all())


def joined(add_on):
    """The name of an algorithm with this add-on."""
    return f"{'sac' if add_on == 'lagrange' else 'td3'}+{add_on}"
