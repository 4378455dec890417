import dataclasses
import re
from pathlib import Path

import pytest

from jaxrl.agents.registry import ADD_ONS, ALGORITHMS, make_agent
from jaxrl.runs.start import configure

ROOT = Path(__file__).parents[1]
WITH_EXAMPLES = (
    "usage", "runs", "sweeps", "devices", "environments", "gymnasium", "goals",
    "multi_agent", "export", "control",
)  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{x}.md" for x in WITH_EXAMPLES)])
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    if page == "README.md":
        request.getfixturevalue("full_compiler")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {"__name__": __name__})


def test_the_config_example_is_read(tmp_path):
    (text,) = re.findall(
        r"```toml\n(.*?)```", (ROOT / "docs/usage.md").read_text("utf-8"), re.DOTALL
    )
    (tmp_path / "example.toml").write_text(text)
    config, _ = configure(None, None, tmp_path / "example.toml", {})
    assert (config.title, config.run.steps) == ("PPO on brax:hopper", 2_000_000)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, *(f"td3+{name}" for name in ADD_ONS)])
def test_every_setting_is_documented(algorithm):
    names = ["README", *re.sub("goal.*", "curriculum", algorithm).split("+")]
    page = "".join((ROOT / f"docs/algorithms/{x}.md").read_text("utf-8") for x in names)
    for field in dataclasses.fields(make_agent(algorithm)):
        assert re.search(rf"\| `{field.name}` .* {re.escape(field.metadata['description'])}", page)
