"""What the loop asks of environments that run on the host."""

import abc
import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxrl.core.errors import EnvError, InputError, blaming_the_environment
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PyTree
from jaxrl.envs.host.creators import copy_whole
from jaxrl.envs.host.goal_rules import GoalRules
from jaxrl.envs.host.normalizers import Statistics


class HostStep(NamedTuple):
    """One step of all copies, in `[env]` arrays that nobody writes to afterwards.

    Attributes:
        obs: The true next observations, from before any reset.
        score: The rewards as they are reported; `[env, agent]` for several agents.
        terminated: As in `TimeStep`.
        truncated: As in `TimeStep`.
        is_step: False where the copy took no action, as when it was only reset.
        info: Scalars to log, with NaN where a copy gave none.
        reward: The rewards to learn from, if they are not `score`.
        lost_life: Where learning sees a termination, although the episode goes on.
        reward_sums: Each signal's sum over the episode so far. `HostEpisodes` adds them.
    """

    obs: PyTree
    score: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    is_step: np.ndarray
    info: dict[str, np.ndarray]
    reward: np.ndarray | None = None
    lost_life: np.ndarray | None = None
    reward_sums: Mapping[str, np.ndarray] = {}


class HostVector(Protocol):
    """Running copies of an environment. Observations come in the dtypes of the spec."""

    spec: EnvSpec

    def reset(self, seeds: list[int]) -> PyTree:
        """Starts an episode in every copy, and returns the observations."""

    def step(self, actions: PyTree, wanted: np.ndarray | None) -> HostStep:
        """Takes actions in the environment's own space. Copies that are not `wanted` may rest."""

    def restart(self, ended: np.ndarray, step: HostStep) -> PyTree:
        """The observations to act on after `step`, in which some episodes have `ended`."""

    def statistics(self) -> list[Statistics]:
        """The statistics of each copy's normalising wrappers."""

    def use_statistics(self, by_copy: Sequence[Statistics], *, frozen: bool) -> None:
        """Replaces the statistics. Frozen ones are not updated any more."""

    def render(self) -> np.ndarray:
        """A picture of the first copy."""

    def close(self, *, has_failed: bool) -> None:
        """Ends what was started for these copies."""


class HostEnv(abc.ABC):
    """A recipe for copies of an environment. It holds no process.

    Attributes:
        spec: The spaces and the time limit.
        size: The number of copies, where the user's object or function fixes it.
        is_borrowed: Whether the copies are the user's own object, which exists only once.
        make: Builds what `start` steps. If that is borrowed, it gives the user's object.
        dt: The seconds that an action lasts in a video.
        goal_rules: Its `compute_reward` and `compute_terminated`, if it has them.
        stacked_frames: How many frames its images stack, if it is known to move them on by one.
        normalizers: The attributes that its wrappers keep statistics in.
        standardization: What `read_standardization` gives for it.
        eval_copies: The most copies that an evaluation opens.
        eval_statistics: For each player of an evaluation, the statistics that it trained under.
        recipe: What `make_env` built it from, and the settings.
        arguments: The arguments that `gymnasium.make` has passed to it.
        signal_names: The signals that it declares.
        offers_world_state: Whether it takes the setting `world_state=True`.
        preset_family: The prefix whose presets suit it.
    """

    spec: EnvSpec
    size: int | None = None
    is_borrowed = False
    make: Callable[[], Any]
    dt: float | None = None
    goal_rules: GoalRules | None = None
    stacked_frames = 0
    normalizers: tuple[str, ...] = ()
    standardization: dict[str, float | None] | None = None
    eval_copies = 1
    eval_statistics: Sequence[Statistics] = ()
    recipe: tuple[Any, dict[str, Any]]
    arguments: Mapping[str, Any] = {}
    signal_names: tuple[str, ...] = ()
    preset_family = ""
    offers_world_state = False

    @abc.abstractmethod
    def start(self, count: int, *, to_render: bool) -> HostVector:
        """Builds the copies."""

    def spare(self) -> "HostEnv":
        """A second environment, which can be evaluated while this one is training."""
        if not self.is_borrowed:
            return self
        twin = copy.copy(self)
        twin.make = functools.partial(copy_whole, self.make())
        twin.is_borrowed = False
        try:
            twin.make().close()
        except Exception as error:
            raise InputError(
                f"eval_every needs a second environment, and this one cannot be copied ({error}); "
                "pass a function that builds it"
            ) from error
        return twin

    def for_evaluation(self, copies: int, statistics: Sequence[Statistics]) -> "HostEnv":
        """This environment, with other `eval_copies` and `eval_statistics`."""
        changed = copy.copy(self)
        changed.eval_copies = copies
        changed.eval_statistics = statistics
        return changed

    @contextlib.contextmanager
    def open(self, count: int, *, to_render: bool = False) -> Iterator[HostVector]:
        """`start`, and `close` whatever happens."""
        with blaming_the_environment():
            vector = self.start(count, to_render=to_render)
        try:
            yield vector
        except BaseException as error:
            # The first error is the one to tell.
            with contextlib.suppress(Exception):
                vector.close(has_failed=isinstance(error, EnvError))
            raise
        with blaming_the_environment():
            vector.close(has_failed=False)


@contextlib.contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Restores the global RNG states of NumPy and `random`, which environments seed and use."""
    of_numpy = np.random.get_state()
    of_python = random.getstate()
    try:
        yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
