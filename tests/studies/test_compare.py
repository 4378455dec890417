"""On copies of a released run, with other settings and scores written into them."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxrl
from jaxrl.analysis import statistics
from jaxrl.cli.main import main
from jaxrl.studies.comparison import formats
from jaxrl.training.scores import DROPPED

STORED = Path(__file__).parents[1] / "runs" / "stored" / "0a4e118"
NAMES = ["=1+1", "a|b <i>$x_1$ & 5%", "_under", "[1] *x* \\end", "1e3", "новый\nline"]


def fake(path, returns, algorithm="ppo", env="Pendulum-v1", *, limit=10, summary=(), **settings):
    """A run whose evaluations rise from 0 to its `returns`."""
    path.mkdir(parents=True)
    seeds = list(range(settings.setdefault("seed", 0), settings["seed"] + len(returns)))
    changes = {
        "config": {"env": env, "num_seeds": len(seeds), "env.max_episode_steps": limit} | settings,
        "summary": {"seeds": seeds, "eval_return": returns, **dict(summary)},
        "manifest": {},
    }
    for name, change in changes.items():
        content = json.loads((STORED / algorithm / f"{name}.json").read_text()) | change
        content.get("spec", {})["max_episode_steps"] = limit
        (path / f"{name}.json").write_text(json.dumps(content))
    rows = [
        {"seed": seed, "steps": steps, "seconds": steps / 10, "eval_return": steps and value}
        for steps in (0, 64)
        for seed, value in zip(seeds, returns, strict=True)
    ]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def two_by_two(tmp_path):
    fake(tmp_path / "runs/a", [10, 20])
    fake(tmp_path / "runs/deep/b", [30, 100], seed=2, eval_every=7)
    fake(tmp_path / "runs/c", [40, 50, 60, 70], "td3")
    fake(tmp_path / "runs/d", [1, 2, 3, 4], env="gym:Hopper-v5")
    fake(tmp_path / "runs/e", [4, 4, 8, 10], "td3", env="Hopper-v5")
    return tmp_path / "runs"


def test_the_table_and_its_aggregates_on_known_scores(two_by_two):
    found = jaxrl.compare([two_by_two, two_by_two / "a"])
    assert {(x["task"], x["algorithm"]): (x["iqm"], x["seeds"]) for x in found.rows} == {
        ("Pendulum-v1", "ppo"): (25, 4),
        ("Pendulum-v1", "td3"): (55, 4),
        ("gym:Hopper-v5", "ppo"): (2.5, 4),
        ("gym:Hopper-v5", "td3"): (6, 4),
    }
    # PPO's normalised scores are 0.1, 0.2, 0.3, 1 and 0.1, 0.2, 0.3, 0.4.
    estimates = {name: x[0] for name, x in found.aggregates["ppo"].items()}
    wanted = {"iqm": 0.25, "median": 0.325, "mean": 0.325, "optimality_gap": 0.675}
    assert estimates == pytest.approx(wanted)
    assert found.improvement["td3"]["ppo"][0] == (12 / 16 + 15 / 16) / 2
    assert found.improvement["ppo"]["td3"][2] == 1 - found.improvement["td3"]["ppo"][1]
    profile = found.profiles["ppo"]
    assert np.interp([0.05, 0.25, 0.5], profile["above"], profile["share"]).tolist() == [
        1,
        0.5,
        0.125,
    ]
    frame = found.to_pandas(by_seed=True)
    assert frame.groupby("algorithm")["normalized"].mean()["ppo"] == pytest.approx(0.325)


SCORES = st.integers(1, 6).flatmap(
    lambda seeds: st.lists(
        st.lists(st.integers(-5, 5), min_size=seeds, max_size=seeds), min_size=1, max_size=5
    )
)


@given(SCORES)
def test_the_statistics_are_scipys(scores):
    first, second = np.array(scores, float), np.array(scores, float)[::-1, ::-1] + 1
    iqm = statistics.interquartile_mean(list(first))
    assert iqm == pytest.approx(stats.trim_mean(first, 0.25, axis=None), abs=1e-9)
    wins = stats.mannwhitneyu(first, second, axis=1, method="exact").statistic
    improvement = statistics.improvement(list(first), list(second))
    assert improvement == pytest.approx(wins.mean() / first.shape[1] ** 2)


def test_a_task_with_more_seeds_weighs_no_more():
    assert statistics.interquartile_mean([np.zeros(2), np.ones(30)]) == pytest.approx(0.5)


def test_the_bootstrap_draws_seeds_within_each_task():
    apart = [np.zeros(5), np.ones(5)]
    assert statistics.bootstrap(statistics.mean, apart).tolist() == [0.5] * 3
    scores = np.random.default_rng(0).normal(size=(4, 50)) + 10 * np.arange(4)[:, None]
    middle, low, high = statistics.bootstrap(statistics.mean, list(scores))
    error = np.sqrt(scores.var(axis=1).sum() / 50) / 4
    assert [middle - low, high - middle] == pytest.approx([1.96 * error] * 2, rel=0.05)
    assert np.isnan(statistics.bootstrap(statistics.mean, [np.ones(1)])[1:]).all()


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"limit": 20}, "max_episode_steps=20"),
        ({"env.gravity": 12.0}, "gravity=12"),
        ({"summary": {"backend": "spring"}}, "backend=spring"),
        ({"summary": {"eval_model": "randomized"}}, "eval_model=randomized"),
    ],
)
def test_other_physics_and_time_limits_get_another_row(change, shown, tmp_path):
    fake(tmp_path / "a", [1])
    fake(tmp_path / "b", [2], seed=1, **change)
    fake(tmp_path / "c", [3], seed=2, **{"env.kernel": False})
    found = jaxrl.compare(tmp_path)
    assert [(row["seeds"], row["mean"]) for row in found.rows] == [(2, 2), (1, 2)]
    assert (found.tasks[1], found.algorithms) == (f"Pendulum-v1 ({shown})", ["ppo"])


@pytest.mark.parametrize("change", [{"env.history": 2}, {"env.randomize.mass": "1,2"}])
def test_a_history_or_randomised_training_gets_another_column(change, tmp_path):
    fake(tmp_path / "a", [1])
    fake(tmp_path / "b", [2], seed=1, summary={"eval_model": "nominal"}, **change)
    found = jaxrl.compare(tmp_path)
    assert (found.shared_tasks, len(found.algorithms)) == (["Pendulum-v1"], 2)


def test_an_action_repeat_keeps_the_row_and_shows_in_the_budgets(tmp_path):
    fake(tmp_path / "a", [1], limit=200)
    fake(tmp_path / "b", [2], algorithm="td3", limit=50, **{"env.action_repeat": 4})
    found = jaxrl.compare(tmp_path)
    assert (found.shared_tasks, found.algorithms) == (["Pendulum-v1"], ["ppo", "td3"])
    assert found.to_markdown().count("(repeat 4)") == 1


def test_runs_on_environment_objects_are_not_pooled(tmp_path):
    fake(tmp_path / "a", [1], env=None)
    fake(tmp_path / "b", [100], env=None, seed=1)
    assert [row["mean"] for row in jaxrl.compare(tmp_path).rows] == [1, 100]


def test_other_environment_objects_of_one_name_get_another_row(tmp_path):
    for name, fingerprint in {"a": "1111", "b": "1111", "c": "2222"}.items():
        fake(tmp_path / name / "seed-0", [1], env=None)
        record = {"task": "mine", "name": name, "asked": {}, "agent": {}}
        record["fingerprints"] = {"software": {"env": fingerprint}}
        (tmp_path / name / "cell.json").write_text(json.dumps(record))
    rows = jaxrl.compare(tmp_path, reference={"mine": 2}).rows
    assert [row["task"] for row in rows] == [*["mine (object=1111)"] * 2, "mine (object=2222)"]


def test_a_curve_counts_an_evaluation_without_a_whole_episode_as_the_lowest(tmp_path):
    log = fake(tmp_path / "a", [10, None]) / "metrics.jsonl"
    log.write_text(log.read_text().replace("null", f'null, "{DROPPED}": 3'))
    (line,) = jaxrl.compare(tmp_path).plot().axes[0].lines
    assert line.get_ydata().tolist() == [0, 5]


def test_a_seed_that_diverged_stays_in_its_curve(tmp_path):
    log = fake(tmp_path / "a", [10, 99], summary={"diverged_seeds": [1]}) / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    (line,) = jaxrl.compare(tmp_path).plot().axes[0].lines
    assert line.get_ydata().tolist() == [0, 5]


def test_variants_go_by_their_settings_or_else_by_their_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for task, usual in {"Pendulum-v1": 0.9, "CartPole-v1": 0.8}.items():
        fake(Path("old", task), [1], env=task, gamma=usual)
        fake(Path("new", task), [2], env=task, gamma=0.5)
    assert jaxrl.compare(["old", "new"]).algorithms == ["ppo (old)", "ppo (new)"]
    by_setting = jaxrl.compare(["old/Pendulum-v1", "new/Pendulum-v1"])
    assert by_setting.algorithms == ["ppo (gamma=0.9)", "ppo (gamma=0.5)"]
    shutil.copytree("old", "twice/a")
    shutil.copytree("old", "twice/b")
    assert jaxrl.compare("twice").algorithms == ["ppo (1)", "ppo (2)"]


def test_nothing_is_left_out_silently(tmp_path):
    fake(tmp_path / "a", [5, None, 10], summary={"diverged_seeds": [1], DROPPED: [1, 3, 0]})
    fake(tmp_path / "b", [1], "td3", summary={"stopped_by": "max_seconds"})
    (fake(tmp_path / "e", [99], "td3", seed=2) / "summary.json").write_text("")
    fake(tmp_path / "c", [1], env="CartPole-v1")
    (fake(tmp_path / "d", [99], "td3", seed=1) / "summary.json").unlink()
    found = jaxrl.compare(tmp_path)
    assert found.aggregates["ppo"]["mean"][0] == 0.5
    for note in ("1 seed(s) of ppo", "has no return", "lacks them: CartPole-v1", "d: unfinished"):
        assert note in repr(found)
    assert "1 seed(s) of td3 on Pendulum-v1 ran out of time" in repr(found)
    assert "4 evaluation episode(s) of ppo on Pendulum-v1 gave infinity or NaN" in repr(found)
    assert "e: unreadable" in repr(found)
    with pytest.raises(jaxrl.InputError, match=r"no finished run.*d is unfinished"):
        jaxrl.compare(tmp_path / "d")


def test_scores_are_normalised_by_a_reference_or_the_suites_bounds(tmp_path):
    fake(tmp_path / "a", [-600])
    fake(tmp_path / "b", [250], env="playground:WalkerRun", limit=500)
    fake(tmp_path / "c", [30], env="brax:ant")
    (tmp_path / "r.toml").write_text(
        '"Pendulum-v1" = [-1200, -200]\n"brax:ant" = 120\n"brax:hopper" = 1'
    )
    found = jaxrl.compare(tmp_path, reference=tmp_path / "r.toml")
    assert [seed["normalized"] for seed in found.seeds] == [0.6, 0.5, 0.25]
    assert "| brax:ant | 30.0 | 120 |" in found.to_markdown()
    (tmp_path / "empty.toml").touch()
    for reference, cause in (
        ({"Pendulum-v1": -5}, "above 0, or"),
        ({"brax:hopper": 1}, "none of the tasks"),
        ({"brax:ant": 1, "Pendulm-v1": 1}, "Pendulm-v1.*did you mean Pendulum-v1"),
        ({}, "is empty"),
        (tmp_path / "empty.toml", "is empty"),
        ("", "cannot read"),
    ):
        with pytest.raises(jaxrl.InputError, match=cause):
            jaxrl.compare(tmp_path, reference=reference)


def test_names_stay_text(tmp_path):
    found = jaxrl.compare({name: fake(tmp_path / str(i), [i, 9]) for i, name in enumerate(NAMES)})
    assert json.loads(found.to_json())["algorithms"] == NAMES
    assert found.to_pandas()["algorithm"].tolist() == NAMES
    in_csv = [row["algorithm"] for row in csv.DictReader(io.StringIO(found.to_csv()))]
    assert in_csv == ["'=1+1", *NAMES[1:-1], "новый\\nline"]
    assert r"| a\|b \<i\>\$x_1\$ \& 5% | \_under | \[1\] \*x\* \\end |" in found.to_markdown()
    in_latex = r"a\textbar{}b \textless{}i\textgreater{}\$x\_1\$ \& 5\% & \_under & {[}1] {*}x"
    assert in_latex in found.to_latex()
    assert "<i>" not in found._repr_html_()
    labels = found.plot(tmp_path / "curves.png").legends[0].get_texts()
    assert [label.get_text() for label in labels][:5] == NAMES[:5]
    assert not any(label.get_parse_math() for label in labels)


@given(st.text())
def test_no_name_adds_a_cell_or_a_row(name):
    table = [formats.Table("", [["Task", name], [name, "1"]])]
    markdown, latex = formats.as_markdown(table, []), formats.as_latex(table, [name])
    bare = [re.sub(r"\\.", "", text) for text in (markdown, latex.partition("\n")[2])]
    assert (bare[0].count("|"), bare[0].count("\n")) == (9, 5)
    assert (bare[1].count("&"), bare[1].count("%")) == (2, 0)
    assert bare[1].count("{") == bare[1].count("}")


def test_a_panel_for_each_task_and_a_colour_for_each_algorithm(two_by_two):
    shutil.rmtree(two_by_two / "d")
    pendulum, hopper = jaxrl.compare(two_by_two).plot(x="seconds").axes
    assert (pendulum.get_title(), hopper.get_title()) == ("Pendulum-v1", "gym:Hopper-v5")
    colours = [[line.get_color() for line in axes.lines] for axes in (pendulum, hopper)]
    assert colours == [["C0", "C1"], ["C1"]]
    assert hopper.lines[0].get_xydata().tolist() == [[0, 0], [6.4, 6]]


def test_the_command_writes_every_format(two_by_two, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["compare", "runs", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["aggregates"]["ppo"]["iqm"][0] == pytest.approx(0.25)
    assert main(["compare", "runs"]) == 0
    starts = {path.name: path.read_bytes()[1:4] for path in Path("comparison").iterdir()}
    assert starts == {
        **dict.fromkeys(["curves.png", "aggregates.png"], b"PNG"),
        **dict.fromkeys(["curves.pdf", "aggregates.pdf"], b"PDF"),
        **{"results.md": b"ina", "results.tex": b" On", "results.csv": b"tas"},
        "results.json": b"\n  ",
    }
    for wrong in ["nowhere"], ["runs", "--out", "a.xlsx"], ["runs", "--out", "runs/a/summary.json"]:
        assert main(["compare", *wrong]) == 2


def test_all_released_runs_compare():
    found = jaxrl.compare(STORED)
    assert {"td3", "ppo", "sac", "maddpg"} <= {name.split()[0] for name in found.algorithms}
    assert all(np.isfinite(row["iqm"]) for row in found.rows)
