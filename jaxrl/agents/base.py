"""What all agents have in common: the four functions, and the settings that share a name."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

import chex
import flax.linen as nn
import jax
import optax
from flax import struct
from jax.typing import ArrayLike

from jaxrl.agents.learner import Learner, OptimizerFactory
from jaxrl.agents.normalizer import Normalizer
from jaxrl.core.counters import Clock, Lockstep
from jaxrl.core.errors import InputError
from jaxrl.core.settings import Settings, static, traced
from jaxrl.core.spaces import Box
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Batch, Key, Metrics, PyTree, Transition
from jaxrl.core.values import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_FRACTION,
    SIZE,
    SIZE_OR_ZERO,
    Range,
    read_value,
)
from jaxrl.networks.cnn import Vision, read_layers
from jaxrl.networks.default import Network
from jaxrl.networks.inputs import inputs_of
from jaxrl.networks.mlp import Activation, Style
from jaxrl.ops.precision import Precision
from jaxrl.ops.returns import td_target
from jaxrl.ops.schedules import Decay, decay_factor

# The replay counts the frames of a step's two stacks in a byte.
MOST_STACKED_FRAMES = 128


class AgentState(struct.PyTreeNode):
    """What every agent's state starts with. The spec is static; all leaves are arrays."""

    spec: EnvSpec = struct.field(pytree_node=False)
    normalizer: Normalizer
    add_ons: dict[str, PyTree] = struct.field(default_factory=dict, kw_only=True)

    def see(self, obs: PyTree) -> PyTree:
        """Checks the shapes of `[batch, ...]` raw observations, and normalises them."""
        self.spec.assert_obs(obs, None)
        return self.normalizer.normalize_obs(obs)

    def learned(self) -> PyTree:
        """The networks and statistics: this state with `None` for optimisers and clocks."""

        def strip(part: Any) -> Any:
            if isinstance(part, Learner):
                return part.replace(optimizer_state=None)
            return None if isinstance(part, Lockstep) else part

        return jax.tree.map(strip, self, is_leaf=lambda part: isinstance(part, Learner | Lockstep))


class OffPolicyState(AgentState):
    """What the states of agents that learn Q values have in common."""

    critic: Learner
    critic_target: PyTree
    updates: Clock


State = TypeVar("State", bound=AgentState)
Value = TypeVar("Value")


def or_default(value: Value | None, default: Value) -> Value:
    """Like `value or default`, but safe for tracers, zeros and empty tuples."""
    return default if value is None else value


def _keyed_entries(by_key: Mapping[str, Any]) -> str:
    """Writes `{"map": ["8/4/2", "16/3/1"]}` as the command line does."""
    return ",".join(
        f"{key}:{','.join(read_value('cnn', layers, tuple[str, ...]))}"
        for key, layers in by_key.items()
    )


class Agent(Settings, Generic[State], abc.ABC):
    """A frozen pytree of settings with pure functions over a separate state.

    Unless it is an `OffPolicyAgent`, the loop hands `update` each fresh rollout once.
    """

    # The settings that give stored parameters their meaning.
    network_settings: ClassVar[tuple[str, ...]] = (
        "hidden", "critic_hidden", "activation", "cnn", "cnn_features", "cnn_activation",
        "layer_norm", "critic_layer_norm", "normalize_obs", "normalize_reward",
    )  # fmt: skip
    plays_several: ClassVar[bool] = False

    gamma: float = traced(0.99, "Discount factor.", FRACTION)
    learning_rate: float = traced(3e-4, "Step size of the optimiser.", POSITIVE)
    critic_learning_rate: float | None = traced(None, "Default: `learning_rate`.", POSITIVE)
    learning_rate_decay: Decay | None = static(None, "Takes both learning rates to 0.")
    schedule_steps: float | None = traced(None, "Length of the decay. Default: `steps`.", POSITIVE)
    max_grad_norm: float | None = traced(None, "Clips the gradient's global norm.", POSITIVE)
    adam_epsilon: float = traced(1e-8, "Epsilon of the default optimiser.", POSITIVE)
    batch_size: int = static(256, "Rows per gradient step.", SIZE)
    update_every: int = static(1, "Steps that each environment takes between updates.", SIZE)
    hidden: tuple[int, ...] = static((256, 256), "Widths of the hidden layers.", SIZE)
    critic_hidden: tuple[int, ...] | None = static(None, "Default: `hidden`.", SIZE)
    activation: Activation = static("relu", "Activation of the hidden layers.")
    layer_norm: bool = static(False, "Normalises the hidden layers before their activation.")
    critic_layer_norm: bool | None = static(None, "Default: `layer_norm`.")
    matmul_precision: Precision = static(None, "Of the default networks' products. Default: JAX's.")
    cnn: tuple[str, ...] | None = static(
        None,
        "Convolutions on images, as in `32/8/4,64/4/2`, or by key, as in `eye:16/4/2,map:8/3/1`. "
        "Default: by the image's size.",
    )
    cnn_features: int | None = static(
        None, "Width of the layer after them; 0 for none. Default: likewise.", SIZE_OR_ZERO
    )
    cnn_activation: Activation = static("relu", "Activation of those layers.")
    normalize_obs: bool = static(False, "Standardises observations, clipped to ±5.")
    normalize_reward: bool = static(False, "Scales rewards by the running return's deviation.")
    actor: nn.Module | None = static(None, "A Flax module in place of the default actor.")
    critic: nn.Module | None = static(None, "A Flax module in place of the default critic.")
    optimizer: OptimizerFactory | None = static(
        None, "A function from a learning rate to an optax transform. Default: Adam."
    )

    def __post_init__(self) -> None:
        if isinstance(self.optimizer, optax.GradientTransformation):
            raise InputError(
                "optimizer must be a function of the learning rate: "
                "pass optax.adam, not optax.adam(1e-3)"
            )
        if isinstance(self.cnn, Mapping):
            object.__setattr__(self, "cnn", _keyed_entries(self.cnn))
        super().__post_init__()
        self._vision()

    @abc.abstractmethod
    def init(self, key: Key, spec: EnvSpec) -> State:
        """Draws the networks and starts the optimisers."""

    def init_carry(self, num_envs: int, spec: EnvSpec | None = None) -> PyTree:
        """What `act` keeps per environment, as it is at the start of an episode.

        A carry whose shape depends on the spaces, as OU noise's does, needs `spec`.
        """
        return ()

    @abc.abstractmethod
    def act(
        self,
        state: State,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[PyTree, PyTree, PyTree]:
        """Chooses actions for `[env, ...]` raw observations.

        Args:
            state: From `init` or `update`.
            obs: `[env, *obs_shape]`, or a dict or tuple of such arrays.
            carry: From `init_carry` or the last call.
            key: Draws the exploration.
            step: Environment steps so far. Without it, there is no random warm-up.
            explore: Static. False gives the noise-free action.

        Returns:
            Actions in [-1, 1] or 0..n-1, extras to store with the transition, and the next carry.
        """

    def observe(self, state: State, transitions: Transition) -> State:
        """Takes statistics from fresh `[time, env]` transitions.

        Call it once for each, and after `update`: PPO must learn under the statistics it acted on.
        """
        return state.replace(normalizer=state.normalizer.observe(transitions))

    @abc.abstractmethod
    def update(
        self, state: State, batch: PyTree, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[State, Metrics]:
        """Learns from raw data. `learning_rate_decay` needs `step`, the steps taken so far."""

    def check_spec(self, spec: EnvSpec) -> None:
        """Raises `InputError` if it is for another number of agents, or for other images."""
        name = type(self).__name__
        if spec.agents and not self.plays_several:
            raise InputError(
                f"{name} is for a single agent, but the environment is multi-agent, with "
                f"{', '.join(spec.agents)}; use maddpg, or i3q for a matrix game"
            )
        if self.plays_several and not spec.agents:
            raise InputError(
                f"{name} is multi-agent, but the environment has a single agent; use "
                f"{'td3' if isinstance(spec.action_space, Box) else 'ppo'}"
            )
        self._vision().check_keys(spec)

    def check_sizes(self, num_envs: int) -> None:
        """Raises `InputError` if the settings cannot work with this many environments."""

    def _init_normalizer(self, spec: EnvSpec) -> Normalizer:
        return Normalizer.create(spec, obs=self.normalize_obs, reward=self.normalize_reward)

    @property
    def _critic_hidden(self) -> tuple[int, ...]:
        return or_default(self.critic_hidden, self.hidden)

    @property
    def _style(self) -> Style:
        return Style(self.activation, self.layer_norm, self.matmul_precision)

    @property
    def _critic_style(self) -> Style:
        return self._style._replace(layer_norm=or_default(self.critic_layer_norm, self.layer_norm))

    def _vision(self, *, orthogonal: bool = False) -> Vision:
        layers, by_key = (None, ()) if self.cnn is None else read_layers(self.cnn)
        return Vision(
            layers,
            self.cnn_features,
            orthogonal,
            self.cnn_activation,
            by_key,
            self.matmul_precision,
        )

    def _decay(self, step: ArrayLike | None) -> ArrayLike:
        """The schedule's factor on the learning rates."""
        if self.learning_rate_decay is None:
            return 1.0
        if step is None or self.schedule_steps is None:
            raise InputError("learning_rate_decay needs schedule_steps and update(..., step=...)")
        return decay_factor(self.learning_rate_decay, step / self.schedule_steps)

    def _optimizer(self, learning_rate: ArrayLike) -> optax.GradientTransformation:
        if self.optimizer is not None:
            return self.optimizer(learning_rate)
        return optax.adam(learning_rate, eps=self.adam_epsilon)

    def _actor_optimizer(self, decay: ArrayLike = 1.0) -> optax.GradientTransformation:
        return self._optimizer(decay * self.learning_rate)

    def _critic_optimizer(self, decay: ArrayLike = 1.0) -> optax.GradientTransformation:
        return self._optimizer(decay * or_default(self.critic_learning_rate, self.learning_rate))


class OffPolicyAgent(Agent[State]):
    """An agent whose `update` takes a `Batch` that the loop samples from a replay."""

    tau: float = traced(0.005, "Share of the way that targets move.", POSITIVE_FRACTION)
    replay_size: int = static(1_000_000, "Transitions kept, over all environments.", POSITIVE)
    stacked_frames: int | None = static(
        None,
        "Frames along the first axis of each uint8 image, which the replay then keeps once each; "
        "0 keeps whole stacks. Default: the environment's.",
        Range(0, MOST_STACKED_FRAMES, f"between 0 and {MOST_STACKED_FRAMES}"),
    )
    n_step: int = static(1, "Rewards summed before the target bootstraps.", SIZE)
    warmup_steps: int = static(10_000, "Steps before the first update.", NON_NEGATIVE)
    updates_per_step: int = static(1, "Gradient updates after every `update_every` steps.", SIZE)

    def check_sizes(self, num_envs: int) -> None:
        """Refuses a replay that is smaller than what arrives at once."""
        if self.replay_size < num_envs * self.update_every:
            raise InputError(
                f"replay_size {self.replay_size} cannot hold the {num_envs * self.update_every} "
                "transitions that arrive at once (num_envs x update_every); raise it"
            )

    def _default_actor(self, spec: EnvSpec, outputs: int) -> Network:
        inputs = inputs_of(spec, privileged=False)
        return Network(inputs, self._vision(), self.hidden, outputs, self._style)

    def _default_critic(self, spec: EnvSpec, outputs: int, *, privileged: bool) -> Network:
        inputs = inputs_of(spec, privileged=privileged)
        return Network(inputs, self._vision(), self._critic_hidden, outputs, self._critic_style)

    def _prepare(self, state: State, batch: Batch) -> Batch:
        """Normalises a batch, and checks its shapes: a stray axis would broadcast silently."""
        rows = len(jax.tree.leaves(batch.action)[0])
        state.spec.assert_obs(batch.obs, rows)
        state.spec.assert_obs(batch.next_obs, rows)
        state.spec.assert_action(batch.action, rows)
        chex.assert_shape(batch.reward, (rows, *state.spec.reward_shape))
        chex.assert_shape(batch.discount, (rows,))
        return state.normalizer.normalize(batch)

    def _target(self, state: State, batch: Batch, next_value: jax.Array) -> jax.Array:
        """For values that are sums of rewards and nothing else, which an add-on may rely on."""
        return td_target(batch.reward, batch.discount, next_value)
