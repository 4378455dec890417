import itertools
import re
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl import DDPG, DQN, PPO, SAC, TD3
from jaxrl.cli.main import main
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Box, Dict, Discrete
from jaxrl.export import DenseController, read_controller, write_controller
from tests.export.plain_reader import FUNCTIONS, evaluate_file
from tests.export.policies import draw_observations, random_policy

STATES, FORCE, SMALL = Box(-1, 1, (2,)), Box(-20, 20, (1,)), {"hidden": (5, 4)}
# u = (2 relu(x + 2y + 0.5) - relu(3x + 4y - 1) + 0.25 - 1) * 10
POLAR = "2 1 1 2 ReLU Affine 1 2 0.5 3 4 -1 2 -1 0.25 1 10".replace(" ", "\n") + "\n"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("text") / "controller.txt"


@st.composite
def networks(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=2, max_size=5))
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    kernels = [random.normal(size=pair) for pair in itertools.pairwise(shape)]
    names = [draw(st.sampled_from(list(FUNCTIONS))) for _ in range(2)]
    return DenseController(
        kernels, [random.normal(size=x) for x in shape[1:]], names, *random.normal(size=2)
    )


def numbers_of(controller):
    arrays = (*controller.kernels, *controller.biases, [controller.offset, controller.scale])
    return np.concatenate([*map(np.ravel, arrays)]).tolist()


def test_a_known_file_is_read_and_written_to_the_byte(path):
    path.write_text(POLAR)
    controller = read_controller(path)
    assert controller([1, 1]).tolist() == [2.5]
    write_controller(controller, path, format="polar")
    assert path.read_bytes() == POLAR.encode()
    path.write_text("\n".join(POLAR.split()[6:-2]))
    assert read_controller(path, "ReLU_Affine", shape=(2, 2, 1))([1, 1]).tolist() == [1.25]


def test_a_single_activation_holds_for_the_output_too(path):
    path.write_text(POLAR.replace("ReLU\nAffine\n", ""))
    assert read_controller(path, "ReLU")([3, 0]).tolist() == [-10]
    assert read_controller(path, "relu_linear")([3, 0]).tolist() == [-17.5]


@given(networks())
def test_random_networks_survive_exactly_and_another_reader_agrees(path, network):
    write_controller(network, path, format="polar")
    back = read_controller(path)
    assert (numbers_of(back), back.activations) == (numbers_of(network), network.activations)
    state = np.linspace(-1, 0.5, network.shape[0])
    np.testing.assert_allclose(evaluate_file(path, state), network(state), atol=1e-9)


@pytest.mark.parametrize(
    ("activations", "scale", "told"),
    [
        ("ReLU_tanh", 2, "ReLU_tanh"),
        ("ReLU_tanh", -2, "ReLU_tanh"),
        ("ReLU_sigmoid", -2, "ReLU_sigmoid"),
        ("tanh_Affine", 2, "tanh_ReLU"),
        ("sigmoid_Affine", -2, "sigmoid_ReLU"),
        ("Affine_tanh", 2, "tanh_tanh"),
        ("ReLU_Affine_tanh", 2, "ReLU_tanh"),
    ],
)
def test_reachnn_gets_the_same_function_without_an_affine_layer_or_a_negative_scale(
    path, activations, scale, told
):
    random = np.random.default_rng(0)
    kernels = [random.normal(size=shape) for shape in ((2, 4), (4, 3), (3, 2))]
    biases = [random.normal(size=width) for width in (4, 3, 2)]
    network = DenseController(kernels, biases, activations, 0.3, scale)
    write_controller(network, path, format="reachnn")
    states = random.normal(0, 10, (50, 2))
    got = [evaluate_file(path, state, *told.split("_")) for state in states]
    np.testing.assert_allclose(got, network(states), atol=1e-9)
    assert float(path.read_text().split()[-1]) == 2


@pytest.mark.parametrize("activations", ["ReLU_Affine", "ReLU"])
def test_an_affine_output_for_reachnn_reads_back_under_either_name(path, activations):
    lowered = DenseController([[[1, -1]], [[1], [1]]], [[0, 0], [-1]], "ReLU_Affine")
    write_controller(lowered, path, format="reachnn")
    back = read_controller(path, activations)
    assert back([[-3], [0.5]]).tolist() == [[2], [-0.5]]
    assert back.lipschitz() == pytest.approx(2)


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (DenseController([[[1, 2]], [[1], [-1]]], [[0, 0], [0]], "ReLU_Affine"), "Affine output"),
        (DenseController([[[1]]], [[0]], "Affine"), "Affine output"),
        (DenseController([[[1]]], [[0]], "ReLU", scale=-1), "negative scale"),
    ],
)
def test_what_reachnn_cannot_analyse_is_refused_by_name(tmp_path, network, cause):
    with pytest.raises(InputError, match=f"{cause}.*; export it as polar"):
        write_controller(network, tmp_path / "controller.txt", format="reachnn")
    assert not list(tmp_path.iterdir())


def test_the_command_names_activations_that_reachnn_analyses(tmp_path, monkeypatch, capsys):
    policy = random_policy(TD3(activation="tanh", **SMALL), STATES, Box([0, -1], [5, 1]))
    monkeypatch.setattr(
        jaxrl, "load", lambda _: SimpleNamespace(policy=lambda _: policy, seeds=[0])
    )
    assert main(["export", str(tmp_path), "--format", "reachnn"]) == 0
    assert "does not store: tanh_ReLU\n" in capsys.readouterr().out
    obs = draw_observations(policy, 20)
    got = [evaluate_file(tmp_path / "policy.reachnn.txt", x, "tanh", "ReLU") for x in obs]
    np.testing.assert_allclose(got, policy(obs), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "policy",
    [
        (TD3(normalize_obs=True, **SMALL), STATES, FORCE),
        (SAC(**SMALL), STATES, Box(1, 4, (2,))),
        (DDPG(activation="tanh", **SMALL), Dict({"b": STATES, "a": STATES}), Box([0, -1], [5, 1])),
    ],
)
def test_another_reader_gives_the_policys_actions(path, policy):
    policy = random_policy(*policy)
    obs = draw_observations(policy, 20)
    write_controller(policy, path, format="polar")
    flat = np.hstack([obs["a"], obs["b"]]) if isinstance(obs, dict) else obs
    np.testing.assert_allclose(
        [evaluate_file(path, x) for x in flat], policy(obs), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ((PPO(**SMALL), STATES, FORCE), "a clip"),
        ((TD3(normalize_obs=True, **SMALL), Box(-50, 50, (2,)), FORCE), "normalize_obs' clip"),
        ((TD3(**SMALL), Box(0, 255, (12, 12, 1), np.uint8), FORCE), "a CNN"),
        ((DQN(**SMALL), STATES, Discrete(2)), "choice of an action"),
        ((TD3(activation="elu", **SMALL), STATES, FORCE), "elu"),
        ((TD3(**SMALL), STATES, Box([0, -1], [5, 1])), "one activation for all hidden"),
    ],
)
def test_what_the_text_cannot_express_is_refused_by_name(tmp_path, policy, cause):
    with pytest.raises(InputError, match=cause):
        write_controller(random_policy(*policy), tmp_path / "policy.txt", format="reachnn")
    assert not list(tmp_path.iterdir())


@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    st.sampled_from(["\n", "\r\n", "\r", " \t\r\n", "\n\n", " # note\n"]),
    st.sampled_from(["{:g}", "{:.18e}", "{:+E}", "  {:.3f}"]),
    st.booleans(),
)
def test_a_file_as_other_tools_save_it_reads_like_a_clean_one(path, encoding, end, style, closed):
    items = [x.lower() if x.isalpha() else style.format(float(x)) for x in POLAR.split()]
    path.write_bytes((end.join(items) + end * closed).encode(encoding))
    assert read_controller(path)([1, 1]).tolist() == [2.5]


@given(networks(), st.sampled_from(["cut", "drop", "repeat", "spoil"]), st.data())
def test_a_damaged_file_is_refused_with_a_line(path, network, damage, data):
    write_controller(network, path, format="polar")
    lines = path.read_text().split()
    at = data.draw(st.integers(1, len(lines) - 1))
    spoilt = data.draw(st.sampled_from(["nan", "1e999", "0,5", "1 2", "1_0", "--1", "\0x"]))
    rest = {"cut": [], "drop": lines[at + 1 :], "repeat": lines[at - 1 :]}
    path.write_text("\n".join(lines[:at] + rest.get(damage, [spoilt, *lines[at + 1 :]])))
    with pytest.raises(InputError, match=r"line \d+") as caught:
        read_controller(path)
    named = int(re.search(r"line (\d+)", str(caught.value))[1])
    assert named == {"cut": at, "spoil": at + 1}.get(damage, named)


@given(st.binary(max_size=60))
def test_any_bytes_give_a_clear_error(path, content):
    path.write_bytes(content)
    with pytest.raises(InputError, match="cannot read the controller"):
        read_controller(path)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("2 1 1e18", "line 3: .* too large"),
        ("2 1 2 900000 900000", "line 5: .* too large"),
        ("2 1 2 5000 5000 0.5", "line 6: the file ends here, with 1 of the 25,025,003"),
        ("2 1 30000000 4", "line 4: the file ends here"),
    ],
)
def test_a_huge_promise_allocates_nothing(path, header, cause):
    path.write_text(header.replace(" ", "\n"))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read_controller(path, "ReLU")
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_activations_are_never_guessed_or_overruled(path):
    path.write_text(POLAR)
    with pytest.raises(InputError, match="it names the activations"):
        read_controller(path, "tanh")
    path.write_text(POLAR.replace("ReLU\nAffine\n", ""))
    with pytest.raises(InputError, match="does not name its activations"):
        read_controller(path)


def test_the_lipschitz_bound_has_the_norms_the_scale_and_a_quarter_a_sigmoid():
    network = DenseController([[[3, 0], [0, 2]], [[3], [4]]], [[0, 0], [0]], "sigmoid_tanh", 7, -2)
    assert network.lipschitz() == pytest.approx(3 * 0.25 * 5 * 2)


def test_bounds_are_those_worked_by_hand_and_splits_tighten_them():
    absolute = DenseController([[[1, -1]], [[1], [1]]], [[0, 0], [0]], "ReLU_Affine", 1, -2)
    np.testing.assert_allclose(absolute.bounds(-1, 2), [[-4], [2]], atol=1e-4)
    np.testing.assert_allclose(absolute.bounds(-1, 2, splits=3), [[-2], [2]], atol=1e-4)


@given(networks(), st.sampled_from([0, 0.01, 1]), st.integers(1, 3))
def test_bounds_hold_for_every_state_tried(network, width, splits):
    shares = np.random.default_rng(0).uniform(-0.3, 1.3, (200, network.shape[0])).clip(0, 1)
    low, high = network.bounds(-0.5, width - 0.5, splits=splits)
    outputs = network(shares * width - 0.5)
    assert (low <= outputs).all()
    assert (outputs <= high).all()
