"""Small robots as users write them, whose motion is known beforehand."""

import copy

import jax
import jax.numpy as jnp
import mujoco
from brax.envs.base import PipelineEnv
from brax.envs.base import State as BraxState
from brax.io import mjcf
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State

# A ball that starts just above the floor, and that a motor pushes along it.
PUCK = """
<mujoco>
  <option timestep="0.005"/>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" condim="1"/>
    <body name="the-ball" pos="0 0 0.101">
      <joint name="along" type="slide" axis="1 0 0" damping="0.5"/>
      <joint name="up" type="slide" axis="0 0 1"/>
      <geom size="0.1" mass="2" condim="1" rgba="1 0 0 1"/>
    </body>
  </worldbody>
  <actuator><motor joint="along" gear="4"/></actuator>
</mujoco>
"""
# A cart on a rail. As for Brax's ant, spring and positional take every mass to be 1.
CART = """
<mujoco>
  <option timestep="0.01" gravity="0 0 0"/>
  <custom><numeric name="spring_mass_scale" data="1"/></custom>
  <worldbody>
    <body name="cart">
      <joint name="rail" type="slide" axis="1 0 0"/>
      <geom size="0.1" mass="2" contype="0" conaffinity="0"/>
    </body>
  </worldbody>
  <actuator><motor joint="rail" gear="4"/></actuator>
</mujoco>
"""
# Everything that `mj_setConst` derives a constant from or for.
LINKAGE = """
<mujoco>
  <default><geom size="0.04" contype="0" conaffinity="0"/></default>
  <worldbody>
    <geom type="plane" size="2 1 1"/>
    <site name="hook" pos="0.5 0 1.4"/>
    <camera name="watching" pos="1 1 1" mode="targetbody" target="crank"/>
    <body name="crank" pos="0.1 0 1" euler="10 20 30">
      <joint name="crank" axis="0 1 0" pos="0.02 0 0.03" ref="10" armature="0.02"/>
      <geom pos="0.1 0 0" type="box" size="0.1 0.02 0.03"/>
      <camera pos="0 -1 0.2" mode="trackcom"/>
      <light pos="0.2 0 1" mode="trackcom"/>
      <body name="rod" pos="0.2 0 0" euler="0 40 0">
        <joint name="rod" type="ball" armature="0.01"/>
        <geom pos="0.1 0.02 0"/>
        <site name="tip" pos="0.2 0 0"/>
      </body>
      <body name="flap" pos="0 0.1 0">
        <joint name="flap" axis="1 0 0"/><geom pos="0 0.1 0"/>
      </body>
    </body>
    <body name="slider" pos="0.6 0 0.8">
      <joint name="slider" type="slide" axis="1 0 0" armature="0.3"/><geom/>
    </body>
    <body name="load" pos="-0.4 0.2 0.5" euler="0 0 45">
      <freejoint/><geom pos="0.05 0 0"/><site name="eye" pos="0 0 0.1"/>
    </body>
  </worldbody>
  <tendon>
    <fixed name="belt" armature="0.05">
      <joint joint="crank" coef="1"/><joint joint="flap" coef="-2"/>
    </fixed>
    <spatial name="rope" armature="0.2">
      <site site="hook"/><site site="tip"/><site site="eye"/>
    </spatial>
  </tendon>
  <equality>
    <connect body1="rod" body2="slider" anchor="0.2 0.01 0"/>
    <weld body1="load" body2="flap"/>
    <tendon tendon1="belt"/>
  </equality>
  <actuator>
    <motor name="motor" joint="crank" gear="3" armature="0.004"/>
    <position name="servo" tendon="belt" kp="5" kv="1" armature="0.01"/>
    <muscle tendon="rope" lengthrange="1 2"/>
  </actuator>
</mujoco>
"""
CONFIG = config_dict.create(
    ctrl_dt=0.02,
    sim_dt=0.005,
    episode_length=5,
    impl="warp",
    naconmax=8192,
    njmax=8,
    reward_config=config_dict.create(scales=config_dict.create(speed=1.0)),
)


class Puck(MjxEnv):
    xml_path = "puck.xml"
    action_size = 1
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self, config=CONFIG, config_overrides=None):
        super().__init__(config, config_overrides)
        self._mj_model = mujoco.MjModel.from_xml_string(PUCK)
        self._mjx_model = mjx.put_model(self._mj_model, impl=config.impl)

    def reset(self, rng):
        config = self._config
        sizes = {"naconmax": config.naconmax, "njmax": config.njmax}
        data = mjx.make_data(self.mj_model, impl=config.impl, **sizes)
        return self._state(data.replace(qpos=jnp.zeros(2).at[0].set(jax.random.uniform(rng))), {})

    def step(self, state, action):
        data = state.data.replace(ctrl=action)
        data = jax.lax.fori_loop(0, self.n_substeps, lambda _, x: mjx.step(self.mjx_model, x), data)
        return self._state(data, state.info)

    def _state(self, data, info):
        speed = self._config.reward_config.scales.speed * data.qvel[0]
        obs = jnp.concatenate([data.qpos, data.qvel])
        return State(data, obs, speed, jnp.zeros(()), {"speed": speed}, info)


class PassingOn(Puck):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


def default_config():
    return copy.deepcopy(CONFIG)


class WithoutDefault(Puck):
    def __init__(self, config=None, config_overrides=None):
        super().__init__(config or default_config(), config_overrides)


class Cart(PipelineEnv):
    def __init__(self, xml=CART, **kwargs):
        super().__init__(mjcf.loads(xml), **kwargs)

    def reset(self, rng):
        physics = self.pipeline_init(jnp.zeros(1), jnp.zeros(1))
        return BraxState(physics, physics.qd, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        physics = self.pipeline_step(state.pipeline_state, action)
        return state.replace(pipeline_state=physics, obs=physics.qd, reward=physics.qd[0])


def weaken(sys, rng):
    """As for Brax's trainers."""
    gear = jax.vmap(lambda key: sys.actuator.gear * jax.random.uniform(key, maxval=0.5))(rng)
    in_axes = jax.tree.map(lambda _: None, sys).tree_replace({"actuator.gear": 0})
    return sys.tree_replace({"actuator.gear": gear}), in_axes
