import pytest

from tests.docs.releases import released, with_released_commands, with_released_programs


@pytest.mark.parametrize(
    ("release", "counts"), [("0a4e118", [20, 1, 36]), ("a702c97", [29, 1, 46])]
)
def test_a_release_has_all_its_examples(release, counts):
    def count(kind):
        return sum(len(x) for page, x in released(kind).items() if page.startswith(f"{release}:"))

    assert [count(kind) for kind in ("python", "toml", "commands")] == counts


def test_a_released_program_runs_only_if_no_page_has_it():
    today = {"page": ["a", "new", "b"]}
    kept = {"1:changed": ["a", "old"], "1:reordered": ["b", "a"]}
    dropped = {"1:page": ["a", "b"], "1:moved": ["b"], "2:changed": ["a", "old"]}
    assert with_released_programs(today, kept | dropped) == today | kept


def test_a_released_command_runs_only_if_no_page_has_it_or_another_needs_it():
    train, other = ["train", "--out", "a"], ["train", "--out", "b"]
    replay, old = ["replay", "a", "--out", "c"], ["train", "--replay-from", "c"]
    today = {"page": [train, other, replay]}
    assert with_released_commands(today, {"1:page": [train, replay]}) == today
    pages = with_released_commands(today, {"1:page": [train, other, replay, old], "2:page": [old]})
    assert pages == today | {"1:page": [train, replay, old]}
