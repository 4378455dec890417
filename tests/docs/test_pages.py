import dataclasses
import re

import pytest

from docs import make_api
from jaxrl.agents.registry import ADD_ONS, ALGORITHMS, make_agent
from jaxrl.runs.config.settings import RunSettings
from jaxrl.runs.train import configure
from notebooks.execute import ROBOT
from tests.docs.pages import PAGES, ROOT, blocks
from tests.docs.releases import released
from tests.probes import joined


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!http)([\w./]*)(#([\w-]+))?\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_readme_lists_every_page_and_notebook():
    for path in [*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]:
        assert f"({path.relative_to(ROOT).as_posix()})" in PAGES["README.md"]


def test_the_tutorial_shows_the_robots_files():
    shown = [*blocks("docs/tutorial.md", "xml"), *blocks("docs/tutorial.md", "py")[1:]]
    assert shown == [file.read_text("utf-8") for file in ROBOT]


def test_the_api_reference_is_that_of_the_docstrings():
    assert PAGES["docs/api.md"] == make_api.page(), "run `make api`"


def test_the_peers_names_stand_beside_names_that_we_have():
    ours = "".join(
        line.split("|")[-2] for line in PAGES["docs/names.md"].splitlines() if "|" in line
    )
    known = {name for x in (*ALGORITHMS, "td3+her") for name in make_agent(x).names()}
    assert set(re.findall(r"`(\w+)`", ours)) - known - {*RunSettings.names()} == {"callback"}


@pytest.mark.parametrize("page", ["docs/usage.md", *released("toml")])
def test_the_config_example_is_read(page, tmp_path):
    (text,) = blocks(page, "toml") if page in PAGES else released("toml")[page]
    (tmp_path / "example.toml").write_text(text)
    config, _ = configure(None, None, tmp_path / "example.toml", {})
    assert (config.title, config.run.steps) == ("PPO on brax:hopper", 2_000_000)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, *map(joined, ADD_ONS)])
def test_every_setting_is_documented(algorithm):
    names = ["README", "driving", *re.sub("goal.*", "curriculum", algorithm).split("+")]
    names += ["ppo"] * (algorithm == "mappo")
    page = "".join((ROOT / f"docs/algorithms/{x}.md").read_text("utf-8") for x in names)
    for field in dataclasses.fields(make_agent(algorithm)):
        assert re.search(rf"\| `{field.name}` .* {re.escape(field.metadata['description'])}", page)
