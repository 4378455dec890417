import io
import json
import math
import shutil

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxrl
from jaxrl.analysis.experiments import History
from jaxrl.analysis.plots.curves import draw
from jaxrl.analysis.statistics import interquartile_mean, with_interval
from jaxrl.cli.main import main
from jaxrl.envs.tasks.canvas import BODY
from tests.probes import Probe, counter, small
from tests.runs.tools import train

ODD_NAME = "_<img src=x> $\\a^^$ é%20#?*| [red]\x1b[2J"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / ODD_NAME
    agent = small("ddpg", learning_rate=0.03)
    return train(agent, out=out, num_seeds=2, **{"env.max_episode_steps": 20})


def command(capsys, *arguments, status=0):
    assert main([str(argument) for argument in arguments]) == status
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out + printed.err
    return printed.err if status else printed.out


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=30))
def test_the_interquartile_mean_is_scipys(values):
    expected = scipy.stats.trim_mean(values, 0.25)
    assert interquartile_mean([np.array(values)]) == pytest.approx(expected, abs=1e-6)


def test_the_interval_is_scipys_and_ignores_an_outlier():
    values = np.append(np.random.default_rng(1).normal(size=19), 1e6)
    expected = scipy.stats.bootstrap(
        (values,), lambda x, axis: scipy.stats.trim_mean(x, 0.25, axis), method="percentile", rng=0
    )
    assert with_interval(values)[1:] == pytest.approx(expected.confidence_interval, abs=0.04)


def curves(seed, returns, seconds=(1, 2), path=None, **config):
    config = {"algorithm": "td3", "env": "Task", "seed": seed, "num_seeds": len(returns)} | config
    axes = {"steps": [(10, 20)] * len(returns), "seconds": [seconds] * len(returns)}
    return History(
        path, config, {k: np.array(v, float) for k, v in (axes | {"eval_return": returns}).items()}
    )


def test_further_seeds_join_one_curve_and_other_settings_get_their_own(tmp_path):
    runs = [
        curves(0, [(0, 1), (2, 3), (4, 5)], path=tmp_path / "a" / "run"),
        curves(0, [(7, 9)], gamma=0.5, path=tmp_path / "b" / "run"),
        curves(3, [(99, 99)], path=tmp_path / "c"),
    ]
    axes = draw(runs, None, metric=None, x="steps").axes[0]
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[10, 3], [20, 4]],
        [[10, 7], [20, 9]],
    ]
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels == ["a/run and 1 more, 4 seeds", "b/run, 1 seed"]


def test_runs_with_one_evaluation_are_compared_by_their_training_returns():
    runs = [curves(0, [(np.nan, 1)]), curves(0, [(2, 3)])]
    for run in runs:
        run.metrics["episode_return"] = np.array([[5.0, 6.0]])
    axes = draw(runs, None, metric=None, x="steps").axes[0]
    assert axes.get_ylabel() == "training return"
    assert [line.get_ydata().tolist() for line in axes.lines] == [[5, 6]] * 2


def test_runs_without_folders_are_labelled_by_what_differs():
    runs = [curves(seed, [(0, 4)], gamma=0.9, hidden=[8, seed]) for seed in (1, 2)]
    legend = draw(runs, None, metric=None, x="steps").axes[0].get_legend()
    assert [x.get_text() for x in legend.get_texts()] == [
        "1: hidden=8,1, 1 seed",
        "2: hidden=8,2, 1 seed",
    ]


def test_seeds_with_their_own_clocks_are_compared_at_equal_times():
    runs = [curves(0, [(0, 4)], seconds=(1, 5)), curves(1, [(10, 10)], seconds=(2, 3))]
    (line,) = draw(runs, None, metric="eval_return", x="seconds").axes[0].lines
    assert line.get_xydata().tolist() == [[1, 0], [2, 5.5], [3, 6], [5, 7]]
    # One that has not taken all its steps drops out.
    runs[1].metrics["steps"][0, -1] = 15
    (line,) = draw(runs, None, metric="eval_return", x="seconds").axes[0].lines
    assert line.get_xydata().tolist()[-1] == [5, 4]


@pytest.mark.slow
def test_a_name_stays_plain_text_everywhere(run, tmp_path, capsys):
    page = run._repr_html_()
    assert "&lt;img src=x&gt;" in page
    assert page.count("<img") == 1
    other = shutil.copytree(run.path, tmp_path / "other")
    figure = jaxrl.plot([run, other], tmp_path / "figure.svg")
    assert figure.axes[0].get_legend().get_texts()[0].get_text().startswith(ODD_NAME[:-4] + "\\x1b")
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert "[red]\\x1b[2J" in command(capsys, "resume", run.path)
    assert "[red]\\x1b[2J" in command(capsys, "eval", run.path / "missing", status=2)


@pytest.mark.slow
def test_plot_never_picks_a_name_that_is_taken(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "curves.png").write_text("mine")
    assert command(capsys, "plot", run.path, "--x", "seconds") == "Figure: curves-2.png\n"
    assert Image.open("curves-2.png").size == (910, 520)
    assert "did you mean q_value" in command(
        capsys, "plot", run.path, "--metric", "qvalue", status=2
    )
    assert ".png" in command(capsys, "plot", run.path, "--out", "figure.txt", status=2)


@pytest.mark.slow
def test_eval_scores_the_last_and_the_best_policy(run, capsys):
    last, best = (
        json.loads(command(capsys, "eval", run.path, "--json", *x)) for x in ([], ["--best"])
    )
    assert last["mean_return"] == pytest.approx(np.mean(run.summary["eval_return"]))
    trained = run.metrics["eval_return"][:, 1:]
    assert run.best().score(eval_seed=0)["eval_return"] == pytest.approx(np.nanmax(trained, axis=1))
    assert best["eval_return"] == run.best().score(eval_seed=1)["eval_return"]
    assert "success_rate" not in last
    best_rows = 1 + np.nanargmax(trained, axis=1)
    assert run.summary["best_steps"] == run.metrics["steps"][0, best_rows].tolist()


@pytest.mark.slow
def test_eval_on_another_environment_or_other_starts(run, capsys):
    heavy = json.loads(command(capsys, "eval", run.path, "--json", "--set", "env.gravity=30"))
    assert heavy["mean_length"] == 20
    assert heavy["eval_return"] != pytest.approx(run.summary["eval_return"])
    assert not np.isin(run.evaluate(eval_seed=1), run.evaluate()).any()
    assert "shape (3,), not (4,)" in command(
        capsys, "eval", run.path, "--env", "CartPole-v1", status=2
    )
    assert "env.NAME" in command(capsys, "eval", run.path, "--set", "gamma=1", status=2)


@pytest.mark.slow
def test_render_shows_the_first_evaluation_episode(run, capsys):
    printed = command(capsys, "render", run.path, "--seed", 1)
    assert f"Return {run.evaluate()[1, 0]:.1f} in 20 steps" in printed
    gif = Image.open(run.path / "episode.gif")
    assert (gif.n_frames, gif.info["duration"]) == (21, 50)
    assert "as .gif or .mp4" in command(capsys, "render", run.path, "--out", "a.html", status=2)


@pytest.mark.parametrize(
    ("env_id", "state", "pixel"),
    [
        ("Pendulum-v1", (math.pi / 2, 0), (92, 160)),
        ("CartPole-v1", (1, 0, 0, 0), (380, 90)),
        ("MountainCarContinuous-v0", (0, 0), (312, 156)),
    ],
)
def test_the_body_is_drawn_where_the_state_puts_it(env_id, state, pixel):
    env = jaxrl.make_env(env_id)
    is_body = (env.render(np.array(state), env.params) == list(bytes.fromhex(BODY[1:]))).all(axis=2)
    assert np.argwhere(is_body).mean(axis=0)[::-1] == pytest.approx(pixel, abs=3)


@pytest.mark.slow
def test_an_own_environment_is_drawn_by_its_own_method():
    env = counter()
    run = train(small("ppo"), env, steps=16)
    with pytest.raises(jaxrl.InputError, match=f"{Probe.__name__} needs a method render"):
        run.render()
    env.render = lambda time, params: np.full((4, 4, 3), 64 * time, np.uint8)
    gif, shades = Image.open(io.BytesIO(run.render().content)), []
    for frame in range(gif.n_frames):
        gif.seek(frame)
        shades.append(gif.convert("L").getpixel((0, 0)))
    assert shades == [0, 64, 128, 192]


def test_list_shows_settings_with_help_environments_and_presets(capsys):
    everything = " ".join(command(capsys, "list").split())
    for part in ("ddpg DDPG (", "gae_lambda=0.95", "Discount factor.", "brax:ant", "ppo general"):
        assert part in everything
    assert "+her Hindsight" in everything
    assert "gae_lambda" not in command(capsys, "list", "TD3")
    assert "env.pole_mass=0.1" in command(capsys, "list", "CartPole-v1")
    presets = command(capsys, "list", "Tag-v0").partition("Presets")[2]
    assert "maddpg Tag-v0" in presets
    assert "+her" not in presets
    assert "mappo general" in presets
    assert "sac general" not in presets
    presets = command(capsys, "list", "plant:cartpole").partition("Presets")[2]
    assert "sac general" in presets
    assert "did you mean presets" in command(capsys, "list", "preset", status=2)
