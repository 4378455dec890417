"""The commands on each cell of the matrix. `make matrix` runs all, and CI a cover."""

import json
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import Image

import jaxrl
from jaxrl.agents.registry import make_agent
from jaxrl.cli.main import main
from jaxrl.envs.tasks.family import BUILT_INS
from jaxrl.ops.tracing import has_primitive
from tests.export.policies import draw_observations, run_model
from tests.matrix.cells import CELLS, WORKING, pairwise_cover
from tests.matrix.envs import PointHop
from tests.probes import KEY, flat

COVER = pairwise_cover(WORKING)
# The algorithms and add-ons that the cover does not join.
TRACED = {
    cell.name: cell
    for cell in WORKING
    if cell.add_on and cell.kind == "compiled" and all(cell.name != x.name for x in COVER)
}
# Each agent takes those that it has.
SIZES = {
    "hidden": 8, "critic_hidden": 8, "batch_size": 8, "update_every": 4, "updates_per_step": 1,
    "epochs": 1, "replay_size": 128, "warmup_steps": 16, "icm_hidden": 8, "goals_every": 32,
    "new_goals": 4, "old_goals": 2, "gan_steps": 2, "gan_generator_hidden": 8,
    "gan_discriminator_hidden": 8,
}  # fmt: skip
RUN = "--set preset=false --set env.max_episode_steps=8 --set eval_episodes=2 --set eval_every=0"


@pytest.fixture(autouse=True, scope="module")
def _with_discrete_goal_task():
    with mock.patch.dict(BUILT_INS, {"PointHop-v0": PointHop}):
        yield


def sizes_for(cell):
    names = make_agent(cell.name).names()
    return {name: size for name, size in SIZES.items() if name in names}


def train(cell, out, settings=()):
    sizes = f"--steps 64 --num-envs 2 --num-seeds {cell.seeds} --devices 1 {RUN}".split()
    sizes += [f"--set={name}={value}" for name, value in cell.settings.items()]
    return main(["train", cell.name, "--env", cell.env, "--out", str(out), *sizes, *settings])


@pytest.mark.parametrize("cell", [cell for cell in CELLS if cell.refusal], ids=str)
def test_a_cell_that_cannot_work_is_refused_by_name(cell, tmp_path, capsys):
    assert train(cell, tmp_path / "run") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cell.refusal in line
    assert not (tmp_path / "run").exists()


def test_the_cover_has_every_pair_that_works():
    assert len(COVER) < len(WORKING) / 2
    assert all(any(pair in each.pairs() for each in COVER) for x in WORKING for pair in x.pairs())


@pytest.mark.slow
@pytest.mark.parametrize("cell", TRACED.values(), ids=str)
def test_a_whole_run_traces_with_every_add_on(cell):
    settings = sizes_for(cell) | cell.settings
    noise = {"obs_noise": settings.pop("env.obs_noise")} if cell.settings else {}
    agent = make_agent(cell.name).replace(**settings)
    run = jaxrl.make_train(agent, jaxrl.make_env(cell.env, **noise), steps=64, num_envs=2)
    assert has_primitive(jax.make_jaxpr(run)(KEY).jaxpr, {"scan"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [pytest.param(x, marks=() if x in COVER else pytest.mark.exhaustive) for x in WORKING],
    ids=str,
)
def test_a_cell_trains_resumes_scores_plots_and_exports(cell, tmp_path, capsys):
    def command(name, *arguments):
        capsys.readouterr()
        assert main([name, str(out), *map(str, arguments)]) == 0
        return capsys.readouterr().out

    out = tmp_path / "run"
    assert train(cell, out, [f"--set={x}={size}" for x, size in sizes_for(cell).items()]) == 0
    before = jaxrl.load(out)

    command("resume", "--steps", 128)
    run = jaxrl.load(out)
    assert (run.summary["steps"], len(run.seeds)) == (128, cell.seeds)
    assert run.metrics["updates"][:, -1].all()
    assert (flat(run.agent_state.learned()) != flat(before.agent_state.learned())).any()

    scores = json.loads(command("eval", "--json"))
    np.testing.assert_allclose(scores["eval_return"], run.summary["eval_return"], rtol=1e-4)

    command("plot", "--out", tmp_path / "curves.png")
    assert np.ptp(Image.open(tmp_path / "curves.png"))

    command("export", "--seed", run.seeds[-1])
    policy = run.policy(run.seeds[-1])
    obs = draw_observations(policy, 20)
    for path, expected in jax.tree.leaves_with_path({"action": policy(obs)}):
        output = jax.tree_util.keystr(path, simple=True, separator=".")
        got = run_model(out / "policy.onnx", obs, output)
        np.testing.assert_allclose(got, expected, atol=1e-5)
