"""`jaxrl.register_family`, and the entry points of other packages."""

import sys

import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.envs.registry import traced_settings
from tests.probes import counter

pytestmark = pytest.mark.usefixtures("own_families")


class Theirs:
    """Another library's environment."""


class Counters:
    def names(self):
        return ["short", "long"]

    def settings(self, name):
        return ["ends_on"]

    def make(self, name, settings):
        return counter(limit={"short": 4, "long": 40}[name], **settings)

    def adapt(self, env, ends_on=3):
        return counter(ends_on) if isinstance(env, Theirs) else None


FAMILY = Counters()


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Installs a package that has only an entry point."""

    def install(target):
        about = tmp_path / "counters-1.0.dist-info"
        about.mkdir()
        (about / "METADATA").write_text("Metadata-Version: 2.1\nName: counters\nVersion: 1.0\n")
        (about / "entry_points.txt").write_text(f"[jaxrl.families]\ncount = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_an_id_takes_the_familys_settings_and_the_common_ones():
    jaxrl.register_family("count", FAMILY)
    env = jaxrl.make_env("count:long", ends_on=7, action_repeat=2)
    assert (env.ends_on, env.spec.max_episode_steps) == (7, 20)
    assert jaxrl.make_env(Theirs(), ends_on=5).ends_on == 5
    with pytest.raises(jaxrl.InputError, match="count:short"):
        jaxrl.make_env("count:shrot")
    with pytest.raises(jaxrl.InputError, match="ends_on"):
        jaxrl.make_env("count:short", end_on=1)


@pytest.mark.parametrize("env", ["count:short", Theirs()])
def test_an_entry_point_is_loaded_for_an_id_or_an_object(env, install):
    with pytest.raises(jaxrl.InputError, match=r"prefix|neither"):
        jaxrl.make_env(env)
    install(f"{__name__}:FAMILY")
    assert jaxrl.make_env(env).ends_on == 3


def test_the_command_lists_and_trains_an_installed_family(install, capsys):
    install(f"{__name__}:FAMILY")
    assert main(["list", "count"]) == 0
    assert capsys.readouterr().out.split() == ["count:short", "count:long"]
    job = "train ddpg --env count:short --steps 1 --out run --set env.ends_on=2 --set preset=false"
    assert main(job.split()) == 0
    assert jaxrl.load("run").summary["eval_return"] == [2]


def test_a_broken_entry_point_is_named_and_spares_the_others(install):
    install("no_such_package.family")
    assert jaxrl.make_env("Pendulum-v1").spec.max_episode_steps == 200
    with pytest.raises(jaxrl.EnvError, match=r"no_such_package\.family for count:"):
        jaxrl.make_env("count:short")


@pytest.mark.parametrize(
    ("prefix", "family", "message"),
    [
        ("brax", FAMILY, "is jaxrl's"),
        ("py", FAMILY, "is jaxrl's"),
        ("count:", FAMILY, "without the colon"),
        ("count", Counters, r"pass Counters\(\)"),
        ("count", sys, "needs a function names"),
    ],
)
def test_a_faulty_registration_is_refused(prefix, family, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.register_family(prefix, family)


def test_params_are_settings_and_a_sweep_builds_anew_for_the_familys_own():
    class Pendulums:
        def names(self):
            return ["heavy"]

        def settings(self, name):
            return ["mass"]

        def make(self, name, settings):
            return jaxrl.make_env("Pendulum-v1", mass=2 * settings.get("mass", 1))

    jaxrl.register_family("swing", Pendulums())
    env = jaxrl.make_env("swing:heavy", mass=3, gravity=4)
    assert (env.params.mass, env.params.gravity) == (6, 4)
    assert traced_settings("swing:heavy", env).keys() == {"gravity", "length"}
