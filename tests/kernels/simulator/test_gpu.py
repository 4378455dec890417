"""The real PTX, executed without a GPU, and the trial that it must pass on one."""

import functools
import re
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl
from benchmarks.checks.kernel_agreement import assemble, programs_in
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.kernels.simulator import cuda, fuse, proof
from tests.kernels.simulator import ptx
from tests.kernels.simulator.test_fuse import assert_same, kernels_in, of_many_rules, swing, swings

pytestmark = pytest.mark.filterwarnings("error:XLA runs")
REAL_CALL = cuda._call  # noqa: SLF001


@pytest.fixture
def launches(monkeypatch):
    """This CPU stands for the card. Gives the PTX of each launch that is traced."""
    codes = []
    monkeypatch.setattr(proof, "card", lambda: jax.devices()[0])
    monkeypatch.setattr(
        cuda, "_call", lambda code, *rest: codes.append(code) or ptx.call(code, *rest)
    )
    return codes


def on_gpu(function, *arguments):
    """Runs a function that is one kernel under one `vmap`, through its PTX."""
    traced = jax.jit(function).trace(*arguments)
    (program,) = programs_in(traced.jaxpr.jaxpr)
    leaves = jax.tree.leaves(arguments)
    launch = functools.partial(fuse._launch, "cuda", program=program, batch=(len(leaves[0]),))  # noqa: SLF001
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), jax.jit(launch)(*leaves))


@pytest.mark.parametrize("most_on_the_stack", [4096, 5])
def test_the_ptx_gives_what_jax_gives(most_on_the_stack, launches, monkeypatch, compilations):
    monkeypatch.setattr(cuda, "_MAX_STACK_SLOTS", most_on_the_stack)
    function, arguments = of_many_rules()
    ours = on_gpu(jax.vmap(jaxrl.fuse(function)), arguments)
    assert_same(ours, jax.jit(lambda rows: lax.map(function, rows))(arguments))
    text = launches[0].decode()
    assemble(text)
    assert (".local" in text) == (most_on_the_stack > 5)
    assert set(re.findall(r"\.func (\w+)", text)) == {"matmul"}


def lowers_to_ptx(function, *arguments):
    """The trial runs in a thread of its own. This thread's launch is the real one."""
    simulated = cuda._call  # noqa: SLF001

    def call(*arguments):
        is_trial = threading.current_thread() is not threading.main_thread()
        return (simulated if is_trial else REAL_CALL)(*arguments)

    with mock.patch.object(cuda, "_call", call):
        return kernels_in(jaxrl.fuse(function), *arguments, platform="cuda") == 1


def changed_call(monkeypatch, old, new):
    monkeypatch.setattr(cuda, "_call", lambda code, *rest: ptx.call(code.replace(old, new), *rest))


def test_without_a_card_it_lowers_untried():
    assert kernels_in(jax.vmap(jaxrl.fuse(swing)), *swings(40), platform="cuda") == 1


def test_a_kernel_that_passes_its_trial_is_used(launches):
    assert lowers_to_ptx(swing, *swings())


@pytest.mark.parametrize(("old", "new"), [(b"sub.f32", b"add.f32"), (b"16777217", b"16777216")])
def test_a_kernel_with_a_wrong_instruction_gets_xlas_path(old, new, launches, monkeypatch):
    changed_call(monkeypatch, old, new)
    with pytest.warns(UserWarning, match="XLA runs swing.*differs from the CPU's") as caught:
        assert not lowers_to_ptx(swing, *swings())
    assert len(caught) == 1


def endless_below_one(x):
    return lax.while_loop(lambda x: x < 1, jnp.square, x)


@pytest.mark.parametrize("function", [jnp.cumprod, lambda x: endless_below_one(x[0])])
def test_a_kernel_that_does_not_load_gets_xlas_path(function, monkeypatch):
    # This CPU knows no PTX.
    monkeypatch.setattr(proof, "card", lambda: jax.devices()[0])
    with pytest.warns(UserWarning, match="it fails on this GPU: .*ptx"):
        assert not kernels_in(jaxrl.fuse(function), np.ones(2, np.float32), platform="cuda")


def test_made_up_operands_never_enter_a_while_loop(launches):
    assert lowers_to_ptx(endless_below_one, 2.0)


@pytest.mark.slow(in_ci="ant|mjx:Hopper")
@pytest.mark.parametrize(
    "task",
    [
        "brax:ant",
        "mjx:Hopper-v5",
        "mjx:Humanoid-v5",
        "playground:HopperHop",
        "playground:HumanoidRun",
    ],
)
def test_a_robots_ptx_passes_its_trial_and_steps_as_the_cpus_kernel(task, launches):
    env = physics_of(jaxrl.make_env(task))
    keys = jax.random.split(jax.random.key(1), 37)
    reset = jax.vmap(lambda key: env.reset(key, None)[0])
    step = jax.jit(jax.vmap(lambda state, action: env._step(state, action, {})))  # noqa: SLF001
    actions = np.random.default_rng(0).uniform(-1, 1, (9, 37, *env.spec.action_shape))
    states = jax.jit(reset)(keys)
    # Until it has met the ground.
    for action in actions.astype(np.float32):
        before, states = states, step(states, action)

    found = on_gpu(step, before, action)
    for ours, wanted in (found.obs, states.obs), (found.reward, states.reward):
        errors = np.abs(ours - wanted).reshape(37, -1).max(axis=1) / (1 + np.abs(wanted).max())
        assert np.median(errors) < 1e-5
        assert np.quantile(errors, 0.9) < 1e-3
    traced = jax.jit(reset).trace(keys), step.trace(before, action)
    programs = [program for each in traced for program in programs_in(each.jaxpr.jaxpr)]
    assert [fuse._fault_on_card(program) for program in programs] == [None, None]  # noqa: SLF001
