"""Properties of the programs that a run really executes."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

import jaxrl
from jaxrl.agents.registry import ALGORITHMS, algorithm_name
from jaxrl.training.loop import Loop
from jaxrl.training.trainer import Trainer
from tests.compiler import AS_USERS_COMPILE
from tests.probes import DISTINCT, KEY, Flicker, placed, small, task_for

ROWS = 50_021


def trace_chunk(agent, num_seeds, num_envs=2):
    loop = Loop(agent, jaxrl.make_env(task_for(algorithm_name(agent))), num_envs)
    return Trainer(*placed(agent, loop, num_seeds), eval_episodes=2).traced["chunk"]


def as_users_compile(traced):
    return traced.lower().compile(AS_USERS_COMPILE)


def buffer_sized_work(compiled):
    """The instructions that give an array as long as the replay, other than writes in place."""
    in_place = {
        "parameter",
        "get-tuple-element",
        "bitcast",
        "dynamic-update-slice",
        "scatter",
        "fusion",
    }
    lines = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", compiled.as_text())
    large = [
        (shape, op)
        for shape, op in lines
        if any(int(n) % ROWS == 0 < int(n) for n in shape.split(","))
    ]
    assert large
    return [op for _, op in large if op not in in_place]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "num_seeds"), [("td3", 1), *((x, 3) for x in ALGORITHMS)])
def test_the_chunk_lowers_for_accelerators_without_a_host_callback(algorithm, num_seeds):
    traced = trace_chunk(small(algorithm), num_seeds)
    assert not traced.jaxpr.effects
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.while" in text
        assert not re.search("callback|infeed|outfeed|stablehlo.send|stablehlo.recv", text)


@pytest.mark.parametrize(
    ("algorithm", "settings", "stays"),
    [("td3", {}, True), ("td3", {"critic_layer_norm": True}, False), ("flashsac", {}, False)],
)
def test_only_plain_layers_stay_under_the_axis_of_one_seed(algorithm, settings, stays):
    loop = Loop(small(algorithm, **settings), jaxrl.make_env("Pendulum-v1"), 1)
    assert (loop.for_one_seed() is loop) == stays


@pytest.mark.slow(in_ci="td3-1-1-1|td3-2-3-3")
@pytest.mark.parametrize("num_seeds", [1, 3])
@pytest.mark.parametrize(
    ("algorithm", "num_envs", "update_every"), [("td3", 1, 1), ("td3", 2, 3), ("dqn", 2, 1)]
)
@pytest.mark.usefixtures("full_compiler")
def test_the_chunk_never_copies_the_replay(algorithm, num_envs, update_every, num_seeds):
    agent = small(algorithm, replay_size=ROWS * num_envs, update_every=update_every)
    compiled = as_users_compile(trace_chunk(agent, num_seeds, num_envs))
    assert buffer_sized_work(compiled) == []
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * ROWS


@pytest.mark.slow(in_ci="1")
@pytest.mark.parametrize("num_seeds", [1, 3])
@pytest.mark.usefixtures("full_compiler")
def test_the_chunk_never_copies_the_priorities(num_seeds):
    agent = jaxrl.with_per(small("dqn", replay_size=32 * ROWS, n_step=2, updates_per_step=2))
    loop = Loop(agent, jaxrl.make_env("CartPole-v1"), 2)
    traced = Trainer(*placed(agent, loop, num_seeds), eval_episodes=2).traced["chunk"]
    compiled = as_users_compile(traced)
    assert buffer_sized_work(compiled) == []
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * ROWS


@pytest.mark.slow(in_ci="1")
@pytest.mark.parametrize("num_seeds", [1, 3])
@pytest.mark.usefixtures("full_compiler")
def test_the_chunk_never_copies_the_frames(num_seeds):
    agent = small("dqn", replay_size=2 * ROWS, cnn=())
    loop = Loop(agent, Flicker(), 2)
    traced = Trainer(*placed(agent, loop, num_seeds), eval_episodes=2).traced["chunk"]
    assert agent.make_memory(loop.env).frames
    assert as_users_compile(traced).memory_analysis().temp_size_in_bytes < 4 * ROWS


def test_the_search_for_copies_finds_one():
    undonated = jax.jit(lambda buffer, row: buffer.at[row].set(1))
    assert "copy" in buffer_sized_work(as_users_compile(undonated.trace(jnp.zeros(ROWS), 3)))


def test_the_policy_delay_and_resets_stay_branches_with_many_seeds():
    branches = [str(trace_chunk(small("td3"), seeds).jaxpr).count("cond[") for seeds in (1, 3)]
    assert branches[0] == branches[1] >= 2


def outermost_loops(jaxpr):
    found = []
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("scan", "while"):
            found.append(equation.primitive.name)
        else:
            found += [
                x for inner in jaxprs_in_params(equation.params) for x in outermost_loops(inner)
            ]
    return found


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_a_whole_run_is_one_scan_whose_memory_does_not_grow_with_its_length():
    def measure(steps):
        agent = small("td3", replay_size=ROWS)
        train = jax.jit(jax.vmap(jaxrl.make_train(agent, "Pendulum-v1", steps=steps)))
        traced = train.trace(jax.random.split(KEY))
        assert outermost_loops(traced.jaxpr.jaxpr) == ["scan"]
        memory = as_users_compile(traced).memory_analysis()
        return memory.temp_size_in_bytes, memory.output_size_in_bytes

    short = measure(100_000)
    assert short == measure(10_000_000)
    assert short[0] < short[1] / 4


@pytest.mark.slow(in_ci="td3")
@pytest.mark.parametrize("algorithm", DISTINCT)
def test_update_is_traced_once_in_a_whole_run(algorithm, monkeypatch):
    calls, update = [], ALGORITHMS[algorithm].update

    def counted(*arguments, **options):
        calls.append(1)
        return update(*arguments, **options)

    monkeypatch.setattr(ALGORITHMS[algorithm], "update", counted)
    jaxrl.train(small(algorithm), "Pendulum-v1", steps=160, num_seeds=2, devices=1, progress=False)
    assert len(calls) == 1
