"""Multi-agent DDPG."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl.agents.base import Agent, Loss, Rate
from jaxrl.agents.multi.actions import Actions
from jaxrl.agents.multi.base import MultiAgent, MultiAgentState, mean_where
from jaxrl.agents.multi.networks import TeamNetworks, encode
from jaxrl.agents.multi.teams import Team, by_group, form_teams, map_rows
from jaxrl.agents.parts.exploration import ActionNoise, add_noise, initial_noise
from jaxrl.agents.parts.learner import Learner
from jaxrl.core.counters import Clock
from jaxrl.core.multi_agent import ACTING, GONE, STATUS, MultiAgentSpec
from jaxrl.core.settings import static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import TD_ERROR, Batch, Key, Metrics, PyTree
from jaxrl.core.values import NON_NEGATIVE, POSITIVE, or_default
from jaxrl.losses import polyak, td_target
from jaxrl.networks.inputs import Inputs, inputs_of
from jaxrl.networks.joint import JointNetwork
from jaxrl.networks.modes import for_acting


def actor_loss(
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


class MADDPG(ActionNoise, MultiAgent[MADDPGState]):
    """MADDPG, for several agents (Lowe et al. 2017, arXiv:1706.02275).

    Agent i's critic regresses on y = r_i + discount * Q_i'(o', mu_1'(o_1'), mu_2'(o_2'), ...),
    where primes on networks mark targets. Its actor then ascends Q_i through its own action alone.
    """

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

        spec, teams = self._multi_agent_spec(spec), {}
        for index, (name, team) in enumerate(self._teams(spec).items()):
            keys = jax.random.split(jax.random.fold_in(key, index), len(team.seats))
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
        batch = self.prepare(state, batch)
        spec = state.spec
        acts = batch.obs[STATUS] == ACTING
        goes_on = batch.next_obs[STATUS] != GONE
        actors = {name: team.actor.params for name, team in state.teams.items()}
        targets = {name: team.actor_target for name, team in state.teams.items()}
        taken = partners = encode(spec, batch.action, acts)
        key = self.replica_key(key)
        next_key, partner_key, target_key, critic_key = jax.random.split(key, 4)
        fixed = self.in_inference_mode
        next_action = self._policy(spec, targets, batch.next_obs, next_key, fixed)
        following = encode(spec, next_action, goes_on)
        if self.partner_actions == "policy":
            partners = encode(spec, self._policy(spec, actors, batch.obs, partner_key, fixed), acts)

        def learn(
            networks: TeamNetworks, own: TeamState, seats: jax.Array
        ) -> tuple[TeamState, Metrics]:
            team = networks.team

            def fit(params: PyTree, member: jax.Array) -> tuple[jax.Array, Metrics]:
                critic_target = fixed(own.critic_target, team.key_of(target_key, member))
                next_value = networks.q_value(critic_target, batch.next_obs, following, member)
                discount = jnp.where(team.column(goes_on, member), batch.discount, 0.0)
                target = td_target(team.column(batch.reward, member), discount, next_value)
                q_value = networks.q_value(params, batch.obs, taken, member)
                counts = team.column(acts, member)
                td_error = jnp.where(counts, q_value - target, 0.0)
                metrics = {"q_value": mean_where(counts, q_value), TD_ERROR: jnp.abs(td_error)}
                return td_error**2, metrics

            def ascend(params: PyTree, member: jax.Array) -> tuple[jax.Array, Metrics]:
                outputs = networks.outputs(params, batch.obs, member)
                mask, own_key = networks.mask(batch.obs, member), team.key_of(key, member)
                action = team.actions.relaxed(outputs, mask, own_key, self.gumbel_temperature)
                q_params = fixed(critic.params, team.key_of(critic_key, member))
                q_value = networks.q_value(q_params, batch.obs, partners, member, action)
                counts = team.column(acts, member)
                loss = actor_loss(q_value, outputs, self.logit_penalty, counts)
                return loss, {"actor_loss": loss}

            critic, of_critic = self.minimize(
                _over(seats, fit),
                own.critic,
                step,
                is_critic=True,
                name="critic_loss",
                weight=batch.weight,
                key=key,
            )
            actor, of_actor = self.minimize(_over(seats, ascend), own.actor, step, key=key)
            moved = polyak(
                (own.actor_target, own.critic_target), (actor.params, critic.params), self.tau
            )
            return TeamState(actor, critic, *moved), of_critic | of_actor

        teams = {}
        metrics: Metrics = {}
        td_errors = []
        for name, team in self._teams(spec).items():
            of_network = functools.partial(learn, self._networks(team))
            teams[name], of_team = map_rows(of_network, state.teams[name], jnp.asarray(team.seats))
            if TD_ERROR in of_team:
                td_errors.append(of_team.pop(TD_ERROR))
            metrics |= {f"{metric}/{name}": values.mean() for metric, values in of_team.items()}
        if td_errors:
            metrics[TD_ERROR] = jnp.concatenate(td_errors)
        return state.replace(teams=teams, updates=state.updates.add(1)), metrics

    def q_values(self, state: MADDPGState, obs: PyTree, action: PyTree) -> dict[str, jax.Array]:
        """Each agent's `[batch]` values of a learner's raw observations and actions."""
        spec, teams, obs = state.spec, self._teams(state.spec), state.see(obs)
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
            own_key = team.key_of(key, member)
            outputs = networks.outputs(in_mode(params, own_key), obs, member)
            mask = networks.mask(obs, member)
            if draw and team.actions.are_choices:
                return team.actions.drawn(outputs, mask, own_key)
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

        joint, outputs, vision = self.joint_observations, team.actions.outputs, self._vision()
        actor: Any = self.make_network(team.spec, outputs)
        if joint:
            seen = inputs(all_agents=True, privileged=False)
            actor = JointNetwork(seen, vision, self.hidden, outputs, self._style)
        seen = inputs(all_agents=team.is_central or joint, privileged=True)
        critic: Any = JointNetwork(seen, vision, self._critic_hidden, 1, self._critic_style)
        actor = or_default(self.actor, actor)
        critic = or_default(self.critic, critic)
        return TeamNetworks(team, actor, critic, joint)


def _over(seats: jax.Array, loss: Callable[[PyTree, jax.Array], Any]) -> Loss:
    """One network's loss is the mean over the members that it plays."""

    def mean_loss(params: PyTree) -> Any:
        by_member = map_rows(functools.partial(loss, params), seats)
        return jax.tree.map(lambda leaf: leaf.mean(axis=0), by_member)

    return mean_loss
