"""The settings that every Gymnasium environment takes."""

from jaxrl.core.settings import Settings, static
from jaxrl.core.values import NON_NEGATIVE, SIZE


class HostOptions(Settings):
    """Any other setting goes to `gymnasium.make`."""

    max_episode_steps: int | None = static(None, "Episode time limit, in steps.", SIZE)
    action_repeat: int = static(1, "Steps for which each action is repeated.", SIZE)
    workers: int = static(0, "Subprocesses that step the environments; 0 for none.", NON_NEGATIVE)
    action_mask: bool = static(
        True, "Use the action mask in `info` or from `action_masks()`, if any."
    )
    success_terminates: bool | None = static(
        None, "Whether reaching the goal ends an episode. Default: inferred."
    )
