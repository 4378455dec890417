"""Fits a general preset to an environment and to the settings that the user gives.

`docs/choosing.md` states these rules. They read the spec and the step's duration, and no task's
name.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrl.core.spaces import Choices, array_spaces
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import DESIRED_GOAL
from jaxrl.envs.families import AnyEnv, family_of
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.suites import SUITES
from jaxrl.envs.wrappers import steps_per_action

Values = dict[str, Any]

# The settings that determine the cost of a step, and that depend on `steps`.
SIZES = "num_envs", "update_every", "updates_per_step", "batch_size"
# The presets were tuned on actions that last at least half this many seconds.
_ACTION_SECONDS = 0.035
_MOST_STRETCH = 8
# Without an action repeat, a longer horizon teaches Gymnasium's hopper to stand still.
_MOST_MJX_STRETCH = 2
_CONTROL_SUITE_REPEAT = 2
# Larger observations get fewer steps and a smaller replay buffer.
_SMALL_OBSERVATION = 128
_ON_ACCELERATORS = {"num_envs": 8, "batch_size": 8, "warmup_steps": 4, "replay_size": 4, "steps": 4}
# Enough to batch all of a run's evaluations into one call.
_EVAL_BATCH = 11
_SMALLEST_MINIBATCH = 64
# For each setting that the user may give, the preset's settings that would conflict with it.
_GIVE_WAY = {
    "critic": ("num_critics",),
    "hidden": ("critic_hidden",),
    "noise": ("noise_steps", "noise_scale", "min_noise_scale"),
    "noise_scale": ("min_noise_scale",),
    "target_entropy": ("final_target_entropy",),
    "train_episode_steps": ("short_episodes",),
    "tune_temperature": ("normalize_reward",),
    "value_min": ("normalize_reward",),
}


class GeneralPreset(NamedTuple):
    """An algorithm's settings for any task, as `presets.toml` has them for a CPU.

    Attributes:
        is_asked: Whether the user named this preset. Only then does a Python environment get it.
    """

    settings: Values
    on_accelerator: bool
    is_asked: bool

    def fit(self, env: AnyEnv, given: Mapping[str, Any], whole_episodes: bool = False) -> Values:
        """The preset adapted to `env` and to the `given` agent and run settings."""
        if isinstance(env, HostEnv) and not self.is_asked:
            return {}
        unfit = {name for setting in given for name in _GIVE_WAY.get(setting, ())}
        # An episode that was cut short would count as a failure, or as a cheap one.
        if isinstance(env, HostEnv) or env.spec.has_part(DESIRED_GOAL) or whole_episodes:
            unfit.add("short_episodes")
        actions = [spec.flat_action_space for spec in env.spec.each_agent]
        if any(isinstance(space, Choices) for space in actions) or "head" not in self.settings:
            # The user's actor or head may have replaced the one that the noise was tuned to.
            unfit |= {"head", "initial_log_std"}
        settings = {name: x for name, x in self.settings.items() if name not in unfit}
        settings |= _for_duration(settings, _steps_per_tuned_action(env))
        settings |= _for_actions(settings, max(space.size for space in actions))
        if self.on_accelerator:
            settings |= _scaled(settings, _ON_ACCELERATORS) | {"eval_batch": _EVAL_BATCH}
        return settings | _sizes(settings, env.spec, given)


def suite_action_repeat(env_id: str | None, env: AnyEnv) -> int:
    """The action repeat for a benchmark suite's task, or else 1. `env` has no repeat yet."""
    if env_id in SUITES["dm_control"]:
        repeat = _CONTROL_SUITE_REPEAT
    elif env_id in SUITES["brax"]:
        repeat = _steps_per_tuned_action(env)
    else:
        return 1
    return math.gcd(repeat, env.spec.max_episode_steps or 1)


def _steps_per_tuned_action(env: AnyEnv) -> int:
    if isinstance(env, HostEnv):
        return 1
    seconds = getattr(env, "dt", None)
    if not (isinstance(seconds, float) and seconds > 0):
        return 1
    most = _MOST_MJX_STRETCH if family_of(env) == "mjx" else _MOST_STRETCH
    return min(max(int(_ACTION_SECONDS / seconds / steps_per_action(env)), 1), most)


def _for_duration(settings: Values, stretch: int) -> Values:
    """Settings that keep the horizons in seconds when steps are `stretch` times shorter."""
    decays = settings.keys() & {"gamma", "gae_lambda"}
    lengths = dict.fromkeys(("n_step", "noise_steps", "short_episodes"), stretch)
    return _scaled(settings, lengths) | {x: round(settings[x] ** (1 / stretch), 5) for x in decays}


def _for_actions(settings: Values, size: int) -> Values:
    """Entropy targets and noise scaled by action size: entropy adds up, and wide noise blurs."""
    factors = {"target_entropy": size, "final_target_entropy": size, "initial_log_std": 1 / size}
    return {x: round(settings[x] * factors[x], 3) for x in factors if x in settings}


def _scaled(settings: Values, factors: Mapping[str, float]) -> Values:
    numbers = (x for x in factors if isinstance(settings.get(x), int | float))
    return {x: math.ceil(settings[x] * factors[x]) for x in numbers}


def _sizes(preset: Values, spec: EnvSpec, given: Mapping[str, Any]) -> Values:
    """The run's sizes. A quarter of the steps gives half the environments and half the updates."""
    observed = sum(space.size for space in array_spaces(spec.observation_space).values())
    smallness = min(_SMALL_OBSERVATION / observed, 1)
    length = math.sqrt(smallness) * min(given.get("num_envs", math.inf) / preset["num_envs"], 1)
    steps = given.get("steps", int(float(f"{preset['steps'] * length:.3g}")))
    share = min(math.sqrt(steps / preset["steps"]), 1)
    usual_envs = 2 ** max(math.ceil(math.log2(preset["num_envs"] * share)), 0)
    if "replay_size" not in preset:
        return {"steps": steps} | _rollout_sizes(preset, usual_envs, given)

    update_every = given.get("update_every", 1)
    capacity = given.get("replay_size", int(preset["replay_size"] * smallness))
    # A buffer must hold several steps of each environment, for the n-step returns.
    num_envs = given.get("num_envs", min(usual_envs, _power_of_two(capacity / update_every / 32)))
    arrivals = num_envs * update_every
    updates = round(preset["updates_per_step"] * arrivals / usual_envs)
    return {
        "steps": steps,
        "num_envs": num_envs,
        "updates_per_step": min(max(updates, 1), arrivals),
        "replay_size": max(capacity, arrivals),
        "warmup_steps": min(round(preset["warmup_steps"] * share), steps // 4),
    }


def _rollout_sizes(preset: Values, usual_envs: int, given: Mapping[str, Any]) -> Values:
    """On-policy sizes that keep the rollout size and the minibatch count, which must divide it."""
    rows = usual_envs * preset["update_every"]
    length = given.get("sequence_length") or 1
    batch_size = given.get("batch_size", 1)
    if update_every := given.get("update_every"):
        num_envs = _power_of_two(min(rows / update_every, usual_envs))
        num_envs = _round_up(num_envs, batch_size // math.gcd(batch_size, update_every))
        num_envs = given.get("num_envs", num_envs)
    else:
        num_envs = given.get("num_envs", usual_envs)
        multiple = math.lcm(batch_size // math.gcd(batch_size, num_envs), length, 16)
        update_every = _round_up(max(rows / num_envs, preset["update_every"]), multiple)

    rows = num_envs * update_every
    minibatches = preset["num_envs"] * preset["update_every"] // preset["batch_size"]
    wanted = max(rows / minibatches, _SMALLEST_MINIBATCH)
    # A minibatch must split evenly over devices, and into a recurrent policy's sequences.
    unit = math.lcm(math.gcd(rows, _SMALLEST_MINIBATCH), length)
    sizes = [rows // count for count in range(1, 4 * minibatches) if rows % (count * unit) == 0]
    batch_size = min(sizes, key=lambda size: abs(math.log(size / wanted)), default=rows)
    return {"num_envs": num_envs, "update_every": update_every, "batch_size": batch_size}


def _power_of_two(most: float) -> int:
    return 1 << max(int(most).bit_length() - 1, 0)


def _round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
