"""The public equations, against numbers worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import losses

ATOMS = jnp.linspace(-2, 2, 5)
ROW = jnp.array([1.0, 2.0])
TABLE = jnp.array([[1.0, 5.0], [2.0, 3.0]])


def test_td_target():
    np.testing.assert_allclose(losses.td_target(ROW, jnp.array([0.9, 0]), 10 * ROW), [10, 2])


def test_clipped_double_q_takes_each_rows_minimum():
    assert losses.clipped_double_q(TABLE).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("mask", "expected"), [(None, 8), ([[1, 0, 1]], 9), ([[1, 0, 0]], 7), ([[0, 0, 0]], 8)]
)
def test_double_q_values_the_allowed_action_that_the_online_network_chooses(mask, expected):
    mask = None if mask is None else jnp.array(mask, bool)
    assert losses.double_q(jnp.array([[7.0, 8, 9]]), jnp.array([[1.0, 3, 2]]), mask) == expected


def test_categorical_mean():
    logits = jnp.log(jnp.array([[0.5, 0.1, 0.1, 0.1, 0.2]]))
    assert losses.categorical_mean(logits, ATOMS).item() == pytest.approx(-0.6)


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0.0, 1.0, [0.5, 0, 0, 0.25, 0.25]),
        # The atoms -2, 1 and 2 move to -0.75, 0.75 and 1.25.
        (0.25, 0.5, [0, 0.375, 0.1875, 0.375, 0.0625]),
        (1.0, 0.0, [0, 0, 0, 1, 0]),
        (1.0, 1.0, [0, 0.5, 0, 0, 0.5]),
        (-9.0, 1.0, [1, 0, 0, 0, 0]),
    ],
)
def test_mass_goes_to_the_neighbouring_atoms_and_stays_in_range(reward, discount, expected):
    probs = jnp.array([[0.5, 0, 0, 0.25, 0.25]])
    projected = losses.categorical_projection(reward + discount * ATOMS[None], probs, ATOMS)
    np.testing.assert_allclose(projected, [expected], atol=1e-6)


def test_gae_bootstraps_at_a_time_limit_and_crosses_no_end():
    """The second step is truncated, and the third terminates."""
    advantages = losses.gae(
        reward=jnp.array([1.0, 1, 4, 8]),
        discount=jnp.array([0.5, 0.5, 0, 0.5]),
        value=jnp.array([1.0, 2, 3, 0]),
        next_value=jnp.array([2.0, 10, 99, 2]),
        done=jnp.array([False, True, True, False]),
        gae_lambda=0.5,
    )
    # The TD errors are 1, 4, 1 and 9.
    np.testing.assert_allclose(advantages, [1 + 0.25 * 4, 4, 1, 9])


def test_ppo_clips_only_where_that_is_pessimistic():
    loss = losses.ppo_clip(jnp.array([1.5, 1.5, 0.5, 0.5]), jnp.array([2.0, -2, 2, -2]), 0.2)
    np.testing.assert_allclose(loss, [-2.4, 3, -1, 1.6])


def test_the_value_loss_takes_the_worse_of_plain_and_clipped():
    arguments = jnp.array([2.0, 2.0]), jnp.zeros(2), jnp.array([3.0, -1.0])
    assert losses.value_loss(*arguments).tolist() == [1, 9]
    assert losses.value_loss(*arguments, 0.5).tolist() == [6.25, 9]


def test_polyak_moves_the_target_by_tau():
    assert losses.polyak({"w": 10.0}, {"w": 20.0}, 0.1) == {"w": pytest.approx(11)}


def test_polyak_copies_a_counter_when_the_target_moves():
    counts = [losses.polyak(jnp.int32(3), jnp.int32(7), tau) for tau in (0.0, 0.1)]
    assert [(count.item(), count.dtype) for count in counts] == [(3, jnp.int32), (7, jnp.int32)]


ARGUMENTS = {
    "categorical_mean": (TABLE, ROW),
    "categorical_projection": (TABLE, TABLE / 6, ROW),
    "clipped_double_q": (TABLE,),
    "double_q": (TABLE, TABLE.T),
    "gae": (ROW, ROW / 3, ROW, ROW, ROW > 1, 0.9),
    "polyak": (ROW, 2 * ROW, 0.5),
    "ppo_clip": (ROW, ROW, 0.2),
    "td_target": (ROW, ROW, ROW),
    "value_loss": (ROW, 2 * ROW, 3 * ROW, 0.2),
}


@pytest.mark.parametrize("name", losses.__all__)
def test_jit_vmap_and_scan_give_what_a_plain_call_gives(name):
    function = getattr(losses, name)
    stacked = [jnp.stack([jnp.asarray(x)] * 3) for x in ARGUMENTS[name]]
    with jax.numpy_rank_promotion("raise"):
        mapped = jax.jit(jax.vmap(function))(*stacked)
        scanned = jax.lax.map(lambda row: function(*row), stacked)
    for found in (mapped, scanned):
        np.testing.assert_allclose(found[2], function(*ARGUMENTS[name]), rtol=1e-6)


@pytest.mark.parametrize("name", sorted(set(losses.__all__) - {"polyak"}))
def test_a_stray_axis_is_refused(name):
    first, *others = ARGUMENTS[name]
    with pytest.raises(AssertionError):
        getattr(losses, name)(first[..., None], *others)
