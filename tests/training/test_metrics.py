import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.ops.trees import host_zeros
from jaxrl.training.metrics import Count, Mean, add, maximum, minimum, read
from jaxrl.training.plan import Pace

ROWS = st.tuples(st.integers(-99, 99), st.booleans())


@jax.jit
def fresh(values, counts):
    kinds = {"mean": Mean.of, "min": minimum, "max": maximum}
    return {name: kind(values, counts) for name, kind in kinds.items()} | {"n": Count.of(counts)}


@given(st.lists(st.tuples(ROWS, ROWS), max_size=5))
def test_sums_give_what_numpy_gives_for_the_values_that_count(batches):
    sums = host_zeros(fresh(np.zeros(2), np.zeros(2, bool)))
    for batch in batches:
        values, counts = map(np.array, zip(*batch, strict=True))
        sums = add(sums, fresh(np.where(counts, values, np.nan), counts))
    kept = [value for batch in batches for value, counts in batch if counts]
    expected = {name: getattr(np, name)(kept or [np.nan]) for name in ("mean", "min", "max")}
    found = {name: float(value) for name, value in read(jax.device_put(sums)).items()}
    assert found == pytest.approx(expected | {"n": len(kept)}, nan_ok=True)


@given(st.integers(0, 10**6), st.floats(1e-5, 0.3), st.integers(1, 10**5))
def test_chunks_stay_short_when_learning_begins_yet_are_few(warmup, learning_seconds, row):
    pace, done, chunks = Pace(), 0, []
    pace.record(0, 0.001, idle_ahead=warmup)
    while sum(chunks) < 20 and len(chunks) < 200:
        iterations = min(pace.iterations, row - done % row)
        learning = max(done + iterations - max(warmup, done), 0)
        chunks.append(0.001 + iterations * 1e-6 + learning * learning_seconds)
        done += iterations
        pace.record(iterations, chunks[-1], idle_ahead=max(warmup - done, 0))
    assert max(chunks) < 0.6
    assert len(chunks) < done / row + 100
