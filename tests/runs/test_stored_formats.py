"""Runs that were stored in each format version must open whole, for good.

`python -m tests.runs.test_stored_formats` stores runs in the current version. Those of a released
version are never stored anew: a change that breaks them needs a new version and a migration.
"""

import json
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.agents.registry import ADD_ONS, ALGORITHMS, make_agent
from jaxrl.runs.storage.checkpoint import as_arrays, sealed
from jaxrl.runs.storage.folder import FORMAT_VERSION
from jaxrl.training.loop import Loop
from tests.probes import KEY, Flicker, small, task_for
from tests.runs.tools import resume, train

STORED = Path(__file__).parent / "stored"
OBS = [[1.0, 0.0, 0.5], [-0.6, 0.8, -3.0]]
# DDPG's state is laid out as TD3's.
AGENTS = {"td3": {"replay_size": 32, "noise": "ou"}, "ppo": {}}
EVERY_KIND = {name: task_for(name) for name in ALGORITHMS}
EVERY_KIND |= {f"td3+{name}": "PointUMaze-v0" for name in ADD_ONS}
LAYOUTS = STORED / f"version_{FORMAT_VERSION}" / "layouts"


@pytest.mark.parametrize("algorithm", AGENTS)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_opens_acts_and_goes_on(version, algorithm, tmp_path):
    path = shutil.copytree(STORED / f"version_{version}" / algorithm, tmp_path / "run")
    expected, run = json.loads((path / "expected.json").read_text()), jaxrl.load(path)
    assert run.config | json.loads((path / "config.json").read_text()) == run.config
    np.testing.assert_allclose(run.policy()(OBS), expected["actions"], rtol=1e-4)
    np.testing.assert_allclose(run.best().policy()(OBS), expected["best_actions"], rtol=1e-4)
    np.testing.assert_allclose(run.evaluate().mean(), run.summary["eval_return"], rtol=1e-4)
    later = resume(path, steps=96)
    assert later.metrics["steps"].tolist() == [[32, 64, 96]]
    np.testing.assert_allclose(later.policy()(OBS), expected["later_actions"], rtol=1e-2)


def layout(algorithm):
    """A line for each array of the state, with the defaults."""
    agent = make_agent(algorithm)
    loop = Loop(agent, jaxrl.make_env(EVERY_KIND[algorithm]), num_envs=2)
    arrays = jax.eval_shape(lambda: as_arrays(loop.init(agent, KEY)))
    return listed(arrays)


def listed(arrays):
    return "".join(f"{name} {x.dtype}{list(x.shape)}\n" for name, x in sorted(arrays.items()))


@pytest.mark.parametrize("algorithm", EVERY_KIND)
def test_the_state_is_laid_out_as_the_current_version_stores_it(algorithm):
    assert layout(algorithm) == (LAYOUTS / f"{algorithm}.txt").read_text()


def frames_layout():
    agent = small("dqn", hidden=4, cnn="2/5/1")
    arrays = jax.eval_shape(lambda: as_arrays(Loop(agent, Flicker(), 2).init(agent, KEY)))
    return listed(arrays)


def test_frames_and_convolutions_are_laid_out_as_the_current_version_stores_them():
    assert frames_layout() == (LAYOUTS / "frames.txt").read_text()


def store(algorithm, path):
    agent = small(algorithm, hidden=4, learning_rate=0.01, **AGENTS[algorithm])
    settings = {"normalize_obs": True, "normalize_reward": True, "env.max_episode_steps": 10}
    settings |= {"log_every": 32, "eval_every": 32}
    run = train(agent, steps=64, out=path, **settings)
    later = train(agent, steps=96, **settings)
    policies = {"actions": run, "best_actions": run.best(), "later_actions": later}
    expected = {name: each.policy()(OBS).tolist() for name, each in policies.items()}
    (path / "expected.json").write_text(json.dumps(expected) + "\n")
    # These follow from the rest.
    shutil.rmtree(path / "tensorboard")
    (path / "curve.png").unlink()
    (path / ".lock").unlink(missing_ok=True)
    # orbax notes the absolute path there, and never reads it.
    checkpoint = path / "checkpoints" / "64"
    index = json.loads((checkpoint / "checkpoint.json").read_text())
    for note in checkpoint.glob("*/commit_success.txt"):
        note.write_bytes(b"")
        index["files"][note.relative_to(checkpoint).as_posix()] = zlib.crc32(b"")
    (checkpoint / "checkpoint.json").write_text(json.dumps(sealed(index)) + "\n")


if __name__ == "__main__":
    for name in AGENTS:
        store(name, STORED / f"version_{FORMAT_VERSION}" / name)
    LAYOUTS.mkdir(exist_ok=True)
    for name in EVERY_KIND:
        (LAYOUTS / f"{name}.txt").write_text(layout(name))
    (LAYOUTS / "frames.txt").write_text(frames_layout())
