import contextlib
import json

import flax.linen as nn
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl.runs.config.file import read_config_file
from jaxrl.runs.config.stored import encode_config
from jaxrl.runs.train import configure

SETTINGS = {
    "steps": 1_000_000,
    "learning_rate": 0.0003,
    "batch_size": 64,
    "hidden": (32, 16),
    "normalize_obs": True,
    "learning_rate_decay": None,
    "env.gravity": 9.5,
}
SAME = {
    "plain.toml": """
algorithm = "td3"  # twin critics
steps = 1_000_000
learning_rate = 3e-4
batch-size = 64
hidden = [32, 16]
normalize_obs = true
learning_rate_decay = "none"
[env]
id = "Pendulum-v1"
gravity = 9.5
""",
    "quoted.TOML": """
algorithm = "TD3"
env = "Pendulum-v1"
"env.gravity" = "9.5"
steps =\N{NO-BREAK SPACE}"1M"
learning-rate = 0.0003
batch_size = 64.0
hidden = "32,16"
normalize_obs = "yes"
learning_rate_decay = "None"
""",
    "plain.yaml": """---
algorithm: td3
env: Pendulum-v1
env.gravity: 9.5
steps: 1e6
learning_rate: 3e-4  # PyYAML takes this for text
batch-size: 064
hidden: 32, 16
normalize_obs: on
learning_rate_decay:
""",
    "nested.yml": """
algorithm: "td3"
env: {name: Pendulum-v1, gravity: 9.50}
steps: 1_000_000
learning_rate: &rate .0003
batch_size: 64
hidden:
  - 32
  - 16
normalize_obs: True
learning_rate_decay: ~
---
""",
    "plain.json": """{"algorithm": "td3", "env": "Pendulum-v1", "env.gravity": 9.5, "steps": 1e6,
"learning-rate": 3E-4, "batch_size": "64", "hidden": [32, 16], "normalize_obs": true,
"learning_rate_decay": null}""",
}


def load(path, algorithm=None, env=None, **settings):
    return configure(algorithm, env, path, settings)[0]


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")],
)
@pytest.mark.parametrize("name", SAME)
def test_the_same_file_gives_the_same_run(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(SAME[name], encoding, newline=newline)
    assert load(tmp_path / name) == load(None, "td3", "Pendulum-v1", **SETTINGS)


def test_flags_beat_the_file_which_beats_the_preset(tmp_path):
    (tmp_path / "a.toml").write_text(
        'algorithm = "ddpg"\nenv = "CartPole-v1"\ngamma = 0.5\ntau = 0.5'
    )
    config = load(tmp_path / "a.toml", "td3", "Pendulum-v1", tau="0.25")
    assert config.title == "TD3 on Pendulum-v1"
    assert (config.agent.hidden, config.agent.gamma, config.agent.tau) == ((64, 64), 0.5, 0.25)


def test_a_saved_config_gets_no_preset_and_its_schedule_follows_new_steps(tmp_path, monkeypatch):
    config = load(None, jaxrl.TD3(learning_rate_decay="linear"), "Pendulum-v1")
    (tmp_path / "config.json").write_text(json.dumps(encode_config(config)))
    monkeypatch.setattr("jaxrl.runs.config.presets.preset", lambda *_: {"env.gravity": 1})
    assert load(tmp_path) == config
    assert load(tmp_path, steps="1M").agent.schedule_steps == 1_000_000


def test_a_saved_config_asks_for_the_modules_that_it_could_not_hold(tmp_path):
    config = load(None, jaxrl.TD3(actor=nn.Dense(1), gamma=0.5), "Pendulum-v1")
    (tmp_path / "config.json").write_text(json.dumps(encode_config(config)))
    with pytest.raises(jaxrl.InputError, match="your own actor"):
        load(tmp_path)
    assert load(tmp_path, jaxrl.TD3(actor=nn.Dense(1))) == config


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
BAD = [
    ("a.toml", "learning_rat = 1", "did you mean learning_rate"),
    ("a.toml", "[agent]\ngamma = 0.9", "'agent.gamma'; did you mean gamma"),
    ("a.toml", "gamma = 0.9\nsteps = 1M", "line 2, .* needs quotes"),
    ("a.toml", 'env = "Pendulum-v1"\n[env]\ngravity = 1', 'as id = "..."'),
    ("a.toml", 'env = "Pendulum-v1"\nenv.gravity = 1', 'as id = "..."'),
    ("a.toml", "batch-size = 1\nbatch_size = 2", "sets batch_size twice"),
    ("a.toml", "steps = 20.000", "ambiguous"),
    ("a.toml", "steps = 0", "steps must be above 0"),
    ("a.toml", "algoritm = 1", "did you mean algorithm"),
    ("a.toml", "init_from = '~runs/a'", "holds no run"),
    ("a.yaml", "hidden: [1,024, 512]", "commas between numbers"),
    ("a.yaml", "gama: {}", "gama is empty"),
    ("a.toml", "gamma = nan", "gamma must be a finite number"),
    ("a.toml", "a" + ".a" * 400_000 + " = 1", "nested over"),
    ("a.toml", "a = " + "[" * 400_000, "nested over"),
    ("a.json", '{"gamma": 0.9, "gamma": 0.8}', "sets gamma twice"),
    ("a.json", '{\n"steps": 1_000}', "line 2: .*1_000"),
    ("a.json", "[" * 900_000, "nested over"),
    ("a.json", '{"a": ' * 20 + "1" + "}" * 20, "nested over"),
    ("a.json", "[1]", "settings by name"),
    ("a.json", " " * 1_000_001, "larger than 1 MB"),
    ("a.yaml", "gamma: 0.9\ngamma: 0.8", "sets gamma twice"),
    ("a.yaml", "gamma: 0,9", "gamma must be a finite number, not '0,9'"),
    ("a.yaml", "gamma:0.9", "with a space"),
    ("a.yaml", "env:\n\tgravity: 1", "line 2"),
    ("a.yaml", "gamma: 1\n---\ngamma: 0", "several documents"),
    ("a.yaml", "gamma: !!python/name:math.pi", "has the tag"),
    ("a.yaml", "a: " + "[" * 900_000, "nested over"),
    ("a.yaml", "a:\n" + "- 1\n" * 200_000, "over 10,000 values"),
    ("a.yaml", "a: &a [*a]", "recursive"),
    ("a.yaml", LAUGHS, "over 10,000 values"),
    ("a.yaml", "gamma: 0.9  # \udce9t\udce9", "not UTF-8"),
    ("a.ini", "gamma = 0.9", "must end in .toml"),
]


@pytest.mark.parametrize(("name", "text", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_file_names_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, "utf-8", "surrogateescape")
    with pytest.raises(jaxrl.InputError, match=message):
        load(tmp_path / name, "td3", "Pendulum-v1")


NUMBERS = st.integers() | st.floats(-1e30, 1e30).filter(lambda x: x == 0 or abs(x) > 1e-30)


@given(
    st.dictionaries(
        st.from_regex(r"[a-z]{4,8}", fullmatch=True), NUMBERS | st.booleans() | st.lists(NUMBERS)
    )
)
def test_what_a_library_writes_is_read_back(tmp_path_factory, settings):
    folder = tmp_path_factory.mktemp("config")
    toml = "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
    for name, text in {
        "json": json.dumps(settings),
        "yml": yaml.dump(settings),
        "toml": toml,
    }.items():
        (folder / f"a.{name}").write_text(text)
        assert read_config_file(folder / f"a.{name}") == settings


@given(st.sampled_from(list(SAME)), st.integers(0, 200), st.integers(0, 9), st.binary(max_size=3))
def test_a_mangled_file_is_read_or_refused(tmp_path_factory, name, place, removed, inserted):
    path, data = tmp_path_factory.mktemp("config") / name, SAME[name].encode()
    path.write_bytes(data[:place] + inserted + data[place + removed :])
    with contextlib.suppress(jaxrl.InputError):
        assert load(path).algorithm in ("td3", "ddpg", "ppo")
