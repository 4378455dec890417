"""What the page of building blocks shows and claims."""

import pytest

from tests.docs.pages import blocks, run_python

PAGE = "docs/blocks.md"


def test_the_examples_are_short():
    dqn, td3bc, _ = (block.splitlines() for block in blocks(PAGE, "python"))
    assert len(dqn) <= 60
    assert len(td3bc) <= 20


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_the_dqn_learns_and_td3bc_beats_td3_on_the_same_data():
    names = run_python(PAGE)
    assert names["dqn_scores"].mean() > 400
    assert names["td3bc_scores"].min() > -220
    assert names["td3bc_scores"].mean() > names["td3_scores"].mean() + 50
