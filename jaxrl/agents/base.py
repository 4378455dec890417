"""What all agents have in common: their functions, their hooks, and shared hyperparameters."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar, cast

import flax.linen as nn
import jax
import optax
from jax.typing import ArrayLike

from jaxrl._platform.keys import key_for
from jaxrl._platform.precision import Precision
from jaxrl.agents.multi.normalizer import GroupNormalizer
from jaxrl.agents.parts.architecture import Architecture
from jaxrl.agents.parts.learner import (
    ADAM_EPS_ROOT,
    Learner,
    Loss,
    Optimizer,
    OptimizerFactory,
    RateFactor,
    mean_of,
    minimize_jointly,
)
from jaxrl.agents.parts.normalizer import Normalizer
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.settings import Schedule, Settings, static, traced
from jaxrl.core.spaces import Box
from jaxrl.core.spec import EnvSpec, refuse_mixed_actions
from jaxrl.core.types import EpisodeChoice, EpisodeResult, Key, Metrics, PyTree, Transition
from jaxrl.core.values import FRACTION, POSITIVE, SIZE, SIZE_OR_ZERO, or_default
from jaxrl.envs.families import AnyEnv
from jaxrl.kernels.merging import collectives
from jaxrl.memory.base import Memory
from jaxrl.memory.rollout import Rollout
from jaxrl.networks import modes
from jaxrl.networks.calls import as_linen
from jaxrl.networks.cnn import Vision, keyed_entries, read_layers
from jaxrl.networks.default import Network
from jaxrl.networks.flags import INFERENCE
from jaxrl.networks.mlp import Activation, Style, activation_name
from jaxrl.ops import replicas
from jaxrl.ops.schedules import Decay, as_schedule, decay_factor
from jaxrl.ops.statistics import EPSILON
from jaxrl.ops.streams import AgentStream

State = TypeVar("State", bound=AgentState)


Learners = TypeVar("Learners", Learner, tuple[Learner, Learner])
# A number, or an optax schedule of the environment steps.
Rate = float | Callable[[Any], Any]
# A Linen or NNX module, or a function of `rngs` that builds an NNX one. `as_linen` converts them.
AnyModule = nn.Module | Callable[..., Any]


class Agent(Settings, Generic[State], abc.ABC):
    """A frozen pytree of settings with pure functions over a separate state.

    Unless it is an `OffPolicyAgent`, the loop hands `update` each fresh rollout once. A subclass
    that sets `reads_signals` to a tuple of names finds those in the `signals` of what it gets. One
    that sets `takes_mixed_actions` may be given actions with both discrete and continuous parts.
    """

    # The settings that give stored parameters their meaning.
    network_settings: ClassVar[tuple[str, ...]] = (
        "hidden", "critic_hidden", "activation", "cnn", "cnn_features", "cnn_activation",
        "layer_norm", "critic_layer_norm", "normalize_obs", "normalize_reward",
        "normalizer_epsilon",
    )  # fmt: skip
    # The settings that take a Flax module.
    module_settings: ClassVar[tuple[str, ...]] = ("actor", "critic")
    # The schedules that end all learning once they reach 0.
    halting_schedules: ClassVar[tuple[str, ...]] = ("learning_rate_decay",)
    # The signals that its transitions and batches carry.
    reads_signals: ClassVar[tuple[str, ...]] = ()
    # Whether it is for several agents only, or for one as well as for several.
    plays_several: ClassVar[bool] = False
    plays_any_number: ClassVar[bool] = False
    # Whether it reads a multi-agent environment's world state.
    has_central_critic: ClassVar[bool] = False
    # Whether an action may have both discrete and continuous parts.
    takes_mixed_actions: ClassVar[bool] = False
    default_network: ClassVar[type[Network]] = Network

    gamma: float = traced(0.99, "Discount factor.", FRACTION)
    learning_rate: Rate = traced(3e-4, "Learning rate of the optimiser.", POSITIVE)
    critic_learning_rate: Rate | None = traced(
        None, "Learning rate of the critic. Default: `learning_rate`.", POSITIVE
    )
    learning_rate_decay: Decay | None = static(
        None, "Schedule that anneals both learning rates to 0."
    )
    schedule_steps: float | None = traced(
        None, "Environment steps over which schedules anneal. Default: `steps`.", POSITIVE
    )
    max_grad_norm: float | None = traced(None, "Clips the gradient's global norm.", POSITIVE)
    adam_epsilon: float = traced(1e-8, "Epsilon of the default optimiser, Adam.", POSITIVE)
    batch_size: int = static(256, "Transitions per gradient step.", SIZE)
    update_every: int = static(1, "Steps that each environment takes between updates.", SIZE)
    hidden: tuple[int, ...] = static((256, 256), "Hidden layer sizes.", SIZE)
    critic_hidden: tuple[int, ...] | None = static(
        None, "Hidden layer sizes of the critic. Default: `hidden`.", SIZE
    )
    activation: Activation = static("relu", "Activation of the hidden layers.")
    layer_norm: bool = static(False, "Applies LayerNorm before each hidden layer's activation.")
    critic_layer_norm: bool | None = static(
        None, "Applies LayerNorm in the critic. Default: `layer_norm`."
    )
    matmul_precision: Precision = static(
        None, "Precision of the default networks' matmuls. Default: JAX's."
    )
    dense_kernel: bool = static(True, "Runs the default networks' layers in a CPU's kernel.")
    cnn: tuple[str, ...] | None = static(
        None,
        "Convolutions on images, as in `32/8/4,64/4/2`, or by key, as in `eye:16/4/2,map:8/3/1`. "
        "Default: by the image's size.",
    )
    cnn_features: int | None = static(
        None,
        "Size of the dense layer after the convolutions; 0 for none. Default: by the image's size.",
        SIZE_OR_ZERO,
    )
    cnn_activation: Activation = static("relu", "Activation of the CNN's layers.")
    normalize_obs: bool = static(False, "Standardises observations, clipped to ±5.")
    normalize_reward: bool = static(
        False, "Divides rewards by the standard deviation of the discounted return."
    )
    normalizer_epsilon: float = static(
        EPSILON, "Added to the variances of observations and returns.", POSITIVE
    )
    short_episodes: int | None = static(
        None,
        "Truncates the training episodes of three environments in four, after 0.5 to 1.5 times "
        "this many actions.",
        SIZE,
    )
    actor: AnyModule | None = static(None, "A Flax module in place of the default actor.")
    critic: AnyModule | None = static(None, "A Flax module in place of the default critic.")
    optimizer: OptimizerFactory | None = static(
        None, "A function from a learning rate to an optax transform. Default: Adam."
    )

    def __post_init__(self) -> None:
        collectives.keep_in_order()
        if isinstance(self.optimizer, optax.GradientTransformation):
            raise InputError(
                "optimizer must be a function of the learning rate: "
                "pass optax.adam, not optax.adam(1e-3)"
            )
        converted = vars(self)
        if isinstance(self.cnn, Mapping):
            converted["cnn"] = keyed_entries(self.cnn)
        for name in ("learning_rate", "critic_learning_rate"):
            if callable(converted[name]) and not isinstance(converted[name], Schedule):
                converted[name] = as_schedule(name, converted[name])
        for name in ("activation", "cnn_activation"):
            converted[name] = activation_name(converted[name])
        for name in self.module_settings:
            converted[name] = as_linen(name, converted[name])
        super().__post_init__()
        self.make_architecture()

    @abc.abstractmethod
    def init(self, key: Key, spec: EnvSpec) -> State:
        """Initialises the networks and the optimisers."""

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
            explore: Static. False gives the deterministic action.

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

    def make_memory(self, env: AnyEnv) -> Memory:
        """The memory that the training loop fills, and samples the input of `update` from.

        The loop calls this while it traces, so the memory may hold traced settings.
        """
        return Rollout()

    def update_schedule(self) -> tuple[int, int]:
        """The steps before the first update, and the updates after every `update_every` steps."""
        return 0, 1

    def choose_episodes(
        self, state: State, key: Key, count: int, last: EpisodeResult | None
    ) -> EpisodeChoice:
        """Chooses the parameters and the goals of the next training episodes.

        The loop calls this at every step, and uses the rows of the environments whose episode has
        just ended. The default keeps the environment's parameters, and calls `draw_goals`.

        Args:
            state: The agent's.
            key: Draws the choices.
            count: The number of environments.
            last: How their episodes went; `None` before the first.
        """
        return EpisodeChoice(goal=self.draw_goals(state, key, count))

    def draw_goals(self, state: State, key: Key, count: int) -> jax.Array | None:
        """`[count, *goal_shape]` goals for new training episodes; `None` leaves the environment's.

        If it is overridden, `observe` gets transitions with their `success`.
        """
        return None

    @property
    def chooses_episodes(self) -> bool:
        """Whether `choose_episodes` is overridden."""
        return type(self).choose_episodes is not Agent.choose_episodes

    @property
    def needs_whole_episodes(self) -> bool:
        """Whether the general presets must leave out `short_episodes`."""
        return self.chooses_episodes

    @property
    def chooses_goals(self) -> bool:
        """Whether `draw_goals` is overridden."""
        return type(self).draw_goals is not Agent.draw_goals

    @property
    def has_schedule(self) -> bool:
        """Whether anything is annealed over `schedule_steps`."""
        return self.learning_rate_decay is not None

    def check_spec(self, spec: EnvSpec) -> None:
        """Raises `InputError` if the agent is for other agents, actions or images."""
        name = type(self).__name__
        if spec.agents and not (self.plays_several or self.plays_any_number):
            raise InputError(
                f"{name} is for a single agent, but the environment is multi-agent, with "
                f"{', '.join(spec.agents)}; use mappo, ppo or maddpg, or i3q for a matrix game"
            )
        if self.plays_several and not spec.agents:
            raise InputError(
                f"{name} is multi-agent, but the environment has a single agent; use "
                f"{'td3' if isinstance(spec.flat_action_space, Box) else 'ppo'}"
            )
        if not self.takes_mixed_actions:
            refuse_mixed_actions(name, spec, "use ppo")
        self.make_architecture().vision.check_keys(spec)

    def check_sizes(self, num_envs: int) -> None:
        """Raises `InputError` if the settings cannot work with this many environments."""

    def init_normalizer(self, spec: EnvSpec) -> Normalizer:
        """For a subclass's `init`: the state's `normalizer`, as the settings ask for it."""
        kind = GroupNormalizer if spec.agents else Normalizer
        return kind.create(
            spec,
            obs=self.normalize_obs,
            reward=self.normalize_reward,
            epsilon=self.normalizer_epsilon,
        )

    def init_learner(self, params: PyTree, *, is_critic: bool = False) -> Learner:
        """For a subclass's `init`: parameters with the state of the agent's optimiser."""
        rate = self._rate_setting(is_critic)
        return Optimizer(0.0 if callable(rate) else rate, self._transform).init(params)

    def make_optimizer(self, step: ArrayLike | None, *, is_critic: bool = False) -> Optimizer:
        """The `Optimizer` with which `minimize` steps the actor or the critic, at `step`.

        An override must keep the `transform`, whose state `init_learner` has made.
        """
        rate = self.learning_rate_at(step, is_critic=is_critic)
        return Optimizer(rate, self._transform, self.max_grad_norm)

    def make_architecture(self, *, is_critic: bool = False) -> Architecture:
        """The `Architecture` of the actor or the critic, from which `make_network` builds."""
        hidden = self.hidden
        layer_norm = self.layer_norm
        module = self.actor
        if is_critic:
            hidden = or_default(self.critic_hidden, self.hidden)
            layer_norm = or_default(self.critic_layer_norm, self.layer_norm)
            module = self.critic
        style = Style(self.activation, layer_norm, self.matmul_precision, self.dense_kernel)
        layers, by_key = (None, ()) if self.cnn is None else read_layers(self.cnn)
        vision = Vision(
            layers,
            self.cnn_features,
            activation=self.cnn_activation,
            by_key=by_key,
            precision=self.matmul_precision,
            use_kernel=self.dense_kernel,
        )
        # `__post_init__` has converted it.
        linen = cast(nn.Module | None, module)
        return Architecture(hidden, linen, style, vision, self.default_network)

    def make_network(
        self, spec: EnvSpec, outputs: int, *, is_critic: bool = False, privileged: bool = False
    ) -> nn.Module:
        """For a subclass: the user's `actor` or `critic`, or else the default network.

        `Architecture.build` describes the network's inputs and outputs.
        """
        architecture = self.make_architecture(is_critic=is_critic)
        return architecture.build(spec, outputs, privileged=privileged)

    def minimize(
        self,
        loss: Loss,
        learner: Learners,
        step: ArrayLike | None,
        *,
        is_critic: bool = False,
        name: str | None = None,
        weight: jax.Array | None = None,
        learning_rate: ArrayLike | None = None,
        rate_factor: RateFactor | None = None,
        key: Key | None = None,
    ) -> tuple[Learners, Metrics]:
        """For a subclass's `update`: one gradient step, averaged over devices and then clipped.

        Args:
            loss: Maps the parameters to a scalar or `[batch]` loss, and a dict of scalar metrics.
                A `td_error` among them may be `[..., batch]`. Beside a `[batch]` loss without a
                `weight` it is dropped, so that an update reports scalars only.
            learner: From `init_learner`; or an `(actor, critic)` pair, whose parameters `loss` gets
                as a pair, and whose gradients are clipped together by `max_grad_norm`.
            step: The environment steps so far, for `learning_rate_decay`.
            is_critic: Applies the critic's own learning rate, clipping and weight decay.
            name: Adds the mean loss to the metrics under this name.
            weight: `batch.weight`: importance weights of a `[batch]` loss, or `None`.
            learning_rate: For an auxiliary model: its own rate, without schedule or clipping.
            rate_factor: Maps the metrics of `loss` to a factor on the agent's learning rates.
            key: Draws the dropout, if a network has any.

        Returns:
            The learner after the step, with any new batch statistics, and the metrics.
        """
        objective = mean_of(loss, weight, name)
        dropout_key = self._dropout_key(key, learner, is_critic)
        if isinstance(learner, tuple):
            if is_critic or learning_rate is not None:
                raise InputError(
                    "an (actor, critic) pair takes neither is_critic nor learning_rate"
                )
            optimizers = self.make_optimizer(step), self.make_optimizer(step, is_critic=True)
            stepped = minimize_jointly(objective, optimizers, learner, dropout_key, rate_factor)
            return cast(tuple[Learners, Metrics], stepped)
        if learning_rate is not None:
            auxiliary = Optimizer(learning_rate, self._transform)
            return auxiliary.minimize(objective, learner, dropout_key)
        optimizer = self.make_optimizer(step, is_critic=is_critic)
        return optimizer.minimize(objective, learner, dropout_key, rate_factor)

    def in_inference_mode(self, tree: modes.Tree, key: Key) -> modes.Tree:
        """For a subclass's `update`: a state or parameters, for networks that are not trained.

        Such networks, as targets are, then keep what their code sets explicitly, such as
        `Dropout(deterministic=False)`. Use the result for calls, and do not store it.
        """
        if not modes.any_has_modes(tree):
            return tree
        dropout_key = AgentStream.INFERENCE_DROPOUT.of(self.replica_key(key))
        return modes.in_mode(INFERENCE, tree, dropout_key)

    def learning_rate_at(self, step: ArrayLike | None, *, is_critic: bool = False) -> ArrayLike:
        """The learning rate after so many environment steps."""
        return self.annealed("learning_rate_decay", self._learning_rate(is_critic, step), step)

    def annealed(self, setting: str, value: ArrayLike, step: ArrayLike | None) -> ArrayLike:
        """A value after so many steps, under the schedule that `setting` names, if it is set."""
        decay = getattr(self, setting)
        if decay is None:
            return value
        return decay_factor(decay, self._progress(setting, step)) * value

    def _progress(self, setting: str, step: ArrayLike | None) -> ArrayLike:
        """The share of `schedule_steps` that so many steps are, for the schedule of a `setting`."""
        if step is None or self.schedule_steps is None:
            raise InputError(f"{setting} needs schedule_steps and update(..., step=...)")
        return step / self.schedule_steps

    def replica_key(self, key: Key) -> Key:
        """For noise in `update`: a key under which each device's rows get noise of their own."""
        return key_for(self, replicas.own(key))

    def _dropout_key(self, key: Key | None, learner: PyTree, is_critic: bool) -> Key | None:
        if key is None or not modes.any_has_modes(learner):
            return None
        stream = AgentStream.CRITIC_DROPOUT if is_critic else AgentStream.ACTOR_DROPOUT
        return stream.of(self.replica_key(key))

    def _transform(self, learning_rate: ArrayLike) -> optax.GradientTransformation:
        return (self.optimizer or self._default_transform)(learning_rate)

    def _default_transform(self, learning_rate: ArrayLike) -> optax.GradientTransformation:
        return optax.adam(learning_rate, eps=self.adam_epsilon, eps_root=ADAM_EPS_ROOT)

    def _rate_setting(self, is_critic: bool) -> Rate:
        return or_default(self.critic_learning_rate if is_critic else None, self.learning_rate)

    def _learning_rate(self, is_critic: bool, step: ArrayLike | None) -> Any:
        """The learning rate before `learning_rate_decay`."""
        rate = self._rate_setting(is_critic)
        if not isinstance(rate, Schedule):
            return rate
        if step is None:
            raise InputError("a schedule as the learning rate needs update(..., step=...)")
        return rate(step)


AnyAgent = TypeVar("AnyAgent", bound=Agent[Any])


def require_agent(given: object, needed_by: str) -> None:
    """Refuses what is no agent, such as an algorithm's name or its class."""
    if not isinstance(given, Agent):
        raise InputError(f"{needed_by} needs an agent such as jaxrl.TD3(), not {given!r}")
