"""A checkpoint may lack some of the constants that an episode derives from its model's fields."""

import jax
import numpy as np

import jaxrl
from jaxrl.envs.vector import Episodes
from jaxrl.ops.trees import host_zeros
from jaxrl.runs.storage.migrations import complete_episodes
from jaxrl.training.collect import CollectorState
from tests.probes import KEY


def test_an_episode_under_way_gets_the_nominal_value_of_a_constant_that_it_lacks():
    env = jaxrl.make_env("py:tests.robots:Puck", kernel=False, randomize={"body_mass": (2, 3)})
    params = {"body_mass": np.ones((1, 2), np.float32)}
    state, _ = jax.eval_shape(jax.vmap(jax.vmap(lambda params: env.reset(KEY, params))), params)
    collector = CollectorState(None, None, params, Episodes(host_zeros(state), None, None, None))
    filled = complete_episodes(collector, env, lambda name: name.endswith("dof_invweight0"))
    fields = filled.episodes.state.inner.info["model_fields"]
    np.testing.assert_allclose(fields["dof_invweight0"], np.full((1, 2, 2), 0.5), rtol=1e-6)
    assert not fields["body_mass"].any()
