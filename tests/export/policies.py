"""Policies with random weights, which take no compilation to make, and what tests them."""

import jax
import numpy as np
import onnxruntime

import jaxrl
from jaxrl.core.spaces import map_space
from jaxrl.runs.policy import Policy


def random_policy(agent, observations, actions):
    kind = jaxrl.MultiAgentSpec if agent.plays_several else jaxrl.EnvSpec
    spec, random = kind(observations, actions, 10), np.random.default_rng(0)

    def fill(path, leaf):
        if leaf.dtype.kind != "f":
            return np.ones(leaf.shape, leaf.dtype)
        if "normalizer" in jax.tree_util.keystr(path):
            return random.uniform(0.6, 1.4, leaf.shape).astype(leaf.dtype)
        inputs = np.prod(leaf.shape[:-1]) if leaf.ndim > 1 else 9
        return random.normal(0, inputs**-0.5, leaf.shape).astype(leaf.dtype)

    shapes = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
    return Policy(agent, jax.tree.map_with_path(fill, shapes))


def draw_observations(policy, count):
    """Where the space has no bounds, some lie beyond the normaliser's clip."""
    random = np.random.default_rng(1)

    def draw(space):
        shape = (count, *space.shape)
        if space.dtype.kind == "f":
            return np.clip(random.normal(0, 3, shape), space.low, space.high).astype(space.dtype)
        return random.integers(space.low, space.high.astype(int) + 1, shape).astype(space.dtype)

    spec = policy.state.spec
    space = jaxrl.Dict(spec.observation_spaces) if spec.agents else spec.observation_space
    return map_space(draw, space)


def run_model(path, obs, output="action", **further):
    parts = jax.tree.leaves_with_path(obs)
    named = {jax.tree_util.keystr(x, simple=True, separator=".") or "obs": y for x, y in parts}
    named.pop("privileged_state", None)
    return onnxruntime.InferenceSession(path).run([output], named | further)[0]
