"""The shape of an agent's actor or critic."""

import dataclasses

import flax.linen as nn

from jaxrl.core.spec import EnvSpec
from jaxrl.networks.cnn import Vision
from jaxrl.networks.default import Network
from jaxrl.networks.inputs import inputs_of
from jaxrl.networks.mlp import Style


@dataclasses.dataclass(frozen=True)
class Architecture:
    """What an agent's settings say of its actor or its critic, from `Agent.make_architecture`.

    `dataclasses.replace` gives a variant, such as other `hidden` sizes for a further network.

    Attributes:
        hidden: The sizes of the hidden layers.
        module: The user's Flax module, which takes the place of the default network.
    """

    hidden: tuple[int, ...]
    module: nn.Module | None
    style: Style
    vision: Vision
    default_network: type[Network]

    def build(self, spec: EnvSpec, outputs: int, *, privileged: bool = False) -> nn.Module:
        """The `module`, or else the default network for the spec's observations.

        The network maps `[batch, ...]` observations, and any further `[batch, n]` arrays such as
        actions, to `[batch, outputs]`. It reads a `privileged_state` only if it is `privileged`.
        """
        if self.module is not None:
            return self.module
        inputs = inputs_of(spec, privileged=privileged)
        return self.default_network(inputs, self.vision, self.hidden, outputs, self.style)
