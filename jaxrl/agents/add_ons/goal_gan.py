"""A curriculum of goals that the agent reaches sometimes, but not yet always."""

from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl._platform.keys import fused
from jaxrl.agents.add_ons.curriculum import (
    Archive,
    Curriculum,
    Round,
    bounds,
    to_unit,
    with_outcomes,
    with_visited_goals,
)
from jaxrl.agents.add_ons.goal_sources import GoalSource, uniform_goals
from jaxrl.agents.base import AnyAgent
from jaxrl.agents.parts.learner import Learner
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.goals import bounded_goal_space
from jaxrl.core.settings import static, traced
from jaxrl.core.spaces import Box
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, Metrics, PyTree, Transition
from jaxrl.core.values import FRACTION, NON_NEGATIVE, POSITIVE, SIZE
from jaxrl.networks.mlp import MLP
from jaxrl.ops import replicas
from jaxrl.ops.streams import AgentStream
from jaxrl.ops.trees import merge_leading_axes, select

_ARCHIVE_SIZE = 1024
# One episode gives a rate of 0 or 1, whatever the goal.
_FEWEST_TRIES = 2
# A generator that learns as fast as the discriminator runs from one mode to the next.
_DISCRIMINATOR_RATE_FACTOR = 5
_BAD_WEIGHT = 0.5


def discriminator_loss(
    good: jax.Array, bad: jax.Array, fake: jax.Array, bad_weight: ArrayLike
) -> jax.Array:
    """Least squares, from `[batch]` scores: good goals go to 1, others and generated ones to -1."""
    chex.assert_equal_shape([good, bad, fake])
    return jnp.mean((good - 1) ** 2 + bad_weight * (bad + 1) ** 2 + (fake + 1) ** 2)


def generator_loss(fake: jax.Array) -> jax.Array:
    """Takes the `[batch]` scores of generated goals to 0."""
    chex.assert_rank(fake, 1)
    return jnp.mean(fake**2)


def inverse_density(goals: jax.Array, is_good: jax.Array, radius: ArrayLike) -> jax.Array:
    """`[goal]` weights under which good `[goal, size]` goals count alike, crowded or not.

    The goals come from the generator, so without them it would learn its own bias each round.
    """
    is_near = jnp.linalg.norm(goals[:, None] - goals[None], axis=2) <= radius
    neighbours = (is_near & is_good[None]).sum(axis=1, dtype=jnp.float32)
    return jnp.where(is_good, 1 / jnp.maximum(neighbours, 1), 0)


class GoalGAN(GoalSource):
    """A goal curriculum (Florensa et al. 2018, arXiv:1705.06366).

    Episodes draw from a round's goals. When it ends, a least-squares GAN learns to generate those
    whose success rate was neither low nor high. The first round has uniform goals, and the GAN
    learns the places that the agent visits in it.
    """

    takes_fused_keys = True
    name: ClassVar[str] = "goalgan"
    added_network_settings: ClassVar[tuple[str, ...]] = (
        "new_goals", "old_goals", "gan_noise_size", "gan_generator_hidden",
        "gan_discriminator_hidden",
    )  # fmt: skip

    goals_every: int = static(300_000, "Environment steps per round of the curriculum.", SIZE)
    new_goals: int = static(200, "Goals per round that come from the generator.", SIZE)
    old_goals: int = static(100, "Goals per round that come from the archive.", NON_NEGATIVE)
    goal_min_success: float = traced(
        0.1, "Success rate above which a goal is of intermediate difficulty.", FRACTION
    )
    goal_max_success: float = traced(
        0.7, "Success rate below which a goal is of intermediate difficulty.", FRACTION
    )
    goal_spacing: float = traced(0.5, "Minimum distance between archived goals.", NON_NEGATIVE)
    goal_noise: float = traced(0.5, "Sigma of the noise on a round's goals.", NON_NEGATIVE)
    gan_steps: int = static(200, "Gradient steps of the GAN per round.", SIZE)
    gan_batch_size: int = static(
        64, "Good goals per step of the GAN, and as many of each other kind.", SIZE
    )
    gan_learning_rate: float = traced(5e-4, "Learning rate of the GAN's generator.", POSITIVE)
    gan_noise_size: int = static(4, "Size of the generator's noise input.", SIZE)
    gan_generator_hidden: tuple[int, ...] = static(
        (128, 128), "Hidden layer sizes of the generator.", SIZE
    )
    gan_discriminator_hidden: tuple[int, ...] = static(
        (256, 256), "Hidden layer sizes of the discriminator.", SIZE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.goal_min_success, self.goal_max_success
        if isinstance(low, float) and isinstance(high, float) and low >= high:
            raise InputError(f"goal_min_success {low} must be below goal_max_success {high}")

    def init(self, key: Key, spec: EnvSpec) -> Any:
        space = bounded_goal_space(spec, "+goalgan")
        count = self.new_goals + self.old_goals
        keys = jax.random.split(AgentStream.GOAL_GAN.of(key), 4)
        generator = self._generator(space).init(keys[0], jnp.zeros((1, self.gan_noise_size)))
        discriminator = self._discriminator.init(keys[1], jnp.zeros((1, space.size)))
        curriculum = Curriculum(
            generator=Learner(generator, ()),
            discriminator=Learner(discriminator, ()),
            archive=Archive(
                jnp.zeros((_ARCHIVE_SIZE, space.size), jnp.float32), jnp.zeros((), jnp.int32)
            ),
            goals=self._propose(space, generator, keys[2], count),
            tries=jnp.zeros(count, jnp.int32),
            successes=jnp.zeros(count, jnp.int32),
            good_share=jnp.zeros((), jnp.float32),
            round=Round(*jnp.zeros(2, jnp.int32)),
            key_data=jax.random.bits(keys[3], (2,), jnp.uint32),
        )
        return super().init(key, spec).with_add_on(GoalGAN.name, curriculum)

    def current_goals(self, state: AgentState) -> jax.Array:
        """The round's `[goal, *goal_shape]` goals: the generator's, then the archive's."""
        space = bounded_goal_space(state.spec, "+goalgan")
        goals: jax.Array = state.add_ons[GoalGAN.name].goals
        return goals.reshape(-1, *space.shape).astype(space.dtype)

    def draw_goals(self, state: Any, key: Key, count: int) -> jax.Array:
        goals, space = self.current_goals(state), bounded_goal_space(state.spec, "+goalgan")
        # Where a goal ends the episode, goals among the visited places would keep it at its start.
        return jnp.where(
            state.add_ons[GoalGAN.name].round.number == 0,
            uniform_goals(space, key, count),
            goals[jax.random.randint(key, (count,), 0, len(goals))],
        )

    def update(
        self, state: Any, batch: PyTree, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[Any, Metrics]:
        state, metrics = super().update(state, batch, key, step=step)
        curriculum = state.add_ons[GoalGAN.name]
        return state, metrics | {
            "good_goals": curriculum.good_share,
            "archived_goals": curriculum.archive.count,
        }

    def observe(self, state: Any, transitions: Transition) -> Any:
        """Counts the episodes' outcomes, and begins a new round when it is time."""
        state = super().observe(state, transitions)
        # Such as those from a file, which say nothing of the round's goals.
        if transitions.success is None:
            return state
        curriculum = state.add_ons[GoalGAN.name]
        rows = merge_leading_axes(transitions)
        space = bounded_goal_space(state.spec, "+goalgan")
        steps = len(rows.valid) * replicas.count()
        key = fused(jax.random.wrap_key_data(curriculum.key_data, impl="threefry2x32"))
        key = jax.random.fold_in(
            jax.random.fold_in(key, curriculum.round.number), curriculum.round.steps
        )
        curriculum = curriculum.replace(
            round=curriculum.round.replace(steps=curriculum.round.steps + steps)
        )
        curriculum = jax.lax.cond(
            curriculum.round.number == 0,
            lambda: with_visited_goals(
                curriculum, space, transitions, key, steps / curriculum.round.steps
            ),
            lambda: with_outcomes(curriculum, self.current_goals(state), rows),
        )
        is_over = curriculum.round.steps >= self.goals_every
        curriculum = jax.lax.cond(
            is_over, lambda: self._next_round(curriculum, space, key), lambda: curriculum
        )
        return state.with_add_on(GoalGAN.name, curriculum)

    def _next_round(self, curriculum: Curriculum, space: Box, key: Key) -> Curriculum:
        fit_key, new_key, old_key, noise_key = jax.random.split(AgentStream.GOAL_GAN.of(key), 4)
        rate = curriculum.successes / jnp.maximum(curriculum.tries, 1)
        is_first = curriculum.round.number == 0
        is_judged = is_first | (curriculum.tries >= _FEWEST_TRIES)
        is_reached = is_judged & (rate > self.goal_min_success)
        has_near = jax.vmap(curriculum.archive.has_near, (0, None))
        # A quick learner takes a goal from never to always within a round, which leaves no rate in
        # between. Such a goal is at the frontier all the same.
        is_new = ~has_near(curriculum.goals, self.goal_spacing)
        is_good = is_first | (is_reached & ((rate < self.goal_max_success) | is_new))
        networks = curriculum.generator, curriculum.discriminator
        fitted = self._fit(
            networks, curriculum.goals, is_good, is_judged & ~is_good, space, fit_key
        )
        # With no good goal, the generator would only be driven away from all that it knows.
        generator, discriminator = select(is_good.any(), fitted, networks)
        archive = curriculum.archive.extended(curriculum.goals, is_reached, self.goal_spacing)
        new = self._propose(space, generator.params, new_key, len(curriculum.goals))
        old = archive.draw(old_key, otherwise=new[self.new_goals :])
        goals = jnp.concatenate([new[: self.new_goals], old])
        # Noise on the archive's goals too finds the frontier again, if the generator has lost it.
        noise = jax.random.normal(noise_key, goals.shape, jnp.float32)
        return curriculum.replace(
            generator=generator,
            discriminator=discriminator,
            archive=archive,
            goals=jnp.clip(goals + self.goal_noise * noise, *bounds(space)),
            tries=jnp.zeros_like(curriculum.tries),
            successes=jnp.zeros_like(curriculum.successes),
            good_share=is_good.sum(dtype=jnp.float32) / jnp.maximum(is_judged.sum(), 1),
            round=Round(curriculum.round.number + 1, curriculum.round.steps % self.goals_every),
        )

    def _fit(
        self,
        networks: tuple[Learner, Learner],
        goals: jax.Array,
        is_good: jax.Array,
        is_bad: jax.Array,
        space: Box,
        key: Key,
    ) -> tuple[Learner, Learner]:
        """All replicas have the same goals, labels and key."""
        size = self.gan_batch_size
        good_weights = inverse_density(goals, is_good, self.goal_spacing)
        bad_weight = _BAD_WEIGHT * is_bad.any().astype(jnp.float32)
        goals = to_unit(space, goals)
        blur = to_unit(space, bounds(space)[0] + self.goal_spacing) + 1
        # With momentum, the generator overshoots and collapses.
        for_generator = optax.rmsprop(self.gan_learning_rate, 0.999, bias_correction=True)
        for_discriminator = optax.chain(for_generator, optax.scale(_DISCRIMINATOR_RATE_FACTOR))

        def step(networks: tuple[Learner, Learner], key: Key) -> tuple[Any, None]:
            generator, discriminator = networks
            good_key, bad_key, noise_key, blur_key = jax.random.split(key, 4)
            good = jax.random.choice(good_key, goals, (size,), p=good_weights)
            bad = jax.random.choice(bad_key, goals, (size,), p=is_bad.astype(jnp.float32))
            fake = self._generate(space, generator.params, noise_key, size)
            # Instance noise (Sønderby et al. 2017) gives a slope where the two sets do not overlap.
            noise = blur[None] * jax.random.normal(blur_key, (3, *fake.shape), jnp.float32)

            def discriminate(params: PyTree) -> jax.Array:
                scores = self._score(params, jnp.stack([good, bad, fake]) + noise)
                return discriminator_loss(scores[0], scores[1], scores[2], bad_weight)

            gradients = jax.grad(discriminate)(discriminator.params)
            discriminator = discriminator.descend(gradients, for_discriminator)

            def deceive(params: PyTree) -> jax.Array:
                generated = self._generate(space, params, noise_key, size)
                return generator_loss(self._score(discriminator.params, generated + noise[2]))

            generator = generator.descend(jax.grad(deceive)(generator.params), for_generator)
            return (generator, discriminator), None

        # The labels change with each round, so the optimisers start anew.
        generator, discriminator = (each.params for each in networks)
        start = (
            Learner(generator, for_generator.init(generator)),
            Learner(discriminator, for_discriminator.init(discriminator)),
        )
        fitted, _ = jax.lax.scan(step, start, jax.random.split(key, self.gan_steps))
        return Learner(fitted[0].params, ()), Learner(fitted[1].params, ())

    def _score(self, discriminator: PyTree, goals: jax.Array) -> jax.Array:
        """Maps `[..., size]` goals in the networks' units to `[...]`."""
        scores = self._discriminator.apply(discriminator, goals.reshape(-1, goals.shape[-1]))
        return jnp.asarray(scores).reshape(goals.shape[:-1])

    def _generator(self, space: Box) -> MLP:
        return MLP(self.gan_generator_hidden, space.size, self.dense_kernel)

    @property
    def _discriminator(self) -> MLP:
        return MLP(self.gan_discriminator_hidden, 1, self.dense_kernel)

    def _generate(self, space: Box, generator: PyTree, key: Key, count: int) -> jax.Array:
        """In the networks' units, in which the space is [-1, 1]."""
        noise = jax.random.normal(key, (count, self.gan_noise_size), jnp.float32)
        return jnp.asarray(self._generator(space).apply(generator, noise))

    def _propose(self, space: Box, generator: PyTree, key: Key, count: int) -> jax.Array:
        low, high = bounds(space)
        goals = low + (self._generate(space, generator, key, count) + 1) * (high - low) / 2
        return jnp.clip(goals, low, high)


def with_goalgan(agent: AnyAgent, **settings: Any) -> AnyAgent:
    """Adds the goal curriculum to any agent. `settings` are the add-on's, or the agent's."""
    return GoalGAN.join(agent, **settings)
