from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxrl
from jaxrl import DDPG, DQN, I3Q, MADDPG, PPO, SAC, TD3, make_env
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from jaxrl.export import DenseController, as_dense, write_controller
from tests.agents.test_recurrent import Sum
from tests.export.policies import draw_observations, random_policy, run_model

VECTOR, TORQUES = Box(-np.inf, np.inf, (3,)), Box([-2, 0], [2, 5])
IMAGE = Box(0, 255, (12, 14, 3), np.uint8)
SMALL = {"hidden": (8, 8)}


class Unusual(nn.Module):
    @nn.compact
    def __call__(self, obs):
        image = obs["image"] / 255.0
        frames = nn.Conv(4, (3, 2), (2, 1))(jnp.stack([image, 1 - image[:, ::-1]], axis=1))
        pooled = nn.max_pool(frames[:, 0], (2, 2), (2, 2)) + nn.avg_pool(
            frames[:, 1], (2, 2), (2, 2)
        )
        tokens = nn.LayerNorm()(pooled.reshape(len(image), -1, 4))
        tokens += nn.MultiHeadDotProductAttention(num_heads=2)(tokens)
        joined = jnp.concatenate([tokens.mean(axis=1), nn.Embed(5, 3)(obs["kind"])], axis=1)
        return nn.Dense(2)(nn.elu(nn.Dense(6)(nn.gelu(jnp.pad(joined, ((0, 0), (1, 0)))))))


class Sorting(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(2)(jnp.sort(obs))


class Widening(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(2)(nn.ConvTranspose(1, (2,), (2,))(obs[..., None])[..., 0])


class Computing(nn.Module):
    """An actor that is one layer on a given function of the observation."""

    function: Callable

    @nn.compact
    def __call__(self, obs):
        features = jax.vmap(self.function)(obs).reshape(len(obs), -1)
        return nn.Dense(2)(features)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_same_actions(policy, path):
    obs = draw_observations(policy, 40)
    write_controller(policy, path)
    np.testing.assert_allclose(run_model(path, obs), policy(obs), atol=1e-5, rtol=0)
    assert len(np.unique(policy(obs))) > 1


CASES = {
    "td3 with a normaliser": (TD3(normalize_obs=True, **SMALL), VECTOR, TORQUES),
    "ddpg whose noise remembers": (DDPG(noise="ou", **SMALL), Box(-1, 1, ()), Box(-1, 3, (2, 2))),
    "layer norm": (TD3(layer_norm=True, **SMALL), VECTOR, TORQUES),
    "sac": (SAC(**SMALL), Tuple([VECTOR, Discrete(3, start=1)]), TORQUES),
    "ppo's clip": (PPO(normalize_obs=True, **SMALL), VECTOR, TORQUES),
    "ppo's choices": (PPO(**SMALL), MultiBinary(4), MultiDiscrete([3, 2], start=[1, -1])),
    "dqn": (DQN(hidden=(32,)), VECTOR, Discrete(5, start=2)),
    "a cnn on frames": (TD3(**SMALL), Box(0, 255, (4, 36, 36), np.uint8), TORQUES),
    "cnns by key": (
        TD3(cnn="depth:4/3/3,map:4/4/4", cnn_features=0, cnn_activation="leaky_relu", **SMALL),
        Dict({"depth": Box(0, 255, (4, 3, 9, 18), np.uint8), "map": IMAGE, "speed": VECTOR}),
        TORQUES,
    ),
    "a mask": (
        PPO(**SMALL),
        Dict({"observation": VECTOR, "action_mask": MultiBinary(4)}),
        Discrete(4),
    ),
    "a dict": (
        TD3(normalize_obs=True, **SMALL),
        Dict({"camera": IMAGE, "arm": Dict({"joints": VECTOR}), "privileged_state": VECTOR}),
        TORQUES,
    ),
    "a user's module": (
        DDPG(actor=Unusual(), **SMALL),
        Dict({"image": IMAGE, "kind": Discrete(5)}),
        TORQUES,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_gives_the_policys_actions_for_any_batch(case, tmp_path):
    policy = random_policy(*CASES[case])
    obs = draw_observations(policy, 40)
    write_controller(policy, path := tmp_path / "policy.onnx")
    expected, got = policy(obs), run_model(path, obs)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(got, expected, atol=1e-5, rtol=0)
    single = run_model(path, jax.tree.map(lambda part: part[:1], obs))
    np.testing.assert_allclose(single, expected[:1], atol=1e-5, rtol=0)
    assert len(np.unique(expected)) > 1
    assert "Einsum" not in operators(path)


@pytest.mark.parametrize(
    "agent", [TD3(**SMALL), PPO(activation="relu", normalize_obs=False, **SMALL)]
)
def test_a_dense_policy_is_matmul_add_and_activations_before_its_action_is_scaled(agent, tmp_path):
    write_controller(random_policy(agent, VECTOR, TORQUES), path := tmp_path / "policy.onnx")
    assert "MatMul Add Relu MatMul Add Relu MatMul Add" in " ".join(operators(path))
    assert set(operators(path)) <= {"MatMul", "Add", "Relu", "Tanh", "Mul", "Min", "Max"}


@pytest.mark.parametrize(
    "equation", ["ijk,kl->ijl", "ijk,lj->ikl", "ijk,kil->jl", "ijk,jli->jikl", "ijk,l->ijkl"]
)
@pytest.mark.parametrize("other", ["kernel first", "kernel last", "observed"])
def test_any_contraction_becomes_a_matmul(equation, other, tmp_path):
    ours, theirs = equation.partition("->")[0].split(",")
    shape = [{"i": 2, "j": 3, "k": 4, "l": 5}[axis] for axis in theirs]
    kernel = np.random.default_rng(0).normal(0, 0.3, shape).astype(np.float32)

    def contract(x):
        kept = equation.partition("->")[2]
        both = [axis for axis in ours if axis in theirs]
        operands = [(x, ours), (kernel * x[0, 0, 0] if other == "observed" else kernel, theirs)]
        if other == "kernel first":
            operands.reverse()
        numbers = [
            [
                [names.index(axis) for axis in both if (axis in kept) == is_kept]
                for _, names in operands
            ]
            for is_kept in (False, True)
        ]
        return jax.lax.dot_general(operands[0][0], operands[1][0], numbers)

    policy = random_policy(DDPG(actor=Computing(contract)), Box(-1, 1, (2, 3, 4)), TORQUES)
    assert_same_actions(policy, path := tmp_path / "policy.onnx")
    assert operators(path).count("MatMul") == 2


def test_bytes_are_cast_from_and_to_floats_only(tmp_path):
    """TensorRT allows uint8 nowhere else."""
    policy = random_policy(TD3(**SMALL), IMAGE, Box(0, 255, (2,), np.uint8))
    assert_same_actions(policy, path := tmp_path / "policy.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {x.name: onnx.TensorProto.DataType.Name(x.type.tensor_type.elem_type) for x in values}
    uses = [(x.op_type, types.get(x.input[0]), types[x.output[0]]) for x in graph.node]
    on_bytes = [use for use in uses if "UINT8" in use]
    assert on_bytes == [("Cast", "UINT8", "FLOAT"), ("Cast", "FLOAT", "UINT8")]
    before_the_cnn = uses[: operators(path).index("Conv")]
    assert {output for _, _, output in before_the_cnn} == {"FLOAT"}


@pytest.mark.parametrize(
    ("function", "space"),
    [
        (lambda x: (x[1:] - x[:-1]) / 255, Box(0, 255, (4,), np.uint8)),
        (lambda x: (x * x).astype(jnp.int8) / 128, Box(0, 255, (4,), np.uint8)),
        (lambda x: jnp.pad(x, 1)[::-1] // 16 / 16, Box(0, 255, (4,), np.uint8)),
        (lambda x: (x * 100).astype(jnp.uint8) / 255, VECTOR),
        (lambda x: x / 4e9, Box(0, 4e9, (4,), np.uint32)),
    ],
    ids=["difference", "signed", "padded", "saturated", "uint32"],
)
def test_integers_keep_their_values_and_overflow_as_in_jax(function, space, tmp_path):
    policy = random_policy(DDPG(actor=Computing(function)), space, TORQUES)
    assert_same_actions(policy, tmp_path / "policy.onnx")


def test_functions_whose_traces_differ_between_versions_of_jax_are_exported(tmp_path):
    def features(x):
        return jnp.log2(1 + x * x)[jnp.nonzero(jnp.array([True, False, True]), size=2)[0]]

    policy = random_policy(DDPG(actor=Computing(features)), VECTOR, TORQUES)
    assert_same_actions(policy, tmp_path / "policy.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env"),
    [
        (MADDPG(normalize_obs=True, independent=["adversary_1"], **SMALL), make_env("Tag-v0")),
        (
            MADDPG(share_weights=True, joint_observations=True, **SMALL),
            make_env("Spread-v0", continuous_actions=True),
        ),
        (I3Q(opponent="tit_for_tat"), make_env("MatrixGame-v0", history=5)),
        (I3Q(player="alternating", opponent="stateless"), make_env("MatrixGame-v0")),
    ],
)
def test_several_agents_have_an_output_each(agent, env, tmp_path):
    policy = random_policy(agent, env.spec.observation_spaces, env.spec.action_spaces)
    obs = draw_observations(policy, 40)
    write_controller(policy, path := tmp_path / "policy.onnx")
    for name, expected in policy(obs).items():
        got = run_model(path, obs, f"action.{name}")
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(got, expected, atol=1e-5, rtol=0)
    assert len(np.unique(list(policy(obs).values()))) > 1
    with pytest.raises(InputError, match="only onnx"):
        write_controller(policy, tmp_path / "policy.txt", format="polar")


@pytest.mark.slow
def test_agents_who_see_each_other_can_be_told_who_is_gone(tmp_path):
    spec = make_env("Spread-v0", continuous_actions=True).spec
    agent = MADDPG(joint_observations=True, normalize_obs=True, **SMALL)
    policy = random_policy(agent, spec.observation_spaces, spec.action_spaces)
    obs = draw_observations(policy, 5)
    write_controller(policy, path := tmp_path / "policy.onnx")
    first, gone, _ = spec.agents
    expected = policy({name: part for name, part in obs.items() if name != gone})[first]
    assert not np.allclose(expected, policy(obs)[first], atol=1e-3)
    got = run_model(path, obs, f"action.{first}", acting=np.tile([True, False, True], (5, 1)))
    np.testing.assert_allclose(got, expected, atol=1e-5, rtol=0)


def test_a_dense_controller_becomes_the_few_operators_that_verifiers_read(tmp_path):
    controller = DenseController([[[1, -1]], [[2], [3]]], [[0, 1], [-1]], "ReLU_Affine", 1, 2)
    write_controller(controller, path := tmp_path / "controller.onnx")
    assert run_model(path, np.float32([[2], [-1]])).tolist() == [[4], [8]]
    assert operators(path) == ["MatMul", "Add", "Relu", "MatMul", "Add", "Mul", "Add"]


def test_a_sigmoid_is_one_node_and_an_offset_never_follows_an_activation(tmp_path):
    controller = DenseController([[[1]], [[2]]], [[0], [-1]], "sigmoid_tanh", offset=-1)
    write_controller(controller, path := tmp_path / "controller.onnx")
    states = np.float32([[0], [2]])
    np.testing.assert_allclose(run_model(path, states), controller(states), atol=1e-6)
    assert operators(path) == ["MatMul", "Add", "Sigmoid", "MatMul", "Add", "Tanh", "Mul", "Add"]


def test_a_policy_as_dense_layers_needs_no_clip(tmp_path):
    policy = random_policy(TD3(**SMALL), VECTOR, TORQUES)
    write_controller(as_dense(policy), path := tmp_path / "policy.onnx")
    obs = draw_observations(policy, 40)
    np.testing.assert_allclose(run_model(path, obs), policy(obs), atol=1e-5, rtol=0)
    assert not {"Min", "Max", "Clip"} & set(operators(path))


@pytest.mark.parametrize(("actor", "cause"), [(Sorting(), "sort"), (Widening(), "conv")])
def test_an_operation_without_a_translation_is_named_and_the_old_file_stays(actor, cause, tmp_path):
    (path := tmp_path / "policy.onnx").write_text("old")
    with pytest.raises(InputError, match=f"operation {cause}"):
        write_controller(random_policy(DDPG(actor=actor), VECTOR, TORQUES), path)
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("cell", "size"), [("gru", 4), ("lstm", 8), (Sum(), 3)], ids=["gru", "lstm", "own"]
)
def test_a_recurrent_policy_takes_and_returns_its_actors_state(cell, size, tmp_path):
    space = jaxrl.Dict({"state": jaxrl.Box(-9, 9, (3,)), "privileged_state": jaxrl.Box(0, 1, (2,))})
    agent = jaxrl.PPO(recurrent=cell, recurrent_size=4, hidden=(), head="tanh_gaussian")
    policy = random_policy(agent, space, jaxrl.Box(-2, 2, (2,)))
    path = tmp_path / "policy.onnx"
    jaxrl.export.write_controller(policy, path)
    obs, hidden = draw_observations(policy, 5), np.zeros((5, size), np.float32)
    for _ in range(3):
        action = run_model(path, obs, hidden_state=hidden)
        np.testing.assert_allclose(action, policy(obs), atol=1e-5)
        before, hidden = hidden, run_model(path, obs, "next_hidden_state", hidden_state=hidden)
        assert (hidden != before).all()
    with pytest.raises(jaxrl.InputError, match="recurrent"):
        jaxrl.export.write_controller(policy, tmp_path / "policy.txt", format="polar")
