"""Brax's and Playground's robots on kernels. `benchmarks.checks.kernel_agreement` has all."""

import json

import brax.envs
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax.io import mjcf
from mujoco import mjx
from mujoco_playground import MjxEnv, State

import jaxrl
from benchmarks.checks import kernel_agreement as agreement
from jaxrl.cli.listing import listing
from jaxrl.envs.adapters.brax_family import physics_of
from tests.kernels.simulator.test_fuse import kernels_in
from tests.probes import KEY, small
from tests.runs.tools import assert_same_run, resume, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Brax System")]

SLIDER = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="2"/></body>
  </worldbody>
  <actuator><motor joint="x" gear="4"/></actuator>
</mujoco>
"""


class BraxSlider(brax.envs.PipelineEnv):
    def __init__(self, reward=lambda position: position):
        super().__init__(mjcf.loads(SLIDER), backend="generalized", n_frames=2)
        self._reward = reward

    def reset(self, rng):
        physics = self.pipeline_init(jax.random.uniform(rng, (1,)), jnp.zeros(1))
        return brax.envs.State(physics, physics.qd, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        physics = self.pipeline_step(state.pipeline_state, action)
        reward = self._reward(physics.q[0])
        return state.replace(pipeline_state=physics, obs=physics.qd, reward=reward)


class MjxSlider(MjxEnv):
    xml_path = ""
    action_size = 1
    mj_model = mujoco.MjModel.from_xml_string(SLIDER)
    mjx_model = None

    def __init__(self):
        self.mjx_model = mjx.put_model(self.mj_model, impl="jax")

    def reset(self, rng):
        data = mjx.forward(self.mjx_model, mjx.make_data(self.mj_model, impl="jax"))
        return State(data, data.qvel, jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state, action):
        data = state.data.replace(ctrl=action)
        data = jax.lax.fori_loop(0, 2, lambda _, data: mjx.step(self.mjx_model, data), data)
        return state.replace(data=data, obs=data.qvel)


def push(env):
    state, _ = env.reset(KEY, None)
    return env.step(state, jnp.ones(1), KEY, None)


@pytest.mark.newest
@pytest.mark.parametrize("kind", [BraxSlider, MjxSlider])
def test_a_users_own_robot_gets_kernels_and_keeps_its_state(kind):
    step = mjx.step
    fused = jaxrl.make_env(kind(), max_episode_steps=9)
    plain = jaxrl.make_env(kind(), max_episode_steps=9, kernel="false")
    assert kernels_in(lambda: push(fused)) == 2
    assert kernels_in(lambda: push(plain)) == 0
    assert [physics_of(env).runs_on() for env in (fused, plain)] == ["kernel", "XLA"]
    # 4 N on 2 kg for 0.02 s.
    np.testing.assert_allclose(push(fused)[1].obs, [0.04], rtol=1e-5)
    states = (jax.eval_shape(lambda env=env: push(env)) for env in (fused, plain))
    ours, theirs = map(jax.tree.leaves_with_path, states)
    assert ours == theirs
    assert mjx.step is step


def test_a_run_says_its_path_and_may_change_it_on_a_resume(tmp_path):
    def path_of(run):
        return json.loads((run.path / "summary.json").read_text())["physics"]

    def without_a_rule():
        return BraxSlider(jax.lax.lgamma)

    settings = {"num_envs": 2, "eval_every": 0, "env.max_episode_steps": 5, "out": tmp_path / "a"}
    reason = "the primitive lgamma has no rule"
    with pytest.warns(UserWarning, match=f"XLA runs the physics, without a kernel: {reason}"):
        run = train(small("ppo"), without_a_rule(), steps=32, **settings)
    assert path_of(run).startswith(f"kernel, but XLA for steps: {reason}")
    run = resume(run.path, env=without_a_rule(), steps=64, **{"env.kernel": False})
    assert path_of(run) == "XLA"
    # The stored setting reaches an environment object.
    assert path_of(resume(run.path, env=without_a_rule(), steps=96)) == "XLA"


def test_a_seed_repeats_bit_for_bit_on_all_threads(tmp_path):
    settings = {"env.backend": "spring", "num_envs": 64, "steps": 2048, "eval_every": 0}
    runs = [train(small("ppo"), "brax:hopper", out=tmp_path / x, **settings) for x in "ab"]
    assert runs[0].summary["physics"] == "kernel"
    assert_same_run(runs[0].path, runs[1].path)


def test_the_listing_says_the_path(capsys):
    listing.callback("brax:inverted_pendulum")
    words = " ".join(capsys.readouterr().out.split())
    assert "physics kernel" in words
    assert "env.kernel" in words


def test_the_setting_takes_true_or_false_only():
    with pytest.raises(jaxrl.InputError, match="kernel must be true or false"):
        jaxrl.make_env("brax:hopper", kernel="maybe")


def shaking(task):
    """A policy that keeps a robot moving, for a fraction of the cost of training one."""
    rng = np.random.default_rng(0)
    shape = agreement.EPISODES, *task.env.spec.action_space.shape
    return lambda _: rng.uniform(-1, 1, shape).astype(np.float32)


def assert_blow_ups_show(fused, plain, state, action):
    """Each environment gets one bad number, in one of the arrays that a step starts from."""
    rng = np.random.default_rng(0)
    # Spring and positional derive q and qd from the links' poses.
    has_links = hasattr(getattr(state, "pipeline_state", None), "x_i")
    names = (".x_i.pos", ".xd_i.ang") if has_links else (".q", ".qd", ".qpos", ".qvel")
    leaves = {
        jax.tree_util.keystr(path): np.array(x) for path, x in jax.tree.leaves_with_path(state)
    }
    targets = [action := action.copy(), *(x for path, x in leaves.items() if path.endswith(names))]
    for env in range(agreement.EPISODES):
        row = targets[env % len(targets)][env]
        row.flat[rng.integers(row.size)] = rng.choice([np.nan, np.inf, -np.inf])
    state = jax.tree.structure(state).unflatten(leaves.values())

    def is_seen(simulator):
        _, outcome = simulator.step(simulator.as_own(state), action)
        return ~(np.isfinite(outcome.obs).all(axis=1) & np.isfinite(outcome.reward))

    assert is_seen(plain).sum() > 10
    np.testing.assert_array_equal(is_seen(fused), is_seen(plain))


@pytest.mark.slow(in_ci="HopperHop")
@pytest.mark.parametrize("task", ["hopper/positional", "hopper/generalized", "HopperHop"])
def test_a_step_with_contacts_is_as_exact_as_xlas_and_a_blow_up_shows(task):
    fused = agreement.Simulator(task, kernel=True)
    plain = agreement.Simulator(task, kernel=False)
    samples = fused.play(shaking(fused), steps=60).samples
    ratio, leaf = agreement.error_ratio(task, fused, plain, samples)
    assert ratio <= agreement.MAX_ERROR_RATIO, leaf
    assert_blow_ups_show(fused, plain, *samples[1][:2])
    assert fused.env.runs_on() == "kernel"
    agreement.assemble_task(fused)


def test_a_trained_policy_scores_the_same_on_both_paths():
    row, passes = agreement.check("hopper/spring", steps=20_480)
    assert passes, row
