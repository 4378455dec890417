"""The runs that a release has stored must open whole, act as they did and resume, for good.

They are never stored anew: a change that breaks them needs a migration.
"""

import json
import re
import shutil

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.agents.registry import ADD_ONS, ALGORITHMS, make_agent
from jaxrl.runs.storage.checkpoint import as_arrays
from jaxrl.runs.storage.migrations import ADDED_LATER
from jaxrl.training.loop import Loop
from tests.probes import KEY, Flicker, joined, small, task_for
from tests.runs import store
from tests.runs.tools import contents, resume, saved_arrays, train

FIRST_RELEASE = store.STORED / "0a4e118"
OBS = [[1.0, 0.0, 0.5], [-0.6, 0.8, -3.0]]
EVERY_KIND = {name: task_for(name) for name in ALGORITHMS}
EVERY_KIND |= {joined(name): "PointUMaze-v0" for name in ADD_ONS}
EVERY_KIND |= dict.fromkeys(["ppo+lagrange", "sac+lagrange"], "py:tests.matrix.envs:Effort")
NEEDED = {
    "curriculum": {"curriculum": "tolerance:1/0.5"},
    "lagrange": {"schedule_steps": 1000},
}
LAYOUTS = FIRST_RELEASE / "layouts"


def open_copy(name, tmp_path):
    """A copy of a stored folder, from the one release that has stored it, and what it expects."""
    (stored,) = store.STORED.glob(f"*/{name}")
    path = shutil.copytree(stored, tmp_path / "run")
    return path, json.loads((path / "expected.json").read_text())


@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_a_stored_run_opens_acts_and_goes_on(algorithm, tmp_path):
    path, expected = open_copy(algorithm, tmp_path)
    run = jaxrl.load(path)
    assert run.config | json.loads((path / "config.json").read_text()) == run.config
    np.testing.assert_allclose(run.policy()(OBS), expected["actions"], rtol=1e-4)
    np.testing.assert_allclose(run.best().policy()(OBS), expected["best_actions"], rtol=1e-4)
    np.testing.assert_allclose(run.evaluate().mean(), run.summary["eval_return"], rtol=1e-4)
    later = resume(path, steps=96)
    assert later.metrics["steps"].tolist() == [[32, 64, 96]]
    np.testing.assert_allclose(later.policy()(OBS), expected["later_actions"], rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", store.RUNS)
def test_every_kind_of_stored_run_opens_acts_and_goes_on(name, tmp_path):
    path, expected = open_copy(name, tmp_path)
    agent = store.agent_of(name)
    run = jaxrl.load(path, agent=agent)
    assert run.config | json.loads((path / "config.json").read_text()) == run.config
    np.testing.assert_allclose(store.actions(run), expected["actions"], 1e-4, 1e-6)
    np.testing.assert_allclose(store.actions(run.best()), expected["best_actions"], 1e-4, 1e-6)

    logged = run.metrics["steps"][0].tolist()
    assert logged[-2:] == [32, 64]

    later = resume(path, agent=agent, steps=store.LATER_STEPS)
    assert later.metrics["steps"][0].tolist() == [*logged, 96]
    is_brax = run.config["env"].startswith("brax:")
    assert later.summary.get("backend") == ("generalized" if is_brax else None)
    np.testing.assert_allclose(store.actions(later), expected["later_actions"], 1e-2, 1e-3)
    weights = store.weights(later)
    assert {name: weights[name] for name in expected["later_weights"]} == pytest.approx(
        expected["later_weights"], rel=1e-2, abs=1e-3
    )


@pytest.mark.slow
def test_a_stored_sweep_opens_acts_and_goes_on(tmp_path):
    path, expected = open_copy("sweep", tmp_path)
    begun = jaxrl.load_sweep(path)
    assert not begun.finished
    np.testing.assert_allclose(store.actions(begun.run(0)), expected["actions"][0], 1e-4, 1e-6)
    whole = jaxrl.resume_sweep(path, progress=False)
    np.testing.assert_allclose(store.actions(whole.run(1)), expected["actions"][1], 1e-2, 1e-3)
    scores = {str(entry["trial"]): entry["score"] for entry in whole.ranking}
    assert scores == pytest.approx(expected["scores"], rel=1e-3)


@pytest.mark.slow
def test_a_stored_benchmark_opens_compares_and_goes_on(tmp_path):
    path, expected = open_copy("benchmark", tmp_path)
    assert store.scores(jaxrl.compare(path)) == expected["scores"]
    before = {run: contents(run / "checkpoints") for run in path.glob("*/*/seed-0")}
    later = store.benchmark(path, num_seeds=2)
    assert store.scores(later) == pytest.approx(expected["later_scores"], rel=1e-3)
    assert before == {run: contents(run / "checkpoints") for run in before}


def test_a_stored_run_lends_its_networks_and_statistics(tmp_path):
    source = FIRST_RELEASE / "td3"
    settings = {"preset": False, "steps": 8, "warmup_steps": 8, "replay_size": 8}
    with pytest.warns(UserWarning, match="nothing will be learned"):
        run = train("td3", init_from=source, **settings)
    assert run.agent_state.normalizer.obs.count.low.tolist() == [64 + 8]
    kernel = saved_arrays(source)["state.agent.actor.params.Dense_0.kernel"]
    np.testing.assert_array_equal(run.agent_state.actor.params["Dense_0"]["kernel"], kernel)


def layout(algorithm):
    """A line for each array of the state, with the defaults."""
    agent = make_agent(algorithm).replace(**NEEDED.get(algorithm.partition("+")[2], {}))
    loop = Loop(agent, jaxrl.make_env(EVERY_KIND[algorithm]), num_envs=2)
    arrays = jax.eval_shape(lambda: as_arrays(loop.init(agent, KEY)))
    return listed(arrays)


def listed(arrays):
    """Without the arrays that a checkpoint may lack."""
    needed = {name: x for name, x in arrays.items() if not ADDED_LATER.fullmatch(name)}
    return "".join(f"{name} {x.dtype}{list(x.shape)}\n" for name, x in sorted(needed.items()))


@pytest.mark.parametrize("algorithm", EVERY_KIND)
def test_the_state_is_laid_out_as_the_current_version_stores_it(algorithm):
    # The GAN's optimisers start anew each round, so their stored states are not read.
    (path,) = store.STORED.glob(f"*/layouts/{algorithm}.txt")
    stored = path.read_text()
    assert layout(algorithm) == re.sub(r".*goalgan\.\w+\.optimizer_state.*\n", "", stored)


def frames_layout():
    agent = small("dqn", hidden=4, cnn="2/5/1")
    arrays = jax.eval_shape(lambda: as_arrays(Loop(agent, Flicker(), 2).init(agent, KEY)))
    return listed(arrays)


def test_frames_and_convolutions_are_laid_out_as_the_current_version_stores_them():
    assert frames_layout() == (LAYOUTS / "frames.txt").read_text()
