"""`fuse` under JAX's transformations, and where it leaves a function to XLA."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxrl
from jaxrl.kernels import native
from jaxrl.kernels.simulator import cache, fuse, graph, schedule
from jaxrl.kernels.simulator.rules import RULES
from tests.kernels.simulator.test_rules import as_numbers, assert_agree, draw

pytestmark = pytest.mark.filterwarnings("error:XLA runs")


def swing(state, torque):
    def substep(_, carry):
        angle, speed = carry
        speed = speed + 0.1 * (torque - jnp.sin(angle))
        return angle + 0.1 * speed, speed

    angle, speed = lax.fori_loop(0, 4, substep, (state["angle"], state["speed"]))
    after = {"angle": angle, "speed": speed, "count": state["count"] + 2**24 + 1}
    return after, {"is_up": jnp.abs(angle) > 1, "torque": torque, "none": angle[:0], "one": 1.0}


def swings(*batch):
    rng = np.random.default_rng(0)
    angle, speed, torque = rng.normal(size=(3, *batch, 11)).astype(np.float32)
    return {"angle": angle, "speed": speed, "count": np.ones(batch, np.int32)}, torque


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for leaf, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert_agree(as_numbers(jnp.asarray(leaf)), as_numbers(jnp.asarray(expected)))


def kernels_in(function, *arguments, platform="cpu"):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    return text.count("custom_call @jaxrl_" if platform == "cpu" else "xla.gpu.ptx")


def forget():
    fuse._prepared.cache_clear()  # noqa: SLF001
    cache._IN_MEMORY.clear()  # noqa: SLF001


def test_one_kernel_serves_any_nesting_of_vmap_and_any_number_of_environments(compilations):
    for batch in [(), (1,), (0,), (9,), (2, 3, 5), (1000,)]:
        ours, theirs = jaxrl.fuse(swing), swing
        for _ in batch:
            ours, theirs = jax.vmap(ours), jax.vmap(theirs)
        assert_same(jax.jit(ours)(*swings(*batch)), jax.jit(theirs)(*swings(*batch)))
        assert kernels_in(ours, *swings(*batch)) == (0 not in batch)
    assert len(compilations) == 1


def test_it_takes_any_axes_and_keywords_and_runs_without_jit():
    def run(step):
        inner = jax.vmap(lambda torque: step(swings()[0], torque=torque), 1, -1)
        return jax.vmap(inner)(swings(2, 3)[1].swapaxes(1, 2))

    assert_same(run(jaxrl.fuse(swing)), jax.jit(lambda: run(swing))())


def test_it_runs_under_scan():
    def run(step):
        state, torques = swings(6, 5)
        return lax.scan(jax.vmap(step), jax.tree.map(lambda x: x[0], state), torques)

    assert_same(run(jaxrl.fuse(swing)), run(swing))


@pytest.mark.parametrize("check_vma", [True, False])
def test_it_runs_under_shard_map(check_vma):
    mesh = jax.make_mesh((2,), ("envs",), (AxisType.Auto,))
    rows = PartitionSpec("envs")

    def share(states, torque):
        return jax.vmap(jaxrl.fuse(swing), (0, None))(states, torque)

    spread = jax.shard_map(
        share, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows, check_vma=check_vma
    )
    arguments = swings(20)[0], swings()[1]
    assert_same(jax.jit(spread)(*arguments), jax.jit(jax.vmap(swing, (0, None)))(*arguments))
    assert kernels_in(spread, *arguments) == 1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arguments_give_the_same_results(kind):
    mesh = jax.make_mesh((2,), ("envs",), (kind,))
    arguments = jax.device_put(swings(20), NamedSharding(mesh, PartitionSpec("envs")))
    with jax.set_mesh(mesh), warnings.catch_warnings(action="ignore"):
        ours = jax.jit(jax.vmap(jaxrl.fuse(swing)))(*arguments)
    assert_same(ours, jax.jit(jax.vmap(swing))(*swings(20)))


def test_constants_are_folded_and_traced_arrays_become_inputs(compilations):
    def pull(masses, forces):
        return jax.vmap(jaxrl.fuse(lambda force: force / masses))(forces)

    masses = np.float32([[1, 2], [4, 8]])
    forces = np.ones((3, 2), np.float32)
    randomised = jax.jit(jax.vmap(pull, (0, None)))
    np.testing.assert_array_equal(randomised(masses, forces)[:, 0], 1 / masses)
    np.testing.assert_array_equal(randomised(2 * masses, forces)[:, 0], 0.5 / masses)
    for own in masses:
        np.testing.assert_array_equal(pull(own, forces)[0], 1 / own)
    assert [len(plan.interface.reads) for plan in compilations] == [2, 1, 1]


def test_derivatives_are_those_of_the_plain_function():
    def derivatives(wrap):
        def loss(gain, torques):
            step = jax.jit(wrap(lambda state, torque: swing(state, gain * torque)))
            return jax.vmap(step)(swings(2)[0], torques)[0]["angle"].sum()

        return jax.grad(loss, (0, 1))(0.5, swings(2)[1]), jax.hessian(loss)(0.5, swings(2)[1])

    assert_same(*(jax.jit(lambda w=wrap: derivatives(w))() for wrap in (jaxrl.fuse, lambda f: f)))


def test_an_environment_gets_the_same_bits_in_any_lane_and_on_any_thread():
    def settle(x):
        # Long enough to be shared out, of a length that differs by lane, and down to subnormals.
        y = lax.fori_loop(0, 3000, lambda _, y: jnp.sin(y) + x, x)
        return y * 1e-38, lax.while_loop(lambda z: jnp.abs(z) > 1e-3, lambda z: z * 0.9, y)

    run = jax.jit(jax.vmap(jaxrl.fuse(settle)))
    numbers = np.random.default_rng(0).normal(size=5).astype(np.float32)
    picks = np.random.default_rng(1).integers(5, size=700)
    alone = [np.concatenate([run(numbers[i : i + 1])[part] for i in range(5)]) for part in (0, 1)]
    for _ in range(3):
        for together, expected in zip(run(numbers[picks]), alone, strict=True):
            assert np.asarray(together).tobytes() == expected[picks].tobytes()


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_any_vector_width_and_any_cut_into_segments_works(lanes, monkeypatch, compilations):
    monkeypatch.setattr(native, "lanes", lambda: lanes)
    monkeypatch.setattr(schedule, "_SEGMENT_LENGTH", lanes // 4)
    function, arguments = zip(*(draw(x, 0) for x in ("cond", "scan", "while")), strict=True)

    def several(arguments, state, torque):
        return [f(x) for f, x in zip(function, arguments, strict=True)], swing(state, torque)

    given = arguments, *swings(37)
    theirs = jax.jit(lambda: lax.map(lambda row: several(*row), given))()
    assert_same(jax.jit(jax.vmap(jaxrl.fuse(several)))(*given), theirs)
    assert len(compilations) == 1


def test_only_a_constant_zero_hides_nan():
    fused = jaxrl.fuse(lambda x, zero: (x * zero, jnp.maximum(x, 0), jnp.clip(x, -1, 1), x * 0))
    np.testing.assert_array_equal(fused(np.nan, 0.0), [np.nan, np.nan, np.nan, 0])


def test_a_difference_of_zeros_is_positive():
    assert jaxrl.fuse(lambda x, y: jnp.arctan2(0 - y, 0 - x))(1.0, 0.0) == np.float32(np.pi)


def test_jaxs_debugging_modes_see_the_plain_function():
    says_so = pytest.warns(UserWarning, match="jax_debug_nans is on")
    with jax.debug_nans(True), says_so, pytest.raises(FloatingPointError, match="log"):
        jax.jit(jaxrl.fuse(lambda x: jnp.log(x) + 1))(-np.ones(2, np.float32))
    with jax.disable_jit(), pytest.warns(UserWarning, match="jax_disable_jit is on"):
        assert jaxrl.fuse(lambda x: x if x > 0 else -x)(jnp.float32(-2)) == 2


def test_a_linear_function_transposes():
    ones = np.ones(3, np.float32)
    assert jax.linear_transpose(jaxrl.fuse(jnp.cumsum), ones)(ones)[0].tolist() == [3, 2, 1]


def test_a_large_shared_input_is_not_copied_for_each_environment():
    product = jax.vmap(jaxrl.fuse(jnp.dot), (None, 0))
    with pytest.warns(UserWarning, match="a copy of 40,000 traced scalars"):
        assert (jax.jit(product)(np.ones((200, 200)), np.ones((3, 200))) == 200).all()


def test_a_long_chain_of_branches_compiles():
    def add_or_flip(total, x):
        return lax.cond(x > 0, lambda: total + x, lambda: -total), None

    assert jaxrl.fuse(lambda xs: lax.scan(add_or_flip, 0.0, xs)[0])(np.ones(600)) == 600


def _with_print(x):
    jax.debug.callback(lambda _: None, x)
    return x


MUTABLE = jax.new_ref(np.ones(3, np.float32))
REFUSED = {
    "the primitive lgamma has no rule": lax.lgamma,
    "the primitive debug_callback has no rule": _with_print,
    "the primitive get has no rule": lambda x: x + MUTABLE[...],
    "a dynamic index selects among 1,200 positions": lambda x: jnp.tile(x, 400)[x.argmax()],
    "it computes in float16": lambda x: x.astype(jnp.float16) * 2,
    "it computes in key<rbg>": lambda x: jax.random.key_data(
        jax.random.key(x.argmax(), impl="rbg")
    ),
    "it is too large to benefit": lambda x: jnp.sin(jnp.outer(x, jnp.arange(100.0))).sum(),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_xla_runs_what_has_no_kernel_and_one_line_says_why(reason, monkeypatch):
    monkeypatch.setattr(graph, "MAX_NODES", 5000)
    rows = np.linspace(0, 1, 12, dtype=np.float32).reshape(4, 3)
    with pytest.warns(UserWarning, match=f"^XLA runs .*, without a kernel: {reason}") as said:
        ours = jax.jit(jax.vmap(jaxrl.fuse(REFUSED[reason])))(rows)
    assert len(said) == 1
    np.testing.assert_array_equal(ours, jax.jit(jax.vmap(REFUSED[reason]))(rows))


def test_a_rule_that_misreads_its_primitive_gives_no_result(monkeypatch, compilations):
    monkeypatch.setitem(RULES, "cumsum", lambda _, x: x[:1])
    with pytest.warns(UserWarning, match="the rule for cumsum does not cover"):
        assert jaxrl.fuse(jnp.cumsum)(np.float32([1, 2])).tolist() == [1, 3]


def test_xla_runs_it_in_64_bit_mode_and_on_a_tpu():
    with jax.enable_x64(True), pytest.warns(UserWarning, match="64-bit mode"):
        assert jaxrl.fuse(lambda x: x + 1)(1e-12) == 1 + 1e-12
    with pytest.warns(UserWarning, match="CPUs and NVIDIA GPUs only"):
        assert not kernels_in(jax.vmap(jaxrl.fuse(swing)), *swings(3), platform="tpu")


def test_xla_refuses_a_handler_whose_structs_differ(monkeypatch, compilations):
    def with_a_field_more(name, source=native.source):
        fields = "%Buffers = type { i64, ptr, i64, ptr, ptr"
        return source(name).replace(fields, f"{fields}, ptr")

    monkeypatch.setattr(native, "source", with_a_field_more)
    with pytest.warns(UserWarning, match="XLA refuses the kernel's FFI handler"):
        assert jaxrl.fuse(lambda x: x * 123.5)(2.0) == 247


def test_a_kernel_is_read_from_disk_and_a_damaged_one_is_rebuilt(compilations, tmp_path):
    def run(factor):
        forget()
        inner = jax.jit(lambda x: x * np.float32([1, factor]))
        return jaxrl.fuse(lambda x: inner(x))(np.float32([3, 3])).tolist()

    assert run(2) == run(2) == [3, 6]
    assert len(compilations) == 1
    (entry,) = (tmp_path / "kernels").iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], whole[:-300] + bytes(x ^ 1 for x in whole[-300:])):
        entry.write_bytes(damaged)
        assert run(2) == [3, 6]
        assert entry.read_bytes() == whole
    assert len(compilations) == 4
    # A jaxpr's text is the same for any value of a constant.
    assert run(5) == [3, 15]


def test_an_array_that_changes_after_tracing_leaves_no_wrong_kernel(compilations):
    def scaling(factors):
        return jax.jit(jaxrl.fuse(lambda x: x * factors))

    factors = np.float32([1, 2])
    traced = scaling(factors).trace(factors)
    factors[:] = 7
    traced.lower()
    assert scaling(np.float32([1, 2]))(factors).tolist() == [7, 14]


def test_a_cache_that_cannot_be_written_stops_nothing(compilations, tmp_path):
    (tmp_path / "kernels").write_text("in the way")
    assert jaxrl.fuse(lambda x: x - 7)(8.0) == 1


def of_many_rules():
    names = "cond", "convert_element_type", "div", "dot_general", "dynamic_slice", "sin", "while"
    functions, arguments = zip(*(draw(name, 0) for name in names), strict=True)
    return lambda given: [f(x) for f, x in zip(functions, given, strict=True)], arguments
