import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxrl
from jaxrl.ops.trees import named_leaves
from tests.probes import DISTINCT, KEY, fit, is_finite, small, task_for


class Network(nn.Module):
    outputs: int = 1

    @nn.compact
    def __call__(self, *inputs):
        rows = [x.reshape(len(x), -1) for x in jax.tree.leaves(inputs)]
        x = nn.Dense(8, name="own")(jnp.concatenate(rows, -1))
        return nn.Dense(self.outputs, dtype=jnp.bfloat16)(nn.LayerNorm()(x))


def kernels_only(rate):
    """Needs the parameters' own shapes, which a flattened optimiser would hide."""
    return optax.adamw(rate, mask=lambda params: jax.tree.map(lambda p: p.ndim == 2, params))


OWN = {name: {"actor": Network(), "critic": Network()} for name in DISTINCT} | {
    "dqn": {"critic": Network(outputs=2)},
    "maddpg": {"actor": Network(outputs=5), "critic": Network()},
    "sac": {"actor": Network(outputs=2), "critic": Network()},
}


# In CI, test_modes.py trains MADDPG's, and a stored run SAC's.
@pytest.mark.slow(in_ci="^(?!maddpg|sac)")
@pytest.mark.parametrize("algorithm", OWN)
def test_own_modules_and_optimizer_train(algorithm):
    agent = small(algorithm, **OWN[algorithm], optimizer=kernels_only, update_every=16)
    before, after = (fit(agent, task_for(algorithm), steps)[0].agent for steps in (48, 96))
    assert is_finite(after)
    old, new = named_leaves(before), named_leaves(after)
    for part in OWN[algorithm]:
        own = [name for name in new if part in name and name.endswith("own.kernel")]
        own = [name for name in own if "target" not in name and "optimizer_state" not in name]
        assert own
        assert [name for name in own if (new[name] == old[name]).all()] == []


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", DISTINCT)
@pytest.mark.parametrize("role", ["actor", "critic"])
def test_an_output_of_the_wrong_shape_is_refused_by_name(algorithm, role):
    with pytest.raises(jaxrl.InputError, match=rf"the {role} Network .*\[batch, 1\]"):
        small(algorithm, **{role: Network(outputs=3)}).init(KEY, jaxrl.make_env("Pendulum-v1").spec)
