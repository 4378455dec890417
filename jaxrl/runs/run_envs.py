"""Builds and chooses the environments in which a run's agents are played."""

from typing import Any

from jaxrl.core.values import or_default
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.param_settings import RANDOMIZE, is_randomization
from jaxrl.envs.physics.model_fields import RANDOMIZATION_FN
from jaxrl.envs.randomization import require_randomized
from jaxrl.envs.registry import EnvLike, remake_env
from jaxrl.envs.user_code import make_importable
from jaxrl.runs.config.settings import Config, read_env_settings
from jaxrl.runs.reuse import has_library_env


class RunEnvs:
    """A run's own environment, its variants, and others under the run's settings.

    Attributes:
        built: The training environment, or `None` until it is needed.
    """

    def __init__(self, config: Config, built: AnyEnv | None, *, was_randomized: bool) -> None:
        self.built = built
        self._config = config
        self._was_randomized = was_randomized
        self._is_shared = bool(built and physics_of(built) and has_library_env(config, built))

    def make(self, **changes: Any) -> Any:
        """The training environment, with `changes` applied to its settings."""
        if self._is_shared:
            # Later runs may take the same robot, so the user gets another.
            self.built = None
            self._is_shared = False
        if not changes:
            return self._for_training()
        changes = read_env_settings(changes)
        if self._config.env_id is None and self.built is not None:
            return remake_env(self.built, changes, {})
        return self._config.make_env(**changes)

    def choose(self, other: EnvLike, randomized: bool | None) -> AnyEnv:
        """The environment for the arguments `env` and `randomized` of `Run.evaluate`."""
        if self._config.is_own_env(other):
            return self.for_evaluation(randomized)
        make_importable([other], self._config.run.import_path)
        env = remake_env(other, {}, inherited=self._config.env_settings)
        return env if randomized is None else self._as_played(env, randomized)

    def for_evaluation(self, randomized: bool | None, **changes: Any) -> AnyEnv:
        """The run's evaluation environment. Changing a randomisation setting turns it on."""
        config = self._config
        if randomized is None and any(map(is_randomization, changes)):
            changed: AnyEnv = self.make(**changes)
            return changed
        # The nominal model needs no randomisation function, which a folder cannot store.
        is_built = self.built is None or bool(changes)
        is_lost = RANDOMIZATION_FN in config.lost_env_settings
        if is_built and is_lost and not or_default(randomized, config.run.eval_randomized):
            changes |= {RANDOMIZE: False, RANDOMIZATION_FN: None}
        env = self.make(**changes) if changes else self._for_training()
        return self._as_played(env, randomized)

    def _for_training(self) -> Any:
        self.built = self._config.make_env() if self.built is None else self.built
        return self.built

    def _as_played(self, env: AnyEnv, randomized: bool | None) -> AnyEnv:
        # Changed settings may have fixed every parameter that the run randomised.
        if randomized and not self._was_randomized:
            require_randomized(env)
        return self._config.eval_env(env, randomized)
