"""A notebook: programs that are kept and never stale, and runs that have no folder."""

import json
import threading

import brax.envs
import chex
import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mujoco_playground import dm_control_suite

import jaxrl
from jaxrl._platform import compilation
from jaxrl._platform.kept import Kept
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.runs import reuse
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.training.trainer import Trainer
from tests.probes import KEY, Probe, counter, flat, small
from tests.runs.tools import assert_same_run, resume, train


@pytest.fixture
def work(monkeypatch):
    """The names of what is traced as a `Trainer`, and of what is compiled."""
    done = []
    monkeypatch.setattr(compilation, "_PROGRAMS", Kept("programs", 2**30))

    def note(kind, name):
        function = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given: done.append(name) or function(*given))

    note(Trainer, "_trace")
    note(jax.stages.Lowered, "compile")
    return done


def returns(run):
    return run.summary["eval_return"][0]


def test_another_seed_rate_length_or_parameter_traces_and_compiles_nothing(work, tmp_path):
    changed = {"seed": 3, "learning_rate": 0.01, "steps": 800, "env.gravity": 5.0}
    train(small("td3"))
    assert work.count("compile") == 3
    work.clear()
    train(small("td3"), out=tmp_path / "kept", **changed)
    assert work == []
    # An environment object is traced again.
    del changed["env.gravity"]
    train(
        small("td3"), jaxrl.make_env("Pendulum-v1", gravity=5.0), out=tmp_path / "traced", **changed
    )
    assert work == ["_trace"]
    for each in ("kept", "traced"):
        path = tmp_path / each / "summary.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"env": None}))
    assert_same_run(tmp_path / "kept", tmp_path / "traced")


@pytest.mark.parametrize(
    "change",
    [{"num_envs": 2}, {"hidden": (8,)}, {"env.max_episode_steps": 9}, {"eval_episodes": 2}],
)
def test_another_static_setting_is_traced(change, work, monkeypatch):
    class TracedError(Exception):
        pass

    def stop(*_, **__):
        raise TracedError

    monkeypatch.setattr(Trainer, "compile", stop)
    for settings in {}, {}, change:
        with pytest.raises(TracedError):
            train(small("ppo"), **settings)
    assert work == ["_trace"] * 2


@pytest.mark.newest
def test_users_code_is_never_stale(work):
    # Large enough that a program's text might leave it out.
    table = np.zeros(50_000, np.float32)
    env = Probe(lambda time: 0.0, lambda time, action: jnp.array(table)[time + 25_000], 3)
    assert returns(train(small("ppo"), env, steps=16)) == 0
    work.clear()
    assert returns(train(small("ppo"), env, steps=16)) == 0
    assert work == ["_trace"]
    table[25_001] = 7
    assert returns(train(small("ppo"), env, steps=16)) == 7


def test_a_program_with_a_callback_is_not_kept(work):
    def paying(amount):
        def pay(time, action):
            like = jax.ShapeDtypeStruct((), np.float32)
            return jax.pure_callback(lambda: np.float32(amount), like, vmap_method="sequential")

        return Probe(lambda time: 0.0, pay, 3)

    assert [returns(train(small("ppo"), paying(x), steps=16)) for x in (1, 2)] == [3, 6]


def test_programs_that_read_different_arguments_differ(work):
    programs = [compilation.compiled(f, 1.0, 2.0) for f in (lambda a, b: -a, lambda a, b: -b)]
    assert [program(1.0, 2.0) for program in programs] == [-1, -2]


def test_a_module_that_is_defined_again_compiles_nothing_unless_it_has_changed(work):
    def run(scale):
        class Actor(nn.Module):
            @nn.compact
            def __call__(self, obs):
                return scale * nn.Dense(1)(obs)

        return train(small("td3", actor=Actor()), steps=40)

    first = run(1.0)
    work.clear()
    again = run(1.0)
    assert work == ["_trace"]
    chex.assert_trees_all_equal(again.agent_state, first.agent_state)
    assert not run(0.0).rollout().action.any()


def test_a_replaced_method_is_traced(work, monkeypatch):
    train(small("td3"), steps=40)
    monkeypatch.setattr(
        jaxrl.TD3, "td_target", lambda self, state, batch, key: 0 * batch.reward + 50
    )
    assert train(small("td3"), steps=40).metrics["critic_loss"][0, -1] > 4000


def test_what_is_kept_is_bounded_and_can_be_cleared():
    kept = Kept("letters", 3)
    for letter in "abc":
        kept.put(letter, letter.upper())
    assert kept.get("a") == "A"
    kept.put("d", "D", size=2)
    assert [kept.get(letter) for letter in "abcd"] == ["A", None, None, "D"]
    kept.put("e", "E", size=4)
    assert kept.get("e") is None
    kept.put("a", "A")
    jax.clear_caches()
    assert kept.get("a") is None


@pytest.mark.slow
def test_a_robot_is_built_once_and_never_handed_out(work):
    def run(mass):
        settings = {"env.body_mass": mass, "env.max_episode_steps": 20}
        return train(small("ppo"), "brax:inverted_pendulum", steps=16, **settings)

    light = run(0.5)
    work.clear()
    heavy = run(20.0)
    assert work == []
    assert heavy.evaluate().mean() == pytest.approx(returns(heavy))
    fresh = jaxrl.make_env("brax:inverted_pendulum", body_mass=20.0, max_episode_steps=20)
    np.testing.assert_allclose(
        heavy.rollout().next_obs, heavy.rollout(env=fresh).next_obs, atol=1e-4
    )
    assert physics_of(heavy._envs.built) is physics_of(light._envs.built)  # noqa: SLF001
    assert physics_of(heavy.make_env()) is not physics_of(light._envs.built)  # noqa: SLF001


@pytest.mark.slow
@pytest.mark.parametrize("task", ["brax:inverted_pendulum", "playground:PendulumSwingup"])
def test_a_robot_that_is_registered_anew_is_built_anew(task, monkeypatch):
    first = reuse.shared_env(task)
    assert reuse.shared_env(task) is first
    family, name = task.split(":")
    registry = vars(brax.envs if family == "brax" else dm_control_suite)["_envs"]
    monkeypatch.setitem(registry, name, type("Own", (registry[name],), {}))
    own = [physics_of(reuse.shared_env(task)).task_object for _ in range(2)]
    assert [type(each).__name__ for each in own] == ["Own", "Own"]
    assert own[0] is not own[1]


def test_a_program_is_kept_for_each_device(work):
    def device_of_a_result():
        return compilation.compiled(jnp.negative, 1.0)(1.0).device

    with jax.default_device(jax.devices()[1]):
        assert device_of_a_result() == jax.devices()[1]
    assert device_of_a_result() == jax.devices()[0]


@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_a_run_in_memory_goes_on_and_is_saved_as_if_it_had_had_a_folder(algorithm, tmp_path):
    settings = {"num_seeds": 2, "log_every": 96, "eval_every": 192, "steps": 384}
    train(small(algorithm), out=tmp_path / "on disk", **settings)
    resume(tmp_path / "on disk", steps=768, gamma=0.9)
    half = train(small(algorithm), **settings)
    before = flat(half.agent_state)
    # Twice, since the first must leave the run as it was.
    for name in ("first", "second"):
        resume(half, steps=768, gamma=0.9).save(tmp_path / name)
        assert_same_run(tmp_path / name, tmp_path / "on disk")
    np.testing.assert_array_equal(flat(half.agent_state), before)
    assert (half.summary["steps"], half.path) == (384, None)
    manifests = [RunFolder(tmp_path / name).read_manifest() for name in ("first", "on disk")]
    assert manifests[0]["changes"] == manifests[1]["changes"]
    assert resume(tmp_path / "first", steps=960).summary["steps"] == 960


def test_a_run_with_a_folder_and_own_code_goes_on_there_and_is_copied(tmp_path):
    run = train(small("td3", actor=nn.Dense(1)), counter(), steps=40, out=tmp_path / "a")
    longer = resume(run, steps=80)
    assert (longer.path, longer.summary["steps"]) == (run.path, 80)
    longer.save(tmp_path / "b")
    assert_same_run(tmp_path / "b", tmp_path / "a")
    for stale, path, cause in (run, "c", "has gone on"), (longer, "b", "already holds a run"):
        with pytest.raises(jaxrl.InputError, match=cause):
            stale.save(tmp_path / path)


def test_a_python_environment_goes_on_in_memory():
    run = train(small("ppo"), "gym:CartPole-v1", steps=32, eval_episodes=1)
    assert resume(run, steps=64).metrics["steps"][0, -1] == 64


def test_what_cannot_go_on_is_refused(tmp_path):
    run = train(small("td3"))
    assert run.save_replay(tmp_path / "replay.npz") == 400
    refusals = {
        "takes the run itself": lambda: resume(run.best(), steps=800),
        "hidden cannot change": lambda: resume(run, steps=800, hidden=(4,)),
        "has taken 400 already": lambda: resume(run, steps=100),
        "leave out agent= and env=": lambda: resume(run, env="Pendulum-v1"),
    }
    for cause, attempt in refusals.items():
        with pytest.raises(jaxrl.InputError, match=cause):
            attempt()


def test_init_from_takes_a_run_its_best_or_a_state(tmp_path):
    def actor_after_warm_up(source, **settings):
        with pytest.warns(UserWarning, match="nothing will be learned"):
            run = train(small("td3"), steps=8, seed=5, init_from=source, **settings)
        return flat(run.agent_state.actor.params)

    first = train(small("td3"), learning_rate=0.1)
    fresh = jaxrl.make_train(small("td3"), "Pendulum-v1", steps=64).init(KEY)
    for source, state in [
        (first, first.agent_state),
        (first.best(), first.best().agent_state),
        (first.agent_state, first.agent_state),
        (fresh, fresh.agent),
        (fresh.agent, fresh.agent),
    ]:
        np.testing.assert_array_equal(actor_after_warm_up(source), flat(state.actor.params))
    actor_after_warm_up(first, out=tmp_path / "a")
    assert jaxrl.load(tmp_path / "a").config["init_from"] == {"python_object": "Run"}
    assert resume(tmp_path / "a", steps=64).summary["steps"] == 64
    with pytest.raises(jaxrl.InputError, match="began from networks in memory"):
        jaxrl.train(config=tmp_path / "a" / "config.json")


def test_init_from_refuses_a_state_of_other_networks():
    spec = jaxrl.make_env("Pendulum-v1").spec
    others = {"have no .* of shape": {"hidden": (3,)}, "this agent lacks": {"normalize_obs": True}}
    for cause, settings in others.items():
        with pytest.raises(jaxrl.InputError, match=cause):
            train(small("td3"), init_from=small("td3", **settings).init(KEY, spec))


def test_make_train_gives_the_state_that_it_starts_from():
    run = jaxrl.make_train(small("ppo"), counter(), steps=32)
    whole, in_two = jax.jit(lambda key: (run(key), run(state=run.init(key))))(KEY)
    np.testing.assert_allclose(flat(in_two[0].agent), flat(whole[0].agent), atol=1e-6)


def test_a_rollout_is_the_first_episode_of_an_evaluation():
    episode = train(small("ppo"), counter(), steps=16).rollout()
    assert episode.obs.tolist() == [[0], [1], [2]]
    assert episode.next_obs.tolist() == [[1], [2], [3]]
    assert episode.terminated.tolist() == [False, False, True]
    run = train(small("td3"))
    episode = run.rollout()
    assert episode.truncated.nonzero()[0].tolist() == [199]
    assert episode.reward.sum() == pytest.approx(run.evaluate(1)[0, 0], rel=1e-4)
    np.testing.assert_allclose(episode.action[0], run.policy()(episode.obs[0]), atol=1e-5)


def test_a_rollout_of_a_python_environment_is_its_first_episode_too():
    run = train(small("ppo"), lambda: gymnasium.make("CartPole-v1"), steps=32, eval_episodes=1)
    episode = run.rollout()
    assert episode.reward.sum() == len(episode.obs) == returns(run)
    np.testing.assert_array_equal(episode.obs[1:], episode.next_obs[:-1])


def test_a_plot_takes_labels():
    runs = [train(small("td3"), seed=seed) for seed in range(3)]
    legend = jaxrl.plot({"_$one$": runs[0], 2: runs[1:]}).axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["_$one$, 1 seed", "2, 2 seeds"]
    with pytest.raises(jaxrl.InputError, match="'none' has no run"):
        jaxrl.plot({"none": []})


def test_a_plot_follows_a_run_to_its_end(tmp_path):
    picture, figures = tmp_path / "live.png", []
    follower = threading.Thread(
        target=lambda: figures.append(jaxrl.plot(tmp_path / "a", picture, follow=True))
    )

    def wait_for_a_picture(row):
        if row["steps"] == 200:
            follower.start()
            while not picture.exists() and follower.is_alive():
                follower.join(0.05)
            assert follower.is_alive()

    train(small("td3"), out=tmp_path / "a", eval_every=200, callback=wait_for_a_picture)
    follower.join()
    assert figures[0].axes[0].lines[-1].get_xdata().tolist() == [0, 200, 400]
