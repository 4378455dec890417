"""The settings that every Gymnasium environment takes."""

from jaxrl.core.settings import Settings, static
from jaxrl.core.values import NON_NEGATIVE, SIZE


class HostOptions(Settings):
    """Any other setting goes to `gymnasium.make`."""

    max_episode_steps: int | None = static(None, "The time limit.", SIZE)
    action_repeat: int = static(1, "Steps that each action is held for.", SIZE)
    workers: int = static(0, "Processes that share the copies; 0 is the run's own.", NON_NEGATIVE)
    action_mask: bool = static(True, "Uses the mask in `info` or from `action_masks()`, if any.")
    success_terminates: bool | None = static(
        None, "Whether reaching the goal ends an episode. Default: the environment tells."
    )
