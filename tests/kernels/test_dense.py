"""The CPU's kernel for dense layers, against float64 and plain autodiff."""

import itertools
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl.agents.registry import make_agent
from jaxrl.kernels import native
from jaxrl.kernels.dense import layers as dense
from jaxrl.kernels.dense import matmuls
from jaxrl.kernels.dense.layers import apply_layers
from tests.kernels.simulator.test_rules import primitives
from tests.probes import KEY, Flicker, small
from tests.runs.tools import resume, train


def draw(widths, rows, batch=(), layer_norm=False):
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.normal(size=(*batch, *shape)).astype(np.float32)

    pairs = itertools.pairwise(widths)
    x, layers = normal(rows, widths[0]), [(normal(i, o) / i**0.5, normal(o)) for i, o in pairs]
    for index, width in enumerate(widths[1:-1] if layer_norm else []):
        layers[index] += normal(width), normal(width)
    return x, layers


def plain(x, layers, activation, precision=None):
    for kernel, bias, *norm in layers[:-1]:
        x = x @ kernel + bias
        if norm:
            x = nn.LayerNorm().apply({"params": {"scale": norm[0], "bias": norm[1]}}, x)
        x = getattr(jax.nn, activation)(x)
    return x @ layers[-1][0] + layers[-1][1]


def with_gradients(apply, activation, wanted=(0, 1)):
    def loss(x, layers):
        output = apply(x, layers, activation, None)
        return jnp.sin(output).mean(), output

    return jax.value_and_grad(loss, wanted, has_aux=True)


def kernel_calls(function, *arguments, platform="cpu"):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))
    return lowered.as_text().count("@jaxrl_matmuls")


@settings(max_examples=12)
@example([300, 270, 17, 1], 601, "relu", (0, 1))
@example([4, 288, 3], 64, "relu", (0, 1))
@example([4, 40, 70, 9, 3], 31, "relu", (0, 1))
@example([32, 3], 700, "relu", (0, 1))
@example([3, 32], 701, "relu", (0, 1))
@example([3, 64, 64, 2], 2051, "tanh", (1,))
@example([5, 33, 4], 40, "swish", (0, 1))
@given(
    st.lists(st.integers(1, 70), min_size=2, max_size=4),
    st.integers(8, 300),
    st.sampled_from(["relu", "tanh"]),
    st.sampled_from([(0,), (1,), (0, 1)]),
)
def test_outputs_and_gradients_are_those_of_plain_layers(widths, rows, activation, wanted):
    x, layers = draw(widths, rows)
    ours = with_gradients(apply_layers, activation, wanted)
    assert kernel_calls(ours, x, layers)
    expected = jax.jit(with_gradients(plain, activation, wanted))(x, layers)
    chex.assert_trees_all_close(jax.jit(ours)(x, layers), expected, rtol=1e-4, atol=2e-5)
    output = jax.jit(lambda: apply_layers(x, layers, activation, None))()
    np.testing.assert_allclose(output, expected[0][1], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("widths", "rows", "activation", "wanted"),
    [
        ([7, 128, 128, 128, 1], 256, "relu", (0, 1)),
        ([300, 270, 17, 3], 2051, "tanh", (1,)),
        ([3, 70, 33, 6], 9, "relu", (0,)),
        ([5, 33, 40, 4], 40, "swish", (0, 1)),
    ],
)
def test_layer_norm_is_flaxs_in_the_kernel_and_without(widths, rows, activation, wanted):
    x, layers = draw(widths, rows, layer_norm=True)
    ours = with_gradients(apply_layers, activation, wanted)
    assert kernel_calls(ours, x, layers) == (2 if activation != "swish" else 6)
    expected = jax.jit(with_gradients(plain, activation, wanted))(x, layers)
    exported = jax.export.export(jax.jit(ours))(x, layers)
    for found in jax.jit(ours)(x, layers), exported.call(x, layers):
        chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=2e-5)
    output = jax.jit(lambda: apply_layers(x, layers, activation, None))()
    np.testing.assert_allclose(output, expected[0][1], rtol=1e-4, atol=2e-5)


def test_layer_norm_has_flaxs_forward_derivatives():
    arguments = draw([4, 20, 12, 2], 16, layer_norm=True)

    def change(apply):
        return jax.jvp(lambda *both: apply(*both, "tanh", None), arguments, arguments)

    found, expected = (jax.jit(change, static_argnums=0)(x) for x in (apply_layers, plain))
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("lanes", [4, 16])
def test_any_vector_width_works(lanes, monkeypatch, request):
    monkeypatch.setattr(native, "lanes", lambda: lanes)
    matmuls.strip.cache_clear()
    request.addfinalizer(matmuls.strip.cache_clear)
    arguments = draw([5, 37, 64, 2], 300, layer_norm=True)
    ours = jax.jit(with_gradients(apply_layers, "tanh"))
    assert f"jaxrl_matmuls_{2 * lanes}" in ours.lower(*arguments).as_text()
    expected = jax.jit(with_gradients(plain, "tanh"))(*arguments)
    chex.assert_trees_all_close(ours(*arguments), expected, rtol=1e-4, atol=2e-5)


def through(activation, values):
    one = np.ones((1, 1), np.float32), np.zeros(1, np.float32)
    apply = jax.jit(lambda x: apply_layers(x[:, None], [one, one], activation, None)[:, 0])
    return np.asarray(apply(np.array(values, np.float32)))


def test_tanh_is_within_a_few_roundings_and_its_bounds():
    x = np.float32(np.r_[np.linspace(-12, 12, 100_001), np.logspace(-30, 30, 999), np.inf])
    found = through("tanh", x)
    np.testing.assert_allclose(found, np.tanh(np.float64(x)), rtol=5e-7)
    assert np.abs(found).max() <= 1


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_nan_stays_nan_and_in_its_row(activation):
    assert np.isnan(through(activation, [1] * 8 + [np.nan])).tolist() == [False] * 8 + [True]


def test_seeds_side_by_side_get_the_bits_that_each_gets_alone():
    arguments = draw([4, 64, 64, 1], 256, batch=(2, 3))

    def gradients(x, layers):
        output, pull = jax.vjp(lambda *both: apply_layers(*both, "relu", None), x, layers)
        return output, pull(output)

    together = jax.vmap(jax.vmap(gradients))
    assert kernel_calls(together, *arguments) == 2
    found = jax.jit(together)(*arguments)
    for index in np.ndindex(2, 3):
        alone = jax.jit(gradients)(*jax.tree.map(lambda x, index=index: x[index], arguments))
        chex.assert_trees_all_equal(jax.tree.map(lambda x, index=index: x[index], found), alone)


def compare_loops_in_threads_with_single_steps():
    _, layers = draw([4, 64, 64, 4], 256)
    # Long enough to be shared out.
    settle = jax.vmap(jaxrl.fuse(lambda x: jax.lax.fori_loop(0, 1500, lambda _, y: x + y / 2, x)))
    step = jax.jit(lambda x: settle(apply_layers(x, layers, "tanh", None)))
    in_a_loop = jax.jit(lambda xs: jax.lax.map(step, xs))
    inputs = np.random.default_rng(0).normal(size=(8, 100, 256, 4)).astype(np.float32)
    expected = [[np.asarray(step(x)) for x in xs] for xs in inputs]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda xs: np.asarray(in_a_loop(xs)), inputs))
    np.testing.assert_array_equal(found, expected)


def test_kernels_that_share_a_waiting_helper_keep_their_bits():
    # This process has several devices, among which no helper waits.
    code = f"import {__name__} as tests; tests.compare_loops_in_threads_with_single_steps()"
    subprocess.run(
        [sys.executable, "-c", code], check=True, timeout=120, cwd=Path(__file__).parents[2]
    )


def test_an_exported_program_needs_no_kernel():
    x, layers = draw([3, 8, 2], 16)
    apply = jax.jit(lambda x: apply_layers(x, layers, "relu", None))
    np.testing.assert_allclose(jax.export.export(apply)(x).call(x), apply(x), atol=1e-5)


def test_on_a_gpu_twin_critics_share_their_matmuls_in_the_plain_layout(monkeypatch):
    monkeypatch.setattr(dense.jax, "default_backend", lambda: "gpu")
    spec = jaxrl.make_env("Pendulum-v1").spec
    batch = jaxrl.Batch(*map(jnp.zeros, [(16, 3), (16, 1), (16,), (16,), (16, 3)]))

    def matmuls(agent):
        state = jax.eval_shape(lambda: agent.init(KEY, spec))
        traced = jax.jit(agent.update).trace(state, batch, KEY)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert not re.search("optimization_barrier|jaxrl_matmuls", text)
        return text.count("dot_general")

    assert matmuls(jaxrl.TD3()) == matmuls(jaxrl.DDPG()) > 0


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("td3+icm+goalgan", "PointUMaze-v0"), ("flashsac", "Pendulum-v1"), ("dqn", Flicker())],
    ids=["add-ons", "residual", "images"],
)
def test_the_switch_reaches_every_network(algorithm, env):
    def uses_the_kernel(**settings):
        agent = make_agent(algorithm).replace(hidden=(8,), replay_size=64, **settings)
        run = jaxrl.make_train(agent, env, steps=20_000, num_envs=8)
        return "matmuls" in primitives(jax.make_jaxpr(run)(KEY).jaxpr)

    assert not uses_the_kernel(dense_kernel=False)
    assert algorithm != "dqn" or uses_the_kernel()


@pytest.mark.slow
def test_the_summary_names_the_path_which_a_resume_may_change(tmp_path):
    run = train(small("ppo"), steps=16, eval_every=0, out=tmp_path)
    assert run.summary["dense_layers"] == "kernel"
    assert resume(tmp_path, steps=32, dense_kernel=False).summary["dense_layers"] == "XLA"
