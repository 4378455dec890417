"""The settings of PPO's networks, and the networks that they give."""

import dataclasses
from typing import Any, ClassVar, Literal

from jaxrl.agents.base import Agent, AnyModule, State
from jaxrl.agents.on_policy import OnPolicyAgent
from jaxrl.core.actions import Mixed
from jaxrl.core.errors import InputError
from jaxrl.core.settings import static, traced
from jaxrl.core.spaces import Choices, Discrete
from jaxrl.core.spec import EnvSpec
from jaxrl.core.values import SIZE, or_default
from jaxrl.networks.actor_and_critic import ActorAndCritic
from jaxrl.networks.default import Encoder, Network, Trunk, images_among
from jaxrl.networks.heads import (
    BetaHead,
    CategoricalHead,
    ContinuousHead,
    GaussianHead,
    Head,
    HybridHead,
    MultiCategoricalHead,
    TanhGaussianHead,
)
from jaxrl.networks.inputs import Inputs, inputs_of
from jaxrl.networks.recurrent import Cell, make_cell
from jaxrl.networks.symmetric import Symmetric


class PolicyAndValueAgent(OnPolicyAgent[State]):
    """An agent with an `ActorAndCritic`."""

    network_settings: ClassVar[tuple[str, ...]] = (
        *Agent.network_settings, "head", "share_cnn", "trunk_hidden", "recurrent", "recurrent_size",
    )  # fmt: skip
    module_settings: ClassVar[tuple[str, ...]] = (*Agent.module_settings, "trunk", "recurrent")
    takes_mixed_actions: ClassVar[bool] = True

    head: Literal["categorical", "gaussian", "tanh_gaussian", "beta"] | None = static(
        None, "The policy's distribution. Default: categorical or gaussian, by the action space."
    )
    initial_log_std: float = traced(0.0, "Initial log standard deviation of the Gaussian policy.")
    share_cnn: bool = static(True, "Whether the default actor and critic share their CNN.")
    trunk_hidden: tuple[int, ...] = static(
        (), "Sizes of the layers that actor and critic share, before their `hidden` ones.", SIZE
    )
    trunk: AnyModule | None = static(None, "A Flax module that actor and critic share.")
    recurrent: Cell | AnyModule | None = static(
        None, "A recurrent cell before the `hidden` layers: `gru`, `lstm` or a Flax cell."
    )
    recurrent_size: int = static(64, "Size of the hidden state of `gru` and `lstm`.", SIZE)

    def _networks(self, spec: EnvSpec) -> ActorAndCritic | Symmetric:
        if spec.agents:
            raise InputError("this method is for one policy: pass a group's `state.groups[name]`")
        of_actor = self.make_architecture()
        of_critic = self.make_architecture(is_critic=True)
        vision = dataclasses.replace(of_actor.vision, orthogonal=True)
        public = inputs_of(spec, privileged=False)
        shared: Any = self.trunk
        if shared is None and self.trunk_hidden:
            shared = Trunk(public, vision, self.trunk_hidden, of_actor.style)
        has_trunk = shared is not None

        read: Inputs = public if has_trunk else ()
        has_defaults = self.recurrent is not None or (self.actor is None and self.critic is None)
        if self.share_cnn and has_defaults and not has_trunk:
            read = images_among(public, vision)
            shared = Encoder(read, vision) if read else None
        unread = {
            "actor": tuple(part for part in public if part not in read),
            "critic": tuple(part for part in inputs_of(spec, privileged=True) if part not in read),
        }

        cell: Any = self.recurrent
        if isinstance(cell, str):
            cell = make_cell(cell, self.recurrent_size)
        branches = {}
        if cell is not None:
            for name in ["actor"] if has_trunk else ["actor", "critic"]:
                branches[name] = Encoder(unread[name], vision)
                unread[name] = ()

        head = self._head(spec)
        actor = Network(unread["actor"], vision, of_actor.hidden, head.inputs, of_actor.style, 0.01)
        critic = Network(unread["critic"], vision, of_critic.hidden, 1, of_critic.style, 1.0)
        networks = ActorAndCritic(
            spec,
            actor=or_default(of_actor.module, actor),
            head=head,
            critic=or_default(of_critic.module, critic),
            shared=shared,
            cell=cell,
            branches=branches,
        )
        return Symmetric(networks, spec.mirror) if spec.mirror else networks

    def _head(self, spec: EnvSpec) -> Head:
        space = spec.flat_action_space
        if self.head is not None and (self.head == "categorical") != isinstance(space, Choices):
            raise InputError(
                f"the {self.head} head cannot give actions in {spec.action_space}; leave head unset"
            )
        if isinstance(space, Discrete):
            return CategoricalHead(space.n)
        if isinstance(space, Choices):
            return MultiCategoricalHead(space.counts)
        if isinstance(space, Mixed):
            choices = MultiCategoricalHead(space.counts)
            return HybridHead(choices, self._continuous_head(space.continuous))
        return self._continuous_head(space.size)

    def _continuous_head(self, size: int) -> ContinuousHead:
        if self.head == "beta":
            return BetaHead(2 * size)
        if self.head == "tanh_gaussian":
            return TanhGaussianHead(2 * size, self.initial_log_std)
        return GaussianHead(size, self.initial_log_std)
