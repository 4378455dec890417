"""A merged program gives what the plain one gives, in fewer kernels."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxrl
from benchmarks.speed import launches
from jaxrl.kernels.merging import merge, packed_loops, regions
from jaxrl.kernels.merging.merge import merged
from jaxrl.ops.trees import is_key
from tests.kernels.simulator.cases import CASES
from tests.kernels.simulator.test_fuse import assert_same
from tests.kernels.simulator.test_rules import draw
from tests.probes import KEY, small

ROWS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(params=["cpu", "gpu"])
def platform(request, monkeypatch):
    """A GPU's rewriting is plain JAX, so a CPU can run it."""
    if request.param == "gpu":
        monkeypatch.setattr(regions, "evaluate", packed_loops.evaluate)
    return request.param


def of_every_kind(key, rows):
    """Loops that carry and stack every kind of array, with branches and loops inside."""

    def step(carry, row):
        key, total, count, flag, byte, nothing = carry
        key, drawn = jax.random.split(key)
        total = lax.cond(flag, lambda: total @ jnp.eye(3) + row, lambda: total)
        total, count = lax.cond(count > -3, lambda: (total * 2, count - 2), lambda: (-total, count))
        count = lax.while_loop(lambda count: count % 4 != 0, lambda count: count - 1, count)
        carry = key, total, count, ~flag, byte + 200, nothing
        return carry, (*carry, jax.random.normal(drawn, (2,)), jnp.nan, -jnp.inf)

    start = key, rows, jnp.int32(5), jnp.array(True), jnp.uint8(1), rows[:0]
    scans = [
        lax.scan(step, start, rows[:length], reverse=reverse, unroll=unroll)
        for length, reverse, unroll in [
            (4, False, 1),
            (3, True, 1),
            (1, False, 1),
            (0, False, 1),
            (4, False, 2),
        ]
    ]
    return scans, jnp.sort(rows.ravel()), rows.at[1, 2].add(3), jnp.cos(0.0) + 1


def test_loops_and_branches_give_the_same(platform):
    assert_same(jax.jit(merged(of_every_kind))(KEY, ROWS), jax.jit(of_every_kind)(KEY, ROWS))


def test_a_batched_condition_gives_the_same(platform):
    def halve(x):
        return lax.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))

    _, counts = jax.jit(jax.vmap(merged(halve)))(np.float32([1, 2, 64]))
    assert counts.tolist() == [0, 1, 6]


@pytest.mark.parametrize("part", range(4))
def test_every_primitive_that_a_region_may_hold_compiles_in_one(part):
    """XLA aborts on what a region cannot hold."""
    allowed = regions._PLAIN | regions._VIEWS | regions._READS | regions._REDUCTIONS  # noqa: SLF001
    names = sorted(CASES.keys() & (allowed | {"dynamic_update_slice", "cond", "scan", "while"}))
    functions, arguments = zip(*(draw(name, 0) for name in names[part::4]), strict=True)

    def run(given):
        return [lax.map(f, rows) for f, rows in zip(functions, given, strict=True)]

    assert_same(jax.jit(merged(run))(arguments), jax.jit(run)(arguments))


def test_a_region_may_simplify_to_a_constant():
    ones = jax.jit(merged(lambda x: (x * 0 + 1) * 3))(jnp.arange(3))
    assert ones.tolist() == [3, 3, 3]


def test_what_is_equal_in_all_rows_stays_unbatched():
    function = merged(lambda x, count: (x * 2, count + 1))
    doubled, count = jax.vmap(function, (0, None), (0, None))(ROWS, 4)
    assert (doubled.tolist(), count) == ((2 * ROWS).tolist(), 5)


def test_gradients_and_effects_take_the_plain_program(capsys):
    assert jax.grad(merged(lambda x: lax.fori_loop(0, 3, lambda _, y: y * x, 1.0)))(2.0) == 12
    jax.jit(merged(lambda x: jax.debug.print("{}", x + 1)))(6)
    jax.effects_barrier()
    assert capsys.readouterr().out == "7\n"


def test_checkify_sees_inside():
    checked = checkify.checkify(merged(lambda x: jnp.log(x).sum()), checkify.nan_checks)
    assert "log" in jax.jit(checked)(ROWS)[0].get()


@pytest.mark.parametrize("check_vma", [False, True])
def test_it_lowers_for_a_gpu_under_shard_map(check_vma):
    def run(rows):
        return lax.fori_loop(0, 3, lambda _, c: (c[0] * 2, c[1] + 1), (rows, 0))[0]

    mesh = jax.make_mesh((2,), "x", (jax.sharding.AxisType.Auto,))
    specs = {"mesh": mesh, "in_specs": jax.P("x"), "out_specs": jax.P("x")}
    mapped = jax.jit(jax.shard_map(merged(run), check_vma=check_vma, **specs))
    text = mapped.trace(ROWS).lower(lowering_platforms=("cuda",)).as_text()
    assert ("xui32>" in text) != check_vma
    np.testing.assert_array_equal(mapped(ROWS), 8 * ROWS)


@pytest.mark.slow(in_ci="ppo|td3")
@pytest.mark.parametrize("algorithm", ["ppo", "td3", "sac", "ddpg"])
def test_a_run_learns_the_same_with_a_gpus_loops(algorithm, monkeypatch):
    def run():
        train = jaxrl.make_train(small(algorithm), "Pendulum-v1", steps=256, num_envs=2)
        found = jax.jit(train)(KEY)
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, found)

    monkeypatch.setattr(merge, "_KNOWS_REGIONS", False)
    plain = run()
    monkeypatch.setattr(merge, "_KNOWS_REGIONS", True)
    monkeypatch.setattr(regions, "evaluate", packed_loops.evaluate)
    chex.assert_trees_all_close(run(), plain, rtol=1e-3, atol=1e-4)


def test_a_chunk_has_few_kernels_on_a_cpu(monkeypatch):
    def count():
        train = jaxrl.make_train(small("td3"), "Pendulum-v1", steps=64)
        state = jax.eval_shape(train.init, KEY)
        return launches.cpu_kernels(jax.jit(train).lower(state).compile().as_text())

    with_regions = count()
    monkeypatch.setattr(merge, "_KNOWS_REGIONS", False)
    assert with_regions < count() / 2


# The most launches in `launches.PARTS`, under the presets for accelerators.
BUDGETS = {"ppo": (22, 64, 0, 95), "td3": (0, 84, 56, 50), "sac": (0, 105, 64, 50)}


@pytest.mark.slow(in_ci="H100")
@pytest.mark.parametrize("card", ["H100", "T4"])
def test_the_presets_are_one_graph_of_few_launches(card):
    # In one process, which builds the ant once.
    compiled = launches.compile_chunks([card], [(x, "brax:ant", {}) for x in BUDGETS])
    for algorithm, (text,) in zip(BUDGETS, compiled, strict=True):
        counts = launches.launches_by_part(text["hlo"]).values()
        assert launches.is_one_graph(text["thunks"]), algorithm
        assert "xla.gpu.ptx" in text["hlo"]
        for count, most in zip(counts, BUDGETS[algorithm], strict=True):
            assert most / 2 <= count <= most, (algorithm, counts)


@pytest.mark.slow
def test_the_loops_of_make_train_are_in_a_graph_too():
    settings = {"make_train": True, "num_envs": 64, "update_every": 8}
    ((text,),) = launches.compile_chunks(["T4"], [("ppo", "Pendulum-v1", settings)])
    assert "kWhile" in text["thunks"]
    assert "kWhile" not in launches.outermost_thunks(text["thunks"])
