"""Atari games through ale-py's vector environment."""

import contextlib
import importlib
from typing import Any

import gymnasium
import numpy as np

from jaxrl.core.errors import refuse_unknown
from jaxrl.core.settings import Settings, static
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PyTree
from jaxrl.core.values import FRACTION, NON_NEGATIVE, SIZE
from jaxrl.envs.host.autoreset import Autoreset, GymVector
from jaxrl.envs.host.base import HostEnv, HostStep, HostVector
from jaxrl.envs.user_code import import_extra

IS_COMPILED = False
_FRAMES_PER_SECOND = 60
_WHITE = 255


class AtariOptions(Settings):
    """The preprocessing of Mnih et al. 2015, on square grey frames."""

    max_episode_steps: int = static(108_000, "Episode time limit, in frames.", SIZE)
    action_repeat: int = static(4, "Frames per action; the last two are max-pooled.", SIZE)
    stacked_frames: int = static(4, "Frames stacked in an observation.", SIZE)
    frame_size: int = static(84, "Height and width of a frame, in pixels.", SIZE)
    scale_obs: bool = static(False, "Observe floats in [0, 1], which `normalize_obs` standardises.")
    noop_max: int = static(30, "Maximum no-op frames at the start of a game.", NON_NEGATIVE)
    repeat_action_probability: float = static(
        0.0, "Sticky action probability; often 0.25.", FRACTION
    )
    full_action_space: bool = static(False, "Use all 18 actions instead of the game's minimal set.")
    episodic_life: bool = static(True, "Treat a lost life as terminal in training.")
    reward_clipping: bool = static(True, "Clip training rewards to ±1.")


def names() -> list[str]:
    """The names of ale-py's ROMs."""
    return sorted(_ale().roms.get_all_rom_ids())


def settings(name: str) -> list[str]:
    """The names of the settings, which are the same for every game."""
    return AtariOptions.names()


def make(name: str, given: dict[str, Any]) -> "Atari":
    """Builds a game from settings that may be unparsed strings."""
    refuse_unknown(f"atari:{name} setting", given, AtariOptions.names())
    return Atari(name, AtariOptions(**given))


class Atari(HostEnv):
    """An Atari game. Reported returns are always those of whole games, without reward clipping."""

    def __init__(self, game: str, options: AtariOptions) -> None:
        self._game, self._options = game, options
        self.stacked_frames = options.stacked_frames
        self.dt = options.action_repeat / _FRAMES_PER_SECOND
        limit = -(-options.max_episode_steps // options.action_repeat)
        with contextlib.closing(self._build(1)) as envs:
            frames = envs.single_observation_space
            if options.scale_obs:
                frames = gymnasium.spaces.Box(0.0, 1.0, frames.shape, np.float32)
            self.spec = EnvSpec(frames, envs.single_action_space, limit)

    def start(self, count: int, *, to_render: bool) -> HostVector:
        return _Games(self._build(count), self.spec, self._options)

    def _build(self, count: int) -> GymVector:
        options = self._options
        envs: GymVector = _ale().AtariVectorEnv(
            self._game,
            count,
            autoreset_mode="SameStep",
            max_num_frames_per_episode=options.max_episode_steps,
            frameskip=options.action_repeat,
            maxpool=options.action_repeat > 1,
            img_height=options.frame_size,
            img_width=options.frame_size,
            stack_num=options.stacked_frames,
            noop_max=options.noop_max,
            repeat_action_probability=options.repeat_action_probability,
            full_action_space=options.full_action_space,
            episodic_life=False,
            reward_clipping=False,
        )
        return envs


class _Games(Autoreset):
    def __init__(self, envs: GymVector, spec: EnvSpec, options: AtariOptions) -> None:
        super().__init__(envs, spec, adds_mask=False, normalizers_of_copy={}, closes=True)
        self._options, self._lives = options, np.zeros(envs.num_envs)
        games: Any = envs
        meanings = [action.name for action in games.ale.get_action_set()]
        self._fire = meanings.index("FIRE") if "FIRE" in meanings else None
        self._has_lost_life = np.zeros(envs.num_envs, bool)

    def reset(self, seeds: list[int]) -> PyTree:
        obs, info = self._envs.reset(seed=np.array(seeds))  # type: ignore[arg-type]
        self._shown, self._lives = self._read(obs, info), info["lives"].copy()
        self._has_lost_life = np.zeros_like(self._has_lost_life)
        return self._shown

    def step(self, actions: np.ndarray, wanted: np.ndarray | None) -> HostStep:
        # Games such as Breakout wait for FIRE, which a greedy policy may never press.
        if self._fire is not None:
            actions = np.where(self._has_lost_life, self._fire, actions)
        step = super().step(actions, wanted)
        options = self._options
        # After a game ends, `lives` already belongs to the next game.
        lost_life = (step.info["lives"] < self._lives) & ~(step.terminated | step.truncated)
        self._lives = step.info["lives"]
        self._has_lost_life = lost_life
        return step._replace(
            info={},
            reward=step.score.clip(-1, 1) if options.reward_clipping else None,
            lost_life=lost_life if options.episodic_life else None,
        )

    def render(self) -> np.ndarray:
        """The newest frame as the agent sees it, enlarged."""
        frame = self._shown[0, -1]
        if self._options.scale_obs:
            frame = np.rint(frame * _WHITE).astype(np.uint8)
        return np.tile(frame.repeat(3, 0).repeat(3, 1)[..., None], 3)

    def _read(self, obs: Any, info: dict[str, Any]) -> PyTree:
        return self._scaled(super()._read(obs, info))

    def _final_obs(self, info: dict[str, Any], rows: np.ndarray) -> PyTree:
        return self._scaled(super()._final_obs(info, rows))

    def _scaled(self, frames: np.ndarray) -> np.ndarray:
        return frames / np.float32(_WHITE) if self._options.scale_obs else frames


def _ale() -> Any:
    ale = import_extra("ale_py", "Atari", "atari")
    importlib.import_module("ale_py.roms")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    return ale
