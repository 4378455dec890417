from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State

XML = str(Path(__file__).with_name("arm.xml"))
CONFIG = config_dict.create(ctrl_dt=0.02, sim_dt=0.005, episode_length=150, tolerance=0.05)


class Arm(MjxEnv):
    """Lift a payload to some joint angles, and hold it there."""

    xml_path = XML
    action_size = 2
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self, config=CONFIG, config_overrides=None):
        super().__init__(config, config_overrides)
        self._mj_model = mujoco.MjModel.from_xml_path(XML)
        self._mj_model.opt.timestep = self.sim_dt
        self._mjx_model = mjx.put_model(self._mj_model, impl="jax")

    def reset(self, rng):
        goal = jax.random.uniform(rng, (2,), minval=-1.5, maxval=1.5)
        data = mjx.make_data(self.mj_model, impl="jax")
        hand = mjx.kinematics(self.mjx_model, data.replace(qpos=goal)).xpos[-1]
        return self._state(data.replace(mocap_pos=hand[None]), {"goal": goal})

    def step(self, state, action):
        data = state.data.replace(ctrl=action)
        data = jax.lax.fori_loop(0, self.n_substeps, lambda _, x: mjx.step(self.mjx_model, x), data)
        return self._state(data, state.info)

    def _state(self, data, info):
        error = info["goal"] - data.qpos
        obs = jnp.concatenate([error, data.qpos, data.qvel, data.ctrl])
        distance = jnp.linalg.norm(error)
        terms = {
            "reward/near": 0.2 * jnp.exp(-distance),
            "reward/there": 0.8 * jnp.exp(-distance / self._config.tolerance),
        }
        return State(data, obs, sum(terms.values()), jnp.zeros(()), terms, info)
