"""Every algorithm and add-on, on either kind of environment, with one seed and several."""

import itertools
from typing import NamedTuple

from jaxrl.agents.registry import ADD_ONS, ALGORITHMS
from tests.probes import ON_POLICY, Q_LEARNERS

HOST = "gym:tests.matrix.envs:"
# Compiled, and on the host.
TASKS = {
    "torques": ("Pendulum-v1", "gym:Pendulum-v1"),
    "choices": ("CartPole-v1", "gym:CartPole-v1"),
    "torques and goals": ("PointReach-v0", f"{HOST}Slide-v0"),
    "choices and goals": ("PointHop-v0", f"{HOST}Hop-v0"),
    "torques and costs": ("py:tests.matrix.envs:Effort", f"{HOST}Slide-v0"),
    "particles": ("Spread-v0", "pettingzoo:mpe2.simple_spread_v4"),
    "game": ("MatrixGame-v0", "pettingzoo:tests.matrix.envs"),
}


class Cell(NamedTuple):
    algorithm: str
    add_on: str
    kind: str
    seeds: int

    def __str__(self):
        return f"{self.name}-{self.kind}-{self.seeds}"

    @property
    def name(self):
        return "+".join(filter(None, (self.algorithm, self.add_on)))

    @property
    def env(self):
        task = "choices" if self.algorithm in Q_LEARNERS else "torques"
        task += " and goals" * (self.add_on in ("her", "goals", "goalgan"))
        task += " and costs" * (self.add_on == "lagrange" and task == "torques")
        task = {"maddpg": "particles", "mappo": "particles", "i3q": "game"}.get(
            self.algorithm, task
        )
        return TASKS[task][self.kind == "host"]

    @property
    def settings(self):
        """What the add-on cannot do without. Any compiled environment has noise to set."""
        if self.add_on != "curriculum":
            return {}
        noise = {"env.obs_noise": 0} if self.kind == "compiled" else {}
        return {"curriculum": "obs_noise:0/0.1", "promote_return": -10} | noise

    @property
    def refusal(self):
        """What `train` must say, if the cell cannot work. All others must."""
        if (
            self.add_on not in ("", "per", "curriculum")
            and ALGORITHMS[self.algorithm].plays_several
        ):
            return f"+{self.add_on} is for a single agent: it works on one observation, action"
        if self.add_on in ("her", "per") and self.algorithm in ON_POLICY:
            return f"a replay buffer, and {self.algorithm.upper()} has none"
        if self.add_on in ("goals", "goalgan") and self.kind == "host":
            return "needs a pure-JAX environment; Gymnasium has no way to set a goal"
        if self.add_on == "curriculum" and self.kind == "host":
            return "+curriculum needs a pure-JAX environment"
        if self.add_on == "lagrange" and self.algorithm not in ("ppo", "sac"):
            return "+lagrange joins ppo or sac"
        return None

    def pairs(self):
        """An add-on meets a family of algorithms here, since each pair of theirs is traced."""
        is_on_policy = self.algorithm in ON_POLICY
        pairs = set(itertools.combinations(enumerate(self), 2))
        return pairs - {((0, self.algorithm), (1, self.add_on))} | {(is_on_policy, self.add_on)}


AXES = ALGORITHMS, ["", *ADD_ONS], ["compiled", "host"], [1, 2]
CELLS = list(itertools.starmap(Cell, itertools.product(*AXES)))
WORKING = [cell for cell in CELLS if not cell.refusal]


def pairwise_cover(cells):
    """Few of the cells, in which any two values meet that meet in any."""
    chosen, missing = [], set().union(*map(Cell.pairs, cells))
    while missing:
        chosen.append(max(cells, key=lambda cell: len(cell.pairs() & missing)))
        missing -= chosen[-1].pairs()
    return chosen
