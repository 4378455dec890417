"""For each rule, a function that draws a random use of its primitive.

A case is a function of one environment, and its arguments for `ENVS` of them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

import jaxrl

# Not a multiple of any vector's width.
ENVS = 37
_SPECIAL = {
    np.float32: [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.5, 3.0],
    np.int32: [0, 1, -1, 31, 32, 33, 2**31 - 1, -(2**31)],
    np.uint32: [0, 1, 31, 32, 2**31, 2**32 - 1],
}
FLOATS = [np.float32]
INTEGERS = [np.int32, np.uint32]
NUMBERS = [*FLOATS, *INTEGERS]
BITS = [*INTEGERS, np.bool_]
ALL = [*NUMBERS, np.bool_]


def shape_of(rng, rank=None, least=1):
    rank = rng.integers(0, 4) if rank is None else rank
    return tuple(int(n) for n in rng.integers(least, 4, rank))


def values(rng, shape, dtype=np.float32, special=0.3):
    shape = (ENVS, *shape)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    if dtype == np.float32:
        usual = rng.normal(size=shape) * 10.0 ** rng.integers(-1, 2, shape)
    else:
        usual = rng.integers(-(2**31), 2**31, shape) >> rng.integers(0, 31, shape)
    chosen = rng.choice(np.array(_SPECIAL[dtype], dtype), shape)
    return np.where(rng.random(shape) < special, chosen, usual.astype(dtype))


def indices(rng, shape, length):
    """A third of them are out of range."""
    return rng.integers(-length // 2 - 1, length + 2, (ENVS, *shape)).astype(np.int32)


def keys(rng, shape):
    return jax.random.wrap_key_data(values(rng, (*shape, 2), np.uint32))


def for_dtypes(dtypes, draw):
    return lambda rng: [draw(rng, dtype) for dtype in dtypes]


def elementwise(function, arity, dtypes):
    def draw(rng, dtype):
        shape = shape_of(rng, rng.integers(0, 3))
        return function, [values(rng, shape, dtype) for _ in range(arity)]

    return for_dtypes(dtypes, draw)


def on_array(make, dtypes=ALL, least_rank=1, special=0.1):
    """`make(rng, shape)` gives a function of one array."""

    def draw(rng, dtype):
        shape = shape_of(rng, rng.integers(least_rank, 4))
        return make(rng, shape), [values(rng, shape, dtype, special)]

    return for_dtypes(dtypes, draw)


def along_axis(function, dtypes=ALL):
    def make(rng, shape):
        axis = int(rng.integers(len(shape)))
        return lambda x: function(x, axis)

    return on_array(make, dtypes)


def over_axes(function, dtypes):
    def make(rng, shape):
        axes = tuple(axis for axis in range(len(shape)) if axis == 0 or rng.random() < 0.5)

        def reduce(x):
            long = jnp.tile(x.ravel(), 5)[:29]
            return function(x, axes), function(long, (0,)), function(long[:0], (0,))

        return reduce

    return on_array(make, dtypes, special=0.03)


def cumulative(function):
    return along_axis(lambda x, axis: (function(x, axis), function(x, axis, True)), NUMBERS)


def calls(*functions, draw=lambda rng: [values(rng, (3,), special=0.1)]):
    return lambda rng: [(function, draw(rng)) for function in functions]


def _conversions(x):
    large = x * 1e9 if x.dtype == np.float32 else x
    return [lax.convert_element_type(y, dtype) for y in (x, large) for dtype in ALL]


def _pad(rng, shape):
    config = [(int(rng.integers(-1, 3)), *map(int, rng.integers(0, 3, 2))) for _ in shape]
    return lambda x: lax.pad(x, x.ravel()[0], config)


def _slice(rng, shape):
    start = [int(rng.integers(n)) for n in shape]
    strides = [int(rng.integers(1, 3)) for _ in shape]
    return lambda x: lax.slice(x, start, shape, strides)


def _permuted(function):
    def make(rng, shape):
        order = tuple(map(int, rng.permutation(len(shape))))
        return lambda x: function(x, order)

    return on_array(make)


def _select(rng, dtype):
    shape = shape_of(rng)
    which = rng.integers(0, 3, (ENVS, *shape)).astype(np.int32)

    def select(which, *cases):
        return lax.select_n(which, *cases), lax.select_n(which > 0, *cases[:2])

    return select, [which, *(values(rng, shape, dtype) for _ in range(3))]


def _window(rng, dtype):
    shape = shape_of(rng, 2, least=2)
    sizes = [int(rng.integers(1, n + 1)) for n in shape]
    return values(rng, shape, dtype), values(rng, sizes, dtype), indices(rng, (2,), 3)


def _dynamic_slice(rng, dtype):
    table = values(rng, (3,), dtype)

    def take(x, like, start):
        from_table = jnp.asarray(table).at[start * 9].get(mode="fill")
        return from_table, [lax.dynamic_slice(y, start, like.shape) for y in (x, table)]

    return take, _window(rng, dtype)


def _dynamic_update_slice(rng, dtype):
    return lax.dynamic_update_slice, _window(rng, dtype)


def _gather(rng, dtype):
    shape = shape_of(rng, 3, least=2)
    fixed = indices(rng, (3,), shape[1])[0]

    def gather(x, rows, columns):
        windows = jax.vmap(lambda start: lax.dynamic_slice_in_dim(x, start, 2, axis=1))(rows)
        picked = [
            (x.at[rows].get(mode=mode), x.at[:, fixed].get(mode=mode)) for mode in ("clip", "fill")
        ]
        pairs = x.at[rows, :, columns].get(mode="fill")
        return windows, picked, pairs, jax.vmap(lambda row, i: row[i])(x[:2], rows)

    return gather, [values(rng, shape, dtype), *(indices(rng, (2,), 3) for _ in range(2))]


def scatter(method, dtypes=NUMBERS):
    def draw(rng, dtype):
        shape = shape_of(rng, 2, least=2)

        def update(x, new, rows):
            def at(x, index, new, **options):
                return getattr(x.at[index], method)(new, **options)

            # Which of two writes to one place wins is not defined.
            rows = rows[:1] if method == "set" else rows
            return (
                at(x, rows, new[: len(rows)], mode="drop"),
                at(x, rows, new[: len(rows)], mode="clip"),
                at(x, np.array([1, 7]), new, mode="drop"),
                at(x, (slice(None), rows[0]), x[:, 0]),
                jax.vmap(at)(x[: len(rows)], rows, new[: len(rows), 0]),
                x.at[rows[0]].apply(jnp.square) if method == "set" else None,
            )

        arrays = (values(rng, each, dtype, 0.1) for each in (shape, (2, shape[1])))
        return update, [*arrays, indices(rng, (2,), shape[0])]

    return for_dtypes(dtypes, draw)


def _sort(rng, dtype):
    shape = (2, int(rng.integers(1, 7)))

    def sort(x, y):
        return jnp.sort(x, axis=0), jnp.argsort(x), lax.sort((x, y), num_keys=2)

    return sort, [values(rng, shape, dtype, 0.7), values(rng, shape, np.int32)]


def _top_k(rng, dtype):
    length = int(rng.integers(2, 8))
    k = int(rng.integers(1, length + 1))
    return lambda x: lax.top_k(x, k), [values(rng, (2, length), dtype, 0.7)]


def _dot_general(rng):
    def contract(a, b):
        return jnp.einsum("kbi,jkb->bji", a, b)

    def large(a, b):
        # A loop, with constants among its operands and results that nobody uses.
        return (a @ b.at[0].set(2.0))[:7, ::2]

    b, i, j, k = shape_of(rng, 4)
    m, n, depth = rng.integers(11, 15, 3)
    small = [(contract, [values(rng, x, t, 0.05) for x in ((k, b, i), (j, k, b))]) for t in ALL]
    return [*small, (large, [values(rng, x, special=0.003) for x in ((m, depth), (depth, n))])]


def linear_algebra(*functions):
    """The first environment's matrix is NaN."""

    def draw(rng):
        size = int(rng.integers(1, 5))
        noise = rng.uniform(-1, 1, (ENVS, 2, size, size))
        matrix = noise + noise.swapaxes(-1, -2) + (2 * size + 1) * np.eye(size)
        matrix[0] = np.nan
        return [matrix.astype(np.float32), noise.astype(np.float32)]

    return calls(*functions, draw=draw)


def _triangular_solves(matrix, targets):
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    options = [dict(zip(names, map(bool, flags), strict=True)) for flags in np.ndindex(2, 2, 2, 2)]
    matrix = matrix + targets
    return [lax.linalg.triangular_solve(matrix[0], targets[0], **each) for each in options]


def _cond(x):
    def count_up(x):
        # It would never end for the environments that do not take the branch.
        return lax.while_loop(lambda y: y < 50, lambda y: y * 2, x)

    simple = lax.cond(x[0] > 0, jnp.sin, lambda x: x, x)
    index = jnp.clip(x[1], -1, 5).astype(int)
    several = lax.switch(index, [jnp.cos, lambda x: 2 * x, jnp.abs], x)
    return simple, several, lax.cond(x[2] > 0.01, count_up, jnp.negative, x[2])


def _while(x):
    def halve(carry):
        count, value, left, right = carry
        return count + 1, value / 2, right, left

    def run(value):
        return lax.while_loop(lambda c: (c[0] < 9) & (c[1] > 0.3), halve, (0, value, x[1], x[2]))

    return run(x[0]), jax.vmap(run)(x)


def _scan(x):
    def inner(carry, _):
        return (carry[1], carry[0] + x[0], x[1], carry[0] * 2), None

    def outer(carry, _):
        key, total = carry
        parts, _ = lax.scan(inner, (total, x[2], 0.0, 0.0), length=3)
        return (jax.random.split(key)[0], sum(parts) / 4), None

    (key, total), _ = lax.scan(outer, (jax.random.key(1), x[1]), length=4)
    stacked = lax.scan(lambda c, row: (c + row, c * row), 1.0, x, reverse=True)
    return key, total, stacked, lax.fori_loop(0, 3, lambda i, y: y.at[i].add(y[i - 1]), x)


@jax.custom_vjp
def _with_own_gradient(x):
    return x + 1


_with_own_gradient.defvjp(lambda x: (x + 1, None), lambda _, gradient: (gradient,))


def with_keys(function):
    return calls(function, draw=lambda rng: [keys(rng, (2,)), values(rng, (), np.int32)])


_OF_A_FLOAT = (
    "acos asin atan ceil cos cosh erf erf_inv exp expm1 floor is_finite log log1p logistic"
)
_OF_A_FLOAT += " rsqrt sin sqrt tan tanh"
_SHIFTS = "shift_left", "shift_right_arithmetic", "shift_right_logical"

CASES = {
    **{name: elementwise(getattr(lax, name), 1, FLOATS) for name in _OF_A_FLOAT.split()},
    **{name: elementwise(getattr(lax, name), 2, FLOATS) for name in ("atan2", "nextafter")},
    **{name: elementwise(getattr(lax, name), 1, NUMBERS) for name in ("neg", "sign", "square")},
    **{x: elementwise(getattr(lax, x), 2, NUMBERS) for x in ("add", "sub", "mul", "div", "rem")},
    **{x: elementwise(getattr(lax, x), 2, ALL) for x in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: elementwise(getattr(lax, name), 2, ALL) for name in ("max", "min")},
    **{x: elementwise(getattr(lax, f"bitwise_{x}"), 2, BITS) for x in ("and", "or", "xor")},
    **{name: elementwise(getattr(lax, name), 2, INTEGERS) for name in _SHIFTS},
    "abs": elementwise(lax.abs, 1, [np.float32, np.int32]),
    "add_any": calls(jax.grad(lambda x: x[0] * x[1] + x[0])),
    "bitcast_convert_type": elementwise(lambda x: [x.view(t) for t in NUMBERS], 1, NUMBERS),
    "clamp": elementwise(lax.clamp, 3, NUMBERS),
    "convert_element_type": elementwise(_conversions, 1, ALL),
    "integer_pow": elementwise(lambda x: [lax.integer_pow(x, n) for n in (-3, 0, 5)], 1, FLOATS),
    "le_to": elementwise(primitives.le_to_p.bind, 2, FLOATS),
    "lt_to": elementwise(primitives.lt_to_p.bind, 2, FLOATS),
    "not": elementwise(lax.bitwise_not, 1, BITS),
    "pow": elementwise(lambda x, y: [x**e for e in (y, 2.0, 0.5, -1.0)], 2, FLOATS),
    "round": elementwise(lambda x: (lax.round(x), jnp.round(x)), 1, FLOATS),
    "select_n": for_dtypes(ALL, _select),
    "broadcast_in_dim": along_axis(lambda x, axis: jnp.repeat(x[..., None], 2, axis)),
    "concatenate": along_axis(lambda x, axis: lax.concatenate([x, jnp.flip(x)], axis)),
    "empty": calls(lambda x: lax.empty((3,), np.float32).at[:2].set(x[:2])[:2]),
    "iota": along_axis(lambda x, axis: x + lax.broadcasted_iota(x.dtype, x.shape, axis), NUMBERS),
    "pad": on_array(_pad),
    "reshape": _permuted(lambda x, order: lax.reshape(x, (1, 1, 1, x.size), order)),
    "rev": along_axis(jnp.flip),
    "slice": on_array(_slice),
    "split": along_axis(lambda x, axis: lax.split(x, (1, x.shape[axis] - 1), axis)),
    "squeeze": along_axis(lambda x, axis: lax.index_in_dim(x, 0, axis, keepdims=False)),
    "stack": along_axis(lambda x, axis: jnp.stack([x, jnp.flip(x)], axis)),
    "tile": along_axis(lambda x, axis: jnp.tile(x, (2, axis + 1))),
    "transpose": _permuted(lambda x, order: jnp.stack([x, x], -1).transpose(x.ndim, *order)),
    "unstack": along_axis(lambda x, axis: jnp.unstack(x, axis=axis)),
    "argmax": along_axis(jnp.argmax),
    "argmin": along_axis(jnp.argmin),
    **{x: cumulative(getattr(lax, x)) for x in ("cummax", "cummin", "cumprod", "cumsum")},
    "reduce_and": over_axes(lax.reduce_and, BITS),
    "reduce_max": over_axes(lax.reduce_max, NUMBERS),
    "reduce_min": over_axes(lax.reduce_min, NUMBERS),
    "reduce_or": over_axes(lax.reduce_or, BITS),
    "reduce_prod": over_axes(lambda x, axes: lax.reduce_prod(x[:3], axes), NUMBERS),
    "reduce_sum": over_axes(lax.reduce_sum, NUMBERS),
    "dynamic_slice": for_dtypes(ALL, _dynamic_slice),
    "dynamic_update_slice": for_dtypes(ALL, _dynamic_update_slice),
    "gather": for_dtypes([np.float32, np.int32, np.bool_], _gather),
    "scatter": scatter("set"),
    "scatter-add": scatter("add"),
    "scatter-max": scatter("max", FLOATS),
    "scatter-min": scatter("min", FLOATS),
    "scatter-mul": scatter("multiply", FLOATS),
    "scatter-sub": scatter("subtract", FLOATS),
    "sort": for_dtypes(ALL, _sort),
    "top_k": for_dtypes(NUMBERS, _top_k),
    "cholesky": linear_algebra(
        lambda a, _: jnp.linalg.cholesky(a), lambda a, _: jnp.linalg.cholesky(a.at[0, -1].mul(-1))
    ),
    "custom_linear_solve": linear_algebra(
        functools.partial(jax.scipy.linalg.solve, assume_a="pos")
    ),
    "dot_general": _dot_general,
    "lu": linear_algebra(
        lambda _, b: lax.linalg.lu(b), lambda a, b: jnp.linalg.solve(a[:, ::-1], b)
    ),
    "triangular_solve": linear_algebra(_triangular_solves),
    "random_bits": with_keys(
        lambda keys, _: [jax.random.uniform(keys[0], (2, 3)), jax.random.normal(keys[1])]
    ),
    "random_fold_in": with_keys(lambda keys, n: jax.random.fold_in(keys[n % 2], n)),
    "random_seed": with_keys(lambda _, n: jax.random.key(n)),
    "random_split": with_keys(lambda keys, _: jax.vmap(jax.random.split)(keys)),
    "random_unwrap": with_keys(lambda keys, n: jax.random.key_data(jnp.where(n > 0, *keys))),
    "random_wrap": with_keys(lambda _, n: jax.random.randint(jax.random.PRNGKey(n), (2,), -3, 9)),
    "cond": calls(_cond),
    "custom_jvp_call": calls(jax.nn.relu),
    "custom_vjp_call": calls(_with_own_gradient),
    "fused": calls(lambda x: jax.vmap(jaxrl.fuse(lambda y: y * x))(x)),
    "jit": calls(jax.jit(lambda x: x * np.arange(1.0, 4.0))),
    "platform_index": calls(lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos)),
    "remat2": calls(jax.checkpoint(jnp.sin)),
    "scan": calls(_scan),
    "while": calls(_while),
    "copy": calls(jnp.copy),
    "device_put": calls(jax.device_put),
    "optimization_barrier": calls(lambda x: lax.optimization_barrier((x, x + 1))),
    "stop_gradient": calls(lax.stop_gradient),
}
