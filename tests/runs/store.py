"""Stores the tiny runs of `tests/runs/stored`, with how they act before and after a resume.

A release runs `python -m tests.runs.store COMMIT`, once, which stores the kinds that no earlier
release has. What it has stored is never stored anew.
"""

import contextlib
import functools
import json
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import jax
import numpy as np

import jaxrl
from jaxrl.core.spaces import map_space
from jaxrl.runs.storage.checkpoint import sealed
from tests.host_probes import BYTES
from tests.runs import stored_agents
from tests.runs.tools import StopHereError, resume, stop_at, train

STORED = Path(__file__).with_name("stored")
STEPS = 64
LATER_STEPS = 96
TINY = {
    "preset": False,
    "steps": STEPS,
    "hidden": (4,),
    "batch_size": 16,
    "learning_rate": 0.01,
    "normalize_obs": True,
    "log_every": 32,
    "eval_every": 32,
    "env.max_episode_steps": 10,
}
REPLAY = {"replay_size": 32, "warmup_steps": 32}
ROLLOUT = {"num_envs": 2, "update_every": 8, "epochs": 2, "normalize_reward": True}
ATOMS = {"critic_atoms": 5, "value_min": -100, "value_max": 0}
GAN = dict.fromkeys(["gan_generator_hidden", "gan_discriminator_hidden"], (4,))
MASS = {"env.randomize.mass": (0.5, 1.5)}
BODY_MASS = {"env.randomize.body_mass": (0.5, 1.5)}
RUNS = {
    "sac-two-seeds": ("sac", "Pendulum-v1", REPLAY | {"num_seeds": 2}),
    "td3-distributional": ("td3", "Pendulum-v1", REPLAY | ATOMS),
    "dqn-gymnasium": ("dqn", "gym:CartPole-v1", REPLAY),
    "dqn-int64": ("dqn", BYTES, REPLAY),
    "ddpg-her-icm": ("ddpg+her+icm", "PointReach-v0", REPLAY | {"icm_hidden": (4,)}),
    "td3-goalgan": ("td3+goalgan", "PointUMaze-v0", REPLAY | GAN),
    "maddpg": ("maddpg", "SpeakerListener-v0", REPLAY | {"update_every": 1}),
    "ppo-brax": ("ppo", "brax:inverted_pendulum", ROLLOUT),
    "ppo-playground": ("ppo", "playground:CartpoleBalance", ROLLOUT),
    "ppo-randomized-history": ("ppo", "Pendulum-v1", ROLLOUT | MASS | {"env.history": 3}),
    "ppo-randomized-model": ("ppo", "playground:CartpoleBalance", ROLLOUT | BODY_MASS),
    "ppo-gru": ("ppo", "CartPole-v1", ROLLOUT | {"recurrent": "gru", "recurrent_size": 4}),
    "ppo-hopper": ("ppo", "brax:hopper", ROLLOUT),
    "dqn-per": ("dqn+per", "CartPole-v1", REPLAY),
    "flashsac": ("flashsac", "Pendulum-v1", REPLAY | {"critic_hidden": (4,), "critic_atoms": 5}),
    "pqn": ("pqn", "CartPole-v1", ROLLOUT),
    "sac-linen": (stored_agents.with_linen, "Pendulum-v1", REPLAY),
    "ddpg-nnx": (stored_agents.with_nnx, "Pendulum-v1", REPLAY),
}


def actions(run):
    """Those of every seed on fixed observations, as one flat list."""
    spec = run.agent_state.spec
    space = jaxrl.Dict(spec.observation_spaces) if spec.agents else spec.observation_space

    def observations(part):
        wave = np.sin(1.7 * np.arange(12 * part.size)).reshape(12, *part.shape)
        is_counting = 1e9 < part.high.max() < 1e11
        return np.round(105 + 5 * wave) if is_counting else wave / 4

    obs = map_space(observations, space)
    taken = jax.tree.leaves([run.policy(seed)(obs) for seed in run.seeds])
    return np.concatenate([np.ravel(each) for each in taken]).tolist()


def weights(run):
    """The sum of each array of the networks and statistics that holds floats."""
    leaves = jax.tree.leaves_with_path(run.agent_state.learned())
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): float(np.abs(leaf).sum())
        for path, leaf in leaves
        if leaf.dtype.kind == "f"
    }


def agent_of(name):
    """The agent that `load` and `resume` need, if the run has networks of its own."""
    algorithm, _, _ = RUNS[name]
    return algorithm() if callable(algorithm) else None


def benchmark(path, num_seeds):
    """The benchmark that is stored with one seed, and goes on with a second."""
    algorithms = {"PPO": "ppo", "PPO, short horizon": {"algorithm": "ppo", "gamma": 0.9}}
    settings = TINY | ROLLOUT | {"eval_episodes": 3, "devices": 1, "progress": False}
    return jaxrl.benchmark(algorithms, "Pendulum-v1", num_seeds=num_seeds, out=path, **settings)


def store_run(name, path):
    algorithm, env, settings = RUNS[name]
    agent = agent_of(name)
    run = train(agent or algorithm, env, out=path, **TINY | settings)
    with _copy_of(path) as copy:
        later = resume(copy, agent=agent, steps=LATER_STEPS)
    expected = {
        "actions": actions(run),
        "best_actions": actions(run.best()),
        "later_actions": actions(later),
        "later_weights": weights(later),
    }
    _finish(path, expected)


def store_sweep(path):
    """Its first wave has ended, and its second is under way."""
    stop = stop_at(32)
    settings = TINY | ROLLOUT | {"eval_episodes": 3, "devices": 1, "num_seeds": 2}
    del settings["learning_rate"]
    with contextlib.suppress(StopHereError):
        jaxrl.sweep(
            "ppo",
            "Pendulum-v1",
            grid={"learning_rate": [0.001, 0.01]},
            wave_size=2,
            out=path,
            progress=False,
            callback=lambda row: row["trial"] == 1 and stop(row),
            **settings,
        )
    with _copy_of(path) as copy:
        whole = jaxrl.resume_sweep(copy, progress=False)
        expected = {
            "actions": [actions(whole.run(trial)) for trial in range(2)],
            "scores": {entry["trial"]: entry["score"] for entry in whole.ranking},
        }
    _finish(path, expected)


def store_benchmark(path):
    first = benchmark(path, num_seeds=1)
    with _copy_of(path) as copy:
        later = benchmark(copy, num_seeds=2)
    shutil.rmtree(path / "results")
    _finish(path, {"scores": scores(first), "later_scores": scores(later)})


def scores(comparison):
    """Each seed's last evaluation, by algorithm and seed."""
    return {f"{x['algorithm']}/{x['seed']}": x["eval_return"] for x in comparison.seeds}


@contextlib.contextmanager
def _copy_of(path):
    with tempfile.TemporaryDirectory() as scratch:
        yield shutil.copytree(path, Path(scratch, "copy"))


def _finish(path, expected):
    (path / "expected.json").write_text(json.dumps(expected) + "\n")
    # These follow from the rest.
    for folder in list(path.rglob("tensorboard")):
        shutil.rmtree(folder)
    for file in [*path.rglob("curve.png"), *path.rglob(".lock")]:
        file.unlink()
    # orbax notes the absolute path there, and never reads it.
    for file in path.rglob("checkpoint.json"):
        index = json.loads(file.read_text())
        for note in file.parent.glob("*/commit_success.txt"):
            note.write_bytes(b"")
            index["files"][note.relative_to(file.parent).as_posix()] = zlib.crc32(b"")
        file.write_text(json.dumps(sealed(index)) + "\n")


if __name__ == "__main__":
    kinds = {name: functools.partial(store_run, name) for name in RUNS}
    kinds |= {"sweep": store_sweep, "benchmark": store_benchmark}
    for name, store in kinds.items():
        if not any(STORED.glob(f"*/{name}")):
            store(STORED / sys.argv[1] / name)
