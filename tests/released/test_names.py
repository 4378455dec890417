"""Every released name still exists. More may be added."""

import inspect
import tomllib

import pytest

from jaxrl.envs.registry import env_settings
from tests.released import names

RELEASED = tomllib.loads(names.PATH.read_text("utf-8"))
TODAY = {
    "members": names.members,
    "flags": names.flags,
    "settings": names.settings,
    "env_settings": env_settings,
}


@pytest.mark.parametrize("section", TODAY)
def test_no_name_is_gone(section):
    gone = {key: set(old) - set(TODAY[section](key)) for key, old in RELEASED[section].items()}
    assert {key: lost for key, lost in gone.items() if lost} == {}


@pytest.mark.slow
@pytest.mark.parametrize("mixing", RELEASED["pipeline_settings_by_mixing"])
def test_the_pipeline_takes_every_released_setting(mixing):
    released = RELEASED["pipeline_settings_by_mixing"][mixing]
    assert [name for name in released if not names.pipeline_takes(name, mixing)] == []
    for unknown in ("mixing.gama", "student.gamma", "blending.gamma"):
        assert not names.pipeline_takes(unknown, mixing)


def takes_the_same_calls(function, released):
    today = names.parameters(function)

    def by_place(words):
        before = words[: words.index("*")] if "*" in words else words
        return [word.rstrip("=") for word in before if word.rstrip("=").isidentifier()]

    def by_name(words):
        after = words[words.index("/") :] if "/" in words else words
        return {word.rstrip("=") for word in after if word.rstrip("=").isidentifier()}

    def required(words):
        return {word for word in words if word.isidentifier()}

    def takes_any_name(words):
        return any(word.startswith("**") for word in words)

    return (
        by_place(today)[: len(by_place(released))] == by_place(released)
        and by_name(today) >= by_name(released)
        and required(today) <= required(released)
        and takes_any_name(today) >= takes_any_name(released)
    )


def test_every_function_takes_the_calls_that_it_took():
    changed = {
        path: str(inspect.signature(names.find(path)))
        for path, released in RELEASED["parameters"].items()
        if not takes_the_same_calls(names.find(path), released)
    }
    assert changed == {}


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda path, seed=0, *, env=None, **settings: 0, True),
        (lambda path=None, seed=0, env=None, *, more=1, **others: 0, True),
        (lambda folder, seed=0, *, env=None, **settings: 0, False),
        (lambda path, more=1, seed=0, *, env=None, **settings: 0, False),
        (lambda path, *, seed=0, env=None, **settings: 0, False),
        (lambda path, /, seed=0, *, env=None, **settings: 0, False),
        (lambda path, seed, *, env=None, **settings: 0, False),
        (lambda path, seed=0, *, env=None, more, **settings: 0, False),
        (lambda path, seed=0, **settings: 0, False),
        (lambda path, seed=0, *, env=None: 0, False),
    ],
)
def test_a_signature_may_grow_but_not_break_a_call(function, is_compatible):
    released = ["path", "seed=", "*", "env=", "**settings"]
    assert takes_the_same_calls(function, released) == is_compatible
