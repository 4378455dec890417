"""Multi-agent DDPG."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl.agents.base import Agent, Rate
from jaxrl.agents.multi.actions import Actions
from jaxrl.agents.multi.base import MultiAgent, MultiAgentState, mean_where
from jaxrl.agents.multi.networks import TeamNetworks, encode
from jaxrl.agents.multi.teams import Team, by_group, form_teams, map_rows
from jaxrl.agents.parts.exploration import ActionNoise, add_noise, initial_noise
from jaxrl.agents.parts.learner import Learner, Loss
from jaxrl.core.counters import Clock
from jaxrl.core.multi_agent import ACTING, GONE, STATUS, MultiAgentSpec
from jaxrl.core.settings import static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import TD_ERROR, Batch, Key, Metrics, PyTree
from jaxrl.core.values import NON_NEGATIVE, POSITIVE
from jaxrl.losses import polyak, td_target
from jaxrl.networks.default import JointNetwork
from jaxrl.networks.inputs import Inputs, inputs_of
from jaxrl.networks.modes import for_acting


def policy_loss(
    q_value: jax.Array, outputs: jax.Array, penalty: ArrayLike, acts: jax.Array
) -> jax.Array:
    """Minus the `[batch]` values, plus the penalty on the mean square of `[batch, n]` outputs."""
    chex.assert_shape(outputs, (*q_value.shape, None))
    return mean_where(acts, penalty * (outputs**2).mean(axis=1) - q_value)


class TeamState(struct.PyTreeNode):
    """Every leaf starts with an axis over the team's networks: one, or one for each member."""

    actor: Learner
    critic: Learner
    actor_target: PyTree
    critic_target: PyTree


class MADDPGState(MultiAgentState):
    """The state of MADDPG."""

    teams: dict[str, TeamState]


class JointBatch(NamedTuple):
    """A normalised batch with what all agents' losses share. Actions are as critics read them.

    Attributes:
        next_action: The target actors' actions.
        partner_action: The actions that an actor's loss holds fixed.
        acts: `[batch, agent]` flags of the agents that have acted.
        goes_on: `[batch, agent]` flags of the agents that are left afterwards.
        target_key: Draws the dropout of the target critics.
        critic_key: Draws the dropout of the critics in the actors' losses.
    """

    obs: PyTree
    action: PyTree
    reward: jax.Array
    discount: jax.Array
    next_obs: PyTree
    next_action: PyTree
    partner_action: PyTree
    acts: jax.Array
    goes_on: jax.Array
    weight: jax.Array | None
    target_key: Key
    critic_key: Key


class MADDPG(ActionNoise, MultiAgent[MADDPGState]):
    """MADDPG, for several agents (Lowe et al. 2017, arXiv:1706.02275).

    Agent i's critic regresses on y = r_i + discount * Q_i'(o', mu_1'(o_1'), mu_2'(o_2'), ...),
    where primes on networks mark targets. Its actor then ascends Q_i through its own action alone.
    """

    takes_fused_keys = True
    network_settings: ClassVar[tuple[str, ...]] = (
        *Agent.network_settings, "independent", "share_weights", "joint_observations",
    )  # fmt: skip

    gamma: float = 0.95
    learning_rate: Rate = 1e-2
    max_grad_norm: float | None = 0.5
    batch_size: int = 1024
    update_every: int = 100
    hidden: tuple[int, ...] = (128, 128)
    tau: float = 0.01
    warmup_steps: int = 25_600
    noise: Literal["gaussian", "ou"] = "ou"

    independent: tuple[str, ...] = static(
        (), "Agents or groups whose critics see no other agent, or `all`."
    )
    share_weights: bool = static(False, "Agents of one group share their actor and critic.")
    joint_observations: bool = static(False, "Whether all networks read all agents' observations.")
    partner_actions: Literal["policy", "replay"] = static(
        "policy", "Source of the other agents' actions in an actor's loss."
    )
    logit_penalty: float = traced(1e-3, "Weight of the actor's mean squared output.", NON_NEGATIVE)
    gumbel_temperature: float = traced(
        1.0, "Temperature of the Gumbel-softmax for discrete actions.", POSITIVE
    )

    def init(self, key: Key, spec: EnvSpec) -> MADDPGState:
        """Initialises the networks; the targets start as copies."""

        def start(networks: TeamNetworks, key: Key) -> TeamState:
            actor, critic = networks.init(key)
            return TeamState(
                self.init_learner(actor),
                self.init_learner(critic, is_critic=True),
                *jax.tree.map(jnp.copy, (actor, critic)),
            )

        spec = self._multi_agent_spec(spec)
        teams = {}
        for index, (name, team) in enumerate(self._teams(spec).items()):
            keys = jax.random.split(jax.random.fold_in(key, index), len(team.members_by_network))
            teams[name] = map_rows(functools.partial(start, self._networks(team)), keys)
        return MADDPGState(spec, self.init_normalizer(spec), Clock.at(0), teams)

    def init_carry(self, num_envs: int, spec: EnvSpec | None = None) -> PyTree:
        """OU noise at rest, `[env, member, action_size]` for each group with continuous actions."""
        return {
            name: initial_noise(self, group.spec, num_envs, len(group.agents))
            for name, group in self._multi_agent_spec(spec).groups.items()
            if not Actions(group.spec).are_choices
        }

    def act(
        self,
        state: MADDPGState,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[PyTree, PyTree, PyTree]:
        """Explores by drawing choices from their softmax, and by adding noise to other actions."""
        actors = {name: team.actor.params for name, team in state.teams.items()}
        choice_key, noise_key = jax.random.split(key)
        in_mode = functools.partial(for_acting, explore=explore)
        action = self._policy(state.spec, actors, state.see(obs), choice_key, in_mode, draw=explore)
        carry = dict(carry)
        for index, name in enumerate(sorted(carry) if explore else ()):
            key = jax.random.fold_in(noise_key, index)
            action[name], carry[name] = add_noise(
                self, action[name], carry[name], key, state.updates
            )
        return action, (), carry

    def update(
        self, state: MADDPGState, batch: Batch, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[MADDPGState, Metrics]:
        """One step of every critic, actor and target, all on the same rows."""
        key = self.replica_key(key)
        joint = self._joint_batch(state, self.prepare(state, batch), key)
        teams = {}
        metrics: Metrics = {}
        td_errors = []
        for name, team in self._teams(state.spec).items():
            update = functools.partial(
                self._update_networks, self._networks(team), joint, key, step
            )
            members = jnp.asarray(team.members_by_network)
            teams[name], of_team = map_rows(update, state.teams[name], members)
            if TD_ERROR in of_team:
                td_errors.append(of_team.pop(TD_ERROR))
            metrics |= {f"{metric}/{name}": values.mean() for metric, values in of_team.items()}
        if td_errors:
            metrics[TD_ERROR] = jnp.concatenate(td_errors)
        return state.replace(teams=teams, updates=state.updates.add(1)), metrics

    def q_values(self, state: MADDPGState, obs: PyTree, action: PyTree) -> dict[str, jax.Array]:
        """Each agent's `[batch]` values of a learner's raw observations and actions."""
        spec = state.spec
        teams = self._teams(spec)
        obs = state.see(obs)
        encoded = encode(spec, action, obs[STATUS] == ACTING)

        def q_value(team: Team, params: PyTree, member: jax.Array) -> jax.Array:
            return self._networks(team).q_value(params, obs, encoded, member)

        values = {
            name: team.over_members(
                functools.partial(q_value, team), state.teams[name].critic.params
            )
            for name, team in teams.items()
        }
        return spec.unstack(by_group(teams, values))

    def _update_networks(
        self,
        networks: TeamNetworks,
        batch: JointBatch,
        key: Key,
        step: ArrayLike | None,
        state: TeamState,
        members: jax.Array,
    ) -> tuple[TeamState, Metrics]:
        """One step of the critic, the actor and the targets that play these members."""
        critic_loss = functools.partial(self._critic_loss, networks, state, batch)
        critic, critic_metrics = self.minimize(
            _mean_over(members, critic_loss),
            state.critic,
            step,
            is_critic=True,
            name="critic_loss",
            weight=batch.weight,
            key=key,
        )
        state = state.replace(critic=critic)

        actor_loss = functools.partial(self._actor_loss, networks, state, batch, key)
        actor, actor_metrics = self.minimize(
            _mean_over(members, actor_loss), state.actor, step, key=key
        )
        state = state.replace(
            actor=actor,
            actor_target=polyak(state.actor_target, actor.params, self.tau),
            critic_target=polyak(state.critic_target, critic.params, self.tau),
        )
        return state, critic_metrics | actor_metrics

    def _td_target(
        self, networks: TeamNetworks, state: TeamState, batch: JointBatch, member: jax.Array
    ) -> jax.Array:
        """A member's `[batch]` targets y. Its episode may end before the others' do."""
        team = networks.team
        params = self.in_inference_mode(state.critic_target, team.key_of(batch.target_key, member))
        next_value = networks.q_value(params, batch.next_obs, batch.next_action, member)
        discount = jnp.where(team.column(batch.goes_on, member), batch.discount, 0.0)
        return td_target(team.column(batch.reward, member), discount, next_value)

    def _critic_loss(
        self,
        networks: TeamNetworks,
        state: TeamState,
        batch: JointBatch,
        params: PyTree,
        member: jax.Array,
    ) -> tuple[jax.Array, Metrics]:
        """A member's `[batch]` losses (Q_i(o, a) - y)^2 of the critic's `params`, and metrics."""
        target = self._td_target(networks, state, batch, member)
        q_value = networks.q_value(params, batch.obs, batch.action, member)
        acts = networks.team.column(batch.acts, member)
        td_error = jnp.where(acts, q_value - target, 0.0)
        return td_error**2, {"q_value": mean_where(acts, q_value), TD_ERROR: jnp.abs(td_error)}

    def _actor_loss(
        self,
        networks: TeamNetworks,
        state: TeamState,
        batch: JointBatch,
        key: Key,
        params: PyTree,
        member: jax.Array,
    ) -> tuple[jax.Array, Metrics]:
        """A member's loss -Q_i(o, mu_i(o_i), its partners' actions) of the actor's `params`."""
        team = networks.team
        outputs = networks.outputs(params, batch.obs, member)
        mask = networks.mask(batch.obs, member)
        member_key = team.key_of(key, member)
        action = team.actions.relaxed(outputs, mask, member_key, self.gumbel_temperature)
        critic = self.in_inference_mode(state.critic.params, team.key_of(batch.critic_key, member))
        q_value = networks.q_value(critic, batch.obs, batch.partner_action, member, action)
        loss = policy_loss(q_value, outputs, self.logit_penalty, team.column(batch.acts, member))
        return loss, {"actor_loss": loss}

    def _joint_batch(self, state: MADDPGState, batch: Batch, key: Key) -> JointBatch:
        spec = state.spec
        next_key, partner_key, target_key, critic_key = jax.random.split(key, 4)
        acts = batch.obs[STATUS] == ACTING
        goes_on = batch.next_obs[STATUS] != GONE
        targets = {name: team.actor_target for name, team in state.teams.items()}
        next_action = self._policy(spec, targets, batch.next_obs, next_key, self.in_inference_mode)
        partners = batch.action
        if self.partner_actions == "policy":
            actors = {name: team.actor.params for name, team in state.teams.items()}
            partners = self._policy(spec, actors, batch.obs, partner_key, self.in_inference_mode)
        return JointBatch(
            obs=batch.obs,
            action=encode(spec, batch.action, acts),
            reward=batch.reward,
            discount=batch.discount,
            next_obs=batch.next_obs,
            next_action=encode(spec, next_action, goes_on),
            partner_action=encode(spec, partners, acts),
            acts=acts,
            goes_on=goes_on,
            weight=batch.weight,
            target_key=target_key,
            critic_key=critic_key,
        )

    def _policy(
        self,
        spec: MultiAgentSpec,
        actors: PyTree,
        obs: PyTree,
        key: Key,
        in_mode: Callable[[PyTree, Key], PyTree],
        *,
        draw: bool = False,
    ) -> dict[str, jax.Array]:
        """All agents' actions, from actors that `in_mode` marks. With `draw`, choices are drawn."""

        def act(team: Team, params: PyTree, member: jax.Array) -> jax.Array:
            networks = self._networks(team)
            member_key = team.key_of(key, member)
            outputs = networks.outputs(in_mode(params, member_key), obs, member)
            mask = networks.mask(obs, member)
            if draw and team.actions.are_choices:
                return team.actions.drawn(outputs, mask, member_key)
            return team.actions.mode(outputs, mask)

        teams = self._teams(spec)
        by_team = {
            x: teams[x].over_members(functools.partial(act, teams[x]), actors[x]) for x in teams
        }
        return by_group(teams, by_team)

    def _teams(self, spec: MultiAgentSpec) -> dict[str, Team]:
        return form_teams(spec, self.independent, self.share_weights)

    def _networks(self, team: Team) -> TeamNetworks:
        def inputs(*, all_agents: bool, privileged: bool) -> tuple[Inputs, ...]:
            groups = (team.of.groups[name] for name in team.seen(all_agents=all_agents))
            return tuple(inputs_of(group.spec, privileged=privileged) for group in groups)

        joint = self.joint_observations
        outputs = team.actions.outputs
        of_actor = self.make_architecture()
        actor = self.make_network(team.spec, outputs)
        if joint and of_actor.module is None:
            seen = inputs(all_agents=True, privileged=False)
            actor = JointNetwork(seen, of_actor.vision, of_actor.hidden, outputs, of_actor.style)
        of_critic = self.make_architecture(is_critic=True)
        critic = of_critic.module
        if critic is None:
            seen = inputs(all_agents=team.is_central or joint, privileged=True)
            critic = JointNetwork(seen, of_critic.vision, of_critic.hidden, 1, of_critic.style)
        return TeamNetworks(team, actor, critic, joint)


def _mean_over(members: jax.Array, loss: Callable[[PyTree, jax.Array], Any]) -> Loss:
    """One network's loss is the mean over the members that it plays."""

    def mean_loss(params: PyTree) -> Any:
        by_member = map_rows(functools.partial(loss, params), members)
        return jax.tree.map(lambda leaf: leaf.mean(axis=0), by_member)

    return mean_loss
