import shutil
import tracemalloc
import zipfile

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl.memory.replay import ReplayBuffer, contents
from jaxrl.ops.trees import take
from jaxrl.runs.storage.replay_file import read_replay_file, write_replay_file
from tests.probes import KEY, flat, small
from tests.runs.tools import StopHereError, resume, saved_arrays, stop_at, train

SPEC = jaxrl.EnvSpec(jaxrl.Box(-np.inf, np.inf, (1,)), jaxrl.Box([2, -10], [4, 0]), 100)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    agent = small("td3", normalize_obs=True, activation="tanh", replay_size=300)
    return train(agent, out=tmp_path_factory.mktemp("source"), num_seeds=2, num_envs=2)


@pytest.mark.slow
def test_init_from_takes_networks_and_normalisers_and_nothing_else(source, tmp_path):
    moved = shutil.copytree(source.path, tmp_path / "source")
    with pytest.raises(StopHereError):
        train(
            "td3",
            init_from=moved,
            num_seeds=3,
            out=tmp_path / "new",
            callback=stop_at(1),
            steps=2000,
        )
    # As after a kill, with the source gone.
    shutil.rmtree(moved)
    shutil.rmtree(max((tmp_path / "new" / "checkpoints").iterdir()))
    run = jaxrl.load(tmp_path / "new")
    assert (run.agent.hidden, run.agent.activation, run.agent.random_warmup) == (
        (16,),
        "tanh",
        False,
    )
    expected = take(source.agent_state, np.array([0, 1, 0]))
    np.testing.assert_array_equal(flat(run.agent_state.learned()), flat(expected.learned()))
    assert not flat((run.agent_state.critic.optimizer_state, run.agent_state.updates)).any()
    assert resume(tmp_path / "new").policy().state.normalizer.obs.count.low == 400 + 2000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("ppo", "Pendulum-v1", {}, "needs a run of ppo"),
        ("td3", "Pendulum-v1", {"normalize_obs": False}, "need normalize_obs=True, not False"),
        ("td3", "MountainCarContinuous-v0", {}, r"observations of shape \(3,\), not \(2,\)"),
    ],
)
def test_init_from_refuses_networks_that_do_not_fit(source, algorithm, env, settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        train(algorithm, env, init_from=source.path, **settings | {"steps": 4096})


@pytest.mark.slow
def test_a_saved_replay_fills_another_run(source, tmp_path):
    file = tmp_path / "replay.npz"
    assert source.save_replay(file, seed=1) == 300
    with pytest.raises(jaxrl.InputError, match="exists already"):
        source.save_replay(file)
    saved = np.load(file)
    # Each environment's newest 150 steps, oldest first, though the ring has wrapped.
    assert np.flatnonzero((saved["obs"][1:] != saved["next_obs"][:-1]).any(axis=1)).tolist() == [
        149
    ]
    assert np.flatnonzero(saved["truncated"]).tolist() == [149, 299]
    torque = saved["action"][:, 0]
    speed_change = saved["next_obs"][:, 2] - saved["obs"][:, 2]
    free = np.abs(saved["next_obs"][:, 2]) < 8
    expected = 0.05 * (15 * saved["obs"][:, 1] + 3 * torque)
    np.testing.assert_allclose(speed_change[free], expected[free], atol=1e-4)

    agent = source.agent.replace(replay_size=1000, warmup_steps=0)
    run = train(agent, replay_from=file, steps=1, out=tmp_path / "new")
    assert int(run.policy().state.normalizer.obs.count) == 301
    assert saved_arrays(run.path)["state.memory.cursor.filled"] == 301
    run.save_replay(tmp_path / "again.npz")
    for name, array in np.load(tmp_path / "again.npz").items():
        np.testing.assert_allclose(array[:300], saved[name], atol=1e-6)


def demonstration(count=4, **changes):
    time = np.arange(count, dtype=float)
    arrays = {
        "obs": time[:, None],
        "action": np.tile([3.0, 0.0], (count, 1)),
        "reward": np.ones(count),
        "next_obs": time[:, None] + 1,
        "terminated": np.zeros(count, bool),
    }
    return {name: array for name, array in (arrays | changes).items() if array is not None}


def read(tmp_path, arrays, length=50, num_envs=1):
    np.savez_compressed(tmp_path / "file.npz", **arrays)
    return read_replay_file(tmp_path / "file.npz", SPEC, length, num_envs)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=6), st.integers(1, 5))
def test_any_episodes_survive_any_number_of_environments(tmp_path_factory, lengths, num_envs):
    path = tmp_path_factory.mktemp("file")
    obs = np.concatenate([100 * index + np.arange(n) for index, n in enumerate(lengths)])
    rows = read(path, demonstration(len(obs), obs=obs, next_obs=obs + 1), num_envs=num_envs)
    # No window can run from one episode, or one column, into what follows.
    follows = np.append(rows.obs[1:], np.full((1, num_envs, 1), -1), axis=0)
    np.testing.assert_array_equal(rows.truncated, rows.valid & (follows != rows.next_obs)[..., 0])
    assert write_replay_file(path / "out.npz", rows, SPEC) == len(obs)
    np.testing.assert_array_equal(np.load(path / "out.npz")["obs"][:, 0], obs)


@pytest.mark.slow
def test_a_dataset_with_other_names_and_shapes_gives_the_known_batch(tmp_path):
    arrays = {
        "observations": [0, 1],
        "actions": [[3, 0], [3, 0]],
        "rewards": [[1.0], [1.0]],
        "next_observations": [1, 2],
        "terminals": [0.0, 0.0],
        "timeouts": [0.0, 1.0],
    }
    rows, replay = read(tmp_path, arrays), ReplayBuffer(capacity=8, batch_size=32, n_step=3)
    state = replay.add(replay.init(rows), rows)
    np.testing.assert_array_equal(contents(state).action, [[[0, 1]]] * 2)
    batch = jax.device_get(replay.sample(state, KEY, 0.9))
    from_start = take(batch, batch.obs[:, 0] == 0)
    assert (from_start.reward[0], from_start.discount[0]) == pytest.approx((1.9, 0.81))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (demonstration(next_obs=None), "lacks the array next_obs; it has obs, action"),
        (demonstration(0), "holds 0 transitions"),
        (demonstration(51), "raise replay_size"),
        (demonstration(obs=np.zeros((3, 1))), r"obs in .* shape \(4, 1\), not .* \(3, 1\)"),
        (demonstration(reward=[0, 0, np.nan, 0]), "row 2 of reward"),
        (demonstration(obs=[0, 1e300, 0, 0]), "row 1 of obs"),
        (demonstration(action=np.zeros((4, 2))), "row 0 of action"),
        (demonstration(terminated=[0, 0, 0, 0.5]), "row 3 of terminated"),
        (demonstration(reward=np.array([{}] * 4)), "must be numbers .* not object"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, arrays, message):
    with pytest.raises(jaxrl.InputError, match=message):
        read(tmp_path, arrays)


@pytest.mark.parametrize(
    ("name", "descr", "shape", "message"),
    [
        ("reward", "<f8", (10**12,), "holds 1,000,000,000,000 transitions"),
        ("reward", "<f8", (4, 10**7), r"reward in .* shape \(4,\)"),
        ("obs", "<f8", (10**8, 1), r"obs in .* shape \(4, 1\)"),
        ("truncated", "|S100000000", (4,), "truncated in .* must be numbers"),
    ],
)
def test_a_header_that_claims_a_huge_array_allocates_nothing(tmp_path, name, descr, shape, message):
    np.savez(file := tmp_path / "file.npz", **demonstration(**{name: None}))
    with zipfile.ZipFile(file, "a") as archive, archive.open(f"{name}.npy", "w") as member:
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_2_0(member, header)
    tracemalloc.start()
    try:
        with pytest.raises(jaxrl.InputError, match=message):
            read_replay_file(file, SPEC, 50, 1)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
