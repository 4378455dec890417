"""A stochastic policy and a value function, which may share a CNN or a trunk, and be recurrent."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PRIVILEGED, Key, PyTree
from jaxrl.networks.calls import apply_network, call_network, init_network
from jaxrl.networks.default import Encoder, Network
from jaxrl.networks.heads import Head
from jaxrl.networks.inputs import without_privileged
from jaxrl.networks.recurrent import Sequences, init_cell, initial_carry, run_cell
from jaxrl.ops.distributions import Distribution


class Seen(NamedTuple):
    """The observations, and the `[batch, n]` features for the actor and the critic, if any."""

    obs: PyTree
    actor: jax.Array | None
    critic: jax.Array | None


@dataclasses.dataclass(frozen=True)
class ActorAndCritic:
    """Passes normalised observations through any shared encoder and cell, then actor and critic.

    Attributes:
        spec: The environment's spec.
        actor: The network that outputs the inputs of the `head`.
        head: Turns the actor's outputs into an action distribution.
        critic: The value network.
        shared: An `Encoder` of the images, or a trunk. Its parameters count as the actor's.
        cell: The recurrent cell, or None.
        branches: Maps "actor" and "critic", if they have a cell, to the `Encoder` of the cell's
            inputs besides the shared features. A critic without an entry uses the actor's cell.
    """

    spec: EnvSpec
    actor: nn.Module
    head: Head
    critic: nn.Module
    shared: nn.Module | None
    cell: nn.Module | None
    branches: dict[str, Encoder]

    def init(self, key: Key) -> tuple[PyTree, PyTree]:
        """The actor's parameters and the critic's."""
        actor_key, critic_key = jax.random.split(key)
        obs = self.spec.example_obs(2)
        params = self._init_encoders(key, obs)
        actor = params["actor"] | {"head": self.head.init()}
        critic = params["critic"]
        if self.cell is not None:
            for index, (name, x) in enumerate(self._cell_inputs(actor, critic, obs).items()):
                cell = init_cell(self.cell, jax.random.fold_in(key, 5 + index), x)
                (actor if name == "actor" else critic)["cell"] = cell
        seen, _ = self.encode(actor, critic, obs, self.init_carry(2))
        actor["network"] = init_network(
            self.actor, actor_key, *self._for_actor(seen), size=self.head.inputs, role="actor"
        )
        network = init_network(
            self.critic, critic_key, *self._for_critic(seen), size=1, role="critic"
        )
        return actor, critic | {"network": network} if "critic" in self.branches else network

    def init_carry(self, rows: int) -> PyTree:
        """The hidden states at an episode's start, by branch; or `()` without a cell."""
        if self.cell is None:
            return ()

        def cell_inputs(key: Key) -> dict[str, jax.Array]:
            obs = self.spec.example_obs(1)
            params = self._init_encoders(key, obs)
            return self._cell_inputs(params["actor"], params["critic"], obs)

        inputs = jax.eval_shape(cell_inputs, jax.random.key(0))
        return {name: initial_carry(self.cell, rows, x.shape[1]) for name, x in inputs.items()}

    def encode(
        self,
        actor: PyTree,
        critic: PyTree | None,
        obs: PyTree,
        carry: PyTree = (),
        sequences: Sequences | None = None,
    ) -> tuple[Seen, PyTree]:
        """The inputs of `policy` and `value` for `[batch, ...]` observations, and the next carry.

        If `critic` is None, its cell does not run. `run_cell` describes the last two arguments.
        """
        if self.cell is None:
            features = self._shared_features(actor, obs)
            return Seen(obs, features, features), carry
        carry = dict(carry)
        outputs = {}
        for name, x in self._cell_inputs(actor, critic, obs).items():
            params = (actor if name == "actor" else critic)["cell"]  # type: ignore[index]
            carry[name], outputs[name] = run_cell(self.cell, params, carry[name], x, sequences)
        return Seen(obs, outputs["actor"], outputs.get("critic", outputs["actor"])), carry

    def policy(self, actor: PyTree, seen: Seen) -> Distribution:
        """The distribution over the allowed actions."""
        outputs = call_network(self.actor, actor["network"], *self._for_actor(seen))
        return self.head(actor["head"], outputs, self.spec.action_mask(seen.obs))

    def value(self, critic: PyTree, seen: Seen) -> jax.Array:
        """The `[batch]` values."""
        params = critic["network"] if "critic" in self.branches else critic
        return call_network(self.critic, params, *self._for_critic(seen))[:, 0]

    def _init_encoders(self, key: Key, obs: PyTree) -> dict[str, PyTree]:
        """The initial parameters of the shared encoder and of the cells' encoders."""
        params: dict[str, PyTree] = {"actor": {}, "critic": {}}
        if self.shared is not None:
            params["actor"]["encoder"] = init_network(
                self.shared, jax.random.fold_in(key, 2), without_privileged(obs), role="trunk"
            )
        for index, (name, encoder) in enumerate(self.branches.items()):
            variables = (
                encoder.init(jax.random.fold_in(key, 3 + index), obs) if encoder.inputs else {}
            )
            params[name]["cell_encoder"] = variables.get("params", {})
        return params

    def _shared_features(self, actor: PyTree, obs: PyTree) -> jax.Array | None:
        if self.shared is None:
            return None
        return call_network(self.shared, actor["encoder"], without_privileged(obs))

    def _cell_inputs(self, actor: PyTree, critic: PyTree, obs: PyTree) -> dict[str, jax.Array]:
        shared = self._shared_features(actor, obs)
        inputs = {}
        for name, encoder in self.branches.items():
            params = actor if name == "actor" else critic
            if params is None:
                continue
            parts = [] if shared is None else [shared]
            if encoder.inputs:
                parts.append(apply_network(encoder, params["cell_encoder"], obs))
            inputs[name] = jnp.concatenate(parts, axis=1)
        return inputs

    def _for_actor(self, seen: Seen) -> tuple[PyTree, ...]:
        return _arguments(self.actor, without_privileged(seen.obs), seen.actor)

    def _for_critic(self, seen: Seen) -> tuple[PyTree, ...]:
        arguments = _arguments(self.critic, seen.obs, seen.critic)
        has_it = (
            seen.critic is None or "critic" in self.branches or isinstance(self.critic, Network)
        )
        if has_it or not self.spec.has_part(PRIVILEGED):
            return arguments
        return *arguments, seen.obs[PRIVILEGED]


def _arguments(module: nn.Module, obs: PyTree, features: jax.Array | None) -> tuple[PyTree, ...]:
    """A network's inputs: features replace the observation, but a default network takes both."""
    if features is None:
        return (obs,)
    return (obs, features) if isinstance(module, Network) else (features,)
