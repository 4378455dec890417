"""The kinds of environment that no installed package has a small one of."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pettingzoo
from gymnasium import spaces

import jaxrl
from jaxrl.envs.tasks.points import PointReach

LINE = spaces.Box(-1, 1, (1,))


class PointHop(PointReach):
    """Has goals in a plane, and one choice for each direction."""

    spec = jaxrl.EnvSpec(PointReach.spec.observation_space, jaxrl.Discrete(4), 50)

    def advance(self, world, action, params):
        return super().advance(world, jnp.array([(1, 0), (0, 1), (-1, 0), (0, -1)])[action], params)


class Effort(jaxrl.Wrapper):
    """The pendulum, with a cost on its torque."""

    signal_names = ("cost",)

    def __init__(self):
        super().__init__(jaxrl.make_env("Pendulum-v1"))

    def step(self, state, action, key, params):
        state, outcome = self.env.step(state, action, key, params)
        return state, outcome._replace(info={"cost": abs(action[0])})


class Slide(gymnasium.Env):
    """Moves a point to a goal on a line."""

    signal_names = ("cost",)
    observation_space = spaces.Dict({"achieved_goal": LINE, "desired_goal": LINE})
    action_space = LINE

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place = np.clip(self.place + np.float32(0.3) * action, -1, 1)
        reward = self.compute_reward(self.place, self.goal, {})
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        return obs, reward, False, False, {"is_success": reward == 0, "cost": abs(action[0])}

    def compute_reward(self, achieved, desired, info):
        return (np.linalg.norm(achieved - desired, axis=-1) < 0.2) - 1.0


class Hop(Slide):
    action_space = spaces.Discrete(3, start=-1)

    def step(self, action):
        return super().step(np.float32([action]))


# By name, or every worker of every test would import this module, and JAX with it.
gymnasium.register("Slide-v0", f"{__name__}:Slide", max_episode_steps=20)
gymnasium.register("Hop-v0", f"{__name__}:Hop", max_episode_steps=20)


class Agreement(pettingzoo.ParallelEnv):
    """A repeated game, which pays both players for equal moves."""

    def __init__(self):
        self.possible_agents, self.metadata = ["row", "column"], {"name": "agreement"}

    def observation_space(self, agent):
        return spaces.Dict(dict.fromkeys(["own_moves", "opponent_moves"], spaces.Box(0, 1, (1, 2))))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        return self._observe(*np.zeros((2, 1, 2))), {}

    def step(self, actions):
        moves = [actions[agent] for agent in self.agents]
        rewards = dict.fromkeys(self.agents, float(moves[0] == moves[1]))
        return self._observe(*np.eye(2)[moves, None]), rewards, {}, {}, {}

    def _observe(self, row, column):
        return {
            "row": {"own_moves": row, "opponent_moves": column},
            "column": {"own_moves": column, "opponent_moves": row},
        }


parallel_env = Agreement
