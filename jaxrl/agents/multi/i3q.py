"""A Q-learner that models its opponent in a repeated game, and the players that it meets."""

import functools
from typing import ClassVar, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike

from jaxrl.agents.base import Agent, Rate
from jaxrl.agents.multi.base import MultiAgent, MultiAgentState, mean_where
from jaxrl.agents.parts.exploration import DiscreteExploration, explore_choices
from jaxrl.agents.parts.learner import Learner
from jaxrl.core.counters import Clock
from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import (
    ACTING,
    GONE,
    GROUPS,
    OPPONENT_MOVES,
    OWN_MOVES,
    STATUS,
    MultiAgentSpec,
)
from jaxrl.core.settings import static, traced
from jaxrl.core.spaces import ArraySpace, Discrete, array_spaces
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import TD_ERROR, Batch, Key, Metrics, PyTree
from jaxrl.core.values import FRACTION, NON_NEGATIVE, SIZE
from jaxrl.losses import polyak, td_target
from jaxrl.networks.opponent import ActionValues, OpponentModel
from jaxrl.ops.distributions import Categorical, pick

Player = Literal["i3q", "stateless", "constant", "alternating", "tit_for_tat"]
_LEARNERS = ("i3q", "stateless")


def prediction_loss(logits: jax.Array, move: jax.Array, counts: jax.Array) -> jax.Array:
    """The `[batch]` cross-entropy of `[batch, n]` logits to the opponent's moves."""
    chex.assert_shape(logits, (*move.shape, None))
    return jnp.where(counts, -Categorical(logits).log_prob(move), 0.0)


def fixed_move(kind: Player, obs: PyTree, constant: int) -> jax.Array:
    """The `[batch]` moves of a player who does not learn. The other two open with 0."""
    last_move, opponent = obs[OWN_MOVES][:, -1], obs[OPPONENT_MOVES][:, -1]
    if kind == "constant":
        return jnp.full(len(last_move), constant, jnp.int32)
    move = jnp.roll(last_move, 1, axis=1) if kind == "alternating" else opponent
    return jnp.remainder(Categorical(move).mode(), last_move.shape[1])


class PlayerState(struct.PyTreeNode):
    """A learner's network, and the slow copy that it acts on."""

    network: Learner
    target: PyTree


class I3QState(MultiAgentState):
    """The state of I3Q, with an entry for each player who learns."""

    players: dict[str, PlayerState]


class I3Q(DiscreteExploration, MultiAgent[I3QState]):
    """Q-learning with a model of the opponent, for repeated games of two.

    After "Implicit Intent Inference with Action Trajectories in Multi-agent Reinforcement
    Learning". An LSTM learns logits of the opponent's next move from its last ones. A Q network on
    those logits, without their gradient, regresses on the reward.
    """

    takes_fused_keys = True
    network_settings: ClassVar[tuple[str, ...]] = (
        *Agent.network_settings, "player", "opponent", "lstm_size",
    )  # fmt: skip

    gamma: float = 0.0
    learning_rate: Rate = 1e-2
    batch_size: int = 200
    hidden: tuple[int, ...] = (8,)
    tau: float = 0.01
    replay_size: int = 10_000
    warmup_steps: int = 1000

    player: Player = static("i3q", "Strategy of the first agent, the row player.")
    opponent: Player = static("i3q", "Strategy of the second agent, the column player.")
    constant_move: int = static(0, "Action of a `constant` player.", NON_NEGATIVE)
    lstm_size: int = static(4, "LSTM units of the opponent model.", SIZE)
    epsilon: float = traced(0.1, "Probability of a random action.", FRACTION)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("actor", "critic", "cnn", "cnn_features"):
            if getattr(self, name) is not None:
                raise InputError(f"I3Q has one network of its own per player, and takes no {name}")
        if self.normalize_obs:
            raise InputError("I3Q observes one-hot moves, so it takes no normalize_obs")

    def init(self, key: Key, spec: EnvSpec) -> I3QState:
        """Draws the learners' networks; the targets start as copies."""
        spec, players = self._game(spec), {}
        for index, (name, kind) in enumerate(self._kinds(spec).items()):
            moves = _moves(spec, name)
            if kind == "constant" and self.constant_move >= moves:
                raise InputError(f"constant_move must be below {moves}, the moves that {name} has")
            if kind in _LEARNERS:
                history = jnp.zeros((1, 1, _moves(spec, _other(spec, name))), jnp.float32)
                params = self._module(spec, name).init(jax.random.fold_in(key, index), history)
                network = self.init_learner(params, is_critic=True)
                players[name] = PlayerState(network, jax.tree.map(jnp.copy, params))
        return I3QState(spec, self.init_normalizer(spec), Clock.at(0), players)

    def act(
        self,
        state: I3QState,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[PyTree, PyTree, PyTree]:
        """Learners act on their targets, and only they explore."""
        seen, q_values, moves = state.spec.unstack(obs[GROUPS]), self.q_values(state, obs), {}
        for index, (name, kind) in enumerate(self._kinds(state.spec).items()):
            if kind not in _LEARNERS:
                moves[name] = fixed_move(kind, seen[name], self.constant_move)
            elif explore:
                player_key = jax.random.fold_in(key, index)
                moves[name] = explore_choices(self, q_values[name], player_key, self.epsilon)
            else:
                moves[name] = Categorical(q_values[name]).mode()
        return state.spec.stack(moves), (), carry

    def update(
        self, state: I3QState, batch: Batch, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[I3QState, Metrics]:
        """One step of each learner's network and target."""
        batch = self.prepare(state, batch)
        players = {}
        metrics: Metrics = {}
        td_errors = []
        for name, player in state.players.items():
            loss = functools.partial(self._loss, state.spec, name, batch, player.target)
            network, of_player = self.minimize(
                loss, player.network, step, is_critic=True, weight=batch.weight
            )
            players[name] = PlayerState(network, polyak(player.target, network.params, self.tau))
            if TD_ERROR in of_player:
                td_errors.append(of_player.pop(TD_ERROR))
            metrics |= {f"{metric}/{name}": value for metric, value in of_player.items()}
        if td_errors:
            metrics[TD_ERROR] = jnp.stack(td_errors)
        return state.replace(players=players, updates=state.updates.add(1)), metrics

    def q_values(self, state: I3QState, obs: PyTree) -> dict[str, jax.Array]:
        """The `[batch, move]` values that each learner acts on."""
        return {name: values for name, (values, _) in self._of_targets(state, obs).items()}

    def predict(self, state: I3QState, obs: PyTree) -> dict[str, jax.Array]:
        """Each modelling player's `[batch, move]` probabilities of its opponent's next move."""
        outputs = self._of_targets(state, obs).items()
        return {name: jax.nn.softmax(logits) for name, (_, logits) in outputs if logits is not None}

    def _of_targets(self, state: I3QState, obs: PyTree) -> dict[str, PyTree]:
        obs = state.see(obs)
        return {
            x: self._apply(state.spec, x, player.target, obs) for x, player in state.players.items()
        }

    def _loss(
        self, spec: MultiAgentSpec, name: str, batch: Batch, slow: PyTree, params: PyTree
    ) -> tuple[jax.Array, Metrics]:
        place = spec.agents.index(name)
        moves = spec.unstack(batch.action)
        counts = (batch.obs[STATUS] == ACTING).all(axis=1)
        discount = jnp.where(batch.next_obs[STATUS][:, place] == GONE, 0.0, batch.discount)
        next_value = self._apply(spec, name, slow, batch.next_obs)[0].max(axis=1)
        target = td_target(batch.reward[:, place], discount, next_value)
        q_values, logits = self._apply(spec, name, params, batch.obs)
        td_error = jnp.where(counts, pick(q_values, moves[name]) - target, 0.0)
        if logits is None:
            # Squared, so that the values are the mean payoffs, as those of tabular Q-learning.
            return td_error**2, {"critic_loss": jnp.mean(td_error**2), TD_ERROR: td_error}
        theirs = moves[_other(spec, name)]
        critic_loss = optax.huber_loss(td_error)
        model_loss = prediction_loss(logits, theirs, counts)
        return critic_loss + model_loss, {
            "critic_loss": critic_loss.mean(),
            "prediction_loss": model_loss.mean(),
            "prediction_accuracy": mean_where(counts, logits.argmax(axis=1) == theirs),
            TD_ERROR: td_error,
        }

    def _apply(self, spec: MultiAgentSpec, name: str, params: PyTree, obs: PyTree) -> PyTree:
        history = spec.unstack(obs[GROUPS])[name][OPPONENT_MOVES]
        return self._module(spec, name).apply(params, history)

    def _module(self, spec: MultiAgentSpec, name: str) -> nn.Module:
        if self._kinds(spec)[name] == "stateless":
            return ActionValues(_moves(spec, name))
        critic = self.make_architecture(is_critic=True)
        return OpponentModel(self.lstm_size, critic.hidden, _moves(spec, name), critic.style)

    def _kinds(self, spec: MultiAgentSpec) -> dict[str, Player]:
        return dict(zip(spec.agents, (self.player, self.opponent), strict=True))

    def _game(self, given: EnvSpec) -> MultiAgentSpec:
        spec = self._multi_agent_spec(given)

        def is_player(name: str) -> bool:
            parts = array_spaces(spec.agent_spec(name).observation_space)
            return all(
                _has_moves(parts.get((key,)), spec.agent_spec(mover).flat_action_space)
                for key, mover in ((OWN_MOVES, name), (OPPONENT_MOVES, _other(spec, name)))
            )

        if not (len(spec.agents) == 2 and all(map(is_player, spec.agents))):
            raise InputError(
                f"I3Q needs a repeated game of two players, who observe one-hot {OWN_MOVES} and "
                f"{OPPONENT_MOVES}, such as MatrixGame-v0; for {', '.join(spec.agents)}, use maddpg"
            )
        return spec


def _has_moves(seen: ArraySpace | None, actions: ArraySpace) -> bool:
    return seen is not None and isinstance(actions, Discrete) and seen.shape[1:] == (actions.n,)


def _other(spec: MultiAgentSpec, name: str) -> str:
    return spec.agents[1 - spec.agents.index(name)]


def _moves(spec: MultiAgentSpec, name: str) -> int:
    space = spec.agent_spec(name).flat_action_space
    assert isinstance(space, Discrete)
    return space.n
