"""Sizes that no machine has the memory for."""

import jax
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.training import footprint
from jaxrl.training.footprint import peak_bytes
from jaxrl.training.trainer import Trainer
from tests.probes import small
from tests.runs.tools import train

TD3 = "td3 --env Pendulum-v1 --set hidden=64 --set replay_size=1000"
PPO = "ppo --env CartPole-v1"
ON_HOST = "ppo --env gym:CartPole-v1"


@pytest.fixture(autouse=True)
def _a_small_machine(monkeypatch):
    monkeypatch.setattr(footprint, "free_memory", lambda: 8 * 10**9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "setting"),
    [
        (f"train {TD3} --num-seeds 2e9", "num_seeds"),
        (f"train {TD3} --set eval_episodes=2e9", "eval_episodes"),
        (f"train {TD3} --set eval_episodes=20M --num-seeds 100", "eval_episodes"),
        (f"train {TD3} --set batch_size=2e9", "batch_size"),
        (f"train {TD3} --set batch_size=2e9 --devices 2", "batch_size"),
        (f"train {TD3} --set n_step=2e9", "n_step"),
        (f"train {PPO} --set epochs=2e9", "epochs"),
        (f"train {PPO} --num-envs 2e9", "num_envs"),
        (f"train {ON_HOST} --set eval_episodes=2e9", "eval_episodes"),
        (f"train {ON_HOST} --num-envs 6.4M --set update_every=1 --set hidden=4", "num_envs"),
        (f"train {ON_HOST} --num-envs 1e8", "num_envs"),
        (f"train {ON_HOST} --num-envs 5000 --set env.workers=5000", "env.workers"),
        (f"train {ON_HOST} --set env.history=1e9", "env.history"),
        (f"train {PPO} --set env.history=1e9", "env.history"),
        (f"train {PPO} --set env.action_repeat=1e9 --set env.max_episode_steps=1e9", "repeat"),
        (f"sweep {TD3} --grid tau=0.1,0.2 --num-seeds 2e9", "num_seeds"),
        (f"sweep {TD3} --grid batch_size=8,2e9", "batch_size"),
        (f"sweep {TD3} --grid batch_size=8,1M --num-seeds 100 --wave-size 100", "wave-size"),
        ("control vanderpol --set expert.batch_size=2e9", "batch_size"),
        ("control vanderpol --set student.samples=2e9", "samples"),
        ("control vanderpol --set robust.validation_episodes=2e9", "validation_episodes"),
    ],
)
def test_a_command_refuses_before_it_trains(arguments, setting, tmp_path, capsys, monkeypatch):
    def too_late(*_, **__):
        pytest.fail("it has begun")

    monkeypatch.setattr(Trainer, "compile", too_late)
    monkeypatch.setattr("jaxrl.control.pipeline.start.train_experts", too_late)
    assert main([*arguments.split(), "--out", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert setting in line.partition("; ")[2]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_stored_run_refuses_and_stays_as_it_was(tmp_path, capsys, monkeypatch):
    run = train(small("td3"), steps=40, num_seeds=2, out=tmp_path)
    config = (tmp_path / "config.json").read_text()
    with pytest.raises(jaxrl.InputError, match=r"for 2 seed.*lower episodes"):
        run.evaluate(10**9)
    with pytest.raises(jaxrl.InputError, match="lower episodes"):
        jaxrl.evaluate(run.agent, run.policy().state, "Pendulum-v1", jax.random.key(0), 10**9)
    assert main(["eval", str(tmp_path), "--episodes", "2e9"]) == 2
    assert main(["resume", str(tmp_path), "--steps", "80", "--set", "batch_size=2e9"]) == 2
    assert capsys.readouterr().err.count("will not fit in memory") == 2
    assert (tmp_path / "config.json").read_text() == config
    assert run.evaluate(1001).shape == (2, 1001)
    monkeypatch.setattr(footprint, "free_memory", lambda: 10**5)
    with pytest.raises(jaxrl.InputError, match="fewer values"):
        run.evaluate_grid({"env.mass": range(1, 100)})


def test_other_functions_refuse():
    with pytest.raises(jaxrl.InputError, match="raise log_every"):
        jaxrl.make_train(small("td3"), "Pendulum-v1", steps=10**12, log_every=1)
    with pytest.raises(jaxrl.InputError, match="lower episodes"):
        jaxrl.control.assess("vanderpol", lambda x: x[:1], episodes=10**9)
    with pytest.raises(jaxrl.InputError, match="lower climbers"):
        jaxrl.control.falsify("vanderpol", lambda x: x[:1], climbers=10**9)


def test_only_arrays_that_must_be_stored_count_and_only_while_they_are_needed():
    def layers(x, weights):
        for _ in range(5):
            x = x @ weights
        # XLA never stores the 100 x 10 x 10 differences.
        return (x[:, :, None] - x[:, None, :]).sum()

    x = jax.ShapeDtypeStruct((100, 10), "float32")
    weights = jax.ShapeDtypeStruct((10, 10), "float32")
    assert peak_bytes(jax.make_jaxpr(jax.jit(layers))(x, weights).jaxpr) == 2 * 100 * 10 * 4
